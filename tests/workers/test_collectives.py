from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lockstep.workers.collectives import SharedMemoryGroup


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_gather_keeps_rows_whole_across_the_pieces_it_is_sent_in(ranks):
    address, rng = SharedMemoryGroup.open(ranks), np.random.default_rng(0)
    groups = [SharedMemoryGroup(address, rank, ranks, spin=False) for rank in range(ranks)]
    with ThreadPoolExecutor(ranks) as pool:
        # A piece holds 65,536 of these. The last shape reuses the memory of a larger one.
        for shape in [(1, 5), (7, 24_577), (2, 150_001), (70_001,), (3, 9)]:
            given = rng.integers(0, 1 << 32, (ranks, *shape), np.uint32)
            for gathered in pool.map(SharedMemoryGroup.all_gather, groups, given):
                assert np.array_equal(gathered, given)
