import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from teamrunner import Agent, AgentTeam, CommandCheck, TeamConfigError, TeamRunner
from tests.support.teams import Script, echo, plan, runner_of

DEEP = {}
for _ in range(100):
    DEEP = {"a": DEEP}


class Blocking:
    def execute(self, prompt):
        return "sync"


class BlockingCallable:
    def __call__(self, prompt):
        return "sync"


async def needs_more(prompt, task):
    return "never"


async def streaming(prompt):
    yield "piece"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"goal": " "}, "goal is empty"),
        (None, {"goal": None}, "goal must be text"),
        (None, {"goal": "x" * 100_001}, "100,000"),
        (None, {"run_id": "a\nb"}, "run_id"),
        (None, {"output_type": dict}, "BaseModel"),
        (None, {"on_event": []}, "on_event"),
        (None, {"metadata": {"db": object()}}, "context="),
        (None, {"metadata": DEEP}, "64 levels"),
        (None, {"metadata": {"a": "x" * 1_000_000}}, "1,000,000"),
        (lambda team: team.remove_member("worker"), {}, "no worker"),
        (lambda team: team.remove_member("lead"), {}, "no lead"),
        (lambda team: team.add_member("idle", "reviewer"), {}, 'no executor for "idle"'),
        (lambda team: team.task_board.post("A", assignee="ghost"), {}, "ghost"),
        (lambda team: [team.task_board.post("A") for _ in range(51)], {}, "max_tasks"),
    ],
)
async def test_a_wrong_set_up_raises_before_any_call(change, options, message):
    anyone = Script(plan("A"))
    runner = runner_of(anyone, lead=anyone)
    if change:
        change(runner.team)
    with pytest.raises(TeamConfigError, match=message):
        await runner.run_until_done(**{"goal": "goal", **options})
    assert not anyone.calls


@pytest.mark.anyio
async def test_synthesis_needs_a_lead_and_a_misspelt_option_is_named():
    with pytest.raises(TeamConfigError, match="synthesize needs a lead"):
        await runner_of(synthesize=True).run_until_done("goal", tasks=["A"])
    with pytest.raises(TypeError, match='did you mean "tasks"'):
        await runner_of().run_until_done("goal", task=["A"])


@pytest.mark.parametrize(
    ("member", "executor", "message"),
    [
        ("wroker", echo, 'did you mean "worker"'),
        ("worker", Script, "instance"),
        ("worker", "a model name", "async function"),
        ("worker", Agent("ollama/any"), "use bind_agent"),
        ("worker", needs_more, "prompt as its one argument .*'task'"),
        ("worker", partial(echo, "bound already"), "prompt as its one argument"),
        ("worker", streaming, "return the whole text"),
        ("worker", Blocking(), "not async"),
        ("worker", BlockingCallable(), "not async"),
        ("worker", partial(Blocking.execute, None), "not async"),
    ],
)
def test_binding_refuses_what_cannot_work(member, executor, message):
    with pytest.raises(TeamConfigError, match=message):
        runner_of().bind_session(member, executor)


@pytest.mark.anyio
@pytest.mark.parametrize("executor", [echo, Script(echo), partial(echo), lambda p: echo(p)])
async def test_an_executor_is_anything_async(executor):
    assert (await runner_of(executor).run_until_done("goal", tasks=["A"])).output == "did A"


def test_the_repr_shows_who_is_not_bound():
    runner = runner_of()
    runner.team.add_member("critic", "reviewer")
    assert repr(runner) == "<TeamRunner 'team': worker (worker), critic (reviewer, unbound)>"


def test_the_engine_alone_prints_nothing_and_loads_neither_httpx_nor_structlog():
    program = """
import asyncio, sys
from teamrunner import AgentTeam, TeamRunner

async def fail(prompt):
    raise OSError("worth a warning")

team = AgentTeam("team")
team.add_member("worker", "worker")
runner = TeamRunner(team)
runner.bind_session("worker", fail)
result = asyncio.run(runner.run_until_done("goal", tasks=["A"]))
print(result.stop_reason, *{"httpx", "structlog"} & sys.modules.keys())
import structlog
asyncio.run(runner.run_until_done("goal", tasks=["A"]))
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("max_rounds\n", "")


def test_the_engine_examples_succeed():
    for name, last_words in [("own_executors", "done after 2 rounds"), ("stream_events", "done")]:
        example = Path(__file__).parents[2] / "examples" / f"{name}.py"
        ran = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
        assert last_words in ran.stdout.splitlines()[-1]


@pytest.mark.anyio
async def test_a_run_that_is_refused_leaves_the_board_as_it_was():
    team = AgentTeam("team")
    team.add_member("worker", "worker")
    runner = TeamRunner(team, checks=[CommandCheck("no-such-program-anywhere")])
    runner.bind_session("worker", Script("done"))
    task_id = team.task_board.post("A")
    team.task_board.claim("worker")
    with pytest.raises(TeamConfigError, match="no-such-program"):
        await runner.run_until_done("goal")
    team.task_board.complete(task_id, "by hand")
    assert team.task_board.stats()["in-review"] == 1
