"""Which part of each tensor a rank holds.

Row-parallel matmuls are cut into slices that the model's shape alone fixes. A rank holds whole
slices, so their sum is the same however they are dealt out.
"""

import math
from dataclasses import dataclass

from lockstep.kernels.interface import TAIL
from lockstep.workers.spec import ModelError, ModelSpec

_MOST_SLICES = 16
_DOWN_UNIT = 64


def head_borders(spec: ModelSpec) -> list[int]:
    """The query head at which each slice of the attention output starts, and the end."""
    slices = min(spec.heads, spec.kv_heads * (_MOST_SLICES // spec.kv_heads) or _MOST_SLICES)
    return [i * spec.heads // slices for i in range(slices + 1)]


def inner_borders(spec: ModelSpec) -> list[int]:
    """The column at which each slice of the down projection starts, and the end."""
    units = -(-spec.intermediate_size // _DOWN_UNIT)
    slices = min(_MOST_SLICES, units)
    return [
        min(i * units // slices * _DOWN_UNIT, spec.intermediate_size) for i in range(slices + 1)
    ]


def most_ranks(spec: ModelSpec) -> int:
    return min(len(head_borders(spec)), len(inner_borders(spec))) - 1


def check_ranks(spec: ModelSpec, ranks: int) -> None:
    if not 1 <= ranks <= most_ranks(spec):
        raise ModelError(
            f"tensor_parallel_size is {ranks}, but this model allows 1 to {most_ranks(spec)}: its "
            f"attention output has {len(head_borders(spec)) - 1} slices and its MLP "
            f"{len(inner_borders(spec)) - 1}, and each rank needs one of each"
        )


@dataclass(frozen=True)
class Part:
    """A checkpoint's tensor, and what a rank reads of it."""

    shape: tuple[int, ...]
    index: tuple[slice, ...] = ()

    @property
    def elements(self) -> int:
        held = [len(range(size)[cut]) for size, cut in zip(self.shape, self.index, strict=False)]
        return math.prod([*held, *self.shape[len(held) :]])


class Shard:
    def __init__(self, spec: ModelSpec, rank: int = 0, ranks: int = 1) -> None:
        check_ranks(spec, ranks)
        self.spec, self.rank, self.ranks = spec, rank, ranks
        heads, inner = self._own(head_borders(spec)), self._own(inner_borders(spec))
        self.heads, self.inner = range(heads[0], heads[-1]), range(inner[0], inner[-1])
        self.output_borders = [(head - heads[0]) * spec.head_dim for head in heads]
        self.down_borders = [column - inner[0] for column in inner]

        group = spec.heads // spec.kv_heads
        self.kv_heads = range(self.heads[0] // group, self.heads[-1] // group + 1)
        self.head_map = [head // group - self.kv_heads.start for head in self.heads]

        # Equal on every rank, for the all-gather. The last ones are padded.
        self.vocab_width = -(-spec.vocab_size // ranks)
        self.vocab_start = rank * self.vocab_width

    def _own(self, borders: list[int]) -> list[int]:
        slices = len(borders) - 1
        return borders[
            self.rank * slices // self.ranks : (self.rank + 1) * slices // self.ranks + 1
        ]

    def parts(self) -> dict[str, Part]:
        """Every tensor that the model needs, by its name in a checkpoint."""
        spec = self.spec
        vocab = slice(self.vocab_start, self.vocab_start + self.vocab_width)
        table = Part((spec.vocab_size, spec.hidden_size), (vocab,))
        parts = {"model.embed_tokens.weight": table, "model.norm.weight": Part((spec.hidden_size,))}
        if not spec.tied_embeddings:
            parts["lm_head.weight"] = table
        layer = self._layer_parts()
        for index in range(len(spec.layers)):
            parts |= {f"model.layers.{index}.{name}": part for name, part in layer.items()}
        return parts

    def _layer_parts(self) -> dict[str, Part]:
        spec, hidden, size = self.spec, self.spec.hidden_size, self.spec.head_dim
        query = spec.heads * size, slice(self.heads.start * size, self.heads.stop * size)
        kv = spec.kv_heads * size, slice(self.kv_heads.start * size, self.kv_heads.stop * size)
        inner = spec.intermediate_size, slice(self.inner.start, self.inner.stop)
        parts = {}
        for name, (width, cut), bias in (
            ("self_attn.q_proj", query, spec.qkv_bias),
            ("self_attn.k_proj", kv, spec.qkv_bias),
            ("self_attn.v_proj", kv, spec.qkv_bias),
            ("mlp.gate_proj", inner, spec.mlp_bias),
            ("mlp.up_proj", inner, spec.mlp_bias),
        ):
            parts[f"{name}.weight"] = Part((width, hidden), (cut,))
            if bias:
                parts[f"{name}.bias"] = Part((width,), (cut,))
        for name, (width, cut), bias in (
            ("self_attn.o_proj", query, spec.output_bias),
            ("mlp.down_proj", inner, spec.mlp_bias),
        ):
            parts[f"{name}.weight"] = Part((hidden, width), (slice(None), cut))
            if bias:
                parts[f"{name}.bias"] = Part((hidden,))
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if spec.post_norms:
            norms |= {"pre_feedforward_layernorm": hidden, "post_feedforward_layernorm": hidden}
        if spec.qk_norm:
            norms |= {"self_attn.q_norm": size, "self_attn.k_norm": size}
        return parts | {f"{name}.weight": Part((width,)) for name, width in norms.items()}

    @property
    def weight_bytes(self) -> int:
        return 2 * sum(part.elements for part in self.parts().values())

    @property
    def kv_bytes_per_token(self) -> int:
        return len(self.spec.layers) * len(self.kv_heads) * 2 * self.spec.head_dim * 2

    @property
    def wire_bytes_per_token(self) -> int:
        """What a rank puts into the collectives for one generated token."""
        if self.ranks == 1:
            return 0
        sums = 2 * len(self.spec.layers) * (self.spec.hidden_size + TAIL) * 8
        return sums + 4 * (self.spec.hidden_size + self.vocab_width)
