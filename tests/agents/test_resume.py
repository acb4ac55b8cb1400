"""A built-in session resumes from its last step."""

import json

import anyio
import pytest

from teamrunner import (
    Agent,
    AgentTeam,
    Budget,
    FatalError,
    PromptSlots,
    SQLiteStore,
    TeamMemberOptions,
    TeamRunner,
    Tool,
    Usage,
)
from teamrunner.llm.protocol import LLMResponse, Message, ToolCall
from tests.store.recording import fill_disk
from tests.support.agent_runs import APPROVAL, agent_for, calling, session_for
from tests.support.model_calls import KEY, client_for
from tests.support.model_server import Failure, ModelServer, Reply

pytestmark = pytest.mark.anyio

NO_CREDIT = Failure(429, "You exceeded your current quota", code="insufficient_quota")
BAD_KEY = Failure(401, "No such key", "authentication_error")
OVERFLOW = Failure(400, "maximum context length exceeded", code="context_length_exceeded")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "journal" / "runs.db")


@pytest.fixture
def looked():
    return []


@pytest.fixture
def look(looked):
    async def look(at: str) -> str:
        looked.append(at)
        return f"saw {at}"

    return look


def looking(at, **options):
    return Reply(tool_calls=[("look", {"at": at})], **options)


def runner_on(store, agent, workspace=None, **member):
    runner = TeamRunner.with_agent(AgentTeam("team"), agent, workspace, store=store)
    runner.add_worker("worker", TeamMemberOptions(**member))
    return runner


async def run(runner, **options):
    return await runner.run_until_done("The goal", tasks=["Do it"], run_id="job", **options)


async def steps(store):
    return [event.step for event in await store.events("job") if event.type == "step_saved"]


@pytest.mark.parametrize("anyio_backend", ["asyncio", pytest.param("trio", marks=pytest.mark.slow)])
@pytest.mark.parametrize("wire", ["chat", "responses", "messages"])
async def test_the_request_that_was_interrupted_is_the_only_one_sent_again(
    store, look, looked, wire
):
    replies = [looking("a", reasoning="sealed-1"), "", looking("b", text="Hm"), BAD_KEY, "done"]
    with ModelServer(replies) as server:
        agent = Agent(client_for(server, wire), tools=[look])
        assert (await run(runner_on(store, agent))).stop_reason == "error"
        result = await run(runner_on(store, agent))
    *_, cut, again = server.requests
    assert (len(server.requests), looked, result.output) == (5, ["a", "b"], "done")
    assert again.body == cut.body
    assert "sealed-1" in json.dumps(again.body)
    assert (result.rounds, result.usage.calls, result.usage.input_tokens) == (1, 4, 40)
    assert len(result.done_tasks[0].history[0].tool_calls) == 2


async def test_no_credit_ends_the_run_with_no_retry_and_it_can_be_resumed(store):
    with ModelServer([NO_CREDIT, "done"]) as server:
        runner = runner_on(store, agent_for(server))
        stopped = await run(runner)
        assert (stopped.stop_reason, len(server.requests)) == ("error", 1)
        assert "quota" in stopped.error
        result = await runner.resume("job")
    assert (result.success, result.rounds, len(server.requests)) == (True, 1, 2)
    assert await steps(store) == []


async def test_a_reply_is_durable_before_its_tool_starts(store):
    async def peek() -> str:
        return str([step["kind"] for step in await steps(store)])

    with ModelServer(calling(("peek", {}))) as server:
        result = await run(runner_on(store, agent_for(server, tools=[peek])))
    assert result.output == "['reply']"


@pytest.mark.parametrize("anyio_backend", ["asyncio", pytest.param("trio", marks=pytest.mark.slow)])
async def test_an_interrupted_tool_is_reported_and_its_finished_sibling_kept(store, look, looked):
    async def hang() -> None:
        looked.append("hang")
        await anyio.sleep_forever()

    with ModelServer(calling(("hang", {}), ("look", {"at": "a"}))) as server:
        runner = runner_on(store, agent_for(server, tools=[look, hang]))
        async with runner.stream("The goal", tasks=["Do it"], run_id="job") as stream:
            async for event in stream:
                if event.type == "tool_returned":
                    break
        told, kept = (await runner.resume("job")).output.split("|")
    assert "was interrupted" in told
    assert (kept, sorted(looked), len(server.requests)) == ("saw a", ["a", "hang"], 2)


