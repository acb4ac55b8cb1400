"""A recorded run is a free, repeatable test."""

import json
import random
import re
import threading

import anyio
import pytest
from anyio.lowlevel import checkpoint

from teamrunner import (
    Agent,
    AgentDefinition,
    AgentTeam,
    AutoTeamBuilder,
    Budget,
    ContextOverflowError,
    FatalError,
    LLMError,
    LLMRequest,
    LLMResponse,
    Message,
    PlanError,
    Price,
    TeamConfig,
    TeamRunner,
    Usage,
    Verdict,
    current_call,
    llm_client,
)
from teamrunner.core.errors import UnfinishedError
from teamrunner.testing import ScriptedExecutor, ScriptedModel, record, replay, tool_call
from tests.support.agent_runs import APPROVAL, REJECTION, agent_for, run_tasks, runner_for
from tests.support.model_calls import KEY
from tests.support.model_server import Failure, ModelServer, Reply
from tests.support.obliging_model import purpose
from tests.support.teams import echo, plan, runner_of, task
from tests.testing.both_ways import both_ways, unreachable

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def busy_model(request):
    """Sixteen tasks that each use a tool. Every third is rejected once, and the last always."""
    number = re.search(r"<task>\nPart (\d+)", request.prompt)
    pace = {"delay": random.random() / 100, "input_tokens": random.randrange(10, 999)}
    if purpose(request) == "plan":
        parts = [task(f"t{n}", *["t0"][: n > 11], description=f"Part {n}") for n in range(16)]
        return Reply(plan(*parts), **pace)
    n = int(number[1])
    if purpose(request) == "review":
        bad = n == 15 or (n % 3 == 0 and "<result>\nfixed" not in request.prompt)
        return Reply(REJECTION if bad else APPROVAL, **pace)
    if not request.tool_results:
        return Reply(tool_calls=[("look_up", {"part": n}), ("look_up", {"part": -n})], **pace)
    state = "fixed" if "<feedback>" in request.prompt else "drafted"
    return Reply(f"{state} {request.tool_results} in request {request.number}", **pace)


def busy_team(url, key, schedule, seed, finished):
    dice = random.Random(seed)

    async def dawdle():
        for _ in range(dice.choice([0, 1, 5, 30])):
            await checkpoint()

    async def look_up(part: int) -> str:
        """Look a part up."""
        await dawdle()
        finished.append((current_call().task.id, part))
        return f"facts on {part}"

    async def is_sound(task, workspace):
        await dawdle()
        return Verdict(True)

    agent = Agent("openai/mock", base_url=url, api_key=key, tools=[look_up], price=Price(1.1, 7.3))
    team = AgentTeam("busy", TeamConfig(schedule=schedule))
    runner = TeamRunner.with_agent(team, agent, None, checks=[is_sound])
    runner.add_lead("lead")
    for _ in range(8):
        runner.add_worker("worker")
    runner.add_reviewer("reviewer")
    return runner


@pytest.mark.slow
@pytest.mark.parametrize(
    ("anyio_backend", "schedule", "times"), [("asyncio", "pipelined", 15), ("trio", "rounds", 5)]
)
async def test_eight_workers_replay_to_the_same_result_under_any_timing(tape, schedule, times):
    with ModelServer(busy_model) as server, record(tape):
        runner = busy_team(server.url, KEY, schedule, 0, [])
        recorded = await runner.run_until_done("Write it all", run_id="r")
    assert [task.attempts for task in recorded.done_tasks] == [2, 1, 1] * 5
    assert [task.attempts for task in recorded.rejected_tasks] == [3]
    assert sum(usage.calls > 0 for usage in recorded.usage_by_member.values()) == 10

    orders = set()
    for seed in range(1, times + 1):
        with replay(tape):
            runner = busy_team(server.url, None, schedule, seed, finished := [])
            assert await runner.run_until_done("Write it all", run_id="r") == recorded
        orders.add(tuple(finished))
    assert len(orders) == times


@pytest.mark.slow
@on_asyncio
@pytest.mark.parametrize("budget", [Budget(max_calls=30), Budget(max_total_tokens=25_000)])
async def test_a_budget_runs_out_where_it_did(tape, budget):
    with ModelServer(busy_model) as server, record(tape):
        runner = busy_team(server.url, KEY, "pipelined", 0, [])
        recorded = await runner.run_until_done("Write it all", run_id="r", budget=budget)
    assert recorded.stop_reason == "budget"
    with replay(tape):
        runner = busy_team(server.url, None, "pipelined", 1, [])
        assert await runner.run_until_done("Write it all", run_id="r", budget=budget) == recorded


