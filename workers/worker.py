"""One rank: checks its kernels, loads its shard and runs steps."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from lockstep.kernels.checks import known_answer
from lockstep.kernels.checks.extras import Extra
from lockstep.kernels.grid import DOUBLE_HEAD, LARGEST_HEAD
from lockstep.kernels.interface import Backend
from lockstep.scheduler.cache.kinds import Kind
from lockstep.scheduler.messages import Holding, Reply, Staged, Step
from lockstep.workers.collectives import Alone, Group, SharedMemoryGroup
from lockstep.workers.loading.identity import Identity, config_digest
from lockstep.workers.loading.source import ModelSource
from lockstep.workers.loading.versions import Fetch, Version, open_version
from lockstep.workers.model.decoder import Decoder
from lockstep.workers.model.sharding import Shard, stage_layers
from lockstep.workers.model.spec import ModelError, ModelSpec
from lockstep.workers.model.weights import NO_WEIGHTS, load_pieces, load_weights
from lockstep.workers.pipeline import Links
from lockstep.workers.startup.probe import extras_of, model_result
from lockstep.workers.startup.sizing import cache_pages, footprint
from lockstep.workers.step.runner import Runner

_CPU_CACHE_SHARE = 0.5
"""Of the memory that the weights leave free. A host's memory is not the engine's alone."""


class WorkerSetup(Struct, frozen=True):
    """The same for every rank of a group."""

    source: ModelSource
    spec: ModelSpec
    max_length: int
    kv_cache_bytes: int | None = None
    least_room: tuple[int, int] | None = None  # the longest request and chunk that must fit
    device: Literal["cpu", "cuda"] = "cpu"
    token_budget: int = 2048  # the most rows in a step
    graph_rows: int | None = None  # the most that a CUDA graph is captured for
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    arithmetic: int = 1
    stage_layers: tuple[int, ...] | None = None  # how many each stage has, in a pipeline
    expert_parallel: bool = False
    staged: Staged | None = None  # in place of the source's weights

    @property
    def room(self) -> tuple[int, int]:
        return self.least_room or (1, self.token_budget)


class Seat(Struct, frozen=True):
    """What a rank has of its host."""

    threads: int = 1
    ranks_on_host: int = 1
    gpu: int | None = None  # its index among those that the process sees


class Readiness(Struct, frozen=True):
    """What a rank reports once it has loaded."""

    identity: Identity
    pages: int  # the most that it can hold
    block_size: int
    rounded_types: list[str]
    faster_in_2: bool = False  # it runs arithmetic 1, on a processor where 2 is faster
    kinds: tuple[Kind, ...] = (Kind(),)


def open_backend(seat: Seat, arithmetic: int, extras: Sequence[Extra] = ()) -> Backend:
    """The seat's kernels, once they have passed their test."""
    if seat.gpu is not None:
        from lockstep.workers.startup.gpu_start import open_gpu

        return open_gpu(seat.gpu, extras)

    from lockstep.kernels.cpu.backend import CpuBackend
    from lockstep.workers.startup.cpu_start import checked

    return checked(
        CpuBackend(seat.threads, ranks_on_host=seat.ranks_on_host, arithmetic=arithmetic), extras
    )


def _refuse_misfits(setup: WorkerSetup, seat: Seat) -> None:
    if (setup.device == "cuda") != (seat.gpu is not None):
        raise ValueError(f"the device is {setup.device}, and the rank's GPU is {seat.gpu}")
    if setup.arithmetic not in known_answer.ANSWERS:
        raise ModelError(f"there are arithmetics 1 and 2, and no arithmetic {setup.arithmetic}")
    if setup.arithmetic == 1 and setup.device == "cuda":
        raise ModelError("arithmetic 1 runs on CPUs only; a GPU needs arithmetic 2")
    if setup.arithmetic == 1 and setup.spec.is_quantised:
        raise ModelError("quantised weights need arithmetic 2")
    if setup.arithmetic == 1 and setup.spec.needs_arithmetic_2:
        raise ModelError("this model's family came after arithmetic 1, and needs arithmetic 2")
    if setup.arithmetic == 2 and (size := setup.spec.head_past_arithmetic_2):
        remedy = "" if setup.spec.needs_arithmetic_2 else "; use arithmetic 1, on CPUs"
        raise ModelError(
            f"arithmetic 2 takes heads of at most {LARGEST_HEAD} elements, or of {DOUBLE_HEAD}, "
            f"and this model's have {size}{remedy}"
        )


