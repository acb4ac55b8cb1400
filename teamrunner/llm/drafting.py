"""Writing a request's body, and writing it again without what a server has refused."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from teamrunner.core.errors import LLMError
from teamrunner.llm import schemas
from teamrunner.llm.faults import Fault, Kind
from teamrunner.llm.protocol import LLMRequest
from teamrunner.llm.wire.base import Json, Wire
from teamrunner.llm.wire.responses import Responses

_MAX_SCHEMAS_KEPT = 128
_MARKS = "cache marks"
_OTHER_CAP = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_UNSUPPORTED = re.compile("unsupported|not supported|unrecognized|unknown|not permitted")
_ABOUT_FORMAT = re.compile(
    r"schema|grammar|structured output|json.(mode|object)|[_.]format|_config"
)
_ASKS_FOR_RESPONSES = re.compile(r"v1/responses\b|responses api|unsupported_api_for_model")
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


@dataclass(slots=True)
class _Shape:
    """An output schema: the ways to ask for it, best first, and how many of those were refused.

    A way is a schema to send, or `None` for plain JSON mode.
    """

    ways: list[Json | None]
    refused: int = 0


class Drafter:
    """Writes one client's requests, and remembers what its server does not take."""

    def __init__(self, wire: Wire, escape: Callable[[str], str] | None) -> None:
        self.wire = wire
        self.escape = escape
        self.refused: frozenset[str] = frozenset()
        self._shapes: dict[str, _Shape] = {}

    def shape(self, schema: Json) -> _Shape:
        key = _encoded(schema)
        if (shape := self._shapes.get(key)) is None:
            if len(self._shapes) >= _MAX_SCHEMAS_KEPT:
                self._shapes.clear()
            shape = self._shapes[key] = _Shape(self._ways(json.loads(key)))
        return shape

    def asked_for(self, fault: Fault) -> "Drafter | None":
        """Return a drafter for Responses if the server says that this request needs that."""
        target = self.wire.target
        refused = fault.kind in (Kind.INVALID, Kind.MODEL)
        if not (target.may_switch and refused and _ASKS_FOR_RESPONSES.search(fault.words)):
            return None
        provider = replace(target.provider, wire="responses")
        return Drafter(Responses(replace(target, provider=provider, may_switch=False)), self.escape)

    def _ways(self, schema: Json) -> list[Json | None]:
        takes = self.wire.provider.schemas
        ways: list[Json | None] = [schema] if takes == "whole" else []
        subset = schemas.PLAIN if takes == "whole" else self.wire.subset
        if takes != "none" and (rewritten := schemas.strict(schema, subset)):
            ways.append(rewritten)
        # JSON mode can only give an object.
        return [*ways, None] if schemas.root_of(schema).get("type") == "object" else ways


class Draft:
    """One call's request, through all its tries."""

    __slots__ = ("_body", "_refused", "_request", "_shape", "_way", "drafter")

    def __init__(self, drafter: Drafter, request: LLMRequest) -> None:
        self.drafter = drafter
        self._request = request
        self._refused = drafter.refused
        # Several servers never call a tool while the reply is held to a schema.
        schema = None if request.tools and request.allow_tool_calls else request.output_schema
        self._shape = None if schema is None else drafter.shape(schema)
        self._way = self._shape.refused if self._shape else 0

    def write(self, cap: int | None) -> bytes:
        wire, escape = self.drafter.wire, self.drafter.escape
        body = self._body = wire.body(self._request, cap, _MARKS not in self._refused)
        if self._request.temperature is not None:
            body["temperature"] = self._request.temperature
        if self._shape and self._way < len(self._shape.ways):
            wire.ask_for_json(body, self._shape.ways[self._way])
        for name in self._refused & body.keys():
            value = body.pop(name)
            if name in _OTHER_CAP:
                body[_OTHER_CAP[name]] = value
        if escape:
            for name in body.keys() & {"messages", "tools"}:
                body[name] = _escaped(body[name], escape)
        return _encoded(body).encode(errors="replace")

    def give_way(self, words: str) -> str | None:
        """Leave out the optional part that a refusal names, if any, and return its name."""
        wire = self.drafter.wire
        names = [name for name in wire.optional if name in self._body]
        # A cap only changes its name, once, and never just because its value is too high.
        renamed = not self._refused.isdisjoint(_OTHER_CAP)
        if "max_completion_tokens" in words and _UNSUPPORTED.search(words) and not renamed:
            names += [name for name in _OTHER_CAP if name in self._body]
        for name in names:
            if re.search(rf"\b{name}\b", words):
                self._refused |= {name}
                return name
        if wire.cache_mark in words and _MARKS not in self._refused:
            self._refused |= {_MARKS}
            return _MARKS
        if wire.format_field in self._body and _ABOUT_FORMAT.search(words):
            self._way += 1
            return wire.format_field
        return None

    def accepted(self) -> None:
        """Remember what was left out, now that leaving it out is known to have helped."""
        if self._refused is not self.drafter.refused:
            self.drafter.refused |= self._refused
        if self._shape:
            self._shape.refused = max(self._shape.refused, self._way)


def _encoded(value: Json) -> str:
    try:
        return _encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise LLMError(f"the request cannot be written as JSON: {error}") from None


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, dict):
        return {key: _escaped(inner, escape) for key, inner in value.items()}
    return [_escaped(inner, escape) for inner in value] if isinstance(value, list) else value
