"""What every `Store` does. A new store joins the `store` fixture."""

from contextlib import AsyncExitStack
from copy import deepcopy
from dataclasses import replace
from unittest.mock import Mock

import anyio
import pytest

from teamrunner import (
    FatalError,
    InboxError,
    InboxMessage,
    PostgresStore,
    RunBusyError,
    RunInfo,
    SQLiteStore,
    StoreError,
    TeamConfigError,
    UnknownRunError,
    current_call,
)
from teamrunner.core.events import QuestionAnswered, RunEnded, RunStopping, TextDelta
from teamrunner.core.inbox import cancel_message
from teamrunner.store import following, protocol
from teamrunner.store.blobs import get_blob, put_blob
from teamrunner.store.protocol import own
from tests.store.recording import followed, keep, note, notice, post, recorded, stored_runner
from tests.support.memory_store import MemoryStore
from tests.support.postgres import execute, program
from tests.support.teams import Script

pytestmark = pytest.mark.anyio


KINDS = ["sqlite-asyncio", "sqlite-trio", "memory-asyncio"]
SERVERS = ["postgres-asyncio", "postgres-trio", "pgbouncer-asyncio", "pgbouncer-trio"]


@pytest.fixture(params=[*KINDS, *(pytest.param(each, marks=pytest.mark.slow) for each in SERVERS)])
def kind(request):
    return request.param.split("-")


@pytest.fixture
def anyio_backend(kind):
    return kind[1]


@pytest.fixture(scope="module")
def database(postgres_server):
    """To make a database takes longer than most of these tests do."""
    anyio.run(PostgresStore(dsn := postgres_server.new_database()).runs)
    return dsn.rpartition("/")[2]


@pytest.fixture
def store(kind, tmp_path, request, require):
    if kind[0] == "memory":
        return MemoryStore()
    if kind[0] == "sqlite":
        return SQLiteStore(tmp_path / "runs.db")
    server, name = map(request.getfixturevalue, ["postgres_server", "database"])
    require(kind[0] == "postgres" or program("pgbouncer"), "pgbouncer")
    execute(server.dsn(name), "DELETE FROM teamrunner_runs; DELETE FROM teamrunner_accounts")
    return PostgresStore(server.dsn(name, pooled=kind[0] == "pgbouncer"))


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
    assert await store.runs(status="interrupted") == await store.runs()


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


WAITING = RunEnded("waiting", None)
SHUT_DOWN = RunEnded("cancelled", None, interrupted=True)
ANSWER, CANCEL = QuestionAnswered("q", "yes"), cancel_message()
# The events after the first and the unread messages; the status with no owner, and with one.
STANDINGS = {
    "died": ([], [], "interrupted", "running"),
    "died with an answer": ([], [ANSWER], "interrupted", "running"),
    "died before a cancel": ([], [CANCEL], "ended cancelled", "running"),
    "died in a cancel": ([CANCEL, notice(3)], [], "ended cancelled", "running"),
    "died in a shutdown": ([RunStopping("cancelled", None, True)], [], "interrupted", "running"),
    "shut down": ([SHUT_DOWN], [], "interrupted", None),
    "shut down and cancelled": ([SHUT_DOWN], [CANCEL], "ended cancelled", None),
    "waits": ([WAITING], [], "waiting waiting", None),
    "waits with guidance": ([WAITING], [note("a")], "waiting waiting", None),
    "answered": ([WAITING], [ANSWER, note("a")], "interrupted", None),
    "answered and cancelled": ([WAITING], [ANSWER, CANCEL], "ended cancelled", None),
    "cancelled": ([CANCEL, RunEnded("cancelled", None)], [ANSWER], "ended cancelled", None),
    "done": ([RunEnded("done", None)], [CANCEL], "ended done", None),
}


async def test_each_standing_has_one_status_in_info_and_in_every_listing(store):
    (started, *_), _ = await recorded()

    async def check(expected):
        infos = [await store.info(run_id) for run_id in sorted(expected, reverse=True)]
        assert {i.run_id: f"{i.status} {i.stop_reason or ''}".strip() for i in infos} == expected
        assert await store.runs() == infos
        for status in ("running", "waiting", "interrupted", "ended"):
            assert await store.runs(status=status) == [i for i in infos if i.status == status]

    for run_id, (events, messages, *_) in STANDINGS.items():
        await keep(store, [started, *events], run_id)
        for message in messages:
            await store.add_message(run_id, message, None)
    await check({run_id: row[2] for run_id, row in STANDINGS.items()})
    async with AsyncExitStack() as taken:
        journals = [await taken.enter_async_context(store.take(id_)) for id_ in STANDINGS]
        await check({run_id: row[3] or row[2] for run_id, row in STANDINGS.items()})
        for journal, (_, messages, *_) in zip(journals, STANDINGS.values(), strict=True):
            journal.append([WAITING], acknowledge=len(messages))
    await check(dict.fromkeys(STANDINGS, "waiting waiting"))


