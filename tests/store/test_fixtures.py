"""A journal of each format opens and resumes, whatever changes. make.py, beside it, recorded it."""

import json
import shutil
from typing import get_args

import pytest

from teamrunner import Agent, Budget, InboxMessage, SQLiteStore
from teamrunner.core.events import Event, TextDelta
from teamrunner.llm.protocol import LLMResponse, Message
from teamrunner.store.blobs import get_blob
from tests.store.journals import FIXTURES, events_as_documented
from tests.store.recording import Count, look, note, stored_runner
from tests.support.stored_fields import only_like
from tests.support.teams import Script

pytestmark = pytest.mark.anyio
latest_format = pytest.mark.parametrize("store", [max(FIXTURES)], indirect=True)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=FIXTURES)
def store(request, tmp_path):
    return SQLiteStore(shutil.copy(FIXTURES[request.param], tmp_path))


@latest_format
async def test_it_holds_every_kind_of_event_that_is_stored(store):
    kinds = {type(event) for run in await store.runs() for event in await store.events(run.run_id)}
    assert set(get_args(Event)) - kinds == {TextDelta}, "add a run to make.py, and run it"


async def test_every_stored_field_is_still_read(store):
    """A reader passes over unknown fields, so a renamed one would else be lost in silence."""
    for run in await store.runs():
        read = [json.loads(event.to_json()) for event in await store.events(run.run_id)]
        stored = list(events_as_documented(store.path, run.run_id))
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


@pytest.mark.parametrize(("store", "attempts"), [(1, 1), (2, 2)], indirect=["store"])
async def test_its_finished_run_gives_its_result(store, attempts):
    result = await stored_runner(store).run_until_done("Write both", run_id="merged")
    assert (result.success, result.output) == (True, "Both are written.")
    assert (result.branch, result.metadata) == ("teamrunner/merged", {"ü": [1]})
    assert [(task.id, task.attempts) for task in result.done_tasks] == [("a", 3), ("b", attempts)]
    assert all(task.commit for task in result.done_tasks)
    assert result.usage_by_member["worker"].cached_tokens == 40 * (3 + attempts)


async def test_its_killed_run_resumes_from_the_last_step(store):
    requests = []

    class Model:
        async def complete(self, request):
            requests.append(request)
            return LLMResponse(Message("assistant", "did c"))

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


@pytest.mark.parametrize("store", [2], indirect=True)
async def test_its_parent_inbox_and_blob_are_read(store):
    (inner,) = (run.run_id for run in await store.runs() if run.parent == "outer")
    *_, saved = (event for event in await store.events(inner) if event.type == "step_saved")
    ((key, *_),) = saved.step["attachments"]
    assert await get_blob(store.blobs(inner), key) == b"\x89PNG\r\n\x1a\n"
    async with store.take("outer") as journal:
        assert await journal.receive() == InboxMessage(2, note("second"))


@pytest.mark.parametrize("store", [2], indirect=True)
async def test_its_account_and_its_index_are_read(store):
    account = await store.account("acme")
    assert (account.budget, account.spent.calls) == (Budget(max_calls=100), 4)
    assert [run.run_id for run in await store.runs(metadata={"ü": [1]})] == ["merged"]


async def test_it_is_filtered_alike_before_and_after_its_first_write(store):
    for _ in range(2):
        assert [run.run_id for run in await store.runs(status="interrupted")] == ["killed"]
        (run,) = await store.runs(status="ended", metadata={"ü": [1]}, limit=5)
        assert run == await store.info("merged")
        await store.set_budget("new", Budget())


async def test_its_runs_are_graded_by_their_evidence(store):
    merged, replanned = await store.result("merged"), await store.result("replanned")
    assert {task.assurance for task in merged.done_tasks} == {merged.assurance} == {"checked"}
    assert replanned.assurance == "unverified"


@latest_format
async def test_its_candidates_are_read(store):
    (task,) = (await store.result("agreed")).done_tasks
    failed, chosen = task.history[0].candidates
    assert (task.assurance, failed.result, chosen.result) == ("agreed", None, task.result)
    assert chosen.likeness.outcomes["double(2)"] == "4"
