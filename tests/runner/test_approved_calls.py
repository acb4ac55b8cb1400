"""An approved tool call runs once, with the arguments that were approved, whatever happens."""

import os
import signal
import subprocess
import sys
from collections import Counter
from copy import deepcopy
from pathlib import Path

import anyio
import pytest

from teamrunner import (
    Agent,
    AgentDefinition,
    MCPServer,
    Permissions,
    SQLiteStore,
    Verdict,
    ask_later,
    current_call,
)
from teamrunner.testing import ScriptedModel, tool_call
from tests.agents.test_talk import look
from tests.runner.test_questions import YES, start
from tests.support.memory_store import MemoryStore
from tests.support.verified import runner_of

pytestmark = pytest.mark.anyio
ROOT = Path(__file__).parents[2]
REFUND = tool_call("refund", amount=5)
KEY = "sk-0123456789abcdefghijklmnop"


@pytest.fixture
def store():
    return MemoryStore()


def results_in(request):
    return " | ".join(each.text for each in request.messages if each.role == "tool")


def session_of(*turns, tools=(), ask=("refund",), folder=None, **options):
    """A session that makes these turns, in any process, and then reports their results."""

    def reply(request):
        done = sum(bool(each.tool_calls) for each in request.messages)
        return turns[done] if done < len(turns) else results_in(request)

    options = {"approver": ask_later, "permissions": Permissions(ask=ask), **options}
    agent = Agent(ScriptedModel(reply), tools=tools, **options)
    return agent.session_for_agent(folder, AgentDefinition("worker"))


def refunds(done):
    async def refund(amount: int, key: str = "") -> str:
        """Pay back."""
        done.append(key or amount)
        return f"refunded {amount}"

    return [refund]


async def finish(runner, store, answer=YES):
    """Resume, answering one question in each life. Return the result and the questions."""
    asked = []
    while (result := await runner.resume("job")).questions:
        asked.append(question := result.questions[0])
        await store.answer("job", question.id, "savings" if question.kind == "text" else answer)
    return result, asked


def cut_at(store, count):
    """Return a store with the run as a kill after this many events would have left it."""
    cut = MemoryStore()
    cut.by_id["job"].events = deepcopy(store.by_id["job"].events[:count])
    return cut


def bank(store, turn, done):
    """A runner whose tools note what they did, and how many events were durable by then."""

    def did(what):
        done.append((what, len(store.by_id["job"].events)))
        return f"did {what}"

    async def refund(amount: int) -> str:
        """Pay back."""
        return did(amount)

    async def pay() -> str:
        """Pay an account that a person names."""
        return did(await current_call().ask("Which account?"))

    async def hurry() -> str:
        """Pay, whether or not a person answers."""
        with anyio.move_on_after(0.01):
            await current_call().ask("Any objection?")
        return did("hurried")

    async def wait() -> str:
        """Keep the run from stopping until `hurry` has given up."""
        await anyio.sleep(0.05)
        return "waited"

    async def agrees(request):
        return request.tool == "hurry" or await ask_later(request)

    tools, ask = [refund, pay, hurry, wait], ["refund", "pay", "hurry"]
    return runner_of(session_of(turn, tools=tools, ask=ask, approver=agrees), store=store)


@pytest.mark.parametrize(
    ("turn", "effects"),
    [
        (REFUND, [5]),
        ([REFUND, tool_call("refund", amount=7)], [5, 7]),
        (tool_call("pay"), ["savings"]),
        ([tool_call("hurry"), tool_call("wait")], ["hurried"]),
    ],
    ids=["one", "two at once", "one that asks", "one that gives up on its question"],
)
async def test_after_a_kill_at_any_event_it_has_run_once_or_the_model_is_told(store, turn, effects):
    done = []
    await start(runner := bank(store, turn, done), "a")
    await finish(runner, store)
    assert Counter(what for what, _ in done) == Counter(effects)
    for count in range(1, len(store.by_id["job"].events)):
        later = []
        result, _ = await finish(bank(cut := cut_at(store, count), turn, later), cut)
        times = Counter(what for what, when in done if when <= count)
        times.update(what for what, _ in later)
        assert result.success
        assert times <= Counter(effects), count
        assert times == Counter(effects) or "was interrupted" in result.output, count


async def test_a_model_that_repeats_an_interrupted_call_needs_a_new_yes_that_says_so(store):
    done = []
    await start(runner := bank(store, REFUND, done), "a")
    await finish(runner, store)
    cut, again = cut_at(store, done[0][1]), []
    runner = runner_of(session_of(REFUND, REFUND, tools=refunds(again)), store=cut)
    _, (question,) = await finish(runner, cut, Verdict(False))
    assert ("approved before an interruption, and may have run" in question.text, again) == (
        True,
        [],
    )


