"""A journal's SQLite file and its tables, as docs/journal-format.md describes them. It all blocks.

`Database` creates and opens the file, and refuses one that is not ours. The functions after it read
and write the rows, each of which is checked as it is read.
"""

import errno
import json
import os
import shutil
import sqlite3
import stat
import sys
import time
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from sqlite3 import Connection
from typing import Any, NamedTuple

from pydantic_core import to_json

from teamrunner.core.errors import describe
from teamrunner.core.events import Event, QuestionAnswered, RunStopping, parse_event
from teamrunner.core.inbox import Message
from teamrunner.core.text import quote
from teamrunner.store.journal import Batch
from teamrunner.store.listing import STATUS_SQL, Head, RunQuery, labels_of
from teamrunner.store.locks import Locks
from teamrunner.store.protocol import InboxMessage, StoreError

APPLICATION_ID = int.from_bytes(b"TmRn")
FORMAT_VERSION = 2
_BUSY_SECONDS = 60
# For each half of erasing. Other runs' writes wait meanwhile, and must not run out of patience.
ERASE_SECONDS = 20
_ERASE_PAUSE_SECONDS = 0.05
# To check every page of a larger file would hold up the start of a run.
_MAX_CHECKED_BYTES = 64 * 2**20
# Room for a few long answers, in the log and again in the file.
_LEAST_FREE_BYTES = 256 * 2**10
_CANNOT_WRITE = (
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR),
    *(sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN),
)
_LIMIT_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.EFBIG)
# A write that a size limit refused may have been undone, which leaves the file this far below it.
_LAST_WRITE_BYTES = 64 * 2**10
_SPARE_DESCRIPTORS = 32
# Python lets go of the GIL for each statement, and a busy event loop is slow to give it back.
_ROWS_PER_STATEMENT = 200
# Each number of rows makes another statement, and a cached one keeps a copy of its last values.
_CACHED_STATEMENTS = 16

_CHECKED_BODY = "checksum INTEGER NOT NULL, body TEXT NOT NULL"
_RUN_TABLES = {
    "runs": f"run_id TEXT PRIMARY KEY, {_CHECKED_BODY}",
    "heads": f"run_id TEXT PRIMARY KEY, {_CHECKED_BODY}",
    "batches": (
        f"run_id TEXT, number INTEGER, {_CHECKED_BODY}, format INTEGER NOT NULL, "
        "PRIMARY KEY (run_id, number)"
    ),
    "inbox": (
        f"id INTEGER PRIMARY KEY AUTOINCREMENT, run_id TEXT, number INTEGER, key TEXT, "
        f"{_CHECKED_BODY}, UNIQUE (run_id, number), UNIQUE (run_id, key)"
    ),
    "blobs": "run_id TEXT, key TEXT, data BLOB NOT NULL, PRIMARY KEY (run_id, key)",
    "listing": (
        "run_id TEXT PRIMARY KEY, started_at REAL, stop_reason TEXT, acknowledged INTEGER, "
        "interrupted INTEGER, cancelled INTEGER, last_answer INTEGER DEFAULT 0, "
        "last_cancel INTEGER DEFAULT 0"
    ),
    "labels": "label BLOB, started_at REAL, run_id TEXT",
}
TABLES = _RUN_TABLES | {
    "accounts": "name TEXT PRIMARY KEY, version INTEGER, checksum INTEGER, data BLOB NOT NULL"
}
_INDEXES = {
    "by_start": "listing (started_at, run_id)",
    "by_status": f"listing ({STATUS_SQL}, started_at, run_id)",
    "unended": "listing (started_at, run_id) WHERE stop_reason IS NULL",
    "by_label": "labels (label, started_at, run_id)",
    "labels_by_run": "labels (run_id)",
}
_LISTED = f"listing (started_at, {', '.join(Head._fields[2:])}, run_id)"
_MOST_COUNTED = 20_000


class Refusal(Exception):
    """What is wrong with the file, as the rest of a sentence that starts with its path."""


def damaged(what: str) -> Refusal:
    return Refusal(f"is damaged ({what}); restore it from a copy, or use another path")


def _not_erased(why: str) -> Refusal:
    return Refusal(
        f"no longer lists what was deleted, but may still hold its text: {why}; the next delete "
        "that succeeds erases it, and so does SQLite's VACUUM while nothing else has the file open"
    )


