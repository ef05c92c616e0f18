"""vLLM's path for these names."""

from lockstep.api.async_llm import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
