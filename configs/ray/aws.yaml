# ray up configs/ray/aws.yaml
# A head without a GPU, and hosts of four GPUs that start when a job with `device: cuda` asks.
# Replace the image, which is built from the Dockerfile, and ImageId. Ray's own choice of machine
# image is too old for CUDA 13. This prints the id of one that has Docker and a recent driver:
#   aws ssm get-parameter --region us-west-2 --query Parameter.Value --name \
#     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
cluster_name: lockstep
max_workers: 2
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/lockstep:0.1.0
  container_name: lockstep
  run_options: [--ulimit nofile=65536:65536, --ulimit memlock=-1, --shm-size=16g]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &machine_image ami-replace-me
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}]
  gpus:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *machine_image
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 500}}]

setup_commands:
  - pip install boto3  # for the autoscaler

file_mounts:
  # Written beforehand by `ray get-auth-token --generate`.
  ~/.ray/auth_token: ~/.ray/auth_token

head_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --head --port=6379 --num-cpus=0 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
