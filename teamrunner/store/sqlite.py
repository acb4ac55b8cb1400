"""`SQLiteStore`, which keeps runs in one file.

Each read opens a connection of its own, in a thread. One `Writer` commits for all the store's runs.
Scans, look-ups and other writes have a few threads each, so that none waits behind another kind.
"""

import os
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, closing
from functools import partial
from itertools import islice
from pathlib import Path
from sqlite3 import Connection
from typing import Literal, TypeVar

import anyio

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.events import Event
from teamrunner.core.inbox import Message
from teamrunner.core.text import clean, quote
from teamrunner.store import database as db
from teamrunner.store import migration
from teamrunner.store.blobs import BlobStore
from teamrunner.store.database import Database, Refusal
from teamrunner.store.following import EventPage
from teamrunner.store.journal import Batch, BatchJournal, Writer, run_to_completion
from teamrunner.store.listing import Head, RunInfo, RunQuery, info_of
from teamrunner.store.protocol import (
    InboxMessage,
    Journal,
    Store,
    StoreError,
    UnknownRunError,
    busy,
    checked_id,
    limiter_of,
    unknown_run,
)
from teamrunner.workspace.saving import file_path

T = TypeVar("T")

_EVENTS_PER_PAGE = 1_000
_RUNS_PER_STATEMENT = 500
# The allocator keeps what a thread has freed, and each busy spell has a new writer's thread. That
# seldom reads a page twice, so SQLite's 2 MB would be kept many times over for nothing.
_WRITER_CACHE_KIB = 256


