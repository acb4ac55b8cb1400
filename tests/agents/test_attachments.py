"""Images and files that tools return."""

import json
from base64 import b64encode

import pytest

from teamrunner import (
    Agent,
    AgentTeam,
    Attachment,
    BadRequestError,
    Budget,
    ContextOverflowError,
    FatalError,
    LLMError,
    SQLiteStore,
    TeamRunner,
)
from teamrunner.testing import ScriptedModel, tool_call
from tests.support.agent_runs import APPROVAL, agent_for, calling, run_tasks, runner_for
from tests.support.model_calls import KEY, client_for
from tests.support.model_server import ModelServer

pytestmark = pytest.mark.anyio

CHART = Attachment(b"\x89PNG\r\n\x1a\npixels", "image/png", "chart.png")
LINE = '[the attachment "chart.png" (image/png), of 14 bytes]'


def plot() -> list:
    return ["Sales rose.", CHART]


async def run_stored(store, model):
    runner = TeamRunner.with_agent(AgentTeam("team"), Agent(model, tools=[plot]), store=store)
    runner.add_worker("worker")
    return await runner.run_until_done("The goal", tasks=["Do it"], run_id="job")


@pytest.mark.parametrize("wire", ["chat", "responses", "messages"])
async def test_the_model_gets_the_image_and_the_event_a_line(wire):
    with ModelServer(calling(("plot", {}))) as server:
        _, events = await run_tasks(runner_for(Agent(client_for(server, wire), tools=[plot])))
    assert server.requests[1].attachments == [("image/png", CHART.data)]
    assert [e.output for e in events if e.type == "tool_returned"] == [f"Sales rose.\n{LINE}"]


async def test_the_reviewer_gets_the_line():
    model = ScriptedModel(tool_call("plot"), "done", reviewer=APPROVAL)
    runner = runner_for(Agent(model, tools=[plot]))
    runner.add_reviewer("reviewer")
    await run_tasks(runner)
    [review] = model.requests[-1].messages
    assert ("(image/png), of 14 bytes" in review.text, review.attachments) == (True, ())


async def test_a_resumed_session_has_the_image_which_no_event_holds(tmp_path):
    store = SQLiteStore(tmp_path / "runs.db")
    model = ScriptedModel(tool_call("plot"), FatalError("gone"), "done")
    assert [(await run_stored(store, model)).success for _ in range(2)] == [False, True]
    _, interrupted, again = model.requests
    assert again.messages == interrupted.messages
    assert again.messages[-1].attachments == (CHART,)
    stored = "".join(event.to_json() for event in await store.events("job"))
    assert ("pixels" in stored, b64encode(CHART.data).decode() in stored) == (False, False)


async def test_a_model_that_rejects_images_is_told_and_is_not_sent_them_after_a_resume(tmp_path):
    store, rejection = SQLiteStore(tmp_path / "runs.db"), BadRequestError("no images")
    model = ScriptedModel(tool_call("plot"), rejection, tool_call("x"), FatalError("gone"), "done")
    assert [(await run_stored(store, model)).success for _ in range(2)] == [False, True]
    *_, interrupted, again = model.requests
    assert again.messages == interrupted.messages
    assert (again.messages[2].attachments, "not shown" in again.messages[2].text) == ((), True)


@pytest.mark.parametrize(("tokens", "sent"), [(40_000, ()), (80_000, (CHART,))])
async def test_an_image_is_left_out_if_the_budget_has_no_room_for_the_dearest_one(tokens, sent):
    model = ScriptedModel(tool_call("plot"), "done")
    runner = runner_for(Agent(model, tools=[plot]))
    result, _ = await run_tasks(runner, budget=Budget(max_total_tokens=tokens))
    assert (result.stop_reason, model.requests[-1].messages[-1].attachments) == ("done", sent)


@pytest.mark.parametrize("error", [ContextOverflowError("HTTP 413"), LLMError("HTTP 500")])
async def test_an_image_that_fails_a_request_in_any_way_is_left_out(error):
    model = ScriptedModel(tool_call("plot"), error, "done")
    result, _ = await run_tasks(runner_for(Agent(model, tools=[plot])))
    last = model.requests[-1].messages[-1]
    assert (result.output, last.attachments, "not shown" in last.text) == ("done", (), True)


async def test_an_image_that_the_model_has_read_is_not_blamed_for_a_later_failure():
    model = ScriptedModel(tool_call("plot"), tool_call("x"), LLMError("HTTP 500"), "done")
    await run_tasks(runner_for(Agent(model, tools=[plot])))
    assert not any("not shown" in m.text for request in model.requests for m in request.messages)


async def test_a_key_in_a_text_file_or_in_a_name_is_masked():
    def export() -> list:
        return [Attachment(KEY.encode(), "text/csv"), Attachment(b"%PDF-", "application/pdf", KEY)]

    with ModelServer(calling(("export", {}))) as server:
        await run_tasks(runner_for(agent_for(server, tools=[export])))
    assert server.requests[1].attachments == [("application/pdf", b"%PDF-")]
    assert KEY not in json.dumps(server.requests[1].body)
