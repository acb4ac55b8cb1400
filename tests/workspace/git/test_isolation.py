import re
import sys

import anyio
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from teamrunner.core.errors import TeamConfigError
from teamrunner.workspace.git import GitWorktrees, PrivateCopies, open_repository
from teamrunner.workspace.git.branches import escape, unescape
from teamrunner.workspace.git.user_folder import history_path
from tests.support.copies import kept_data
from tests.support.repositories import (
    branches,
    commit,
    files_at,
    fingerprint,
    git,
    make_repository,
    put,
    worktrees_left,
)

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def refused(worktrees, message, run_id="run"):
    with pytest.raises(TeamConfigError, match=message):
        async with open_repository(worktrees, run_id):
            pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base": "mian"}, 'base "mian" is not a commit'),
        ({"base": "--all"}, "is not a commit"),
        ({"base": "HEAD:a.txt"}, "is not a commit"),
        ({"setup": "echo no such package; exit 3"}, r"(?s)status 3.*no such package"),
        ({"setup": ["no-such-installer"]}, "no-such-installer"),
        ({"share": ["node_modules"]}, "node_modules, which is not there"),
        ({"share": ["src"]}, 'git tracks "src"'),
    ],
)
async def test_a_wrong_setting_is_refused_with_nothing_changed(repo, options, message):
    before = fingerprint(repo)
    await refused(GitWorktrees(repo, **options), message)
    assert (fingerprint(repo), branches(repo), worktrees_left()) == (before, ["main"], [])


async def test_a_folder_that_is_no_usable_checkout_is_refused(tmp_path, repo, monkeypatch):
    await refused(GitWorktrees(tmp_path / "missing"), "is not a folder")
    await refused(GitWorktrees(tmp_path / "home"), "git init")
    put(tmp_path, {"broken/.git": "gitdir: gone"})
    await refused(GitWorktrees(tmp_path / "broken"), "used; .*not a git repository")
    git(tmp_path, "init", "-q", "empty")
    await refused(GitWorktrees(tmp_path / "empty"), "has no commits")
    put(repo, {"new/file": ""})
    await refused(GitWorktrees(repo / "new"), "is not in commit")
    monkeypatch.setenv("PATH", str(tmp_path))
    await refused(GitWorktrees(repo), "need git")


async def test_nowhere_to_put_worktrees_is_an_error_that_leaves_the_checkout(repo, tmp_path):
    put(tmp_path, {"data": "a file"})
    before = fingerprint(repo)
    await refused(GitWorktrees(repo), "XDG_DATA_HOME")
    assert (fingerprint(repo), branches(repo)) == (before, ["main"])


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        ("teamrunner/run", "exists already"),
        ("teamrunner-work/run/a", "exists already"),
        ("teamrunner", "in the way"),
        ("teamrunner-work", "in the way"),
    ],
)
async def test_a_branch_that_is_in_the_way_is_named(repo, branch, message):
    git(repo, "branch", branch)
    await refused(GitWorktrees(repo), f"{branch} .*{message}")
    assert branches(repo) == ["main", branch]


async def test_one_id_cannot_be_open_twice(repo, work):
    async with open_repository(GitWorktrees(repo), "run") as run:
        put(await run.workspace("a"), {"new": "x"})
        await refused(GitWorktrees(repo), "going on")
        assert "+x" in (await run.snapshot("a")).diff


@pytest.mark.parametrize(
    "options",
    [
        {"base": ""},
        {"protect": ["../x"]},
        {"protect": ["!x"]},
        {"protect": [3]},
        {"protect": ["{1..9999}"]},
        {"share": ["../x"]},
        {"share": [".git"]},
        {"share": ["."]},
        {"setup": []},
        {"env": {"A": 1}},
    ],
)
def test_a_wrong_argument_is_refused_at_once(options):
    with pytest.raises(TeamConfigError):
        GitWorktrees(".", **options)


async def test_uncommitted_changes_are_left_out_with_a_warning(repo):
    async with open_repository(GitWorktrees(repo), "clean") as run:
        assert run.warnings == []
    put(repo, {"a.txt": "mine"})
    async with open_repository(GitWorktrees(repo, protect="test/**"), "dirty") as run:
        assert "not included" in run.warnings[0]
        assert "matches no file" in run.warnings[1]
        assert ((await run.head_workspace()) / "a.txt").read_text().startswith("one")


async def test_the_run_starts_at_its_base(repo):
    git(repo, "tag", "-am", "First", "v1")
    commit(repo, {"later": ""})
    async with open_repository(GitWorktrees(repo, base="v1"), "run") as run:
        assert (
            run.branches.head
            == git(repo, "rev-parse", "main~")
            == git(repo, "rev-parse", run.branches.name)
        )


