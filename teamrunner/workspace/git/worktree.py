"""A task's copy on disk: a worktree, in the folder of its run. Everything here blocks.

A worktree is not registered with `git worktree add`, whose worktrees share the user's config,
stash and branches with any git run inside them. It gets a small `.git` of its own that borrows
the user's objects. That one is for workers and checks: our git never reads its config, and keeps
its own index beside the worktree.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from filelock import FileLock

from teamrunner.core.errors import RunBusyError, TeamConfigError
from teamrunner.workspace.git.checkout import CACHE_MARK, ENVIRONMENT_MARKS, Checkout
from teamrunner.workspace.git.command import Git, GitError
from teamrunner.workspace.layout import Layout, worktrees_home
from teamrunner.workspace.saving import replace_file

_SUBMODULE_MODE = "160000"
_LONG_AGO = 946_684_800
_EXECUTABLE = re.compile(r"\x00100755 [^\t]*\t([^\0]*)")


@dataclass(frozen=True, slots=True)
class WorktreeState:
    """Which task has a worktree, and how far it has got. This outlasts a crash."""

    task_id: str | None = None
    base: str = ""
    open: bool = False
    """Whether a worker has had the files since they were recorded, so that they may be newer."""
    recorded: bool = False
    conflicts: list[str] = field(default_factory=list)
    setup_paths: list[str] = field(default_factory=list)
    """What `setup` made, a whole folder as one path."""
    setup_files: list[str] = field(default_factory=list)
    """Each file of those that git does not ignore."""
    stamps: dict[str, str] = field(default_factory=dict)
    """How those files were when a worker got them."""
    modes: dict[str, int] = field(default_factory=dict)
    """The permissions that the worker gave files, where git's one bit cannot tell them."""


