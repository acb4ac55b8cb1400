"""Reading runs while any process may be writing them. The functions block."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Self

import anyio

from teamrunner.core.events import Event, RunEnded
from teamrunner.core.result import TeamRunResult, result_of
from teamrunner.core.state import RunState
from teamrunner.core.text import quote
from teamrunner.store import rows
from teamrunner.store.database import Database
from teamrunner.store.locks import busy
from teamrunner.store.protocol import RunInfo, RunStatus, UnknownRunError, unknown_run

# A follower's pause grows while its run is quiet, as it may be for days, awaiting a person.
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 0.5
_EVENTS_PER_READ = 1_000
# As `runner.inner` names them: the start of the outer run's id, and a digest.
_INNER_ID = re.compile(r"(.{1,100})\.[0-9a-f]{16}")


def runs(database: Database) -> list[RunInfo]:
    if not database.exists():
        return []
    with database.reading() as connection:
        before = rows.heads(connection)
    owned = database.locks.owned(id_ for id_, head in before.items() if not head.stop_reason)
    # A run that ends just before its lock is looked at must not pass for interrupted.
    with database.reading() as connection:
        summaries = rows.summaries(connection)
    found = []
    for run_id, (summary, head) in summaries.items():
        status: RunStatus = "ended"
        if head.stop_reason is None:
            status = "running" if run_id in owned or head != before.get(run_id) else "interrupted"
        found.append(
            RunInfo(
                run_id=run_id,
                status=status,
                goal=summary["goal"],
                team=summary["team"],
                started_at=summary["started_at"],
                updated_at=head.updated_at,
                stop_reason=head.stop_reason,
                metadata=summary["metadata"],
            )
        )
    return sorted(found, key=lambda run: run.started_at, reverse=True)


def with_inner_runs(database: Database, run_ids: Sequence[str]) -> tuple[str, ...]:
    """Add the runs that teams made as members of these, at any depth.

    Such a run is named after the outer one, and its goal, a prompt, holds the outer goal whole.
    """
    stored = {run.run_id: run for run in runs(database)}
    by_stem = defaultdict(list)
    for run in stored.values():
        if named := _INNER_ID.fullmatch(run.run_id):
            by_stem[named[1]].append(run)
    found, waiting = dict.fromkeys(run_ids), [stored[id_] for id_ in run_ids if id_ in stored]
    while waiting:
        outer = waiting.pop()
        for run in by_stem[outer.run_id[:100]]:
            if run.run_id not in found and outer.goal != run.goal and outer.goal in run.goal:
                found[run.run_id] = None
                waiting.append(run)
    return tuple(found)


def load(database: Database, run_id: str) -> tuple[list[Event], int]:
    """Return a run's events and the number of their batches: none, if there is no such run."""
    if not database.exists():
        return [], 0
    with database.reading() as connection:
        found = rows.find(connection, run_id)
        bodies = list(rows.batches(connection, run_id, found[1])) if found else []
    return [event for body in bodies for event in rows.events_of(body)], len(bodies)


def events(database: Database, run_id: str) -> list[Event]:
    stored, _ = load(database, run_id)
    if not stored and not database.locks.owned([run_id]):
        raise no_such_run(database, run_id)
    return stored


def result(database: Database, run_id: str) -> TeamRunResult:
    was_owned = database.locks.owned([run_id])
    stored, _ = load(database, run_id)
    ended = stored and isinstance(stored[-1], RunEnded)
    if not ended and (was_owned or database.locks.owned([run_id])):
        raise busy(run_id)
    if not stored:
        raise no_such_run(database, run_id)
    return result_of(RunState.fold(stored))


def no_such_run(database: Database, run_id: str) -> UnknownRunError:
    if database.exists():
        return unknown_run(run_id)
    return UnknownRunError(f"no run {quote(run_id)}: there is no journal at {database.shown}")


class Follower:
    """A run's events as they are stored. It holds nothing open between them."""

    def __init__(self, database: Callable[[], Database], run_id: str, after: int) -> None:
        self._database = database
        self._run_id = run_id
        self._after = after
        self._ready: deque[Event] = deque()
        self._summary: bytes | None = None
        self._batches = 0
        self._over = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        await anyio.lowlevel.checkpoint()
        pause = _FIRST_PAUSE_SECONDS
        while not self._ready:
            if self._over:
                raise StopAsyncIteration
            # The place moves only here, so a cancelled read loses nothing.
            found, self._summary, batches, self._over = await anyio.to_thread.run_sync(self._read)
            idle, self._batches = batches == self._batches, batches
            self._ready += (event for event in found if event.seq > self._after)
            if idle and not self._over:
                await anyio.sleep(pause)
                pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
        return self._ready.popleft()

    def _read(self) -> tuple[list[Event], bytes | None, int, bool]:
        """Return more events, the run's summary, the batches read so far, and if that is all."""
        database, run_id, batches = self._database(), self._run_id, self._batches
        summary = None
        found: list[Event] = []
        with database.explaining("read"):
            # The lock comes first: whatever an owner stores, it stores before it lets go.
            over = not database.locks.owned([run_id])
            if database.exists():
                with database.reading() as connection:
                    summary, head = rows.find(connection, run_id) or (None, None)
                    if head and self._summary in (None, summary):
                        for body in rows.batches(connection, run_id, head, batches):
                            batches += 1
                            found += rows.events_of(body)
                            if len(found) >= _EVENTS_PER_READ:
                                over = False
                                break
            if self._summary not in (None, summary):
                raise UnknownRunError(f"run {quote(run_id)} was deleted while it was followed")
            if summary is None and over:
                raise no_such_run(database, run_id)
        return found, summary, batches, over
