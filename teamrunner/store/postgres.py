"""`PostgresStore`, which keeps runs in the tables that docs/journal-format.md describes.

An owner is a random number in its run's row, with a lease on the database's clock. Each write
checks that number in the same statement. Whatever users wrote is kept as `bytea`, which unlike
`text` takes any character.
"""

import json
import math
import secrets
import threading
import time
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import cast

import anyio
from pydantic_core import to_json

from teamrunner.calls.task_group import plain_task_group
from teamrunner.core.errors import TeamConfigError, describe
from teamrunner.core.events import Event, QuestionAnswered, RunStopping, parse_event
from teamrunner.core.inbox import Message
from teamrunner.core.text import clean, quote
from teamrunner.extras import missing
from teamrunner.store.blobs import BlobStore
from teamrunner.store.following import EventPage
from teamrunner.store.journal import Batch, BatchJournal, Writer, clocks, run_to_completion
from teamrunner.store.listing import STATUS_SQL, Head, RunInfo, RunQuery, info_of
from teamrunner.store.protocol import (
    InboxMessage,
    Journal,
    Store,
    StoreError,
    busy,
    checked_id,
    unknown_run,
)

try:
    from teamrunner.store import connections as pg
except ImportError as error:
    # Said when a store is made, so that `from teamrunner import *` needs no extra.
    _LACKING: ImportError | None = error
else:
    _LACKING = None

_LEASE_SECONDS = 1, 86_400
# An owner acts only in this part of its lease, and renews it after that part.
_SURE_PART, _RENEWAL_PART = 0.8, 1 / 3
_BATCHES_PER_PAGE = 200
_STATEMENT_BYTES = 32 * 2**20
# A run that could not be freed is free when its lease is over.
_RELEASE_SECONDS = 2
# How long a run that is being shut down still waits for a database that is failing.
_SHUTDOWN_SECONDS = 10
_REMEMBERED_WRITES = 100

_OF_A_RUN = "run_id bytea REFERENCES teamrunner_runs ON DELETE CASCADE"
_SCHEMA = f"""
CREATE TABLE teamrunner_runs (
    run_id bytea PRIMARY KEY, owner bigint, lease_until timestamptz,
    started_at float8, summary bytea, labels uuid[],
    batches integer NOT NULL DEFAULT 0, updated_at float8 NOT NULL DEFAULT 0, stop_reason text,
    acknowledged integer NOT NULL DEFAULT 0,
    interrupted boolean NOT NULL DEFAULT false, cancelled boolean NOT NULL DEFAULT false,
    messages integer NOT NULL DEFAULT 0,
    last_answer integer NOT NULL DEFAULT 0, last_cancel integer NOT NULL DEFAULT 0,
    status text GENERATED ALWAYS AS {STATUS_SQL} STORED
) WITH (fillfactor = 80);
CREATE INDEX ON teamrunner_runs (started_at, run_id);
CREATE INDEX ON teamrunner_runs (status, started_at, run_id);
CREATE INDEX ON teamrunner_runs USING gin (labels);
CREATE INDEX ON teamrunner_runs (owner) WHERE owner IS NOT NULL;
CREATE INDEX ON teamrunner_runs (owner) WHERE owner IS NOT NULL AND messages > acknowledged;
CREATE TABLE teamrunner_batches (
    {_OF_A_RUN}, number integer, body bytea NOT NULL, PRIMARY KEY (run_id, number)
);
CREATE TABLE teamrunner_inbox (
    {_OF_A_RUN}, number integer, key bytea, token bigint NOT NULL, body bytea NOT NULL,
    PRIMARY KEY (run_id, number), UNIQUE (run_id, key), UNIQUE (run_id, token)
);
CREATE TABLE teamrunner_blobs (
    {_OF_A_RUN}, key bytea, data bytea NOT NULL, PRIMARY KEY (run_id, key)
);
CREATE TABLE teamrunner_accounts (
    name bytea PRIMARY KEY, version bigint NOT NULL, data bytea NOT NULL, tokens bigint[] NOT NULL
);
"""

