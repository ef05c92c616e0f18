"""vLLM's path for these names."""

from lockstep.api.tokenizer import get_tokenizer

__all__ = ["get_tokenizer"]
