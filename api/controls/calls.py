"""The calls that `LLM`, `LLMEngine` and `AsyncLLM` share. They are named as in vLLM."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

from lockstep.api.controls.operations import Operation, PauseMode, check_mode
from lockstep.api.controls.transfer import field_of
from lockstep.cluster.weights.updates import StagedVersion, Staging

if TYPE_CHECKING:
    from lockstep.api.engine import LLMEngine

UpdateMode = Literal["wait", "abort"]


class Controls(ABC):
    """An update is staged on the caller's thread, while the engine may go on serving."""

    @property
    @abstractmethod
    def _controlled(self) -> "LLMEngine": ...

    @abstractmethod
    def _operate(self, operation: Operation) -> None:
        """Runs it to its end, on the engine's thread."""

    def update_weights(
        self, source: Any = None, mode: UpdateMode = "wait", *, request: Any = None
    ) -> str:
        """Replaces all of the weights, or none. Returns the fingerprint from then on.

        `source` is a checkpoint's path, or (name, tensor) pairs under transformers' names, or a
        model or its `state_dict()`. Requests that have begun first finish, or with `mode="abort"`
        are aborted. vLLM's request, with its `update_info`, is a part of a transfer through NCCL.
        """
        check_mode(mode, ("wait", "abort"))
        source = request if source is None else source
        if (info := field_of(source, "update_info")) is not None:
            if version := self._controlled.transfer.receive(info):
                self._commit(version, mode)
            return self._controlled.fingerprint
        if isinstance(source, str | PathLike):
            return self.update_from(lambda staging: staging.add_checkpoint(source), mode)
        return self.update_from(lambda staging: staging.add_tensors(source), mode)

    def update_from(self, fill: Callable[[Staging], None], mode: UpdateMode) -> str:
        staging = self._controlled.new_staging()
        try:
            fill(staging)
            version = staging.finish()
        except BaseException:
            staging.discard()
            raise
        return self._commit(version, mode)

    def _commit(self, version: StagedVersion, mode: UpdateMode) -> str:
        self._operate(self._controlled.operations.update(version, mode))
        return self._controlled.fingerprint_with(version.staged.digest)

    def init_weight_transfer_engine(self, request: Any) -> None:
        self._controlled.transfer.join(field_of(request, "init_info"))

    def shutdown_weight_transfer_engine(self) -> None:
        self._controlled.transfer.leave()

    def start_weight_update(self, is_checkpoint_format: bool = True) -> None:
        if not is_checkpoint_format:
            raise ValueError("Lockstep takes weights only under their names in a checkpoint")
        self._controlled.transfer.start()

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._commit(self._controlled.transfer.finish(), "wait")
        if weight_version is not None:
            self.update_weight_version(weight_version)

    def update_weight_version(self, new_version: str) -> None:
        """A label of the caller's. It is the fingerprint that names the weights."""
        self._controlled.weight_version = new_version

    def get_weight_version(self) -> str:
        return self._controlled.weight_version

    def get_world_size(self, include_dp: bool = True) -> int:
        """How many members the engine has in a trainer's NCCL group, whatever its ranks."""
        return 1

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Levels 1 and 2 free the ranks' weights and caches. Level 0 only stops their work."""
        check_mode(mode)
        self._operate(self._controlled.operations.sleep(level, mode))

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Returns whether the engine is wholly awake."""
        self._operate(self._controlled.operations.wake_up(tags))
        return not self.is_sleeping()

    def is_sleeping(self) -> bool:
        return bool(self._controlled.operations.sleeping)

    def reset_encoder_cache(self) -> None:  # noqa: B027
        """Lockstep runs no encoder, so there is nothing to forget."""

    reset_mm_cache = reset_encoder_cache


class _Blocking(Controls):
    def __init__(self, engine: "LLMEngine", operate: Callable[[Operation], None]) -> None:
        self._engine, self._run = engine, operate

    @property
    def _controlled(self) -> "LLMEngine":
        return self._engine

    def _operate(self, operation: Operation) -> None:
        self._run(operation)


class AsyncControls:
    """Those of `Controls`, each on a thread. A call that is cancelled still runs to its end."""

    def __init__(self, engine: "LLMEngine", operate: Callable[[Operation], None]) -> None:
        self.blocking: Controls = _Blocking(engine, operate)
        self._operations, self._operate = engine.operations, operate

    async def pause_generation(
        self,
        *,
        mode: PauseMode = "abort",
        clear_cache: bool = True,
        wait_for_inflight_requests: bool = False,
    ) -> None:
        """Requests that have begun are aborted, finish, or are kept. New ones wait."""
        check_mode(mode := "wait" if wait_for_inflight_requests else mode)
        await asyncio.to_thread(self._operate, self._operations.pause(mode, clear_cache))

    async def resume_generation(self) -> None:
        await asyncio.to_thread(self._operate, self._operations.resume())

    async def is_paused(self) -> bool:
        return self._operations.paused

    async def update_weights(
        self, source: Any = None, mode: UpdateMode = "wait", *, request: Any = None
    ) -> str:
        return await asyncio.to_thread(self.blocking.update_weights, source, mode, request=request)

    async def init_weight_transfer_engine(self, request: Any) -> None:
        await asyncio.to_thread(self.blocking.init_weight_transfer_engine, request)

    async def shutdown_weight_transfer_engine(self) -> None:
        await asyncio.to_thread(self.blocking.shutdown_weight_transfer_engine)

    async def start_weight_update(self, is_checkpoint_format: bool = True) -> None:
        await asyncio.to_thread(self.blocking.start_weight_update, is_checkpoint_format)

    async def finish_weight_update(self, weight_version: str | None = None) -> None:
        await asyncio.to_thread(self.blocking.finish_weight_update, weight_version)

    async def update_weight_version(self, new_version: str) -> None:
        self.blocking.update_weight_version(new_version)

    async def get_weight_version(self) -> str:
        return self.blocking.get_weight_version()

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        await asyncio.to_thread(self.blocking.sleep, level, mode)

    async def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        return await asyncio.to_thread(self.blocking.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self.blocking.is_sleeping()

    async def reset_encoder_cache(self) -> None:
        self.blocking.reset_encoder_cache()

    reset_mm_cache = reset_encoder_cache
