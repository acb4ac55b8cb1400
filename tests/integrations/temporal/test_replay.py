"""A history that was recorded once, and that every later version must replay."""

import base64
import json
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.converter import DataConverter
from temporalio.worker import Replayer
from temporalio.workflow import NondeterminismError

from teamrunner.core import prompts, requests
from teamrunner.core.queue import TaskQueue
from teamrunner.core.result import result_of
from teamrunner.integrations.temporal import messages
from teamrunner.integrations.temporal.messages import Outcome, state_of
from teamrunner.integrations.temporal.payloads import BlobCodec, PayloadBlobs
from teamrunner.integrations.temporal.workflow import RunWorkflow
from tests.support.stored_fields import only_like

pytestmark = pytest.mark.anyio

# A lead's bad plan and good one, tool loops that draw on a budget, a check, a rejection, a long
# result and a written output. `payloads` is the store, in base64.
RECORDED = json.loads(
    (Path(__file__).parents[2] / "data" / "format-1" / "temporal-history.json").read_bytes()
)
HISTORY = WorkflowHistory.from_json("teamrunner/recorded", RECORDED["history"])


class Recorded:
    async def put(self, key, data):
        pass

    async def get(self, key):
        return base64.b64decode(RECORDED["payloads"][key])


CONVERTER = DataConverter(payload_codec=BlobCodec(PayloadBlobs(Recorded())))


async def replay():
    await Replayer(workflows=[RunWorkflow], data_converter=CONVERTER).replay_workflow(HISTORY)


async def test_it_replays_and_its_result_can_be_read():
    await replay()
    ended = HISTORY.events[-1].workflow_execution_completed_event_attributes
    (outcome,) = await CONVERTER.decode(ended.result.payloads)
    result = result_of(state_of(Outcome.model_validate_json(outcome).chapters))
    assert (result.success, result.rounds, result.output) == (True, 2, "All three are found.")


def stored_messages():
    names = {}
    for event in HISTORY.events:
        if given := event.workflow_execution_started_event_attributes.input.payloads:
            yield messages.Order, given[0]
        scheduled = event.activity_task_scheduled_event_attributes
        names[event.event_id] = scheduled.activity_type.name
        if scheduled.activity_type.name == messages.CALL:
            yield messages.Job, scheduled.input.payloads[0]
        completed = event.activity_task_completed_event_attributes
        if given := completed.result.payloads:
            opened = names[completed.scheduled_event_id] == messages.OPEN
            yield messages.Opened if opened else messages.Report, given[0]
        accepted = event.workflow_execution_update_accepted_event_attributes
        if given := accepted.accepted_request.input.args.payloads:
            yield messages.Draw, given[0]


async def test_every_stored_field_is_still_read():
    """A reader passes over unknown fields, so a renamed one would else be lost in silence."""
    texts = [(kind, *await CONVERTER.decode([payload])) for kind, payload in stored_messages()]
    texts = [(kind, text.replace('"seat":', '"member":')) for kind, text in texts]
    # A run that began has no refusal in its history.
    texts.append((Outcome, '{"chapters": [], "refusal": {"message": "No", "of_the_plan": true}}'))
    assert len({kind for kind, _ in texts}) == 6
    for kind, text in texts:
        stored, read = json.loads(text), kind.model_validate_json(text).model_dump(mode="json")
        assert only_like(stored, read) == stored


async def test_it_replays_though_prompts_and_the_reading_of_replies_have_changed(monkeypatch):
    for name in ("plan", "work", "review", "output"):
        monkeypatch.setattr(prompts, name, lambda *_, **__: "Other words. " * 1_000)
    for name in ("read_plan", "read_verdict", "without_reasoning"):
        monkeypatch.setattr(requests, name, None)
    await replay()


async def test_it_is_refused_if_calls_would_start_in_another_order(monkeypatch):
    put = TaskQueue.put
    monkeypatch.setattr(TaskQueue, "put", lambda q, id_, at, takers: put(q, id_, -at, takers))
    with pytest.raises(NondeterminismError):
        await replay()
