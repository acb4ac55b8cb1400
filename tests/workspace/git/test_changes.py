import os
import shutil
import subprocess

import pytest

from teamrunner.workspace.git import Bounced, Change, GitWorktrees, open_repository
from tests.support.repositories import commit, files_at, git, make_repository, put

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
MARKED = "<<<<<<< ours\na\n=======\nb\n>>>>>>> theirs\n"


def sh(folder, line):
    subprocess.run(["sh", "-ec", line], cwd=folder, check=True, capture_output=True)


async def test_the_diff_opens_with_a_stat_and_is_whole_up_to_its_limit(repo, work, monkeypatch):
    async with open_repository(GitWorktrees(repo), "run") as run:
        assert await work(run, "a", {}) == Change("", None)
        files = {"big": "é line\n" * 50_000, "z": b"last \xff\n", ".gitattributes": "* -diff"}
        whole = (await work(run, "a", files)).diff
        monkeypatch.setattr("teamrunner.workspace.git.changes.MAX_DIFF_BYTES", 1_000)
        cut = (await work(run, "a", {})).diff
    assert whole.split()[:2] == [".gitattributes", "|"]
    assert whole.count("+é line") == 50_000
    assert whole.endswith("+last \ufffd")
    assert cut.endswith("was cut ...]")
    assert len(cut.encode()) < 1_100


@pytest.mark.parametrize(
    "line",
    [
        "echo x > tests/test_a.txt",
        "echo x > tests/new",
        "rm -r tests",
        "mv tests/test_a.txt src/",
        "mv a.txt tests/",
        "chmod +x tests/test_a.txt",
        "mv tests elsewhere; ln -s elsewhere tests",
        "ln -s tests door; echo x > door/test_a.txt",
        "echo x > data/linked",
        "mkdir TESTS; echo x > TESTS/test_a.txt",
        "echo x > src/deep.lock",
        "echo x > tests/test_a.txt; git commit -qam Mine",
        "git update-index --assume-unchanged tests/test_a.txt; echo x > tests/test_a.txt",
    ],
)
async def test_a_change_to_a_protected_path_is_refused(repo, passes, line):
    (repo / "tests/link").symlink_to("../data/linked")
    commit(repo, {"data/linked": "expected"})
    async with open_repository(
        GitWorktrees(repo, protect=["tests/**", "*.{lock,pin}"]), "run"
    ) as run:
        sh(await run.workspace("a"), line)
        assert "protected" in (await run.snapshot("a")).refusal
        assert isinstance(await run.land("a", "Cheat", passes), Bounced)
    assert git(repo, "rev-parse", run.branches.name) == git(repo, "rev-parse", "main")


async def test_putting_a_protected_file_back_lifts_the_refusal(repo, work):
    async with open_repository(GitWorktrees(repo, protect=["tests/"]), "run") as run:
        assert (await work(run, "a", {"tests/test_a.txt": "x", "tests.txt": ""})).refusal
        sh(await run.workspace("a"), "git show HEAD:tests/test_a.txt > tests/test_a.txt")
        assert (await run.snapshot("a")).refusal is None


async def test_only_added_conflict_markers_are_refused(repo, work):
    commit(repo, {"guide.md": MARKED, ".gitattributes": "new -diff"})
    async with open_repository(GitWorktrees(repo), "run") as run:
        (await run.workspace("a")).joinpath("guide.md").unlink()
        fine = {"moved.md": MARKED + "more\n", "title.rst": "Heading\n=======\n"}
        assert (await work(run, "a", fine)).refusal is None
        change = await work(run, "a", {"new": MARKED.replace("\n", "\r\n")})
        assert 'markers in "new"' in change.refusal


@pytest.mark.parametrize("folder", ["vendor", "src"])
async def test_a_nested_repository_is_refused_and_its_files_stay(repo, passes, folder):
    async with open_repository(GitWorktrees(repo), "run") as run:
        path = await run.workspace("a")
        sh(path, f"git init -q {folder}; echo x > {folder}/new")
        assert "repository inside" in (await run.snapshot("a")).refusal
        shutil.rmtree(await run.workspace("a") / folder / ".git")
        assert (await run.snapshot("a")).refusal is None
        await run.land("a", "Vendor", passes)
    assert files_at(repo, run.branches.name)[f"{folder}/new"] == "x"


async def test_a_workers_own_commits_count_as_its_change(repo, passes):
    async with open_repository(GitWorktrees(repo), "run") as run:
        line = "git switch -qc mine; echo 1 > one; echo 2 > two.log; git add -f one two.log"
        sh(await run.workspace("a"), f"{line}; git commit -qm Mine; echo 3 > three")
        await run.snapshot("a")
        await run.land("a", "Count", passes)
    assert {"one", "two.log", "three"} <= set(files_at(repo, run.branches.name))
    assert git(repo, "log", "--format=%s", f"main..{run.branches.name}") == "Count"


async def test_every_kind_of_edit_is_recorded(repo, passes):
    odd = os.fsdecode(b"-odd\n\xff*")
    async with open_repository(GitWorktrees(repo), "run") as run:
        path = await run.workspace("a")
        sh(path, "rm -r a.txt src; mkdir a.txt; echo in > a.txt/in; echo f > src")
        sh(path, "mv tests moved; ln -s moved tests; mkfifo pipe")
        put(path, {odd: "x", "moved/__pycache__/x.pyc": ""})
        (await run.snapshot("a")).diff.encode()
        await run.land("a", "Shuffle", passes)
    found = files_at(repo, run.branches.name)
    del found[".gitignore"]
    assert found == {
        odd: "x",
        "a.txt/in": "in",
        "src": "f",
        "tests": "moved",
        "moved/test_a.txt": "expected",
    }


