"""The base of the executors that run another framework's agent.

A subclass of `Adapter` runs the agent, and tells a `ModelCalls` of each model call from the
framework's own hooks. Usage, budgets, retries after an outage and cancellation are handled here.
"""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import sniffio
from pydantic_core import PydanticSerializationError, to_json

from teamrunner.calls.call import CURRENT, tool_key
from teamrunner.core.budget import ONE_CALL
from teamrunner.core.errors import (
    BudgetExhausted,
    FatalError,
    LLMError,
    TaskBlocked,
    TeamConfigError,
    TeamRunnerError,
    describe,
    leaves,
    unknown,
)
from teamrunner.core.events import UsageReported
from teamrunner.core.usage import Usage
from teamrunner.llm.prices import Price, Tariff, Tokens
from teamrunner.llm.protocol import FatalLLMError, OutageError, RefusalError
from teamrunner.llm.providers import keys_in_environment
from teamrunner.llm.wire.base import stop_of
from teamrunner.llm.wire.errors import Kind, read_error
from teamrunner.tools.redaction import redact

T = TypeVar("T")

# How long a framework may clean up before it is cancelled again.
_GRACE_SECONDS = 2
# The waits before the agent is run again after an outage, which its own client has retried.
OUTAGE_PAUSES_SECONDS: tuple[float, ...] = (5, 20)
_MAX_CAUSES = 16
_FATAL_REFUSALS = {
    Kind.KEY: "refused access; check its API key",
    Kind.QUOTA: "is out of credit or quota; check the account",
    Kind.MODEL: "was not found; check its name and the base URL",
}
_UNFINISHED = {
    "length": "the reply was cut off by the limit on output tokens; raise the agent's",
    "overflow": "the reply was cut off by the context limit",
    "bad_tool_call": "the provider could not read the model's tool call",
    "refusal": "the model refused",
    # The frameworks' own words.
    "error": "the model stopped before the end of its reply",
    "incomplete": "the model stopped before the end of its reply",
}
_UNPRICED = (
    "the budget caps cost, but the cost of the agent's model is unknown; give the executor "
    "price=Price(input=..., output=...), and a model that reports its tokens"
)
# Each provider's client has classes of its own, and none of those packages need be installed.
_NO_CONNECTION = {"ConnectionError", "TimeoutError", "APIConnectionError", "TransportError"}


class _ModelOutage(OutageError):
    """An outage of the agent's own model. That of a team or tool inside it is not retried here."""

    # Whether it is an error, such as a 500, that one request can provoke.
    may_be_the_request = False


class ModelCalls:
    """The model calls of one run of the agent: their usage and failures. Any thread may add one.

    Attributes:
        call: The team's call that the agent answers, or `None` outside a run.
        attachments: What came with the run's goal.
        exhausted: Why the budget allows no more model calls, if it does not.
    """

    def __init__(self, price: Price | None, on_reply: Callable[[], None]) -> None:
        self.call = CURRENT.get()
        self.context = self.call.context if self.call else None
        self.attachments = self.call.attachments if self.call and tool_key() is None else ()
        self.closed = False
        self.exhausted: FatalError | None = None
        self._partial_replies: list[tuple[str, Exception]] = []
        self._complete_replies: set[str] = set()
        self._last_failure: Exception | None = None
        self._price = price
        self._on_reply = on_reply
        self._nothing_counted = True

    def check_budget(self) -> None:
        """Raise, before a model call, if the budget is spent or nobody waits for the answer."""
        if self.closed:
            raise FatalError("the call is over")
        call = self.call
        if call and call.ledger and not (call.ledger.room - call.kept()).covers(ONE_CALL):
            self.exhausted = BudgetExhausted("the budget has no room for another model call")
        if self.exhausted:
            raise self.exhausted

    def replied(self, text: str, *finish_reasons: object) -> None:
        """Note a reply, with each finish reason that the framework gives for it."""
        for reason in finish_reasons:
            stop = stop_of(word := str(reason).lower())
            if message := _UNFINISHED.get(stop) or _UNFINISHED.get(word):
                self.failed(text, (RefusalError if stop == "refusal" else LLMError)(message))
                return
        self._complete_replies.add(text.strip())
        self._last_failure = None

    def failed(self, text: str, error: Exception) -> None:
        """Note what a failed model call left behind: part of a reply, or an error's message."""
        self._last_failure = error
        if text := text.strip():
            self._partial_replies.append((text, error))

    def checked_answer(self, answer: str) -> str:
        """Return the answer, or raise the failure that it was made from."""
        if self.exhausted:
            raise self.exhausted
        if answer.strip() and answer.strip() in self._complete_replies:
            return answer
        # A parser or a later node can make anything of half a reply.
        if self._last_failure:
            raise self._last_failure
        for text, error in self._partial_replies:
            if answer.rstrip().endswith(text):
                raise error
        return answer

    def add(self, tokens: Tokens | None, cost: float | None, count: int = 1) -> None:
        """Count model calls. `tokens` is `None` if nobody counted them."""
        if tokens is None:
            tokens, cost = Tokens(0, 0), None
        elif self._price:
            cost = Tariff.flat(self._price).cost(tokens) + (count - 1) * self._price.per_call
        self._nothing_counted = False
        self._on_reply()
        if self.call:
            if cost is None and (ledger := self.call.ledger) and ledger.caps_cost:
                self.exhausted = FatalError(_UNPRICED)
            usage = Usage(tokens.input, tokens.output, tokens.cache_read, count, cost)
            self.call.report(UsageReported(usage))

    def report_nothing_spent(self) -> None:
        """Keep a failure before any reply from making the whole run's cost unknown."""
        if self.call and self._nothing_counted:
            self.call.report(UsageReported(Usage()))


