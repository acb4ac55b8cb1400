"""What a runner needs of a store, and what a store offers to whoever reads it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

from teamrunner.core.errors import FatalError, TeamRunnerError
from teamrunner.core.events import Event, StopReason
from teamrunner.core.result import TeamRunResult

RunStatus = Literal["running", "interrupted", "ended"]


class StoreError(FatalError):
    """A store cannot be read or written: it is full, damaged, too new or not a journal."""


class RunBusyError(TeamRunnerError):
    """The run has an owner, in this process or another."""


class UnknownRunError(TeamRunnerError):
    """The store holds no run with that id."""


@dataclass(frozen=True, slots=True)
class RunInfo:
    """A stored run. Times are those of its first and last events, in seconds since the epoch.

    Attributes:
        status: `ended` if its last event is `run_ended`; else `running` if it has an owner;
            else `interrupted`.
        stop_reason: `None` unless it has ended.
    """

    run_id: str
    status: RunStatus
    goal: str
    team: str
    started_at: float
    updated_at: float
    stop_reason: StopReason | None
    metadata: dict[str, Any]


class Journal(Protocol):
    """One run's events, in the hands of its owner."""

    @property
    def stored(self) -> list[Event]:
        """What the run had stored when this owner took it: nothing, if it is new."""

    def append(self, events: Sequence[Event]) -> None:
        """Store the events as they are now, all or none, soon. It never blocks or raises.

        A run's first event is `run_started`. Text deltas are left out.
        """

    async def flush(self) -> None:
        """Return once all that was appended is durable. With nothing pending it does not yield.

        Raises `StoreError` once any write has failed. Nothing appended later is stored.
        """


@runtime_checkable
class RunStore(Protocol):
    """Keeps runs. Any method may raise `StoreError`, and a reader `UnknownRunError`."""

    def own(self, run_id: str) -> AbstractAsyncContextManager[Journal]:
        """Become the run's only writer, or raise `RunBusyError`.

        Leaving the block flushes, even if cancelled, and then frees the run. It raises
        `StoreError` for a failed write, unless `flush` has done so or the block is raising.
        """

    async def runs(self) -> list[RunInfo]:
        """Return every run, the latest to start first."""

    async def result(self, run_id: str) -> TeamRunResult:
        """Return a run's result, or its work so far. Raises `RunBusyError` while it runs."""

    async def events(self, run_id: str) -> list[Event]:
        """Return the events that a run has stored so far."""

    def follow(self, run_id: str, after: int = 0) -> AsyncIterator[Event]:
        """Yield the events whose `seq` is above `after`, for as long as the run has an owner."""

    async def delete(self, run_id: str) -> None:
        """Remove a run. Raises `RunBusyError` while it has an owner."""
