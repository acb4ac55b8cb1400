"""Connections to Postgres, and what to do when one fails. Only this module imports psycopg.

Every statement is a transaction of its own and leaves nothing in its session. So any pooler will
do, and a client that freezes holds no lock. Every statement is also safe to repeat, since a
connection can drop after the commit and before its acknowledgement.

psycopg's own pool is not used: it reports a wrong password as a time-out, and has to be closed.
"""

import os
import re
import select
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import chain, repeat
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import anyio
import psycopg
from anyio.lowlevel import RunVar
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import DiagnosticField, ExecStatus, Format
from psycopg.pq.abc import PGconn, PGresult

from teamrunner.core.errors import TeamConfigError
from teamrunner.store.protocol import StoreError

T = TypeVar("T")
Row = tuple[Any, ...]
# Says whether a caller has waited long enough. It is asked only while the database is failing.
Impatient = Callable[[], bool]

FORMAT_VERSION = 1
# How long a database that has been reached before may be gone.
OUTAGE_SECONDS = 120.0
# A server that is silent for the first of these is in trouble, and for the second is hung.
_SLOW_SECONDS, _HUNG_SECONDS = 2.0, 15.0
_BYTES_PER_SECOND = 5 * 2**20
# Trouble is over when there was none for this long, which is enough for all owners to reconnect.
_CALM_SECONDS = 6.0
# Commits and leases have one more each, so that nothing holds them up.
_MAX_SHARED = 4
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
_SILENT = "the server does not answer"
_FORMAT_TABLE = "SELECT to_regclass('teamrunner_format')::text"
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


def never() -> bool:
    return False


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
        # When the latest trouble began and was last seen; and what failed, until something works.
        self._trouble = (-_CALM_SECONDS, -_CALM_SECONDS)
        self._down: str | None = None
        self._idle: list[tuple[int, psycopg.Connection[Row]]] = []
        self._shared = threading.BoundedSemaphore(_MAX_SHARED)
        weakref.finalize(self, _close_all, self._idle)

    @property
    def trouble_seconds(self) -> float:
        """How long ago the database began to fail or hang, or 0 if it has not done so lately."""
        (first, last), now = self._trouble, time.monotonic()
        return now - first if now - last < _CALM_SECONDS else 0.0

    async def query(
        self, statement: str, values: Mapping[str, object], impatient: Impatient = never
    ) -> list[Row]:
        return await self.call(partial(self.shared, statement, values), impatient)

    async def call(self, function: Callable[[Impatient], T], impatient: Impatient = never) -> T:
        """Call a function in a thread until it meets no outage. A cancel leaves it to finish."""
        if (limiter := _limiter.get(None)) is None:
            # Our own, so that a thousand runs that start leave anyio's threads to their tools.
            _limiter.set(limiter := anyio.CapacityLimiter(2 * _MAX_SHARED))
        limit, pauses, left = _at_most_an_outage(impatient), _pauses(), False
        try:
            while True:
                try:
                    return await anyio.to_thread.run_sync(
                        function, lambda: left or limit(), abandon_on_cancel=True, limiter=limiter
                    )
                except Outage:
                    if limit():
                        raise
                await anyio.sleep(next(pauses))
        finally:
            left = True

    def shared(
        self, statement: str, values: Mapping[str, object], impatient: Impatient
    ) -> list[Row]:
        while not self._shared.acquire(timeout=_SLOW_SECONDS):
            self._give_up_if(impatient)
        try:
            self._give_up_if(impatient)
            return self.execute(statement, values, impatient)
        finally:
            self._shared.release()

    def execute(
        self, statement: str, values: Mapping[str, object], impatient: Impatient
    ) -> list[Row]:
        """Run a statement once. It blocks, and raises `StoreError` or one of its kinds."""
        began = time.monotonic()
        try:
            with self._connection(impatient) as connection:
                rows = self._rows(connection, statement, values, impatient)
        except (psycopg.Error, UnicodeError) as error:
            failure = self._failure(error)
        else:
            self._down = None
            return rows
        if isinstance(failure, Outage):
            self._down = str(failure)
            self._note_trouble(began)
        # Raised out here, since the frames behind psycopg's own error hold the password.
        raise failure

    def gone(self) -> Outage:
        """Return the error for a caller that waits no longer."""
        return Outage(self._down or f"cannot use the journal {self.address}: {_SILENT}")

    def _give_up_if(self, impatient: Impatient) -> None:
        """A thousand callers that are queued must not each find out for themselves."""
        if self._down and impatient():
            raise self.gone()

    def _note_trouble(self, since: float) -> None:
        first, last = self._trouble
        self._trouble = first if since - last < _CALM_SECONDS else since, time.monotonic()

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
    def _connection(self, impatient: Impatient) -> Iterator[psycopg.Connection[Row]]:
        try:
            owner, connection = self._idle.pop()
        except IndexError:
            owner = None
        # A forked child must leave its parent's connections alone.
        if owner != os.getpid():
            connection = self._connect(impatient)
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

    def _connect(self, impatient: Impatient) -> psycopg.Connection[Row]:
        connection = self._open()
        try:
            if (version := self._version(connection, impatient)) != FORMAT_VERSION:
                raise StoreError(
                    f"{self.address} holds a journal of format {version}, and this teamrunner "
                    f"reads format {FORMAT_VERSION}; upgrade teamrunner"
                )
        except BaseException:
            connection.close()
            raise
        self._reached = True
        return connection

    def _version(self, connection: psycopg.Connection[Row], impatient: Impatient) -> object:
        """Return the format of the tables, which are made first if they are not there."""
        if self._rows(connection, _FORMAT_TABLE, {}, impatient) == [(None,)]:
            # One message is one transaction. Those that wait for the lock then find the tables.
            with suppress(psycopg.errors.DuplicateTable, psycopg.errors.UniqueViolation):
                connection.pgconn.send_query(
                    f"SELECT pg_advisory_xact_lock({_CREATION_LOCK});"
                    f"CREATE TABLE teamrunner_format AS SELECT {FORMAT_VERSION} AS version;"
                    f"{self._schema}".encode()
                )
                self._result(connection.pgconn, _HUNG_SECONDS, impatient)
        query = "SELECT max(version) FROM teamrunner_format"
        return self._rows(connection, query, {}, impatient)[0][0]

    def _rows(
        self,
        connection: psycopg.Connection[Row],
        statement: str,
        values: Mapping[str, object],
        impatient: Impatient,
    ) -> list[Row]:
        """Speak to libpq itself. A cursor has no time limit, and takes three times the CPU.

        `$blind` is for how long we may have been out of touch with the database.
        """
        text, names = _numbered(statement)
        blind = min(self.trouble_seconds, OUTAGE_SECONDS + _CALM_SECONDS)
        given = [blind if name == "blind" else values[name] for name in names]
        data = [v if v is None or isinstance(v, bytes) else str(v).encode() for v in given]
        connection.pgconn.send_query_params(
            text,
            data,
            [_TYPES.get(type(value), 0) for value in given],
            [isinstance(value, bytes) for value in given],
            Format.BINARY,
        )
        seconds = _HUNG_SECONDS + sum(len(each or b"") for each in data) / _BYTES_PER_SECOND
        result = self._result(connection.pgconn, seconds, impatient)
        return _loaders.rows_of(result) if result.ntuples else []

    def _result(self, pgconn: PGconn, seconds: float, impatient: Impatient) -> PGresult:
        """Return the last result of what was sent, unless the server is silent for so long."""

        def wait(*, writing: bool) -> None:
            since = time.monotonic()
            while not _is_ready(pgconn.socket, writing, _SLOW_SECONDS):
                if self._reached:
                    self._note_trouble(since)
                if time.monotonic() - since > seconds or impatient():
                    raise psycopg.OperationalError(_SILENT)
            pgconn.consume_input()

        while pgconn.flush():
            wait(writing=True)
        results = []
        while True:
            while pgconn.is_busy():
                wait(writing=False)
            if (result := pgconn.get_result()) is None:
                break
            results.append(result)
        for result in results:
            if result.error_field(DiagnosticField.SQLSTATE):
                raise psycopg.errors.error_from_result(result)
            if result.status == ExecStatus.FATAL_ERROR:
                raise psycopg.OperationalError(result.error_message.decode(errors="replace"))
        return results[-1]


