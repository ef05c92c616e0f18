"""Quantises a stored matrix as it is loaded, with the same bits on every host."""

import os
from functools import cache
from importlib.util import find_spec

import numpy as np

from lockstep.kernels import host
from lockstep.kernels.interface import Stored
from lockstep.kernels.quantised import Codes, Format, Quantised
from lockstep.kernels.reference import quantise as reference

FORMATS = {
    "fp8": Format("fp8", 128, "float32"),
    "int8": Format("int8", 128, "bfloat16"),
    "int4": Format("int4", 32, "bfloat16"),
}

_STORED_TYPES = [np.dtype(np.uint16), np.dtype(np.float16), np.dtype(np.float32)]
_THREAD_SHARE = 1 << 17  # weights that repay starting a thread

_cores = cache(host.cores)


def _native(matrix: Stored, form: Format) -> Codes:
    from lockstep import _cpu

    (rows, columns), floats = matrix.shape, form.values == "fp8"
    codes = np.empty((rows, columns), np.uint8 if floats else np.int8)
    scales = np.empty((rows, -(-columns // form.block)), np.float32 if floats else np.uint16)
    threads = min(_cores(), matrix.size // _THREAD_SHARE + 1)
    portable = os.environ.get("LOCKSTEP_ISA") == "portable"
    stored = _STORED_TYPES.index(matrix.dtype)
    _cpu.quantise(matrix, stored, form.values, form.block, threads, portable, codes, scales)
    return Codes(codes, scales)


def quantised(stored: Stored, name: str) -> Quantised:
    """A view of the whole of `stored`, to be sliced afterwards: blocks count from its column 0."""
    form, (height, width) = FORMATS[name], stored.shape
    quantise = _native if find_spec("lockstep._cpu") else reference.quantise

    def unpack(rows: range, columns: range) -> Codes:
        first, last = columns.start // form.block, -(-columns.stop // form.block)
        begin = first * form.block
        own = stored[rows.start : rows.stop : rows.step, begin : last * form.block]
        part = quantise(own, form)
        scales = np.zeros((len(rows), -(-width // form.block)), part.scales.dtype)
        scales[:, first:last] = part.scales
        return Codes(part.codes[:, columns.start - begin : columns.stop - begin], scales)

    return Quantised(form, range(height), range(width), unpack)
