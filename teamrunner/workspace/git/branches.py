"""A run's branches and their commits: landing work on a branch. Everything here blocks.

A task's work branch only ever grows: each snapshot is a child of the last, and a redo is a merge.
"""

import json
import os
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from teamrunner.core.text import clean, cut, quote
from teamrunner.workspace.git.command import Git, GitError
from teamrunner.workspace.git.swap import flush

_HEADS = "refs/heads/"
_STARTED = "teamrunner: started"
_LANDED = "teamrunner: landed "
_MAX_REPORT_CHARS = 4_000
MARKERS = (
    "Your workspace now holds both. Where they clash, the lines of others follow <<<<<<< and yours "
    "follow =======. Their change must stay: fit yours to it, and remove the markers."
)


@dataclass(frozen=True, slots=True)
class Merge:
    """Two commits as one tree, which has markers in it where they conflict."""

    tree: str
    clean: bool
    conflicts: list[str]
    report: str

    @property
    def explanation(self) -> str:
        """What a worker is told of the conflict."""
        return (
            "Other work landed first, or the user edited the files, and your change conflicts "
            f"with it:\n{self.report}\n{MARKERS}"
        )


def run_branch(run_id: str) -> str:
    return f"teamrunner/{escape(run_id)}"


def work_message(task_id: str, modes: Mapping[str, int]) -> str:
    """Return the message of a commit on a task's branch, with the modes that git would drop."""
    note = "\n\n" + json.dumps({"modes": modes}) if modes else ""
    return f"Keep unlanded work on the task {quote(task_id)}{note}"


