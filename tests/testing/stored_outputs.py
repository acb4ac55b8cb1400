"""Runs in which the lead writes the output. 0.1.0 recorded them, and judged no output."""

from pydantic import BaseModel

from teamrunner import (
    Agent,
    AgentTeam,
    FatalError,
    SQLiteStore,
    TeamConfig,
    TeamRunner,
    Verdict,
)
from teamrunner.testing import ScriptedModel

PART = "Bees live in hives, where workers gather nectar and the queen lays eggs. " * 3


class Count(BaseModel):
    bees: int


def runner_for(*lead, reviewer=True, synthesize=True, **options):
    model = ScriptedModel(PART, lead=list(lead), reviewer=Verdict(True))
    team = AgentTeam("bees", TeamConfig(synthesize=synthesize, max_replans=1))
    runner = TeamRunner.with_agent(team, Agent(model), None, **options)
    runner.add_lead("lead")
    runner.add_worker("worker")
    if reviewer:
        runner.add_reviewer("reviewer")
    return runner


async def says_bees(task, workspace):
    return Verdict("Bees" in task.result, "Say Bees")


async def run(folder):
    """Return each run's stop reason, output and number of calls."""
    verdicts = iter([False, True])

    async def passes_the_second_time(task, workspace):
        return Verdict(next(verdicts), "Say more")

    async def approve(tasks):
        return Verdict(True)

    one, two = {"tasks": ["Write"]}, {"tasks": ["Write more"]}
    typed = runner_for(one, "Many", {"bees": "few"}, {"bees": 3}, synthesize=False)
    replanned = runner_for(one, "", "First", two, "Second", final_checks=[passes_the_second_time])
    resumed = runner_for(one, "", FatalError("down"), "Late", store=SQLiteStore(folder / "runs.db"))
    results = [
        await typed.run_until_done("Count", output_type=Count),
        await runner_for(one, "Fails the check", checks=[says_bees]).run_until_done("Check"),
        await runner_for(one, "It is hollow", reviewer=False).run_until_done("Skip review"),
        await replanned.run_until_done("Replan", approve_plan=approve),
        await runner_for(one, "").run_until_done("Fail"),
        await resumed.run_until_done("Stop", run_id="stopped"),
        await resumed.resume("stopped"),
    ]
    return [(result.stop_reason, result.output[:15], result.usage.calls) for result in results]
