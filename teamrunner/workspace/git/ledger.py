"""Each task's work, in its worktree or on its branch. Everything here blocks.

One rule makes every step safe to repeat after a crash: while a worktree is open its files are the
work, and otherwise the task's branch is, so that the files can be made again from it.
"""

import json
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from posixpath import relpath

from teamrunner.core.errors import listed
from teamrunner.core.text import clean, quote
from teamrunner.workspace.git import changes, old_tests
from teamrunner.workspace.git.branches import Branches
from teamrunner.workspace.git.changes import Change, Protection
from teamrunner.workspace.git.checkout import Checkout
from teamrunner.workspace.git.command import GitError
from teamrunner.workspace.git.contents import is_cache
from teamrunner.workspace.git.folder import RunFolder
from teamrunner.workspace.git.tree import Tree
from teamrunner.workspace.git.user_folder import InTheWay, UserFolder
from teamrunner.workspace.layout import worktrees_home

_REMOVERS = 16


@dataclass(frozen=True, slots=True)
class Landed:
    """The work is on the run's branch. `commit` is `None` if it changed nothing there."""

    commit: str | None
    files: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True, slots=True)
class Bounced:
    """The work did not land. `reason` is for the worker, to go with a redo."""

    reason: str


@dataclass(frozen=True, slots=True)
class Shelved:
    """Where unlanded work is. `path` is set only if the branch could not take all of it."""

    branch: str | None = None
    path: Path | None = None


@dataclass(frozen=True, slots=True)
class Candidate:
    """A child of the run's `head` that can take its place, or `None` if that changes nothing.

    If `merged`, the task's checks have not seen those files.
    """

    commit: str | None
    head: str
    merged: bool


