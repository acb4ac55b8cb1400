"""What `SQLiteStore` adds to the protocol, within one process."""

import asyncio
import os
import random
import shutil
import sqlite3
import stat
import threading
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import anyio
import pytest

from teamrunner import (
    FatalError,
    RunBusyError,
    SQLiteStore,
    StoreError,
    TeamConfigError,
    UnknownRunError,
)
from teamrunner.store.blobs import put_blob
from teamrunner.store.protocol import own
from tests.store.recording import files_of, followed, keep, notice, post, recorded, stored_runner
from tests.support.teams import Script, plan, task

pytestmark = pytest.mark.anyio
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def bodies(store):
    with closing(sqlite3.connect(store.path)) as connection:
        return [body for (body,) in connection.execute("SELECT body FROM batches ORDER BY rowid")]


async def keep_unflushed(store, events):
    async with store.take("job") as journal:
        journal.append(events)


def remove(store, *suffixes):
    for suffix in suffixes:
        Path(f"{store.path}{suffix}").unlink()


# Commits


async def test_a_batch_holds_its_events_as_lines_of_json(store):
    await keep(store, events := (await recorded())[0])
    assert "\n".join(bodies(store)) == "\n".join(event.to_json() for event in events)


async def test_flushes_that_wait_for_a_commit_share_the_next_and_none_returns_early(store):
    events, _ = await recorded()

    async def step(seq):
        journal.append([notice(seq)])
        await journal.flush()
        assert any(f'"seq":{seq},' in body for body in bodies(store))

    async with store.take("job") as journal, anyio.create_task_group() as group:
        journal.append(events[:1])
        with closing(sqlite3.connect(store.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            for seq in range(2, 102):
                group.start_soon(step, seq)
            await anyio.wait_all_tasks_blocked()
    assert len(await store.events("job")) == 101
    assert len(bodies(store)) <= 2


async def test_a_flush_waits_for_the_commit_and_a_cancelled_one_loses_nothing(store):
    events, _ = await recorded()
    async with store.take("job") as journal:
        with closing(sqlite3.connect(store.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            journal.append(events)
            with anyio.move_on_after(0.1) as scope:
                await journal.flush()
            assert scope.cancelled_caught
        await journal.flush()
        assert await store.events("job") == events


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("inside", [False, True])
async def test_a_task_that_is_cancelled_again_and_again_flushes_and_lets_go(store, inside):
    events, _ = await recorded()
    entered = asyncio.Event()

    async def run():
        async with store.take("job") as journal:
            journal.append(events)
            entered.set()
            await anyio.sleep_forever()

    task = asyncio.create_task(run())
    await (entered.wait() if inside else asyncio.sleep(0))
    while task.cancel():  # noqa: ASYNC110
        await asyncio.sleep(0)
    assert task.cancelled()
    async with store.take("job"):
        assert await store.events("job") == (events if inside else [])


@pytest.mark.parametrize("bad", [notice(3, "\ud800"), notice(3, 7), object()])
async def test_an_event_that_cannot_be_stored_ends_the_journal_at_a_clean_prefix(store, bad):
    events, _ = await recorded()
    async with store.take("job") as journal:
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


@pytest.mark.slow
async def test_storage_grows_in_line_with_the_work(tmp_path):
    sizes = []
    for tasks in (12, 48):
        events, _ = await recorded(tasks=tasks)
        store = SQLiteStore(tmp_path / f"{tasks}.db")
        await keep(store, events)
        sizes.append(store.path.stat().st_size)
    assert sizes[0] < sizes[1] < 4.2 * sizes[0]


@pytest.mark.slow
async def test_large_events_pass(store):
    events, _ = await recorded()
    events = [events[0], *(notice(seq, "é" * 2_000_000) for seq in (2, 3, 4))]
    async with store.take("job") as journal:
        for event in events:
            journal.append([event])
    assert await store.events("job") == events


async def test_a_message_is_received_again_if_its_events_were_lost(store):
    await keep(store, (await recorded())[0][:1])
    await post(store)
    async with store.take("job") as journal:
        journal.append([notice(2, 7)], acknowledge=(await journal.receive()).number)
        with pytest.raises(StoreError):
            await journal.receive()
    async with store.take("job") as journal:
        assert (await journal.receive()).number == 1


async def test_an_owner_that_waits_for_a_message_hears_of_a_failed_write(store):
    async def wait():
        with pytest.raises(StoreError):
            await journal.receive()

    async with store.take("job") as journal, anyio.create_task_group() as group:
        group.start_soon(wait)
        await anyio.wait_all_tasks_blocked()
        journal.append([notice(1)])


# Files


@posix
async def test_a_second_owner_is_refused_under_any_name_of_the_file(store, tmp_path):
    (tmp_path / "link.db").symlink_to(store.path)
    async with store.take("job"):
        for other in (store, SQLiteStore(store.path), SQLiteStore(tmp_path / "link.db")):
            with pytest.raises(RunBusyError, match='"job" is running'):
                await keep(other, [])
            await keep(other, [], "another")


@posix
@pytest.mark.parametrize("empty_file", [False, True])
async def test_files_are_private_and_folders_are_made(tmp_path, empty_file):
    store = SQLiteStore(tmp_path / "a b" / "ü?#%41" / "runs.db")
    if empty_file:
        store.path.parent.mkdir(parents=True)
        store.path.touch(0o644)
    events, _ = await recorded()
    async with store.take("job") as journal:
        journal.append(events)
        await journal.flush()
        modes = {p.name: stat.S_IMODE(p.stat().st_mode) for p in store.path.parent.iterdir()}
    assert modes == {f"runs.db{end}": 0o600 for end in ("", "-wal", "-shm", "-lock")}


@posix
async def test_an_idle_store_holds_no_thread_and_no_file(store):
    events, _ = await recorded()
    before, threads = len(os.listdir("/dev/fd")), set(threading.enumerate())
    await keep(store, events)
    await anext(store.follow("job"))
    assert len(os.listdir("/dev/fd")) <= before
    assert "teamrunner-journal" not in [each.name for each in set(threading.enumerate()) - threads]


@pytest.mark.parametrize("path", ["", ":memory:", None, b"runs.db", "a\0b"])
def test_a_store_needs_a_path(path):
    with pytest.raises(TeamConfigError, match="a store needs the path of a file"):
        SQLiteStore(path)


async def test_an_unknown_run_names_no_other_and_no_file_is_made(store):
    events, _ = await recorded()
    await keep(store, events, "job-42")
    store.path.with_name("runs.db-lock").unlink()
    before = files_of(store)
    for read in (store.result, store.events, store.delete, lambda id_: followed(store, id_)):
        with pytest.raises(UnknownRunError, match=r'^no run "job42" in the journal$'):
            await read("job42")
    assert files_of(store) == before


async def test_a_missing_journal_has_no_runs_and_stays_missing(tmp_path):
    store = SQLiteStore(tmp_path / "folder" / "runs.db")
    assert await store.runs() == []
    uses = [store.result, store.events, store.delete, store.unread]
    for read in (*uses, lambda id_: followed(store, id_), lambda id_: post(store, id_)):
        with pytest.raises(UnknownRunError, match="there is no journal at"):
            await read("job")
    assert not store.path.parent.exists()


async def test_no_files_pile_up_and_local_files_names_each(store):
    events, _ = await recorded()
    async with store.take("job") as journal:
        journal.append(events)
        await journal.flush()
        files = await anyio.to_thread.run_sync(store.local_files)
        assert files[0] == store.path.resolve()
        assert {file.resolve() for file in store.path.parent.iterdir()} < set(files)
    await keep(store, events, "another")
    assert set(files_of(store)) == {"runs.db", "runs.db-lock"}


@asyncio_only
async def test_a_retry_on_a_disk_that_is_still_full_pays_for_nothing(store, monkeypatch):
    runner = stored_runner(store, worker := Script("one", "two", FatalError("no"), "three"))
    await runner.run_until_done("Go", tasks=["a"], run_id="finished")
    await runner.run_until_done("Go", tasks=["b", "c"], run_id="job")
    disk = SimpleNamespace(total=10**9, free=4_096)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)

    result = await runner.resume("job")
    assert (result.stop_reason, result.output, len(worker.calls)) == ("error", "two", 3)
    assert "has only 4,096 bytes to grow by; see that its disk has room" in result.error
    assert (await runner.resume("finished")).output == "one"
    disk.total = disk.free = 0
    assert (await runner.resume("job")).output == "two\n\nthree"


@posix
@asyncio_only
@pytest.mark.parametrize("suffixes", [[""], ["-wal"], ["", "-wal", "-shm", "-lock"]], ids=str)
async def test_a_run_does_not_go_on_in_a_journal_that_was_removed(store, suffixes):
    worker = Script(lambda prompt: remove(store, *suffixes) or "paid for")
    result = await stored_runner(store, worker).run_until_done("Go", tasks=["a", "b"])
    assert (result.stop_reason, result.output, len(worker.calls)) == ("error", "paid for", 1)
    assert "removed or replaced while in use" in result.error


@posix
@asyncio_only
async def test_a_run_in_a_removed_journal_does_not_harm_a_new_one(store):
    events, _ = await recorded()
    async with store.take("old") as old:
        old.append(events[:1])
        await old.flush()
        remove(store, "")
        async with store.take("job") as new:
            new.append(events[:3])
            await new.flush()
            old.append([notice(2)])
            with pytest.raises(StoreError, match="removed or replaced"):
                await old.flush()
        new_store = SQLiteStore(store.path)
        await keep(new_store, events[3:])
    assert [run.run_id for run in await store.runs()] == ["job"]
    assert await store.events("job") == events


@posix
@asyncio_only
async def test_of_two_owners_after_the_locks_were_removed_only_one_goes_on(store):
    events, _ = await recorded()
    await keep(store, events[:1])
    async with store.take("job") as first:
        remove(store, "-lock")
        await keep(SQLiteStore(store.path), [notice(2, "second")])
        first.append([notice(2, "first")])
        with pytest.raises(StoreError, match="has a second writer"):
            await first.flush()
    assert (await store.events("job"))[1:] == [notice(2, "second")]


# Erasing


async def test_what_is_deleted_is_in_no_file(store):
    events, _ = await recorded()
    await keep(store, [events[0], notice(2, "a secret")])
    await post(store, "job", "a secret")
    await put_blob(store.blobs("job"), b"a secret" * 2_000)
    await keep(store, events, "other")
    await store.delete("job")
    assert not any(b"a secret" in content for content in files_of(store).values())
    assert await store.events("other") == events


async def test_delete_takes_the_blobs_of_a_run_that_never_started_once_it_has_no_owner(store):
    await keep(store, (await recorded())[0][:1])
    async with store.take("died"):
        await put_blob(store.blobs("died"), b"a secret")
    async with store.take("starting"):
        key = await put_blob(store.blobs("starting"), b"an attachment")
        await store.delete("job")
    assert not any(b"a secret" in content for content in files_of(store).values())
    assert await store.blobs("starting").get(key) == b"an attachment"


@asyncio_only
@pytest.mark.slow
async def test_rows_that_have_moved_between_pages_leave_no_copy(store):
    (started, *_), _ = await recorded()
    dice, names = random.Random(1), [f"run-{n:02}" for n in range(40)]
    async with AsyncExitStack() as stack:
        journals = {name: await stack.enter_async_context(store.take(name)) for name in names}
        for seq, name in enumerate([*names, *dice.choices(names, k=700)]):
            text = f"<{name}>" * dice.randrange(1, 180)
            journals[name].append([notice(seq, text) if seq >= 40 else replace(started, goal=text)])
            await journals[name].flush()
    for name in dice.sample(names, len(names)):
        await store.delete(name)
        assert f"<{name}>".encode() not in store.path.read_bytes(), name


async def test_a_new_run_opens_one_connection_beside_the_writers(store, monkeypatch):
    async with own(store, "first"):
        connect = Mock(wraps=sqlite3.connect)
        monkeypatch.setattr(sqlite3, "connect", connect)
        async with own(store, "second") as (_, stored):
            assert (stored, connect.call_count) == ([], 1)


async def test_to_wait_for_a_message_reads_nothing_until_there_is_one(store, monkeypatch):
    await keep(store, (await recorded())[0][:1])
    async with store.take("job") as journal, anyio.create_task_group() as group:
        monkeypatch.setattr(anyio.to_thread, "run_sync", None)
        group.start_soon(journal.receive)
        await anyio.wait_all_tasks_blocked()
        monkeypatch.undo()
        await post(store)


# Threads


async def test_slow_listings_take_three_threads_and_hold_up_no_run(store, monkeypatch):
    find, listing, free = SQLiteStore._find, [], threading.Event()

    def slow(*arguments):
        listing.append(threading.current_thread())
        free.wait()
        return find(*arguments)

    monkeypatch.setattr(SQLiteStore, "_find", slow)
    async with anyio.create_task_group() as group:
        try:
            for _ in range(50):
                group.start_soon(store.runs)
            await anyio.wait_all_tasks_blocked()
            runner = stored_runner(store, lead=Script(plan(task("a"))))
            assert (await runner.run_until_done("Write it", run_id="job")).success
            await put_blob(store.blobs("job"), b"data")
            assert len(listing) == 3
        finally:
            free.set()
    assert len(listing) == 50


async def test_writes_that_wait_for_the_file_hold_up_no_read(store):
    await keep(store, events := (await recorded())[0])
    async with anyio.create_task_group() as group:
        with closing(sqlite3.connect(store.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            for _ in range(50):
                group.start_soon(post, store)
            await anyio.wait_all_tasks_blocked()
            assert (await store.events("job"), await store.unread("job")) == (events, [])
    assert len(await store.unread("job")) == 50


def test_a_store_serves_one_kind_of_event_loop_after_another(tmp_path):
    store = SQLiteStore(tmp_path / "runs.db")
    # The error keeps the frames of the first loop alive.
    with pytest.raises(UnknownRunError) as kept:
        anyio.run(store.result, "job", backend="asyncio")
    assert anyio.run(store.runs, backend="trio") == [], kept
