# A batch job on a cluster of its own. Replace the image, which is built from the Dockerfile, and the
# bucket. For s3:// URLs the image also needs s3fs.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: lockstep-batch
spec:
  entrypoint: >-
    lockstep run-batch --config /opt/lockstep/configs/one-host-4-gpus.yaml
    -i s3://my-bucket/in.jsonl -o s3://my-bucket/out.jsonl
  shutdownAfterJobFinishes: true
  backoffLimit: 2  # A retry resumes where the job stopped.
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: registry.example.com/lockstep:0.1.0
              resources:
                limits: {cpu: 4, memory: 16Gi}
              envFrom:
                - secretRef: {name: lockstep-keys}  # HF_TOKEN, and LOCKSTEP_API_KEY for a server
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
