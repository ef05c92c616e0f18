"""The sampler's kernels that take one piece of a row.

A row's scratch has its edited logits, their shares, and its list of token ids. Each piece leaves
some facts for the next launch.
"""

import triton.language as tl

from lockstep.kernels.gpu.functions import INFINITY, exp, inline, is_finite, kernel
from lockstep.kernels.gpu.sampler import rows as r

LEVELS = tl.constexpr(8)
"""Level `i` has the tokens down to `3 * (i + 1)` below the best logit, and the last has all."""

# A piece's facts: its tokens and their weight in each level, and then single numbers.
COUNTS, WEIGHTS = tl.constexpr(0), LEVELS
BEST, RAW_BEST, RAW_WEIGHT, FACTS = (tl.constexpr(2 * LEVELS.value + nth) for nth in range(4))


@inline
def of_pieces(
    facts: tl.tensor,
    width: tl.tensor,
    other: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tensor:
    """One fact of each piece of this program's row."""
    piece, pieces = tl.arange(0, PIECES), tl.cdiv(width, BLOCK)
    at = facts + (tl.program_id(0).to(tl.int64) * pieces + piece) * FACTS
    return tl.load(at, piece < pieces, other)


@inline
def best_of(
    facts: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr, PIECES: tl.constexpr
) -> tl.tensor:
    """The row's best token and its logit, given where the first piece has its own."""
    standing = tl.max(of_pieces(facts, width, r.LAST, BLOCK, PIECES))
    return r.token_of(standing), r.logit_of((standing >> 32).to(tl.int32))


@inline
def draws(row: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Whether the row needs weights. `top` is its best edited logit."""
    return (tl.load(row + r.TARGET) < 0) & (r.float_at(row + r.TEMPERATURE) != 0) & is_finite(top)


@inline
def has_top_k(row: tl.tensor) -> tl.tensor:
    top_k = tl.load(row + r.TOP_K)
    return (top_k > 0) & (top_k < tl.load(row + r.VOCABULARY))


@inline
def nucleus_goal(row: tl.tensor, total: tl.tensor) -> tl.tensor:
    top_p, whole = r.wide_at(row + r.TOP_P), total.to(tl.uint64)
    return tl.umulhi(top_p, whole).to(tl.int64) + (top_p * whole != 0).to(tl.int64)


@inline
def level_of(
    row: tl.tensor, facts: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr, PIECES: tl.constexpr
) -> tl.tensor:
    """The first level that holds all that the row's first cut keeps, or -1 if it has no cut."""
    piece, pieces = tl.arange(0, PIECES)[:, None], tl.cdiv(width, BLOCK)
    at = facts + (tl.program_id(0).to(tl.int64) * pieces + piece) * FACTS
    at += tl.arange(0, LEVELS)[None, :]
    level = -1
    if has_top_k(row):
        counts = tl.sum(tl.load(at + COUNTS, piece < pieces, 0), 0)
        level = tl.sum((counts < tl.load(row + r.TOP_K)).to(tl.int32))
    elif r.wide_at(row + r.TOP_P) != 0:
        weights = tl.sum(tl.load(at + WEIGHTS, piece < pieces, 0), 0)
        level = tl.sum((weights < nucleus_goal(row, tl.max(weights))).to(tl.int32))
    return level


@inline
def _within(level: tl.tensor, depth: tl.tensor) -> tl.tensor:
    return (level == LEVELS - 1) | (depth <= (level + 1) * 3.0)


@inline
def _place(facts: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """This program's row, its token ids and its facts."""
    nth, piece = tl.program_id(0).to(tl.int64), tl.program_id(1)
    own = facts + (nth * tl.num_programs(1) + piece) * FACTS
    return nth, piece * BLOCK + tl.arange(0, BLOCK), own


@inline
def _apply_edits(
    row: tl.tensor,
    raw: tl.tensor,
    logits: tl.tensor,
    edits: tl.tensor,
    bans: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Bias, penalties and bans within this piece. Each pass follows what other threads wrote."""
    lane, piece = tl.arange(0, BLOCK), tl.program_id(1)
    tl.debug_barrier()
    end = tl.load(row + r.EDITS_END)
    for base in range(tl.load(row + r.EDITS_BEGIN), end, BLOCK):
        entry = edits + tl.minimum(base + lane, end - 1) * r.EDIT
        token, times = tl.load(entry + r.TOKEN), tl.load(entry + r.COUNT)
        live = (base + lane < end) & (token < count) & (token // BLOCK == piece)
        logit = tl.load(raw + token, live, 0.0) + r.float_at(entry + r.BIAS)
        repetition = r.float_at(row + r.REPETITION)
        repeated = tl.where(logit > 0, tl.div_rn(logit, repetition), logit * repetition)
        logit = tl.where(tl.load(entry + r.SEEN) != 0, repeated, logit)
        counted = logit - r.float_at(row + r.FREQUENCY) * times.to(tl.float32)
        counted -= r.float_at(row + r.PRESENCE)
        tl.store(logits + token, tl.where(times != 0, counted, logit), live)
    tl.debug_barrier()
    end = tl.load(row + r.BANS_END)
    for base in range(tl.load(row + r.BANS_BEGIN), end, BLOCK):
        token = tl.load(bans + base + lane, base + lane < end, count)
        tl.store(logits + token, -INFINITY, (token < count) & (token // BLOCK == piece))
    tl.debug_barrier()


@kernel("settings edits bans masks")
def edit(
    all_logits: tl.tensor,
    settings: tl.tensor,
    edits: tl.tensor,
    bans: tl.tensor,
    masks: tl.tensor,
    scratch: tl.tensor,
    facts: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A raw logit that is not finite counts as the best, and as infinity."""
    nth, at, own = _place(facts, BLOCK)
    row, raw, logits = settings + nth * r.ROW, all_logits + nth * width, scratch + nth * 3 * width
    logit = tl.load(raw + at, at < width, 0.0)
    standing = r.standing_of(tl.where(is_finite(logit), logit, INFINITY), at)
    tl.store(own + RAW_BEST, tl.max(tl.where(at < width, standing, r.LAST)))
    best = tl.full((), r.LAST, tl.int64)
    if tl.load(row + r.TARGET) < 0:
        count, mask = tl.load(row + r.VOCABULARY), tl.load(row + r.MASK)
        tl.store(logits + at, logit, at < count)
        _apply_edits(row, raw, logits, edits, bans, count, BLOCK)
        words = masks + mask.to(tl.int64) * tl.cdiv(width, 32) + (at >> 5)
        allowed = tl.load(words, (mask >= 0) & (at < count), -1) >> (at & 31) & 1
        edited = tl.where(allowed != 0, tl.load(logits + at, at < count, -INFINITY), -INFINITY)
        temperature = r.float_at(row + r.TEMPERATURE)
        if temperature != 0:
            edited = tl.div_rn(edited, temperature)
        tl.store(logits + at, edited, at < count)
        best = tl.max(r.standing_of(edited, at))
    tl.store(own + BEST, best)


@kernel("settings")
def weigh(
    all_logits: tl.tensor,
    settings: tl.tensor,
    scratch: tl.tensor,
    facts: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    nth, at, own = _place(facts, BLOCK)
    row, logits = settings + nth * r.ROW, scratch + nth * 3 * width
    raw = tl.load(all_logits + nth * width + at, at < width, -INFINITY)
    raw_top = best_of(facts + RAW_BEST, width, BLOCK, PIECES)[1]
    tl.store(own + RAW_WEIGHT, tl.sum(r.weight_of(exp(raw - raw_top))))
    top = best_of(facts + BEST, width, BLOCK, PIECES)[1]
    if draws(row, top) & is_finite(raw_top):
        inside = at < tl.load(row + r.VOCABULARY)
        below = tl.load(logits + at, inside, -INFINITY) - top
        share = exp(below)
        share = tl.where(
            r.weight_of(share) >= r.wide_at(row + r.MIN_WEIGHT).to(tl.int64), share, 0.0
        )
        tl.store(logits + width + at, share, inside)
        level = tl.arange(0, LEVELS)
        held = _within(level[:, None], -below[None, :]) & inside[None, :]
        tl.store(own + COUNTS + level, tl.sum(held.to(tl.int32), 1))
        tl.store(own + WEIGHTS + level, tl.sum(tl.where(held, r.weight_of(share)[None, :], 0), 1))


@kernel("settings")
def shortlist(
    settings: tl.tensor,
    scratch: tl.tensor,
    facts: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """List the ids of the level's tokens, in order."""
    nth, at, _ = _place(facts, BLOCK)
    row, logits = settings + nth * r.ROW, scratch + nth * 3 * width
    raw_top = best_of(facts + RAW_BEST, width, BLOCK, PIECES)[1]
    top = best_of(facts + BEST, width, BLOCK, PIECES)[1]
    if draws(row, top) & is_finite(raw_top):
        level = level_of(row, facts, width, BLOCK, PIECES)
        if level >= 0:
            counts = of_pieces(facts + COUNTS + level, width, 0, BLOCK, PIECES)
            before = tl.sum(tl.where(tl.arange(0, PIECES) < tl.program_id(1), counts, 0))
            inside = at < tl.load(row + r.VOCABULARY)
            held = _within(level, -(tl.load(logits + at, inside, 0.0) - top)) & inside
            place = before + tl.cumsum(held.to(tl.int32), 0) - 1
            ids = (logits + 2 * width).to(tl.pointer_type(tl.int32))
            tl.store(ids + place, at, held)
