"""`current_call().key` in a tool: distinct for each tool call, and the same after a crash."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from teamrunner import (
    Agent,
    AgentDefinition,
    AgentTeam,
    ContextOverflowError,
    FatalError,
    SQLiteStore,
    TeamRunner,
    current_call,
)
from teamrunner.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.anyio

# Some providers give every call the same id.
PAY_A, PAY_B = (replace(tool_call("pay", to=name), id="0") for name in "ab")


@pytest.fixture
def keys():
    return []


@pytest.fixture
def pay(keys):
    def pay(to: str) -> str:
        keys.append((to, current_call().key))
        return "paid"

    return pay


def session(*replies, tools):
    agent = Agent(ScriptedModel(*replies), tools=tools)
    return agent.session_for_agent(None, AgentDefinition("a"))


async def run(executor, store=None, tasks=("Pay",)):
    team = AgentTeam("team")
    team.add_member("worker", "worker")
    runner = TeamRunner(team, store=store)
    runner.bind_session("worker", executor)
    return await runner.run_until_done("The goal", tasks=list(tasks), run_id="job")


async def test_equal_calls_differ_in_one_turn_in_later_ones_and_after_a_summary(pay, keys):
    full = ContextOverflowError("too long")
    worker = session([PAY_A, PAY_A], PAY_A, full, "notes", PAY_A, "done", tools=[pay])
    assert (await run(worker, tasks=["One", "Two"])).success
    assert len(keys) == len(set(keys)) == 8
    assert all(re.fullmatch("[0-9a-f]{32}", key) for _, key in keys)


async def test_sessions_in_an_executor_or_a_tool_share_no_key_and_leave_the_calls_alone(pay, keys):
    inner = session(lambda request: "done" if request.messages[1:] else PAY_A, tools=[pay])

    async def delegate() -> str:
        keys.append(("a", current_call().key))
        return await inner.execute("Pay") + await inner.execute("Pay")

    async def wrapper(prompt):
        key = current_call().key
        await delegate()
        await session(*[tool_call("delegate")] * 2, "done", tools=[delegate]).execute(prompt)
        return "same" if current_call().key == key else "changed"

    assert (await run(wrapper)).output == "same"
    assert len(keys) == len(set(keys)) == 9


async def test_a_conversation_that_starts_again_gives_each_action_its_old_key(pay, keys, tmp_path):
    def wrapped(*replies):
        inner = session(*replies, tools=[pay])
        return lambda prompt: inner.execute(prompt)

    store, spaced = SQLiteStore(tmp_path / "runs.db"), replace(PAY_A, arguments='{ "to": "a" }')
    await run(wrapped(PAY_A, PAY_B, FatalError("gone")), store)
    assert (await run(wrapped(PAY_B, spaced, "done"), store)).success
    assert keys[2:] == [keys[1], keys[0]]


KILLED = """
import asyncio, os, sys
from teamrunner import Agent, AgentTeam, SQLiteStore, TeamRunner, current_call
from teamrunner.testing import ScriptedModel, tool_call

paid = []

def pay(to: str) -> str:
    print(current_call().key, flush=True)
    paid.append(to)
    if sys.argv[2] == "kill" and len(paid) == 2:
        os.kill(os.getpid(), 9)
    return "paid"

def reply(request):
    done = sum(message.text.startswith("paid") for message in request.messages) == 3
    return "done" if done else tool_call("pay", to="a")

agent = Agent(ScriptedModel(reply), tools=[pay])
runner = TeamRunner.with_agent(AgentTeam("team"), agent, store=SQLiteStore(sys.argv[1]))
runner.add_worker("worker")
assert asyncio.run(runner.run_until_done("The goal", tasks=["Pay"], run_id="job")).success
"""


@pytest.mark.slow
def test_after_a_kill_only_the_repeat_of_the_interrupted_call_has_an_old_key(tmp_path):
    def keys_of(mode):
        argv = [sys.executable, "-c", KILLED, tmp_path / "runs.db", mode]
        ended = subprocess.run(argv, capture_output=True, text=True)
        assert (ended.returncode == 0) == (mode == "resume"), ended.stderr
        return ended.stdout.split()

    finished, interrupted = keys_of("kill")
    repeated, new = keys_of("resume")
    assert repeated == interrupted
    assert len({finished, interrupted, new}) == 3
