import pytest

from teamrunner import Budget
from tests.support.teams import runner_of

pytestmark = pytest.mark.anyio


async def test_a_team_is_a_member_within_the_workflows_budget(site):
    inner = runner_of().as_tool(tasks=["x", "y"])
    result = await site.run(runner_of(inner), tasks=["a", "b"], budget=Budget(max_calls=3))
    assert (result.output, result.stop_reason) == ("did x\n\ndid y", "budget")
    assert result.usage.calls <= 3
