"""A model as data: everything about it, but its weights, that reaches the bits."""

from msgspec import Struct

from lockstep.kernels.interface import Activation
from lockstep.kernels.rotary import Rope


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


class ModelSpec(Struct, frozen=True):
    """Field names and defaults are part of the fingerprint: add to them, and never change one."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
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
