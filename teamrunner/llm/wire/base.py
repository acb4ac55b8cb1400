"""What a wire format implements, `Wire` and `Reader`, and the pieces that the formats share."""

import hashlib
import json
import re
import secrets
import zlib
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar

from pydantic_core import from_json, to_json

from teamrunner.core.content import MODEL_MEDIA_TYPES, Attachment, as_part
from teamrunner.core.errors import LLMError
from teamrunner.core.limits import MAX_NESTING, too_deep
from teamrunner.core.text import quote
from teamrunner.llm import schemas
from teamrunner.llm.prices import Terms, Tokens
from teamrunner.llm.protocol import BadRequestError, LLMRequest, Message, Stop, ToolCall, WebSearch
from teamrunner.llm.providers import Target

Json = dict[str, Any]

CACHED = {"type": "ephemeral"}

_MAX_TOKENS = 10**12
_MAX_DOLLARS = 10**6
# Servers pass on their engines' own words in any format. An unknown word is never a whole reply.
_STOPS: dict[Stop, str] = {
    "end": (
        r"^(stop|stop_sequence|end|end_turn|end_of_turn|eo[sgt](_token)?|completed?"
        r"|normal|tool_use|tool_calls?|function_call)$"
    ),
    "paused": r"^pause_turn$",
    "bad_tool_call": r"malformed_(function|tool)|unexpected_tool_call",
    "overflow": r"context|model_length",
    "length": r"length|max_\w*tokens|token_limit",
    "refusal": r"refusal|filter|safety|sensitive|guardrail|recitation|prohibited|blocklist|spii",
}


@dataclass(frozen=True, slots=True)
class Turn:
    """A whole reply.

    `raw` is what the wire format must be given back, `charged` the dollars that the provider says
    it took, if anything, and `searches` how many it bills.
    """

    text: str
    calls: tuple[ToolCall, ...]
    stop: Stop
    tokens: Tokens | None
    raw: Any = None
    terms: Terms = Terms()  # noqa: RUF009 (it is immutable)
    charged: float | None = None
    search: WebSearch | None = None
    searches: int = 0


class Reader(ABC):
    """Gathers one reply. A malformed event may raise any of `MALFORMED`.

    `size` is about how many characters it holds, and `done` says that the last event has come.
    """

    size = 0
    done = False

    @abstractmethod
    def take(self, event: Json) -> str:
        """Read an event, and return the text that it adds to the answer."""

    @abstractmethod
    def turn(self) -> Turn | None:
        """Return the reply, or `None` if it did not reach its end."""

    def keep(self, piece: Any) -> str:
        """Add a piece of text to `size`, and return it."""
        self.size += len(text := text_of(piece))
        return text


MALFORMED = (AttributeError, LookupError, TypeError, ValueError)


