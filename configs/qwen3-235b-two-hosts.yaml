# Qwen3-235B-A22B on two hosts of four 80 GB GPUs, with a stage on each host. An expert's 12 slices
# divide evenly among 4 ranks. With 8 GPUs in a host they do not: add enable_expert_parallel: true.
model: Qwen/Qwen3-235B-A22B
device: cuda
ray_address: auto
pipeline_parallel_size: 2
tensor_parallel_size: 4
network_interface: eth0
max_model_len: 32768
placement_timeout: 900
capacity_timeout: 3600
