"""vLLM's path for these names."""

import uuid

from lockstep.api.config.flags import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser", "random_uuid"]


def random_uuid() -> str:
    return uuid.uuid4().hex
