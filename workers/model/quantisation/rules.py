"""What the makers' quantisation configs have in common: they pick out modules by name."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from lockstep.kernels.quantised import ALIGNMENT
from lockstep.workers.model.blocks.layer_embedding import MIX, TABLE
from lockstep.workers.model.config_fields import Fields
from lockstep.workers.model.spec import MULTIMODAL, ModelError, Scheme

Names = Sequence[str]
"""What checkpoints may call one module."""

Rule = Callable[[Names], Scheme | None]

_STORED_AS = {
    "mixtral": {
        ".mlp.": ".block_sparse_moe.",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
    },
    "granitemoe": {
        r"\.mlp\.experts.*down_proj": ".block_sparse_moe.output_linear",
        r"\.mlp\.experts.*": ".block_sparse_moe.input_linear",
        r"\.mlp\.gate": ".block_sparse_moe.router.layer",
    },
    "glm4_moe": {"shared_expert": "shared_experts"},
    "gpt_oss": {r"\.gate$": ".router"},
    "gemma4": {
        r"\.mlp\.experts": ".experts",
        r"\.mlp\.gate$": ".router.proj",
        rf"layers\.\d+\.(?={TABLE}|{MIX})": "",
    },
}


def stored_names(model_type: str, module: str) -> Names:
    for old, new in _STORED_AS.get(model_type.removesuffix("_text"), {}).items():
        module = re.sub(old, new, module)
    if model_type not in MULTIMODAL:
        return [module]
    return [
        module,
        f"language_model.{module}",
        module.replace("model.", "model.language_model.", 1),
    ]


def is_head(names: Names) -> bool:
    return names[0] == "lm_head"


def is_embedding(names: Names) -> bool:
    return names[0] in ("model.embed_tokens", f"model.{TABLE}")


def pattern(text: str, field: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ModelError(f"{field} has {text!r}, which is no regular expression: {error}") from None


def listed(entries: Sequence[str]) -> Callable[[Names], bool]:
    """An entry stands for whole dotted parts of a name, and `*` in it for anything."""
    each = [re.escape(entry.strip(".")).replace(r"\*", ".*") for entry in entries]
    any_of = re.compile(rf"\.(?:{'|'.join(each)})\.")
    return lambda names: any(any_of.search(f".{name}.") for name in names)


def one_of(fields: Fields, name: str, known: Sequence[Any], default: Any = None) -> Any:
    value = default if fields.get(name) is None else fields.get(name)
    for own in known:
        if value == own or str(value).lower() == str(own).lower():
            return own
    raise ModelError(
        f"{fields.title(name)} is {value!r}; Lockstep reads {', '.join(map(str, known))}"
    )


def refuse_if_set(fields: Fields, *names: str) -> None:
    for name in names:
        if fields.get(name):
            raise ModelError(f"{fields.title(name)} is set, which Lockstep does not implement")


def _aligned(fields: Fields, name: str, inputs: int) -> int:
    if inputs % ALIGNMENT:
        raise ModelError(
            f"{fields.title(name)} gives a scale to {inputs} inputs; Lockstep needs a multiple "
            f"of {ALIGNMENT}"
        )
    return inputs


def group_size(fields: Fields, name: str, default: int | None = None) -> int:
    """0 for a whole row."""
    return _aligned(fields, name, max(fields.integer(name, default, least=-1), 0))


def block_size(fields: Fields, name: str) -> tuple[int, int]:
    """The outputs and the inputs that share a scale."""
    if len(sizes := fields.integers(name)) != 2 or min(sizes) < 1:
        raise ModelError(f"{fields.title(name)} must be two sizes, not {fields.get(name)!r}")
    return sizes[0], _aligned(fields, name, sizes[1])
