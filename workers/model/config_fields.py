"""Typed access to a `config.json`."""

import math
from collections.abc import Mapping
from typing import Any

from lockstep.workers.model.spec import ModelError


class Fields:
    """A field that is missing or null takes the default, if there is one."""

    def __init__(
        self, values: Mapping[str, Any], renamed: Mapping[str, str] | None = None, within: str = ""
    ) -> None:
        """`renamed` has this family's own names for fields, and `within` the tables around them."""
        self._values, self._renamed, self._within = values, renamed or {}, within

    def stored_as(self, name: str) -> str:
        return self._renamed.get(name, name)

    def get(self, name: str) -> Any:
        return self._values.get(self.stored_as(name))

    def title(self, name: str) -> str:
        return f"config.json's {self._within}{self.stored_as(name)}"

    def _wrong(self, name: str, wanted: str) -> ModelError:
        return ModelError(f"{self.title(name)} must be {wanted}, not {self.get(name)!r}")

    def integer(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name)
        if value is None and default is not None:
            return default
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value < 1 << 31:
            raise self._wrong(name, f"an integer of at least {least}")
        return value

    def at_most(self, name: str, most: int, why: str = "Lockstep takes at most") -> int:
        if (value := self.integer(name)) > most:
            raise ModelError(f"{self.title(name)} is {value}, but {why} {most}")
        return value

    def even(self, name: str, default: int | None = None) -> int:
        if (value := self.integer(name, default)) % 2:
            raise ModelError(f"{self.stored_as(name)} is {value}; Lockstep needs an even size")
        return value

    def integers(self, name: str) -> list[int]:
        values = [] if self.get(name) is None else self.get(name)
        if not isinstance(values, list) or any(
            type(value) not in (int, float) or value % 1 for value in values
        ):
            raise self._wrong(name, "a list of integers")
        return list(map(int, values))

    def texts(self, name: str) -> list[str]:
        """Lists within the list are flattened."""
        values = [] if self.get(name) is None else self.get(name)
        if isinstance(values, list):
            values = [text for own in values for text in (own if type(own) is list else [own])]
        if not isinstance(values, list) or any(type(text) is not str for text in values):
            raise self._wrong(name, "a list of names")
        return values

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name)
        if value is None and default is not None:
            return float(default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self._wrong(name, "a positive number")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name)
        if value not in (None, True, False):
            raise self._wrong(name, "true or false")
        return default if value is None else bool(value)

    def table(self, name: str) -> dict[str, Any]:
        value = self.get(name)
        if value is not None and not isinstance(value, dict):
            raise self._wrong(name, "an object")
        return dict(value or {})

    def inner(self, name: str, inherited: "Fields | None" = None) -> "Fields":
        values = {**(inherited._values if inherited else {}), **self.table(name)}
        return Fields(values, within=f"{self._within}{name}.")
