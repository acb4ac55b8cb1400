import logging
import re
from dataclasses import fields
from pathlib import Path
from typing import get_args

import anyio
import pytest
import structlog

from teamrunner import Budget, FatalError, PlanError, TeamRunnerError, events
from teamrunner.calls.call import report
from tests.support.teams import Script, hang, plan, runner_of

pytestmark = pytest.mark.anyio


async def test_the_stream_and_the_callback_get_the_same_events_in_order():
    called = []

    async def on_event(event):
        await anyio.lowlevel.checkpoint()
        called.append(event)

    runner = runner_of(lead=Script(plan("A")), reviewer=Script("APPROVED"))
    async with runner.stream("goal", on_event=on_event) as run:
        streamed = [event async for event in run]
        assert run.result.success
    assert streamed == called
    assert [(e.run_id, e.seq) for e in called] == [(run.run_id, n + 1) for n in range(len(called))]
    assert [(e.type, e.task_id, e.member_id) for e in called if e.type != "usage"] == [
        ("run_started", None, None),
        ("lead_asked", None, "lead"),
        ("planned", None, "lead"),
        ("task_started", "task-1", "worker"),
        ("task_submitted", "task-1", "worker"),
        ("review_started", "task-1", "reviewer"),
        ("task_approved", "task-1", "reviewer"),
        ("run_ended", None, None),
    ]


async def test_each_event_of_a_call_has_its_id_and_that_of_its_attempt():
    seen, worker = [], Script("draft", "final")
    reviewer = Script("?", "REJECTED", "APPROVED")
    runner = runner_of(worker, lead=Script(plan("A")), reviewer=reviewer)
    result = await runner.run_until_done("goal", on_event=seen.append)
    first, second = (attempt.id for attempt in result.done_tasks[0].history)
    calls = {}
    for event in seen:
        calls.setdefault((event.call, event.attempt_id), []).append(event.type)
    assert calls.pop((None, None)) == ["run_started", "run_ended"]
    assert [(attempt, kinds) for (_, attempt), kinds in calls.items()] == [
        (None, ["lead_asked", "usage", "planned"]),
        (first, ["task_started", "usage", "task_submitted"]),
        (first, ["review_started", "usage", "review_failed"]),
        (first, ["review_started", "usage", "task_rejected"]),
        (second, ["task_started", "usage", "task_submitted"]),
        (second, ["review_started", "usage", "task_approved"]),
    ]
    assert first != second
    assert {call.id for call in (*worker.calls, *reviewer.calls)} < {id_ for id_, _ in calls}


async def test_events_survive_json():
    def busy(prompt):
        runner.task_board.post("C")
        report(events.TextDelta("é"))
        report(events.ToolCalled("1", "read", "{}"))
        report(events.ToolReturned("1", "read", "text", False))
        return "\ud800"

    seen = []
    runner = runner_of(
        Script(OSError("\ud800"), busy, "ok", "ok", "ok", FatalError()),
        lead=Script("\ud800", plan("B"), "output"),
        reviewer=Script("Hmm.", "REJECTED", "APPROVED"),
        synthesize=True,
    )
    runner.task_board.post("A")
    await runner.run_until_done("goal \ud800", on_event=seen.append, metadata={"n": [1]})
    await runner.run_until_done("goal", tasks=["A"], on_event=seen.append)
    capped = {"budget": Budget(max_cost_usd=1), "on_event": seen.append}
    await runner_of().run_until_done("goal", tasks=["A"], **capped)
    assert [events.parse_event(event.to_json()) for event in seen] == seen
    assert {"text_delta", "tool_returned", "task_failed", "warning"} <= {e.type for e in seen}