_NOT_A_JOURNAL = "is not a teamrunner journal; use another path"
_MAKE_ROOM, _THEN_RESUME = "; see that its disk has room", ", then resume the run"


def _lack_of_descriptors() -> str | None:
    """Try for several, since whatever failed has given its own back by now."""
    try:
        with ExitStack() as spare:
            for _ in range(_SPARE_DESCRIPTORS):
                spare.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            return "too many files are open; share one store among runs, or raise `ulimit -n`"
    return None


class Database:
    """The files of the journal at `path`, which messages name as it was given."""

    def __init__(self, path: Path) -> None:
        self.shown = path
        self._pages_checked = False

    @cached_property
    def _path(self) -> Path:
        # Every name of the file must lead to the same locks.
        return Path(os.path.realpath(self.shown))

    @cached_property
    def locks(self) -> Locks:
        return Locks(self._path)

    @contextmanager
    def explaining(self, verb: str) -> Iterator[None]:
        """Turn whatever goes wrong with the file into a `StoreError`."""
        try:
            yield
        except (Refusal, sqlite3.Error, OSError, UnicodeDecodeError) as error:
            raise self.explain(verb, error) from error

    def explain(self, verb: str, error: Exception) -> StoreError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_NOTADB:
            error = Refusal(_NOT_A_JOURNAL)
        # Our statements are fixed, so a plain error means that a table is not as it was made.
        elif code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR):
            error = damaged(str(error))
        elif code == sqlite3.SQLITE_CONSTRAINT:
            error = Refusal("has a second writer for this run; never remove its -lock file")
        elif isinstance(error, UnicodeDecodeError):
            error = damaged("a name in it is not text")
        if isinstance(error, Refusal):
            return StoreError(f"{self.shown} {error}")
        hint = ""
        # SQLite has the same words for a limit of the process as for a full or missing disk.
        limited = code in _CANNOT_WRITE or getattr(error, "errno", None) in _LIMIT_ERRNOS
        if limited and (limit := _lack_of_descriptors() or self._size_limit(_LAST_WRITE_BYTES)):
            hint = f"; {limit}" + (_THEN_RESUME if verb == "write" else "")
        elif code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            hint = _MAKE_ROOM + (_THEN_RESUME if verb == "write" else "")
        elif code == sqlite3.SQLITE_BUSY:
            hint = f"; another program has held it for {_BUSY_SECONDS} seconds"
        reason = str(error) if isinstance(error, sqlite3.Error | OSError) else describe(error)
        return StoreError(f"cannot {verb} the journal {self.shown}: {reason}{hint}")

    def files(self) -> list[Path]:
        """Return every file that the journal may have, the database first."""
        return [self._beside(end) for end in ("", "-wal", "-shm", "-lock", "-new", "-journal")]

    def exists(self) -> bool:
        """Whether there is anything to read. An empty file is as good as none."""
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return False
        if not stat.S_ISREG(status.st_mode):
            raise Refusal("is not a file; give the journal a file name, such as runs.db")
        return status.st_size > 0

    def identity(self, suffix: str = "") -> tuple[int, int] | None:
        """Say which file has the journal's name now or, with a suffix, that of a companion."""
        try:
            # Each commit asks three times, and a `Path` takes longer to make than this does.
            status = os.stat(f"{self._path}{suffix}")
        except (FileNotFoundError, NotADirectoryError):
            return None
        return (status.st_dev, status.st_ino) if suffix or status.st_size else None

    def lack_of_room(self) -> Refusal | None:
        """Say so if the disk is too full to count on storing an answer."""
        if limit := self._size_limit(_LEAST_FREE_BYTES):
            return Refusal(f"cannot grow: {limit}{_THEN_RESUME}")
        # Some file systems report nothing, or a size of 0.
        with suppress(OSError):
            disk = shutil.disk_usage(self._path.parent)
            if disk.total and disk.free < _LEAST_FREE_BYTES:
                return Refusal(f"has only {disk.free:,} bytes to grow by{_MAKE_ROOM}{_THEN_RESUME}")
        return None

    def _size_limit(self, room: int) -> str | None:
        """Name the process's limit on file sizes, if it leaves a file less than this much room."""
        if sys.platform == "win32":
            return None
        import resource

        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if limit == resource.RLIM_INFINITY or max(map(self._size, ("", "-wal"))) + room < limit:
            return None
        return f"this process may write no file of over {limit:,} bytes; raise `ulimit -f`"

    def create(self) -> None:
        """Make the journal unless it is there. It appears whole or not at all."""
        if self.exists():
            return
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with self.locks.creation(_BUSY_SECONDS):
            if self.exists():
                return
            # SQLite would replay the log of a deleted journal into the new one.
            for leftover in ("-wal", "-shm", "-new"):
                self._beside(leftover).unlink(missing_ok=True)
            draft = self._beside("-new")
            draft.touch(0o600)
            try:
                with closing(sqlite3.connect(draft, isolation_level=None)) as connection:
                    connection.execute("PRAGMA journal_mode = OFF")
                    with transaction(connection):
                        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                        create_tables(connection)
                    connection.execute("PRAGMA journal_mode = WAL")
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)

    def check_pages(self) -> None:
        """Raise `Refusal` if SQLite finds a bad page. Once it has found none, it looks no more."""
        if self._pages_checked:
            return
        with self.reading() as connection:
            if self._path.stat().st_size <= _MAX_CHECKED_BYTES:
                (finding,) = connection.execute("PRAGMA quick_check(1)").fetchone()
                if finding != b"ok":
                    raise damaged(finding.decode(errors="replace").splitlines()[-1])
        self._pages_checked = True

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Give one snapshot of the journal, and leave its file as it was."""
        # A connection that may write folds a log that it finds into the file, whoever's it is.
        # One that may not leaves behind the empty log that it makes if it finds none.
        logged = self._has("-wal") or self._has("-journal")
        try:
            connection = self._connect("ro" if logged else "rw")
        except sqlite3.OperationalError as error:
            if _lack_of_descriptors():
                raise
            if self._has("-wal") or logged or error.sqlite_errorcode & 0xFF not in _CANNOT_WRITE:
                raise
            # Even a reader makes the log's index. With no log, the file alone is the journal.
            connection = self._connect("ro&immutable=1")
        with closing(connection):
            connection.execute("BEGIN")
            yield connection

    def writing(self) -> Connection:
        """Connect to a journal that has been read without fault."""
        return self._connect("rw", "synchronous = FULL", "fullfsync = ON", "secure_delete = ON")

    def erase(self, connection: Connection) -> None:
        """Leave nothing of deleted rows in the file or its log, or raise `Refusal`."""
        deadline = time.monotonic() + ERASE_SECONDS
        try:
            # `secure_delete` misses the copies that a row left behind when it moved between pages.
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
            connection.execute("VACUUM")
            connection.set_progress_handler(None, 0)
            # In short tries, since writers are shut out while a checkpoint waits for readers.
            connection.execute(f"PRAGMA busy_timeout = {_ERASE_PAUSE_SECONDS * 1_000:.0f}")
            deadline = time.monotonic() + ERASE_SECONDS
            while connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                if time.monotonic() > deadline:
                    raise _not_erased("another program keeps reading the journal")
                time.sleep(_ERASE_PAUSE_SECONDS)
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_INTERRUPT:
                raise _not_erased(f"to rewrite it takes over {ERASE_SECONDS} seconds") from error
            raise _not_erased(self._size_limit(_LAST_WRITE_BYTES) or str(error)) from error

    def _connect(self, mode: str, *pragmas: str) -> Connection:
        connection = sqlite3.connect(
            f"{self._path.as_uri()}?mode={mode}",
            uri=True,
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=_CACHED_STATEMENTS,
        )
        try:
            connection.text_factory = bytes
            if connection.execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
                raise Refusal(_NOT_A_JOURNAL)
            if (version := format_of(connection)) > FORMAT_VERSION:
                raise Refusal(
                    f"is a journal of format {version}, and this teamrunner reads format "
                    f"{FORMAT_VERSION}; upgrade teamrunner"
                )
            if version < 1:
                raise damaged(f"its format is {version}")
            for pragma in pragmas:
                connection.execute(f"PRAGMA {pragma}")
        except BaseException:
            connection.close()
            raise
        return connection

    def _has(self, suffix: str) -> bool:
        return self._size(suffix) > 0

    def _size(self, suffix: str) -> int:
        try:
            return self._beside(suffix).stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return 0

    def _beside(self, suffix: str) -> Path:
        return Path(f"{self._path}{suffix}")


def format_of(connection: Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def create_tables(connection: Connection) -> None:
    """Add the tables that the file lacks, and mark it as of the current format."""
    for name, columns in TABLES.items():
        connection.execute(f"CREATE TABLE IF NOT EXISTS {name} ({columns})")
    for name, columns in _INDEXES.items():
        connection.execute(f"CREATE INDEX IF NOT EXISTS {name} ON {columns}")
    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


@contextmanager
def transaction(connection: Connection) -> Iterator[None]:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


class StoredRun(NamedTuple):
    """A run's rows of `runs` and `heads`."""

    summary: dict[str, Any]
    head: Head


