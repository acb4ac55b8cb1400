"""A history that was recorded once, and that every later version must replay."""

import base64
import json
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.converter import DataConverter
from temporalio.worker import Replayer
from temporalio.workflow import NondeterminismError

from teamrunner.core import answers, prompts
from teamrunner.core.queue import TaskQueue
from teamrunner.core.result import result_of
from teamrunner.integrations.temporal.messages import Outcome, state_of
from teamrunner.integrations.temporal.payloads import ByReference
from teamrunner.integrations.temporal.workflow import RunWorkflow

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


CONVERTER = DataConverter(payload_codec=ByReference(Recorded()))


async def replay():
    await Replayer(workflows=[RunWorkflow], data_converter=CONVERTER).replay_workflow(HISTORY)


async def test_it_replays_and_its_result_can_be_read():
    await replay()
    ended = HISTORY.events[-1].workflow_execution_completed_event_attributes
    (outcome,) = await CONVERTER.decode(ended.result.payloads)
    result = result_of(state_of(Outcome.model_validate_json(outcome).chapters))
    assert (result.success, result.rounds, result.output) == (True, 2, "All three are found.")


async def test_it_replays_though_prompts_and_the_reading_of_replies_have_changed(monkeypatch):
    for name in ("plan", "work", "review", "output"):
        monkeypatch.setattr(prompts, name, lambda *_, **__: "Other words. " * 1_000)
    for name in ("read_plan", "read_verdict", "without_reasoning"):
        monkeypatch.setattr(answers, name, None)
    await replay()


async def test_it_is_refused_if_calls_would_start_in_another_order(monkeypatch):
    put = TaskQueue.put
    monkeypatch.setattr(TaskQueue, "put", lambda q, id_, at, takers: put(q, id_, -at, takers))
    with pytest.raises(NondeterminismError):
        await replay()
