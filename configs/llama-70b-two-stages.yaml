# A 70B model on two hosts of 8 GPUs each, with a stage on each host. Only the residual crosses
# between them, so they need no fast link. The model is gated: set HF_TOKEN where the head is started.
model: meta-llama/Llama-3.1-70B-Instruct
device: cuda
ray_address: auto
pipeline_parallel_size: 2
tensor_parallel_size: 8
network_interface: eth0
max_model_len: 32768
placement_timeout: 900
capacity_timeout: 1800
