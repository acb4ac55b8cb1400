"""Runs that wait for a person: approvals and free questions, answered now or much later."""

import asyncio
from functools import partial

import anyio
import anyio.to_thread
import pytest

from teamrunner import (
    Agent,
    Budget,
    InboxError,
    Permissions,
    SQLiteStore,
    Verdict,
    ask_later,
    current_call,
)
from teamrunner.testing import ScriptedModel, tool_call
from tests.support.teams import Script, echo, hang, ids, plan, task
from tests.support.verified import run, runner_of, warnings_in

pytestmark = pytest.mark.anyio
YES = Verdict(True)


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "runs.db")


async def asks(prompt):
    call = current_call()
    return await call.ask("Which colour?") if call.task.id.startswith("ask") else "plain"


class Shop:
    """A built-in worker whose `refund` needs approval. It makes `turn`, and reports the results."""

    def __init__(self, turn, approver=ask_later):
        self.done = []

        async def refund(amount: int) -> str:
            """Pay back."""
            self.done.append(amount)
            return f"refunded {amount}"

        async def look() -> str:
            """Look the order up."""
            await anyio.sleep(0.01)
            self.done.append("look")
            return "order found"

        async def pay() -> str:
            """Pay an account that a person names."""
            self.done.append(await current_call().ask("Which account?"))
            return "paid"

        async def stall() -> str:
            """Never return."""
            return await anyio.sleep_forever()

        def reply(request):
            results = [each.text for each in request.messages if each.role == "tool"]
            return " | ".join(results) or turn

        self.model = ScriptedModel(reply)
        rules = Permissions(ask=["refund", "pay"])
        tools = [refund, look, pay, stall]
        self.agent = Agent(self.model, tools=tools, approver=approver, permissions=rules)

    def runner(self, **options):
        runner = runner_of(None, **options)
        runner.team.add_member("worker", "worker")
        runner.bind_agent("worker", self.agent, None, "worker")
        return runner


async def start(runner, *tasks, **options):
    return (await run(runner, *tasks, run_id="job", **options))[0]


async def test_an_approved_tool_call_runs_once_and_no_model_call_is_paid_again(store):
    shop = Shop(tool_call("refund", amount=5))
    waiting = await start(shop.runner(store=store), task("a"))
    (question,) = waiting.questions
    assert (waiting.stop_reason, waiting.success, shop.done) == ("waiting", False, [])
    assert (question.kind, question.tool, question.arguments) == ("tool", "refund", {"amount": 5})
    assert (question.task_id, question.member_id) == ("a", "worker")

    assert (await shop.runner(store=store).resume("job")).questions == [question]
    assert await store.questions("job") == [question]
    await store.answer("job", question.id, YES)
    assert await store.questions("job") == []
    result = await shop.runner(store=store).resume("job")
    assert (result.output, shop.done, len(shop.model.requests)) == ("refunded 5", [5], 2)
    (attempt,) = result.done_tasks[0].history
    assert [(use.tool, use.succeeded) for use in attempt.tool_calls] == [("refund", True)]


@pytest.mark.parametrize(("approved", "done"), [(False, []), (True, [5])])
async def test_the_feedback_of_a_verdict_reaches_the_model(store, approved, done):
    shop = Shop(tool_call("refund", amount=5))
    (question,) = (await start(shop.runner(store=store), "a")).questions
    await store.answer("job", question.id, Verdict(approved, "Offer a voucher too."))
    result = await shop.runner(store=store).resume("job")
    assert ("Offer a voucher too." in result.output, shop.done) == (True, done)


async def test_the_other_calls_of_the_turn_end_first_and_each_approval_is_its_own(store):
    shop = Shop([tool_call("refund", amount=5), tool_call("look"), tool_call("refund", amount=5)])
    first, second = (await start(shop.runner(store=store), "a")).questions
    await store.answer("job", second.id, YES)
    assert (await shop.runner(store=store).resume("job")).questions == [first]
    assert shop.done == ["look", 5]
    await store.answer("job", first.id, Verdict(False))
    assert (await shop.runner(store=store).resume("job")).success
    assert shop.done == ["look", 5]


