"""The JSON schemas of tools: making them acceptable to providers, and reading arguments by them.

One bad schema fails every request. A sound one is left as it is; any other is only ever loosened,
and its tool checks the rest.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from teamrunner.core.limits import MAX_NESTING, too_deep
from teamrunner.core.text import clean

Schema = dict[str, Any]

MAX_SCHEMA_CHARS = 200_000
_MAX_TOP_REFERENCES = 100
_MAX_NOTE_CHARS = 1_000
_MAX_ARGUMENT_CHARS = 64
_UNIONS = ("anyOf", "oneOf")
_NOT_AT_THE_TOP = (*_UNIONS, "allOf", "not", "enum", "const", "$ref")
_LISTS = (*_UNIONS, "allOf", "prefixItems")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_SINGLES = (
    *("items", "contains", "not", "if", "then", "else", "propertyNames", "contentSchema"),
    *("additionalProperties", "unevaluatedProperties", "unevaluatedItems"),
)
_JSON_TYPES = {list: "array", dict: "object", bool: "boolean", int: "integer", float: "number"}
_TYPES = {
    **{
        each: each for each in ("string", "number", "integer", "boolean", "array", "object", "null")
    },
    "str": "string",
    "float": "number",
    "int": "integer",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_pattern(value: Any) -> bool:
    try:
        return isinstance(value, str) and bool(re.compile(value))
    except (re.error, OverflowError, RecursionError, Warning):
        return False


_VALUES: dict[str, Callable[[Any], bool]] = {
    keyword: is_valid
    for keywords, is_valid in {
        "title description format $comment $schema": lambda value: isinstance(value, str),
        "minimum maximum exclusiveMinimum exclusiveMaximum": _is_number,
        "multipleOf": lambda value: _is_number(value) and value > 0,
        "minLength maxLength minItems maxItems minProperties maxProperties": (
            lambda value: _is_number(value) and value >= 0 and value % 1 == 0
        ),
        "uniqueItems deprecated readOnly writeOnly": lambda value: isinstance(value, bool),
        "enum examples": lambda value: isinstance(value, list) and bool(value),
        "pattern": _is_pattern,
        # It would change what the references inside it mean, and we follow them from the top.
        "$id": lambda _: False,
    }.items()
    for keyword in keywords.split()
}


def closed_object(required: Schema, optional: Schema | None = None) -> Schema:
    """Return the schema of an object that has these members and no others."""
    return {
        "type": "object",
        "properties": required | (optional or {}),
        "required": list(required),
        "additionalProperties": False,
    }


def fit(parameters: Mapping[str, Any]) -> Schema:
    """Return a copy that providers accept, or raise `ValueError` with the reason."""
    try:
        return _fit(parameters)
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _fit(parameters: Mapping[str, Any]) -> Schema:
    text = json.dumps({**parameters}, allow_nan=False, ensure_ascii=False)
    if len(text) > MAX_SCHEMA_CHARS:
        raise ValueError(f"it has {len(text):,} characters, and the most is {MAX_SCHEMA_CHARS:,}")
    if too_deep(root := json.loads(clean(text))):
        raise ValueError(f"it is nested more than {MAX_NESTING} deep")
    if not isinstance(root.get("properties") or {}, dict):
        raise ValueError('its "properties" must be an object')
    if not isinstance(root.get("required") or [], list | bool):
        raise ValueError('its "required" must be a list')
    root = _repaired(root)
    notes: list[str] = []
    schema = {"type": "object", "properties": {}, **_flattened(root, root, notes, {})}
    if "object" not in _as_list(schema["type"]):
        raise ValueError(f"its type is {json.dumps(schema['type'])}")
    schema["type"] = "object"
    if notes:
        note = " ".join(dict.fromkeys(notes))[:_MAX_NOTE_CHARS]
        schema["description"] = f"{schema.get('description', '')} {note}".strip()
    _drop_broken_references(schema, schema)
    return schema


def _repaired(node: Any) -> Schema:
    """Rewrite older drafts' forms and common slips, and leave out what is still invalid."""
    if not isinstance(node, dict):
        # Some servers write only the type's name.
        return _repaired({"type": node}) if isinstance(node, str) else {}
    node = dict(node)
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
    for bound in ("minimum", "maximum"):
        if node.get(strict := f"exclusive{bound.title()}") is True:
            node[strict] = node.pop(bound, None)

    new: Schema = {}
    for key, value in node.items():
        if key in _MAPS:
            if isinstance(value, dict):
                names = filter(_is_pattern, value) if key == "patternProperties" else value
                new[key] = {name: _repaired(value[name]) for name in names}
        elif key in _LISTS:
            if value:
                new[key] = [_repaired(each) for each in _as_list(value)]
        elif key in _SINGLES:
            if isinstance(value, bool) and key != "items":
                new[key] = value
            elif isinstance(value, dict) or key == "items":
                new[key] = _repaired(value)
        elif key == "type":
            kinds = list(dict.fromkeys(_TYPES.get(str(each).lower()) for each in _as_list(value)))
            if kinds and None not in kinds:
                new[key] = kinds if isinstance(value, list) else kinds[0]
        elif key == "required":
            if isinstance(value, list):
                new[key] = list(dict.fromkeys(each for each in value if isinstance(each, str)))
        elif key not in _VALUES or _VALUES[key](value):
            new[key] = value

    for name in new.get("properties", ()):
        member = node["properties"][name]
        if isinstance(member, dict) and member.get("required") is True:
            new["required"] = list(dict.fromkeys([*new.get("required", ()), name]))
    if "array" in _as_list(new.get("type")):
        new.setdefault("items", {})
    return new


