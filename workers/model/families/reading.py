"""Reads the fields of a family's config into a spec."""

import math
from collections.abc import Mapping
from typing import Any

from lockstep.workers.model.blocks import KINDS
from lockstep.workers.model.config_fields import Fields
from lockstep.workers.model.families.admission import family_and_fields
from lockstep.workers.model.families.gemma4 import gemma4_layers
from lockstep.workers.model.families.rope import read_rope
from lockstep.workers.model.families.table import FAMILIES, Family
from lockstep.workers.model.quantisation import with_schemes
from lockstep.workers.model.spec import LayerSpec, ModelError, ModelSpec


def _layer_types(family: Family, fields: Fields, count: int, window: int) -> list[str]:
    kinds, other = fields.get("layer_types"), "sliding_attention"
    if "full_attention_interval" in family.defaults:
        other, period = "linear_attention", fields.integer("full_attention_interval")
        if kinds is None:
            kinds = [other if (i + 1) % period else "full_attention" for i in range(count)]
    elif kinds is None:
        border = fields.integer("max_window_layers", 0, least=0)
        period = fields.integer("sliding_window_pattern", count + 1)
        allowed = range(border) if family.windows_first else range(border, count)
        slides = [window and i in allowed and (i + 1) % period for i in range(count)]
        kinds = ["sliding_attention" if slide else "full_attention" for slide in slides]
    if not isinstance(kinds, list) or len(kinds) != count:
        raise ModelError(f"config.json's layer_types must name each of the {count} layers")
    for kind in kinds:
        if kind not in ("full_attention", other):
            raise ModelError(f"config.json has layer_types {kind!r}, which Lockstep lacks")
    if set(kinds) == {"linear_attention"}:
        raise ModelError("config.json has no layer with full_attention, and Lockstep needs one")
    return kinds


def _feed_forwards(family: Family, fields: Fields, count: int) -> list[str]:
    """A mixture of experts may have dense layers too."""
    first = fields.integer("first_k_dense_replace", 0, least=0)
    step, dense = fields.integer("decoder_sparse_step", 1), fields.integers("mlp_only_layers")
    return [
        "gated_mlp" if i < first or (i + 1) % step or i in dense else family.feed_forward
        for i in range(count)
    ]


def _layers(family: Family, fields: Fields, model: dict[str, Any]) -> tuple[LayerSpec, ...]:
    count = fields.integer("num_hidden_layers")
    windowed = fields.get("sliding_window") and fields.flag("use_sliding_window")
    window = fields.integer("sliding_window") if windowed else 0
    kinds = _layer_types(family, fields, count, window)
    if family.layers_differ:
        return gemma4_layers(fields, kinds, model)
    partial = "partial_rotary_factor" in family.defaults
    return tuple(
        LayerSpec(
            read_rope(fields, kind, model["head_dim"], partial),
            window if kind == "sliding_attention" else 0,
            "delta" if kind == "linear_attention" else family.mixer,
            feed_forward,
        )
        for kind, feed_forward in zip(kinds, _feed_forwards(family, fields, count), strict=True)
    )


def read_config(config: Mapping[str, Any]) -> tuple[ModelSpec, int]:
    """The spec and the longest context, or a `ModelError` for what Lockstep would get wrong."""
    family, fields = family_and_fields(config)
    hidden = fields.even("hidden_size")
    of_blocks: dict[str, Any] = {"intermediate_size": 0, "norm_offset": float(family.gemma)}
    of_blocks |= KINDS[family.mixer].read(fields)
    layers = _layers(family, fields, of_blocks)
    for kind in dict.fromkeys(kind for layer in layers for kind in layer.blocks):
        of_blocks |= KINDS[kind].read(fields)
    embedded = math.sqrt(hidden) if family.gemma else fields.number("embedding_multiplier", 1)
    # Granite multiplies each block's result by this. The residual is kept divided by it instead,
    # which only the norms' epsilon would notice.
    damping = fields.number("residual_multiplier", 1)
    if not 2**-20 <= damping <= 2**20:
        raise ModelError(
            f"config.json's residual_multiplier must be between 2^-20 and 2^20, not {damping}"
        )
    spec = ModelSpec(
        vocab_size=fields.integer("vocab_size"),
        hidden_size=hidden,
        layers=layers,
        norm_eps=fields.number("rms_norm_eps") / (damping * damping),
        tied_embeddings=fields.flag("tie_word_embeddings"),
        embedding_scale=embedded / damping,
        logit_cap=fields.number("final_logit_softcapping", 0.0),
        logit_divisor=fields.number("logits_scaling", 0.0),
        **of_blocks | dict(family.features),
    )
    if family is FAMILIES["gemma3_text"] and spec.score_cap:
        raise ModelError("config.json sets attn_logit_softcapping, which Gemma 3 does not define")

    length = fields.integer("max_position_embeddings")
    for rope in {layer.rope for layer in spec.layers}:
        # As in vLLM: these configs give the length from before the scaling, but for Gemma 3's.
        if rope.kind == "yarn":
            length = max(length, int(rope.original_length * rope.factor))
        elif rope.kind == "linear" and not family.gemma:
            length = int(length * rope.factor)
    return with_schemes(spec, config), length
