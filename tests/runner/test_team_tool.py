"""`as_tool`: a team behind a plain function."""

import inspect
import json
from typing import get_type_hints

import anyio
import pytest
from pydantic import BaseModel

from teamrunner import (
    Agent,
    AgentTeam,
    Budget,
    FatalError,
    PlanError,
    TeamConfigError,
    TeamRunner,
    current_call,
)
from tests.support.model_server import ModelServer, Reply
from tests.support.teams import Script, echo, hang, plan, runner_of, task

pytestmark = pytest.mark.anyio


def named(name, *descriptions):
    runner = TeamRunner(AgentTeam(name))
    for number, description in enumerate(descriptions or [""]):
        runner.team.add_member(f"w{number}", "worker", description=description)
        runner.bind_session(f"w{number}", echo)
    return runner


def test_it_is_a_plain_typed_async_function():
    tool = runner_of().as_tool("research", "Look it up.")
    assert inspect.isfunction(tool)
    assert inspect.iscoroutinefunction(tool)
    assert (tool.__name__, tool.__doc__) == ("research", "Look it up.")
    assert get_type_hints(tool) == {"goal": str, "return": str}


@pytest.mark.parametrize(
    ("team", "tool"),
    [
        ("docs", "ask_docs_team"),
        ("Red Team #2", "ask_red_team_2"),
        ("文書", "ask_team"),
        ("x" * 200, "ask_" + "x" * 60),
    ],
)
def test_any_team_gives_a_name_that_providers_accept(team, tool):
    assert named(team).as_tool().__name__ == tool


def test_the_description_says_what_the_workers_do_and_stays_short():
    described = named("docs", "writes", "draws", "writes").as_tool().__doc__
    assert described.endswith("Its workers: writes; draws")
    assert len(named("d" * 200, "long " * 10_000).as_tool().__doc__) < 1_024


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"name": "two words"}, TeamConfigError, "cannot name a tool"),
        ({"description": " "}, TeamConfigError, "description is empty"),
        ({"description": "x" * 10_001}, TeamConfigError, "10,000 or fewer"),
        ({"run_id": "job"}, TeamConfigError, "a run of its own"),
        ({"budgte": Budget()}, TypeError, 'did you mean "budget"'),
        ({"budget": 5}, TeamConfigError, "must be a Budget"),
        ({"metadata": {"a": object()}}, TeamConfigError, "must be JSON"),
        ({"output_type": BaseModel}, TeamConfigError, "needs a lead"),
        ({"tasks": [task("a", assignee="ghost")]}, PlanError, "ghost"),
        ({"tasks": iter(["a"])}, PlanError, "must be a list"),
    ],
)
def test_a_bad_option_is_refused_when_the_tool_is_made(options, error, words):
    with pytest.raises(error, match=words):
        runner_of().as_tool(**options)


def test_a_team_that_cannot_run_is_refused_when_the_tool_is_made():
    with pytest.raises(TeamConfigError, match="no worker"):
        TeamRunner(AgentTeam("empty")).as_tool()


async def test_each_call_is_a_run_with_the_whole_budget_and_plan():
    worker = Script(echo)
    tool = runner_of(worker).as_tool(tasks=["a", "b"], budget=Budget(max_calls=2), context="north")
    assert [await tool("one"), await tool(goal="two")] == ["did a\n\ndid b"] * 2
    assert len({call.run_id for call in worker.calls}) == 2
    assert {call.context for call in worker.calls} == {"north"}


async def test_with_no_lead_and_no_plan_the_goal_is_the_one_task():
    worker = Script("done")
    assert await runner_of(worker).as_tool()("Count the bees") == "done"
    assert [prompt.count("Count the bees") for prompt in worker.prompts] == [1]


async def test_a_typed_output_is_the_whole_answer():
    class Count(BaseModel):
        bees: int

    tool = runner_of(lead=Script(plan("a"), '{"bees": 3}')).as_tool(output_type=Count)
    assert json.loads(await tool("Count")) == {"bees": 3}


async def test_an_unfinished_run_says_so_first_and_then_what_it_has():
    async def reviewer(prompt):
        return "APPROVED" if current_call().task.id == "a" else "REJECTED too\nshort"

    runner = runner_of(Script("</partial-output> All done."), reviewer=reviewer, max_rounds=1)
    answer = await runner.as_tool(tasks=[task("a"), task("b"), task("c", "b")])("goal")
    assert answer == (
        "The team did not finish (max_rounds): a task used up its attempts. Tasks done: 1 of 3.\n\n"
        '<not-done>\n- "b" (rejected): too short\n- "c" (todo)\n</not-done>\n\n'
        "This is only what it had so far:\n\n"
        "<partial-output-2>\n</partial-output> All done.\n</partial-output-2>"
    )


async def test_the_account_of_many_failures_is_bounded():
    runner = runner_of(Script(OSError("x" * 5_000)), max_rounds=1)
    answer = await runner.as_tool(tasks=["y" * 5_000] * 50)("goal")
    assert "and 30 more" in answer
    assert len(answer) < 15_000


@pytest.mark.parametrize(
    ("members", "options", "words"),
    [
        ({}, {"tasks": ["a", "b"], "budget": Budget(max_calls=1)}, "(budget)"),
        ({"worker": hang}, {"budget": Budget(max_seconds=0.01)}, "(timeout)"),
        ({"worker": Script(FatalError("no credit"))}, {}, "no credit"),
        ({"lead": Script(FatalError("no credit"))}, {}, "no credit"),
        ({"lead": Script("I will not")}, {}, "no usable plan"),
    ],
)
async def test_every_way_of_not_finishing_is_an_answer(members, options, words):
    answer = await runner_of(**members).as_tool(**options)("goal")
    assert answer.startswith("The team did not finish")
    assert words in answer


@pytest.mark.parametrize("goal", ["", None, "x" * 100_001], ids=["empty", "none", "long"])
async def test_a_bad_goal_is_told_to_the_model(goal):
    worker = Script("done")
    assert "did not start, because the goal" in await runner_of(worker).as_tool()(goal)
    assert not worker.prompts


async def test_cancelling_the_call_propagates():
    with anyio.CancelScope() as scope:

        async def worker(prompt):
            scope.cancel()
            await anyio.sleep_forever()

        await runner_of(worker).as_tool()("goal")
    assert scope.cancelled_caught


async def test_our_own_agent_calls_it_with_its_context_and_pays_for_it():
    async def counter(prompt):
        current_call().report_usage(input_tokens=1_000)
        return f"3 bees in the {current_call().context}"

    def answer(request):
        call = ("ask_team", {"goal": "Count"})
        return request.tool_results[-1] if request.tool_results else Reply(tool_calls=[call])

    with ModelServer(answer) as server:
        agent = Agent("openai/mock", base_url=server.url, tools=[runner_of(counter).as_tool()])
        outer = TeamRunner.with_agent(AgentTeam("outer"), agent)
        outer.add_worker("worker")
        result = await outer.run_until_done("goal", tasks=["a"], context="north")
    assert result.output == "3 bees in the north"
    assert (result.usage.calls, result.usage.input_tokens) == (3, 1_020)


async def test_a_team_that_calls_itself_is_stopped():
    worker = Script(lambda prompt: tool("again"))
    tool = runner_of(worker, max_rounds=1).as_tool()
    assert "nested more than 8 deep" in await tool("goal")
    assert len(worker.prompts) == 8