def write_batches(connection: Connection, batches: Sequence[Batch]) -> None:
    """Store the batches in one transaction."""
    runs, heads, rows, labels = [], {}, [], []
    listed: dict[str, tuple[object, ...]] = {}
    for batch in batches:
        run_id, number = batch.journal.run_id, batch.head.batches
        if summary := batch.summary:
            runs.append((run_id, checksum(run_id, 0, summary.body), summary.body))
            labels += [(label, summary.started_at, run_id) for label in summary.labels]
        # Most batches leave the run's status as it was.
        if summary or batch.head[2:] != batch.before[2:]:
            started_at = summary.started_at if summary else listed.get(run_id, (0,))[0]
            listed[run_id] = started_at, *batch.head[2:], run_id
        head, body = to_json(batch.head._asdict()), b"\n".join(batch.lines)
        heads[run_id] = run_id, checksum(run_id, 0, head), head
        rows.append((run_id, number, FORMAT_VERSION, checksum(run_id, number, body), body))
    with transaction(connection):
        _insert(connection, "runs", runs)
        _insert(connection, "batches (run_id, number, format, checksum, body)", rows)
        _insert(connection, "heads", list(heads.values()), "checksum", "body")
        _insert(connection, "labels", labels)
        _insert(connection, _LISTED, list(listed.values()), *Head._fields[2:])


