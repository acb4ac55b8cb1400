"""A journal's files are read, moved or removed while a run writes to them."""

import errno
import os
import sys
from pathlib import Path

import pytest

from teamrunner import RunBusyError, SQLiteStore, StoreError
from tests.store.recording import keep, notice, recorded, stored_runner
from tests.store.test_processes import start_together
from tests.support.teams import Script

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(os.name != "posix", reason="an open file cannot be removed"),
]
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs the locks of Linux")


@pytest.fixture
def anyio_backend():
    return "asyncio"


def remove(store, *suffixes):
    for suffix in suffixes:
        Path(f"{store.path}{suffix}").unlink()


@pytest.mark.parametrize("suffixes", [[""], ["-wal"], ["", "-wal", "-shm", "-lock"]], ids=str)
async def test_a_run_does_not_go_on_in_a_journal_that_was_removed(store, suffixes):
    worker = Script(lambda prompt: remove(store, *suffixes) or "paid for")
    result = await stored_runner(store, worker).run_until_done("Go", tasks=["a", "b"])
    assert (result.stop_reason, result.output, len(worker.calls)) == ("error", "paid for", 1)
    assert "removed or replaced while in use" in result.error


async def test_a_run_in_a_removed_journal_does_not_harm_a_new_one(store):
    events, _ = await recorded()
    async with store._own("old") as old:
        old.append(events[:1])
        await old.flush()
        remove(store, "")
        async with store._own("job") as new:
            new.append(events[:3])
            await new.flush()
            old.append([notice(2)])
            with pytest.raises(StoreError, match="removed or replaced"):
                await old.flush()
        new_store = SQLiteStore(store.path)
        await keep(new_store, events[3:])
    assert [run.run_id for run in await store.runs()] == ["job"]
    assert await store.events("job") == events


async def test_of_two_owners_after_the_locks_were_removed_only_one_goes_on(store):
    events, _ = await recorded()
    await keep(store, events[:1])
    async with store._own("job") as first:
        remove(store, "-lock")
        await keep(SQLiteStore(store.path), [notice(2, "second")])
        first.append([notice(2, "first")])
        with pytest.raises(StoreError, match="has a second writer"):
            await first.flush()
    assert (await store.events("job"))[1:] == [notice(2, "second")]


@linux
async def test_a_tool_that_reads_the_files_frees_no_run_and_loses_no_commit(store, spawn):
    events, _ = await recorded()
    async with store._own("job") as journal:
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
    async with store._own("job"):
        assert start_together([spawn("hold", "job")]) == ["busy"]
