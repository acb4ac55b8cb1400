"""What every `Store` does. A new store joins the `store` fixture."""

from copy import deepcopy
from dataclasses import replace

import anyio
import pytest

from teamrunner import (
    FatalError,
    InboxMessage,
    RunBusyError,
    RunInfo,
    SQLiteStore,
    StoreError,
    TeamConfigError,
    UnknownRunError,
)
from teamrunner.core.events import TextDelta
from teamrunner.store.blobs import get_blob, put_blob
from teamrunner.store.protocol import own
from tests.store.recording import followed, keep, notice, recorded, stored_runner
from tests.support.manual import ROOT
from tests.support.memory_store import MemoryStore
from tests.support.teams import Script

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["sqlite-asyncio", "sqlite-trio", "memory-asyncio"])
def kind(request):
    return request.param.split("-")


@pytest.fixture
def anyio_backend(kind):
    return kind[1]


@pytest.fixture
def store(kind, tmp_path):
    return SQLiteStore(tmp_path / "runs.db") if kind[0] == "sqlite" else MemoryStore()


def test_the_manual_shows_the_memory_store_that_is_tested_here():
    source = (ROOT / "tests" / "support" / "memory_store.py").read_text(encoding="utf-8")
    assert source in (ROOT / "docs" / "stores.md").read_text(encoding="utf-8")


async def test_a_runner_resumes_a_stored_run_and_repeats_no_finished_call(store):
    runner = stored_runner(store, worker := Script("one", FatalError("no credit"), "two"))
    stopped = await runner.run_until_done("Go", tasks=["a", "b"], run_id="job")
    assert (stopped.stop_reason, await store.result("job")) == ("error", stopped)
    for _ in range(2):
        assert ((await runner.resume("job")).output, len(worker.calls)) == ("one\n\ntwo", 3)


async def test_an_inner_teams_run_has_a_parent_and_is_deleted_with_it(store):
    outer = stored_runner(store, stored_runner(store))
    assert (await outer.run_until_done("Go", tasks=["a"], run_id="job")).success
    assert {run.parent for run in await store.runs()} == {None, "job"}
    await store.delete("job")
    assert await store.runs() == []


# Owning a run


async def test_the_next_owner_gets_what_was_stored(store):
    events, _ = await recorded()
    async with own(store, "job") as (journal, stored):
        assert stored == []
        journal.append(events[:5])
    async with own(store, "job", create=False) as (journal, stored):
        assert stored == events[:5]
        journal.append(events[5:])
    assert await store.events("job") == events


async def test_a_run_has_one_owner_at_a_time(store):
    async with store.take("job"):
        with pytest.raises(RunBusyError):
            await keep(store, [])
        await keep(store, [], "another")
    await keep(store, [])


async def test_text_deltas_are_left_out(store):
    events, _ = await recorded()
    await keep(store, [events[0], TextDelta("a", seq=2), notice(3)])
    assert await store.events("job") == [events[0], notice(3)]


async def test_an_event_is_stored_as_it_was_when_appended(store):
    (started, *_), _ = await recorded()
    before = deepcopy(started)
    async with store.take("job") as journal:
        journal.append([started])
        started.metadata["user"] = "changed"
    assert await store.events("job") == [before]
    assert (await store.runs())[0].metadata == before.metadata


async def test_events_become_durable_without_a_flush(store):
    events, _ = await recorded()
    async with store.take("job") as journal:
        journal.append(events[:1])
        assert await anext(store.follow("job")) == events[0]


async def test_a_journal_takes_nothing_after_its_block(store):
    events, _ = await recorded()
    async with store.take("job") as journal:
        journal.append(events[:1])
    journal.append(events[1:])
    with pytest.raises(StoreError, match="no longer owned"):
        await journal.flush()
    assert await store.events("job") == events[:1]


async def test_a_cancelled_owner_flushes_and_lets_go(store):
    events, _ = await recorded()
    with anyio.CancelScope() as scope:
        async with store.take("job") as journal:
            journal.append(events)
            scope.cancel()
            await anyio.sleep_forever()
    async with store.take("job"):
        assert await store.events("job") == events


async def test_any_run_id_is_safe(store):
    events, _ = await recorded()
    ids = ["../up", "a/b", "CON", "job", "JOB", "1", "01", "'; --", "🙂" * 200, "a\0b", "a\nb", ""]
    for run_id in ids:
        await keep(store, [replace(events[0], goal=run_id)], run_id)
    assert {run.run_id: run.goal for run in await store.runs()} == {id_: id_ for id_ in ids}
    assert [(await store.events(run_id))[0].goal for run_id in ids] == ids


# Reading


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
    async with store.take("job") as journal:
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


async def test_follow_gives_stored_events_then_live_ones_until_the_owner_leaves(store):
    events, _ = await recorded()
    await keep(store, events[:4])
    async with store.take("job") as journal:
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
    async with store.take("job") as journal:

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
    async with store.take("job") as journal:
        journal.append(events[:1])
        for start in range(2, 3_002, 600):
            journal.append([notice(seq) for seq in range(start, start + 600)])
            await journal.flush()
    assert [event.seq for event in await followed(store)] == list(range(1, 3_002))


async def test_a_follower_does_not_run_on_into_a_new_run_of_the_same_id(store):
    events, _ = await recorded()
    async with store.take("job") as journal:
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


async def test_an_unknown_run_is_refused_by_all_that_needs_one(store):
    await keep(store, (await recorded())[0], "job-42")

    async def resume(run_id):
        async with own(store, run_id, create=False):
            pass

    uses = [store.result, store.events, store.delete, store.messages, resume]
    for use in (*uses, lambda id_: followed(store, id_), lambda id_: store.post(id_, {})):
        with pytest.raises(UnknownRunError) as caught:
            await use("job42")
        assert "job-42" not in str(caught.value)


