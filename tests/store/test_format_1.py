"""A journal of format 1 opens and resumes, whatever changes. make.py, beside it, recorded it."""

import shutil
from pathlib import Path
from typing import get_args

import pytest

from teamrunner import Agent, SQLiteStore
from teamrunner.core.events import Event, TextDelta
from teamrunner.llm.protocol import LLMResponse, Message
from tests.store.recording import stored_runner
from tests.support.teams import Script

pytestmark = pytest.mark.anyio

JOURNAL = Path(__file__).parents[1] / "data" / "format-1" / "journal" / "runs.db"


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(shutil.copy(JOURNAL, tmp_path))


async def test_it_holds_every_kind_of_event_that_is_stored(store):
    kinds = {type(event) for run in await store.runs() for event in await store.events(run.run_id)}
    assert set(get_args(Event)) - kinds == {TextDelta}, "add a run to make.py, and run it"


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
