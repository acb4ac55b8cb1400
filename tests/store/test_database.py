"""A file that is not a sound journal is refused, and left as it is."""

import json
import random
import shutil
import sqlite3
import zlib
from contextlib import closing

import pytest

from teamrunner.store.protocol import StoreError
from teamrunner.store.sqlite import SQLiteStore
from tests.store.recording import files_of, followed, keep, post, recorded

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def change(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


async def assert_refused(path, why, *, listing=True):
    store = SQLiteStore(path)
    before = files_of(store)
    uses = [store.result, store.events, store.delete, lambda _: followed(store)]
    uses += [lambda _: keep(store, []), *[lambda _: store.runs()] * listing]
    for use in uses:
        with pytest.raises(StoreError, match=why) as caught:
            await use("job")
        assert str(path) in str(caught.value)
    # The index of a log is rebuilt by whoever reads it.
    after = files_of(store)
    before.pop("runs.db-shm", None), after.pop("runs.db-shm", None)
    assert after == before


@pytest.fixture
async def path(store):
    events, _ = await recorded(tasks=8)
    await keep(store, events)
    return store.path


@pytest.mark.parametrize("content", [b"x", b'{"runs": []}\n', b"\0" * 8_192, b"notes\n" * 9_000])
async def test_another_kind_of_file_is_refused(store, content):
    store.path.write_bytes(content)
    await assert_refused(store.path, "is not a teamrunner journal")


@pytest.mark.parametrize("mode", ["DELETE", "WAL"])
async def test_another_database_is_refused(store, mode):
    change(store.path, f"PRAGMA journal_mode={mode}; PRAGMA user_version=1; CREATE TABLE runs (a)")
    await assert_refused(store.path, "is not a teamrunner journal")


async def test_the_log_of_another_database_is_not_folded_in(store, tmp_path_factory):
    live = tmp_path_factory.mktemp("live")
    with closing(sqlite3.connect(live / "runs.db")) as connection:
        connection.executescript("PRAGMA journal_mode=WAL; CREATE TABLE notes (a)")
        shutil.copytree(live, store.path.parent, dirs_exist_ok=True)
    await assert_refused(store.path, "is not a teamrunner journal")


async def test_a_folder_is_refused(tmp_path):
    with pytest.raises(StoreError, match="is not a file"):
        await keep(SQLiteStore(tmp_path), [])


async def test_a_path_below_a_file_is_refused(path):
    with pytest.raises(StoreError, match="cannot open the journal"):
        await keep(SQLiteStore(path / "runs.db"), [])


async def test_a_newer_format_is_refused(path):
    change(path, "PRAGMA user_version = 3")
    await assert_refused(path, "format 3.*upgrade teamrunner")


async def test_fields_that_a_later_version_adds_are_passed_over(store, path):
    before = await store.runs(), await store.events("job")
    with closing(sqlite3.connect(path)) as connection, connection:
        for table, number in ("runs", "0"), ("heads", "0"), ("batches", "number"):
            rows = connection.execute(f"SELECT rowid, {number}, body FROM {table}").fetchall()
            for row, place, body in rows:
                lines = (json.dumps(json.loads(line) | {"new": 1}) for line in body.split("\n"))
                text = "\n".join(lines)
                values = text, zlib.crc32(f"job\n{place}\n{text}".encode()), row
                connection.execute(f"UPDATE {table} SET body=?, checksum=? WHERE rowid=?", values)
    assert (await store.runs(), await store.events("job")) == before


async def test_an_event_of_a_later_version_is_refused(path):
    body = '{"type":"from_the_future"}'
    checksum = zlib.crc32(f"job\n2\n{body}".encode())
    change(path, f"UPDATE batches SET body = '{body}', checksum = {checksum} WHERE number = 2")
    await assert_refused(path, "cannot read; upgrade", listing=False)


@pytest.mark.parametrize(
    ("script", "listing"),
    [
        ("DELETE FROM batches WHERE number = 1", False),
        ("DELETE FROM batches WHERE number = 5", False),
        ("DELETE FROM batches WHERE number = (SELECT max(number) FROM batches)", False),
        ("UPDATE batches SET body = replace(body, 'too short', 'too sharp')", False),
        ("UPDATE batches SET body = 7 WHERE number = 5", False),
        ("DELETE FROM runs; DELETE FROM heads", False),
        ("DROP TABLE batches", False),
        ("DELETE FROM runs", True),
        ("DELETE FROM heads", True),
        ("UPDATE runs SET body = replace(body, 'Write', 'Wrote')", True),
        ("UPDATE heads SET body = replace(body, 'done', 'error')", True),
        ("UPDATE heads SET run_id = CAST(x'ff' AS TEXT)", True),
    ],
)
async def test_a_missing_or_altered_row_is_found(path, script, listing):
    change(path, script)
    await assert_refused(path, "is damaged", listing=listing)


async def test_a_truncated_file_is_refused(path):
    path.write_bytes(path.read_bytes()[:-4_096])
    await assert_refused(path, "is damaged")


async def test_no_new_run_is_written_to_a_file_with_a_bad_page(path):
    content = path.read_bytes()
    for start in range(4_096, len(content), 4_096):
        spoilt = content[:start] + b"\xaa" * 4_096 + content[start + 4_096 :]
        path.write_bytes(spoilt)
        with pytest.raises(StoreError, match="is damaged"):
            await keep(SQLiteStore(path), [], "new")
        assert path.read_bytes() == spoilt


@pytest.mark.slow
async def test_a_flipped_bit_never_changes_what_is_read(store, path):
    content, truth = path.read_bytes(), (await store.events("job"), await store.runs())
    used = [place for place, byte in enumerate(content) if byte]
    chance, refusals = random.Random(1), 0
    for place in chance.sample(used, 100) + chance.sample(used[:700], 100):
        spoilt = bytearray(content)
        spoilt[place] ^= 1 << chance.randrange(8)
        path.write_bytes(spoilt)
        try:
            assert (await store.events("job"), await store.runs()) == truth
        except StoreError:
            refusals += 1
    assert refusals > 80


@pytest.mark.parametrize("script", ["UPDATE inbox SET body = '{}'", "UPDATE inbox SET number = 2"])
async def test_a_missing_or_altered_message_is_found(store, path, script):
    await post(store)
    change(path, script)
    with pytest.raises(StoreError, match="is damaged"):
        await store.unread("job")
    async with store.take("job") as journal:
        with pytest.raises(StoreError, match="is damaged"):
            await journal.receive()
