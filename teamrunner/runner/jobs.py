"""Doing what an `CallRequest` says: calling a member, checking, landing, or asking a person."""

from collections.abc import Awaitable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio.to_thread

from teamrunner.calls.call import CURRENT, current_call
from teamrunner.calls.executor import BuiltinExecutor
from teamrunner.calls.interception import INTERCEPTORS, through
from teamrunner.core.answers import checks_in
from teamrunner.core.commands import (
    Answered,
    Bounced,
    CallRequest,
    Checked,
    Ending,
    Landed,
    PlanJudged,
    Purpose,
    Tidied,
)
from teamrunner.core.errors import describe, listed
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

Results = tuple[CheckResult, ...]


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
        self._copies = state.started.verification.copies
        if repository:
            active = state.pipeline.active
            repository.is_idle = lambda task_id: task_id not in active
        self._enclosing = call.workspace if (call := CURRENT.get()) else None
        self._interceptors = INTERCEPTORS.get()
        self._built_in = {m.id: to for m, to in request.members if isinstance(to, BuiltinExecutor)}
        self._with_old_files: set[CallRequest] = set()
        self._changes: dict[str, Change] = {}
        # Why each check that the lead wrote cannot start, or None if it can.
        self.obstacles: dict[str, str | None] = {}
        self._warnings_given = len(repository.warnings) if repository else 0

    async def workspace_for(self, ask: CallRequest) -> Path | None:
        """Return the folder that the call is about. Checks and reviews see the worker's."""
        task, purpose, repository = ask.task, ask.purpose, self._repository
        judged = self._worker_of(task) if purpose is not Purpose.WORK else None
        if repository is None or self._works_in_place(judged or ask.member.id):
            folder = self._folder_of(judged) or self._folder_of(ask.member.id) or self._workspace
            if folder and self._enclosing:
                from teamrunner.workspace.layout import stand_in

                # A run inside a task stays in that task's worktree.
                return await anyio.to_thread.run_sync(stand_in, folder, self._enclosing)
            return folder
        if self._needs_no_copy(ask):
            return self._workspace
        if task is None:
            return await repository.head_workspace()
        if purpose is Purpose.WORK:
            # A call that goes on from its steps must find the files as it left them.
            if ask.steps and repository.has_work(task.id):
                self._with_old_files.add(ask)
            anew = (ask.repeat or ask.attempt > 1) and not ask.steps
            return await repository.workspace(task.id, redo=bool(anew))
        if purpose is Purpose.CHECK:
            # What the worker left is recorded before anything else can write there.
            self._changes[task.id] = await repository.snapshot(task.id)
        # Putting a worktree in order takes time, so it is done only for one who will look.
        if purpose is Purpose.LAND or (purpose is Purpose.CHECK and not self._has_checks(task)):
            return None
        return await repository.workspace(task.id, judging=True)

    async def do(self, ask: CallRequest, workspace: Path | None) -> Ending:
        if binding := self._bindings.get(ask.member.id):
            prompt = ask.prompt
            if self._repository and ask.task and ask.purpose is Purpose.WORK:
                call = current_call()
                call._files_kept = ask in self._with_old_files
                self._with_old_files.discard(ask)
                if self._needs_no_copy(ask):
                    call._make_copy = partial(self._repository.workspace, ask.task.id)
                # A redo's reason tells of them, but a retry's prompt was written before the merge.
                elif not ask.repeat and (clash := self._repository.conflicts(ask.task.id)):
                    prompt += f"\n\n{clash}"
            if self._interceptors and ask.member.id not in self._built_in:
                reply = await self._intercepted(binding, prompt)
            else:
                reply = await binding.execute(prompt)
            if ask.purpose is Purpose.PLAN:
                await self._try_checks(reply, workspace)
            return Answered(ask, reply)
        if ask.purpose is Purpose.APPROVE:
            assert self._request.approve_plan is not None
            plan = list(deepcopy(self._state.course.proposal or ()))
            verdict = await self._request.approve_plan(plan)
            return PlanJudged(ask, checked_verdict(verdict, "approve_plan"))
        if ask.task is None:
            return Checked(ask, (await self._check(None, workspace))[0])
        if ask.purpose is Purpose.LAND:
            return await self._land(ask, ask.task)
        change = self._changes.pop(ask.task.id, None)
        if change and change.refusal:
            results: Results = (CheckResult("the change", False, change.refusal),)
            forbidden = change.protected
        else:
            results, forbidden = await self._check(ask.task, workspace)
        if not (change and self._repository):
            return Checked(ask, results, None)
        if forbidden:
            await self._repository.put_back(ask.task.id, forbidden)
        return Checked(ask, with_note(results, change.left_out), change.diff)

    async def tidy(self, ask: CallRequest) -> Tidied:
        """Keep all unlanded work. This never raises: what cannot be done becomes a warning."""
        assert self._repository is not None
        events: list[WorkKept | Notice] = []
        try:
            for task_id, place in (await self._repository.shelve_all()).items():
                if place.branch and task_id in self._state.board.tasks:
                    events += await self._kept(task_id, place.branch)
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

    async def _kept(self, task_id: str, branch: str) -> list[WorkKept | Notice]:
        if self._copies is None:
            return [WorkKept(branch, task_id=task_id)]
        if self._request.setup.store:
            return [WorkKept(None, task_id=task_id)]
        # With no journal, nothing could find the work in our repository again.
        assert self._repository is not None
        file = await self._repository.save_patch(task_id)
        message = f"the work on {quote(task_id)} did not land; `git apply` takes it from {file}"
        return [Notice(clean(message), task_id=task_id)]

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

    async def _land(self, ask: CallRequest, task: TeamTask) -> Landed | Bounced:
        from teamrunner.workspace import git

        async def verify(merged: Path) -> str | None:
            current_call().workspace = merged
            results, _ = await self._check(task, merged)
            return None if all(result.passed for result in results) else feedback_of(results)

        assert self._repository is not None
        if self._works_in_place(self._worker_of(task)):
            return Landed(ask, None)
        checking = verify if self._has_checks(task) else None
        outcome = await self._repository.land(task.id, ask.prompt, checking, task.history[-1].diff)
        if isinstance(outcome, git.Landed):
            return Landed(ask, outcome.commit, outcome.files)
        return Bounced(ask, outcome.reason)

    async def _check(
        self, task: TeamTask | None, workspace: Path | None
    ) -> tuple[Results, list[str]]:
        """Run a task's checks, or the final ones; and again with the old tests, if those differ.

        If only the old tests fail, the paths to put back are returned with the results.
        """
        results = await self._run_checks(task, workspace)
        in_place = self._works_in_place(self._worker_of(task))
        if not (self._repository and results and results[-1].passed) or in_place:
            return results, []
        from teamrunner.workspace.git.old_tests import Judge, is_all_test, without_new_tests

        tasks = self._state.board.tasks
        orders = [self._state.started.goal, *(each.description for each in tasks.values())]
        checks = self._checker.checks if task else self._checker.final_checks
        commands = [(c._command, c._cwd.as_posix()) for c in checks if not callable(c)]
        commands += [(task.check, ".")] if task and task.check else []
        lifted = {id_ for id_, each in tasks.items() if each.changes_tests}
        judge = Judge(commands, "\n".join(orders), lifted)
        edits = await self._repository.show_old_tests(task.id if task else None, judge)
        if not edits or (old := (await self._run_checks(task, workspace))[-1]).passed:
            return results, []
        how, _, output = old.output.partition("\n")
        # By that status pytest and unittest say that the check selects only the new tests.
        if not (changed := without_new_tests(edits)) and how.endswith("exit status 5"):
            return results, []
        changed = changed or list(edits)
        why = (
            f"{how}, with {listed(changed)} as before the run\n"
            "It passes only with changes to the tests or to what runs them, which are not "
            'accepted unless the plan gives the task "changes_tests". Make the code pass the '
            f"tests as they were.\n{output}"
        )
        return (replace(old, output=why.rstrip()),), list(filter(is_all_test, changed))

    async def _run_checks(self, task: TeamTask | None, workspace: Path | None) -> Results:
        if task is None:
            return await self._checker.for_output(self._state.output(), workspace, self._seconds)
        worker = self._bindings.get(task.assigned_to or "")
        hidden = worker.hidden if worker else None
        return await self._checker.for_task(task, workspace, self._seconds, hidden)

    def _has_checks(self, task: TeamTask) -> bool:
        return bool(self._checker.checks or task.check)

    def _needs_no_copy(self, ask: CallRequest) -> bool:
        """Say whether a call can do with the user's folder: it only reads, or asks before more."""
        repository, task = self._repository, ask.task
        if not (repository and repository.copies_all) or self._works_in_place(ask.member.id):
            return False
        session = self._built_in.get(ask.member.id)
        asks = session and session._asks_for_copy and ask.purpose is Purpose.WORK
        reads = asks or not ask.member.writes or ask.purpose is Purpose.APPROVE
        return bool(reads) and not (task and repository.has_work(task.id))

    def _worker_of(self, task: TeamTask | None) -> str | None:
        """Return who did the task's last attempt, unless that was the lead."""
        member_id = task.history[-1].member_id if task else None
        return member_id if member_id in self._state.pipeline.workers.seats else None

    def _works_in_place(self, member_id: str | None) -> bool:
        return bool(self._copies) and self._folder_of(member_id) not in (None, self._workspace)

    def _folder_of(self, member_id: str | None) -> Path | None:
        binding = self._bindings.get(member_id or "")
        return binding.workspace if binding else None
