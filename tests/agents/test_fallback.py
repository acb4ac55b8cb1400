"""Another model takes the call while the first is down; and the provider's web search."""

import pytest

from teamrunner import (
    Agent,
    AgentDefinition,
    Budget,
    Permissions,
    Price,
    TeamConfigError,
    TeamMemberOptions,
    TeamRunner,
    llm_client,
)
from teamrunner.agents import model_call
from teamrunner.testing import record, replay
from tests.support.agent_runs import agent_for, run_tasks, runner_for
from tests.support.model_calls import KEY, client_for
from tests.support.model_server import Failure, ModelServer, Reply
from tests.support.obliging_model import oblige, purpose
from tests.support.verified import warnings_in

pytestmark = pytest.mark.anyio

DOWN = Failure(503, "overloaded")
DEAR, CHEAP = Price(100, 200), Price(1, 2)
URL = "https://example.com/a"


@pytest.mark.parametrize(
    ("wire", "other"), [("messages", "responses"), ("responses", "chat"), ("chat", "messages")]
)
async def test_a_fallback_goes_on_in_mid_conversation_at_its_own_price(wire, other):
    paid = []

    def pay(amount: int) -> str:
        paid.append(amount)
        return f"receipt {len(paid)}"

    first = [Reply(tool_calls=[("pay", {"amount": 5})], reasoning="sealed"), DOWN]
    second = [Reply(tool_calls=[("pay", {"amount": 7})]), lambda r: "|".join(r.tool_results)]
    with ModelServer(first) as a, ModelServer(second) as b:
        agent = Agent(
            client_for(a, wire, price=CHEAP),
            fallback=[client_for(b, other, price=DEAR)],
            tools=[pay],
        )
        result, events = await run_tasks(runner_for(agent), budget=Budget(max_cost_usd=0.5))
    assert (result.output, result.rounds, paid) == ("receipt 1|receipt 2", 1, [5, 7])
    assert result.usage.cost_usd == pytest.approx((10 * 1 + 5 * 2 + 2 * (10 * 100 + 5 * 200)) / 1e6)
    # Three tries, and then it rests.
    assert (len(a.requests), len(b.requests)) == (4, 2)
    assert "sealed" not in str(b.requests[0].body)
    # The cap on each reply is what the dearer model's price leaves room for.
    assert all(request.cap * 200 / 1e6 < 0.5 for request in b.requests)
    (warning,) = warnings_in(events)
    assert "mock is passed over for now" in warning


async def test_a_dear_fallback_stops_at_the_cap_and_one_with_no_price_is_refused():
    with ModelServer(DOWN) as a, ModelServer() as b:
        first, budget = client_for(a, price=CHEAP), Budget(max_cost_usd=0.03)
        agent = Agent(first, fallback=[client_for(b, price=DEAR)])
        result, _ = await run_tasks(runner_for(agent), budget=budget)
        assert (result.stop_reason, b.requests) == ("budget", [])
        with pytest.raises(TeamConfigError, match="price of openai/mock"):
            await run_tasks(
                runner_for(Agent(first, fallback=[client_for(b, price=None)])), budget=budget
            )


async def test_the_first_model_is_tried_again_later(monkeypatch):
    with ModelServer([DOWN, DOWN, DOWN, "first"]) as a, ModelServer("second") as b:
        agent = Agent(client_for(a), fallback=[client_for(b)])
        session = agent.session_for_agent(None, AgentDefinition("a"))
        assert [await session.execute("Go") for _ in range(2)] == ["second"] * 2
        later = model_call.monotonic() + model_call.REST_SECONDS
        monkeypatch.setattr(model_call, "monotonic", lambda: later)
        assert await session.execute("Go") == "first"


@pytest.mark.parametrize(
    ("first", "second", "ending"),
    [
        ([Failure(429, type="insufficient_quota")], ["second"], "second"),
        ([Failure(429, retry_after=100)], ["second"], "second"),
        # With a fallback that is of no use, an outage is waited out as it is with none.
        ([DOWN] * 5 + ["first"], [Failure(401)], "first"),
        # The fault is the request's, and another model is no way around a refusal.
        ([Failure(400, code="content_filter")], ["second"], ""),
    ],
)
async def test_which_failures_it_takes_over(first, second, ending):
    with ModelServer(first) as a, ModelServer(second) as b:
        result, _ = await run_tasks(runner_for(Agent(client_for(a), fallback=[client_for(b)])))
    assert result.output == ending


