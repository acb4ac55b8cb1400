"""Landing work in the user's folder, and undoing it. Everything here blocks.

The folder's states are commits in a repository of ours, which all runs on that folder share. A
run's branch there has a commit for each landing, and one whenever anybody else changed the folder.
"""

import hashlib
import json
import os
import secrets
import shutil
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from teamrunner.core.errors import TeamConfigError, listed
from teamrunner.core.roster import Copies
from teamrunner.core.text import clean
from teamrunner.workspace.git import swap
from teamrunner.workspace.git.branches import Branches, unescape
from teamrunner.workspace.git.changes import reverted
from teamrunner.workspace.git.checkout import check_size
from teamrunner.workspace.git.command import Edits, Git, GitError, edits_between, find_git
from teamrunner.workspace.git.worktree import (
    Lock,
    RunFolder,
    changed_files,
    make_data_folder,
    remove,
    run_path,
    site_of,
    update_index,
)
from teamrunner.workspace.layout import worktrees_home
from teamrunner.workspace.saving import replace_file

# Files pass byte for byte, and no .gitattributes can hide a change or choose how it is merged.
_ATTRIBUTES = "* -text !eol !filter !ident !working-tree-encoding !diff !merge\n"
_SETTINGS = ("core.fileMode=true", "core.protectNTFS=false", "core.compression=1")
# One pack in place of a file for each object. With batched syncs, git 2.39 may lose it.
_PACKED = ("core.bigFileThreshold=1", "core.fsyncMethod=fsync")
_ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_COUNT": "0",
    **{f"GIT_{role}_NAME": "teamrunner" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "teamrunner@localhost" for role in ("AUTHOR", "COMMITTER")},
}
# Another run may be reading a large folder for the first time.
_LOCK_SECONDS = 1_800
_TRIES = 3


class LandingBlocked(Exception):
    """Work cannot land on the folder as it is now. The message is for the worker."""


@dataclass(frozen=True, slots=True)
class Undone:
    """The files that `undo` put back, and those that it left because somebody edited them."""

    restored: list[str]
    left: list[str]


class History:
    """Our repository of one folder. It lasts as long as any run uses it or has a branch in it."""

    def __init__(self, top: Path) -> None:
        self.path = history_path(top)
        git = replace(find_git(self.path.parent), settings=_SETTINGS)
        self.git = git.using(top, **_ENVIRONMENT, GIT_DIR=str(self.path), GIT_WORK_TREE=str(top))
        self._bare = git.using(self.path, **_ENVIRONMENT, GIT_DIR=str(self.path))
        self._threads = threading.Lock()
        make_data_folder(self.path.parent)
        with self.locked():
            self._lease = Lock(self.path / "leases" / secrets.token_hex(8), 0)
            try:
                if not (attributes := self.path / "info/attributes").exists():
                    self._bare("init", "-q", "--bare", "--template=", "--object-format=sha1")
                    attributes.parent.mkdir(exist_ok=True)
                    replace_file(attributes, _ATTRIBUTES.encode())
            except BaseException:
                self._lease.release(delete=True)
                raise

    @contextmanager
    def locked(self) -> Iterator[Lock]:
        """Keep other threads and runs from reading or changing the folder."""
        with self._threads:
            try:
                lock = Lock(self.path / "turn", _LOCK_SECONDS)
            except TimeoutError:
                raise GitError("another run has kept the folder locked for half an hour") from None
            try:
                yield lock
            finally:
                lock.release()

    def close(self, forget: str | None = None) -> None:
        """Give up the lease, after deleting all that the run with the key `forget` has here."""
        with self.locked() as lock:
            self._lease.release(delete=True)
            if forget:
                self.delete_branches(forget)
            try:
                for lease in list(self.path.glob("leases/*")):
                    Lock(lease, 0).release(delete=True)  # Its holder was killed.
            except TimeoutError:
                return
            if not any(file.is_file() for file in self.path.glob("refs/**/*")):
                # These two first: what a kill leaves of the rest then counts as no repository.
                for path in (self.path / "index", self.path / "info", *self.path.iterdir()):
                    if path != lock.file:
                        remove(path)
                lock.release(delete=True)
            elif forget and not self._has_interrupted_run():
                self._bare("prune")

    def delete_branches(self, key: str) -> None:
        refs = self._bare("for-each-ref", "--format=delete %(refname)", *_refs_of(key))
        self._bare("update-ref", "--stdin", stdin=refs and refs + "\n")

    def _has_interrupted_run(self) -> bool:
        """Whether a run has left its folder, whose indexes need objects that no branch holds."""
        heads = self.path / "refs/heads/teamrunner"
        keys = (unescape(ref.relative_to(heads).as_posix()) for ref in heads.rglob("*"))
        return any(run_path(self.path, key).exists() for key in keys)


