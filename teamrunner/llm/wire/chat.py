"""OpenAI's Chat Completions, as OpenAI and the many compatible servers speak it."""

import json
from dataclasses import dataclass, field
from typing import Any

from teamrunner.llm.faults import refusal
from teamrunner.llm.prices import Tokens
from teamrunner.llm.protocol import LLMRequest, Message, Stop
from teamrunner.llm.wire.base import (
    Json,
    Reader,
    Turn,
    Wire,
    cache_key,
    counted,
    mention_json,
    sendable_arguments,
    text_of,
    tool_calls,
)

# Ollama may end a whole reply with no reason.
_STOPS: dict[str, Stop] = {
    "": "end",
    "stop": "end",
    "tool_calls": "end",
    "function_call": "end",
    "length": "length",
    "content_filter": "refusal",
}
_CALL_OVERHEAD_CHARS = 100


@dataclass(slots=True)
class _Call:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    # Gemini's thought signature.
    extra: Any = None


class _ChatReader(Reader):
    def __init__(self) -> None:
        self._text: list[str] = []
        self._calls: list[_Call] = []
        self._call_at: dict[Any, _Call] = {}
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[Json] = []
        self._finish = ""
        self._refused = False
        self._tokens: Tokens | None = None

    def take(self, event: Json) -> str:
        if usage := event.get("usage"):
            self._tokens = _tokens(usage)
        if not (choices := event.get("choices")):
            return ""
        choice = choices[0]
        if finish := choice.get("finish_reason"):
            if finish == "error":
                raise refusal(choice.get("error"))
            self._finish = text_of(finish)
        # A server that ignores `stream` sends one whole message.
        if not (delta := choice.get("delta") or choice.get("message")):
            return ""
        text = self.grow(delta.get("content"))
        if len(delta) > 1 or not text:
            text += self._take_others(delta, whole="delta" not in choice)
        if text:
            self._text.append(text)
        return text

    def _take_others(self, delta: Json, whole: bool) -> str:
        for name in ("reasoning_content", "reasoning"):
            if isinstance(piece := delta.get(name), str):
                self._reasoning.setdefault(name, []).append(self.grow(piece))
        for detail in delta.get("reasoning_details") or ():
            self.grow(str(detail))
            self._details.append(dict(detail))
        for place, fragment in enumerate(delta.get("tool_calls") or ()):
            self._take_call(fragment, place if whole else fragment.get("index"))
        refused = self.grow(delta.get("refusal"))
        self._refused |= bool(refused)
        return refused

    def _take_call(self, fragment: Json, index: Any) -> None:
        function = fragment.get("function") or {}
        call_id, name = self.grow(fragment.get("id")), self.grow(function.get("name"))
        call = self._call_at.get(index)
        # Gemini omits or repeats the index, and may send no id: then a second name is a new call.
        if call is None or (call_id != call.id if call_id else name and call.name and not call.id):
            call = self._call_at[index] = _Call(call_id)
            self._calls.append(call)
            self.size += _CALL_OVERHEAD_CHARS
        call.name = call.name or name
        arguments = function.get("arguments")
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments)
        call.arguments.append(self.grow(arguments))
        if extra := fragment.get("extra_content"):
            self.grow(str(extra))
            call.extra = extra

    def turn(self) -> Turn | None:
        if not self._finish and not (self.done and self.size):
            return None
        calls = tool_calls((call.id, call.name, "".join(call.arguments)) for call in self._calls)
        fields: Json = {name: "".join(pieces) for name, pieces in self._reasoning.items()}
        if self._details:
            fields["reasoning_details"] = _joined(self._details)
        extras = {new.id: c.extra for new, c in zip(calls, self._calls, strict=True) if c.extra}
        raw = {"fields": fields, "extras": extras} if fields or extras else None
        stop = "refusal" if self._refused else _STOPS.get(self._finish, "other")
        return Turn("".join(self._text), calls, stop, self._tokens, raw)


def _joined(fragments: list[Json]) -> list[Json]:
    """Put OpenRouter's reasoning blocks together again, as their signatures cover the whole."""
    blocks: list[tuple[Json, str, list[str]]] = []
    for fragment in fragments:
        kind = fragment.get("type")
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(text_of(kind), "")
        last = blocks[-1][0] if blocks else {}
        if key and (last.get("type"), last.get("index")) == (kind, fragment.get("index")):
            last.update((name, value) for name, value in fragment.items() if value)
        else:
            blocks.append((fragment, key, []))
        blocks[-1][2].append(text_of(fragment.get(key)))
    return [block | {key: "".join(pieces)} if key else block for block, key, pieces in blocks]


def _tokens(usage: Json) -> Tokens | None:
    prompt, output = usage.get("prompt_tokens"), usage.get("completion_tokens")
    details = usage.get("prompt_tokens_details") or {}
    read = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")
    tokens = counted(prompt, output, read, details.get("cache_write_tokens"))
    # Gemini counts reasoning only in the total.
    if tokens and type(total := usage.get("total_tokens")) is int and total > sum(tokens[:2]):
        return counted(prompt, total - tokens.input, tokens.cache_read, tokens.cache_write)
    return tokens


class Chat(Wire):
    path = "/chat/completions"
    reader = _ChatReader
    optional = ("temperature", "stream_options", "prompt_cache_key", "tool_choice")
    format_field = "response_format"

    def body(self, request: LLMRequest, cap: int | None) -> Json:
        turns = [{"role": "system", "content": request.system}] if request.system else []
        turns += map(self._turn, request.messages)
        body: Json = {
            "model": self.name,
            "messages": turns,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if cap is not None:
            body[self.provider.cap_field] = cap
        if request.tools:
            body["tools"] = [
                {
                    "type": "function",
                    "function": {
                        "name": tool.name,
                        "description": tool.description,
                        "parameters": tool.parameters,
                    },
                }
                for tool in request.tools
            ]
            if not request.allow_tool_calls:
                body["tool_choice"] = "none"
        if self.provider.cache_key:
            body["prompt_cache_key"] = cache_key(request)
        return body

    def ask_for_json(self, body: Json, schema: Json | None) -> None:
        if schema is None:
            mention_json(body["messages"])
            body["response_format"] = {"type": "json_object"}
        else:
            shape = {"name": "answer", "schema": schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": shape}

    def _turn(self, message: Message) -> Json:
        turn: Json = {"role": message.role, "content": message.text}
        if message.role == "tool":
            turn["tool_call_id"] = message.tool_call_id
        extras = {}
        if raw := self.own_raw(message):
            turn |= raw["fields"]
            extras = raw["extras"]
        if message.tool_calls:
            turn["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {
                        "name": call.name,
                        "arguments": sendable_arguments(call.arguments),
                    },
                    **({"extra_content": extras[call.id]} if call.id in extras else {}),
                }
                for call in message.tool_calls
            ]
            if self.provider.reasoning_field:
                turn.setdefault(self.provider.reasoning_field, "")
        return turn
