"""A journal of format 1 is read as it is, and migrated once when it is first written."""

import json
import os
import shutil
import sqlite3
import tracemalloc
from contextlib import closing
from dataclasses import replace
from random import Random

import anyio
import pytest

from teamrunner import (
    Agent,
    Budget,
    FatalError,
    GitWorktrees,
    RunBusyError,
    SQLiteStore,
    StoreError,
    UnknownRunError,
    current_call,
)
from teamrunner.core.scheduler import Scheduler
from teamrunner.core.state import RunState
from teamrunner.llm.protocol import LLMResponse, Message
from teamrunner.store import migration
from teamrunner.store.migration import upgrade_events
from tests.core.simulation import Simulation, answer, case_of
from tests.store.journals import (
    FIXTURES,
    append_batch,
    checksum,
    dump,
    events_as_documented,
    format_of,
    query,
    without_ids,
    write_format_1,
)
from tests.store.recording import (
    Count,
    files_of,
    fill_disk,
    keep,
    look,
    notice,
    post,
    recorded,
    stored_runner,
)
from tests.support.repositories import files_at, isolate, make_repository
from tests.support.stored_fields import only_like
from tests.support.teams import Script, task

pytestmark = pytest.mark.anyio

RUN_IDS = ("merged", "killed", "replanned")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(shutil.copy(FIXTURES[1], tmp_path))


async def migrate(store):
    await keep(store, [], "any run")


async def contents(store):
    return await store.runs(), [await store.events(run_id) for run_id in RUN_IDS]


# Ids


def assert_ids_come_back(events):
    assert any(event.call for event in events)
    assert list(upgrade_events(map(without_ids, events))) == events
    assert list(upgrade_events(event.to_json() for event in events)) == events


@pytest.mark.slow
def test_the_ids_of_any_run_are_those_that_the_scheduler_gives():
    for seed in range(100):
        # Format 1 had none of these.
        case = replace(case_of(seed), asking=0, talking=0, follow_ups=0)
        (simulation := Simulation(case)).run()
        assert list(upgrade_events(map(without_ids, simulation.events))) == simulation.events, seed


@pytest.mark.slow
async def test_ids_come_back_for_a_run_that_was_resumed_at_any_point(tmp_path):
    events, _ = await recorded(tasks=1)
    write_format_1(tmp_path / "old.db", {f"{n}": events[:n] for n in range(2, len(events), 2)})
    store = SQLiteStore(tmp_path / "old.db")
    lead = Script(json.dumps({"tasks": [task("t0")]}))
    runner = stored_runner(store, lead=lead, reviewer=Script("Hm", "APPROVED"))
    for run in await store.runs():
        assert (await runner.resume(run.run_id)).success
        assert_ids_come_back(await store.events(run.run_id))


async def test_ids_come_back_for_attempts_that_were_made_before_the_run(tmp_path):
    runner = stored_runner(store := SQLiteStore(tmp_path / "new.db"), reviewer=Script("APPROVED"))
    board = runner.task_board
    for id_ in "abc":
        board.post(id_, id=id_)
        board.claim("a person")
    for id_ in "ab":
        board.complete(id_, "by hand")
    board.reject("b", "again")
    await runner.run_until_done("Go", run_id="job")
    assert_ids_come_back(await store.events("job"))


def test_a_line_that_is_no_event_is_refused():
    for line in ("", "[]", "{}", '{"type": "task_started", "task_id": "a", "member_id": "w"}'):
        with pytest.raises(ValueError, match=r"EOF|not an event"):
            list(upgrade_events([line]))


async def test_only_an_unfinished_output_has_the_id_of_the_output_task(store):
    lines = [json.dumps(event) for event in events_as_documented(store.path, "merged")]
    begin = next(n for n, line in enumerate(lines) if '"purpose": "output"' in line)
    end = next(n for n, line in enumerate(lines) if '"output_written"' in line)
    asked = json.loads(lines[begin])
    step = json.dumps(asked | {"type": "step_saved", "step": {}, "purpose": None})
    failed = json.dumps(
        asked | {"type": "lead_failed", "reason": "", "reply": None, "purpose": None}
    )
    tries = [*lines[:begin], lines[begin], step, failed, lines[begin], step]
    calls = [event.call for event in upgrade_events(tries)][begin:]
    assert calls[3:] == ["(output)#1/work"] * 2
    assert calls[:3] == [calls[0]] * 3 != [None] * 3
    finished = [event.call for event in upgrade_events([*tries, lines[end]])][begin:]
    assert len(set(finished)) == 2
    assert "(output)#1/work" not in finished


# The file


async def test_it_is_read_without_a_change_and_the_same_is_read_after_its_migration(store):
    files, before = files_of(store), await contents(store)
    assert (await store.unread("killed"), (await store.result("merged")).success) == ([], True)
    with pytest.raises(KeyError):
        await store.blobs("killed").get("0" * 64)
    with pytest.raises(UnknownRunError):
        await post(store, "none")
    assert files_of(store) == files
    await migrate(store)
    assert (format_of(store.path), await contents(store)) == (2, before)
    migrated = dump(store.path)
    await migrate(SQLiteStore(store.path))
    assert dump(store.path) == migrated


