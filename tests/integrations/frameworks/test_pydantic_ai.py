"""What only Pydantic AI has."""

import pytest

from teamrunner import TeamConfigError
from tests.support.frameworks import LOOK, run
from tests.support.model_server import Failure

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def test_pydantic_ais_output_from_a_call_that_was_cut_is_no_result(make):
    from pydantic_ai import Agent, ModelResponse, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    def cut(messages, info):
        call = ToolCallPart(info.output_tools[0].name, {"response": ["mix"]})
        return ModelResponse([call], finish_reason="length")

    executor = make("pydantic_ai").executor(Agent(FunctionModel(cut), output_type=list[str]))
    assert "cut off" in (await run(executor)).rejected_tasks[0].error


async def test_pydantic_ai_takes_options_and_counts_an_agent_that_shares_its_usage(make, server):
    from pydantic_ai import RunContext

    ai = make("pydantic_ai")

    async def look(context: RunContext[str]) -> str:
        return (await ai.agent().run(context.deps, usage=context.usage)).output

    server.answer = [LOOK, "seen", "done"]
    executor = ai.executor(ai.agent(look), deps="its own", model_settings={"max_tokens": 77})
    result = await run(executor, context="the run's")
    assert (result.usage.calls, result.usage.input_tokens) == (3, 30)
    assert (server.requests[0].cap, server.requests[1].prompt) == (77, "its own")
    with pytest.raises(TeamConfigError, match="leave out usage="):
        ai.executor(ai.agent(), usage=None)


async def test_a_pydantic_ai_agent_with_no_model_ends_the_run(make):
    from pydantic_ai import Agent

    result = await run(make("pydantic_ai").executor(Agent()))
    assert (result.stop_reason, result.rounds) == ("error", 0)
    assert "`model` must" in result.error


@pytest.mark.parametrize(("second", "stop"), [(401, "error"), (400, "max_rounds"), (500, "done")])
async def test_a_bad_key_ends_the_run_only_if_no_fallback_may_recover(make, server, second, stop):
    from pydantic_ai.models.fallback import FallbackModel

    ai = make("pydantic_ai")
    server.answer = [Failure(401), Failure(second), "done"]
    model = FallbackModel(ai.agent().model, ai.agent(model="gpt-5.4").model)
    assert (await run(ai.executor(ai.agent(), model=model))).stop_reason == stop
