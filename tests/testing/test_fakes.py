"""Scripted executors and models, and a call with no run."""

import anyio.to_thread
import pytest
from pydantic import BaseModel

from teamrunner import (
    Agent,
    AgentDefinition,
    Budget,
    FatalError,
    LLMResponse,
    Message,
    TeamConfigError,
    TeamRole,
    TeamTask,
    Usage,
    Verdict,
    current_call,
)
from teamrunner.testing import ScriptedExecutor, ScriptedModel, fake_call, tool_call
from tests.support.agent_runs import run_tasks, runner_for
from tests.support.teams import echo, runner_of

pytestmark = pytest.mark.anyio


class Count(BaseModel):
    n: int


async def test_each_task_of_each_run_goes_through_the_script_from_its_start():
    worker = ScriptedExecutor(TimeoutError, "draft", "final", tasks={"task-2": ["odd", echo]})
    reviewer = ScriptedExecutor(Verdict(False, "More"), Verdict(True))
    runner = runner_of({"a": worker, "b": worker}, reviewer=reviewer, concurrency=2)
    for _ in range(2):
        result, _ = await run_tasks(runner, "x", "y", "z")
        assert [task.result for task in result.done_tasks] == ["final", "did y", "final"]
        assert [task.attempts for task in result.done_tasks] == [3, 2, 3]
    assert sum("More" in prompt for prompt in worker.prompts) == 6


async def test_one_model_plays_every_role_and_calls_tools_within_a_cost_cap():
    model = ScriptedModel(
        [tool_call("echo", prompt="1"), tool_call("echo", prompt="2")],
        lambda request: " and ".join(turn.text for turn in request.messages[2:]),
        lead=[{"tasks": ["it"]}, Count(n=2)],
        reviewer=Verdict(True),
    )
    runner = runner_for(Agent(model, tools=[echo]))
    runner.add_lead("lead"), runner.add_reviewer("reviewer")
    result = await runner.run_until_done("Goal", output_type=Count, budget=Budget(max_cost_usd=1))
    assert (result.done_tasks[0].result, result.parsed(Count).n) == ("did it and did it", 2)
    assert result.usage == Usage(calls=6)
    assert len({call.id for call in model.requests[2].messages[1].tool_calls}) == 2


async def test_a_whole_response_sets_usage_and_is_streamed():
    model = ScriptedModel(LLMResponse(Message("assistant", "Hi"), Usage(3, 4)))
    result, events = await run_tasks(runner_for(Agent(model)))
    assert result.usage.total_tokens == 7
    assert [event.text for event in events if event.type == "text_delta"] == ["Hi"]


@pytest.mark.parametrize(
    ("worker", "words"),
    [
        (ScriptedExecutor(tasks={"other": "A"}), 'no reply for "worker" on "task-1"'),
        (ScriptedExecutor(lambda prompt: None), "a reply must be text"),
    ],
)
async def test_a_hole_in_the_script_ends_the_run(worker, words):
    result, _ = await run_tasks(runner_of(worker))
    assert (result.stop_reason, result.rounds) == ("error", 0)
    assert words in result.error


@pytest.mark.parametrize(
    "make",
    [
        ScriptedExecutor,
        lambda: ScriptedExecutor(["a", "b"]),
        lambda: ScriptedExecutor(tool_call("echo")),
        lambda: ScriptedExecutor({"a": object()}),
        lambda: ScriptedExecutor("a", tasks=["b"]),
        lambda: ScriptedModel("a", lead=[]),
        lambda: ScriptedModel(3),
        lambda: tool_call(echo),
        lambda: tool_call("echo", prompt=object()),
        lambda: fake_call(role="boss").__enter__(),
        lambda: fake_call("A task", role="lead").__enter__(),
        lambda: fake_call(attempt=0).__enter__(),
        lambda: fake_call(3).__enter__(),
        lambda: fake_call(workspace=3).__enter__(),
    ],
)
def test_a_mistake_is_refused_where_it_is_written(make):
    with pytest.raises(TeamConfigError):
        make()


async def test_a_fake_call_serves_a_tool_alone_in_any_thread(tmp_path):
    def charge():
        call = current_call()
        call.report_usage(input_tokens=2, cost_usd=0.5)
        return call.context, call.task.description, call.attempt, call.workspace, len(call.key)

    with fake_call("Bill", context="acme", attempt=2, workspace=str(tmp_path)) as call:
        assert charge() == ("acme", "Bill", 2, tmp_path, 32)
        await anyio.to_thread.run_sync(charge)
    assert call.usage == Usage(input_tokens=4, cost_usd=1.0)
    with pytest.raises(LookupError):
        current_call()


def test_fake_calls_nest_and_take_any_role():
    with fake_call(TeamTask("t", "Judge", result="R"), role="reviewer") as outer:
        with fake_call(role=TeamRole.LEAD):
            assert (current_call().member_id, current_call().task) == ("lead", None)
        assert current_call() is outer
    assert (outer.role, outer.task.result) == (TeamRole.REVIEWER, "R")


async def test_a_session_in_a_fake_call_is_held_to_its_schema_and_counted():
    model, schema = ScriptedModel({"n": 1}), Count.model_json_schema()
    session = Agent(model).session_for_agent(None, AgentDefinition("a", prompt="A."))
    with fake_call(output_schema=schema) as call:
        assert await session.execute("Count") == '{"n":1}'
    assert (model.requests[0].output_schema, call.usage.calls) == (schema, 1)


@pytest.mark.anyio
async def test_a_fake_call_answers_in_turn_and_keeps_questions_and_notes():
    with fake_call(answers=["blue", Verdict(True)]) as call:
        assert await current_call().ask("Which colour?") == "blue"
        await current_call().tell("It is blue.", "task-2")
        with pytest.raises(FatalError, match=r'no answer to "Which size\?"; put text next'):
            await current_call().ask("Which size?")
    assert [question.text for question in call.questions] == ["Which colour?", "Which size?"]
    assert [(note.text, note.for_task) for note in call.notes] == [("It is blue.", "task-2")]
    with pytest.raises(TeamConfigError, match="answers must be a list"), fake_call(answers="blue"):
        pass
