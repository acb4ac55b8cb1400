"""A run does nothing once it is no longer its owner's to do, however that came about."""

import anyio
import pytest

from teamrunner import Agent, Budget, GitWorktrees, current_call
from teamrunner.llm.protocol import LLMResponse, Message
from teamrunner.workspace.git.repository import RunRepository
from tests.store.recording import keep, stored_runner
from tests.support.memory_store import MemoryStore
from tests.support.repositories import git, make_repository
from tests.support.teams import Script

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def losing_the_run(store, function):
    """Take the run from its owner as a function returns, sooner than the owner's next poll."""

    def lose(*args):
        returned = function(*args)
        store.by_id["job"].owner = object()
        return returned

    return lose


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr("tests.support.memory_store.MemoryJournal.receive", sleep_forever)
    return MemoryStore()


async def sleep_forever(_):
    await anyio.sleep_forever()


@pytest.mark.parametrize("built_in", [True, False])
async def test_no_call_starts_if_the_run_was_lost_in_the_wait_for_its_account(store, built_in):
    class Model:
        async def complete(self, request):
            worker.calls.append(request)
            return LLMResponse(Message("assistant", "done"))

    await store.set_budget("acme", Budget(max_calls=10))
    runner = stored_runner(store, worker := Script("done"))
    if built_in:
        runner.bind_agent("worker", Agent(Model()), None, "worker")
    store.write_account = losing_the_run(store, store.write_account)
    result = await runner.run_until_done("Go", tasks=["a"], run_id="job", account="acme")
    assert (result.stop_reason, worker.calls) == ("error", [])


@pytest.mark.slow
@pytest.mark.parametrize(("step", "calls"), [("_ensure_worktree", 0), ("_propose", 1)])
async def test_nothing_starts_or_lands_if_the_run_was_lost_while_git_worked(
    store, tmp_path, monkeypatch, step, calls
):
    async def write(prompt):
        await anyio.Path(current_call().workspace, "new").write_text("mine")
        return "done"

    repo = make_repository(tmp_path / "repo", {"old": ""})
    runner = stored_runner(
        store, worker := Script(write), options={"isolation": GitWorktrees(repo)}
    )
    monkeypatch.setattr(RunRepository, step, losing_the_run(store, getattr(RunRepository, step)))
    result = await runner.run_until_done("Go", tasks=["a"], run_id="job")
    assert (result.stop_reason, len(worker.calls)) == ("error", calls)
    assert git(repo, "ls-tree", "--name-only", "teamrunner/job").split() == ["old"]


async def test_a_run_that_is_listed_as_cancelled_is_not_reopened_wherever_its_owner_died():
    async with stored_runner(whole := MemoryStore(), sleep_forever).stream(
        "Go", tasks=["a"], run_id="job"
    ) as run:
        await run.cancel()
    events, statuses = await whole.events("job"), []
    for count in range(1, len(events) + 1):
        await keep(store := MemoryStore(), events[:count])
        statuses.append(status := (await store.info("job")).status)
        result = await stored_runner(store).resume("job", reopen=False)
        assert result.stop_reason == ("cancelled" if status == "ended" else "done")
    assert statuses.count("ended") > 1
