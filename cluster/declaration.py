"""Declares a setting once, for its Python argument, flag, YAML key and row in the docs."""

import dataclasses
import difflib
import functools
import os
import re
import typing
from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Integral
from typing import Any, Literal

import msgspec


class SettingError(ValueError):
    """A setting's name or value is wrong."""


class UnknownSettingError(SettingError, TypeError):
    """There is no setting of that name."""


_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgKMG])")
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def setting(default: Any, help: str, *flags: str, expected: str = "", unset: str = "") -> Any:
    """`expected` describes a right value, where its type would say too little. `unset` lists
    values that stand for the default, since releases that lacked the setting accepted them."""
    metadata = {"help": help, "short_flags": flags, "expected": expected, "unset": unset}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Declared:
    name: str
    type: Any
    default: Any
    help: str
    short_flags: tuple[str, ...] = ()
    expected: str = ""
    unset: str = ""

    @property
    def choices(self) -> list[str]:
        """Every value that it takes, if those are a few words or numbers."""
        return [] if self.takes(int) else list(map(str, self._words))

    @property
    def _words(self) -> list[Any]:
        options = (self.type, *typing.get_args(self.type))
        return [c for o in options if typing.get_origin(o) is Literal for c in typing.get_args(o)]

    def takes(self, kind: Any) -> bool:
        """Whether the value may be a `kind`, such as `str` or `dict`."""
        options = [self.type]
        for option in options:
            origin, inside = typing.get_origin(option), typing.get_args(option)
            if kind in (option, origin) or (origin is Literal and kind is str):
                return True
            options += () if origin in (dict, list) else inside
        return False

    def check(self, value: Any) -> Any:
        """The value as the declared type. `None` stands for the default."""
        if value is None or (self.unset and str(value) in ["", *self.unset.split()]):
            return self.default
        if isinstance(value, str) and self.takes(int) and (size := _SIZE.fullmatch(value)):
            value = int(Decimal(size[1]) * _UNITS[size[2]])
        elif isinstance(value, msgspec.Struct):
            value = msgspec.to_builtins(value)
        elif isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif isinstance(value, Integral) and not isinstance(value, bool):
            value = int(value)
        elif isinstance(value, float):
            value = float(value)
        if self.takes(int) and "auto" in self._words:  # vLLM also writes it as -1.
            value = int(value) if isinstance(value, str) and value.isdecimal() else value
            value = "auto" if str(value) == "-1" else value
        try:
            if self.choices:  # Strict, or "2.0" would pass for 2.
                spelt = dict(zip(self.choices, self._words, strict=True))
                return msgspec.convert(spelt.get(str(value), value), self.type)
            # Not strict, so the text of a flag or of a quoted YAML value converts too.
            return msgspec.convert(value, self.type, strict=False)
        except msgspec.ValidationError as error:
            wanted = str(error).replace("`", "").replace("Expected", "expected")
            if "matching regex" in wanted:
                wanted = self.help[0].lower() + self.help[1:-1]
            if "Invalid enum" in wanted and not self.choices:
                wanted = f"expected a whole number or {', '.join(self._words)}"
            if self.choices:
                wanted = f"expected {', '.join(self.choices)}{nearest(str(value), self.choices)}"
            if self.expected:
                wanted = f"expected {self.expected}"
            raise SettingError(f"{self.name} cannot be {value!r}: {wanted}") from None


@functools.cache
def declared(settings: type) -> Mapping[str, Declared]:
    types = typing.get_type_hints(settings, include_extras=True)
    return {
        f.name: Declared(f.name, types[f.name], f.default, **f.metadata)
        for f in dataclasses.fields(settings)
    }


def nearest(name: str, names: Iterable[str]) -> str:
    """The end of a message about a misspelt name."""
    matches = difflib.get_close_matches(name, list(names), n=1, cutoff=0.5)
    return f"; did you mean {matches[0]}?" if matches else ""
