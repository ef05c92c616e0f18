"""Serves staged weights to ranks on other hosts. Each asks only for the part that it holds."""

import threading
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import msgspec
import numpy as np
import zmq
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from lockstep.cluster.replica.blueprint import Endpoint
from lockstep.cluster.replica.sockets import Connection, Listener
from lockstep.cluster.weights.updates import StagedVersion
from lockstep.kernels.interface import Linear
from lockstep.kernels.quantised import Codes, Format, Quantised
from lockstep.scheduler.messages import Staged
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.loading.versions import Version
from lockstep.workers.model.spec import ModelError, ModelSpec

_PIECE = 1 << 22  # weights in a message
_GLANCE_MS = 200
_Array: TypeAlias = tuple[str, tuple[int, ...], bytes]


class _Ask(Struct):
    digest: str
    name: str = ""  # Without one, it asks for the `_Listing`.
    ranges: list[tuple[int, int, int]] = []


class _Listing(Struct, tag=True):
    spec: ModelSpec
    tensors: dict[str, tuple[str | Format, tuple[int, ...]]]


class _Arrays(Struct, tag=True):
    arrays: list[_Array | None]  # the values, or else the arrays of `Codes`
    factor: float = 1.0


def _sent(values: NDArray[Any] | None) -> _Array | None:
    return None if values is None else (values.dtype.str, values.shape, values.tobytes())


def _received(array: _Array | None) -> Any:
    return array and np.frombuffer(array[2], array[0]).reshape(array[1])


def _answer(checkpoint: Checkpoint, ask: _Ask) -> _Listing | _Arrays:
    if not ask.name:
        tensors = {
            name: (each.format if isinstance(each, Quantised) else each.dtype.str, each.shape)
            for name, each in checkpoint.tensors.items()
        }
        return _Listing(checkpoint.spec, tensors)
    part = checkpoint.tensors[ask.name][tuple(slice(*bounds) for bounds in ask.ranges)]
    if not isinstance(part, Quantised):
        return _Arrays([_sent(part)])
    read = part.read()
    arrays = read.codes, read.scales, read.zeros, read.order
    return _Arrays([*map(_sent, arrays)], float(read.factor))


class WeightServer:
    def __init__(self, host: str) -> None:
        self._listener = Listener(zmq.REP, host)
        self._offered: tuple[str, Checkpoint] | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._serve, name="lockstep-weights", daemon=True).start()

    def offer(self, version: StagedVersion) -> Staged:
        """In place of the last."""
        self._offered, endpoint = (version.staged.digest, version.read()), self._listener.endpoint
        return replace(version.staged, address=endpoint.address, key=endpoint.key)

    def close(self) -> None:
        self._offered = None
        self._closed.set()

    def _reply(self, message: bytes) -> _Listing | _Arrays | str:
        try:
            ask, offered = msgspec.msgpack.decode(message, type=_Ask), self._offered
            if offered is None or offered[0] != ask.digest:
                return "a later update has taken their place"
            return _answer(offered[1], ask)
        except Exception as error:  # The rank that asked reports it, and others are still served.
            return f"{type(error).__name__}: {error}"

    def _serve(self) -> None:
        with self._listener.socket as socket:
            while not self._closed.is_set():
                if socket.poll(_GLANCE_MS):
                    socket.send(msgspec.msgpack.encode(self._reply(socket.recv())), copy=False)


class _Client:
    def __init__(self, staged: Staged, silence: float) -> None:
        self._staged = staged
        self._connection = Connection(zmq.REQ, Endpoint(staged.address, staged.key), silence)
        weakref.finalize(self, self._connection.close)

    def ask(self, name: str = "", *ranges: range) -> Any:
        socket, lost = self._connection.socket, self._connection.lost
        bounds = [(each.start, each.stop, each.step) for each in ranges]
        socket.send(msgspec.msgpack.encode(_Ask(self._staged.digest, name, bounds)))
        if socket not in zmq.select([socket, lost], [], [])[0]:
            raise ConnectionError(f"the engine at {self._staged.address} stopped sending weights")
        reply = msgspec.msgpack.decode(socket.recv(), type=_Listing | _Arrays | str)
        if isinstance(reply, str):
            raise ModelError(f"the engine cannot send the update's weights: {reply}")
        return reply

    def codes(self, name: str, rows: range, columns: range) -> Codes:
        reply = self.ask(name, rows, columns)
        codes, scales, zeros, order = map(_received, reply.arrays)
        return Codes(codes, scales, zeros, reply.factor, order)


class _RemoteMatrix:
    """Slicing it fetches those weights. That is all that a `Reader` does with a matrix."""

    def __init__(self, client: _Client, name: str, kind: str, shape: tuple[int, ...]) -> None:
        self._client, self._name, self._kind, self.shape = client, name, kind, shape

    def __getitem__(self, index: slice | tuple[slice, ...]) -> NDArray[Any]:
        cuts = (*(index if isinstance(index, tuple) else [index]), slice(None), slice(None))
        rows, columns = (range(size)[cut] for size, cut in zip(self.shape, cuts, strict=False))
        values = np.empty((len(rows), len(columns)), self._kind)
        step = max(_PIECE // max(len(columns), 1), 1)
        for at in range(0, len(rows), step):
            [piece] = self._client.ask(self._name, rows[at : at + step], columns).arrays
            values[at : at + step] = _received(piece)
        return values


class _RemoteTensors(Mapping[str, Linear]):
    def __init__(self, client: _Client, listing: _Listing) -> None:
        self._client, self._listed = client, listing.tensors

    def __len__(self) -> int:
        return len(self._listed)

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __getitem__(self, name: str) -> Any:
        kind, shape = self._listed[name]
        if isinstance(kind, Format):
            return Quantised(
                kind, range(shape[0]), range(shape[1]), partial(self._client.codes, name)
            )
        if len(shape) == 2:
            return _RemoteMatrix(self._client, name, kind, shape)
        return _received(self._client.ask(name).arrays[0])


def open_remote(staged: Staged, silence: float) -> Version:
    client = _Client(staged, silence)
    listing: _Listing = client.ask()
    return Version(listing.spec, _RemoteTensors(client, listing), [], lambda: staged.digest)
