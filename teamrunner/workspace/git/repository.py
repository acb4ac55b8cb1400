"""The git side of one run, as the driver uses it. It makes no scheduling decision."""

import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

from teamrunner.core.text import clean, quote
from teamrunner.workspace.commands import Command, argv_of, helpful_part, shown
from teamrunner.workspace.git.changes import Change
from teamrunner.workspace.git.command import GitError
from teamrunner.workspace.git.ledger import Bounced, Candidate, Landed, Ledger, Shelved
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

    def work_branch(self, task_id: str) -> str:
        return self._ledger.branches.work_branch(task_id)

    async def workspace(self, task_id: str, *, redo: bool = False, judging: bool = False) -> Path:
        """Return the task's worktree. Call it before each worker call, check and review.

        For checks and reviews, pass `judging=True`: what is then written is thrown away. Without
        it, what is written counts as the worker's, and is kept across cut calls and crashes.
        With `redo`, the change is first brought onto the head, with markers where it conflicts.
        """
        async with self._turns[task_id]:
            fresh = await self._house(task_id)
            if redo and self._setup:
                # What landed may need more from `setup` than this worktree got.
                await self._steps.run(self._ledger.move_out, task_id)
                fresh |= await self._house(task_id)
            step = partial(self._ledger.hand_over, fresh=fresh, redo=redo, judging=judging)
            return await self._steps.run(step, task_id)

    async def snapshot(self, task_id: str) -> Change:
        """Record what the worker left. Only that can land, and all else in the worktree goes."""
        async with self._turns[task_id]:
            await self._house(task_id)
            return await self._steps.run(self._ledger.snapshot, task_id)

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
        ledger = self._ledger
        async with self._landing, self._turns[task_id]:
            if commit := ledger.branches.landed.get(task_id):
                outcome: Candidate | Landed | Bounced = Landed(commit)
            else:
                await self._house(task_id)
                outcome = await self._steps.run(ledger.propose, task_id, message, judged)
            if isinstance(outcome, Bounced):
                return outcome
            if isinstance(outcome, Candidate):
                feedback, tree = None, ledger.trees[task_id]
                if outcome.merged and verify:
                    await self._steps.run(tree.show, outcome.commit or self.head, self.head)
                    feedback = await verify(tree.path)
                if feedback is not None:
                    return Bounced(
                        "Other work landed first. Your change merges with it, but together they "
                        f"fail a check. Your workspace now holds both; make them pass.\n{feedback}"
                    )
                await anyio.lowlevel.checkpoint()
            # Once the branch has moved, the caller must get to hear of it.
            with anyio.CancelScope(shield=True):
                if isinstance(outcome, Candidate) and outcome.commit:
                    await self._steps.run(ledger.branches.land, task_id, outcome.commit)
                await self._steps.run(ledger.finish, task_id)
            return Landed(outcome.commit)

    async def head_workspace(self) -> Path:
        """Return a worktree at the run's head. Each call throws away what was written in it."""
        return await self._head_workspace(self.head)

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
        with anyio.CancelScope(shield=True), suppress(GitError):
            await self._steps.run(self._ledger.branches.withdraw)

    async def clear(self) -> None:
        """Remove every worktree that holds no task's work. No more can be asked for after this."""
        await self._steps.run(self._ledger.clear)

    async def _head_workspace(self, commit: str) -> Path:
        tree = self._ledger.head_tree
        async with self._turns[None]:
            if tree.tenancy.base == commit:
                await self._steps.run(tree.show, commit, commit)
            else:
                await self._steps.run(tree.renew, commit)
                await self._set_up(tree, commit)
                await self._steps.run(partial(tree.note, base=commit))
        return tree.path

    async def _house(self, task_id: str) -> bool:
        """Give the task a worktree if it has none, and say whether that was so."""
        if task_id in self._ledger.trees:
            return False
        tree, base = await self._steps.run(self._ledger.new_tree, task_id)
        await self._set_up(tree, base)
        await self._steps.run(self._ledger.assign, task_id, tree, base)
        return True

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
