"""What a runner needs of a store, and what a store offers to whoever reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from teamrunner.core.errors import FatalError, TeamRunnerError
from teamrunner.core.events import Event, StopReason
from teamrunner.core.text import quote

RunStatus = Literal["running", "interrupted", "ended"]
# After a journal's path, these give every file that it may have.
FILE_ENDINGS = ("", "-wal", "-shm", "-lock", "-new", "-journal")


class StoreError(FatalError):
    """A store cannot be read or written: it is full, damaged, too new or not a journal."""


class RunBusyError(TeamRunnerError):
    """The run has an owner, in this process or another."""


class UnknownRunError(TeamRunnerError):
    """The store holds no run with that id. The message names no other run."""


def unknown_run(run_id: str) -> UnknownRunError:
    # No suggestion: in a service the other runs are other tenants'.
    return UnknownRunError(f"no run {quote(run_id)} in the journal")


@dataclass(frozen=True, slots=True, kw_only=True)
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
