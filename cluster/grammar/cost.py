"""Counts, from a grammar's text, the work that llguidance could not break off once begun.

It checks its fuel only between one byte of a regular expression and the next. One byte costs the
square of a run of optional parts, so `a?a?a?...` can take minutes and gigabytes.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

STRING_OR_COMMENT = r'"(?:\\.|[^"\\\n])*+"?i?|(?:\#|//)[^\n]*|<[^<>\s]+>'
"""What, in Lark, may hold slashes that are not a regular expression's.

Closing marks are optional, or a text with many that never close would take quadratic time.
"""
REGEX = r"/(?:\\.|[^/\\])++/?"

_COUNT = r"\{ *\d* *,? *\d* *\}"
_LARK = re.compile(
    rf"{STRING_OR_COMMENT}|{REGEX}[imslux]*|%(?:json|regex|llguidance)\s*|%lark\s*\{{|{_COUNT}"
    r"|~ *\d+(?: *\.\. *\d+)?|\n(?!\s*\|)|[\w-]+|\S"
)
_IN_REGEX = re.compile(
    r"\\[pPxuU]\{[^}]{0,64}\}|\\.|\[\^?\]?(?:\\.|\[[^\[\]]*\]|[^\]\\])*+\]?"
    rf"|\((?:\?P?<\w+>|\?[a-zA-Z-]*:|\?[a-zA-Z-]*)?|(?:[?*+]|{_COUNT})\??|.",
    re.DOTALL,
)
_MAY_SKIP = re.compile(r"[?*]|[{~] *0* *[,}.]|~ *0+$")
_BRACKETS = {"[": ["("], "]": [")", "?"]}
_GBNF_RULE = re.compile(r"^[ \t]*([\w-]+)\s*::=", re.MULTILINE)
_MOST_GBNF_WORK = 1 << 25


class _Part(NamedTuple):
    optional: bool = False
    width: int = 1  # the ways in which it can begin
    length: int = 1
    loose_end: int = 0  # the optional parts in a row that it ends with


_EMPTY = _Part(True, 0, 0)


class _Counter:
    def __init__(self) -> None:
        self.work = 0

    def _row(self, parts: list[_Part]) -> _Part:
        width = length = loose_end = 0
        optional = True
        for part in reversed(parts):
            self.work += part.length + 2 * part.loose_end * (part.width + width)
            width = part.width + (width if part.optional else 0)
            loose_end += part.loose_end if optional else 0
            optional, length = optional and part.optional, length + part.length
        return _Part(optional, width, length, loose_end)

    def all_of(self, parts: list[_Part]) -> _Part:
        if len(parts) == 1:
            return parts[0]
        self.work += (width := math.prod(part.width + 1 for part in parts))
        return _Part(all(part.optional for part in parts), min(width, 1 << 64))

    def _group(self, branches: list[list[list[_Part]]]) -> _Part:
        parts = [self.all_of([self._row(row) for row in branch]) for branch in branches]
        if len(parts) == 1:
            return parts[0]
        optional, width = any(p.optional for p in parts), sum(p.width for p in parts)
        self.work += 2 * width
        return _Part(optional, width, max(part.length for part in parts), int(optional))

    def expression(self, items: Iterable[_Part | str]) -> _Part:
        """Of parts and the operators between them. Wrong syntax is llguidance's to report."""
        groups: list[list[list[list[_Part]]]] = [[[[]]]]  # open groups, of `|`, of `&`, of parts
        for item in items:
            row = groups[-1][-1][-1]
            if isinstance(item, _Part):
                row.append(item)
            elif item == "(":
                groups.append([[[]]])
            elif item == ")" and len(groups) > 1:
                closed = self._group(groups.pop())
                groups[-1][-1][-1].append(closed)
            elif item == "|":
                groups[-1].append([[]])
            elif item == "&":
                groups[-1][-1].append([])
            elif row:  # a repetition
                optional = row[-1].optional or bool(_MAY_SKIP.match(item))
                row[-1] = row[-1]._replace(optional=optional, loose_end=int(optional))
        return self._group(groups[0])

    def regex(self, text: str) -> _Part:
        def items() -> Iterator[_Part | str]:
            for token in _IN_REGEX.findall(text):
                if token[0] in "()|?*+" or (token[0] == "{" and len(token) > 1):
                    yield "(" if token[0] == "(" else token
                elif not (spaced and token.isspace()):
                    yield _Part()

        spaced = re.search(r"\(\?[a-zA-Z]*x", text)
        return self.expression(items())

    def _patterns(self, patterns: Iterable[Any]) -> list[_Part]:
        return [self.regex(pattern) for pattern in patterns if isinstance(pattern, str)]

    def schema(self, root: Any) -> None:
        nodes = [root]
        while nodes:
            if isinstance(node := nodes.pop(), list):
                nodes += node
            elif isinstance(node, dict):
                nodes += node.values()
                self._patterns([node.get("pattern")])
                if isinstance(keyed := node.get("patternProperties"), dict):
                    self._patterns(keyed)
                if isinstance(each := node.get("allOf"), list):
                    patterns = (item.get("pattern") for item in each if isinstance(item, dict))
                    self.all_of(self._patterns(patterns))


