"""What a store says of a run without reading its events, and which runs a listing asks for."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, get_args

from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.events import (
    Event,
    QuestionAnswered,
    RunEnded,
    RunResumed,
    RunStarted,
    RunStopping,
    StopReason,
)
from teamrunner.core.inbox import Message
from teamrunner.core.limits import check_count
from teamrunner.core.text import clean, quote

RunStatus = Literal["running", "waiting", "interrupted", "ended"]
MAX_FILTER_KEYS = 20


class Head(NamedTuple):
    """A run's latest stored state. `cancelled`: it has read a cancel, and not resumed since."""

    batches: int = 0
    updated_at: float = 0.0
    stop_reason: StopReason | None = None
    acknowledged: int = 0
    interrupted: bool = False
    cancelled: bool = False

    def after(self, events: Sequence[Event], batches: int, acknowledge: int = 0) -> "Head":
        _, time, reason, acknowledged, interrupted, cancelled = self
        for event in events:
            time, reason, interrupted = event.time, None, False
            if type(event) is RunEnded:
                reason, interrupted, cancelled = event.stop_reason, event.interrupted, False
            elif type(event) is RunStopping:
                cancelled = event.reason == "cancelled" and not event.interrupted
            elif type(event) is RunResumed:
                cancelled = False
        return Head(batches, time, reason, max(acknowledged, acknowledge), interrupted, cancelled)

    @property
    def is_over(self) -> bool:
        """Whether the run has ended so that no message changes its status."""
        return self.stop_reason not in (None, "waiting") and not self.interrupted

    def status(
        self, *, owned: bool, answered: bool, cancelled: bool
    ) -> tuple[RunStatus, StopReason | None]:
        """Say how the run stands, given whether an answer or a cancel is unread."""
        if self.is_over:
            return "ended", self.stop_reason
        if owned and self.stop_reason is None:
            return "running", None
        if cancelled or self.cancelled:
            return "ended", "cancelled"
        if self.stop_reason is None or self.interrupted or answered:
            return "interrupted", None
        return "waiting", "waiting"


# `Head.status` for a run with no owner, for a database to index. `last_answer` and `last_cancel`
# are the numbers of the latest such messages.
STATUS_SQL = """(CASE
    WHEN cancelled OR last_cancel > acknowledged THEN 'ended'
    WHEN stop_reason IS NULL OR interrupted THEN 'interrupted'
    WHEN stop_reason <> 'waiting' THEN 'ended'
    WHEN last_answer > acknowledged THEN 'interrupted'
    ELSE 'waiting' END)"""


@dataclass(frozen=True, slots=True, kw_only=True)
class RunInfo:
    """A stored run. Times are those of its first and last events, in seconds since the epoch.

    Attributes:
        status: `running`; `waiting` for an answer; `interrupted`, if a resume would move it on,
            since its owner died or shut down, or its answer has come; or `ended`.
        stop_reason: `None` while it is running or interrupted.
        parent: The run in the same store that made this one, through a team that is its member.
    """

    run_id: str
    status: RunStatus
    goal: str
    team: str
    started_at: float
    updated_at: float
    stop_reason: StopReason | None
    metadata: dict[str, Any]
    parent: str | None = None

    @property
    def cursor(self) -> str:
        """What `Store.runs` takes as `after`. It is safe in a URL, and outlasts the run."""
        return f"{self.started_at!r}_{self.run_id.encode().hex()}"

    @classmethod
    def of(
        cls,
        run_id: str,
        events: Sequence[Event],
        unread: Iterable[Message],
        *,
        owned: bool,
        parent: str | None,
    ) -> "RunInfo":
        """Describe a run by its stored events and the messages that it has not acknowledged."""
        head, summary = Head().after(events, 1), summary_of(events[0], parent)
        kinds = set(map(type, unread))
        answered, cancelled = QuestionAnswered in kinds, RunStopping in kinds
        return info_of(run_id, summary, head, owned=owned, answered=answered, cancelled=cancelled)


