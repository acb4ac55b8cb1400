"""Microsoft Agent Framework's agents under `asyncio.gather`."""

from agent_framework import Agent
from agent_framework.openai import OpenAIChatCompletionClient
from openai import AsyncOpenAI

from benchmarks.workload import KEY, MODEL, ROLES, TIMEOUT, gather


async def run(url: str, tasks: int, slots: int) -> list[str]:
    sdk = AsyncOpenAI(base_url=url, api_key=KEY, timeout=TIMEOUT)
    client = OpenAIChatCompletionClient(model=MODEL, async_client=sdk)
    agents = {
        role: Agent(client=client, name=role, instructions=text) for role, text in ROLES.items()
    }

    async def ask(role: str, prompt: str) -> str:
        return (await agents[role].run(prompt)).text

    return await gather(ask, tasks, slots)
