"""`ACPExecutor`, against a scripted agent. tests/cli/test_programs.py has a real one."""

import json
import sys
from pathlib import Path

import pytest

from teamrunner import (
    ACPExecutor,
    Attachment,
    Permissions,
    PrivateCopies,
    SQLiteStore,
    TeamConfigError,
    Verdict,
    ask_later,
)
from tests.support.repositories import put
from tests.support.teams import Script
from tests.support.verified import run, runner_of

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def agent(script, **options):
    program = Path(__file__).parents[1] / "support" / "acp_agent.py"
    return ACPExecutor([sys.executable, program, json.dumps(script)], **options)


def edit(path):
    return {"kind": "edit", "locations": [{"path": path}]}


def shell(line):
    return {"kind": "execute", "rawInput": {"command": line}}


async def test_its_requests_pass_the_gate_and_its_calls_and_cost_are_recorded(tmp_path):
    put(folder := tmp_path / "project", {"a.txt": "old", "docs/b.txt": "old"})
    allowed = [edit("a.txt"), shell(["pytest", "-q"])]
    refused = [edit("docs/b.txt"), edit("../c.txt"), edit(".git/config"), shell("pytest; rm -r .")]
    refused += [{"kind": "fetch"}, {"kind": "edit"}]
    rules = Permissions(allow=["bash(pytest *)"], deny=["write(docs/**)"])
    worker = agent({"calls": allowed + refused}, permissions=rules)
    result, _ = await run(runner_of(worker, isolation=PrivateCopies(folder)), "Do it")
    assert result.output.split() == ["allow_once"] * 2 + ["reject_once"] * 6
    assert (result.changed_files, result.usage.cost_usd) == (["a.txt"], 0.25)
    uses = result.done_tasks[0].history[0].tool_calls
    assert [use.succeeded for use in uses] == [True] * 2 + [False] * 6
    assert 'the deny rule "write(docs/**)"' in uses[2].output


async def test_a_request_can_wait_for_a_person(tmp_path):
    store = SQLiteStore(tmp_path / "runs.db")
    runner = runner_of(agent({"calls": [shell("make")]}, approver=ask_later), store=store)
    result, _ = await run(runner, "Do it", run_id="a")
    (question,) = result.questions
    assert (result.stop_reason, question.arguments) == ("waiting", {"command": "make"})
    await store.answer("a", question.id, Verdict(True))
    assert (await runner.resume("a")).output == "allow_once"


@pytest.mark.parametrize("takes", [True, False])
async def test_it_gets_an_image_or_the_run_says_why_not(takes):
    files = [Attachment(b"\x89PNG\r\n\x1a\n", "image/png"), Attachment(b"a", "text/plain")]
    result, _ = await run(runner_of(agent({"images": takes})), "Look", attachments=files)
    assert result.output.endswith("image text") if takes else "cannot take" in result.error


@pytest.mark.parametrize(
    ("script", "error"), [({"dies": True}, "out of memory"), ({"stop": "max_tokens"}, "cut off")]
)
async def test_an_agent_that_gives_no_whole_answer_fails_its_attempt(script, error):
    result, _ = await run(runner_of(agent(script), max_rounds=1), "Do it")
    assert error in result.rejected_tasks[0].error


async def test_what_cannot_work_is_found_before_any_call():
    lead = Script('{"tasks": ["a"]}')
    with pytest.raises(TeamConfigError, match="is not logged in"):
        await run(runner_of(agent({"logged_out": True}), lead=lead))
    with pytest.raises(TeamConfigError, match=r"did not start.*usage: no"):
        await run(runner_of(ACPExecutor(["sh", "-c", "echo usage: no >&2"]), lead=lead))
    assert not lead.prompts
    with pytest.raises(TeamConfigError, match="reads without asking"):
        agent({}, permissions=Permissions(deny=["read(data/**)"]))
