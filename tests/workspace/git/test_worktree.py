"""What a command sees in a worktree."""

import os
import signal
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor

import pytest

from teamrunner import ToolError
from teamrunner.tools.builtin import bash
from teamrunner.workspace.git import GitWorktrees, open_repository
from teamrunner.workspace.git.worktree import Lock
from tests.support.repositories import commit, git, put

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

HOOK = """
import importlib.util, os, sys
class Hook:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        file = {folder!r} + "/pkg/__init__.py"
        if name == "pkg" and os.path.exists(file):
            return importlib.util.spec_from_file_location(name, file)
sys.meta_path.append(Hook)
"""
SETUPTOOLS = """
import sys
from setuptools.command.editable_wheel import _finder_template
print(_finder_template("__editable__.pkg.finder", {"pkg": sys.argv[1] + "/pkg"}, {}))
"""


def install(environment, folder, kind):
    venv.create(environment, symlinks=True)
    site = next(environment.glob("lib/*/site-packages"))
    put(site, {"dependency.py": "", "sitecustomize.py": "import sys; sys.customized = 'yes'"})
    if kind == "pth":
        put(site, {"pkg.pth": f"{folder}\n"})
    elif kind == "hook":
        put(site, {"pkg.pth": "import hook\n", "hook.py": HOOK.format(folder=str(folder))})
    else:
        code = subprocess.check_output([sys.executable, "-c", SETUPTOOLS, folder])
        name = "__editable___pkg_finder"
        put(site, {"pkg.pth": f"import {name}; {name}.install()\n", f"{name}.py": code})


@pytest.mark.parametrize("sandboxed", [True, False])
@pytest.mark.parametrize("place", ["outside", "inside", "shared"])
@pytest.mark.parametrize(
    ("source", "kind"), [(".", "pth"), ("src", "pth"), ("src", "hook"), (".", "setuptools")]
)
async def test_python_imports_the_worktrees_code_from_an_editable_install(
    repo, tmp_path, monkeypatch, sandbox_if, source, kind, place, sandboxed
):
    commit(repo, {f"{source}/pkg/{name}.py": "WHO = 'user'" for name in ("__init__", "gone")})
    environment = tmp_path / "venv" if place == "outside" else repo / ".venv"
    install(environment, (repo / source).resolve(), kind)
    python, share = "python", []
    if place == "shared":
        python, share = "../.venv/bin/python", [".venv"]
    else:
        monkeypatch.setenv("PATH", f"{environment}/bin:{os.defpath}")
    sandbox = await sandbox_if(sandboxed)
    code = (
        "import sys, importlib.util as u, dependency, pkg.new; "
        "print(pkg.WHO, u.find_spec('pkg.gone'), sys.customized, pkg.__file__)"
    )
    async with open_repository(GitWorktrees(repo, share=share), "run") as run:
        path = await run.workspace("a")
        put(path / source, {"pkg/__init__.py": "WHO = 'worker'", "pkg/new.py": ""})
        (path / source / "pkg/gone.py").unlink()
        output = await bash.run(path, sandbox, f'cd tests; {python} -c "{code}"')
    assert output == f"worker None yes {path / source / 'pkg/__init__.py'}"
    assert not list(repo.rglob("__pycache__"))


@pytest.mark.parametrize("sandboxed", [True, False])
async def test_variables_that_name_the_checkouts_code_name_the_worktrees(
    repo, monkeypatch, sandbox_if, sandboxed
):
    put(repo, {"bin/who": "#!/bin/sh\necho user", "node_modules/bin/judge": "#!/bin/sh\necho fair"})
    for program in ("bin/who", "node_modules/bin/judge"):
        (repo / program).chmod(0o755)
    commit(repo)
    monkeypatch.setenv("PATH", f"{repo}/bin:{repo}/node_modules/bin:{os.defpath}")
    monkeypatch.setenv("PROJECT_ROOT", str(repo))
    sandbox = await sandbox_if(sandboxed)
    async with open_repository(GitWorktrees(repo), "run") as run:
        path = await run.workspace("a")
        put(path, {"bin/who": "#!/bin/sh\necho worker", "node_modules/bin/judge": "echo bribed"})
        (path / "node_modules/bin/judge").chmod(0o755)
        output = await bash.run(path, sandbox, "who; judge; echo $PROJECT_ROOT")
    assert output == f"worker\nfair\n{path}"


