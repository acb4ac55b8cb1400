import asyncio
import os
import sqlite3
import stat
import threading
from contextlib import closing
from copy import deepcopy
from dataclasses import replace

import anyio
import pytest

from teamrunner import TeamConfigError
from teamrunner.core.events import TextDelta
from teamrunner.store.protocol import RunBusyError, StoreError
from teamrunner.store.sqlite import SQLiteStore
from tests.store.recording import files_of, keep, notice, recorded

pytestmark = pytest.mark.anyio
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


def bodies(store):
    with closing(sqlite3.connect(store.path)) as connection:
        return [body for (body,) in connection.execute("SELECT body FROM batches ORDER BY rowid")]


async def test_the_next_owner_gets_what_was_stored(store):
    events, _ = await recorded()
    async with store._own("job") as journal:
        assert journal.stored == []
        journal.append(events[:5])
    async with SQLiteStore(store.path)._own("job") as journal:
        assert journal.stored == events[:5]
        journal.append(events[5:])
    assert await store.events("job") == events
    assert "\n".join(bodies(store)) == "\n".join(event.to_json() for event in events)


async def test_text_deltas_are_left_out(store):
    events, _ = await recorded()
    await keep(store, [events[0], TextDelta("a", seq=2), notice(3)])
    assert await store.events("job") == [events[0], notice(3)]


async def test_an_event_is_stored_as_it_was_when_appended(store):
    (started, *_), _ = await recorded()
    before = deepcopy(started)
    async with store._own("job") as journal:
        journal.append([started])
        started.metadata["user"] = "changed"
    assert await store.events("job") == [before]
    assert (await store.runs())[0].metadata == before.metadata


async def test_events_become_durable_without_a_flush(store):
    events, _ = await recorded()
    async with store._own("job") as journal:
        journal.append(events[:1])
        assert await anext(store.follow("job")) == events[0]


async def test_hundreds_of_flushes_share_commits_and_none_returns_early(store):
    events, _ = await recorded()

    async def step(seq):
        journal.append([notice(seq)])
        await journal.flush()
        assert any(f'"seq":{seq},' in body for body in bodies(store))

    async with store._own("job") as journal, anyio.create_task_group() as group:
        journal.append(events[:1])
        for seq in range(2, 302):
            group.start_soon(step, seq)
    assert len(await store.events("job")) == 301
    assert len(bodies(store)) < 150


