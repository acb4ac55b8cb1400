"""Runs that wait, and sessions' steps: what is special to Temporal. See also tests/behaviours."""

import asyncio

import anyio
import pytest
from pydantic import create_model
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.converter import DataConverter
from temporalio.worker import Replayer

from teamrunner import (
    Agent,
    AgentDefinition,
    AgentTeam,
    Attachment,
    Permissions,
    TeamConfigError,
    TeamMemberOptions,
    TeamRunner,
    TeamRunnerError,
    Verdict,
    ask_later,
    current_call,
)
from teamrunner.integrations.temporal import call, client, workflow
from teamrunner.integrations.temporal.payloads import BlobCodec, PayloadBlobs
from teamrunner.testing import ScriptedModel, tool_call
from tests.behaviours.teams import Hold, Shop, asks
from tests.integrations.temporal.site import Reversing
from tests.support.teams import Script, runner_of, task

pytestmark = pytest.mark.anyio


def team_of(agent, workers=1):
    runner = TeamRunner.with_agent(AgentTeam("team"), agent)
    runner.add_worker("worker", TeamMemberOptions(concurrency=workers))
    return runner


async def test_a_waiting_run_stays_open_holds_nothing_and_is_read_with_no_worker(site, monkeypatch):
    runs = site.client
    async with site.worker(runner_of(asks), max_cached_workflows=0):
        waiting = await runs.run_until_done("Go", tasks=[task("ask")], context={"user": 1})
        run_id, (question,) = waiting.run_id, waiting.questions
        # So that the next worker has a step to replay.
        await (handle := site.temporal.get_workflow_handle(f"teamrunner/{run_id}")).query("board")
    described = await handle.describe()
    assert described.status is WorkflowExecutionStatus.RUNNING
    assert not described.raw_description.pending_activities
    assert (await runs.result(run_id), await runs.questions(run_id)) == (waiting, [question])
    assert (await runs.task_board(run_id)).stats()["todo"] == 1
    assert [event.type async for event in runs.follow(run_id)][-1] == "run_ended"

    with monkeypatch.context() as impatient:
        impatient.setattr(client, "_WORKER_SECONDS", 0.3)
        with pytest.raises(TeamRunnerError, match="no worker has taken this"):
            await runs.tell(run_id, "Be brief.")

    async with site.worker(runner_of(worker := Script(asks)), context="the worker's"):
        await runs.answer(run_id, question.id, "blue")
        assert (await runs.result(run_id)).output == "blue"
        await runs.resume(run_id, message="More.")
    assert [each.context for each in worker.calls] == [{"user": 1}] * 2


async def test_a_run_waits_through_a_deploy_that_changes_its_checks_and_output_type(site):
    async def check(task, workspace):
        return Verdict(True)

    old = create_model("Report", text=(str, ...))
    new = create_model("Report", text=(str, ...), pages=(int, 1))
    runner = runner_of(asks, lead=Script('{"text": "hi"}'))
    async with site.worker(runner, output_types=[old]):
        waiting = await site.client.run_until_done("Go", tasks=[task("ask")], output_type=old)
    runner = TeamRunner(runner.team, checks=[check])
    runner.bind_session("worker", asks)
    runner.bind_session("lead", Script('{"text": "hi", "pages": 2}'))
    async with site.worker(runner, output_types=[new]):
        await site.client.answer(waiting.run_id, waiting.questions[0].id, "blue")
        result = await site.client.result(waiting.run_id)
    assert (result.parsed(new).pages, len(result.done_tasks[0].history[0].checks)) == (2, 1)


async def test_an_answer_is_kept_if_the_workers_refuse_the_run_that_it_wakes(site):
    waiting = await site.run(runner_of(asks), tasks=[task("ask", assignee="worker")])
    async with site.worker(runner_of({"another": asks})):
        await site.client.answer(waiting.run_id, waiting.questions[0].id, "blue")
        with pytest.raises(TeamConfigError, match="does not fit"):
            await site.client.result(waiting.run_id)
    async with site.worker(runner_of(asks)):
        assert (await site.client.resume(waiting.run_id)).output == "blue"


async def test_an_approval_is_not_handed_to_a_call_that_is_on_its_way_out(site, monkeypatch):
    async def worker(prompt):
        try:
            return await session.execute(prompt)
        except asyncio.CancelledError:
            with anyio.CancelScope(shield=True):
                await leaving()
            raise

    def watched(driver, message):
        if not (ready := is_ready_for(driver, message)):
            loop.call_soon_threadsafe(leaving.open.set)
        return ready

    is_ready_for, loop = workflow._Driver.is_ready_for, asyncio.get_running_loop()
    monkeypatch.setattr(workflow._Driver, "is_ready_for", watched)
    shop, leaving = Shop(tool_call("refund", amount=5)), Hold()
    session = shop.agent.session_for_agent(None, AgentDefinition("clerk", "Refunds", "Refund."))
    async with site.worker(runner_of(worker)):
        run_id = await site.client.start("Go", tasks=["a"])
        await leaving.reached.wait()
        await site.client.answer(run_id, (await site.client.questions(run_id))[0].id, Verdict(True))
        assert leaving.open.is_set()
        assert ((await site.client.result(run_id)).success, shop.done) == (True, [5])


