"""One `SQLiteStore` file, shared by processes that run, read, post, delete and die."""

import errno
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import anyio
import pytest

from teamrunner import RunBusyError, StoreError
from teamrunner.store import database
from tests.store.recording import files_of, followed, keep, notice, post, recorded, stored_runner
from tests.support.teams import Script

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork or resource limits")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs the locks of Linux")

GOAL = "Write to the patient"
HOLDS = (
    "import pathlib, sys; files = pathlib.Path(sys.argv[1]).iterdir();"
    "print(*(file.name for file in files if sys.argv[2].encode() in file.read_bytes()))"
)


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
    await keep(store, [notice(4)])
    assert len(await store.events("job")) == 4


async def test_of_two_that_start_one_id_only_one_runs_it(store, spawn):
    runners = [spawn("run", "job") for _ in range(2)]
    assert start_together(runners) == ["busy", "owner"]
    assert sorted(runner.communicate("\n")[0] for runner in runners) == ["", "done\n"]
    assert [event.type for event in await store.events("job")].count("lead_asked") == 1


async def test_a_lock_outlasts_reads_and_other_runs_in_its_process(store, spawn):
    events, _ = await recorded()
    async with store.take("job"):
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


async def test_four_processes_run_while_a_fifth_follows(store, spawn):
    runners = {f"run-{n}": spawn("run", f"run-{n}") for n in range(4)}
    assert start_together(runners.values()) == ["owner"] * 4
    assert await statuses(store) == ["running"] * 4
    seen = {run_id: [] for run_id in runners}

    async def follow(run_id):
        async for event in store.follow(run_id):
            seen[run_id].append(event)
            if event.type == "lead_asked":
                tell(runners[run_id])

    async with anyio.create_task_group() as group:
        for run_id in runners:
            group.start_soon(follow, run_id)
    assert [hear(runner) for runner in runners.values()] == ["done"] * 4
    for run_id, events in seen.items():
        assert events == await store.events(run_id)
        assert [(e.run_id, e.seq) for e in events] == [(run_id, n + 1) for n in range(len(events))]
        assert len((await store.result(run_id)).done_tasks) == 20
    assert await statuses(store) == ["ended"] * 4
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


async def test_each_message_takes_effect_once_however_often_its_owner_is_killed(store, spawn):
    await keep(store, (await recorded())[0][:1])
    posted = 0
    for _ in range(3):
        owner = spawn("answer")
        assert hear(owner) == "owner"
        for _ in range(10):
            await post(store, "job", f"message {(posted := posted + 1)}")
        while int(hear(owner)) < posted - 4:
            pass
        owner.kill()
        owner.wait()
    owner = spawn("answer")
    await post(store, "job", f"message {(posted := posted + 1)}")
    while hear(owner) != str(posted):
        assert owner.poll() is None
    async for _ in store.follow("job", after=posted):
        owner.kill()
    heard = [event.message for event in (await store.events("job"))[1:]]
    assert heard == [f"message {n}" for n in range(1, 32)]


@linux
async def test_a_tool_that_reads_the_files_frees_no_run_and_loses_no_commit(store, spawn):
    events, _ = await recorded()
    async with store.take("job") as journal:
        journal.append(events[:3])
        await journal.flush()
        for file in store.path.parent.iterdir():
            file.read_bytes()
        other = spawn("hold", "job")
        assert start_together([other]) == ["busy"]
        other.wait()
        journal.append(events[3:])
    assert await store.events("job") == events


@linux
async def test_locks_hold_on_a_kernel_with_only_those_of_a_process(store, spawn, monkeypatch):
    import fcntl

    def old_kernel(descriptor, command, argument, real=fcntl.fcntl):
        if command not in (fcntl.F_GETLK, fcntl.F_SETLK):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, command, argument)

    assert start_together([spawn("hold", "theirs")]) == ["owner"]
    monkeypatch.setattr(fcntl, "fcntl", old_kernel)
    assert [run.status for run in await store.runs()] == ["running"]
    with pytest.raises(RunBusyError):
        await keep(store, [], "theirs")
    async with store.take("job"):
        assert start_together([spawn("hold", "job")]) == ["busy"]


@posix
async def test_runs_can_be_read_when_no_file_can_grow(store, spawn):
    events, _ = await recorded()
    await keep(store, events[:3])
    assert spawn("read", "no room").stdout.read() == "interrupted 3\n"
    await keep(store, events[3:])
    assert await store.events("job") == events


@pytest.mark.parametrize("killed", [False, True])
async def test_runs_can_be_read_on_a_read_only_disk(store, spawn, require, killed):
    require(shutil.which("bwrap"), "bubblewrap")
    if killed:
        owner = spawn("hold", "job")
        print(file=owner.stdin, flush=True)
        assert [owner.stdout.readline() for _ in range(2)] == ["ready\n", "owner\n"]
        owner.kill()
        owner.wait()
    else:
        await keep(store, (await recorded())[0][:3])
    before = files_of(store)
    reader = spawn("read", under=["bwrap", "--ro-bind", "/", "/", "--dev", "/dev"])
    assert (reader.stdout.read(), files_of(store)) == ("interrupted 3\n", before)


def holders(store, text=GOAL):
    """Look from another process, since to close a file here would drop SQLite's locks on it."""
    command = [sys.executable, "-c", HOLDS, store.path.parent, text]
    return subprocess.check_output(command, text=True).split()


async def keep_goal(store, run_id="gone"):
    events, _ = await recorded()
    await keep(store, [replace(events[0], goal=GOAL), *events[1:]], run_id)


async def test_delete_erases_beside_an_open_run_and_its_follower(store):
    events, _ = await recorded()
    seen = []

    async def follow():
        seen.extend(await followed(store))

    async with anyio.create_task_group() as group, store.take("job") as journal:
        journal.append(events[:3])
        await journal.flush()
        group.start_soon(follow)
        await keep_goal(store)
        assert holders(store)
        await store.delete("gone")
        assert holders(store) == []
        journal.append(events[3:])
    assert seen == await store.events("job") == events


async def test_delete_erases_beside_a_run_and_a_reader_in_other_processes(store, spawn):
    owner, reader = spawn("hold", "job"), spawn("watch")
    assert owner.stdout.readline() == reader.stdout.readline() == "ready\n"
    print(file=owner.stdin, flush=True)
    assert owner.stdout.readline() == "owner\n"
    await keep_goal(store)
    await store.delete("gone")
    assert holders(store) == []
    print(file=owner.stdin, flush=True)
    assert owner.wait() == 0
    assert (await store.result("job")).success


async def test_a_read_that_stays_open_is_reported_and_the_next_delete_erases(store, monkeypatch):
    await keep_goal(store)
    await keep(store, (await recorded())[0])
    with closing(sqlite3.connect(store.path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM runs").fetchall()
        with monkeypatch.context() as patch:
            patch.setattr(database, "ERASE_SECONDS", 0)
            with pytest.raises(StoreError, match="may still hold its text: another program"):
                await store.delete("gone")
        assert [run.run_id for run in await store.runs()] == ["job"]
        reader.execute("COMMIT")
        await store.delete("job")
        assert holders(store) == []
