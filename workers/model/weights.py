"""Loads one rank's part of a checkpoint onto its device."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Protocol

import numpy as np

from lockstep.kernels.interface import Array, Backend, Linear, Matrix
from lockstep.workers.model.blocks.block import Block, Reader
from lockstep.workers.model.sharding import EMBEDDING, LAYER_SCALAR, Shard, layer_prefix


class Tensors(Protocol):
    """A checkpoint, or made-up weights."""

    @property
    def tensors(self) -> Mapping[str, Linear]: ...


@dataclass(frozen=True, slots=True)
class Weights:
    blocks: list[Block]
    final_norm: Array | None  # Only a pipeline's last stage has this and the next.
    lm_head: Matrix | None
    embedding: Matrix | None  # Only the first has this, unless each layer reads it.

    def pieces(self) -> list[Any]:
        return [*self.blocks, self.embedding, self.lm_head, self.final_norm]


def load_pieces(checkpoint: Tensors, shard: Shard, backend: Backend) -> Iterator[Any]:
    """Those of `Weights.pieces`, each loaded only when it is asked for."""
    reader = Reader(checkpoint.tensors, shard.parts(), backend, shard.spec)

    @functools.lru_cache(1)
    def table(module: str) -> Matrix:
        return backend.matrix([reader.weight(module)], outputs=shard.vocab_width)

    for layer, blocks in groupby(shard.blocks, lambda pair: pair[0]):
        own = replace(reader, prefix=layer_prefix(layer))
        *firsts, last = (block for _, block in blocks)
        yield from (block.load(own, layer) for block in firsts)
        loaded = last.load(own, layer)
        if shard.spec.layer_scalars:
            loaded.scale = backend.upload(own.rounded(LAYER_SCALAR))
        yield loaded
    yield table(EMBEDDING) if shard.embeds else None
    if not shard.last:
        yield from (None, None)
        return
    yield table(shard.lm_head)
    final_norm = reader.whole_norm("model.norm")
    if shard.spec.logit_divisor:
        final_norm /= np.float32(shard.spec.logit_divisor)
    yield backend.upload(final_norm)


def load_weights(checkpoint: Tensors, shard: Shard, backend: Backend) -> Weights:
    *blocks, embedding, lm_head, final_norm = load_pieces(checkpoint, shard, backend)
    return Weights(blocks, final_norm, lm_head, embedding)


NO_WEIGHTS = Weights([], None, None, None)
