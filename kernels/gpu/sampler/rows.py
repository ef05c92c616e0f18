"""A row's settings as the kernels read them, and the integers that stand for its logits."""

from typing import Any

import triton.language as tl

from lockstep.kernels import sampling
from lockstep.kernels.gpu.functions import inline


def _words(record: Any, names: str) -> list[Any]:
    """Where the named fields lie, in 32-bit words."""
    return [tl.constexpr(record.fields[name][1] // 4) for name in names.split()]


ROW, EDIT = tl.constexpr(sampling.ROW.itemsize // 4), tl.constexpr(sampling.EDIT.itemsize // 4)
SEED, PROMPT_KEY, INDEX = _words(sampling.ROW, "seed prompt_key index")
TOP_P, TOP_K, MIN_WEIGHT = _words(sampling.ROW, "top_p top_k min_weight")
TEMPERATURE, VOCABULARY, MASK = _words(sampling.ROW, "temperature vocabulary mask")
REPETITION, FREQUENCY, PRESENCE = _words(sampling.ROW, "repetition frequency presence")
TARGET, ALTERNATIVES = _words(sampling.ROW, "target alternatives")
EDITS_BEGIN, EDITS_END = _words(sampling.ROW, "edits_begin edits_end")
BANS_BEGIN, BANS_END = _words(sampling.ROW, "bans_begin bans_end")
PROCESSED, AS_LOGITS = _words(sampling.ROW, "processed as_logits")
TOKEN, BIAS, SEEN, COUNT = _words(sampling.EDIT, "token bias seen count")
NOT_FINITE = tl.constexpr(sampling.NOT_FINITE)
NOTHING_TO_DRAW = tl.constexpr(sampling.NOTHING_TO_DRAW)
BEYOND = tl.constexpr(0x7FFFFFFF)  # more than any float's key
LAST = tl.constexpr(-0x7FFFFFFF << 32)  # behind any token's standing


@inline
def float_at(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.float32, bitcast=True)


@inline
def unsigned_at(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.uint32, bitcast=True)


@inline
def wide_at(at: tl.tensor) -> tl.tensor:
    return unsigned_at(at).to(tl.uint64) | unsigned_at(at + 1).to(tl.uint64) << 32


@inline
def key_of(logit: tl.tensor) -> tl.tensor:
    """An integer that compares as the float does. Both zeros have the same."""
    bits = logit.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@inline
def weight_of(share: tl.tensor) -> tl.tensor:
    return (share * 2.0**40).to(tl.int64)


@inline
def standing_of(logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Greater for the better logit, and then for the lower id."""
    return key_of(logit).to(tl.int64) << 32 | (token ^ BEYOND).to(tl.int64)


@inline
def token_of(standing: tl.tensor) -> tl.tensor:
    return (standing & BEYOND).to(tl.int32) ^ BEYOND


@inline
def logit_of(key: tl.tensor) -> tl.tensor:
    size = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size)
