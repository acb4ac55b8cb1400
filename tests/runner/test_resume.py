"""A runner with a journal: one id is one run, however often it is stopped and called again."""

import math
import sqlite3
from contextlib import closing
from enum import Enum

import anyio
import pytest
from pydantic import BaseModel

from teamrunner import (
    Budget,
    FatalError,
    PlanError,
    RunBusyError,
    SQLiteStore,
    StoreError,
    TeamConfigError,
    UnknownRunError,
    Verdict,
    current_call,
)
from tests.store.recording import fill_disk, followed, stored_runner
from tests.support.memory_store import MemoryJournal, MemoryStore
from tests.support.teams import Script, echo, hang, ids, plan, task

pytestmark = pytest.mark.anyio

TASKS = [*map(task, "abc")]


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "runs.db")


async def run(runner, **options):
    return await runner.run_until_done("The goal", **{"run_id": "job", "tasks": TASKS, **options})


def asked(script):
    return [call.task.id for call in script.calls]


class Warnings(list):
    def hear(self, event):
        if event.type == "warning":
            self.append(event.message)


async def passes(subject, workspace):
    return Verdict(True, "")


async def test_the_journal_holds_every_event_and_the_result(store):
    events = []
    runner = stored_runner(store, lead=Script(plan(*TASKS)), reviewer=Script("no", "APPROVED"))
    result = await run(runner, tasks=None, on_event=events.append, metadata={"user": 7})
    assert await followed(store) == events
    assert await followed(store, after=5) == events[5:]
    assert (await store.result("job")).model_dump() == result.model_dump()
    (info,) = await store.runs()
    assert (info.status, info.stop_reason, info.metadata) == ("ended", "done", {"user": 7})


@pytest.mark.parametrize(("verdict", "end"), [("APPROVED", "done"), ("REJECTED", "max_rounds")])
async def test_a_finished_run_gives_its_stored_result_with_no_call(store, verdict, end):
    first = await run(stored_runner(store, reviewer=Script(verdict)))
    stored, worker = await store.events("job"), Script("other work")
    runner = stored_runner(store, worker)
    for again in (await run(runner), await runner.resume("job")):
        assert again.model_dump() == first.model_dump()
    async with runner.stream("The goal", run_id="job") as stream:
        assert [event async for event in stream] == stored[-1:]
    assert (first.stop_reason, worker.calls, await store.events("job")) == (end, [], stored)


async def test_an_id_from_an_enum_is_its_value(store):
    job = Enum("Job", {"NIGHTLY": "nightly"}, type=str).NIGHTLY
    await run(stored_runner(store, worker := Script("done")), run_id=job)
    assert f"{worker.calls[0].run_id}" == "nightly"
    assert [info.run_id for info in await store.runs()] == ["nightly"]
    assert await followed(store, job) == await store.events("nightly")


async def test_many_callers_at_once_all_get_a_finished_runs_result(store, monkeypatch):
    monkeypatch.setattr("teamrunner.store.protocol._HANDOVER_SECONDS", 0)
    runner = stored_runner(store)
    first = await run(runner)
    async with store.take("job"):
        assert (await run(runner)).model_dump() == first.model_dump()
        with pytest.raises(TeamConfigError, match="another goal"):
            await runner.run_until_done("Something else", run_id="job")


async def test_another_goal_is_refused_until_the_run_is_deleted(store):
    runner = stored_runner(store)
    await run(runner)
    with pytest.raises(TeamConfigError, match='"job" has another goal, "The goal"'):
        await runner.run_until_done("Something else", run_id="job", tasks=["new"])
    await store.delete("job")
    assert (await runner.run_until_done("Else", run_id="job", tasks=["new"])).output == "did new"


async def test_resume_needs_a_store_and_a_stored_run(store, tmp_path):
    with pytest.raises(TeamConfigError, match="needs a journal"):
        await stored_runner(None).resume("job")
    with pytest.raises(UnknownRunError, match="there is no journal at"):
        await stored_runner(SQLiteStore(tmp_path / "typo" / "runs.db")).resume("job")
    assert not (tmp_path / "typo").exists()
    await run(stored_runner(store))
    with pytest.raises(UnknownRunError, match=r'^no run "jobs" in the journal$'):
        await stored_runner(store).resume("jobs")
    assert [info.run_id for info in await store.runs()] == ["job"]


