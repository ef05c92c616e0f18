"""A GPU that computes nothing and takes 5 ms a step, under the real GPU rank.

Its stream is a clock: work starts when it is launched or when the work before it ends.
"""

import random
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from lockstep.cluster.doctor.full.rehearsal import without_start_up_check
from lockstep.kernels.gpu import rowwise, sampler
from lockstep.kernels.gpu.simulated.stand_in import StandInGpu, replace_gpus

T = TypeVar("T")

FORWARD, SAMPLER = 4.5e-3, 0.5e-3
LAUNCH = 20e-6  # of the host's time, for each kernel or graph


def _spin(*_: object, **__: object) -> None:
    end = time.perf_counter() + LAUNCH
    while time.perf_counter() < end:
        pass


def _sleep_until(end: float) -> None:
    time.sleep(max(0, end - time.perf_counter()))


class TimedGpu(StandInGpu):
    total, free_at = 16 << 30, 0.0

    def work(self, seconds: float) -> None:
        self.free_at = max(self.free_at, time.perf_counter()) + seconds

    def synchronize(self) -> None:
        _sleep_until(self.free_at)

    def mark(self) -> Any:
        end = self.free_at
        return SimpleNamespace(
            query=lambda: time.perf_counter() >= end, synchronize=lambda: _sleep_until(end)
        )

    def capture(self, work: Callable[[], T], pool: object) -> tuple[Callable[[], None], T]:
        def replay() -> None:
            _spin()
            self.work(FORWARD)

        return replay, work()


def install(log: Path) -> object:
    """Each step adds its rows and its end to `log`. Keep the result for as long as the GPU."""
    gpu, lines, embed, sample = TimedGpu(), log.open("a", 1), rowwise.embed, sampler.sample
    tokens = torch.tensor(random.Random(0).choices(range(100, 30000), k=8192), dtype=torch.int32)

    def unflagged(*arguments: Any) -> Any:
        stream = embed(*arguments)
        stream.flags.zero_()
        return stream

    def draw(*arguments: Any) -> Any:
        results, at = sample(*arguments), random.randrange(4096)
        results.zero_()[:, 0] = tokens[at : at + len(results)]
        gpu.work(SAMPLER)
        print(len(results), gpu.free_at, file=lines)
        return results

    replace_gpus(lambda: gpu, 1)
    torch.set_num_threads(1)
    for owner, name, stand_in in (
        (JITFunction, "run", _spin),
        (rowwise, "embed", unflagged),
        (sampler, "sample", draw),
    ):
        mock.patch.object(owner, name, stand_in).start()
    unchecked = without_start_up_check()
    unchecked.__enter__()
    return unchecked
