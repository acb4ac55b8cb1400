import os
import sqlite3
from contextlib import closing

import anyio
import pytest

from teamrunner.store.protocol import RunBusyError
from tests.store.recording import followed, keep, notice, recorded, stored_runner
from tests.support.teams import Script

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
    async with store._own("job") as journal:
        assert len(journal.stored) == 3


async def test_of_two_that_start_one_id_only_one_runs_it(store, spawn):
    runners = [spawn("run", "job") for _ in range(2)]
    assert start_together(runners) == ["busy", "owner"]
    assert sorted(runner.communicate("\n")[0] for runner in runners) == ["", "done\n"]
    assert [event.type for event in await store.events("job")].count("lead_asked") == 1


async def test_a_lock_outlasts_reads_and_other_runs_in_its_process(store, spawn):
    events, _ = await recorded()
    async with store._own("job"):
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
    assert all("over 300,000 bytes; raise `ulimit -f`" in error for error in errors)
    assert (await store.result("bystander")).success
    await keep(store, [notice(2, "goes on")])
    assert (await store.events("job"))[1:] == [notice(2, "goes on")]


@posix
async def test_stores_that_use_up_the_descriptors_say_so(spawn):
    errors = spawn("scatter").stdout.read().splitlines()
    assert errors
    assert [error for error in errors if "raise `ulimit -n`" not in error] == []


@posix
async def test_a_run_is_not_resumed_up_against_a_limit_on_file_sizes(store, spawn):
    await keep(store, (await recorded())[0][:3])
    assert "cannot grow: this process may write no file of over" in spawn("add").stdout.read()


@posix
async def test_a_thousand_runs_fit_in_256_descriptors(store, spawn):
    owner = spawn("crowd")
    assert hear(owner) == "owner"
    assert await statuses(store) == ["running"] * 1_000
    tell(owner)
    assert owner.wait() == 0
    assert await statuses(store) == ["interrupted"] * 1_000


async def test_eight_processes_run_while_a_ninth_follows(store, spawn):
    runners = {f"run-{n}": spawn("run", f"run-{n}") for n in range(8)}
    assert start_together(runners.values()) == ["owner"] * 8
    assert await statuses(store) == ["running"] * 8
    seen = {run_id: [] for run_id in runners}

    async def follow(run_id):
        async for event in store.follow(run_id):
            seen[run_id].append(event)
            if event.type == "lead_asked":
                tell(runners[run_id])

    async with anyio.create_task_group() as group:
        for run_id in runners:
            group.start_soon(follow, run_id)
    assert [hear(runner) for runner in runners.values()] == ["done"] * 8
    for run_id, events in seen.items():
        assert events == await store.events(run_id)
        assert [(e.run_id, e.seq) for e in events] == [(run_id, n + 1) for n in range(len(events))]
        assert len((await store.result(run_id)).done_tasks) == 20
    assert await statuses(store) == ["ended"] * 8
    with closing(sqlite3.connect(store.path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)


async def test_killed_with_a_done_b_in_review_and_c_in_progress(store, spawn):
    process = spawn("stall")
    keys = dict(hear(process).split() for _ in range(2))
    process.kill()
    process.wait()
    killed = await store.result("job")
    assert [task.status for task in killed.unfinished_tasks] == ["in-review", "in-progress"]

    worker, reviewer = Script("new work"), Script("APPROVED")
    result = await stored_runner(store, worker, reviewer=reviewer).resume("job")
    assert [(call.task.id, call.attempt, call.key) for call in worker.calls] == [
        ("c", 1, keys["c"])
    ]
    assert [call.task.id for call in reviewer.calls] == ["b", "c"]
    assert reviewer.calls[0].key == keys["b"]
    assert [task.result for task in result.done_tasks] == ["old work", "old work", "new work"]
    assert (result.usage.calls, result.usage.input_tokens) == (6, killed.usage.input_tokens)
    assert result.usage.input_tokens >= 3