async def test_sessions_move_to_a_new_history_at_a_step_and_repeat_nothing(site, monkeypatch):
    def on_event(event):
        heard.append(event)
        if sum(each.type == "step_saved" and each.step["kind"] == "result" for each in heard) == 2:
            shop.hold.open.set()

    monkeypatch.setattr(workflow, "_MAX_UPDATES", 0)
    shop, heard = Shop([tool_call("look"), tool_call("wait")]), []
    result = await site.run(team_of(shop.agent, 2), tasks=["a", "b"], on_event=on_event)
    assert [each.result for each in result.done_tasks] == ["found | held"] * 2
    assert (len(shop.done), len(shop.model.requests), result.usage.calls) == (2, 4, 4)
    assert [event.type for event in heard].count("call_cut") == 2
    assert [event.seq for event in heard] == list(range(1, len(heard) + 1))


async def test_a_session_waits_for_a_workflow_that_cannot_keep_up(site, monkeypatch):
    async def slow_read(blobs, key):
        if b"step_saved" in (data := await read(blobs, key)):
            await waits.wait()
        return data

    def pauses():
        while True:
            made_by_then.append(len(shop.model.requests))
            waits.set()
            yield 0.2

    read, waits, made_by_then = PayloadBlobs.read, anyio.Event(), []
    monkeypatch.setattr(PayloadBlobs, "read", slow_read)
    monkeypatch.setattr(call, "_pauses", pauses)
    shop = Shop(*(tool_call("look", unknown=str(n) * 5_000) for n in range(6)))
    with anyio.fail_after(60):
        assert (await site.run(team_of(shop.agent), tasks=["a"])).success
    assert made_by_then[0] < 6


async def test_more_sessions_ask_at_once_than_the_server_takes_updates(site):
    async def agrees(request):
        return True

    shop = Shop(tool_call("refund", amount=5), approver=agrees)
    result = await site.run(team_of(shop.agent, 12), tasks=["a"] * 12)
    assert (result.success, shop.done, len(shop.model.requests)) == (True, [5] * 12, 24)


async def test_a_run_that_is_replayed_at_every_step_has_the_same_events(site):
    async def approver(request):
        return True if current_call().task.id == "task-1" else await ask_later(request)

    async def on_event(event):
        heard.append(event)
        # A call that starts again says again that it waits, which is heard here much later.
        if event.type == "call_waiting" and event.task_id in unanswered and not event.attended:
            unanswered.remove(event.task_id)
            await site.client.tell(event.run_id, "Be brief.")
            await site.client.answer(event.run_id, event.question_ids[0], Verdict(True))

    shop, heard = Shop(tool_call("refund", amount=5), approver=approver), []
    unanswered = {"task-2", "task-3"}
    async with site.worker(team_of(shop.agent, 3), max_cached_workflows=0):
        result = await site.client.run_until_done("Go", tasks=list("abc"), on_event=on_event)
    assert (result.success, shop.done) == (True, [5] * 3)
    assert [event async for event in site.client.follow(result.run_id)] == heard
    converter = DataConverter(payload_codec=BlobCodec(PayloadBlobs(site.payloads)))
    replayer = Replayer(workflows=[workflow.RunWorkflow], data_converter=converter)
    for history in await site.histories(result.run_id):
        await replayer.replay_workflow(history)


async def test_a_run_that_saves_no_step_and_asks_nothing_sends_no_message(site):
    runner = team_of(Agent(ScriptedModel("done")))
    result = await site.run(runner, tasks=["a", "b"], on_event=lambda event: None)
    assert (result.success, await site.updates(result.run_id)) == (True, [])
    (history,) = await site.histories(result.run_id)
    assert not any(
        e.HasField("workflow_execution_signaled_event_attributes") for e in history.events
    )


async def test_a_saved_attachment_passes_through_ones_own_codec_and_comes_back(site):
    picture = Attachment(b"\x89PNG\r\n\x1a\n" + b"secret" * 9, "image/png", "a.png")

    async def photo():
        """Take a picture."""
        return picture

    async def send() -> str:
        """Send it."""
        return "sent"

    model, rules = (
        ScriptedModel(tool_call("photo"), tool_call("send"), "done"),
        Permissions(ask=["send"]),
    )
    agent = Agent(model, tools=[photo, send], approver=ask_later, permissions=rules)
    converter = DataConverter(payload_codec=Reversing())
    site.temporal = await Client.connect(site.address, data_converter=converter)
    async with site.worker(team_of(agent)):
        waiting = await site.client.run_until_done("Go", tasks=["a"])
        await site.client.answer(waiting.run_id, waiting.questions[0].id, Verdict(True))
        assert (await site.client.result(waiting.run_id)).success
    assert [each for m in model.requests[-1].messages for each in m.attachments] == [picture]
    assert b"secret" not in b"".join(file.read_bytes() for file in site.payloads.iterdir())


async def test_a_step_keeps_its_time_when_a_replay_joins_it_to_an_update(site):
    hold = Hold()
    model = ScriptedModel(tool_call("look"), tool_call("look"), tool_call("wait"), "done")

    def look() -> str:
        return "seen"

    async def wait() -> str:
        return await hold("")

    async with site.worker(team_of(Agent(model, tools=[look, wait])), max_cached_workflows=0):
        run_id, before = await site.client.start("Go", tasks=["a"]), []
        async for event in site.client.follow(run_id):
            before.append(event)
            if event.type == "tool_called" and event.tool == "wait":
                break
        await site.client.tell(run_id, "Be brief.")
        hold.open.set()
        await site.client.result(run_id)
    assert [event async for event in site.client.follow(run_id)][: len(before)] == before
