"""Tells the failures that another cluster might not have from those that a request always has."""

import re

_OF_THE_CLUSTER = re.compile(
    r"this request brought down a group of ranks|a prompt of \d+ tokens with up to \d+ more needs"
)


def is_clusters_fault(error: str) -> bool:
    """Whether ranks died under the request, or the KV cache is too small for it."""
    return bool(_OF_THE_CLUSTER.match(error))
