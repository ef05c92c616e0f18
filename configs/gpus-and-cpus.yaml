# One deployment on three kinds of hardware. Every replica gives the same bits, and takes over the
# others' requests. The CPU replica serves when the GPUs are full or gone.
model: Qwen/Qwen2.5-7B-Instruct
ray_address: auto
max_model_len: 8192
replicas:
  - count: 2
    accelerator_type: H100
  - accelerator_type: A100
    tensor_parallel_size: 2
  - device: cpu
    tensor_parallel_size: 2
    cpus_per_rank: 32
    kv_cache_memory_bytes: 8G
    max_num_seqs: 16