def _is_ready(socket: int, writing: bool, seconds: float) -> bool:
    if sys.platform == "win32":
        return any(select.select([socket], [socket] * writing, [socket], seconds))
    # `select` takes no descriptor above 1023.
    (poll := select.poll()).register(socket, select.POLLIN | select.POLLOUT * writing)
    return bool(poll.poll(seconds * 1_000))


class _Loaders(threading.local):
    """Turns results into rows. To make one takes longer than most results do to load."""

    def __init__(self) -> None:
        self._transformer = Transformer()

    def rows_of(self, result: PGresult) -> list[Row]:
        self._transformer.set_pgresult(result)
        rows = self._transformer.load_rows(0, result.ntuples, tuple)
        self._transformer.set_pgresult(None)
        return rows


_loaders = _Loaders()


@cache
def _numbered(statement: str) -> tuple[bytes, list[str]]:
    """Turn each `$name` into a number, and return the names in that order."""
    names = list(dict.fromkeys(_PARAMETER.findall(statement)))
    return _PARAMETER.sub(lambda m: f"${names.index(m[1]) + 1}", statement).encode(), names


def _pauses() -> Iterator[float]:
    return chain((0.01, 0.02, 0.05, 0.1, 0.2), repeat(0.5))


def _at_most_an_outage(impatient: Impatient) -> Impatient:
    began = time.monotonic()
    return lambda: time.monotonic() - began > OUTAGE_SECONDS or impatient()


def retrying(function: Callable[[Impatient], T], impatient: Impatient) -> T:
    """Call a function until it meets no outage, blocking meanwhile."""
    limit, pauses = _at_most_an_outage(impatient), _pauses()
    while True:
        try:
            return function(limit)
        except Outage:
            if limit():
                raise
        time.sleep(next(pauses))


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
