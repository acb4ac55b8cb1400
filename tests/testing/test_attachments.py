"""Images and files in recordings."""

from dataclasses import replace

import pytest

from teamrunner import Agent, LLMRequest, Message, llm_client
from teamrunner.testing import ReplayMismatch, ScriptedModel, record, replay, replayer, tool_call
from tests.support.agent_runs import run_tasks, runner_for
from tests.support.model_server import ModelServer
from tests.testing.stored_format_2 import CHART, TABLE

pytestmark = pytest.mark.anyio


def plotting(*attachments):
    async def plot() -> list:
        return ["Sales rose.", *attachments]

    return run_tasks(runner_for(Agent(ScriptedModel(tool_call("plot"), "Done"), tools=[plot])))


@pytest.mark.parametrize("version", ["this", "a later one"])
@pytest.mark.parametrize(
    ("changed", "shown"),
    [
        ((replace(CHART, data=CHART.data[:-1] + b"!"), TABLE), r"\+sha256:"),
        ((CHART, replace(TABLE, data=TABLE.data.replace(b"3", b"4"))), r"\+März,4"),
    ],
    ids=["image", "text"],
)
async def test_a_changed_attachment_is_a_mismatch(tape, monkeypatch, version, changed, shown):
    with record(tape):
        await plotting(CHART, TABLE)
    if version != "this":
        monkeypatch.setattr(replayer, "fingerprint", lambda: version)
    with replay(tape):
        await plotting(CHART, TABLE)
    with pytest.raises(ReplayMismatch, match=shown), replay(tape):
        await plotting(*changed)


async def test_a_recorded_tools_attachments_reach_the_model_again(tape):
    with record(tape, recorded_tools=["plot"]):
        await plotting(CHART, TABLE)
    # The next request would be a mismatch if they differed by a byte.
    with replay(tape):
        assert (await plotting())[0].output == "Done"


async def test_a_users_attachment_is_compared_and_a_key_in_it_is_not_written(tape, monkeypatch):
    async def ask(url, text):
        message = Message("user", "Read it", attachments=(replace(TABLE, data=text.encode()),))
        async with llm_client("openai/mock", base_url=url) as client:
            return (await client.complete(LLMRequest(messages=[message]))).message.text

    monkeypatch.setenv("SEARCH_TOKEN", key := "a-token-in-an-attached-file")
    with ModelServer("Read") as server, record(tape):
        await ask(server.url, f"old {key}")
    assert "old [redacted]" in tape.read_text(encoding="utf-8")
    assert key not in tape.read_text(encoding="utf-8")
    with replay(tape):
        assert await ask(None, f"old {key}") == "Read"
    with pytest.raises(ReplayMismatch, match=r"\+new"), replay(tape):
        await ask(None, f"new {key}")
