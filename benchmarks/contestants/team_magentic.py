"""Microsoft Agent Framework's Magentic, with its standard manager."""

from agent_framework import Agent
from agent_framework.openai import OpenAIChatCompletionClient
from agent_framework.orchestrations import MagenticBuilder
from openai import AsyncOpenAI

from benchmarks.team_workload import MANAGER, NAMES, WORKER, goal, read_part
from benchmarks.workload import KEY, MODEL, TIMEOUT


async def run(url: str, tasks: int) -> None:
    sdk = AsyncOpenAI(base_url=url, api_key=KEY, timeout=TIMEOUT)
    client = OpenAIChatCompletionClient(model=MODEL, async_client=sdk)
    workers = [
        Agent(client=client, name=name, description=WORKER, instructions=WORKER, tools=[read_part])
        for name in NAMES
    ]
    manager = Agent(client=client, name="manager", instructions=MANAGER)
    workflow = MagenticBuilder(participants=workers, manager_agent=manager).build()
    async for _ in workflow.run(goal(tasks), stream=True):
        pass
