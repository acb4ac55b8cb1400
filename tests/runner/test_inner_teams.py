"""A team as a member of another team."""

import functools
import sys

import anyio
import pytest

from teamrunner import (
    Agent,
    AgentTeam,
    Budget,
    CommandExecutor,
    FatalError,
    GitWorktrees,
    Price,
    SQLiteStore,
    Team,
    TeamConfigError,
    TeamRunner,
    Usage,
    current_call,
)
from tests.support.model_server import ModelServer, Reply
from tests.support.obliging_model import oblige
from tests.support.repositories import git, isolate, make_repository
from tests.support.teams import Script, echo, hang, plan, runner_of

pytestmark = pytest.mark.anyio


async def paid(prompt):
    current_call().report_usage(input_tokens=100, cost_usd=0.25)
    return await echo(prompt)


def team_of(worker, **options):
    runner = TeamRunner(AgentTeam("team"), **options)
    runner.team.add_member("worker", "worker")
    runner.bind_session("worker", worker)
    return runner


def sessions(server, workspace=None, **options):
    agent = Agent("openai/mock", base_url=server.url, **options)
    runner = TeamRunner.with_agent(AgentTeam("inner"), agent, workspace)
    runner.add_worker("worker")
    return runner


async def test_its_output_is_the_members_result_and_its_usage_counts_once():
    middle = runner_of(runner_of(paid).as_tool(tasks=["x", "y"]))
    result = await runner_of(middle, concurrency=2).run_until_done("goal", tasks=["a", "b"])
    assert [task.result for task in result.done_tasks] == ["did x\n\ndid y"] * 2
    assert result.usage_by_member == {"worker": Usage(400, 0, 0, 4, 1.0)}
    assert [task.history[0].usage.calls for task in result.done_tasks] == [2, 2]


async def test_it_gets_the_task_the_feedback_and_the_context():
    lead, worker = Script(plan("x")), Script("done")
    outer = runner_of(
        runner_of(worker, lead=lead), reviewer=Script("REJECTED add bees", "APPROVED")
    )
    result = await outer.run_until_done("goal", tasks=["draw a hive"], context="north")
    assert result.success
    assert ["draw a hive" in prompt for prompt in lead.prompts] == [True, True]
    assert ["add bees" in prompt for prompt in lead.prompts] == [False, True]
    assert {call.context for call in worker.calls} == {"north"}


async def test_a_team_can_lead_review_and_join_a_formation():
    outer = runner_of(lead=runner_of(Script(plan("a"))), reviewer=runner_of(Script("APPROVED")))
    assert (await outer.run_until_done("goal")).output == "did a"
    team = Team.builder().mission("Help.").member(runner_of(Script("helped"))).build()
    assert "helped" in (await team.execute("goal")).output


async def test_a_prompt_longer_than_a_goal_reaches_it_whole():
    worker = Script("done")
    result = await runner_of(runner_of(worker)).run_until_done("g" * 100_000, tasks=["t" * 100_000])
    assert result.success
    assert "g" * 100_000 in worker.prompts[0]
    assert "t" * 100_000 in worker.prompts[0]


@pytest.mark.parametrize("bind", [lambda team: team, TeamRunner.as_tool], ids=["runner", "tool"])
async def test_unfinished_work_is_a_failed_attempt(bind):
    inner = runner_of(Script("half", OSError("out of ink")), lead=Script(plan("x", "y")))
    reviewer = Script("APPROVED")
    outer = runner_of(bind(inner), reviewer=reviewer, max_rounds=1)
    result = await outer.run_until_done("goal", tasks=["a"])
    (task,) = result.rejected_tasks
    assert (result.output, task.result, reviewer.prompts) == ("", None, [])
    assert "Tasks done: 1 of 2" in task.error
    assert "out of ink" in task.error


async def test_a_wrapper_around_its_tool_is_called():
    tool = runner_of(Script("done")).as_tool()

    @functools.wraps(tool)
    async def louder(goal):
        return (await tool(goal)).upper()

    assert (await runner_of(louder).run_until_done("goal", tasks=["a"])).output == "DONE"


@pytest.mark.parametrize("role", ["lead", "worker"])
async def test_a_fatal_error_inside_ends_the_outer_run(role):
    broken = Script(FatalError("no credit"))
    result = await runner_of(runner_of(**{role: broken})).run_until_done("goal", tasks=["a"])
    assert (result.stop_reason, result.rounds, len(broken.prompts)) == ("error", 0, 1)
    assert "no credit" in result.error


@pytest.mark.parametrize(
    "members",
    [
        {"lead": Script("no plan")},
        {"reviewer": Script("no verdict")},
    ],
    ids=["plan", "verdict"],
)
async def test_a_model_that_fails_inside_costs_only_an_attempt(members):
    outer = runner_of(runner_of(**members), max_rounds=2)
    result = await outer.run_until_done("goal", tasks=["a"])
    assert (result.stop_reason, result.rounds) == ("max_rounds", 2)


