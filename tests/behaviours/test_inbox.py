"""Guidance, notes, cancelling and follow-ups, wherever the run lives."""

import asyncio

import pytest

from teamrunner import Agent, Budget, InboxError, RunBusyError, current_call
from teamrunner.testing import ScriptedModel, tool_call
from tests.behaviours.teams import Hold, Shop, asks
from tests.support.teams import Script, echo, ids, plan, task

pytestmark = pytest.mark.anyio


async def test_guidance_reaches_a_sessions_next_step_and_the_reviewer(host):
    async def on_event(event):
        if event.type == "tool_called":
            await host.tell("Use euros.")
        elif event.type == "guidance_given":
            shop.hold.open.set()

    shop, reviewer = Shop(tool_call("wait")), Script("APPROVED")
    await host.serve(None, agent=shop.agent, reviewer=reviewer)
    assert (await host.run("a", on_event=on_event)).success
    assert (shop.has_read("Use euros."), "Use euros." in reviewer.prompts[0]) == ([0, 1], True)


async def test_guidance_that_comes_as_a_session_writes_its_answer_is_read_too(host):
    async def reply(request):
        return await hold() if len(model.requests) == 1 else "in euros"

    async def on_event(event):
        if event.type == "task_started":
            await hold.reached.wait()
            await host.tell("Use euros.")
        elif event.type == "guidance_given":
            hold.open.set()

    hold, model = Hold(), ScriptedModel(reply)
    await host.serve(None, agent=Agent(model))
    assert (await host.run("a", on_event=on_event)).output == "in euros"


async def test_guidance_for_a_waiting_run_reaches_only_the_task_that_it_names(host):
    await host.serve(worker := Script(asks))
    result = await host.run(task("done"), task("ask"), task("b", "ask"), task("c", "b"))
    for task_id, said in [("done", "is done"), ("nope", 'no task "nope"')]:
        with pytest.raises(InboxError, match=said):
            await host.tell("Be brief.", task_id)
    with pytest.raises(InboxError, match="shorten it to 10,000"):
        await host.tell("x" * 10_001)
    await host.tell("Be brief.", "b")
    assert await host.questions() == result.questions
    await host.answer(result.questions[0].id, "blue")
    assert (await host.resume()).success
    told = [c.task.id for c, p in zip(worker.calls, worker.prompts, strict=True) if "brief" in p]
    assert told == ["b"]
    with pytest.raises(InboxError, match="the run is done"):
        await host.tell("Too late.")


async def test_a_stopped_run_keeps_guidance_for_its_resume_up_to_the_limit(host, monkeypatch):
    monkeypatch.setattr("teamrunner.core.inbox.MAX_GUIDANCE", 3)
    await host.serve(worker := Script("done"))
    assert (await host.run("a", "b", budget=Budget(max_calls=1))).stop_reason == "budget"
    await asyncio.gather(*(host.tell(f"Rule {n}.") for n in range(3)))
    with pytest.raises(InboxError, match="has had 3 pieces of guidance"):
        await host.tell("One more.")
    assert (await host.resume(budget=Budget(max_calls=2))).success
    assert [worker.prompts[1].count(f"Rule {n}.") for n in range(3)] == [1, 1, 1]


async def test_a_members_note_reaches_another_task_as_that_members(host):
    async def work(prompt):
        if current_call().task.id == "a":
            with pytest.raises(InboxError, match='no task "nope"'):
                await current_call().tell("Lost.", "nope")
            await current_call().tell("The port is 8080.", "b")
        return "done"

    await host.serve(worker := Script(work))
    assert (await host.run(task("a"), task("b", "a"))).rounds == 1
    assert "The port is 8080." in worker.prompts[1]
    (note,) = [event for event in await host.events() if event.type == "guidance_given"]
    assert (note.member_id, note.task_id, note.for_task) == ("worker", "a", "b")


async def test_a_built_in_worker_is_shown_the_board_and_leaves_a_note(host):
    shop = Shop(tool_call("leave_note", text="The port is 8080.", task_id="later"))
    await host.serve(None, agent=shop.agent)
    assert (await host.run(task("first"), task("later", "first", description="Connect"))).success
    assert (shop.has_read('later: "Connect"')[0], shop.has_read("8080")[:3]) == (True, [0, 0, 1])


async def test_a_cancelled_run_keeps_its_work_and_a_second_cancel_is_not_kept(host):
    async def work(prompt):
        if current_call().task.id == "slow":
            current_call().report_usage(input_tokens=7)
            await hold()
        return await echo(prompt)

    hold = Hold()
    await host.serve(worker := Script(work))
    running = asyncio.create_task(host.run(task("quick"), task("slow", "quick")))
    await hold.reached.wait()
    with pytest.raises(RunBusyError):
        await host.resume(message="And more.")
    await host.cancel()
    result = await running
    assert (result.stop_reason, ids(result.done_tasks)) == ("cancelled", ["quick"])
    assert (result.unfinished_tasks[0].attempts, result.usage.input_tokens) == (0, 7)

    await host.cancel()
    hold.open.set()
    result = await host.resume()
    assert (result.success, result.rounds, result.usage.input_tokens) == (True, 1, 14)
    assert [call.task.id for call in worker.calls] == ["quick", "slow", "slow"]


async def test_a_follow_up_adds_to_a_finished_run_and_pays_for_nothing_again(host):
    lead, worker = Script(plan(task("code")), plan(task("tests", "code"))), Script(echo)
    await host.serve(worker, lead=lead)
    first = await host.run()
    assert await host.resume() == first
    result = await host.resume(message="Now add tests.")
    assert (result.success, ids(result.done_tasks)) == (True, ["code", "tests"])
    assert ("Now add tests." in lead.prompts[1], len(worker.calls)) == (True, 2)


async def test_a_follow_up_to_a_waiting_run_leaves_its_question_open(host):
    await host.serve(asks, lead=Script(plan(task("ask")), plan(task("more"))))
    (question,) = (await host.run()).questions
    result = await host.resume(message="Do more.")
    assert (result.questions, ids(result.done_tasks)) == ([question], ["more"])
    await host.answer(question.id, "blue")
    assert ids((await host.resume()).done_tasks) == ["ask", "more"]
