"""The rows of format 1, which docs/journal-format.md describes. Each is checked as it is read."""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from sqlite3 import Connection
from typing import Any, NamedTuple, get_args

from pydantic import TypeAdapter
from pydantic_core import to_json

from teamrunner.core.events import Event, RunStarted, StopReason, parse_event
from teamrunner.core.text import quote
from teamrunner.store.database import Refusal, damaged

# Python lets go of the GIL for each statement, and a busy event loop is slow to give it back.
_ROWS_PER_STATEMENT = 200


class Head(NamedTuple):
    """How far a run has come."""

    batches: int
    updated_at: float
    stop_reason: StopReason | None


@dataclass(slots=True)
class Batch:
    """Events of one run that share a row. The first batch brings the run's `summary`."""

    run_id: str
    number: int
    summary: bytes | None = None
    lines: list[bytes] = field(default_factory=list)
    updated_at: float = 0.0
    stop_reason: StopReason | None = None


@cache
def serialisers() -> dict[type, Callable[..., bytes]]:
    """For each kind of event, what writes the JSON of `to_json` without searching the union."""
    return {kind: TypeAdapter(kind).serializer.to_json for kind in get_args(Event)}


def summary_of(event: Event) -> bytes:
    if not isinstance(event, RunStarted):
        raise ValueError(f"a run's first event must be run_started, not {event.type}")
    fields = {"goal": event.goal, "team": event.team, "metadata": event.metadata}
    return to_json({"started_at": event.time, **fields})


def write(connection: Connection, batches: Sequence[Batch]) -> None:
    """Store the batches in one transaction."""
    runs, heads, rows = [], {}, []
    for batch in batches:
        run_id, number = batch.run_id, batch.number
        if batch.summary is not None:
            runs.append((run_id, _checksum(run_id, 0, batch.summary), batch.summary))
        head = to_json(Head(number, batch.updated_at, batch.stop_reason)._asdict())
        heads[run_id] = run_id, _checksum(run_id, 0, head), head
        body = b"\n".join(batch.lines)
        rows.append((run_id, number, _checksum(run_id, number, body), body))
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        _insert(connection, "INSERT INTO runs VALUES {}", runs)
        _insert(connection, "INSERT INTO batches VALUES {}", rows)
        upsert = "ON CONFLICT (run_id) DO UPDATE SET checksum=excluded.checksum, body=excluded.body"
        _insert(connection, f"INSERT INTO heads VALUES {{}} {upsert}", list(heads.values()))


def delete(connection: Connection, run_ids: Sequence[str]) -> None:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for table in ("runs", "heads", "batches"):
            connection.executemany(f"DELETE FROM {table} WHERE run_id = ?", zip(run_ids))


def heads(connection: Connection) -> dict[str, Head]:
    return {id_: _head(body) for id_, body in _bodies(connection, "heads").items()}


def summaries(connection: Connection) -> dict[str, tuple[dict[str, Any], Head]]:
    """Return every run's summary and head, without reading any event."""
    bodies, reached = _bodies(connection, "runs"), heads(connection)
    for run_id in bodies.keys() ^ reached.keys():
        raise _lacks_a_row(run_id)
    return {run_id: (json.loads(body), reached[run_id]) for run_id, body in bodies.items()}


def find(connection: Connection, run_id: str) -> tuple[bytes, Head] | None:
    """Return a run's summary, as it is stored, and its head."""
    summary = _bodies(connection, "runs", run_id).get(run_id)
    body = _bodies(connection, "heads", run_id).get(run_id)
    query = "SELECT max(number) FROM batches WHERE run_id = ?"
    (last,) = connection.execute(query, (run_id,)).fetchone()
    if summary is None and body is None and last is None:
        return None
    if summary is None or body is None or (head := _head(body)).batches != last:
        raise _lacks_a_row(run_id)
    return summary, head


def batches(connection: Connection, run_id: str, head: Head, after: int = 0) -> Iterator[bytes]:
    """Yield the body of each batch whose number is above `after`."""
    query = (
        "SELECT number, checksum, CAST(body AS BLOB) FROM batches "
        "WHERE run_id = ? AND number > ? ORDER BY number"
    )
    with closing(connection.execute(query, (run_id, after))) as cursor:
        for expected in range(after + 1, head.batches + 1):
            number, checksum, body = cursor.fetchone() or (None, None, None)
            if number != expected:
                raise _lacks_a_row(run_id)
            yield _checked(run_id, number, checksum, body)


def events_of(body: bytes) -> list[Event]:
    try:
        return [parse_event(line) for line in body.split(b"\n")]
    except ValueError as error:
        # The checksum held, so this is what was written.
        raise Refusal("holds an event that this version cannot read; upgrade teamrunner") from error


def _head(body: bytes) -> Head:
    # A later version may have added fields.
    fields = json.loads(body)
    return Head(fields["batches"], fields["updated_at"], fields["stop_reason"])


def _insert(connection: Connection, statement: str, rows: Sequence[tuple[object, ...]]) -> None:
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        some = rows[start : start + _ROWS_PER_STATEMENT]
        row = f"({'?, ' * (len(some[0]) - 1)}CAST(? AS TEXT))"
        connection.execute(statement.format(", ".join([row] * len(some))), [*chain(*some)])


def _bodies(connection: Connection, table: str, *only: str) -> dict[str, bytes]:
    query = f"SELECT CAST(run_id AS BLOB), checksum, CAST(body AS BLOB) FROM {table}"
    bodies = {}
    for name, checksum, body in connection.execute(query + " WHERE run_id = ?" * len(only), only):
        run_id = (name or b"").decode()
        bodies[run_id] = _checked(run_id, 0, checksum, body)
    return bodies


def _checksum(run_id: str, number: int, body: bytes) -> int:
    # To format the id would give the name of an enum's member, where SQLite stores its value.
    return zlib.crc32(body, zlib.crc32(b"%b\n%d\n" % (run_id.encode(), number)))


def _checked(run_id: str, number: int, checksum: object, body: bytes | None) -> bytes:
    if body is None or checksum != _checksum(run_id, number, body):
        raise damaged(f"a row of run {quote(run_id)} has been altered")
    return body


def _lacks_a_row(run_id: str) -> Refusal:
    return damaged(f"a row of run {quote(run_id)} is missing")
