"""Carries each step from a driver to its ranks, and their replies back."""

import functools
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import zmq

from lockstep.cluster.replica.blueprint import Endpoint
from lockstep.cluster.replica.sockets import Connection, Listener, Socket
from lockstep.cluster.replica.wire import Fault, Faulted, RankMessage
from lockstep.scheduler.messages import Holding, Reply, Step
from lockstep.workers.worker import Worker

_JOIN_SECONDS = 60
_CAUSE_SECONDS = 0.3
_GLANCE_SECONDS = 5e-5  # between looks at a busy device, while no further step has come


class DriverBus:
    def __init__(self, host: str | None) -> None:
        self._steps = Listener(zmq.XPUB, host)
        self.endpoint = self._steps.endpoint
        self._ranks: list[Connection] = []
        self._poller = zmq.Poller()
        self._encode = msgspec.msgpack.Encoder().encode
        # Ranks that agree send the same bytes, which are then decoded once and compared at once.
        self._decode = functools.lru_cache(4)(msgspec.msgpack.Decoder(RankMessage).decode)

    def join(self, ranks: Sequence[Endpoint], hosts: Sequence[str], silence: float) -> None:
        """Returns when every rank has subscribed, so none can miss step 0."""
        self._names = [f"rank {rank} on {host}" for rank, host in enumerate(hosts)]
        self._arrived: list[deque[Reply | str]] = [deque() for _ in ranks]
        for endpoint in ranks:
            connection = Connection(zmq.PULL, endpoint, silence)
            self._ranks.append(connection)
            self._poller.register(connection.socket, zmq.POLLIN)
            self._poller.register(connection.lost, zmq.POLLIN)
        for joined in range(len(ranks)):
            if not self._steps.socket.poll(_JOIN_SECONDS * 1000):
                raise ConnectionError(
                    f"only {joined} of {len(ranks)} ranks subscribed to the steps"
                )
            self._steps.socket.recv()
        self._steps.remove_folder()

    def send(self, step: Step) -> None:
        self._steps.socket.send(self._encode(step))

    def receive(self, step: Step, seconds: float) -> list[Reply]:
        """Replies to later steps are kept, but a failure in one is raised at once."""
        return self._gather(lambda later: f"step {step.number + later}", seconds)

    def hold(self, holding: Holding, seconds: float) -> list[str]:
        self._steps.socket.send(self._encode(self._encode(holding)))  # A step is never bytes.
        return self._gather(lambda _: "the change of its weights", seconds)

    def _gather(self, task: Callable[[int], str], seconds: float) -> list[Any]:
        """`task` names the one that is so many after the one that is awaited."""
        deadline = time.monotonic() + seconds
        while not all(self._arrived):
            ready = dict(self._poller.poll(max(0, int((deadline - time.monotonic()) * 1000)) + 1))
            self._check_lost(ready, f"during {task(0)}")
            if not ready:
                ranks = [rank for rank, replies in enumerate(self._arrived) if not replies]
                late = " and ".join(self._names[rank] for rank in ranks)
                message = f"{late} did not finish {task(0)} within {seconds:.0f} s"
                raise Faulted(Fault("late", message, rank=ranks[0]))
            for rank, connection in enumerate(self._ranks):
                if connection.socket in ready:
                    self._arrived[rank].append(self._receive(rank, task))
        return [replies.popleft() for replies in self._arrived]

    def idle_until(self, socket: Socket) -> None:
        """Wait for `socket` to be readable, and watch the ranks meanwhile."""
        poller = zmq.Poller()
        for watched in (socket, *(connection.lost for connection in self._ranks)):
            poller.register(watched, zmq.POLLIN)
        self._check_lost(dict(poller.poll()), "while idle")

    def _receive(self, rank: int, task: Callable[[int], str]) -> Reply | str:
        message = self._decode(self._ranks[rank].socket.recv())
        if message.reply is not None:
            return message.reply
        # A collective fails when a peer dies, and then the peer is the one to name.
        time.sleep(_CAUSE_SECONDS)
        self._check_lost(dict(self._poller.poll(0)), f"during {task(0)}")
        cause = f"{self._names[rank]} failed at {task(len(self._arrived[rank]))}: {message.error}"
        raise Faulted(Fault("failed", cause, traceback=message.traceback, rank=rank))

    def _check_lost(self, ready: dict[Socket, int], when: str) -> None:
        for rank, connection in enumerate(self._ranks):
            if connection.lost in ready:
                message = f"{self._names[rank]} died, froze or was cut off {when}"
                raise Faulted(Fault("lost", message, requests=[], rank=rank))


class RankBus:
    def __init__(self, host: str | None, steps: Endpoint, silence: float) -> None:
        self._replies = Listener(zmq.PUSH, host)
        self.endpoint = self._replies.endpoint
        self._steps = Connection(zmq.SUB, steps, silence)

    def serve(self, worker: Worker) -> None:
        """Never returns: Ray ends a rank's process."""
        self._replies.remove_folder()
        encode = msgspec.msgpack.Encoder().encode
        decode = msgspec.msgpack.Decoder(Step | bytes).decode
        runner, steps, replies = worker.runner, self._steps.socket, self._replies.socket
        waiting: deque[Step] = deque()

        def answer(reply: Reply | str) -> None:
            replies.send(encode(RankMessage(reply)))

        try:
            while True:
                if runner.done:
                    answer(runner.finish())
                elif not (waiting or runner.busy) or steps.poll(0):
                    if isinstance(step := decode(steps.recv()), bytes):
                        answer(worker.hold(msgspec.msgpack.decode(step, type=Holding)))
                    else:
                        waiting.append(step)
                        runner.expect(step)
                elif waiting:
                    runner.start(waiting.popleft(), answer)
                else:
                    time.sleep(_GLANCE_SECONDS)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            replies.send(encode(RankMessage(None, cause, traceback.format_exc())))
        # It runs no further step, whose collectives would meet its peers' of the failed one.
        while True:
            time.sleep(3600)
