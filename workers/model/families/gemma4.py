"""The ways in which Gemma 4's layers differ from each other."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from lockstep.workers.model.config_fields import Fields
from lockstep.workers.model.families.rope import read_rope
from lockstep.workers.model.spec import LayerSpec, ModelError

_SIZES = "head_dim", "num_key_value_heads"


def _own_sizes(fields: Fields, kinds: Sequence[str]) -> list[Fields]:
    """Makers give the sizes of the layers with full attention, and transformers each layer's."""
    if fields.get("per_layer_config") is None:
        full = {"head_dim": fields.even("global_head_dim")}
        if fields.flag("attention_k_eq_v") and fields.get("num_global_key_value_heads"):
            full["num_key_value_heads"] = fields.integer("num_global_key_value_heads")
        return [Fields(full if kind == "full_attention" else {}) for kind in kinds]
    listed, each = fields.inner("per_layer_config"), [Fields({})] * len(kinds)
    for key in fields.table("per_layer_config"):
        if not str(key).isdecimal() or int(key) >= len(kinds):
            raise ModelError(f"config.json's per_layer_config has {key!r}, which is not a layer")
        if others := sorted(listed.table(key).keys() - _SIZES):
            raise ModelError(f"{listed.title(key)} sets {others[0]}, which Lockstep lacks")
        each[int(key)] = listed.inner(key)
    return each


def _layers(fields: Fields, kinds: Sequence[str], model: dict[str, Any]) -> Iterator[LayerSpec]:
    first_shared = len(kinds) - fields.integer("num_kv_shared_layers", 0, least=0)
    experts = fields.flag("enable_moe_block")
    further = ("side_experts",) * experts
    further += ("layer_embedding",) * bool(
        fields.integer("hidden_size_per_layer_input", 0, least=0)
    )
    latest: dict[str, LayerSpec] = {}  # that have keys and values
    for at, (kind, own) in enumerate(zip(kinds, _own_sizes(fields, kinds), strict=True)):
        size = own.even("head_dim", model["head_dim"])
        if model["heads"] % (kv_heads := own.integer("num_key_value_heads", model["kv_heads"])):
            raise ModelError(f"{model['heads']} attention heads cannot share {kv_heads} KV heads")
        slides = kind == "sliding_attention"
        layer = LayerSpec(
            read_rope(fields, kind, size, partial=False),
            fields.integer("sliding_window") if slides else 0,
            "keys_as_values" if fields.flag("attention_k_eq_v") and not slides else "attention",
            "side_mlp" if experts else "gated_mlp",
            further,
            0 if size == model["head_dim"] else size,
            0 if kv_heads == model["kv_heads"] else kv_heads,
        )
        if at < first_shared:
            latest[kind] = layer
            yield layer
            continue
        if latest.get(kind) != layer:
            raise ModelError(
                f"config.json's num_kv_shared_layers leaves layer {at} no earlier {kind} layer of "
                "its sizes to share keys and values with"
            )
        doubled = 2 * fields.even("intermediate_size") * fields.flag("use_double_wide_mlp")
        yield replace(layer, mixer="shared_attention", intermediate_size=doubled)


def gemma4_layers(
    fields: Fields, kinds: Sequence[str], model: dict[str, Any]
) -> tuple[LayerSpec, ...]:
    """`model` has the spec's fields of attention. As in transformers, the last layer sees all."""
    return tuple(_layers(fields, [*kinds[:-1], "full_attention"], model))