@pytest.mark.parametrize("run_id", RUN_IDS)
async def test_the_migration_keeps_every_stored_field_and_writes_the_ids(store, run_id):
    stored = list(events_as_documented(store.path, run_id))
    calls = [event.call for event in await store.events(run_id)]
    await migrate(store)
    migrated = list(events_as_documented(store.path, run_id))
    assert only_like(stored, migrated) == stored != []
    assert [event["call"] for event in migrated] == calls


async def test_a_message_or_a_blob_can_be_its_first_write(store, tmp_path):
    other = SQLiteStore(shutil.copy(FIXTURES[1], tmp_path / "other.db"))
    await post(store, "killed", "a")
    await other.blobs("killed").put("key", b"data")
    assert (await store.unread("killed"))[0].message.text == "a"
    assert await other.blobs("killed").get("key") == b"data"


async def test_owners_that_come_at_once_all_get_their_runs(store):
    async with anyio.create_task_group() as group:
        for run_id in RUN_IDS:
            group.start_soon(keep, SQLiteStore(store.path), [notice(1_000)], run_id)
    assert [(await store.events(run_id))[-1] for run_id in RUN_IDS] == [notice(1_000)] * 3


async def test_a_follower_keeps_its_place_across_the_migration(store):
    page = await store.read("killed")
    await keep(store, [notice(1_000)], "killed")
    assert (await store.read("killed", page.cursor)).events == [notice(1_000)]


@pytest.mark.parametrize("damage", ["altered", "unknown"])
async def test_a_damaged_run_is_left_as_it_is_and_can_still_be_repaired(store, damage):
    runs, (merged, killed, replanned) = await contents(store)
    place = "WHERE run_id = 'killed' AND number = 5"
    (sound,) = query(store.path, f"SELECT checksum, body FROM batches {place}")
    body = json.dumps({"type": "from_the_future", "task_id": None, "member_id": None})
    bad = checksum("killed", 5, body) if damage == "unknown" else sound[0], body
    query(store.path, f"UPDATE batches SET checksum = ?, body = ? {place}", *bad)
    rows = "SELECT number, checksum, body FROM batches WHERE run_id = 'killed'"
    before = query(store.path, rows)

    await migrate(store)
    assert (format_of(store.path), query(store.path, rows)) == (2, before)
    assert [await store.events("merged"), await store.events("replanned")] == [merged, replanned]
    assert await store.runs() == runs
    with pytest.raises(StoreError, match="is damaged" if damage == "altered" else "cannot read"):
        await store.events("killed")

    query(store.path, f"UPDATE batches SET checksum = ?, body = ? {place}", *sound)
    await keep(store, [notice(1_000)], "killed")
    assert await store.events("killed") == [*killed, notice(1_000)]


async def test_on_a_full_disk_it_stays_as_it_was(store, monkeypatch):
    before, make_room = dump(store.path), fill_disk(monkeypatch)
    with pytest.raises(StoreError, match="see that its disk has room"):
        await migrate(store)
    assert dump(store.path) == before
    make_room()
    await migrate(store)
    assert format_of(store.path) == 2


@pytest.mark.parametrize("outer", ["job", "j" * 150])
async def test_inner_runs_are_known_by_their_ids_and_goals(tmp_path, outer):
    (started, *_), _ = await recorded()
    child = f"{outer[:100]}.{'a' * 16}"
    grandchild, stranger = f"{child[:100]}.{'b' * 16}", f"{outer[:100]}.{'c' * 16}"
    goals = {outer: "Go", child: "<Go>", grandchild: "<<Go>>", stranger: "Stop", f"{outer}2": "No"}
    store = SQLiteStore(tmp_path / "old.db")
    write_format_1(store.path, {id_: [replace(started, goal=goal)] for id_, goal in goals.items()})
    parents = dict.fromkeys(goals) | {child: outer, grandchild: child}
    assert {run.run_id: run.parent for run in await store.runs()} == parents
    await store.delete(outer)
    assert {run.run_id for run in await store.runs()} == {stranger, f"{outer}2"}


@pytest.mark.slow
async def test_memory_does_not_grow_with_the_journal(tmp_path):
    (started, *_), _ = await recorded()
    store = SQLiteStore(tmp_path / "large.db")
    write_format_1(store.path, {"job": [started, *[notice(2, "x" * 20_000)] * 1_000]})
    tracemalloc.start()
    try:
        await migrate(store)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (format_of(store.path), peak < store.path.stat().st_size / 5) == (2, True)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs fork and resource limits")
async def test_a_kill_at_any_point_leaves_the_old_journal_or_the_new(store, spawn):
    old, truth = dump(store.path), await contents(store)
    killed = spawn("die_migrating").stdout.read().splitlines()
    await migrate(store)
    new, found = dump(store.path), []
    for path in killed:
        assert await contents(SQLiteStore(path)) == truth
        assert dump(path) in (old, new)
        found.append(format_of(path))
        await migrate(SQLiteStore(path))
        assert dump(path) == new
    assert found.count(1) > 20
    assert found.count(2) > 0


