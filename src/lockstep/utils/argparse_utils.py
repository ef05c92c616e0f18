"""vLLM's path for these names."""

from lockstep.api.flags import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