def _flattened(node: Schema, root: Schema, notes: list[str], done: dict[str, Schema]) -> Schema:
    """Merge a schema's references and unions into one object that allows all that they do."""
    if len(done) > _MAX_TOP_REFERENCES:
        raise ValueError(f"it has more than {_MAX_TOP_REFERENCES} references at its top")
    flat = {key: value for key, value in node.items() if key not in _NOT_AT_THE_TOP}
    if (reference := node.get("$ref")) and (target := _target(reference, root)):
        if reference not in done:
            done[reference] = {}  # For one that leads back here.
            # It may lie under a keyword of the server's own, which nothing has repaired.
            done[reference] = _flattened(_repaired(target), root, notes, done)
        flat = _joined(flat, done[reference])
    for part in node.get("allOf", ()):
        flat = _joined(flat, _flattened(part, root, notes, done))
    for union in _UNIONS:
        forms = [_flattened(each, root, notes, done) for each in node.get(union, ())]
        if forms := [each for each in forms if "object" in _as_list(each.get("type", "object"))]:
            flat = _joined(flat, _any_of(forms, notes))
    return flat


def _joined(first: Schema, second: Schema) -> Schema:
    if first.keys() <= {"$defs", "definitions", "$schema", "title", "description"}:
        return {**second, **first}
    # Either may be closed to the other's members, so the whole is left open.
    joined = {key: value for key, value in first.items() if key != "additionalProperties"}
    members = dict(first.get("properties", {}))
    for name, member in second.get("properties", {}).items():
        members[name] = members.get(name) or member
    if required := [*first.get("required", ()), *second.get("required", ())]:
        joined["required"] = list(dict.fromkeys(required))
    return {**joined, "properties": members}


def _any_of(forms: list[Schema], notes: list[str]) -> Schema:
    choices: dict[str, dict[str, Schema]] = {}
    for form in forms:
        for name, member in form.get("properties", {}).items():
            choices.setdefault(name, {})[json.dumps(member)] = member
    needs = [form.get("required", []) for form in forms]
    always = [name for name in needs[0] if all(name in each for each in needs)]
    if all(needs) and any(len(each) > len(always) for each in needs):
        sets = "; ".join(
            ", ".join(_spelled(name, form) for name in form["required"]) for form in forms
        )
        notes.append(f"Give one of these sets of arguments: {sets}.")
    members = {
        name: {"anyOf": list(each.values())} if len(each) > 1 else next(iter(each.values()))
        for name, each in choices.items()
    }
    return {"properties": members, "required": always}