class Branches:
    """The only writer of refs in the user's repository."""

    def __init__(self, git: Git, run_id: str, git_data: Path, folder: Path) -> None:
        self.name = run_branch(run_id)
        self._work_prefix = f"teamrunner-work/{escape(run_id)}/"
        self._git = git
        self._git_data = git_data
        self._deleting = folder / "deleting"
        self._one_deletion = threading.Lock()
        self.head = ""
        self.tips: dict[str, str] = {}
        """The commit of each task's work branch."""
        self.landed: dict[str, str] = {}
        """The commit that landed each task, the earliest first."""
        self.found: set[str] = set()
        """The commits that the run's branch had when it was read."""
        self.unused = False
        """Whether a run had made that branch, and nothing else had moved it."""

    def work_branch(self, task_id: str) -> str:
        return self._work_prefix + escape(task_id)

    def read(self) -> None:
        """Learn what an earlier run with this id left, and refuse branches that are in the way."""
        for name, commit in self._list("teamrunner", "teamrunner-work").items():
            if name == self.name:
                self.head = commit
            elif name.startswith(self._work_prefix):
                self.tips[unescape(name.removeprefix(self._work_prefix))] = commit
            elif any(ours.startswith(name + "/") for ours in (self.name, self._work_prefix)):
                raise GitError(
                    f"the branch {name} is in the way of the run's branches; "
                    f"rename it with `git branch -m {name} NEW_NAME`"
                )
        if self.head:
            # Unlike a line in a commit message, the reflog cannot stem from an older namesake.
            log = self._git("log", "-g", "--format=%H %gs", _HEADS + self.name, "--")
            noted = re.findall(rf"^(\w+) {_LANDED}(\S+)$", log, re.MULTILINE)[::-1]
            line = self._git("rev-list", "--first-parent", "-n", "100000", self.head, "--").split()
            self.found = on_branch = set(line)
            self.unused = bool(log) and all(e.endswith(_STARTED) for e in log.splitlines())
            self.landed = {unescape(task): commit for commit, task in noted if commit in on_branch}

    def remove_stale_locks(self) -> None:
        """Clear up after a git that died. Only the holder of the run's lock may call this."""
        heads = self._git_data / _HEADS
        stale = [heads / f"{self.name}.lock", *(heads / self._work_prefix).rglob("*.lock")]
        # This lock is everybody's, so it goes only if it was made while we deleted a branch.
        shared = self._git_data / "packed-refs.lock"
        if self._deleting.exists() and shared.exists():
            delay = shared.stat().st_mtime - self._deleting.stat().st_mtime
            stale += [shared, shared.with_suffix(".new")] if 0 <= delay < 10 else []
        for lock in [*stale, self._deleting]:
            if lock.is_file():
                lock.unlink()

    def start(self, commit: str) -> None:
        self._move(self.name, commit, self.head, _STARTED)
        self.head, self.unused = commit, True

    def advance(self, commit: str) -> None:
        self._move(self.name, commit, self.head, "teamrunner: the folder has changed")
        self.head = commit

    def withdraw(self) -> None:
        if self.unused and not (self.landed or self.tips):
            self._delete(self.name, self.head)

    def land(self, task_id: str, commit: str) -> None:
        self._move(self.name, commit, self.head, _LANDED + escape(task_id))
        self.head = self.landed[task_id] = commit
        # The journal will say that it has landed. Git syncs neither the reflog nor the rename.
        for path in (f"logs/{_HEADS}{self.name}", f"{_HEADS}{self.name}/.."):
            with suppress(OSError):
                flush(os.path.normpath(self._git_data / path))

    def keep(self, task_id: str, commit: str) -> None:
        old = self.tips.get(task_id, "")
        self._move(self.work_branch(task_id), commit, old, "teamrunner: unlanded work")
        self.tips[task_id] = commit

    def drop(self, task_id: str) -> None:
        if tip := self.tips.pop(task_id, None):
            self._delete(self.work_branch(task_id), tip)

    def commit(self, tree: str, parents: list[str], message: str) -> str:
        options = [word for parent in parents for word in ("-p", parent)]
        text = clean(message).replace("\0", "").strip() + "\n"
        return self._git("commit-tree", "--no-gpg-sign", *options, tree, stdin=text)

    def note_of(self, commit: str) -> dict[str, Any]:
        """Return the JSON object on the last line of a commit's message, if it has one."""
        last = self._git("cat-file", "commit", commit).rpartition("\n")[2]
        return json.loads(last) if last.startswith("{") else {}

    def tree_of(self, commit: str) -> str:
        return self._git("rev-parse", commit + "^{tree}")

    def has(self, commit: str) -> bool:
        return self._git.answer("rev-parse", "-q", "--verify", commit + "^{commit}")[0]

    def holds(self, commit: str, other: str) -> bool:
        """Say whether `other` has been merged into `commit`, in any way."""
        if not (fork := self._git.answer("merge-base", commit, other)[1]) or fork == other:
            return bool(fork)
        merge = self.merge(commit, other, self._git)
        return merge.clean and merge.tree == self.tree_of(commit)

    def fork_point(self, commit: str) -> str:
        return self._git("merge-base", self.head, commit)

    def patch_of(self, task_id: str) -> bytes:
        """Return what a task landed, or else its unlanded work, as `git apply` takes it."""
        if not (commit := self.landed.get(task_id) or self.tips.get(task_id)):
            return b""
        old = commit + "^" if task_id in self.landed else self.fork_point(commit)
        text = self._git("diff-tree", "-r", "-M", "-p", "--binary", old, commit)
        return os.fsencode(text and text + "\n")

    def merge(self, head: str, work: str, git: Git) -> Merge:
        """Merge with no worktree. `git` only says where to find `.gitattributes`."""
        merged, output = git.answer("merge-tree", "--write-tree", "--name-only", "-z", head, work)
        files, _, notes = output.partition("\0\0")
        tree, *conflicts = files.rstrip("\0").split("\0")
        if not tree:
            raise GitError(f"git merge-tree could not merge {work[:12]} into {head[:12]}")
        told = [note for note in notes.split("\0") if re.match(r"CONFLICT.*\n", note)]
        report = "".join(told).replace(head, "the landed work").replace(work, "your change")
        return Merge(tree, merged, conflicts, cut(clean(report.strip()), _MAX_REPORT_CHARS))

    def _move(self, branch: str, new: str, old: str, why: str) -> None:
        self._list(branch)
        self._git("update-ref", "--create-reflog", "-m", why, _HEADS + branch, new, old)

    def _delete(self, branch: str, tip: str) -> None:
        self._list(branch)
        with self._one_deletion:
            self._deleting.touch()
            try:
                self._git("update-ref", "-d", _HEADS + branch, tip)
            finally:
                self._deleting.unlink()

    def _list(self, *names: str) -> dict[str, str]:
        """Return the branches at or under `names`. Raises if one of this run's is checked out."""
        fields = "--format=%(refname:lstrip=2) %(objectname) %(worktreepath)%00"
        output = self._git("for-each-ref", fields, *(_HEADS + name for name in names))
        found = {}
        for entry in output.split("\0")[:-1]:
            name, commit, place = entry.lstrip("\n").split(" ", 2)
            if place and (name == self.name or name.startswith(self._work_prefix)):
                raise GitError(
                    f"the run's branch {name} is checked out in {clean(place)}, which moving it "
                    "would disturb; run `git switch --detach` there"
                )
            found[name] = commit
        return found


# Ids as parts of branch names. No two ids share a name, even where file names ignore case.


_UNSAFE = re.compile(r"[^a-z0-9_.-] | (?<![A-Za-z0-9])\. | \.(?=lock|\Z)", re.VERBOSE)
# A branch is a file, and a file's name has at most 255 bytes.
_MAX_PART_CHARS = 200


def escape(id_: str) -> str:
    """Write a capital as "+" and its small letter, and what else git may refuse as %xx."""
    text = _UNSAFE.sub(_escaped, id_)
    if len(text) <= _MAX_PART_CHARS:
        return text
    parts = (text[at : at + _MAX_PART_CHARS] for at in range(0, len(text), _MAX_PART_CHARS))
    return "=/=".join(parts)


def unescape(name: str) -> str:
    text = re.sub(r"\+([a-z])", lambda found: found[1].upper(), name.replace("=/=", ""))
    return unquote(text, errors="surrogatepass")


def _escaped(found: re.Match[str]) -> str:
    if "A" <= found[0] <= "Z":
        return "+" + found[0].lower()
    return "".join(f"%{byte:02x}" for byte in found[0].encode(errors="surrogatepass"))
