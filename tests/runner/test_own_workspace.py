"""`workspace=` gives one run a folder of its own."""

import shutil

import anyio
import pytest

from teamrunner import (
    Agent,
    AgentTeam,
    CommandCheck,
    FatalError,
    GitWorktrees,
    InPlace,
    PrivateCopies,
    TeamConfigError,
    TeamMemberOptions,
    TeamRunner,
    current_call,
)
from teamrunner.testing import ScriptedModel, tool_call
from tests.support.memory_store import MemoryStore
from tests.support.repositories import files_at, isolate, make_repository, put
from tests.support.teams import Script
from tests.support.verified import own_file, runner_of

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def anyio_backend():
    return "trio"  # where the test itself may block the loop


@pytest.fixture
def folders(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    names = ("default", "one", "two")
    for name in names:
        put(tmp_path / name, {"name.txt": name, "docs/a.md": "", ".env": f"API_KEY={key_of(name)}"})
    return [tmp_path / name for name in names]


def key_of(name):
    return f"sk-{name}-0123456789abcdef"


def run(runner, **options):
    return runner.run_until_done("The goal", tasks=["a"], **options)


def writing():
    return ScriptedModel(tool_call("write", path="new.txt", content="x"), "Done.")


def written(folders):
    return [folder.name for folder in folders if list(folder.rglob("new.txt"))]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bwrap")
@pytest.mark.parametrize("has_default", [False, True])
async def test_runs_at_once_each_see_only_their_own_folder(folders, has_default):
    default, *tenants = folders
    others = " ".join(f"{folder}/name.txt" for folder in folders)
    model = ScriptedModel(
        tool_call("bash", command=f"cat name.txt > new.txt; cat {others}; true"),
        tool_call("read", path=f"{default}/name.txt"),
        lambda request: f"Done with {key_of(current_call().workspace.name)}.",
        reviewer="APPROVED",
    )
    checks = [CommandCheck("! grep -q default name.txt")]
    runner = TeamRunner.create(model, workspace=default if has_default else None, checks=checks)
    results = {}

    async def run_in(folder):
        results[folder.name] = await run(runner, workspace=folder)

    async with anyio.create_task_group() as group:
        for folder in tenants:
            group.start_soon(run_in, folder)
    assert [(folder / "new.txt").read_text() for folder in tenants] == ["one", "two"]
    assert written(folders) == ["one", "two"]
    for name, result in results.items():
        shell, read = result.done_tasks[0].history[0].tool_calls
        assert (shell.output.count("No such file") >= 2, read.succeeded) == (True, False)
        assert key_of(name) not in result.output


async def test_a_resume_keeps_to_the_runs_folder(folders):
    default, one, two = folders
    worker = Script(FatalError("stopped"), own_file)
    runner = runner_of(worker, isolation=PrivateCopies(default), store=MemoryStore())
    await run(runner, run_id="job", workspace=one)
    with pytest.raises(TeamConfigError, match="has another workspace"):
        await runner.resume("job", workspace=two)
    assert (await runner.resume("job")).success
    assert [folder for folder in folders if (folder / "task-1.txt").exists()] == [one]


async def test_a_run_that_began_with_no_folder_gets_none_later(folders):
    runner = runner_of(Script(FatalError("stopped")), store=MemoryStore())
    await run(runner, run_id="job")
    with pytest.raises(TeamConfigError, match="began with no workspace"):
        await runner.resume("job", workspace=folders[1])


async def test_worktrees_are_of_the_runs_repository(tmp_path, folders):
    default, own = (make_repository(tmp_path / name, {name: ""}) for name in ("r1", "r2"))
    result = await run(runner_of(own_file, isolation=GitWorktrees(default)), workspace=own)
    assert files_at(own, result.branch).keys() == {"r2", "task-1.txt"}


async def test_an_inner_team_follows(folders):
    default, one, _ = folders
    inner = TeamRunner.with_agent(AgentTeam("inner"), Agent(writing()), default)
    inner.add_worker("worker")
    assert (await run(runner_of(inner), workspace=one)).changed_files == ["new.txt"]
    assert written(folders) == ["one"]


async def test_a_member_in_a_subfolder_follows_and_one_with_no_folder_gets_none(folders):
    default, one, two = folders
    judge = ScriptedModel("APPROVED")
    runner = TeamRunner.with_agent(AgentTeam("t"), Agent(writing()), default, isolation=InPlace())
    runner.add_worker("worker", TeamMemberOptions(workspace=default / "docs"))
    runner.team.add_member("judge", "reviewer")
    runner.bind_agent("judge", Agent(judge), None, "worker")
    assert (await run(runner, workspace=one)).success
    assert (written(folders), (one / "docs/new.txt").exists()) == (["one"], True)
    assert not judge.requests[0].tools
    shutil.rmtree(two / "docs")
    with pytest.raises(TeamConfigError, match="has no such folder"):
        await run(runner, workspace=two)


async def test_mistakes_are_refused(folders):
    default, one, _ = folders
    checks = [CommandCheck("true", cwd=default / "docs")]
    runner = TeamRunner.create(writing(), workspace=default, checks=checks)
    for workspace, message in ((one / "no", "not a folder"), (3, "a path"), (one, "relative cwd")):
        with pytest.raises(TeamConfigError, match=message):
            await run(runner, workspace=workspace)