class Worktree:
    """A copy of the files, in a `slot` of the run's folder that also holds its index and state."""

    def __init__(self, slot: Path, checkout: Checkout) -> None:
        self.slot = slot
        self.top = slot / "tree" / (checkout.top.name or "repo")
        self.path = self.top / checkout.prefix
        self.state = WorktreeState()
        self.shown = ("", "")
        """The commit and the base that `show` was last given."""
        self.discarded: list[str] = []
        """The scratch files that `record` last found changed, and put back."""
        self._checkout = checkout
        self._index = slot / "index"
        self._state_file = slot / "tenancy.json"
        self.git = checkout.git.using(
            self.top, GIT_WORK_TREE=str(self.top), GIT_INDEX_FILE=str(self._index)
        )

    def load(self) -> None:
        """Pick up what an earlier process left."""
        if self._state_file.exists() and self.top.is_dir():
            try:
                self.state = WorktreeState(**json.loads(self._state_file.read_bytes()))
            except (ValueError, TypeError):
                raise GitError(
                    f"{self._state_file} is damaged; save what you need from {self.top}, "
                    f"then remove {self.slot}"
                ) from None
            remove(self.slot / "index.lock")

    def update(self, **changes: Any) -> None:
        """Change the state, on disk first."""
        state = replace(self.state, **changes)
        if state != self.state:
            replace_file(self._state_file, json.dumps(asdict(state)).encode())
            self.state = state

    def open(self) -> None:
        """Let what is written from now on count as the worker's."""
        if not self.state.open:
            stamps = {path: self._stamp(path) for path in self.state.setup_files}
            self.update(open=True, stamps=stamps)

    def release(self) -> None:
        """Make it no task's, so that another can reuse it."""
        self._state_file.unlink(missing_ok=True)
        # Git would leave these to the next task as they are.
        for path in self.state.modes:
            if _holds_file(self.top, path):
                remove(self.top / path)
        self.state = WorktreeState()

    def discard(self) -> None:
        self.release()
        remove(self.slot)

    def check_out(self, commit: Callable[[], str]) -> None:
        """Make this a new worktree of a commit. In a used one, only what differs is written."""
        self.release()
        if self.top.is_dir():
            try:
                remove(self.top / ".git")
                for path in self._nested(on_disk=self._folders()):
                    remove(self.top / path)
                list(self._sweep())
                # Unlike a reset, a merge looks only at the files that it changes.
                clean = not self.git(
                    "diff-files", "--name-only", "--ignore-submodules=all", limit=9
                )
                held = self.git("write-tree")
                self.git("read-tree", "-u", *(("-m", held) if clean else ("--reset",)), commit())
                self._complete(commit(), commit())
                return
            except (GitError, OSError):
                pass  # Its last task left it in a state that is not worth fixing.
        self.discard()
        self.top.mkdir(parents=True)
        startup = self.slot / "python"
        startup.mkdir()
        places = (str(self._checkout.top), str(self.top))
        script = resources.files(__package__).joinpath("redirect.py").read_text(encoding="utf-8")
        (startup / "sitecustomize.py").write_text(f"{script}\n\ninstall{places!a}\n", "utf-8")
        checkout = self._checkout
        moved = {entry: str(self.top / path) for entry, path in checkout.searched.items()}
        venv = any((checkout.top / path / "pyvenv.cfg").exists() for path in checkout.shared)
        layout = Layout(places[1], places[0], str(startup), list(checkout.readable), moved, venv)
        layout.save(self.slot)
        self.show(commit(), commit())

    def record_setup(self, commit: str) -> None:
        """Let what `setup` made stay, out of every change, and undo its edits to tracked files."""
        made = [*self._untracked("--directory"), *self._nested(on_disk=self._folders())]
        self.update(
            setup_paths=[path for path in made if not path.endswith("__pycache__")],
            setup_files=self._untracked(*self._checkout.left_out),
        )
        self.show(commit, commit)

    def show(self, commit: str, base: str, *, just_recorded: bool = False) -> list[str]:
        """Leave just the files of `commit`, as a change staged on `base`. Return what went."""
        self.top.mkdir(parents=True, exist_ok=True)
        replaced = {p for p in self._checkout.shared if _is_real(self.top / p)}
        removed = list(self._sweep())
        if not just_recorded:
            self.git("read-tree", "--reset", "-u", commit)
        self._complete(commit, base)
        # A folder that holds only links and empty folders is made again at once.
        return [p for p in removed if p in replaced or not os.path.lexists(self.top / p)]

    def _complete(self, commit: str, base: str) -> None:
        """Add what git does not check out."""
        for path in self._checkout.shared:
            link = self.top / path
            # A change may have put a link, or a file, where the link's folder was.
            if _is_direct(str(link.parent)) and not link.parent.is_file():
                link.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    link.symlink_to(self._checkout.top / path)
        if not os.path.lexists(self.path):
            self.path.mkdir(parents=True)
        for path in self._checkout.empty:
            if _is_direct(str(self.top / path)):
                with suppress(OSError):
                    (self.top / path).mkdir(parents=True)
        if self._checkout.is_folder:
            self._set_modes_and_times()
        self._seed(base)
        self.shown = (commit, base)

    def record(self) -> tuple[str, list[str]]:
        """Return the files as a git tree, and the nested repositories that are left out of it."""
        found = changed_files(self.git, self._checkout.left_out)
        if dirty := self._checkout.scratch.intersection(found):
            # One that the user has deleted since is in no index, and is swept away.
            found = [path for path in found if path not in dirty]
            paths = "".join(
                f"{path}\0" for path in dirty if _is_direct(str((self.top / path).parent))
            )
            self.git.answer("checkout-index", "-fuq", "-z", "--stdin", stdin=paths)
        self.discarded = sorted(dirty)
        folders = self._folders()
        found = [path for path in self._by_worker(found) if folders.get(path) != _SUBMODULE_MODE]
        nested = [path[:-1] for path in found if path.endswith("/")]
        nested += [path for path in self._nested(folders) if path not in self.state.setup_paths]
        update_index(self.git, found)
        if self._checkout.is_folder:
            self.update(modes=self._unusual_modes(self.git.paths("ls-files")))
        return self.git("write-tree"), nested

    def peek(self) -> tuple[str, dict[str, int]]:
        """Return the files as a git tree, and their modes, with no effect on a worker at work."""
        remove(self.slot / "peek.lock")
        git = self.git.using(GIT_INDEX_FILE=str(shutil.copy2(self._index, self.slot / "peek")))
        found = set(changed_files(git, self._checkout.left_out)) - self._checkout.scratch
        update_index(git, paths := self._by_worker(found))
        files = (path for path in {*paths, *self.state.modes} if _holds_file(self.top, path))
        return git("write-tree"), self._unusual_modes(files) if self._checkout.is_folder else {}

    def _by_worker(self, changed: Iterable[str]) -> list[str]:
        # Checks would see an edit to a file that `setup` made, so it is part of the change.
        theirs = {path for path, old in self.state.stamps.items() if old == self._stamp(path)}
        return [
            path
            for path in dict.fromkeys([*changed, *self._forced()])
            if path.rstrip("/") not in theirs and not _within(path, self._checkout.shared)
        ]

    def tree_with(self, commit: str, entries: Mapping[str, str]) -> str:
        return tree_with(self.git, self.slot / "scratch", commit, entries)

    def _set_modes_and_times(self) -> None:
        """Give files the permissions that git drops, and make built files older than sources."""
        is_direct, changed = cache(_is_direct), []

        def status_of(path: str) -> os.stat_result | None:
            held = _holds_file(self.top, path, is_direct)
            status = os.lstat(self.top / path) if held else None
            return status if status and stat.S_ISREG(status.st_mode) else None

        private, modes = self._checkout.private, self.state.modes
        for path in private.keys() | modes.keys():
            if status := status_of(path):
                mode = modes.get(path, status.st_mode & 0o777 & ~private.get(path, 0))
                if mode != status.st_mode & 0o777:
                    (self.top / path).chmod(mode)
                    changed.append(path)
        # Or a check could run a program that was built from other code, or by another Makefile.
        built = self.git.paths("ls-files", "-c", "-i", "--exclude-standard")
        for path in _EXECUTABLE.findall("\0" + self.git("ls-files", "-z", "-s")):
            with suppress(OSError), open(self.top / path, "rb") as file:
                built += [path] if file.read(4) == b"\x7fELF" else []
        for path in built:
            if (status := status_of(path)) and status.st_mtime != _LONG_AGO:
                os.utime(self.top / path, (_LONG_AGO, _LONG_AGO))
                changed.append(path)
        update_index(self.git, changed)

    def _unusual_modes(self, paths: Iterable[str]) -> dict[str, int]:
        # What the umask leaves of a new folder's mode, it leaves of a program's.
        program, opened = self.slot.stat().st_mode & 0o777, self._state_file.stat().st_mtime_ns
        modes = {}
        for path in paths:
            status = os.lstat(f"{self.top}/{path}")
            if stat.S_ISREG(status.st_mode) and (
                status.st_ctime_ns >= opened or path in self.state.modes
            ):
                given = program & ~self._checkout.private.get(path, 0)
                if (mode := status.st_mode & 0o777) not in (given, given & 0o666):
                    modes[path] = mode
        return modes

    def _stamp(self, path: str) -> str:
        with suppress(OSError):
            if not stat.S_ISDIR((status := os.lstat(self.top / path)).st_mode):
                return f"{status.st_mode} {status.st_size} {status.st_mtime_ns}"
        return ""

    def _forced(self) -> list[str]:
        """Return the ignored files that the worker added with `git add --force`."""
        if self._checkout.is_folder:
            return []
        theirs = self.top / ".git" / "index"
        with suppress(GitError, OSError):  # Its index is its own to break.
            if theirs.is_file() and theirs.stat().st_mtime_ns != self._index.stat().st_mtime_ns:
                git = self.git.using(GIT_INDEX_FILE=str(theirs))
                ignored = git.paths("ls-files", "-c", "-i", "--exclude-standard")
                return sorted(set(ignored) & set(self._untracked())) if ignored else []
        return []

    def _untracked(self, *options: str) -> list[str]:
        return [path.rstrip("/") for path in self.git.paths("ls-files", "-o", *options)]

    def _folders(self) -> dict[str, str]:
        """Return the mode of each folder and submodule in the index."""
        entries = self.git.paths("ls-tree", "-r", "-d", self.git("write-tree"))
        return {entry.partition("\t")[2]: entry[:6] for entry in entries}

    def _nested(self, on_disk: dict[str, str]) -> list[str]:
        """Return what git overlooks in these folders: a `.git`, or anything in a submodule."""
        found = []
        for path, mode in on_disk.items():
            folder = f"{self.top}/{path}"
            if mode != _SUBMODULE_MODE:
                found += [f"{path}/.git"] if os.path.lexists(f"{folder}/.git") else []
            elif os.path.isdir(folder) and os.listdir(folder):
                found.append(path)
        # What lies behind a link is not ours to judge, or to remove.
        return [path for path in found if _is_direct(str(self.top / path))]

    def _sweep(self) -> Iterator[str]:
        """Remove and yield what is neither in the index nor made by `setup`."""
        kept = set(self.state.setup_paths)
        waiting = self._untracked("--directory")
        above = {parent.as_posix() for path in kept for parent in Path(path).parents}
        for path in waiting:
            if path in above and not (self.top / path).is_symlink() and (self.top / path).is_dir():
                waiting += [f"{path}/{name}" for name in os.listdir(self.top / path)]
            elif not _within(path, kept) or path in self._checkout.shared:
                remove(self.top / path)
                yield path
        if kept:
            new = self._untracked(*self._checkout.left_out)
            for path in set(new) - set(self.state.setup_files):
                remove(self.top / path)
        for path in self._checkout.shared:
            if _is_direct(str((link := self.top / path).parent)):
                with suppress(NotADirectoryError):
                    remove(link)

    def _seed(self, base: str) -> None:
        """Give the worktree a fresh `.git` of its own."""
        own = self.top / ".git"
        if own.is_symlink() or not own.is_dir():
            remove(own)
        else:
            # Submodules that `setup` fetched keep their data there.
            for name in set(os.listdir(own)) - {"modules"}:
                remove(own / name)
        if not (seed := self._checkout.seed):
            remove(own)
            return
        (own / "refs").mkdir(parents=True)
        for name, content in {"HEAD": f"{base}\n".encode(), **seed}.items():
            (own / name).parent.mkdir(parents=True, exist_ok=True)
            (own / name).write_bytes(content)
        if not self._checkout.is_folder:
            # With its time, by which git knows which files may have changed unnoticed.
            shutil.copy2(self._index, own / "index")