@pytest.mark.slow
async def test_calls_in_order_that_were_never_reached_are_reported_as_not_run(store, tmp_path):
    async def crash() -> None:
        raise FatalError("gone")

    (folder := tmp_path / "work").mkdir()
    first, last = (("write", {"path": name, "content": "x"}) for name in "ab")
    with ModelServer(calling(first, ("crash", {}), last)) as server:
        runner = runner_on(store, agent_for(server, tools=[crash]), folder)
        await run(runner)
        told = (await run(runner)).output.split("|")
    assert ["was interrupted" in text for text in told] == [False, True, True]
    assert [text.startswith("Not run") for text in told] == [False, False, True]
    assert [path.name for path in folder.iterdir()] == ["a"]


async def test_steps_before_an_interruption_count_towards_max_steps(store, look):
    with ModelServer([looking("a"), BAD_KEY, looking("b"), BAD_KEY, "done"]) as server:
        runner = runner_on(store, agent_for(server, tools=[look]), max_steps=3)
        assert [(await run(runner)).rounds for _ in range(3)][-1] == 2
    last = ["no tool calls left" in request.prompt for request in server.requests]
    assert last == [False, False, False, True, True, False]


async def test_a_lower_max_steps_keeps_the_steps_that_were_paid_for(store, look):
    with ModelServer([*map(looking, "abc"), BAD_KEY, "done"]) as server:
        agent = agent_for(server, tools=[look])
        await run(runner_on(store, agent))
        assert (await run(runner_on(store, agent, max_steps=2))).success
    assert server.requests[4].tool_results == ["saw a", "saw b", "saw c"]


async def test_a_restart_from_a_summary_is_not_paid_for_again(store, look):
    replies = [looking("a"), OVERFLOW, "my notes", BAD_KEY, looking("b"), BAD_KEY, "done"]
    with ModelServer(replies) as server:
        runner = runner_on(store, agent_for(server, tools=[look]))
        assert [(await run(runner)).success for _ in range(3)] == [False, False, True]
    bodies = [request.body for request in server.requests]
    assert (bodies[4], bodies[6]) == (bodies[3], bodies[5])
    assert "my notes" in server.requests[6].prompt
    assert server.requests[6].tool_results == ["saw b"]


@pytest.mark.parametrize(("model", "finishes"), [("openai/mock", True), ("openai/other", False)])
async def test_counted_tokens_hold_after_a_resume_for_the_same_model(store, look, model, finishes):
    # At one token a byte, the first reply alone is beyond the budget.
    with ModelServer([looking("a", text="x" * 30_000), looking("b"), BAD_KEY, "done"]) as server:
        await run(runner_on(store, agent_for(server, tools=[look])))
        runner = runner_on(store, agent_for(server, model, tools=[look]))
        result = await run(runner, budget=Budget(max_total_tokens=10_000))
    assert result.stop_reason == ("done" if finishes else "budget")


async def test_a_session_that_the_budget_stopped_pays_for_no_step_twice(store, look, looked):
    with ModelServer([*map(looking, "abc"), "done"]) as server:
        runner = runner_on(store, agent_for(server, tools=[look]))
        ends = [(await run(runner, budget=Budget(max_calls=n))).stop_reason for n in (2, 2, 3, 4)]
    assert ends == ["budget", "budget", "budget", "done"]
    assert (len(server.requests), looked) == (4, ["a", "b", "c"])


async def test_a_resumed_review_returns_to_its_reviewer_who_only_restates_its_answer(store, look):
    with ModelServer(["work", looking("a"), "It is all fine.", BAD_KEY, APPROVAL]) as server:
        runner = runner_on(store, agent_for(server, tools=[look]))
        runner.team.add_member("judge", "reviewer")
        runner.bind_session("judge", session_for(server, tools=[look]))
        await run(runner)
        runner.team.remove_member("judge")
        for member_id in ("newcomer", "judge"):
            runner.team.add_member(member_id, "reviewer")
            runner.bind_session(member_id, session_for(server, tools=[look]))
        result = await run(runner)
    assert result.done_tasks[0].history[0].reviewer_id == "judge"
    assert server.requests[4].body == server.requests[3].body
    assert "It is all fine." in server.requests[4].prompt


async def test_a_new_attempt_begins_a_new_conversation(store, look):
    with ModelServer([looking("a"), Reply("cut", stop="length"), BAD_KEY, "done"]) as server:
        runner = runner_on(store, agent_for(server, tools=[look]))
        await run(runner)
        assert (await run(runner)).rounds == 2
    assert server.requests[-1].tool_results == []


async def test_each_step_is_stored_once(store):
    async def fetch(page: int) -> str:
        return f"{'x' * 5_000}<page {page}>{'x' * 5_000}"

    replies = [Reply(tool_calls=[("fetch", {"page": n})]) for n in range(8)]
    with ModelServer([*replies[:4], BAD_KEY, *replies[4:], "the end"]) as server:
        runner = runner_on(store, agent_for(server, tools=[fetch]))
        await run(runner)
        await run(runner)
    stored = json.dumps(await steps(store))
    assert [stored.count(f"<page {n}>") for n in range(8)] == [1] * 8
    assert "the end" not in stored


