import os
import sqlite3
from contextlib import closing

import anyio
import pytest

from teamrunner.store.protocol import RunBusyError
from tests.store.recording import followed, keep, notice, recorded

pytestmark = pytest.mark.anyio
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork or resource limits")


@pytest.fixture
def anyio_backend():
    return "asyncio"


def hear(process):
    return process.stdout.readline().strip()


def tell(process):
    print(file=process.stdin, flush=True)


def start_together(processes):
    assert {hear(process) for process in processes} == {"ready"}
    for process in processes:
        tell(process)
    return sorted(hear(process) for process in processes)


async def statuses(store):
    return [run.status for run in await store.runs()]


@pytest.mark.parametrize("fork", ["", pytest.param("a child lives on", marks=posix)])
async def test_an_owner_blocks_others_until_it_is_killed(store, spawn, fork):
    owner = spawn("hold", "job", fork)
    assert start_together([owner]) == ["owner"]
    assert await statuses(store) == ["running"]
    with pytest.raises(RunBusyError):
        await keep(store, [])
    owner.kill()
    owner.wait()
    assert await statuses(store) == ["interrupted"]
    assert len(await followed(store)) == 3
    async with store.own("job") as journal:
        assert len(journal.stored) == 3


async def test_of_two_that_start_one_id_only_one_owns_it(spawn):
    assert start_together([spawn("hold", "job") for _ in range(2)]) == ["busy", "owner"]


async def test_a_lock_outlasts_reads_and_other_runs_in_its_process(store, spawn):
    events, _ = await recorded()
    async with store.own("job"):
        await keep(store, events[:3], "other")
        assert await statuses(store) == ["interrupted"]
        assert start_together([spawn("hold", "job")]) == ["busy"]


async def test_looking_at_a_run_never_fails_its_owner(store, spawn):
    events, _ = await recorded()
    await keep(store, events[:1])
    watcher = spawn("watch")
    assert hear(watcher) == "ready"
    for seq in range(2, 102):
        await keep(store, [notice(seq)])
    assert len(await store.events("job")) == 101
    assert watcher.poll() is None


async def test_a_kill_keeps_all_that_was_flushed_and_splits_no_append(store, spawn):
    writer = spawn("write_on")
    heard = [hear(writer) for _ in range(40)]
    writer.kill()
    flushed = int([*heard, *writer.stdout][-1])
    seqs = [event.seq for event in await store.events("job")]
    assert seqs == list(range(1, len(seqs) + 1))
    assert len(seqs) in (flushed, flushed + 3)


async def test_the_log_of_a_deleted_journal_is_not_replayed(store, spawn):
    owner = spawn("hold", "job")
    start_together([owner])
    owner.kill()
    owner.wait()
    store.path.unlink()
    events, _ = await recorded()
    await keep(store, events, "new")
    assert [run.run_id for run in await store.runs()] == ["new"]


@posix
async def test_a_write_that_finds_no_room_stops_its_run_for_good_and_no_other(store, spawn):
    writer = spawn("fill")
    errors = writer.stdout.read().splitlines()
    assert writer.wait() == 0
    assert len(errors) == 2
    assert all("see that its disk has room" in error for error in errors)
    assert (await store.result("bystander")).success
    await keep(store, [notice(2, "goes on")])
    assert (await store.events("job"))[1:] == [notice(2, "goes on")]


@posix
async def test_a_thousand_runs_fit_in_256_descriptors(store, spawn):
    owner = spawn("crowd")
    assert hear(owner) == "owner"
    assert await statuses(store) == ["running"] * 1_000
    tell(owner)
    assert owner.wait() == 0
    assert await statuses(store) == ["interrupted"] * 1_000


async def test_eight_processes_write_while_a_ninth_follows(store, spawn):
    writers = {f"run-{n}": spawn("hold", f"run-{n}") for n in range(8)}
    assert start_together(writers.values()) == ["owner"] * 8
    expected, _ = await recorded()
    seen = {run_id: [] for run_id in writers}

    async def follow(run_id):
        async for event in store.follow(run_id):
            seen[run_id].append((event.run_id, event.seq, event.type))
            if event.seq == 3:
                tell(writers[run_id])

    async with anyio.create_task_group() as group:
        for run_id in writers:
            group.start_soon(follow, run_id)
    assert seen == {id_: [(id_, event.seq, event.type) for event in expected] for id_ in writers}
    assert [writer.wait() for writer in writers.values()] == [0] * 8
    assert await statuses(store) == ["ended"] * 8
    with closing(sqlite3.connect(store.path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)
