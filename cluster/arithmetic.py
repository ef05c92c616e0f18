"""Chooses the version of the arithmetic that a deployment runs."""

from lockstep.cluster.declaration import SettingError
from lockstep.cluster.kinds import kinds_of
from lockstep.cluster.model import Model
from lockstep.cluster.settings import Settings
from lockstep.kernels.grid import DOUBLE_HEAD, LARGEST_HEAD

_TYPES_OF_VERSION_1 = frozenset(
    ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "gemma3_text"]
)
"""Never add to it: these ran before version 2 did, and their users on CPUs keep their bits."""


class NoSuchKernelsError(SettingError):
    """That version of the arithmetic cannot run this model, or cannot run on this device."""


def _default_on_cpus(model: Model) -> int:
    """Any other family, and any quantised format, gets version 2 without being listed."""
    had_version_1 = model.config.get("model_type") in _TYPES_OF_VERSION_1
    return 1 if had_version_1 and not model.spec.is_quantised else 2


def refuse_version_1_on_gpus(settings: Settings, gpus: bool) -> None:
    if settings.arithmetic != 1 or not gpus:
        return
    where, remedy = "ranks", 'set device="cpu" to have it'
    if settings.replicas:
        at = next(at for at, kind in enumerate(kinds_of(settings)) if kind.device != "cpu")
        where, remedy = f"replicas[{at}]", 'give every entry device="cpu" to have it'
    raise NoSuchKernelsError(
        f"arithmetic 1 runs on CPUs only, and {where} would be on GPUs; {remedy}. "
        "GPUs run arithmetic 2"
    )


def choose_arithmetic(settings: Settings, model: Model, gpus: bool) -> int:
    """One version for every replica. `gpus` is whether any of them computes on a GPU."""
    refuse_version_1_on_gpus(settings, gpus)
    version = settings.arithmetic or (2 if gpus else _default_on_cpus(model))
    has_version_1 = _default_on_cpus(model) == 1
    if version == 1 and model.spec.is_quantised:
        cause = "is a quantised checkpoint"
        if model.spec.quantization:
            cause = f"has quantization={model.spec.quantization!r}"
        raise NoSuchKernelsError(
            f"arithmetic 1 cannot run quantised weights, and {settings.model!r} {cause}. They "
            "need arithmetic 2"
        )
    if version == 1 and not has_version_1:
        raise NoSuchKernelsError(
            f"arithmetic 1 cannot run {settings.model!r}: its model_type, "
            f"{model.config.get('model_type')}, has only arithmetic 2. Leave arithmetic out"
        )
    if version == 2 and (size := model.spec.head_past_arithmetic_2):
        remedy = '; it runs with arithmetic=1 and device="cpu"' if has_version_1 else ""
        raise NoSuchKernelsError(
            f"arithmetic 2 takes heads of at most {LARGEST_HEAD} elements, or of {DOUBLE_HEAD}, "
            f"and {settings.model!r} has {size}{remedy}"
        )
    return version
