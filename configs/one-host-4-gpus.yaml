model: Qwen/Qwen2.5-32B-Instruct
device: cuda
tensor_parallel_size: 4
max_model_len: 16384
