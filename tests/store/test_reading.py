from dataclasses import replace

import anyio
import pytest

from teamrunner import TeamConfigError
from teamrunner.store.protocol import RunBusyError, RunInfo, UnknownRunError
from teamrunner.store.sqlite import SQLiteStore
from tests.store.recording import files_of, followed, keep, notice, recorded

pytestmark = pytest.mark.anyio


async def test_the_stored_result_is_the_runs_own(store):
    events, result = await recorded()
    await keep(store, events)
    assert result.success
    assert await store.result("job") == result
    first, last = events[0].time, events[-1].time
    info = RunInfo(
        run_id="job",
        status="ended",
        goal="Write it",
        team="team",
        started_at=first,
        updated_at=last,
        stop_reason="done",
        metadata={"user": ["ü", 1]},
    )
    assert await store.runs() == [info]


async def test_an_interrupted_run_gives_its_work_so_far(store):
    events, _ = await recorded()
    cut = [event.type for event in events].index("task_approved") + 1
    await keep(store, events[:cut])
    result = await store.result("job")
    assert (result.success, len(result.done_tasks), len(result.unfinished_tasks)) == (False, 1, 0)


async def test_status_follows_the_last_event_and_the_owner(store):
    events, _ = await recorded()

    async def status():
        (run,) = await store.runs()
        return run.status, run.stop_reason

    await keep(store, events)
    async with store._own("job") as journal:
        assert await status() == ("ended", "done")
        journal.append([notice(100)])
        await journal.flush()
        assert await status() == ("running", None)
        for refused in (store.result, store.delete):
            with pytest.raises(RunBusyError):
                await refused("job")
    assert await status() == ("interrupted", None)
    await keep(store, [replace(events[-1], seq=101, stop_reason="budget")])
    assert await status() == ("ended", "budget")
    assert len(await followed(store)) == len(events) + 2


async def test_the_latest_run_comes_first(store):
    events, _ = await recorded()
    for run_id, time in {"a": 2.0, "b": 3.0, "c": 1.0}.items():
        await keep(store, [replace(events[0], time=time)], run_id)
    assert [run.run_id for run in await store.runs()] == ["b", "a", "c"]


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
    for read in (store.result, store.events, store.delete, lambda id_: followed(store, id_)):
        with pytest.raises(UnknownRunError, match="there is no journal at"):
            await read("job")
    assert not store.path.parent.exists()


async def test_delete_erases_one_run_and_frees_its_id(store):
    events, _ = await recorded()
    await keep(store, [events[0], notice(2, "a secret")])
    await keep(store, events, "other")
    await store.delete("job")
    assert [run.run_id for run in await store.runs()] == ["other"]
    assert not any(b"a secret" in content for content in files_of(store).values())
    await keep(store, events)
    assert await store.events("job") == await store.events("other") == events


async def test_follow_gives_stored_events_then_live_ones_until_the_owner_leaves(store):
    events, _ = await recorded()
    await keep(store, events[:4])
    async with store._own("job") as journal:
        follower = store.follow("job", after=2)
        assert [await anext(follower), await anext(follower)] == events[2:4]
        with anyio.move_on_after(0.1) as scope:
            await anext(follower)
        assert scope.cancelled_caught
        journal.append(events[4:5])
        assert await anext(follower) == events[4]
        journal.append(events[5:])
    assert [event async for event in follower] == events[5:]


async def test_a_follower_looks_less_often_while_its_run_is_quiet(store, monkeypatch):
    events, _ = await recorded()
    await keep(store, events[:2])
    pauses = []
    async with store._own("job") as journal:

        async def pause(seconds):
            pauses.append(seconds)
            if len(pauses) % 10 == 0:
                journal.append([events[1 + len(pauses) // 10]])
                await journal.flush()

        monkeypatch.setattr(anyio, "sleep", pause)
        follower = store.follow("job", after=2)
        assert [await anext(follower), await anext(follower)] == events[2:4]
    assert pauses[:10] == sorted(pauses[:10]) == pauses[10:]
    assert (pauses[0], pauses[9]) == (0.05, 0.5)


async def test_follow_reads_a_long_run_to_its_end(store):
    events, _ = await recorded()
    async with store._own("job") as journal:
        journal.append(events[:1])
        for start in range(2, 3_002, 600):
            journal.append([notice(seq) for seq in range(start, start + 600)])
            await journal.flush()
    assert [event.seq for event in await followed(store)] == list(range(1, 3_002))


async def test_a_follower_does_not_run_on_into_a_new_run_of_the_same_id(store):
    events, _ = await recorded()
    async with store._own("job") as journal:
        journal.append(events[:1])
        follower = store.follow("job")
        await anext(follower)
    await store.delete("job")
    await keep(store, [replace(events[0], time=1.0), *events[1:]])
    with pytest.raises(UnknownRunError, match="was deleted"):
        await anext(follower)


async def test_an_id_that_is_no_text_or_a_place_that_is_no_count_is_refused(store):
    for use in (store.result, store.events, store.delete, lambda id_: followed(store, id_)):
        with pytest.raises(TeamConfigError, match="run_id must be text, not int"):
            await use(42)
    for after in ("5", -1, None):
        with pytest.raises(TeamConfigError, match="after must be"):
            store.follow("job", after)
