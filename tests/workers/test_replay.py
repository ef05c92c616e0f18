"""Recorded steps on a CPU."""

import gc
import weakref

import numpy as np
import pytest

from lockstep.kernels.cpu.backend import CpuBackend
from lockstep.kernels.interface import AttentionShape, Layout
from lockstep.scheduler.messages import Sampling
from tests.threaded import ThreadedRanks


@pytest.mark.parametrize(("arithmetic", "ranks"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_replays_give_the_eager_bits_through_more_shapes_than_are_kept(tiny, arithmetic, ranks):
    jobs = [(range(3, 5 + 7 * i), Sampling(i, 90 - 4 * i, 261, ignore_eos=True)) for i in range(20)]
    group, recorded = ThreadedRanks(tiny, ranks, arithmetic=arithmetic), []
    decoder = group.workers[0].decoder
    layers = decoder.layers
    decoder.layers = lambda *arguments: recorded.append(1) or layers(*arguments)
    eager = ThreadedRanks(tiny, eager=True, arithmetic=arithmetic)
    assert group.digests(jobs, budget=40) == eager.digests(jobs)
    assert 20 < len(recorded) < 0.7 * len(group.steps)


def test_a_recording_keeps_its_arrays_and_checks_their_indices_again():
    backend, one = CpuBackend(), np.zeros(1, np.int32)
    layout = Layout(np.int32([0, 1]), one, one, np.zeros((1, 1), np.int32))
    arguments = [np.zeros((1, 16), np.uint16), backend.cache(2, 1, 16), layout]
    arguments.append(AttentionShape(one, 16, 1.0, 0.0, 0))
    replay, _ = backend.record(lambda: backend.attention(*arguments))
    cache = weakref.ref(arguments[1])
    arguments.clear()
    gc.collect()
    assert cache() is not None
    replay()
    layout.tables[0, 0] = 2
    with pytest.raises(ValueError, match="outside the cache"):
        replay()
