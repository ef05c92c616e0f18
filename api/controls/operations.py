"""The changes themselves. Each runs on the engine's thread, and yields while it must be polled."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

from lockstep.cluster.interface import Deployment
from lockstep.cluster.weights.updates import StagedVersion

if TYPE_CHECKING:
    from lockstep.api.engine import LLMEngine

logger = logging.getLogger("lockstep")

PauseMode: TypeAlias = Literal["abort", "wait", "keep"]
Operation: TypeAlias = Generator[None, None, None]

_MEMORY = frozenset(["weights", "kv_cache"])
_TAGS = _MEMORY | {"scheduling"}


def check_mode(mode: object, modes: Sequence[str] = get_args(PauseMode)) -> None:
    if mode not in modes:
        raise ValueError(f"mode must be {' or '.join(map(repr, modes))}, not {mode!r:.50}")


class Operations:
    """One runs at a time. While any reason holds, requests are taken, and wait to begin."""

    def __init__(self, engine: "LLMEngine", deployment: Deployment) -> None:
        self._engine, self._deployment = engine, deployment
        self.paused = False
        self.sleeping: frozenset[str] = frozenset()  # vLLM's tags
        self.changing = False
        self._warned = False

    @property
    def admits(self) -> bool:
        return not (self.paused or self.sleeping or self.changing)

    @contextmanager
    def _change(self) -> Iterator[None]:
        if error := self._deployment.error:
            raise error
        self.changing = True
        try:
            yield
        finally:
            self.changing = False
            self._deployment.router.paused = not self.admits

    def _drain(self, mode: PauseMode) -> Operation:
        """Afterwards, no replica has a request."""
        engine, router = self._engine, self._deployment.router
        if mode == "abort":
            engine.abort_begun()
        elif mode == "wait" and engine.has_begun_requests():
            if router.holding.asleep:
                raise ValueError(
                    "the engine is asleep, and keeps requests that have begun; wake it up, or "
                    'use mode="abort"'
                )
            router.paused = False
            while engine.has_begun_requests():
                yield
        router.pause()
        self._deployment.flush()

    def _settle(self) -> Operation:
        while not self._deployment.router.settled:
            yield

    def pause(self, mode: PauseMode, clear_cache: bool) -> Operation:
        with self._change():
            yield from self._drain(mode)
            self.paused = True
            if clear_cache and mode != "keep":
                self._engine.reset_prefix_cache()

    def resume(self) -> Operation:
        with self._change():
            self.paused = False
            yield from ()

    def sleep(self, level: int, mode: PauseMode) -> Operation:
        if level not in (0, 1, 2):
            raise ValueError(f"level must be 0, 1 or 2, not {level!r:.50}")
        with self._change():
            yield from self._drain(mode)
            yield from self._set_sleeping(self.sleeping | (_MEMORY if level else {"scheduling"}))

    def wake_up(self, tags: Sequence[str] | None) -> Operation:
        if tags is not None and (isinstance(tags, str) or not _TAGS.issuperset(tags)):
            raise ValueError(f"tags must be a list of some of {sorted(_TAGS)}, not {tags!r:.100}")
        left = self.sleeping.difference(_TAGS if tags is None else tags)
        if self.sleeping & _MEMORY and not left & _MEMORY:
            left = frozenset()
        with self._change():
            yield from self._set_sleeping(left)

    def _set_sleeping(self, tags: frozenset[str]) -> Operation:
        """An update needs no rank, so ranks take no memory until they are to have all of it."""
        self.sleeping = tags
        if (asleep := bool(tags & _MEMORY)) != self._deployment.router.holding.asleep:
            self._deployment.set_asleep(asleep)
        yield from self._settle()

    def update(self, version: StagedVersion, mode: PauseMode) -> Operation:
        with self._change():
            try:
                yield from self._drain(mode)
            except BaseException:
                version.close()
                raise
            self._engine.auditor.drop_all()
            try:
                self._deployment.update(version)
            finally:
                self._engine.take_identity()
            if self._engine.identity.arithmetic == 1 and not self._warned:
                self._warned = True
                logger.warning(
                    "the weights are updated in arithmetic 1; for lockstep.training.match to give "
                    "the same logprobs, start the engine with arithmetic=2"
                )
            yield from self._settle()
