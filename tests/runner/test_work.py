import anyio
import anyio.lowlevel
import pytest

from teamrunner import Agent, AgentTeam, FatalError, InPlace, TeamRunner, current_call
from teamrunner.testing import ScriptedModel
from tests.support.teams import Script, echo, hang, ids, runner_of, task

pytestmark = pytest.mark.anyio
both_schedules = pytest.mark.parametrize("schedule", ["rounds", "pipelined"])


class Unprintable(Exception):
    def __str__(self):
        raise AttributeError("no message")


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ("", "empty"),
        (" \n", "empty"),
        ("<think>hmm</think>", "reasoning"),
        (None, "NoneType"),
        (hang, "0.02 seconds"),
        (lambda _: "x" * 16_000_001, "16,000,000"),
        (OSError("down"), "OSError: down"),
        (TimeoutError(), "TimeoutError"),
        (ExceptionGroup("both", [OSError("a"), KeyError("b")]), "OSError: a; KeyError"),
        (Unprintable(), "Unprintable"),
    ],
)
async def test_a_failed_attempt_is_rejected_with_its_error_and_never_reviewed(reply, error):
    reviewer = Script("APPROVED")
    runner = runner_of(Script(reply), reviewer=reviewer, max_rounds=2, call_timeout=0.02)
    result = await runner.run_until_done("goal", tasks=["A"])
    assert (result.success, result.stop_reason, result.rounds) == (False, "max_rounds", 2)
    assert error in result.rejected_tasks[0].error
    assert not reviewer.prompts


@both_schedules
async def test_when_one_of_three_workers_raises_the_others_finish_and_are_kept(schedule):
    workers = {"a": echo, "b": Script(OSError()), "c": echo}
    tasks = [task(name, assignee=name) for name in workers]
    result = await runner_of(workers, schedule=schedule).run_until_done("goal", tasks=tasks)
    assert (result.output, ids(result.rejected_tasks)) == ("did a\n\ndid c", ["b"])
    assert [attempt.member_id for attempt in result.rejected_tasks[0].history] == ["b"] * 3


async def test_after_an_error_another_worker_goes_first():
    runner = runner_of({"a": Script(OSError()), "b": Script(OSError()), "c": echo}, concurrency=4)
    result = await runner.run_until_done("goal", tasks=["A"])
    assert [attempt.member_id for attempt in result.done_tasks[0].history] == ["a", "b", "c"]


async def test_after_a_rejection_any_free_worker_takes_the_retry():
    runner = runner_of({"a": Script("draft", hang), "b": echo}, schedule="pipelined")

    async def occupy_the_author(prompt):
        runner.task_board.post("B", assignee="a")
        return "REJECTED"

    runner.team.add_member("reviewer", "reviewer")
    runner.bind_session("reviewer", Script(occupy_the_author, "APPROVED"))
    async with runner.stream("goal", tasks=["A"]) as run:
        await anyio.wait_all_tasks_blocked()
    assert [attempt.member_id for attempt in run.result.done_tasks[0].history] == ["a", "b"]


@pytest.mark.parametrize(("folders", "tried_by"), [("xy", "aa"), ("xx", "ab"), ("xxy", "ab")])
async def test_a_retry_stays_with_a_worker_only_if_its_folder_is_its_own(
    tmp_path, folders, tried_by
):
    runner = TeamRunner(AgentTeam("team"), isolation=InPlace())
    for member_id, folder in zip("abc", folders, strict=False):
        (tmp_path / folder).mkdir(exist_ok=True)
        model = ScriptedModel(OSError(), "Done.") if member_id == "a" else ScriptedModel("Done.")
        runner.team.add_member(member_id, "worker")
        runner.bind_agent(member_id, Agent(model), tmp_path / folder, "worker")
    result = await runner.run_until_done("goal", tasks=["A"])
    assert [attempt.member_id for attempt in result.done_tasks[0].history] == list(tried_by)


async def test_pipelined_a_dependent_starts_with_its_input_while_a_slow_task_runs():
    prompts, b_started = {}, anyio.Event()

    async def worker(prompt):
        prompts[name := current_call().task.id] = prompt
        if name == "b":
            b_started.set()
        if name == "c":
            await b_started.wait()
        return f"result of {name}"

    runner = runner_of(worker, reviewer=Script("APPROVED"), concurrency=2, schedule="pipelined")
    with anyio.fail_after(10):
        result = await runner.run_until_done("goal", tasks=[task("c"), task("a"), task("b", "a")])
    assert "result of a" in prompts["b"]
    assert result.output == "result of c\n\nresult of a\n\nresult of b"


