"""vLLM's path for these names."""

from lockstep.api.outputs import CompletionOutput, RequestOutput

__all__ = ["CompletionOutput", "RequestOutput"]