def _spelled(name: str, form: Schema) -> str:
    """Show the value too, where it is what tells a union's forms apart."""
    member = form.get("properties", {}).get(name, {})
    values = [member["const"]] if "const" in member else member.get("enum", ())
    return f"{name}={json.dumps(values[0], ensure_ascii=False)}" if len(values) == 1 else name


def _target(reference: Any, root: Schema) -> Schema | None:
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(target, list):
            target = {str(n): each for n, each in enumerate(target)}
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None


def _drop_broken_references(node: Any, root: Schema) -> None:
    if not isinstance(node, dict):
        return
    if "$ref" in node and _target(node["$ref"], root) is None:
        del node["$ref"]
    for key, value in node.items():
        inner = value.values() if key in _MAPS else value if key in _LISTS else [value]
        for each in inner if key in (*_MAPS, *_LISTS, *_SINGLES) else ():
            _drop_broken_references(each, root)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def with_legal_names(schema: Schema) -> tuple[Schema, dict[str, str]]:
    """Rename arguments such as `$filter`, which Anthropic refuses. Also return their real names."""
    taken = set(schema["properties"])
    legal: dict[str, str] = {}
    for name in schema["properties"]:
        new = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:_MAX_ARGUMENT_CHARS] or "_"
        if new != name:
            new = f"{new[: _MAX_ARGUMENT_CHARS - 8]}_{len(legal) + 2}" if new in taken else new
            legal[name] = new
            taken.add(new)
    members = {legal.get(name, name): part for name, part in schema["properties"].items()}
    renamed = {**schema, "properties": members}
    if "required" in schema:
        renamed["required"] = [legal.get(name, name) for name in schema["required"]]
    return renamed, {new: name for name, new in legal.items()}


def unquoted(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Read the JSON that a model put in a string, wherever the schema takes no string."""
    read: dict[str, Any] = _unquoted(arguments, [schema], schema)
    return read


def _unquoted(value: Any, schemas: list[Any], root: Schema) -> Any:
    forms = _forms(schemas, root)
    types = [form.get("type") for form in forms]
    kinds = [kind for each in types for kind in (each if isinstance(each, list) else [each])]
    if isinstance(value, str) and kinds and None not in kinds and "string" not in kinds:
        with suppress(ValueError):
            read = from_json(value, allow_inf_nan=False)
            kind = "null" if read is None else _JSON_TYPES.get(type(read))
            if (kind in kinds or (kind == "integer" and "number" in kinds)) and not too_deep(read):
                value = read
    if isinstance(value, list):
        items = [form["items"] for form in forms if "items" in form and "prefixItems" not in form]
        return [_unquoted(each, items, root) for each in value] if items else value
    if isinstance(value, dict):
        members = [each for form in forms if isinstance(each := form.get("properties"), dict)]
        others = [each for form in forms if (each := form.get("additionalProperties"))]
        return {
            key: _unquoted(inner, [each[key] for each in members if key in each] or others, root)
            for key, inner in value.items()
        }
    return value


def _forms(schemas: list[Any], root: Schema) -> list[Schema]:
    """Follow references and unions to the plain schemas. `{}` stands for any value."""
    forms: list[Schema] = []
    seen, pending = set(), list(schemas)
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            forms.append({})
        elif id(schema) in seen:
            continue
        elif "$ref" in schema:
            pending.append(_target(schema["$ref"], root))
        elif "type" not in schema and isinstance(
            union := schema.get("anyOf") or schema.get("oneOf"), list
        ):
            pending += union
        else:
            forms.append(schema)
        seen.add(id(schema))
    return forms
