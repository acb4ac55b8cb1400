"""An answer for `ModelServer` that takes any run to its end: a plan, approvals, fitting JSON."""

import json
import re

TEXT = "Here is the finished work."
_FORMATS = {
    "date": "2026-01-02",
    "date-time": "2026-01-02T03:04:05Z",
    "time": "03:04:05",
    "duration": "PT1S",
    "email": "team@example.com",
    "uri": "https://example.com/",
    "uuid": "12345678-1234-4234-8234-123456789012",
}
_FENCED = re.compile(r"<([\w-]+)>\n(.*?)\n</\1>", re.DOTALL)


def purpose(request):
    """Say what is asked for: "plan", "review", "json" or "text"."""
    schema = _schema(request)
    # A request with tools on offer may carry no schema, and then only its words tell.
    asked = json.dumps(list(schema.get("properties", ()))) if schema else _own_words(request)
    if '"tasks"' in asked:
        return "plan"
    if '"approved"' in asked and '"feedback"' in asked:
        return "review"
    return "json" if schema else "text"


def oblige(request):
    match purpose(request):
        case "plan":
            return json.dumps({"tasks": ["Do all that the goal asks."]})
        case "review":
            return json.dumps({"feedback": "It does the task.", "approved": True})
        case "json":
            return json.dumps(fitting(_schema(request), _schema(request)))
    return TEXT


def fitting(schema, root, depth=0):
    """Make a value that fits the JSON schema. Patterns are beyond it."""
    if not isinstance(schema, dict):
        return TEXT
    if "$ref" in schema:
        target = root
        for name in schema["$ref"].split("/")[1:]:
            target = target[name]
        return fitting(target, root, depth)
    if "const" in schema:
        return schema["const"]
    if examples := schema.get("enum") or schema.get("examples"):
        return examples[0]
    # Deep down, the last choice (usually null) and empty lists end a recursive schema.
    deep = depth > 5
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return fitting(choices[-1 if deep else 0], root, depth)
    kind = schema.get("type", "string")
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            fields = schema.get("properties", {})
            return {name: fitting(each, root, depth + 1) for name, each in fields.items()}
        case "array":
            count = min(max(schema.get("minItems", 0), not deep), schema.get("maxItems", 1_000))
            items = schema.get("prefixItems") or [schema.get("items")] * count
            return [fitting(each, root, depth + 1) for each in items]
        case "integer" | "number":
            return _number(schema)
        case "boolean":
            return True
        case "null":
            return None
    text = TEXT.ljust(schema.get("minLength", 0), ".")[: schema.get("maxLength")]
    return _FORMATS.get(schema.get("format"), text)


def _number(schema):
    low = schema.get("minimum", schema.get("exclusiveMinimum"))
    high = schema.get("maximum", schema.get("exclusiveMaximum"))
    if low is not None and high is not None:
        return (low + high) // 2 if schema["type"] == "integer" else (low + high) / 2
    return low + 1 if low is not None else high - 1 if high is not None else 1


def _schema(request):
    # The copy in the prompt is whole, while a provider's may have lost its bounds.
    fenced = dict(_FENCED.findall(request.prompt))
    return json.loads(fenced["schema"]) if "schema" in fenced else request.schema


def _own_words(request):
    return _FENCED.sub("", request.prompt)
