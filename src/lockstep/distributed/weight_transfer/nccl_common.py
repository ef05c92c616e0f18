"""vLLM's path for these names."""

from lockstep.cluster.weights.nccl import trainer_init

__all__ = ["trainer_init"]
