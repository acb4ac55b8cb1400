"""The program that the stored recording of format 2 is of. That file is never recorded again.

It meets what the files of format 1 lack: ids, attachments, and an output that is reviewed.
"""

from teamrunner import Agent, AgentTeam, Attachment, TeamConfig, TeamRunner, Verdict
from teamrunner.testing import ScriptedExecutor, ScriptedModel, tool_call
from tests.support.teams import hang, runner_of

CHART = Attachment(b"\x89PNG\r\n\x1a\npixels", "image/png", "chart.png")
TABLE = Attachment("month,sales\nMärz,3\n".encode(), "text/csv", "sales.csv")


async def run(*, recording=False):
    """It was recorded with `recorded_tools=["plot"]`. In a replay, nothing here has an answer."""

    async def plot() -> list:
        """Plot the sales."""
        return ["Sales rose.", CHART, TABLE] if recording else []

    model, judge, adder = ScriptedModel("unused"), hang, hang
    if recording:
        lead = ["No plan", {"tasks": ["Plot the sales"]}, "Up", "Sales rose by 3"]
        model = ScriptedModel([tool_call("plot"), tool_call("add", goal="Add")], "Rose", lead=lead)
        verdicts = {"task-1": [hang, Verdict(True)]}
        judge = ScriptedExecutor(Verdict(False, "By how much?"), Verdict(True), tasks=verdicts)
        adder = ScriptedExecutor(OSError("no disk"), "3")

    agent = Agent(model, tools=[plot, runner_of(adder).as_tool("add")])
    team = AgentTeam("sales", TeamConfig(synthesize=True))
    runner = TeamRunner.with_agent(team, agent, None)
    runner.add_lead("lead")
    runner.add_worker("worker")
    team.add_member("judge", "reviewer", timeout=1 if recording else 600)
    runner.bind_session("judge", judge)
    return await runner.run_until_done("Report on sales", run_id="sales")
