"""The call that the running executor or tool is serving."""

import hashlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

from teamrunner.core.budget import Amount, Ledger
from teamrunner.core.commands import CallRequest
from teamrunner.core.events import Activity, UsageReported
from teamrunner.core.limits import MAX_NUMBER
from teamrunner.core.roster import TeamRole
from teamrunner.core.tasks import TeamTask
from teamrunner.core.usage import Usage


class CallHost(Protocol):
    """The driver's side of one call."""

    # None if no budget applies.
    ledger: Ledger | None
    # Whether anybody reads text deltas.
    streams: bool
    # Whether saved steps outlive the process.
    journaled: bool

    @property
    def began(self) -> float:
        """When the run first started, which tells it from a deleted one of the same id."""

    async def save(self, step: object) -> None:
        """Make a step of this call durable. It is JSON, and comes back in `CallRequest.steps`."""

    def kept(self) -> Amount:
        """Return the part of the budget that this call must leave for others."""

    def report(self, activity: Activity) -> None:
        """Record something that happened in the call. Any thread may do so."""

    def stop_clock(self) -> None:
        """Stop counting towards the call's time-out, until the matching `start_clock`."""

    def start_clock(self) -> None: ...


class Call:
    """One call of one member's executor, as `current_call()` gives it. Only a run makes one.

    Attributes:
        run_id: The run that made the call.
        workspace: The folder to work in, if any. For a review or a check it is the attempt's.
        context: The object that the run was given as `context`.
    """

    __slots__ = ("_ask", "_files_kept", "_host", "_make_copy", "context", "run_id", "workspace")

    def __init__(
        self, run_id: str, ask: CallRequest, workspace: Path | None, context: Any, host: CallHost
    ) -> None:
        self.run_id = run_id
        self.workspace = workspace
        self.context = context
        self._ask = ask
        self._host = host
        # Whether a call that is resumed finds the files just as it left them.
        self._files_kept = False
        # Set while `workspace` is the user's own folder, which must then only be read.
        self._make_copy: Callable[[], Awaitable[Path]] | None = None

    @property
    def id(self) -> str:
        """What this call's events have as `call`. It is the same after a crash."""
        return self._ask.id

    @property
    def member_id(self) -> str:
        """The member that is called; `"(engine)"` in a check or in `approve_plan`."""
        return self._ask.member.id

    @property
    def role(self) -> TeamRole:
        """The member's role; `REVIEWER` for the engine."""
        return self._ask.member.role

    @property
    def task(self) -> TeamTask | None:
        """The task to do or to review; `None` while the lead plans."""
        return self._ask.task

    @property
    def attempt(self) -> int:
        """The task's attempt, from 1; for a plan, the lead's try at it."""
        return self._ask.attempt

    @property
    def output_schema(self) -> dict[str, Any] | None:
        """The JSON schema that the answer should fit, or `None` if text is wanted."""
        return self._ask.output_schema

    @property
    def key(self) -> str:
        """An idempotency key for side effects: 32 hex digits that name this call of this run."""
        ask = self._ask
        # The lead's tries start afresh after a crash, and `repeat` alone tells its calls apart.
        attempt = ask.attempt if ask.task else None
        place = (self.run_id, ask.purpose.value, ask.task and ask.task.id, attempt, ask.repeat)
        return hashlib.sha256(ascii(place).encode()).hexdigest()[:32]

    def report_usage(
        self,
        *,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cached_tokens: int = 0,
        cost_usd: float | None = None,
    ) -> None:
        """Add to what this call has spent. Raises `ValueError` for an amount that cannot be."""
        tokens = (input_tokens, output_tokens, cached_tokens)
        if not all(isinstance(count, int) and 0 <= count <= MAX_NUMBER for count in tokens):
            raise ValueError(f"token counts must be whole numbers from 0 up, not {tokens}")
        if cost_usd is not None and not 0 <= cost_usd <= MAX_NUMBER:
            raise ValueError(f"cost_usd must be an amount from 0 up, or None, not {cost_usd}")
        cost = None if cost_usd is None else float(cost_usd)
        self._host.report(UsageReported(Usage(*tokens, calls=0, cost_usd=cost)))

    def __repr__(self) -> str:
        task = self.task and self.task.id
        return f"<Call of {self.member_id!r}, task {task!r}, attempt {self.attempt}>"


CURRENT: ContextVar[Call | None] = ContextVar("teamrunner.call", default=None)


def current_call() -> Call:
    """Return the call being served. Raises `LookupError` outside an executor or a tool."""
    if (call := CURRENT.get()) is None:
        raise LookupError("current_call() works only inside an executor or tool that a run called")
    return call


def report(activity: Activity) -> None:
    """Add an event to the run that made the current call, if there is one."""
    if call := CURRENT.get():
        call._host.report(activity)


@contextmanager
def clock_stopped() -> Iterator[None]:
    """Keep a wait that is not the executor's fault from counting towards its time-out."""
    if (call := CURRENT.get()) is None:
        yield
        return
    call._host.stop_clock()
    try:
        yield
    finally:
        call._host.start_clock()
