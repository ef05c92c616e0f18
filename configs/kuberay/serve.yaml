# A cluster, and a server that runs on its head. Replace the image, which is built from the Dockerfile.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: lockstep
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    # Workers must find the head before the server on it can become ready.
    headService:
      spec: {publishNotReadyAddresses: true}
    template:
      spec:
        containers:
          - name: head
            image: registry.example.com/lockstep:0.1.0
            resources:
              limits: {cpu: 4, memory: 16Gi}
            envFrom:
              - secretRef: {name: lockstep-keys}  # HF_TOKEN, and LOCKSTEP_API_KEY for a server
            volumeMounts: [{name: ray, mountPath: /tmp/ray}, {name: shm, mountPath: /dev/shm}]
          # Beside Ray and sharing its folder, so that Kubernetes probes and restarts the server itself.
          - name: server
            image: registry.example.com/lockstep:0.1.0
            command: [lockstep, serve, --config, /opt/lockstep/configs/one-host-4-gpus.yaml]
            args: [--host, 0.0.0.0, --ray-address, "127.0.0.1:6379"]
            ports: [{name: http, containerPort: 8000}]
            resources:
              limits: {cpu: 2, memory: 8Gi}
            envFrom:
              - secretRef: {name: lockstep-keys}
            env:
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN  # KubeRay's secret has the cluster's name.
                valueFrom: {secretKeyRef: {name: lockstep, key: auth_token}}
            volumeMounts: [{name: ray, mountPath: /tmp/ray}, {name: shm, mountPath: /dev/shm}]
            startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 10, failureThreshold: 180}
            livenessProbe: {httpGet: {path: /live, port: http}, timeoutSeconds: 5}
            readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
        volumes: [{name: ray, emptyDir: {}}, {name: shm, emptyDir: {medium: Memory}}]
        terminationGracePeriodSeconds: 90
  workerGroupSpecs:
    - groupName: gpus
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: registry.example.com/lockstep:0.1.0
              resources:
                limits: {cpu: 16, memory: 128Gi, nvidia.com/gpu: 4}
              volumeMounts: [{name: shm, mountPath: /dev/shm}]
          volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep-api
spec:
  selector: {ray.io/cluster: lockstep, ray.io/node-type: head}
  ports: [{name: http, port: 8000, targetPort: http}]