async def test_pages_give_each_run_once_latest_first_whatever_comes_and_goes(store):
    (started, *_), _ = await recorded()
    for run_id, time in {"a": 2.1, "é": 2.1, "z": 2.1, "b": 3e16, "c": 1.0}.items():
        await keep(store, [replace(started, time=time)], run_id)
    pages = [await store.runs(limit=2)]
    await store.delete("é")
    await keep(store, [replace(started, time=4e16)], "newer")
    while pages[-1]:
        pages.append(await store.runs(limit=2, after=pages[-1][-1].cursor))
    assert [[run.run_id for run in page] for page in pages] == [["b", "é"], ["z", "a"], ["c"], []]
    assert len(await store.runs(limit=2**63)) == 5


async def test_a_filter_takes_runs_with_all_of_its_metadata(store):
    (started, *_), _ = await recorded()
    stored = {
        "a": {"tenant": "x", "n": 1, "deep": {"p": 1, "q": [None]}},
        "b": {"tenant": "x", "n": "1"},
        "c": {"tenant": "x\0'%", "n": True, "none": None},
        "d": {},
    }
    for run_id, metadata in stored.items():
        await keep(
            store, [replace(started, metadata=metadata), WAITING][: 1 + (run_id < "b")], run_id
        )

    async def found(metadata, **more):
        return "".join(run.run_id for run in await store.runs(metadata=metadata, **more))

    assert [await found({"tenant": name}) for name in ("x", "x\0'%", "X")] == ["ba", "c", ""]
    assert [await found({"n": n}) for n in (1, "1", True)] == ["a", "b", "c"]
    assert [await found({"none": None}), await found({})] == ["c", "dcba"]
    assert await found({"deep": {"q": (None,), "p": 1}, "tenant": "x"}) == "a"
    assert [await found({"deep": {"p": 1}}), await found({"tenant": "x", "n": True})] == ["", ""]
    assert await found({"tenant": "x"}, status="waiting") == "a"
    assert await found({"tenant": "x"}, status="interrupted", limit=1) == "b"
    assert await found({"tenant": "x"}, after=(await store.info("b")).cursor) == "a"


@pytest.mark.parametrize("kind", [("memory", "asyncio")])
@pytest.mark.parametrize(
    ("bad", "why"),
    [
        ({"status": "wating"}, 'did you mean "waiting"'),
        ({"metadata": "x"}, "must be a dict"),
        ({"metadata": {"a": object()}}, "must be JSON"),
        ({"metadata": dict.fromkeys(map(str, range(21)))}, "at most 20 keys"),
        ({"limit": 0}, "limit must be"),
        ({"parent": 1}, "must be text"),
        *(({"after": bad}, "cursor of a listed run") for bad in ("job", "nan_61", "1_ff", "", 1)),
    ],
)
async def test_a_malformed_filter_is_refused(store, bad, why):
    with pytest.raises(TeamConfigError, match=why):
        await store.runs(**bad)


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


async def test_followers_of_a_quiet_run_share_their_reads(store, monkeypatch):
    events, _ = await recorded()
    polls, reads, seen, changed, read = [], [], [], store.changed, store.read

    async def polling(cursors):
        polls.append(len(reads))
        if len(polls) == 5:
            enough.set()
        return await changed(cursors)

    async def reading(*place):
        reads.append(place)
        return await read(*place)

    async def follow(follower):
        seen.append([event async for event in follower])

    monkeypatch.setattr(following, "_POLL_SECONDS", 0.01)
    async with anyio.create_task_group() as group, store.take("job") as journal:
        journal.append(events[:1])
        await journal.flush()
        store.changed, store.read, enough = polling, reading, anyio.Event()
        followers = [store.follow("job") for _ in range(30)]
        assert [await anext(follower) for follower in followers] == events[:1] * 30
        for follower in followers:
            group.start_soon(follow, follower)
        await enough.wait()
        assert polls[4] - polls[0] == (4 if isinstance(store, MemoryStore) else 0)
        journal.append(events[1:])
    assert seen == [events[1:]] * 30


