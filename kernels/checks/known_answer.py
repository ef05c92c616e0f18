"""Runs every kernel on fixed inputs, so a bad build or processor cannot change answers silently."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.interface import AttentionShape, Backend, Layout
from lockstep.kernels.rotary import Angles, Rope
from lockstep.kernels.sampling import EDIT, ROW, SampleBatch

CPU_ANSWER = "0001b06ad0fe993ede4c776187b69fab"
SAMPLER_ANSWER = "6fe3ca77186c53a6c3325576871723ea"
"""On every device, since the sampler has no tensor-core arithmetic."""

_HIDDEN, _HEADS, _HEAD_DIM, _INNER, _VOCABULARY = 40, 3, 24, 70, 203
# Every height of tile, and a context of two segments.
_CHUNKS = (505, 1, 2, 3, 4, 5, 6)


def made_up(name: str, *shape: int) -> NDArray[np.float32]:
    """Numbers in [-1/2, 1/2) that depend on the name alone."""
    raw = hashlib.shake_128(name.encode()).digest(2 * int(np.prod(shape)))
    return (np.frombuffer(raw, "<i2").astype(np.float32) / np.float32(1 << 16)).reshape(shape)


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
    up = backend.upload
    table = backend.matrix([made_up("table", _VOCABULARY, _HIDDEN)])
    width = (_HEADS + 2) * _HEAD_DIM
    qkv = backend.matrix([made_up("qkv", width, _HIDDEN)], made_up("bias", width))
    borders = range(0, (_HEADS + 1) * _HEAD_DIM, _HEAD_DIM)
    out = backend.projection(made_up("out", _HIDDEN, _HEADS * _HEAD_DIM), borders)
    gated = backend.gated_matrix(made_up("gate", _INNER, _HIDDEN), made_up("up", _INNER, _HIDDEN))
    norm, head_norm = up(made_up("norm", _HIDDEN) + 1), up(made_up("head", _HEAD_DIM) + 1)
    shape = AttentionShape(up(np.zeros(_HEADS, np.int32)), _HEAD_DIM, 0.25, 20.0, 300)
    blocks = -(-sum(_CHUNKS) // backend.block_size)
    cache, tables = backend.cache(blocks, 1, _HEAD_DIM), up(np.arange(blocks, dtype=np.int32)[None])
    angles = Angles(Rope(1e4, "yarn", 4.0, 256, 1.0, 32.0), _HEAD_DIM, sum(_CHUNKS))

    digest, start = hashlib.sha256(), 0
    for rows in _CHUNKS:
        positions = np.arange(start, start + rows, dtype=np.int32)
        start += rows
        layout = Layout(up(np.array([0, rows], np.int32)), up(positions), up(positions), tables)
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
