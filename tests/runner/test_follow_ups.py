"""`resume(run_id, message=...)`, after each way in which a run can end."""

import anyio
import pytest
from pydantic import BaseModel

from teamrunner import (
    Budget,
    FatalError,
    GitWorktrees,
    PlanRefused,
    PrivateCopies,
    SQLiteStore,
    TeamConfigError,
    Verdict,
    ask_later,
    current_call,
)
from tests.support.repositories import small_project
from tests.support.teams import Script, echo, ids, plan, task
from tests.support.verified import own_file, read, run, runner_of, says_good, warnings_in, write

pytestmark = pytest.mark.anyio
MORE = "Now add tests"
FENCED = f"<follow-up>\n{MORE}\n</follow-up>"


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "runs.db")


async def start(runner, *tasks, **options):
    return (await run(runner, *tasks, run_id="job", **options))[0]


async def test_the_lead_builds_on_done_work_and_everyone_sees_the_message(store):
    lead = Script(plan(task("a")), plan(task("b", "a")))
    worker, reviewer = Script(echo), Script("APPROVED")
    runner = runner_of(worker, lead=lead, reviewer=reviewer, store=store, max_tasks=1)
    await start(runner)
    result = await runner.resume("job", message=MORE)

    assert (result.success, result.output) == (True, "did a\n\ndid b")
    assert all(text in lead.prompts[1] for text in ("The goal", "a: did a"))
    for script in (lead, worker, reviewer):
        assert [FENCED in prompt for prompt in script.prompts] == [False, True]
    assert len({call.key for script in (lead, worker, reviewer) for call in script.calls}) == 6
    assert await store.result("job") == result == await runner.resume("job")
    followed = [event.type async for event in store.follow("job")]
    assert (followed.count("run_ended"), followed[-1]) == (2, "run_ended")


async def test_the_form_of_the_plan_has_no_id_that_is_taken(store):
    runner = runner_of(echo, lead=(lead := Script(plan(task("b")))), store=store)
    await start(runner, task("1"), task("2"))
    await runner.resume("job", message=MORE)
    assert '{"tasks":[{"id":3,' in lead.prompts[0]


async def test_a_typed_output_and_the_final_checks_are_made_again(store):
    class Count(BaseModel):
        good: int

    checked = []

    async def check(output, workspace):
        checked.append(output)
        return Verdict(True)

    lead = Script('{"good": 1}', plan(task("b")), '{"good": 2}')
    runner = runner_of(echo, lead=lead, store=store, final_checks=[check])
    await start(runner, "A", output_type=Count)
    result = await runner.resume("job", message=MORE, output_type=Count)
    assert (result.parsed(Count).good, checked) == (2, ['{"good": 1}', '{"good": 2}'])
    assert FENCED in lead.prompts[2]


@pytest.mark.parametrize(("replaces", "reason"), [(["a"], "done"), ([], "max_rounds")])
async def test_a_failed_task_stays_failed_unless_the_lead_replaces_it(store, replaces, reason):
    lead = Script(plan(task("b", replaces=replaces)))
    runner = runner_of(Script("", echo), lead=lead, store=store, max_rounds=1)
    assert (await start(runner, task("a"))).stop_reason == "max_rounds"
    assert (await runner.resume("job", message=MORE)).stop_reason == reason


async def test_the_lead_sees_the_final_check_that_failed(store):
    lead = Script(plan(task("good")))
    runner = runner_of(echo, lead=lead, store=store, final_checks=[says_good])
    assert (await start(runner, "A")).stop_reason == "checks_failed"
    assert (await runner.resume("job", message=MORE)).success
    assert "Say good." in lead.prompts[0]


async def test_no_task_is_no_answer_and_a_plain_resume_asks_again(store):
    lead = Script(*[plan()] * 3, plan(task("b")))
    runner = runner_of(echo, lead=lead, store=store)
    await start(runner, task("a"))
    result = await runner.resume("job", message=MORE)
    assert (result.stop_reason, ids(result.done_tasks)) == ("error", ["a"])
    assert "nobody would act on the follow-up" in result.error
    assert ids((await runner.resume("job")).done_tasks) == ["a", "b"]


async def test_no_task_will_do_if_unfinished_work_reads_the_message(store):
    runner = runner_of(worker := Script(echo), lead=Script(plan()), store=store)
    assert (await start(runner, "A", "B", budget=Budget(max_calls=1))).stop_reason == "budget"
    assert (await runner.resume("job", message=MORE)).stop_reason == "budget"
    assert (await runner.resume("job", budget=Budget(max_calls=9))).success
    assert FENCED in worker.prompts[1]
    assert "added no task" in warnings_in(await store.events("job"))[0]


async def test_a_message_counts_once_until_it_is_met_and_may_then_be_given_again(store):
    lead = Script(FatalError("no key"), plan(task("b")), plan(task("c")))
    runner = runner_of(echo, lead=lead, store=store)
    await start(runner, task("a"))
    results = [await runner.resume("job", message=MORE) for _ in range(3)]
    assert [len(result.done_tasks) for result in results] == [1, 2, 3]
    assert [prompt.count(MORE) for prompt in lead.prompts] == [1, 1, 2]


