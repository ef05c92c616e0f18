# ray up configs/ray/own-hosts.yaml
# Replace the addresses, the user, and the image, which is built from the Dockerfile.
cluster_name: lockstep

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
min_workers: 2
max_workers: 2

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/lockstep:0.1.0
  container_name: lockstep
  run_options: [--ulimit nofile=65536:65536, --shm-size=16g]

file_mounts:
  # Written beforehand by `ray get-auth-token --generate`.
  ~/.ray/auth_token: ~/.ray/auth_token

head_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --head --port=6379 --num-cpus=0 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
