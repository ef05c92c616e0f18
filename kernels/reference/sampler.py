"""The sampler of docs/arithmetic.md in numpy, bit for bit. It shares no code with any kernel."""

import math

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.reference.numbers import F, exp
from lockstep.kernels.sampling import NOT_FINITE, NOTHING_TO_DRAW, SampleBatch, Samples


def philox(counter: tuple[int, ...], key: tuple[int, int]) -> tuple[int, ...]:
    for _ in range(10):
        a, b = divmod(0xD2511F53 * counter[0], 2**32), divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = b[0] ^ counter[1] ^ key[0], b[1], a[0] ^ counter[3] ^ key[1], a[1]
        key = (key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32
    return counter


def uniform(seed: int, index: int, prompt_key: int) -> int:
    words = philox((index, 0, prompt_key % 2**32, prompt_key >> 32), (seed % 2**32, seed >> 32))
    return words[1] << 32 | words[0]


def _weights(logits: NDArray[F]) -> NDArray[np.int64]:
    return np.asarray(exp(logits - logits.max()) * F(2**40), np.int64)


def logprobs(logits: NDArray[F]) -> NDArray[F]:
    half, exponent = math.frexp(float(_weights(logits).sum()))
    s, series = (2 * half - 1) / (2 * half + 1), 0.0
    for odd in range(19, 0, -2):
        series = series * (s * s) + 1 / odd
    log = (exponent - 41) * float.fromhex("0x1.62e42fefa39efp-1") + 2 * s * series
    result: NDArray[F] = (logits - logits.max()) - F(log)
    return result


def _edited(raw: NDArray[F], row: np.void, batch: SampleBatch) -> NDArray[F]:
    logits, edits = raw.copy(), batch.edits[row["edits_begin"] : row["edits_end"]]
    x, penalty = raw[edits["token"]] + edits["bias"], row["repetition"]
    x = np.where(edits["seen"], np.where(x > 0, x / penalty, x * penalty), x)
    counted = x - row["frequency"] * edits["count"].astype(F) - row["presence"]
    logits[edits["token"]] = np.where(edits["count"], counted, x)
    logits[batch.bans[row["bans_begin"] : row["bans_end"]]] = -np.inf
    if row["mask"] >= 0:
        allowed = np.unpackbits(batch.masks[row["mask"]].view(np.uint8), bitorder="little")
        logits[allowed[: len(raw)] == 0] = -np.inf
    result: NDArray[F] = logits[: row["vocabulary"]] / (row["temperature"] or F(1))
    return result


def _cut_weights(logits: NDArray[F], row: np.void) -> NDArray[np.int64]:
    order, weights = np.argsort(-logits, kind="stable"), _weights(logits)
    weights[weights < row["min_weight"]] = 0
    if 0 < row["top_k"] < len(logits):
        weights[logits < logits[order[row["top_k"] - 1]]] = 0
    if row["top_p"]:
        goal = -(-int(row["top_p"]) * int(weights.sum()) >> 64)
        weights[order[np.searchsorted(weights[order].cumsum(), goal) + 1 :]] = 0
    return weights


def _draw(logits: NDArray[F], row: np.void) -> int:
    if np.isinf(logits.max()):
        return NOTHING_TO_DRAW
    if row["temperature"] == 0:
        return int(logits.argmax())
    weights = _cut_weights(logits, row)
    drawn = uniform(int(row["seed"]), int(row["index"]), int(row["prompt_key"]))
    return int(np.searchsorted(weights.cumsum(), drawn * int(weights.sum()) >> 64, "right"))


def _processed(raw: NDArray[F], row: np.void, batch: SampleBatch) -> NDArray[F]:
    logits = _edited(raw, row, batch)
    padding = raw[len(logits) :] / (row["temperature"] or F(1))
    asked = row["min_weight"] > 0 or row["top_p"] or 0 < row["top_k"] < len(logits)
    if cuts := bool(asked and row["temperature"]):
        logits[_cut_weights(logits, row) == 0] = -np.inf
    padding[np.isinf(padding) | cuts | (row["mask"] >= 0)] = -np.inf
    return np.concatenate([logits, padding])


@np.errstate(all="ignore")
def sample(logits: NDArray[F], batch: SampleBatch) -> Samples:
    rows = len(logits)
    top = rows, int(batch.rows["alternatives"].max(initial=0))
    out = Samples(
        *(np.zeros(rows, np.int32), np.zeros(rows, F), np.zeros(rows, np.int32)),
        *(np.zeros(top, np.int32), np.zeros(top, F)),
    )
    for at, (raw, row) in enumerate(zip(logits, batch.rows, strict=True)):
        if not np.isfinite(raw).all():
            token = NOT_FINITE
        elif (token := row["target"]) < 0:
            token = _draw(_edited(raw, row, batch), row)
        out.tokens[at] = token
        if token < 0:
            continue
        shown = _processed(raw, row, batch) if row["processed"] and row["target"] < 0 else raw
        scores, own = shown if row["as_logits"] else logprobs(shown), shown[: row["vocabulary"]]
        out.logprobs[at] = scores[token]
        if row["alternatives"] >= 0:
            ahead = (own[:token] >= shown[token]).sum() + (own[token:] > shown[token]).sum()
            out.ranks[at] = ahead + 1
            best = np.argsort(-own, kind="stable")[: row["alternatives"]]
            out.top_tokens[at, : len(best)] = best
            out.top_logprobs[at, : len(best)] = scores[best]
    return out
