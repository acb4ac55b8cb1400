"""One test's own task queue and payload folder on the dev server, and workers in other processes.

python -m tests.integrations.temporal.site ADDRESS QUEUE FOLDER TEAM
"""

import asyncio
import json
import os
import sys
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import anyio
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import PayloadCodec

from teamrunner import (
    Agent,
    AgentTeam,
    LLMResponse,
    Message,
    TeamConfig,
    TeamMemberOptions,
    TeamRunner,
    ToolCall,
    Usage,
    Verdict,
    current_call,
)
from teamrunner.integrations.temporal import TeamClient, team_worker
from tests.support.teams import Script, echo, runner_of, task

ROOT = Path(__file__).parents[3]


@dataclass
class Site:
    address: str
    queue: str
    folder: Path
    temporal: Client

    @classmethod
    async def connect(cls, address, queue, folder):
        return cls(address, queue, Path(folder), await Client.connect(address))

    @property
    def payloads(self):
        return self.folder / "payloads"

    @property
    def client(self):
        return TeamClient(self.temporal, self.queue, payloads=self.payloads)

    def worker(self, runner, **options):
        return team_worker(runner, self.temporal, self.queue, payloads=self.payloads, **options)

    async def run(self, runner, **options):
        async with self.worker(runner):
            return await self.client.run_until_done("The goal", **options)

    async def histories(self, run_id):
        """Return the history of each execution since the run was last started, oldest first."""
        found, execution = [], None
        while execution != "":
            handle = self.temporal.get_workflow_handle(f"teamrunner/{run_id}", run_id=execution)
            found.insert(0, await handle.fetch_history())
            started = found[0].events[0].workflow_execution_started_event_attributes
            execution = started.continued_execution_run_id
        return found

    async def calls_by_step(self, run_id):
        """For each history, how many calls each step of the workflow started, if any."""
        return [
            list(
                Counter(
                    scheduled.workflow_task_completed_event_id
                    for event in history.events
                    if (scheduled := event.activity_task_scheduled_event_attributes).activity_id
                    not in ("", "open")
                ).values()
            )
            for history in await self.histories(run_id)
        ]

    async def updates(self, run_id):
        """Return the names of the updates that are in the run's histories."""
        events = (event for history in await self.histories(run_id) for event in history.events)
        accepted = (each.workflow_execution_update_accepted_event_attributes for each in events)
        return [name for each in accepted if (name := each.accepted_request.input.name)]

    @asynccontextmanager
    async def process(self, team):
        """Serve one of `TEAMS` from another process, which prints a line once it is ready."""
        command = [sys.executable, "-m", __name__, self.address, self.queue, self.folder, team]
        async with await anyio.open_process(command, cwd=ROOT, stderr=None) as process:
            try:
                yield process
            finally:
                if process.returncode is None:
                    process.kill()

    def note(self, **fields):
        with open(self.folder / "calls", "a") as calls:
            calls.write(json.dumps({"pid": os.getpid(), **fields}) + "\n")

    def notes(self):
        return [json.loads(line) for line in (self.folder / "calls").read_text().splitlines()]

    def is_first(self, name):
        """Say whether no process has come here before."""
        try:
            (self.folder / name).mkdir()
        except FileExistsError:
            return False
        return True


class Reversing(PayloadCodec):
    async def encode(self, payloads):
        return [Payload(data=payload.SerializeToString()[::-1]) for payload in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(payload.data[::-1]) for payload in payloads]


class Gate:
    """A worker that holds the task "slow" until it is let go."""

    def __init__(self):
        self.reached, self.open, self.cancelled = anyio.Event(), anyio.Event(), anyio.Event()
        self.asked = []

    async def execute(self, prompt):
        call = current_call()
        self.asked.append(call.task.id)
        if call.task.id == "slow":
            call.report_usage(input_tokens=7)
            self.reached.set()
            try:
                await self.open.wait()
            except asyncio.CancelledError:
                self.cancelled.set()
                raise
        return await echo(prompt)


QUICK_THEN_SLOW = [task("quick"), task("slow", "quick")]


class Model:
    """Takes `steps` tool steps at one token a byte, and notes what each costs before it answers."""

    def __init__(self, note, steps=2):
        self.note, self.steps = note, steps

    def max_cost(self, input_tokens, output_tokens):
        return (input_tokens * 3 + output_tokens * 15) / 1e6

    async def complete(self, request):
        reviewing = current_call().role == "reviewer"
        read = len(request.system) + sum(len(message.text) for message in request.messages)
        written = min(20 if reviewing else 3_000, request.max_output_tokens)
        usage = Usage(read, written, 0, 1, self.max_cost(read, written))
        await self.note(usage)
        if reviewing:
            return LLMResponse(Message("assistant", "APPROVED"), usage)
        if written < 3_000:
            return LLMResponse(Message("assistant", "cut"), usage, "length")
        if len(request.messages) < 2 * self.steps:
            return LLMResponse(Message("assistant", "", (ToolCall("1", "look", "{}"),)), usage)
        return LLMResponse(Message("assistant", "found"), usage)


async def look() -> str:
    """Look around."""
    return uuid4().hex[:7]


def agents_on(model, workers=4):
    runner = TeamRunner.with_agent(AgentTeam("team"), Agent(model, tools=[look]))
    runner.add_worker("worker", TeamMemberOptions(concurrency=workers))
    runner.add_reviewer("reviewer")
    return runner


async def not_empty(task, workspace):
    return Verdict(bool(task.result), "It is empty")


def recorded_team(lead, reviewer):
    """The team of the stored histories: tool loops that draw on a budget, and a long result."""

    async def note(usage):
        pass

    team, agent = AgentTeam("team", TeamConfig(synthesize=True)), Agent(Model(note), tools=[look])
    runner = TeamRunner.with_agent(team, agent, checks=[not_empty])
    runner.add_worker("worker", TeamMemberOptions(concurrency=2))
    for id_, role, executor in [
        ("lead", "lead", lead),
        ("writer", "worker", Script("A long result. " * 400)),
        ("reviewer", "reviewer", reviewer),
    ]:
        team.add_member(id_, role)
        runner.bind_session(id_, executor)
    return runner


def plain_team(site):
    async def work(prompt):
        call = current_call()
        site.note(task=call.task.id, key=call.key)
        if call.task.id == "task-40" and site.is_first("died"):
            os.kill(os.getpid(), 9)
        return f"did {call.task.description}"

    return runner_of(work, concurrency=20, max_tasks=100)


def spending_team(site):
    async def note(usage):
        site.note(tokens=usage.total_tokens, key=(key := current_call().key))
        # At a call's last step, which the workflow never hears of.
        if [note["key"] for note in site.notes()].count(key) == 3 and site.is_first("died"):
            os.kill(os.getpid(), 9)

    return agents_on(Model(note, steps=2))


TEAMS = {"plain": (plain_team, 10), "spending": (spending_team, 2)}


async def serve(address, queue, folder, team):
    site = await Site.connect(address, queue, folder)
    make, slots = TEAMS[team]
    async with site.worker(make(site), heartbeat_timeout=5, max_concurrent_activities=slots):
        print("ready", flush=True)
        await anyio.sleep_forever()


if __name__ == "__main__":
    anyio.run(serve, *sys.argv[1:])
