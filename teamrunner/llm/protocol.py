"""What a model client is given, and what it gives back."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

from teamrunner.core.errors import FatalError, LLMError
from teamrunner.core.tool_schema import ToolSchema
from teamrunner.core.usage import Usage


class FatalLLMError(LLMError, FatalError):
    """The provider will refuse every call: a bad key, no credit, no such model."""


class ContextOverflowError(LLMError):
    """The conversation does not fit the model's context."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to run a tool. `arguments` is its JSON text, which may be broken."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation. A `tool` turn answers the call `tool_call_id`.

    `raw` is JSON data that a client keeps on an assistant turn, such as signed reasoning, to send
    back untouched to the provider and model that wrote it.
    """

    role: Literal["user", "assistant", "tool"]
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    raw: Any = None


@dataclass(frozen=True, slots=True, kw_only=True)
class LLMRequest:
    """One model call.

    With `allow_tool_calls=False` the tools stay declared, but the model is to answer in text.
    `on_text` takes each piece of the reply as it arrives. A client that sends the request again
    after a try that may have been billed first awaits `on_restart`, which voids the pieces so far
    and returns the output cap for the next try.
    """

    messages: Sequence[Message]
    system: str = ""
    tools: Sequence[ToolSchema] = ()
    allow_tool_calls: bool = True
    output_schema: dict[str, Any] | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    on_text: Callable[[str], None] | None = None
    on_restart: Callable[[], Awaitable[int | None]] | None = None


@dataclass(frozen=True, slots=True)
class LLMResponse:
    """A model's turn. `usage` is `None` if the provider counted nothing.

    `stop` is `end` for a whole turn, with or without tool calls, and `length` for one that the
    output cap cut off.
    """

    message: Message
    usage: Usage | None = None
    stop: Literal["end", "length", "refusal", "other"] = "end"


@runtime_checkable
class LLMClient(Protocol):
    """Anything that can answer a request. Calls may overlap."""

    async def complete(self, request: LLMRequest) -> LLMResponse:
        """Return the model's next turn, or raise `LLMError`."""
        ...
