"""Doing what an `Ask` says: calling a member, checking, landing, or asking a person."""

from collections.abc import Awaitable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING

import anyio.to_thread

from teamrunner.calls.call import CURRENT, current_call
from teamrunner.calls.executor import BuiltinExecutor
from teamrunner.calls.interception import INTERCEPTORS, through
from teamrunner.core.answers import checks_in
from teamrunner.core.commands import (
    Answered,
    Ask,
    Bounced,
    Checked,
    Ending,
    Landed,
    PlanJudged,
    Purpose,
    Tidied,
)
from teamrunner.core.errors import describe
from teamrunner.core.events import Notice, WorkKept
from teamrunner.core.evidence import feedback_of
from teamrunner.core.schemas import checks_are_of_use
from teamrunner.core.state import RunState
from teamrunner.core.tasks import CheckResult, TeamTask
from teamrunner.core.text import clean, quote
from teamrunner.runner.bindings import OpenBinding
from teamrunner.runner.checking import checked_verdict, with_note
from teamrunner.runner.request import RunRequest

if TYPE_CHECKING:
    from teamrunner.workspace.git import Change, RunRepository


class Jobs:
    """The executors, checks and repository of one run."""

    def __init__(
        self,
        request: RunRequest,
        state: RunState,
        bindings: Mapping[str, OpenBinding],
        repository: "RunRepository | None",
        workspace: Path | None,
    ) -> None:
        self._request = request
        self._checker = request.setup.checker
        # A resumed run keeps its stored config, all but this.
        self._seconds = request.team.config.call_timeout
        self._state = state
        self._bindings = bindings
        self._repository = repository
        self._workspace = workspace
        self._enclosing = call.workspace if (call := CURRENT.get()) else None
        self._interceptors = INTERCEPTORS.get()
        self._built_in = {m.id for m, to in request.members if isinstance(to, BuiltinExecutor)}
        self._changes: dict[str, Change] = {}
        # Why each check that the lead wrote cannot start, or None if it can.
        self.obstacles: dict[str, str | None] = {}
        self._warnings_given = len(repository.warnings) if repository else 0

    async def workspace_for(self, ask: Ask) -> Path | None:
        """Return the folder that the call is about. Checks and reviews see the worker's."""
        task, purpose = ask.task, ask.purpose
        if self._repository is None:
            own = self._folder_of(ask.seat.id)
            judged = task and purpose is not Purpose.WORK and task.history[-1].member_id
            folder = (self._folder_of(judged) if judged else None) or own or self._workspace
            if folder and self._enclosing:
                from teamrunner.workspace.layout import stand_in

                # A run inside a task stays in that task's worktree.
                return await anyio.to_thread.run_sync(stand_in, folder, self._enclosing)
            return folder
        if task is None:
            return await self._repository.head_workspace()
        if purpose is Purpose.WORK:
            return await self._repository.workspace(task.id, redo=bool(ask.repeat))
        if purpose is Purpose.CHECK:
            # What the worker left is recorded before anything else can write there.
            self._changes[task.id] = await self._repository.snapshot(task.id)
        # Putting a worktree in order takes time, so it is done only for one who will look.
        if purpose is Purpose.LAND or (purpose is Purpose.CHECK and not self._has_checks(task)):
            return None
        return await self._repository.workspace(task.id, judging=True)

    async def do(self, ask: Ask, workspace: Path | None) -> Ending:
        if binding := self._bindings.get(ask.seat.id):
            if self._interceptors and ask.seat.id not in self._built_in:
                reply = await self._intercepted(binding, ask.prompt)
            else:
                reply = await binding.execute(ask.prompt)
            if ask.purpose is Purpose.PLAN:
                await self._try_checks(reply, workspace)
            return Answered(ask, reply)
        if ask.purpose is Purpose.APPROVE:
            assert self._request.approve_plan is not None
            plan = list(deepcopy(self._state.course.proposal or ()))
            verdict = await self._request.approve_plan(plan)
            return PlanJudged(ask, checked_verdict(verdict, "approve_plan"))
        if ask.task is None:
            output = self._state.output()
            return Checked(ask, await self._checker.for_output(output, workspace, self._seconds))
        if ask.purpose is Purpose.LAND:
            return await self._land(ask, ask.task)
        change = self._changes.pop(ask.task.id, None)
        if change and change.refusal:
            return Checked(ask, (CheckResult("the change", False, change.refusal),), change.diff)
        results = await self._check(ask.task, workspace)
        if change:
            return Checked(ask, with_note(results, change.left_out), change.diff)
        return Checked(ask, results, None)

    async def tidy(self, ask: Ask) -> Tidied:
        """Keep all unlanded work. This never raises: what cannot be done becomes a warning."""
        assert self._repository is not None
        events: list[WorkKept | Notice] = []
        try:
            for task_id, place in (await self._repository.shelve_all()).items():
                if place.branch and task_id in self._state.board.tasks:
                    events.append(WorkKept(place.branch, task_id=task_id))
                if place.path:
                    message = f"the work on {quote(task_id)} could not be committed, and is in "
                    events.append(Notice(clean(message + str(place.path)), task_id=task_id))
            # Before the end is journaled, since nothing comes back to a run that has ended.
            await self._repository.clear()
        except Exception as error:
            events.append(Notice(f"worktrees were left in place: {describe(error)}"))
        stopping = self._state.stopping
        if stopping and stopping.reason == "error" and not self._state.course.planned:
            # The caller gets an exception, and so never hears of the branch.
            await self._repository.withdraw()
        events += map(Notice, self._repository.warnings[self._warnings_given :])
        return Tidied(ask, events)

    def _intercepted(self, binding: OpenBinding, prompt: str) -> Awaitable[str]:
        call = current_call()
        return through(
            self._interceptors, lambda i, on: i.executor(call, on), lambda: binding.execute(prompt)
        )

    async def _try_checks(self, reply: object, workspace: Path | None) -> None:
        """A lead's check that cannot start would end the run, after its task was paid for."""
        if checks_are_of_use(self._state.pipeline.workers.seats.values()):
            for line in checks_in(reply, self._state):
                self.obstacles[line] = await self._checker.obstacle(line, workspace)

    async def _land(self, ask: Ask, task: TeamTask) -> Landed | Bounced:
        from teamrunner.workspace import git

        async def verify(merged: Path) -> str | None:
            current_call().workspace = merged
            results = await self._check(task, merged)
            return None if all(result.passed for result in results) else feedback_of(results)

        assert self._repository is not None
        checking = verify if self._has_checks(task) else None
        outcome = await self._repository.land(task.id, ask.prompt, checking, task.history[-1].diff)
        if isinstance(outcome, git.Landed):
            return Landed(ask, outcome.commit)
        return Bounced(ask, outcome.reason)

    async def _check(self, task: TeamTask, workspace: Path | None) -> tuple[CheckResult, ...]:
        return await self._checker.for_task(task, workspace, self._seconds)

    def _has_checks(self, task: TeamTask) -> bool:
        return bool(self._checker.checks or task.check)

    def _folder_of(self, member_id: str) -> Path | None:
        binding = self._bindings.get(member_id)
        return binding.workspace if binding else None
