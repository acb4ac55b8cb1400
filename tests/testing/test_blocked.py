"""A blocked task, recorded and replayed."""

import pytest

from teamrunner import Agent, TaskBlocked
from teamrunner.testing import ScriptedModel, record, replay, tool_call
from tests.support.agent_runs import run_tasks, runner_for
from tests.support.teams import runner_of

pytestmark = pytest.mark.anyio


async def look_up(prompt: str = "") -> str:
    """Look it up."""
    raise TaskBlocked("No such order.")


def calling(name, **arguments):
    model = ScriptedModel(lambda request: tool_call(name, **arguments))
    return runner_for(Agent(model, tools=[look_up]))


@pytest.mark.parametrize(
    "runner",
    [
        lambda: runner_of(look_up),
        lambda: calling("look_up"),
        lambda: calling("report_blocked", reason="No such order."),
    ],
)
async def test_a_replay_is_blocked_as_the_run_was(tmp_path, runner):
    for mode in (record, replay):
        with mode(tmp_path / "run.json"):
            result, _ = await run_tasks(runner())
        assert (result.stop_reason, result.error, result.rounds) == ("blocked", "No such order.", 1)
