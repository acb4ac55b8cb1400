"""Agno's agents under `asyncio.gather`."""

from agno.agent import Agent
from agno.models.openai import OpenAIChat

from benchmarks.workload import KEY, MODEL, ROLES, TIMEOUT, gather


async def run(url: str, tasks: int, slots: int) -> list[str]:
    model = OpenAIChat(id=MODEL, base_url=url, api_key=KEY, timeout=TIMEOUT)
    agents = {
        role: Agent(name=role, model=model, instructions=text, telemetry=False)
        for role, text in ROLES.items()
    }

    async def ask(role: str, prompt: str) -> str:
        return (await agents[role].arun(prompt)).content

    return await gather(ask, tasks, slots)
