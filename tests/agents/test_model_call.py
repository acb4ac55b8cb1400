"""Model calls under a budget."""

import json
import math
import threading
from dataclasses import replace
from random import Random

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from teamrunner import (
    Agent,
    AgentDefinition,
    AgentRegistry,
    AgentTeam,
    Budget,
    LLMResponse,
    Message,
    Price,
    TeamConfig,
    TeamConfigError,
    TeamMemberOptions,
    TeamRunner,
    ToolCall,
    Usage,
    current_call,
    llm_client,
)
from teamrunner.calls.interception import Interceptor, installed
from teamrunner.core.budget import Amount
from tests.support.model_server import Failure, ModelServer, Reply

pytestmark = pytest.mark.anyio

TASKS = [f"part {n}" for n in range(8)]
PRICE = Price(input=3, output=15)
APPROVAL = json.dumps({"feedback": "fine", "approved": True})


def lookup(word: str) -> str:
    """Look a word up."""
    return word * 200


def runner_of(agent, workers=8, schedule="rounds", *, reviewed=True):
    runner = TeamRunner.with_agent(AgentTeam("team", TeamConfig(schedule=schedule)), agent)
    runner.add_worker("worker", TeamMemberOptions(concurrency=workers))
    if reviewed:
        runner.add_reviewer("reviewer")
    return runner


class Model:
    """Counts up to one token a byte, obeys the cap, and keeps its own total."""

    def __init__(self, seed=0, longest=500):
        self.rng, self.longest = Random(seed), longest
        self.spent = Usage()
        self.caps = []

    def max_cost(self, input_tokens, output_tokens):
        return (input_tokens * PRICE.input + output_tokens * PRICE.output) / 1e6

    async def complete(self, request):
        for _ in range(self.rng.randrange(4)):
            await anyio.lowlevel.checkpoint()
        self.caps.append(request.max_output_tokens)
        reviewing = current_call().role == "reviewer"
        wanted = 20 if reviewing else self.rng.randint(1, self.longest)
        read = len(request.system) + sum(len(message.text) for message in request.messages)
        written = min(wanted, request.max_output_tokens)
        usage = Usage(read, written, 0, 1, self.max_cost(read, written))
        self.spent += usage
        message = Message("assistant", APPROVAL if reviewing else "x" * written)
        if written < wanted:
            return LLMResponse(message, usage, "length")
        if request.tools and len(request.messages) < 7 and self.rng.random() < 0.5:
            message = Message("assistant", "", (ToolCall("1", "lookup", '{"word": "a"}'),))
        return LLMResponse(message, usage)


@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    workers=st.integers(1, 12),
    longest=st.sampled_from([10, 1_000, 8_000]),
    schedule=st.sampled_from(["rounds", "pipelined"]),
    tools=st.sampled_from([[], [lookup]]),
    budget=st.builds(Budget, max_total_tokens=st.integers(1, 60_000))
    | st.builds(Budget, max_cost_usd=st.floats(1e-6, 0.5))
    | st.builds(Budget, max_calls=st.integers(1, 30))
    | st.just(Budget(10**6, 20, 200)),
)
@pytest.mark.slow
def test_spend_never_passes_the_cap(seed, workers, longest, schedule, tools, budget):
    model = Model(seed, longest)
    runner = runner_of(Agent(model, tools=tools), workers, schedule)
    result = anyio.run(lambda: runner.run_until_done("goal", tasks=TASKS, budget=budget))

    spent = model.spent
    assert spent.total_tokens <= (budget.max_total_tokens or spent.total_tokens)
    assert spent.cost_usd <= (budget.max_cost_usd or spent.cost_usd)
    assert spent.calls <= (budget.max_calls or spent.calls)
    assert (result.usage.total_tokens, result.usage.calls) == (spent.total_tokens, spent.calls)
    assert result.usage.cost_usd == pytest.approx(spent.cost_usd)
    assert result.stop_reason in (("done",) if budget.max_calls == 200 else ("done", "budget"))
    assert not result.rejected_tasks


async def test_eight_workers_with_money_for_three_calls_finish_a_task_within_it():
    def answer(request):
        return Reply(APPROVAL if request.schema else "done", input_tokens=300, output_tokens=1_000)

    with ModelServer(answer) as server:
        agent = Agent("openai/mock", base_url=server.url, price=PRICE, max_output_tokens=1_000)
        budget = Budget(max_cost_usd=0.05)
        result = await runner_of(agent).run_until_done("goal", tasks=TASKS, budget=budget)
    assert (result.stop_reason, result.output) == ("budget", "done")
    assert result.usage.calls == len(server.requests) <= 3
    assert result.usage.total_tokens == 1_300 * len(server.requests)
    assert result.usage.cost_usd <= 0.05


