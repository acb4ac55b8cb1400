"""What is deleted is in none of the journal's files, whoever else has them open."""

import random
import sqlite3
import subprocess
import sys
from contextlib import AsyncExitStack, closing
from dataclasses import replace

import anyio
import pytest

from teamrunner.store import database
from teamrunner.store.protocol import RunBusyError, StoreError, UnknownRunError
from tests.store.recording import followed, keep, notice, recorded

pytestmark = pytest.mark.anyio

GOAL = "Write to the patient"
HOLDS = (
    "import pathlib, sys; files = pathlib.Path(sys.argv[1]).iterdir();"
    "print(*(file.name for file in files if sys.argv[2].encode() in file.read_bytes()))"
)


def holders(store, text=GOAL):
    """Look from another process, since to close a file here would drop SQLite's locks on it."""
    command = [sys.executable, "-c", HOLDS, store.path.parent, text]
    return subprocess.check_output(command, text=True).split()


async def keep_goal(store, run_id="gone"):
    events, _ = await recorded()
    await keep(store, [replace(events[0], goal=GOAL), *events[1:]], run_id)


async def test_beside_an_open_run_and_its_follower(store):
    events, _ = await recorded()
    seen = []

    async def follow():
        seen.extend(await followed(store))

    async with anyio.create_task_group() as group, store._own("job") as journal:
        journal.append(events[:3])
        await journal.flush()
        group.start_soon(follow)
        await keep_goal(store)
        assert holders(store)
        await store.delete("gone")
        assert holders(store) == []
        journal.append(events[3:])
    assert seen == await store.events("job") == events


async def test_beside_a_run_and_a_reader_in_other_processes(store, spawn):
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


async def test_rows_that_have_moved_between_pages_leave_no_copy(store):
    (started, *_), _ = await recorded()
    dice, names = random.Random(1), [f"run-{n:02}" for n in range(40)]
    async with AsyncExitStack() as stack:
        journals = {name: await stack.enter_async_context(store._own(name)) for name in names}
        for seq, name in enumerate([*names, *dice.choices(names, k=700)]):
            text = f"<{name}>" * dice.randrange(1, 180)
            journals[name].append([notice(seq, text) if seq >= 40 else replace(started, goal=text)])
            await journals[name].flush()
    for name in dice.sample(names, len(names)):
        await store.delete(name)
        assert f"<{name}>".encode() not in store.path.read_bytes(), name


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


async def test_several_runs_go_together_or_not_at_all(store):
    for name in "abc":
        await keep_goal(store, name)
    with pytest.raises(UnknownRunError):
        await store.delete("a", "none")
    async with store._own("c"):
        with pytest.raises(RunBusyError):
            await store.delete("a", "c")
    await store.delete("a", "b", "a")
    assert [run.run_id for run in await store.runs()] == ["c"]
