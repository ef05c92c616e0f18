"""Loads one rank's part of a checkpoint onto its device."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from lockstep.kernels.interface import Array, Backend, Linear, Matrix
from lockstep.workers.model.blocks.block import Block, Reader
from lockstep.workers.model.sharding import EMBEDDING, Shard, layer_prefix


class Tensors(Protocol):
    """A checkpoint, or made-up weights."""

    @property
    def tensors(self) -> Mapping[str, Linear]: ...


@dataclass(frozen=True, slots=True)
class Weights:
    blocks: list[Block]
    final_norm: Array | None  # Only a pipeline's last stage has this and the next.
    lm_head: Matrix | None
    embedding: Matrix | None  # Only the first has this.


def load_weights(checkpoint: Tensors, shard: Shard, backend: Backend) -> Weights:
    reader = Reader(checkpoint.tensors, shard.parts(), backend, shard.spec)

    @functools.cache
    def table(module: str) -> Matrix:
        return backend.matrix([reader.weight(module)], outputs=shard.vocab_width)

    blocks = [
        block.load(replace(reader, prefix=layer_prefix(layer)), layer)
        for layer, block in shard.blocks
    ]
    embedding = table(EMBEDDING) if shard.first else None
    if not shard.last:
        return Weights(blocks, None, None, embedding)
    lm_head = table(shard.lm_head)
    final_norm = reader.whole_norm("model.norm")
    if shard.spec.logit_divisor:
        final_norm /= np.float32(shard.spec.logit_divisor)
    return Weights(blocks, backend.upload(final_norm), lm_head, embedding)