class UserFolder:
    """Reads the folder into a run's branch, and writes the run's commits to it."""

    def __init__(
        self, history: History, branches: Branches, run: RunFolder, left_out: Sequence[str] = ()
    ) -> None:
        self._history = history
        self._branches = branches
        self._run = run
        self._left_out = left_out
        self._top = history.git.cwd
        self._index = run.path / "index"
        self._git = replace(history.git, held=run.lock.descriptors).using(
            GIT_INDEX_FILE=str(self._index)
        )
        self._landing, self._landed = run.path / "landing.json", run.path / "landed.json"
        self._read_at = ""

    def read(self) -> None:
        """Move the run's head to the folder as it is now."""
        with self._history.locked():
            self._read()

    def land(self, task_id: str, commit: str, modes: Mapping[str, int]) -> None:
        """Give the folder a commit's change, all or nothing, and record that on the run's branch.

        Raises `LandingBlocked` if the folder has changed in a way that does not merge with it.
        """
        branches = self._branches
        with self._history.locked() as lock:
            for _ in range(_TRIES):
                self._read()
                merge = branches.merge(branches.head, commit, self._git)
                if not merge.clean:
                    raise LandingBlocked(merge.explanation)
                edits = edits_between(self._git, branches.head, merge.tree)
                for path, mode in modes.items():
                    if path not in edits and self._mode(path) not in (None, mode):
                        edits[path] = (swap.entry_at(str(self._top), path),) * 2
                if not edits:
                    return
                if not (blocked := self._blocked(edits)):
                    break
            else:
                raise LandingBlocked(
                    f"Your change cannot land on {listed(blocked)}: the user's folder has "
                    "something there that your copy lacks, or is read-only there. Use other paths."
                )
            note = self._note_for_undo(edits, modes)
            landed = branches.commit(merge.tree, [branches.head], json.dumps(note))
            try:
                self._swap(edits, modes, (), lock, task=task_id, commit=landed, **note)
            finally:
                self._settle(lock)

    def recover(self) -> None:
        """Record a landing that a killed run finished, or take back one that it had only begun."""
        remove(self._index.with_suffix(".lock"))
        if not self._branches.head:
            # With no branch, nothing has kept the objects that it names.
            remove(self._index)
        with self._history.locked() as lock:
            self._settle(lock)

    def undo(self) -> Undone:
        """Take back every landing, in each file that nobody has edited since the last."""
        commits = list(self._branches.landed.values())
        steps = [self.edits_of(commit) for commit in commits]
        notes = [self._branches.note_of(commit) for commit in reversed(commits)]
        modes = {path: mode for note in notes for path, mode in note["were"].items()}
        edits, left = {}, []
        with self._history.locked() as lock:
            for path, (_, last) in {p: e for step in steps for p, e in step.items()}.items():
                first = reverted(path, last, steps, self._merged)
                now = swap.entry_at(str(self._top), path)
                now = "" if now == swap.FOLDER else now
                if first is None or now not in (first, last):
                    left.append(path)
                elif now != first or (path in modes and self._mode(path) != modes[path] and now):
                    edits[path] = (now, first)
            while blocked := self._blocked(edits):
                left += blocked
                edits = {path: edit for path, edit in edits.items() if path not in blocked}
            self._swap(edits, modes, [path for note in notes for path in note["keep"]], lock)
            self._settle(lock)
        return Undone(sorted(edits), sorted(left))

    def close(self) -> None:
        """Leave what is known of the files' times to the next run, which then reads few of them."""
        if self._index.exists():
            self._index.replace(self._history.path / "index")

    def _read(self) -> None:
        git, branches = self._git, self._branches
        if not self._top.is_dir():
            raise GitError(clean(f"the workspace {self._top} is gone"))
        if not self._index.exists() and (known := self._history.path / "index").exists():
            shutil.copy2(known, self._index)
            gone = git("ls-files", "-z", "-c", "-i", *self._left_out)
            git("update-index", "--force-remove", "-z", "--stdin", stdin=gone)
        first = not self._index.exists()
        found = self._changed_files()
        try:
            check_size(self._top, found)
        except TeamConfigError as error:
            raise GitError(str(error)) from None
        if not found and self._read_at == branches.head != "":
            return
        self._store(replace(git, settings=(*git.settings, *_PACKED)) if first else git, found)
        tree = git("write-tree")
        if not branches.head or tree != branches.tree_of(branches.head):
            branches.advance(branches.commit(tree, [branches.head] * bool(branches.head), "Read"))
        self._read_at = branches.head

    def _store(self, git: Git, paths: list[str]) -> None:
        """Record files. One that is unreadable, or is written to meanwhile, keeps its old entry."""
        began = time.time() - 1

        def is_suspect(path: str) -> bool:
            file = self._top / path
            with suppress(OSError):
                return file.lstat().st_ctime >= began or not os.access(file, os.R_OK)
            return False

        try:
            update_index(git, paths)
        except GitError:
            if not (suspects := set(filter(is_suspect, paths))):
                raise
            remove(self._index.with_suffix(".lock"))
            self._store(git, [path for path in paths if path not in suspects])
            for path in suspects:
                self._store_alone(git, path)

    def _store_alone(self, git: Git, path: str) -> None:
        """A file that was saved a moment ago can fail for another reason, such as a full disk."""

        def version() -> tuple[int, int] | None:
            with suppress(OSError):
                return (status := (self._top / path).lstat()).st_ctime_ns, status.st_size
            return None

        # More than once, since the clock of a file's times is coarse.
        for tries_left in reversed(range(3)):
            before = version()
            try:
                return update_index(git, [path])
            except GitError:
                remove(self._index.with_suffix(".lock"))
                if version() != before or not os.access(self._top / path, os.R_OK):
                    return None
                if not tries_left:
                    raise
        return None

    def _changed_files(self) -> list[str]:
        entered: set[str] = set()
        while True:
            found = changed_files(self._git, self._left_out)
            if not (nested := {path for path in found if path.endswith("/")} - entered):
                return [path for path in found if not path.endswith("/")]
            # Git looks into a nested repository only if the index has a file in it.
            entered |= nested
            nothing = self._git("hash-object", "-w", "--stdin")
            lines = "".join(f"{swap.FILE} {nothing}\t{path}.teamrunner\0" for path in nested)
            self._git("update-index", "-z", "--index-info", stdin=lines)

    def _blocked(self, edits: Edits) -> list[str]:
        """Return the paths at which the folder is not as the edits expect."""
        top = str(self._top)
        going = {path for path, (_, new) in edits.items() if not new}

        def is_free(path: str) -> bool:
            inside = (
                Path(parent, name).relative_to(top).as_posix()
                for parent, folders, files in os.walk(self._top / path)
                for name in (*files, *(f for f in folders if os.path.islink(Path(parent, f))))
            )
            above = (p for p in swap.parents_of(path) if p not in going)
            return (
                swap.entry_at(top, path) in ("", swap.FOLDER)
                and all(swap.entry_at(top, parent) in ("", swap.FOLDER) for parent in above)
                and (not going.isdisjoint(swap.parents_of(path)) or going.issuperset(inside))
            )

        def is_locked(path: str) -> bool:
            folders = (self._top / parent for parent in (*swap.parents_of(path), ""))
            return not os.access(next(f for f in folders if f.is_dir()), os.W_OK)

        return [
            path
            for path, (old, _) in edits.items()
            if not (swap.entry_at(top, path) == old if old else is_free(path)) or is_locked(path)
        ]

    def _note_for_undo(self, edits: Edits, modes: Collection[str]) -> dict[str, Any]:
        """Return what git's trees lack: permissions that will be lost, and empty folders."""
        lost = (p for p, (old, new) in edits.items() if p in modes or old[:6] != new[:6])
        parents = {parent for path in edits for parent in swap.parents_of(path)}
        folders = (p for p in parents if swap.entry_at(str(self._top), p) == swap.FOLDER)
        return {
            "were": {path: mode for path in lost if (mode := self._mode(path)) is not None},
            "keep": [path for path in folders if not os.listdir(self._top / path)],
        }

    def edits_of(self, commit: str) -> Edits:
        """Return what a landing changed, with the files of which it changed only the mode."""
        edits = edits_between(self._git, commit + "^", commit)
        for path in self._branches.note_of(commit)["were"].keys() - edits.keys():
            mode, _, blob = self._git("ls-tree", commit, "--", f":(literal){path}").split()[:3]
            edits[path] = (f"{mode} {blob}",) * 2
        return edits

    def _mode(self, path: str) -> int | None:
        with suppress(OSError):
            if stat.S_ISREG(mode := os.lstat(self._top / path).st_mode):
                return stat.S_IMODE(mode)
        return None

    def _merged(self, current: str, base: str, other: str) -> str | None:
        """Return the entry of a three-way merge of one file, or `None` if it conflicts."""
        commits: list[str] = []
        for entry in (base, current, other):
            tree = self._git("mktree", stdin=entry and f"{entry[:6]} blob {entry[7:]}\tfile\n")
            commits.append(self._branches.commit(tree, commits[:1], "Undo"))
        merge = self._branches.merge(commits[1], commits[2], self._git)
        words = self._git("ls-tree", merge.tree).split()
        return " ".join(words[:3:2]) if merge.clean else None

    def _swap(
        self,
        edits: Edits,
        modes: Mapping[str, int],
        keep: Sequence[str],
        lock: Lock,
        /,
        **noted: object,
    ) -> None:
        """Stage the new files, and have `swap` move them into the folder."""
        staged = self._run.path / "staged"
        remove(staged)
        staged.mkdir()
        git = self._git.using(GIT_INDEX_FILE=str(staged / "index"))
        lines = "".join(f"{new}\t{path}\0" for path, (_, new) in edits.items() if new)
        git("update-index", "-z", "--index-info", stdin=lines)
        git("checkout-index", "--all", f"--prefix={staged}/files/")
        plan = {"folder": str(self._top), "staged": f"{staged}/files", "done": str(self._landed)}
        whole = {**plan, "files": edits, "modes": modes, "keep": keep, "noted": noted}
        replace_file(self._landing, json.dumps(whole).encode())
        swap.flush(self._run.path)
        finished = subprocess.run(
            [sys.executable, "-I", "-S", swap.__file__, self._landing],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            start_new_session=True,
            pass_fds=(*lock.descriptors, *self._run.lock.descriptors),
        )
        if finished.returncode:
            said = finished.stderr.decode(errors="replace").strip() or "it was killed"
            raise GitError(clean(f"cannot write to {self._top}: {said}"))

    def _settle(self, lock: Lock) -> None:
        """Take back a swap that did not finish, or record one that did."""
        if self._landing.exists():
            plan = json.loads(self._landing.read_bytes())
            # With nothing noted, it is itself a way back, and is finished.
            edits, modes, keep = plan["files"], plan["modes"], plan["keep"]
            if noted := plan["noted"]:
                edits = {path: (new, old) for path, (old, new) in edits.items()}
                modes, keep = noted["were"], noted["keep"]
            self._swap(edits, modes, keep, lock)
        if self._landed.exists():
            noted = json.loads(self._landed.read_bytes())["noted"]
            if noted and noted["task"] not in self._branches.landed:
                self._branches.land(noted["task"], noted["commit"])
            self._landed.unlink()
        remove(self._run.path / "staged")