def tree_with(git: Git, index: Path, commit: str, entries: Mapping[str, str]) -> str:
    """Return the commit's tree with these entries in place of its own. It overwrites `index`."""
    remove(index.with_suffix(".lock"))
    git = git.using(GIT_INDEX_FILE=str(index))
    git("read-tree", commit)
    lines = (f"{entry or f'0 {commit}'}\t{path}\0" for path, entry in entries.items())
    git("update-index", "-z", "--index-info", stdin="".join(lines))
    return git("write-tree")


def changed_files(git: Git, left_out: Sequence[str]) -> list[str]:
    """Return the paths that may differ from the index. A nested repository's ends in "/"."""
    new = git.paths("ls-files", "-o", *left_out)
    marks = tuple(f"/{name}" for name in (*ENVIRONMENT_MARKS, CACHE_MARK))
    made = {path.removesuffix(mark) for path in new for mark in marks if path.endswith(mark)}
    known = git.paths("diff-files", "--name-only", "--ignore-submodules=all")
    return [*known, *(path for path in new if not _within(path, made))]


def update_index(git: Git, paths: Iterable[str]) -> None:
    """Record these files. Not by `git add`, which runs git in submodules, under their config."""
    is_direct = cache(_is_direct)
    present = {p: _holds_file(git.cwd, p, is_direct) for p in paths if not p.endswith("/")}
    # Removals go first, as a file may have taken the place of a folder, or the reverse.
    for options, wanted in (
        (["--force-remove"], False),
        (["--add", "--remove", "--replace"], True),
    ):
        if lines := "".join(f"{path}\0" for path in present if present[path] == wanted):
            git("update-index", *options, "-z", "--stdin", stdin=lines)


