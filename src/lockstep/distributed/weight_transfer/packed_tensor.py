"""vLLM's path for these names."""

from lockstep.cluster.weights.nccl import packed_nccl_broadcast_producer

__all__ = ["packed_nccl_broadcast_producer"]
