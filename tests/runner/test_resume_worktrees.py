"""A journaled run with worktrees picks up its branches and its unlanded work."""

import anyio
import pytest

from teamrunner import FatalError, GitWorktrees, SQLiteStore, TeamConfigError, current_call
from teamrunner.store.journal import BatchJournal
from teamrunner.workspace.git import open_repository
from teamrunner.workspace.layout import DRAFTS
from tests.store.recording import stored_runner
from tests.support.repositories import (
    commit,
    files_at,
    git,
    isolate,
    make_repository,
    put,
    worktrees_left,
)
from tests.support.teams import Script, task

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def repo(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    return make_repository(tmp_path / "repo", {"old": ""})


@pytest.fixture
def run(repo, tmp_path):
    async def run(worker, *tasks, **members):
        store, options = SQLiteStore(tmp_path / "runs.db"), {"isolation": GitWorktrees(repo)}
        runner = stored_runner(store, worker, options=options, max_rounds=1, **members)
        return await runner.run_until_done("The goal", run_id="job", tasks=tasks or [task("a")])

    return run


def writing(files, then="written"):
    async def write(prompt):
        await anyio.to_thread.run_sync(put, current_call().workspace, files)
        if isinstance(then, Exception):
            raise then
        return then

    return write


async def test_the_files_of_an_interrupted_call_are_there_when_it_resumes(run, repo):
    stopped = await run(writing({"half": "1"}, FatalError("no credit")))
    assert stopped.unfinished_tasks[0].branch == "teamrunner-work/job/a"
    result = await run(writing({"rest": "2"}))
    assert files_at(repo, result.branch) == {"old": "", "half": "1", "rest": "2"}


@pytest.mark.parametrize("anyio_backend", ["trio"])  # where the test itself may block the loop
async def test_no_worktree_is_left_by_the_time_that_the_end_is_journaled(run, monkeypatch):
    append, left = BatchJournal.append, []

    def watching(journal, events, *more):
        if any(event.type == "run_ended" for event in events):
            left.extend(list(folder.glob("*/")) for folder in folders)
        append(journal, events, *more)

    async def work(prompt):
        folders.extend(await anyio.to_thread.run_sync(worktrees_left))
        return "done"

    folders = []
    monkeypatch.setattr(BatchJournal, "append", watching)
    await run(work)
    assert (len(folders), left) == (1, [[]])


async def test_the_draft_that_a_killed_write_leaves_does_not_land(run, repo):
    result = await run(writing({f"src/{DRAFTS.replace('*', '0a1b')}": "ha", "src/new": "half"}))
    assert files_at(repo, result.branch) == {"old": "", "src/new": "half"}


@pytest.mark.parametrize("later", [{}, {"later": ""}], ids=["at its base", "the base has moved"])
async def test_the_branch_of_a_run_that_died_before_its_first_commit_is_adopted(run, repo, later):
    async with open_repository(GitWorktrees(repo), "job"):
        pass
    if later:
        commit(repo, later)
    result = await run(writing({"new": ""}))
    assert files_at(repo, result.branch) == {"old": "", "new": "", **later}


async def test_a_branch_with_work_that_the_journal_does_not_know_is_refused(run, tmp_path):
    await run(writing({"new": ""}))
    await SQLiteStore(tmp_path / "runs.db").delete("job")
    with pytest.raises(TeamConfigError, match="exists already"):
        await run(writing({"other": ""}))


async def test_a_run_does_not_resume_without_the_work_that_it_landed(run, repo):
    worker = Script(writing({"a": ""}), FatalError("no credit"), writing({"b": ""}))
    tasks = task("a"), task("b", "a")
    (done,) = (await run(worker, *tasks)).done_tasks
    git(repo, "branch", "-D", done.branch)
    with pytest.raises(TeamConfigError, match=f"lacks commit {done.commit[:12]}"):
        await run(worker, *tasks)
    git(repo, "branch", done.branch, done.commit)
    assert files_at(repo, (await run(worker, *tasks)).branch) == {"old": "", "a": "", "b": ""}


@pytest.mark.parametrize("fate", ["kept", "deleted", "edited"])
async def test_work_lands_after_a_stop_only_if_it_is_what_was_checked(run, repo, fate):
    worker, reviewer = Script(writing({"new": "checked"})), Script(FatalError("no"), "APPROVED")
    (waiting,) = (await run(worker, reviewer=reviewer)).unfinished_tasks
    if fate == "deleted":
        git(repo, "branch", "-D", waiting.branch)
    elif fate == "edited":
        git(repo, "switch", waiting.branch)
        commit(repo, {"new": "never checked"})
        git(repo, "switch", "main")
    result = await run(worker, reviewer=reviewer)
    assert files_at(repo, result.branch) == {"old": "", "new": "checked"}
    assert (result.success, len(worker.calls)) == (True, 1 if fate == "kept" else 2)


async def test_a_cut_redo_returns_to_its_worker(repo, tmp_path):
    async def work(prompt):
        call = current_call()
        if "could not be merged" in prompt:
            redoers.append(call.member_id)
            if len(redoers) == 1:
                raise FatalError("no credit")
        return await writing({"old": call.task.id})(prompt)

    redoers = []
    store, options = SQLiteStore(tmp_path / "runs.db"), {"isolation": GitWorktrees(repo)}
    for members in (["first"], ["newcomer", "first"]):
        runner = stored_runner(store, None, reviewer=Script("APPROVED"), options=options)
        for member_id in members:
            runner.team.add_member(member_id, "worker")
            runner.bind_session(member_id, work)
        result = await runner.run_until_done("The goal", run_id="job", tasks=["a", "b"])
    assert (result.success, redoers) == (True, ["first", "first"])
