"""Connections to Postgres, and what to do when one fails. Only this module imports psycopg.

Every statement is a transaction of its own and leaves nothing in its session. So any pooler will
do, and a client that freezes holds no lock. Every statement is also safe to repeat, since a
connection can drop after the commit and before its acknowledgement.

psycopg's own pool is not used: it reports a wrong password as a time-out, and has to be closed.
"""

import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import anyio
import psycopg
from anyio.lowlevel import RunVar
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import DiagnosticField, ExecStatus, Format

from teamrunner.core.errors import TeamConfigError, describe
from teamrunner.store.journal import run_to_completion
from teamrunner.store.protocol import StoreError

T = TypeVar("T")
Row = tuple[Any, ...]

FORMAT_VERSION = 1
# How long a database that has been reached before may be gone.
OUTAGE_SECONDS = 120.0
# The writer has one more, so that readers cannot hold up commits and leases.
_MAX_SHARED = 5
_DEFAULTS: dict[str, Any] = {
    "connect_timeout": "5",
    "fallback_application_name": "teamrunner",
    # The system's own would notice a dead network after a quarter of an hour, or two hours.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "5",
    "tcp_user_timeout": "15000",
}
_SECRET = re.compile("password|secret|_key$")
# libpq would take the rest of such a password for the host or the database, which errors name.
_UNESCAPED = re.compile("[^/ ]*://[^@/]*[@/][^?]*@")
# SQLSTATEs: a lost connection, a conflict, a lack of room, a shutdown or a time-out, a wait for a
# lock, and a primary that has stood down.
_PASSING = ("08", "40", "53", "57", "55P03", "25006")
_LOST = (psycopg.OperationalError, psycopg.errors.ConnectionTimeout)
_PARAMETER = re.compile(r"\$(\w+)")
# The server works out the type of any other value, which it gets as text.
_TYPES = {
    kind: psycopg.adapters.types[name].oid
    for kind, name in {bytes: "bytea", int: "int8", float: "float8", bool: "bool"}.items()
}
_CREATION_LOCK = int.from_bytes(b"TmRn")
_limiter: RunVar[anyio.CapacityLimiter] = RunVar("teamrunner postgres threads")


class Outage(StoreError):
    """A failure that may pass, such as a restart. The statement may or may not have been run."""


class Duplicate(StoreError):
    """A statement changed nothing, since it would have broken a unique key."""


class Connections:
    """A few connections to one database, which opens and checks them as they are needed."""

    def __init__(self, dsn: object, schema: str) -> None:
        options = _options_of(dsn)
        self.address = _address_of(options)
        # Kept in a function, where nothing that prints this object's fields finds the password.
        self._open: Callable[[], psycopg.Connection[Row]] = lambda: psycopg.connect(
            autocommit=True, prepare_threshold=None, **_DEFAULTS | options
        )
        self._schema = schema
        self._reached = False
        self._idle: list[tuple[int, psycopg.Connection[Row]]] = []
        self._shared = threading.BoundedSemaphore(_MAX_SHARED)
        weakref.finalize(self, _close_all, self._idle)

    async def query(self, statement: str, values: Mapping[str, object]) -> list[Row]:
        """Run a statement in a thread, and again for as long as an outage may last."""
        if (limiter := _limiter.get(None)) is None:
            # Our own, so that a thousand runs that start leave anyio's threads to their tools.
            _limiter.set(limiter := anyio.CapacityLimiter(2 * _MAX_SHARED))
        run = partial(self.shared, statement, values)
        for pause in pauses(OUTAGE_SECONDS):
            with suppress(Outage):
                return await anyio.to_thread.run_sync(run, limiter=limiter)
            await anyio.sleep(pause)
        return await anyio.to_thread.run_sync(run, limiter=limiter)

    async def complete(self, function: Callable[[], T]) -> T:
        """Retry a function as `query` does. It can be cancelled only between tries."""
        for pause in pauses(OUTAGE_SECONDS):
            with suppress(Outage):
                return await run_to_completion(function)
            await anyio.sleep(pause)
        return await run_to_completion(function)

    def shared(self, statement: str, values: Mapping[str, object]) -> list[Row]:
        with self._shared:
            return self.execute(statement, values)

    def execute(self, statement: str, values: Mapping[str, object]) -> list[Row]:
        """Run a statement once. It blocks, and raises `StoreError` or one of its kinds."""
        try:
            with self._connection() as connection:
                return _rows(connection, statement, values)
        except (psycopg.Error, UnicodeError) as error:
            failure = self._failure(error)
        # Raised out here, since the frames behind psycopg's own error hold the password.
        raise failure

    def explain(self, verb: str, error: Exception) -> StoreError:
        if isinstance(error, StoreError):
            return StoreError(*error.args)
        return StoreError(f"cannot {verb} the journal {self.address}: {describe(error)}")

    def _failure(self, error: Exception) -> StoreError:
        state = getattr(error, "sqlstate", None)
        # The server's detail can quote a row.
        said = isinstance(error, psycopg.Error) and error.diag.message_primary
        reason = " ".join((said or str(error)).split())
        message = f"cannot use the journal {self.address}: {reason}"
        if isinstance(error, psycopg.errors.UniqueViolation):
            return Duplicate(message)
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            return StoreError(
                f"{message}; its first use needs a role that may create tables, and any later one "
                "SELECT, INSERT, UPDATE and DELETE on the teamrunner_ tables"
            )
        passing = state.startswith(_PASSING) if state else type(error) in _LOST
        # What has never worked is more likely a mistake, which should be said at once.
        return Outage(message) if passing and self._reached else StoreError(message)

    @contextmanager
    def _connection(self) -> Iterator[psycopg.Connection[Row]]:
        try:
            owner, connection = self._idle.pop()
        except IndexError:
            owner = None
        # A forked child must leave its parent's connections alone.
        if owner != os.getpid():
            connection = self._connect()
        try:
            yield connection
        except psycopg.errors.UniqueViolation:
            self._idle.append((os.getpid(), connection))
            raise
        except BaseException:
            connection.close()
            # Whatever broke this one has probably broken them all.
            _close_all(self._idle)
            raise
        self._idle.append((os.getpid(), connection))

    def _connect(self) -> psycopg.Connection[Row]:
        connection = self._open()
        try:
            if (version := self._version(connection)) != FORMAT_VERSION:
                raise StoreError(
                    f"{self.address} holds a journal of format {version}, and this teamrunner "
                    f"reads format {FORMAT_VERSION}; upgrade teamrunner"
                )
        except BaseException:
            connection.close()
            raise
        self._reached = True
        return connection

    def _version(self, connection: psycopg.Connection[Row]) -> object:
        """Return the format of the tables, which are made first if they are not there."""
        if connection.execute("SELECT to_regclass('teamrunner_format')").fetchone() == (None,):
            # One message is one transaction. Those that wait for the lock then find the tables.
            with suppress(psycopg.errors.DuplicateTable, psycopg.errors.UniqueViolation):
                connection.execute(
                    f"SELECT pg_advisory_xact_lock({_CREATION_LOCK});"
                    f"CREATE TABLE teamrunner_format AS SELECT {FORMAT_VERSION} AS version;"
                    f"{self._schema}".encode()
                )
        return connection.execute("SELECT max(version) FROM teamrunner_format").fetchall()[0][0]