async def test_an_ample_budget_leaves_calls_concurrent_under_the_default_cap():
    class Gathering(Model):
        everybody = anyio.Event()

        async def complete(self, request):
            response = await super().complete(request)
            if len(self.caps) == len(TASKS):
                self.everybody.set()
            await self.everybody.wait()
            return response

    model = Gathering()
    budget = Budget(max_cost_usd=5)
    assert (
        await runner_of(Agent(model)).run_until_done("goal", tasks=TASKS, budget=budget)
    ).success
    assert set(model.caps) == {16_000}


def writing(tokens, most=math.inf):
    """A model with a reply of so many tokens, whose server refuses a cap above `most`."""

    def answer(request):
        if request.cap > most:
            return Failure(400, f"max_tokens is too large: {request.cap}")
        stop = "length" if request.cap < tokens else "end"
        return Reply("text", stop=stop, output_tokens=min(tokens, request.cap))

    return answer


@pytest.mark.parametrize(
    ("model", "budget", "caps", "ending"),
    [
        (writing(12_000), Budget(max_cost_usd=50), [16_000], "done"),
        (writing(12_000), Budget(max_calls=9), [16_000], "done"),
        (writing(12_000), Budget(max_cost_usd=2), [8_192, 64_000], "done"),
        (writing(30_000, 32_768), Budget(max_cost_usd=50), [16_000, 64_000, 32_000], "done"),
        (writing(500, 4_096), Budget(max_cost_usd=50), [16_000, 8_000, 4_000], "done"),
        (writing(12_000), Budget(max_total_tokens=15_000), [8_192], "budget"),
    ],
)
async def test_a_budget_with_room_changes_no_reply(model, budget, caps, ending):
    with ModelServer(model) as server:
        runner = runner_of(Agent("openai/mock", base_url=server.url, price=PRICE), reviewed=False)
        result = await runner.run_until_done("goal", tasks=["one"], budget=budget)
    assert ([request.cap for request in server.requests], result.stop_reason) == (caps, ending)


async def test_nor_does_the_cap_that_messages_requires():
    with ModelServer(writing(30_000)) as server:
        agent = Agent("anthropic/mock", base_url=server.url)
        result = await runner_of(agent, reviewed=False).run_until_done("goal", tasks=["one"])
    assert ([request.cap for request in server.requests], result.rounds) == ([16_000, 64_000], 1)


async def test_a_reply_over_the_models_own_limit_is_said_to_be_cut():
    with ModelServer(writing(30_000, 16_384)) as server:
        runner = runner_of(Agent("openai/mock", base_url=server.url), reviewed=False)
        result = await runner.run_until_done("goal", tasks=["one"], budget=Budget(max_calls=9))
    assert "cut off" in result.rejected_tasks[0].error


@pytest.mark.parametrize(
    "refusal",
    [
        Failure(400, "input length and `max_tokens` exceed context limit"),
        Failure(413, "Request too large for m on tokens per minute: Limit 6000, Requested 17000"),
    ],
    ids=["context", "rate"],
)
@pytest.mark.parametrize("room", [0, 2_000])
async def test_a_cap_that_a_full_context_lowered_is_not_kept_after_the_summary(refusal, room):
    def answer(request):
        if request.number == 1:
            return Reply(tool_calls=[("lookup", {"word": "a"})])
        if request.tool_results and request.cap > room:
            return refusal
        return writing(12_000)(request)

    with ModelServer(answer) as server:
        runner = runner_of(
            Agent("openai/mock", base_url=server.url, tools=[lookup]), reviewed=False
        )
        result = await runner.run_until_done("goal", tasks=["one"], budget=Budget(max_calls=9))
    assert (result.stop_reason, result.rounds) == ("done", 1)


async def test_a_cap_that_counts_against_a_rate_limit_is_lowered():
    refusal = Failure(413, "Request too large for m: Limit 6000, Requested 17000")
    with ModelServer(lambda request: refusal if request.cap > 5_000 else "text") as server:
        runner = runner_of(Agent("openai/mock", base_url=server.url), reviewed=False)
        result = await runner.run_until_done("goal", tasks=["one"], budget=Budget(max_calls=9))
    assert (result.stop_reason, result.rounds) == ("done", 1)