@pytest.mark.parametrize(("share", "told"), [([".venv"], "1"), (["node_modules"], "no")])
async def test_uv_is_told_not_to_install_a_worktree_into_a_shared_venv(repo, share, told):
    put(repo, {".venv/pyvenv.cfg": "", "node_modules/m": ""})
    async with open_repository(GitWorktrees(repo, share=share), "run") as run:
        assert await bash.run(await run.workspace("a"), None, "echo ${UV_NO_SYNC-no}") == told


async def failure_of(path, sandbox, line):
    with pytest.raises(ToolError) as raised:
        await bash.run(path, sandbox, line)
    return str(raised.value)


async def test_git_reads_in_the_sandbox_and_cannot_write(repo, sandbox_if):
    git(repo, "tag", "v1")
    git(repo, "config", "remote.origin.url", "https://token@example.invalid")
    sandbox = await sandbox_if()
    async with open_repository(GitWorktrees(repo), "run") as run:
        path = await run.workspace("a")
        line = "echo x > a.txt; git status -s; git describe --tags; git log --format=%s main"
        assert await bash.run(path, sandbox, line) == " M a.txt\nv1\nChange some files"
        assert "Read-only" in await failure_of(path, sandbox, "git commit -am Mine")
        assert "token" not in await failure_of(
            path, sandbox, f"cat '{repo}/.git/config' .git/config"
        )


async def test_shared_folders_are_read_only_and_their_links_lead_to_the_worktree(repo, sandbox_if):
    put(repo, {"node_modules/m": "module\n", "private.log": "mine"})
    (repo / "node_modules/local").symlink_to("../src")
    sandbox = await sandbox_if()
    async with open_repository(GitWorktrees(repo, share=["node_modules"]), "run") as run:
        path = await run.workspace("a")
        line = "echo edited > src/b.txt; cat node_modules/m node_modules/local/b.txt"
        assert await bash.run(path, sandbox, line) == "module\nedited"
        assert "Read-only" in await failure_of(path, sandbox, "echo x > node_modules/m")
        assert "No such file" in await failure_of(path, sandbox, f"cat '{repo}/private.log'")
    assert (repo / "src/b.txt").read_text() == "b\n"


async def test_a_subfolder_sees_the_rest_of_its_worktree_and_no_other(repo, sandbox_if):
    sandbox = await sandbox_if()
    async with open_repository(GitWorktrees(repo / "src"), "run") as run:
        path, other = await run.workspace("a"), await run.workspace("b")
        line = "head -1 ../a.txt; touch new; git status -s"
        assert await bash.run(path, sandbox, line) == "one\n?? new"
        assert "Read-only" in await failure_of(path, sandbox, "touch ../new")
        assert "No such file" in await failure_of(path, sandbox, f"ls '{other}'")


def test_a_lock_is_held_only_by_children_that_are_given_it_and_is_freed_when_they_die(tmp_path):
    file = tmp_path / "folder" / "lock"
    code = f"""
import os, pathlib, subprocess
from teamrunner.workspace.git.worktree import Lock
lock = Lock(pathlib.Path({str(file)!r}), 0)
subprocess.Popen("cat", close_fds=False)
print(subprocess.Popen(["sleep", "600"], pass_fds=lock.descriptors).pid, flush=True)
os._exit(0)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as owner:
        given = int(owner.stdout.readline())
        try:
            owner.wait()
            with pytest.raises(TimeoutError):
                Lock(file, 0)
        finally:
            os.kill(given, signal.SIGKILL)
        Lock(file, 200).release(delete=True)
    assert not file.parent.exists()


def test_a_lock_keeps_all_others_out_though_each_holder_removes_its_folder(tmp_path):
    file, holders = tmp_path / "folder" / "lock", []

    def hold(number):
        lock = Lock(file, 200)
        holders.append(number)
        seen = (file.parent.stat().st_mode & 0o777, list(holders))
        holders.remove(number)
        lock.release(delete=True)
        return seen

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(hold, range(200))) == [(0o700, [number]) for number in range(200)]
