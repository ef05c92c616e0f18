"""vLLM's path for these names."""

from lockstep.api.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
