"""A trainer whose logprobs are the engine's, bit for bit. docs/training.md says how to use it."""

from lockstep.workers.training.logprobs import logprobs
from lockstep.workers.training.matching import match

__all__ = ["logprobs", "match"]
