"""Quantises a stored matrix as it is loaded, with the same bits on every host."""

import numpy as np

from lockstep.kernels.interface import Stored
from lockstep.kernels.quantised import Codes, Format, Quantised
from lockstep.kernels.reference import quantise as reference

FORMATS = {
    "fp8": Format("fp8", 128, "float32"),
    "int8": Format("int8", 128, "bfloat16"),
    "int4": Format("int4", 32, "bfloat16"),
}


def quantised(stored: Stored, name: str) -> Quantised:
    """A view of the whole of `stored`, to be sliced afterwards: blocks count from its column 0."""
    form = FORMATS[name]
    height, width = stored.shape

    def unpack(rows: range, columns: range) -> Codes:
        first, last = columns.start // form.block, -(-columns.stop // form.block)
        begin = first * form.block
        own = stored[rows.start :: rows.step][: len(rows), begin : last * form.block]
        part = reference.quantise(own, form)
        scales = np.zeros((len(rows), -(-width // form.block)), part.scales.dtype)
        scales[:, first:last] = part.scales
        return Codes(part.codes[:, columns.start - begin : columns.stop - begin], scales)

    return Quantised(form, range(height), range(width), unpack)