async def test_many_followers_that_come_lag_and_time_out_miss_and_double_nothing(
    store, monkeypatch
):
    (started, *_), _ = await recorded()
    monkeypatch.setattr(following, "_POLL_SECONDS", 0.005)
    monkeypatch.setattr(following, "_KEPT_EVENTS", 4)
    seen = []

    async def follow(run_id, number):
        follower, seqs = store.follow(run_id), []
        while True:
            # Whichever follower is reading for the others may be cancelled at any point.
            with anyio.move_on_after(0.004 * number if number % 2 and len(seqs) % 3 else None):
                if (event := await anext(follower, None)) is None:
                    break
                seqs.append(event.seq)
                await anyio.sleep(0.02 * (number == 4))
                continue
            seqs.append((await anext(follower, started)).seq)
        seen.append([seq for place, seq in enumerate(seqs) if seq > 1 or not place])

    async with anyio.create_task_group() as group, AsyncExitStack() as taken:
        journals = {id_: await taken.enter_async_context(store.take(id_)) for id_ in "abcd"}
        for seq in range(1, 25):
            for run_id, journal in journals.items():
                journal.append([notice(seq) if seq > 1 else started])
                await journal.flush()
                if seq <= 6:
                    group.start_soon(follow, run_id, seq)
    assert seen == [list(range(1, 25))] * 24


async def test_followers_that_start_together_share_what_is_stored(store):
    events, _ = await recorded()
    firsts, read = [], store.read

    async def reading(*place):
        await anyio.wait_all_tasks_blocked()
        return await read(*place)

    async def follow():
        firsts.append(await anext(store.follow("job")))

    async with store.take("job") as journal, anyio.create_task_group() as group:
        journal.append(events[:3])
        await journal.flush()
        store.read = reading
        for _ in range(20):
            group.start_soon(follow)
    assert (firsts, len(set(map(id, firsts)))) == (events[:1] * 20, 1)


async def test_followers_of_many_runs_hear_of_a_failed_store_together(store, monkeypatch):
    (started, *_), _ = await recorded()
    monkeypatch.setattr(following, "_POLL_SECONDS", 0.01)
    reading, all_read = [], anyio.Event()

    async def failing(*what):
        """Fail only once all have asked, as an outage makes each wait for minutes."""
        if isinstance(what[0], str):
            reading.append(what)
            await (all_read.wait() if len(reading) < 3 else anyio.lowlevel.checkpoint())
            all_read.set()
        raise StoreError("gone")

    async def follow(follower):
        with pytest.raises(StoreError, match="gone"):
            await anext(follower)

    async with AsyncExitStack() as taken, anyio.create_task_group() as group:
        store.changed, followers = failing, []
        for run_id in "abc":
            (journal := await taken.enter_async_context(store.take(run_id))).append([started])
            await journal.flush()
            followers.append(store.follow(run_id))
            await anext(followers[-1])
        store.read = failing
        for follower in followers:
            group.start_soon(follow, follower)


async def test_an_abandoned_follower_keeps_few_events_and_can_still_go_on(store, monkeypatch):
    (started, *_), _ = await recorded()
    monkeypatch.setattr(following, "_POLL_SECONDS", 0)
    monkeypatch.setattr(following, "_KEPT_EVENTS", 3)
    async with store.take("job") as journal:
        idle, busy = store.follow("job"), store.follow("job")
        for seq in range(1, 12):
            journal.append([notice(seq) if seq > 1 else started])
            await journal.flush()
            assert (await anext(busy)).seq == seq
            if seq == 1:
                await anext(idle)
        assert sum(len(page.events) for page in idle._tail.pages) == 3
    assert [event.seq async for event in idle] == list(range(2, 12))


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

    uses = [store.result, store.events, store.delete, store.unread, store.info, resume]
    for use in (*uses, lambda id_: followed(store, id_), lambda id_: post(store, id_)):
        with pytest.raises(UnknownRunError) as caught:
            await use("job42")
        assert "job-42" not in str(caught.value)


# The inbox


