"""A model as data: everything about it, but its weights, that reaches the bits."""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from lockstep.kernels.delta import DeltaHead
from lockstep.kernels.experts import Clamp, Router
from lockstep.kernels.grid import DOUBLE_HEAD, LARGEST_HEAD
from lockstep.kernels.interface import Activation
from lockstep.kernels.quantised import Format
from lockstep.kernels.rotary import Rope

MULTIMODAL = ("gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe")
"""The types of model of which only the `text_config` runs. Its type has "_text" added."""

_NOT_OF_A_KEY = re.compile(r"(?<=\.experts)\.\d+|\.weight$")


class ModelError(ValueError):
    """The model cannot be found, read or run. The message says why."""


class UnfitError(RuntimeError):
    """The kernels failed their test on this host."""

    by_peer = False  # It was another rank's that failed.


class LayerSpec(Struct, frozen=True):
    rope: Rope
    window: int = 0  # how many positions a token sees, itself included; 0 for all
    mixer: str = "attention"
    feed_forward: str = "gated_mlp"
    further: tuple[str, ...] = ()  # blocks
    # These are 0 where the layer has the model's own.
    head_dim: int = 0
    kv_heads: int = 0
    intermediate_size: int = 0

    @property
    def blocks(self) -> tuple[str, ...]:
        return self.mixer, self.feed_forward, *self.further


class Delta(Struct, frozen=True):
    """What the layers of Gated DeltaNet have in common."""

    heads: int  # of keys
    head: DeltaHead
    fused: bool = False  # Its inputs are stored in two matrices, by key head, rather than in four.


class Mixture(Struct, frozen=True):
    """What the layers with experts have in common. With `mlp_bias`, the router has a bias too."""

    router: Router
    inner_size: int  # of each routed expert
    shared_size: int = 0
    clamp: Clamp | None = None  # in place of the model's activation


class Scheme(Struct, frozen=True):
    """How a matrix is quantised, and how its checkpoint packs it."""

    format: Format
    layout: Literal[
        "plain",  # a code in each element
        "compressed_words",
        "compressed_fp4",
        "awq",
        "gptq",
        "gptq_v2",
        "gpt_oss",
        "modelopt_fp4",
    ] = "plain"
    block_rows: int | None = 1  # outputs that share a scale; 0 for all, and None for one or all


def scheme_key(name: str) -> str:
    """Of a module or its weight. A layer's experts share theirs."""
    return _NOT_OF_A_KEY.sub("", name)


class ModelSpec(Struct, frozen=True):
    """Field names and defaults are part of the fingerprint: add to them, and never change one."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int  # 0 if no layer is dense
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    score_scale: float
    activation: Activation = "silu"
    tied_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    post_norms: bool = False
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    score_cap: float = 0.0
    logit_cap: float = 0.0
    mixture: Mixture | None = None
    logit_divisor: float = 0.0  # 0 for none
    wide_qk_norm: bool = False  # one norm across all query heads, and one across all key heads
    sinks: bool = False
    quantization: str = ""  # what an unquantised checkpoint is quantised to at load
    # Of the quantised matrices, by `scheme_key`. It follows from the field above and the model's
    # shape, or else from the checkpoint, and is itself no part of the fingerprint.
    schemes: dict[str, Scheme] | None = None
    delta: Delta | None = None
    gated_attention: bool = False  # Each query head has a gate for its result.
    value_norm: bool = False
    balanced: bool = True  # whether arithmetic 2 evens out queries and keys
    layer_scalars: bool = False  # The residual is multiplied by one after each layer.
    layer_embedding_size: int = 0  # of the embedding that each layer has of its own

    def of_layer(self, layer: LayerSpec) -> "ModelSpec":
        """With that layer's sizes."""
        names = "head_dim", "kv_heads", "intermediate_size"
        own = {name: size for name in names if (size := getattr(layer, name))}
        return replace(self, **own) if own else self

    @property
    def head_dims(self) -> list[int]:
        return sorted({layer.head_dim or self.head_dim for layer in self.layers})

    @property
    def has_side_experts(self) -> bool:
        return any("side_experts" in layer.further for layer in self.layers)

    @property
    def has_mixed_cells(self) -> bool:
        """Whether a page of its cache may have held something of another shape."""
        return bool(self.delta) or any(layer.head_dim or layer.kv_heads for layer in self.layers)

    @property
    def head_past_arithmetic_2(self) -> int | None:
        """A size of head that arithmetic 2 does not take."""
        sizes = (size for size in self.head_dims if size > LARGEST_HEAD and size != DOUBLE_HEAD)
        return next(sizes, None)

    def scheme_of(self, name: str) -> Scheme | None:
        return self.schemes.get(scheme_key(name)) if self.schemes else None

    @property
    def is_quantised(self) -> bool:
        return self.schemes is not None

    @property
    def is_stored_quantised(self) -> bool:
        return self.is_quantised and not self.quantization

    @property
    def needs_arithmetic_2(self) -> bool:
        later: tuple[object, ...]
        later = self.mixture, self.logit_divisor, self.wide_qk_norm, self.sinks, self.is_quantised
        later += self.delta, self.gated_attention, self.value_norm
        return any(later) or any(layer.rope.unturned or layer.rope.still for layer in self.layers)
