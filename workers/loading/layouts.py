"""The ways in which checkpoints name and pack their tensors, and the one way that blocks read.

There, each expert has three matrices of its own, named as Qwen's are. They are views of what is
stored, so nothing is copied, and every layout of a model has the same digest.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from lockstep.kernels.interface import Stored
from lockstep.workers.model.blocks.layer_embedding import MIX, MIX_NORM, TABLE
from lockstep.workers.model.sharding import layer_prefix
from lockstep.workers.model.spec import ModelSpec

_TEXT_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_RENAMED = {
    ".block_sparse_moe.": ".mlp.",  # Mixtral and Granite
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
    ".mlp.input_linear.weight": ".mlp.experts.gate_up_proj",  # Granite
    ".mlp.output_linear.weight": ".mlp.experts.down_proj",
    ".mlp.router.layer.": ".mlp.gate.",
    ".mlp.router.": ".mlp.gate.",
    ".mlp.shared_experts.": ".mlp.shared_expert.",  # GLM
}
_OF_GEMMA_4 = {
    ".mlp.experts.": ".experts.",  # so that a name which blocks read stays as it is
    ".experts.": ".mlp.experts.",
    ".router.proj.": ".mlp.gate.",
}
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")
_FUSED = re.compile(r"(.*\.mlp\.experts\.(?:gate_up|down)_proj)(_\w+|)")
_OUTSIDE_LAYERS = re.compile(rf"layers\.\d+\.(?=({TABLE}|{MIX}|{MIX_NORM})\.)")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Fused(NamedTuple):
    """A tensor that holds some of each of a layer's experts."""

    shape: tuple[int, ...]
    views: Callable[[Stored], dict[str, Stored]]  # of one expert's, by their names within it


def _gate_and_up(kind: str, gate: Stored, up: Stored) -> dict[str, Stored]:
    return {f"gate_proj.{kind}": gate, f"up_proj.{kind}": up}


def _fused(spec: ModelSpec) -> dict[str, Fused]:
    if spec.mixture is None:
        return {}
    count, inner, hidden = spec.mixture.router.experts, spec.mixture.inner_size, spec.hidden_size
    if spec.mixture.clamp is None:
        return {
            "gate_up_proj": Fused(
                (count, 2 * inner, hidden), lambda t: _gate_and_up("weight", *np.split(t, 2))
            ),
            "down_proj": Fused((count, hidden, inner), lambda t: {"down_proj.weight": t}),
        }
    # gpt-oss's are transposed, and the gate's and the up projection's outputs alternate.
    return {
        "gate_up_proj": Fused(
            (count, hidden, 2 * inner), lambda t: _gate_and_up("weight", t.T[::2], t.T[1::2])
        ),
        "gate_up_proj_bias": Fused(
            (count, 2 * inner), lambda t: _gate_and_up("bias", t[::2], t[1::2])
        ),
        "down_proj": Fused((count, inner, hidden), lambda t: {"down_proj.weight": t.T}),
        "down_proj_bias": Fused((count, hidden), lambda t: {"down_proj.bias": t}),
    }


class OfAllLayers(NamedTuple):
    """A tensor outside the layers, of which each layer reads a part under the same name."""

    shape: tuple[int, ...]
    parts: dict[str, tuple[slice, ...]]


def _of_all_layers(spec: ModelSpec) -> dict[str, OfAllLayers]:
    size, count, whole = spec.layer_embedding_size, len(spec.layers), slice(None)
    runs = [slice(at * size, (at + 1) * size) for at in range(count)]
    stored: dict[str, tuple[tuple[int, ...], list[tuple[slice, ...]]]] = {
        TABLE: ((spec.vocab_size, count * size), [(whole, run) for run in runs]),
        MIX: ((count * size, spec.hidden_size), [(run, whole) for run in runs]),
        MIX_NORM: ((size,), [(whole,)] * count),
    }
    return {
        f"model.{module}.weight": OfAllLayers(
            shape, {f"{layer_prefix(at)}{module}.weight": own for at, own in enumerate(parts)}
        )
        for module, (shape, parts) in stored.items()
        if size
    }