def index_run(connection: Connection, run_id: str, run: StoredRun) -> None:
    """List a run that was stored without `listing` and `labels`."""
    started_at = run.summary["started_at"]
    labels = labels_of(run.summary["metadata"], run.summary["parent"])
    _insert(connection, "labels", [(label, started_at, run_id) for label in labels])
    _insert(connection, _LISTED, [(started_at, *run.head[2:], run_id)])


def candidates(connection: Connection, query: RunQuery) -> Iterator[tuple[str, bool]]:
    """Yield in order each run that matches but for its owner, and whether it is still to end."""
    conditions: list[tuple[str, Sequence[object]]] = []
    if query.status == "running":
        conditions.append(("listing.stop_reason IS NULL", ()))
    elif query.status:
        conditions.append((f"{STATUS_SQL} = ?", [query.status]))

    def count(table: str, condition: str, values: Sequence[object]) -> int:
        rows = f"SELECT 1 FROM {table} WHERE {condition} LIMIT {_MOST_COUNTED}"
        return int(connection.execute(f"SELECT count(*) FROM ({rows})", values).fetchone()[0])

    # SQLite does not know which filter leaves the fewest runs, and so should lead.
    sizes = {label: count("labels", "label = ?", [label]) for label in query.labels}
    labels, source, lead = sorted(sizes, key=sizes.__getitem__), "listing", "listing"
    if labels and not (conditions and count("listing", *conditions[0]) < sizes[labels[0]]):
        source, lead = "labels CROSS JOIN listing USING (run_id)", "labels"
        conditions.append(("labels.label = ?", [labels.pop(0)]))
    place = f"({lead}.started_at, {lead}.run_id)"
    has = f"EXISTS (SELECT 1 FROM labels AS l WHERE (label, started_at, run_id) = (?, {place[1:]})"
    conditions += [(has, [label]) for label in labels]
    if query.after:
        conditions.append((f"{place} < (?, ?)", query.after))
    statement = (
        f"SELECT CAST(listing.run_id AS BLOB), stop_reason IS NULL FROM {source} "
        f"WHERE {' AND '.join(text for text, _ in conditions) or 1} "
        f"ORDER BY {lead}.started_at DESC, {lead}.run_id DESC"
    )
    for name, unended in connection.execute(statement, [v for _, vs in conditions for v in vs]):
        yield (name or b"").decode(), unended