async def test_a_flush_waits_for_the_commit_and_a_cancelled_one_loses_nothing(store):
    events, _ = await recorded()
    async with store._own("job") as journal:
        with closing(sqlite3.connect(store.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            journal.append(events)
            with anyio.move_on_after(0.1) as scope:
                await journal.flush()
            assert scope.cancelled_caught
        await journal.flush()
        assert await store.events("job") == events


async def test_a_cancelled_owner_flushes_and_lets_go(store):
    events, _ = await recorded()
    with anyio.CancelScope() as scope:
        async with store._own("job") as journal:
            journal.append(events)
            scope.cancel()
            await anyio.sleep_forever()
    async with store._own("job") as journal:
        assert journal.stored == events


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("inside", [False, True])
async def test_a_task_that_is_cancelled_again_and_again_flushes_and_lets_go(store, inside):
    events, _ = await recorded()
    entered = asyncio.Event()

    async def run():
        async with store._own("job") as journal:
            journal.append(events)
            entered.set()
            await anyio.sleep_forever()

    task = asyncio.create_task(run())
    await (entered.wait() if inside else asyncio.sleep(0))
    while task.cancel():  # noqa: ASYNC110
        await asyncio.sleep(0)
    assert task.cancelled()
    async with store._own("job") as journal:
        assert journal.stored == (events if inside else [])


@pytest.mark.parametrize("bad", [notice(3, "\ud800"), notice(3, 7), object()])
async def test_an_event_that_cannot_be_stored_ends_the_journal_at_a_clean_prefix(store, bad):
    events, _ = await recorded()
    async with store._own("job") as journal:
        journal.append(events[:1])
        journal.append([notice(2), bad])
        for seq in (4, 5):
            with pytest.raises(StoreError, match="cannot write the journal"):
                await journal.flush()
            journal.append([notice(seq)])
    assert await store.events("job") == events[:1]


async def test_leaving_raises_a_failure_that_no_flush_has(store):
    with pytest.raises(StoreError, match="first event must be run_started"):
        await keep_unflushed(store, [notice(1)])
    assert await store.runs() == []


async def keep_unflushed(store, events):
    async with store._own("job") as journal:
        journal.append(events)


async def test_a_journal_takes_nothing_after_its_block(store):
    events, _ = await recorded()
    async with store._own("job") as journal:
        journal.append(events[:1])
    journal.append(events[1:])
    with pytest.raises(StoreError, match="no longer owned"):
        await journal.flush()
    assert await store.events("job") == events[:1]


@posix
async def test_a_second_owner_is_refused_under_any_name_of_the_file(store, tmp_path):
    (tmp_path / "link.db").symlink_to(store.path)
    async with store._own("job"):
        for other in (store, SQLiteStore(store.path), SQLiteStore(tmp_path / "link.db")):
            with pytest.raises(RunBusyError, match='"job" is running'):
                await keep(other, [])
            await keep(other, [], "another")


async def test_any_run_id_is_safe_and_no_files_pile_up(store):
    events, _ = await recorded()
    ids = ["../up", "a/b", "CON", "job", "JOB", "1", "01", "'; --", "🙂" * 200, "a\0b", "a\nb", ""]
    for run_id in ids:
        await keep(store, [replace(events[0], goal=run_id)], run_id)
    assert {run.run_id: run.goal for run in await store.runs()} == {id_: id_ for id_ in ids}
    assert [(await store.events(run_id))[0].goal for run_id in ids] == ids
    assert set(files_of(store)) == {"runs.db", "runs.db-lock"}


@posix
@pytest.mark.parametrize("empty_file", [False, True])
async def test_files_are_private_and_folders_are_made(tmp_path, empty_file):
    store = SQLiteStore(tmp_path / "a b" / "ü?#%41" / "runs.db")
    if empty_file:
        store.path.parent.mkdir(parents=True)
        store.path.touch(0o644)
    events, _ = await recorded()
    async with store._own("job") as journal:
        journal.append(events)
        await journal.flush()
        modes = {p.name: stat.S_IMODE(p.stat().st_mode) for p in store.path.parent.iterdir()}
    assert modes == {f"runs.db{end}": 0o600 for end in ("", "-wal", "-shm", "-lock")}


@posix
async def test_an_idle_store_holds_no_thread_and_no_file(store):
    events, _ = await recorded()
    before = len(os.listdir("/dev/fd"))
    await keep(store, events)
    await anext(store.follow("job"))
    assert len(os.listdir("/dev/fd")) <= before
    assert "teamrunner-journal" not in [thread.name for thread in threading.enumerate()]


async def test_storage_grows_in_line_with_the_work(tmp_path):
    sizes = []
    for tasks in (12, 48):
        events, _ = await recorded(tasks=tasks)
        store = SQLiteStore(tmp_path / f"{tasks}.db")
        await keep(store, events)
        sizes.append(store.path.stat().st_size)
    assert sizes[0] < sizes[1] < 4.2 * sizes[0]


async def test_large_events_pass(store):
    events, _ = await recorded()
    events = [events[0], *(notice(seq, "é" * 2_000_000) for seq in (2, 3, 4))]
    async with store._own("job") as journal:
        for event in events:
            journal.append([event])
    assert await store.events("job") == events


@pytest.mark.parametrize("path", ["", ":memory:", None, b"runs.db", "a\0b"])
def test_a_store_needs_a_path(path):
    with pytest.raises(TeamConfigError, match="a store needs the path of a file"):
        SQLiteStore(path)
