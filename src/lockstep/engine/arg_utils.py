"""vLLM's path for these names."""

from lockstep.api.config.engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
