"""Samples each row on three ranks, so that a rank needs only some rows' logits.

Two would be enough to catch a fault. With three, the other ranks can follow the majority, so the
faulty rank's reply is still the only one that differs, and the right host is blamed.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lockstep.kernels.interface import Array
from lockstep.kernels.sampling import SampleBatch
from lockstep.workers.collectives import TorchGroup
from lockstep.workers.model.decoder import Decoder

SAMPLERS = 3
_LEAST_ROWS = 32  # With fewer, the bytes that it saves are not worth a second collective.


def least_shared_rows(decoder: Decoder) -> int | None:
    """From how many rows on the ranks share them out, if they ever do."""
    group = decoder.group
    if (
        not isinstance(group, TorchGroup)
        or decoder.backend.arithmetic == 1
        or group.size <= SAMPLERS
    ):
        return None
    return _LEAST_ROWS


def sample_shared(
    decoder: Decoder,
    hidden: Array,
    batch: SampleBatch,
    sample: Callable[[Array, SampleBatch], Array],
) -> Array:
    """On every rank, the words that `sample` makes of each row. Nothing waits for the device."""
    backend, group, rows = decoder.backend, decoder.group, len(hidden)
    assert isinstance(group, TorchGroup)
    size, share, row = group.size, -(-rows // group.size), np.arange(rows)
    # A row's samplers lie far apart, so they are on several hosts if the group is.
    nth = np.arange(SAMPLERS)[:, None]
    samplers, slots = (row + nth * size // SAMPLERS) % size, nth * share + row // size
    rows_of = np.zeros((size, SAMPLERS * share), np.int64)  # Row 0 fills the spare slots.
    rows_of[samplers, slots] = row
    # A sampler keeps its own result, by taking it as all three.
    places, own = samplers * SAMPLERS * share + slots, samplers == group.rank
    places = np.where(own.any(0), (places * own).sum(0), places)

    shards = group.all_to_all(decoder.own_logits(hidden)[backend.upload(rows_of)])
    logits = backend.join_columns(shards, decoder.spec.vocab_size)
    words = group.all_gather(sample(logits, replace(batch, rows=batch.rows[rows_of[group.rank]])))
    first, second, third = words.reshape(-1, words.shape[-1])[backend.upload(places)]
    return (first & second) | (third & (first | second))