async def test_an_approved_tool_that_asks_starts_again_on_the_same_approval(store):
    shop = Shop(tool_call("pay"))
    result = await start(shop.runner(store=store), "a")
    for answer in (YES, "savings"):
        (question,) = result.questions
        await store.answer("job", question.id, answer)
        result = await shop.runner(store=store).resume("job")
    assert (result.output, shop.done) == ("paid", ["savings"])


async def test_an_approver_that_raises_leaves_the_question_open_for_the_next_one(store, caplog):
    async def broken(request):
        raise ConnectionError("chat is down")

    async def agrees(request):
        return True

    shop = Shop(tool_call("refund", amount=5), broken)
    result, events = await run(shop.runner(store=store), "a", run_id="job")
    assert (result.stop_reason, len(result.questions)) == ("waiting", 1)
    assert "the approver failed with ConnectionError" in warnings_in(events)[0]
    assert "chat is down" in caplog.text
    shop = Shop(None, agrees)
    assert (await shop.runner(store=store).resume("job")).output == "refunded 5"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_approver_whose_future_is_cancelled_leaves_the_question_open(store):
    async def dropped(request):
        (reply := asyncio.Future()).cancel()
        return await reply

    shop = Shop(tool_call("refund", amount=5), dropped)
    assert (len((await start(shop.runner(store=store), "a")).questions), shop.done) == (1, [])


async def test_the_inbox_can_answer_while_an_approver_is_still_deciding(store):
    async def on_event(event):
        if event.type == "call_waiting":
            (question,) = await store.questions("job")
            await store.answer("job", question.id, YES)

    shop = Shop(tool_call("refund", amount=5), lambda request: anyio.sleep_forever())
    runner = shop.runner(store=store)
    result = await runner.run_until_done("Goal", tasks=["a"], run_id="job", on_event=on_event)
    assert result.output == "refunded 5"


async def test_a_call_that_has_its_approval_and_lacks_a_slot_is_not_said_to_need_a_person():
    async def approver(request):
        if current_call().task.id == "first":
            await second_asks.wait()
        else:
            second_asks.set()
            await first_is_answered.wait()
            await anyio.wait_all_tasks_blocked()
        return True

    async def on_event(event):
        if event.type == "question_answered":
            first_is_answered.set()
        if event.type == "call_waiting":
            attended.add(event.attended)

    second_asks, first_is_answered, attended = anyio.Event(), anyio.Event(), set()
    runner = Shop(tool_call("refund", amount=5), approver).runner()
    result = await runner.run_until_done("Go", tasks=[task("first"), "second"], on_event=on_event)
    assert (result.success, attended) == (True, {True})


async def test_a_call_that_waits_holds_no_slot_and_is_not_started_again_without_an_answer(store):
    worker = Script(asks)
    runner = runner_of(worker, store=store)
    result = await start(runner, task("ask"), task("other"), task("later", "ask"))
    assert (result.stop_reason, ids(result.done_tasks)) == ("waiting", ["other"])
    assert (await runner.resume("job")).stop_reason == "waiting"
    assert len(worker.calls) == 2

    await store.answer("job", result.questions[0].id, "blue")
    result = await runner.resume("job")
    assert (result.success, result.rounds, result.done_tasks[0].result) == (True, 1, "blue")


async def test_answered_calls_keep_to_the_members_concurrency():
    busy = most = 0

    async def worker(prompt):
        nonlocal busy, most
        answer = await current_call().ask("Which?")
        most = max(most, busy := busy + 1)
        await anyio.sleep(0.01)
        busy -= 1
        return answer

    async with runner_of(worker, concurrency=2).stream("Goal", tasks=list("abcde")) as stream:
        async for event in stream:
            if event.type == "call_waiting" and len(stream.questions) == 5:
                for question in stream.questions:
                    await stream.answer(question.id, question.task_id)
    assert (stream.result.success, most) == (True, 2)


async def test_waiting_counts_towards_no_time_limit():
    runner = runner_of(asks, call_timeout=0.3)
    async with runner.stream("Goal", tasks=[task("ask")], budget=Budget(max_seconds=0.3)) as stream:
        async for event in stream:
            if event.type == "call_waiting":
                await anyio.sleep(0.4)
                await stream.answer(event.question_ids[0], "blue")
    assert stream.result.output == "blue"