async def test_the_agents_own_cap_is_never_raised():
    with ModelServer(writing(12_000)) as server:
        agent = Agent("openai/mock", base_url=server.url, max_output_tokens=100)
        await runner_of(agent).run_until_done("goal", tasks=["one"], budget=Budget(max_calls=9))
    assert {request.cap for request in server.requests} == {100}


async def test_a_reply_cut_by_a_lowered_cap_uses_no_attempt():
    model = Model(longest=10**6)
    runner = runner_of(Agent(model), reviewed=False)
    result = await runner.run_until_done("goal", tasks=TASKS, budget=Budget(max_total_tokens=2_000))
    assert (result.stop_reason, result.rounds) == ("budget", 0)
    assert len(model.caps) == 1
    assert 500 < model.caps[0] < 2_000


async def test_a_worker_that_runs_on_leaves_room_to_review_the_others():
    class Endless(Model):
        async def complete(self, request):
            response = await super().complete(request)
            if current_call().task.id == "task-2":
                calls = (ToolCall("1", "lookup", f'{{"word": "{len(request.messages)}"}}'),)
                return LLMResponse(Message("assistant", "", calls), response.usage)
            return response

    runner = runner_of(Agent(Endless(), tools=[lookup]))
    result = await runner.run_until_done("goal", tasks=TASKS[:2], budget=Budget(max_calls=40))
    assert result.stop_reason == "budget"
    assert [task.id for task in result.done_tasks] == ["task-1"]
    assert 30 < result.usage.calls <= 40


async def test_a_stream_cut_before_its_usage_keeps_its_reservation():
    class Flaky(Model):
        async def complete(self, request):
            self.caps.append(request.max_output_tokens)
            while True:
                self.caps.append(await request.on_restart())

    model, events = Flaky(), []
    runner = runner_of(Agent(model, max_output_tokens=1_000), workers=1, reviewed=False)
    budget = Budget(max_total_tokens=6_000)
    result = await runner.run_until_done("goal", tasks=TASKS, budget=budget, on_event=events.append)
    forfeited = sum(event.forfeited.total_tokens for event in events if event.type == "usage")
    assert (result.stop_reason, result.usage.total_tokens) == ("budget", 0)
    assert sum(model.caps) < forfeited == result.forfeited.total_tokens <= 6_000
    assert result.usage.calls == len(model.caps) >= 3


async def test_a_refused_request_costs_the_budget_nothing():
    with ModelServer([Failure(400), Failure(400), "done"]) as server:
        runner = runner_of(Agent("openai/mock", base_url=server.url), reviewed=False)
        result = await runner.run_until_done("goal", tasks=["one"], budget=Budget(max_calls=1))
    assert (result.success, result.rounds, result.usage.calls) == (True, 3, 1)


async def cancelled_when(ready, server, model):
    """Return the forfeits of a run of three calls that is cancelled once `ready()` holds."""
    events, begun = [], set()

    class Watching(Interceptor):
        async def model(self, client, complete, request):
            begun.add(current_call().task.id)
            return await complete(request)

    runner = runner_of(Agent(model), workers=3, reviewed=False)
    options = {"tasks": TASKS[:3], "budget": Budget(max_calls=99), "on_event": events.append}
    with installed(Watching()):
        async with runner.stream("goal", **options) as run:
            await server.until(lambda: len(begun) == 3 and ready())
    forfeits = [event for event in events if event.type == "usage" and event.forfeited]
    assert run.result.usage.calls == len(forfeits)
    return forfeits


async def test_of_cancelled_calls_only_those_that_were_sent_keep_their_reservations():
    with ModelServer(Reply(stall=True)) as server:
        client = llm_client("openai/mock", base_url=server.url, price=PRICE, max_concurrency=1)
        assert len(await cancelled_when(lambda: server.requests, server, client)) == 1


async def test_a_call_cancelled_while_it_waits_to_try_again_keeps_no_reservation(caplog):
    caplog.set_level("INFO", "teamrunner")
    with ModelServer(Failure(429, retry_after=200)) as server:
        client = llm_client("openai/mock", base_url=server.url, price=PRICE, max_concurrency=1)
        assert not await cancelled_when(lambda: "call retried" in caplog.text, server, client)


async def test_a_client_that_wraps_ours_keeps_its_reservation_whatever_ours_says():
    class Polishing:
        async def complete(self, request):
            await client.complete(request)
            return await client.complete(request)

    with ModelServer(["a draft", Failure(400)]) as server:
        client = llm_client("openai/mock", base_url=server.url, price=PRICE)
        runner = runner_of(Agent(Polishing()), reviewed=False)
        result = await runner.run_until_done("goal", tasks=["one"], budget=Budget(max_calls=1))
    assert (result.stop_reason, len(server.requests)) == ("budget", 2)


