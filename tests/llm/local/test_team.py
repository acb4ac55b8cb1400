"""A whole run on local/tiny, which is too small to be judged on what it writes."""

import pytest

from teamrunner import Agent, AgentTeam, TaskStatus, TeamConfig, TeamRunner

# The model may have to be downloaded first.
pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_a_real_model_plans_works_and_reviews():
    team = AgentTeam("tiny", TeamConfig(max_rounds=1, max_tasks=1))
    runner = TeamRunner.with_agent(team, Agent("local/tiny", temperature=0, max_output_tokens=300))
    members = [
        runner.add_lead("lead"),
        runner.add_worker("worker"),
        runner.add_reviewer("reviewer"),
    ]

    result = await runner.run_until_done("Name the capital of France.")

    (task,) = runner.task_board
    (attempt,) = task.history
    assert attempt.result
    assert attempt.reviewer_id == "reviewer"
    assert (task.status, result.stop_reason, result.output) == (
        (TaskStatus.DONE, "done", attempt.result)
        if attempt.verdict.approved
        else (TaskStatus.REJECTED, "max_rounds", "")
    )
    for member in members:
        usage = result.usage_by_member[member]
        assert min(usage.calls, usage.input_tokens, usage.output_tokens) > 0
