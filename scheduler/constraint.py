"""Structured output: what users ask for, and what the scheduler needs of a grammar."""

from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, fields
from typing import Any, Protocol, Self

from lockstep.scheduler import plain

USUAL_GRAMMAR_WORK = 64_000_000
"""A unit takes about two bytes. A string with a maxLength needs about 200 for a character."""

_KINDS = {"json": (str, dict), "regex": str, "choice": list, "grammar": str, "json_object": bool}
_LACKING = ("disable_additional_properties", "whitespace_pattern", "structural_tag")


@dataclass(frozen=True)
class StructuredOutputsParams:
    """Exactly one of the first five, named as in vLLM."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    # vLLM's, which may only ask for nothing.
    disable_additional_properties: InitVar[bool] = False
    whitespace_pattern: InitVar[str | None] = None
    structural_tag: InitVar[str | None] = None

    def __post_init__(self, *lacking: object) -> None:
        for name, value in zip(_LACKING, lacking, strict=True):
            if plain.unboxed(value):
                raise ValueError(f"Lockstep does not support structured_outputs.{name}")
        for field in fields(self):
            value = plain.data("structured_outputs", getattr(self, field.name))
            object.__setattr__(self, field.name, value)
        given = {k: v for k in _KINDS if (v := getattr(self, k)) is not None and v is not False}
        if len(given) != 1:
            raise ValueError(f"structured_outputs needs exactly one of {', '.join(_KINDS)}")
        [(kind, value)] = given.items()
        expected: Any = _KINDS[kind]
        if not isinstance(value, expected):
            raise ValueError(f"structured_outputs.{kind} cannot be a {type(value).__name__}")
        if kind == "choice" and not (value and all(isinstance(item, str) for item in value)):
            raise ValueError("structured_outputs.choice must be a list of at least one string")

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        known = {field.name for field in fields(cls)}
        for name, value in values.items():
            if name not in known and value:
                raise ValueError(f"Lockstep does not support structured_outputs.{name!s:.60}")
        return cls(**{name: value for name, value in values.items() if name in known})


class Constraint(Protocol):
    """A grammar, as far as a request's answer has come. Its masks follow from the tokens alone."""

    @property
    def error(self) -> str | None:
        """Why its masks allow nothing, if it has failed."""

    def ready(self) -> bool:
        """Whether the next token's mask has come. Until then, the request sits steps out."""

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """For the next token, and for the one after each draft until one is not allowed."""

    def advance(self, token: int) -> None: ...
