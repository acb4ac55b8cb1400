"""OpenAI's Chat Completions, as OpenAI and the many compatible servers speak it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from teamrunner.core.content import PDF, Attachment
from teamrunner.llm.prices import Terms, Tokens
from teamrunner.llm.protocol import LLMRequest, Message, Stop
from teamrunner.llm.wire.base import (
    CACHED,
    Json,
    Reader,
    Turn,
    Wire,
    answer_text,
    cache_key,
    checked_tokens,
    data_url,
    dollars_charged,
    mention_json,
    refusal_text,
    sendable_arguments,
    stop_of,
    text_of,
    tool_calls,
)
from teamrunner.llm.wire.errors import read_error

# Reasons for which a server gave up a reply.
_FAILURES = ("error", "network_error", "insufficient_system_resource", "abort")
_CALL_OVERHEAD_CHARS = 100
_BARE = frozenset({"index", "type", "function"})
# What Gemini takes in place of its signature, on a call that another model made.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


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
        self._charged: float | None = None
        self._tier: Any = ""

    def take(self, event: Json) -> str:
        groq = event.get("x_groq")
        if usage := event.get("usage") or (groq and groq.get("usage")):
            self._tokens, self._charged = _tokens(usage), dollars_charged(usage)
        if groq and groq.get("error"):
            raise read_error(groq)
        self._tier = event.get("service_tier") or self._tier
        if not (choices := event.get("choices")):
            return ""
        choice, text = choices[0], ""
        # A server that ignores `stream` sends one whole message.
        if delta := choice.get("delta") or choice.get("message"):
            if type(content := delta.get("content")) is str:
                self.size += len(text := content)
            elif content is not None:
                text = answer_text(content)
                self.size += len(text or str(content or ""))
            if len(delta) > 1 or not text:
                text += self._take_others(delta, whole="delta" not in choice)
            if text:
                self._text.append(text)
        if finish := choice.get("finish_reason"):
            self._finish = text_of(finish)
            if finish in _FAILURES:
                # OpenRouter calls it an error when Gemini cannot read its own tool call.
                self._finish = text_of(choice.get("native_finish_reason"))
                if stop_of(self._finish) in ("end", "other"):
                    raise read_error(choice.get("error") or finish)
        return text

    def _take_others(self, delta: Json, whole: bool) -> str:
        for place, fragment in enumerate(fragments := delta.get("tool_calls") or ()):
            self._take_call(fragment, place if whole else fragment.get("index"))
        if fragments and len(delta) == 1:
            return ""
        for name in ("reasoning_content", "reasoning"):
            if isinstance(piece := delta.get(name), str):
                self._reasoning.setdefault(name, []).append(self.keep(piece))
        for detail in delta.get("reasoning_details") or ():
            self.keep(str(detail))
            self._details.append(dict(detail))
        refused = self.keep(delta.get("refusal"))
        self._refused |= bool(refused)
        return refused

    def _take_call(self, fragment: Json, index: Any) -> None:
        function = fragment.get("function") or {}
        call, arguments = self._call_at.get(index), function.get("arguments")
        # Nearly every fragment is only an index and a piece of the arguments.
        if call and type(arguments) is str and len(function) == 1 and fragment.keys() <= _BARE:
            call.arguments.append(arguments)
            self.size += len(arguments)
            return
        call_id, name = self.keep(fragment.get("id")), self.keep(function.get("name"))
        # Gemini omits or repeats the index, and may send no id: then a second name is a new call.
        if call is None or (call_id != call.id if call_id else name and call.name and not call.id):
            call = self._call_at[index] = _Call(call_id)
            self._calls.append(call)
            self.size += _CALL_OVERHEAD_CHARS
        call.name = call.name or name
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments)
        call.arguments.append(self.keep(arguments))
        if extra := fragment.get("extra_content"):
            self.keep(str(extra))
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
        # Ollama may end a whole reply with no reason.
        stop: Stop = "refusal" if self._refused else stop_of(self._finish or "stop")
        text = "".join(self._text) or (refusal_text(self._finish) if stop == "refusal" else "")
        return Turn(text, calls, stop, self._tokens, raw, Terms(text_of(self._tier)), self._charged)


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
    tokens = checked_tokens(prompt, output, read, details.get("cache_write_tokens"))
    # Gemini counts reasoning only in the total.
    if tokens and type(total := usage.get("total_tokens")) is int and total > sum(tokens[:2]):
        return checked_tokens(prompt, total - tokens.input, tokens.cache_read, tokens.cache_write)
    return tokens


class Chat(Wire):
    path = "/chat/completions"
    reader = _ChatReader
    optional = ("temperature", "stream_options", "prompt_cache_key", "cache_control", "tool_choice")
    format_field = "response_format"
    effort_field = "reasoning_effort"

    def body(self, request: LLMRequest, cap: int | None, marks: bool) -> Json:
        # Claude caches only what it is told to, and OpenRouter passes that on.
        routed = self.target.prefix == "openrouter" or self.target.host.endswith("openrouter.ai")
        cached = routed and self.name.lstrip("~").startswith("anthropic/")
        system: Any = request.system
        if cached and marks:
            system = [{"type": "text", "text": system, "cache_control": CACHED}]
        turns = [{"role": "system", "content": system}] if request.system else []
        turns += self._turns(request.messages)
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
            elif cached:
                body["cache_control"] = CACHED
        if self.provider.cache_key:
            body["prompt_cache_key"] = cache_key(request)
        return body

    def ask_for_json(self, body: Json, schema: Json | None) -> None:
        if schema is None:
            mention_json(self, body["messages"])
            body["response_format"] = {"type": "json_object"}
        else:
            shape = {"name": "answer", "schema": schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": shape}

    def media_part(self, attachment: Attachment) -> Json:
        if attachment.media_type == PDF:
            file = {"filename": attachment.name or "file.pdf", "file_data": data_url(attachment)}
            return {"type": "file", "file": file}
        return {"type": "image_url", "image_url": {"url": data_url(attachment)}}

    def _turns(self, messages: Sequence[Message]) -> list[Json]:
        # A tool turn takes only text, and nothing may come between the results of one turn's
        # calls. So their images and files follow the last result, in a user turn.
        turns: list[Json] = []
        moved: list[Json] = []
        for message in messages:
            if moved and message.role != "tool":
                turns.append({"role": "user", "content": moved})
                moved = []
            turns.append(turn := self._turn(message))
            if message.attachments and message.role == "tool" and isinstance(turn["content"], list):
                texts = [part["text"] for part in turn["content"] if "text" in part]
                label = f"Attached to the result of the tool call {message.tool_call_id}:"
                moved += [self.text_part(label), *(p for p in turn["content"] if "text" not in p)]
                turn["content"] = "\n\n".join([*texts, "(Its attachments follow.)"])
        return [*turns, {"role": "user", "content": moved}] if moved else turns

    def _turn(self, message: Message) -> Json:
        turn: Json = {"role": message.role, "content": self.content(message)}
        if message.role == "tool":
            turn["tool_call_id"] = message.tool_call_id
        extras = {}
        if raw := self.own_raw(message):
            turn |= raw["fields"]
            extras = raw["extras"]
        elif message.tool_calls and self.provider.signs_calls:
            extras = {message.tool_calls[0].id: _UNSIGNED}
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
