"""vLLM's path for these names."""

from lockstep.api.text.tokenizer_files import get_tokenizer

__all__ = ["get_tokenizer"]
