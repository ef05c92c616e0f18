"""A model as data: everything about it, but its weights, that reaches the bits."""

import re
from typing import Literal

from msgspec import Struct

from lockstep.kernels.experts import Clamp, Router
from lockstep.kernels.interface import Activation
from lockstep.kernels.quantised import Format
from lockstep.kernels.rotary import Rope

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

    @property
    def blocks(self) -> tuple[str, str]:
        return self.mixer, self.feed_forward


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
        later = self.mixture, self.logit_divisor, self.wide_qk_norm, self.sinks, self.is_quantised
        return any(later) or any(layer.rope.unturned for layer in self.layers)
