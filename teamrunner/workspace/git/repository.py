"""The git side of one run, as the driver uses it. It makes no scheduling decision."""

import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

from teamrunner.core.errors import listed
from teamrunner.core.text import clean, quote
from teamrunner.workspace.commands import Command, argv_of, helpful_part, shown
from teamrunner.workspace.git.branches import MARKERS
from teamrunner.workspace.git.changes import Change, Edits
from teamrunner.workspace.git.command import GitError
from teamrunner.workspace.git.ledger import Bounced, Landed, Ledger, Shelved
from teamrunner.workspace.git.old_tests import Judge
from teamrunner.workspace.git.tree import Tree
from teamrunner.workspace.process import StartError, run_process

T = TypeVar("T")
SETUP_SECONDS = 1_800
_MAX_SETUP_CHARS = 1_500
_THREADS = 16


class Steps:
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

    Calls for different tasks may overlap.

    Attributes:
        is_idle: Says whether no call is using a task's worktree, which may then go to another.
    """

    def __init__(
        self, ledger: Ledger, steps: Steps, setup: Command | None, env: Mapping[str, str]
    ) -> None:
        self._ledger = ledger
        self._steps = steps
        self._setup = setup
        self._env = env
        self._turns: defaultdict[str | None, anyio.Lock] = defaultdict(anyio.Lock)
        self._landing = anyio.Lock()
        self._head_tree: Tree | None = None
        self.is_idle: Callable[[str], bool] = lambda task_id: False

    @property
    def branch(self) -> str:
        return self._ledger.branches.name

    @property
    def head(self) -> str:
        """The commit at the head of the run's branch."""
        return self._ledger.branches.head

    @property
    def warnings(self) -> list[str]:
        """What the user should know. A clean-up that fails later adds to it."""
        return self._ledger.warnings

    @property
    def copies_all(self) -> bool:
        """Whether a new worktree shows all that the user's folder does, and nothing else."""
        return self._ledger.checkout.is_folder and not self._ledger.checkout.hides

    def work_branch(self, task_id: str) -> str:
        return self._ledger.branches.work_branch(task_id)

    def has_work(self, task_id: str) -> bool:
        """Say whether the task has a worktree or a branch. If not, it has changed nothing."""
        return task_id in self._ledger.trees or task_id in self._ledger.branches.tips

    def conflicts(self, task_id: str) -> str:
        """Tell a worker where its earlier work has clashed with the head, if it has."""
        files = (
            self._ledger.trees[task_id].tenancy.conflicts if task_id in self._ledger.trees else []
        )
        return f"Your earlier edits clashed with newer ones in {listed(files)}. {MARKERS}" * bool(
            files
        )

    async def workspace(self, task_id: str, *, redo: bool = False, judging: bool = False) -> Path:
        """Return the task's worktree. Call it before each worker call, check and review.

        For checks and reviews, pass `judging=True`: what is then written is thrown away. Without
        it, what is written counts as the worker's, and is kept across cut calls and crashes.
        With `redo`, the change is first brought onto the head, with markers where it conflicts.
        """
        ledger = self._ledger
        async with self._turns[task_id]:
            if redo and self.has_work(task_id):
                await self._house(task_id)
                # What landed may need more from `setup` than this worktree got.
                await self._steps.run(partial(ledger.catch_up, move_out=bool(self._setup)), task_id)
            await self._house(task_id)
            return await self._steps.run(partial(ledger.hand_over, judging=judging), task_id)

    async def snapshot(self, task_id: str) -> Change:
        """Record what the worker left. Only that can land, and all else in the worktree goes."""
        async with self._turns[task_id]:
            if not (self.has_work(task_id) or self._ledger.left_out(task_id)):
                return Change("", None)
            await self._house(task_id)
            return await self._steps.run(self._ledger.snapshot, task_id)

    async def show_old_tests(self, task_id: str | None, judge: Judge) -> Edits:
        """In the files that checks have just judged, put the tests back as before the run.

        Returns those edits. `task_id` is `None` for the head.
        """
        tree = self._head_tree if task_id is None else self._ledger.trees[task_id]
        return await self._steps.run(self._ledger.show_old_tests, task_id, tree, judge)

    async def put_back(self, task_id: str, paths: Collection[str]) -> None:
        """Take the changes to these paths out of the task's last snapshot."""
        async with self._turns[task_id]:
            await self._steps.run(self._ledger.put_back, task_id, paths)

    async def land(
        self,
        task_id: str,
        message: str,
        verify: Callable[[Path], Awaitable[str | None]] | None,
        judged: str | None = None,
    ) -> Landed | Bounced:
        """Put the last snapshot on the run's branch as one commit, and release the worktree.

        If the head has moved, `verify` gets the merged files first, and gives `None` or feedback.
        It must use the path that it is given, and not ask for the task's workspace. `judged` is
        the diff that was approved: work from before a stop bounces if it is no longer that.
        """
        ledger, commit = self._ledger, None
        async with self._landing, self._turns[task_id]:
            if task_id not in ledger.branches.landed and (judged or self.has_work(task_id)):
                await self._house(task_id)
                candidate = await self._steps.run(ledger.propose, task_id, message, judged)
                if isinstance(candidate, Bounced):
                    return candidate
                commit, tree = candidate.commit, ledger.trees[task_id]
                if candidate.merged and verify:
                    await self._steps.run(tree.show, commit or candidate.head, candidate.head)
                    if (feedback := await verify(tree.path)) is not None:
                        return Bounced(
                            "Other work landed first. Your change merges with it, but together "
                            f"they fail a check. Your workspace now holds both; make them pass.\n"
                            f"{feedback}"
                        )
                await anyio.lowlevel.checkpoint()
            # Once the branch has moved, the caller must get to hear of it.
            with anyio.CancelScope(shield=True):
                bounced = await self._steps.run(ledger.land, task_id, commit) if commit else None
                if bounced is None:
                    landed = await self._steps.run(ledger.landing_of, task_id)
            return bounced or landed

    async def head_workspace(self, commit: str | None = None) -> Path:
        """Return a worktree at the run's head. The next call for any worktree may take it."""
        async with self._turns[None]:
            commit = commit or await self._steps.run(self._ledger.newest)
            tree = self._head_tree = await self._spare()
            if tree.tenancy.base == commit:
                await self._steps.run(tree.show, commit, commit)
            else:
                await self._steps.run(tree.renew, lambda: commit)
                await self._set_up(tree, commit)
                await self._steps.run(partial(tree.note, base=commit))
        return tree.path

    async def survey_protected(self, commit: str | None = None) -> None:
        """Find what protected links lead to, and warn of patterns that match nothing."""
        await self.head_workspace(commit)
        assert self._head_tree is not None
        survey, tree = self._ledger.protection.survey, self._head_tree
        self.warnings.extend(await self._steps.run(survey, tree.git, tree.tenancy.base))

    async def save_patch(self, task_id: str) -> Path:
        """Write a shelved task's work to a file that `git apply` takes, and return that."""
        return await self._steps.run(self._ledger.save_patch, task_id)

    async def shelve(self, task_id: str) -> Shelved:
        """Keep the task's unlanded work on its branch, or else in its worktree."""
        with anyio.CancelScope(shield=True):
            async with self._turns[task_id]:
                shelved = await self._steps.run(self._ledger.shelve, task_id)
        return shelved

    async def shelve_all(self) -> dict[str, Shelved]:
        """Shelve every task, and return those that have unlanded work, from earlier runs too."""
        with anyio.CancelScope(shield=True):
            await self._steps.settle()
            task_ids = dict.fromkeys([*self._ledger.trees, *self._ledger.branches.tips])
            shelved = {task_id: await self.shelve(task_id) for task_id in task_ids}
        return {task_id: place for task_id, place in shelved.items() if place != Shelved()}

    async def withdraw(self) -> None:
        """Delete the run's branch if nothing was done on it. This never raises."""
        self._ledger.withdrawn = True
        with anyio.CancelScope(shield=True), suppress(GitError):
            await self._steps.run(self._ledger.branches.withdraw)

    async def clear(self) -> None:
        """Remove every worktree that holds no task's work. No more can be asked for after this."""
        await self._steps.run(self._ledger.clear)

    async def _house(self, task_id: str) -> None:
        """Give the task a worktree if it has none."""
        if task_id not in self._ledger.trees:
            tree = await self._spare()
            base = await self._steps.run(self._ledger.renew, tree, task_id)
            await self._set_up(tree, base)
            await self._steps.run(self._ledger.assign, task_id, tree, base)

    async def _spare(self) -> Tree:
        """Return a worktree that no call is using, so that their number follows the calls'."""
        ledger = self._ledger
        tree, self._head_tree = self._head_tree, None
        for task_id in list(ledger.trees):
            if tree or ledger.free:
                break
            turn = self._turns[task_id]
            if task_id in ledger.trees and self.is_idle(task_id) and not turn.locked():
                turn.acquire_nowait()
                try:
                    tree = await self._steps.run(ledger.evict, task_id)
                finally:
                    turn.release()
        return tree or (
            ledger.free.pop() if ledger.free else await self._steps.run(ledger.new_tree)
        )

    async def _set_up(self, tree: Tree, commit: str) -> None:
        if self._setup is None:
            return
        argv, name = await self._steps.run(argv_of, self._setup), quote(shown(self._setup))
        try:
            finished = await run_process(
                argv, cwd=tree.path, env=self._env, seconds=SETUP_SECONDS, merge_stderr=True
            )
        except StartError as error:
            raise GitError(f"setup {name} failed: {error}") from None
        if finished.status != 0:
            late = f"did not end within {SETUP_SECONDS:,} seconds"
            how = late if finished.status is None else f"failed with status {finished.status}"
            output = helpful_part(finished.stdout, _MAX_SETUP_CHARS)
            raise GitError(f"setup {name} {how} in a worktree of {commit[:12]}\n{output}".strip())
        await self._steps.run(tree.note_setup, commit)