def read_heads(connection: Connection, *only: str) -> dict[str, Head]:
    return {run_id: _head(body) for run_id, body in _bodies(connection, "heads", *only).items()}


def read_runs(connection: Connection, *only: str) -> dict[str, StoredRun]:
    """Return these runs, or else all, without reading any event."""
    summaries, heads = _bodies(connection, "runs", *only), read_heads(connection, *only)
    for run_id in summaries.keys() ^ heads.keys():
        raise _lacks_a_row(run_id)
    return {id_: StoredRun(json.loads(body), heads[id_]) for id_, body in summaries.items()}


def find_run(connection: Connection, run_id: str) -> StoredRun | None:
    summary = _bodies(connection, "runs", run_id).get(run_id)
    body = _bodies(connection, "heads", run_id).get(run_id)
    query = "SELECT max(number) FROM batches WHERE run_id = ?"
    (last,) = connection.execute(query, (run_id,)).fetchone()
    if summary is None and body is None and last is None:
        return None
    if summary is None or body is None or (head := _head(body)).batches != last:
        raise _lacks_a_row(run_id)
    return StoredRun(json.loads(summary), head)


def read_batches(
    connection: Connection, run_id: str, head: Head, after: int = 0
) -> Iterator[list[bytes]]:
    """Yield the lines of each batch whose number is above `after`."""
    for number in range(after + 1, head.batches + 1):
        yield _numbered(connection, "batches", run_id, number).splitlines()


def parse_events(lines: list[bytes]) -> list[Event]:
    try:
        return [parse_event(line) for line in lines]
    except ValueError as error:
        # The checksum held, so this is what was written.
        raise unreadable_event() from error


def unreadable_event() -> Refusal:
    return Refusal("holds an event that this version cannot read; upgrade teamrunner")


def write_message(connection: Connection, run_id: str, message: Message, key: str | None) -> bool:
    """Add to a run's inbox, in the caller's transaction, unless it has the key already."""
    query = "SELECT 1 FROM inbox WHERE run_id = ? AND key = ?"
    if connection.execute(query, (run_id, key)).fetchone():
        return False
    number, text = message_count(connection, run_id) + 1, message.to_json().encode()
    row = run_id, number, key, checksum(run_id, number, text), text
    _insert(connection, "inbox (run_id, number, key, checksum, body)", [row])
    if column := {QuestionAnswered: "last_answer", RunStopping: "last_cancel"}.get(type(message)):
        connection.execute(f"UPDATE listing SET {column} = ? WHERE run_id = ?", (number, run_id))
    return True


def read_messages(connection: Connection, run_id: str, after: int = 0) -> Iterator[InboxMessage]:
    for number in range(after + 1, message_count(connection, run_id) + 1):
        yield read_message(connection, run_id, number)


def read_message(connection: Connection, run_id: str, number: int) -> InboxMessage:
    (message,) = parse_events([_numbered(connection, "inbox", run_id, number)])
    if not isinstance(message, Message):
        raise unreadable_event()
    return InboxMessage(number, message)


def last_answer_and_cancel(connection: Connection, run_id: str) -> tuple[int, int]:
    query = "SELECT CAST(last_answer AS INTEGER), CAST(last_cancel AS INTEGER) FROM listing"
    answer, cancel = connection.execute(f"{query} WHERE run_id = ?", (run_id,)).fetchone() or (0, 0)
    return answer or 0, cancel or 0


def last_message_id(connection: Connection) -> int:
    return connection.execute("SELECT max(id) FROM inbox").fetchone()[0] or 0


def messages_since(connection: Connection, id_: int) -> list[tuple[int, bytes, int]]:
    """Return the `id`, run and number of each message that is later than this `id`."""
    query = "SELECT id, CAST(run_id AS BLOB), number FROM inbox WHERE id > ? ORDER BY id"
    return connection.execute(query, (id_,)).fetchall()


def write_blob(connection: Connection, run_id: str, key: str, data: bytes) -> None:
    connection.execute("INSERT OR REPLACE INTO blobs VALUES (?, ?, ?)", (run_id, key, data))


