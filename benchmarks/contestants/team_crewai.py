"""A hierarchical CrewAI crew with its own manager, whose one task is the goal.

A crew takes a list of tasks in turn, but runs the delegations of one reply at once.
"""

import asyncio

from crewai import LLM, Agent, Crew, Process, Task
from crewai.tools import tool

from benchmarks.team_workload import NAMES, WORKER, goal, read_part
from benchmarks.workload import KEY, MODEL, TIMEOUT


def kick_off(url: str, tasks: int) -> None:
    llm = LLM(model=f"openai/{MODEL}", base_url=url, api_key=KEY, timeout=TIMEOUT, stream=True)
    tools = [tool(read_part)]
    crew = Crew(
        agents=[
            Agent(role=name, goal=WORKER, backstory="You write.", llm=llm, tools=tools)
            for name in NAMES
        ],
        tasks=[Task(description=goal(tasks), expected_output="The items.")],
        process=Process.hierarchical,
        manager_llm=llm,
        stream=True,
    )
    for _ in crew.kickoff():
        pass


async def run(url: str, tasks: int) -> None:
    await asyncio.to_thread(kick_off, url, tasks)