async def test_a_client_that_returns_bare_text_ends_the_run_with_the_way_out():
    class Bare:
        async def complete(self, request):
            return "done"

    result = await runner_of(Agent(Bare())).run_until_done("goal", tasks=["one"])
    assert "must return LLMResponse(Message(" in result.error


async def test_a_cost_cap_on_a_model_of_unknown_price_is_refused_before_any_call():
    with ModelServer("done") as server:
        runner = runner_of(Agent("openai/no-such-model", base_url=server.url))
        with pytest.raises(TeamConfigError, match=r"no-such-model.*Price"):
            await runner.run_until_done("goal", tasks=TASKS, budget=Budget(max_cost_usd=1))
    assert not server.requests


async def test_teams_inside_tools_share_the_ceiling_of_the_run_around_them():
    model, inner = Model(longest=2_000), []

    async def lookup(word: str) -> str:
        """Ask another team."""
        inner.append(await runner_of(Agent(model)).run_until_done(word, tasks=TASKS))
        return inner[-1].stop_reason

    class Delegating(Model):
        async def complete(self, request):
            if current_call().role == "worker" and len(request.messages) == 1:
                calls = (ToolCall("1", "lookup", '{"word": "a"}'),) * 8
                return LLMResponse(Message("assistant", "", calls), Usage(calls=1))
            return await model.complete(replace(request, tools=()))

    runner = runner_of(Agent(Delegating(), tools=[lookup]))
    budget = Budget(max_total_tokens=60_000)
    result = await runner.run_until_done("goal", tasks=TASKS, budget=budget)
    assert "budget" in {each.stop_reason for each in inner}
    assert 30_000 < result.usage.total_tokens == model.spent.total_tokens <= 60_000


@pytest.mark.parametrize("calls", [1, 2])
async def test_no_call_waits_for_one_that_encloses_it_or_another_that_waits(calls):
    class Delegating(Model):
        async def complete(self, request):
            inner = await runner_of(Agent(Model()), reviewed=False).run_until_done("g", tasks=["a"])
            return LLMResponse(Message("assistant", inner.stop_reason), Usage(calls=1))

    runner = runner_of(Agent(Delegating()), reviewed=False)
    budget = Budget(max_total_tokens=3_500 + 8_500 * calls)
    with anyio.fail_after(10):
        result = await runner.run_until_done("goal", tasks=TASKS[:calls], budget=budget)
    assert [task.result for task in result.done_tasks] == ["done"] * calls


class Reading(Model):
    """Looks words up before it answers, as a reviewer too, and reads more at each step."""

    def __init__(self, lookups):
        super().__init__()
        self.lookups = lookups

    async def complete(self, request):
        await anyio.lowlevel.checkpoint()
        reviewing = current_call().role == "reviewer"
        message = Message("assistant", APPROVAL if reviewing else "done")
        if len(request.messages) // 2 < (2 if reviewing else self.lookups):
            arguments = json.dumps({"word": f"{len(request.messages):9}"})
            message = Message("assistant", "", (ToolCall("1", "lookup", arguments),))
        read = 1_000 + sum(len(message.text) for message in request.messages) // 2
        return LLMResponse(message, Usage(read, 50, 0, 1, self.max_cost(read, 50)))


@pytest.mark.parametrize("schedule", ["rounds", "pipelined"])
@pytest.mark.parametrize(("lookups", "share"), [(2, 4), (2, 6), (10, 2), (10, 3)])
@pytest.mark.slow
async def test_calls_of_many_steps_are_not_all_left_half_done(schedule, lookups, share):
    registry = AgentRegistry()
    registry.register(AgentDefinition("checker", prompt="Check it."))

    async def run(budget):
        team = AgentTeam("team", TeamConfig(schedule=schedule))
        agent = Agent(Reading(lookups), tools=[lookup])
        runner = TeamRunner.with_agent(team, agent, None, registry)
        runner.add_worker("worker", TeamMemberOptions(concurrency=4))
        runner.add_reviewer("checker")
        return await runner.run_until_done("goal", tasks=TASKS, budget=budget)

    part = Amount.of((await run(None)).usage) * (share / len(TASKS))
    for budget in (
        Budget(max_total_tokens=int(part.tokens)),
        Budget(max_cost_usd=part.usd),
        Budget(max_calls=int(part.calls)),
    ):
        assert len((await run(budget)).done_tasks) >= share - 1


