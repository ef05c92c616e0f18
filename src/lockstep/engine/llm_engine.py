"""vLLM's path for these names."""

from lockstep.api.engine import LLMEngine

__all__ = ["LLMEngine"]