@pytest.mark.parametrize(
    ("own", "outer", "stop_reason", "rounds", "calls"),
    [
        (None, Budget(max_calls=3), "budget", 0, 3),
        (Budget(max_calls=4), Budget(max_cost_usd=0.5), "budget", 0, 2),
        (Budget(max_total_tokens=10_000), Budget(max_calls=3), "budget", 0, 3),
        (Budget(max_calls=2), None, "max_rounds", 2, 4),
        (Budget(max_calls=2), Budget(max_cost_usd=50), "max_rounds", 2, 4),
        (Budget(max_cost_usd=0.5), Budget(max_calls=30), "max_rounds", 2, 4),
    ],
)
async def test_the_outer_budget_stops_the_run_and_its_own_fails_the_attempt(
    own, outer, stop_reason, rounds, calls
):
    inner = runner_of(paid).as_tool(tasks=list("vwxyz"), budget=own)
    result = await runner_of(inner, max_rounds=2).run_until_done("goal", tasks=["a"], budget=outer)
    assert (result.stop_reason, result.rounds, result.usage.calls) == (stop_reason, rounds, calls)
    assert not result.done_tasks


async def test_teams_at_once_stay_under_the_outer_ceiling():
    def costly(request):
        return Reply("done", input_tokens=300, output_tokens=request.cap)

    with ModelServer(costly) as server:
        inner = sessions(server, price=Price(1_000, 1_000), max_output_tokens=1_000)
        outer = runner_of(inner.as_tool(tasks=["x", "y", "z"]), concurrency=4)
        result = await outer.run_until_done("goal", tasks=[*"abcd"], budget=Budget(max_cost_usd=12))
    spent = sum(300 + request.cap for request in server.requests) / 1_000
    assert result.stop_reason == "budget"
    assert result.done_tasks
    assert result.usage.cost_usd == pytest.approx(spent)
    assert spent <= 12


async def test_its_mistakes_are_found_before_the_outer_lead_is_paid():
    lead, inner = Script(plan("a")), runner_of()
    inner.team.add_member("idle", "worker")
    with pytest.raises(TeamConfigError, match='inner team "team": no executor for "idle"'):
        await runner_of(inner, lead=lead).run_until_done("goal")
    with ModelServer() as server, pytest.raises(TeamConfigError, match="price of openai/mock"):
        await runner_of(sessions(server), lead=lead).run_until_done(
            "goal", budget=Budget(max_cost_usd=1)
        )
    assert not lead.prompts


def test_what_returns_a_whole_result_is_refused_before_it_is_paid_for():
    formation = Team.builder().mission("Help.").member(echo).build()
    for executor in (runner_of().run_until_done, formation):
        with pytest.raises(TeamConfigError, match="returns a result, not text"):
            runner_of(executor)


async def test_teams_nested_too_deep_end_the_run():
    worker = team = Script("done")
    for _ in range(10):
        team = runner_of(team)
    result = await team.run_until_done("goal", tasks=["a"])
    assert (result.stop_reason, worker.prompts) == ("error", [])
    assert "nested more than 8 deep" in result.error


def test_a_team_cannot_be_inside_itself():
    inner = runner_of()
    outer = runner_of(runner_of(inner))
    for team in (inner, outer, outer.as_tool()):
        with pytest.raises(TeamConfigError, match="a member of itself"):
            inner.bind_session("worker", team)


async def test_cancelling_the_outer_run_stops_the_inner_one_and_keeps_its_usage():
    working, stopped = anyio.Event(), []

    async def worker(prompt):
        await paid(prompt)
        working.set()
        try:
            await anyio.sleep_forever()
        finally:
            stopped.append(True)

    async with runner_of(runner_of(worker)).stream("goal", tasks=["a"]) as run:
        await working.wait()
    assert stopped
    assert (run.result.stop_reason, run.result.rounds) == ("cancelled", 0)
    assert run.result.usage == Usage(100, 0, 0, 1, 0.25)


async def test_the_members_timeout_covers_the_inner_run():
    outer = runner_of(runner_of(hang), call_timeout=0.01, max_rounds=1)
    result = await outer.run_until_done("goal", tasks=["a"])
    assert "no answer within" in result.rejected_tasks[0].error


async def test_a_resumed_run_continues_its_inner_run_and_a_retry_starts_anew(tmp_path):
    store, worker = SQLiteStore(tmp_path / "runs.db"), Script(paid)
    outer = team_of(team_of(worker, store=store).as_tool(tasks=[*"xyz"]), store=store)
    outer.team.add_member("reviewer", "reviewer")
    outer.bind_session("reviewer", Script("REJECTED again", "APPROVED"))

    stopped = await outer.run_until_done("goal", tasks=["a"], budget=Budget(max_calls=3))
    assert (stopped.stop_reason, len(worker.calls)) == ("budget", 2)
    result = await outer.resume(stopped.run_id, budget=Budget(max_calls=99))
    assert result.success
    assert "".join(call.task.description for call in worker.calls) == "xyzxyz"
    assert result.usage_by_member["worker"] == Usage(600, 0, 0, 6, 1.5)


