"""Replaying runs that asked a person, took guidance and were followed up."""

import anyio
import pytest

from teamrunner import Agent, SQLiteStore, Verdict, ask_later, current_call
from teamrunner.testing import ReplayMismatch, ScriptedModel, record, replay, tool_call
from tests.agents.test_talk import LOOK, look, team_of, telling
from tests.runner.test_questions import YES, Shop, asks, start
from tests.support.teams import Script, echo, plan, task
from tests.support.verified import runner_of
from tests.testing.both_ways import both_ways, unreachable

pytestmark = pytest.mark.anyio


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "runs.db")


@pytest.fixture
def fresh(tmp_path):
    return SQLiteStore(tmp_path / "fresh.db")


async def answered(runner, store, answers, *tasks, **options):
    """Run to the end, with a stop at each question and a word of guidance at the first."""
    result = await start(runner, *tasks, **options)
    await store.tell("job", "Be brief.")
    for answer in answers:
        await store.answer("job", result.questions[0].id, answer)
        result = await runner.resume("job")
    return result


async def test_an_approvers_answer_is_played_and_nobody_is_asked(tape):
    async def person(request):
        return Verdict(True, "Just this once.")

    turn = tool_call("refund", amount=5)
    first, again = Shop(turn, person), Shop(None, unreachable)
    result = await both_ways(tape, first.runner(), again.runner(), "a")
    assert ("Just this once." in result.output, again.done) == (True, [5])


@pytest.mark.parametrize("recorded_tools", [[], ["pay"]])
async def test_a_run_that_stopped_to_wait_plays_through_with_no_store(tape, store, recorded_tools):
    with record(tape, recorded_tools=recorded_tools):
        runner = Shop(tool_call("pay")).runner(store=store)
        first = await answered(runner, store, [YES, "savings"], "a")
    with replay(tape):
        again = await start((shop := Shop(None)).runner(), "a")
    assert (again.output, again.usage) == (first.output, first.usage)
    assert shop.done == ([] if recorded_tools else ["savings"])


async def test_a_played_executor_asks_and_leaves_its_notes_as_it_did(tape, store, fresh):
    async def worker(prompt):
        if current_call().task.id == "ask":
            await current_call().tell("Port 81.", "other")
        return await asks(prompt)

    tasks = (task("ask"), task("other"), task("last", "ask"))
    with record(tape):
        first = await answered(runner_of(worker, store=store), store, ["blue"], *tasks)
    with replay(tape):
        assert await answered(runner_of(unreachable, store=fresh), fresh, ["blue"], *tasks) == first
    with replay(tape):
        assert (await start(runner_of(unreachable), *tasks)).output == first.output


async def test_what_another_process_said_to_a_stopped_run_is_played(tape, store, fresh):
    with record(tape):
        first = await answered(runner_of(asks, store=store), store, ["blue"], task("ask"))
    with replay(tape):
        runner = runner_of(unreachable, store=fresh)
        assert (await start(runner, task("ask"))).stop_reason == "waiting"
        assert await runner.resume("job") == first


async def test_another_answer_is_a_mismatch(tape, store, fresh):
    with record(tape):
        await answered(Shop(tool_call("refund", amount=5)).runner(store=store), store, [YES], "a")
    changed = 'the answer to "May .* has changed'
    with pytest.raises(ReplayMismatch, match=changed), replay(tape):
        await answered(Shop(None).runner(store=fresh), fresh, [Verdict(False)], "a")


async def test_guidance_comes_at_the_same_step_with_nobody_to_give_it(tape, store):
    model = ScriptedModel(
        telling(store, "First.", LOOK), telling(store, "Second.", "early"), "late"
    )
    tasks = (task("a"), task("b", "a"))
    with record(tape):
        first = await start(team_of(Agent(model, tools=[look]), store=store), *tasks)
    with replay(tape):
        again = await start(team_of(Agent(ScriptedModel(unreachable), tools=[look])), *tasks)
    assert (again, first.output) == (first, "late\n\nlate")


async def test_a_reader_may_answer_and_steer_in_the_replay_as_it_did(tape):
    async def worker(prompt):
        await anyio.sleep(0.01)
        return await asks(prompt)

    async def steered(executor):
        tasks = [task("a"), task("ask", "a")]
        async with runner_of(executor).stream("Goal", tasks=tasks, run_id="job") as stream:
            async for event in stream:
                if event.type == "task_started" and event.task_id == "a":
                    await stream.tell("Be brief.", "ask")
                elif event.type == "question_asked":
                    await stream.answer(event.question.id, "blue")
        return stream.result

    with record(tape):
        first = await steered(worker)
    with replay(tape):
        assert await steered(unreachable) == first


async def test_plans_and_follow_ups_are_played(tape, store, fresh):
    async def followed_up(lead, worker, store):
        runner = runner_of(worker, lead=lead, store=store)
        await answered(runner, store, [Verdict(False, "No."), YES], approve_plan=ask_later)
        (question,) = (await runner.resume("job", message="More")).questions
        await store.answer("job", question.id, YES)
        return await runner.resume("job")

    with record(tape):
        first = await followed_up(Script(*(plan(task(id_)) for id_ in "abc")), echo, store)
    with replay(tape):
        assert await followed_up(unreachable, unreachable, fresh) == first
    assert [each.id for each in first.done_tasks] == ["b", "c"]


async def test_an_inner_teams_question_is_played(tape, store):
    with record(tape):
        inner = Shop(tool_call("refund", amount=5)).runner(store=store)
        first = await answered(runner_of(inner, store=store), store, [YES], "a")
    with replay(tape):
        again = await start(runner_of((shop := Shop(None)).runner()), "a")
    assert (again.output, shop.done) == (first.output, [5])
