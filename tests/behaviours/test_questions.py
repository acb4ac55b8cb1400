"""Approvals and free questions, wherever the run lives."""

import asyncio

import anyio
import anyio.to_thread
import pytest

from teamrunner import (
    Budget,
    FatalError,
    InboxError,
    UnknownRunError,
    Verdict,
    ask_later,
    current_call,
)
from teamrunner.testing import tool_call
from tests.behaviours.teams import Hold, Shop, asks
from tests.support.teams import Script, echo, ids, plan, runner_of, task

pytestmark = pytest.mark.anyio
YES = Verdict(True)


async def test_a_plan_waits_and_its_feedback_goes_to_the_lead(host):
    await host.serve(echo, lead=(lead := Script(plan(task("a")), plan(task("b")))))
    result = await host.run(approve_plan=ask_later)
    for answer, planned in ((Verdict(False, "Shorter."), ["a"]), (YES, ["b"])):
        (question,) = result.questions
        assert (question.kind, question.member_id, ids(question.plan)) == ("plan", "lead", planned)
        with pytest.raises(InboxError, match="asks for approval"):
            await host.answer(question.id, "yes")
        await host.answer(question.id, answer)
        result = await host.resume()
    assert (ids(result.done_tasks), "Shorter." in lead.prompts[1]) == (["b"], True)


async def test_an_approved_tool_call_runs_once_and_no_model_call_is_paid_again(host):
    shop = Shop(tool_call("look"), tool_call("refund", amount=5))
    await host.serve(None, agent=shop.agent)
    waiting = await host.run(task("a"), budget=Budget(max_calls=3))
    (question,) = waiting.questions
    assert (waiting.stop_reason, shop.done) == ("waiting", ["look"])
    assert (question.kind, question.tool, question.arguments) == ("tool", "refund", {"amount": 5})
    assert (await host.resume()).questions == await host.questions() == [question]

    await host.answer(question.id, YES)
    assert await host.questions() == []
    result = await host.resume()
    assert (result.output, shop.done) == ("found | refunded 5", ["look", 5])
    assert (len(shop.model.requests), result.usage.calls, result.rounds) == (3, 3, 1)
    uses = result.done_tasks[0].history[0].tool_calls
    assert [(use.tool, use.succeeded) for use in uses] == [("look", True), ("refund", True)]


async def test_each_call_of_a_turn_has_its_own_approval_and_a_no_reaches_the_model(host):
    shop = Shop([tool_call("refund", amount=5), tool_call("look"), tool_call("refund", amount=6)])
    await host.serve(None, agent=shop.agent)
    first, second = sorted((await host.run("a")).questions, key=lambda q: q.arguments["amount"])
    await host.answer(second.id, YES)
    assert (await host.resume()).questions == [first]
    await host.answer(first.id, Verdict(False, "Offer a voucher."))
    assert "Offer a voucher." in (await host.resume()).output
    assert shop.done == ["look", 6]


async def test_an_approved_tool_that_asks_starts_again_on_the_same_approval(host):
    await host.serve(None, agent=(shop := Shop(tool_call("pay"))).agent)
    result = await host.run("a")
    for answer in (YES, "savings"):
        (question,) = result.questions
        await host.answer(question.id, answer)
        result = await host.resume()
    assert (result.output, shop.done) == ("paid", ["savings"])


async def test_an_approver_answers_in_the_process_and_one_that_raises_does_not(host):
    async def approver(request):
        if request.arguments["amount"] > 5:
            raise ConnectionError("chat is down")
        return True

    shop = Shop(tool_call("refund", amount=5), tool_call("refund", amount=6), approver=approver)
    await host.serve(None, agent=shop.agent)
    (question,) = (await host.run("a")).questions
    assert (question.arguments, shop.done) == ({"amount": 6}, [5])
    answered = [event for event in await host.events() if event.type == "question_answered"]
    assert [event.answer for event in answered] == [YES]


async def test_the_inbox_can_answer_while_an_approver_is_still_deciding(host):
    async def on_event(event):
        if event.type == "call_waiting":
            await host.answer(event.question_ids[0], YES)

    shop = Shop(tool_call("refund", amount=5), approver=lambda request: anyio.sleep_forever())
    await host.serve(None, agent=shop.agent)
    assert ((await host.run("a", on_event=on_event)).output, shop.done) == ("refunded 5", [5])


async def test_a_call_that_waits_holds_no_slot_and_starts_again_only_on_an_answer(host):
    await host.serve(worker := Script(asks))
    result = await host.run(task("ask"), task("other"), task("later", "ask"))
    assert (result.stop_reason, ids(result.done_tasks)) == ("waiting", ["other"])
    assert ((await host.resume()).stop_reason, len(worker.calls)) == ("waiting", 2)
    await host.answer(result.questions[0].id, "blue")
    result = await host.resume()
    assert (result.success, result.rounds, result.done_tasks[0].result) == (True, 1, "blue")


async def test_an_answer_is_acted_on_while_other_tasks_work(host):
    async def worker(prompt):
        if current_call().task.id == "slow":
            return await hold()
        answer = await asks(prompt)
        hold.open.set()
        return answer

    async def on_event(event):
        if event.type == "call_waiting":
            (question,) = await host.questions()
            await host.answer(question.id, "blue")

    hold = Hold()
    await host.serve(worker, concurrency=2)
    assert (await host.run(task("slow"), task("ask"), on_event=on_event)).output == "held\n\nblue"


