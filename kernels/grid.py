"""The sizes that arithmetic 2 fixes, and where a dot product's groups lie."""

from collections.abc import Sequence

GROUP = 128
"""The most inputs of a matmul whose products are summed exactly."""

SPAN = 1024
"""Inputs of `matmul` whose groups are added up apart, so that programs can share one output."""

LARGEST_HEAD = 256
"""A head is one group, and the rounding's bound holds up to this size."""

DOUBLE_HEAD = 2 * LARGEST_HEAD
"""The one larger size. Each half of such a head is a group."""

TOO_LARGE = 2.0**40
"""A group with such an element is not rounded, since its products could overflow."""

BLOCK = 64
"""Positions whose probabilities share a unit."""

SEGMENT = 512
"""Positions with a softmax of their own, so that threads or programs can share one context."""

FRACTION_BITS = 20
"""Of the integers that ranks add."""


def group_borders(borders: Sequence[int]) -> list[int]:
    """Cut the slices between `borders` again, at each multiple of `GROUP`."""
    first = -(-borders[0] // GROUP) * GROUP
    return sorted({*borders, *range(first, borders[-1], GROUP)})
