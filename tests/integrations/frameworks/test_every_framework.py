"""What holds in each framework, with its real package and the mock model server."""

import asyncio
import json
import subprocess
import sys
import threading
from dataclasses import dataclass

import anyio
import pytest
from pydantic import BaseModel

from teamrunner import (
    Agent,
    AgentTeam,
    Attachment,
    Budget,
    FatalError,
    Price,
    SQLiteStore,
    TeamConfigError,
    TeamRunner,
    Usage,
    current_call,
)
from teamrunner.llm.prices import Terms, Tokens, listed_tariff
from tests.store.recording import stored_runner
from tests.support.frameworks import MODEL, look
from tests.support.model_server import Failure, Raw, Reply
from tests.support.obliging_model import TEXT, oblige
from tests.support.teams import Script, runner_of

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

LOOK = Reply(tool_calls=[("look", {})], input_tokens=100, output_tokens=20)


@dataclass
class Tenant:
    name: str


class Hive(BaseModel):
    bees: int
    name: str


def listed_cost(*tokens):
    return pytest.approx(listed_tariff("openai", "", MODEL).cost(Tokens(*tokens)))


def relaying(tool, goal):
    """A model that calls the tool and then repeats its answer."""

    def answer(request):
        if request.tool_results:
            return request.tool_results[-1]
        return Reply(tool_calls=[(tool, {"goal": goal})]) if request.tools else oblige(request)

    return answer


async def run(executor, *, max_rounds=3, tasks=("a",), **options):
    runner = runner_of(executor, concurrency=len(tasks), max_rounds=max_rounds)
    return await runner.run_until_done("goal", tasks=tasks, **options)


async def test_their_agent_sees_the_teams_tool_and_gets_its_work(framework, server):
    team = TeamRunner.with_agent(AgentTeam("docs"), Agent(f"openai/{MODEL}"))
    team.add_lead("lead"), team.add_worker("worker"), team.add_reviewer("reviewer")
    description = "Have it written.\n\nUse it for {long} texts."
    server.answer = relaying("write-it", "Write on bees")

    agent = framework.agent(team.as_tool("write-it", description))
    assert await framework.ask(agent, "Hello") == TEXT

    (shown,) = (tool.get("function", tool) for tool in server.requests[0].body["tools"])
    assert (shown["name"], shown["description"]) == ("write-it", description)
    assert shown["parameters"]["required"] == list(shown["parameters"]["properties"]) == ["goal"]
    goal = shown["parameters"]["properties"]["goal"]
    assert (goal["type"], goal["description"][:13]) == ("string", "What the team")
    assert sum("Write on bees" in request.prompt for request in server.requests) == 3


@pytest.mark.parametrize(("goal", "why"), [("Write", "out of ink"), (" ", "the goal is empty")])
async def test_their_agent_hears_that_the_team_did_not_finish(framework, server, goal, why):
    tool = runner_of(Script(OSError("out of ink"))).as_tool()
    server.answer = relaying("ask_team", goal)
    answer = await framework.ask(framework.agent(tool), "Hello")
    assert answer.startswith("The team did not finish")
    assert why in answer


async def test_cancelling_their_agent_stops_the_team(framework, server):
    working, stopped = anyio.Event(), anyio.Event()

    async def worker(prompt):
        working.set()
        try:
            await anyio.sleep_forever()
        finally:
            stopped.set()

    server.answer = relaying("ask_team", "Write")
    agent = framework.agent(runner_of(worker).as_tool())
    asking = asyncio.create_task(framework.ask(agent, "Hello"))
    await working.wait()
    asking.cancel()
    with pytest.raises(asyncio.CancelledError):
        await asking
    await stopped.wait()
    assert len(server.requests) == 1


async def test_their_agents_lead_work_and_review(framework, server):
    server.answer = oblige
    member = framework.executor(framework.agent())
    result = await runner_of(member, lead=member, reviewer=member).run_until_done("Write")
    assert (result.success, result.output) == (True, TEXT)
    assert [usage.calls for usage in result.usage_by_member.values()] == [1, 1, 1]
    assert [len(request.turns) for request in server.requests] == [1, 1, 1]


