"""What the executors for other frameworks share: counting, stopping, and reading failures."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import sniffio
from pydantic_core import PydanticSerializationError, to_json

from teamrunner.calls.call import CURRENT
from teamrunner.core.budget import ONE_CALL
from teamrunner.core.errors import (
    BudgetExhausted,
    FatalError,
    LLMError,
    TeamConfigError,
    TeamRunnerError,
    describe,
    leaves,
    unknown,
)
from teamrunner.core.events import UsageReported
from teamrunner.core.usage import Usage
from teamrunner.llm.faults import Kind, refusal
from teamrunner.llm.prices import Price, Tariff, Tokens
from teamrunner.llm.protocol import FatalLLMError, OutageError, RefusalError
from teamrunner.llm.providers import keys_in_environment
from teamrunner.llm.wire.base import stop_of
from teamrunner.tools.redaction import redact

T = TypeVar("T")

# How long a framework may tidy up before it is cancelled again.
_GRACE_SECONDS = 2
# Before the agent is run again after an outage, which its own client has retried already.
OUTAGE_PAUSES_SECONDS: tuple[float, ...] = (5, 20)
_MAX_CAUSES = 16
_PAST_MENDING = {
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
    """An outage of the agent's own model, which no team or tool inside it has waited out."""

    # Whether it is an error, such as a 500, that one request can provoke.
    doubtful = False


class Tab:
    """The model calls of one `execute`, which any thread may add to."""

    def __init__(self, price: Price | None, on_reply: Callable[[], None]) -> None:
        self.call = CURRENT.get()
        self.context = self.call.context if self.call else None
        self.closed = False
        # Why the budget allows no more calls.
        self.exhausted: FatalError | None = None
        self._broken: list[tuple[str, Exception]] = []
        self._whole: set[str] = set()
        self._last_failure: Exception | None = None
        self._price = price
        self._on_reply = on_reply
        self._empty = True

    def check_room(self) -> None:
        """Raise, before a model call, if the budget is spent or nobody waits for the answer."""
        if self.closed:
            raise FatalError("the call is over")
        host = self.call and self.call._host
        if host and host.ledger and not (host.ledger.room - host.kept()).covers(ONE_CALL):
            self.exhausted = BudgetExhausted("the budget has no room for another model call")
        if self.exhausted:
            raise self.exhausted

    def replied(self, text: str, *finish_reasons: object) -> None:
        """Note a reply, with each word that the framework has for why it ended."""
        for reason in finish_reasons:
            stop = stop_of(word := str(reason).lower())
            if message := _UNFINISHED.get(stop) or _UNFINISHED.get(word):
                self.broke(text, (RefusalError if stop == "refusal" else LLMError)(message))
                return
        self._whole.add(text.strip())
        self._last_failure = None

    def broke(self, text: str, error: Exception) -> None:
        """Note what a failed model call left behind: part of a reply, or an error's message."""
        self._last_failure = error
        if text := text.strip():
            self._broken.append((text, error))

    def finished(self, answer: str) -> str:
        """Raise if the agent made an answer of a failure. One that it got over does not count."""
        if self.exhausted:
            raise self.exhausted
        if answer.strip() and answer.strip() in self._whole:
            return answer
        # A parser or a later node can make anything of half a reply.
        if self._last_failure:
            raise self._last_failure
        for text, error in self._broken:
            if answer.rstrip().endswith(text):
                raise error
        return answer

    def add(self, tokens: Tokens | None, cost: float | None, calls: int = 1) -> None:
        """Count model calls. `tokens` is `None` if nobody counted them."""
        if tokens is None:
            tokens, cost = Tokens(0, 0), None
        elif self._price:
            cost = Tariff.flat(self._price).cost(tokens) + (calls - 1) * self._price.per_call
        self._empty = False
        self._on_reply()
        if self.call:
            if cost is None and (ledger := self.call._host.ledger) and ledger.caps_cost:
                self.exhausted = FatalError(_UNPRICED)
            usage = Usage(tokens.input, tokens.output, tokens.cache_read, calls, cost)
            self.call._host.report(UsageReported(usage))

    def fail(self) -> None:
        # As for a session, a call that failed does not make the whole run's cost unknown.
        if self.call and self._empty:
            self.call._host.report(UsageReported(Usage()))


