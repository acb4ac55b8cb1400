"""Making one call of a run: `perform(request)` gives the event that ends it.

The anyio driver and Temporal's activity both make every call here, so they support the same.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import anyio

from teamrunner.calls.call import CURRENT, ActiveCall, CallClock, HomeLoop, StepJournal
from teamrunner.calls.interception import INTERCEPTORS, RunInterceptor, through
from teamrunner.calls.questions import RunMessenger, ask_later
from teamrunner.core import events as ev
from teamrunner.core import requests
from teamrunner.core.budget import A_SMALL_CALL, NOTHING, Amount
from teamrunner.core.errors import (
    BudgetExhausted,
    FatalError,
    PlanRefused,
    TaskBlocked,
    UnfinishedError,
    describe,
    leaves,
    listed,
)
from teamrunner.core.forecast import kept_from
from teamrunner.core.limits import MAX_REPLY_CHARS
from teamrunner.core.project import Briefing
from teamrunner.core.prompts import checks_are_of_use
from teamrunner.core.questions import Question
from teamrunner.core.stages import CallRequest, Purpose
from teamrunner.core.tasks import CheckResult, Likeness, TeamTask, Verdict, feedback_of
from teamrunner.core.text import clean, cut, quote
from teamrunner.core.usage import Usage
from teamrunner.llm.protocol import RefusalError
from teamrunner.runner.candidates import Comparison
from teamrunner.runner.checks import checked_verdict, syntax_check, with_note
from teamrunner.runner.members import OpenMember
from teamrunner.runner.opening import OpenRun
from teamrunner.store.blobs import BlobStore, RunBlobs
from teamrunner.store.protocol import Journal, StoreError

if TYPE_CHECKING:
    from teamrunner.workspace.git import Change
    from teamrunner.workspace.git.changes import ChangedFile
    from teamrunner.workspace.git.old_tests import Judge
    from teamrunner.workspace.git.patches import Patch

# Takes what happens before a call's end: its activities, and any warning or stop that it causes.
Emit = Callable[[ev.Event, CallRequest | None], None]
Results = tuple[CheckResult, ...]

# What an error in one of the engine's own calls is said to come from.
_SOURCES = {
    Purpose.CHECK: "checking",
    Purpose.FINAL_CHECKS: "checking",
    Purpose.LAND: "landing",
    Purpose.APPROVE: "approve_plan",
}
_SET_ASIDE = (
    "So that the work gives you no orders, your folder has these as they were before it: {}. "
    'The worker\'s version of each is beside it, with ".proposed" after its name.'
)
_OUTDATED = "Others have changed the files that this candidate did."
_CALL_OF_UNKNOWN_COST = Usage(calls=1, cost_usd=None)
_CALL_ALREADY_PRICED = Usage(calls=1)


class Performer:
    """Makes the calls of one run, with its executors, checks and repository."""

    def __init__(
        self,
        run: OpenRun,
        emit: Emit,
        messenger: RunMessenger | None = None,
        *,
        streams: bool = False,
        interceptors: Sequence[RunInterceptor] = (),
        steps: StepJournal | None = None,
    ) -> None:
        # The exception behind the run's stop or the lead's last failure, if there was one.
        self.cause: BaseException | None = None
        self._run, self._state, self._members = run, run.state, run.members
        self._repository, self._checker = run.repository, run.request.setup.checker
        self._emit = emit
        self._messenger = messenger
        self._streams = streams
        self._run_interceptors, self._interceptors = interceptors, INTERCEPTORS.get()
        self._loop = HomeLoop()
        # The call that this run is inside, if any.
        self._outer = CURRENT.get()
        self._outer_workspace = self._outer.workspace if self._outer else None
        self._outer_clock = self._outer.clock if self._outer else None
        self._journal = steps
        if run.journal and (store := run.request.setup.store):
            self._journal = _StepJournal(run.journal, store.blobs(run.request.run_id))
        self._saves_work = bool(run.repository and self._journal)
        # The tasks with a call whose files may be newer than what is saved of them.
        self._begun: set[str] = set()
        self._mask = run.mask
        self._folders: dict[str | None, Path | None] = {
            id_: member.workspace for id_, member in run.members.items()
        }
        # The members who keep to a folder of their own, while the others work on copies.
        self._in_place = {info.id for info in run.infos if info.own_workspace}
        # Why each check that the lead wrote cannot start, or None if it can.
        self._obstacles: dict[str, str | None] = {}
        self._rules = requests.ReplyRules(
            run.request.output_type, partial(_may_run, run.members), self._obstacles.get
        )
        # What each call of a user's executor will be counted as, unless it counts itself.
        self._uncounted: dict[CallRequest, Usage] = {}
        # What the tools of each review in flight have returned, which it may quote.
        self._seen: dict[CallRequest, list[str]] = {}
        # The members that report no cost, and of which the user has been warned.
        self._unpriced = {
            id_ for id_, each in run.members.items() if each.executor.reports not in (None, "cost")
        }
        self._account = run.ledger.account if run.ledger else None
        self._changes: dict[str, Change] = {}
        # By task id and number, each candidate's change, in a run with no store to keep it.
        self._patches: dict[tuple[str, int], Patch | None] = {}
        self._plan: tuple[int, str, set[str]] | None = None
        if run.repository:
            calls = run.state.calls
            run.repository.is_idle = lambda task_id: task_id not in calls
        self._warnings_given = len(run.repository.warnings) if run.repository else 0

    def perform(self, request: CallRequest) -> Awaitable[ev.Event]:
        """Make the call, in a task of its own. It raises nothing but that task's cancellation."""
        if self._saves_work and request.task_id and request.purpose is not Purpose.REVIEW:
            return self._perform_and_save(request, request.task_id)
        return self._perform(request)

    async def _perform_and_save(self, request: CallRequest, task_id: str) -> ev.Event:
        """No call ends before its files are in the store, or another machine would judge none."""
        self._begun.add(task_id)
        ending = await self._perform(request)
        try:
            with anyio.CancelScope(shield=True):
                await self._save_work(task_id)
            self._begun.discard(task_id)
        except Exception as error:
            self.fail(error, f"saving the work on {quote(task_id)}")
            return ending if isinstance(ending, ev.CallCut) else requests.interrupted(request)
        return ending

    async def _save_work(self, task_id: str) -> None:
        assert self._repository
        assert self._journal
        replaces = task_id in self._state.saved_work
        if key := await self._repository.save(task_id, self._journal.put_blob, replaces=replaces):
            self._emit(ev.WorkSaved(key, task_id=task_id), None)

    async def _perform(self, request: CallRequest) -> ev.Event:
        clock = None
        try:
            call = await self._begin(request)
            call.clock = clock = CallClock(request.member.timeout, self._loop, self._outer_clock)
            with clock.scope:
                CURRENT.set(call)
                doing = self._intercepted(call) if self._run_interceptors else self._do(call)
                return self._read(request, await doing)
            return _timed_out(request)
        except (Exception, asyncio.CancelledError) as error:
            timed_out = bool(clock and clock.scope.cancel_called)
            # An executor that awaits a cancelled future raises this though nobody cancelled us,
            # and a time-out comes out of its scope if the executor has caught a cancellation.
            if isinstance(error, asyncio.CancelledError) and not timed_out and _is_cancelled():
                raise
            return self._read_error(request, error, timed_out=timed_out)
        finally:
            self._seen.pop(request, None)
            if self._messenger:
                self._messenger.end(request.id)
            if usage := self._uncounted.get(request):
                self._record(request, ev.UsageReported(usage))

    def fail(self, error: BaseException, source: str) -> None:
        """Stop the run at once, because of an error that no retry can fix."""
        if self._state.stopping is None:
            # The caller may get this raised, and never gets a group.
            self.cause = next(leaves(error))
        # A store's error names its file, and is no fault of the call that met it.
        prefix = "" if isinstance(error, StoreError) else f"{source}: "
        self._emit(ev.RunStopping("error", prefix + describe(error, self._mask)), None)

    async def _begin(self, request: CallRequest) -> ActiveCall:
        run, member, report = self._run, request.member, partial(self._report, request)
        kind = _CallInCopy if self._saves_work and request.purpose is Purpose.WORK else ActiveCall
        call = kind(run.request.run_id, request, None, run.request.context, report)
        if isinstance(call, _CallInCopy):
            call.save_files = partial(self._loop.wait_for, self._save_work, request.task_id)
        call.journal, call.streams, call.mask = self._journal, self._streams, self._mask
        call.began, call.messenger = run.state.started.time, self._messenger
        call.attachments = run.inputs.attachments
        if projects := run.inputs.projects:
            judged = self._worker_of(request.task) if request.purpose is Purpose.REVIEW else None
            call.project = projects.get(judged or member.id) or projects.get("")
        call.was_interrupted = request.id in run.state.interrupted_calls
        if request.orders:
            self._seen[request] = [s["text"] for s in request.steps if s["kind"] == "result"]
        if request.needs_baseline and request.task and not call.was_interrupted:
            await self._check_baseline(request, request.task)
        call.workspace = await self._workspace_for(request)
        if run.repository and run.journal:
            # A copy takes long enough to make for the run to have passed to another process.
            await run.journal.flush()
        if run.ledger:
            call.ledger, call.kept = run.ledger, partial(kept_from, run.state, request)
        if member.usd_per_token is None:
            if self._account:
                await self._account.prepay()
            self._uncounted[request] = _CALL_OF_UNKNOWN_COST
        return call

    async def _check_baseline(self, request: CallRequest, task: TeamTask) -> None:
        """Run the lead's check where the work will be done, on none of the worker's time."""
        if self._repository and request.member.id not in self._in_place:
            folder: Path | None = await self._repository.workspace(task.id, judging=True)
        else:
            folder = await self._workspace_for(request)
        # One that cannot start has not failed for lack of the work, and so gives no grade.
        with suppress(FatalError):
            hidden = self._members[request.member.id].executor.hidden
            result = self._masked(await self._checker.own_check(task, folder, hidden))
            self._emit(ev.BaselineChecked(result, task_id=task.id), None)

    def _intercepted(self, call: ActiveCall) -> Awaitable[object]:
        return through(
            self._run_interceptors, lambda each, on: each.job(call, on), lambda: self._do(call)
        )

    def _do(self, call: ActiveCall) -> Awaitable[object]:
        """Give a member's reply, or the event that ends one of the engine's own calls."""
        member = self._members.get(call.member_id)
        return self._call_member(call, member) if member else self._call_engine(call)

    async def _call_engine(self, call: ActiveCall) -> ev.Event:
        request, task = call.request, call.task
        if request.purpose is Purpose.APPROVE:
            return await self._approve_plan(call)
        if task is None:
            return requests.checked(request, (await self._check(None, call.workspace))[0])
        if request.purpose is Purpose.LAND:
            return await self._land(call, task)
        return await self._check_task(call, task)

    # How a call ends

    def _read(self, request: CallRequest, outcome: object) -> ev.Event:
        if request.member.id == ev.ENGINE:
            return cast(ev.Event, outcome)
        # Any executor can read secret files. One with our tools masks for itself.
        if isinstance(outcome, str) and not request.member.tools:
            outcome = self._mask(outcome)
        return requests.answered(
            request, outcome, self._state, self._rules, self._seen.get(request, ())
        )

    def _read_error(
        self, request: CallRequest, error: BaseException, *, timed_out: bool
    ) -> ev.Event:
        causes = list(leaves(error))
        fatal = next((cause for cause in causes if isinstance(cause, FatalError)), None)
        if isinstance(fatal, BudgetExhausted):
            return requests.interrupted(request, out_of_budget=True)
        if fatal is None:
            # An executor may turn its cancellation into an error of its own.
            if timed_out:
                return _timed_out(request)
            if anyio.current_effective_deadline() == -math.inf:
                return requests.interrupted(request)
            if request.member.id != ev.ENGINE:
                self.cause = error if request.task is None else self.cause
                if blocked := next((c for c in causes if isinstance(c, TaskBlocked)), None):
                    return requests.failed(request, describe(blocked, self._mask), blocked=True)
                notes = next((str(c.notes) for c in causes if isinstance(c, UnfinishedError)), "")
                return requests.failed(
                    request,
                    describe(error, self._mask),
                    notes=clean(cut(self._mask(notes), MAX_REPLY_CHARS)),
                    refused=any(isinstance(cause, RefusalError) for cause in causes),
                )
        if request.purpose is Purpose.APPROVE and isinstance(causes[0], PlanRefused):
            reason = describe(causes[0], self._mask) if causes[0].args else None
            self._emit(ev.RunStopping("plan_refused", reason), None)
        else:
            self.fail(fatal or causes[0], _SOURCES.get(request.purpose) or quote(request.member.id))
        return requests.interrupted(request)

    # What a call reports

    def _report(self, request: CallRequest, activity: ev.Activity | ev.Notice) -> None:
        # A thread may outlive the run, and its event loop too.
        if not self._state.ended:
            self._loop.run(self._record, request, activity)

    def _record(self, request: CallRequest, activity: ev.Activity | ev.Notice) -> None:
        self._emit(activity, request)
        if not isinstance(activity, ev.UsageReported):
            if isinstance(activity, ev.ToolReturned) and request in self._seen:
                self._seen[request].append(activity.output)
            return
        usage, member_id = activity.usage, request.member.id
        if request in self._uncounted:
            if not usage.calls:
                self._uncounted[request] = _CALL_ALREADY_PRICED
            elif self._uncounted.pop(request) and self._account:
                self._account.refund()
        if ledger := self._run.ledger:
            ledger.settle(usage, activity.forfeited)
            unpriced = usage.cost_usd is None and not activity.forfeited
            if unpriced and ledger.caps_cost and member_id not in self._unpriced:
                self._unpriced.add(member_id)
                message = (
                    f"{quote(member_id)} reports no cost, so max_cost_usd does not limit it; "
                    "have it call current_call().report_usage(cost_usd=...), "
                    "or give a framework's executor price="
                )
                self._emit(ev.Notice(message, member_id=member_id), None)
        if self._outer:
            self._outer.report(ev.UsageReported(usage, activity.forfeited))

    # Where a call works

    async def _workspace_for(self, request: CallRequest) -> Path | None:
        """Return the folder that the call is about. Checks and reviews see the worker's."""
        task, purpose, repository = request.task, request.purpose, self._repository
        judged = self._worker_of(task) if purpose is not Purpose.WORK else None
        if repository is None or (judged or request.member.id) in self._in_place:
            folders = self._folders
            folder = folders.get(judged) or folders.get(request.member.id) or self._run.workspace
            if folder and self._outer_workspace:
                from teamrunner.workspace.layout import stand_in

                # A run inside a task stays in that task's worktree.
                return await anyio.to_thread.run_sync(stand_in, folder, self._outer_workspace)
            return folder
        applies = True
        if task and (request.candidate or purpose is Purpose.BLIND_TESTS):
            applies = await self._switch_candidate(request, task)
        if self._needs_no_copy(request):
            return self._run.workspace
        if task is None:
            return await repository.head_workspace()
        if purpose is Purpose.WORK:
            anew = (request.repeat or request.attempt > 1) and not request.steps
            # An attempt's candidates all start from the same files.
            folder = await repository.workspace(task.id, redo=bool(anew) and request.candidate < 2)
            # Once the call has a step, the head is not merged in again, here or anywhere else.
            if (anew or request.candidate) and self._saves_work:
                await self._save_work(task.id)
            return folder
        if purpose is Purpose.CHECK:
            # What the worker left is recorded before anything else can write there.
            change = await repository.snapshot(task.id)
            self._changes[task.id] = change if applies else replace(change, refusal=_OUTDATED)
        # Putting a worktree in order takes time, so it is done only for one who will look.
        looks = self._has_checks(task) or request.candidate
        if purpose is Purpose.LAND or (purpose is Purpose.CHECK and not looks):
            return None
        return await repository.workspace(task.id, judging=True)

    async def _switch_candidate(self, request: CallRequest, task: TeamTask) -> bool:
        """Candidates take turns in the task's copy: clear it, or put an earlier one's work back.

        Say whether that work still applies.
        """
        from teamrunner.workspace.git.patches import read_patch

        repository, purpose = self._repository, request.purpose
        assert repository
        if purpose is Purpose.BLIND_TESTS or (purpose is Purpose.WORK and not request.steps):
            return await repository.replace_work(task.id, None)
        if purpose is not Purpose.CHECK:
            return True
        if (candidate := task.history[-1].candidates[request.candidate - 1]).likeness is None:
            return True
        patch = self._patches.get((task.id, candidate.number))
        if self._journal and candidate.blob:
            patch = await read_patch(candidate.blob, self._journal.get_blob)
        return await repository.replace_work(task.id, patch)

    def _needs_no_copy(self, request: CallRequest) -> bool:
        """Say whether a call can do with the user's folder: it only reads, or asks before more."""
        repository, task = self._repository, request.task
        if not (repository and repository.copies_all) or request.member.id in self._in_place:
            return False
        member = self._members.get(request.member.id)
        asks = member and member.executor.asks_for_copy
        asks = asks and request.purpose in (Purpose.WORK, Purpose.REVIEW)
        reads = asks or not request.member.writes or request.purpose is Purpose.APPROVE
        return bool(reads) and not (task and repository.has_work(task.id))

    def _worker_of(self, task: TeamTask | None) -> str | None:
        """Return who did the task's last attempt, unless that was the lead."""
        member_id = task.history[-1].member_id if task else None
        return member_id if member_id in self._state.workers.members else None

    # The stages

    async def _call_member(self, call: ActiveCall, member: OpenMember) -> object:
        request, repository = call.request, self._repository
        prompt = request.prompt
        if repository and request.task_id and request.purpose is Purpose.WORK:
            if self._needs_no_copy(request):
                call.make_copy = partial(repository.workspace, request.task_id)
            # A redo's reason tells of them, but a retry's prompt was written before the merge.
            elif not request.repeat and (clash := repository.conflicts(request.task_id)):
                prompt += f"\n\n{clash}"
        elif repository and request.task and request.purpose is Purpose.REVIEW:
            judged = self._worker_of(request.task) or request.member.id
            call.is_thrown_away = judged not in self._in_place
            if call.is_thrown_away and request.member.writes and self._needs_no_copy(request):
                call.make_copy = partial(repository.workspace, request.task.id, judging=True)
            # Another program would obey the copy's own instructions, which the worker may write.
            obeys = call.is_thrown_away and not member.built_in
            if obeys and (moved := await repository.show_old_instructions(request.task.id)):
                prompt += f"\n\n{_SET_ASIDE.format(listed(moved))}"
        if call.project and not member.built_in:
            briefing = Briefing(call.project, member.executor.readable)
            parts = [briefing.instructions(), prompt, briefing.reached_by(prompt, is_prose=True)]
            # A function of the user's may have no way to open a file.
            if member.executor.reports:
                parts = [parts[0], briefing.tree(), *parts[1:], briefing.untold()]
            prompt = "\n\n".join(filter(None, parts))
        if self._interceptors and not member.built_in:
            execute = partial(member.executor.execute, prompt)
            reply = await through(self._interceptors, lambda i, on: i.executor(call, on), execute)
        else:
            reply = await member.executor.execute(prompt)
        # A lead's check that cannot start would end the run, after its task was paid for.
        if request.purpose is Purpose.PLAN and checks_are_of_use(
            self._state.workers.members.values()
        ):
            for line in requests.checks_in(reply, self._state):
                self._obstacles[line] = await self._checker.obstacle(line, call.workspace)
        return reply

    async def _approve_plan(self, call: ActiveCall) -> ev.Event:
        state, approve_plan = self._state, self._run.request.approve_plan or ask_later

        async def decide() -> Verdict:
            verdict = await approve_plan(list(deepcopy(state.proposal or ())))
            return checked_verdict(verdict, "approve_plan")

        author = state.lead.id if state.lead else None
        text = "May the team work on this plan?"
        question = Question(id="", kind="plan", text=text, member_id=author, plan=state.proposal)
        return requests.plan_judged(cast(Verdict, await call.put(question, decide)), state)

    async def _check_task(self, call: ActiveCall, task: TeamTask) -> ev.Event:
        change, likeness = self._changes.pop(task.id, None), None
        if change and change.refusal:
            results: Results = (CheckResult("the change", False, self._mask(change.refusal)),)
            forbidden = change.protected
        else:
            results, forbidden = await self._free_checks(call, task, change), []
        if all(result.passed for result in results):
            if requests.compares(call.request):
                likeness = await self._likeness(call, task)
            # Code comes back here once it has blind tests, and the checks can wait for that.
            if not (likeness and likeness.kind == "untested"):
                given, forbidden = await self._check(task, call.workspace)
                results += given
        if not (change and self._repository):
            return requests.checked(call.request, results, None, likeness)
        if forbidden:
            await self._repository.put_back(task.id, forbidden)
        results = with_note(results, self._mask(change.left_out))
        return requests.checked(call.request, results, change.diff, likeness)

    async def _likeness(self, call: ActiveCall, task: TeamTask) -> Likeness:
        request, repository, setup = call.request, self._repository, self._run.request.setup
        patch = await repository.patch_of(task.id) if repository else None
        if repository and not self._saves_work:
            self._patches[task.id, request.candidate] = patch
        paths: Sequence[str] = ()
        if repository and patch:
            paths = await anyio.to_thread.run_sync(repository.relative, patch.edits)
        assert request.goal_context
        comparison = Comparison(
            task,
            request.goal_context,
            call.workspace,
            paths,
            await repository.changed_files(task.id, [".py"]) if repository else (),
            self._checker,
            self._members.get(task.history[-1].member_id),
            self._mask,
        )
        if setup.consensus and setup.consensus.key:
            return await comparison.by_key(setup.consensus.key, setup.team.config.call_timeout)
        return await comparison.by_default()

    async def _free_checks(
        self, call: ActiveCall, task: TeamTask, change: "Change | None"
    ) -> Results:
        context, repository, workspace = call.request.goal_context, self._repository, call.workspace
        context = context if self._state.started.verification.examples else None
        results: Results = ()
        work: str | Sequence[ChangedFile] | None = None if workspace else task.result or ""
        if repository and change and change.diff and self._state.config.free_checks:
            from teamrunner.checks.syntax import FORMATS

            if work := await repository.changed_files(task.id, FORMATS):
                orders = f"{self._state.started.goal}\n{task.description}"
                results = await syntax_check(work, orders)
                if context and not (results or workspace):
                    workspace = await repository.workspace(task.id, judging=True)
        elif repository and self._worker_of(task) not in self._in_place:
            work = ()
        if context and not results:
            worker = self._members.get(task.history[-1].member_id)
            results = await self._checker.for_examples(context, work, workspace, worker)
        return tuple(map(self._masked, results))

    async def _land(self, call: ActiveCall, task: TeamTask) -> ev.Event:
        from teamrunner.workspace.git import Landed

        async def verify(merged: Path) -> str | None:
            call.workspace = merged
            results, _ = await self._check(task, merged)
            return None if all(result.passed for result in results) else feedback_of(results)

        assert self._repository is not None
        # The run may have been resumed with more checks since the task was approved.
        passed = {check.name for check in task.history[-1].checks}
        unchecked = not passed.issuperset(self._state.started.verification.checks)
        if self._worker_of(task) in self._in_place:
            if unchecked and call.workspace and (feedback := await verify(call.workspace)):
                return requests.not_landed(call.request, feedback, self._state)
            return ev.TaskLanded(None, task_id=task.id)
        checking, diff = verify if self._has_checks(task) else None, task.history[-1].diff
        confirm = self._journal.flush if self._journal else None
        outcome = await self._repository.land(
            task.id, call.request.prompt, checking, diff, unchecked=unchecked, confirm=confirm
        )
        if isinstance(outcome, Landed):
            return ev.TaskLanded(outcome.commit, outcome.files, task_id=task.id)
        return requests.not_landed(call.request, self._mask(outcome.reason), self._state)

    async def _check(
        self, task: TeamTask | None, workspace: Path | None
    ) -> tuple[Results, list[str]]:
        """Run a task's checks, or the final ones; and again with the old tests, if those differ.

        If only the old tests fail, the paths to put back are returned with the results.
        """
        results = await self._run_checks(task, workspace)
        in_place = self._worker_of(task) in self._in_place
        if not (self._repository and results and results[-1].passed) or in_place:
            return results, []
        from teamrunner.workspace.git.old_tests import is_all_test, without_new_tests

        edits = await self._repository.show_old_tests(
            task.id if task else None, self._judge_of(task)
        )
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
        return (replace(old, output=self._mask(why.rstrip())),), list(filter(is_all_test, changed))

    def _judge_of(self, task: TeamTask | None) -> "Judge":
        from teamrunner.workspace.git.old_tests import Judge

        tasks = self._state.board.tasks
        # The plan's text is long, and changes only when tasks are added.
        if self._plan is None or self._plan[0] != len(tasks):
            state = self._state
            orders = [state.started.goal, *state.follow_ups]
            orders += [each.description for each in tasks.values()]
            lifted = {id_ for id_, each in tasks.items() if each.changes_tests}
            # To a follow-up, the tests that a finished run left are old ones like any other.
            lifted.update(state.landed[: state.landed_and_accepted])
            self._plan = len(tasks), "\n".join(orders), lifted
        commands = [(c.command, c.cwd.as_posix()) for c in self._checker.commands(final=not task)]
        commands += [(task.check, ".")] if task and task.check else []
        return Judge(commands, self._plan[1], self._plan[2])

    async def _run_checks(self, task: TeamTask | None, workspace: Path | None) -> Results:
        # A resumed run keeps its stored config, all but this.
        seconds = self._run.request.team.config.call_timeout
        if task is None:
            results = await self._checker.for_output(self._state.output(), workspace, seconds)
        else:
            worker = self._members.get(task.assigned_to or "")
            hidden = worker.executor.hidden if worker else None
            results = await self._checker.for_task(task, workspace, seconds, hidden)
        return tuple(map(self._masked, results))

    def _masked(self, result: CheckResult) -> CheckResult:
        """Checks can read secret files, and what they print goes to models."""
        return replace(result, output=self._mask(result.output))

    def _has_checks(self, task: TeamTask) -> bool:
        return bool(self._checker.checks or task.check)

    # After the last call

    async def clean_up(self, outcome: ev.RunEnded) -> list[ev.WorkKept | ev.Notice]:
        """Keep all unlanded work. This never raises: what cannot be done becomes a warning."""
        if outcome.stop_reason == "budget" and self._account and self._account_is_tighter():
            outcome.error = (
                f"the account {quote(self._account.name)} has too little left of its budget; "
                "raise that, and resume the run"
            )
        if self._repository is None:
            return []
        events: list[ev.WorkKept | ev.Notice] = []
        try:
            for task_id, place in (await self._repository.shelve_all()).items():
                if place.branch and task_id in self._state.board.tasks:
                    events += await self._kept(task_id, place.branch)
                if place.path:
                    message = f"the work on {quote(task_id)} could not be committed, and is in "
                    events.append(ev.Notice(clean(message + str(place.path)), task_id=task_id))
            for task_id in self._begun if self._saves_work else ():
                await self._save_work(task_id)
            # Before the end is journaled, since nothing comes back to a run that has ended.
            await self._repository.clear()
        except Exception as error:
            events.append(ev.Notice(f"worktrees were left in place: {describe(error, self._mask)}"))
        if outcome.stop_reason == "error" and not self._state.planned:
            # The caller gets an exception, and so never hears of the branch.
            await self._repository.withdraw()
        events += map(ev.Notice, self._repository.warnings[self._warnings_given :])
        return events

    def _account_is_tighter(self) -> bool:
        """Say which budget stopped the run: the one with less room for more of the same."""
        assert self._run.ledger
        assert self._account
        more = sum(map(Amount.of, self._state.spent), NOTHING)
        more = more if more.calls else A_SMALL_CALL
        return more.fits_in(self._account.room) <= more.fits_in(self._run.ledger.own_room)

    async def _kept(self, task_id: str, branch: str) -> list[ev.WorkKept | ev.Notice]:
        if self._state.started.verification.copies is None:
            return [ev.WorkKept(branch, task_id=task_id)]
        if self._run.request.setup.store:
            return [ev.WorkKept(None, task_id=task_id)]
        # With no journal, nothing could find the work in our repository again.
        assert self._repository is not None
        file = await self._repository.save_patch(task_id)
        message = f"the work on {quote(task_id)} did not land; `git apply` takes it from {file}"
        return [ev.Notice(clean(message), task_id=task_id)]


