"""One run's worktrees and branches: handing them to tasks, recording the work, and landing it.

One rule makes every step safe to repeat after a crash: while a worktree is open its files are the
work, and otherwise the task's branch is, so that the files can be made again from it.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from posixpath import relpath
from typing import TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

from teamrunner.core.errors import listed
from teamrunner.core.text import clean, quote
from teamrunner.workspace.git import changes, old_tests
from teamrunner.workspace.git.branches import MARKERS, Branches, work_message
from teamrunner.workspace.git.changes import Change, Protection
from teamrunner.workspace.git.checkout import Checkout, is_cache
from teamrunner.workspace.git.command import Edits, GitError, edits_between
from teamrunner.workspace.git.patches import Patch, PatchWriter, Restorer
from teamrunner.workspace.git.user_folder import LandingBlocked, UserFolder
from teamrunner.workspace.git.worktree import RunFolder, Worktree
from teamrunner.workspace.layout import worktrees_home
from teamrunner.workspace.process import Command, StartError, helpful_part, run_process, shown
from teamrunner.workspace.shell import Unreadable
from teamrunner.workspace.strict import strict_argv

T = TypeVar("T")
SETUP_SECONDS = 1_800
_MAX_SETUP_CHARS = 1_500
_THREADS = 16
_FAILS_MERGED = (
    "Other work landed first. Your change merges with it, but together they fail a check. "
    "Your workspace now holds both; make them pass."
)
_FAILS_NEW_CHECK = "Your change was approved, but fails a check that is new since; make it pass."

# The instructions, settings and hooks that coding agents load from the folder that they start in.
_AGENT_FILES = re.compile(
    r"(^|/)((AGENTS|CLAUDE|GEMINI)(\.\w+)?\.md$|\.mcp\.json$|\.(claude|codex|gemini|cursor)(/|$))",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Settings:
    """The checked arguments of `PrivateCopies` or `GitWorktrees`."""

    protect: Sequence[str]
    base: str = "HEAD"
    share: Sequence[str] = ()
    setup: Command | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)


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
class _Proposal:
    """A child of the run's `head` that can take its place, or `None` if that changes nothing.

    If `merged`, the task's checks have not seen those files.
    """

    commit: str | None
    head: str
    merged: bool


class Threads:
    """Runs blocking steps in threads. One that has begun is finished, even under cancellation."""

    def __init__(self) -> None:
        self._threads = anyio.CapacityLimiter(_THREADS)
        self._running: set[Future[None]] = set()
        self._guard = threading.Lock()

    async def run(self, step: Callable[..., T], *args: object) -> T:
        def tracked() -> T:
            done: Future[None] = Future()
            with self._guard:
                self._running.add(done)
            try:
                return step(*args)
            except OSError as error:
                raise GitError(clean(f"cannot use a worktree: {error}")) from error
            finally:
                with self._guard:
                    self._running.remove(done)
                done.set_result(None)

        return await anyio.to_thread.run_sync(tracked, limiter=self._threads)

    async def settle(self) -> None:
        """Wait for steps whose callers are gone: asyncio's `Task.cancel` waits for no thread."""
        with self._guard:
            running = list(self._running)
        if running:
            await anyio.to_thread.run_sync(wait, running)


