"""A run's repository: landing on its branch, keeping what did not land, and resuming."""

import hashlib
import json
import os
import shutil

import anyio
import pytest
from blockbuster import blockbuster_ctx

from teamrunner.workspace.git import (
    Bounced,
    GitError,
    GitWorktrees,
    Landed,
    PrivateCopies,
    Shelved,
    open_repository,
)
from teamrunner.workspace.git.command import Git
from teamrunner.workspace.git.worktree import Worktree
from tests.support.repositories import (
    branches,
    commit,
    files_at,
    fingerprint,
    git,
    put,
    worktrees_left,
)

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def never(path):
    raise AssertionError("the head has not moved")


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_each_task_is_one_commit_and_starts_from_what_has_landed(repo, work):
    async with open_repository(GitWorktrees(repo), "run") as run:
        await work(run, "a", {"first": "draft"})
        await work(run, "a", {"first": "1"})
        assert await run.land("a", "# Add é\n\nBecause.", never) == Landed(run.branches.head)
        assert (await run.workspace("b") / "first").read_text() == "1"
        await work(run, "b", {})
        assert await run.land("b", "Nothing", never) == Landed(None)
        assert (await run.head_workspace() / "first").read_text() == "1"
    log = git(repo, "log", "--format=%an: %B", f"main..{run.branches.name}")
    assert log == "teamrunner: # Add é\n\nBecause.\n"
    assert (branches(repo), worktrees_left()) == (["main", "teamrunner/run"], [])


async def test_a_conflict_bounces_and_the_redo_fixes_it(repo, work):
    async with open_repository(GitWorktrees(repo), "run") as run:
        await work(run, "c", {"a.txt": "one\nC\nthree\n"})
        await work(run, "d", {"a.txt": "one\nD\nthree\n", "own": "d"})
        await run.land("c", "C", never)
        assert "conflict in a.txt" in (await run.land("d", "D", never)).reason
        path = await run.workspace("d", redo=True)
        marked = (path / "a.txt").read_text()
        assert "\nC\n=======\nD\n" in marked

        put(path, {"half": "done"})
        assert await run.workspace("d", redo=True) == path
        assert (path / "a.txt").read_text() == marked
        assert "markers" in (await run.snapshot("d")).refusal
        assert "markers" in (await work(run, "d", {"a.txt": "C\n=======\nD\n"})).refusal
        assert (await work(run, "d", {"a.txt": "C\nD\n"})).refusal is None
        await run.land("d", "D", never)
    mended = {"a.txt": "C\nD", "own": "d", "half": "done"}
    assert files_at(repo, run.branches.name) == files_at(repo, "main") | mended
    assert git(repo, "log", "--format=%s", f"main..{run.branches.name}").split() == ["D", "C"]


async def test_a_conflict_that_leaves_no_markers_is_told_too(repo, work):
    async with open_repository(GitWorktrees(repo), "run") as run:
        (await run.workspace("c") / "a.txt").unlink()
        await work(run, "c", {"image": b"\0c"})
        await work(run, "d", {"a.txt": "edited", "image": b"\0d"})
        await run.land("c", "C", never)
        reason = (await run.land("d", "D", never)).reason
    assert "a.txt deleted in the landed work and modified in your change" in reason
    assert "conflict in image" in reason


async def test_work_that_fails_only_when_merged_does_not_land(repo, work):
    async def not_both(path):
        put(path, {"litter": ""})
        return "x and y clash" if (path / "x").exists() and (path / "y").exists() else None

    async with open_repository(GitWorktrees(repo), "run") as run:
        for name in "xyz":
            await work(run, name, {name: name})
        first = await run.land("x", "X", never)
        bounced = await run.land("y", "Y", not_both)
        assert isinstance(bounced, Bounced)
        assert bounced.reason.endswith("x and y clash")
        assert run.branches.head == first.commit == git(repo, "rev-parse", run.branches.name)
        (await run.workspace("y", redo=True) / "y").rename(await run.workspace("y") / "y2")
        await run.snapshot("y")
        await run.land("y", "Y", never)
        await run.land("z", "Z", not_both)
    assert files_at(repo, run.branches.name) == files_at(repo, "main") | {
        "x": "x",
        "y2": "y",
        "z": "z",
    }


async def test_a_change_that_has_landed_already_makes_no_commit(repo, work, passes):
    async with open_repository(GitWorktrees(repo), "run") as run:
        for name in "xy":
            await work(run, name, {"same": "1"})
        await run.land("x", "X", never)
        assert await run.land("y", "Y", passes) == Landed(None)
    assert branches(repo) == ["main", "teamrunner/run"]