async def test_an_inner_run_is_resumed_though_its_prompt_is_now_worded_differently(tmp_path):
    store, worker = SQLiteStore(tmp_path / "runs.db"), Script(paid)
    replies = Script("no plan", plan("a"))

    async def lead(prompt):
        await worker.execute(prompt)
        return await replies.execute(prompt)

    async def stop_in_the_second_try(event):
        if event.type == "run_ended" and len(worker.calls) == 2 and not scope.cancel_called:
            scope.cancel()
            await anyio.sleep_forever()

    outer = team_of(echo, store=store)
    outer.team.add_member("lead", "lead")
    outer.bind_session("lead", team_of(lead, store=store).as_tool(on_event=stop_in_the_second_try))
    with anyio.CancelScope() as scope:
        await outer.run_until_done("goal", run_id="job")
    # The lead's tries start afresh, so its prompt no longer tells of the first.
    assert ((await outer.resume("job")).success, len(worker.calls)) == (True, 2)


@pytest.mark.slow
async def test_an_inner_run_that_ended_before_the_outer_one_heard_is_not_paid_again(tmp_path):
    store, worker = SQLiteStore(tmp_path / "runs.db"), Script(paid)

    async def cancel_at_the_end(event):
        if event.type == "run_ended" and not scope.cancel_called:
            scope.cancel()
            await anyio.sleep_forever()

    outer = team_of(team_of(worker, store=store).as_tool(on_event=cancel_at_the_end), store=store)
    with anyio.CancelScope() as scope:
        await outer.run_until_done("goal", tasks=["a"], run_id="job")
    assert (await store.result("job")).stop_reason == "cancelled"
    result = await outer.resume("job")
    assert (result.success, len(worker.calls), result.usage.cost_usd) == (True, 1, 0.25)


async def test_a_run_that_was_deleted_leaves_no_inner_result_to_the_next_of_its_id(tmp_path):
    store = SQLiteStore(tmp_path / "runs.db")
    outer = team_of(team_of(Script("old", "new"), store=store), store=store)
    await outer.run_until_done("goal", tasks=["a"], run_id="job")
    await store.delete("job")
    assert (await outer.run_until_done("goal", tasks=["a"], run_id="job")).output == "new"


@pytest.mark.parametrize("run_id", ["job", "j" * 150])
async def test_deleting_a_run_takes_its_inner_runs_and_no_others(tmp_path, run_id):
    store = SQLiteStore(tmp_path / "runs.db")
    plain = team_of(Script("done"), store=store)
    outer = team_of(team_of(plain, store=store), store=store)
    await outer.run_until_done("another goal", tasks=["a"], run_id=f"{run_id}2")
    await plain.run_until_done("a third", tasks=["a"], run_id=f"{run_id[:100]}.{'0' * 16}")
    others = await store.runs()
    await outer.run_until_done("Write to the patient", tasks=["a", "b"], run_id=run_id)
    assert len(await store.runs()) == len(others) + 5
    await store.delete(run_id)
    assert await store.runs() == others
    assert b"the patient" not in store.path.read_bytes()


async def test_the_outer_team_sees_its_tools_and_its_folder(tmp_path):
    def answer(request):
        write = Reply(tool_calls=[("write", {"path": "hive.txt", "content": "bees"})])
        return oblige(request) if request.tool_results else write

    lead, reviewer = Script(plan("a")), Script("APPROVED")
    with ModelServer(answer) as server:
        outer = runner_of(sessions(server, tmp_path), lead=lead, reviewer=reviewer)
        assert (await outer.run_until_done("goal")).success
    assert "write" in lead.prompts[0].partition("(tools: ")[2]
    assert '"hive.txt", "content": "bees"} -> ok' in reviewer.prompts[0]
    assert (tmp_path / "hive.txt").read_text() == "bees"


WRITE = [sys.executable, "-c", "open('hive.txt', 'w').write('bees'); print('written')"]


async def test_it_works_in_the_tasks_worktree(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    repo = make_repository(tmp_path / "repo", {"README": "A hive"})
    monkeypatch.chdir(repo)
    events = []
    outer = team_of(team_of(CommandExecutor(WRITE)), isolation=GitWorktrees(repo))
    result = await outer.run_until_done("goal", tasks=["a"], on_event=events.append)
    assert git(repo, "show", f"{result.branch}:hive.txt") == "bees"
    assert not (repo / "hive.txt").exists()
    assert [event for event in events if event.type == "warning"] == []


async def test_worktrees_inside_worktrees_are_refused(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    worktrees = GitWorktrees(make_repository(tmp_path / "repo", {"README": "A hive"}))
    inner = team_of(CommandExecutor(WRITE), isolation=worktrees)
    for member in (inner, team_of(inner.as_tool())):
        with pytest.raises(TeamConfigError, match="never pass this run's checks"):
            await team_of(member, isolation=worktrees).run_until_done("goal", tasks=["a"])


async def test_with_worktrees_of_its_own_it_names_its_branch(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    repo = make_repository(tmp_path / "repo", {"README": "A hive"})
    answer = await team_of(CommandExecutor(WRITE), isolation=GitWorktrees(repo)).as_tool()("goal")
    branch = answer.partition("\n\nThe done work is on the git branch ")[2].rstrip(".")
    assert git(repo, "show", f"{branch}:hive.txt") == "bees"
