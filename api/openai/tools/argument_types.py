"""The JSON types that a tool's schema allows for each argument. The schema may be broken."""

from collections.abc import Iterator
from typing import Any

from lockstep.api.reading.tagged_calls import type_of
from lockstep.api.request.structured import referred

_NAMES = ("array", "boolean", "integer", "null", "number", "object", "string")
_DEEPEST = 32


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _branches(node: dict[str, Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    found = [referred(root, node.get("$ref"))]
    found += [branch for key in ("allOf", "anyOf", "oneOf") for branch in _list(node.get(key))]
    return [branch for branch in found if isinstance(branch, dict)]


def _properties(root: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    todo, seen = [root], set()
    while todo:
        if id(node := todo.pop()) not in seen:
            seen.add(id(node))
            todo += _branches(node, root)
            if isinstance(properties := node.get("properties"), dict):
                yield from properties.items()


def argument_types(root: dict[str, Any]) -> dict[str, str]:
    """With spaces between the types. An argument of which the schema says none is left out."""
    known: dict[int, set[str]] = {}

    def types(node: Any, depth: int) -> set[str]:
        if not isinstance(node, dict) or depth > _DEEPEST:
            return set()
        if id(node) not in known:
            known[id(node)] = set()  # It may refer to itself.
            given = _list(node.get("type")) or [node.get("type")]
            values = [node["const"]] if "const" in node else _list(node.get("enum"))
            known[id(node)] = (
                {name for name in _NAMES if name in given}
                or set(map(type_of, values))
                or {name for branch in _branches(node, root) for name in types(branch, depth + 1)}
            )
        return known[id(node)]

    found: dict[str, set[str]] = {}
    for key, schema in _properties(root):
        found.setdefault(key, set()).update(types(schema, 0))
    return {key: " ".join(sorted(names)) for key, names in found.items() if names}
