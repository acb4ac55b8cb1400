import pytest

from teamrunner import AgentTeam, TeamRole, TeamRunner, Verdict
from teamrunner.testing import ScriptedExecutor

pytestmark = pytest.mark.anyio


async def test_a_function_check_cannot_change_the_board_and_its_feedback_is_kept_whole():
    seen = []

    async def meddling(task, workspace):
        seen.append(task.result)
        task.result = task.history[-1].result = "changed"
        task.depends_on.append("nothing")
        return Verdict(True, "x" * 50_000)

    team = AgentTeam("team")
    team.add_member("worker", TeamRole.WORKER)
    runner = TeamRunner(team, checks=[meddling, meddling])
    runner.bind_session("worker", ScriptedExecutor("the work"))
    [task] = (await runner.run_until_done("goal", tasks=["a"])).done_tasks
    assert (task.result, task.history[-1].result, task.depends_on) == ("the work", "the work", [])
    assert seen == ["the work", "the work"]
    assert task.history[-1].checks[0].output.endswith("\n" + "x" * 50_000)
