"""Whatever schema a tool comes with, providers get one that they accept."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from teamrunner import TeamConfigError, Tool
from teamrunner.tools.toolbox import ToolPool

TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def fitted(schema):
    return Tool("tool", "", schema, print).schema.parameters


def holding(member):
    return {"type": "object", "properties": {"a": member}}


def test_a_sound_schema_is_left_as_it_is():
    schema = {
        "type": "object",
        "properties": {
            "type": {"oneOf": [TEXT, {"type": "null"}], "default": None},
            "items": {"type": "array", "items": {"$ref": "#/$defs/Row"}, "x-own": {"$ref": "a"}},
            "required": {"type": ["string", "null"], "pattern": "^a+$", "const": {"type": "array"}},
        },
        "required": ["type"],
        "additionalProperties": False,
        "$defs": {"Row": holding({"$ref": "#"})},
    }
    assert fitted(schema) == schema


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"type": "array"}, {"type": "array", "items": {}}),
        ({"type": "array", "items": [TEXT]}, {"type": "array", "prefixItems": [TEXT], "items": {}}),
        ({"type": "int", "description": None}, {"type": "integer"}),
        ({"type": "any", "enum": []}, {}),
        ({"minimum": 0, "exclusiveMinimum": True}, {"exclusiveMinimum": 0}),
        ({"allOf": TEXT}, {"allOf": [TEXT]}),
        ({"$ref": "#/$defs/Gone", "title": "A"}, {"title": "A"}),
        ({"type": "string", "pattern": r"\p{L}"}, TEXT),
        ("string", TEXT),
        (True, {}),
    ],
)
def test_a_members_schema_is_repaired(given, expected):
    assert fitted(holding(given)) == holding(expected)


def test_a_member_may_call_itself_required():
    assert fitted(holding(TEXT | {"required": True})) == holding(TEXT) | {"required": ["a"]}


def test_a_union_at_the_top_becomes_one_object_that_says_what_goes_together():
    def form(kind, **members):
        members = {"kind": {"const": kind}, **members}
        return {"properties": members, "required": [*members], "additionalProperties": False}

    schema = fitted(
        {"oneOf": [form("page", url=TEXT), {"$ref": "#/$defs/Row"}]}
        | {"$defs": {"Row": form("row", id=NUMBER)}}
    )
    assert (schema["required"], [*schema["properties"]]) == (["kind"], ["kind", "url", "id"])
    assert schema["description"].endswith('kind="page", url; kind="row", id.')
    for arguments in ({"kind": "page", "url": "a"}, {"kind": "row", "id": 1}):
        Draft202012Validator(schema).validate(arguments)


def test_parts_and_references_at_the_top_are_merged():
    parts = [holding(TEXT) | {"required": ["a"]}, {"properties": {"b": NUMBER}}]
    schema = fitted({"$ref": "#/$defs/All", "$defs": {"All": {"allOf": parts}}})
    assert (schema["properties"], schema["required"]) == ({"a": TEXT, "b": NUMBER}, ["a"])


def test_a_functions_tuple_gets_items_too():
    def move(to: tuple[int, int]) -> None: ...

    assert ToolPool([move]).tools[0].schema.parameters["properties"]["to"]["items"] == {}


KEYWORDS = (
    "type properties required items prefixItems oneOf anyOf allOf not enum const $ref $defs a "
    "minimum exclusiveMinimum description pattern additionalProperties minItems"
)
LEAVES = [None, True, False, 1, -1.5, "a", "(", "object", "array", "#", "#/$defs/a", "#/a", "#/not"]
KEYS = st.sampled_from(KEYWORDS.split())
VALUES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=20,
)


@settings(max_examples=300)
@given(st.dictionaries(KEYS, VALUES, max_size=5))
@pytest.mark.slow
def test_any_schema_is_refused_or_becomes_a_valid_object_with_no_union_at_the_top(schema):
    try:
        schema = fitted(schema)
    except TeamConfigError:
        return
    Draft202012Validator.check_schema(schema)
    assert schema["type"] == "object"
    assert schema.keys().isdisjoint({"oneOf", "anyOf", "allOf", "not", "enum", "$ref"})
    assert fitted(schema) == schema
