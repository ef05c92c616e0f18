"""Turns what a caller gives into checked values of Python's own types.

A subclass, a `Decimal` or a numpy scalar can pass a check and then fail on the wire or in a rank,
among other requests. So each function returns a value of exactly the type that it names, and what
it checks is that value. A wrong one is a `ValueError` that starts with `name`.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from numbers import Integral, Real
from typing import Any

_LONGEST_INTEGER = 14_284  # in bits. Python refuses to print a longer one.
_LONGEST_LIST = 1 << 24


def shown(value: object) -> str:
    """A short form for a message, whatever the value's size."""
    try:
        short = repr(value)
    except (ValueError, RecursionError):
        return f"a huge {type(value).__name__}"
    return short if len(short) <= 60 else short[:57] + "..."


def unboxed(value: Any) -> Any:
    """A numpy or torch array as a list, and a scalar as a number, a string or a bool."""
    if isinstance(value, bytes | bytearray | memoryview) or not hasattr(value, "tolist"):
        return value
    try:
        return value.tolist()
    except (TypeError, RuntimeError):  # It holds no data, and is refused as it stands.
        return value


def integer(name: str, value: object, least: float = -math.inf) -> int:
    value = unboxed(value)
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, not {shown(value)}")
    plain = int(value)
    if (bits := plain.bit_length()) > _LONGEST_INTEGER:
        raise ValueError(f"{name} has {bits} bits, and may have at most {_LONGEST_INTEGER}")
    if plain < least:
        raise ValueError(f"{name} must be at least {least}, not {plain}")
    return plain


def as_float(value: object) -> float:
    """NaN, which is in no range, for what is not a number that a float can hold."""
    value = unboxed(value)
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        return math.nan
    try:
        return float(value)
    except (OverflowError, ValueError):
        return math.nan


def number(name: str, value: object, least: float, most: float, above: bool = False) -> float:
    plain = as_float(value)
    if not least <= plain <= most or (above and plain == least):
        bounds = f"{'(' if above else '['}{least:g}, {most:g}]"
        raise ValueError(f"{name} must be a number in {bounds}, not {shown(value)}")
    return plain


def flag(name: str, value: object) -> bool:
    value = unboxed(value)
    if not isinstance(value, int | float) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, not {shown(value)}")
    return bool(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {shown(value)}")
    plain = str.__str__(value)  # `str` would give an enum member's name.
    try:
        plain.isascii() or plain.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} has a lone surrogate at character {error.start}, so it is not Unicode text"
        ) from None
    return plain


def items(name: str, values: object) -> list[Any]:
    values = unboxed(values)
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a list, not {shown(values)}")
    listed = list(islice(values, _LONGEST_LIST + 1))  # It may be a huge range, or have no end.
    if len(listed) > _LONGEST_LIST:
        raise ValueError(f"{name} has more than {_LONGEST_LIST} items")
    return listed


def token_ids(name: str, values: object, each: str = "each of") -> list[int]:
    ids = items(name, values)
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < 1 << 63:
        return ids
    return [integer(f"{each} {name}", value, 0) for value in ids]


def data(name: str, value: object) -> Any:
    """A copy made of what JSON has, such as of a schema. Its numbers may be infinite."""
    try:
        return _data(name, value)
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply, or contains itself") from None


def _data(name: str, value: object) -> Any:
    value = unboxed(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return text(name, value)
    if isinstance(value, Integral):
        return integer(f"a number in {name}", value)
    if isinstance(value, Real | Decimal):
        return as_float(value)
    if isinstance(value, list | tuple):
        return [_data(name, item) for item in value]
    if isinstance(value, Mapping) and not any(isinstance(key, tuple) for key in value):
        return {_data(name, key): _data(name, item) for key, item in value.items()}
    raise ValueError(f"{name} must be JSON data, and has {shown(value)}")


def request_id(value: Any) -> Any:
    """An id stays in the caller's process, so it may also be a number, a UUID or another key."""
    value = unboxed(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Integral):
        return integer("a request id", value)
    if isinstance(value, tuple):
        return tuple(map(request_id, value))
    with suppress(TypeError):
        if value in {value} and value == value:  # It has a hash, and is not NaN.
            return value
    raise ValueError(f"a request id must be a string or another key, not {shown(value)}")


def request_ids(values: Any) -> list[Any]:
    """One id, or several."""
    values = unboxed(values)
    several = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    return list(map(request_id, values if several else [values]))