async def test_the_users_checkout_is_untouched_and_no_hook_runs(repo, tmp_path, work, passes):
    put(repo, {"a.txt": "stashed"})
    git(repo, "stash", "-q")
    put(repo, {"a.txt": "staged", "untracked": ""})
    git(repo, "add", "a.txt")
    for hook in ("pre-commit", "post-checkout", "reference-transaction", "post-index-change"):
        put(repo, {f".git/hooks/{hook}": f"#!/bin/sh\ntouch {tmp_path}/ran; exit 1\n"})
        (repo / ".git/hooks" / hook).chmod(0o755)
    settings = {"commit.gpgSign": "true", "gpg.program": "false", "core.splitIndex": "true"}
    for name, value in {**settings, "user.name": 'A "B" C', "user.useConfigOnly": "true"}.items():
        git(repo, "config", name, value)
    before = fingerprint(repo)
    async with open_repository(
        GitWorktrees(repo, setup="git config core.hooksPath .husky"), "run"
    ) as run:
        path = await run.workspace("a")
        put(path, {"a.txt": "tried"})
        for line in ("stash", "stash clear", "branch -f main HEAD", "branch mine", "tag v1"):
            git(path, *line.split())
        await work(run, "a", {"x": ""})
        await work(run, "b", {"y": ""})
        for name in "ab":
            await run.land(name, name, passes)
    assert fingerprint(repo) == before
    assert not (tmp_path / "ran").exists()
    assert git(repo, "log", "-1", "--format=%an", run.branches.name) == 'A "B" C'


async def test_our_git_obeys_no_git_setting_made_in_a_worktree(repo, tmp_path, work, passes):
    async with open_repository(GitWorktrees(repo), "run") as run:
        path = await run.workspace("a")
        for name in ("core.fsmonitor", "filter.mine.clean"):
            git(path, "config", name, f"touch {tmp_path}/ran")
        await work(run, "a", {".gitattributes": "* filter=mine\n"})
        shutil.rmtree(await run.workspace("a") / ".git")
        (path / ".git").symlink_to(repo / ".git")
        before = fingerprint(repo)
        await work(run, "a", {"new": "x"})
        await run.land("a", "Add", passes)
    assert not (tmp_path / "ran").exists()
    assert fingerprint(repo) == before
    assert files_at(repo, run.branches.name)["new"] == "x"


async def test_the_users_own_filters_apply(repo, work, passes):
    for name in ("clean", "smudge"):
        git(repo, "config", f"filter.rot.{name}", "tr a-z n-za-m")
    commit(repo, {".gitattributes": "*.secret filter=rot\n", "old.secret": "abc"})
    async with open_repository(GitWorktrees(repo), "run") as run:
        assert (await run.workspace("a") / "old.secret").read_text() == "abc"
        await work(run, "a", {"new.secret": "abc"})
        await run.land("a", "Add", passes)
    assert files_at(repo, run.branches.name)["new.secret"] == "nop"


async def test_a_subfolder_is_the_workspace_and_the_root_of_patterns(repo, work, passes):
    worktrees = GitWorktrees(repo / "src", protect=["/b.txt"], setup="test -f b.txt")
    assert worktrees.repo == repo / "src"
    async with open_repository(worktrees, "run") as run:
        assert (await run.head_workspace() / "b.txt").exists()
        assert "src/b.txt" in (await work(run, "a", {"b.txt": "x"})).refusal
        await work(run, "b", {"new": "x"})
        await run.land("b", "Add", passes)
    assert files_at(repo, run.branches.name)["src/new"] == "x"


async def test_a_branch_that_cannot_move_leaves_the_work_on_its_own(repo, work):
    async with open_repository(GitWorktrees(repo), "run") as run:
        await work(run, "a", {"new": "x"})
        git(repo, "switch", "-q", run.branches.name)
        with pytest.raises(GitError, match="is checked out"):
            await run.land("a", "Add", never)
        assert (await run.shelve_all())["a"] == Shelved("teamrunner-work/run/a", None)
    assert files_at(repo, "teamrunner-work/run/a")["new"] == "x"
    assert git(repo, "status", "--porcelain") == ""