async def test_a_fallback_of_another_provider_gets_none_of_the_firsts_settings(monkeypatch):
    with ModelServer(DOWN) as a, ModelServer() as b:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", b.url)
        extras = {"extra_headers": {"x-gate": "1"}, "extra_body": {"seed": 1}}
        agent = agent_for(a, fallback=["anthropic/mock"], effort="low", **extras)
        await run_tasks(runner_for(agent))
    assert (a.requests[0].headers["x-gate"], a.requests[0].body["seed"]) == ("1", 1)
    assert not {"x-gate", "x-api-key", "authorization", "seed"} & {
        *b.requests[0].headers,
        *b.requests[0].body,
    }
    assert b.requests[0].body["output_config"] == {"effort": "low"}


async def test_a_members_settings_are_laid_over_the_agents():
    own = TeamMemberOptions(effort="high", wire_format="responses", extra_headers={"b": "2"})
    with ModelServer() as server:
        await run_tasks(
            runner_for(agent_for(server, effort="low", extra_headers={"a": "1"}), member=own)
        )
    (sent,) = server.requests
    assert (sent.body["reasoning"], sent.headers["a"], sent.headers["b"]) == (
        {"effort": "high"},
        "1",
        "2",
    )
    assert sent.headers["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effort": "hihg"}, 'did you mean "high"'),
        ({"fallback": "openai/other"}, "a list of models"),
        ({"fallback": ["anthropic/x"]}, "ANTHROPIC_API_KEY"),
        ({"web": "yes"}, "True or False"),
    ],
)
def test_a_wrong_setting_is_named(options, message):
    with pytest.raises(TeamConfigError, match=message):
        Agent("openai/m", api_key=KEY, **options)


async def test_a_run_that_fell_back_and_searched_replays(tmp_path):
    with ModelServer(DOWN) as a, ModelServer(Reply("So.", search=("q", URL))) as b:

        async def run():
            agent = Agent(
                client_for(a, "responses"), fallback=[client_for(b, "messages")], web=True
            )
            return (await run_tasks(runner_for(agent), "one", "two"))[0]

        with record(tmp_path / "run.json"):
            recorded = await run()
        asked = len(a.requests) + len(b.requests)
        with replay(tmp_path / "run.json"):
            played = await run()
    assert (played.output, played.sources) == (recorded.output, [URL])
    assert len(a.requests) + len(b.requests) == asked


# The web


@pytest.mark.parametrize("wire", ["responses", "messages"])
async def test_workers_search_and_the_result_and_the_reviewer_get_the_sources(wire):
    def answer(request):
        return (
            Reply("Oslo.", search=("capital", URL))
            if purpose(request) == "text"
            else oblige(request)
        )

    with ModelServer(answer) as server:
        runner = TeamRunner.create(
            Agent(client_for(server, wire, price=Price(0, 0, per_search=0.5)), web=True)
        )
        result = await runner.run_until_done("Name it", budget=Budget(max_cost_usd=2))
        assert (result.output, result.sources, result.usage.cost_usd) == ("Oslo.", [URL], 0.5)
        assert ["web_search" in each.tools for each in server.requests] == [False, True, False]
        assert URL in server.requests[-1].prompt

        # There is no room for all the searches that one turn may make.
        result = await runner.run_until_done("Name it", budget=Budget(max_cost_usd=1))
    assert (result.stop_reason, result.usage.cost_usd) == ("budget", 0)


async def test_a_paused_turn_goes_on():
    with ModelServer([Reply(search=("q", URL), stop="pause_turn"), "Oslo."]) as server:
        result, _ = await run_tasks(runner_for(Agent(client_for(server, "messages"), web=True)))
    assert (result.output, result.sources, result.usage.calls) == ("Oslo.", [URL], 2)
    assert server.requests[1].body["messages"][-1]["content"][1]["input"] == {"query": "q"}


@pytest.mark.parametrize("rules", [{"deny": ["web_search"]}, {"ask": ["WebSearch"]}])
async def test_a_rule_takes_the_search_away(rules):
    with ModelServer() as server:
        agent = Agent(client_for(server, "messages"), web=True, permissions=Permissions(**rules))
        await run_tasks(runner_for(agent))
    assert server.requests[0].tools == []


async def test_a_provider_with_no_search_is_refused_before_any_call():
    with ModelServer() as server:
        agent = Agent(llm_client("ollama/m", base_url=server.url), web=True)
        with pytest.raises(TeamConfigError, match="ollama/m has no web search"):
            await TeamRunner.create(agent).run_until_done("Go")
    assert not server.requests
