# One rank in the caller's process: lockstep serve --config configs/laptop.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
max_model_len: 4096
kv_cache_memory_bytes: 1G
