# A run's scorer behind HTTP, on a Ray cluster of its own. It needs KubeRay 1.6 or later.
# Build the image from clusters/Dockerfile with --build-arg EXTRAS=serve, or serve,text for a model with encoding: text.
# Fill in the image and the run, whose store must be in a bucket too. Then: kubectl apply -f clusters/rayservice.yaml

# Requests are not authenticated, so only pods with the label raygnn/client may send them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: raygnn-scorer
spec:
  podSelector:
    matchLabels: {raygnn/cluster: raygnn-scorer}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {raygnn/cluster: raygnn-scorer}
    - ports:
        - {protocol: TCP, port: 8000}
      from:
        - podSelector:
            matchLabels: {raygnn/client: raygnn-scorer}
    - ports:  # KubeRay's operator deploys through the dashboard, and checks the health of the head's proxy.
        - {protocol: TCP, port: 8265}
        - {protocol: TCP, port: 8000}
      from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: raygnn-scorer  # Clients call http://raygnn-scorer-serve-svc:8000/score.
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000, request_timeout_s: 60}
    applications:
      - name: raygnn
        import_path: raygnn:serve_app
        route_prefix: /
        args:
          run: s3://REPLACE_ME/runs/quickstart
          replicas: 4
          num_neighbors: [15, 10]
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # This protects Ray itself, and not port 8000.

    headGroupSpec:
      serviceType: ClusterIP
      enableIngress: false
      rayStartParams:
        num-cpus: "0"  # Replicas stay off it.
        object-store-memory: "536870912"
        metrics-export-port: "8080"
        disable-usage-stats: "true"
      template:
        metadata:
          labels: &member {raygnn/cluster: raygnn-scorer}
        spec:
          containers:
            - name: ray
              image: &image REPLACE_ME/raygnn:latest
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - &serve {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
              volumeMounts: &mounts
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}

    workerGroupSpecs:
      - groupName: scorers  # The replicas of one pod map one copy of the store, which needs room on its disk.
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          object-store-memory: "536870912"
          metrics-export-port: "8080"
        template:
          metadata:
            labels: *member
          spec:
            containers:
              - name: ray
                image: *image
                ports: [*serve]
                resources:
                  requests: {cpu: "3", memory: 8Gi}
                  limits: {cpu: "3", memory: 8Gi}
                volumeMounts: *mounts
            volumes: *volumes
