"""The events of real runs, and ways to put them into a store."""

import pickle
from copy import deepcopy

from pydantic import BaseModel

from teamrunner import AgentTeam, Budget, TeamConfig, TeamRunner, current_call
from teamrunner.core.events import GuidanceGiven, Notice
from teamrunner.store.database import Database
from teamrunner.store.protocol import own
from tests.support.teams import Script, echo, plan, runner_of, task

_RECORDED = {}


class Count(BaseModel):
    number: int


async def work(prompt):
    current_call().report_usage(input_tokens=7, output_tokens=3, cost_usd=0.1)
    return f"línea\n\u2028\0'; DROP TABLE runs; -- 🙂 {current_call().task.id}"


async def look(at: str) -> str:
    return "looked again"


def stored_runner(
    store, worker=echo, *, lead=None, reviewer=None, concurrency=1, options=None, **config
):
    """Make a runner with a journal and `options`, whose members are named for their roles."""
    runner = TeamRunner(AgentTeam("team", TeamConfig(**config)), store=store, **(options or {}))
    for role, executor in {"lead": lead, "worker": worker, "reviewer": reviewer}.items():
        if executor is not None:
            runner.team.add_member(role, role, concurrency=concurrency)
            runner.bind_session(role, executor)
    return runner


async def recorded(run_id="job", tasks=2):
    """Return the events and the result of a team's run, which is made only once."""
    if (run_id, tasks) not in _RECORDED:
        _RECORDED[run_id, tasks] = pickle.dumps(await _record(run_id, tasks))
    return pickle.loads(_RECORDED[run_id, tasks])


async def _record(run_id, tasks):
    events = []
    lead = Script(plan(*(task(f"t{n}") for n in range(tasks))))
    reviewer = Script("REJECTED: too short", '{"feedback": "good", "approved": true}')
    result = await runner_of(work, lead=lead, reviewer=reviewer).run_until_done(
        "Write it",
        run_id=run_id,
        metadata={"user": ["ü", 1]},
        budget=Budget(max_cost_usd=1_000),
        on_event=lambda event: events.append(deepcopy(event)),
    )
    return events, result


async def keep(store, events, run_id="job"):
    """Add the events to a run, eight to a commit."""
    async with own(store, run_id) as (journal, _):
        for start in range(0, len(events), 8):
            journal.append(events[start : start + 8])
            await journal.flush()


def fill_disk(monkeypatch):
    """Let the journal grow by only a few pages, until what is returned is called."""
    writing = Database.writing

    def cramped(database):
        connection = writing(database)
        # An empty journal has 23.
        connection.execute("PRAGMA max_page_count = 32")
        return connection

    monkeypatch.setattr(Database, "writing", cramped)
    return lambda: monkeypatch.setattr(Database, "writing", writing)


def notice(seq, message="note"):
    return Notice(message, run_id="job", seq=seq, time=float(seq))


def note(text):
    return GuidanceGiven(text, None)


async def post(store, run_id="job", text="a note"):
    assert await store.add_message(run_id, note(text), None)


async def followed(store, run_id="job", after=0):
    return [event async for event in store.follow(run_id, after)]


def files_of(store):
    return {path.name: path.read_bytes() for path in store.path.parent.iterdir()}
