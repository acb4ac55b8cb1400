"""From journal format 1 to format 2. No other code knows format 1.

Format 1 has no ids on its events, no parents on its runs, and no inbox or blobs. `upgrade_events`
works out the ids, and does no I/O. `migrate` rewrites a file, and until then `read_old_run` and
`parent_of` give what it will hold.
"""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from sqlite3 import Connection
from typing import Any

from pydantic_core import from_json, to_json

from teamrunner.core.events import ENGINE, Event, parse_event
from teamrunner.core.plans import OUTPUT_ID
from teamrunner.core.stages import Purpose, call_id
from teamrunner.core.tasks import attempt_id
from teamrunner.store import database as db
from teamrunner.store.database import Database, Refusal
from teamrunner.store.listing import Head

# An event as JSON, so that a field which this version does not know is kept.
_Fields = dict[str, Any]

_PURPOSES = {
    "lead_asked": Purpose.PLAN,
    "approval_asked": Purpose.APPROVE,
    "task_started": Purpose.WORK,
    "checks_started": Purpose.CHECK,
    "review_started": Purpose.REVIEW,
    "landing_started": Purpose.LAND,
    "final_checks_started": Purpose.FINAL_CHECKS,
}
_DURING_A_CALL = {"usage", "text_delta", "tool_called", "tool_returned", "step_saved"}
_REPLIES = {"lead_failed", "plan_proposed", "planned", "output_written"}
_ENDING_A_CALL = {
    *(*_REPLIES, "plan_returned", "final_checks_ended", "call_cut"),
    *("task_submitted", "task_failed", "checks_passed", "review_failed"),
    *("task_approved", "task_rejected", "task_landed", "task_bounced"),
}
# An inner run was named by the start of the outer run's id, and a digest.
_INNER_ID = re.compile(r"(.{1,100})\.[0-9a-f]{16}")


def upgrade_events(lines: Iterable[str | bytes]) -> Iterator[Event]:
    """Turn all of a run's format-1 lines into current events. Raises `ValueError` for a bad one."""
    return map(parse_event, _upgrade_lines(lines))


def _upgrade_lines(lines: Iterable[str | bytes]) -> Iterator[bytes]:
    """Yield one line for each. Those that have ids already keep them."""
    calls = _Calls()
    # The lead's output was a call of its own. If it is unfinished, the output task resumes it.
    undecided: list[_Fields] = []
    try:
        for event in map(from_json, lines):
            calls.label(event)
            if undecided or event.get("purpose") == "output":
                undecided.append(event)
            else:
                yield to_json(event)
            if event["type"] in _REPLIES or event.get("purpose") == "plan":
                yield from map(to_json, undecided)
                undecided = []
            elif event["type"] == "task_posted" and event["member_id"] == ENGINE:
                yield from _as_output_task(undecided)
                undecided = []
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"not an event of format 1: {error!r}") from error
    yield from _as_output_task(undecided)


def _as_output_task(events: list[_Fields]) -> Iterator[bytes]:
    unfinished = events[0]["call"] if events else None
    for event in events:
        if event["call"] == unfinished:
            event["call"] = call_id(Purpose.WORK, attempt_id(OUTPUT_ID, 1), 0)
        yield to_json(event)


class _Calls:
    """Counts what the scheduler counts to name attempts and calls, as a run's events go by."""

    def __init__(self) -> None:
        # The event that began the call that each task is in, or on None the run as a whole.
        self._begun: dict[str | None, _Fields] = {}
        self._previous: _Fields = {}
        self._attempts: dict[str, int] = {}
        self._redos: set[str] = set()
        self._failed_reviews: Counter[str] = Counter()
        self._tasks = self._replies = 0

    def label(self, event: _Fields) -> None:
        """Give the event its `attempt_id` and `call`, unless it has them."""
        attempt, call = self._ids_of(event)
        event["attempt_id"] = event.get("attempt_id") or attempt
        event["call"] = event.get("call") or call
        self._count(event)
        self._previous = event

    def _ids_of(self, event: _Fields) -> tuple[str | None, str | None]:
        kind, task_id, member_id = event["type"], event["task_id"], event["member_id"]
        begun = self._begun.get(task_id)
        if kind in _PURPOSES:
            return self._new_call(event)
        if begun and kind in _ENDING_A_CALL:
            return begun["attempt_id"], begun["call"]
        if kind in ("task_approved", "task_rejected"):
            # With no reviewer, a verdict takes no call.
            return attempt_id(task_id, self._attempts[task_id]), None
        # Usage that came after its call's end has no task, and nothing says which call that was.
        inside = kind in _DURING_A_CALL or (kind == "warning" and begun is self._previous)
        if begun and inside and member_id == (begun["member_id"] or ENGINE):
            return begun["attempt_id"], begun["call"]
        return None, None

    def _new_call(self, event: _Fields) -> tuple[str | None, str]:
        purpose, task_id = _PURPOSES[event["type"]], event["task_id"]
        if event.get("purpose") == "output":
            return None, f"output-{self._replies + 1}"
        if task_id is None:
            repeat = self._tasks if purpose is Purpose.FINAL_CHECKS else self._replies
            return None, call_id(purpose, None, repeat)
        if purpose is Purpose.WORK:
            self._attempts[task_id] = event["attempt"]
        repeat = int(task_id in self._redos)
        if purpose is Purpose.REVIEW:
            repeat += 2 * self._failed_reviews[task_id]
        attempt = attempt_id(task_id, self._attempts[task_id])
        return attempt, call_id(purpose, attempt, repeat)

    def _count(self, event: _Fields) -> None:
        kind, task_id = event["type"], event["task_id"]
        if kind in _REPLIES and (kind != "output_written" or None in self._begun):
            self._replies += 1
        if kind in _PURPOSES:
            self._begun[task_id] = event
        elif kind in _ENDING_A_CALL:
            self._begun.pop(task_id, None)
        match kind:
            case "run_started":
                self._start(event)
            case "planned":
                self._tasks += len(event["tasks"])
            case "task_posted":
                self._tasks += event["member_id"] != ENGINE
            case "review_failed":
                self._failed_reviews[task_id] += 1
            case "task_bounced":
                self._redos.add(task_id)
            case "task_failed" | "task_rejected":
                self._redos.discard(task_id)

    def _start(self, event: _Fields) -> None:
        self._tasks = len(event["tasks"])
        for task in event["tasks"]:
            self._attempts[task["id"]] = task["attempts"]
            for attempt in task["history"]:
                attempt["id"] = attempt_id(task["id"], attempt["number"])