class SQLiteStore(Store):
    """Keeps runs in a file on a local disk, which any number of processes may share.

    The first run creates the file and its folders; reading creates nothing. There is nothing to
    close. Every method raises `StoreError` for a file that is not a journal, is damaged or is of a
    newer format. Each `delete` rewrites the file, so give many runs to one call. That needs room
    for two more copies of the file, holds up other writes, and gives up after 20 seconds.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if path == ":memory:":
            raise TeamConfigError('a store needs the path of a file, not ":memory:"')
        self._database = Database(file_path("a store", path).absolute())
        self._mutex = threading.Lock()
        self._writer: Writer | None = None
        self._file: tuple[int, int] | None = None
        self._owners: Counter[Writer] = Counter()
        self._journals: dict[str, BatchJournal] = {}

    @property
    def path(self) -> Path:
        """The journal's file, as an absolute path."""
        return self._database.shown

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self.path)!r})"

    @asynccontextmanager
    async def take(self, run_id: str, parent: str | None = None) -> AsyncIterator[Journal]:
        """Become the run's only owner. Leaving raises a failed write that no `flush` has."""
        held, journal = ExitStack(), BatchJournal(checked_id(run_id), parent)
        try:
            await run_to_completion(partial(self._take, held, journal))
            try:
                yield journal
            finally:
                journal.hurry()
        finally:
            await run_to_completion(held.close)
        if not journal.reported:
            journal.raise_error()

    async def read(self, run_id: str, cursor: int = 0) -> EventPage:
        # Each new run reads itself once it is taken, which is not worth a connection.
        if (journal := self._journals.get(run_id := checked_id(run_id))) and journal.is_empty:
            return EventPage(owned=True)
        return await _in_thread(self._database, "scan", self._read, run_id, cursor)

    async def find(self, query: RunQuery) -> list[RunInfo]:
        return await _in_thread(self._database, "scan", self._find, query)

    async def changed(self, cursors: Mapping[str, int]) -> Collection[str]:
        return await _in_thread(self._database, "look up", self._changed, cursors)

    async def remove(self, run_ids: Collection[str]) -> None:
        await run_to_completion(partial(self._remove, run_ids))

    async def add_message(self, run_id: str, message: Message, key: str | None) -> bool:
        return await _in_thread(self._database, "write", self._add_message, run_id, message, key)

    async def unread(self, run_id: str, after: int = 0) -> list[InboxMessage]:
        return await _in_thread(self._database, "look up", self._unread, checked_id(run_id), after)

    def blobs(self, run_id: str) -> BlobStore:
        return _Blobs(self._database, checked_id(run_id))

    async def read_account(self, name: str) -> tuple[int, bytes] | None:
        return await _look_up(self._database, db.read_account, clean(name))

    async def write_account(self, name: str, data: bytes, version: int) -> bool:
        return await _write(self._database, db.write_account, clean(name), data, version)

    def local_files(self) -> list[Path]:
        return self._database.files()

    # The rest blocks, and runs in threads.

    def _take(self, held: ExitStack, journal: BatchJournal) -> None:
        database, run_id = self._database, journal.run_id
        with database.explaining("open"):
            with self._mutex:
                # Runs that still write to a journal that was removed must not doom new ones.
                if self._writer is None or self._file != database.identity():
                    # Before any migration, so that an older version's run is busy like any other.
                    if database.exists() and database.locks.owned([run_id]):
                        raise busy(run_id)
                    backend = _Backend(database)
                    self._writer, self._file = Writer(backend), backend.file
                writer = self._writer
                self._owners[writer] += 1
            held.callback(self._leave, writer)
            held.push(database.locks.own(run_id))
            # First, so that the writer tells it of any message that the count below misses.
            writer.journals[run_id] = journal
            held.callback(writer.journals.pop, run_id)
            with database.reading() as connection:
                run = db.find_run(connection, run_id)
                posted = db.message_count(connection, run_id) if run else 0
        journal.begin(writer, run.head if run else Head(), posted)
        self._journals[run_id] = journal
        held.callback(self._journals.pop, run_id, None)
        held.callback(journal.close)
        # Each retry on a disk that is still full would pay for the same answers, and lose them.
        if run:
            journal.refusal = database.lack_of_room()

    def _leave(self, writer: Writer) -> None:
        with self._mutex:
            self._owners[writer] -= 1
            if not self._owners[writer]:
                del self._owners[writer]
                if self._writer is writer:
                    self._writer = None
                writer.stop()
                writer.join()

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

    def _changed(self, cursors: Mapping[str, int]) -> set[str]:
        quiet = set()
        owned = self._database.locks.owned(cursors)
        with self._database.reading() as connection:
            for some in _chunks(iter(owned), _RUNS_PER_STATEMENT):
                heads = db.read_heads(connection, *some)
                quiet |= {id_ for id_ in some if heads.get(id_, Head()).batches == cursors[id_]}
        return cursors.keys() - quiet

    def _find(self, query: RunQuery) -> list[RunInfo]:
        if not self._database.exists():
            return []
        with self._database.reading() as connection:
            if query.run_id is not None:
                return query.select(self._infos(connection, query.run_id))
            # The index has no checksums, so a whole listing does without it.
            if query == RunQuery() or migration.is_due(connection):
                return query.select(self._infos(connection))
            found: list[RunInfo] = []
            size = min(query.limit or _RUNS_PER_STATEMENT, _RUNS_PER_STATEMENT)
            for some in _chunks(self._candidates(connection, query), size):
                found += query.select(self._infos(connection, *some))
                if query.limit and len(found) >= query.limit:
                    break
            return found[: query.limit]

    def _candidates(self, connection: Connection, query: RunQuery) -> Iterator[str]:
        """To test a lock costs much less than to read a run's rows."""
        for some in _chunks(db.candidates(connection, query), _RUNS_PER_STATEMENT):
            unended = [id_ for id_, unended in some if unended and query.status]
            owned = self._database.locks.owned(unended)
            yield from (id_ for id_, _ in some if (id_ in owned) == (query.status == "running"))

    def _infos(self, connection: Connection, *only: str) -> Iterator[RunInfo]:
        runs = db.read_runs(connection, *only)
        unended = {id_ for id_, run in runs.items() if run.head.stop_reason is None}
        owned = self._database.locks.owned(unended)
        if free := unended - owned:
            # A run that ends just before its lock is looked at must not pass for interrupted.
            with self._database.reading() as later:
                heads = db.read_heads(later, *only)
            owned |= {id_ for id_ in free if heads.get(id_) != runs[id_].head}
        has_inbox = not migration.is_due(connection)
        for run_id, (summary, head) in runs.items():
            summary["parent"] = migration.parent_of(connection, run_id, summary)
            answer = cancel = 0
            if has_inbox and not head.is_over:
                answer, cancel = db.last_answer_and_cancel(connection, run_id)
            answered, cancelled = answer > head.acknowledged, cancel > head.acknowledged
            yield info_of(
                run_id, summary, head, owned=run_id in owned, answered=answered, cancelled=cancelled
            )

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

    def _unread(self, run_id: str, after: int) -> list[InboxMessage]:
        with self._reading(run_id) as connection:
            read = _require_run(connection, run_id).head.acknowledged
            if migration.is_due(connection):
                return []
            return list(db.read_messages(connection, run_id, max(read, after)))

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
        await _write(self._database, db.write_blob, self._run_id, key, data)

    async def get(self, key: str) -> bytes:
        if (data := await _look_up(self._database, db.read_blob, self._run_id, key)) is None:
            raise KeyError(f"run {quote(self._run_id)} has no blob {key}")
        return data