@pytest.mark.parametrize("change", ["prompt", "tools"])
async def test_signed_reasoning_that_no_longer_fits_is_left_out(store, look, looked, change):
    def answer(request):
        if "sealed" in json.dumps(request.body) and request.number > 2:
            return Failure(
                400, "Invalid `signature`. The block is bound to a different conversation"
            )
        return {1: looking("a", reasoning="sealed"), 2: BAD_KEY}.get(request.number, "done")

    with ModelServer(answer) as server:
        await run(runner_on(store, agent_for(server, "anthropic/mock", tools=[look])))
        tools = [look, Tool("more", "", {}, print)] if change == "tools" else [look]
        slots = PromptSlots(extra="New.") if change == "prompt" else None
        agent = agent_for(server, "anthropic/mock", tools=tools)
        result = await run(runner_on(store, agent, prompt_slots=slots))
    assert (result.output, result.rounds, looked) == ("done", 1, ["a"])
    assert server.requests[-1].tool_results == ["saw a"]


async def test_no_key_is_stored(store, look):
    replies = [looking(KEY, text=KEY, reasoning=KEY), OVERFLOW, KEY, BAD_KEY, "done"]
    with ModelServer(replies) as server:
        runner = runner_on(store, agent_for(server, "anthropic/mock", tools=[look]))
        await run(runner)
        assert (await run(runner)).success
    assert [step["kind"] for step in await steps(store)] == ["reply", "result", "notes"]
    assert not any(KEY.encode() in path.read_bytes() for path in store.path.parent.iterdir())


@pytest.mark.parametrize(
    ("raw", "kept"),
    [(object(), False), (json.loads("[" * 300 + "]" * 300), True), ({"a": "\ud800"}, True)],
    ids=["no JSON", "deep", "a lone surrogate"],
)
async def test_whatever_a_client_returns_leaves_the_journal_readable(store, look, raw, kept):
    seen = []

    class Client:
        async def complete(self, request):
            seen.append(request.messages)
            if len(seen) == 2:
                raise FatalError("gone")
            calls = (ToolCall("\ud800", "look", '{"at": "\ud800"}'),) if len(seen) == 1 else ()
            return LLMResponse(Message("assistant", "so \ud800", calls, raw=raw))

    runner = runner_on(store, Agent(Client(), tools=[look]))
    assert "gone" in (await run(runner)).error
    assert (await run(runner)).success
    assert seen[2][1].raw == (raw if kept else None)


@pytest.mark.parametrize("usage", [Usage(1, 2, cached_tokens=None), Usage(1.5, 2)])
async def test_a_count_that_is_no_whole_number_stops_the_run_and_spares_the_journal(store, usage):
    class Client:
        async def complete(self, request):
            return LLMResponse(Message("assistant", "done"), usage)

    await run(runner_on(store, Agent(Client())))
    assert "must count in whole numbers" in (await store.result("job")).error


async def test_a_full_disk_stops_a_tool_loop_before_its_next_request(store, monkeypatch):
    async def fetch() -> str:
        return "€" * 30_000

    make_room = fill_disk(monkeypatch)
    with ModelServer(calling(("fetch", {}), ("fetch", {}))) as server:
        runner = runner_on(store, agent_for(server, tools=[fetch]))
        stopped = await run(runner)
        assert (stopped.stop_reason, len(server.requests)) == ("error", 1)
        assert "see that its disk has room" in stopped.error
        make_room()
        result = await run(runner)
    assert (result.rounds, result.output.count("was interrupted")) == (1, 2)


async def test_a_session_inside_a_wrapper_uses_no_steps(store, look):
    with ModelServer([looking("a"), "one", looking("b"), BAD_KEY, "done"]) as server:
        session = session_for(server, tools=[look])

        async def twice(prompt):
            return await session.execute(prompt) + await session.execute(prompt)

        runner = runner_on(store, agent_for(server))
        runner.bind_session("worker-1", twice)
        await run(runner)
        assert (await run(runner)).output == "donedone"
    assert await steps(store) == []


async def test_a_session_inside_a_tool_uses_no_steps(store, look):
    asking = Reply(tool_calls=[("ask", {})])
    with ModelServer([asking, looking("a"), "one", BAD_KEY, asking, "two", "done"]) as server:
        inner = session_for(server, tools=[look])

        async def ask() -> str:
            return await inner.execute(server.requests[0].prompt)

        runner = runner_on(store, agent_for(server, tools=[ask]))
        await run(runner)
        assert (await run(runner)).output == "done"
    assert [request.tool_results for request in server.requests[4:]] == [
        ["one"],
        [],
        ["one", "two"],
    ]