async def test_it_answers_outside_a_run(framework, server):
    assert await framework.executor(framework.agent()).execute("Hello") == "ok"
    assert server.requests[0].prompt == "Hello"


async def test_each_model_call_is_counted_at_its_listed_price(framework, server):
    server.answer = [LOOK, Reply("done", input_tokens=2_000, output_tokens=7, cached_tokens=1_024)]
    result = await run(framework.executor(framework.agent(look)))
    assert result.output == "done"
    assert result.usage == Usage(2_100, 27, 1_024, 2, listed_cost(2_100, 27, 1_024))
    assert result.usage.cost_usd > 0


async def test_a_reply_in_a_dearer_tier_costs_that_tiers_price(framework, server):
    server.answer = Reply("done", service_tier="priority")
    result = await run(framework.executor(framework.agent()))
    priority = listed_tariff("openai", "", MODEL).under(Terms("priority")).cost(Tokens(10, 5))
    assert result.usage.cost_usd == pytest.approx(priority) != listed_cost(10, 5)


@pytest.mark.parametrize(("price", "cost"), [(None, None), (Price(1e6, 2e6, per_call=3), 166)])
async def test_a_model_that_is_not_listed_costs_the_price_given(framework, server, price, cost):
    server.answer = [LOOK, "done"]
    result = await run(framework.executor(framework.agent(look, model="our-own"), price=price))
    assert result.usage == Usage(110, 25, 0, 2, cost)


async def test_a_reply_that_nobody_counted_is_not_taken_for_free(framework, server):
    server.answer = Reply("done", usage=False)
    result = await run(framework.executor(framework.agent()))
    assert (result.output, result.usage) == ("done", Usage(calls=1, cost_usd=None))


@pytest.mark.parametrize(
    ("stop", "output_type"), [("length", None), ("refusal", None), ("length", Hive)]
)
async def test_an_unfinished_reply_is_paid_for_and_is_no_result(
    framework, server, stop, output_type
):
    server.answer = Reply('{"name": "B', stop=stop)
    executor = framework.executor(framework.agent(output_type=output_type))
    result = await run(executor, max_rounds=1)
    assert (result.stop_reason, result.output) == ("max_rounds", "")
    calls = len(server.requests)
    assert result.usage == Usage(
        10 * calls, 5 * calls, 0, calls, listed_cost(10 * calls, 5 * calls)
    )


async def test_a_key_that_an_error_quotes_reaches_no_event(framework, server):
    server.answer, events = Failure(400, "Not for a-key-for-the-mock"), []
    result = await run(framework.executor(framework.agent()), on_event=events.append, max_rounds=1)
    assert "Not for [redacted]" in result.rejected_tasks[0].error
    assert "a-key-for-the-mock" not in json.dumps([event.to_json() for event in events])


async def test_a_failed_attempt_is_counted_and_tried_again(framework, server):
    server.answer = [LOOK, Failure(400), Failure(422), "done"]
    result = await run(framework.executor(framework.agent(look)))
    assert (result.output, result.rounds) == ("done", 3)
    assert [each.usage.input_tokens for each in result.done_tasks[0].history] == [100, 0, 10]
    assert result.usage.cost_usd == listed_cost(110, 25)


@pytest.mark.parametrize(
    "failure",
    [Failure(503), Failure(500), Failure(429), Raw(status=None)],
    ids=["503", "500", "429", "hung up"],
)
async def test_an_outage_uses_no_attempt_and_the_run_can_be_resumed(
    framework, server, failure, tmp_path
):
    server.answer = failure
    executor = framework.executor(framework.agent())
    runner = stored_runner(SQLiteStore(tmp_path / "runs.db"), executor, max_rounds=1)
    result = await runner.run_until_done("goal", tasks=["a"], run_id="job")
    assert (result.stop_reason, result.rounds) == ("error", 0)
    assert "down, overloaded or out of reach" in result.error
    server.answer = "done"
    assert (await runner.resume("job")).output == "done"