# Beside an older version


@pytest.mark.slow
@pytest.mark.parametrize("run_id", ["killed", "not yet stored"])
async def test_it_waits_for_the_runs_of_an_older_version(store, spawn, run_id):
    if os.name != "posix" and run_id != "killed":
        pytest.skip("Windows cannot test every lock at once")
    before, older = dump(store.path), spawn("lock", run_id)
    assert older.stdout.readline() == "owner\n"
    with pytest.raises(StoreError, match="an older teamrunner has a run going on"):
        await migrate(store)
    with pytest.raises(RunBusyError):
        await keep(store, [], run_id)
    assert dump(store.path) == before
    older.communicate("\n")
    await migrate(store)
    assert format_of(store.path) == 2


@pytest.mark.slow
async def test_it_is_undone_if_an_older_version_takes_a_run_meanwhile(store, spawn, monkeypatch):
    def parent_of(connection, run_id, summary):
        if run_id == "replanned":
            spawn("lock", "killed").stdout.readline()

    before = dump(store.path)
    monkeypatch.setattr(migration, "parent_of", parent_of)
    with pytest.raises(StoreError, match="an older teamrunner"):
        await migrate(store)
    assert dump(store.path) == before


async def test_an_older_version_that_has_the_file_open_can_add_no_event(store):
    with closing(sqlite3.connect(store.path, isolation_level=None)) as older:
        older.execute("INSERT INTO batches VALUES (?, 1, 0, '')", ["before"])
        await migrate(store)
        with pytest.raises(sqlite3.OperationalError):
            older.execute("INSERT INTO batches VALUES (?, 1, 0, '')", ["after"])


# Resuming


@pytest.mark.slow
async def test_an_interrupted_run_with_worktrees_resumes(tmp_path, monkeypatch):
    async def write(prompt):
        call = current_call()
        await anyio.Path(call.workspace, f"{call.task.id}-{len(calls)}").write_text("")
        calls.append(call)
        if len(calls) == 2:
            raise FatalError("no credit")
        return "written"

    isolate(monkeypatch, tmp_path)
    repo, calls = make_repository(tmp_path / "repo", {"old": ""}), []
    new, old = SQLiteStore(tmp_path / "new.db"), SQLiteStore(tmp_path / "old.db")
    options = {"isolation": GitWorktrees(repo)}
    tasks = [task("a"), task("b", "a")]
    await stored_runner(new, write, options=options).run_until_done("Go", tasks=tasks, run_id="job")
    write_format_1(old.path, {"job": await new.events("job")})
    result = await stored_runner(old, write, options=options).resume("job")
    assert set(files_at(repo, result.branch)) == {"old", "a-0", "b-1", "b-2"}
    assert calls[1].id == calls[2].id


async def test_a_run_that_was_killed_in_its_output_resumes_from_the_last_step(store):
    requests = []

    class Model:
        async def complete(self, request):
            requests.append(request)
            return LLMResponse(Message("assistant", '{"number": 3}'))

    events = list(events_as_documented(store.path, "replanned"))
    common = {"run_id": "replanned", "time": events[-1]["time"], "task_id": None}
    added = [
        {
            "type": "run_resumed",
            "members": events[0]["members"],
            "budget": None,
            "running_seconds": 0,
        },
        {"type": "lead_asked", "purpose": "output", "attempt": 1},
        {"type": "step_saved", "step": {"kind": "notes", "text": "three so far"}},
    ]
    first = events[-1]["seq"] + 1
    body = "\n".join(
        json.dumps(common | {"seq": seq, "member_id": "lead" if seq > first else None} | event)
        for seq, event in enumerate(added, first)
    )
    append_batch(store.path, "replanned", body)
    runner = stored_runner(store, lead=Script("unused"), max_rounds=1, max_replans=1)
    runner.bind_agent("lead", Agent(Model(), tools=[look]), None, "worker")
    result = await runner.resume("replanned", output_type=Count, budget=Budget())
    assert result.parsed(Count).number == 3
    assert "three so far" in requests[0].messages[0].text


async def test_a_run_that_was_killed_in_or_after_its_output_ends_with_an_output(store):
    events = await store.events("merged")
    first = next(n for n, e in enumerate(events) if getattr(e, "purpose", "") == "output")
    for cut in range(first, len(events)):
        scheduler = Scheduler(state := RunState.fold(events[:cut]))
        written, (_, requests) = state.written_output, scheduler.resume(state.members, None, [], 0)
        while requests:
            request = requests.pop()
            event, _ = answer(request, state, state.started, Random(cut), False)
            requests += scheduler.step(event, 0, request)[1]
        assert scheduler.outcome.stop_reason == "done"
        assert state.output() == (written or "this is the result of (output)")
        assert [task.id for task in state.done_tasks()] == ["a", "b"]
