"""Journals of format 1, written as 0.1.0 documented it, and reading any journal's rows."""

import json
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

FIXTURES = {n: Path(__file__).parents[1] / f"data/format-{n}/journal/runs.db" for n in (1, 2)}
_SCHEMA = """
PRAGMA application_id = 0x546D526E;
PRAGMA user_version = 1;
CREATE TABLE runs (run_id TEXT PRIMARY KEY, checksum INTEGER NOT NULL, body TEXT NOT NULL);
CREATE TABLE heads (run_id TEXT PRIMARY KEY, checksum INTEGER NOT NULL, body TEXT NOT NULL);
CREATE TABLE batches (
    run_id TEXT, number INTEGER, checksum INTEGER NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (run_id, number)
);
PRAGMA journal_mode = WAL;
"""


def without_ids(event):
    fields = json.loads(event.to_json())
    del fields["attempt_id"], fields["call"]
    if event.type == "run_started":
        # It is the key of a blob, and format 1 has no blobs.
        del fields["verification"]["project"]
        for attempt in (attempt for task in fields["tasks"] for attempt in task["history"]):
            del attempt["id"]
    return json.dumps(fields)


def write_format_1(path, runs, per_batch=3):
    """Make a journal from a dict of each run's events."""

    def insert(table, run_id, number, body):
        row = run_id, *[number] * bool(number), checksum(run_id, number, body), body
        connection.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)

    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(_SCHEMA)
        for run_id, events in runs.items():
            first, last, starts = events[0], events[-1], range(0, len(events), per_batch)
            for number, start in enumerate(starts, 1):
                body = "\n".join(map(without_ids, events[start : start + per_batch]))
                insert("batches", run_id, number, body)
            summary = {"goal": first.goal, "team": first.team, "metadata": first.metadata}
            insert("runs", run_id, 0, json.dumps(summary | {"started_at": first.time}))
            head = {"batches": len(starts), "stop_reason": getattr(last, "stop_reason", None)}
            insert("heads", run_id, 0, json.dumps(head | {"updated_at": last.time}))


def append_batch(path, run_id, body):
    """Add lines to a run, which is then interrupted."""
    ((head,),) = query(path, "SELECT body FROM heads WHERE run_id = ?", run_id)
    number = json.loads(head)["batches"] + 1
    head = json.dumps(json.loads(head) | {"batches": number, "stop_reason": None})
    row = run_id, number, checksum(run_id, number, body), body
    query(path, "INSERT INTO batches VALUES (?, ?, ?, ?)", *row)
    query(path, "REPLACE INTO heads VALUES (?, ?, ?)", run_id, checksum(run_id, 0, head), head)


def checksum(run_id, number, body):
    return zlib.crc32(f"{run_id}\n{number}\n{body}".encode())


def query(path, statement, *values):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def format_of(path):
    return query(path, "PRAGMA user_version")[0][0]


def dump(path):
    with closing(sqlite3.connect(path)) as connection:
        return [format_of(path), *connection.iterdump()]


def events_as_documented(path, run_id):
    """Read a run as docs/journal-format.md tells other tools to."""
    statement = "SELECT number, checksum, body FROM batches WHERE run_id = ? ORDER BY number"
    for number, stored, body in query(path, statement, run_id):
        assert checksum(run_id, number, body) == stored
        yield from map(json.loads, filter(None, body.split("\n")))