async def test_a_stream_with_a_store_lets_its_reader_answer_before_it_stops(store):
    async with runner_of(asks, store=store).stream("Goal", tasks=[task("ask")]) as stream:
        async for event in stream:
            if event.type == "question_asked":
                await anyio.sleep(0.05)
                await stream.answer(event.question.id, "blue")
    assert stream.result.output == "blue"


async def test_a_plan_waits_and_its_feedback_goes_to_the_lead(store):
    lead = Script(plan(task("a")), plan(task("b")))
    runner = runner_of(echo, lead=lead, store=store)
    result = await start(runner, approve_plan=ask_later)
    for answer, planned in ((Verdict(False, "Shorter."), ["a"]), (YES, ["b"])):
        (question,) = result.questions
        assert (question.kind, question.member_id, ids(question.plan)) == ("plan", "lead", planned)
        await store.answer("job", question.id, answer)
        result = await runner.resume("job")
    assert (ids(result.done_tasks), "Shorter." in lead.prompts[1]) == (["b"], True)


async def test_a_reviewer_and_a_check_can_ask_too(store):
    async def check(task, workspace):
        return Verdict(await current_call().ask("Fine?") == "yes")

    async def reviewer(prompt):
        return await current_call().ask("Your verdict?")

    worker = Script("done")
    runner = runner_of(worker, reviewer=reviewer, checks=[check], store=store)
    result = await start(runner, "a")
    for answer in ("yes", "APPROVED"):
        await store.answer("job", result.questions[0].id, answer)
        result = await runner.resume("job")
    assert (result.success, len(worker.calls)) == (True, 1)


async def test_a_thread_can_ask_from_an_event_loop_of_its_own():
    async def worker(prompt):
        return await anyio.to_thread.run_sync(anyio.run, current_call().ask, "Which?")

    async with runner_of(worker).stream("Goal", tasks=["a"]) as stream:
        async for event in stream:
            if event.type == "question_asked":
                await stream.answer(event.question.id, "this")
    assert stream.result.output == "this"


async def test_a_thread_that_asks_lets_the_run_stop_and_has_its_answer_later(store):
    async def worker(prompt):
        return await anyio.to_thread.run_sync(anyio.run, current_call().ask, "Which?")

    runner = runner_of(worker, store=store)
    (question,) = (await start(runner, "a")).questions
    await store.answer("job", question.id, "this")
    result = await runner.resume("job")
    assert (result.output, result.rounds) == ("this", 1)


async def test_a_call_can_give_up_on_its_question():
    async def worker(prompt):
        with anyio.move_on_after(0.02):
            return await current_call().ask("Which?")
        return "my own choice"

    async with runner_of(worker).stream("Goal", tasks=["a", "b"]) as stream:
        async for _ in stream:
            pass
    assert (stream.result.success, stream.result.questions) == (True, [])


async def test_of_answers_that_race_just_the_one_that_is_not_refused_counts(store):
    runner, counted = runner_of(asks, store=store), []
    (question,) = (await start(runner, task("ask"))).questions

    async def answer(text):
        try:
            await store.answer("job", question.id, text)
        except InboxError as error:
            assert "has been answered already" in str(error)  # noqa: PT017
        else:
            counted.append(text)

    async with anyio.create_task_group() as group:
        for text in "abcdef":
            group.start_soon(answer, text)
    assert [(await runner.resume("job")).output] == counted
    with pytest.raises(InboxError, match="has been answered already"):
        await store.answer("job", question.id, "late")


@pytest.mark.parametrize(
    ("id_", "value", "said"),
    [
        ("nope", "blue", 'no question "nope"; the open ones are'),
        (None, YES, "takes text, not a Verdict"),
        (None, True, "must be text or a Verdict, not bool"),
        (None, " ", "the answer is empty"),
        (None, "x" * 100_001, "shorten it to 100,000"),
    ],
    ids=range(5),
)
async def test_a_bad_answer_is_refused_and_the_question_stays_open(store, id_, value, said):
    (question,) = (await start(runner_of(asks, store=store), task("ask"))).questions
    with pytest.raises(InboxError, match=said):
        await store.answer("job", id_ or question.id, value)
    assert await store.questions("job") == [question]


