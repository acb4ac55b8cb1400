"""The `LLMClient` protocol: requests, responses and errors, and how any client is called."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, Protocol, runtime_checkable

from teamrunner.calls.interception import INTERCEPTORS
from teamrunner.core.content import Attachment
from teamrunner.core.errors import FatalError, LLMError
from teamrunner.core.tool_schema import ToolSchema
from teamrunner.core.usage import Usage


class FatalLLMError(LLMError, FatalError):
    """The provider will refuse every call: a bad key, no credit, no such model."""


class OutageError(FatalLLMError):
    """The provider stayed down or overloaded. The run ends, uses no attempt and can be resumed."""


class ContextOverflowError(LLMError):
    """The conversation does not fit the model's context."""


class RefusalError(LLMError):
    """The model or the provider's content filter refused, as it would refuse the same again."""


class BadRequestError(LLMError):
    """The provider rejected this request for a reason that the client could not act on."""


def mark_billed(error: BaseException, billed: bool) -> None:
    """Note on an error or a cancellation whether the try that it ends may have cost anything."""
    if billed != may_be_billed(error):
        vars(error)["_billed"] = billed


def may_be_billed(error: BaseException) -> bool:
    return getattr(error, "_billed", True)


Stop = Literal["end", "length", "overflow", "bad_tool_call", "refusal", "paused", "other"]
Effort = Literal["low", "medium", "high"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to run a tool.

    Attributes:
        id: What the answering `Message` gives as `tool_call_id`.
        name: The tool's name.
        arguments: JSON text as the model wrote it, which may be broken.
    """

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation.

    Attributes:
        role: Who speaks. The system prompt is `LLMRequest.system`.
        text: What was said, or a tool's result.
        tool_calls: On an assistant turn, the tools that the model wants run.
        attachments: On a user or tool turn, the images and files that follow the text, in order.
        tool_call_id: On a tool turn, the call that it answers.
        is_error: On a tool turn, whether the call failed.
        raw: JSON data that a client keeps on an assistant turn, such as signed reasoning, to send
            back untouched to the model that wrote it. Only that client reads it.
    """

    role: Literal["user", "assistant", "tool"]
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    _: KW_ONLY
    attachments: tuple[Attachment, ...] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    raw: Any = None


@dataclass(frozen=True, slots=True, kw_only=True)
class LLMRequest:
    """One model call. More fields may come, so pass a changed one on with `dataclasses.replace`.

    Attributes:
        messages: The conversation so far, oldest first.
        system: The system prompt.
        tools: The tools that the model is told of.
        allow_tool_calls: If false, the tools stay declared, but the model is to answer in text.
            Ollama ignores this.
        output_schema: A JSON schema that the answer should fit. The caller still validates it.
        max_output_tokens: The cap on the reply, which budgets rely on.
        temperature: Sent only if given.
        effort: How hard the model is to think. Sent only if given.
        max_searches: How often the model may use its provider's web search in this turn.
        has_fallback: Whether another model can take the call, so that an outage is not waited out.
        on_text: Takes each piece of the reply as it arrives.
        on_restart: A client awaits this before it repeats a try that may have been billed. It voids
            the pieces so far, and returns the output cap for the next try.
    """

    messages: Sequence[Message]
    system: str = ""
    tools: Sequence[ToolSchema] = ()
    allow_tool_calls: bool = True
    output_schema: dict[str, Any] | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    effort: Effort | None = None
    max_searches: int = 0
    has_fallback: bool = False
    on_text: Callable[[str], None] | None = None
    on_restart: Callable[[], Awaitable[int | None]] | None = None


@dataclass(frozen=True, slots=True)
class WebSearch:
    """What a model searched the web for in one turn.

    Attributes:
        queries: One for each search.
        sources: By address, the title of each page that it cites or, if it cites none, found.
    """

    queries: tuple[str, ...]
    sources: dict[str, str]


@dataclass(frozen=True, slots=True)
class LLMResponse:
    """A model's turn.

    Attributes:
        message: The turn, to append to the conversation as it is.
        usage: What the provider counted, or `None` if it counted nothing.
        stop: `end` for a whole turn, with or without tool calls. Any other value means that it is
            not whole: `length` if the output cap cut it off, `overflow` if the model's context
            did, `bad_tool_call` if the provider could not read a call, `refusal`, `paused` if it
            continues once the message is sent back, or `other`.
        search: What it searched the web for, if anything.
    """

    message: Message
    usage: Usage | None = None
    stop: Stop = "end"
    search: WebSearch | None = None


@runtime_checkable
class LLMClient(Protocol):
    """Anything that can answer a request. Calls may overlap.

    Three more members are used if it has them: `model`, its name in traces and recordings;
    `context_tokens`, the size of its context window or `None`; and
    `max_cost(input_tokens, output_tokens)`, the most dollars that such a call can cost, without
    which it cannot run under `Budget.max_cost_usd`. Under a budget, a call that fails or is
    cancelled is charged all that it reserved, even if the client only wraps a built-in one.
    """

    async def complete(self, request: LLMRequest) -> LLMResponse:
        """Return the model's next turn.

        Raises:
            FatalLLMError: No call can succeed, so the run should end.
            OutageError: The provider is down, so the run should end, to be resumed later.
            RefusalError: The request was refused for its content.
            ContextOverflowError: The conversation is too long, and a shorter one may pass.
            LLMError: This call failed.
        """
        ...


def model_name(client: LLMClient) -> str:
    """Return the client's `model`, or else the name of its class."""
    name = getattr(client, "model", None)
    return name if isinstance(name, str) else type(client).__name__


# While a fallback answers, the model that it stands in for. A replay is not held to which did.
STANDS_IN_FOR: ContextVar[LLMClient | None] = ContextVar("teamrunner.first_model", default=None)

Complete = Callable[[LLMRequest], Awaitable[LLMResponse]]

# Set inside an intercepted call, so that a built-in client under a user's own is not seen twice.
INTERCEPTED: ContextVar[bool] = ContextVar("teamrunner.intercepted", default=False)


def intercepted(
    client: LLMClient, request: LLMRequest, complete: Complete
) -> Awaitable[LLMResponse]:
    """Call `complete` through the interceptors that trace, record or replay model calls."""
    return _intercept(client, request, complete) if INTERCEPTORS.get() else complete(request)


async def _intercept(client: LLMClient, request: LLMRequest, complete: Complete) -> LLMResponse:
    for interceptor in reversed(INTERCEPTORS.get()):
        complete = partial(interceptor.model, client, complete)
    token = INTERCEPTED.set(True)
    try:
        return await complete(request)
    finally:
        INTERCEPTED.reset(token)