def _is_direct(folder: str) -> bool:
    """Whether the path leads through no link."""
    return os.path.realpath(folder) == folder


def _holds_file(top: Path, path: str, is_direct: Callable[[str], bool] = _is_direct) -> bool:
    file = f"{top}/{path}"
    return is_direct(os.path.dirname(file)) and (os.path.isfile(file) or os.path.islink(file))


def _is_real(path: Path) -> bool:
    return os.path.exists(path) and not os.path.islink(path)


def _within(path: str, folders: Collection[str]) -> bool:
    while folders and path:
        if path in folders:
            return True
        path = path.rpartition("/")[0]
    return False


# The folder that holds a run's worktrees, and the locks on our folders


# A git that a killed run started may still be finishing.
_LOCK_SECONDS = 10
_LOCK_TRIES = 100


class Lock:
    """A held lock on a file in one of our folders. The system frees it if its holder dies.

    The folder is made if it is missing, for this user alone. Raises `TimeoutError` after
    `seconds`, or another `OSError`.

    Attributes:
        descriptors: No child inherits the lock, but one that is passed these holds it too.
    """

    def __init__(self, file: Path, seconds: float) -> None:
        self.file = file
        opened: list[int] = []
        self._lock = FileLock(file, thread_local=False, on_acquired=opened.append)
        for tries_left in reversed(range(_LOCK_TRIES)):
            try:
                self._lock.acquire(seconds, poll_interval=0.005)
                break
            except (FileNotFoundError, FileExistsError):
                # Its last holder has just removed the folder, which filelock makes again.
                if not tries_left:
                    raise
        file.parent.chmod(0o700)
        self.descriptors = () if sys.platform == "win32" else tuple(opened)

    def release(self, *, delete: bool = False) -> None:
        """With `delete`, the file goes first, and its folder too if that is then empty."""
        if delete:
            with suppress(OSError):
                self.file.unlink()
                self.file.parent.rmdir()
        self._lock.release()


