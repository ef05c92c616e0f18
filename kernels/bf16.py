"""bf16 on the host, where numpy holds it as uint16."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def widen(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def as_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    return widen(values) if values.dtype == np.uint16 else values.astype(np.float32)


def rounded(values: NDArray[Any]) -> NDArray[np.float32]:
    """Round to bf16 as the kernels do: to nearest even, with +0 below 2^-50 and a single NaN."""
    bits = as_float32(values).view(np.uint32)
    size = bits & np.uint32(0x7FFFFFFF)
    result = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) & np.uint32(0xFFFF0000)
    result[size < (127 - 50) << 23] = 0
    result[size > 0x7F800000] = 0x7FC00000
    return result.view(np.float32)


def narrow(values: NDArray[Any]) -> NDArray[np.uint16]:
    return (rounded(values).view(np.uint32) >> 16).astype(np.uint16)
