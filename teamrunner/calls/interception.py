"""Hooks around runs, calls, models and tools, on which tracing, recording and replay are built."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, TypeVar

from teamrunner.calls.call import ActiveCall, Decide
from teamrunner.core.events import Event, GuidanceGiven, StopReason
from teamrunner.core.inbox import Message
from teamrunner.core.questions import Answer, Question
from teamrunner.core.stages import CallRequest
from teamrunner.core.state import RunState

T = TypeVar("T")
Link = TypeVar("Link")
# Calls the next interceptor, or the real thing.
Proceed = Callable[[], Awaitable[T]]
# What a session is to read of the run's guidance, and how much of it there is.
News = tuple[list[GuidanceGiven], int]


class DrivenRun(Protocol):
    """The driver, as an interceptor sees it."""

    state: RunState
    journaled: bool

    @property
    def in_flight(self) -> Collection[CallRequest]: ...

    def stop(self, reason: StopReason, error: str | None = None) -> None: ...

    async def caught_up(self) -> None: ...

    def receive(self, message: Message, number: int = 0) -> bool: ...


class RunInterceptor:
    """Follows one run."""

    def began(self, run: DrivenRun) -> None:
        """The run is set up. One that cannot be, or that has a stored result, never begins."""

    def skip(self, request: CallRequest) -> Event | None:
        """Return the event to end this call with at once, or `None` to have the call made."""
        return None

    async def job(self, call: ActiveCall, proceed: Proceed[object]) -> object:
        """Go around a call, inside its time-out. It gives a reply, or the engine's event."""
        return await proceed()

    def ended(self, request: CallRequest, event: Event) -> None:
        """The scheduler hears next that this call, begun or not, has ended with this event."""

    def heard(self, events: Sequence[Event]) -> None:
        """The scheduler has taken a step."""


class Interceptor:
    """Sees all that starts in the context where it is installed, nested runs included.

    `Any` stands for types of the layers above: `LLMClient`, `LLMRequest` and `LLMResponse` for a
    model, and `ToolCall`, `ToolSchema` (`None` if there is no such tool) and `ToolResult`.
    """

    # Of two at one depth only the later applies. The deeper one is nearer to the real thing.
    depth = 0
    # Whether it answers every model call itself, so that no client needs a key or a server.
    offline = False

    def keep_secret(self, keys: Collection[str]) -> None:
        """A session or a client has these keys, which must not be passed on."""

    def run(
        self, team: str, run_id: str, goal: str | None
    ) -> AbstractContextManager[RunInterceptor]:
        """Go around a run, from before it is set up. A resumed run is given no goal."""
        return nullcontext(RunInterceptor())

    async def executor(self, call: ActiveCall, proceed: Proceed[str]) -> str:
        """Go around a user's executor. What a built-in one does passes the other hooks."""
        return await proceed()

    async def model_due(self, client: Any, request: Any) -> None:
        """A session is about to reserve this call. To wait here holds none of the budget."""

    async def model(self, client: Any, complete: Any, request: Any) -> Any:
        """`complete` proceeds, with this request or another."""
        return await complete(request)

    async def tool(self, tool_call: Any, schema: Any, proceed: Proceed[Any]) -> Any:
        return await proceed()

    async def question(
        self,
        call: ActiveCall,
        question: Question,
        decide: Decide | None,
        proceed: Callable[[Decide | None], Awaitable[Answer]],
    ) -> Answer:
        """`proceed` puts the question, to this approver or another."""
        return await proceed(decide)

    async def note(self, call: ActiveCall, note: GuidanceGiven, proceed: Proceed[None]) -> None:
        await proceed()

    async def guidance(self, start: int, proceed: Proceed[News]) -> News:
        """A session looks for guidance, from this place in the run's."""
        return await proceed()


INTERCEPTORS: ContextVar[tuple[Interceptor, ...]] = ContextVar("teamrunner.intercept", default=())


@contextmanager
def installed(interceptor: Interceptor) -> Iterator[None]:
    before = INTERCEPTORS.get()
    by_depth = {each.depth: each for each in (*before, interceptor)}
    INTERCEPTORS.set(tuple(by_depth[depth] for depth in sorted(by_depth)))
    try:
        yield
    finally:
        # Not a reset, which fails if a fixture ends in another context than it began in.
        INTERCEPTORS.set(before)


def through(
    links: Sequence[Link], hook: Callable[[Link, Proceed[T]], Awaitable[T]], proceed: Proceed[T]
) -> Awaitable[T]:
    """Call `hook` on each link, the first outermost, and `proceed` inside the last."""
    for link in reversed(links):
        proceed = partial(hook, link, proceed)
    return proceed()


def offline() -> bool:
    return any(interceptor.offline for interceptor in INTERCEPTORS.get())


def keep_secret(keys: Collection[str]) -> None:
    for interceptor in INTERCEPTORS.get():
        interceptor.keep_secret(keys)
