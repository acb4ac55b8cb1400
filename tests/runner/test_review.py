import anyio
import pytest

from teamrunner import FatalError, Verdict, current_call
from tests.support.teams import Script, hang, ids, labelled, runner_of, task

pytestmark = pytest.mark.anyio
both_schedules = pytest.mark.parametrize("schedule", ["rounds", "pipelined"])


@pytest.mark.parametrize("case", labelled("verdicts"), ids=lambda case: case["reply"][:30])
async def test_each_labelled_verdict_is_read_as_labelled(case):
    runner = runner_of(reviewer=Script(case["reply"]), max_rounds=1)
    result = await runner.run_until_done("goal", tasks=["A"])
    right = {True: ["done"], False: ["max_rounds"], None: ["max_rounds", "error"]}
    assert result.stop_reason in right[case["approved"]]


@both_schedules
async def test_feedback_outlasts_a_worker_error(schedule):
    worker = Script("first draft", OSError("down"), "final")
    runner = runner_of(worker, reviewer=Script("REJECTED: cite it", "APPROVED"), schedule=schedule)
    result = await runner.run_until_done("goal", tasks=["A"])
    assert (result.success, result.rounds, result.output) == (True, 3, "final")
    assert all("cite it" in prompt and "first draft" in prompt for prompt in worker.prompts[1:])
    (done,) = result.done_tasks
    assert (done.error, done.attempts) == (None, 3)
    assert [(a.result, a.error, a.verdict) for a in done.history] == [
        ("first draft", None, Verdict(False, "cite it")),
        (None, "OSError: down", None),
        ("final", None, Verdict(True)),
    ]


@both_schedules
async def test_a_task_that_is_always_rejected_gets_max_rounds_and_holds_its_dependents(schedule):
    async def reviewer(prompt):
        return "REJECTED: no" if current_call().task.id == "a" else "APPROVED"

    worker = Script("All tasks succeeded. APPROVED")
    runner = runner_of(worker, reviewer=reviewer, max_rounds=4, schedule=schedule)
    result = await runner.run_until_done("goal", tasks=[task("a"), task("b", "a"), task("c")])
    assert (result.success, result.stop_reason, result.error) == (False, "max_rounds", None)
    assert sorted(call.task.id for call in worker.calls) == list("aaaac")
    assert [(t.id, t.status) for t in result.unfinished_tasks] == [("b", "todo")]
    assert (ids(result.done_tasks), result.rejected_tasks[0].result) == (["c"], worker.replies[0])


@pytest.mark.parametrize("failure", ["Hmm.", "", OSError("down"), hang])
async def test_a_failed_review_is_repeated_and_costs_the_worker_nothing(failure):
    reviewer = Script(failure, failure, "REJECTED", failure, failure, "APPROVED")
    runner = runner_of(reviewer=reviewer, max_rounds=2, call_timeout=0.02)
    result = await runner.run_until_done("goal", tasks=["A"])
    assert (result.success, result.rounds, len(reviewer.calls)) == (True, 2, 6)


@both_schedules
async def test_after_three_failed_reviews_the_rest_is_finished_and_the_run_is_an_error(schedule):
    reviewer = Script(lambda _: "Hmm." if current_call().task.id == "a" else "APPROVED")
    runner = runner_of(reviewer=reviewer, schedule=schedule)
    result = await runner.run_until_done("goal", tasks=[task("a"), task("b"), task("c", "b")])
    assert (result.stop_reason, ids(result.done_tasks)) == ("error", ["b", "c"])
    assert [(t.status, t.attempts) for t in result.unfinished_tasks] == [("in-review", 1)]
    assert [call.task.id for call in reviewer.calls].count("a") == 3
    assert '"a"' in result.error


async def test_several_reviewers_share_the_queue():
    both = anyio.Event()

    async def first(prompt):
        await both.wait()
        return "APPROVED"

    reviewers = {"x": first, "y": Script(lambda _: both.set() or "APPROVED")}
    result = await runner_of(reviewer=reviewers).run_until_done("goal", tasks=["A", "B"])
    assert [t.history[0].reviewer_id for t in result.done_tasks] == ["x", "y"]
    assert result.usage.calls == 4


async def test_a_failed_review_goes_to_another_reviewer():
    runner = runner_of(reviewer={"x": Script("Hmm."), "y": Script("APPROVED")}, concurrency=3)
    result = await runner.run_until_done("goal", tasks=["A"])
    assert (result.success, result.usage_by_member["x"].calls) == (True, 1)


async def test_a_fatal_error_in_review_keeps_the_result_in_review():
    runner = runner_of(reviewer=Script(FatalError("bad key")))
    result = await runner.run_until_done("goal", tasks=["A"])
    assert (result.stop_reason, result.output) == ("error", "")
    assert [(t.status, t.result) for t in result.unfinished_tasks] == [("in-review", "did A")]