def history_path(top: Path) -> Path:
    digest = hashlib.sha256(os.fsencode(top)).hexdigest()
    return worktrees_home().with_name("history") / digest[:16]


def undo(copies: Copies, landed: Collection[str]) -> Undone:
    """Revert the commits that a run has `landed`, and any that it was killed before reporting.

    Raises `TeamConfigError` or `GitError`.
    """
    if not os.path.isdir(copies.folder):
        raise TeamConfigError(f"the run's folder {copies.folder} is gone; put it back")
    with (
        closing(History(Path(copies.folder))) as history,
        closing(RunFolder(history.path, copies.key, wait=True)) as run,
    ):
        branches = Branches(history.git, copies.key, history.path, run.path)
        branches.read()
        here = set(branches.landed.values())
        # A run that came from another machine has made its commits again.
        restored = (branches.note_of(commit).get("was") for commit in here)
        if not (here >= set(landed) or {*here, *restored} >= set(landed)):
            raise TeamConfigError(
                f"the earlier state of the files is no longer in {history.path}; undo the run on "
                "the machine where it last ran, or see what it changed with `teamrunner diff`"
            )
        folder = UserFolder(history, branches, run)
        branches.remove_stale_locks()
        folder.recover()
        if branches.landed:
            history.git("update-ref", _refs_of(copies.key)[-1], branches.head)
        return folder.undo()


