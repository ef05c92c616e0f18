"""A backend's sampler against the reference, at any width of vocabulary."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.checks.findings import Finding, same_bits
from lockstep.kernels.interface import Backend
from lockstep.kernels.reference import sampler as reference
from lockstep.kernels.sampling import EDIT, ROW, SampleBatch

RESULTS = "tokens", "logprobs", "ranks", "top_tokens", "top_logprobs"

# The first rows of every batch: each way to choose a token, even if the batch is small.
_WAYS: list[dict[str, Any]] = [
    {"temperature": 1, "top_p": 0, "top_k": 0, "min_weight": 0, "alternatives": 2},
    {"temperature": 0.7, "top_p": 15 << 60, "top_k": 0, "min_weight": 0, "mask": 0},
    {"temperature": 0, "alternatives": -1},
    {"temperature": 1, "top_p": 0, "top_k": 7, "min_weight": 1 << 34},
]


def random_logits(rng: np.random.Generator, rows: int, width: int) -> NDArray[np.float32]:
    """The likely tokens lie in one quarter of the ids: the last for row 0, and so on in turn."""
    logits = rng.normal(0, 3, (rows, width)).astype(np.float32)
    for nth, row in enumerate(logits):
        np.array_split(row, 4)[3 - nth % 4][...] += 8
    logits[1::2] = np.rint(logits[1::2] / 2)  # ties, and both zeros
    return logits


def random_batch(rng: np.random.Generator, rows: int, width: int) -> SampleBatch:
    """Settings in every combination. Mask 2, which no row has, allows nothing."""
    settings, edits, bans = np.zeros(rows, ROW), np.zeros(0, EDIT), np.zeros(0, np.int32)
    for nth, row in enumerate(settings):
        row["seed"], row["prompt_key"] = rng.integers(1 << 64, size=2, dtype=np.uint64)
        row["index"], row["vocabulary"] = rng.integers(1000), width - rng.integers(min(9, width))
        row["temperature"] = rng.choice([0, 0.05, 0.7, 1, 1, 40])
        row["top_p"] = [0, 1, 1 << 63, 15 << 60, (1 << 64) - 1][rng.integers(5)]
        row["top_k"] = rng.choice([0, 0, 1, 7, width // 2, 2 * width])
        row["min_weight"] = rng.choice([0, 0, 1 << 34, 1 << 40])
        row["repetition"], row["frequency"], row["presence"] = rng.uniform(0.5, 1.5, 3)
        row["target"] = rng.integers(width) if nth % 7 == 6 else -1
        row["alternatives"], row["mask"] = rng.integers(-1, 4), max(int(rng.integers(-2, 2)), -1)
        row["processed"], row["as_logits"] = nth % 3 != 2, nth % 5 == 4
        for name, value in _WAYS[nth].items() if nth < len(_WAYS) else ():
            row[name] = value

        own = np.zeros(min(width, rng.choice([0, 5, 5000])), EDIT)
        own["token"], own["bias"] = rng.permutation(width)[: len(own)], rng.normal(size=len(own))
        own["seen"], own["count"] = rng.integers(2, size=len(own)), rng.integers(3, size=len(own))
        row["edits_begin"], row["bans_begin"] = len(edits), len(bans)
        edits = np.concatenate([edits, own])
        bans = np.concatenate([bans, rng.integers(width, size=rng.choice([0, 30]), dtype=np.int32)])
        row["edits_end"], row["bans_end"] = len(edits), len(bans)
    masks = rng.integers(1 << 32, size=(3, -(-width // 32)), dtype=np.uint32)
    masks[2] = 0
    return SampleBatch(settings, edits, bans, masks)


def check_sampler(backend: Backend, width: int, rows: int) -> Finding:
    rng = np.random.default_rng(width)
    logits, batch = random_logits(rng, rows, width), random_batch(rng, rows, width)
    got, wanted = backend.sample(backend.upload(logits), batch), reference.sample(logits, batch)
    pairs = [(getattr(got, name), getattr(wanted, name)) for name in RESULTS]
    return same_bits(f"sampler: {rows} rows of {width} ids", *pairs)