KILLED = """
import os, signal, sys, anyio
from tests.runner.test_approved_calls import *

async def refund(amount: int) -> str:
    "Pay back."
    print(amount, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

runner = runner_of(session_of(REFUND, tools=[refund]), store=SQLiteStore(sys.argv[1]))
anyio.run(runner.resume, "job")
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_process_that_is_killed_in_the_tool_has_used_the_approval_up(tmp_path):
    store, done = SQLiteStore(tmp_path / "runs.db"), []
    runner = runner_of(session_of(REFUND, tools=refunds(done)), store=store)
    (question,) = (await start(runner, "a")).questions
    await store.answer("job", question.id, YES)
    argv = [sys.executable, "-c", KILLED, str(store.path)]
    killed = await anyio.run_process(argv, cwd=ROOT, check=False, stderr=subprocess.STDOUT)
    assert (killed.returncode, killed.stdout) == (-signal.SIGKILL, b"5\n")
    result, asked = await finish(runner, store)
    assert (done, asked, "was interrupted" in result.output) == ([], [], True)


@pytest.mark.parametrize(
    ("deployed", "answer", "effects"),
    [
        ({"ask": []}, Verdict(False), []),
        ({"ask": []}, YES, [5]),
        ({"ask": []}, None, [5]),
        ({"approver": None}, YES, [5]),
        ({"permissions": Permissions(deny=["refund"])}, YES, []),
        ({"tools": [look]}, YES, []),
    ],
    ids=["no, then allowed", "yes, then allowed", "allowed", "no approver", "denied", "no tool"],
)
async def test_an_answer_holds_after_a_deploy(store, deployed, answer, effects):
    done = []
    before = runner_of(session_of(REFUND, tools=refunds(done)), store=store)
    (question,) = (await start(before, "a")).questions
    if answer:
        await store.answer("job", question.id, answer)
    after = session_of(REFUND, **{"tools": refunds(done), **deployed})
    result, asked = await finish(runner_of(after, store=store), store)
    assert (result.success, asked, done) == (True, [], effects)


@pytest.mark.parametrize(("repeated_with", "effects"), [(KEY, [KEY]), ("[redacted]", [])])
async def test_a_call_never_runs_with_the_mask_in_place_of_its_secret(
    store, monkeypatch, repeated_with, effects
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    done, turns = [], [tool_call("refund", amount=5, key=key) for key in (KEY, repeated_with)]
    runner = runner_of(session_of(*turns, tools=refunds(done)), store=store)
    (question,) = (await start(runner, "a")).questions
    assert (question.arguments["key"], "hold a secret" in question.text) == ("[redacted]", True)
    await store.answer("job", question.id, YES)
    result, asked = await finish(runner, store)
    assert (done, asked, result.output.startswith("Not run")) == (effects, [], True)
    assert KEY not in repr(store.by_id["job"].events)


async def test_a_session_inside_a_tool_starts_again_on_both_approvals(store):
    done = []
    clerk = session_of(REFUND, tools=refunds(done))

    async def delegate() -> str:
        """Have the clerk do it."""
        return await clerk.execute("Refund it")

    outer = session_of(tool_call("delegate"), tools=[delegate], ask=["delegate"])
    await start(runner := runner_of(outer, store=store), "a")
    result, asked = await finish(runner, store)
    assert ([each.tool for each in asked], done) == (["delegate", "refund"], [5])
    assert result.output == "refunded 5"


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_copy_keeps_its_edits_while_a_command_waits(store, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / ".gitignore").write_text("*.log\n")
    turn = [
        tool_call("write", path="a.txt", content="one\n"),
        tool_call("write", path="b.log", content="two\n"),
        tool_call("bash", command="cat a.txt b.log >> both.txt"),
        tool_call("write", path="after.txt", content="three\n"),
    ]
    runner = runner_of(session_of(turn, ask=["bash"], folder=folder), store=store)
    (question,) = (await start(runner, "a")).questions
    assert question.arguments == {"command": "cat a.txt b.log >> both.txt"}
    assert os.listdir(folder) == [".gitignore"]
    result, _ = await finish(runner, store)
    assert (folder / "both.txt").read_text() == "one\ntwo\n"
    assert result.changed_files == ["a.txt", "after.txt", "b.log", "both.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_mcp_servers_tool_is_called_after_the_wait_on_a_new_connection(store):
    server = MCPServer.stdio([sys.executable, str(ROOT / "tests/tools/mcp_server.py")])
    session = session_of(tool_call("echo", text="hi"), tools=[server], ask=["echo"])
    await start(runner := runner_of(session, store=store), "a")
    result, (question,) = await finish(runner, store)
    assert (question.arguments, result.output) == ({"text": "hi"}, "hi")


async def test_a_shutdown_while_it_waits_at_its_own_question_needs_no_second_yes(store):
    done = []
    runner = bank(store, tool_call("pay"), done)
    (approval,) = (await start(runner, "a")).questions
    await store.answer("job", approval.id, YES)
    with anyio.CancelScope() as host:
        async with runner.stream("The goal", tasks=["a"], run_id="job") as stream:
            async for event in stream:
                if event.type == "call_waiting":
                    host.cancel()
    assert store.by_id["job"].events[-1].interrupted
    result, asked = await finish(runner, store)
    assert ([each.kind for each in asked], result.output, len(done)) == (["text"], "did savings", 1)