_HEAD = ", ".join(Head._fields)
# A lease that ran out in an outage counts until its owner has had the time to renew it.
_NOW = "now() - make_interval(secs => $blind)"
_OWNED = f"(owner IS NOT NULL AND lease_until > {_NOW})"
_RUNNING = f"({_OWNED} AND stop_reason IS NULL)"
_LEASE = "now() + make_interval(secs => $lease)"

_TAKE = f"""
INSERT INTO teamrunner_runs AS r (run_id, owner, lease_until) VALUES ($run, $owner, {_LEASE})
ON CONFLICT (run_id) DO UPDATE SET owner = excluded.owner, lease_until = excluded.lease_until
WHERE r.owner IS NULL OR r.owner = excluded.owner OR r.lease_until <= {_NOW}
RETURNING messages, {_HEAD}
"""
_RELEASE = """
WITH unstarted AS (
    DELETE FROM teamrunner_runs WHERE run_id = $run AND owner = $owner AND batches = 0
)
UPDATE teamrunner_runs SET owner = NULL, lease_until = NULL
WHERE run_id = $run AND owner = $owner AND batches > 0
"""
# It waits for no row, so that it cannot deadlock, and no run can cost another its lease.
_RENEW = f"""
WITH renewed AS (
    UPDATE teamrunner_runs SET lease_until = greatest(lease_until, {_LEASE}) WHERE run_id IN (
        SELECT run_id FROM teamrunner_runs WHERE owner = ANY($owners::bigint[])
        FOR NO KEY UPDATE SKIP LOCKED
    ) RETURNING owner
)
SELECT owner, owner IN (TABLE renewed) FROM teamrunner_runs WHERE owner = ANY($owners::bigint[])
"""
_POSTED = f"""
SELECT run_id, owner, messages FROM teamrunner_runs WHERE {_OWNED} AND messages > acknowledged
"""
# A run is at the batch before this one or, if this statement is a repeat, at this one.
_WRITE = f"""
WITH moved AS (
    UPDATE teamrunner_runs r SET
        lease_until = greatest(r.lease_until, {_LEASE}),
        batches = b.batches, updated_at = b.updated_at, stop_reason = b.stop_reason,
        acknowledged = b.acknowledged, interrupted = b.interrupted, cancelled = b.cancelled,
        started_at = coalesce(b.started_at, r.started_at), labels = coalesce(b.labels, r.labels),
        summary = coalesce(substr($data, b.at + b.size, b.summary_size), r.summary)
    FROM json_to_recordset($batches::json) b (
        owner bigint, batches integer, updated_at float8, stop_reason text, acknowledged integer,
        interrupted boolean, cancelled boolean, at integer, size integer,
        started_at float8, labels uuid[], summary_size integer
    )
    WHERE r.owner = ANY($owners::bigint[]) AND r.owner = b.owner
        AND r.batches IN (b.batches - 1, b.batches)
    RETURNING r.run_id, r.owner, r.batches, b.at, b.size
), added AS (
    INSERT INTO teamrunner_batches SELECT run_id, batches, substr($data, at, size) FROM moved
    ON CONFLICT DO NOTHING
)
SELECT owner FROM moved
"""
_READ = f"""
SELECT started_at, {_OWNED}, batches, body FROM teamrunner_runs r LEFT JOIN LATERAL (
    SELECT number, body FROM teamrunner_batches b WHERE b.run_id = r.run_id AND number > $cursor
    ORDER BY number LIMIT {_BATCHES_PER_PAGE}
) b ON true WHERE run_id = $run ORDER BY number
"""
_CURSORS = f"""
SELECT run_id, batches FROM teamrunner_runs WHERE run_id = ANY($runs::bytea[]) AND {_OWNED}
"""
_FIND = f"""
SELECT run_id, summary, {_OWNED}, last_answer > acknowledged, last_cancel > acknowledged, {_HEAD}
FROM teamrunner_runs WHERE {{}} ORDER BY started_at DESC, run_id DESC LIMIT $limit
"""
# It also takes the rows of owners that died before they stored an event.
_REMOVE = f"""
WITH named AS (
    SELECT run_id, owner FROM teamrunner_runs WHERE run_id = ANY($runs::bytea[]) FOR UPDATE
), lost AS (
    SELECT run_id FROM named WHERE owner IS NULL OR owner <> ALL($owners::bigint[])
), removed AS (
    DELETE FROM teamrunner_runs
    WHERE run_id IN (SELECT run_id FROM named) AND NOT EXISTS (SELECT FROM lost)
), unstarted AS (
    DELETE FROM teamrunner_runs WHERE run_id IN (
        SELECT run_id FROM teamrunner_runs WHERE started_at IS NULL AND lease_until <= {_NOW}
        FOR UPDATE SKIP LOCKED
    )
)
SELECT run_id FROM lost
"""
_POST = """
WITH counted AS (
    UPDATE teamrunner_runs SET messages = messages + 1,
        last_answer = CASE WHEN $answer THEN messages + 1 ELSE last_answer END,
        last_cancel = CASE WHEN $cancel THEN messages + 1 ELSE last_cancel END
    WHERE run_id = $run AND batches > 0 RETURNING run_id, messages
)
INSERT INTO teamrunner_inbox
SELECT run_id, messages, $key::bytea, $token, $body FROM counted RETURNING number
"""
_WAS_POSTED = "SELECT 1 FROM teamrunner_inbox WHERE run_id = $run AND token = $token"
_UNREAD = """
SELECT number, body FROM teamrunner_runs r LEFT JOIN teamrunner_inbox i
    ON i.run_id = r.run_id AND number > acknowledged AND number > $after
WHERE r.run_id = $run AND batches > 0 ORDER BY number
"""
_MESSAGE = "SELECT body FROM teamrunner_inbox WHERE run_id = $run AND number = $number"
_PUT_BLOB = """
WITH run AS (
    SELECT run_id FROM teamrunner_runs
    WHERE run_id = $run AND ($owner::bigint IS NULL OR owner = $owner) FOR KEY SHARE
), added AS (
    INSERT INTO teamrunner_blobs SELECT run_id, $key, $data FROM run ON CONFLICT DO NOTHING
)
SELECT 1 FROM run
"""
_GET_BLOB = "SELECT data FROM teamrunner_blobs WHERE run_id = $run AND key = $key"
_READ_ACCOUNT = "SELECT version, data FROM teamrunner_accounts WHERE name = $name"
_NEW_ACCOUNT = """
INSERT INTO teamrunner_accounts VALUES ($name, 1, $data, ARRAY[$token::bigint])
ON CONFLICT DO NOTHING RETURNING version
"""
_WRITE_ACCOUNT = f"""
UPDATE teamrunner_accounts SET version = version + 1, data = $data,
    tokens = $token::bigint || tokens[:{_REMEMBERED_WRITES - 1}]
WHERE name = $name AND version = $version RETURNING version
"""
_ACCOUNT_WRITES = """
SELECT version, $token = ANY(tokens) FROM teamrunner_accounts WHERE name = $name
"""