async def test_a_run_that_was_stopped_before_its_plan_gets_one_for_goal_and_message(store):
    async def interrupts(prompt):
        scope.cancel()
        await anyio.sleep_forever()

    runner = runner_of(echo, lead=(lead := Script(interrupts, plan(task("a")))), store=store)
    with anyio.CancelScope() as scope:
        await start(runner)
    await store.cancel("job")
    assert (await runner.resume("job", message=MORE)).success
    assert FENCED in lead.prompts[1]


async def test_a_task_that_waits_keeps_its_question_while_the_follow_up_is_done(store):
    async def asks(prompt):
        return await current_call().ask("Which colour?")

    runner = runner_of(Script(asks, echo, asks), lead=Script(plan(task("b"))), store=store)
    (question,) = (await start(runner, task("a"))).questions
    result = await runner.resume("job", message=MORE)
    assert (ids(result.done_tasks), result.questions) == (["b"], [question])
    await store.answer("job", question.id, "teal")
    assert (await runner.resume("job")).output == "teal\n\ndid b"


@pytest.mark.parametrize("approved", [False, True])
async def test_a_plan_that_waits_goes_back_to_the_lead_unless_it_was_approved(store, approved):
    runner = runner_of(echo, lead=Script(plan(task("a")), plan(task("b"))), store=store)
    (first,) = (await start(runner, approve_plan=ask_later)).questions
    if approved:
        await store.answer("job", first.id, Verdict(True))
    (second,) = (await runner.resume("job", message=MORE)).questions
    assert ids(second.plan) == ["b"]
    await store.answer("job", second.id, Verdict(True))
    assert ids((await runner.resume("job")).done_tasks) == ["a"] * approved + ["b"]


@pytest.mark.parametrize("refusals", [[PlanRefused("no")], [Verdict(False, "no")] * 5])
async def test_after_a_refusal_the_lead_has_its_tries_afresh(store, refusals):
    verdicts = iter([*refusals, Verdict(False, "not yet"), Verdict(True)])

    async def approve(tasks):
        if isinstance(verdict := next(verdicts), Exception):
            raise verdict
        return verdict

    runner = runner_of(echo, lead=Script(plan(task("a"))), store=store)
    assert (await start(runner, approve_plan=approve)).stop_reason == "plan_refused"
    assert (await runner.resume("job", message=MORE, approve_plan=approve)).success


async def test_with_no_lead_the_message_is_a_task_behind_another_try_of_what_failed(store):
    runner = runner_of(worker := Script(echo, "", echo), store=store, max_rounds=1)
    await start(runner, task("a"), task("b"))
    result = await runner.resume("job", message=MORE)
    assert (result.success, result.output) == (True, f"did a\n\ndid b\n\ndid {MORE}")
    assert all(text in worker.prompts[-1] for text in ("did a", "did b"))


async def test_a_run_takes_only_so_many_follow_ups(store, monkeypatch):
    monkeypatch.setattr("teamrunner.core.inbox.MAX_FOLLOW_UPS", 1)
    await start(runner := runner_of(echo, store=store), "A")
    await runner.resume("job", message=MORE)
    with pytest.raises(TeamConfigError, match="1 follow-ups, which is the most"):
        await runner.resume("job", message="More")
    assert (await store.result("job")).success


async def test_a_follow_up_may_change_the_tests_and_builds_on_the_landed_files(store, tmp_path):
    async def changes_tests(prompt):
        return await write({"test_it.py": f"# {await read('a.txt')}"})

    async def passes(task, workspace):
        return Verdict(task.id == "a" or "done" in await read("test_it.py", workspace))

    await (folder := anyio.Path(tmp_path, "app")).mkdir()
    await (folder / "test_it.py").write_text("# old\n")
    lead = Script(plan(task("b", changes_tests=True)))
    options = {"store": store, "checks": [passes], "isolation": PrivateCopies(folder)}
    runner = runner_of(Script(own_file, changes_tests), lead=lead, **options)
    await start(runner, task("a"))
    result = await runner.resume("job", message="Now change the tests")
    assert (result.success, result.changed_files) == (True, ["a.txt", "test_it.py"])
    assert await read("test_it.py", folder) == "# done\n"
    assert "changes_tests" in lead.prompts[0]


async def test_with_worktrees_a_follow_up_lands_on_the_same_branch(store, monkeypatch, tmp_path):
    repo = small_project(monkeypatch, tmp_path)
    runner = runner_of(own_file, store=store, isolation=GitWorktrees(repo))
    first = await start(runner, task("a"))
    result = await runner.resume("job", message=MORE)
    assert (result.success, result.branch) == (True, first.branch)
    assert result.changed_files == ["a.txt", "follow-up-1.txt"]
