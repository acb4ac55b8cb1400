"""Small teams of scripted executors."""

import inspect
import json
from pathlib import Path

import anyio

from teamrunner import AgentTeam, TeamConfig, TeamRunner, current_call


class Script:
    """An executor that plays its replies in turn, repeats the last, and keeps what it was asked.

    An exception among them is raised, and a function is called with the prompt.
    """

    def __init__(self, *replies):
        self.replies = replies
        self.prompts = []
        self.calls = []

    async def execute(self, prompt):
        self.prompts.append(prompt)
        self.calls.append(current_call())
        reply = self.replies[min(len(self.prompts), len(self.replies)) - 1]
        if isinstance(reply, BaseException):
            raise reply
        reply = reply(prompt) if callable(reply) else reply
        return await reply if inspect.isawaitable(reply) else reply


async def echo(prompt):
    return f"did {current_call().task.description}"


async def hang(prompt):
    await anyio.sleep_forever()


def runner_of(worker=echo, *, lead=None, reviewer=None, concurrency=1, **config):
    """Make a runner. Each role takes one executor, named for the role, or a dict of them by id."""
    team = AgentTeam("team", TeamConfig(**config))
    runner = TeamRunner(team)
    for role, given in {"lead": lead, "worker": worker, "reviewer": reviewer}.items():
        for member_id, executor in (given if isinstance(given, dict) else {role: given}).items():
            if executor is not None:
                team.add_member(member_id, role, concurrency=concurrency)
                runner.bind_session(member_id, executor)
    return runner


def task(id, *depends_on, **fields):
    return {"id": id, "description": id, "depends_on": list(depends_on), **fields}


def plan(*tasks):
    return json.dumps({"tasks": tasks})


def ids(tasks):
    return [task.id for task in tasks]


def labelled(name):
    """Load the replies of tests/data/replies."""
    path = Path(__file__).parents[1] / "data" / "replies" / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