def _definitions(grammar: str, counter: _Counter) -> Iterator[tuple[int, list[str]]]:
    """The tokens of each, with the number of the `%lark` block that it is in."""
    scopes, at = [0], 0
    tokens: list[str] = []
    while found := _LARK.search(grammar, at):
        token, at = found[0], found.end()
        if token in ("\n", "}") or token.startswith("%lark"):
            yield scopes[-1], tokens
            tokens = []
            scopes = scopes[:-1] or [0] if token == "}" else scopes + [at] * (token != "\n")
        elif token.startswith(("%json", "%regex", "%llguidance")):
            try:
                value, at = json.JSONDecoder().raw_decode(grammar, at)
            except (ValueError, RecursionError):
                return
            counter.schema(value)
        elif not token.startswith(("#", "//")):
            tokens.append(token)
    yield scopes[-1], tokens


def work_for_one_byte(grammar: str) -> int:
    """An estimate from above for most grammars, in llguidance's units of fuel."""
    counter = _Counter()
    terminals: dict[tuple[int, str], list[str]] = {}
    for number, (scope, tokens) in enumerate(_definitions(grammar, counter)):
        if ":" in tokens and (tokens[0].isupper() or tokens[1:2] == ["["]):
            terminals[scope, tokens[0]] = tokens[tokens.index(":") + 1 :]
        elif tokens[:2] == ["%", "ignore"]:
            terminals[scope, str(number)] = tokens[2:]
        else:  # In a rule, each regular expression stands alone.
            for token in tokens:
                _item(token, counter)
    uses = {
        name: [used for token in body if (used := (name[0], token)) in terminals]
        for name, body in terminals.items()
    }
    parts: dict[tuple[int, str], _Part] = {}
    with suppress(CycleError):
        for name in TopologicalSorter(uses).static_order():
            body = [t for token in terminals[name] for t in _BRACKETS.get(token, [token])]
            items = [parts.get((name[0], token)) or _item(token, counter) for token in body]
            parts[name] = counter.expression(items)
    return counter.work


def _item(token: str, counter: _Counter) -> _Part | str:
    if token[0] == "/" and len(token) > 1:
        body, _, flags = token[1:].rpartition("/")
        return counter.regex("(?x)" * ("x" in flags) + body)
    if token[0] == '"':
        return _EMPTY if token == '""' else _Part(length=len(token) // 16 + 1)
    return token if token[0] in "()|&?*+{" or (token[1:] and token[0] == "~") else _Part()


def check_gbnf(gbnf: str) -> None:
    """Translating it takes a pass over all of it for each link in its longest chain of rules."""
    pieces = _GBNF_RULE.split(re.sub(r'"(?:\\.|[^"\\\n])*+"?|#.*', "", gbnf))
    bodies = dict(zip(pieces[1::2], pieces[2::2], strict=True))
    order = TopologicalSorter(
        {name: bodies.keys() & re.findall(r"[\w-]+", body) for name, body in bodies.items()}
    )
    with suppress(CycleError):  # The rules outside the cycles can still be put in order.
        order.prepare()
    links = 0
    while ready := order.get_ready():
        order.done(*ready)
        links += 1
    if links * len(gbnf) > _MOST_GBNF_WORK:
        raise ValueError(
            f"its rules are chained {links} deep, and the limit for GBNF of {len(gbnf)} characters "
            f"is {_MOST_GBNF_WORK // len(gbnf)}; write it in Lark"
        )
