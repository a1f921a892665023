# One job on a Ray cluster of its own, which grows with it and ends with it. It needs KubeRay 1.6 or later.
# Fill in the image (from clusters/Dockerfile) and the bucket. Then: kubectl apply -f clusters/rayjob.yaml

# Trainers' traffic is not authenticated, so only the cluster's own pods may reach them. The policy comes first, to be
# there before the pods. For a second job in the same namespace, change every name and label whose value is raygnn.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: raygnn
spec:
  podSelector:
    matchLabels: {raygnn/cluster: raygnn}
  policyTypes: [Ingress]
  ingress:
    - from:  # on every port, since Ray, Gloo and NCCL choose theirs at random
        - podSelector:
            matchLabels: {raygnn/cluster: raygnn}
    - ports:  # the head's dashboard, which asks for the token
        - {protocol: TCP, port: 8265}
      from:
        - podSelector:
            matchLabels: {raygnn/submitter: raygnn}
        - namespaceSelector: {}  # KubeRay's operator, wherever it is installed
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raygnn
spec:
  entrypoint: >-
    raygnn run /opt/raygnn/jobs/quickstart.yaml output=s3://REPLACE_ME/runs/quickstart
    resources.device=cuda resources.trainers.min=1 resources.trainers.max=4
    resources.placement.partitions.pool=partitions resources.placement.trainers.pool=trainers
  backoffLimit: 3  # Each try has a new cluster, and resumes from the checkpoint in the bucket.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # KubeRay makes a Secret, and hands it to every container that talks to Ray.
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 120}

    headGroupSpec:
      # The operator and the submitter call the dashboard, so it listens on the pod's address. Nothing leads
      # there from outside Kubernetes.
      serviceType: ClusterIP
      enableIngress: false
      rayStartParams:
        num-cpus: "0"  # It holds the driver and builds the store. Partitions and trainers stay off it.
        object-store-memory: "2147483648"
        metrics-export-port: "8080"
        disable-usage-stats: "true"
      template:
        metadata:
          labels: &member {raygnn/cluster: raygnn}
        spec:
          restartPolicy: Never
          containers:
            - name: ray
              image: &image REPLACE_ME/raygnn:latest
              env:
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "60"}  # for `ray job stop` to end in a checkpoint
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          # Room for the object store and for NCCL. What is used of it counts against the container's memory.
          volumes:
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 3Gi}}

    workerGroupSpecs:
      - groupName: partitions
        labels: {pool: partitions}
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams:
          object-store-memory: "8589934592"
          metrics-export-port: "8080"
        template:
          metadata:
            labels: *member
          spec:
            restartPolicy: Never
            containers:
              - name: ray
                image: *image
                resources:
                  requests: {cpu: "4", memory: 32Gi}
                  limits: {cpu: "4", memory: 32Gi}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: shm, emptyDir: {medium: Memory, sizeLimit: 10Gi}}

      - groupName: trainers
        labels: {pool: trainers}
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams:
          object-store-memory: "8589934592"
          metrics-export-port: "8080"
        template:
          metadata:
            labels: *member
          spec:
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                resources:
                  requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 1}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: shm, emptyDir: {medium: Memory, sizeLimit: 10Gi}}

  # The pod that runs `ray job submit`. KubeRay adds the command and the token.
  submitterPodTemplate:
    metadata:
      labels: {raygnn/submitter: raygnn}
    spec:
      restartPolicy: Never
      containers:
        - name: ray-job-submitter
          image: *image
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "1", memory: 1Gi}
