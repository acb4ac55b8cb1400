"""LangGraph's supervisor, with its worker as a tool, as its makers advise over their old package.

The supervisor hands out every task in one reply, and `max_concurrency` keeps four at work.
"""

from langchain.agents import create_agent
from langchain.tools import tool
from langchain_openai import ChatOpenAI

from benchmarks.team_workload import MANAGER, WORKER, WORKERS, goal, read_part
from benchmarks.workload import KEY, MODEL, TIMEOUT


async def run(url: str, tasks: int) -> None:
    model = ChatOpenAI(model=MODEL, base_url=url, api_key=KEY, timeout=TIMEOUT)
    worker = create_agent(model, tools=[read_part], system_prompt=WORKER)

    @tool
    async def ask_worker(task: str) -> str:
        """Have a worker write one item."""
        state = await worker.ainvoke({"messages": [("user", task)]})
        return state["messages"][-1].text

    supervisor = create_agent(model, tools=[ask_worker], system_prompt=MANAGER)
    async for _ in supervisor.astream(
        {"messages": [("user", goal(tasks))]},
        {"max_concurrency": WORKERS},
        stream_mode="messages",
        subgraphs=True,
    ):
        pass
