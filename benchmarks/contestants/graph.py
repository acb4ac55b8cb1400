"""The workload as a LangGraph graph: a node for each role, fanned out with `Send`."""

import json
import operator
from typing import Annotated, Any, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send

from benchmarks.workload import Ask, finish, goal, plan, review_prompt, work_prompt


class State(TypedDict):
    goal: str
    results: Annotated[list[str], operator.add]


class Job(TypedDict, total=False):
    task: str
    result: str
    feedback: str


async def run_graph(ask: Ask, tasks: int, slots: int, checkpointer: Any = None) -> list[str]:
    async def lead(state: State) -> Command:
        planned = await plan(ask, state["goal"])
        return Command(goto=[Send("worker", {"task": task}) for task in planned])

    async def worker(job: Job) -> Command:
        result = await ask("worker", work_prompt(**job))
        return Command(goto=Send("reviewer", {"task": job["task"], "result": result}))

    async def reviewer(job: Job) -> Command:
        verdict = json.loads(await ask("reviewer", review_prompt(**job)))
        if verdict["approved"]:
            return Command(update={"results": [job["result"]]})
        return Command(goto=Send("worker", job | {"feedback": verdict["feedback"]}))

    return await _invoke([lead, worker, reviewer], tasks, slots, checkpointer)


async def run_looping_graph(ask: Ask, tasks: int, slots: int) -> list[str]:
    """One node loops over a whole task. It costs less, as the graph sees no attempt or verdict."""

    async def lead(state: State) -> Command:
        planned = await plan(ask, state["goal"])
        return Command(goto=[Send("whole_task", {"task": task}) for task in planned])

    async def whole_task(job: Job) -> dict[str, list[str]]:
        return {"results": [await finish(ask, job["task"])]}

    return await _invoke([lead, whole_task], tasks, slots, None)


async def _invoke(nodes: list[Any], tasks: int, slots: int, checkpointer: Any) -> list[str]:
    graph = StateGraph(State)
    for node in nodes:
        graph.add_node(node)
    graph.add_edge(START, "lead")
    config = {"configurable": {"thread_id": "job"}, "max_concurrency": slots}
    state = await graph.compile(checkpointer).ainvoke({"goal": goal(tasks)}, config)
    return state["results"]
