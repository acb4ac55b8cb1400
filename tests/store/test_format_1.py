"""A journal of format 1 opens and resumes, whatever changes. make.py, beside it, recorded it."""

import json
import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path
from typing import get_args

import pytest

from teamrunner import Agent, Budget, SQLiteStore
from teamrunner.core.events import Event, TextDelta
from teamrunner.core.scheduler import Scheduler
from teamrunner.core.state import RunState
from teamrunner.llm.protocol import LLMResponse, Message
from tests.core.simulation import answer
from tests.store.recording import Count, stored_runner
from tests.support.stored_fields import only_like
from tests.support.teams import Script

pytestmark = pytest.mark.anyio

JOURNAL = Path(__file__).parents[1] / "data" / "format-1" / "journal" / "runs.db"


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(shutil.copy(JOURNAL, tmp_path))


async def test_it_holds_every_kind_of_event_that_is_stored(store):
    kinds = {type(event) for run in await store.runs() for event in await store.events(run.run_id)}
    assert set(get_args(Event)) - kinds == {TextDelta}, "add a run to make.py, and run it"


def events_as_documented(path, run_id):
    """Read a run as docs/journal-format.md tells other tools to."""
    with closing(sqlite3.connect(path)) as connection:
        query = "SELECT number, checksum, body FROM batches WHERE run_id = ? ORDER BY number"
        for number, checksum, body in connection.execute(query, (run_id,)):
            assert zlib.crc32(f"{run_id}\n{number}\n{body}".encode()) == checksum
            yield from map(json.loads, body.split("\n"))


@pytest.mark.parametrize("run_id", ["merged", "killed", "replanned"])
async def test_every_stored_field_is_still_read(store, run_id):
    """A reader passes over unknown fields, so a renamed one would else be lost in silence."""
    read = [json.loads(event.to_json()) for event in await store.events(run_id)]
    stored = list(events_as_documented(store.path, run_id))
    assert only_like(stored, read) == stored != []


async def test_its_replanned_run_needs_only_its_output(store):
    worker, lead = Script("unused"), Script('{"number": 3}')
    runner = stored_runner(store, worker, lead=lead, max_rounds=1, max_replans=1)
    stopped = await runner.resume("replanned", output_type=Count)
    assert (stopped.stop_reason, lead.calls) == ("budget", [])
    result = await runner.resume("replanned", output_type=Count, budget=Budget(max_calls=5))
    assert (result.parsed(Count).number, worker.calls) == (3, [])
    assert [task.result for task in result.done_tasks] == ["did early", "did last", "did easy"]
    assert [(task.id, task.replaced_by) for task in result.replaced_tasks] == [("hard", ("easy",))]


async def test_its_finished_run_gives_its_result(store):
    result = await stored_runner(store).run_until_done("Write both", run_id="merged")
    assert (result.success, result.output) == (True, "Both are written.")
    assert (result.branch, result.metadata) == ("teamrunner/merged", {"ü": [1]})
    assert [(task.id, task.attempts) for task in result.done_tasks] == [("a", 3), ("b", 1)]
    assert all(task.commit for task in result.done_tasks)
    assert result.usage_by_member["worker"].cached_tokens == 160


async def test_its_killed_run_goes_on_from_the_last_step(store):
    requests = []

    class Model:
        async def complete(self, request):
            requests.append(request)
            return LLMResponse(Message("assistant", "did c"))

    async def look(at: str) -> str:
        return "looked again"

    statuses = {run.run_id: run.status for run in await store.runs()}
    assert (statuses["killed"], statuses["merged"]) == ("interrupted", "ended")
    runner = stored_runner(store, reviewer=(reviewer := Script("APPROVED")))
    runner.bind_agent("worker", Agent(Model(), tools=[look]), None, "worker")
    assert (await runner.resume("killed")).output == "did a\n\ndid b\n\ndid c"
    assert [call.task.id for call in reviewer.calls] == ["b", "c"]
    ((prompt, reply, ended, interrupted),) = (request.messages for request in requests)
    assert "my notes" in prompt.text
    assert (reply.raw, ended.text) == ({"sealed": "this"}, "saw this")
    assert (interrupted.tool_call_id, interrupted.is_error) == ("call-never", True)


async def test_a_run_cut_in_or_after_its_output_call_ends_with_an_output(store):
    events = await store.events("merged")
    first = next(n for n, e in enumerate(events) if getattr(e, "purpose", "") == "output")
    for cut in range(first, len(events)):
        scheduler = Scheduler(state := RunState.fold(events[:cut]))
        written, (_, asks) = state.course.output, scheduler.resume(state.members, None, [], 0)
        while asks:
            asks += scheduler.step(answer(asks.pop(), state, None, None, False), 0)[1]
        assert (state.ended.stop_reason, state.output()) == ("done", written or "did (output)")
        assert [task.id for task in state.done_tasks()] == ["a", "b"]
