"""The OpenAI Agents SDK's agents under `asyncio.gather`."""

from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from openai import AsyncOpenAI

from benchmarks.workload import KEY, MODEL, ROLES, TIMEOUT, gather


async def run(url: str, tasks: int, slots: int) -> list[str]:
    set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=url, api_key=KEY, timeout=TIMEOUT)
    model = OpenAIChatCompletionsModel(MODEL, client)
    agents = {
        role: Agent(name=role, instructions=text, model=model) for role, text in ROLES.items()
    }

    async def ask(role: str, prompt: str) -> str:
        return (await Runner.run(agents[role], prompt)).final_output

    return await gather(ask, tasks, slots)
