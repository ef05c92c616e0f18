# Two CPU ranks, on two hosts if the cluster has them.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
tensor_parallel_size: 2
placement: spread
kv_cache_memory_bytes: 512M