async def test_text_never_approves(store):
    (question,) = (await start(runner_of(echo, store=store), "a", approve_plan=ask_later)).questions
    with pytest.raises(InboxError, match="asks for approval"):
        await store.answer("job", question.id, "yes")


async def test_a_cancel_behind_an_answer_keeps_the_tool_from_running_until_a_later_resume(store):
    shop = Shop(tool_call("refund", amount=5))
    (question,) = (await start(shop.runner(store=store), "a")).questions
    await store.answer("job", question.id, YES)
    await store.cancel("job")
    assert (await shop.runner(store=store).resume("job")).stop_reason == "cancelled"
    assert shop.done == []
    assert (await shop.runner(store=store).resume("job")).success
    assert shop.done == [5]


async def test_a_cancelled_run_has_no_questions_and_takes_no_answer(store):
    (question,) = (await start(runner_of(asks, store=store), task("ask"))).questions
    await store.cancel("job")
    assert await store.questions("job") == []
    with pytest.raises(InboxError, match="the run was cancelled"):
        await store.answer("job", question.id, "blue")


async def test_a_running_run_is_cancelled_through_the_store_and_a_second_cancel_is_not_kept(store):
    async def worker(prompt):
        if len(script.calls) == 1:
            await SQLiteStore(store.path).cancel("job")
            await anyio.sleep_forever()
        return "done"

    runner = runner_of(script := Script(worker), store=store)
    assert (await start(runner, "a")).stop_reason == "cancelled"
    await store.cancel("job")
    assert (await runner.resume("job")).success


async def test_only_a_stop_that_nobody_meant_is_marked_as_an_interruption(store):
    async def worker(prompt):
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await start(runner_of(worker, store=store), "a")
    async with runner_of(hang, store=store).stream("Goal", tasks=["a"], run_id="left"):
        pass
    lasts = [(await store.events(run_id))[-1] for run_id in ("job", "left")]
    assert [(last.stop_reason, last.interrupted) for last in lasts] == [
        ("cancelled", True),
        ("cancelled", False),
    ]


async def test_a_tool_that_hangs_beside_an_open_question_meets_the_time_out(store):
    shop = Shop([tool_call("refund", amount=5), tool_call("stall")])
    with anyio.fail_after(10):
        result = await start(shop.runner(store=store, call_timeout=0.05, max_rounds=1), "a")
    assert (result.stop_reason, result.questions) == ("max_rounds", [])


async def test_a_check_that_runs_again_after_a_deploy_asks_again(store):
    async def signed_off(output, workspace):
        return Verdict(await current_call().ask("Ship it?") == "yes")

    async def added(output, workspace):
        return Verdict(True)

    async def reviewer(prompt):
        await current_call().ask("Is it good?")
        return "APPROVED"

    def runner(*checks):
        return runner_of(echo, reviewer=reviewer, checks=checks, store=store)

    (first,) = (await start(runner(signed_off), "a")).questions
    await store.answer("job", first.id, "yes")
    await runner(signed_off).resume("job")
    for _ in range(3):
        for question in (result := await runner(signed_off, added).resume("job")).questions:
            await store.answer("job", question.id, "yes")
    assert result.success


@pytest.mark.parametrize("way", ["stream", "store"])
async def test_the_runs_secrets_are_masked_in_answers_and_guidance(store, monkeypatch, way):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-0123456789abcdefghijklmnop")
    shop = Shop(tool_call("pay"))

    async def reply_to(question, answer, tell):
        await tell(f"Use {key}")
        await answer(question.id, key if question.kind == "text" else Verdict(True, key))

    runner = shop.runner(store=store)
    if way == "stream":
        async with runner.stream("Goal", tasks=["a"], run_id="job") as stream:
            async for event in stream:
                if event.type == "question_asked":
                    await reply_to(event.question, stream.answer, stream.tell)
    else:
        await start(runner, "a")
        while questions := await store.questions("job"):
            await reply_to(questions[0], partial(store.answer, "job"), partial(store.tell, "job"))
            await runner.resume("job")
    events = await store.events("job")
    assert (events[-1].stop_reason, key in repr((events, shop.model.requests))) == ("done", False)
    assert "a secret of the run" in warnings_in(events)[0]
