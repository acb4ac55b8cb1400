"""Histories that were recorded once: format 2 replays, and format 1 is read or refused safely."""

import base64
import json
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.converter import DataConverter
from temporalio.testing import ActivityEnvironment
from temporalio.worker import Replayer
from temporalio.workflow import NondeterminismError

from teamrunner import TeamConfigError
from teamrunner.core import prompts, requests
from teamrunner.core.queue import TaskQueue
from teamrunner.core.result import result_of
from teamrunner.integrations.temporal import format_1, messages
from teamrunner.integrations.temporal.payloads import BlobCodec, PayloadBlobs, with_blob_codec
from teamrunner.integrations.temporal.workflow import RunWorkflow
from tests.integrations.temporal.site import recorded_team
from tests.support.stored_fields import only_like
from tests.support.teams import Script, runner_of

pytestmark = pytest.mark.anyio
UPDATES = {messages.CREDIT_UPDATE: messages.CreditRequest, messages.REPORT_UPDATE: messages.Report}


class Recording:
    """A run of `recorded_team`, and the payload store that goes with its history."""

    def __init__(self, format):
        file = Path(__file__).parents[2] / "data" / f"format-{format}" / "temporal-history.json"
        stored = json.loads(file.read_bytes())
        self.payloads = stored["payloads"]
        # The run of format 2 waited for an answer, and so continued as new.
        self.histories = [
            WorkflowHistory.from_json("teamrunner/recorded", each)
            for each in (*stored.get("earlier", ()), stored["history"])
        ]
        self.history = self.histories[-1]
        self.converter = DataConverter(payload_codec=BlobCodec(PayloadBlobs(self)))

    async def put(self, key, data):
        pass

    async def get(self, key):
        return base64.b64decode(self.payloads[key])

    async def replay(self):
        workflows = [RunWorkflow, format_1.RefusedWorkflow]
        replayer = Replayer(workflows=workflows, data_converter=self.converter)
        for history in self.histories:
            await replayer.replay_workflow(history)

    async def output(self):
        ended = self.history.events[-1].workflow_execution_completed_event_attributes
        return (await self.converter.decode(ended.result.payloads))[0]

    def messages(self):
        names = {}
        for event in (event for history in self.histories for event in history.events):
            if given := event.workflow_execution_started_event_attributes.input.payloads:
                yield messages.RunInput, given[0]
            scheduled = event.activity_task_scheduled_event_attributes
            names[event.event_id] = scheduled.activity_type.name
            if scheduled.activity_type.name == messages.CALL_ACTIVITY:
                yield messages.CallInput, scheduled.input.payloads[0]
            completed = event.activity_task_completed_event_attributes
            if given := completed.result.payloads:
                opened = names[completed.scheduled_event_id] == messages.OPEN_ACTIVITY
                yield messages.OpenOutput if opened else messages.CallOutput, given[0]
            if given := event.workflow_execution_signaled_event_attributes.input.payloads:
                yield messages.Report, given[0]
            accepted = event.workflow_execution_update_accepted_event_attributes
            if kind := UPDATES.get((sent := accepted.accepted_request.input).name):
                yield kind, sent.args.payloads[0]


@pytest.mark.parametrize(
    ("format", "read"), [(1, format_1.upgrade_output), (2, messages.RunOutput.model_validate_json)]
)
async def test_a_stored_result_can_be_read(format, read):
    result = result_of(messages.state_of(read(await Recording(format).output()).pages))
    assert (result.success, result.rounds, result.output) == (True, 2, "All three are found.")
    assert result.metadata == {"user": "ü"}


async def test_every_stored_field_is_still_read():
    """A reader passes over unknown fields, so a renamed one would else be lost in silence."""
    stored = Recording(2)
    texts = [(kind, *await stored.converter.decode([given])) for kind, given in stored.messages()]
    # A run that began has no refusal in its history.
    refused = '{"pages": [], "refusal": {"message": "No", "of_the_plan": true}}'
    texts.append((messages.RunOutput, refused))
    assert len({kind for kind, _ in texts}) == 7
    for kind, text in texts:
        written, read = json.loads(text), kind.model_validate_json(text).model_dump(mode="json")
        assert only_like(written, read) == written


