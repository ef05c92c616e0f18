"""The kinds of replica in a deployment: one for each entry of `replicas`, or else one in all."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lockstep.cluster.declaration import Declared, SettingError, declared, nearest
from lockstep.cluster.settings import Count, Settings
from lockstep.scheduler import plain

MAY_DIFFER = (
    "device",
    "accelerator_type",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "pipeline_layers",
    "enable_expert_parallel",
    "placement",
    "cpus_per_rank",
    "resources_per_rank",
    "network_interface",
    "kv_cache_memory_bytes",
    "gpu_memory_utilization",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_step_share",
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "enforce_eager",
    "max_cudagraph_capture_size",
    "speculative_config",
    "async_scheduling",
    "placement_timeout",
    "rendezvous_timeout",
    "heartbeat_timeout",
    "step_timeout",
)
"""None of these reaches an answer, so any replica can go on with any other's."""

_COUNT = Declared("count", Count, 1, "How many replicas the entry stands for.")


def entry_setting(key: str) -> Declared:
    """What a key of an entry sets."""
    name, settings = key.replace("-", "_"), declared(Settings)
    if name in MAY_DIFFER:
        return settings[name]
    if name == "count":
        return _COUNT
    if name in ("data_parallel_size", "replicas"):
        raise SettingError(f"an entry of replicas cannot set {name}; it has a count")
    if name in settings:
        raise SettingError(f"{name} cannot differ between replicas; set it outside the list")
    keys = ("count", *MAY_DIFFER)
    hint = nearest(name, keys) or f"; it may set {', '.join(keys)}"
    raise SettingError(f"an entry of replicas has no setting {key!r}{hint}")


def _checked(entry: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in entry.items():
        setting = entry_setting(key)
        if setting.name in values:
            raise SettingError(f"{setting.name} is set twice")
        values[setting.name] = setting.check(plain.unboxed(value))
    return values


def _kind(settings: Settings, entry: Mapping[str, Any]) -> Settings:
    own = _checked(entry)
    if own.get("device") == "cpu":  # The file's model of GPU is for the other entries.
        own.setdefault("accelerator_type", None)
    own["data_parallel_size"] = own.pop("count", 1)
    return _changed(settings, replicas=None, **own)


def _changed(settings: Settings, **changes: Any) -> Settings:
    kind = Settings(**{name: getattr(settings, name) for name in declared(Settings)} | changes)
    if kind.accelerator_type and kind.device == "cpu":
        raise SettingError(f'accelerator_type is {kind.accelerator_type!r}, but device is "cpu"')
    return replace(kind, device="cuda") if kind.accelerator_type else kind


def kinds_of(settings: Settings) -> list[Settings]:
    """Each kind's settings, as if its replicas, `data_parallel_size` of them, were the only ones.

    A wrong entry is a `SettingError`.
    """
    if not settings.replicas:
        return [_changed(settings)]
    kinds = []
    for at, entry in enumerate(settings.replicas):
        try:
            kinds.append(_kind(settings, entry))
        except SettingError as error:
            raise SettingError(f"in replicas[{at}], {error}") from None
    total = sum(kind.data_parallel_size for kind in kinds)
    if settings.data_parallel_size not in (1, total):  # 1 is its default.
        raise SettingError(
            f"data_parallel_size is {settings.data_parallel_size}, but the counts in replicas add "
            f"up to {total}; leave data_parallel_size out"
        )
    return kinds


def one_replica(settings: Settings) -> Settings:
    """For a second engine beside the deployment: a replica on CPUs if it has any."""
    kind = min(kinds_of(settings), key=lambda kind: kind.device != "cpu")
    return replace(kind, data_parallel_size=1)


def one_stage(settings: Settings) -> Settings:
    """What one host can check: the ranks of one stage, on GPUs if any replica may be."""
    kind = min(kinds_of(settings), key=lambda kind: kind.device == "cpu")
    return replace(kind, data_parallel_size=1, pipeline_parallel_size=1, pipeline_layers=None)


def asks_for_gpus(settings: Settings) -> bool:
    """Whether any replica is to be on a GPU, whatever hardware there is."""
    return any(kind.device == "cuda" for kind in kinds_of(settings))


def size_of(kind: Settings) -> int:
    """The ranks of one whole replica."""
    return kind.tensor_parallel_size * kind.pipeline_parallel_size


def shapes(kind: Settings) -> dict[int, int]:
    """The stages of a group, for each number of ranks that it may have, from the most down.

    A group that shrinks keeps as many stages as it can.
    """
    stages, widths = range(kind.pipeline_parallel_size), range(kind.tensor_parallel_size)
    found = {(stage + 1) * (width + 1): stage + 1 for stage in stages for width in widths}
    return dict(sorted(found.items(), reverse=True))


def ranks_of(kind: Settings) -> int:
    """In all of its replicas."""
    return size_of(kind) * kind.data_parallel_size


def requests_per_step(settings: Settings) -> int:
    """The most that all replicas together run at one time."""
    return sum(kind.max_num_seqs * kind.data_parallel_size for kind in kinds_of(settings))


def hardware(kind: Settings) -> str:
    """For messages and tables."""
    return f"{kind.device} {kind.accelerator_type}" if kind.accelerator_type else kind.device