# The inbox


async def test_messages_reach_the_owner_in_order_whenever_they_were_posted(store):
    events, _ = await recorded()
    await keep(store, events[:1])
    await keep(store, events[:1], "other")
    bodies = [{"text": "línea\n🙂"}, {"answer": [1, None]}, {}]
    assert [await store.post("other", {"not": "ours"}), await store.post("job", bodies[0])] == [
        1,
        1,
    ]
    async with store.take("job") as journal, anyio.create_task_group() as group:
        assert await store.post("job", bodies[1]) == 2
        received = [await journal.receive(), await journal.receive()]
        with anyio.move_on_after(0.01) as scope:
            await journal.receive()
        assert scope.cancelled_caught
        group.start_soon(store.post, "job", bodies[2])
        received.append(await journal.receive())
    expected = [InboxMessage(number, body) for number, body in enumerate(bodies, 1)]
    assert received == await store.messages("job") == expected


async def test_the_next_owner_gets_just_the_messages_that_were_not_acknowledged(store):
    events, _ = await recorded()
    await keep(store, events[:1])
    for text in "abc":
        await store.post("job", {"text": text})
    async with store.take("job") as journal:
        journal.append([notice(2)], acknowledge=(await journal.receive()).number)
        await journal.receive()
        journal.append([notice(3)])
    async with store.take("job") as journal:
        assert await journal.receive() == InboxMessage(2, {"text": "b"})
        journal.append([], acknowledge=2)
    async with store.take("job") as journal:
        assert await journal.receive() == InboxMessage(3, {"text": "c"})
    assert await followed(store) == [events[0], notice(2), notice(3)]
    assert (await store.runs())[0].updated_at == notice(3).time


async def test_messages_that_are_posted_at_once_each_get_a_number(store):
    await keep(store, (await recorded())[0][:1])
    numbers = {}

    async def post(n):
        numbers[await store.post("job", {"n": n})] = n

    async with anyio.create_task_group() as group:
        for n in range(6):
            group.start_soon(post, n)
    assert [(m.number, m.body["n"]) for m in await store.messages("job")] == sorted(numbers.items())
    assert sorted(numbers) == [1, 2, 3, 4, 5, 6]


async def test_a_message_that_is_no_json_object_or_too_long_is_refused(store):
    await keep(store, (await recorded())[0][:1])
    for body in ("text", [1], {"a": object()}, {"a": float("nan")}, {"a": "\ud800"}):
        with pytest.raises(TeamConfigError, match="must be a JSON object"):
            await store.post("job", body)
    with pytest.raises(TeamConfigError, match="may have 1,000,000"):
        await store.post("job", {"a": "x" * 1_000_000})
    assert await store.messages("job") == []


# Blobs


async def test_blobs_belong_to_one_run_and_may_come_before_its_first_event(store):
    blobs, datas = store.blobs("job"), [bytes(range(256)) * 100, b""]
    async with store.take("job") as journal:
        keys = [await put_blob(blobs, data) for data in datas * 2]
        journal.append((await recorded())[0][:1])
    assert [await get_blob(store.blobs("job"), key) for key in keys] == datas * 2
    with pytest.raises(KeyError):
        await store.blobs("other").get(keys[0])


# Deleting


async def test_delete_takes_a_runs_events_messages_and_blobs_and_frees_its_id(store):
    events, _ = await recorded()
    for run_id in ("job", "other"):
        await keep(store, events[:2], run_id)
        await store.post(run_id, {"to": run_id})
        key = await put_blob(store.blobs(run_id), b"in both")
    async with store.take("job") as journal:
        journal.append([], acknowledge=1)
    await store.delete("job")
    assert [run.run_id for run in await store.runs()] == ["other"]
    assert (len(await store.messages("other")), await store.blobs("other").get(key)) == (
        1,
        b"in both",
    )
    await keep(store, events)
    assert (await store.events("job"), await store.messages("job")) == (events, [])
    with pytest.raises(KeyError):
        await store.blobs("job").get(key)
    await store.post("job", {"new": True})
    async with store.take("job") as journal:
        assert await journal.receive() == InboxMessage(1, {"new": True})


async def test_delete_takes_inner_runs_at_any_depth_but_not_those_of_a_namesake(store):
    (started, *_), _ = await recorded()
    outers = {
        "job": None,
        "child": ("job", started.time),
        "grandchild": ("child", started.time),
        "of a job in another store": ("job", started.time + 1),
        "of a run in another store": ("elsewhere", started.time),
    }
    for run_id, outer in outers.items():
        async with own(store, run_id, outer=outer) as (journal, _):
            journal.append([started])
    parents = {run.run_id: run.parent for run in await store.runs()}
    assert parents == dict.fromkeys(outers) | {"child": "job", "grandchild": "child"}
    async with store.take("grandchild"):
        with pytest.raises(RunBusyError):
            await store.delete("job")
    assert len(await store.runs()) == 5
    await store.delete("job")
    assert {run.run_id for run in await store.runs()} == set(list(outers)[3:])


async def test_several_runs_go_together_or_not_at_all(store):
    for name in "abc":
        await keep(store, (await recorded())[0][:1], name)
    with pytest.raises(UnknownRunError):
        await store.delete("a", "none")
    async with store.take("c"):
        with pytest.raises(RunBusyError):
            await store.delete("a", "c")
    await store.delete("a", "b", "a")
    assert [run.run_id for run in await store.runs()] == ["c"]
