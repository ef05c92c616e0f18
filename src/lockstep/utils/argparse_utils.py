"""vLLM's path for these names."""

from lockstep.api.config.flags import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
