"""A stored run that is called with something new either takes it or says that it has not."""

import logging

import anyio
import pytest

from teamrunner import Agent, Budget, FatalError, InPlace, SQLiteStore, TeamConfigError
from tests.runner.test_resume import TASKS, Warnings, asked, run
from tests.store.recording import stored_runner
from tests.support.model_server import ModelServer
from tests.support.teams import Script, ids, plan, task

pytestmark = pytest.mark.anyio


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "runs.db")


def stopping():
    return Script("first", FatalError("no credit"))


@pytest.mark.parametrize("worker", [stopping, lambda: Script("done")], ids=["stopped", "finished"])
async def test_other_tasks_are_refused_and_the_same_pass_in_any_form(store, worker):
    await run(stored_runner(store, worker()))
    stored, runner = await store.events("job"), stored_runner(store)
    for other in (TASKS[:2], [*TASKS[:2], task("c", "a")], [], "no plan"):
        with pytest.raises(TeamConfigError, match='"job" did not begin with these tasks'):
            await run(runner, tasks=other)
    assert await store.events("job") == stored
    for same in (TASKS, {"tasks": TASKS}, plan(*TASKS), None):
        assert (await run(runner, tasks=same)).success


async def test_a_new_config_or_metadata_gets_a_warning_and_the_same_gets_none(store):
    await run(stored_runner(store, stopping()), metadata={"users": (7,)})
    warnings = Warnings()
    runner = stored_runner(store, Script(FatalError("no")), call_timeout=5)
    await run(runner, metadata={"users": (7,)}, on_event=warnings.hear)
    await run(runner, on_event=warnings.hear)
    assert warnings == []
    result = await run(
        stored_runner(store, max_rounds=9), metadata={"a": 1}, on_event=warnings.hear
    )
    assert (result.success, result.metadata) == (True, {"users": [7]})
    assert warnings == [
        "the stored run keeps max_rounds=3; 9 is for new runs only",
        "the stored run keeps the metadata that it began with",
    ]


async def test_a_finished_run_warns_in_the_log(store, caplog):
    await run(stored_runner(store, reviewer=Script("REJECTED")))
    with caplog.at_level(logging.WARNING, "teamrunner"):
        result = await run(stored_runner(store, reviewer=Script("APPROVED"), max_rounds=9))
    assert result.stop_reason == "max_rounds"
    assert "keeps max_rounds=3" in caplog.text


def posting(store, worker, *descriptions):
    runner = stored_runner(store, worker)
    for description in descriptions:
        runner.task_board.post(description, id=description)
    return runner


@pytest.mark.parametrize("worker", [stopping, lambda: Script("done")], ids=["stopped", "finished"])
async def test_tasks_that_a_restarted_program_posts_again_are_not_done_twice(store, worker):
    await run(posting(store, worker(), "a", "b"), tasks=None)
    runner = posting(store, later := Script("later"), "a", "b")
    assert (await run(runner, tasks=None)).success
    assert ids(runner.task_board.by_status("done")) == ["a", "b"]
    await run(runner, run_id="next", tasks=[task("c")])
    assert "a" not in asked(later)


async def test_other_posted_tasks_wait_for_a_new_run(store):
    await run(stored_runner(store, stopping()))
    runner, warnings = posting(store, Script("later"), "new"), Warnings()
    assert ids((await run(runner, on_event=warnings.hear)).done_tasks) == ["a", "b", "c"]
    assert warnings == ["the stored run keeps its own tasks; those posted wait for a new run"]
    assert ids((await run(runner, run_id="next", tasks=None)).done_tasks) == ["new"]


@pytest.mark.parametrize(("folder", "warned"), [(".", 1), ("link", 1), ("work", 0)])
async def test_a_journal_in_an_agents_workspace_gets_a_warning(store, tmp_path, folder, warned):
    (tmp_path / "work").mkdir()
    (tmp_path / "link").symlink_to(tmp_path)
    runner, warnings = stored_runner(store, options={"isolation": InPlace()}), Warnings()
    with ModelServer(["done"]) as server:
        agent = Agent("openai/mock", base_url=server.url, api_key="a-key-for-the-mock")
        await anyio.to_thread.run_sync(
            runner.bind_agent, "worker", agent, tmp_path / folder, "worker"
        )
        assert (await run(runner, tasks=["a"], on_event=warnings.hear)).success
    assert sum(f"{store.path} is inside the workspace" in each for each in warnings) == warned


async def test_checks_get_the_new_call_timeout(store):
    async def hangs(task, workspace):
        await anyio.sleep_forever()

    settings = {"options": {"checks": [hangs]}, "max_rounds": 1}
    await run(stored_runner(store, Script(FatalError("no")), **settings), tasks=["one"])
    runner = stored_runner(store, call_timeout=0.01, **settings)
    runner.team.remove_member("worker")
    runner.team.add_member("worker", "worker", timeout=None)
    (rejected,) = (await runner.resume("job")).rejected_tasks
    assert "within 0.01 seconds" in rejected.feedback


async def test_the_leads_cut_call_keeps_its_key_though_its_tries_start_afresh(store):
    lead = Script("no plan", FatalError("no credit"), plan(*TASKS))
    runner = stored_runner(store, lead=lead)
    with pytest.raises(FatalError):
        await run(runner, tasks=None)
    await runner.resume("job")
    failed, cut, repeated = lead.calls
    assert (cut.attempt, repeated.attempt) == (2, 1)
    assert failed.key != cut.key == repeated.key


async def test_a_run_that_stopped_short_of_its_output_pays_only_for_that(store):
    worker, lead = Script("part"), Script("the whole")
    runner = stored_runner(store, worker, lead=lead, synthesize=True)
    result = await run(runner, budget=Budget(max_calls=3))
    assert (result.stop_reason, result.output.split()) == ("budget", ["part"] * 3)
    result = await runner.resume("job", budget=Budget(max_calls=4))
    assert (result.success, result.output, len(worker.calls)) == (True, "the whole", 3)
