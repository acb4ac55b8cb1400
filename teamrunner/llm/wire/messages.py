"""Anthropic's Messages API."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar

from teamrunner.core.content import PDF, Attachment
from teamrunner.llm import schemas
from teamrunner.llm.prices import Terms, Tokens
from teamrunner.llm.protocol import LLMRequest, Message
from teamrunner.llm.wire.base import (
    CACHED,
    Json,
    Reader,
    Turn,
    Wire,
    base64_of,
    checked_tokens,
    dollars_charged,
    is_regional,
    merge,
    parsed_arguments,
    refusal_text,
    stop_of,
    text_of,
    tool_calls,
    web_search,
)

# The format requires a cap.
DEFAULT_CAP = 16_000
# Later versions run code to filter the results, which fewer models and clouds can.
_WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}

_USAGE_FIELDS = (
    *("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
    *("inference_geo", "speed", "cost", "is_byok", "cost_details", "server_tool_use"),
)
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class _MessagesReader(Reader):
    def __init__(self) -> None:
        self._blocks: dict[Any, Json] = {}
        self._pieces: defaultdict[tuple[Any, str], list[str]] = defaultdict(list)
        self._usage: Json = {}
        self._stop = self._explanation = ""

    def take(self, event: Json) -> str:
        match event.get("type"):
            case "content_block_delta":
                delta = event["delta"]
                if (name := _DELTA_FIELDS.get(delta["type"])) and (piece := self.keep(delta[name])):
                    self._pieces[event["index"], name].append(piece)
                    return piece if name == "text" else ""
                if citation := delta.get("citation"):
                    self.keep(str(citation))
                    block = self._blocks[event["index"]]
                    block["citations"] = [*(block.get("citations") or ()), citation]
            case "content_block_start":
                return self._begin(event["index"], event["content_block"])
            case "message_start":
                # Its count of output is only the start of one.
                self._count({**(event["message"].get("usage") or {}), "output_tokens": None})
            case "message_delta":
                self._end(event["delta"])
                self._count(event.get("usage") or {})
            case "message_stop":
                self.done = True
            case "message":
                self.done = True
                self._end(event)
                self._count(event.get("usage") or {})
                if isinstance(blocks := event["content"], str):
                    blocks = [{"type": "text", "text": blocks}]
                return "".join(self._begin(*block) for block in enumerate(blocks))
        return ""

    def _end(self, ending: Json) -> None:
        self._stop = text_of(ending.get("stop_reason")) or self._stop
        if details := ending.get("stop_details"):
            self._explanation = text_of(details.get("explanation") or details.get("category"))

    def _begin(self, index: Any, block: Json) -> str:
        self.keep(str((index, block)))
        self._blocks[index] = block
        return text_of(block.get("text"))

    def _count(self, usage: Json) -> None:
        # Counts are running totals, and null means unchanged.
        for name in _USAGE_FIELDS:
            if (value := usage.get(name)) is not None:
                self._usage[name] = value

    def _tokens(self) -> Tokens | None:
        usage = self._usage
        read = usage.get("cache_read_input_tokens", 0)
        written = usage.get("cache_creation_input_tokens", 0)
        parts = (usage.get("input_tokens"), read, written)
        if not all(type(part) is int for part in parts):
            return None
        return checked_tokens(sum(parts), usage.get("output_tokens"), read, written)

    def turn(self) -> Turn | None:
        if not self.done:
            return None
        usage, stop = self._usage, stop_of(self._stop)
        terms = Terms("", text_of(usage.get("speed")), is_regional(usage))
        charged = dollars_charged(usage)
        if self._stop == "schema_enforcement_failed":
            return Turn("", (), stop, self._tokens(), None, terms, charged)
        for (index, name), pieces in self._pieces.items():
            block = self._blocks[index]
            block[name] = text_of(block.get(name)) + "".join(pieces)
        blocks = list(self._blocks.values())
        used = [block for block in blocks if block["type"] == "tool_use"]
        calls = tool_calls(
            (b.get("id"), b["name"], b.pop("partial_json", "") or json.dumps(b.get("input") or {}))
            for b in used
        )
        for block, call in zip(used, calls, strict=True):
            block |= {"id": call.id, "input": parsed_arguments(call.arguments) or {}}
        searched = [block for block in blocks if block["type"] == "server_tool_use"]
        for block in searched:
            block["input"] = parsed_arguments(block.pop("partial_json", "")) or block["input"]
        results = (b["content"] for b in blocks if b["type"] == "web_search_tool_result")
        search = web_search(
            [block["input"].get("query") for block in searched],
            (citation for block in blocks for citation in block.get("citations") or ()),
            (page for pages in results if isinstance(pages, list) for page in pages),
        )
        billed = (usage.get("server_tool_use") or {}).get("web_search_requests")
        billed = billed if type(billed) is int and billed >= 0 else len(searched)
        # What it says on its way to a search is no part of the answer.
        last = next((n for n, block in enumerate(blocks) if block in searched[-1:]), 0)
        text = "".join(block["text"] for block in blocks[last:] if block["type"] == "text")
        raw = None
        if any(block["type"] not in ("text", "tool_use") for block in blocks):
            raw = [block for block in blocks if block["type"] != "text" or block["text"]]
        if stop == "refusal":
            text = self._explanation or text or refusal_text(self._stop)
        return Turn(text, calls, stop, self._tokens(), raw, terms, charged, search, billed)


class Messages(Wire):
    path = "/messages"
    reader = _MessagesReader
    subset = schemas.ANTHROPIC
    headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}
    optional = ("temperature", "cache_control", "tool_choice", "thinking")
    format_field = "output_config"
    effort_field = "output_config.effort"
    call_ids = r"[\w-]+"

    def body(self, request: LLMRequest, cap: int | None, marks: bool) -> Json:
        turns: list[Json] = []
        for message in request.messages:
            role = "assistant" if message.role == "assistant" else "user"
            blocks = self._blocks(message)
            # All the results of one turn's calls must be in one message.
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += blocks
            elif blocks:
                turns.append({"role": role, "content": blocks})
        body: Json = {
            "model": self.name,
            "messages": turns,
            "max_tokens": DEFAULT_CAP if cap is None else cap,
            "stream": True,
        }
        if request.system.strip():
            mark = {"cache_control": CACHED} if marks else {}
            body["system"] = [{"type": "text", "text": request.system, **mark}]
        tools: list[Json] = [
            {"name": t.name, "description": t.description, "input_schema": t.parameters}
            for t in request.tools
        ]
        if request.max_searches:
            tools.append({**_WEB_SEARCH, "max_uses": request.max_searches})
        if tools:
            body["tools"] = tools
            if request.allow_tool_calls:
                # A write costs extra, so a conversation is cached only if it may continue.
                body["cache_control"] = CACHED
            else:
                body["tool_choice"] = {"type": "none"}
        return body

    def ask_for_effort(self, body: Json, effort: str) -> None:
        super().ask_for_effort(body, effort)
        # Without this, some models never think, whatever the effort.
        body["thinking"] = {"type": "adaptive"}

    def ask_for_json(self, body: Json, schema: Json | None) -> None:
        if schema is not None:
            merge(body, {"output_config": {"format": {"type": "json_schema", "schema": schema}}})

    def media_part(self, attachment: Attachment) -> Json:
        kind = attachment.media_type
        source = {"type": "base64", "media_type": kind, "data": base64_of(attachment)}
        if kind == PDF:
            return {"type": "document", "source": source, "title": attachment.name or "file.pdf"}
        return {"type": "image", "source": source}

    def _blocks(self, message: Message) -> list[Json]:
        content = self.content(message)
        if message.role == "tool":
            result = {"content": content, "is_error": message.is_error}
            return [{"type": "tool_result", "tool_use_id": message.tool_call_id, **result}]
        if raw := self.own_raw(message):
            return list(raw)
        if isinstance(content, list):
            return content
        # A blank text block is refused.
        blocks = [self.text_part(content)] if content.strip() else []
        for call in message.tool_calls:
            made = {"name": call.name, "input": parsed_arguments(call.arguments) or {}}
            blocks.append({"type": "tool_use", "id": call.id, **made})
        return blocks
