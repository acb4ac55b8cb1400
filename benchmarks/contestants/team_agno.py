"""An Agno Team in its default mode. `arun` runs the delegations of one reply at once."""

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from agno.team import Team

from benchmarks.team_workload import MANAGER, NAMES, WORKER, goal, read_part
from benchmarks.workload import KEY, MODEL, TIMEOUT


async def run(url: str, tasks: int) -> None:
    model = OpenAIChat(id=MODEL, base_url=url, api_key=KEY, timeout=TIMEOUT)
    members = [
        Agent(id=name, name=name, role=WORKER, model=model, tools=[read_part], telemetry=False)
        for name in NAMES
    ]
    team = Team(members=members, model=model, instructions=MANAGER, telemetry=False)
    async for _ in team.arun(goal(tasks), stream=True):
        pass