async def test_a_hosted_model_replays_with_no_key_and_streams_its_text(tape):
    with ModelServer(["Hel", "lo"]) as server, record(tape):
        await run_tasks(runner_for(agent_for(server, "anthropic/claude-opus-5-5")))
    with replay(tape):
        async with Agent("anthropic/claude-opus-5-5") as agent:
            result, events = await run_tasks(runner_for(agent), budget=Budget(max_cost_usd=1))
    assert [event.text for event in events if event.type == "text_delta"] == ["Hel"]
    assert result.usage.cost_usd > 0


async def test_a_users_executor_is_played_with_its_usage_and_is_not_run(tape):
    async def worker(prompt):
        current_call().report_usage(input_tokens=7, cost_usd=0.25)
        return await inner.execute("Help")

    model = ScriptedModel(tool_call("missing"), "Helped \ud800 é")
    inner = Agent(model, tools=[echo]).session_for_agent(None, AgentDefinition("a", prompt="A."))
    reviewer = ScriptedExecutor("Hmm", "REJECTED: again", "APPROVED")
    result = await both_ways(
        tape, runner_of(worker, reviewer=reviewer), runner_of(unreachable, reviewer=unreachable)
    )
    assert (result.output, result.rounds, result.usage.input_tokens) == ("Helped ? é", 2, 14)
    assert result.done_tasks[0].history[0].tool_calls[0].tool == "missing"


async def test_a_live_member_runs_and_its_model_calls_are_played(tape):
    ran = []

    def runner(url):
        async def worker(prompt):
            ran.append(url)
            request = LLMRequest(messages=[Message("user", prompt)])
            client = llm_client("openai/mock", base_url=url)
            return (await client.complete(request)).message.text

        return runner_of(worker)

    with ModelServer("Said once") as server, record(tape, live_members=["worker"]):
        await run_tasks(runner(server.url))
    with replay(tape):
        result, _ = await run_tasks(runner(None))
    assert (result.output, ran) == ("Said once", [server.url, None])


@pytest.mark.slow
@on_asyncio
async def test_tools_run_again_unless_they_are_recorded(tape, tmp_path):
    searches = []

    async def search(query: str) -> str:
        """Search the web."""
        searches.append(query)
        current_call().report_usage(cost_usd=0.5)
        return f"hit {len(searches)}"

    def runner(folder):
        folder.mkdir()
        calls = [tool_call("search", query="q"), tool_call("write", path="a.txt", content="A")]
        return runner_for(Agent(ScriptedModel(calls, "Done"), tools=[search]), folder)

    with record(tape, recorded_tools=["search"]):
        await run_tasks(runner(tmp_path / "first"))
    with replay(tape):
        result, _ = await run_tasks(runner(tmp_path / "second"))
    assert (searches, result.usage.cost_usd) == (["q"], 0.5)
    assert (tmp_path / "second" / "a.txt").read_text() == "A"


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


async def nothing(prompt):
    return None


@pytest.mark.parametrize(
    "worker",
    [
        ScriptedExecutor(ValueError("long " * 1_000)),
        ScriptedExecutor(ExceptionGroup("both", [KeyError("a"), OSError()])),
        ScriptedExecutor(ExceptionGroup("both", [KeyError("a"), FatalError("no credit")])),
        ScriptedExecutor(Unprintable()),
        ScriptedExecutor(""),
        nothing,
    ],
    ids=["long", "group", "fatal", "unprintable", "empty", "not text"],
)
async def test_an_executors_failure_is_played(tape, worker):
    result = await both_ways(tape, runner_of(worker), runner_of(unreachable))
    assert not result.success


@on_asyncio
async def test_a_cancellation_that_nobody_asked_for_is_played_as_a_failure(tape):
    async def worker(prompt):
        raise anyio.get_cancelled_exc_class()

    assert (await both_ways(tape, runner_of(worker), runner_of(unreachable))).rounds == 3


@pytest.mark.slow
@on_asyncio
@pytest.mark.parametrize(
    ("answers", "calls"),
    [
        ([Reply("Ha", error=Failure(500)), "Whole"], 2),
        ([Failure(400), "Whole"], 1),
        ([Failure(401)], 0),
        ([Reply("Half", stop="length"), Reply("Whole", usage=False)], 2),
    ],
    ids=["retried", "refused", "bad key", "cut off"],
)
async def test_a_models_failure_is_played_and_billed_as_it_was(tape, answers, calls):
    with ModelServer(answers) as server:
        runners = [runner_for(agent_for(server)) for _ in range(2)]
        result = await both_ways(tape, *runners)
    assert result.usage.calls == calls
    assert len(server.requests) == len(answers)