@pytest.mark.parametrize("kind", ["linked", "shallow", "sparse", "sha256", "borrowing"])
async def test_other_kinds_of_checkout_work(repo, tmp_path, work, passes, kind):
    commit(repo)
    other = tmp_path / "other"
    if kind == "linked":
        git(repo, "worktree", "add", "-q", str(other))
    elif kind == "sha256":
        make_repository(other, {"src/b.txt": "b"}, "--object-format=sha256")
    else:
        option = {"shallow": "--depth=1", "sparse": "--sparse", "borrowing": f"--reference={repo}"}
        git(tmp_path, "clone", "-q", option[kind], repo.as_uri(), str(other))
    async with open_repository(GitWorktrees(other), "run") as run:
        path = await run.workspace("a")
        assert git(path, "log", "--oneline")
        assert git(path, "status", "--porcelain") == ""
        await work(run, "a", {"src/new": "x"})
        await run.land("a", "Add", passes)
    assert {"src/b.txt", "src/new"} <= set(files_at(other, run.branches.name))


@pytest.mark.parametrize("omitted", ["blob:none", "tree:0"])
async def test_a_partial_clone_fetches_what_it_lacks_or_is_refused(repo, tmp_path, work, omitted):
    git(repo, "config", "uploadpack.allowFilter", "true")
    git(tmp_path, "clone", "-q", "--sparse", f"--filter={omitted}", repo.as_uri(), "other")
    away = repo.rename(tmp_path / "away")
    await refused(GitWorktrees(tmp_path / "other"), "partial clone.*--refetch")
    away.rename(repo)
    async with open_repository(GitWorktrees(tmp_path / "other"), "run") as run:
        assert "-b" in (await work(run, "a", {"src/b.txt": "x"})).diff


@given(st.text(min_size=1, max_size=200))
@example("a.lock")
@example("A" * 200)
@example("=/=%41+a")
def test_an_escaped_id_is_safe_and_can_be_read_back(id_):
    name = escape(id_)
    assert unescape(name) == id_
    assert re.fullmatch(r"[a-z0-9_.%+=/-]+", name)
    assert not re.search(r"\.\.|(^|/)\.|\.(lock)?($|/)", name)
    assert max(map(len, name.split("/"))) < 250


async def test_odd_ids_get_branches_of_their_own(repo, work):
    ids = ["a", "A", "a/b", "..", "-x y", "@{1}", "x.lock", "é" * 200, "HEAD"]
    async with open_repository(GitWorktrees(repo), "Job 7/../*") as run:
        for number, task_id in enumerate(ids):
            await work(run, task_id, {"who": str(number)})
    async with open_repository(GitWorktrees(repo), "Job 7/../*", resume=True) as run:
        shelved = await run.shelve_all()
    assert [git(repo, "show", f"{shelved[id_].branch}:who") for id_ in ids] == list("012345678")


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_runs_on_one_repository_do_not_meet(repo, work, passes):
    worktrees = GitWorktrees(repo)

    async def task(run, name):
        await work(run, name, {name: run.branches.name})
        await run.land(name, name, passes)

    async def whole(run_id):
        async with open_repository(worktrees, run_id) as run, anyio.create_task_group() as group:
            for name in "wxyz":
                group.start_soon(task, run, name)

    async with anyio.create_task_group() as group:
        for run_id in "123":
            group.start_soon(whole, run_id)
    assert branches(repo) == ["main", "teamrunner/1", "teamrunner/2", "teamrunner/3"]
    for branch in branches(repo)[1:]:
        assert [files_at(repo, branch)[name] for name in "wxyz"] == [branch] * 4
    assert worktrees_left() == []


async def test_a_folders_history_lasts_while_any_run_uses_it_and_a_killed_one_does_not(repo, work):
    async with open_repository(PrivateCopies(repo), "last") as last:
        async with open_repository(PrivateCopies(repo), "first"):
            put(history_path(repo), {"leases/killed": ""})
        await work(last, "a", {"new": "x"})
        await last.land("a", "A", None)
    assert ((repo / "new").read_text(), kept_data()) == ("x", [])


KILLED_AT = """
import os, sys, anyio
from teamrunner.workspace.git import PrivateCopies, open_repository
from teamrunner.workspace.git.branches import Branches

async def main():
    async with open_repository(PrivateCopies(sys.argv[1]), "Killed", owned=True) as run:
        (await run.workspace("a") / "mine").write_text("only here")
        await run.snapshot("a")
        await run.land("a", "Land", None)

setattr(Branches, sys.argv[2], lambda *_: os._exit(9))
anyio.run(main)
"""


@pytest.mark.parametrize("step", ["advance", "keep", "land"])
async def test_another_run_on_the_folder_does_not_delete_what_a_killed_one_needs(repo, work, step):
    killed = await anyio.run_process([sys.executable, "-c", KILLED_AT, repo, step], check=False)
    assert killed.returncode == 9, killed.stderr
    async with open_repository(PrivateCopies(repo), "other") as other:
        await work(other, "b", {"theirs": "b"})
        await other.land("b", "Land", None)
    async with open_repository(PrivateCopies(repo), "Killed", resume=True, owned=True) as run:
        if step == "advance":
            await work(run, "a", {"mine": "only here"})
        elif step == "keep":
            await run.snapshot("a")
        assert (await run.land("a", "Land", None)).files == ("mine",)
    assert [(repo / name).read_text() for name in ("mine", "theirs")] == ["only here", "b"]