def read_blob(connection: Connection, run_id: str, key: str) -> bytes | None:
    query = "SELECT CAST(data AS BLOB) FROM blobs WHERE run_id = ? AND key = ?"
    row = connection.execute(query, (run_id, key)).fetchone()
    return row[0] if row else None


def read_account(connection: Connection, name: str) -> tuple[int, bytes] | None:
    query = "SELECT CAST(version AS INTEGER), checksum, CAST(data AS BLOB) FROM accounts"
    if not (row := connection.execute(f"{query} WHERE name = ?", (name,)).fetchone()):
        return None
    version, stored, data = row
    if version is None or data is None or stored != checksum(name, version, data):
        raise damaged(f"the row of account {quote(name)} has been altered")
    return version, data


def write_account(connection: Connection, name: str, data: bytes, version: int) -> bool:
    with transaction(connection):
        if (read_account(connection, name) or (0,))[0] != version:
            return False
        row = name, version + 1, checksum(name, version + 1, data), data
        connection.execute("REPLACE INTO accounts VALUES (?, ?, ?, ?)", row)
    return True


def delete_runs(connection: Connection, run_ids: Collection[str], locks: Locks) -> None:
    """Delete the runs, and the blobs of any whose owner died before it stored an event."""
    query = "SELECT DISTINCT run_id FROM blobs WHERE run_id NOT IN (SELECT run_id FROM runs)"
    with transaction(connection):
        unstarted = {name.decode() for (name,) in connection.execute(query)}
        gone = [(run_id,) for run_id in (*run_ids, *unstarted - locks.owned(unstarted))]
        for table in _RUN_TABLES:
            connection.executemany(f"DELETE FROM {table} WHERE run_id = ?", gone)


def checksum(run_id: str, number: int, body: bytes) -> int:
    # To format the id would give the name of an enum's member, where SQLite stores its value.
    return zlib.crc32(body, zlib.crc32(b"%b\n%d\n" % (run_id.encode(), number)))


def _insert(
    connection: Connection, into: str, rows: Sequence[tuple[object, ...]], *updated: str
) -> None:
    """Insert rows whose last value is text, given as UTF-8. A run's row may be `updated`."""
    changes = ", ".join(f"{column} = excluded.{column}" for column in updated)
    upsert = changes and f"ON CONFLICT (run_id) DO UPDATE SET {changes}"
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        some = rows[start : start + _ROWS_PER_STATEMENT]
        values = ", ".join([f"({'?, ' * (len(some[0]) - 1)}CAST(? AS TEXT))"] * len(some))
        connection.execute(f"INSERT INTO {into} VALUES {values} {upsert}", [*chain(*some)])


def _bodies(connection: Connection, table: str, *only: str) -> dict[str, bytes]:
    query = f"SELECT CAST(run_id AS BLOB), checksum, CAST(body AS BLOB) FROM {table}"
    if only:
        query += f" WHERE run_id IN ({', '.join('?' * len(only))})"
    bodies = {}
    for name, stored, body in connection.execute(query, only):
        run_id = (name or b"").decode()
        bodies[run_id] = _checked(run_id, 0, stored, body)
    return bodies


def _numbered(connection: Connection, table: str, run_id: str, number: int) -> bytes:
    query = f"SELECT checksum, CAST(body AS BLOB) FROM {table} WHERE run_id = ? AND number = ?"
    if not (row := connection.execute(query, (run_id, number)).fetchone()):
        raise _lacks_a_row(run_id)
    return _checked(run_id, number, *row)


def message_count(connection: Connection, run_id: str) -> int:
    query = "SELECT CAST(max(number) AS INTEGER) FROM inbox WHERE run_id = ?"
    return connection.execute(query, (run_id,)).fetchone()[0] or 0


def _head(body: bytes) -> Head:
    # A later version may have added fields.
    return Head(**{name: value for name, value in json.loads(body).items() if name in Head._fields})


def _checked(run_id: str, number: int, stored: object, body: bytes | None) -> bytes:
    if body is None or stored != checksum(run_id, number, body):
        raise damaged(f"a row of run {quote(run_id)} has been altered")
    return body


def _lacks_a_row(run_id: str) -> Refusal:
    return damaged(f"a row of run {quote(run_id)} is missing")
