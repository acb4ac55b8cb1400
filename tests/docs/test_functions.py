"""Functions that a page or an example defines, and that running it alone would never call."""

import asyncio
from pathlib import Path

import pytest

from teamrunner import Agent, AgentTeam, TeamRunner
from teamrunner.cli.flags import EXAMPLE_MODEL as MODEL
from tests.support.docs_runner import run_python, run_script
from tests.support.manual import ROOT, to_run
from tests.support.model_server import Reply
from tests.support.obliging_model import oblige
from tests.support.teams import runner_of

pytestmark = pytest.mark.usefixtures("server")


def program_of(page):
    return run_python(ROOT / "docs" / page)


def finish(runner):
    result = asyncio.run(runner.run_until_done("A goal", tasks=["A task"]))
    assert result.success, result
    return result


def staffed(agent):
    runner = TeamRunner.with_agent(AgentTeam("docs"), agent)
    runner.add_worker("worker")
    return runner


def calling(server, *calls):
    """Have whoever is offered these tools call them, and return the list of their results."""
    results = []

    def answer(request):
        if request.tool_results:
            results.extend(request.tool_results)
        elif {name for name, _ in calls} <= set(request.tools):
            return Reply(tool_calls=list(calls))
        return oblige(request)

    server.answer = answer
    return results


def test_the_own_client_answers():
    assert "A task" in finish(staffed(Agent(program_of("models.md").Echo()))).output


def test_the_careful_writer_keeps_its_log():
    finish(runner_of(program_of("running.md").careful_writer))
    assert "A task" in Path("prompts.log").read_text()


def test_the_approver_lets_only_mail_to_the_team_through(server):
    page, sent = program_of("permissions.md"), []

    async def send_mail(to: str) -> str:
        """Send mail."""
        sent.append(to)
        return "sent"

    calling(server, *(("send_mail", {"to": f"{name}@example.com"}) for name in ("team", "other")))
    agent = Agent(MODEL, tools=[send_mail], permissions=page.permissions, approver=page.approver)
    finish(staffed(agent))
    assert sent == ["team@example.com"]


def test_an_objects_tool_keeps_a_note(server):
    notes = program_of("tools.md").Notes()
    calling(server, ("add_note", {"line": "A note"}))
    finish(staffed(Agent(MODEL, tools=[notes])))
    assert notes.lines == ["A note"]


def test_the_bucket_gives_back_what_it_was_given():
    blocks = to_run(ROOT / "docs" / "temporal.md", "python")
    (block,) = (each for each in blocks if "class Bucket" in each.text)
    exec(block.in_place, names := {})
    bucket = names["Bucket"]()
    asyncio.run(bucket.put("key", b"data"))
    assert asyncio.run(bucket.get("key")) == b"data"


def test_the_shop_takes_only_sound_orders(server, capsys):
    orders = [("nut", 46), ("washer", 101), ("nail", 1)]
    results = calling(
        server, ("list_stock", {}), *(("order", {"part": p, "count": n}) for p, n in orders)
    )
    run_script(ROOT / "examples" / "custom_tools.py")
    assert "bolt" in results[0]
    assert "no such part" in results[3]
    placed = [line for line in capsys.readouterr().out.splitlines() if " x " in line]
    assert placed == ["46 x nut, by worker-1"]