async def test_it_replays_though_prompts_and_the_reading_of_replies_have_changed(monkeypatch):
    for name in ("plan", "work", "review", "output"):
        monkeypatch.setattr(prompts, name, lambda *_, **__: "Other words. " * 1_000)
    monkeypatch.setattr(requests, "answered", None)
    await Recording(2).replay()


async def test_it_is_refused_if_calls_would_start_in_another_order(monkeypatch):
    put = TaskQueue.put
    monkeypatch.setattr(TaskQueue, "put", lambda q, id_, at, takers: put(q, id_, -at, takers))
    with pytest.raises(NondeterminismError):
        await Recording(2).replay()


async def test_a_worker_takes_no_step_in_a_history_of_format_1():
    with pytest.raises(RuntimeError, match="only a worker of that version can continue it"):
        await Recording(1).replay()


async def test_a_call_of_format_1_stops_its_run_and_costs_nothing():
    output = json.loads(await ActivityEnvironment().run(format_1.refused_call, "{}"))
    assert [(event["type"], event["reason"]) for event in output["events"]] == [
        ("run_stopping", "error")
    ]


async def start_as_0_1_0(site, *chapters, **memo):
    """Send what that version's client sent for the recorded run."""
    stored = Recording(1)
    started = stored.history.events[0].workflow_execution_started_event_attributes
    fields = {key: json.loads(value.data) for key, value in started.memo.fields.items()}
    client = with_blob_codec(site.temporal, PayloadBlobs(site.payloads))
    return await client.start_workflow(
        started.workflow_type.name,
        args=[*await stored.converter.decode(started.input.payloads), *chapters],
        id=f"teamrunner/{site.queue}",
        task_queue=site.queue,
        memo=fields | memo,
    )


async def test_the_work_of_format_1_is_kept_through_a_refusal_and_is_resumed(site):
    (chapter,) = json.loads(await Recording(1).output())["chapters"]
    lines = chapter.replace('"recorded"', f'"{site.queue}"').split("\n")
    # Up to the last review, which has begun.
    last = max(n for n, line in enumerate(lines) if '"type":"review_started"' in line)
    workflow = await start_as_0_1_0(site, so_far := "\n".join(lines[: last + 1]))
    reviewer = Script("APPROVED")
    async with site.worker(recorded_team(Script("All three are found."), reviewer)):
        refused = json.loads(await workflow.result())
        assert (refused["chapters"], reviewer.calls) == ([so_far], [])
        with pytest.raises(TeamConfigError, match=r"started by teamrunner 0\.1\.0"):
            await site.client.result(site.queue)
        result = await site.client.run_until_done("Find three things", run_id=site.queue)
    assert (result.success, result.output) == (True, "All three are found.")
    assert [(task.id, task.attempts) for task in result.done_tasks] == [
        ("a", 1),
        ("b", 2),
        ("c", 1),
    ]
    assert [call.task.id for call in reviewer.calls] == ["c", "(output)"]


async def test_the_ready_plan_of_a_run_of_format_1_is_recognised(site):
    digest = "9f6016a538890c9701d3d647ba90bb97bb145b7e485741f3ed7b296231401a44"
    more = {"depends_on": ["task-1"], "assignee": "w", "acceptance": "x", "check": "true"}
    tasks = ["a", {"id": "b", "description": "d", **more}]
    workflow = await start_as_0_1_0(
        site, *json.loads(await Recording(1).output())["chapters"], tasks=digest
    )
    async with site.worker(runner_of()):
        await workflow.result()
    assert (
        await site.client.start("Find three things", tasks=tasks, run_id=site.queue) == site.queue
    )
    with pytest.raises(TeamConfigError, match="did not begin with these tasks"):
        await site.client.start("Find three things", tasks=tasks[:1], run_id=site.queue)


async def test_a_client_does_not_wait_for_a_run_of_format_1_but_can_cancel_it(site):
    await start_as_0_1_0(site)
    for ask in (
        site.client.result,
        site.client.task_board,
        lambda run_id: site.client.start("Find three things", run_id=run_id),
    ):
        with pytest.raises(TeamConfigError, match="only a worker of that version"):
            await ask(site.queue)
    await site.client.cancel(site.queue)


async def test_a_run_of_a_later_format_is_not_misread(site):
    await site.temporal.start_workflow(
        "teamrunner.run.v3", id=f"teamrunner/{site.queue}", task_queue=site.queue
    )
    with pytest.raises(TeamConfigError, match="upgrade this client"):
        await site.client.result(site.queue)