def test_the_manual_lists_every_event_with_its_fields():
    page = (Path(__file__).parents[2] / "docs" / "events.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"`(\w+)\(([\w, ]*)\)`", page))
    named_otherwise = {"usage": "UsageReported", "warning": "Notice"}
    for kind in get_args(events.Event):
        *own, type_ = (each for each in fields(kind) if not each.kw_only)
        assert listed.pop(type_.default) == ", ".join(each.name for each in own)
        usual = type_.default.title().replace("_", "")
        assert kind.__name__ == named_otherwise.get(type_.default, usual)
    assert not listed


async def test_leaving_the_block_early_stops_the_run_and_keeps_its_work():
    before = len(anyio.get_running_tasks())
    async with runner_of(Script("kept", hang)).stream("goal", tasks=["A", "B"]) as run:
        async for event in run:
            if event.type == "task_approved":
                break
        with pytest.raises(TeamRunnerError, match="has not ended"):
            _ = run.result
    assert (run.result.stop_reason, run.result.output) == ("cancelled", "kept")
    assert [(t.status, t.attempts) for t in run.result.unfinished_tasks] == [("todo", 0)]
    assert len(anyio.get_running_tasks()) == before


@pytest.mark.parametrize("error", [KeyError("mine"), ExceptionGroup("mine", [KeyError()])])
async def test_an_error_in_the_block_comes_out_as_itself(error):
    with pytest.raises(type(error)) as raised:
        async with runner_of(hang).stream("goal", tasks=["A"]) as run:
            raise error
    assert (repr(raised.value), run.result.stop_reason) == (repr(error), "cancelled")


async def test_a_failure_to_plan_is_raised_once_after_the_events():
    async with runner_of(lead=Script("no plan")).stream("goal") as run:
        while (await anext(run)).type != "run_ended":
            pass
        with pytest.raises(PlanError):
            await anext(run)


async def test_a_slow_reader_holds_the_run_back_and_loses_no_state_event():
    worker = Script("ok")
    async with runner_of(worker, max_tasks=700).stream("goal", tasks=["A"] * 700) as run:
        await anyio.wait_all_tasks_blocked()
        assert len(worker.calls) <= 500
        numbers = [event.seq async for event in run]
    assert numbers == list(range(1, len(numbers) + 1))
    assert len(run.result.done_tasks) == 700


async def test_a_slow_reader_loses_text_deltas_but_not_the_result():
    async def chatty(prompt):
        for _ in range(3_000):
            report(events.TextDelta("x"))
        return "x" * 3_000

    async with runner_of(chatty).stream("goal", tasks=["A"]) as run:
        seen = [event async for event in run]
    assert 0 < sum(event.type == "text_delta" for event in seen) <= 1_000
    assert [len(event.result) for event in seen if event.type == "task_submitted"] == [3_000]


async def test_an_error_in_on_event_ends_the_run_and_keeps_its_work():
    def on_event(event):
        if event.type == "task_approved":
            raise KeyError("mine")

    runner = runner_of(Script("kept", hang))
    result = await runner.run_until_done("goal", tasks=["A", "B"], on_event=on_event)
    assert (result.stop_reason, result.output) == ("error", "kept")
    assert "on_event: KeyError" in result.error


async def test_a_group_of_errors_in_on_event_before_the_plan_is_raised_as_its_first():
    def on_event(event):
        raise ExceptionGroup("mine", [KeyError("first"), OSError()])

    with pytest.raises(KeyError, match="first"):
        await runner_of(lead=hang).run_until_done("goal", on_event=on_event)


async def test_standard_log_lines_carry_the_ids_and_none_of_the_text(caplog):
    caplog.set_level(logging.DEBUG, "teamrunner")
    runner = runner_of(
        Script(OSError("down"), "private"),
        reviewer=Script('{"feedback": "private", "approved": true}'),
    )
    await runner.run_until_done("private", tasks=["private"], run_id="job-1")
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert {"run_id=job-1", "task_id=task-1", "member_id=worker"} <= set(warning.split())
    assert "private" not in caplog.text


async def test_a_configured_structlog_gets_the_lines():
    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[capture])
    try:
        await runner_of().run_until_done("goal", tasks=["A"], run_id="job-1")
    finally:
        structlog.reset_defaults()
    line = next(line for line in capture.entries if line["event"] == "task_started")
    assert (line["run_id"], line["task_id"], line["member_id"]) == ("job-1", "task-1", "worker")