class PostgresStore(Store):
    """Keeps runs in a Postgres database, which processes on any number of machines may share.

    It connects at its first use, and makes its tables if they are not there. It opens at most six
    connections, works through a pooler in transaction mode, and need not be closed. Once it has
    reached the database, it waits up to two minutes for one that is restarting. A wrong address or
    password raises `StoreError` at the first use, within 5 seconds for each host.

    Args:
        dsn: A URL such as `postgresql://user:password@host/database`, or libpq's `key=value` form.
        lease_seconds: How long the runs of a process that has died stay busy: 1 to 86,400.

    Raises:
        TeamConfigError: If an argument is malformed.
        ImportError: Without the extra `postgres`.
    """

    def __init__(self, dsn: str, *, lease_seconds: float = 30) -> None:
        if _LACKING:
            raise missing("postgres", _LACKING)
        least, most = _LEASE_SECONDS
        if type(lease_seconds) not in (int, float) or not least <= lease_seconds <= most:
            raise TeamConfigError(
                f"lease_seconds must be from {least} to {most:,}, not {lease_seconds!r}"
            )
        self._database = pg.Connections(dsn, _SCHEMA)
        self._backend = _Backend(self._database, float(lease_seconds))

    @property
    def address(self) -> str:
        """The database's URL, without its password."""
        return self._database.address

    def __repr__(self) -> str:
        return f"PostgresStore({self.address!r})"

    @asynccontextmanager
    async def take(self, run_id: str, parent: str | None = None) -> AsyncIterator[Journal]:
        """Become the run's only owner. Leaving raises a failed write that no `flush` has."""
        owner = _Owner(checked_id(run_id), parent)
        try:
            await self._database.call(partial(self._take, owner))
            yield owner
            if committed := owner.hurry():
                await committed.wait()
        finally:
            owner.wait_at_most(_SHUTDOWN_SECONDS)
            await run_to_completion(partial(self._leave, owner, time.monotonic()))
        if not owner.reported:
            owner.raise_error()

    @asynccontextmanager
    async def _watching(self, run_id: str) -> AsyncIterator[None]:
        owner, left = self._backend.owners.get(run_id), anyio.Event()

        async def watch() -> None:
            try:
                await left.wait()
            finally:
                if owner and not left.is_set():
                    owner.wait_at_most(_SHUTDOWN_SECONDS)

        async with plain_task_group() as group:
            group.start_soon(watch, name="teamrunner shutdown")
            yield
            left.set()

    async def read(self, run_id: str, cursor: int = 0) -> EventPage:
        # Each new run reads itself once it is taken, which is not worth a statement.
        owner = self._backend.owners.get(run_id := checked_id(run_id))
        if owner and owner.is_taken and owner.is_empty and not owner.error:
            return EventPage(owned=True)
        rows = await self._database.query(_READ, {"run": run_id.encode(), "cursor": cursor})
        if not rows:
            return EventPage()
        started_at, owned, batches, _ = rows[0]
        bodies = [body for *_, body in rows if body is not None]
        if len(bodies) != max(0, min(batches - cursor, _BATCHES_PER_PAGE)):
            raise self._backend.damaged(run_id)
        events = await anyio.to_thread.run_sync(self._backend.parse, bodies) if bodies else []
        cursor += len(bodies)
        return EventPage(events, cursor, started_at, owned, more=cursor < batches)

    async def changed(self, cursors: Mapping[str, int]) -> Collection[str]:
        rows = await self._database.query(_CURSORS, {"runs": _ids(cursors)})
        heads = {name.decode(): batches for name, batches in rows}
        return {id_ for id_, cursor in cursors.items() if heads.get(id_) != cursor}

    async def find(self, query: RunQuery) -> list[RunInfo]:
        conditions = ["started_at IS NOT NULL"]
        values: dict[str, object] = {
            "limit": query.limit and min(query.limit, 2**62),
            "status": query.status,
        }
        if query.run_id is not None:
            conditions.append("run_id = $run")
            values["run"] = query.run_id.encode()
        if query.status == "running":
            conditions.append(_RUNNING)
        elif query.status:
            conditions.append(f"status = $status AND NOT {_RUNNING}")
        if labels := query.labels:
            conditions.append("labels @> $labels::uuid[]")
            values["labels"] = _array(label.hex() for label in labels)
        if query.after:
            conditions.append("(started_at, run_id) < ($time, $before)")
            values |= {"time": query.after[0], "before": query.after[1].encode()}
        rows = await self._database.query(_FIND.format(" AND ".join(conditions)), values)
        if len(rows) > _BATCHES_PER_PAGE:
            return await anyio.to_thread.run_sync(_infos, rows)
        return _infos(rows)

    async def remove(self, run_ids: Collection[str]) -> None:
        owners = [owner for id_ in run_ids if (owner := self._backend.owners.get(id_))]
        for owner in owners:
            # To find its row gone is now no fault.
            owner.reported = True
        values = {"runs": _ids(run_ids), "owners": _tokens(owners)}
        for (name,) in await self._database.query(_REMOVE, values):
            raise busy(name.decode())

    async def add_message(self, run_id: str, message: Message, key: str | None) -> bool:
        values = {
            "run": (run_id := checked_id(run_id)).encode(),
            "key": None if key is None else key.encode(),
            "token": _token(),
            "body": message.to_json().encode(),
            "answer": isinstance(message, QuestionAnswered),
            "cancel": isinstance(message, RunStopping),
        }
        try:
            if not await self._database.query(_POST, values):
                raise unknown_run(run_id)
        except pg.Duplicate:
            return bool(await self._database.query(_WAS_POSTED, values))
        return True

    async def unread(self, run_id: str, after: int = 0) -> list[InboxMessage]:
        values = {"run": (run_id := checked_id(run_id)).encode(), "after": after}
        if not (rows := await self._backend.query(run_id, _UNREAD, values)):
            raise unknown_run(run_id)
        return [self._backend.parse_message(number, body) for number, body in rows if number]

    def blobs(self, run_id: str) -> BlobStore:
        return _Blobs(self._backend, checked_id(run_id))

    async def read_account(self, name: str) -> tuple[int, bytes] | None:
        rows = await self._database.query(_READ_ACCOUNT, {"name": clean(name).encode()})
        return (rows[0][0], rows[0][1]) if rows else None

    async def write_account(self, name: str, data: bytes, version: int) -> bool:
        values = {"name": clean(name).encode(), "data": data, "version": version, "token": _token()}
        tries = 0

        def write(impatient: "pg.Impatient") -> bool:
            nonlocal tries
            tries += 1
            statement = _WRITE_ACCOUNT if version else _NEW_ACCOUNT
            written = self._database.shared(statement, values, impatient)
            if written or tries == 1:
                return bool(written)
            # An earlier try may have been committed, and others' writes after it.
            for latest, ours in self._database.shared(_ACCOUNT_WRITES, values, impatient):
                if ours or latest - version <= _REMEMBERED_WRITES:
                    return bool(ours)
                raise StoreError(f"cannot tell whether account {quote(name)} was written")
            return False

        return await self._database.call(write)

    # The rest blocks, and runs in threads.

    def _take(self, owner: "_Owner", impatient: "pg.Impatient") -> None:
        backend, run_id = self._backend, owner.run_id
        values = {"run": run_id.encode(), "owner": owner.token, "lease": backend.lease_seconds}
        with owner.moving:
            if owner.has_left:
                return
            writer, since = backend.admit(owner), clocks()
            try:
                rows = self._database.shared(_TAKE, values, impatient)
            except pg.Outage:
                # It may have been taken all the same.
                owner.may_be_taken = True
                raise
            if not rows:
                raise busy(run_id)
            ((posted, *head),) = rows
            owner.begin(writer, Head(*head), posted)
            owner.leased(since, backend.lease_seconds * _SURE_PART)
            owner.is_taken = owner.may_be_taken = True
            writer.journals[run_id] = owner

    def _leave(self, owner: "_Owner", since: float) -> None:
        def impatient() -> bool:
            return owner.impatient() or time.monotonic() - since > _RELEASE_SECONDS

        backend, values = self._backend, {"run": owner.run_id.encode(), "owner": owner.token}
        with owner.moving:
            owner.has_left = True
        if owner.is_taken:
            assert backend.writer
            owner.close()
            del backend.writer.journals[owner.run_id]
        if owner.may_be_taken:
            with suppress(StoreError):
                pg.retrying(partial(self._database.shared, _RELEASE, values), impatient)
        if backend.owners.get(owner.run_id) is owner:
            del backend.owners[owner.run_id]


