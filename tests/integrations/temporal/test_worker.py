"""Workers that are set up wrongly, shut down, go silent or are killed."""

from collections import Counter
from datetime import timedelta

import pytest
from temporalio.api.enums.v1 import EventType

from teamrunner import (
    Agent,
    AgentTeam,
    Budget,
    GitWorktrees,
    InPlace,
    TeamConfigError,
    TeamRunner,
    Usage,
    Verdict,
)
from teamrunner.integrations.temporal import messages, team_worker, worker, workflow
from teamrunner.testing import ScriptedModel
from tests.integrations.temporal.site import QUICK_THEN_SLOW, Gate
from tests.support.teams import Script, ids, runner_of, task

pytestmark = pytest.mark.anyio


async def test_a_worker_refuses_what_cannot_work(site):
    isolated = TeamRunner(runner_of().team, isolation=GitWorktrees(site.folder))
    posted = runner_of()
    posted.task_board.post("a")
    (site.folder / "file").touch()
    for changed, message in [
        ({"runner": isolated}, "worktrees belong to one machine"),
        ({"runner": posted}, "pass them as tasks="),
        ({"runner": runner_of(concurrency=401)}, "adds up to 401"),
        ({"client": site.address}, r"Client\.connect"),
        ({"task_queue": ""}, "task_queue is empty"),
        ({"payloads": None}, "payloads must be a folder"),
        ({"payloads": site.folder / "file"}, "cannot write to the payload store"),
        ({"heartbeat_timeout": 0}, "heartbeat_timeout must be"),
        ({"output_types": [int]}, "subclass of pydantic.BaseModel"),
    ]:
        right = {"client": site.temporal, "task_queue": site.queue, "payloads": site.payloads}
        with pytest.raises(TeamConfigError, match=message):
            async with team_worker(**{"runner": runner_of(), **right, **changed}):
                pass


