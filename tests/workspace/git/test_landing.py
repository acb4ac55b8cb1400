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
from tests.support.repositories import (
    branches,
    commit,
    files_at,
    fingerprint,
    git,
    put,
    worktrees_left,
)

pytestmark = pytest.mark.anyio


async def never(path):
    raise AssertionError("the head has not moved")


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


async def test_a_conflict_bounces_and_the_redo_mends_it(repo, work):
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


async def test_the_host_obeys_no_git_setting_made_in_a_worktree(repo, tmp_path, work, passes):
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
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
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


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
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
