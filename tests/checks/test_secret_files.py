import pytest

from teamrunner import Agent, AgentTeam, CommandCheck, TeamConfig, TeamRunner, Verdict
from teamrunner.testing import ScriptedModel
from teamrunner.workspace.sandbox import find_sandbox
from tests.support.repositories import put

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.slow,
]


@pytest.mark.parametrize("author", ["lead", "lead, with approval", "tasks=", "checks="])
async def test_only_the_callers_checks_see_secret_files(tmp_path, require, author):
    require(await find_sandbox(), "bubblewrap")
    put(tmp_path, {"work/.env": "DB_PASSWORD=correct-horse-battery\n"})
    line = "grep -q horse .env"
    plan = [{"description": "a", "check": None if author == "checks=" else line}]

    async def approve(tasks):
        return Verdict(True)

    runner = TeamRunner.with_agent(
        AgentTeam("team", TeamConfig(max_rounds=1)),
        Agent(ScriptedModel("done", lead={"tasks": plan})),
        tmp_path / "work",
        checks=[CommandCheck(line)] if author == "checks=" else [],
    )
    runner.add_lead("lead")
    runner.add_worker("worker")
    result = await runner.run_until_done(
        "goal",
        tasks=plan if author == "tasks=" else None,
        approve_plan=approve if "approval" in author else None,
    )
    assert result.stop_reason == ("max_rounds" if author.startswith("lead") else "done")