async def test_a_later_clients_run_is_refused_before_any_call(site, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(messages, "VERSION", 3)
        run_id = await site.client.start("The goal", tasks=["a"])
    async with site.worker(runner_of(executor := Script("done"))):
        with pytest.raises(TeamConfigError, match="upgrade the workers first"):
            await site.client.result(run_id)
    assert executor.calls == []


async def test_a_call_that_reaches_another_versions_worker_stops_the_run_at_no_cost(
    site, monkeypatch
):
    async with site.worker(runner_of()):
        with monkeypatch.context() as other:
            other.setattr(messages, "CALL_ACTIVITY", "teamrunner.call.v3")
            result = await site.client.run_until_done("The goal", tasks=["a"])
        assert "has another teamrunner; upgrade all workers" in result.error
        assert result.usage == Usage()
        assert (await site.client.run_until_done("The goal", run_id=result.run_id)).success


async def test_a_review_sees_its_workers_own_folder(site):
    runner = TeamRunner(AgentTeam("team"), isolation=InPlace())
    for name in ("one", "other"):
        (site.folder / name).mkdir()
        runner.team.add_member(name, "worker")
        runner.bind_agent(name, Agent(ScriptedModel("did it")), site.folder / name, "worker")
    runner.team.add_member("reviewer", "reviewer")
    runner.bind_session("reviewer", reviewer := Script("APPROVED"))
    assert (await site.run(runner, tasks=[task("a", assignee="other")])).success
    assert reviewer.calls[0].workspace == site.folder / "other"


async def test_a_secret_in_the_workspace_is_masked_with_no_built_in_member(site):
    (folder := site.folder / "project").mkdir()
    (folder / ".env").write_text("DATABASE_PASSWORD=correct-horse-battery-9\n")
    agent = Agent(ScriptedModel("unused"))
    runner = TeamRunner.with_agent(AgentTeam("team"), agent, folder, isolation=InPlace())
    runner.team.add_member("worker", "worker")
    runner.bind_session("worker", Script("I saw correct-horse-battery-9"))
    assert (await site.run(runner, tasks=["a"])).output == "I saw [redacted]"


async def test_a_worker_without_the_runs_checks_does_not_pass_work(site):
    async def strict(task, workspace):
        return Verdict(True)

    gate = Gate()
    runner = TeamRunner(runner_of().team, checks=[strict])
    runner.bind_session("worker", gate)
    async with site.worker(runner, graceful_shutdown_timeout=timedelta()):
        run_id = await site.client.start("The goal", tasks=QUICK_THEN_SLOW)
        await gate.reached.wait()
    async with site.worker(runner_of()):
        result = await site.client.result(run_id)
        assert (result.stop_reason, ids(result.done_tasks)) == ("error", ["quick"])
        assert 'its checks were "strict", and are now none' in result.error
    gate.open.set()
    async with site.worker(runner):
        assert (await site.client.run_until_done("The goal", run_id=run_id)).success
    assert gate.asked.count("quick") == 1


async def test_a_worker_that_shuts_down_hands_its_calls_on(site):
    gate = Gate()
    async with site.worker(runner_of(gate), graceful_shutdown_timeout=timedelta()):
        run_id = await site.client.start("The goal", tasks=QUICK_THEN_SLOW)
        await gate.reached.wait()
    gate.open.set()
    async with site.worker(runner_of(gate)):
        result = await site.client.result(run_id)
    assert (result.success, result.rounds, result.usage.input_tokens) == (True, 1, 14)


async def test_a_call_that_silences_every_worker_stops_the_run(site, monkeypatch):
    monkeypatch.setattr(worker, "_HEARTBEAT_SECONDS", 3_600)
    monkeypatch.setattr(workflow, "_MAX_LOSSES", 2)
    monkeypatch.setattr(workflow, "_MAX_UPDATES", 0)
    runner = runner_of(Gate())
    async with site.worker(runner, heartbeat_timeout=2, graceful_shutdown_timeout=timedelta()):
        result = await site.client.run_until_done("The goal", tasks=[task("slow")])
    assert result.error == '2 workers went silent during the work call for "slow"'
    assert (result.rounds, result.usage.calls, result.usage.cost_usd) == (0, 2, None)


async def run_on_two(site, team, **options):
    async with site.process(team) as one, site.process(team) as other:
        for process in (one, other):
            await process.stdout.receive()
        result = await site.client.run_until_done("The goal", **options)
        assert {one.returncode, other.returncode} == {None, -9}
    assert {note["pid"] for note in site.notes()} == {one.pid, other.pid}
    return result


async def test_a_hundred_tasks_finish_and_only_calls_in_flight_are_repeated(site):
    result = await run_on_two(site, "plain", tasks=[str(n) for n in range(100)])
    assert (result.success, result.rounds) == (True, 1)
    assert result.output == "\n\n".join(f"did {n}" for n in range(100))
    made = Counter((note["task"], note["key"]) for note in site.notes())
    repeated = [task_id for (task_id, _), count in made.items() if count > 1]
    assert len(made) == 100
    assert "task-40" in repeated
    # On a loaded machine the living worker can go silent too, so the server says what was lost.
    histories = await site.histories(result.run_id)
    timed_out = EventType.EVENT_TYPE_ACTIVITY_TASK_TIMED_OUT
    lost = sum(event.event_type == timed_out for each in histories for event in each.events)
    assert made.total() <= 100 + lost == result.usage.calls
    assert len(histories) > 1


async def test_the_budget_holds_with_what_the_dead_worker_spent(site):
    tasks = [str(n) for n in range(30)]
    result = await run_on_two(site, "spending", tasks=tasks, budget=Budget(max_total_tokens=80_000))
    spent = sum(note["tokens"] for note in site.notes())
    assert result.stop_reason == "budget"
    assert result.usage.total_tokens < spent <= 80_000
    assert len(result.done_tasks) >= 1
