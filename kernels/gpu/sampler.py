"""The CPU's sampler, bit for bit. One program takes a row, in passes over its logits.

Weights are integers, so their sums have no order, and cut-offs are found by bisection, not sorting.
"""

from typing import Any

import torch
import triton.language as tl

from lockstep.kernels import sampling
from lockstep.kernels.gpu.functions import (
    INFINITY,
    exp,
    inline,
    is_finite,
    kernel,
    launch,
    power_of_two,
)


def _words(record: Any, names: str) -> list[Any]:
    """Where the named fields lie, in 32-bit words."""
    return [tl.constexpr(record.fields[name][1] // 4) for name in names.split()]


_ROW, _EDIT = tl.constexpr(sampling.ROW.itemsize // 4), tl.constexpr(sampling.EDIT.itemsize // 4)
_SEED, _PROMPT_KEY, _INDEX = _words(sampling.ROW, "seed prompt_key index")
_TOP_P, _TOP_K, _MIN_WEIGHT = _words(sampling.ROW, "top_p top_k min_weight")
_TEMPERATURE, _VOCABULARY, _MASK = _words(sampling.ROW, "temperature vocabulary mask")
_REPETITION, _FREQUENCY, _PRESENCE = _words(sampling.ROW, "repetition frequency presence")
_TARGET, _ALTERNATIVES = _words(sampling.ROW, "target alternatives")
_EDITS_BEGIN, _EDITS_END = _words(sampling.ROW, "edits_begin edits_end")
_BANS_BEGIN, _BANS_END = _words(sampling.ROW, "bans_begin bans_end")
_TOKEN, _BIAS, _SEEN, _COUNT = _words(sampling.EDIT, "token bias seen count")
_NOT_FINITE = tl.constexpr(sampling.NOT_FINITE)
_NOTHING_TO_DRAW = tl.constexpr(sampling.NOTHING_TO_DRAW)
_BEYOND = tl.constexpr(0x7FFFFFFF)  # more than any float's key
_LAST = tl.constexpr(-0x7FFFFFFF << 32)  # behind any token's standing


@inline
def _float(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.float32, bitcast=True)


@inline
def _unsigned(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.uint32, bitcast=True)


@inline
def _wide(at: tl.tensor) -> tl.tensor:
    return _unsigned(at).to(tl.uint64) | _unsigned(at + 1).to(tl.uint64) << 32


@inline
def _key(logit: tl.tensor) -> tl.tensor:
    """An integer that compares as the float does. Both zeros have the same."""
    bits = logit.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@inline
def _weight(share: tl.tensor) -> tl.tensor:
    return (share * 2.0**40).to(tl.int64)


@inline
def _standing(logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Greater for the better logit, and then for the lower id."""
    return _key(logit).to(tl.int64) << 32 | (token ^ _BEYOND).to(tl.int64)


@inline
def _token_of(standing: tl.tensor) -> tl.tensor:
    return (standing & _BEYOND).to(tl.int32) ^ _BEYOND


@inline
def _edit(
    row: tl.tensor,
    raw: tl.tensor,
    logits: tl.tensor,
    edits: tl.tensor,
    bans: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Copy the logits, with bias, penalties and bans. Each pass reads what other threads wrote."""
    lane = tl.arange(0, BLOCK)
    for base in range(0, count, BLOCK):
        at = base + lane
        tl.store(logits + at, tl.load(raw + at, at < count), at < count)
    tl.debug_barrier()
    end = tl.load(row + _EDITS_END)
    for base in range(tl.load(row + _EDITS_BEGIN), end, BLOCK):
        edit = edits + tl.minimum(base + lane, end - 1) * _EDIT
        token, times = tl.load(edit + _TOKEN), tl.load(edit + _COUNT)
        live = (base + lane < end) & (token < count)
        logit = tl.load(raw + token, live, 0.0) + _float(edit + _BIAS)
        repetition = _float(row + _REPETITION)
        repeated = tl.where(logit > 0, tl.div_rn(logit, repetition), logit * repetition)
        logit = tl.where(tl.load(edit + _SEEN) != 0, repeated, logit)
        counted = logit - _float(row + _FREQUENCY) * times.to(tl.float32) - _float(row + _PRESENCE)
        tl.store(logits + token, tl.where(times != 0, counted, logit), live)
    tl.debug_barrier()
    end = tl.load(row + _BANS_END)
    for base in range(tl.load(row + _BANS_BEGIN), end, BLOCK):
        token = tl.load(bans + base + lane, base + lane < end, count)
        tl.store(logits + token, -INFINITY, token < count)
    tl.debug_barrier()


@inline
def _cutoff(
    logits: tl.tensor, shares: tl.tensor, count: tl.tensor, goal: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The greatest key such that the tokens from it upwards weigh `goal`, and what those above it
    weigh. Without `shares` each weighs one. Both bounds move to keys that occur."""
    low, high = tl.full((), -_BEYOND, tl.int64), tl.full((), _BEYOND, tl.int64)
    above = tl.zeros((), tl.int64)
    while low < high:
        middle = ((low + high + 1) >> 1).to(tl.int32)
        weights = tl.zeros((BLOCK,), tl.int64)
        over, under = tl.full((BLOCK,), _BEYOND, tl.int32), tl.full((BLOCK,), -_BEYOND, tl.int32)
        for base in range(0, count, BLOCK):
            at = base + tl.arange(0, BLOCK)
            key = _key(tl.load(logits + at, at < count, -INFINITY))
            if shares is None:
                weight = (at < count).to(tl.int64)
            else:
                weight = _weight(tl.load(shares + at, at < count, 0.0))
            weights += tl.where(key >= middle, weight, 0)
            over = tl.where((weight > 0) & (key >= middle), tl.minimum(over, key), over)
            under = tl.where((weight > 0) & (key < middle), tl.maximum(under, key), under)
        reached = tl.sum(weights)
        if reached >= goal:
            low = tl.min(over).to(tl.int64)
        else:
            high, above = tl.max(under).to(tl.int64), reached
    return low.to(tl.int32), above


@inline
def _draw(
    row: tl.tensor,
    logits: tl.tensor,
    shares: tl.tensor,
    count: tl.tensor,
    top: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    lane, top_k, least = tl.arange(0, BLOCK), tl.load(row + _TOP_K), -_BEYOND
    if (top_k > 0) & (top_k < count):
        least = _cutoff(logits, None, count, top_k, BLOCK)[0]
    weights, min_weight = tl.zeros((BLOCK,), tl.int64), _wide(row + _MIN_WEIGHT).to(tl.int64)
    for base in range(0, count, BLOCK):
        logit = tl.load(logits + base + lane, base + lane < count, -INFINITY)
        share = exp(logit - top)
        share = tl.where((_key(logit) >= least) & (_weight(share) >= min_weight), share, 0.0)
        tl.store(shares + base + lane, share, base + lane < count)
        weights += _weight(share)
    tl.debug_barrier()

    # The nucleus is every token above the key `edge`, and the first `ties` of those at it.
    total, top_p = tl.sum(weights), _wide(row + _TOP_P)
    edge, ties, tie_weight = -_BEYOND, tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    if top_p != 0:
        whole = total.to(tl.uint64)
        goal = tl.umulhi(top_p, whole).to(tl.int64) + (top_p * whole != 0).to(tl.int64)
        edge, above = _cutoff(logits, shares, count, goal, BLOCK)
        size = tl.abs(edge).to(tl.float32, bitcast=True)
        tie_weight = _weight(exp(tl.where(edge < 0, -size, size) - top))
        ties = (goal - above + tie_weight - 1) // tie_weight
        total = above + ties * tie_weight

    key_low, key_high = _unsigned(row + _PROMPT_KEY), _unsigned(row + _PROMPT_KEY + 1)
    zero = tl.zeros((), tl.uint32)
    drawn = tl.philox(_wide(row + _SEED), _unsigned(row + _INDEX), zero, key_low, key_high, 10)
    uniform = drawn[0].to(tl.uint64) | drawn[1].to(tl.uint64) << 32
    point = tl.umulhi(uniform, total.to(tl.uint64)).to(tl.int64)

    token, start = -1, 0
    while (token < 0) & (start < count):
        key = _key(tl.load(logits + start + lane, start + lane < count, -INFINITY))
        weight = _weight(tl.load(shares + start + lane, start + lane < count, 0.0))
        weight, tied = tl.where(key > edge, weight, 0), (key == edge).to(tl.int32)
        kept = tl.minimum(tl.sum(tied).to(tl.int64), ties)
        passed = tl.sum(weight) + kept * tie_weight
        if passed > point:
            weight += tl.where((tied != 0) & (tl.cumsum(tied, 0) <= ties), tie_weight, 0)
            token = start + tl.sum((tl.cumsum(weight, 0) <= point).to(tl.int32))
        point, ties, start = point - passed, ties - kept, start + BLOCK
    return token


@inline
def _choose(
    row: tl.tensor,
    logits: tl.tensor,
    shares: tl.tensor,
    masks: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    temperature, mask = _float(row + _TEMPERATURE), tl.load(row + _MASK)
    best = tl.full((BLOCK,), _LAST, tl.int64)
    for base in range(0, count, BLOCK):
        at = base + tl.arange(0, BLOCK)
        words = masks + mask.to(tl.int64) * tl.cdiv(width, 32) + (at >> 5)
        allowed = tl.load(words, (mask >= 0) & (at < count), -1) >> (at & 31) & 1
        logit = tl.where(allowed != 0, tl.load(logits + at, at < count, -INFINITY), -INFINITY)
        if temperature != 0:
            logit = tl.div_rn(logit, temperature)
        tl.store(logits + at, logit, at < count)
        best = tl.maximum(best, _standing(logit, at))
    tl.debug_barrier()
    token = _token_of(tl.max(best))
    top = tl.load(logits + token)
    if tl.abs(top) == INFINITY:
        token = tl.full((), _NOTHING_TO_DRAW, tl.int32)
    elif temperature != 0:
        token = _draw(row, logits, shares, count, top, BLOCK)
    return token


@inline
def _log_total(total: tl.tensor) -> tl.tensor:
    """log(total * 2^-40) for a total of at least 2^40, by the series of atanh in float64."""
    bits = total.to(tl.float64).to(tl.int64, bitcast=True)
    exponent = ((bits >> 52) - 1023 - 40).to(tl.float64)
    m = (bits & ((1 << 52) - 1) | 1023 << 52).to(tl.float64, bitcast=True)
    s = (m - 1) / (m + 1)
    series = tl.zeros((), tl.float64)
    for term in tl.static_range(10):
        series = series * (s * s) + tl.full((), 1 / (19 - 2 * term), tl.float64)
    return (exponent * tl.full((), 0.6931471805599453, tl.float64) + 2 * s * series).to(tl.float32)


@inline
def _score(
    row: tl.tensor,
    raw: tl.tensor,
    out: tl.tensor,
    token: tl.tensor,
    top: tl.tensor,
    width: tl.tensor,
    most: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    lane, count = tl.arange(0, BLOCK), tl.load(row + _VOCABULARY)
    own = tl.load(raw + token)
    weights, ahead = tl.zeros((BLOCK,), tl.int64), tl.zeros((BLOCK,), tl.int32)
    for base in range(0, width, BLOCK):
        at = base + lane
        logit = tl.load(raw + at, at < width, -INFINITY)
        weights += _weight(exp(logit - top))
        ahead += ((at < count) & tl.where(at < token, logit >= own, logit > own)).to(tl.int32)
    log_total = _log_total(tl.sum(weights))
    tl.store(out + 1, (own - top - log_total).to(tl.int32, bitcast=True))

    alternatives = tl.minimum(tl.load(row + _ALTERNATIVES), count)
    tl.store(out + 2, tl.sum(ahead) + 1, alternatives >= 0)
    before = tl.full((), -_LAST, tl.int64)
    for nth in range(alternatives):
        best = tl.full((BLOCK,), _LAST, tl.int64)
        for base in range(0, count, BLOCK):
            at = base + lane
            standing = _standing(tl.load(raw + at, at < count, -INFINITY), at)
            best = tl.where(standing < before, tl.maximum(best, standing), best)
        before = tl.max(best)
        logprob = tl.load(raw + _token_of(before)) - top - log_total
        tl.store(out + 3 + nth, _token_of(before))
        tl.store(out + 3 + most + nth, logprob.to(tl.int32, bitcast=True))


@kernel("settings edits bans masks most")
def _sample(
    all_logits: tl.tensor,
    settings: tl.tensor,
    edits: tl.tensor,
    bans: tl.tensor,
    masks: tl.tensor,
    scratch: tl.tensor,
    results: tl.tensor,
    width: tl.tensor,
    most: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    nth = tl.program_id(0).to(tl.int64)
    row, raw, out = settings + nth * _ROW, all_logits + nth * width, results + nth * (3 + 2 * most)
    tops = tl.full((BLOCK,), -INFINITY, tl.float32)
    for base in range(0, width, BLOCK):
        at = base + tl.arange(0, BLOCK)
        logit = tl.load(raw + tl.minimum(at, width - 1))
        tops = tl.maximum(tops, tl.where(is_finite(logit), logit, INFINITY))
    top, token = tl.max(tops), tl.load(row + _TARGET)
    if top == INFINITY:
        token = tl.full((), _NOT_FINITE, tl.int32)
    elif token < 0:
        logits, count = scratch + nth * 2 * width, tl.load(row + _VOCABULARY)
        _edit(row, raw, logits, edits, bans, count, BLOCK)
        token = _choose(row, logits, logits + width, masks, width, count, BLOCK)
    tl.store(out, token)
    if token >= 0:
        _score(row, raw, out, token, top, width, most, BLOCK)


def sample(logits: torch.Tensor, arguments: list[torch.Tensor], most: int) -> torch.Tensor:
    """`arguments` are a `SampleBatch`'s arrays, as words. A row of the result is the words of the
    token, its logprob, its rank, `most` alternatives and their logprobs."""
    rows, width = logits.shape
    scratch = logits.new_empty((rows, 2, width))
    results = logits.new_zeros((rows, 3 + 2 * most), dtype=torch.int32)
    block = min(max(power_of_two(width), 512), 4096)
    launch(
        _sample,
        (rows,),
        *(logits, *arguments, scratch, results, width, most),
        BLOCK=block,
        num_warps=min(16, block // 128),
    )
    return results