@pytest.mark.parametrize(("status", "ending"), [(500, "max_rounds"), (429, "error")])
async def test_a_server_error_among_replies_fails_only_its_attempt(
    framework, server, status, ending
):
    server.answer = lambda request: Failure(status) if request.tool_results else LOOK
    result = await run(framework.executor(framework.agent(look)), max_rounds=1)
    assert result.stop_reason == ending


@pytest.mark.parametrize(
    ("model", "reply"),
    [("our-own", LOOK), ("our-own", "done"), (MODEL, Reply("done", usage=False))],
    ids=["a step", "an answer", "no usage"],
)
async def test_a_cap_on_cost_allows_no_second_call_of_unknown_cost(framework, server, model, reply):
    agent, budget = framework.agent(look, model=model), Budget(max_cost_usd=1, max_calls=3)
    server.answer = reply
    result = await run(framework.executor(agent), budget=budget)
    assert (result.stop_reason, result.rounds, len(server.requests)) == ("error", 0, 1)
    assert "price=Price(" in result.error
    server.answer = "done"
    assert (await run(framework.executor(agent, price=Price(1, 1)), budget=budget)).success


async def test_a_short_outage_is_waited_out_and_what_it_cost_is_counted(framework, server):
    server.answer = [LOOK, Failure(503), Failure(429), "done"]
    result = await run(framework.executor(framework.agent(look)), max_rounds=1)
    assert (result.output, result.usage) == ("done", Usage(110, 25, 0, 2, listed_cost(110, 25)))


async def test_cancelling_hangs_up_and_keeps_the_usage_so_far(framework, server):
    server.answer = [LOOK, Reply(hold=threading.Event())]
    runner = runner_of(framework.executor(framework.agent(look)))
    before = asyncio.all_tasks()
    async with runner.stream("goal", tasks=["a"]) as running:
        await server.until(lambda: len(server.requests) == 2, seconds=60)
    assert running.result.stop_reason == "cancelled"
    assert running.result.usage == Usage(100, 20, 0, 1, listed_cost(100, 20))
    await server.until(lambda: server.in_flight == 0)
    await server.until(lambda: asyncio.all_tasks() <= before)


async def test_a_cancelled_tool_may_await_while_it_cleans_up(framework, server):
    working, tidied = anyio.Event(), anyio.Event()

    async def look() -> str:
        """Wait."""
        working.set()
        try:
            await asyncio.Future()
        finally:
            for _ in range(50):
                await asyncio.sleep(0)
            tidied.set()

    server.answer = LOOK
    runner = runner_of(framework.executor(framework.agent(look)))
    async with runner.stream("goal", tasks=["a"]) as running:
        await working.wait()
    # The OpenAI Agents SDK does not wait for the tools that it cancels.
    with anyio.fail_after(60):
        await tidied.wait()
    assert running.result.usage.input_tokens == 100


async def test_runs_at_once_keep_their_own_context_and_usage(framework, server):
    server.answer = lambda request: request.tool_results[-1] if request.tool_results else LOOK
    executor = framework.executor(framework.agent(framework.context_tool()))
    names = ["north", "south", "east"]
    results = await asyncio.gather(
        *(run(executor, tasks=["a", "b"], context=Tenant(name)) for name in names)
    )
    assert [result.output.split() for result in results] == [[name, name] for name in names]
    assert {(result.usage.calls, result.usage.input_tokens) for result in results} == {(4, 220)}


async def test_structured_output_becomes_json(framework, server):
    server.answer = '{"name": "Bär",   "bees": 3}'
    result = await run(framework.executor(framework.agent(output_type=Hive)))
    assert result.output == '{"bees":3,"name":"Bär"}'


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        (Failure(401, "Wrong key: a-key-for-the-mock", code="invalid_api_key"), "its API key"),
        (Failure(429, type="insufficient_quota", code="insufficient_quota"), "out of credit"),
        (Failure(404, code="model_not_found"), "check its name"),
    ],
    ids=["key", "credit", "model"],
)
async def test_what_no_retry_can_fix_ends_the_run(framework, server, failure, advice):
    server.answer, events = failure, []
    result = await run(framework.executor(framework.agent()), on_event=events.append)
    assert (result.stop_reason, result.rounds, len(server.requests)) == ("error", 0, 1)
    assert advice in result.error
    assert "a-key-for-the-mock" not in json.dumps([event.to_json() for event in events])