async def test_work_that_cannot_be_committed_stays_in_its_worktree(repo, work, passes):
    git(repo, "config", "filter.broken.clean", "false")
    git(repo, "config", "filter.broken.required", "true")
    async with open_repository(GitWorktrees(repo), "run") as run:
        with pytest.raises(GitError, match="filter"):
            await work(run, "a", {".gitattributes": "new filter=broken", "new": "x"})
        shelved = (await run.shelve_all())["a"]
    assert shelved.branch is None
    assert (shelved.path / "new").read_text() == "x"
    git(repo, "config", "--remove-section", "filter.broken")
    async with open_repository(GitWorktrees(repo), "run", resume=True) as run:
        await run.snapshot("a")
        await run.land("a", "Add", passes)
    assert (files_at(repo, run.branches.name)["new"], worktrees_left()) == ("x", [])


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_cancellation_shelves_every_task_and_leaves_no_worktree(repo, work):
    async def hang(path):
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        async with open_repository(GitWorktrees(repo), "run") as run:
            put(await run.workspace("writing"), {"w": "w"})
            await run.workspace("idle")
            for name in "xy":
                await work(run, name, {name: name})
            await run.land("x", "X", never)
            await run.land("y", "Y", hang)
    assert scope.cancelled_caught
    kept = ["teamrunner-work/run/writing", "teamrunner-work/run/y"]
    assert (branches(repo), worktrees_left()) == (["main", *kept, "teamrunner/run"], [])
    assert files_at(repo, kept[0]) == files_at(repo, "main") | {"w": "w"}
    assert files_at(repo, kept[1]) == files_at(repo, "main") | {"y": "y"}


async def test_nothing_blocks_the_event_loop(repo, passes):
    worktrees = GitWorktrees(repo, protect=["tests"], setup="true")
    with blockbuster_ctx("teamrunner"):
        async with open_repository(worktrees, "run") as run:
            for name in "xyz":
                await anyio.Path(await run.workspace(name), name).write_text(name)
                await run.snapshot(name)
            for name in "xy":
                await run.land(name, name, passes)
            await run.workspace("z", redo=True)
            await run.head_workspace()
    assert {"x", "y"} <= set(files_at(repo, run.branches.name))


@pytest.mark.parametrize("event", ["reference-transaction", "post-index-change"])
@pytest.mark.parametrize("scope", ["--local", "--global"])
@pytest.mark.parametrize("isolation", [GitWorktrees, PrivateCopies])
async def test_a_hook_that_is_set_in_config_does_not_run(
    repo, tmp_path, monkeypatch, require, work, passes, event, scope, isolation
):
    require(program := shutil.which("latest-git"), "git 2.54 or later, as latest-git,")
    monkeypatch.setenv("PATH", str(await anyio.Path(program).resolve())[:-4], prepend=os.pathsep)
    git(repo, "config", scope, "hook.a=b.command", f"touch '{tmp_path}/ran' #")
    git(repo, "config", scope, "hook.a=b.event", event)
    async with open_repository(isolation(repo), "run") as run:
        await work(run, "a", {"new": "x"})
        assert (await run.land("a", "Add", passes)).files == ("new",)
    assert not (tmp_path / "ran").exists()
    commit(repo, {"mine": ""})
    assert (tmp_path / "ran").exists()


async def test_a_landing_is_synced_to_disk_before_it_is_reported(repo, tmp_path, work, passes):
    (traces := tmp_path / "traces").mkdir()
    git(repo, "config", "--global", "trace2.eventTarget", str(traces))
    git(repo, "config", "core.fsync", "none")
    async with open_repository(GitWorktrees(repo), "run") as run:
        await work(run, "a", {"new": "x"})
        await run.land("a", "Add", passes)
    synced = "".join(text for f in traces.iterdir() if "hardware-flush" in (text := f.read_text()))
    for step in ('"--add"', '"write-tree"', '"commit-tree"', "teamrunner: landed"):
        assert step in synced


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


async def test_a_worktree_that_version_0_1_left_is_taken_up(repo, tmp_path, passes):
    git(repo, "branch", "teamrunner/run")
    digest = hashlib.sha256(ascii((str(repo / ".git"), "run")).encode()).hexdigest()
    slot = tmp_path / "data/teamrunner/worktrees" / digest[:16] / "1"
    state = {"task_id": "a", "base": git(repo, "rev-parse", "main"), "open": True}
    state |= {
        "recorded": False,
        "conflicts": [],
        "setup_paths": [],
        "setup_files": [],
        "stamps": {},
    }
    shutil.copytree(repo, slot / "tree" / repo.name)
    shutil.copy(repo / ".git/index", slot)
    put(slot, {"tenancy.json": json.dumps(state), f"tree/{repo.name}/half": "done"})
    async with open_repository(GitWorktrees(repo), "run", resume=True) as run:
        await run.land("a", "A", passes)
    assert files_at(repo, "teamrunner/run") == files_at(repo, "main") | {"half": "done"}
    assert worktrees_left() == []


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
