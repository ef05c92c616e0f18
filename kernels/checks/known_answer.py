"""Runs every kernel on fixed inputs, so a bad build or processor cannot change answers silently."""

import hashlib
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from lockstep.kernels.checks.inputs import made_up, one_sequence
from lockstep.kernels.interface import AttentionShape, Backend
from lockstep.kernels.rotary import Angles, Rope
from lockstep.kernels.sampling import EDIT, ROW, SampleBatch

CPU_ANSWER = "0001b06ad0fe993ede4c776187b69fab"
ANSWERS = {1: CPU_ANSWER, 2: "4c125ae72fab7510db8d83acfc58d59b"}
"""Of each arithmetic. The second is the reference backend's, and so every device's."""

SAMPLER_ANSWER = "6fe3ca77186c53a6c3325576871723ea"
"""In both arithmetics."""

_HEAD_DIM, _INNER, _VOCABULARY = 24, 70, 203


@dataclass(frozen=True)
class _Layer:
    hidden: int
    heads: int
    chunks: list[range]  # Positions that lie between two chunks repeat the first chunk.


_LAYERS = {
    # Every height of tile, and a context of two segments.
    1: _Layer(40, 3, [range(*ends) for ends in pairwise(accumulate((0, 505, 1, 2, 3, 4, 5, 6)))]),
    # Groups that end early, a slice with two groups, and a context of two segments.
    2: _Layer(168, 6, [range(64), range(576, 579)]),
}


def _sample_batch(rows: int) -> SampleBatch:
    settings = np.zeros(rows, ROW)
    settings["index"] = np.arange(rows)
    settings["temperature"][1:] = 0.8
    fields = {"seed": 7, "prompt_key": 9, "top_p": 7 << 61, "min_weight": 1 << 30, "top_k": 90}
    fields |= {"target": -1, "alternatives": 3, "vocabulary": _VOCABULARY - 2, "mask": -1}
    for name, value in (fields | {"repetition": 2, "frequency": 1, "edits_end": 1}).items():
        settings[name] = value
    masks = np.zeros((0, -(-_VOCABULARY // 32)), np.uint32)
    return SampleBatch(settings, np.array([(5, 9.0, 1, 2)], EDIT), np.zeros(0, np.int32), masks)


def sampler_answer(backend: Backend) -> str:
    """A digest of what is drawn from made-up logits, many of them tied."""
    rows, width = 6, 4500
    batch = _sample_batch(rows)
    batch.rows["vocabulary"], batch.rows["top_k"][3:], batch.rows["top_p"][4:] = width - 2, 0, 0
    batch.rows["mask"][2], batch.rows["bans_end"][1], batch.rows["target"][5] = 0, 1, 77
    batch.bans = np.array([5], np.int32)
    batch.masks = made_up("mask", 1, -(-width // 32)).view(np.uint32)
    samples = backend.sample(
        backend.upload(np.rint(made_up("logits", rows, width) * 64) / 8), batch
    )
    drawn = (
        samples.tokens,
        samples.logprobs,
        samples.ranks,
        samples.top_tokens,
        samples.top_logprobs,
    )
    return hashlib.sha256(b"".join(part.tobytes() for part in drawn)).hexdigest()[:32]


def answer(backend: Backend) -> str:
    """A digest of what a small made-up layer gives on this backend."""
    up, layer, size = backend.upload, _LAYERS[backend.arithmetic], backend.block_size
    hidden, heads, length = layer.hidden, layer.heads, layer.chunks[-1].stop
    table = backend.matrix([made_up("table", _VOCABULARY, hidden)])
    width = (heads + 2) * _HEAD_DIM
    qkv = backend.matrix([made_up("qkv", width, hidden)], made_up("bias", width))
    borders = range(0, (heads + 1) * _HEAD_DIM, _HEAD_DIM)
    out = backend.projection(made_up("out", hidden, heads * _HEAD_DIM), borders)
    gated = backend.gated_matrix(made_up("gate", _INNER, hidden), made_up("up", _INNER, hidden))
    norm, head_norm = up(made_up("norm", hidden) + 1), up(made_up("head", _HEAD_DIM) + 1)
    gains = up(made_up("gains", heads + 1, _HEAD_DIM // 2) + 1) if backend.arithmetic == 2 else None
    shape = AttentionShape(up(np.zeros(heads, np.int32)), _HEAD_DIM, 0.25, 20.0, 300, gains)
    blocks = np.arange(-(-length // size), dtype=np.int32)
    skipped = slice(layer.chunks[0].stop // size, layer.chunks[1].start // size)
    blocks[skipped] %= skipped.start
    cache = backend.cache(len(blocks), 1, _HEAD_DIM)
    angles = Angles(Rope(1e4, "yarn", 4.0, 256, 1.0, 32.0), _HEAD_DIM, length)

    digest = hashlib.sha256()
    for chunk in layer.chunks:
        positions, layout = np.array(chunk, np.int32), one_sequence(backend, chunk, blocks)
        stream = backend.embed(table, up(positions * 7 % _VOCABULARY), 1.5)
        x = backend.matmul(backend.add_norm(stream, norm, 1e-5), qkv)
        x = backend.rotate_and_cache(
            x, up(angles.at(positions)), cache, layout, stream, shape, head_norm, head_norm, 1e-5
        )
        sums = backend.exact_matmul(backend.attention(x, cache, layout, shape), out, stream)
        x = backend.add_norm(stream, norm, 1e-5, sums, norm, norm)[-6:]
        logits = backend.matmul(x, table, 30.0)
        samples = backend.sample(logits, _sample_batch(len(x)))
        activated = [backend.gated_matmul(x, gated, kind) for kind in ("silu", "gelu_tanh")]
        for values in (stream.residual, logits, *activated):
            digest.update(backend.download(values).tobytes())
        for drawn in (samples.tokens, samples.logprobs, samples.ranks, samples.top_logprobs):
            digest.update(drawn.tobytes())
    return digest.hexdigest()[:32]