def is_due(connection: Connection) -> bool:
    """Whether the file is still of format 1."""
    return db.format_of(connection) == 1


def read_old_run(connection: Connection, run_id: str, head: Head, after: int) -> list[Event]:
    """Return the events of the batches above `after`, or none unless the run is of format 1.

    A run that was damaged when its file was migrated stays of format 1, and can still be repaired.
    """
    if after >= head.batches:
        return []
    query = "SELECT 1 FROM batches WHERE run_id = ? AND number = 1 AND format = 1"
    if not (is_due(connection) or connection.execute(query, (run_id,)).fetchone()):
        return []
    batches = _upgrade_batches(connection, run_id, head)
    return db.parse_events([line for number, lines in batches if number > after for line in lines])


def parent_of(connection: Connection, run_id: str, summary: dict[str, Any]) -> str | None:
    """Return a run's parent. Format 1 had none, but an inner run's goal holds the outer goal."""
    if "parent" in summary or not (named := _INNER_ID.fullmatch(run_id)):
        return summary.get("parent")
    stem, goal, outer = named[1], summary["goal"], {}
    names = stem, (stem if len(stem) < 100 else f"{stem}\U0010ffff")
    query = "SELECT run_id FROM runs WHERE run_id BETWEEN ? AND ?"
    for (name,) in connection.execute(query, names):
        with suppress(Refusal, UnicodeDecodeError):
            run = db.find_run(connection, name.decode())
            if run and run.summary["goal"] != goal and run.summary["goal"] in goal:
                outer[name.decode()] = len(run.summary["goal"])
    # The goals of all its ancestors are in it too, and they are shorter.
    return max(outer, key=outer.__getitem__, default=None)


def migrate(database: Database, connection: Connection) -> None:
    """Bring the file to the current format in one transaction, unless it is there."""
    if not is_due(connection):
        return
    with db.transaction(connection):
        # Another process may have done it while we waited.
        if not is_due(connection):
            return
        names = [name for (name,) in connection.execute("SELECT CAST(run_id AS BLOB) FROM runs")]
        run_ids = [(name or b"").decode(errors="replace") for name in names]
        _refuse_if_in_use(database, run_ids)
        # With one more column, the inserts of an older process that has the file open all fail.
        connection.execute("ALTER TABLE batches ADD COLUMN format INTEGER NOT NULL DEFAULT 1")
        db.create_tables(connection)
        for run_id in run_ids:
            connection.execute("SAVEPOINT run")
            try:
                _migrate_run(connection, run_id)
            except Refusal:
                connection.execute("ROLLBACK TO run")
            with suppress(Refusal):
                for run in db.read_runs(connection, run_id).values():
                    run.summary["parent"] = parent_of(connection, run_id, run.summary)
                    db.index_run(connection, run_id, run)
            connection.execute("RELEASE run")
        _refuse_if_in_use(database, run_ids)


def _refuse_if_in_use(database: Database, run_ids: list[str]) -> None:
    """This version takes no run before the migration, so any owner is of an older one."""
    if database.locks.any_owned() or database.locks.owned(run_ids):
        raise Refusal(
            "must be upgraded to a new format, but an older teamrunner has a run going on in it; "
            "wait for that run to end, or use another path"
        )


def _migrate_run(connection: Connection, run_id: str) -> None:
    if not (run := db.find_run(connection, run_id)):
        return
    change = "checksum = ?, body = CAST(? AS TEXT) WHERE run_id = ?"
    for number, lines in _upgrade_batches(connection, run_id, run.head):
        # A run that cannot be read is left as it is.
        db.parse_events(lines)
        body = b"\n".join(lines)
        row = db.checksum(run_id, number, body), body, run_id, number
        connection.execute(f"UPDATE batches SET format = 2, {change} AND number = ?", row)
    body = to_json(run.summary | {"parent": parent_of(connection, run_id, run.summary)})
    connection.execute(f"UPDATE runs SET {change}", (db.checksum(run_id, 0, body), body, run_id))


def _upgrade_batches(
    connection: Connection, run_id: str, head: Head
) -> Iterator[tuple[int, list[bytes]]]:
    """Yield each batch's number and upgraded lines. No event moves, so cursors stay good."""
    numbers: deque[int] = deque()

    def old_lines() -> Iterator[bytes]:
        for number, lines in enumerate(db.read_batches(connection, run_id, head), 1):
            numbers.extend([number] * len(lines))
            yield from lines

    try:
        for number, lines in groupby(_upgrade_lines(old_lines()), lambda _: numbers.popleft()):
            yield number, list(lines)
    except ValueError as error:
        raise db.unreadable_event() from error
