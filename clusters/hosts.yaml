# Ray on hosts of your own. Fill in the addresses and the user. Then, in the checkout: ray up clusters/hosts.yaml
# Each host needs rsync and the same python3, 3.11 or later, with its venv module. See docs/guides/cluster.md.
# Trainers' traffic is not authenticated, and Ray sets up no firewall. Let only SSH reach these hosts from elsewhere.
cluster_name: raygnn
auth_mode: token  # `ray up` copies your token to the head, and the head copies it to each worker.

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: REPLACE_ME
  ssh_private_key: ~/.ssh/raygnn  # It is copied to the head, so use one that opens these hosts only.

# From the folder in which `ray up` runs. Not all of it, since Ray reads every mounted file, excluded or not.
file_mounts:
  ~/raygnn-source/raygnn: raygnn
  ~/raygnn-source/jobs: jobs
  ~/raygnn-source/pyproject.toml: pyproject.toml
  ~/raygnn-source/constraints.txt: constraints.txt
  ~/raygnn-source/README.md: README.md
rsync_exclude: [__pycache__]

setup_commands:
  - python3 -m venv ~/raygnn-venv
  - grep -q raygnn-venv ~/.bashrc || echo 'export PATH=~/raygnn-venv/bin:$PATH' >> ~/.bashrc
  - cd ~/raygnn-source && rm -rf build && ~/raygnn-venv/bin/pip install --constraint constraints.txt .
  - ~/raygnn-venv/bin/raygnn precompile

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
