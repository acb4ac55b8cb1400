"""`SQLiteStore`, which keeps runs in one file.

Each read opens a connection of its own, in a thread. Writes are grouped: each run's journal queues
batches, and one writer thread commits those of all the store's runs together.
"""

import asyncio
import os
import sqlite3
import threading
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
    suppress,
)
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from sqlite3 import Connection
from typing import TypeVar, get_args

import anyio
import sniffio
from pydantic import TypeAdapter
from pydantic_core import to_json

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.events import Event, RunEnded, RunStarted, TextDelta
from teamrunner.core.inbox import Message
from teamrunner.core.text import clean, quote
from teamrunner.store import database as db
from teamrunner.store import migration
from teamrunner.store.blobs import BlobStore
from teamrunner.store.database import Database, Head, Refusal
from teamrunner.store.protocol import (
    EventPage,
    InboxMessage,
    Journal,
    RunInfo,
    RunStatus,
    Store,
    StoreError,
    UnknownRunError,
    busy,
    checked_id,
    unknown_run,
)
from teamrunner.workspace.saving import file_path

T = TypeVar("T")
_CallSoon = Callable[..., object]

_EVENTS_PER_PAGE = 1_000
# How long events that nobody waits for may gather before they are committed.
_LINGER_SECONDS = 0.02
_FULL_BATCH_BYTES = 2**20
_INBOX_POLL_SECONDS = 0.2


