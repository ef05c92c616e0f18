"""What a schema, a regular expression or a Lark grammar lets through."""

import datetime
import enum
import fractions
import ipaddress
import json
import uuid
from pathlib import Path
from typing import Annotated, Literal

import llguidance
import pydantic
import pytest

from lockstep.api.request.structured import enforceable, grammar_of
from lockstep.scheduler.constraint import StructuredOutputsParams


@pytest.fixture(scope="module")
def accepts():
    tokenizer = llguidance.LLTokenizer("byte")

    def accepts(text, **wanted):
        matcher = llguidance.LLMatcher(tokenizer, grammar_of(StructuredOutputsParams(**wanted)))
        assert not matcher.is_error(), matcher.get_error()
        tokens = list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return accepts


@pytest.mark.parametrize(
    ("regex", "good", "bad"),
    [
        (r"\d{2}", "42", "٤٢"),
        (r"[\d.]+", "4.2", "\uff14"),
        (r"\w+", "a_Z9", "é"),
        (r"[^\W\d]+", "aZ", "é"),
        (r"a\sb", "a\tb", "a\u3000b"),
        (r"\D", "é", "٤"),
        (r"[^\s]+", "é", "\u3000"),
        (r"[\s\S]{2}", "\u3000é", "a"),
        (r"\\d/", "\\d/", "\\4/"),
        (r"(?u)\w", "é", "-"),
    ],
)
def test_classes_are_ascii(accepts, regex, good, bad):
    lark = "start: /{}/".format(regex.replace("/", r"\/"))
    for wanted in ({"regex": regex}, {"grammar": lark}):
        assert (accepts(good, **wanted), accepts(bad, **wanted)) == (True, False)


def test_a_schemas_classes_are_ascii_too(accepts):
    schema = {"type": "string", "pattern": r"^\d\w\s$"}
    for wanted in ({"json": schema}, {"grammar": f"start: %json {json.dumps(schema)}"}):
        texts = ['"4a "', '"٤a "', '"4é "', '"4a\u3000"']
        assert [accepts(text, **wanted) for text in texts] == [True, False, False, False]


@pytest.mark.parametrize(
    "grammar",
    [
        '?start: "/\\\\d/" N\nN: /\\d/',
        '\ufeff// a /note\r\n!start : "/\\\\d/" /\\d/\r\n',
        'n: /\\d/ # a /note\n  start[capture]: "/\\\\d/" n',
    ],
)
def test_lark_as_people_write_it(accepts, grammar):
    assert accepts("/\\d/4", grammar=grammar) and not accepts("/\\d/٤", grammar=grammar)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


ID = "123e4567-e89b-42d3-a456-426614174000"
INT64 = Annotated[int, pydantic.Field(ge=-(2**63), le=2**63 - 1)]


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (Path, "/a b", 1),
        (bytes, "abc", 1),
        (pydantic.SecretStr, "abc", 1),
        (pydantic.Base64Bytes, "YQ==", "Y"),
        (pydantic.UUID4, ID, ID.replace("-42d3", "-12d3")),
        (pydantic.IPvAnyAddress, "10.0.0.1", "here"),
        (pydantic.AnyUrl, "https://example.org/a", "a b"),
        (datetime.timedelta, "P1D", "1"),
        (dict[Colour, int], {"red": 1, "blue": 2}, {"green": 1}),
        (dict[Colour, int], {"blue": 2}, {"red": "1"}),
        (dict[Literal["a", "b"], int], {"b": 2}, {"c": 1}),
        (dict[Colour, dict[Colour, int]], {"red": {"blue": 2}}, {"green": {}}),
        (dict[uuid.UUID, int], {ID: 2}, {"c": 1}),
        (dict[Annotated[str, pydantic.Field(max_length=2)], int], {"ab": 2}, {"abc": 1}),
        (dict[datetime.date, int], {"2024-12-31": 2}, {"2024-11-31": 1}),
        (
            dict[Annotated[str, pydantic.Field(min_length=1, examples=["a"])], int],
            {"a": 2},
            {"": 1},
        ),
        (ipaddress.IPv4Interface, "10.0.0.1/8", "10.0.0.256/8"),
        (fractions.Fraction, "-1/3", "1/0"),
        (INT64, -(9 * 10**18), 2**63),
        (INT64, 9 * 10**18 + 1, -(2**63) - 1),
        (Annotated[int, pydantic.Field(ge=0, lt=2**64)], 2**62, -1),
        (Annotated[float, pydantic.Field(ge=-3.4e38, le=3.4e38)], 1.5, "1"),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog"}, {"kind": 1}),
        (Annotated[int, pydantic.Field(deprecated=True)], 1, "1"),
        (tuple[int, str], [1, "a"], [1, 1]),
    ],
)
def test_pydantics_schemas(accepts, annotation, good, bad):
    model = pydantic.create_model("Model", x=(annotation, ...))
    schema = model.model_json_schema()
    model.model_validate_json(text := json.dumps({"x": good}))
    assert accepts(text, json=schema) and not accepts(json.dumps({"x": bad}), json=schema)


def keyed(key, **shared):
    return {"type": "object", "properties": shared | {key: {}}, "required": [*shared, key]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}, []),
        ({"anyOf": [{"type": "number"}, {"pattern": "^(?!^[-+.]*$)[+-]?0*$"}]}, 1.5, "x"),
        ({"propertyNames": {"pattern": "^[a-z]$"}}, {"a": 1}, {"A": 1}),
        ({"oneOf": [{"type": "string"}, {"type": "string", "maxLength": 1}]}, "ab", 1),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}, {"a": 1, "b": 1}),
        ({"oneOf": [keyed("a", id=True), keyed("b", id=True)]}, {"id": 1, "a": 1}, {"id": 1}),
        ({"type": "integer", "maximum": 2**53 + 3}, 2**53, 2**53 + 4),
        ({"type": "null", "$defs": {"unused": {"not": {}}}}, None, 1),
        (
            {"properties": {"not": {"const": {"format": "path"}}}},
            {"not": {"format": "path"}},
            {"not": {}},
        ),
    ],
)
def test_other_schemas(accepts, schema, good, bad):
    assert accepts(json.dumps(good), json=schema) and not accepts(json.dumps(bad), json=schema)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"properties": {"a/b": {"not": {}}}}, "not cannot be enforced, at #/properties/a~1b"),
        ({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"if": {}}}}, "if .* at #/.defs/a"),
        ({"anyOf": [{}, {"pattern": "(?!a)"}]}, "look-around.* at #/anyOf/1"),
        ({"type": "string", "format": "isbn"}, "the format 'isbn' cannot be enforced, at #"),
    ],
)
def test_what_cannot_be_enforced_is_named_with_its_path(schema, words):
    with pytest.raises(ValueError, match=words):
        grammar_of(StructuredOutputsParams(json=schema))


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [keyed("a", id={"type": "string"}), keyed("b", id={"type": "integer"})]},
        {"oneOf": [keyed("a") | {"additionalProperties": False}, keyed("b")]},
        {"type": "string", "items": {"not": {}}},
    ],
)
def test_a_schema_that_llguidance_takes_is_left_as_it_is(schema):
    assert enforceable(schema) == schema


def test_nested_property_names_do_not_multiply():
    schema = {"type": "integer"}
    for _ in range(20):
        schema = {"propertyNames": {"enum": list("abcdefghij")}, "additionalProperties": schema}
    assert len(grammar_of(StructuredOutputsParams(json=schema))) < 4000
