"""vLLM's path for these names."""

from lockstep.api.outputs import Logprob

__all__ = ["Logprob"]