class Adapter(ABC):
    """An agent of another framework as an executor."""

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
                return await self._try(prompt)
            replies = self._replies
            await anyio.sleep(pause)
        try:
            return await self._try(prompt)
        except _ModelOutage as error:
            if not error.doubtful or self._replies == replies:
                raise
            # It answers other requests, and to end the run would end every resume too.
            raise LLMError("the agent's model has a server error on this request") from error

    def _count_reply(self) -> None:
        self._replies += 1

    async def _try(self, prompt: str) -> str:
        tab = Tab(self._price, self._count_reply)
        try:
            return tab.finished(_as_text(await _as_task(self._answer(prompt, tab))))
        except BaseException as error:
            tab.fail()
            if not isinstance(error, Exception):
                raise
            fatal = self._fatal(error) or tab.exhausted
            if (safe := redact(said := describe(fatal or error), keys_in_environment())) != said:
                raise (FatalError if fatal else TeamRunnerError)(safe) from None
            if fatal:
                raise fatal from (fatal.__cause__ if fatal in _causes(error) else error)
            raise
        finally:
            tab.closed = True

    @abstractmethod
    async def _answer(self, prompt: str, tab: Tab) -> object:
        """Run the agent, and return its output."""

    @abstractmethod
    def _past_mending(self, error: BaseException) -> FatalError | None:
        """Return the error that ends the run, if this one of the framework's calls for it."""

    def _fatal(self, error: Exception) -> FatalError | None:
        # Frameworks wrap what a tool or a hook raises.
        ours = (cause for cause in _causes(error) if isinstance(cause, FatalError))
        if fatal := next(ours, None):
            return fatal
        # A group is the failures of a model and its fallbacks, and one of them may recover.
        found = [self._past_mending(leaf) for leaf in leaves(error)]
        if not all(found):
            return None
        return next((each for each in found if isinstance(each, _ModelOutage)), found[0])


def refused(kind: Kind) -> FatalError | None:
    """Put a refusal into our own words, since a provider's may quote the key."""
    mend = _PAST_MENDING.get(kind)
    return FatalLLMError(f"the agent's model {mend}") if mend else None


def outage(error: BaseException) -> FatalError:
    """Put an outage into our own words too."""
    status = _status(error)
    cause = f"HTTP {status}" if status else type(error).__name__
    ours = _ModelOutage(f"the agent's model is down, overloaded or out of reach ({cause})")
    ours.doubtful = status is not None and refusal(None, status).kind is Kind.PASSING
    return ours


def provider_failure(error: BaseException) -> FatalError | None:
    """Return the error that ends the run, if this one of a provider's client calls for it."""
    if (status := _status(error)) is None:
        unreached = _NO_CONNECTION & {each.__name__ for each in type(error).__mro__}
        return outage(error) if unreached else None
    kind = refusal(getattr(error, "body", None), status).kind
    if kind is not Kind.OVERFLOW and (status in (408, 429) or status >= 500):
        return refused(kind) or outage(error)
    return refused(kind)


def _status(error: BaseException) -> int | None:
    holders = error, getattr(error, "response", None)
    found = (getattr(holder, "status_code", None) for holder in holders)
    return next((status for status in found if isinstance(status, int)), None)


def checked_options(
    options: Mapping[str, Any], run: Callable[..., Any], taken: Mapping[str, str]
) -> dict[str, Any]:
    """Refuse now what `run` would refuse in every attempt. `taken` gives the reason for each."""
    parameters = inspect.signature(run).parameters.values()
    known = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    for name in options:
        if name in taken:
            raise TeamConfigError(f"leave out {name}=: {taken[name]}")
        if name not in known:
            raise TypeError(unknown("option", name, sorted({"price", *known} - taken.keys())))
    return dict(options)


async def _as_task(work: Coroutine[Any, Any, T]) -> T:
    """Cancel as asyncio does, once. A scope cancels every await, those that tidy up included."""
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