async def test_checks_see_no_file_that_would_not_land(repo, work):
    async with open_repository(GitWorktrees(repo), "run") as run:
        change = await work(run, "a", {"new": "x", "needed.log": "x"})
        assert "needed.log" in change.diff.splitlines()[-1]
        assert not (await run.workspace("a", judging=True) / "needed.log").exists()


async def test_what_checks_leave_never_lands_or_joins_a_later_attempt(repo, work, passes):
    litter = {"report.xml": "", "a.txt": "reformatted", "new": "reformatted"}
    async with open_repository(GitWorktrees(repo), "run") as run:
        first = await work(run, "a", {"new": "x"})
        put(await run.workspace("a", judging=True), litter)
        assert await run.snapshot("a") == first
        put(await run.workspace("a", judging=True), litter)
        await work(run, "a", {"second": "y"})
        put(await run.workspace("a", judging=True), litter)
        await run.land("a", "Add", passes)
    assert files_at(repo, run.branches.name) == files_at(repo, "main") | {"new": "x", "second": "y"}


async def test_a_reused_worktree_is_as_good_as_new(repo, passes):
    async with open_repository(GitWorktrees(repo), "run") as run:
        path = await run.workspace("a")
        sh(path, "echo x > new; git add new; git stash -q; git config user.name Else; echo x > b")
        await run.snapshot("a")
        sh(path, "echo x > x.log; rm a.txt; git init -q src; mkdir -p c/d; chmod 500 c")
        await run.shelve_all()
        assert await run.workspace("b") == path
        assert git(path, "status", "--porcelain", "--ignored") == git(path, "stash", "list") == ""
        assert sorted(os.listdir(path)) == [".git", ".gitignore", "a.txt", "src", "tests"]
        assert os.listdir(path / "src") == ["b.txt"]


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_what_setup_makes_stays_and_never_lands(repo, work, passes):
    setup = "mkdir -p out; mkdir node_modules; echo $WORD | tee node_modules/m out/made a.txt"
    async with open_repository(GitWorktrees(repo, setup=setup, env={"WORD": "hi"}), "run") as run:
        for name in "xy":
            await work(run, name, {f"out/{name}": name})
            put(await run.workspace(name, judging=True), {"out/litter": ""})
            await work(run, name, {})
            path = await run.workspace(name, judging=True)
            assert (
                (path / "node_modules/m").read_text() == (path / "out/made").read_text() == "hi\n"
            )
            await run.land(name, name, passes)
    assert files_at(repo, run.branches.name) == files_at(repo, "main") | {
        "out/x": "x",
        "out/y": "y",
    }


async def test_a_file_that_setup_made_lands_if_the_worker_edits_it(repo, work, passes):
    async with open_repository(
        GitWorktrees(repo, setup="echo made | tee lock other"), "run"
    ) as run:
        assert "+edited" in (await work(run, "a", {"lock": "edited"})).diff
        put(await run.workspace("a", judging=True), {"other": "by a check"})
        await work(run, "a", {})
        await run.land("a", "Lock", passes)
    assert files_at(repo, run.branches.name) == files_at(repo, "main") | {"lock": "edited"}


async def test_shared_folders_are_linked_and_never_committed(repo, work, passes):
    put(repo, {"node_modules/m": "module", "src/cache/c": "not even ignored"})
    async with open_repository(
        GitWorktrees(repo, share=["node_modules/", repo / "src/cache"]), "run"
    ) as run:
        path = await run.workspace("a")
        assert git(path, "status", "--porcelain") == ""
        sh(path, "rm src/cache; mkdir src/cache; echo x > src/cache/own")
        await work(run, "a", {"new": "x"})
        assert (path / "node_modules/m").read_text() == "module"
        assert os.listdir(path / "src/cache") == ["c"]
        await run.land("a", "Add", passes)
    assert files_at(repo, run.branches.name) == files_at(repo, "main") | {"new": "x"}
    assert (repo / "node_modules/m").exists()


async def test_a_submodule_is_kept_as_it_is(repo, tmp_path, work, passes):
    library = make_repository(tmp_path / "library", {"lib": "x"})
    allow = ("-c", "protocol.file.allow=always")
    git(repo, *allow, "submodule", "add", "-q", str(library), "sub")
    commit(repo)
    async with open_repository(GitWorktrees(repo), "bare") as run:
        assert "submodules are empty" in run.warnings[0]
        assert "submodule" in (await work(run, "a", {"sub/new": ""})).refusal
    setup = ["git", *allow, "submodule", "update", "--init"]
    async with open_repository(GitWorktrees(repo, setup=setup), "filled") as run:
        for name in "xy":
            assert (await work(run, name, {name: ""})).refusal is None
            assert (await run.workspace(name, judging=True) / "sub/lib").exists()
            await run.land(name, name, passes)
    assert git(repo, "diff", "--name-only", "main", run.branches.name).split() == ["x", "y"]