async def test_messages_reach_the_owner_in_order_whenever_they_were_posted(store):
    events, _ = await recorded()
    await keep(store, events[:1])
    await keep(store, events[:1], "other")
    texts = ["línea\n🙂\0", "second", "third"]
    await post(store, "other", "not ours")
    await post(store, "job", texts[0])
    async with store.take("job") as journal, anyio.create_task_group() as group:
        await post(store, "job", texts[1])
        received = [await journal.receive(), await journal.receive()]
        with anyio.move_on_after(0.01) as scope:
            await journal.receive()
        assert scope.cancelled_caught
        group.start_soon(post, store, "job", texts[2])
        received.append(await journal.receive())
    expected = [InboxMessage(number, note(text)) for number, text in enumerate(texts, 1)]
    assert received == await store.unread("job") == expected


async def test_the_next_owner_gets_just_the_messages_that_were_not_acknowledged(store):
    events, _ = await recorded()
    await keep(store, events[:1])
    for text in "abc":
        await post(store, "job", text)
    async with store.take("job") as journal:
        journal.append([notice(2)], acknowledge=(await journal.receive()).number)
        await journal.receive()
        journal.append([notice(3)])
    async with store.take("job") as journal:
        assert await journal.receive() == InboxMessage(2, note("b"))
        journal.append([], acknowledge=2)
    async with store.take("job") as journal:
        assert (
            [await journal.receive()] == await store.unread("job") == [InboxMessage(3, note("c"))]
        )
    assert await followed(store) == [events[0], notice(2), notice(3)]
    assert (await store.runs())[0].updated_at == notice(3).time


async def test_of_messages_that_are_posted_at_once_one_of_each_key_gets_a_number(store):
    await keep(store, (await recorded())[0][:1])
    added = []

    async def add(text, key):
        if await store.add_message("job", note(text), key):
            added.append(text)

    async with anyio.create_task_group() as group:
        for n, key in enumerate([None, None, "a", "a", "a", "b"]):
            group.start_soon(add, f"{key} {n}", key)
    unread = await store.unread("job")
    assert [each.number for each in unread] == [1, 2, 3, 4]
    assert sorted(each.message.text for each in unread) == sorted(added)
    async with store.take("job") as journal:
        journal.append([], acknowledge=4)
    assert not await store.add_message("job", note("late"), "a")


async def asking(prompt):
    return await current_call().ask("Which?\0\udc80")


async def test_nul_bytes_and_lone_surrogates_come_back_as_every_store_keeps_them(store):
    odd, kept, runner = "a\0b\ud800", "a\0b?", stored_runner(store, asking)
    result = await runner.run_until_done(odd, tasks=[odd], run_id="job", metadata={odd: [odd]})
    (info,) = await store.runs(status="waiting", metadata={odd: [odd]})
    assert (info.goal, info.metadata) == (kept, {kept: [kept]})
    await store.answer("job", result.questions[0].id, odd)
    with pytest.raises(InboxError, match="answered already"):
        await store.answer("job", result.questions[0].id, "again")
    assert (await store.result("job")).questions == []
    assert (await runner.resume("job")).output == (await store.result("job")).output == kept


async def test_a_stopped_run_is_cancelled_with_no_resume(store):
    await stored_runner(store, asking).run_until_done("Go", tasks=["a"], run_id="job")
    await store.cancel("job")
    result, info = await store.result("job"), await store.info("job")
    assert (result.stop_reason, result.questions) == (info.stop_reason, []) == ("cancelled", [])


@pytest.mark.parametrize("sign", [RunStopping("waiting", None), WAITING, ANSWER], ids=type)
async def test_a_resume_waits_for_an_owner_that_is_stopping_or_has_an_answer_to_read(store, sign):
    (started, *_), _ = await recorded()
    take, tries, asked_again = store.take, [], anyio.Event()

    def counting(*run):
        tries.append(run)
        if len(tries) == 2:
            asked_again.set()
        return take(*run)

    async with anyio.create_task_group() as group, take("job") as journal:
        journal.append([started] if sign is ANSWER else [started, sign])
        await journal.flush()
        if sign is ANSWER:
            await store.add_message("job", ANSWER, "q")
        store.take = counting
        group.start_soon(keep, store, [notice(9)])
        await asked_again.wait()
    assert (await store.events("job"))[-1] == notice(9)


@pytest.mark.parametrize("last", [CANCEL, RunEnded("cancelled", None), notice(2)], ids=type)
async def test_a_resume_does_not_wait_for_a_run_that_works_or_is_being_cancelled(store, last):
    (started, *_), _ = await recorded()
    async with store.take("job") as journal:
        journal.append([started, last])
        await journal.flush()
        store.take = Mock(wraps=store.take)
        with pytest.raises(RunBusyError):
            await keep(store, [])
    assert store.take.call_count == 1


