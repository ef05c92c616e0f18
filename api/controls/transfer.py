"""vLLM's transfer of weights, which takes several calls: join, start, some updates, finish."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from lockstep.cluster.model import ModelError
from lockstep.cluster.weights.updates import StagedVersion, Staging

if TYPE_CHECKING:
    from lockstep.cluster.weights.receiver import Receiver


def field_of(request: object, name: str) -> Any:
    """vLLM takes a dict or an object."""
    return request.get(name) if isinstance(request, Mapping) else getattr(request, name, None)


class Transfer:
    """Any thread may use it. None of its calls touches the weights that serve."""

    def __init__(self, new_staging: Callable[[], Staging], seconds: float) -> None:
        self._new_staging, self._seconds = new_staging, seconds
        self._receiver: Receiver | None = None
        self._staging: Staging | None = None
        self._failure: str | None = None  # of the update that was started
        self._lock = threading.Lock()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise ValueError("another call of this weight transfer is still under way")
        try:
            yield
        finally:
            self._lock.release()

    def join(self, init_info: object) -> None:
        from lockstep.cluster.weights.receiver import Receiver

        self.leave()
        with self._alone():
            self._receiver = Receiver(init_info, self._seconds)

    def leave(self) -> None:
        """This ends a call that waits for the trainer."""
        if receiver := self._receiver:
            receiver.close()
            with self._lock:
                self._receiver = None
                self._discard(None)

    def _discard(self, failure: str | None) -> None:
        if self._staging:
            self._staging.discard()
        self._staging, self._failure = None, failure

    def start(self) -> None:
        """An earlier update that was never finished comes to nothing."""
        with self._alone():
            self._discard(None)
            self._staging = self._new_staging()

    def receive(self, update_info: object) -> StagedVersion | None:
        """Unless an update was started, this is a whole one, which is returned."""
        with self._alone():
            if self._receiver is None:
                raise ValueError("call init_weight_transfer_engine before update_weights")
            whole = self._staging is None and self._failure is None
            staging = self._staging = self._staging or self._new_staging()
            tensors = self._receiver.tensors(update_info, staging.most_bytes)
            try:
                self._check()
                staging.add_tensors(tensors)
            except BaseException as error:
                self._discard(None if whole else self._failure or str(error))
                if not isinstance(error, ValueError):
                    self._receiver.close()
                with suppress(ValueError):  # Or the trainer would wait in its broadcast for ever.
                    for _ in tensors:
                        pass
                raise
        return self.finish() if whole else None

    def _check(self) -> None:
        if self._failure is not None:
            raise ModelError(f"the update has failed, and must be started again: {self._failure}")

    def finish(self) -> StagedVersion:
        with self._alone():
            try:
                self._check()
                if self._staging is None:
                    raise ValueError("call start_weight_update before finish_weight_update")
                version, self._staging = self._staging.finish(), None
                return version
            finally:
                self._discard(None)