async def test_a_conversation_that_overflowed_begins_again_as_it_did(tape):
    script = (tool_call("echo", prompt="x"), ContextOverflowError("too long"), "Notes", "Done")
    recorded, replayed = ScriptedModel(*script), ScriptedModel(LLMError("unused"))
    runners = [runner_for(Agent(model, tools=[echo])) for model in (recorded, replayed)]
    assert (await both_ways(tape, *runners)).output == "Done"
    assert replayed.requests == []


async def test_a_lead_that_gave_no_plan_raises_both_ways(tape):
    with pytest.raises(PlanError), record(tape):
        await runner_of(lead=ScriptedExecutor("No.")).run_until_done("Goal")
    with replay(tape), pytest.raises(PlanError):
        await runner_of(lead=unreachable).run_until_done("Goal")


async def test_runs_at_once_are_told_apart_whichever_starts_first(tape):
    async def outputs(worker, goals):
        async def run(goal):
            found[goal] = (await runner.run_until_done(goal, tasks=["a"])).output

        runner, found = runner_of(worker), {}
        async with anyio.create_task_group() as group:
            for goal in goals:
                group.start_soon(run, goal)
        return found

    with record(tape):
        first = await outputs(ScriptedExecutor(lambda _: current_call().run_id), "ABC")
    with replay(tape):
        assert await outputs(unreachable, "CAB") == first
    assert len(set(first.values())) == 3


@pytest.mark.parametrize("in_thread", [False, True])
async def test_tools_that_run_teams_and_call_models_at_once_get_their_own_answers(tape, in_thread):
    def runner(inner_worker, inner_model, slow):
        helper = Agent(inner_model).session_for_agent(None, AgentDefinition("a", prompt="A."))

        async def consult(topic: str) -> str:
            for _ in range(20 * (topic == slow)):
                await checkpoint()
            inner = await runner_of(inner_worker).run_until_done(topic, tasks=[topic])
            return f"{inner.output} {await helper.execute(topic)}"

        def consult_in_thread(topic: str) -> str:
            assert threading.current_thread() is not threading.main_thread()
            return anyio.run(consult, topic)

        used = consult_in_thread if in_thread else consult
        calls = [tool_call(used.__name__, topic=topic) for topic in "xy"]
        model = ScriptedModel(calls, lambda request: "|".join(m.text for m in request.messages[2:]))
        return runner_for(Agent(model, tools=[used]))

    shout = ScriptedModel(lambda request: request.messages[0].text.upper())
    replayed = runner(unreachable, ScriptedModel("unused"), slow="y")
    result = await both_ways(tape, runner(echo, shout, slow="x"), replayed)
    assert result.output == "did x X|did y Y"


async def test_a_generated_team_is_planned_and_run_from_one_recording(tape):
    async def output(model):
        built = await AutoTeamBuilder.create().llm(model).build("Write")
        return (await built.runner().run_until_done("Write", tasks=["a"])).output

    def answer(request):
        if "agents" in json.dumps(request.output_schema):
            return {"agents": [{"id": "writer", "role": "writer", "system_prompt": "Write."}]}
        return "Written"

    with record(tape):
        assert await output(ScriptedModel(answer, reviewer="APPROVED")) == "Written"
    with replay(tape):
        assert await output(ScriptedModel("unused")) == "Written"


async def test_calls_outside_a_run_are_played_too(tape):
    async def ask(model):
        session = Agent(model).session_for_agent(None, AgentDefinition("a", prompt="A."))
        return [await session.execute("Again") for _ in range(2)]

    with record(tape):
        await ask(ScriptedModel("One", LLMResponse(Message("assistant", "Two"), Usage(1, 2))))
    with replay(tape):
        assert await ask(ScriptedModel("unused")) == ["One", "Two"]


async def test_a_recorded_failure_keeps_its_notes_and_no_password(tape):
    async def play(worker):
        result = await runner_of(worker).run_until_done("goal", tasks=["a"])
        return [(attempt.error, attempt.notes) for attempt in result.done_tasks[0].history]

    with record(tape):
        recorded = await play(
            ScriptedExecutor(UnfinishedError("redis://:hunter2@db", "half done"), "done")
        )
    assert recorded[0] == ("redis://:[redacted]@db", "half done")
    assert "hunter2" not in tape.read_text(encoding="utf-8")
    with replay(tape):
        assert await play(ScriptedExecutor("unused")) == recorded