async def test_in_rounds_work_and_review_take_turns():
    events = []
    runner = runner_of(reviewer=Script("REJECTED", "APPROVED"), concurrency=2)
    tasks = [task("a"), task("b"), task("c"), task("d", "a")]
    result = await runner.run_until_done("goal", tasks=tasks, on_event=events.append)
    phase = {"started": "w", "submitted": "w", "approved": "r", "rejected": "r"}
    phases = [
        "r" if event.type == "review_started" else phase[event.type.removeprefix("task_")]
        for event in events
        if event.type.startswith(("task_", "review_"))
    ]
    assert "".join(phases).startswith("wwwwwwrrrrrrww")
    assert (result.success, result.rounds) == (True, 2)


@both_schedules
async def test_waiting_for_a_dependency_uses_no_round(schedule):
    chain = [task("0"), *(task(str(n), str(n - 1)) for n in range(1, 6))]
    runner = runner_of(reviewer=Script("APPROVED"), max_rounds=1, schedule=schedule)
    result = await runner.run_until_done("goal", tasks=chain[::-1])
    assert (result.success, result.rounds, ids(result.done_tasks)) == (True, 1, list("543210"))


async def test_concurrency_is_filled_and_not_passed():
    release, worker = anyio.Event(), Script(lambda _: wait())

    async def wait():
        await release.wait()
        return "ok"

    async with runner_of(worker, concurrency=3).stream("goal", tasks=["A"] * 8) as run:
        await anyio.wait_all_tasks_blocked()
        assert len(worker.calls) == 3
        release.set()
        async for _ in run:
            pass
    assert len(run.result.done_tasks) == 8


@pytest.mark.parametrize("grouped", [False, True])
async def test_a_fatal_error_ends_the_run_at_once_and_uses_no_attempt(grouped):
    error = FatalError("no credit")
    worker = Script(hang, "kept", ExceptionGroup("", [OSError(), error]) if grouped else error)
    runner = runner_of(worker, concurrency=2)
    result = await runner.run_until_done("goal", tasks=list("ABCD"))
    assert (result.stop_reason, result.output, len(worker.calls)) == ("error", "kept", 3)
    assert "no credit" in result.error
    assert [(t.status, t.attempts) for t in result.unfinished_tasks] == [("todo", 0)] * 3


async def test_a_members_own_timeout_replaces_the_teams_and_spares_other_calls():
    async def slow(prompt):
        await anyio.sleep(0.06)
        return "slow"

    runner = runner_of(hang, call_timeout=0.02)
    runner.team.add_member("person", "worker", timeout=None)
    runner.bind_session("person", slow)
    result = await runner.run_until_done("goal", tasks=["A", "B"])
    assert [[a.member_id for a in t.history] for t in result.done_tasks] == [
        ["worker", "person"],
        ["person"],
    ]


async def test_prompts_are_bounded_and_the_tasks_keep_their_whole_results():
    long = "start " + "x" * 40_000 + " end"
    worker, reviewer = Script(*[long] * 7, "y" * 7_000_000), Script("APPROVED")
    lead = Script("summary")
    runner = runner_of(worker, lead=lead, reviewer=reviewer, synthesize=True)
    result = await runner.run_until_done(
        "goal", tasks=[*map(task, "abcdefg"), task("h", *"abcdefg")]
    )
    for prompt in (worker.prompts[-1], reviewer.prompts[-1], lead.prompts[-1]):
        assert len(prompt) < 210_000
        assert prompt.count("x end") == 7
        assert prompt.count("characters cut") >= 7
    assert [len(t.result) for t in result.done_tasks] == [len(long)] * 7 + [7_000_000]


async def test_outside_text_reaches_each_prompt_unchanged():
    goal, job, criteria, answer, feedback = (f"{n} {{goal}} ${{x}} %s \\1 </x>" for n in range(5))
    worker, reviewer = Script(answer), Script(f"REJECTED: {feedback}", "APPROVED")
    tasks = [{"description": job, "acceptance": criteria}]
    await runner_of(worker, reviewer=reviewer).run_until_done(goal, tasks=tasks)
    assert all(text in worker.prompts[1] for text in (goal, job, criteria, answer, feedback))
    assert all(text in reviewer.prompts[0] for text in (goal, job, criteria, answer))


async def test_executors_that_never_wait_let_other_tasks_run_between_their_calls():
    turns, seen = [0], []

    async def count_turns():
        while True:
            turns[0] += 1
            await anyio.lowlevel.checkpoint()

    async def worker(prompt):
        if not seen:
            await anyio.lowlevel.checkpoint()
        seen.append(turns[0])
        return "done"

    async with anyio.create_task_group() as group:
        group.start_soon(count_turns)
        await runner_of(worker).run_until_done("goal", tasks=list("ABCDE"))
        group.cancel_scope.cancel()
    # The first call waited, so the second may follow it at once. Trio may run a task twice running.
    assert seen[4] > seen[1]
