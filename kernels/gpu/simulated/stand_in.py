"""A GPU made of Triton's interpreter and the host's memory, with Gloo in NCCL's place.

`TRITON_INTERPRET=1` must be set before Triton is imported.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from lockstep.kernels.checks.speed import wall_seconds
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.simulated import interpreter
from lockstep.kernels.gpu.simulated.tensor_core import adder_of

T = TypeVar("T")

_capturing = threading.local()


def _deferred(call: Callable[..., Any]) -> Callable[..., Any]:
    """Within a capture, note the call and its arguments in place of making it."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        calls = getattr(_capturing, "calls", None)
        if calls is None:
            return call(*args, **kwargs)
        calls.append(lambda: call(*args, **kwargs))
        return None

    return wrapper


class _Recorder(TorchDispatchMode):
    """As in a CUDA capture, torch allocates now and computes at each replay."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.is_view or "empty" in name:
            return op(*args, **kwargs)
        if not op._schema.is_mutable:
            raise NotImplementedError(f"the stand-in cannot replay {name} in a graph")
        _deferred(op)(*args, **kwargs)
        return args[0]


class StandInGpu:
    """It has the methods of `Gpu`. Few multiprocessors, so that small steps split as large do."""

    name, architecture, processors, shared_memory = "stand-in", 90, 8, 227 << 10
    where, total = torch.device("cpu"), 4 << 30

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    current = staticmethod(nullcontext)

    def memory(self) -> tuple[int, int]:
        return self.total, self.total

    def release_unused(self) -> None:
        pass

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def synchronize(self) -> None:
        if getattr(_capturing, "calls", None) is not None:
            raise RuntimeError("a wait for the device within a capture")
        self.counts["waits"] += 1

    def mark(self) -> Any:
        """It seems busy for a while, so that a rank takes the next step before this one ends."""
        asked = itertools.count()
        return SimpleNamespace(query=lambda: next(asked) > 20, synchronize=self.synchronize)

    def graph_pool(self) -> object:
        return None

    def capture(self, work: Callable[[], T], pool: object) -> tuple[Callable[[], None], T]:
        calls: list[Callable[[], object]] = []
        _capturing.calls = calls
        try:
            with _Recorder():  # type: ignore[no-untyped-call]
                result = work()
        finally:
            _capturing.calls = None

        def replay() -> None:
            self.counts["replays"] += 1
            for call in calls:
                call()

        return replay, result

    def seconds(self, work: Callable[[], object]) -> float:
        return wall_seconds(work, 1)

    def describe(self) -> str:
        return self.name


class _Gloo:
    """With NCCL's constructor, and collectives that a capture can hold."""

    class Options:
        pass

    def __init__(self, store: Any, rank: int, size: int, _: object) -> None:
        dist: Any = torch.distributed
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._group = dist.ProcessGroupGloo(store, rank, size, options)
        self.counts: Counter[str] = Counter()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            self.counts[name] += 1
            work = getattr(self._group, name)(*args)
            if work is None or name == "send":  # Its sender does not wait for the other rank.
                return work
            work.wait()
            return None

        return _deferred(call)


def replace_gpus(make: Callable[[], StandInGpu], count: int) -> None:
    """From now on the host has `count` GPUs, and `Gpu(index)` gives what `make` does."""
    real: Any = Gpu
    real.__new__ = lambda *_: make()
    vars(torch.cuda).update(set_device=lambda _: None, device_count=lambda: count)


def install(gpus: int = 8) -> None:
    interpreter.mend(adder_of(StandInGpu.architecture))
    interpreter.hurry()
    # The interpreter has one program counter for all threads.
    lock, run = threading.Lock(), InterpretedFunction.run

    def run_alone(*args: Any, **kwargs: Any) -> Any:
        with lock, np.errstate(all="ignore"):
            return run(*args, **kwargs)

    InterpretedFunction.run = _deferred(run_alone)
    vars(torch.distributed)["ProcessGroupNCCL"] = _Gloo
    replace_gpus(StandInGpu, gpus)

    # With this, `torch.empty` is NaN or the largest integer, so that a stray read shows.
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)
