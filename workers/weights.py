"""Loads one rank's part of a checkpoint onto its device."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.interface import Array, Backend, Matrix, Stored
from lockstep.workers.sharding import Shard


class Tensors(Protocol):
    """A checkpoint, or made-up weights."""

    tensors: dict[str, Stored]


@dataclass(frozen=True, slots=True)
class Projection:
    """A row-parallel matmul, and what is applied once to the sum of all ranks."""

    matrix: Matrix
    borders: Array
    bias: Array | None
    post_norm: Array | None


@dataclass(frozen=True, slots=True)
class LayerWeights:
    attention_norm: Array
    qkv: Matrix
    query_norm: Array | None
    key_norm: Array | None
    output: Projection
    mlp_norm: Array
    gate_up: Matrix
    down: Projection


@dataclass(frozen=True, slots=True)
class Weights:
    layers: list[LayerWeights]
    final_norm: Array
    lm_head: Matrix
    embedding: Matrix


class _Loader:
    def __init__(self, checkpoint: Tensors, shard: Shard, backend: Backend) -> None:
        self._tensors, self._parts = checkpoint.tensors, shard.parts()
        self._shard, self._backend = shard, backend

    def weight(self, module: str) -> Stored:
        return self._tensors[f"{module}.weight"][self._parts[f"{module}.weight"].index]

    def bias(self, *modules: str) -> NDArray[np.float32] | None:
        names = [f"{module}.bias" for module in modules]
        if names[0] not in self._parts:
            return None
        return np.concatenate([bf16.rounded(self._tensors[n][self._parts[n].index]) for n in names])

    def norm(self, module: str) -> Array:
        weight = bf16.rounded(self.weight(module)) + np.float32(self._shard.spec.norm_offset)
        return self._backend.upload(weight)

    def table(self, module: str) -> Matrix:
        return self._backend.matrix([self.weight(module)], outputs=self._shard.vocab_width)

    def projection(self, module: str, borders: list[int], post_norm: str) -> Projection:
        upload, bias = self._backend.upload, self.bias(module)
        return Projection(
            self._backend.matrix([self.weight(module)]),
            upload(np.array(borders, np.int32)),
            None if bias is None else upload(bias),
            self.norm(post_norm) if self._shard.spec.post_norms else None,
        )

    def layer(self, at: str) -> LayerWeights:
        shard, spec = self._shard, self._shard.spec
        qkv = [f"{at}.self_attn.{name}_proj" for name in "qkv"]
        gate, up = f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj"
        # With post-norms, this name means the norm of the attention's result instead.
        after_attention = f"{at}.post_attention_layernorm"
        return LayerWeights(
            self.norm(f"{at}.input_layernorm"),
            self._backend.matrix([self.weight(module) for module in qkv], self.bias(*qkv)),
            self.norm(f"{at}.self_attn.q_norm") if spec.qk_norm else None,
            self.norm(f"{at}.self_attn.k_norm") if spec.qk_norm else None,
            self.projection(f"{at}.self_attn.o_proj", shard.output_borders, after_attention),
            self.norm(f"{at}.pre_feedforward_layernorm" if spec.post_norms else after_attention),
            self._backend.gated_matrix(self.weight(gate), self.weight(up), self.bias(gate, up)),
            self.projection(
                f"{at}.mlp.down_proj", shard.down_borders, f"{at}.post_feedforward_layernorm"
            ),
        )


def load_weights(checkpoint: Tensors, shard: Shard, backend: Backend) -> Weights:
    load = _Loader(checkpoint, shard, backend)
    layers = [load.layer(f"model.layers.{index}") for index in range(len(shard.spec.layers))]
    embedding = load.table("model.embed_tokens")
    lm_head = embedding if shard.spec.tied_embeddings else load.table("lm_head")
    return Weights(layers, load.norm("model.norm"), lm_head, embedding)
