"""Questions and guidance between a run and the teams inside it, as members and as tools."""

import anyio
import pytest

from teamrunner import (
    Agent,
    AgentDefinition,
    Permissions,
    SQLiteStore,
    Verdict,
    ask_later,
    current_call,
)
from teamrunner.testing import ScriptedModel, tool_call
from tests.runner.test_questions import YES, Shop, start
from tests.support.teams import Script, echo, plan, task
from tests.support.verified import runner_of

pytestmark = pytest.mark.anyio
TWO_REFUNDS = [tool_call("refund", amount=5), tool_call("refund", amount=7)]


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "runs.db")


def as_member(inner):
    return inner


def as_tool(inner, *, ask=(), **options):
    def reply(request):
        results = [each.text for each in request.messages if each.role == "tool"]
        return results[-1] if results else tool_call("team", goal="Refund it")

    tools, rules = [inner.as_tool("team", **options)], Permissions(ask=ask)
    agent = Agent(ScriptedModel(reply), tools=tools, permissions=rules, approver=ask_later)
    return agent.session_for_agent(None, AgentDefinition("caller"))


def in_a_function(inner):
    tool = inner.as_tool()
    return lambda prompt: tool("Refund it")


WAYS = pytest.mark.parametrize("way", [as_member, as_tool, in_a_function])


async def answer_all(outer, store, *answers):
    """Answer each question in a life of its own. Return the questions, and the result."""
    result, asked = await start(outer, task("a")), []
    for answer in answers:
        asked.append(result.questions[0])
        await store.answer("job", asked[-1].id, answer)
        result = await outer.resume("job")
    return asked, result


@WAYS
async def test_the_outer_run_stops_for_inner_questions_and_no_inner_work_is_paid_twice(store, way):
    shop = Shop(TWO_REFUNDS)
    outer = runner_of(way(shop.runner(store=store)), store=store)
    first, second = (await start(outer, task("a"))).questions
    assert (first.member_id, first.task_id, first.tool) == ("worker/worker", "a", "refund")
    assert [run.status for run in await store.runs()] == ["waiting", "waiting"]
    await store.answer("job", first.id, YES)
    assert (await outer.resume("job")).questions == [second]
    await store.answer("job", second.id, Verdict(False))
    assert (await outer.resume("job")).success
    assert (shop.done, len(shop.model.requests)) == ([first.arguments["amount"]], 2)


@WAYS
@pytest.mark.parametrize("stored", [True, False])
async def test_answers_that_come_together_all_go_back(store, way, stored):
    shop = Shop(TWO_REFUNDS)
    outer = runner_of(way(shop.runner(store=store if stored else None)), store=store)
    for question in (await start(outer, task("a"))).questions:
        await store.answer("job", question.id, YES)
    assert ((await outer.resume("job")).success, sorted(shop.done)) == (True, [5, 7])


@WAYS
async def test_with_no_store_at_all_a_streams_reader_answers_one_by_one(way):
    shop = Shop(TWO_REFUNDS)
    async with runner_of(way(shop.runner())).stream("Goal", tasks=["a"]) as stream:
        async for event in stream:
            if event.type == "call_waiting" and stream.questions:
                await stream.answer(stream.questions[0].id, YES)
    assert (stream.result.success, sorted(shop.done), len(shop.model.requests)) == (True, [5, 7], 2)


async def test_an_inner_team_with_no_store_starts_afresh_and_never_reuses_a_yes(store):
    shop = Shop(TWO_REFUNDS)
    outer = runner_of(as_tool(shop.runner()), store=store)
    (first,), result = await answer_all(outer, store, YES)
    await store.answer("job", result.questions[0].id, Verdict(False))
    (again,) = (await outer.resume("job")).questions
    assert (again.arguments, "may have run" in again.text) == (first.arguments, True)
    assert len(shop.done) == 1


async def test_approvals_at_each_depth_are_each_asked_once(store):
    shop = Shop(tool_call("pay"))
    middle = runner_of(shop.runner(store=store), store=store)
    outer = runner_of(as_tool(middle, ask=["team"]), store=store)
    asked, result = await answer_all(outer, store, YES, YES, "savings")
    assert [(each.tool, each.member_id) for each in asked] == [
        ("team", "worker"),
        ("pay", "worker/worker/worker"),
        (None, "worker/worker/worker"),
    ]
    assert (result.output, shop.done, len(shop.model.requests)) == ("paid", ["savings"], 2)


async def test_a_team_that_waits_does_not_stop_another_that_the_same_call_uses(store):
    async def slow(prompt):
        await anyio.sleep(0.2)
        return "done"

    tools = [
        Shop(TWO_REFUNDS).runner(store=store).as_tool(),
        runner_of(slow, store=store).as_tool(),
    ]

    async def both(prompt):
        async with anyio.create_task_group() as group:
            for tool in tools:
                group.start_soon(tool, "Do it")

    await start(runner_of(both, store=store), "a")
    assert sorted(run.stop_reason for run in await store.runs()) == ["done", "waiting", "waiting"]


async def test_an_inner_plan_says_whose_it_is(store):
    inner = runner_of(echo, lead=(lead := Script(plan(task("x")))), store=store)
    outer = runner_of(as_tool(inner, approve_plan=ask_later), store=store)
    (question,), result = await answer_all(outer, store, YES)
    assert (question.kind, question.text) == (
        "plan",
        'May the inner team "team" work on this plan?',
    )
    assert (result.success, len(lead.calls)) == (True, 1)


@WAYS
async def test_guidance_reaches_the_inner_run_once_whenever_it_is_given(store, way):
    async def worker(prompt):
        call = current_call()
        if call.task.id == "y":
            prompts.append(prompt)
            return "done"
        if not call.was_interrupted:
            await store.tell("job", "While it runs.", "a")
            await call.messenger.wait_for_guidance(0)
        return await call.ask("Which?")

    prompts = []
    inner = runner_of(worker, lead=Script(plan(task("x"), task("y", "x"))), store=store)
    outer = runner_of(way(inner), store=store)
    await start(outer, task("a"), approve_plan=ask_later)
    for text, answer in {"Before it began.": YES, "While it waited.": "this"}.items():
        await store.tell("job", text, None if answer is YES else "a")
        await store.answer("job", (await store.questions("job"))[0].id, answer)
        result = await outer.resume("job")
    assert result.success
    said = ("Before it began.", "While it runs.", "While it waited.")
    assert [prompts[0].count(text) for text in said] == [1, 1, 1]


async def test_outside_a_run_the_tool_says_that_the_team_waits_and_on_what(store):
    shop = Shop(tool_call("refund", amount=5))
    said = await shop.runner(store=store).as_tool()("Refund it")
    (run,) = await store.runs()
    (question,) = await store.questions(run.run_id)
    assert said.startswith("The team did not finish (waiting): it needs a person's answer.")
    assert f'- {question.id}: May "refund" be called?' in said
    assert ('{"amount": 5}' in said, f'resume the run "{run.run_id}"' in said) == (True, True)