class Worker:
    def __init__(
        self,
        setup: WorkerSetup,
        group: Group,
        seat: Seat,
        links: Links | None = None,
        fetch: Fetch | None = None,
    ) -> None:
        """`group` is the ranks of its own stage."""
        links, counts = links or Links(), setup.stage_layers or [len(setup.spec.layers)]
        layers = stage_layers(setup.spec, len(counts), counts)[links.stage]
        _refuse_misfits(setup, seat)
        self._setup, self._links, self._fetch, self._pages = setup, links, fetch, 0
        extras = extras_of(setup.spec)
        backend: Any = open_backend(seat, setup.arithmetic, extras)
        free, size, on_gpu = backend.free_memory(), backend.block_size, None
        if setup.device == "cuda":
            from lockstep.workers.startup.gpu_start import GpuStart

            on_gpu = GpuStart(setup, backend)
            free = on_gpu.allowed
        # No rank loads until all have measured, or each would count its neighbours' weights twice.
        group.all_reduce(backend.upload(np.zeros(1, np.int64)))
        links.wait_for_all(backend)

        def pages_beside(spec: ModelSpec) -> int:
            place = layers, setup.expert_parallel, setup.device, setup.max_length
            needs = footprint(spec, group.size, setup.arithmetic, *place)
            return cache_pages(needs, free, setup.kv_cache_bytes, _CPU_CACHE_SHARE, setup.room)

        pages_beside(setup.spec)  # Refuse before anything is downloaded.
        checkpoint = self._open(setup.staged)
        # The config only forecasts the scales' type and act-order. A GPU audits the model itself.
        unchecked = [own for own in extras_of(checkpoint.spec) if own not in extras]
        if unchecked and not on_gpu:
            open_backend(seat, setup.arithmetic, unchecked)
        pages = pages_beside(checkpoint.spec)  # On a GPU, a measured peak replaces this below.
        shard = Shard(checkpoint.spec, group.rank, group.size, layers, setup.expert_parallel)
        weights = load_weights(checkpoint, shard, on_gpu.loader if on_gpu else backend)
        digests = config_digest(checkpoint.spec), checkpoint.digest()
        self.decoder = Decoder(shard, weights, backend, group, setup.max_length)
        self.runner = Runner(self.decoder)
        if on_gpu:
            self.runner, pages = on_gpu.finish(self.decoder)
        elif not setup.enforce_eager and isinstance(group, Alone | SharedMemoryGroup):
            from lockstep.workers.step.cpu_runner import CpuRunner

            self.runner = CpuRunner(self.decoder, backend)
        self._awake_with: tuple[Staged | None, str] | None = setup.staged, self._model_result()
        """Whose weights it has, and their `model_result`. `None` unless it could run a step."""
        self.runner.join(links)
        results = known_answer.ANSWERS[setup.arithmetic], self._awake_with[1]
        identity = Identity(backend.arithmetic, backend.device_class, *digests, *results)
        faster_in_2 = setup.arithmetic == 1 and backend.faster_in_arithmetic_2()
        self.readiness = Readiness(
            identity, pages, size, checkpoint.rounded_types, faster_in_2, self.decoder.plan.kinds
        )

    def allocate(self, pages: int) -> None:
        """On GPUs, all ranks must call this at the same time."""
        self._pages = pages
        self.runner.allocate(pages)

    def hold(self, holding: Holding) -> str:
        """Returns the `model_result` of the weights. All ranks must call this together.

        If it is interrupted, it may be called again.
        """
        had, self._awake_with = self._awake_with, None
        with self.runner.on_device():
            if holding.asleep:
                self._release()
                return ""
            if not (had and had[0] == holding.staged):
                had = holding.staged, self._load(holding.staged, was_awake=had is not None)
        self._awake_with = had
        return had[1]

    def _open(self, staged: Staged | None) -> Version:
        setup = self._setup
        return open_version(setup.source, setup.spec, setup.arithmetic, staged, self._fetch)

    def _model_result(self) -> str:
        if self._setup.arithmetic == 1:
            return ""
        return model_result(self.decoder, self._setup.max_length, self._links)

    def _release(self) -> None:
        backend: Any = self.decoder.backend
        self.decoder.weights = NO_WEIGHTS
        self.runner.release()
        backend.release_unused()

    def _load(self, staged: Staged | None, was_awake: bool) -> str:
        """The rank never has two copies of its shard."""
        decoder, version = self.decoder, self._open(staged)
        old = decoder.shard
        shard = Shard(version.spec, old.rank, old.ranks, old.layers, old.expert_parallel)
        if was_awake and self._setup.device == "cuda" and shard.spec == old.spec:
            from lockstep.kernels.gpu.overwrite import overwrite

            pieces = load_pieces(version, shard, decoder.backend)
            for piece in decoder.weights.pieces():
                overwrite(piece, next(pieces))
            return self._model_result()
        self._release()
        decoder.shard, decoder.weights = shard, load_weights(version, shard, decoder.backend)
        if staged is None and version.digest() != self.readiness.identity.weights:
            raise ModelError(
                f"the weights of {self._setup.source.name} have changed since they were loaded; "
                "put them back, or update the weights"
            )
        result = self._model_result()
        self.runner.allocate(self._pages)
        return result

    def forget_requests(self) -> None:
        self.runner.forget_requests()

    def run(self, step: Step) -> Reply:
        return self.runner.run(step)