class Wire(ABC):
    """One wire format, set up for one model. It writes requests, and its `reader` reads replies."""

    # What follows the base URL.
    path: ClassVar[str]
    reader: ClassVar[type[Reader]]
    # The part of JSON Schema that a reply can be held to.
    subset: ClassVar[schemas.Subset] = schemas.OPENAI
    headers: ClassVar[Mapping[str, str]] = {}
    # The fields of a body that may be left out if a server refuses them. Never an output cap.
    optional: ClassVar[tuple[str, ...]]
    # The field that asks for JSON.
    format_field: ClassVar[str]
    # The lowest output cap that a server takes.
    least_cap: ClassVar[int] = 1
    # The field that marks the end of a prefix to be cached, inside a message.
    cache_mark: ClassVar[str] = "cache_control"
    # The path to the effort in a body.
    effort_field: ClassVar[str]
    # The pattern that the ids of tool calls must fit, if any.
    call_ids: ClassVar[str] = ""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.provider = target.provider
        self.name = target.name
        self._author = f"{target.provider.wire}:{target.model}"

    @abstractmethod
    def body(self, request: LLMRequest, cap: int | None, marks: bool) -> Json:
        """Write a request but for its temperature and output schema. `marks` allows cache marks."""

    @abstractmethod
    def ask_for_json(self, body: Json, schema: Json | None) -> None:
        """Hold the reply to a schema or, with none, to any JSON object if the format can."""

    @abstractmethod
    def media_part(self, attachment: Attachment) -> Json:
        """Write an image or a PDF as one part of a message's content."""

    def ask_for_effort(self, body: Json, effort: str) -> None:
        *outer, name = (self.provider.effort_field or self.effort_field).split(".")
        merge(body, {outer[0]: {name: effort}} if outer else {name: effort})

    def with_fitting_ids(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Rename the tool calls whose ids the server would refuse, which another model made."""
        if len(messages) < 2 or not (pattern := self.provider.call_ids or self.call_ids):
            return messages
        fitting, seen, new = [], set[str](), dict[str | None, str]()
        for place, message in enumerate(messages):
            if calls := message.tool_calls:
                ids = [call.id for call in calls]
                unfit = [i for i in ids if i in seen or not re.fullmatch(pattern, i, re.ASCII)]
                seen.update(ids)
                new = {i: _new_id(place, i) for i in unfit if not self.own_raw(message)}
                if new:
                    renamed = (replace(call, id=new.get(call.id, call.id)) for call in calls)
                    message = replace(message, tool_calls=tuple(renamed))
            elif message.tool_call_id in new:
                message = replace(message, tool_call_id=new[message.tool_call_id])
            fitting.append(message)
        return fitting

    def schema_forms(self, schema: Json) -> list[Json | None]:
        """Return what `ask_for_json` may be given for an output schema, the best first."""
        takes = self.provider.schemas
        forms: list[Json | None] = [schema] if takes == "whole" else []
        subset = schemas.PLAIN if takes == "whole" else self.subset
        if takes != "none" and (rewritten := schemas.strict(schema, subset)):
            forms.append(rewritten)
        # JSON mode can only give an object.
        return [*forms, None] if schemas.root_of(schema).get("type") == "object" else forms

    def text_part(self, text: str) -> Json:
        return {"type": "text", "text": text}

    def content(self, message: Message) -> str | list[Json]:
        """Write a message's text and attachments: as one text if possible, or else as parts."""
        if not message.attachments:
            return message.text
        text = [message.text] if message.text.strip() else []
        parts = [*text, *map(as_part, message.attachments)]
        media = [part for part in parts if isinstance(part, Attachment)]
        for attachment in media:
            why = why_unreadable(self.target, attachment)
            why = "only user and tool turns can have one" if message.role == "assistant" else why
            if why:
                raise BadRequestError(f"cannot send {attachment} to {self.target.model}: {why}")
        if not media:
            return "\n\n".join(map(str, parts))
        return [self.text_part(p) if isinstance(p, str) else self.media_part(p) for p in parts]

    def stop(self, turn: Turn, cap: int | None) -> Stop:
        """Return how a reply ended."""
        return turn.stop

    def signed_raw(self, raw: Any) -> Json | None:
        """Return a `Message.raw` that names this model and format as its author."""
        return None if raw is None else {"author": self._author, "data": raw}

    def own_raw(self, message: Message) -> Any:
        """Return the data in a message's `raw`, if this model wrote it in this format."""
        raw = message.raw
        return raw["data"] if isinstance(raw, dict) and raw.get("author") == self._author else None


def why_unreadable(target: Target, attachment: Attachment) -> str:
    """Say why a model cannot be sent the attachment, or return "" if it can."""
    is_media = attachment.media_type in MODEL_MEDIA_TYPES
    if target.provider.vision if is_media else isinstance(as_part(attachment), str):
        return ""
    also = f" and {', '.join(MODEL_MEDIA_TYPES)}" if target.provider.vision else ""
    return f"it reads only text in UTF-8{also}"


def _new_id(place: int, old: str) -> str:
    """Make an id of the one shape that every server takes."""
    return hashlib.sha256(ascii((place, old)).encode()).hexdigest()[:9]


def merge(body: Json, fields: Mapping[str, Any]) -> None:
    """Lay fields over a body. Objects are merged into copies, and `None` takes a field out."""
    for name, value in fields.items():
        if value is None:
            body.pop(name, None)
        elif isinstance(value, dict) and isinstance(old := body.get(name), dict):
            body[name] = dict(old)
            merge(body[name], value)
        else:
            body[name] = value


def web_search(
    queries: Sequence[Any], cited: Iterable[Json], found: Iterable[Json]
) -> WebSearch | None:
    """Sum up a turn's searches. A page is an object with a `url`, and perhaps a `title`."""
    sources = [
        {page["url"]: text_of(page.get("title")) for page in pages if text_of(page.get("url"))}
        for pages in (cited, found)
    ]
    if not (queries or sources[0]):
        return None
    return WebSearch(tuple(map(text_of, queries)), sources[0] or sources[1])


def encode(value: Any) -> bytes:
    """Return JSON in UTF-8, with any broken character replaced, or raise `LLMError`."""
    with suppress(ValueError):
        data = to_json(value)
        if b"NaN" not in data and b"Infinity" not in data:
            return data
    # `json` takes several times as long, but takes half a character, and refuses those two numbers.
    try:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise LLMError(f"the request cannot be written as JSON: {error}") from None
    return text.encode(errors="replace")


def decode(data: bytes) -> Any:
    """Return plain JSON data, with any broken character replaced, or raise `ValueError`."""
    try:
        value = from_json(data, allow_inf_nan=False)
    except ValueError:
        # `json` takes twice as long, but reads a character that was cut between two events.
        try:
            text = json.dumps(json.loads(data.decode(errors="replace")), ensure_ascii=False)
        except RecursionError:
            raise ValueError(f"JSON nested more than {MAX_NESTING} deep") from None
        value = from_json(text.encode(errors="replace"), allow_inf_nan=False)
    if data.count(b"{") + data.count(b"[") > MAX_NESTING and too_deep(value):
        raise ValueError(f"JSON nested more than {MAX_NESTING} deep")
    return value


def base64_of(attachment: Attachment) -> str:
    return b64encode(attachment.data).decode()


def data_url(attachment: Attachment) -> str:
    return f"data:{attachment.media_type};base64,{base64_of(attachment)}"


@lru_cache(32)
def stop_of(reason: str) -> Stop:
    """Translate any server's finish reason."""
    return next((stop for stop, sign in _STOPS.items() if re.search(sign, reason, re.I)), "other")


def answer_text(content: Any) -> str:
    """Return the text in a reply's content, which may be in parts, without the reasoning."""
    if isinstance(content, dict):
        said = content.get("type", "text") in ("text", "output_text", "refusal")
        return text_of(content.get("text") or content.get("refusal")) if said else ""
    return "".join(map(answer_text, content)) if isinstance(content, list) else text_of(content)


def refusal_text(reason: str) -> str:
    """Return the text for a refusal that came with none."""
    return f"the provider stopped the reply with the reason {quote(reason)}"


def dollars_charged(usage: Json) -> float | None:
    """Read `usage.cost`, as OpenRouter and other gateways send it."""
    amounts = [usage.get("cost")]
    if usage.get("is_byok"):
        # Then `cost` is only the gateway's fee, and the user's own account pays the rest.
        amounts.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    total = 0.0
    for amount in amounts:
        if not isinstance(amount, int | float) or not 0 <= amount < _MAX_DOLLARS:
            return None
        total += amount
    # A gateway that does not know a price may send 0.
    return total or None


def is_regional(usage: Json) -> bool:
    """Whether Anthropic says that it kept the call inside one region."""
    return usage.get("inference_geo") not in (None, "", "global", "not_available")


def text_of(value: Any) -> str:
    """Return a JSON string, or "" for null. Raise `TypeError` for anything else."""
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{type(value).__name__} in place of text")
    return value or ""


def tool_calls(found: Iterable[tuple[Any, Any, Any]]) -> tuple[ToolCall, ...]:
    """Make calls from ids, names and arguments. A missing or repeated id is replaced."""
    calls: dict[str, ToolCall] = {}
    for given, name, arguments in found:
        call_id = given if text_of(given) and given not in calls else f"call_{secrets.token_hex(8)}"
        calls[call_id] = ToolCall(call_id, text_of(name), text_of(arguments) or "{}")
    return tuple(calls.values())


def parsed_arguments(text: str) -> Json | None:
    """Return a call's arguments, or `None` if they are broken: servers refuse to get those back."""
    try:
        value = decode(text.encode(errors="replace"))
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def sendable_arguments(text: str) -> str:
    return "{}" if parsed_arguments(text) is None else text


def checked_tokens(prompt: Any, output: Any, read: Any, written: Any) -> Tokens | None:
    """Return a server's counts, or `None` if they cannot be true. No prompt has 0 tokens."""
    counts = (prompt, output, read or 0, written or 0)
    for count in counts:
        if type(count) is not int or not 0 <= count < _MAX_TOKENS:
            return None
    return Tokens(*counts) if prompt > 0 and counts[2] + counts[3] <= prompt else None


def cache_key(request: LLMRequest) -> str:
    """Return a key for the system prompt and tools, so that like calls reach the same cache."""
    prefix = request.system + "".join(tool.name for tool in request.tools)
    return f"teamrunner-{zlib.crc32(prefix.encode(errors='replace')):08x}"


def mention_json(wire: Wire, turns: list[Json]) -> None:
    """Make sure that a user turn has the word "JSON", without which JSON mode is refused."""
    said: Sequence[Json] = [turn for turn in turns if turn.get("role") == "user"]
    if said and not any("json" in _text_in(turn["content"]).lower() for turn in said):
        plain = isinstance(said[-1]["content"], str)
        said[-1]["content"] += (
            "\n\nAnswer in JSON." if plain else [wire.text_part("Answer in JSON.")]
        )


def _text_in(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)
