"""LangGraph's side of journal.py, which starts it. It needs langgraph-checkpoint-sqlite.

Each call is a node of its own, fanned out with `Send`, so that each answer is checkpointed as it is
in the journal. LangGraph's default durability holds, which does not wait for a commit.
"""

import asyncio
import gc
import json
import operator
import sys
import time
from typing import Annotated, TypedDict

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send


class State(TypedDict):
    results: Annotated[list[str], operator.add]


async def run(plan: str, path: str, slots: int) -> tuple[int, int]:
    calls = 0

    async def answer(reply: str) -> str:
        nonlocal calls
        calls += 1
        await asyncio.sleep(0)
        return reply

    async def lead(state: State) -> Command:
        tasks = json.loads(await answer(plan))["tasks"]
        return Command(goto=[Send("worker", {"task": task["description"]}) for task in tasks])

    async def worker(job: dict) -> Command:
        hard = "hard" in job["task"] and "feedback" not in job
        result = await answer("a draft" if hard else "the part")
        return Command(goto=Send("reviewer", {**job, "result": result}))

    async def reviewer(job: dict) -> Command:
        rough = '{"feedback": "too rough", "approved": false}'
        good = '{"feedback": "good", "approved": true}'
        verdict = json.loads(await answer(rough if job["result"] == "a draft" else good))
        if verdict["approved"]:
            return Command(update={"results": [job["result"]]})
        return Command(goto=Send("worker", {**job, "feedback": verdict["feedback"]}))

    graph = StateGraph(State)
    for node in (lead, worker, reviewer):
        graph.add_node(node)
    graph.add_edge(START, "lead")
    async with AsyncSqliteSaver.from_conn_string(path) as saver:
        config = {"configurable": {"thread_id": "job"}, "max_concurrency": slots}
        state = await graph.compile(checkpointer=saver).ainvoke({"results": []}, config)
    return len(state["results"]), calls


if __name__ == "__main__":
    plan, path, slots = sys.stdin.read(), sys.argv[1], int(sys.argv[2])
    asyncio.run(run('{"tasks": [{"description": "hard"}]}', ":memory:", slots))
    gc.collect()
    start = time.process_time()
    done, calls = asyncio.run(run(plan, path, slots))
    print(json.dumps([time.process_time() - start, done, calls]))