class RunRepository:
    """One run's branch and worktrees. Every method may raise `GitError`, and may be repeated.

    With a `user_folder`, the run's head follows that folder, and what lands is written to it.
    Calls for different tasks may overlap. The async methods take the task's lock, and leave all
    that blocks to threads; making one of these blocks too.

    Attributes:
        worktrees: The worktree of each task that has one, from an earlier process too.
        warnings: What the user should know. A clean-up that fails later adds to it.
        is_idle: Says whether no call is using a task's worktree, which may then go to another.
    """

    def __init__(
        self,
        checkout: Checkout,
        folder: RunFolder,
        branches: Branches,
        user_folder: UserFolder | None,
        settings: Settings,
        mask: Callable[[str], str],
        threads: Threads,
    ) -> None:
        self.branches = branches
        self.worktrees: dict[str, Worktree] = {}
        self.warnings: list[str] = []
        self.withdrawn = False
        self.is_idle: Callable[[str], bool] = lambda task_id: False
        self._checkout = checkout
        self._folder = folder
        self._user_folder = user_folder
        self._settings = settings
        self._mask = mask
        self._threads = threads
        self._in_thread = threads.run
        self._protection = Protection(settings.protect, checkout.prefix)
        self._edits_between = lru_cache(_THREADS)(partial(edits_between, checkout.git))
        self._locks: defaultdict[str | None, anyio.Lock] = defaultdict(anyio.Lock)
        self._landing = anyio.Lock()
        self._free: list[Worktree] = []
        self._at_head: Worktree | None = None
        self._slot_numbers = count(1)
        # The tasks whose worktrees have not been handed out since they were reset.
        self._untouched: set[str] = set()
        self._snapshotted: set[str] = set()
        # What a task takes with it from one worktree to the next.
        self._conflicts: dict[str, list[str]] = {}
        self._left_out: dict[str, list[str]] = {}
        self._landed_edits: dict[str, Edits] = {}
        self._writers: defaultdict[str, PatchWriter] = defaultdict(
            partial(PatchWriter, checkout.git, mask)
        )
        for slot in folder.slots():
            tree = Worktree(slot, checkout)
            tree.load()
            if tree.state.task_id is None:
                tree.discard()
            else:
                self.worktrees[tree.state.task_id] = tree

    def differs_from_checkout(self, *, resumed: bool) -> bool:
        """Whether the run's branch may be another project than the user's checkout shows."""
        return not self._checkout.is_folder and (resumed or self._settings.base != "HEAD")

    @property
    def copies_all(self) -> bool:
        """Whether a new worktree shows all that the user's folder does, and nothing else."""
        return self._checkout.is_folder and not self._checkout.hides

    def has_work(self, task_id: str) -> bool:
        """Say whether the task has a worktree or a branch. If not, it has changed nothing."""
        return task_id in self.worktrees or task_id in self.branches.tips

    def conflicts(self, task_id: str) -> str:
        """Tell a worker where its earlier work has clashed with the head, if it has."""
        if (tree := self.worktrees.get(task_id)) and (files := tree.state.conflicts):
            return f"Your earlier edits clashed with newer ones in {listed(files)}. {MARKERS}"
        return ""

    # Starting and ending

    async def start(self, commit: str | None) -> None:
        """Try a checkout and `setup` before anything is paid for, then branch from `commit`."""
        if commit or self._settings.protect:
            await self.head_workspace(commit)
            tree = self._at_head
            assert tree
            self.warnings += await self._in_thread(
                self._protection.survey, tree.git, tree.state.base
            )
        if commit:
            await self._in_thread(self.recover, commit)

    def recover(self, start: str | None = None) -> None:
        """Finish the steps that an earlier process was in the middle of. This blocks."""
        self.branches.remove_stale_locks()
        if start and self.branches.head != start:
            self.branches.start(start)
        if self._user_folder:
            self._user_folder.recover()
        for task_id in self.branches.landed:
            self._finish(task_id)
        for task_id, tree in self.worktrees.items():
            if tip := self.branches.tips.get(task_id):
                tree.update(base=self.branches.fork_point(tip))

    async def withdraw(self) -> None:
        """Delete the run's branch if nothing was done on it. This never raises."""
        self.withdrawn = True
        with anyio.CancelScope(shield=True), suppress(GitError):
            await self._in_thread(self.branches.withdraw)

    async def clear(self) -> None:
        """Remove every worktree that holds no task's work. No more can be asked for after this."""
        await self._in_thread(self.remove_spare_worktrees)

    def remove_spare_worktrees(self) -> None:
        def discard(slot: Path) -> None:
            try:
                Worktree(slot, self._checkout).discard()
            except OSError as error:
                self.warnings.append(clean(f"could not remove the worktree in {slot}: {error}"))

        kept = {tree.slot for tree in self.worktrees.values()}
        # Removing thousands of files is mostly waiting for the disk, and those waits can overlap.
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(discard, set(self._folder.slots()) - kept))

    # Handing out worktrees

    async def workspace(self, task_id: str, *, redo: bool = False, judging: bool = False) -> Path:
        """Return the task's worktree. Call it before each worker call, check and review.

        For checks and reviews, pass `judging=True`: what is then written is thrown away. Without
        it, what is written counts as the worker's, and is kept across interruptions and crashes.
        With `redo`, the change is first brought onto the head, with markers where it conflicts.
        """
        async with self._locks[task_id]:
            if redo and self.has_work(task_id):
                await self._ensure_worktree(task_id)
                await self._in_thread(self._merge_head, task_id)
            await self._ensure_worktree(task_id)
            return await self._in_thread(self._hand_over, task_id, judging)

    async def head_workspace(self, commit: str | None = None) -> Path:
        """Return a worktree at the run's head. The next call for any worktree may take it."""
        async with self._locks[None]:
            commit = commit or await self._in_thread(self._newest)
            tree = self._at_head = await self._spare_worktree()
            if tree.state.base == commit:
                await self._in_thread(tree.show, commit, commit)
            else:
                await self._in_thread(tree.check_out, lambda: commit)
                await self._run_setup(tree, commit)
                await self._in_thread(partial(tree.update, base=commit))
        return tree.path

    async def _ensure_worktree(self, task_id: str) -> None:
        if task_id in self.worktrees:
            return
        tree, tip = await self._spare_worktree(), self.branches.tips.get(task_id)

        def check_out() -> str:
            # The user's folder is read while the worktree is swept.
            with ThreadPoolExecutor(1) as pool:
                base = pool.submit(lambda: self.branches.fork_point(tip) if tip else self._newest())
                tree.check_out(base.result)
            return base.result()

        def assign(base: str) -> None:
            if tip:
                tree.update(modes=self._modes_of(task_id))
                tree.show(tip, base)
            conflicts = self._conflicts.pop(task_id, [])
            tree.update(task_id=task_id, base=base, recorded=bool(tip), conflicts=conflicts)
            self.worktrees[task_id] = tree
            self._untouched.add(task_id)

        base = await self._in_thread(check_out)
        await self._run_setup(tree, base)
        await self._in_thread(assign, base)

    async def _spare_worktree(self) -> Worktree:
        """Return a worktree that no call is using, so that their number follows the calls'."""

        def evict(task_id: str) -> Worktree | None:
            unrecorded = self.worktrees[task_id].state.open and self._close(task_id)
            return None if unrecorded else self._release(task_id)

        def new() -> Worktree:
            slots = (self._folder.path / str(number) for number in self._slot_numbers)
            return Worktree(next(slot for slot in slots if not slot.exists()), self._checkout)

        tree, self._at_head = self._at_head, None
        for task_id in list(self.worktrees):
            if tree or self._free:
                break
            lock = self._locks[task_id]
            if task_id in self.worktrees and self.is_idle(task_id) and not lock.locked():
                lock.acquire_nowait()
                try:
                    tree = await self._in_thread(evict, task_id)
                finally:
                    lock.release()
        return tree or (self._free.pop() if self._free else await self._in_thread(new))

    async def _run_setup(self, tree: Worktree, commit: str) -> None:
        if (setup := self._settings.setup) is None:
            return
        name = quote(shown(setup))
        try:
            finished = await run_process(
                await self._in_thread(strict_argv, setup),
                cwd=tree.path,
                env=self._settings.env,
                seconds=SETUP_SECONDS,
                merge_stderr=True,
            )
        except (StartError, Unreadable) as error:
            raise GitError(f"setup {name} failed: {error}") from None
        if finished.status != 0:
            late = f"did not end within {SETUP_SECONDS:,} seconds"
            how = late if finished.status is None else f"failed with status {finished.status}"
            output = helpful_part(finished.stdout, _MAX_SETUP_CHARS)
            raise GitError(f"setup {name} {how} in a worktree of {commit[:12]}\n{output}".strip())
        await self._in_thread(tree.record_setup, commit)

    def _newest(self) -> str:
        """Return the run's head, with all that is in the user's folder by now."""
        if self._user_folder:
            self._user_folder.read()
        return self.branches.head

    def _merge_head(self, task_id: str) -> None:
        tree, head = self.worktrees[task_id], self._newest()
        if tree.state.base == head or self._record(task_id):
            return
        if tip := self.branches.tips.get(task_id):
            merge = self.branches.merge(head, tip, tree.git)
            tree.update(conflicts=sorted({*tree.state.conflicts, *merge.conflicts}))
            self._commit_work(task_id, merge.tree, [tip, head])
        tree.update(base=head)
        self._untouched.discard(task_id)
        # What landed may need more from `setup` than this worktree got.
        if self._settings.setup:
            self._free.append(self._release(task_id))

    def _hand_over(self, task_id: str, judging: bool) -> Path:
        tree = self.worktrees[task_id]
        wanted = (self._work(task_id), tree.state.base)
        if not (tree.state.open or (task_id in self._untouched and tree.shown == wanted)):
            tree.show(*wanted)
        self._untouched.discard(task_id)
        if not judging:
            self._left_out.pop(task_id, None)
            tree.open()
        return tree.path

    def _release(self, task_id: str) -> Worktree:
        tree = self.worktrees[task_id]
        if tree.state.conflicts:
            self._conflicts[task_id] = tree.state.conflicts
        self._untouched.discard(task_id)
        tree.release()
        return self.worktrees.pop(task_id)

    # Recording a task's work

    async def snapshot(self, task_id: str) -> Change:
        """Record what the worker left. Only that can land, and all else in the worktree goes."""
        async with self._locks[task_id]:
            if not (self.has_work(task_id) or self._left_out.get(task_id)):
                return Change("", None)
            await self._ensure_worktree(task_id)
            return await self._in_thread(self._snapshot, task_id)

    def _snapshot(self, task_id: str) -> Change:
        nested = self._close(task_id)
        self._snapshotted.add(task_id)
        diff, left_out = self._diff(task_id), ""
        if gone := self._left_out.pop(task_id, None):
            never_copied = "caches, environments, logs, databases, shared"
            kind = never_copied if self._user_folder else "ignored by git"
            left_out = clean(f"{changes.LEFT_OUT}they are {kind} or empty: {listed(gone)}]")
            if not diff:
                self.warnings.append(
                    f"an attempt at {quote(task_id)} left only what is {kind} or empty, "
                    f"which was deleted: {clean(listed(gone))}"
                )
        refusal, protected = self._refusal(task_id, nested)
        return Change("\n".join(filter(None, (diff, left_out))), refusal, left_out, protected)

    async def changed_files(
        self, task_id: str, suffixes: Collection[str]
    ) -> list[changes.ChangedFile]:
        """Return the files of these types in the task's last snapshot."""

        def read() -> list[changes.ChangedFile]:
            edits = self._edits_between(self.worktrees[task_id].state.base, self._work(task_id))
            return changes.contents(self._checkout.git, edits, suffixes, self._checkout.prefix)

        async with self._locks[task_id]:
            if not self.has_work(task_id):
                return []
            await self._ensure_worktree(task_id)
            return await self._in_thread(read)

    async def show_old_instructions(self, task_id: str) -> tuple[str, ...]:
        """For a review, put back the files that instruct a coding agent, and return those paths.

        The worker's version of each is beside it, with ".proposed" after its name.
        """

        def show() -> tuple[str, ...]:
            tree = self.worktrees[task_id]
            commit, base = tree.shown
            edits = self._edits_between(base, commit)
            if edits := {path: edit for path, edit in edits.items() if _AGENT_FILES.search(path)}:
                entries = {f"{path}.proposed": new for path, (_, new) in edits.items()}
                entries |= {path: old for path, (old, _) in edits.items()}
                tree.show(tree.tree_with(commit, entries), base)
            return self.relative(edits)

        return await self._in_thread(show) if self.has_work(task_id) else ()

    async def show_old_tests(self, task_id: str | None, judge: old_tests.Judge) -> Edits:
        """In the files that checks have just judged, put the tests back as before the run.

        Returns those edits. `task_id` is `None` for the head.
        """
        tree = self._at_head if task_id is None else self.worktrees[task_id]
        assert tree
        (commit, base), top = tree.shown, self._checkout.top

        def read(path: str) -> str:
            return tree.git.answer("cat-file", "blob", f"{base}:{path}", allowed=(0, 128))[1]

        def show() -> Edits:
            landed = (id_ for id_ in list(self.branches.landed) if id_ not in judge.lifted)
            steps = list(map(self._landed_by, landed))
            if task_id not in judge.lifted:
                steps.append(self._edits_between(base, commit))
            start = top / self._checkout.prefix
            commands = [(command, relpath(start / cwd, top)) for command, cwd in judge.commands]
            named = old_tests.named_by(commands, judge.orders, read)
            if edits := old_tests.originals(tree.git, commit, steps, named):
                originals = {path: old for path, (_, old) in edits.items()}
                tree.show(tree.tree_with(commit, originals), base)
            return edits

        return await self._in_thread(show)

    async def put_back(self, task_id: str, paths: Collection[str]) -> None:
        """Take the changes to these paths out of the task's last snapshot."""

        def revert() -> None:
            tree, work = self.worktrees[task_id], self._work(task_id)
            edits = self._edits_between(tree.state.base, work)
            if not tree.state.open and (old := {p: edits[p][0] for p in paths if p in edits}):
                self._commit_work(task_id, tree.tree_with(work, old), [work])

        async with self._locks[task_id]:
            await self._in_thread(revert)

    async def patch_of(self, task_id: str) -> Patch | None:
        async with self._locks[task_id]:
            return await self._in_thread(self._patch_of, task_id)

    async def replace_work(self, task_id: str, patch: Patch | None) -> bool:
        """Make the task's change an earlier one, or none. Say whether that still applies.

        What it replaces stays in the history of the task's branch.
        """

        def replace() -> bool:
            tree, branches = self.worktrees[task_id], self.branches
            self._record(task_id)
            base, work, modes = tree.state.base, self._work(task_id), patch.modes if patch else {}
            restorer = Restorer(self._checkout.git, branches, tree.slot / "restoring")
            files = restorer.applied(task_id, patch, base) if patch else branches.tree_of(base)
            if files is None:
                return False
            tree.update(open=False, recorded=True, modes=modes, conflicts=[])
            if files != branches.tree_of(work) or modes != self._modes_of(task_id):
                self._commit_work(task_id, files, [work])
            self._untouched.discard(task_id)
            return True

        async with self._locks[task_id]:
            self._left_out.pop(task_id, None)
            if not (self.has_work(task_id) or (patch and (patch.edits or patch.modes))):
                return True
            await self._ensure_worktree(task_id)
            return await self._in_thread(replace)

    def _close(self, task_id: str) -> list[str]:
        """Do as `_record` does, and leave only what would land, for the checks to see."""
        tree = self.worktrees[task_id]
        was_open = tree.state.open and tree.top.is_dir()
        if not (nested := self._record(task_id)):
            gone = tree.show(self._work(task_id), tree.state.base, just_recorded=was_open)
            self._untouched.add(task_id)
            if was_open:
                self._left_out[task_id] = [p for p in (*tree.discarded, *gone) if not is_cache(p)]
        return nested

    def _record(self, task_id: str) -> list[str]:
        """Commit an open worktree. Return its nested repositories, which keep it open."""
        tree = self.worktrees[task_id]
        nested: list[str] = []
        if tree.state.open and tree.top.is_dir():
            (files, nested), work = tree.record(), self._work(task_id)
            if files != self.branches.tree_of(work) or tree.state.modes != self._modes_of(task_id):
                self._commit_work(task_id, files, [work])
        tree.update(open=bool(nested), recorded=not nested)
        return nested

    def _commit_work(self, task_id: str, files: str, parents: list[str]) -> None:
        message = work_message(task_id, self.worktrees[task_id].state.modes)
        self.branches.keep(task_id, self.branches.commit(files, parents, message))

    def _work(self, task_id: str) -> str:
        """Return the commit of the task's recorded work."""
        return self.branches.tips.get(task_id) or self.worktrees[task_id].state.base

    def _modes_of(self, task_id: str) -> dict[str, int]:
        tip = self._user_folder and self.branches.tips.get(task_id)
        return dict(self.branches.note_of(tip).get("modes", {})) if tip else {}

    def _diff(self, task_id: str) -> str:
        state, work = self.worktrees[task_id].state, self._work(task_id)
        edits = self._edits_between(state.base, work)
        # Not the worktree's git, which a .gitattributes of the worker's could tell to show nothing.
        diff = changes.diff(self._checkout.git, state.base, work, edits)
        modes = (f"[{quote(path)} gets the mode {mode:o}]" for path, mode in state.modes.items())
        return self._mask("\n".join(filter(None, (diff, *modes))))

    def _refusal(self, task_id: str, nested: list[str]) -> tuple[str | None, list[str]]:
        """Return why the work may not land, if it may not, and the protected paths in it."""
        tree, work = self.worktrees[task_id], self._work(task_id)
        base, conflicts = tree.state.base, tree.state.conflicts
        edits = self._edits_between(base, work)
        protected = self._protection.touched(tree.git, base, work)
        return changes.refusal(tree.git, base, work, edits, protected, conflicts, nested), protected

    # Landing it

    async def land(
        self,
        task_id: str,
        message: str,
        verify: Callable[[Path], Awaitable[str | None]] | None,
        judged: str | None = None,
        *,
        unchecked: bool = False,
        confirm: Callable[[], Awaitable[None]] | None = None,
    ) -> Landed | Bounced:
        """Put the last snapshot on the run's branch as one commit, and release the worktree.

        If the head has moved or the work is `unchecked`, `verify` gets the merged files first, and
        gives `None` or feedback.
        It must use the path that it is given, and not ask for the task's workspace. `judged` is
        the diff that was approved: work from before a stop bounces if it is no longer that.
        `confirm` comes last before anything moves, and raises if the run is no longer ours.
        """
        commit = None
        async with self._landing, self._locks[task_id]:
            needs_files = judged or unchecked or self.has_work(task_id)
            if task_id not in self.branches.landed and needs_files:
                await self._ensure_worktree(task_id)
                proposal = await self._in_thread(self._propose, task_id, message, judged)
                if isinstance(proposal, Bounced):
                    return proposal
                commit, tree = proposal.commit, self.worktrees[task_id]
                if verify and (proposal.merged or unchecked):
                    await self._in_thread(tree.show, commit or proposal.head, proposal.head)
                    if (feedback := await verify(tree.path)) is not None:
                        why = _FAILS_MERGED if proposal.merged else _FAILS_NEW_CHECK
                        return Bounced(f"{why}\n{feedback}")
                if confirm:
                    await confirm()
                await anyio.lowlevel.checkpoint()
            # Once the branch has moved, the caller must get to hear of it.
            with anyio.CancelScope(shield=True):
                outcome = await self._in_thread(self._land, task_id, commit)
        return outcome

    def _propose(self, task_id: str, message: str, judged: str | None) -> _Proposal | Bounced:
        tree, branches = self.worktrees[task_id], self.branches
        nested = [] if tree.state.recorded else self._record(task_id)
        if refusal := self._refusal(task_id, nested)[0]:
            return Bounced(refusal)
        tree.update(open=False)
        self._untouched.discard(task_id)
        base, head, work = tree.state.base, self._newest(), self._work(task_id)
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
        if files == branches.tree_of(head) and not tree.state.modes:
            return _Proposal(None, head, moved)
        # Our own repository keeps no task text, which the user may later want deleted.
        message = "Land" if self._user_folder else message
        return _Proposal(branches.commit(files, [head], message), head, moved)

    def _land(self, task_id: str, commit: str | None) -> Landed | Bounced:
        if commit and self._user_folder:
            try:
                self._user_folder.land(task_id, commit, self.worktrees[task_id].state.modes)
            except LandingBlocked as error:
                return Bounced(clean(str(error)))
        elif commit:
            self.branches.land(task_id, commit)
        self._finish(task_id)
        if (landed := self.branches.landed.get(task_id)) is None:
            return Landed(None)
        return Landed(landed, self.relative(self._landed_by(task_id)))

    def relative(self, edits: Edits) -> tuple[str, ...]:
        """Return the paths as seen from the workspace. This blocks."""
        return tuple(clean(relpath(path, self._checkout.prefix or ".")) for path in edits)

    def _landed_by(self, task_id: str) -> Edits:
        if task_id not in self._landed_edits:
            commit = self.branches.landed[task_id]
            self._landed_edits[task_id] = (
                self._user_folder.edits_of(commit)
                if self._user_folder
                else self._edits_between(commit + "^", commit)
            )
        return self._landed_edits[task_id]

    def _finish(self, task_id: str) -> None:
        """Free a landed task's worktree, and delete its branch."""
        if task_id in self.worktrees:
            self._free.append(self._release(task_id))
        try:
            self.branches.drop(task_id)
        except GitError as error:
            branch = self.branches.work_branch(task_id)
            self.warnings.append(f"{branch} has landed, but could not be deleted: {error}")

    # Keeping work that did not land

    async def shelve_all(self) -> dict[str, Shelved]:
        """Keep all unlanded work, from earlier processes too, and return where each task's is."""
        shelved = {}
        with anyio.CancelScope(shield=True):
            await self._threads.settle()
            for task_id in dict.fromkeys([*self.worktrees, *self.branches.tips]):
                async with self._locks[task_id]:
                    shelved[task_id] = await self._in_thread(self._shelve, task_id)
        return {task_id: place for task_id, place in shelved.items() if place != Shelved()}

    def _shelve(self, task_id: str) -> Shelved:
        path = None
        if task_id in self.branches.landed:
            self._finish(task_id)
        elif tree := self.worktrees.get(task_id):
            path = tree.path
            with suppress(GitError, OSError):
                if not self._record(task_id):
                    self._free.append(self._release(task_id))
                    path = None
        kept = task_id in self.branches.tips
        return Shelved(self.branches.work_branch(task_id) if kept else None, path)

    async def save(
        self, task_id: str, put: Callable[[bytes], Awaitable[str]], *, replaces: bool
    ) -> str | None:
        """Put the task's change as it is now in a blob. Return its key, if there is anything new.

        An empty change is of use only if it `replaces` an earlier one.
        """
        async with self._locks[task_id]:
            patch = await self._in_thread(self._patch_of, task_id)
            if patch is None or not (patch.edits or patch.modes or replaces):
                return None
            return await self._writers[task_id].write(patch, put)

    def _patch_of(self, task_id: str) -> Patch | None:
        branches, tree = self.branches, self.worktrees.get(task_id)
        if commit := branches.landed.get(task_id):
            # A branch of the user's repository goes wherever that does.
            note = self._user_folder and branches.note_of(commit)
            return Patch(commit, self._landed_by(task_id), landed=True, note=note) if note else None
        if tree:
            base, conflicts, peeks = tree.state.base, tree.state.conflicts, tree.state.open
            recorded = self._work(task_id), tree.state.modes
            files, modes = tree.peek() if peeks and tree.top.is_dir() else recorded
        elif files := branches.tips.get(task_id, ""):
            base, conflicts = branches.fork_point(files), self._conflicts.get(task_id, [])
            modes = self._modes_of(task_id)
        else:
            return None
        return Patch(base, self._edits_between(base, files), modes, conflicts)

    def restore(self, patches: Mapping[str, Patch], landing: str | None = None) -> None:
        """Make each task's branch what its patch says. This blocks."""
        restorer = Restorer(self._checkout.git, self.branches, self._folder.path / "restoring")
        if self._user_folder:
            self._user_folder.read()
            restorer.in_folder(patches, landing)
        for task_id, patch in patches.items():
            if task_id not in self.branches.landed:
                self._conflicts[task_id] = patch.conflicts
                if not self._user_folder:
                    restorer.on_branch(task_id, patch)

    async def save_patch(self, task_id: str) -> Path:
        """Write a shelved task's work to a file that `git apply` takes, and return that."""

        def save() -> Path:
            tip = self.branches.tips[task_id]
            file = worktrees_home().with_name("unlanded") / f"{tip[:16]}.patch"
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.write_bytes(self.branches.patch_of(task_id))
            return file

        return await self._in_thread(save)
