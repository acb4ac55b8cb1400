"""Replaying runs that have worktrees, a journal, or a team as a member."""

from functools import partial

import anyio.to_thread
import pytest

from teamrunner import (
    Agent,
    AgentTeam,
    Budget,
    GitWorktrees,
    SQLiteStore,
    TeamMemberOptions,
    TeamRunner,
)
from teamrunner.testing import ScriptedExecutor, ScriptedModel, record, replay, tool_call
from tests.support import verified
from tests.support.agent_runs import run_tasks
from tests.support.repositories import files_at, isolate, make_repository
from tests.support.teams import echo, hang, runner_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.slow
async def test_a_conflict_is_met_and_fixed_again_in_another_repository(tmp_path, monkeypatch):
    async def run(folder, model):
        files = {"a.txt": "old\n", f"{folder}.txt": "So that no commit has the same hash.\n"}
        repo = await anyio.to_thread.run_sync(make_repository, tmp_path / folder, files)
        runner = TeamRunner.with_agent(
            AgentTeam("team"), Agent(model), repo, isolation=GitWorktrees(repo)
        )
        (
            runner.add_worker("worker", TeamMemberOptions(concurrency=2)),
            runner.add_reviewer("reviewer"),
        )
        result, events = await run_tasks(runner, "one", "two")
        assert [event.type for event in events].count("task_bounced") == 1
        return (await anyio.to_thread.run_sync(files_at, repo, result.branch))["a.txt"]

    isolate(monkeypatch, tmp_path)
    write = partial(tool_call, "write", path="a.txt")
    fix = [write(content="both\n"), "Fixed"]
    tasks = {f"task-{n}": [write(content=f"{n}\n"), "Done", *fix] for n in (1, 2)}
    with record(tmp_path / "run.json"):
        assert await run("first", ScriptedModel(tasks=tasks, reviewer="APPROVED")) == "both"
    with replay(tmp_path / "run.json"):
        assert await run("second", ScriptedModel("unused")) == "both"


async def test_a_run_is_stopped_and_resumed_again(tmp_path):
    async def run(name, worker):
        runner = verified.runner_of(worker, store=SQLiteStore(tmp_path / name))
        stopped, _ = await run_tasks(runner, "a", "b", budget=Budget(max_calls=1))
        resumed = await runner.resume(stopped.run_id, budget=Budget(max_calls=9))
        return stopped.stop_reason, resumed.output

    with record(tmp_path / "run.json"):
        first = await run("first.db", echo)
    with replay(tmp_path / "run.json"):
        assert await run("second.db", hang) == first == ("budget", "did a\n\ndid b")


async def test_a_team_that_is_a_member_runs_and_its_members_are_played(tmp_path):
    async def run(reviewer):
        inner = runner_of({"inner": (worker := ScriptedExecutor("Done"))}, reviewer=reviewer)
        result, _ = await run_tasks(runner_of(inner))
        return result.output, len(worker.prompts)

    with record(tmp_path / "run.json", live_members=["inner"]):
        first = await run(ScriptedExecutor("REJECTED", "APPROVED"))
    with replay(tmp_path / "run.json"):
        assert await run(hang) == first == ("Done", 2)