async def test_a_reviewer_and_a_check_can_ask_too(host):
    async def check(task, workspace):
        return Verdict(await current_call().ask("Fine?") == "yes")

    async def reviewer(prompt):
        return await current_call().ask("Your verdict?")

    await host.serve(worker := Script("done"), reviewer=reviewer, checks=[check])
    result = await host.run("a")
    for answer in ("yes", "APPROVED"):
        await host.answer(result.questions[0].id, answer)
        result = await host.resume()
    assert (result.success, len(worker.calls)) == (True, 1)


async def test_a_team_that_is_a_member_asks_through_the_outer_run(host):
    await host.serve(runner_of(asks).as_tool(tasks=[task("ask")]))
    await host.answer((await host.run("a")).questions[0].id, "blue")
    assert (await host.resume()).output == "blue"


async def test_a_thread_can_ask_from_an_event_loop_of_its_own(host):
    async def worker(prompt):
        return await anyio.to_thread.run_sync(anyio.run, current_call().ask, "Which?")

    await host.serve(worker)
    await host.answer((await host.run("a")).questions[0].id, "this")
    assert (await host.resume()).output == "this"


async def test_of_answers_that_race_just_the_one_that_is_not_refused_counts(host):
    await host.serve(asks)
    (question,) = (await host.run(task("ask"))).questions
    texts = "abcdefghijkl"
    sent = (host.answer(question.id, text) for text in texts)
    errors = await asyncio.gather(*sent, return_exceptions=True)
    counted = [text for text, error in zip(texts, errors, strict=True) if error is None]
    assert [(await host.resume()).output] == counted
    assert {(type(error), str(error)) for error in errors if error} == {
        (InboxError, f'question "{question.id}" has been answered already')
    }
    with pytest.raises(InboxError, match="has been answered already"):
        await host.answer(question.id, "late")


async def test_an_answer_that_races_a_cancel_counts_once_or_is_refused(host):
    shop = Shop(tool_call("refund", amount=5))
    await host.serve(None, agent=shop.agent)
    (question,) = (await host.run("a")).questions
    racing = host.answer(question.id, YES), host.cancel()
    refusal, _ = await asyncio.gather(*racing, return_exceptions=True)
    # The first resume may only take the cancel.
    await host.resume()
    result = await host.resume()
    if refusal:
        assert "the run was cancelled" in str(refusal)
        assert (result.questions, shop.done) == ([question], [])
    else:
        assert (result.success, shop.done) == (True, [5])


async def test_a_cancelled_run_takes_no_answer_until_it_is_resumed(host):
    await host.serve(asks)
    (question,) = (await host.run(task("ask"))).questions
    await host.cancel()
    assert await host.questions() == []
    with pytest.raises(InboxError, match="the run was cancelled"):
        await host.answer(question.id, "blue")
    await host.resume()
    assert (await host.resume()).questions == [question]


async def test_a_run_that_has_stopped_for_another_reason_keeps_one_answer_for_its_resume(host):
    async def worker(prompt):
        if current_call().task.id == "slow":
            return await hold()
        return await asks(prompt)

    async def on_event(event):
        if event.type == "call_waiting":
            hold.open.set()

    async def check(task, workspace):
        if task.id == "slow" and not failed:
            failed.append(FatalError("no credit"))
            raise failed[0]
        return YES

    hold, failed = Hold(), []
    await host.serve(worker, concurrency=2, checks=[check])
    result = await host.run(task("ask"), task("slow"), on_event=on_event)
    assert result.stop_reason == "error"
    sent = (host.answer(result.questions[0].id, text) for text in "abc")
    errors = await asyncio.gather(*sent, return_exceptions=True)
    assert (sorted(map(bool, errors)), await host.questions()) == ([False, True, True], [])
    assert (await host.resume()).done_tasks[0].result == "abc"[errors.index(None)]


async def test_a_bad_answer_is_refused_and_one_at_the_limit_is_taken(host):
    await host.serve(asks)
    with pytest.raises(UnknownRunError):
        await host.answer("any", "blue")
    (question,) = (await host.run(task("ask"))).questions
    for id_, value, said in [
        ("nope", "blue", 'no question "nope"; the open ones are'),
        (question.id, YES, "takes text, not a Verdict"),
        (question.id, True, "must be text or a Verdict, not bool"),
        (question.id, " ", "the answer is empty"),
        (question.id, "x" * 100_001, "shorten it to 100,000"),
    ]:
        with pytest.raises(InboxError, match=said):
            await host.answer(id_, value)
    assert await host.questions() == [question]
    await host.answer(question.id, longest := "\U0001f600" * 100_000)
    assert (await host.resume()).output == longest


async def test_waiting_counts_towards_no_time_limit(host):
    await host.serve(asks)
    (question,) = (await host.run(task("ask"), budget=Budget(max_seconds=600))).questions
    await host.answer(question.id, "blue")
    await host.resume()
    events = await host.events()
    stopped = next(event for event in events if event.type == "run_ended")
    resumed = next(event for event in events if event.type == "run_resumed")
    assert resumed.running_seconds <= stopped.time - events[0].time < resumed.time - events[0].time
