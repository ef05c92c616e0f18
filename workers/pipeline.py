"""How a stage of a pipeline hands its rows to the next: unrounded, so that no bit changes.

Each rank has a link to the rank in its own place in the next stage, and sends an equal part of the
rows over it. The next stage gathers the parts, so a slow link between hosts carries them once.
"""

from collections import deque
from typing import Any

import numpy as np

from lockstep.kernels.interface import Array, Backend, Stream
from lockstep.workers.collectives import Group, TorchGroup, empty_beside, finish


def handover_width(hidden: int, ranks: int) -> int:
    """The words of a row: its residual, its flag, its checksum, and zeros to make equal parts."""
    return -(-(hidden + 2) // ranks) * ranks


def _viewed(words: Array, kind: str) -> Array:
    if isinstance(words, np.ndarray):
        return words.view(kind)
    import torch

    return words.view(getattr(torch, kind.removeprefix("u")))


def _packed(stream: Stream, ranks: int) -> Array:
    rows, hidden = stream.residual.shape
    packed = empty_beside(stream.flags, rows, handover_width(hidden, ranks))
    packed[:, :hidden], packed[:, hidden + 2 :] = _viewed(stream.residual, "int32"), 0
    packed[:, hidden], packed[:, hidden + 1] = stream.flags, _viewed(stream.checksums, "int32")
    return packed


def unpacked(handed: Array, hidden: int) -> Stream:
    parts = handed[:, :hidden], handed[:, hidden], handed[:, hidden + 1]
    residual, flags, checksums = copies = [empty_beside(part, *part.shape) for part in parts]
    for copy, part in zip(copies, parts, strict=True):
        copy[...] = part
    return Stream(_viewed(residual, "float32"), flags, _viewed(checksums, "uint32"))


class Links:
    """A rank's links to the stages before and after its own. By default there are none.

    Each is a group of two, in which the earlier stage has rank 0.
    """

    def __init__(
        self,
        stage: int = 0,
        stages: int = 1,
        before: TorchGroup | None = None,
        after: TorchGroup | None = None,
    ) -> None:
        self.stage, self.stages, self._before, self._after = stage, stages, before, after
        self._sending: deque[tuple[Any, Array]] = deque()
        self._expected: deque[tuple[Any, Array]] = deque()
        self._like: Array | None = None

    def send(self, group: Group, stream: Stream) -> Array | None:
        """Start to hand the stream on, and return its rows as the next stage should get them."""
        if self._after is None:
            return None
        packed = _packed(stream, group.size)
        own = packed.reshape(group.size, -1)[group.rank]
        self._sending.append((self._after.send(own), own))
        # At most one more step than stages is in flight, so this one has long arrived.
        if len(self._sending) > self.stages + 1:
            finish(self._sending.popleft()[0])
        return packed

    def expect(self, backend: Backend, group: Group, rows: int, hidden: int) -> None:
        """Let a step's rows arrive while earlier steps run. Tell it of steps in their order."""
        if self._before is None:
            return
        if self._like is None:
            self._like = backend.upload(np.zeros(1, np.int32))
        own = empty_beside(self._like, 1, rows * handover_width(hidden, group.size) // group.size)
        self._expected.append((self._before.receive(own), own))

    def receive(self, backend: Backend, group: Group, rows: int, hidden: int) -> Array | None:
        """The rows that the stage before hands over. They last until the group's next gather."""
        if self._before is None:
            return None
        if not self._expected:
            self.expect(backend, group, rows, hidden)
        arrival, own = self._expected.popleft()
        finish(arrival)
        return group.all_gather(own).reshape(rows, -1)

    def from_last(self, backend: Backend, words: bytes) -> bytes:
        """Give every stage the last one's `words`."""
        return self._relay(backend, words, self._after, self._before)

    def wait_for_all(self, backend: Backend) -> None:
        """Return once every stage has called this."""
        self.from_last(backend, self._relay(backend, bytes(4), self._before, self._after))

    @staticmethod
    def _relay(
        backend: Backend, words: bytes, source: TorchGroup | None, sink: TorchGroup | None
    ) -> bytes:
        if not (source or sink):
            return words
        values = backend.upload(np.frombuffer(words, np.int32).copy())
        if source:
            finish(source.receive(values))
        if sink:
            finish(sink.send(values))
        return backend.download(values).tobytes()