class SQLiteStore(Store):
    """Keeps runs in a file on a local disk, which any number of processes may share.

    The first run creates the file and its folders; reading creates nothing. There is nothing to
    close. Every method raises `StoreError` for a file that is not a journal, is damaged or is of a
    newer format. Each `delete` rewrites the file, so give many runs to one call.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if path == ":memory:":
            raise TeamConfigError('a store needs the path of a file, not ":memory:"')
        self._database = Database(file_path("a store", path).absolute())
        self._mutex = threading.Lock()
        self._writer: _Writer | None = None
        self._owners: Counter[_Writer] = Counter()
        self._journals: dict[str, _SQLiteJournal] = {}

    @property
    def path(self) -> Path:
        """The journal's file, as an absolute path."""
        return self._database.shown

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self.path)!r})"

    @asynccontextmanager
    async def take(self, run_id: str, parent: str | None = None) -> AsyncIterator[Journal]:
        """Become the run's only owner. Leaving raises a failed write that no `flush` has."""
        held = ExitStack()
        try:
            opening = partial(self._take, held, checked_id(run_id), parent, _call_soon_here())
            journal = await _run_to_completion(opening)
            try:
                yield journal
            finally:
                journal.hurry()
        finally:
            await _run_to_completion(held.close)
        if not journal.reported:
            await journal.flush()

    async def read(self, run_id: str, cursor: int = 0) -> EventPage:
        # Each new run reads itself once it is taken, which is not worth a connection.
        if (journal := self._journals.get(run_id := checked_id(run_id))) and journal.is_empty:
            return EventPage(owned=True)
        return await _in_thread(self._database, "read", self._read, run_id, cursor)

    async def runs(self) -> list[RunInfo]:
        """Return every run, the latest to start first. It reads none of their events."""
        return await _in_thread(self._database, "read", self._runs)

    async def remove(self, run_ids: Collection[str]) -> None:
        await _run_to_completion(partial(self._remove, run_ids))

    async def add_message(self, run_id: str, message: Message, key: str | None) -> bool:
        return await _in_thread(self._database, "write", self._add_message, run_id, message, key)

    async def unread(self, run_id: str) -> list[InboxMessage]:
        return await _in_thread(self._database, "read", self._unread, checked_id(run_id))

    def blobs(self, run_id: str) -> BlobStore:
        return _Blobs(self._database, checked_id(run_id))

    async def read_account(self, name: str) -> tuple[int, bytes] | None:
        return await _in_thread(self._database, "read", self._read_account, clean(name))

    async def write_account(self, name: str, data: bytes, version: int) -> bool:
        def write() -> bool:
            with closing(_connect(self._database)) as connection:
                return db.write_account(connection, clean(name), data, version)

        return await _in_thread(self._database, "write", write)

    def local_files(self) -> list[Path]:
        return self._database.files()

    # The rest blocks, and runs in threads.

    def _take(
        self, held: ExitStack, run_id: str, parent: str | None, call_soon: _CallSoon
    ) -> "_SQLiteJournal":
        database = self._database
        with database.explaining("open"):
            with self._mutex:
                # Runs that still write to a journal that was removed must not doom new ones.
                if self._writer is None or self._writer.file != database.identity():
                    # Before any migration, so that an older version's run is busy like any other.
                    if database.exists() and database.locks.owned([run_id]):
                        raise busy(run_id)
                    self._writer = _Writer(database, _connect(database))
                writer = self._writer
                self._owners[writer] += 1
            held.callback(self._leave, writer)
            held.push(database.locks.own(run_id))
            with database.reading() as connection:
                run = db.find_run(connection, run_id)
        journal = _SQLiteJournal(writer, run_id, parent, run.head if run else Head(), call_soon)
        self._journals[run_id] = journal
        held.callback(self._journals.pop, run_id, None)
        held.callback(journal.close)
        # Each retry on a disk that is still full would pay for the same answers, and lose them.
        if run:
            journal.refusal = database.lack_of_room()
        return journal

    def _leave(self, writer: "_Writer") -> None:
        with self._mutex:
            self._owners[writer] -= 1
            if not self._owners[writer]:
                del self._owners[writer]
                if self._writer is writer:
                    self._writer = None
                writer.close()

    def _read(self, run_id: str, cursor: int) -> EventPage:
        """The cursor counts batches."""
        owned = bool(self._database.locks.owned([run_id]))
        with self._reading(run_id) as connection:
            if not (run := db.find_run(connection, run_id)):
                return EventPage(owned=owned)
            head, started_at = run.head, run.summary["started_at"]
            if old := migration.read_old_run(connection, run_id, head, cursor):
                return EventPage(old, head.batches, started_at, owned)
            events: list[Event] = []
            for lines in db.read_batches(connection, run_id, head, cursor):
                events += db.parse_events(lines)
                cursor += 1
                if len(events) >= _EVENTS_PER_PAGE:
                    break
        return EventPage(events, cursor, started_at, owned, more=cursor < head.batches)

    def _runs(self) -> list[RunInfo]:
        if not self._database.exists():
            return []
        with self._database.reading() as connection:
            before = db.read_heads(connection)
        owned = self._database.locks.owned(id_ for id_ in before if not before[id_].stop_reason)
        found = []
        # A run that ends just before its lock is looked at must not pass for interrupted.
        with self._database.reading() as connection:
            for run_id, (summary, head) in db.read_runs(connection).items():
                status: RunStatus = "ended"
                if head.stop_reason is None:
                    running = run_id in owned or head != before.get(run_id)
                    status = "running" if running else "interrupted"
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
                        parent=migration.parent_of(connection, run_id, summary),
                    )
                )
        return sorted(found, key=lambda run: run.started_at, reverse=True)

    def _remove(self, run_ids: Collection[str]) -> None:
        database = self._database
        with database.explaining("write"), closing(_connect(database)) as connection:
            db.delete_runs(connection, run_ids, database.locks)
            database.erase(connection)

    def _add_message(self, run_id: str, message: Message, key: str | None) -> bool:
        # An unknown run must neither create the file nor migrate it.
        with self._reading(run_id) as connection:
            _require_run(connection, run_id)
        with closing(_connect(self._database)) as connection, db.transaction(connection):
            _require_run(connection, run_id)
            return db.write_message(connection, run_id, message, key)

    def _unread(self, run_id: str) -> list[InboxMessage]:
        with self._reading(run_id) as connection:
            read = _require_run(connection, run_id).head.acknowledged
            if migration.is_due(connection):
                return []
            return list(db.read_messages(connection, run_id, read))

    def _read_account(self, name: str) -> tuple[int, bytes] | None:
        if not self._database.exists():
            return None
        with self._database.reading() as connection:
            return None if migration.is_due(connection) else db.read_account(connection, name)

    def _reading(self, run_id: str) -> AbstractContextManager[Connection]:
        if not self._database.exists():
            raise UnknownRunError(f"no run {quote(run_id)}: there is no journal at {self.path}")
        return self._database.reading()


def _require_run(connection: Connection, run_id: str) -> db.StoredRun:
    if not (run := db.find_run(connection, run_id)):
        raise unknown_run(run_id)
    return run


def _connect(database: Database) -> Connection:
    """Return a connection that may write, once the file is there, sound and migrated."""
    database.create()
    database.check_pages()
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(closing(database.writing()))
        migration.migrate(database, connection)
        on_failure.pop_all()
    return connection


class _Blobs:
    """One run's rows of `blobs`."""

    def __init__(self, database: Database, run_id: str) -> None:
        self._database = database
        self._run_id = run_id

    async def put(self, key: str, data: bytes) -> None:
        await _in_thread(self._database, "write", self._put, key, data)

    async def get(self, key: str) -> bytes:
        if (data := await _in_thread(self._database, "read", self._get, key)) is None:
            raise KeyError(f"run {quote(self._run_id)} has no blob {key}")
        return data

    def _put(self, key: str, data: bytes) -> None:
        with closing(_connect(self._database)) as connection:
            db.write_blob(connection, self._run_id, key, data)

    def _get(self, key: str) -> bytes | None:
        if not self._database.exists():
            return None
        with self._database.reading() as connection:
            if migration.is_due(connection):
                return None
            return db.read_blob(connection, self._run_id, key)


