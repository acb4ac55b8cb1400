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
    return await invoke(graph_of(ask, checkpointer), tasks, slots)


def graph_of(ask: Ask, checkpointer: Any) -> Any:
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

    return _compile([lead, worker, reviewer], checkpointer)


async def run_looping_graph(ask: Ask, tasks: int, slots: int) -> list[str]:
    """One node loops over a whole task. It costs less, as the graph sees no attempt or verdict."""

    async def lead(state: State) -> Command:
        planned = await plan(ask, state["goal"])
        return Command(goto=[Send("whole_task", {"task": task}) for task in planned])

    async def whole_task(job: Job) -> dict[str, list[str]]:
        return {"results": [await finish(ask, job["task"])]}

    return await invoke(_compile([lead, whole_task], None), tasks, slots)


async def invoke(graph: Any, tasks: int, slots: int, thread: str = "job") -> list[str]:
    config = {"configurable": {"thread_id": thread}, "max_concurrency": slots}
    return (await graph.ainvoke({"goal": goal(tasks)}, config))["results"]


def _compile(nodes: list[Any], checkpointer: Any) -> Any:
    graph = StateGraph(State)
    for node in nodes:
        graph.add_node(node)
    graph.add_edge(START, "lead")
    return graph.compile(checkpointer)
