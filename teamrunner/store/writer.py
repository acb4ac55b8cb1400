"""Grouped commits: each run's journal queues batches, and one thread stores those of all runs."""

import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from sqlite3 import Connection

import anyio

from teamrunner.core.events import Event, RunEnded, TextDelta
from teamrunner.core.text import quote
from teamrunner.store import rows
from teamrunner.store.database import Database, Refusal
from teamrunner.store.protocol import StoreError
from teamrunner.store.threads import CallSoon

# How long events that nobody waits for may gather before they are committed.
_LINGER_SECONDS = 0.02
_FULL_BATCH_BYTES = 2**20


@dataclass(slots=True, kw_only=True)
class _Queued(rows.Batch):
    journal: "SQLiteJournal"
    size: int = 0
    taken: bool = False
    settled: bool = False
    awaited: anyio.Event | None = None


class Writer:
    """A connection and the thread that commits on it. `mutex` guards all that is queued."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.mutex = threading.Lock()
        self.settled = threading.Condition(self.mutex)
        self._work = threading.Condition(self.mutex)
        self._queue: list[_Queued] = []
        self._urgent = self._closing = False
        connection = database.writing()
        self.file, self._log = database.identity(), database.identity("-wal")
        self._thread = threading.Thread(
            target=self._run, args=[connection], name="teamrunner-journal", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        with self.mutex:
            self._closing = True
            self._work.notify()
        self._thread.join()

    def put(self, batch: _Queued) -> None:
        if not self._queue:
            self._work.notify()
        self._queue.append(batch)

    def hurry(self, batch: _Queued) -> None:
        if not (batch.taken or self._urgent):
            self._urgent = True
            self._work.notify()

    def _run(self, connection: Connection) -> None:
        with closing(connection):
            while batches := self._take():
                # After a failed commit, a run's later batches would leave a gap.
                sound = [batch for batch in batches if not batch.journal.lost_a_batch]
                try:
                    self._commit(connection, sound)
                except Exception as error:
                    for batch in sound:
                        batch.journal.lost_a_batch = True
                        batch.journal.fail(error)
                self._settle(batches)

    def _commit(self, connection: Connection, batches: list[_Queued]) -> None:
        """SQLite goes on committing to files that have lost their names, where nobody can read."""
        identity = self.database.identity
        # A log that another process has folded in and removed must get no more pages.
        if identity("-wal") == self._log:
            rows.write(connection, batches)
            if (identity(), identity("-wal")) == (self.file, self._log):
                return
        raise Refusal(
            "or its -wal file was removed or replaced while in use; "
            "keep the journal where no agent or clean-up reaches it"
        )

    def _take(self) -> list[_Queued]:
        with self.mutex:
            self._work.wait_for(lambda: self._queue or self._closing)
            self._work.wait_for(lambda: self._urgent or self._closing, _LINGER_SECONDS)
            batches, self._queue, self._urgent = self._queue, [], False
            for batch in batches:
                batch.taken = True
        return batches

    def _settle(self, batches: list[_Queued]) -> None:
        waiting: dict[CallSoon, list[anyio.Event]] = {}
        with self.mutex:
            for batch in batches:
                batch.settled, batch.lines = True, []
                if batch.awaited is not None:
                    waiting.setdefault(batch.journal.call_soon, []).append(batch.awaited)
            self.settled.notify_all()
        for call_soon, events in waiting.items():
            # A loop that has closed has nobody left to wake.
            with suppress(RuntimeError):
                call_soon(_set_all, events)


def _set_all(events: list[anyio.Event]) -> None:
    for event in events:
        event.set()


class SQLiteJournal:
    """The `Journal` of a `SQLiteStore`. `batches` is how many the run has already."""

    def __init__(
        self, writer: Writer, run_id: str, stored: list[Event], batches: int, call_soon: CallSoon
    ) -> None:
        self.stored = stored
        self.call_soon = call_soon
        self.lost_a_batch = False
        # Why nothing may be added. It is no fault for an owner that only reads.
        self.refusal: Refusal | None = None
        self._writer = writer
        self._run_id = run_id
        self._serialisers = rows.serialisers()
        self._last = _Queued(run_id, batches, journal=self, taken=True, settled=True)
        self._error: Exception | None = None
        self._reported = self._closed = False

    def append(self, events: Sequence[Event]) -> None:
        kept = [event for event in events if type(event) is not TextDelta]
        if kept and self.refusal:
            self.fail(self.refusal)
        if not kept or self._error:
            return
        try:
            # A value of the wrong type could be written, but not read back.
            lines = [self._serialisers[type(event)](event, warnings="error") for event in kept]
            summary = None if self._last.number else rows.summary_of(kept[0])
        except Exception as error:
            self.fail(error)
            return
        with self._writer.mutex:
            if self._closed:
                self.fail(StoreError(f"run {quote(self._run_id)} is no longer owned"))
                return
            batch, last = self._last, kept[-1]
            if batch.taken or batch.size > _FULL_BATCH_BYTES:
                self._last = batch = _Queued(self._run_id, batch.number + 1, summary, journal=self)
                self._writer.put(batch)
            batch.lines += lines
            batch.size += sum(map(len, lines))
            batch.updated_at = last.time
            batch.stop_reason = last.stop_reason if isinstance(last, RunEnded) else None

    async def flush(self) -> None:
        if awaited := self.hurry():
            await awaited.wait()
        if self._error:
            self._reported = True
            raise self._writer.database.explain("write", self._error) from self._error

    def hurry(self) -> anyio.Event | None:
        """Have what is pending committed now, and return what is set once that is over."""
        with self._writer.mutex:
            batch = self._last
            if batch.settled:
                return None
            if batch.awaited is None:
                batch.awaited = anyio.Event()
                self._writer.hurry(batch)
            return batch.awaited

    def fail(self, error: Exception) -> None:
        self._error = self._error or error

    def close(self) -> None:
        """Take no more events, and block until those taken are stored or lost."""
        with self._writer.mutex:
            self._closed = True
            self._writer.settled.wait_for(lambda: self._last.settled)

    async def report(self) -> None:
        """Raise the error that no `flush` has, if there is one."""
        if not self._reported:
            await self.flush()
