"""Rewriting a JSON schema into the subset that a provider can hold a model to.

Constraints outside the subset move into descriptions, so the caller still validates the reply.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Schema = dict[str, Any]

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ITEM_COUNTS = {"minItems", "maxItems"}
_CONSTRAINTS = {
    *_BOUNDS,
    *_ITEM_COUNTS,
    *("minLength", "maxLength", "pattern", "format", "uniqueItems", "default"),
}
_UNSUPPORTED = {"allOf", "not", "if", "prefixItems", "patternProperties"}


@dataclass(frozen=True, slots=True)
class Subset:
    """What one provider accepts, beyond types, enums, unions and closed objects."""

    keywords: frozenset[str]
    all_required: bool
    recursion: bool


OPENAI = Subset(frozenset({*_BOUNDS, *_ITEM_COUNTS, "pattern"}), all_required=True, recursion=True)
ANTHROPIC = Subset(frozenset(), all_required=False, recursion=False)
# For llama.cpp, when a pattern or a great length is more than its grammars can express.
PLAIN = Subset(frozenset(_ITEM_COUNTS), all_required=False, recursion=True)


class _Inexpressible(Exception):
    """The schema has no form in the subset."""


def strict(schema: Schema, subset: Subset) -> Schema | None:
    """Return the schema within `subset`, or `None` if it has no form there, like a free dict."""
    try:
        root = _rewrite(root_of(schema), subset)
        rewritten = {ref: _rewrite(part, subset) for ref, part in _definitions(schema).items()}
        _check_references(root, rewritten, subset, (), set())
    except (_Inexpressible, RecursionError):
        return None
    if root.get("type") != "object":
        return None
    if rewritten:
        root["$defs"] = {ref.removeprefix("#/$defs/"): part for ref, part in rewritten.items()}
    return root


def root_of(schema: Schema) -> Schema:
    """Return the top of a schema, which for a recursive model is behind a reference."""
    return _definitions(schema).get(schema.get("$ref", ""), schema)


def _definitions(schema: Schema) -> dict[str, Schema]:
    return {f"#/$defs/{name}": part for name, part in schema.get("$defs", {}).items()}


def _rewrite(node: Any, subset: Subset) -> Schema:
    if not isinstance(node, dict) or not _UNSUPPORTED.isdisjoint(node):
        raise _Inexpressible
    new = _structure(node, subset)
    notes = [node["description"]] if node.get("description") else []
    for keyword, value in node.items():
        if keyword in subset.keywords or (keyword == "format" and value in _FORMATS):
            new[keyword] = value
        elif keyword in _CONSTRAINTS and value is not None:
            notes.append(f"({keyword}: {json.dumps(value, ensure_ascii=False)})")
    if notes:
        new["description"] = " ".join(notes)
    if "$ref" in new and len(new) > 1:
        # A reference may have no keywords beside it.
        new["anyOf"] = [{"$ref": new.pop("$ref")}]
    return new


def _structure(node: Schema, subset: Subset) -> Schema:
    if "$ref" in node:
        return {"$ref": node["$ref"]}
    if options := node.get("anyOf") or node.get("oneOf"):
        return {"anyOf": [_rewrite(option, subset) for option in options]}
    new: Schema = {keyword: node[keyword] for keyword in ("type", "enum") if keyword in node}
    if "const" in node:
        new["enum"] = [node["const"]]
    if not new:
        raise _Inexpressible
    kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if "array" in kinds:
        new["items"] = _rewrite(node.get("items"), subset)
    if "object" in kinds:
        if "properties" not in node:
            raise _Inexpressible
        properties = {name: _rewrite(part, subset) for name, part in node["properties"].items()}
        # An optional field is made required, not nullable: null might not pass the caller's check.
        required = properties if subset.all_required else node.get("required", ())
        new |= {"properties": properties, "required": list(required), "additionalProperties": False}
    return new


def _check_references(
    node: Schema, known: Mapping[str, Schema], subset: Subset, path: tuple[str, ...], seen: set[str]
) -> None:
    for ref in _references(node):
        if ref not in known or (ref in path and not subset.recursion):
            raise _Inexpressible
        if ref not in seen:
            seen.add(ref)
            _check_references(known[ref], known, subset, (*path, ref), seen)


def _references(node: Schema) -> Iterator[str]:
    if "$ref" in node:
        yield node["$ref"]
    items = [node["items"]] if "items" in node else []
    for inner in (*node.get("anyOf", ()), *node.get("properties", {}).values(), *items):
        yield from _references(inner)
