"""Finds and checks the model that settings name, before any process starts."""

from dataclasses import astuple, dataclass
from typing import Any

from msgspec.structs import replace

from lockstep.cluster.declaration import SettingError
from lockstep.cluster.kinds import kinds_of
from lockstep.cluster.settings import Settings
from lockstep.workers.loading.identity import (
    Identity,
    cache_folder,
    config_digest,
    digests_as_resaved,
    grammar_engine,
)
from lockstep.workers.loading.source import ModelSource, read_bytes, read_json
from lockstep.workers.loading.versions import open_version
from lockstep.workers.model.families import read_config
from lockstep.workers.model.overrides import overridden, replaced
from lockstep.workers.model.quantisation import AT_LOAD, with_setting
from lockstep.workers.model.sharding import check_ranks, most_ranks, stage_layers
from lockstep.workers.model.spec import ModelError, ModelSpec
from lockstep.workers.startup.sizing import Footprint, footprint, in_units

__all__ = [
    "Identity",
    "Model",
    "ModelError",
    "ModelSource",
    "cache_folder",
    "find_model",
    "grammar_engine",
    "in_units",
    "read_bytes",
    "read_json",
]


@dataclass(frozen=True)
class Model:
    source: ModelSource
    config: dict[str, Any]
    spec: ModelSpec
    max_length: int

    def stages(self, kind: Settings) -> list[range]:
        return stage_layers(self.spec, kind.pipeline_parallel_size, kind.pipeline_layers)

    def other_quantizations(self) -> dict[str, str | None]:
        """The config's digest under each other value of the setting, to tell which one was used."""
        spec = self.spec
        names = [name for name in ("", *AT_LOAD) if name != spec.quantization]
        return {
            config_digest(replace(spec, quantization=name, tied_embeddings=tied)): name or None
            for name in names
            for tied in (spec.tied_embeddings, False)  # A stored head may overrule the config.
        }

    def digests_in_any_type(self) -> frozenset[str]:
        """It reads all of the weights."""
        try:
            version = open_version(self.source, self.spec, 1, None, None)
        except ModelError:  # This host need not have them.
            return frozenset()
        return frozenset([version.digest(), *digests_as_resaved(version.tensors)])

    def footprints(self, arithmetic: int, kind: Settings | None = None) -> list[Footprint]:
        """At each tensor-parallel size, the most that a rank of any of the kind's stages has."""
        kind, fullest = kind or Settings(), []
        stages, whole_experts = self.stages(kind), kind.enable_expert_parallel
        for ranks in range(1, most_ranks(self.spec, whole_experts) + 1):
            each = [
                footprint(
                    self.spec, ranks, arithmetic, own, whole_experts, kind.device, self.max_length
                )
                for own in stages
            ]
            fullest.append(Footprint(*map(max, zip(*map(astuple, each), strict=True))))
        return fullest


def spec_of(config: dict[str, Any], settings: Settings) -> tuple[dict[str, Any], ModelSpec, int]:
    """The config as the settings change it, its spec, and the longest context."""
    apply = replaced if settings.load_as_v1 else overridden
    config = apply(config, settings.hf_overrides or {})
    spec, longest = read_config(config)
    return config, with_setting(spec, config, settings.quantization), longest


def find_model(settings: Settings) -> Model:
    """Reads only the config."""
    if not settings.model:
        raise SettingError("model is not set: name a model on the Hub, or a folder")
    source = ModelSource.find(settings.model, settings.revision, settings.download_dir)
    config = source.config()
    if settings.load_as_v1:
        source = replace(source, ignores_tied_head=True)
    try:
        config, spec, longest = spec_of(config, settings)
    except ModelError as error:
        raise ModelError(f"cannot run {settings.model!r}: {error}") from None
    for at, kind in enumerate(kinds_of(settings)):
        try:
            check_ranks(spec, kind.tensor_parallel_size, kind.enable_expert_parallel)
            stage_layers(spec, kind.pipeline_parallel_size, kind.pipeline_layers)
        except ModelError as error:
            raise ModelError(
                f"in replicas[{at}], " * bool(settings.replicas) + str(error)
            ) from None
    asked = settings.max_model_len if isinstance(settings.max_model_len, int) else longest
    if asked > longest:
        raise SettingError(
            f"max_model_len is {asked}, but the model's context is {longest}; "
            "to go past it, set max_position_embeddings or a rotary scaling in hf_overrides"
        )
    return Model(source, config, spec, asked)
