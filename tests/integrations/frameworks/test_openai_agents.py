"""What only the OpenAI Agents SDK has."""

import pytest

from teamrunner import Price, TeamConfigError, Usage
from tests.support.frameworks import LOOK, MODEL, run
from tests.support.model_server import Reply

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def test_an_openai_agent_is_cut_off_over_chat_completions_and_shares_no_history(make, server):
    from agents import Agent, ModelSettings, OpenAIChatCompletionsModel

    sdk, server.answer = make("openai_agents"), Reply("Half a", stop="length", output_tokens=64)
    model = OpenAIChatCompletionsModel(MODEL, sdk.client)
    agent = Agent("agent", model=model, model_settings=ModelSettings(max_tokens=64))
    assert "cut off" in (await run(sdk.executor(agent))).rejected_tasks[0].error
    for option in ("session", "conversation_id"):
        with pytest.raises(TeamConfigError, match="fresh conversation"):
            sdk.executor(agent, **{option: "shared"})


@pytest.mark.parametrize(("stop", "said"), [("length", "cut off"), ("content_filter", "refused")])
async def test_an_openai_agent_hears_why_a_chat_completion_ended(make, server, stop, said):
    from agents import Agent, OpenAIChatCompletionsModel

    sdk, server.answer = make("openai_agents"), [Reply("Half a", stop=stop), "Half a"]
    executor = sdk.executor(Agent("agent", model=OpenAIChatCompletionsModel(MODEL, sdk.client)))
    assert said in (await run(executor)).rejected_tasks[0].error
    assert (await run(executor)).output == "Half a"


@pytest.mark.parametrize(("price", "cost"), [(None, None), (Price(0, 0, per_call=1), 3)])
async def test_an_openai_agent_that_runs_as_a_tool_is_counted(make, server, price, cost):
    sdk = make("openai_agents")
    server.answer = [Reply(tool_calls=[("look", {"input": "Look"})]), "seen", "done"]
    agent = sdk.agent(sdk.agent().as_tool("look", "Look around."))
    assert (await run(sdk.executor(agent, price=price))).usage == Usage(30, 15, 0, 3, cost)


async def test_an_openai_agent_takes_options(make, server):
    sdk = make("openai_agents")
    server.answer = LOOK
    agent = sdk.agent(sdk.context_tool())
    tenant = type("Tenant", (), {"name": "its own"})
    result = await run(sdk.executor(agent, max_turns=2, context=tenant), context="the run's")
    assert "MaxTurnsExceeded" in result.rejected_tasks[0].error
    assert (result.usage.calls, server.requests[-1].tool_results) == (2, ["its own"])
    with pytest.raises(TeamConfigError, match="AgentHooks"):
        sdk.executor(agent, hooks=None)


async def test_an_openai_agent_with_no_key_ends_the_run(make, monkeypatch):
    from agents import Agent

    executor = make("openai_agents").executor(Agent("agent", model=MODEL))
    monkeypatch.delenv("OPENAI_API_KEY")
    result = await run(executor)
    assert (result.stop_reason, result.rounds) == ("error", 0)
    assert "OPENAI_API_KEY" in result.error