class Layouts:
    def __init__(self, spec: ModelSpec, stored_names: Iterable[str]) -> None:
        self._renamed, self._fused = _RENAMED if spec.mixture else {}, _fused(spec)
        if spec.has_side_experts:
            self._renamed = _OF_GEMMA_4
        self._mixture, self.of_all_layers = spec.mixture, _of_all_layers(spec)
        self.transposes_experts = bool(spec.mixture and spec.mixture.clamp)
        # GLM adds a layer that drafts a further token. It is told by the tensor that only such a
        # layer has, since configs keep num_nextn_predict_layers whether or not it was saved.
        drafting = (_LAYER.match(name) for name in stored_names if name.endswith(".eh_proj.weight"))
        self._unused = tuple(
            found[0] for found in drafting if found and int(found[1]) >= len(spec.layers)
        )
        # Gemma 4's checkpoints have keys and values even in the layers that read another's.
        self._unused += tuple(
            f"{layer_prefix(at)}self_attn.{letter}_"
            for at, layer in enumerate(spec.layers)
            if layer.mixer == "shared_attention"
            for letter in "kv"
        )

    def is_unused(self, stored_name: str) -> bool:
        return self._name(stored_name).startswith(self._unused)

    def _name(self, stored_name: str) -> str:
        name = _TEXT_MODEL.sub("", stored_name)
        for old, new in self._renamed.items():
            name = name.replace(old, new)
        return name

    def split(self, stored_name: str) -> tuple[str, str]:
        """Its module and its last name. Fused experts count as a module with a `weight`."""
        if found := _FUSED.fullmatch(name := self._name(stored_name)):
            return found[1], f"weight{found[2]}"
        module, _, last = name.rpartition(".")
        return module, last

    def fused_rows(self, module: str) -> list[dict[str, slice]]:
        """If it is fused experts: for each, the rows that are each of its matrices."""
        if self._mixture is None or not _FUSED.fullmatch(module):
            return []
        (experts, _, last), inner = module.rpartition("."), self._mixture.inner_size
        rows = {"down_proj": slice(None)}
        if last == "gate_up_proj":
            rows = {"gate_proj": slice(inner), "up_proj": slice(inner, None)}
            if self.transposes_experts:
                rows = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
        return [
            {f"{experts}.{number}.{name}.weight": own for name, own in rows.items()}
            for number in range(self._mixture.router.experts)
        ]

    def fused_shape(self, stored_name: str) -> tuple[int, ...] | None:
        name = self._name(stored_name)
        fused = self._fused.get(name.partition(".mlp.experts.")[2]) or self.of_all_layers.get(name)
        return fused.shape if fused else None

    def views(self, stored_name: str, tensor: Stored) -> dict[str, Stored]:
        """What blocks read of it. If it is fused, it must have its `fused_shape`."""
        name = self._name(stored_name)
        if shared := self.of_all_layers.get(name):
            return {own: tensor[index] for own, index in shared.parts.items()}
        layer, experts, rest = name.partition(".mlp.experts.")
        if (fused := self._fused.get(rest)) is None:
            return {name: tensor}
        return {
            f"{layer}{experts}{number}.{own}": view
            for number, expert in enumerate(tensor)
            for own, view in fused.views(expert).items()
        }


def as_stored(missing: Iterable[str], stored_names: Mapping[str, str]) -> list[str]:
    """What a checkpoint would call tensors, going by what it calls other layers' and experts'."""
    likes = {_NUMBER.sub("{}", name): stored for name, stored in stored_names.items()}

    def stored(name: str) -> str:
        numbers = iter(_NUMBER.findall(name))
        return _NUMBER.sub(lambda _: next(numbers), likes.get(_NUMBER.sub("{}", name), name))

    names = (_OUTSIDE_LAYERS.sub("", name) for name in missing)
    return list(dict.fromkeys(map(stored, names)))