def summary_of(first: Event, parent: str | None) -> dict[str, Any]:
    """Return the fields of a `RunInfo` that never change."""
    if not isinstance(first, RunStarted):
        raise ValueError(f"a run's first event must be run_started, not {first.type}")
    fields = {"goal": first.goal, "team": first.team, "metadata": first.metadata}
    return {"started_at": first.time, **fields, "parent": parent}


def info_of(run_id: str, summary: Mapping[str, Any], head: Head, **facts: bool) -> RunInfo:
    status, stop_reason = head.status(**facts)
    return RunInfo(
        run_id=run_id,
        status=status,
        goal=summary["goal"],
        team=summary["team"],
        started_at=summary["started_at"],
        updated_at=head.updated_at,
        stop_reason=stop_reason,
        metadata=summary["metadata"],
        parent=summary["parent"],
    )


def labels_of(metadata: Mapping[str, Any], parent: str | None) -> list[bytes]:
    """Return what a run is indexed by: a digest of its parent, and of each item of its metadata."""
    items = [*metadata.items(), *([] if parent is None else [parent])]
    return [hashlib.sha256(json.dumps(i, sort_keys=True).encode()).digest()[:16] for i in items]


@dataclass(frozen=True, slots=True, kw_only=True)
class RunQuery:
    """The runs that a listing asks for. A field that is `None` asks for any.

    Runs are in falling order of `(started_at, run_id)`, and `after` is such a pair.
    """

    run_id: str | None = None
    status: RunStatus | None = None
    metadata: Mapping[str, Any] | None = None
    parent: str | None = None
    after: tuple[float, str] | None = None
    limit: int | None = None

    @property
    def labels(self) -> list[bytes]:
        return labels_of(self.metadata or {}, self.parent)

    def select(self, runs: Iterable[RunInfo]) -> list[RunInfo]:
        """Return those of the runs that are asked for, in order."""
        labels = set(self.labels)
        found = [
            run
            for run in runs
            if self.run_id in (None, run.run_id)
            and self.status in (None, run.status)
            and (self.after is None or (run.started_at, run.run_id) < self.after)
            and (not labels or labels <= set(labels_of(run.metadata, run.parent)))
        ]
        found.sort(key=lambda run: (run.started_at, run.run_id), reverse=True)
        return found[: self.limit]

    @classmethod
    def checked(cls, status: Any, metadata: Any, parent: Any, limit: Any, after: Any) -> Self:
        """Make a query of a caller's arguments, or raise `TeamConfigError`."""
        if status is not None and status not in get_args(RunStatus):
            raise TeamConfigError(unknown("status", str(status), get_args(RunStatus)))
        if limit is not None:
            check_count("limit", limit)
        return cls(
            status=status,
            metadata=None if metadata is None else _checked_filter(metadata),
            parent=parent,
            after=None if after is None else _place_of(after),
            limit=limit,
        )


def _checked_filter(metadata: object) -> dict[str, Any]:
    if not isinstance(metadata, Mapping):
        raise TeamConfigError(f"metadata must be a dict, not {type(metadata).__name__}")
    if len(metadata) > MAX_FILTER_KEYS:
        raise TeamConfigError(f"runs can be filtered by at most {MAX_FILTER_KEYS} keys of metadata")
    try:
        # As a run's own metadata was before it was stored.
        text = clean(json.dumps(dict(metadata), ensure_ascii=False, allow_nan=False))
        return dict(json.loads(text))
    except (TypeError, ValueError, RecursionError) as error:
        raise TeamConfigError(f"metadata must be JSON ({error})") from None


def _place_of(cursor: object) -> tuple[float, str]:
    try:
        time, name = str(cursor).split("_")
        if math.isfinite(float(time)):
            return float(time), bytes.fromhex(name).decode()
    except ValueError:
        pass
    shown = quote(cursor) if isinstance(cursor, str) else type(cursor).__name__
    raise TeamConfigError(f"after must be the cursor of a listed run, not {shown}")
