"""The journal's file: making it, opening it, and refusing one that is not ours. It all blocks."""

import errno
import os
import shutil
import sqlite3
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from teamrunner.core.errors import describe
from teamrunner.store.locks import Locks
from teamrunner.store.protocol import StoreError

APPLICATION_ID = int.from_bytes(b"TmRn")
FORMAT_VERSION = 1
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

_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE runs (run_id TEXT PRIMARY KEY, checksum INTEGER NOT NULL, body TEXT NOT NULL);
CREATE TABLE heads (run_id TEXT PRIMARY KEY, checksum INTEGER NOT NULL, body TEXT NOT NULL);
CREATE TABLE batches (
    run_id TEXT, number INTEGER, checksum INTEGER NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (run_id, number)
);
COMMIT;
PRAGMA journal_mode = WAL;
"""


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
    def __init__(self, path: Path) -> None:
        self.shown = path
        # Every name of the file must lead to the same locks.
        self._path = Path(os.path.realpath(path))
        self.locks = Locks(self._path)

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
                    connection.executescript(f"PRAGMA journal_mode = OFF; {_SCHEMA}")
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)

    def check_pages(self) -> None:
        with self.reading() as connection:
            if self._path.stat().st_size <= _MAX_CHECKED_BYTES:
                (finding,) = connection.execute("PRAGMA quick_check(1)").fetchone()
                if finding != b"ok":
                    raise damaged(finding.decode(errors="replace").splitlines()[-1])

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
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

    def writing(self) -> sqlite3.Connection:
        """Open a journal that has been read without fault."""
        return self._connect("rw", "synchronous = FULL", "fullfsync = ON", "secure_delete = ON")

    def erase(self, connection: sqlite3.Connection) -> None:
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

    def _connect(self, mode: str, *pragmas: str) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{self._path.as_uri()}?mode={mode}",
            uri=True,
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            connection.text_factory = bytes
            if connection.execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
                raise Refusal(_NOT_A_JOURNAL)
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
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