@pytest.mark.parametrize("budget", [Budget(max_calls=3), Budget(max_cost_usd=0.02)])
async def test_a_client_that_counts_only_tokens_is_held_to_calls_and_cost(budget):
    class Terse(Model):
        async def complete(self, request):
            response = await super().complete(request)
            tokens = Usage(response.usage.input_tokens, response.usage.output_tokens)
            return replace(response, usage=tokens)

    model = Terse()
    runner = runner_of(Agent(model), reviewed=False)
    result = await runner.run_until_done("goal", tasks=TASKS, budget=budget)
    assert (result.stop_reason, result.usage.calls) == ("budget", model.spent.calls)
    assert result.done_tasks
    assert model.spent.calls <= (budget.max_calls or len(TASKS))
    assert model.spent.cost_usd <= (budget.max_cost_usd or 1)


async def test_reasoning_that_is_sent_back_is_reserved_for():
    class Thinking(Model):
        async def complete(self, request):
            thought = sum(len(message.raw or "") for message in request.messages)
            self.spent += (usage := Usage(100 + thought, min(request.max_output_tokens, 8_000)))
            calls = (ToolCall("1", "lookup", '{"word": "a"}'),) * request.allow_tool_calls
            return LLMResponse(Message("assistant", APPROVAL, calls, raw="t" * 8_000), usage)

    async def work(prompt):
        return "the result"

    model, team = Thinking(), AgentTeam("team")
    team.add_member("worker", "worker")
    team.add_member("reviewer", "reviewer")
    runner = TeamRunner(team, budget=Budget(max_total_tokens=20_000))
    runner.bind_session("worker", work)
    checker = AgentDefinition("checker", prompt="Check it.", max_steps=2)
    runner.bind_session("reviewer", Agent(model, tools=[lookup]).session_for_agent(None, checker))
    await runner.run_until_done("goal", tasks=["one"])
    assert 16_000 < model.spent.total_tokens <= 20_000


class Asking(Model):
    """As a worker, calls the tool `ask` so many times at once, and then answers."""

    def __init__(self, times):
        super().__init__()
        self.calls = (ToolCall("1", "ask", "{}"),) * times

    async def complete(self, request):
        if current_call().task.id == "task-2" and request.tools and len(request.messages) == 1:
            return LLMResponse(Message("assistant", "", self.calls), Usage(calls=1))
        return await super().complete(replace(request, tools=()))


async def test_a_team_inside_a_tool_leaves_the_room_kept_for_reviews():
    async def ask() -> str:
        """Ask another team."""
        await runner_of(Agent(Model()), reviewed=False).run_until_done("g", tasks=TASKS)
        return "asked"

    runner = runner_of(Agent(Asking(1), tools=[ask]), workers=1)
    result = await runner.run_until_done("goal", tasks=TASKS[:2], budget=Budget(max_calls=11))
    # Of the 11, one is still there for the review that the second task never came to.
    assert (result.stop_reason, result.usage.calls) == ("budget", 10)


async def test_teams_on_other_threads_share_the_ceiling():
    models, all_begun = [], threading.Barrier(3, timeout=10)

    class Meeting(Model):
        async def complete(self, request):
            if not self.caps:
                all_begun.wait()
            return await super().complete(request)

    def ask() -> str:
        """Ask another team."""
        models.append(model := Meeting())
        runner = runner_of(Agent(model), workers=1, reviewed=False)
        return anyio.run(lambda: runner.run_until_done("g", tasks=TASKS)).stop_reason

    runner = runner_of(Agent(Asking(3), tools=[ask]), workers=1, reviewed=False)
    result = await runner.run_until_done("goal", tasks=TASKS[:2], budget=Budget(max_calls=12))
    assert result.usage.calls == 2 + sum(model.spent.calls for model in models) == 12


async def test_a_team_that_outlives_the_run_around_it_is_still_held_to_its_budget():
    model, begun, over = Model(), anyio.Event(), anyio.Event()

    class Late(Model):
        async def complete(self, request):
            begun.set()
            await over.wait()
            return await model.complete(request)

    async def leave_running(prompt):
        inner = runner_of(Agent(Late()), workers=1, reviewed=False)
        group.start_soon(lambda: inner.run_until_done("g", tasks=TASKS))
        await begun.wait()
        return "started"

    team = AgentTeam("team")
    team.add_member("worker", "worker")
    runner = TeamRunner(team, budget=Budget(max_calls=3))
    runner.bind_session("worker", leave_running)
    async with anyio.create_task_group() as group:
        await runner.run_until_done("goal", tasks=["one"])
        over.set()
    assert 0 < model.spent.calls <= 3
