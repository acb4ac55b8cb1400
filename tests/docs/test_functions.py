"""Functions that a page or an example defines, and that running it alone would never call."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from teamrunner import Agent, AgentTeam, CommandExecutor, TeamRunner
from teamrunner.cli.flags import EXAMPLE_MODEL as MODEL
from tests.support.docs_runner import run_python, run_script
from tests.support.manual import ROOT, to_run
from tests.support.model_server import Reply
from tests.support.obliging_model import oblige
from tests.support.teams import runner_of

pytestmark = pytest.mark.usefixtures("server")

# Made up, in the shapes that the page takes from each product's documentation.
CLAUDE = {
    "result": "Done",
    "is_error": False,
    "modelUsage": {
        name: {
            "inputTokens": 3,
            "cacheReadInputTokens": 2,
            "cacheCreationInputTokens": 0,
            "outputTokens": output,
            "costUSD": 0.25,
        }
        for name, output in [("large", 2), ("small", 1)]
    },
}
CODEX = [
    {"type": "error", "message": "Reconnecting... 1/5"},
    {"type": "item.completed", "item": {"type": "agent_message", "text": "Done"}},
    {
        "type": "turn.completed",
        "usage": {"input_tokens": 10, "cached_input_tokens": 4, "output_tokens": 3},
    },
]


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


@pytest.mark.parametrize(
    ("parser", "lines"),
    [("parse_claude", [CLAUDE]), ("parse_codex", CODEX)],
    ids=["claude", "codex"],
)
def test_a_parser_gives_the_answer_and_reports_usage(parser, lines):
    parse = getattr(program_of("command-executors.md"), parser)

    async def worker(prompt):
        return parse("".join(f"{json.dumps(line)}\n" for line in lines))

    result = finish(runner_of(worker))
    assert (result.output, result.usage.total_tokens, result.usage.cached_tokens) == ("Done", 13, 4)


@pytest.mark.parametrize(
    ("parser", "lines"),
    [
        ("parse_claude", [CLAUDE | {"result": None, "is_error": True, "errors": ["No credit"]}]),
        ("parse_codex", [CODEX[1], {"type": "turn.failed", "error": {"message": "No credit"}}]),
        ("parse_codex", [CODEX[1], {"type": "error", "message": "No credit"}]),
    ],
)
def test_a_failed_command_gives_its_own_reason_past_the_noise_on_stderr(parser, lines):
    code = "import sys; print(sys.argv[1]); sys.exit('Reading prompt from stdin...')"
    argv = [sys.executable, "-c", code, "\n".join(map(json.dumps, lines))]
    command = CommandExecutor(argv, parse=getattr(program_of("command-executors.md"), parser))
    result = asyncio.run(runner_of(command, max_rounds=1).run_until_done("Goal", tasks=["a"]))
    assert "No credit" in result.rejected_tasks[0].error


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
