# Ray on AWS: the head and the partitions on demand, and trainers on spot GPUs that come and go with the job.
# Fill in the image and the security group. Then, in the checkout: ray up clusters/aws.yaml. See docs/guides/cluster.md.
cluster_name: raygnn
auth_mode: token  # `ray up` copies your token to the head, and the head copies it to each worker.
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # One zone, since traffic between zones is slower and is billed.
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    labels: {market: on-demand}
    resources: {CPU: 0}  # It holds the driver and builds the store. Partitions and trainers stay off it.
    node_config:
      InstanceType: r6i.2xlarge
      # Ubuntu 24.04 with NVIDIA's driver 580 or later, in your region. Ray's default image is too old for torch.
      ImageId: &image ami-REPLACE_ME
      # A group that lets in its own members, and SSH from your address. Every node type must name it:
      # for one that does not, Ray makes a group that opens SSH to everyone, whatever provider.security_group says.
      SecurityGroupIds: &groups [sg-REPLACE_ME]
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3}
  partitions:
    labels: {market: on-demand}
    resources: {}
    min_workers: 1
    max_workers: 4
    node_config:
      InstanceType: r6i.4xlarge
      ImageId: *image
      SecurityGroupIds: *groups
      BlockDeviceMappings: *disk
  trainers:
    labels: {market: spot}
    resources: {}
    min_workers: 0
    max_workers: 8
    node_config:
      InstanceType: g5.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      SecurityGroupIds: *groups
      BlockDeviceMappings: *disk

# From the folder in which `ray up` runs. Not all of it, since Ray reads every mounted file, excluded or not.
file_mounts:
  ~/raygnn-source/raygnn: raygnn
  ~/raygnn-source/jobs: jobs
  ~/raygnn-source/pyproject.toml: pyproject.toml
  ~/raygnn-source/constraints.txt: constraints.txt
  ~/raygnn-source/README.md: README.md
rsync_exclude: [__pycache__]

setup_commands:
  # A new instance may still be updating itself, and hold apt's locks.
  - timeout 600 sh -c 'until sudo apt-get update && sudo apt-get install --yes python3-venv; do sleep 10; done'
  - python3 -m venv ~/raygnn-venv
  - grep -q raygnn-venv ~/.bashrc || echo 'export PATH=~/raygnn-venv/bin:$PATH' >> ~/.bashrc
  - cd ~/raygnn-source && rm -rf build && ~/raygnn-venv/bin/pip install --constraint constraints.txt .
  - ~/raygnn-venv/bin/raygnn precompile
head_setup_commands:
  - ~/raygnn-venv/bin/pip install --constraint ~/raygnn-source/constraints.txt boto3  # for the autoscaler

# The wait lets `ray job stop` end in a checkpoint.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n hard; RAY_JOB_STOP_WAIT_TIME_S=60
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --metrics-export-port=8080 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n hard; ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