class _SQLiteJournal:
    """The `Journal` of a `SQLiteStore`: it turns events into batches for the writer."""

    def __init__(
        self, writer: "_Writer", run_id: str, parent: str | None, head: Head, call_soon: _CallSoon
    ) -> None:
        self.run_id = run_id
        self.call_soon = call_soon
        # Why nothing may be added. It is no fault for an owner that only reads.
        self.refusal: Refusal | None = None
        self.error: Exception | None = None
        self.lost_a_batch = self.reported = False
        self._writer = writer
        self._parent = parent
        self._serialisers = _serialisers()
        self._last = _QueuedBatch(run_id, head, None, [], self, taken=True, settled=True)
        self._received = head.acknowledged
        self._closed = False

    @property
    def is_empty(self) -> bool:
        return not self._last.head.batches

    def append(self, events: Sequence[Event], acknowledge: int = 0) -> None:
        kept = [event for event in events if type(event) is not TextDelta]
        if not (kept or acknowledge) or self.error:
            return
        number, updated_at, stop_reason, acknowledged = self._last.head
        try:
            if self.refusal:
                raise self.refusal
            # A value of the wrong type could be written, but not read back.
            lines = [self._serialisers[type(event)](event, warnings="error") for event in kept]
            summary = None if number else self._summary_of(kept[0])
        except Exception as error:
            self.error = error
            return
        if kept:
            last = kept[-1]
            updated_at = last.time
            stop_reason = last.stop_reason if isinstance(last, RunEnded) else None
        with self._writer.mutex:
            if self._closed:
                self.error = StoreError(f"run {quote(self.run_id)} is no longer owned")
                return
            batch = self._last
            if batch.taken or batch.size > _FULL_BATCH_BYTES:
                number += 1
                self._last = batch = _QueuedBatch(self.run_id, batch.head, summary, [], self)
                self._writer.put(batch)
            batch.lines += lines
            batch.size += sum(map(len, lines))
            batch.head = Head(number, updated_at, stop_reason, max(acknowledged, acknowledge))

    async def flush(self) -> None:
        # With nothing pending this must not yield: the runner flushes before every call.
        if committed := self.hurry():
            await committed.wait()
        if self.error:
            self.reported = True
            raise self._writer.database.explain("write", self.error) from self.error

    async def receive(self) -> InboxMessage:
        def read_next() -> InboxMessage | None:
            with self._writer.database.reading() as connection:
                return next(db.read_messages(connection, self.run_id, self._received), None)

        while True:
            if self.error:
                await self.flush()
            # Listening comes first, so that a message which the read just misses ends the wait.
            with self._writer.listening(self) as posted:
                if message := await _in_thread(self._writer.database, "read", read_next):
                    self._received = message.number
                    return message
                await posted.wait()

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

    def close(self) -> None:
        """Take no more events, and block until those taken are stored or lost."""
        with self._writer.mutex:
            self._closed = True
            self._writer.settled.wait_for(lambda: self._last.settled)

    def _summary_of(self, first: Event) -> bytes:
        if not isinstance(first, RunStarted):
            raise ValueError(f"a run's first event must be run_started, not {first.type}")
        fields = {"goal": first.goal, "team": first.team, "metadata": first.metadata}
        return to_json({"started_at": first.time, **fields, "parent": self._parent})


@cache
def _serialisers() -> dict[type, Callable[..., bytes]]:
    """For each kind of event, what writes the JSON of `to_json` without searching the union."""
    return {kind: TypeAdapter(kind).serializer.to_json for kind in get_args(Event)}


@dataclass(slots=True)
class _QueuedBatch(db.Batch):
    """A batch grows until the writer has `taken` it, and is `settled` once it is stored or lost."""

    journal: _SQLiteJournal
    size: int = 0
    taken: bool = False
    settled: bool = False
    awaited: anyio.Event | None = None