def _rows(
    connection: psycopg.Connection[Row], statement: str, values: Mapping[str, object]
) -> list[Row]:
    """Make one call to libpq. A cursor would take three times the CPU, on the path of each task."""
    text, names = _numbered(statement)
    given = [values[name] for name in names]
    result = connection.pgconn.exec_params(
        text,
        [v if v is None or isinstance(v, bytes) else str(v).encode() for v in given],
        [_TYPES.get(type(value), 0) for value in given],
        [isinstance(value, bytes) for value in given],
        Format.BINARY,
    )
    if result.status == ExecStatus.FATAL_ERROR:
        if result.error_field(DiagnosticField.SQLSTATE):
            raise psycopg.errors.error_from_result(result)
        raise psycopg.OperationalError(result.error_message.decode(errors="replace"))
    if not result.ntuples:
        return []
    (loader := Transformer(connection)).set_pgresult(result)
    return loader.load_rows(0, result.ntuples, tuple)


@cache
def _numbered(statement: str) -> tuple[bytes, list[str]]:
    """Turn each `$name` into a number, and return the names in that order."""
    names = list(dict.fromkeys(_PARAMETER.findall(statement)))
    return _PARAMETER.sub(lambda m: f"${names.index(m[1]) + 1}", statement).encode(), names


def pauses(seconds: float) -> Iterator[float]:
    """Yield how long to wait before each next try, for this many seconds."""
    deadline, pause = time.monotonic() + seconds, 0.01
    while time.monotonic() < deadline:
        yield pause
        pause = min(pause * 2, 0.5)


def retrying(function: Callable[[], T], seconds: float | None = None) -> T:
    """Call a function until it meets no outage, blocking meanwhile."""
    for pause in pauses(OUTAGE_SECONDS if seconds is None else seconds):
        with suppress(Outage):
            return function()
        time.sleep(pause)
    return function()


def _close_all(idle: list[tuple[int, psycopg.Connection[Row]]]) -> None:
    with suppress(IndexError):
        while True:
            owner, connection = idle.pop()
            if owner == os.getpid():
                connection.close()


def _options_of(dsn: object) -> dict[str, Any]:
    if isinstance(dsn, str) and dsn.strip() and "\0" not in dsn and not _UNESCAPED.match(dsn):
        # libpq's own words can quote the password.
        with suppress(psycopg.Error, UnicodeError):
            options = conninfo_to_dict(dsn)
            if re.fullmatch("[0-9,]*", str(options.get("port", ""))):
                return options
    raise TeamConfigError(
        "a Postgres address looks like postgresql://user:password@host:5432/database, with any of "
        "@ / % in the password written as %40 %2F %25; the one that was given does not"
    )


def _address_of(options: Mapping[str, Any]) -> str:
    """Return a URL of the same database with no secret in it."""
    rest = {name: str(value) for name, value in options.items() if not _SECRET.search(name)}
    user, name = (quote(rest.pop(key, ""), safe="") for key in ("user", "dbname"))
    place = ""
    if re.fullmatch(r"[\w.-]+", rest.get("host", "")):
        place = ":".join(rest.pop(key) for key in ("host", "port") if key in rest)
    query = urlencode(rest, safe="/", quote_via=quote)
    return f"postgresql://{user and f'{user}@'}{place}/{name}{query and f'?{query}'}"