class _CallInCopy(ActiveCall):
    """Saves a session's files before the step that tells of them, for a resume elsewhere."""

    save_files: Callable[[], Awaitable[None]]
    # The tools that the last reply called.
    _tools: Sequence[str] = ()

    async def save(self, step: object) -> None:
        from teamrunner.core.tool_schema import BUILT_IN
        from teamrunner.tools.toolbox import CHANGE_FILES
        from teamrunner.workspace.git import GitError

        match step:
            case {"kind": "reply", "calls": calls}:
                self._tools = [tool for _, tool, _ in calls]
            case {"kind": "result", "call": number}:
                tool = self._tools[number] if self._tools else None
                if tool not in BUILT_IN or tool in CHANGE_FILES:
                    # Another tool may be in the middle of a file. Its own step then saves them.
                    with anyio.CancelScope(shield=True), suppress(GitError):
                        await self.save_files()
        await super().save(step)


class _StepJournal(RunBlobs):
    def __init__(self, journal: Journal, blobs: BlobStore) -> None:
        super().__init__(blobs)
        self._journal = journal

    async def flush(self) -> None:
        await self._journal.flush()


def _may_run(members: Mapping[str, OpenMember], member_id: str, command: str) -> bool:
    may_run = members[member_id].executor.may_run if member_id in members else None
    return bool(may_run and may_run(command))


def _timed_out(request: CallRequest) -> ev.Event:
    return requests.failed(request, f"no answer within {request.member.timeout:g} seconds")


def _is_cancelled() -> bool:
    """Say whether this is an asyncio task that somebody has cancelled."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return False
    return bool(task and task.cancelling())