class _Owner(BatchJournal):
    """A journal with the number that marks its run's row."""

    def __init__(self, run_id: str, parent: str | None) -> None:
        super().__init__(run_id, parent)
        self.token = _token()
        # A take that is cancelled goes on in its thread, and must be over before it is undone.
        self.moving = threading.Lock()
        self.is_taken = self.may_be_taken = self.has_left = False
        self._deadline = math.inf

    def wait_at_most(self, seconds: float) -> None:
        """Say how much longer a database that is failing is worth waiting for."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def impatient(self) -> bool:
        return self.failed or time.monotonic() >= self._deadline


class _Backend:
    """The writer's statements. `owners` are the runs that this store has taken, or is taking."""

    def __init__(self, database: "pg.Connections", lease_seconds: float) -> None:
        self.database = database
        self.lease_seconds = lease_seconds
        self.owners: dict[str, _Owner] = {}
        self.writer: Writer | None = None
        self._mutex = threading.Lock()
        self._failing_since: float | None = None

    def admit(self, owner: _Owner) -> Writer:
        with self._mutex:
            # Even an owner whose lease is over keeps its run from others in this process.
            if self.owners.setdefault(owner.run_id, owner) is not owner:
                raise busy(owner.run_id)
            if not (self.writer and self.writer.is_alive):
                self.writer, self._failing_since = Writer(self, polls_apart=True), None
            return self.writer

    def write(self, batches: Sequence[Batch]) -> None:
        for some in _statements(batches):
            owners = [cast(_Owner, batch.journal) for batch in some]
            rows, parts, at = [], [], 1
            for batch, owner in zip(some, owners, strict=True):
                parts.append(body := b"\n".join(batch.lines))
                rows.append(row := batch.head._asdict())
                row.update(owner=owner.token, at=at, size=len(body))
                at += len(body)
                if summary := batch.summary:
                    parts.append(summary.body)
                    at += len(summary.body)
                    row.update(started_at=summary.started_at, summary_size=len(summary.body))
                    row["labels"] = [label.hex() for label in summary.labels]
            values = {
                "batches": to_json(rows).decode(),
                "data": b"".join(parts),
                "owners": _tokens(owners),
                "lease": self.lease_seconds,
            }
            since = clocks()
            written = pg.retrying(partial(self.database.execute, _WRITE, values), pg.never)
            self._renewed(owners, {token: True for (token,) in written}, since)

    def poll(self, journals: dict[str, BatchJournal]) -> None:
        """An outage is not waited out here, since the next poll comes soon."""
        with self._mutex:
            # Only now, so that runs which follow one another share the threads.
            if self.writer and not self.owners:
                self.writer.stop()
                return
        owners = cast(list[_Owner], list(journals.values()))

        def leaving() -> list[_Owner]:
            return [owner for owner in owners if owner.impatient() and not owner.is_abandoned]

        def execute(statement: str, **values: object) -> list["pg.Row"]:
            return self.database.execute(statement, values, lambda: bool(leaving()))

        try:
            margin, since = self.lease_seconds * (_SURE_PART - _RENEWAL_PART), clocks()
            if due := [owner for owner in owners if not owner.is_sure(margin)]:
                rows = execute(_RENEW, owners=_tokens(due), lease=self.lease_seconds)
                self._renewed(due, dict(rows), since)
            for name, token, posted in execute(_POSTED):
                if (owner := self.owners.get(name.decode())) and owner.token == token:
                    owner.heard_of(posted)
        except pg.Outage:
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since > pg.OUTAGE_SECONDS:
                for owner in owners:
                    owner.wait_at_most(0)
                raise
        else:
            self._failing_since = None
        finally:
            for owner in leaving() if self.database.trouble_seconds else ():
                owner.abandon(self.database.gone())

    def close(self) -> None:
        """The connections outlast the writer."""

    async def query(
        self, run_id: str, statement: str, values: Mapping[str, object]
    ) -> list["pg.Row"]:
        """Wait no longer than the run's owner here would, whose clean-up no cancel can reach."""
        owner = self.owners.get(run_id)
        return await self.database.query(statement, values, owner.impatient if owner else pg.never)

    async def message(self, run_id: str, number: int) -> InboxMessage:
        values = {"run": run_id.encode(), "number": number}
        for (body,) in await self.database.query(_MESSAGE, values):
            return self.parse_message(number, body)
        raise self.damaged(run_id)

    def explain(self, verb: str, error: Exception) -> StoreError:
        if isinstance(error, StoreError):
            return StoreError(*error.args)
        return StoreError(f"cannot {verb} the journal {self.database.address}: {describe(error)}")

    def parse(self, bodies: Sequence[bytes]) -> list[Event]:
        try:
            return [parse_event(line) for body in bodies for line in body.splitlines()]
        except ValueError as error:
            raise self._unreadable() from error

    def parse_message(self, number: int, body: bytes) -> InboxMessage:
        (message,) = self.parse([body])
        if not isinstance(message, Message):
            raise self._unreadable()
        return InboxMessage(number, message)

    def damaged(self, run_id: str) -> StoreError:
        return StoreError(
            f"{self.database.address} is damaged (a row of run {quote(run_id)} is missing); "
            "restore it from a backup"
        )

    def _unreadable(self) -> StoreError:
        return StoreError(
            f"{self.database.address} holds an event that this version cannot read; "
            "upgrade teamrunner"
        )

    def _renewed(
        self, owners: Sequence[_Owner], found: Mapping[int, bool], since: tuple[float, float]
    ) -> None:
        """`found` has the owners that still are, and whether each one's lease was renewed."""
        for owner in owners:
            if found.get(owner.token):
                owner.leased(since, self.lease_seconds * _SURE_PART)
            # One that has left meanwhile, with nothing to write, freed its run itself.
            elif owner.token not in found and not owner.is_finished:
                owner.fail(_lost(owner.run_id))