@pytest.mark.parametrize("by_id", [False, True], ids=["run_until_done", "resume"])
@pytest.mark.parametrize("reason", ["budget", "cancelled", "error"])
async def test_a_stopped_run_resumes_with_what_is_left(store, reason, by_id):
    def cancel(prompt):
        scope.cancel()
        return hang(prompt)

    second = {"budget": "second", "cancelled": cancel, "error": FatalError("no credit")}[reason]
    with anyio.CancelScope() as scope:
        budget = Budget(max_calls=1) if reason == "budget" else None
        await run(stored_runner(store, Script("first", second)), budget=budget)
    assert (await store.result("job")).stop_reason == reason

    runner = stored_runner(store, worker := Script("later"))
    options = {"budget": Budget(), "context": "new"}
    result = await (runner.resume("job", **options) if by_id else run(runner, **options))
    assert (result.output, result.rounds, result.error) == ("first\n\nlater\n\nlater", 1, None)
    assert [(call.task.id, call.context) for call in worker.calls] == [("b", "new"), ("c", "new")]
    assert ids(runner.task_board.by_status("done")) == ["a", "b", "c"]


async def test_an_answer_that_comes_as_the_run_is_cancelled_is_kept(store):
    def answer_at_the_last_moment(prompt):
        scope.cancel()
        return "paid for"

    with anyio.CancelScope() as scope:
        await run(stored_runner(store, Script(answer_at_the_last_moment)))
    assert (await run(stored_runner(store))).output == "paid for\n\ndid b\n\ndid c"


async def test_running_time_counts_over_the_whole_life(store):
    budget = Budget(max_seconds=0.05)
    assert (await run(stored_runner(store, hang), budget=budget)).stop_reason == "timeout"
    runner = stored_runner(store, worker := Script("done"))
    assert ((await run(runner)).stop_reason, worker.calls) == ("timeout", [])
    assert (await run(runner, budget=Budget(max_seconds=100))).success


async def test_the_time_between_two_lives_is_not_running_time(store, monkeypatch):
    await run(stored_runner(store, Script(FatalError("no"))), budget=Budget(max_seconds=100))
    (info,) = await store.runs()
    monkeypatch.setattr("time.time", lambda: info.updated_at + 86_400)
    await run(stored_runner(store, Script("done", FatalError("no"))))
    assert (await run(stored_runner(store))).success


async def test_the_budget_is_the_given_one_else_the_stored_one_else_the_runners(store):
    async def calls_under(**options):
        return (await runner.resume("job", on_event=warnings.hear, **options)).usage.calls

    warnings = Warnings()

    async with stored_runner(store).stream("The goal", run_id="job", tasks=[*"abcdefgh"]):
        pass
    runner = stored_runner(store, options={"budget": Budget(max_calls=3)})
    assert await calls_under() == 3
    assert await calls_under(budget=Budget(max_calls=5)) == 5
    assert warnings == []
    runner = stored_runner(store, options={"budget": Budget(max_calls=7)})
    assert await calls_under() == 5
    assert warnings == ["the stored run keeps its budget; to replace it, pass budget= in the call"]


async def test_usage_carries_over(store):
    def spend(prompt):
        current_call().report_usage(input_tokens=10, output_tokens=1, cost_usd=0.25)
        return "done"

    runner = stored_runner(store, Script(spend))
    assert len((await run(runner, budget=Budget(max_cost_usd=0.25))).done_tasks) == 1
    usage = (await run(runner, budget=Budget(max_cost_usd=1))).usage_by_member["worker"]
    assert (usage.calls, usage.total_tokens, usage.cost_usd) == (3, 33, 0.75)


async def test_review_tries_start_afresh(store):
    worker, reviewer = Script("work"), Script(*["hm"] * 5, "APPROVED")
    runner = stored_runner(store, worker, reviewer=reviewer)
    assert (await run(runner, tasks=["one"])).stop_reason == "error"
    assert (await runner.resume("job")).success
    assert (len(worker.calls), len({call.key for call in reviewer.calls})) == (1, 6)


async def test_a_run_that_got_no_plan_can_try_again(store):
    runner = stored_runner(store, lead=Script("no", "no", "no", plan(*TASKS)))
    with pytest.raises(PlanError):
        await run(runner, tasks=None)
    assert (await runner.resume("job")).success


async def test_a_plan_that_waited_for_approval_is_not_written_again_nor_approved_twice(store):
    answers = [RuntimeError("nobody there"), Verdict(True, "")]

    async def approve(tasks):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    lead = Script(plan(*TASKS))
    runner = stored_runner(store, Script(FatalError("no"), "done"), lead=lead)
    await run(runner, tasks=None, approve_plan=approve)
    assert (await store.result("job")).stop_reason == "waiting"
    assert (await runner.resume("job", approve_plan=approve)).stop_reason == "error"
    assert (await runner.resume("job", approve_plan=approve)).success
    assert len(lead.calls) == 1


