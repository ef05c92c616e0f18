"""Loads one rank's part of a checkpoint onto its device."""

from dataclasses import dataclass, replace
from typing import Protocol

from lockstep.kernels.interface import Array, Backend, Matrix, Stored
from lockstep.workers.model.blocks.block import Block, Reader
from lockstep.workers.model.sharding import Shard, layer_prefix


class Tensors(Protocol):
    """A checkpoint, or made-up weights."""

    tensors: dict[str, Stored]


@dataclass(frozen=True, slots=True)
class Weights:
    blocks: list[Block]
    final_norm: Array
    lm_head: Matrix
    embedding: Matrix


def load_weights(checkpoint: Tensors, shard: Shard, backend: Backend) -> Weights:
    reader = Reader(checkpoint.tensors, shard.parts(), backend, shard.spec.norm_offset)

    def table(module: str) -> Matrix:
        return backend.matrix([reader.weight(module)], outputs=shard.vocab_width)

    blocks = [
        block.load(replace(reader, prefix=layer_prefix(layer)), layer)
        for layer, block in shard.blocks
    ]
    embedding = table("model.embed_tokens")
    lm_head = embedding if shard.spec.tied_embeddings else table("lm_head")
    return Weights(blocks, reader.norm("model.norm"), lm_head, embedding)
