"""What the wire formats have in common."""

import secrets
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from teamrunner.llm import schemas
from teamrunner.llm.prices import Tokens
from teamrunner.llm.protocol import LLMRequest, Message, Stop, ToolCall
from teamrunner.llm.providers import Target
from teamrunner.llm.sse import decode

Json = dict[str, Any]

_MAX_TOKENS = 10**12


@dataclass(frozen=True, slots=True)
class Turn:
    """A whole reply. `raw` is what the wire format must be given back, if anything."""

    text: str
    calls: tuple[ToolCall, ...]
    stop: Stop
    tokens: Tokens | None
    raw: Any = None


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

    def grow(self, piece: Any) -> str:
        """Count a piece of text that is about to be kept."""
        self.size += len(text_of(piece))
        return text_of(piece)


MALFORMED = (AttributeError, LookupError, TypeError, ValueError)


class Wire(ABC):
    """One wire format, set up for one model."""

    path: ClassVar[str]
    reader: ClassVar[type[Reader]]
    subset: ClassVar[schemas.Subset] = schemas.OPENAI
    headers: ClassVar[Mapping[str, str]] = {}
    # The fields of a body that may be left out if a server refuses them. Never an output cap.
    optional: ClassVar[tuple[str, ...]]
    # The field that asks for JSON.
    format_field: ClassVar[str]
    least_cap: ClassVar[int] = 1

    def __init__(self, target: Target) -> None:
        self.provider = target.provider
        self.name = target.name
        self._author = f"{target.provider.wire}:{target.model}"

    @abstractmethod
    def body(self, request: LLMRequest, cap: int | None) -> Json:
        """Write a request, less its temperature and its output schema."""

    @abstractmethod
    def ask_for_json(self, body: Json, schema: Json | None) -> None:
        """Hold the reply to a schema or, with none, to any JSON object if the format can."""

    def stop(self, turn: Turn, cap: int | None) -> Stop:
        return turn.stop

    def sign(self, raw: Any) -> Json | None:
        return None if raw is None else {"author": self._author, "data": raw}

    def own_raw(self, message: Message) -> Any:
        """Return what a turn keeps, if this model wrote it in this format."""
        raw = message.raw
        return raw["data"] if isinstance(raw, dict) and raw.get("author") == self._author else None


def text_of(value: Any) -> str:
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


def counted(prompt: Any, output: Any, read: Any, written: Any) -> Tokens | None:
    """Return a server's counts, or `None` if they cannot be true. No prompt has 0 tokens."""
    counts = (prompt, output, read or 0, written or 0)
    for count in counts:
        if type(count) is not int or not 0 <= count < _MAX_TOKENS:
            return None
    return Tokens(*counts) if prompt > 0 and counts[2] + counts[3] <= prompt else None


def cache_key(request: LLMRequest) -> str:
    """Name the prefix that a member's calls share, so that they reach the same cache."""
    prefix = request.system + "".join(tool.name for tool in request.tools)
    return f"teamrunner-{zlib.crc32(prefix.encode(errors='replace')):08x}"


def mention_json(turns: list[Json]) -> None:
    """JSON mode is refused unless the conversation has the word in it."""
    said: Sequence[Json] = [turn for turn in turns if turn.get("role") == "user"]
    if said and not any("json" in turn["content"].lower() for turn in said):
        said[-1]["content"] += "\n\nAnswer in JSON."