class _Backend:
    """A writer's connection to the file that had the journal's name when it was opened."""

    def __init__(self, database: Database) -> None:
        self._database = database
        with ExitStack() as on_failure:
            self._connection = on_failure.enter_context(closing(_connect(database)))
            self._connection.execute(f"PRAGMA cache_size = -{_WRITER_CACHE_KIB}")
            self._last_message = db.last_message_id(self._connection)
            self.file, self._log = database.identity(), database.identity("-wal")
            on_failure.pop_all()

    def write(self, batches: Sequence[Batch]) -> None:
        """SQLite still commits to files that have lost their names, where nobody can read."""
        identity = self._database.identity
        # A log that another process has folded in and removed must get no more pages.
        if identity("-wal") == self._log:
            db.write_batches(self._connection, batches)
            if (identity(), identity("-wal")) == (self.file, self._log):
                return
        raise Refusal(
            "or its -wal file was removed or replaced while in use; "
            "keep the journal where no agent or clean-up reaches it"
        )

    def poll(self, journals: dict[str, BatchJournal]) -> None:
        for id_, name, number in db.messages_since(self._connection, self._last_message):
            self._last_message = id_
            if journal := journals.get(name.decode()):
                journal.heard_of(number)

    def close(self) -> None:
        self._connection.close()

    async def message(self, run_id: str, number: int) -> InboxMessage:
        def read() -> InboxMessage:
            with self._database.reading() as connection:
                return db.read_message(connection, run_id, number)

        return await _in_thread(self._database, "look up", read)

    def explain(self, verb: str, error: Exception) -> StoreError:
        explained = self._database.explain(verb, error)
        explained.__cause__ = error
        return explained


def _chunks(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while some := list(islice(items, size)):
        yield some


async def _in_thread(
    database: Database,
    purpose: Literal["scan", "look up", "write"],
    function: Callable[..., T],
    *args: object,
) -> T:
    def run() -> T:
        with database.explaining("write" if purpose == "write" else "read"):
            return function(*args)

    return await anyio.to_thread.run_sync(run, limiter=limiter_of(database, purpose))


async def _look_up(database: Database, read: Callable[..., T], *args: object) -> T | None:
    """Read from a table that a missing file, or one of format 1, does not have."""

    def run() -> T | None:
        if not database.exists():
            return None
        with database.reading() as connection:
            return None if migration.is_due(connection) else read(connection, *args)

    return await _in_thread(database, "look up", run)


async def _write(database: Database, write: Callable[..., T], *args: object) -> T:
    def run() -> T:
        with closing(_connect(database)) as connection:
            return write(connection, *args)

    return await _in_thread(database, "write", run)
