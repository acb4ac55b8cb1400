import shutil

import pytest

from teamrunner.workspace.git import GitWorktrees, Landed, Shelved, open_repository
from teamrunner.workspace.git.command import Git
from teamrunner.workspace.git.worktree import Worktree
from tests.support.repositories import branches, files_at, git, put, worktrees_left

pytestmark = pytest.mark.anyio


class Killed(BaseException):
    pass


async def test_shelved_work_is_taken_up_again_and_its_branch_goes_when_it_lands(repo, work, passes):
    async with open_repository(GitWorktrees(repo), "run") as run:
        put(await run.workspace("a"), {"first": "1"})
        assert await run.shelve_all() == {"a": Shelved(run.branches.work_branch("a"), None)}
        put(await run.workspace("a"), {"second": "2"})
        await work(run, "b", {"other": "3"})
        await run.land("b", "B", passes)
    async with open_repository(GitWorktrees(repo, base="gone"), "run", resume=True) as run:
        assert "other" not in (await work(run, "a", {})).diff
        await run.land("a", "A", passes)
    added = {"first": "1", "second": "2", "other": "3"}
    assert files_at(repo, run.branches.name) == files_at(repo, "main") | added
    assert branches(repo) == ["main", "teamrunner/run"]


async def test_landing_again_gives_the_same_commit(repo, work, passes):
    async with open_repository(GitWorktrees(repo), "run") as run:
        await work(run, "A 1", {"x": ""})
        landed = await run.land("A 1", "A", passes)
        await work(run, "b", {"y": ""})
        await run.land("b", "B", passes)
        assert await run.land("A 1", "A", passes) == landed
    async with open_repository(GitWorktrees(repo), "run", resume=True) as run:
        assert await run.land("A 1", "A", passes) == landed
    assert git(repo, "rev-parse", run.branches.name + "~") == landed.commit


async def test_a_merged_namesake_is_not_taken_for_this_run(repo, work, passes):
    async with open_repository(GitWorktrees(repo), "run") as run:
        await work(run, "a", {"old": ""})
        await run.land("a", "A", passes)
    git(repo, "merge", "-q", run.branches.name)
    git(repo, "branch", "-d", run.branches.name)
    async with open_repository(GitWorktrees(repo), "run") as run:
        await work(run, "a", {"new": ""})
    async with open_repository(GitWorktrees(repo), "run", resume=True) as run:
        await run.land("a", "A", passes)
    assert "new" in files_at(repo, run.branches.name)


async def test_a_killed_runs_files_and_locks_are_picked_up(repo, tmp_path, work, passes):
    data, copy = tmp_path / "data", tmp_path / "copy"
    async with open_repository(GitWorktrees(repo), "run") as run:
        await work(run, "a", {"first": "1"})
        tip = git(repo, "rev-parse", run.branches.work_branch("a"))
        path = await run.workspace("a")
        put(path, {"second": "2"})
        shutil.copytree(data, copy)
    git(repo, "update-ref", "refs/heads/" + run.branches.work_branch("a"), tip)
    shutil.copytree(copy, data, dirs_exist_ok=True)
    put(path.parents[1], {"index.lock": "", "../deleting": ""})
    locks = [
        f"refs/heads/{run.branches.name}",
        f"refs/heads/{run.branches.work_branch('a')}",
        "packed-refs",
    ]
    put(repo / ".git", {f"{name}.lock": "" for name in locks})
    async with open_repository(GitWorktrees(repo), "run", resume=True) as run:
        assert await run.workspace("a") == path
        await run.snapshot("a")
        await run.land("a", "A", passes)
    assert files_at(repo, run.branches.name) == files_at(repo, "main") | {
        "first": "1",
        "second": "2",
    }
    assert (branches(repo), worktrees_left()) == (["main", "teamrunner/run"], [])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_run_that_dies_between_writes_ends_as_one_that_does_not(
    repo, tmp_path, monkeypatch, passes
):
    async def write(run, task_id, **options):
        file = await run.workspace(task_id, **options) / "a.txt"
        if not options:
            return file.write_text(task_id)
        assert file.read_text().count("=======") == 1
        return file.write_text("both")

    async def litter(run, task_id):
        put(await run.workspace(task_id, judging=True), {"litter": ""})

    async def land(run, task_id, lands):
        assert isinstance(await run.land(task_id, task_id, passes), Landed) == lands

    steps = [
        lambda run: write(run, "c"),
        lambda run: write(run, "d"),
        lambda run: run.snapshot("c"),
        lambda run: run.snapshot("d"),
        lambda run: litter(run, "d"),
        lambda run: land(run, "c", True),
        lambda run: land(run, "d", False),
        lambda run: write(run, "d", redo=True),
        lambda run: run.snapshot("d"),
        lambda run: land(run, "d", True),
    ]
    lives = {"left": 0}

    def mortal(method, writes):
        def call(self, *args, **options):
            if lives["left"] == 0:
                raise Killed
            result = method(self, *args, **options)
            if writes(args):
                lives["left"] -= 1
                if lives["left"] == 0:
                    raise Killed
            return result

        return call

    writing = ("update-ref", "update-index", "read-tree")
    monkeypatch.setattr(Git, "answer", mortal(Git.answer, lambda args: args[0] in writing))
    monkeypatch.setattr(Worktree, "update", mortal(Worktree.update, lambda args: True))
    monkeypatch.setattr(Worktree, "release", mortal(Worktree.release, lambda args: True))

    async def attempt(run_id, journal, life):
        lives["left"] = life
        try:
            async with open_repository(GitWorktrees(repo), run_id, resume=True) as run:
                while journal:
                    await journal[0](run)
                    del journal[0]
        except Killed:
            return False
        return True

    expected = files_at(repo, "main") | {"a.txt": "both"}
    for life in range(1, 100, 5):
        journal = list(steps)
        if await attempt(str(life), journal, life):
            break
        assert await attempt(str(life), journal, -1)
        assert git(repo, "log", "--format=%s", f"main..teamrunner/{life}").split() == ["d", "c"]
        assert git(repo, "show", f"teamrunner/{life}:a.txt") == expected["a.txt"]
        assert git(repo, "diff", "--name-only", "main", f"teamrunner/{life}") == "a.txt"
    assert 20 < life < 90
    assert worktrees_left() == []
    assert not [branch for branch in branches(repo) if "-work" in branch]
