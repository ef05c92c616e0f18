# Four replicas of two GPUs each, behind one router.
model: Qwen/Qwen2.5-7B-Instruct
device: cuda
tensor_parallel_size: 2
data_parallel_size: 4
max_restarts: 8
host: 0.0.0.0  # Set LOCKSTEP_API_KEY.
port: 8000