class Adapter(ABC):
    """An executor that runs an agent of another framework."""

    def __init__(self, price: Price | None) -> None:
        if not isinstance(price, Price | None):
            raise TeamConfigError(f"price must be Price(input=..., output=...), not {price!r:.80}")
        self._price = price
        self._replies = 0

    async def execute(self, prompt: str) -> str:
        """Answer one prompt in a fresh conversation. Raises `FatalError` if no retry can help."""
        if sniffio.current_async_library() != "asyncio":
            raise FatalError(f"{type(self).__name__} works on asyncio only; run the team there")
        for pause in OUTAGE_PAUSES_SECONDS:
            with suppress(_ModelOutage):
                return await self._execute_once(prompt)
            replies = self._replies
            await anyio.sleep(pause)
        try:
            return await self._execute_once(prompt)
        except _ModelOutage as error:
            if not error.may_be_the_request or self._replies == replies:
                raise
            # The model answers other requests, and a fatal error would also end every resume.
            raise LLMError("the agent's model has a server error on this request") from error

    def _count_reply(self) -> None:
        self._replies += 1

    async def _execute_once(self, prompt: str) -> str:
        calls = ModelCalls(self._price, self._count_reply)
        try:
            return calls.checked_answer(
                _as_text(await _in_asyncio_task(self._run_agent(prompt, calls)))
            )
        except BaseException as error:
            calls.report_nothing_spent()
            if not isinstance(error, Exception):
                raise
            fatal = self._fatal_error_in(error) or calls.exhausted
            for cause in () if fatal else _causes(error):
                if isinstance(cause, TaskBlocked):
                    raise TaskBlocked(redact(str(cause), keys_in_environment())) from None
            if (safe := redact(said := describe(fatal or error), keys_in_environment())) != said:
                raise (FatalError if fatal else TeamRunnerError)(safe) from None
            if fatal:
                raise fatal from (fatal.__cause__ if fatal in _causes(error) else error)
            raise
        finally:
            calls.closed = True

    @abstractmethod
    async def _run_agent(self, prompt: str, calls: ModelCalls) -> object:
        """Run the agent, and return its output."""

    @abstractmethod
    def _fatal_error_for(self, error: BaseException) -> FatalError | None:
        """Translate an error of the framework that must end the run. Others give `None`."""

    def _fatal_error_in(self, error: Exception) -> FatalError | None:
        # Frameworks wrap what a tool or a hook raises.
        ours = (cause for cause in _causes(error) if isinstance(cause, FatalError))
        if fatal := next(ours, None):
            return fatal
        # A group is the failures of a model and its fallbacks, and one of them may recover.
        found = [self._fatal_error_for(leaf) for leaf in leaves(error)]
        if not all(found):
            return None
        return next((each for each in found if isinstance(each, _ModelOutage)), found[0])


def refused(kind: Kind) -> FatalError | None:
    """Return the error for a refusal that no retry can fix. A provider's own may quote the key."""
    advice = _FATAL_REFUSALS.get(kind)
    return FatalLLMError(f"the agent's model {advice}") if advice else None


def outage(error: BaseException) -> FatalError:
    """Return the error for an outage, with nothing of the provider's but its status."""
    status = _status(error)
    cause = f"HTTP {status}" if status else type(error).__name__
    ours = _ModelOutage(f"the agent's model is down, overloaded or out of reach ({cause})")
    ours.may_be_the_request = status is not None and read_error(None, status).kind is Kind.TRANSIENT
    return ours


def provider_failure(error: BaseException) -> FatalError | None:
    """Translate an error of a provider's client that must end the run. Others give `None`."""
    if (status := _status(error)) is None:
        unreached = _NO_CONNECTION & {each.__name__ for each in type(error).__mro__}
        return outage(error) if unreached else None
    kind = read_error(getattr(error, "body", None), status).kind
    if kind is not Kind.OVERFLOW and (status in (408, 429) or status >= 500):
        return refused(kind) or outage(error)
    return refused(kind)


def _status(error: BaseException) -> int | None:
    holders = error, getattr(error, "response", None)
    found = (getattr(holder, "status_code", None) for holder in holders)
    return next((status for status in found if isinstance(status, int)), None)


def checked_options(
    options: Mapping[str, Any], run: Callable[..., Any], reserved: Mapping[str, str]
) -> dict[str, Any]:
    """Refuse options that `run` does not take, and `reserved` ones, with the reason given there."""
    parameters = inspect.signature(run).parameters.values()
    known = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    for name in options:
        if name in reserved:
            raise TeamConfigError(f"leave out {name}=: {reserved[name]}")
        if name not in known:
            raise TypeError(unknown("option", name, sorted({"price", *known} - reserved.keys())))
    return dict(options)


async def _in_asyncio_task(work: Coroutine[Any, Any, T]) -> T:
    """Run it so that it is cancelled once. An anyio scope would cancel its clean-up too."""
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        with anyio.CancelScope(shield=True):
            while task.cancel():
                await asyncio.wait([task], timeout=_GRACE_SECONDS)
        with suppress(asyncio.CancelledError):
            task.exception()  # Or asyncio logs that nobody asked for it.
        raise
    return task.result()


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield each error of a group, and its chain of causes."""
    for leaf in leaves(error):
        cause: BaseException | None = leaf
        for _ in range(_MAX_CAUSES):
            if cause is None:
                break
            yield cause
            cause = cause.__cause__


def _as_text(output: object) -> str:
    if output is None or isinstance(output, str):
        return output or ""
    try:
        return to_json(output).decode()
    except PydanticSerializationError as error:
        raise TeamRunnerError(f"the agent's output is neither text nor JSON: {error}") from None