class _Writer:
    """The thread that commits for all of a store's runs, and watches their inboxes.

    `mutex` guards the queue, its batches and the listeners.
    """

    def __init__(self, database: Database, connection: Connection) -> None:
        self.database = database
        self.file, self._log = database.identity(), database.identity("-wal")
        self.mutex = threading.Lock()
        self.settled = threading.Condition(self.mutex)
        self._work = threading.Condition(self.mutex)
        self._queue: list[_QueuedBatch] = []
        self._urgent = self._closing = False
        self._listeners: dict[anyio.Event, _SQLiteJournal] = {}
        self._latest_message, self._next_poll = 0, 0.0
        self._connection = connection
        self._thread = threading.Thread(target=self._run, name="teamrunner-journal", daemon=True)
        self._thread.start()

    def put(self, batch: _QueuedBatch) -> None:
        if not self._queue:
            self._work.notify()
        self._queue.append(batch)

    def hurry(self, batch: _QueuedBatch) -> None:
        if not (batch.taken or self._urgent):
            self._urgent = True
            self._work.notify()

    @contextmanager
    def listening(self, journal: _SQLiteJournal) -> Iterator[anyio.Event]:
        """Give what is set when the run may have a new message, or has failed."""
        with self.mutex:
            self._listeners[posted := anyio.Event()] = journal
            self._work.notify()
        try:
            yield posted
        finally:
            with self.mutex:
                del self._listeners[posted]

    def close(self) -> None:
        """End the thread. All its journals are closed by now, so nothing is queued."""
        with self.mutex:
            self._closing = True
            self._work.notify()
        self._thread.join()

    def _run(self) -> None:
        with closing(self._connection):
            while not self._closing:
                if batches := self._next_batches():
                    self._commit(batches)
                if self._listeners and time.monotonic() >= self._next_poll:
                    self._poll_inboxes()

    def _next_batches(self) -> list[_QueuedBatch]:
        with self.mutex:
            if not (self._queue or self._closing):
                self._work.wait(_INBOX_POLL_SECONDS if self._listeners else None)
            if self._queue:
                self._work.wait_for(lambda: self._urgent, _LINGER_SECONDS)
            batches, self._queue, self._urgent = self._queue, [], False
            for batch in batches:
                batch.taken = True
        return batches

    def _commit(self, batches: list[_QueuedBatch]) -> None:
        # After a failed commit, a run's later batches would leave a gap.
        sound = [batch for batch in batches if not batch.journal.lost_a_batch]
        try:
            self._write(sound)
        except Exception as error:
            for batch in sound:
                batch.journal.lost_a_batch = True
                batch.journal.error = batch.journal.error or error
        with self.mutex:
            for batch in batches:
                batch.settled, batch.lines = True, []
            self.settled.notify_all()
        _wake([(batch.awaited, batch.journal) for batch in batches if batch.awaited])

    def _write(self, batches: list[_QueuedBatch]) -> None:
        """SQLite still commits to files that have lost their names, where nobody can read."""
        identity = self.database.identity
        # A log that another process has folded in and removed must get no more pages.
        if identity("-wal") == self._log:
            db.write_batches(self._connection, batches)
            if (identity(), identity("-wal")) == (self.file, self._log):
                return
        raise Refusal(
            "or its -wal file was removed or replaced while in use; "
            "keep the journal where no agent or clean-up reaches it"
        )

    def _poll_inboxes(self) -> None:
        """One query serves all listeners, each of which then reads its own inbox."""
        self._next_poll = time.monotonic() + _INBOX_POLL_SECONDS
        try:
            latest = db.latest_messages(self._connection, self._latest_message)
            self._latest_message = max(latest.values(), default=self._latest_message)
        except sqlite3.Error:
            # Each listener meets the error in its own read, and raises it.
            latest = None
        with self.mutex:
            listeners = list(self._listeners.items())
        _wake(
            (posted, journal)
            for posted, journal in listeners
            if latest is None or journal.error or journal.run_id.encode() in latest
        )


def _wake(waiting: Iterable[tuple[anyio.Event, _SQLiteJournal]]) -> None:
    """Set the events from the writer's thread, with one call to each event loop."""
    by_loop = defaultdict(list)
    for event, journal in waiting:
        by_loop[journal.call_soon].append(event)
    for call_soon, events in by_loop.items():
        # A loop that has closed has nobody left to wake.
        with suppress(RuntimeError):
            call_soon(_set_all, events)


def _set_all(events: list[anyio.Event]) -> None:
    for event in events:
        event.set()


def _call_soon_here() -> _CallSoon:
    """Return what lets any thread schedule a function on this loop. anyio's way would wait."""
    if sniffio.current_async_library() == "asyncio":
        return asyncio.get_running_loop().call_soon_threadsafe
    from trio.lowlevel import current_trio_token

    return current_trio_token().run_sync_soon


async def _in_thread(database: Database, verb: str, function: Callable[..., T], *args: object) -> T:
    def run() -> T:
        with database.explaining(verb):
            return function(*args)

    return await anyio.to_thread.run_sync(run)


async def _run_to_completion(function: Callable[[], T]) -> T:
    """Run a function in a thread, and let no cancellation through until it has returned."""
    with anyio.CancelScope(shield=True):
        if sniffio.current_async_library() != "asyncio":
            return await anyio.to_thread.run_sync(function)
        # anyio's shield does not hold against `Task.cancel`.
        future = asyncio.get_running_loop().run_in_executor(None, function)
        cancelled = None
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled:
            raise cancelled from future.exception()
    return future.result()