async def test_a_fatal_error_in_their_tool_ends_the_run(framework, server):
    async def look() -> str:
        """Fail."""
        raise FatalError(f"no database for {current_call().task.id}")

    server.answer = LOOK
    result = await run(framework.executor(framework.agent(look)))
    assert (result.error, result.rounds) == ('"worker": no database for task-1', 0)


async def test_a_404_in_their_tool_fails_only_the_attempt(framework, server):
    async def look() -> str:
        """Fetch a file."""
        await framework.client.post("/files", cast_to=object, body={"model": "none"})

    server.answer = [LOOK, Failure(404), "done"]
    result = await run(framework.executor(framework.agent(look)))
    assert (result.output, result.rounds) == ("done", 2)


@pytest.mark.parametrize("budget", [Budget(max_calls=3), Budget(max_total_tokens=300)])
async def test_a_spent_budget_stops_their_loop(framework, server, budget):
    server.answer = LOOK
    result = await run(framework.executor(framework.agent(look)), budget=budget)
    assert (result.stop_reason, result.rounds) == ("budget", 0)
    assert result.usage.calls == len(server.requests) == 3


async def test_a_pause_for_a_person_is_no_result(framework, server):
    server.answer = Reply("Let me look.", tool_calls=LOOK.tool_calls)
    result = await run(framework.executor(framework.agent(framework.gated(look))), max_rounds=1)
    assert not result.success
    assert "which a team cannot" in result.rejected_tasks[0].error


async def test_a_team_behind_a_members_tool_is_counted_once(framework, server):
    inner = runner_of(framework.executor(framework.agent()))
    server.answer = relaying("ask_team", "Write")
    result = await run(framework.executor(framework.agent(inner.as_tool())))
    assert (result.output, len(server.requests)) == (TEXT, 3)
    assert result.usage == Usage(30, 15, 0, 3, listed_cost(30, 15))


async def test_mistakes_are_refused_when_the_executor_is_made(framework):
    with pytest.raises(TeamConfigError, match=r"runnable|must be an? \w+\.Agent"):
        framework.executor(Agent(f"openai/{MODEL}"))
    with pytest.raises(TeamConfigError, match="price must be Price"):
        framework.executor(framework.agent(), price=0.4)
    with pytest.raises(TypeError, match="prize"):
        framework.executor(framework.agent(), prize=Price(1, 1))


WITHOUT_THE_EXTRAS = """
import importlib, sys, types
# As a project's own agents.py, or a folder of definitions, would be.
sys.modules.update(langchain_core=None, pydantic_ai=None, agents=types.ModuleType("agents"))
sys.modules.update(openai=types.ModuleType("openai"))
for name in ("langgraph", "pydantic_ai", "openai_agents"):
    try:
        importlib.import_module(f"teamrunner.integrations.{name}")
    except ImportError as error:
        print(str(error).split()[-1].partition(">=")[0].strip('"'))
"""


def test_a_missing_or_hidden_extra_names_its_command():
    said = subprocess.check_output([sys.executable, "-c", WITHOUT_THE_EXTRAS], text=True)
    assert said.split() == ["langchain-core", "pydantic-ai-slim", "openai-agents"]


async def test_their_agent_gets_the_runs_attachments(framework, server):
    image = Attachment(b"\x89PNG\r\n\x1a\npixels", "image/png")
    files = [image, Attachment(b"%PDF-1", "application/pdf"), Attachment(b"Notes", "text/plain")]
    assert (await run(framework.executor(framework.agent()), attachments=files)).success
    assert server.requests[0].attachments == [(each.media_type, each.data) for each in files[:2]]
    assert "<file>\nNotes\n</file>" in server.requests[0].prompt
