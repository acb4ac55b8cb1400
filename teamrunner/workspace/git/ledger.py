"""Each task's work, in its worktree or on its branch. Everything here blocks.

One rule makes every step safe to repeat after a crash: while a worktree is open its files are the
work, and otherwise the task's branch is, so that the files can be made again from it.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from teamrunner.core.errors import listed
from teamrunner.core.text import clean, quote
from teamrunner.workspace.git import changes
from teamrunner.workspace.git.branches import Branches
from teamrunner.workspace.git.changes import Change, Protection
from teamrunner.workspace.git.checkout import Checkout
from teamrunner.workspace.git.command import GitError
from teamrunner.workspace.git.folder import RunFolder
from teamrunner.workspace.git.tree import Tree

_REMOVERS = 16


@dataclass(frozen=True, slots=True)
class Landed:
    """The work is on the run's branch. `commit` is `None` if it changed nothing there."""

    commit: str | None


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
    """A commit that can become the run's head, or `None` if the work changes nothing there.

    If `merged`, the task's checks have not seen those files.
    """

    commit: str | None
    merged: bool


class Ledger:
    """The worktrees and branches of one run. Steps for different tasks may overlap."""

    def __init__(
        self, checkout: Checkout, folder: RunFolder, branches: Branches, protection: Protection
    ) -> None:
        self.branches = branches
        self.trees: dict[str, Tree] = {}
        self.warnings: list[str] = []
        self.head_tree = Tree(folder.path / "head", checkout)
        self.protection = protection
        self._checkout = checkout
        self._folder = folder
        self._free: list[Tree] = []
        self._unjudged: set[str] = set()
        self._snapshotted: set[str] = set()
        # What a task takes with it from one worktree to the next.
        self._conflicts: dict[str, list[str]] = {}
        self._numbers = count(1)

    def adopt(self) -> None:
        """Take over the worktrees that an earlier process left."""
        for slot in self._folder.slots():
            tree = Tree(slot, self._checkout)
            tree.adopt()
            if (task_id := tree.tenancy.task_id) is None:
                tree.discard()
            else:
                self.trees[task_id] = tree

    def mend(self) -> None:
        """Finish the steps that an earlier process was in the middle of."""
        self.branches.remove_stale_locks()
        for task_id in self.branches.landed:
            self.finish(task_id)
        for task_id, tree in self.trees.items():
            if tip := self.branches.tips.get(task_id):
                tree.note(base=self.branches.fork_point(tip))

    def new_tree(self, task_id: str) -> tuple[Tree, str]:
        """Return a worktree that nobody has yet, and the commit that the task starts from."""
        tip = self.branches.tips.get(task_id)
        base = self.branches.fork_point(tip) if tip else self.branches.head
        try:
            tree = self._free.pop()
        except IndexError:
            while (slot := self._folder.path / str(next(self._numbers))).exists():
                pass
            tree = Tree(slot, self._checkout)
        tree.renew(base)
        return tree, base

    def assign(self, task_id: str, tree: Tree, base: str) -> None:
        if tip := self.branches.tips.get(task_id):
            tree.show(tip, base)
        conflicts = self._conflicts.pop(task_id, [])
        tree.note(task_id=task_id, base=base, recorded=bool(tip), conflicts=conflicts)
        self.trees[task_id] = tree

    def move_out(self, task_id: str) -> None:
        """If the head has moved, bring the task's work onto it and give up its worktree."""
        tree, head = self.trees[task_id], self.branches.head
        if tree.tenancy.base != head and not self._record(task_id):
            self._bring_onto(task_id, head)
            self._conflicts[task_id] = tree.tenancy.conflicts
            self._release(task_id)

    def hand_over(self, task_id: str, *, fresh: bool, redo: bool, judging: bool) -> Path:
        tree, head = self.trees[task_id], self.branches.head
        if redo and tree.tenancy.base != head and not self._record(task_id):
            self._bring_onto(task_id, head)
            fresh = False
            self._unjudged.discard(task_id)
        # The first judge after a snapshot finds the files as the snapshot left them.
        if not tree.tenancy.open and not fresh and not (judging and task_id in self._unjudged):
            tree.show(self._work(task_id), tree.tenancy.base)
        self._unjudged.discard(task_id)
        if not judging:
            tree.open()
        return tree.path

    def snapshot(self, task_id: str) -> Change:
        tree = self.trees[task_id]
        was_open = tree.tenancy.open and tree.top.is_dir()
        nested = self._record(task_id)
        base, work = tree.tenancy.base, self._work(task_id)
        # Checks must see what would land, so files that git ignores go now.
        gone = [] if nested else tree.show(work, base, just_recorded=was_open)
        self._unjudged.add(task_id)
        self._snapshotted.add(task_id)
        diff, left_out = changes.diff(tree.git, base, work), ""
        if was_open and (gone := [path for path in gone if not _is_cache(path)]):
            left_out = clean(f"{changes.LEFT_OUT}{listed(gone)}]")
            if not diff:
                self.warnings.append(
                    f"an attempt at {quote(task_id)} left only ignored files or empty folders, "
                    f"which were deleted: {clean(listed(gone))}; see your .gitignore"
                )
        diff = "\n".join(filter(None, (diff, left_out)))
        return Change(diff, self._refusal(task_id, nested), left_out)

    def propose(self, task_id: str, message: str, judged: str | None) -> Candidate | Bounced:
        tree, branches = self.trees[task_id], self.branches
        nested = [] if tree.tenancy.recorded else self._record(task_id)
        if refusal := self._refusal(task_id, nested):
            return Bounced(refusal)
        tree.note(open=False)
        self._unjudged.discard(task_id)
        base, head, work = tree.tenancy.base, branches.head, self._work(task_id)
        # While the run was stopped, anyone may have moved or deleted the task's branch.
        doubtful = task_id not in self._snapshotted
        if (
            doubtful
            and judged is not None
            and not changes.is_shown_by(judged, tree.git, base, work)
        ):
            return Bounced(
                "While the run was stopped, your work was changed or deleted. "
                "See what your workspace holds now, and do again what is missing."
            )
        if moved := base != head:
            merge = branches.merge(head, work, tree.git)
            if not merge.clean:
                return Bounced(
                    f"Other work landed first, and your change conflicts with it:\n{merge.report}\n"
                    "Your workspace now holds both. Where they clash, the landed lines follow "
                    "<<<<<<< and yours follow =======. Keep what both meant; remove the markers."
                )
        files = merge.tree if moved else branches.tree_of(work)
        if files == branches.tree_of(head):
            return Candidate(None, moved)
        return Candidate(branches.commit(files, [head], message), moved)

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
            Tree(slot, self._checkout).discard()
        except OSError as error:
            self.warnings.append(clean(f"could not remove the worktree in {slot}: {error}"))

    def _work(self, task_id: str) -> str:
        return self.branches.tips.get(task_id) or self.trees[task_id].tenancy.base

    def _record(self, task_id: str) -> list[str]:
        """Commit an open worktree and close it. It stays open if it has nested repositories."""
        tree = self.trees[task_id]
        nested: list[str] = []
        if tree.tenancy.open and tree.top.is_dir():
            files, nested = tree.record()
            if files != self.branches.tree_of(work := self._work(task_id)):
                message = f"Keep unlanded work on the task {quote(task_id)}"
                self.branches.keep(task_id, self.branches.commit(files, [work], message))
        tree.note(open=bool(nested), recorded=not nested)
        return nested

    def _bring_onto(self, task_id: str, head: str) -> None:
        tree = self.trees[task_id]
        if tip := self.branches.tips.get(task_id):
            merge = self.branches.merge(head, tip, tree.git)
            tree.note(conflicts=sorted({*tree.tenancy.conflicts, *merge.conflicts}))
            message = f"Bring the task {quote(task_id)} onto the work that has landed"
            self.branches.keep(task_id, self.branches.commit(merge.tree, [tip, head], message))
        tree.note(base=head)

    def _refusal(self, task_id: str, nested: list[str]) -> str | None:
        tree, work = self.trees[task_id], self._work(task_id)
        base, conflicts = tree.tenancy.base, tree.tenancy.conflicts
        return changes.refusal(tree.git, base, work, self.protection, conflicts, nested)

    def _release(self, task_id: str) -> None:
        if tree := self.trees.get(task_id):
            tree.vacate()
            self._free.append(self.trees.pop(task_id))


def _is_cache(path: str) -> bool:
    return path.endswith(("__pycache__", "_cache"))
