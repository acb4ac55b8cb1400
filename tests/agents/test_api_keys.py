"""No provider's key comes out of a run, wherever the run meets it."""

import logging
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamrunner import FatalError, MCPServer, Permissions, TeamMemberOptions, ToolError
from teamrunner.tools.redaction import redact, split_unsettled
from tests.support.agent_runs import agent_for, calling, run_tasks, runner_for
from tests.support.model_calls import KEY, client_for
from tests.support.model_server import Failure, ModelServer, Reply

pytestmark = pytest.mark.anyio

MCP_SERVER = Path(__file__).parents[1] / "tools" / "mcp_server.py"


@pytest.fixture
def run(caplog):
    """Return a run's result, its streamed text, and all that anyone could read of it."""
    caplog.set_level(logging.DEBUG, "teamrunner")

    async def observed(runner):
        result, events = await run_tasks(runner)
        streamed = "".join(event.text for event in events if event.type == "text_delta")
        assert "run_ended" in caplog.text
        texts = [event.to_json() for event in events]
        texts += [streamed, result.model_dump_json(), repr(result), repr(runner), caplog.text]
        return result, streamed, "\n".join(texts)

    return observed


async def test_keys_in_a_file_reach_neither_the_model_nor_the_record(run, tmp_path, monkeypatch):
    keys = [KEY, "the-members-key", "a-key-for-retries", "another-agents-key", "an-unused-key"]
    (tmp_path / "notes").write_text("\n".join(f"K={key}" for key in keys))
    monkeypatch.setenv("GEMINI_API_KEY", keys[4])
    with ModelServer(calling(("read", {"path": "notes"}), ("grep", {"pattern": "K"}))) as server:
        first, later = (client_for(server, api_key=key) for key in keys[1:3])
        member = TeamMemberOptions(model=first, escalate_to=later)
        agent = agent_for(server)
        runner = runner_for(agent, tmp_path, member)
        runner.team.add_member("lead", "lead")
        runner.bind_agent("lead", agent_for(server, api_key=keys[3]), None, "lead")
        result, _, seen = await run(runner)
    seen += repr([agent, member, *(request.body for request in server.requests)])
    assert result.output.split("|")[0].count("K=[redacted]") == 5
    assert [key for key in keys if key in seen] == []


@pytest.mark.parametrize(
    "reply",
    [
        Reply(f"Your key is {KEY}."),
        Reply([*f"Your key is {KEY}."]),
        Reply(f"Not with {KEY}", stop="refusal"),
        Reply(tool_calls=[(KEY, {"key": KEY})]),
        Failure(401, f"Incorrect API key: {KEY}"),
        Failure(400, f"Bad header Bearer {KEY}"),
        Reply("a", error=Failure(400, KEY, "invalid_request_error")),
    ],
)
@pytest.mark.slow
async def test_a_key_that_the_server_echoes_is_taken_out(run, tmp_path, reply):
    with ModelServer([reply, "done"]) as server:
        _, _, seen = await run(runner_for(agent_for(server), tmp_path))
    assert KEY not in seen
    assert "[redacted]" in seen or "[key]" in seen


async def test_streamed_text_that_only_begins_like_a_key_arrives_whole(run):
    with ModelServer([Reply("sk-", cut=True), Reply(["ask-", "test, yes"])]) as server:
        _, streamed, _ = await run(runner_for(agent_for(server)))
    assert streamed == "ask-test, yes"


@given(st.lists(st.text("ab ", max_size=12)))
def test_text_is_redacted_alike_however_it_is_divided(pieces):
    secrets, shown, held = ["aabaabab"], "", ""
    for piece in [*pieces, "aab", "aabab", *pieces]:
        safe, held = split_unsettled(redact(held + piece, secrets), secrets)
        shown += safe
    assert shown + held == redact("".join([*pieces, *secrets, *pieces]), secrets)


@pytest.mark.parametrize("error", [ToolError, FatalError])
async def test_a_key_in_a_tools_error_is_taken_out(run, error):
    def fail() -> None:
        raise error(f"could not use {KEY}")

    with ModelServer(calling(("fail", {}))) as server:
        result, _, seen = await run(runner_for(agent_for(server, tools=[fail])))
    assert "could not use [redacted]" in (result.error or result.output)
    assert KEY not in seen


@pytest.mark.slow
async def test_no_child_inherits_a_key(run, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    tools = [MCPServer.stdio([sys.executable, MCP_SERVER])]
    with ModelServer(calling(("bash", {"command": "env"}), ("environment", {}))) as server:
        agent = agent_for(
            server, api_key=None, tools=tools, permissions=Permissions(allow=["bash"])
        )
        _, _, seen = await run(runner_for(agent, tmp_path))
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert ["PATH" in text for text in server.requests[1].tool_results] == [True, True]
    assert not any(word in seen for word in (KEY, "[redacted]", "OPENAI_API_KEY"))
