"""Real git repositories, away from the developer's own settings."""

import os
import subprocess
from pathlib import Path

import anyio.to_thread


def isolate(monkeypatch, folder):
    """Give git no identity or settings, and keep worktrees in `folder`."""
    (folder / "home").mkdir(exist_ok=True)
    monkeypatch.setenv("HOME", str(folder / "home"))
    monkeypatch.setenv("XDG_DATA_HOME", str(folder / "data"))
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_CONFIG"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


def git(folder, *args):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    finished = subprocess.run(["git", *identity, *args], cwd=folder, capture_output=True)
    assert finished.returncode == 0, finished.stderr
    return os.fsdecode(finished.stdout).removesuffix("\n")


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def commit(folder, files=None):
    put(folder, files or {})
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Change some files", "--allow-empty")


def make_repository(folder, files, *options):
    folder.mkdir(parents=True)
    git(folder, "init", "-q", "-b", "main", *options)
    commit(folder, files)
    return folder


def files_at(folder, revision):
    names = git(folder, "ls-tree", "-r", "-z", "--name-only", revision).split("\0")[:-1]
    return {name: git(folder, "show", f"{revision}:{name}") for name in names}


def branches(folder):
    return git(folder, "for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads").split()


def fingerprint(folder):
    """Return every byte of a checkout and its git data, less new objects and a run's branches."""
    found = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        ours = name.startswith(".git/objects") or "refs/heads/teamrunner" in name
        # Deleting any branch makes git write this file, if only its header.
        if path.is_file() and not ours and name != ".git/packed-refs":
            found[name] = path.read_bytes()
    return found


def contents_of(folder, *, modes=False):
    """Return each file's bytes and each link's target. With `modes`, those too, and the folders."""
    found = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if ".git" in name.split("/") or (path.is_dir() and not (modes or path.is_symlink())):
            continue
        content = os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
        found[name] = (content, oct(path.lstat().st_mode)) if modes else content
    return found


async def undo(store, run_id):
    from teamrunner.workspace.git import user_folder

    copies = (await store.events(run_id))[0].verification.copies
    return await anyio.to_thread.run_sync(user_folder.undo, copies, ())


def worktrees_left():
    return sorted(Path(os.environ["XDG_DATA_HOME"]).glob("teamrunner/worktrees/*"))


def small_project(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    files = {"line.txt": "old\n", "src/a.txt": "a\n", "tests/t.txt": "t\n", ".gitignore": "deps/\n"}
    return make_repository(tmp_path / "my project", files)
