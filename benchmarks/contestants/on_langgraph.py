"""LangGraph, whose nodes call LangChain's OpenAI model."""

from langchain_openai import ChatOpenAI

from benchmarks.contestants.graph import run_graph
from benchmarks.workload import KEY, MODEL, ROLES, TIMEOUT


async def run(url: str, tasks: int, slots: int) -> list[str]:
    model = ChatOpenAI(model=MODEL, base_url=url, api_key=KEY, timeout=TIMEOUT)

    async def ask(role: str, prompt: str) -> str:
        return (await model.ainvoke([("system", ROLES[role]), ("user", prompt)])).content

    return await run_graph(ask, tasks, slots)
