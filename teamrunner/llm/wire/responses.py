"""OpenAI's Responses, with nothing stored on the server."""

from teamrunner.llm.faults import refusal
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

_INCOMPLETE: dict[str, Stop] = {"max_output_tokens": "length", "content_filter": "refusal"}
_ENDS = ("response.completed", "response.incomplete", "response.failed")


class _ResponsesReader(Reader):
    def __init__(self) -> None:
        self._text: list[str] = []
        self._items: list[Json] = []
        self._response: Json = {}
        self._streamed = self._kept = 0

    def take(self, event: Json) -> str:
        kind, text = text_of(event.get("type")), ""
        if kind.endswith(".delta"):
            piece = text_of(event.get("delta"))
            self._streamed += len(piece)
            if piece and kind in ("response.output_text.delta", "response.refusal.delta"):
                self._text.append(text := piece)
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
            self._kept += len(str(event["item"]))
        elif kind in _ENDS or event.get("object") == "response":
            self._response, self.done = event.get("response", event), True
            if kind == "response.failed" or self._response.get("error"):
                raise refusal(self._response.get("error"))
            if not self._items:
                self._items = list(self._response.get("output") or ())
                self._kept = len(str(self._items))
        # Each item comes twice: in pieces, and then whole.
        self.size = max(self._streamed, self._kept)
        return text

    def turn(self) -> Turn | None:
        if not self.done:
            return None
        items, response = self._items, self._response
        said = [item for item in items if item["type"] == "message"]
        # Commentary is what a model says on its way to the answer.
        answers = [item for item in said if item.get("phase") != "commentary"] or said
        parts = [part for item in answers for part in item["content"]]
        text = "".join(text_of(part.get("text") or part.get("refusal")) for part in parts)
        called = [item for item in items if item["type"] == "function_call"]
        calls = tool_calls((c.get("call_id"), c["name"], c.get("arguments")) for c in called)
        for item, call in zip(called, calls, strict=True):
            item |= {"call_id": call.id, "arguments": sendable_arguments(call.arguments)}

        stop: Stop = "end"
        if any(part.get("type") == "refusal" for part in parts):
            stop = "refusal"
        elif response.get("status") != "completed":
            stop = _INCOMPLETE.get(
                (response.get("incomplete_details") or {}).get("reason", ""), "other"
            )
        usage = response.get("usage") or {}
        cache = usage.get("input_tokens_details") or {}
        tokens = counted(
            usage.get("input_tokens"),
            usage.get("output_tokens"),
            cache.get("cached_tokens"),
            cache.get("cache_write_tokens"),
        )
        keep = any(item["type"] == "reasoning" or item.get("phase") for item in items)
        return Turn(text or "".join(self._text), calls, stop, tokens, items if keep else None)


class Responses(Wire):
    path = "/responses"
    reader = _ResponsesReader
    optional = ("temperature", "prompt_cache_key", "tool_choice", "include")
    format_field = "text"
    least_cap = 16

    def body(self, request: LLMRequest, cap: int | None) -> Json:
        body: Json = {
            "model": self.name,
            "input": [item for message in request.messages for item in self._items(message)],
            "stream": True,
            "store": False,
            "include": ["reasoning.encrypted_content"],
        }
        if request.system:
            body["instructions"] = request.system
        if cap is not None:
            body["max_output_tokens"] = cap
        if request.tools:
            body["tools"] = [
                {
                    "type": "function",
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters,
                    "strict": False,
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
            mention_json(body["input"])
            body["text"] = {"format": {"type": "json_object"}}
        else:
            shape = {"type": "json_schema", "name": "answer", "schema": schema, "strict": True}
            body["text"] = {"format": shape}

    def stop(self, turn: Turn, cap: int | None) -> Stop:
        # llama.cpp calls a response completed even when the cap has cut it off.
        used_up = turn.tokens is not None and turn.tokens.output == cap
        return "length" if used_up and turn.stop == "end" else turn.stop

    def _items(self, message: Message) -> list[Json]:
        if message.role == "tool":
            answer = {"call_id": message.tool_call_id, "output": message.text}
            return [{"type": "function_call_output", **answer}]
        if raw := self.own_raw(message):
            return list(raw)
        items: list[Json] = []
        if message.text or not message.tool_calls:
            items.append({"type": "message", "role": message.role, "content": message.text})
        for call in message.tool_calls:
            made = {"name": call.name, "arguments": sendable_arguments(call.arguments)}
            items.append({"type": "function_call", "call_id": call.id, **made})
        return items