async def test_guidance_that_a_run_ends_before_reading_is_reported(store):
    events, _ = await recorded()
    await keep(store, events[:3])
    add = store.add_message

    async def too_late(*message):
        await keep(store, events[3:])
        return await add(*message)

    store.add_message = too_late
    with pytest.raises(InboxError, match="ended before it read this"):
        await store.tell("job", "Be brief")


async def waiting_for(store, count, monkeypatch):
    """Store a run that waits for this many answers, and return its runner and its questions."""

    async def ask(prompt):
        return await current_call().ask("Which?")

    monkeypatch.setattr(protocol, "_LONG_RUN_EVENTS", 0)
    runner, tasks = stored_runner(store, ask), [f"t{n}" for n in range(count)]
    return runner, (await runner.run_until_done("Go", tasks=tasks, run_id="job")).questions


async def test_to_answer_all_questions_reads_each_event_and_message_once(store, monkeypatch):
    runner, questions = await waiting_for(store, 12, monkeypatch)
    stored, parsed, read, unread = len(await store.events("job")), [], store.read, store.unread

    async def reading(*place):
        parsed.extend((page := await read(*place)).events)
        return page

    async def reading_messages(*place):
        parsed.extend(found := await unread(*place))
        return found

    store.read, store.unread = reading, reading_messages
    for question in questions[:6]:
        assert (await store.questions("job"))[0] == question
        await store.answer("job", question.id, "this")
    async with anyio.create_task_group() as group:
        for question in questions[6:]:
            group.start_soon(store.answer, "job", question.id, "this")
    assert (await store.questions("job"), len(parsed)) == ([], stored + 12)
    assert (await runner.resume("job")).success


async def test_a_sender_sees_the_run_as_it_is_through_cancels_resumes_and_a_delete(
    store, monkeypatch
):
    runner, (first, second) = await waiting_for(store, 2, monkeypatch)
    await store.answer("job", first.id, "this")
    with pytest.raises(InboxError, match="answered already"):
        await store.answer("job", first.id, "that")
    with pytest.raises(InboxError, match=f"the open ones are .?{second.id}.?$"):
        await store.answer("job", "other", "that")
    await store.cancel("job")
    assert await store.questions("job") == []
    with pytest.raises(InboxError, match="was cancelled"):
        await store.answer("job", second.id, "that")
    assert [(await runner.resume("job")).stop_reason for _ in "12"] == ["cancelled", "waiting"]
    assert await store.questions("job") == [second]
    # As another process would, which leaves what this one remembers.
    async with store.take("job"):
        await store.remove(["job"])
    _, anew = await waiting_for(store, 3, monkeypatch)
    assert await store.questions("job") == list(anew)
    await store.delete("job")
    assert store._views == {}


# Accounts


async def test_of_writes_to_one_version_of_an_account_one_is_kept(store):
    name = "tenant\0ü"

    async def write(data, version):
        if await store.write_account(name, data, version):
            kept.append(data)

    assert not await store.write_account(name, b"", 1)
    assert await store.read_account(name) is None
    for version in (0, 1):
        kept = []
        async with anyio.create_task_group() as group:
            for n in range(4):
                group.start_soon(write, bytes([n, 255]), version)
        assert await store.read_account(name) == (version + 1, *kept)
    assert await store.read_account("tenant") is None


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
        await post(store, run_id)
        key = await put_blob(store.blobs(run_id), b"in both")
    async with store.take("job") as journal:
        journal.append([], acknowledge=1)
    await store.delete("job")
    assert [run.run_id for run in await store.runs()] == ["other"]
    assert (len(await store.unread("other")), await store.blobs("other").get(key)) == (
        1,
        b"in both",
    )
    await keep(store, events)
    assert (await store.events("job"), await store.unread("job")) == (events, [])
    with pytest.raises(KeyError):
        await store.blobs("job").get(key)
    await post(store, "job", "new")
    async with store.take("job") as journal:
        assert await journal.receive() == InboxMessage(1, note("new"))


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


@pytest.mark.parametrize("look", [protocol.Store.cancel, protocol.state_with_unread])
async def test_a_run_that_is_deleted_as_a_sender_looks_at_it_is_unknown(store, look):
    await keep(store, (await recorded())[0][:3])
    unread = store.unread

    async def then_deleted(*place):
        found = await unread(*place)
        await store.remove(["job"])
        return found

    async with store.take("job"):
        store.unread = then_deleted
        with pytest.raises(UnknownRunError):
            await look(store, "job")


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
