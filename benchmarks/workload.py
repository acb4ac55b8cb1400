"""W(N, C): the work that every contestant does.

One lead call returns N tasks. Each task then gets a worker's call and a reviewer's, and every tenth
is rejected once. At most C calls are made at a time.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable

# The mock model answers to any name, but each library looks this one up in its lists of models.
MODEL = "gpt-4o-mini"
KEY = "not-a-real-key"
# The OpenAI SDK allows 5 s to connect, which a loop that is busy with 256 calls can overrun.
TIMEOUT = 600
# The mock model tells the roles apart by their first two words, which our built-in agents share.
ROLES = {"lead": "You lead.", "worker": "You work.", "reviewer": "You review."}
# The mock model answers calls under this path at once, and does not count them.
WARM_UP = "/warm-up"

# Takes a role and a prompt, and returns the model's text.
Ask = Callable[[str, str], Awaitable[str]]


def goal(tasks: int) -> str:
    return f"Write {tasks} items."


def calls_by_kind(tasks: int) -> dict[str, int]:
    redone = tasks // 10
    return {"plan": 1, "draft": tasks, "rejection": redone, "mended": redone, "approval": tasks}


def calls_in(tasks: int) -> int:
    return sum(calls_by_kind(tasks).values())


def work_prompt(task: str, result: str = "", feedback: str = "") -> str:
    return f"{task}\nYour last result: {result}\nFeedback: {feedback}" if feedback else task


def review_prompt(task: str, result: str) -> str:
    return f"{task}\nThe result: {result}"


async def plan(ask: Ask, goal: str) -> list[str]:
    return json.loads(await ask("lead", goal))["tasks"]


async def finish(ask: Ask, task: str) -> str:
    """Return the task's approved result."""
    result = feedback = ""
    while True:
        result = await ask("worker", work_prompt(task, result, feedback))
        verdict = json.loads(await ask("reviewer", review_prompt(task, result)))
        if verdict["approved"]:
            return result
        feedback = verdict["feedback"]


async def finish_all(ask: Ask, planned: list[str], slots: int) -> list[str]:
    """Finish the tasks under `asyncio.gather`. Each keeps its slot until it is approved."""
    free = asyncio.Semaphore(slots)

    async def in_a_slot(task: str) -> str:
        async with free:
            return await finish(ask, task)

    return await asyncio.gather(*map(in_a_slot, planned))


async def gather(ask: Ask, tasks: int, slots: int) -> list[str]:
    return await finish_all(ask, await plan(ask, goal(tasks)), slots)
