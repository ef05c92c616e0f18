"""Counts how often each prompt has been given a seed, exactly and in bounded memory."""

import sqlite3
import weakref

_IN_MEMORY = 1 << 16


class PromptUses:
    """The first prompts are counted in a dict. Any more go to a temporary file, which has no name.

    None can be forgotten, since a prompt's next seed follows from its count.
    """

    def __init__(self) -> None:
        self._first: dict[int, int] = {}
        self._rest: sqlite3.Connection | None = None

    def count(self, key: int) -> int:
        """Notes a use of the 64-bit key, and returns how many came before it."""
        if key in self._first or len(self._first) < _IN_MEMORY:
            self._first[key] = (uses := self._first.get(key, 0)) + 1
            return uses
        if self._rest is None:
            self._rest = sqlite3.connect("", isolation_level=None, check_same_thread=False)
            weakref.finalize(self, self._rest.close)
            self._rest.execute("PRAGMA journal_mode = OFF")
            self._rest.execute("CREATE TABLE uses (key INTEGER PRIMARY KEY, count INTEGER)")
        signed = key - (1 << 63)
        found = self._rest.execute("SELECT count FROM uses WHERE key = ?", [signed]).fetchone()
        uses = int(found[0]) if found else 0
        self._rest.execute("REPLACE INTO uses VALUES (?, ?)", [signed, uses + 1])
        return uses
