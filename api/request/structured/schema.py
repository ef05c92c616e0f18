"""Rewrites a JSON schema as one that llguidance can enforce, or says what stands in the way.

A schema that llguidance takes as it is keeps its text, and so its answers.
"""

import copy
import json
import math
import re
from collections.abc import Iterator
from itertools import permutations
from typing import Any, TypeAlias
from urllib.parse import unquote

from lockstep.api.request.structured.regex import with_ascii_classes

_Node: TypeAlias = dict[str, Any]

_FORMATS = str.split("date date-time duration email hostname ipv4 ipv6 time uri uuid")
_ANY_TEXT = str.split("binary directory-path file-path password path")
_NARROWER = {
    **dict.fromkeys(["iri", "iri-reference", "multi-host-uri", "uri-reference", "url"], "uri"),
    **dict.fromkeys(["idn-email", "name-email"], "email"),
    "idn-hostname": "hostname",
    "ipvanyaddress": "ipv4",
    "time-delta": "duration",
}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_BASE64 = "^(?:X{4})*(?:X{2}==|X{3}=)?$"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_INTERFACE = f"^(?:{_OCTET}[.]){{3}}{_OCTET}/(?:3[0-2]|[12]?[0-9])$"
_DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9])|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31"
_DATE = f"^[0-9]{{4}}-(?:{_DAY})$"
_PATTERNS = {
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
    **dict.fromkeys(["base64", "byte"], _BASE64.replace("X", "[A-Za-z0-9+/]")),
    "base64url": _BASE64.replace("X", "[A-Za-z0-9_-]"),
    **dict.fromkeys(["ipv4interface", "ipvanyinterface"], _INTERFACE),
    "fraction": "^-?[0-9]+(?:/[1-9][0-9]*)?$",
}
_KEY_PATTERNS = _PATTERNS | {"uuid": _UUID % "[1-8]", "date": _DATE}
_PYDANTIC_DECIMAL = "^(?!^[-+.]*$)"
_LOOKS_AROUND = re.compile(r"\\[^1-9bB]|\[(?:\\.|[^\]\\])*+\]?|(\(\?<?[=!]|\\[1-9bB])", re.DOTALL)
_UNENFORCEABLE = str.split(
    """
    $dynamicRef $recursiveRef contains dependencies dependentRequired dependentSchemas else if
    maxContains minContains not then unevaluatedItems unevaluatedProperties uniqueItems
    """
)
_APPLIES_TO = {
    **dict.fromkeys(["items", "prefixItems", "additionalItems"], "array"),
    **dict.fromkeys(["properties", "patternProperties", "additionalProperties"], "object"),
}
_ANNOTATIONS = str.split("$comment default deprecated description examples title")
_TAGS = {"const", "enum", "$ref"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LARGEST_BOUND = (1 << 63) - 1024  # llguidance reads a bound as a double, and then as an int64.
_MOST_BRANCHES_COMPARED = 32
_MOST_GROWTH = 256 << 10  # the characters that spelling out propertyNames may add


def _pointer(*steps: object) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)


def _may_be(node: _Node, *types: str) -> bool:
    given = node.get("type", [*types])
    return any(name in types for name in (given if isinstance(given, list) else [given]))


def _children(node: _Node) -> Iterator[tuple[str, Any]]:
    for keyword, value in node.items():
        if keyword in _APPLIES_TO and not _may_be(node, _APPLIES_TO[keyword]):
            continue
        if keyword in ("properties", "patternProperties") and isinstance(value, dict):
            yield from ((_pointer(keyword, name), child) for name, child in value.items())
        elif keyword in ("allOf", "anyOf", "oneOf", "items", "prefixItems") and type(value) is list:
            yield from ((_pointer(keyword, at), child) for at, child in enumerate(value))
        elif keyword in ("items", "additionalItems", "additionalProperties"):
            yield _pointer(keyword), value