def branches_of(copies: Copies, site: str | None = None) -> Branches | None:
    """Return a run's branches, to read, or `None` if they are gone or another `site` has newer."""
    path = history_path(Path(copies.folder))
    with suppress(GitError, TeamConfigError):
        if site and site != site_of(Path(copies.folder)):
            return None
        branches = Branches(_git_at(path), copies.key, path, path)
        branches.read()
        return branches
    return None


def _git_at(history: Path) -> Git:
    return find_git(history).using(history, **_ENVIRONMENT, GIT_DIR=str(history))


def is_undone(folder: Path, key: str) -> bool:
    path = history_path(folder)
    return path.exists() and bool(_git_at(path)("for-each-ref", _refs_of(key)[-1]))


def refuse_if_undone(folder: Path, key: str) -> None:
    if is_undone(folder, key):
        raise TeamConfigError(
            "the run was undone, so the folder lacks its work; start a new run, with another run_id"
        )


def forget(copies: Copies) -> None:
    """Delete all that was kept of a run's folder. A landing that was interrupted is taken back."""
    if not history_path(Path(copies.folder)).exists():
        return
    history = History(Path(copies.folder))
    try:
        with closing(RunFolder(history.path, copies.key, wait=True)) as run:
            if os.path.isdir(copies.folder):
                branches = Branches(history.git, copies.key, history.path, run.path)
                branches.read()
                branches.remove_stale_locks()
                UserFolder(history, branches, run).recover()
            for path in set(run.path.iterdir()) - {run.lock.file}:
                remove(path)
    finally:
        history.close(copies.key)


def _refs_of(key: str) -> list[str]:
    return [
        f"refs/heads/teamrunner/{key}",
        f"refs/heads/teamrunner-work/{key}",
        f"refs/undone/{key}",
    ]