async def test_a_typed_output_survives(store):
    class Answer(BaseModel):
        number: int
        most: float = math.inf

    lead = Script(FatalError("no"), '{"number": 4}')
    runner = stored_runner(store, lead=lead)
    await run(runner, output_type=Answer)
    with pytest.raises(TeamConfigError, match="its output_type was Answer"):
        await runner.resume("job")
    await runner.resume("job", output_type=Answer)
    assert (await store.result("job")).parsed(Answer) == Answer(number=4)


async def test_a_set_up_that_no_longer_fits_is_refused_by_name_and_nothing_is_stored(store):
    await run(stored_runner(store, Script(FatalError("no")), reviewer=echo))
    stored = await store.events("job")
    with pytest.raises(TeamConfigError) as caught:
        await run(stored_runner(store, options={"checks": [passes]}))
    assert 'its reviewer "reviewer" is missing, and work would go unreviewed' in str(caught.value)
    assert await store.events("job") == stored


async def test_a_second_driver_is_refused_while_others_can_read(store):
    runner = stored_runner(store, hang)
    async with runner.stream("The goal", run_id="job", tasks=TASKS):
        async for event in store.follow("job"):
            if event.type == "task_started":
                break
        assert [info.status for info in await store.runs()] == ["running"]
        for use in (runner.resume, store.result, store.delete):
            with pytest.raises(RunBusyError):
                await use("job")
    assert (await run(stored_runner(store))).success


async def test_a_call_starts_only_once_the_answers_before_it_are_durable(store):
    async def count_answers(prompt):
        return str([event.type for event in await store.events("job")].count("task_submitted"))

    assert (await run(stored_runner(store, count_answers))).output.split() == ["0", "1", "2"]


async def test_runs_at_once_on_one_runner_are_stored_apart(store):
    runner = stored_runner(store)
    async with anyio.create_task_group() as group:
        for name in "xyz":
            group.start_soon(lambda name=name: run(runner, run_id=name, tasks=[name]))
    assert [(await store.result(name)).output for name in "xyz"] == ["did x", "did y", "did z"]


@pytest.mark.parametrize(("large", "redone"), [(2, ["b", "c"]), (3, ["c"])])
async def test_a_full_disk_stops_the_run_and_it_resumes_later(store, monkeypatch, large, redone):
    make_room = fill_disk(monkeypatch)
    worker = Script(*["small"] * (large - 1), "x" * 200_000)
    result = await run(stored_runner(store, worker))
    assert (result.success, result.stop_reason) == (False, "error")
    assert result.error.startswith("cannot write the journal")
    assert "see that its disk has room" in result.error
    assert len(worker.calls) == len(result.done_tasks) == large
    assert [info.status for info in await store.runs()] == ["interrupted"]
    make_room()
    worker = Script("again")
    assert (await run(stored_runner(store, worker))).success
    assert asked(worker) == redone


async def test_any_error_of_a_users_store_stops_the_run_and_keeps_its_result(monkeypatch):
    async def flush(journal):
        if any(event.type == "task_submitted" for event in journal.run.events):
            raise OSError("postgresql://app:hunter2@db is gone")

    monkeypatch.setattr(MemoryJournal, "flush", flush)
    result = await run(stored_runner(MemoryStore()))
    assert (result.stop_reason, ids(result.done_tasks)) == ("error", ["a"])
    assert result.error == "OSError: postgresql://app:[redacted]@db is gone"


async def test_no_call_is_made_for_a_run_whose_start_cannot_be_stored(store, monkeypatch):
    fill_disk(monkeypatch)
    lead = Script(plan(*TASKS))
    with pytest.raises(StoreError, match="see that its disk has room"):
        await stored_runner(store, lead=lead).run_until_done("x" * 90_000)
    assert (lead.calls, await store.runs()) == ([], [])


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("PRAGMA application_id = 7", "not a teamrunner journal"),
        ("PRAGMA user_version = 3", "format 3"),
        ("UPDATE batches SET body = body || ' '", "damaged"),
    ],
)
async def test_a_bad_journal_is_refused_before_any_call_and_left_as_it_is(store, script, why):
    def spoil():
        with closing(sqlite3.connect(store.path)) as connection:
            connection.executescript(script)
        return store.path.read_bytes()

    runner = stored_runner(store, worker := Script(FatalError("no")))
    await run(runner)
    before = await anyio.to_thread.run_sync(spoil)
    with pytest.raises(StoreError, match=why):
        await run(runner)
    assert (len(worker.calls), store.path.read_bytes()) == (1, before)
