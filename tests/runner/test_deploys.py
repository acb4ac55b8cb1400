"""A stored run resumes with a changed set-up, unless that would make its work wrong."""

import pytest
from pydantic import create_model

from teamrunner import (
    Agent,
    AgentDefinition,
    FatalError,
    TeamConfigError,
    Verdict,
    ask_later,
    current_call,
)
from teamrunner.testing import ScriptedModel, tool_call
from tests.support.memory_store import MemoryStore
from tests.support.teams import Script, echo, plan, task
from tests.support.verified import run, runner_of, says_good, warnings_in

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def store():
    return MemoryStore()


def stops():
    return Script(FatalError("the deploy"))


async def resume(runner, **options):
    events = []
    result = await runner.resume("job", on_event=events.append, **options)
    return result, "\n".join(warnings_in(events))


def session(*replies, prompt="Work.", **options):
    agent = Agent(ScriptedModel(*replies), **options)
    return agent.session_for_agent(None, AgentDefinition("worker", prompt=prompt))


def with_workers(store, **workers):
    runner = runner_of(None, store=store)
    for id_, executor in workers.items():
        runner.team.add_member(id_, "worker")
        runner.bind_session(id_, executor)
    return runner


async def look() -> str:
    """Look around."""
    return "nothing"


async def test_a_new_check_applies_to_all_that_is_not_done_and_is_claimed_for_no_more(store):
    reviewer = Script("APPROVED", FatalError("the deploy"), "APPROVED")
    tasks = task("done"), task("in-review", "done"), task("todo", "in-review")
    await run(runner_of(Script("bad"), reviewer=reviewer, store=store), *tasks, run_id="job")
    runner = runner_of(Script("good"), reviewer=reviewer, store=store, checks=[says_good])
    result, warnings = await resume(runner)
    assert 'its checks were none, and are now "says_good"' in warnings
    assert [(t.result, t.attempts, len(t.history[-1].checks)) for t in result.done_tasks] == [
        ("bad", 1, 0),
        ("good", 2, 1),
        ("good", 1, 1),
    ]
    assert await store.result("job") == result


@pytest.mark.parametrize(("added", "reason"), [(True, "checks_failed"), (False, "done")])
async def test_final_checks_are_those_of_the_resume(store, added, reason):
    before, after = ([], [says_good]) if added else ([says_good], [])
    await run(runner_of(stops(), store=store, final_checks=before), "a", run_id="job")
    result, _ = await resume(runner_of(echo, store=store, final_checks=after))
    assert result.stop_reason == reason


async def test_an_output_type_may_change_while_it_takes_the_output_so_far(store):
    def answer(**more):
        return create_model("Answer", number=(int, ...), **more)

    reviewer = Script("APPROVED", FatalError("the deploy"), "APPROVED")
    runner = runner_of(echo, lead=Script('{"number": 4}'), reviewer=reviewer, store=store)
    await run(runner, "a", run_id="job", output_type=answer())
    with pytest.raises(TeamConfigError, match=r"its output is no Answer.*unit"):
        await resume(runner, output_type=answer(unit=(str, ...)))
    model = answer(unit=(str, "kg"), __doc__="A weight.")
    result, warnings = await resume(runner, output_type=model)
    assert (result.parsed(model).unit, "output_type has changed" in warnings) == ("kg", True)


@pytest.mark.parametrize("change", [{}, {"prompt": "Work well."}, {"tools": [look]}])
async def test_another_prompt_or_tool_gets_a_warning(store, change):
    await run(runner_of(session(FatalError("the deploy")), store=store), "a", run_id="job")
    result, warnings = await resume(runner_of(session("Done.", **change), store=store))
    assert (result.success, 'the tools of "worker" have changed' in warnings) == (
        True,
        bool(change),
    )


async def test_another_member_takes_over_from_one_that_is_gone(store):
    old = Script("first", FatalError("the deploy"))
    await run(with_workers(store, old=old), "a", "b", run_id="job")
    result, warnings = await resume(with_workers(store, new=echo))
    assert [each.assigned_to for each in result.done_tasks] == ["old", "new"]
    assert 'its worker "old" is missing' in warnings


async def ask(prompt):
    return await current_call().ask("Which?")


@pytest.mark.parametrize(
    ("old", "assignee", "why"),
    [
        (stops, "old", '"a" is its task'),
        (lambda: ask, None, "it has asked a question"),
        (lambda: session(tool_call("look"), FatalError("no"), tools=[look]), None, "in the middle"),
    ],
)
async def test_a_member_with_something_unfinished_must_stay(store, old, assignee, why):
    await run(with_workers(store, old=old()), task("a", assignee=assignee), run_id="job")
    with pytest.raises(TeamConfigError, match=f'"old" is missing, and .*{why}'):
        await resume(with_workers(store, new=echo))


async def test_an_approver_that_is_new_is_asked_about_the_next_plan(store):
    runner = runner_of(echo, lead=Script(plan(task("b"))), store=store)
    await run(runner, task("a"), run_id="job")
    result, _ = await resume(runner, message="More", approve_plan=ask_later)
    assert (result.stop_reason, len(result.done_tasks)) == ("waiting", 1)


@pytest.mark.parametrize("reopen", [True, False])
async def test_a_resume_can_leave_a_cancelled_run_as_it_is(store, reopen):
    await run(runner_of(ask, store=store), "a", run_id="job")
    runner = runner_of(echo, store=store)
    assert (await resume(runner, reopen=False))[0].stop_reason == "waiting"
    await store.cancel("job")
    assert (await resume(runner, reopen=False))[0].stop_reason == "cancelled"
    result, _ = await resume(runner, reopen=reopen)
    assert result.stop_reason == ("waiting" if reopen else "cancelled")


async def test_a_run_in_which_nobody_could_answer_is_refused_before_any_call():
    lead = Script(plan(task("a")))
    asking = [session("Done.", approver=ask_later), session("Done.", ask_user=True)]
    for worker in (*asking, runner_of(asking[0])):
        with pytest.raises(TeamConfigError, match="nobody could answer"):
            await run(runner_of(worker, lead=lead))
    with pytest.raises(TeamConfigError, match="approve_plan=ask_later leaves"):
        await run(runner_of(echo, lead=lead), approve_plan=ask_later)
    with pytest.raises(TeamConfigError, match="nobody could answer"):
        await runner_of(asking[0], lead=lead).as_tool()("The goal")
    assert not lead.calls
    async with runner_of(echo, lead=lead).stream("The goal", approve_plan=ask_later) as stream:
        async for event in stream:
            if event.type == "question_asked":
                await stream.answer(event.question.id, Verdict(True))
    assert stream.result.success
