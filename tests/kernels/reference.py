"""docs/arithmetic-1.md in plain numpy. It shares no code with the kernels."""

import math
from fractions import Fraction

import numpy as np

from lockstep.kernels.reference.numbers import activate, exp, fma, soft_cap  # noqa: F401
from lockstep.kernels.reference.sampler import uniform

F = np.float32


def bf16(x):
    mantissa, exponent = np.frexp(np.float64(x))
    rounded = F(np.ldexp(np.rint(mantissa * 256), exponent - 8))
    return np.where(np.abs(x) < 2.0**-50, F(0), rounded)


def chain(x, w):
    """`x @ w.T`, with each output one chain."""
    total = np.zeros((len(x), len(w)), F)
    for k in range(0, x.shape[1], 2):
        total = fma(x[:, k + 1, None], w[None, :, k + 1], total)
        total = fma(x[:, k, None], w[None, :, k], total)
    return total


def tree(sums):
    while len(sums) > 1:
        sums = sums[: len(sums) // 2] + sums[len(sums) // 2 :]
    return sums[0]


def sixteens(row):
    return np.pad(row, (0, -len(row) % 16)).reshape(-1, 16)


def norm(row, weight, eps):
    squares = np.zeros(16, F)
    for values in sixteens(row):
        squares = fma(values, values, squares)
    return row * (F(1) / np.sqrt(tree(squares) / F(len(row)) + F(eps))) * weight


def exact_matmul(x, w, borders):
    sums, flags = np.zeros((len(x), len(w)), np.int64), np.zeros(len(x), bool)
    for begin, end in zip(borders[:-1], borders[1:], strict=True):  # noqa: RUF007
        part = chain(x[:, begin:end], w[:, begin:end])
        good = np.abs(part) < 2**27
        flags |= ~good.all(axis=1)
        sums += np.rint(np.float64(np.where(good, part, 0)) * 2**24).astype(np.int64)
    return sums, flags


def from_sums(sums):
    """One rounding, in integers."""

    def nearest(n):
        unit = 1 << max(abs(n).bit_length() - 24, 0)
        return round(Fraction(n, unit)) * unit / 2**24

    return np.array([nearest(n) for n in sums.tolist()], F)


def rotate(x, angles):
    (a, b), (cos, sin) = np.split(x, 2), np.split(angles, 2)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin])


def attend(query, keys, values, scale, cap, window):
    """For the last position of `keys` and `values`."""
    first = max(0, len(keys) - window) if window else 0
    scores = chain(query[None], keys)[0] * F(scale)
    scores = soft_cap(scores, cap) if cap else scores
    scores[:first] = -np.inf
    segments = []
    for begin in range(first // 512 * 512, len(keys), 512):
        own, held = scores[begin : begin + 512], values[begin : begin + 512]
        p, sums = bf16(exp(own - own.max())), np.zeros(16, F)
        for part in sixteens(p):
            sums += part
        odd = len(p) % 2
        result = chain(np.pad(p, (0, odd))[None], np.pad(held, ((0, odd), (0, 0))).T)[0]
        segments.append((own.max(), tree(sums), result))
    top, denominator, total = max(top for top, _, _ in segments), F(0), F(0)
    for own_top, own_sum, result in segments:
        factor = exp(own_top - top)
        denominator, total = fma(factor, own_sum, denominator), fma(factor, result, total)
    return bf16(total / denominator)


def weights(logits):
    return [math.floor(float(share) * 2**40) for share in exp(logits - logits.max())]


def ranking(logits):
    return sorted(range(len(logits)), key=lambda token: (-logits[token], token))


def draw(logits, sampling, prompt, output, prompt_key):
    """The next token, or None if every token is masked."""
    s, x = sampling, logits[: sampling.vocabulary].copy()
    for token in range(len(x)):
        x[token] += F(dict(s.logit_bias).get(token, 0))
        if token in prompt or token in output:
            penalty = F(s.repetition_penalty)
            x[token] = x[token] / penalty if x[token] > 0 else x[token] * penalty
        if count := output.count(token):
            x[token] = x[token] - F(s.frequency_penalty) * F(count) - F(s.presence_penalty)
        if (
            (s.allowed_token_ids is not None and token not in s.allowed_token_ids)
            or (len(output) < s.min_tokens and token in s.eos_token_ids + s.stop_token_ids)
            or any((*output, token)[-len(word) :] == word for word in s.bad_words)
        ):
            x[token] = -np.inf
    if x.max() == -np.inf:
        return None
    if s.temperature == 0:
        return ranking(x)[0]
    x = x / F(s.temperature)
    order, kept = ranking(x), weights(x)
    for token in order:
        if kept[token] < s.min_p * 2**40 or (
            0 < s.top_k < len(x) and x[token] < x[order[s.top_k - 1]]
        ):
            kept[token] = 0
    goal, reached = math.ceil(Fraction(math.ceil(Fraction(s.top_p) * 2**64), 2**64) * sum(kept)), 0
    for token in order:
        kept[token] = 0 if reached >= goal else kept[token]
        reached += kept[token]
    point = uniform(s.seed, len(output), prompt_key) * sum(kept) >> 64
    return next(token for token in range(len(x)) if sum(kept[: token + 1]) > point)
