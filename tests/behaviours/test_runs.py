"""What a run is given, what it tells, and what outlives its process, wherever it lives."""

import asyncio
import json
import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import pytest

from teamrunner import (
    Agent,
    Attachment,
    Permissions,
    TeamConfigError,
    ToolCall,
    Verdict,
    ask_later,
    current_call,
)
from teamrunner.testing import ScriptedModel, tool_call
from tests.behaviours.hosts import HOSTS
from tests.behaviours.teams import Hold, Shop, asks
from tests.support.teams import Script, task

pytestmark = pytest.mark.anyio


async def test_context_reaches_every_call_and_metadata_stays_with_the_run(host):
    worker, reviewer = Script("done"), Script("APPROVED")
    await host.serve(worker, reviewer=reviewer, lead=Script('{"tasks": ["more"]}'))
    metadata = {"tenant": "ü", "tags": [1, None]}
    await host.run("a", context={"user": 1}, metadata=metadata)
    result = await host.resume(message="More.", context={"user": 2})
    for member in (worker, reviewer):
        assert [call.context for call in member.calls] == [{"user": 1}, {"user": 2}]
    assert result.metadata == (await host.events())[0].metadata == metadata


async def test_events_come_live_and_in_order_from_any_seq(host):
    async def follow():
        await hold.reached.wait()
        async for event in host.follow(2):
            followed.append(event)
            # The run cannot end until its follower has heard of it.
            if event.type == "task_started" and event.task_id == "b":
                hold.open.set()

    hold, heard, followed = Hold(), [], []
    await host.serve(Script("quick", hold), reviewer=Script("APPROVED"))
    await asyncio.gather(follow(), host.run(task("a"), task("b", "a"), on_event=heard.append))
    assert [event.seq for event in heard] == list(range(1, len(heard) + 1))
    assert (heard[0].type, heard[-1].type) == ("run_started", "run_ended")
    assert (followed, await host.events(), await host.events(5)) == (heard[2:], heard, heard[5:])
    assert await host.events(len(heard)) == []


async def test_the_events_of_a_run_that_waits_end_with_its_stop_and_go_on_from_there(host):
    await host.serve(asks)
    (question,) = (await host.run(task("ask"))).questions
    first = await host.events()
    assert [event.question for event in first if event.type == "question_asked"] == [question]
    assert (first[-1].type, first[-1].stop_reason) == ("run_ended", "waiting")
    await host.answer(question.id, "blue")
    await host.resume()
    types = [event.type for event in await host.events(first[-1].seq)]
    assert types[:3] == ["run_resumed", "question_answered", "task_started"]


async def test_odd_text_is_stored_and_comes_back(host):
    odd, kept = "a\0b\ud800\u2028\n</answer>", "a\0b?\u2028\n</answer>"

    async def reviewer(prompt):
        return "APPROVED" if await current_call().ask(odd) == kept else "REJECTED"

    # A tool's arguments are refused if they hold a lone surrogate.
    arguments = [json.dumps({"amount": 5, "reason": text}) for text in (odd, kept)]
    shop = Shop(*(ToolCall("1", "refund", each) for each in arguments))
    await host.serve(None, agent=shop.agent, reviewer=(reviewer := Script(reviewer)))
    (question,) = (await host.run(odd, metadata={odd: odd})).questions
    assert question.arguments["reason"] == kept
    await host.tell(odd)
    await host.answer(question.id, Verdict(True, odd))
    (question,) = (await host.resume()).questions
    assert question.text == kept
    await host.answer(question.id, odd)
    result = await host.resume()
    assert (result.success, result.rounds, shop.done) == (True, 1, [5])
    assert (result.metadata, result.done_tasks[0].description) == ({kept: kept}, kept)
    assert [e.text for e in await host.events() if e.type == "guidance_given"] == [kept]


def mortal(folder, dies_at=None):
    """An agent that looks, refunds and answers. It notes each step in a file, and may die there."""

    def note(step):
        with open(Path(folder, "steps"), "a") as steps:
            steps.write(f"{step}\n")
        if step == dies_at:
            os.kill(os.getpid(), 9)

    async def look() -> str:
        """Look the order up."""
        note("look")
        return "found"

    async def refund(amount: int) -> str:
        """Pay back."""
        note(f"refund {amount}")
        return "refunded"

    def reply(request):
        results = [each.text for each in request.messages if each.role == "tool"]
        note(f"model {len(results) + 1}")
        return [tool_call("look"), tool_call("refund", amount=5), " | ".join(results)][len(results)]

    rules = Permissions(ask=["refund"])
    return Agent(ScriptedModel(reply), tools=[look, refund], approver=ask_later, permissions=rules)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dies_at", "again", "said"),
    [("refund 5", [], "nterrupted"), ("model 3", ["model 3"], "refunded")],
)
async def test_a_killed_session_goes_on_from_its_step_and_an_approval_is_used_once(
    host, place, dies_at, again, said
):
    command = [sys.executable, "-m", "tests.behaviours.test_runs", dies_at, *place]
    died = await anyio.run_process(command, cwd=Path(__file__).parents[2], check=False)
    assert died.returncode == -9, died.stderr.decode()
    await host.serve(None, agent=mortal(place[2]))
    result = await host.take_over()
    steps = (await anyio.Path(place[2], "steps").read_text()).splitlines()
    assert steps == ["model 1", "look", "model 2", "refund 5", "model 3", *again]
    assert (result.success, result.rounds, said in result.output) == (True, 1, True)


async def run_until_killed(dies_at, kind, address, folder, run_id):
    async with AsyncExitStack() as stack:
        host = await HOSTS[kind](stack, address, folder, run_id)
        await host.serve(None, agent=mortal(folder, dies_at))
        await host.answer((await host.run("a")).questions[0].id, Verdict(True))
        await host.resume()


if __name__ == "__main__":
    anyio.run(run_until_killed, *sys.argv[1:])


async def test_attachments_outlive_their_files_and_the_life_that_read_them(host, tmp_path):
    (file := tmp_path / "notes.txt").write_text("ü" * 5_000)
    worker = Script("done")
    await host.serve(worker)
    await host.run("a", attachments=[file])
    file.write_text("other")
    with pytest.raises(TeamConfigError, match="other attachments"):
        await host.run("a", attachments=[file])
    file.unlink()
    assert (await host.run("a", attachments=[file])).success
    await host.resume(message="More.")
    given = (Attachment("ü".encode() * 5_000, "text/plain", "notes.txt"),)
    assert [call.attachments for call in worker.calls] == [given] * 2
