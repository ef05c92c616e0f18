# Two hosts of four 80 GB GPUs. The model is gated: set HF_TOKEN where the head is started.
model: meta-llama/Llama-3.1-70B-Instruct
device: cuda
tensor_parallel_size: 8
placement: pack
network_interface: eth0
max_model_len: 32768
placement_timeout: 900
capacity_timeout: 1800
