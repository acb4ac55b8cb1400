"""Pydantic AI's agents under `asyncio.gather`."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.workload import KEY, MODEL, ROLES, TIMEOUT, gather


async def run(url: str, tasks: int, slots: int) -> list[str]:
    provider = OpenAIProvider(base_url=url, api_key=KEY)
    model = OpenAIChatModel(MODEL, provider=provider, settings={"timeout": TIMEOUT})
    agents = {role: Agent(model, name=role, instructions=text) for role, text in ROLES.items()}

    async def ask(role: str, prompt: str) -> str:
        return (await agents[role].run(prompt)).output

    return await gather(ask, tasks, slots)