class Ledger:
    """The worktrees and branches of one run. Steps for different tasks may overlap.

    With a `user_folder`, the run's head follows that folder, and what lands is written to it.
    """

    def __init__(
        self,
        checkout: Checkout,
        folder: RunFolder,
        branches: Branches,
        protection: Protection,
        user_folder: UserFolder | None,
        mask: Callable[[str], str],
    ) -> None:
        self.branches = branches
        self.trees: dict[str, Tree] = {}
        self.free: list[Tree] = []
        self.warnings: list[str] = []
        self.withdrawn = False
        self.protection = protection
        self.user_folder = user_folder
        self.checkout = checkout
        self._folder = folder
        self._mask = mask
        # The tasks whose files nobody has had since they were put in order.
        self._untouched: set[str] = set()
        self._snapshotted: set[str] = set()
        # What a task takes with it from one worktree to the next.
        self._conflicts: dict[str, list[str]] = {}
        self._left_out: dict[str, list[str]] = {}
        self._landed_edits: dict[str, changes.Edits] = {}
        self._numbers = count(1)

    def adopt(self) -> None:
        """Take over the worktrees that an earlier process left."""
        for slot in self._folder.slots():
            tree = Tree(slot, self.checkout)
            tree.adopt()
            if (task_id := tree.tenancy.task_id) is None:
                tree.discard()
            else:
                self.trees[task_id] = tree

    def mend(self) -> None:
        """Finish the steps that an earlier process was in the middle of."""
        self.branches.remove_stale_locks()
        if self.user_folder:
            self.user_folder.recover()
        for task_id in self.branches.landed:
            self.finish(task_id)
        for task_id, tree in self.trees.items():
            if tip := self.branches.tips.get(task_id):
                tree.note(base=self.branches.fork_point(tip))

    def newest(self) -> str:
        """Return the run's head, with all that is in the user's folder by now."""
        if self.user_folder:
            self.user_folder.read()
        return self.branches.head

    def new_tree(self) -> Tree:
        while (slot := self._folder.path / str(next(self._numbers))).exists():
            pass
        return Tree(slot, self.checkout)

    def renew(self, tree: Tree, task_id: str) -> str:
        """Make the worktree one of the commit that the task starts from, and return that."""
        tip = self.branches.tips.get(task_id)
        # The user's folder is read while the worktree is swept.
        with ThreadPoolExecutor(1) as pool:
            start = pool.submit(self.branches.fork_point, tip) if tip else pool.submit(self.newest)
            tree.renew(start.result)
        return start.result()

    def assign(self, task_id: str, tree: Tree, base: str) -> None:
        if tip := self.branches.tips.get(task_id):
            tree.note(modes=self._modes_of(task_id))
            tree.show(tip, base)
        conflicts = self._conflicts.pop(task_id, [])
        tree.note(task_id=task_id, base=base, recorded=bool(tip), conflicts=conflicts)
        self.trees[task_id] = tree
        self._untouched.add(task_id)

    def evict(self, task_id: str) -> Tree | None:
        """Put the task's work on its branch and return its worktree, unless that cannot be."""
        if self.trees[task_id].tenancy.open and self._close(task_id):
            return None
        return self._vacate(task_id)

    def catch_up(self, task_id: str, *, move_out: bool) -> None:
        """Bring the task's work onto the newest head. With `move_out` it gives up its worktree."""
        tree, head = self.trees[task_id], self.newest()
        if tree.tenancy.base != head and not self._record(task_id):
            self._bring_onto(task_id, head)
            self._untouched.discard(task_id)
            if move_out:
                self.free.append(self._vacate(task_id))

    def hand_over(self, task_id: str, *, judging: bool) -> Path:
        tree = self.trees[task_id]
        wanted = (self._work(task_id), tree.tenancy.base)
        untouched = task_id in self._untouched and tree.shown == wanted
        if not (tree.tenancy.open or untouched):
            tree.show(*wanted)
        self._untouched.discard(task_id)
        if not judging:
            self._left_out.pop(task_id, None)
            tree.open()
        return tree.path

    def left_out(self, task_id: str) -> bool:
        return bool(self._left_out.get(task_id))

    def snapshot(self, task_id: str) -> Change:
        nested = self._close(task_id)
        self._snapshotted.add(task_id)
        diff, left_out = self._diff(task_id), ""
        if gone := self._left_out.pop(task_id, None):
            kind = (
                "caches, environments, logs, databases, shared"
                if self.user_folder
                else "ignored by git"
            )
            left_out = clean(f"{changes.LEFT_OUT}they are {kind} or empty: {listed(gone)}]")
            if not diff:
                self.warnings.append(
                    f"an attempt at {quote(task_id)} left only what is {kind} or empty, "
                    f"which was deleted: {clean(listed(gone))}"
                )
        diff = "\n".join(filter(None, (diff, left_out)))
        protected = self._protected(task_id)
        return Change(diff, self._refusal(task_id, protected, nested), left_out, protected)

    def show_old_tests(
        self, task_id: str | None, tree: Tree, judge: old_tests.Judge
    ) -> changes.Edits:
        """Put the tests in a worktree back as they were before the run, and return those edits."""
        (commit, base), top = tree.shown, self.checkout.top
        steps = [
            self.edits_of(id_) for id_ in list(self.branches.landed) if id_ not in judge.lifted
        ]
        if task_id not in judge.lifted:
            steps.append(changes.edits_between(tree.git, base, commit))

        def read(path: str) -> str:
            return tree.git.answer("cat-file", "blob", f"{base}:{path}", allowed=(0, 128))[1]

        start = top / self.checkout.prefix
        commands = [(command, relpath(start / cwd, top)) for command, cwd in judge.commands]
        named = old_tests.named_by(commands, judge.orders, read)
        if edits := old_tests.originals(tree.git, commit, steps, named):
            tree.show(tree.tree_with(commit, {path: old for path, (_, old) in edits.items()}), base)
        return edits

    def put_back(self, task_id: str, paths: Collection[str]) -> None:
        """Take the changes to these paths out of the task's recorded work."""
        tree, work = self.trees[task_id], self._work(task_id)
        edits = changes.edits_between(tree.git, tree.tenancy.base, work)
        if not tree.tenancy.open and (old := {p: edits[p][0] for p in paths if p in edits}):
            self._keep(task_id, tree.tree_with(work, old), [work])

    def propose(self, task_id: str, message: str, judged: str | None) -> Candidate | Bounced:
        tree, branches = self.trees[task_id], self.branches
        nested = [] if tree.tenancy.recorded else self._record(task_id)
        if refusal := self._refusal(task_id, self._protected(task_id), nested):
            return Bounced(refusal)
        tree.note(open=False)
        self._untouched.discard(task_id)
        base, head, work = tree.tenancy.base, self.newest(), self._work(task_id)
        # While the run was stopped, anyone may have moved or deleted the task's branch.
        doubtful = task_id not in self._snapshotted and judged is not None
        if doubtful and not changes.is_shown_by(judged or "", self._diff(task_id)):
            return Bounced(
                "While the run was stopped, your work was changed or deleted. "
                "See what your workspace holds now, and do again what is missing."
            )
        if moved := base != head:
            merge = branches.merge(head, work, tree.git)
            if not merge.clean:
                return Bounced(merge.explanation)
        files = merge.tree if moved else branches.tree_of(work)
        if files == branches.tree_of(head) and not tree.tenancy.modes:
            return Candidate(None, head, moved)
        # Our own repository needs no words, and so holds none that the user may want deleted.
        message = "Land" if self.user_folder else message
        return Candidate(branches.commit(files, [head], message), head, moved)

    def land(self, task_id: str, commit: str) -> Bounced | None:
        if not self.user_folder:
            self.branches.land(task_id, commit)
            return None
        try:
            self.user_folder.land(task_id, commit, self.trees[task_id].tenancy.modes)
        except InTheWay as error:
            return Bounced(clean(str(error)))
        return None

    def edits_of(self, task_id: str) -> changes.Edits:
        """Return what a landed task changed."""
        if task_id not in self._landed_edits:
            commit = self.branches.landed[task_id]
            self._landed_edits[task_id] = (
                self.user_folder.edits_of(commit)
                if self.user_folder
                else changes.edits_between(self.checkout.git, commit + "^", commit)
            )
        return self._landed_edits[task_id]

    def landing_of(self, task_id: str) -> Landed:
        """Let go of all that the task had, and say what it landed."""
        self.finish(task_id)
        if (commit := self.branches.landed.get(task_id)) is None:
            return Landed(None)
        start = self.checkout.prefix or "."
        return Landed(commit, tuple(clean(relpath(p, start)) for p in self.edits_of(task_id)))

    def save_patch(self, task_id: str) -> Path:
        tip = self.branches.tips[task_id]
        file = worktrees_home().with_name("unlanded") / f"{tip[:16]}.patch"
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_bytes(self.branches.patch_of(task_id))
        return file

    def finish(self, task_id: str) -> None:
        """Let go of all that a landed task had."""
        self._release(task_id)
        try:
            self.branches.drop(task_id)
        except GitError as error:
            branch = self.branches.work_branch(task_id)
            self.warnings.append(f"{branch} has landed, but could not be deleted: {error}")

    def shelve(self, task_id: str) -> Shelved:
        path = None
        if task_id in self.branches.landed:
            self.finish(task_id)
        elif tree := self.trees.get(task_id):
            path = tree.path
            with suppress(GitError, OSError):
                if not self._record(task_id):
                    self._release(task_id)
                    path = None
        kept = task_id in self.branches.tips
        return Shelved(self.branches.work_branch(task_id) if kept else None, path)

    def clear(self) -> None:
        """Remove every worktree that holds no task's work."""
        kept = {tree.slot for tree in self.trees.values()}
        # Removing thousands of files is mostly waiting for the disk, and those waits can overlap.
        with ThreadPoolExecutor(_REMOVERS) as pool:
            list(pool.map(self._discard, set(self._folder.slots()) - kept))

    def _discard(self, slot: Path) -> None:
        try:
            Tree(slot, self.checkout).discard()
        except OSError as error:
            self.warnings.append(clean(f"could not remove the worktree in {slot}: {error}"))

    def _work(self, task_id: str) -> str:
        return self.branches.tips.get(task_id) or self.trees[task_id].tenancy.base

    def _modes_of(self, task_id: str) -> dict[str, int]:
        tip = self.user_folder and self.branches.tips.get(task_id)
        return dict(self.branches.note_of(tip).get("modes", {})) if tip else {}

    def _diff(self, task_id: str) -> str:
        tenancy = self.trees[task_id].tenancy
        # Not the worktree's git, which a .gitattributes of the worker's could tell to show nothing.
        diff = changes.diff(self.checkout.git, tenancy.base, self._work(task_id))
        modes = (f"[{quote(path)} gets the mode {mode:o}]" for path, mode in tenancy.modes.items())
        return self._mask("\n".join(filter(None, (diff, *modes))))

    def _close(self, task_id: str) -> list[str]:
        """Record the worktree, and leave in it only what would land, for the checks to see."""
        tree = self.trees[task_id]
        was_open = tree.tenancy.open and tree.top.is_dir()
        if not (nested := self._record(task_id)):
            gone = tree.show(self._work(task_id), tree.tenancy.base, just_recorded=was_open)
            self._untouched.add(task_id)
            if was_open:
                self._left_out[task_id] = [p for p in (*tree.discarded, *gone) if not is_cache(p)]
        return nested

    def _record(self, task_id: str) -> list[str]:
        """Commit an open worktree and close it. It stays open if it has nested repositories."""
        tree = self.trees[task_id]
        nested: list[str] = []
        if tree.tenancy.open and tree.top.is_dir():
            files, nested = tree.record()
            work = self._work(task_id)
            if files != self.branches.tree_of(work) or tree.tenancy.modes != self._modes_of(
                task_id
            ):
                self._keep(task_id, files, [work])
        tree.note(open=bool(nested), recorded=not nested)
        return nested

    def _keep(self, task_id: str, files: str, parents: list[str]) -> None:
        message = f"Keep unlanded work on the task {quote(task_id)}"
        if modes := self.trees[task_id].tenancy.modes:
            message += "\n\n" + json.dumps({"modes": modes})
        self.branches.keep(task_id, self.branches.commit(files, parents, message))

    def _bring_onto(self, task_id: str, head: str) -> None:
        tree = self.trees[task_id]
        if tip := self.branches.tips.get(task_id):
            merge = self.branches.merge(head, tip, tree.git)
            tree.note(conflicts=sorted({*tree.tenancy.conflicts, *merge.conflicts}))
            self._keep(task_id, merge.tree, [tip, head])
        tree.note(base=head)

    def _protected(self, task_id: str) -> list[str]:
        tree = self.trees[task_id]
        return self.protection.touched(tree.git, tree.tenancy.base, self._work(task_id))

    def _refusal(self, task_id: str, protected: list[str], nested: list[str]) -> str | None:
        tree, work = self.trees[task_id], self._work(task_id)
        base, conflicts = tree.tenancy.base, tree.tenancy.conflicts
        return changes.refusal(tree.git, base, work, protected, conflicts, nested)

    def _release(self, task_id: str) -> None:
        if task_id in self.trees:
            self.free.append(self._vacate(task_id))

    def _vacate(self, task_id: str) -> Tree:
        tree = self.trees[task_id]
        if tree.tenancy.conflicts:
            self._conflicts[task_id] = tree.tenancy.conflicts
        self._untouched.discard(task_id)
        tree.vacate()
        return self.trees.pop(task_id)