class RunFolder:
    """The folder of one run's worktrees, which is locked until it is closed.

    It lies outside the checkout, so that no tool finds the user's files by looking upwards.
    """

    def __init__(self, git_data: Path, run_id: str, *, wait: bool) -> None:
        self.path = run_path(git_data, run_id)
        make_data_folder(self.path.parent)
        try:
            self.lock = Lock(self.path / "lock", _LOCK_SECONDS if wait else 0)
        except TimeoutError:
            # With a store, the holder is an owner that has lost its lease and will soon let go.
            raise (RunBusyError if wait else TeamConfigError)(
                "the run is going on in this folder already; wait for it, or use another run_id"
            ) from None

    def slots(self) -> list[Path]:
        """Return the folders that hold a worktree each."""
        return sorted(p for p in self.path.iterdir() if p.is_dir() and p.name != "staged")

    def close(self) -> None:
        """Unlock the folder, and remove it unless a worktree was kept in it."""
        self.lock.release(delete=True)


def run_path(git_data: Path, run_id: str) -> Path:
    digest = hashlib.sha256(ascii((str(git_data), run_id)).encode()).hexdigest()
    return worktrees_home() / digest[:16]


def site_of(folder: Path) -> str:
    """Return a name for this machine's copies of a folder, which no other machine's have."""
    make_data_folder(data := worktrees_home().parent)
    try:
        if not (file := data / "site").exists():
            replace_file(file, secrets.token_hex(16).encode())
        return hashlib.sha256(file.read_bytes() + os.fsencode(folder)).hexdigest()[:16]
    except OSError as error:
        raise _no_data_folder(error) from None


def _no_data_folder(error: OSError) -> TeamConfigError:
    return TeamConfigError(
        f"cannot make a folder for copies ({error}); set XDG_DATA_HOME to another place"
    )


def make_data_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _no_data_folder(error) from None


def remove(path: Path) -> None:
    """Remove whatever is there, following no link."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        # Go's module cache, for one, is made of read-only folders.
        path.chmod(stat.S_IRWXU)
        for parent, folders, files in os.walk(path):
            for name in folders + (files if sys.platform == "win32" else []):
                if not (inner := Path(parent, name)).is_symlink():
                    inner.chmod(stat.S_IRWXU)
        shutil.rmtree(path)