class _Blobs:
    def __init__(self, backend: _Backend, run_id: str) -> None:
        self._backend = backend
        self._run_id = run_id

    async def put(self, key: str, data: bytes) -> None:
        owner = self._backend.owners.get(self._run_id)
        token = owner.token if owner and owner.is_taken else None
        values = {"run": self._run_id.encode(), "owner": token, "key": key.encode(), "data": data}
        if not await self._backend.query(self._run_id, _PUT_BLOB, values):
            raise _lost(self._run_id) if token else unknown_run(self._run_id)

    async def get(self, key: str) -> bytes:
        values = {"run": self._run_id.encode(), "key": key.encode()}
        for (data,) in await self._backend.query(self._run_id, _GET_BLOB, values):
            return bytes(data)
        raise KeyError(f"run {quote(self._run_id)} has no blob {key}")


def _statements(batches: Sequence[Batch]) -> Iterator[list[Batch]]:
    """Group batches in order. A statement can change a run's row only once."""
    some: dict[BatchJournal, Batch] = {}
    size = 0
    for batch in batches:
        if some and (batch.journal in some or size + batch.size > _STATEMENT_BYTES):
            yield list(some.values())
            some, size = {}, 0
        some[batch.journal] = batch
        size += batch.size
    if some:
        yield list(some.values())


def _infos(rows: Sequence["pg.Row"]) -> list[RunInfo]:
    return [
        info_of(
            name.decode(),
            json.loads(summary),
            Head(*head),
            owned=owned,
            answered=answered,
            cancelled=cancelled,
        )
        for name, summary, owned, answered, cancelled, *head in rows
    ]


def _lost(run_id: str) -> StoreError:
    return StoreError(
        f"run {quote(run_id)} is no longer owned: its lease ran out, and another owner took it"
    )


def _token() -> int:
    return 1 + secrets.randbits(62)


def _tokens(owners: Sequence[_Owner]) -> str:
    return _array(str(owner.token) for owner in owners)


def _ids(run_ids: Collection[str]) -> str:
    return _array(rf"\\x{run_id.encode().hex()}" for run_id in run_ids)


def _array(items: Iterator[str]) -> str:
    """Write an array whose items need no quoting."""
    return f"{{{','.join(items)}}}"