def _differ(one: _Node, other: _Node) -> bool:
    """Whether two objects' schemas disagree on a key that one of them requires."""
    for key in [*one["required"], *other["required"]]:
        ours, theirs = (
            node.get("properties", {}).get(key, node.get("additionalProperties"))
            for node in (one, other)
        )
        if ours is False or theirs is False:
            return True
        if isinstance(ours, dict) and isinstance(theirs, dict):
            tagged = ours.keys() & _TAGS and theirs.keys() & _TAGS
            typed = "type" in ours and "type" in theirs
            if (tagged and ours != theirs) or (typed and ours["type"] != theirs["type"]):
                return True
    return False


def referred(root: _Node, reference: object) -> Any:
    """Only pointers are followed here. llguidance sees to other references, and wrong ones."""
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = node[int(step)] if step.isdecimal() and int(step) < len(node) else None
        elif isinstance(node, dict):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
    return node


class _Rewriter:
    def __init__(self, root: _Node, strict: bool) -> None:
        self._root, self._strict, self._path = root, strict, "#"
        self._growth = 0

    def run(self) -> None:
        """Definitions that nothing refers to are left alone."""
        todo: list[tuple[str, Any]] = [("#", self._root)]
        seen: dict[int, _Node] = {}
        while todo:
            self._path, node = todo.pop()
            if isinstance(node, dict) and id(node) not in seen:
                seen[id(node)] = node
                self._rewrite(node)
                todo.append((node.get("$ref", ""), referred(self._root, node.get("$ref"))))
                todo += reversed([(self._path + step, child) for step, child in _children(node)])

    def _cannot(self, node: _Node, keyword: str, what: str) -> None:
        if self._strict:
            raise ValueError(f"{what} cannot be enforced, at {self._path:.120}")
        del node[keyword]

    def _rewrite(self, node: _Node) -> None:
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        for keyword in [keyword for keyword in node if keyword in _UNENFORCEABLE]:
            self._cannot(node, keyword, keyword)
        if "propertyNames" in node:
            self._property_names(node)
        if _may_be(node, "string"):
            self._string(node)
        if _may_be(node, "integer", "number"):
            self._bounds(node)
        if isinstance(keyed := node.get("patternProperties"), dict):
            node["patternProperties"] = {with_ascii_classes(k, "s"): v for k, v in keyed.items()}
        if isinstance(branches := node.get("anyOf"), list):
            self._decimal(branches)
        if isinstance(branches := node.get("oneOf"), list):
            self._set_apart(node, branches)

    def _string(self, node: _Node) -> None:
        if isinstance(pattern := node.get("pattern"), str):
            node["pattern"] = with_ascii_classes(pattern, "s")  # llguidance does the others.
            if any(_LOOKS_AROUND.findall(pattern)):
                what = "a pattern with a look-around, a word boundary or a back-reference"
                self._cannot(node, "pattern", what)
        if not isinstance(format := node.get("format"), str) or format in _FORMATS:
            return
        if format in _NARROWER:
            node["format"] = _NARROWER[format]
        elif format in _PATTERNS and "pattern" not in node:
            node["pattern"] = _PATTERNS[node.pop("format")]
        elif format in _PATTERNS:
            node["allOf"] = [*node.get("allOf", ()), {"pattern": _PATTERNS[node.pop("format")]}]
        elif format in _ANY_TEXT:
            del node["format"]
        else:
            self._cannot(node, "format", f"the format {format!r:.60}")

    def _bounds(self, node: _Node) -> None:
        for keyword in _BOUNDS:
            if not isinstance(bound := node.get(keyword), int | float):
                continue
            inward = -1 if keyword.endswith("aximum") else 1
            if abs(bound) > _LARGEST_BOUND:
                if (bound > 0) == (inward < 0):
                    node[keyword] = -inward * _LARGEST_BOUND
                else:
                    self._cannot(node, keyword, f"a {keyword} beyond 64 bits")
            elif (int(rounded := float(bound)) - int(bound)) * inward < 0:
                node[keyword] = int(math.nextafter(rounded, inward * math.inf))

    def _decimal(self, branches: list[Any]) -> None:
        """pydantic's Decimal is a number, or a string whose pattern looks ahead."""
        nodes = [branch for branch in branches if isinstance(branch, dict)]
        if any(node.get("type") == "number" for node in nodes):
            strings = {id(n) for n in nodes if str(n.get("pattern")).startswith(_PYDANTIC_DECIMAL)}
            branches[:] = [branch for branch in branches if id(branch) not in strings]

    def _set_apart(self, node: _Node, branches: list[Any]) -> None:
        """Objects told apart by the keys that they require may not have each other's."""
        if len(branches) > _MOST_BRANCHES_COMPARED or not all(
            isinstance(branch, dict)
            and isinstance(branch.get("required"), list)
            and isinstance(branch.get("properties", {}), dict)
            for branch in branches
        ):
            return
        pairs = [pair for pair in permutations(branches, 2) if not _differ(*pair)]
        for branch, other in pairs:
            declared = [
                key for key, rule in branch.get("properties", {}).items() if rule is not False
            ]
            taken = {*branch["required"], *declared, *node.get("required", ())}
            if (
                key := next((key for key in other["required"] if key not in taken), None)
            ) is not None:
                branch.setdefault("properties", {})[key] = False

    def _name_rules(self, names: Any) -> _Node:
        """What `propertyNames` asks, as an enum or a pattern if it can be put so."""
        target = referred(self._root, names.get("$ref")) if isinstance(names, dict) else None
        if isinstance(target, dict):
            names = target | {key: value for key, value in names.items() if key != "$ref"}
        names = {} if names is True else names if isinstance(names, dict) else {"enum": []}
        rules = {k: v for k, v in names.items() if k not in ("type", *_ANNOTATIONS)}
        if (format := str(rules.get("format"))) in _ANY_TEXT:
            del rules["format"]
        elif len(rules) == 1 and format in _KEY_PATTERNS:
            rules = {"pattern": _KEY_PATTERNS[format]}
        elif "const" in rules:
            rules["enum"] = [rules.pop("const")]
        elif rules and rules.keys() <= {"minLength", "maxLength"}:
            lengths = f"{rules.get('minLength', 0)},{rules.get('maxLength', '')}"
            rules = {"pattern": f"^(?s:.){{{lengths}}}$"}
        return rules

    def _property_names(self, node: _Node) -> None:
        rules = self._name_rules(node["propertyNames"])
        values, declared = node.get("additionalProperties", True), node.get("properties", {})
        listed, written = rules.get("enum"), json.dumps(values)
        if isinstance(listed, list) and '"propertyNames"' in written and not declared:
            # A copy of the values for each name would multiply at each level.
            rules["pattern"] = f"^(?:{'|'.join(re.escape(str(n)) for n in rules.pop('enum'))})$"
        elif isinstance(listed, list):
            self._growth += len(listed) * len(written)
        self._growth += len(json.dumps(rules))
        if self._growth > _MOST_GROWTH:
            raise ValueError(f"its propertyNames add more than {_MOST_GROWTH} characters")
        if not rules:
            pass
        elif "patternProperties" in node or not isinstance(declared, dict):
            return self._cannot(node, "propertyNames", "propertyNames beside patternProperties")
        elif (
            rules.keys() == {"enum"}
            and isinstance(listed, list)
            and '"propertyNames"' not in written
        ):
            allowed = {str(name): declared.get(str(name), values) for name in listed}
            node |= {"properties": allowed, "additionalProperties": False}
        elif rules.keys() == {"pattern"} and not declared:
            keyed = {str(rules["pattern"]): values}
            node |= {"patternProperties": keyed, "additionalProperties": False}
        else:
            return self._cannot(node, "propertyNames", "this form of propertyNames")
        del node["propertyNames"]
        return None


def enforceable(schema: _Node, strict: bool = True) -> _Node:
    """The schema to give llguidance.

    What cannot be enforced is a `ValueError` with its path, or is left out if `strict` is false.
    """
    if isinstance(options := schema.get("x-guidance"), dict) and options.get("lenient"):
        return schema
    try:
        _Rewriter(schema := copy.deepcopy(schema), strict).run()
    except TypeError as error:
        raise ValueError(
            f"a keyword of the schema has a value of the wrong type: {error}"
        ) from None
    return schema
