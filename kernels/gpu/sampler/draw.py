"""The sampler's last kernel, in which a program takes a row. Cuts are found by bisection."""

import triton.language as tl

from lockstep.kernels.gpu.functions import INFINITY, exp, inline, is_finite, kernel
from lockstep.kernels.gpu.sampler import pieces as p
from lockstep.kernels.gpu.sampler import rows as r


@inline
def _listed(logits: tl.tensor, width: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The ids, keys and weights at some places of a row's list."""
    token = tl.load((logits + 2 * width).to(tl.pointer_type(tl.int32)) + at, at < count, 0)
    key = r.key_of(tl.load(logits + token, at < count, -INFINITY))
    return token, key, r.weight_of(tl.load(logits + width + token, at < count, 0.0))


@inline
def _cutoff(
    logits: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    goal: tl.tensor,
    WEIGHED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The greatest key such that the listed tokens from it upwards weigh `goal`, and what those
    above it weigh. Unless `WEIGHED`, each weighs one. Both bounds move to keys that occur."""
    low, high = tl.full((), -r.BEYOND, tl.int64), tl.full((), r.BEYOND, tl.int64)
    above = tl.zeros((), tl.int64)
    while low < high:
        middle = ((low + high + 1) >> 1).to(tl.int32)
        weights = tl.zeros((BLOCK,), tl.int64)
        over, under = tl.full((BLOCK,), r.BEYOND, tl.int32), tl.full((BLOCK,), -r.BEYOND, tl.int32)
        for base in range(0, count, BLOCK):
            at = base + tl.arange(0, BLOCK)
            _, key, weight = _listed(logits, width, at, count)
            if not WEIGHED:
                weight = (at < count).to(tl.int64)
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
def _point(row: tl.tensor, total: tl.tensor) -> tl.tensor:
    key_low, key_high = r.unsigned_at(row + r.PROMPT_KEY), r.unsigned_at(row + r.PROMPT_KEY + 1)
    seed, index = r.wide_at(row + r.SEED), r.unsigned_at(row + r.INDEX)
    drawn = tl.philox(seed, index, tl.zeros((), tl.uint32), key_low, key_high, 10)
    uniform = drawn[0].to(tl.uint64) | drawn[1].to(tl.uint64) << 32
    return tl.umulhi(uniform, total.to(tl.uint64)).to(tl.int64)


@inline
def _draw_from_all(
    row: tl.tensor, shares: tl.tensor, totals: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """`totals` has each piece's weight."""
    point = _point(row, tl.sum(totals))
    passed = tl.cumsum(totals, 0) <= point
    point -= tl.sum(tl.where(passed, totals, 0))
    start = tl.sum(passed.to(tl.int32)) * BLOCK
    at = start + tl.arange(0, BLOCK)
    weight = r.weight_of(tl.load(shares + at, at < tl.load(row + r.VOCABULARY), 0.0))
    return start + tl.sum((tl.cumsum(weight, 0) <= point).to(tl.int32))


@inline
def _draw_from_list(
    row: tl.tensor,
    logits: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    total: tl.tensor,
    top: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """`total` is the whole row's weight. What is kept is every token above the key `edge`, and the
    first `ties` of those at it. It returns both beside the token."""
    lane = tl.arange(0, BLOCK)
    edge, ties, tie_weight = -r.BEYOND, tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    if p.has_top_k(row):
        edge = _cutoff(logits, width, count, tl.load(row + r.TOP_K), False, BLOCK)[0] - 1
        weights = tl.zeros((BLOCK,), tl.int64)
        for base in range(0, count, BLOCK):
            _, key, weight = _listed(logits, width, base + lane, count)
            weights += tl.where(key > edge, weight, 0)
        total = tl.sum(weights)
    if r.wide_at(row + r.TOP_P) != 0:
        goal = p.nucleus_goal(row, total)
        edge, above = _cutoff(logits, width, count, goal, True, BLOCK)
        tie_weight = r.weight_of(exp(r.logit_of(edge) - top))
        ties = (goal - above + tie_weight - 1) // tie_weight
        total = above + ties * tie_weight

    point, token, start, all_ties = _point(row, total), -1, 0, ties
    while (token < 0) & (start < count):
        ids, key, weight = _listed(logits, width, start + lane, count)
        weight, tied = tl.where(key > edge, weight, 0), (key == edge).to(tl.int32)
        kept = tl.minimum(tl.sum(tied).to(tl.int64), ties)
        passed = tl.sum(weight) + kept * tie_weight
        if passed > point:
            weight += tl.where((tied != 0) & (tl.cumsum(tied, 0) <= ties), tie_weight, 0)
            beyond = (tl.cumsum(weight, 0) > point) & (start + lane < count)
            token = tl.min(tl.where(beyond, ids, r.BEYOND))
        point, ties, start = point - passed, ties - kept, start + BLOCK
    return token, edge, all_ties


@inline
def _complete_processed(
    row: tl.tensor,
    raw: tl.tensor,
    logits: tl.tensor,
    width: tl.tensor,
    edge: tl.tensor,
    ties: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Masks the edited logits that the cuts left no weight, and adds the padding ids'.

    Returns the row's largest, and its total weight.
    """
    lane, count = tl.arange(0, BLOCK), tl.load(row + r.VOCABULARY)
    temperature = r.float_at(row + r.TEMPERATURE)
    asked = (r.wide_at(row + r.MIN_WEIGHT) | r.wide_at(row + r.TOP_P)) != 0
    cuts = (temperature != 0) & (asked | p.has_top_k(row))
    padded = (tl.load(row + r.MASK) < 0) & (cuts == 0)
    tops = tl.full((BLOCK,), -INFINITY, tl.float32)
    tl.debug_barrier()
    for base in range(0, width, BLOCK):
        at = base + lane
        logit = tl.load(logits + at, at < count, -INFINITY)
        if cuts:
            key = r.key_of(logit)
            tied = (key == edge).to(tl.int32)
            kept = (key > edge) | ((tied != 0) & (tl.cumsum(tied, 0) <= ties))
            weight = r.weight_of(tl.load(logits + width + at, at < count, 0.0))
            logit = tl.where(kept & (weight > 0), logit, -INFINITY)
            ties -= tl.sum(tied)
        padding = tl.load(raw + at, padded & (at >= count) & (at < width), -INFINITY)
        padding = tl.div_rn(padding, tl.where(temperature != 0, temperature, 1.0))
        logit = tl.where(is_finite(padding), padding, logit)
        tl.store(logits + at, logit, at < width)
        tops = tl.maximum(tops, logit)
    tl.debug_barrier()
    top, total = tl.max(tops), tl.zeros((), tl.int64)
    for base in range(0, width, BLOCK):
        logit = tl.load(logits + base + lane, base + lane < width, -INFINITY)
        total += tl.sum(r.weight_of(exp(logit - top)))
    return top, total


@inline
def _score(row: tl.tensor, logit: tl.tensor, top: tl.tensor, log_total: tl.tensor) -> tl.tensor:
    score = tl.where(tl.load(row + r.AS_LOGITS) != 0, logit, logit - top - log_total)
    return score.to(tl.int32, bitcast=True)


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
def _rank(
    row: tl.tensor,
    shown: tl.tensor,
    out: tl.tensor,
    token: tl.tensor,
    top: tl.tensor,
    log_total: tl.tensor,
    most: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The token's rank and the alternatives, in a pass for each."""
    lane, count = tl.arange(0, BLOCK), tl.load(row + r.VOCABULARY)
    own, ahead = tl.load(shown + token), tl.zeros((BLOCK,), tl.int32)
    for base in range(0, count, BLOCK):
        logit = tl.load(shown + base + lane, base + lane < count, -INFINITY)
        ahead += tl.where(base + lane < token, logit >= own, logit > own).to(tl.int32)
    tl.store(out + 2, tl.sum(ahead) + 1)
    before = tl.full((), -r.LAST, tl.int64)
    for nth in range(tl.minimum(tl.load(row + r.ALTERNATIVES), count)):
        best = tl.full((BLOCK,), r.LAST, tl.int64)
        for base in range(0, count, BLOCK):
            at = base + lane
            standing = r.standing_of(tl.load(shown + at, at < count, -INFINITY), at)
            best = tl.where(standing < before, tl.maximum(best, standing), best)
        before = tl.max(best)
        score = _score(row, tl.load(shown + r.token_of(before)), top, log_total)
        tl.store(out + 3 + nth, r.token_of(before))
        tl.store(out + 3 + most + nth, score)


@kernel("settings most")
def finish(
    all_logits: tl.tensor,
    settings: tl.tensor,
    scratch: tl.tensor,
    facts: tl.tensor,
    results: tl.tensor,
    width: tl.tensor,
    most: tl.tensor,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    nth = tl.program_id(0).to(tl.int64)
    row, raw, out = settings + nth * r.ROW, all_logits + nth * width, results + nth * (3 + 2 * most)
    logits, token = scratch + nth * 3 * width, tl.load(row + r.TARGET)
    raw_top = p.best_of(facts + p.RAW_BEST, width, BLOCK, PIECES)[1]
    best, top = p.best_of(facts + p.BEST, width, BLOCK, PIECES)
    processed = (token < 0) & (tl.load(row + r.PROCESSED) != 0)
    edge, ties = tl.full((), -r.BEYOND, tl.int32), tl.zeros((), tl.int64)
    if raw_top == INFINITY:
        token = tl.full((), r.NOT_FINITE, tl.int32)
    elif p.draws(row, top):
        level = p.level_of(row, facts, width, BLOCK, PIECES)
        totals = p.of_pieces(facts + p.WEIGHTS + p.LEVELS - 1, width, 0, BLOCK, PIECES)
        if level < 0:
            token = _draw_from_all(row, logits + width, totals, BLOCK)
        else:
            count = tl.sum(p.of_pieces(facts + p.COUNTS + level, width, 0, BLOCK, PIECES))
            token, edge, ties = _draw_from_list(
                row, logits, width, count.to(tl.int32), tl.sum(totals), top, BLOCK
            )
    elif token < 0:
        token = tl.where(is_finite(top), best, r.NOTHING_TO_DRAW)
    tl.store(out, token)
    if token >= 0:
        shown, top = raw, raw_top
        total = tl.sum(p.of_pieces(facts + p.RAW_WEIGHT, width, 0, BLOCK, PIECES))
        if processed:
            top, total = _complete_processed(row, raw, logits, width, edge, ties, BLOCK)
            shown = logits
        log_total = _log_total(total)
        tl.store(out + 1, _score(row, tl.load(shown + token), top, log_total))
        if tl.load(row + r.ALTERNATIVES) >= 0:
            _rank(row, shown, out, token, top, log_total, most, BLOCK)
