"""Who holds the queue's places and the server's memory, and who gives way when they run out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from lockstep.api.config.server_settings import ServerSettings
from lockstep.api.openai import ApiError
from lockstep.api.server.connection import STALLED_SECONDS, Connection


class Holder(Protocol):
    connection: Connection

    @property
    def unfinished(self) -> int:
        """Its answers that are running or waiting."""

    @property
    def held_bytes(self) -> int: ...


class Places:
    """Only the event loop uses it."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._holders: dict[Holder, None] = {}
        self._preparing = 0
        self._given = 0  # It counts finished answers too, so it is never below `_taken()`.

    def _counted(self, answers: int) -> int:
        """No request takes more than half, so that one alone never shuts others out."""
        return min(answers, max(self._settings.max_queue_length // 2, 1))

    def _taken(self) -> int:
        return self._preparing + sum(self._counted(each.unfinished) for each in self._holders)

    def others_wait(self, holder: Holder | None = None) -> bool:
        return any(each.unfinished for each in self._holders if each is not holder)

    def _stalled(self) -> list[Holder]:
        """The longest stalled first."""
        stalled = (each for each in self._holders if each.connection.stalled_for > STALLED_SECONDS)
        return sorted(stalled, key=lambda each: -each.connection.stalled_for)

    def _drop(self, holder: Holder, limit: str) -> None:
        del self._holders[holder]
        holder.connection.drop(limit)

    def make_room(self, answers: int) -> None:
        """Clients that have stopped reading give way. If that is not enough, it raises a 429."""
        most, wanted = self._settings.max_queue_length, self._counted(answers)
        if self._given + wanted <= most:
            return
        taken = self._taken()
        for holder in self._stalled():
            if taken + wanted > most and (unfinished := holder.unfinished):
                taken -= self._counted(unfinished)
                self._drop(holder, "max_queue_length")
        if taken + wanted > most:
            message = f"{taken} answers are under way, and max_queue_length is {most}"
            raise ApiError(f"{message}; try again later", status=429, code="queue_full")

    def shed_unread(self) -> None:
        """The last to stall is spared, since its own budget bounds it."""
        stalled = self._stalled()
        held = sum(each.held_bytes for each in stalled)
        for holder in stalled[:-1]:
            if held > self._settings.max_unread_bytes:
                held -= holder.held_bytes
                self._drop(holder, "max_unread_bytes")

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """A place for a body that is being read."""
        self.make_room(1)
        self._preparing, self._given = self._preparing + 1, self._given + 1
        try:
            yield
        finally:
            self._preparing, self._given = self._preparing - 1, self._given - 1

    @contextmanager
    def held_by(self, holder: Holder) -> Iterator[None]:
        self.make_room(holder.unfinished)
        self._holders[holder], places = None, self._counted(holder.unfinished)
        self._given += places
        try:
            yield
        finally:
            self._holders.pop(holder, None)
            self._given -= places
