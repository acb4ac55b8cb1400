"""OpenAI's Responses API, with nothing stored on the server."""

import re

from teamrunner.core.content import Attachment, Part
from teamrunner.llm.prices import Terms
from teamrunner.llm.protocol import LLMRequest, Message, Stop
from teamrunner.llm.wire.base import (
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
    web_search,
)
from teamrunner.llm.wire.errors import read_error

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
        elif kind == "response.output_item.added":
            # Reasoning that is not shown has begun too, and may be billed.
            self._streamed += 1
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
            self._kept += len(str(event["item"]))
        elif kind in _ENDS or event.get("object") == "response":
            self._response, self.done = event.get("response", event), True
            if kind == "response.failed" or self._response.get("error"):
                self.size += bool((self._response.get("usage") or {}).get("output_tokens"))
                raise read_error(self._response.get("error"))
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
        contents = [item["content"] for item in answers]
        text = answer_text(contents) or "".join(self._text)
        called = [item for item in items if item["type"] == "function_call"]
        calls = tool_calls((c.get("call_id"), c["name"], c.get("arguments")) for c in called)
        for item, call in zip(called, calls, strict=True):
            item |= {"call_id": call.id, "arguments": sendable_arguments(call.arguments)}

        parts = [part for content in contents if isinstance(content, list) for part in content]
        stop: Stop = "end"
        if any(part.get("type") == "refusal" for part in parts):
            stop = "refusal"
        elif response.get("status") != "completed":
            reason = text_of((response.get("incomplete_details") or {}).get("reason"))
            stop = "other" if stop_of(reason) == "end" else stop_of(reason)
            text = text or (refusal_text(reason) if stop == "refusal" else "")
        usage = response.get("usage") or {}
        cache = usage.get("input_tokens_details") or {}
        tokens = checked_tokens(
            usage.get("input_tokens"),
            usage.get("output_tokens"),
            cache.get("cached_tokens"),
            cache.get("cache_write_tokens"),
        )
        keep = any(item["type"] == "reasoning" or item.get("phase") for item in items)
        terms, charged = Terms(text_of(response.get("service_tier"))), dollars_charged(usage)
        actions = [item.get("action") or {} for item in items if item["type"] == "web_search_call"]
        # To open a page that it has found is no new search.
        searches = [each for each in actions if each.get("type", "search") == "search"]
        search = web_search(
            [each.get("query") or "; ".join(each.get("queries") or ()) for each in searches],
            (note for part in parts for note in part.get("annotations") or ()),
            (page for each in searches for page in each.get("sources") or ()),
        )
        raw = items if keep else None
        return Turn(text, calls, stop, tokens, raw, terms, charged, search, len(searches))


class Responses(Wire):
    path = "/responses"
    reader = _ResponsesReader
    optional = ("temperature", "prompt_cache_key", "tool_choice", "include")
    format_field = "text"
    effort_field = "reasoning.effort"
    call_ids = ".{1,64}"
    least_cap = 16
    cache_mark = "prompt_cache_breakpoint"

    def body(self, request: LLMRequest, cap: int | None, marks: bool) -> Json:
        body: Json = {
            "model": self.name,
            "input": [item for message in request.messages for item in self._items(message)],
            "stream": True,
            "store": False,
            "include": ["reasoning.encrypted_content"],
        }
        if request.system:
            # From GPT-6.2, `instructions` is read after the conversation, and is never cached.
            system: Json = {"type": "message", "role": "system", "content": request.system}
            if marks and self.provider.cache_key and _caches_only_at_marks(self.name):
                mark = {self.cache_mark: {"mode": "explicit"}}
                system["content"] = [{"type": "input_text", "text": request.system, **mark}]
            body["input"].insert(0, system)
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
        if request.max_searches:
            body["tools"] = [*body.get("tools", ()), {"type": "web_search"}]
            body["max_tool_calls"] = request.max_searches
            body["include"].append("web_search_call.action.sources")
        if "tools" in body and not request.allow_tool_calls:
            body["tool_choice"] = "none"
        if self.provider.cache_key:
            body["prompt_cache_key"] = cache_key(request)
        return body

    def ask_for_json(self, body: Json, schema: Json | None) -> None:
        if schema is None:
            mention_json(self, body["input"])
            body["text"] = {"format": {"type": "json_object"}}
        else:
            shape = {"type": "json_schema", "name": "answer", "schema": schema, "strict": True}
            body["text"] = {"format": shape}

    def stop(self, turn: Turn, cap: int | None) -> Stop:
        # llama.cpp calls a response completed even when the cap has cut it off.
        used_up = turn.tokens is not None and turn.tokens.output == cap
        return "length" if used_up and turn.stop == "end" else turn.stop

    def text_part(self, text: str) -> Json:
        return input_part(text)

    def media_part(self, attachment: Attachment) -> Json:
        return input_part(attachment)

    def _items(self, message: Message) -> list[Json]:
        content = self.content(message)
        if message.role == "tool":
            answer = {"call_id": message.tool_call_id, "output": content}
            return [{"type": "function_call_output", **answer}]
        if raw := self.own_raw(message):
            return list(raw)
        items: list[Json] = []
        if content or not message.tool_calls:
            items.append({"type": "message", "role": message.role, "content": content})
        for call in message.tool_calls:
            made = {"name": call.name, "arguments": sendable_arguments(call.arguments)}
            items.append({"type": "function_call", "call_id": call.id, **made})
        return items


def input_part(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
    return {"type": "input_file", "filename": part.name or "file.pdf", "file_data": data_url(part)}


def _caches_only_at_marks(name: str) -> bool:
    """From GPT-5.6, conversations share a system prompt's cache only if its end is marked."""
    version = re.match(r"gpt-(\d)(?:\.(\d{1,2}))?\b", name)
    return version is not None and (int(version[1]), int(version[2] or 0)) >= (5, 6)
