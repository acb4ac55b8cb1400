"""The state machine: every change to a task or to a run.

`MOVES` and `Board` are a task's status, which users see. `RunState` is all else, as the fold of a
run's events, so that a run's journal is all that resuming needs. It decides nothing.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from teamrunner.core import events as ev
from teamrunner.core.assurance import grade_of, is_below, vouching, weakest
from teamrunner.core.budget import NOTHING, ONE_CALL, UNLIMITED, Amount
from teamrunner.core.errors import BoardError
from teamrunner.core.limits import TRIES
from teamrunner.core.plans import PlanRules
from teamrunner.core.questions import AskedQuestion, Question, ToolVerdicts
from teamrunner.core.queue import Pool, Takers, TaskQueue
from teamrunner.core.roster import MemberInfo, Revision, TeamRole
from teamrunner.core.stages import STAGES, TASK_STAGES, Purpose, Stage, call_id
from teamrunner.core.tasks import (
    Assurance,
    Attempt,
    Candidate,
    CheckResult,
    PlannedTask,
    TaskStatus,
    TeamTask,
    ToolUse,
    Verdict,
    attempt_id,
    feedback_of,
)
from teamrunner.core.text import quote
from teamrunner.core.usage import NO_USAGE, Usage

# Every move that a task can make: the statuses that it leaves, and the one that it enters.
# The diagram in docs/architecture.md is tested against this table.
MOVES: dict[str, tuple[tuple[TaskStatus, ...], TaskStatus]] = {
    "claim": ((TaskStatus.TODO, TaskStatus.REJECTED), TaskStatus.IN_PROGRESS),
    "complete": ((TaskStatus.IN_PROGRESS,), TaskStatus.IN_REVIEW),
    "fail": ((TaskStatus.IN_PROGRESS,), TaskStatus.REJECTED),
    "release": ((TaskStatus.IN_PROGRESS,), TaskStatus.TODO),
    "redo": ((TaskStatus.IN_REVIEW,), TaskStatus.TODO),
    "approve": ((TaskStatus.IN_REVIEW,), TaskStatus.DONE),
    "reject": ((TaskStatus.IN_REVIEW,), TaskStatus.REJECTED),
}

# The engine's own calls are no model calls, so like a session's they count only what is in them.
ENGINE_MEMBER = MemberInfo(ev.ENGINE, TeamRole.REVIEWER, usd_per_token=(0, 0))
# By these, a run that is not isolated shows that its workers have files.
_FILE_TOOLS = frozenset({"read", "write", "edit", "bash"})
_MOST_EVIDENCE_CHARS = 100_000
# After any other ending, only a follow-up gives a run more to do.
RESUMABLE = ("waiting", "budget", "timeout", "cancelled", "error", "low_assurance")


def _assignee_of(task: TeamTask) -> Takers:
    return None if task.assignee is None else (task.assignee,)


class Board:
    """Tasks in plan order. `ready` holds those that a worker can start, for their `takers`."""

    def __init__(self, takers: Callable[[TeamTask], Takers] = _assignee_of) -> None:
        self.tasks: dict[str, TeamTask] = {}
        self.positions: dict[str, int] = {}
        self.counts = dict.fromkeys(TaskStatus, 0)
        self.ready = TaskQueue()
        self.replaced = 0
        # By task id, all the tasks that it stands in for, at any remove.
        self.replaces: dict[str, set[str]] = {}
        # The ids of the tasks whose approved attempt is being done again, in order.
        self.redos: dict[str, None] = {}
        # By task id, the candidate that is being drawn for an attempt that has had others.
        self.drawing: dict[str, int] = {}
        # By task id. Such an attempt is out of the task's history until it is claimed again.
        self.interrupted_attempts: dict[str, Attempt] = {}
        # The lead's tasks to write the output, and the one of them that covers all other tasks.
        self.output_tasks: dict[str, TeamTask] = {}
        self.output_task: TeamTask | None = None
        # The tasks that their workers have called blocked, and that nothing has replaced.
        self.blocked: dict[str, TeamTask] = {}
        self._takers = takers
        self._unmet: dict[str, int] = {}
        self._dependents: defaultdict[str, list[TeamTask]] = defaultdict(list)

    @property
    def all_done(self) -> bool:
        """Whether every task but the lead's is done or replaced."""
        unwritten = sum(task.status is not TaskStatus.DONE for task in self.output_tasks.values())
        return self.counts[TaskStatus.DONE] + self.replaced + unwritten == len(self.tasks)

    @property
    def work(self) -> Mapping[str, TeamTask]:
        """The tasks for workers."""
        if not self.output_tasks:
            return self.tasks
        return {id_: task for id_, task in self.tasks.items() if id_ not in self.output_tasks}

    def parts(self) -> list[TeamTask]:
        """Return the workers' done tasks, less those that another of them has combined."""
        done = [task for task in self.work.values() if task.status is TaskStatus.DONE]
        combined = {id_ for task in done if task.combines for id_ in task.depends_on}
        return [task for task in done if task.id not in combined]

    def add_output(self, planned: PlannedTask) -> None:
        self.add([planned])
        self.output_task = self.output_tasks[planned.id] = self.tasks[planned.id]

    def add(self, planned: Sequence[PlannedTask]) -> None:
        self.output_task = None
        self.adopt(
            TeamTask(
                task.id,
                task.description,
                depends_on=list(task.depends_on),
                assignee=task.assignee,
                acceptance=task.acceptance,
                check=task.check,
                combines=task.combines,
                changes_tests=task.changes_tests,
                title=task.title,
                assigned_to=task.assignee,
            )
            for task in planned
        )
        heirs: defaultdict[str, list[str]] = defaultdict(list)
        for task in planned:
            for old_id in task.replaces:
                heirs[old_id].append(task.id)
        for old_id, ids in heirs.items():
            self._replace(self.tasks[old_id], ids)
        if self.blocked:
            self.blocked = {id_: task for id_, task in self.blocked.items() if not task.replaced_by}
            for each in self.tasks.values():
                each.blocked_by = ()
            for id_ in self.blocked:
                self._mark_dependents(id_)

    def adopt(self, tasks: Iterable[TeamTask]) -> None:
        """Take tasks in any status. They may depend on each other in any order."""
        added = list(tasks)
        for task in added:
            self.positions[task.id] = len(self.tasks)
            self.tasks[task.id] = task
            self.counts[task.status] += 1
        for task in added:
            for needed in task.depends_on:
                if self.tasks[needed].status is not TaskStatus.DONE:
                    self._unmet[task.id] = self._unmet.get(task.id, 0) + 1
                    self._dependents[needed].append(task)
            if task.id not in self._unmet and task.status in MOVES["claim"][0]:
                self.offer(task)

    def disown(self) -> None:
        """Detach the board from its run, so that only `assignee` limits who may take a task."""
        self._takers = _assignee_of

    def waiting_redos(self) -> list[str]:
        return [id_ for id_ in self.redos if self.tasks[id_].status is TaskStatus.TODO]

    def claim(self, task: TeamTask, member_id: str) -> None:
        self._move(task, "claim")
        self.ready.discard(task.id)
        task.assigned_to = member_id
        if task.id not in self.redos and task.id not in self.drawing:
            task.attempts += 1
            interrupted = self.interrupted_attempts.pop(task.id, None)
            id_ = attempt_id(task.id, task.attempts)
            task.history.append(interrupted or Attempt(task.attempts, member_id, id=id_))
        task.history[-1].member_id = member_id

    def complete(self, task: TeamTask, result: str) -> None:
        self._move(task, "complete")
        self.drawing.pop(task.id, None)
        if task.id in self.redos:
            # A redo is asked only to fix the merge, so its reply is not the task's result.
            task.history[-1].redo_reply = result
        else:
            task.result = task.history[-1].result = result
        task.error = None

    def draw(self, task: TeamTask, candidate: int) -> None:
        """Hand out an attempt again, for one more candidate."""
        self._move(task, "redo")
        self.drawing[task.id] = candidate
        self.offer(task)

    def drop_candidate(self, task: TeamTask, reason: str) -> None:
        if task.status is TaskStatus.IN_PROGRESS:
            self._move(task, "complete")
            self.drawing.pop(task.id, None)
        attempt = task.history[-1]
        attempt.candidates[attempt.candidate - 1].error, attempt.agreed = reason, None

    def show_candidate(self, task: TeamTask, number: int) -> None:
        """Make a candidate's work the attempt's."""
        attempt = task.history[-1]
        attempt.candidate, shown = number, attempt.candidates[number - 1]
        task.assigned_to = attempt.member_id = shown.member_id
        attempt.result, attempt.tool_calls = shown.result, shown.tool_calls
        attempt.checks, attempt.diff = shown.checks, shown.diff
        task.result = shown.result or task.result

    def fail(self, task: TeamTask, error: str) -> None:
        self._move(task, "fail")
        self.drawing.pop(task.id, None)
        task.error = task.history[-1].error = error
        self.redos.pop(task.id, None)
        self.offer(task)

    def block(self, task: TeamTask, reason: str) -> None:
        task.blocked = task.history[-1].blocked = True
        self.fail(task, reason)
        self.blocked[task.id] = task
        self._mark_dependents(task.id)

    def _mark_dependents(self, blocked_id: str) -> None:
        due = [blocked_id]
        while due:
            for dependent in self._dependents.get(due.pop(), ()):
                if dependent.blocked_by[-1:] != (blocked_id,):
                    dependent.blocked_by += (blocked_id,)
                    due.append(dependent.id)

    def release(self, task: TeamTask) -> None:
        """Undo the claim, so that it uses no attempt."""
        self._move(task, "release")
        if task.id in self.redos:
            return
        if task.id not in self.drawing:
            self.interrupted_attempts[task.id] = task.history.pop()
            task.attempts -= 1
            task.assigned_to = task.history[-1].member_id if task.history else task.assignee
        self.offer(task)

    def note_verdict(self, task: TeamTask, verdict: Verdict, reviewer_id: str | None) -> None:
        self._check_move(task, "approve" if verdict.approved else "reject")
        attempt = task.history[-1]
        attempt.verdict, attempt.reviewer_id = verdict, reviewer_id
        task.feedback, task.error = verdict.feedback, None

    def redo(self, task: TeamTask, reason: str) -> None:
        """Open an approved attempt again. The merge queue hands it out, so it is never `ready`."""
        self._move(task, "redo")
        self.redos[task.id] = None
        attempt = task.history[-1]
        attempt.redo, attempt.verdict, attempt.reviewer_id = reason, None, None
        # What will land is no longer what the candidates agreed on.
        attempt.agreed = False if attempt.candidates else None

    def reject(self, task: TeamTask) -> None:
        self._move(task, "reject")
        self.redos.pop(task.id, None)
        self.offer(task)

    def approve(self, task: TeamTask) -> None:
        self._move(task, "approve")
        self.redos.pop(task.id, None)
        for dependent in self._dependents.pop(task.id, ()):
            self._unmet[dependent.id] -= 1
            if not self._unmet[dependent.id]:
                del self._unmet[dependent.id]
                self.offer(dependent)

    def _replace(self, task: TeamTask, heirs: list[str]) -> None:
        """Have the task's dependents wait for all its replacements."""
        task.replaced_by = tuple(heirs)
        self.replaced += 1
        for id_ in heirs:
            self.replaces.setdefault(id_, set()).update((task.id, *self.replaces.get(task.id, ())))
        for dependent in self._dependents.pop(task.id, ()):
            added = [id_ for id_ in heirs if id_ not in dependent.depends_on]
            dependent.depends_on = [id_ for id_ in dependent.depends_on if id_ != task.id] + added
            self._unmet[dependent.id] += len(added) - 1
            for id_ in added:
                self._dependents[id_].append(dependent)

    def offer(self, task: TeamTask) -> None:
        self.ready.put(task.id, self.positions[task.id], self._takers(task))

    def _move(self, task: TeamTask, move: str) -> None:
        target = self._check_move(task, move)
        self.counts[task.status] -= 1
        self.counts[target] += 1
        task.status = target

    def _check_move(self, task: TeamTask, move: str) -> TaskStatus:
        sources, target = MOVES[move]
        if task.status not in sources:
            raise BoardError(
                f"cannot {move} task {quote(task.id)}: "
                f"it is {task.status}, and must be {' or '.join(sources)}"
            )
        return target


@dataclass(slots=True)
class CallInFlight:
    """A call that has begun and not ended.

    Attributes:
        guidance_read: How much of the run's guidance there was when it last read any.
        waits: Its latest `call_waiting`, while it holds no slot.
        left_open: The questions for which it has waited for the inbox, with no answer since.
        abandoned: The questions that it has stopped waiting for.
    """

    purpose: Purpose
    member_id: str
    began: ev.Event
    pool: Pool
    guidance_read: int
    waits: ev.CallWaiting | None = None
    left_open: tuple[str, ...] = ()
    abandoned: tuple[str, ...] = ()


class MeanCost:
    """What calls of one kind have cost on average. `value` is `None` until there has been one."""

    def __init__(self) -> None:
        self._total, self._count = NOTHING, 0
        self.value: Amount | None = None

    def add(self, usage: Usage) -> None:
        self._total += Amount.of(usage)
        self._count += 1
        self.value = self._total * (1 / self._count) | ONE_CALL


_BEGUN_BY = {stage.begins: stage for stage in STAGES}
_ENDINGS = frozenset(kind for stage in STAGES for kind in (*stage.passes, *stage.fails))
# For each event by which a task passes a stage, the stages that are left.
_STAGES_AFTER = {
    kind: TASK_STAGES[number:]
    for number, stage in enumerate(TASK_STAGES, 1)
    for kind in stage.passes
}


class RunState:
    """What has happened in a run so far. Only `apply` changes it.

    The attributes are in groups: the run's life, calls, questions, plans, reviews, landing, the
    ending, spending and queues. `tasks` are those of `started`, as objects that the run may change.
    """

    def __init__(self, started: ev.RunStarted, tasks: Iterable[TeamTask]) -> None:
        self.started = started
        self.config = started.config
        self.seq = 0
        self.running_seconds = 0.0
        self.time: float | None = None
        self.stopping: ev.RunStopping | None = None
        self.ended: ev.RunEnded | None = None
        self.usage: dict[str, Usage] = {}
        self._set_members(started.members)

        # The call that each task is in, and on None the run as a whole.
        self.calls: dict[str | None, CallInFlight] = {}
        self.interrupted_calls: set[str | None] = set()
        # What each unfinished call has saved, by its id.
        self.steps: dict[str | None, list[ev.StepSaved]] = {}
        # By task id, who must resume an interrupted review or redo, as only it has the steps.
        self._resumers: dict[str, str] = {}
        # The tasks whose call the budget refused, each with its stage, until the run resumes.
        self._unaffordable: dict[str, Purpose] = {}

        # The questions of calls that have not ended, and the ids of all that ever had an answer.
        self.questions: dict[str, AskedQuestion] = {}
        self.answered: set[str] = set()
        self.tool_verdicts = ToolVerdicts()
        self.asked_in: dict[str | None, list[AskedQuestion]] = {}
        # How many calls in flight wait for the inbox alone.
        self._unattended = 0
        # Like `calls`: those that were interrupted as they waited. An answer starts one again.
        self.parked: dict[str | None, CallInFlight] = {}
        self.guidance: list[ev.GuidanceGiven] = []
        # The places there of the user's guidance that no member has been shown.
        self.unread_guidance: set[int] = set()
        # By task id, and on None the lead's: free questions that have an answer, for later calls.
        self._text_answers: dict[str | None, list[AskedQuestion]] = {}
        # By task id, how much guidance there was when its latest work last read any.
        self._worked_with: dict[str, int] = {}
        # By task id, whose work was redone. The task's history names only who redid it.
        self._first_authors: dict[str, set[str]] = {}
        # By call id, how much there was when its prompt was written.
        self._prompted_with: dict[str | None, int] = {}

        # A plan that is not on the board yet, and those that a person has sent back.
        self.proposal: tuple[PlannedTask, ...] | None = started.plan
        self.returned_plans: list[tuple[tuple[PlannedTask, ...], str]] = []
        # The lead's failed tries at the plan that is due, and a count that numbers its calls.
        self.plan_failures: list[ev.LeadFailed] = []
        self.plan_replies = 0
        # How many were sent back since the last that was approved, or the last follow-up.
        self.plans_returned = 0
        self.planned = False
        # The messages that it was resumed with, and the last of them that still need a plan.
        self.follow_ups: list[str] = []
        self.unplanned: list[str] = []
        # How many of those the proposal is for.
        self._proposed_for = 0
        # The latest message, until the run has come to an end that only a new one can change.
        self.open_follow_up: str | None = None
        # The tasks from before that message, which do not count against `max_tasks`.
        self._earlier_tasks = 0
        self.replans = 0
        # Whether the lead has answered a failure with no new task.
        self._given_up = False
        # Any other check on a task is a model's command.
        given: list[PlannedTask | TeamTask] = [*(started.plan or ()), *started.tasks]
        self._callers_checks = {None, *(task.check for task in given)}

        # Each task's failed reviews since its last verdict or the resume; and all with no verdict.
        self.review_failures: dict[str, list[ev.ReviewFailed]] = {}
        self.reviews_repeated: Counter[str] = Counter()
        # The tasks in review that have not met the checks which the run was resumed with.
        self._unchecked: set[str] = set()
        # The ids of the tasks whose candidates are to be compared, in order.
        self.undecided: dict[str, None] = {}
        # Whether the latest call to start was a review: the phase, under the rounds schedule.
        self.reviewing = False

        # The task that holds the merge queue, from its landing to the end of any redo.
        self.merging: str | None = None
        # Approved work that is below the required grade, and lands only if final checks are added.
        self.held: dict[str, Assurance] = {}
        # The ids of the tasks that have landed, in that order, and the files that they changed.
        self.landed: list[str] = []
        self.changed_files: set[str] = set()
        # How many of them had landed at the latest follow-up, and at the latest of a finished run.
        self.landed_earlier = self.landed_and_accepted = 0
        # By task id, the blob that holds its change.
        self.saved_work: dict[str, str] = {}

        # What the lead wrote and how the final checks went, until more tasks are added.
        self.written_output: str | None = None
        self.final_checks: tuple[CheckResult, ...] | None = None

        self.budget = started.budget
        self.forfeited = NO_USAGE
        self.out_of_budget = False
        # What the budget had left when the driver last said so, if there is one.
        self.budget_left: Amount | None = None
        # What `forecast.py` goes by.
        self.work_cost, self.review_cost = MeanCost(), MeanCost()
        self.longest_result = 0

        # Held weakly: a store folds a state for each look at a run, and a cycle would keep them.
        workers_for = weakref.WeakMethod(self._workers_for)
        self.board = Board(lambda task: (workers_for() or _assignee_of)(task))
        # The tasks that wait for each stage.
        self.waiting = {stage.purpose: TaskQueue() for stage in TASK_STAGES}
        self.waiting[Purpose.WORK] = self.board.ready
        self.board.adopt(tasks)
        for task in self.board.tasks.values():
            if task.status is TaskStatus.IN_PROGRESS:
                self.board.release(task)
            elif task.status is TaskStatus.IN_REVIEW:
                self._advance(task, _STAGES_AFTER[ev.TaskSubmitted])

    @classmethod
    def fold(cls, events: Iterable[ev.Event]) -> "RunState":
        """Rebuild the state of a run from its events."""
        started, *rest = events
        assert isinstance(started, ev.RunStarted)
        state = cls(started, deepcopy(started.tasks))
        for event in (started, *rest):
            state.apply(event)
        return state

    def apply(self, event: ev.Event) -> None:
        """Begin or end a call, as the table of stages says, around the event's `_on_<type>`."""
        self.seq, kind = event.seq, type(event)
        idle = self.questions and self.is_idle
        if self.time is not None and event.time > self.time and not idle:
            self.running_seconds += event.time - self.time
        self.time = event.time
        if stage := _BEGUN_BY.get(kind):
            self._begin_call(stage, event)
        if handler := _HANDLERS.get(event.type):
            handler(self, event)
        if kind in _ENDINGS:
            self._end_call(event.task_id)
            self.steps.pop(event.call, None)
            for asked in self.asked_in.pop(event.call, ()):
                del self.questions[asked.question.id]
            if event.task_id and kind in _STAGES_AFTER:
                self._advance(self.board.tasks[event.task_id], _STAGES_AFTER[kind])

    # What is the same for every stage

    def _begin_call(self, stage: Stage, event: ev.Event) -> None:
        member_id = event.member_id or ev.ENGINE
        pool = self._pool_of[member_id] if stage.role else self.pools[stage.purpose]
        pool.take(member_id)
        pool.in_flight += 1
        read = self.guidance_in_prompt(event.call, member_id) if self.guidance else 0
        self.calls[event.task_id] = CallInFlight(stage.purpose, member_id, event, pool, read)
        if read and stage.role:
            self._prompted_with[event.call] = read
            self._note_read(event.task_id, read)
        if event.task_id:
            self.waiting[stage.purpose].discard(event.task_id)
            self._resumers.pop(event.task_id, None)

    def _end_call(self, task_id: str | None) -> CallInFlight | None:
        if call := self.calls.pop(task_id, None):
            call.pool.in_flight -= 1
            if call.waits:
                self._unattended -= not call.waits.attended
            else:
                call.pool.release(call.member_id)
        return call

    def _advance(self, task: TeamTask, stages: Sequence[Stage]) -> None:
        for stage in stages:
            if stage.applies(self.started.verification, task):
                return self._enqueue(task.id, stage.purpose)
        task.assurance = grade_of(task, self.started.verification)
        self.board.approve(task)
        return self._leave_merge_queue(task.id)

    def _enqueue(self, task_id: str, purpose: Purpose) -> None:
        if purpose is Purpose.REVIEW and task_id in self._unchecked:
            self.waiting[purpose].discard(task_id)
            purpose = Purpose.CHECK
        position = self.board.positions[task_id]
        if purpose is Purpose.REVIEW:
            self.waiting[purpose].put(task_id, position, self.reviewers_for(task_id))
        elif purpose is Purpose.BLIND_TESTS:
            self.waiting[purpose].put(task_id, position, self.redoers_for(task_id))
        elif purpose is Purpose.LAND and (grade := self._too_low_to_land(task_id)):
            self.held[task_id] = grade
            self._leave_merge_queue(task_id)
        else:
            self.waiting[purpose].append(task_id)

    def _too_low_to_land(self, task_id: str) -> Assurance | None:
        verification, required = self.started.verification, self.config.require
        if required is None or verification.final_checks:
            return None
        task = self.board.tasks[task_id]
        landing = call_id(Purpose.LAND, task.history[-1].id, int(task_id in self.board.redos))
        # One that was interrupted may have reached the folder already.
        if landing in self.interrupted_calls or task.history[-1].diff == "":
            return None
        grade = grade_of(task, verification)
        return grade if is_below(grade, required) else None

    def _on_call_cut(self, event: ev.CallCut) -> None:
        """The task waits for the same stage again, and has used no attempt."""
        self.out_of_budget |= event.out_of_budget
        self.interrupted_calls.add(event.call)
        call, task_id = self._end_call(event.task_id), event.task_id
        if call is None:
            return
        # To start it again with no answer would pay for the way to its question a second time.
        # A host that stops cancels the wait before it says so, which looks like giving up on it.
        waited = call.waits or (self.stopping and self.stopping.interrupted)
        if parks := waited and call.left_open and self.answered.isdisjoint(call.left_open):
            self.parked[task_id] = call
        if task_id is None:
            return
        if parks:
            self._leave_merge_queue(task_id)
        if call.member_id != ev.ENGINE and (
            call.purpose is not Purpose.WORK or task_id in self.board.redos
        ):
            self._resumers[task_id] = call.member_id
        if call.purpose is Purpose.WORK:
            self.board.release(self.board.tasks[task_id])
            if parks:
                self.board.ready.discard(task_id)
        elif parks:
            pass
        elif event.out_of_budget:
            self._unaffordable[task_id] = call.purpose
        else:
            self._enqueue(task_id, call.purpose)

    def _on_step_saved(self, event: ev.StepSaved) -> None:
        steps = self.steps.setdefault(event.call, [])
        if steps and steps[0].member_id != event.member_id:
            steps.clear()
        steps.append(event)

    # Questions and guidance

    def _on_question_asked(self, event: ev.QuestionAsked) -> None:
        asked = AskedQuestion(event.question, event.call, event.task_id, event.tool_keys)
        self.questions[event.question.id] = asked
        self.asked_in.setdefault(event.call, []).append(asked)

    def _on_question_answered(self, event: ev.QuestionAnswered) -> None:
        asked = self.questions[event.question_id]
        asked.answer = event.answer
        self.answered.add(event.question_id)
        self._unpark(asked.task_id)
        if isinstance(answer := event.answer, str):
            self._text_answers.setdefault(asked.task_id, []).append(asked)
        elif asked.question.kind == "tool":
            self.tool_verdicts.add(asked.question, answer)
        elif asked.is_about_the_plan and answer.approved and answer.feedback:
            # "Yes, but" goes to no lead, so it is for those who do the work.
            self.guidance.append(ev.GuidanceGiven(answer.feedback, seq=event.seq))

    def _on_call_waiting(self, event: ev.CallWaiting) -> None:
        call = self.calls[event.task_id]
        self._take_slot_back(call)
        call.pool.release(call.member_id)
        call.waits, call.left_open = event, () if event.attended else event.question_ids
        self._unattended += not event.attended
        call.abandoned = ()
        for asked in self.asked_in[event.call]:
            asked.awaited = asked.question.id in event.question_ids
            asked.stands |= asked.awaited
        # Other approved work must not wait days for this. A landing has the repository in hand.
        if call.left_open and event.task_id and call.purpose is not Purpose.LAND:
            self._leave_merge_queue(event.task_id)

    def _on_call_continued(self, event: ev.CallContinued) -> None:
        self._take_slot_back(call := self.calls[event.task_id])
        asked = self.questions[event.question_id]
        asked.stands = False
        if not event.answered:
            call.abandoned += (event.question_id,)
            return
        asked.taken += 1
        call.left_open = ()
        if asked.question.kind == "tool":
            for each in self.asked_in[event.call]:
                each.stands &= each.tool_keys[: len(asked.tool_keys)] != asked.tool_keys

    def _take_slot_back(self, call: CallInFlight) -> None:
        if call.waits:
            self._unattended -= not call.waits.attended
            call.pool.take(call.member_id)
            call.waits = None

    def _unpark(self, task_id: str | None) -> None:
        if not ((call := self.parked.pop(task_id, None)) and task_id):
            return
        if call.purpose is not Purpose.WORK:
            self._enqueue(task_id, call.purpose)
        elif task_id not in self.board.redos:
            self.board.offer(self.board.tasks[task_id])

    def _restarts_for_free(self, call: CallInFlight) -> bool:
        """Say whether a call gets back to its question at no cost, to meet any new approver."""
        asked = self.asked_in[call.began.call]
        in_a_tool = any(each.question.kind == "text" and each.answer is None for each in asked)
        saved = call.began.call in self.steps and all(len(each.tool_keys) == 1 for each in asked)
        return call.purpose is Purpose.APPROVE or (saved and not in_a_tool)

    def _withdraw_questions(self, task_id: str | None) -> None:
        """Forget an interrupted call that will not be made again."""
        self.parked.pop(task_id, None)
        for id_ in {each.call for each in self.questions.values() if each.task_id == task_id}:
            for asked in self.asked_in.pop(id_):
                del self.questions[asked.question.id]

    def _on_guidance_given(self, event: ev.GuidanceGiven) -> None:
        if event.member_id is None:
            self.unread_guidance.add(len(self.guidance))
        self.guidance.append(event)

    def _on_guidance_read(self, event: ev.GuidanceRead) -> None:
        self.calls[event.task_id].guidance_read = event.count
        self._note_read(event.task_id, event.count)

    def _note_read(self, task_id: str | None, count: int) -> None:
        self.unread_guidance -= {
            place
            for place in self.unread_guidance
            if place < count and self._is_for(self.guidance[place].for_task, task_id)
        }

    # Plans

    def _on_lead_failed(self, event: ev.LeadFailed) -> None:
        self.plan_replies += 1
        self.plan_failures.append(event)

    def _on_plan_proposed(self, event: ev.PlanProposed) -> None:
        self.plan_replies += 1
        self.plan_failures, self.proposal = [], event.tasks
        self._proposed_for = len(self.unplanned)

    def _on_plan_returned(self, event: ev.PlanReturned) -> None:
        self.returned_plans.append((self.proposal or (), event.feedback))
        self.plans_returned += 1
        self.proposal = None

    def _on_planned(self, event: ev.Planned) -> None:
        self.plan_replies += 1
        if self.planned and not self.unplanned:
            self.replans += 1
            self._given_up = not event.tasks
        del self.unplanned[: None if self.proposal is None else self._proposed_for]
        self.plans_returned = 0
        self.planned, self.proposal, self.returned_plans, self.plan_failures = True, None, [], []
        self._add(event.tasks)

    def _on_followed_up(self, event: ev.FollowedUp) -> None:
        self.landed_earlier = len(self.landed)
        if self.finished:
            self.landed_and_accepted = len(self.landed)
        decided = any(each.is_about_the_plan and each.answer for each in self.questions.values())
        if self.proposal is not None and self.lead and not decided:
            # Nobody should have to approve a plan that the message has overtaken.
            if self.started.verification.approves_plans:
                self.returned_plans.append((self.proposal, event.message))
                self.proposal = None
        elif self.returned_plans and not self.lead:
            self.returned_plans, self.unplanned = [], []
        if self.proposal is None:
            # A plan that was begun before the message is another call, with steps of its own.
            self.plan_replies += 1
            self._withdraw_questions(None)
        self.follow_ups.append(event.message)
        self.unplanned.append(event.message)
        self.open_follow_up, self.stopping = event.message, None
        self.replans, self.plans_returned, self._given_up = 0, 0, False
        self._earlier_tasks = len(self.board.work) - self.board.replaced

    def _on_task_posted(self, event: ev.TaskPosted) -> None:
        if event.member_id == ev.ENGINE:
            self.board.add_output(event.task)
        else:
            self._callers_checks.add(event.task.check)
            self._add((event.task,))

    def _add(self, tasks: tuple[PlannedTask, ...]) -> None:
        if tasks:
            self.written_output = self.final_checks = None
            output = self.board.output_task
            if output and output.status is TaskStatus.TODO:
                self._withdraw_questions(output.id)
            self.board.add(tasks)
        for task in tasks:
            self.board.tasks[task.id].lead_wrote_check = task.check not in self._callers_checks

    # Work

    def _on_task_started(self, event: ev.TaskStarted) -> None:
        if event.task_id in self.board.redos:
            self.merging = event.task_id
        else:
            self.reviewing = False
        self.board.claim(task := self.board.tasks[event.task_id], event.member_id)
        if event.candidate > len((attempt := task.history[-1]).candidates):
            attempt.candidates += (Candidate(event.candidate, event.member_id),)
            self.board.show_candidate(task, event.candidate)
        elif event.candidate:
            attempt.candidates[-1].member_id = event.member_id

    def _on_baseline_checked(self, event: ev.BaselineChecked) -> None:
        task = self.board.tasks[event.task_id]
        task.baseline = task.baseline or event.check

    def _on_tool_called(self, event: ev.ToolCalled) -> None:
        if event.task_id and self._does_work(event.member_id):
            use = ToolUse(event.call_id, event.tool, event.arguments)
            self.board.tasks[event.task_id].history[-1].tool_calls += (use,)

    def _on_tool_returned(self, event: ev.ToolReturned) -> None:
        if event.task_id and self._does_work(event.member_id):
            for use in reversed(self.board.tasks[event.task_id].history[-1].tool_calls):
                if use.call_id == event.call_id and use.succeeded is None:
                    use.succeeded, use.output = not event.is_error, event.output
                    break

    def _on_task_submitted(self, event: ev.TaskSubmitted) -> None:
        task = self.board.tasks[event.task_id]
        self.board.complete(task, event.result)
        attempt = task.history[-1]
        drawn = attempt.candidates[-1] if attempt.candidates and attempt.redo is None else None
        if drawn:
            drawn.result, drawn.tool_calls = event.result, attempt.tool_calls
        # Any candidate may be chosen, and the first has read the least.
        if self.guidance and task.id in self.calls and not (drawn and drawn.number > 1):
            self._worked_with[task.id] = self.calls[task.id].guidance_read
        if self.budget_left is not None:
            self.work_cost.add((drawn or attempt).usage)
            # The reviewer reads what the tools returned too.
            evidence = sum(len(use.arguments) + len(use.output or "") for use in attempt.tool_calls)
            size = len(event.result) + min(evidence, _MOST_EVIDENCE_CHARS)
            self.longest_result = max(self.longest_result, size)

    def _on_task_failed(self, event: ev.TaskFailed) -> None:
        task = self.board.tasks[event.task_id]
        task.history[-1].notes, task.history[-1].refused = event.notes, event.refused
        (self.board.block if event.blocked else self.board.fail)(task, event.error)
        self._leave_merge_queue(task.id)

    # Candidates

    def _on_candidate_checked(self, event: ev.CandidateChecked) -> None:
        task = self.board.tasks[event.task_id]
        candidate = task.history[-1].candidates[event.candidate - 1]
        candidate.checks, candidate.diff = event.checks, event.diff
        candidate.likeness, candidate.blob = event.likeness, self.saved_work.get(task.id)
        candidate.error = None if event.likeness else feedback_of(event.checks)
        self.board.show_candidate(task, event.candidate)
        self.undecided[task.id] = None

    def _on_candidate_dropped(self, event: ev.CandidateDropped) -> None:
        self.board.drop_candidate(self.board.tasks[event.task_id], event.reason)
        self.waiting[Purpose.REVIEW].discard(event.task_id)
        self.review_failures.pop(event.task_id, None)
        self.undecided[event.task_id] = None

    def _on_blind_tests_written(self, event: ev.BlindTestsWritten) -> None:
        self.board.tasks[event.task_id].history[-1].blind_tests += (event.reply,)

    def _on_candidates_compared(self, event: ev.CandidatesCompared) -> None:
        task = self.board.tasks[event.task_id]
        del self.undecided[task.id]
        if event.outcome == "draw":
            self.board.draw(task, event.candidate)
        elif event.outcome == "test":
            self._enqueue(task.id, Purpose.BLIND_TESTS)
        else:
            attempt = task.history[-1]
            attempt.agreed, attempt.comparison = event.outcome == "agreed", event.summary
            # An earlier one is checked again, with its files put back.
            passed = ev.ChecksPassed if attempt.candidate == event.candidate else ev.TaskSubmitted
            self.board.show_candidate(task, event.candidate)
            self._advance(task, _STAGES_AFTER[passed])

    # Checks and review

    def _on_checks_started(self, event: ev.ChecksStarted) -> None:
        self._unchecked.discard(event.task_id)

    def _on_checks_passed(self, event: ev.ChecksPassed) -> None:
        attempt = self.board.tasks[event.task_id].history[-1]
        attempt.checks, attempt.diff = event.checks, event.diff

    def _on_review_started(self, event: ev.ReviewStarted) -> None:
        self.reviewing |= event.task_id not in self.board.redos

    def _on_review_failed(self, event: ev.ReviewFailed) -> None:
        task = self.board.tasks[event.task_id]
        self.reviews_repeated[task.id] += 1
        failures = self.review_failures.setdefault(task.id, [])
        failures.append(event)
        if len(failures) == TRIES:
            task.error = f"no verdict in {TRIES} reviews: {event.reason}"
            self._leave_merge_queue(task.id)
        self._enqueue(task.id, Purpose.REVIEW)

    def _on_review_outdated(self, event: ev.ReviewOutdated) -> None:
        self.reviews_repeated[event.task_id] += 1
        self._enqueue(event.task_id, Purpose.REVIEW)

    def _on_task_approved(self, event: ev.TaskApproved) -> None:
        # With no reviewer, the scheduler has warned of what the worker missed.
        if self.unread_guidance and event.member_id is None:
            self._note_read(event.task_id, len(self.guidance))
        self._judge(event, Verdict(True, event.feedback))

    def _on_task_rejected(self, event: ev.TaskRejected) -> None:
        task = self._judge(event, Verdict(False, event.feedback))
        self.undecided.pop(task.id, None)
        if event.checks:
            task.history[-1].checks, task.history[-1].diff = event.checks, event.diff
        self.board.reject(task)
        self._leave_merge_queue(task.id)

    def _judge(self, event: ev.TaskEvent, verdict: Verdict) -> TeamTask:
        task = self.board.tasks[event.task_id]
        if self.budget_left is not None and event.member_id:
            self.review_cost.add(task.history[-1].review_usage)
        # With no reviewer, the verdict comes with no call.
        self.waiting[Purpose.REVIEW].discard(task.id)
        self.review_failures.pop(task.id, None)
        self.board.note_verdict(task, verdict, event.member_id)
        return task

    # Landing

    def _on_landing_started(self, event: ev.LandingStarted) -> None:
        self.merging = event.task_id

    def _on_task_landed(self, event: ev.TaskLanded) -> None:
        task = self.board.tasks[event.task_id]
        task.branch, task.commit = self.started.verification.branch, event.commit
        self.landed.append(task.id)
        self.changed_files.update(event.files)

    def _on_task_bounced(self, event: ev.TaskBounced) -> None:
        task = self.board.tasks[event.task_id]
        self.board.redo(task, event.reason)
        self._first_authors.setdefault(task.id, set()).add(task.history[-1].member_id)
        # Should the redo fail with an error, this is what the next attempt has to fix.
        task.feedback = event.reason

    def _on_work_kept(self, event: ev.WorkKept) -> None:
        self.board.tasks[event.task_id].branch = event.branch

    def _on_work_saved(self, event: ev.WorkSaved) -> None:
        self.saved_work[event.task_id] = event.blob

    def _leave_merge_queue(self, task_id: str) -> None:
        if self.merging == task_id:
            self.merging = None

    # The output and the final checks, which do not cover a task that was posted meanwhile

    def _on_output_written(self, event: ev.OutputWritten) -> None:
        # In a migrated run, the lead may have written it in a call of no task.
        if None in self.calls:
            self.plan_replies += 1
            self.plan_failures = []
        self.written_output = event.output if self.board.all_done else None

    def _on_final_checks_ended(self, event: ev.FinalChecksEnded) -> None:
        self.final_checks = event.checks if self.board.all_done else None

    # Spending

    def _on_usage(self, event: ev.UsageReported) -> None:
        self.usage[event.member_id] = self.usage.get(event.member_id, NO_USAGE) + event.usage
        if event.forfeited:
            self.forfeited += event.forfeited
        if event.task_id is not None:
            attempt = self.board.tasks[event.task_id].history[-1]
            if self._does_work(event.member_id):
                attempt.usage += event.usage
                if attempt.candidates and attempt.result is None:
                    attempt.candidates[-1].usage += event.usage
            else:
                attempt.review_usage += event.usage

    def _on_budget_left(self, event: ev.BudgetLeft) -> None:
        self.budget_left = Amount.up_to(event.tokens, event.cost_usd, event.calls)

    # The run's life

    def _on_run_resumed(self, event: ev.RunResumed) -> None:
        self.running_seconds = event.running_seconds
        self._set_members(event.members)
        if event.revision:
            self._revise(event.revision)
        self.budget, self.out_of_budget, self.ended = event.budget, False, None
        if self.budget_left is not None:
            self.budget_left = UNLIMITED
        if self.stopping and self.stopping.reason != "plan_refused":
            self.stopping = None
        # The lead and the reviewers get their tries afresh.
        self.plan_failures = []
        if (output := self.board.output_task) and output.error and self.is_exhausted(output):
            self.board.output_task = None
        again = dict.fromkeys(self.review_failures, Purpose.REVIEW) | self._unaffordable
        self.review_failures, self._unaffordable = {}, {}
        for task_id, purpose in again.items():
            self.board.tasks[task_id].error = None
            if task_id not in self.parked:
                self._enqueue(task_id, purpose)
        for key in [key for key, call in self.parked.items() if self._restarts_for_free(call)]:
            self._unpark(key)

    def _revise(self, revision: Revision) -> None:
        """Have what is not yet done meet the new checks, and wait for no member that is gone."""
        was, now, tasks = self.started.verification, revision.verification, self.board.tasks
        self.started = replace(
            self.started,
            verification=now,
            output_schema=revision.output_schema,
            account=revision.account,
            workspace=revision.workspace,
        )
        if now.final_checks != was.final_checks:
            self.final_checks = None
        if not set(now.checks) <= set(was.checks):
            self._unchecked = {id_ for id_ in tasks if tasks[id_].status is TaskStatus.IN_REVIEW}
        self._resumers = {id_: m for id_, m in self._resumers.items() if m in self._pool_of}
        for task_id in list(self.board.ready.tickets):
            self.board.offer(tasks[task_id])
        for purpose in (Purpose.BLIND_TESTS, Purpose.REVIEW):
            for task_id in list(self.waiting[purpose].tickets):
                self._enqueue(task_id, purpose)
        approved, self.held = [*self.waiting[Purpose.LAND].tickets, *self.held], {}
        for task_id in approved:
            self.waiting[Purpose.LAND].discard(task_id)
            self._enqueue(task_id, Purpose.LAND)

    def _on_run_stopping(self, event: ev.RunStopping) -> None:
        self.stopping = event

    def _on_run_ended(self, event: ev.RunEnded) -> None:
        self.ended = event
        if not self.can_resume:
            self.open_follow_up, self.unread_guidance = None, set()

    def _set_members(self, members: tuple[MemberInfo, ...]) -> None:
        self.members = members
        self.usage = {member.id: NO_USAGE for member in members} | self.usage
        by_role = {role: Pool(m for m in members if m.role is role) for role in TeamRole}
        self.leads, self.workers = by_role[TeamRole.LEAD], by_role[TeamRole.WORKER]
        self.reviewers = by_role[TeamRole.REVIEWER]
        self.lead = next(iter(self.leads.members.values()), None)
        self._pool_of = {member.id: by_role[member.role] for member in members}
        # The engine checks as many results at once as the workers can give.
        engine = replace(ENGINE_MEMBER, concurrency=self.workers.capacity)
        self.pools = {s.purpose: by_role[s.role] if s.role else Pool([engine]) for s in STAGES}
        workers = self.workers.members.values()
        self.has_files = self.started.verification.isolated or any(
            not _FILE_TOOLS.isdisjoint(worker.tools) for worker in workers
        )
        # Nothing says which tasks need writing, so one that names no worker goes to one who can.
        writers = tuple(worker.id for worker in workers if worker.writes)
        self._writers = writers if self.has_files and 0 < len(writers) < len(workers) else None

    # Who may take a task

    def _workers_for(self, task: TeamTask) -> Takers:
        candidate = self.board.drawing.get(task.id)
        spent = task.blocked or (task.attempts >= self.config.max_rounds and not candidate)
        if spent or task.assignee in self.leads.members:
            return ()
        if task.assignee is not None:
            return (task.assignee,)
        if candidate:
            return self._workers_to_draw(task.history[-1].candidates, candidate)
        interrupted = self.board.interrupted_attempts.get(task.id)
        if not (last := interrupted or (task.history[-1] if task.history else None)):
            return self._writers
        # Only the last worker has an interrupted call's steps, or the files in a folder of its own.
        worker = self.workers.members.get(last.member_id)
        if worker and (interrupted or worker.own_workspace):
            return (worker.id,)
        return self._workers_to_retry(task.history, after_error=last.error is not None)

    def _workers_to_draw(self, drawn: Sequence[Candidate], number: int) -> Takers:
        """Take turns, since two workers share fewer mistakes than one does with itself."""
        if number == len(drawn) and drawn[-1].member_id in self.workers.members:
            return (drawn[-1].member_id,)
        able = self._writers or tuple(self.workers.members)
        turns = Counter(each.member_id for each in drawn)
        least = min(turns[id_] for id_ in able)
        return tuple(id_ for id_ in able if turns[id_] == least)

    def _workers_to_retry(self, history: list[Attempt], *, after_error: bool) -> Takers:
        """Prefer workers that have met no error on the task, then those with an untried tool."""
        workers = self.workers.members
        able = self._writers or tuple(workers)
        if after_error:
            failed = {attempt.member_id for attempt in history if attempt.error is not None}
            able = tuple(id_ for id_ in able if id_ not in failed) or able
        tried = (workers[each.member_id] for each in history if each.member_id in workers)
        tools = {tool for worker in tried for tool in worker.tools}
        able = tuple(id_ for id_ in able if not tools.issuperset(workers[id_].tools)) or able
        return able if len(able) < len(workers) else None

    def redoers_for(self, task_id: str) -> Takers:
        if member_id := self._resumers.get(task_id):
            return (member_id,)
        return _assignee_of(self.board.tasks[task_id]) or self._writers

    def reviewers_for(self, task_id: str) -> Takers:
        if member_id := self._resumers.get(task_id):
            return (member_id,)
        if not (failures := self.review_failures.get(task_id)):
            return None
        others = self.reviewers.other_than(failure.member_id for failure in failures)
        return others if len(failures) < TRIES else ()

    def _does_work(self, member_id: str) -> bool:
        return member_id in self.workers.members or member_id in self.leads.members

    # Where the run stands

    @property
    def plan_rules(self) -> PlanRules:
        max_tasks = self.config.max_tasks + self.board.replaced + self._earlier_tasks
        return PlanRules(self.board.work, self.workers.members, max_tasks)

    @property
    def spent(self) -> tuple[Usage, ...]:
        """All that counts against the budget: each member's usage, and what was forfeited."""
        return (*self.usage.values(), self.forfeited)

    @property
    def has_work_waiting(self) -> bool:
        judging = self.waiting[Purpose.BLIND_TESTS] or self.waiting[Purpose.REVIEW]
        return bool(self.board.ready or self.board.waiting_redos() or judging)

    @property
    def has_open_work(self) -> bool:
        """Whether a worker or a reviewer is still to be called on one of the workers' tasks."""
        stages = [Purpose.WORK]
        if self.reviewers.members:
            stages += [Purpose.BLIND_TESTS, Purpose.CHECK, Purpose.REVIEW]
        ids = [id_ for stage in stages for id_ in self.waiting[stage].tickets]
        ids += [id_ for id_, call in self.parked.items() if id_ and call.purpose in stages]
        return any(id_ not in self.board.output_tasks for id_ in ids)

    def guidance_in_prompt(self, call_id: str | None, member_id: str) -> int:
        """Count the guidance in a call's prompt. A resumed session keeps its first prompt."""
        steps = self.steps.get(call_id)
        resumes = steps and steps[0].member_id == member_id
        return self._prompted_with.get(call_id, 0) if resumes else len(self.guidance)

    def guidance_for(
        self, task_id: str | None, start: int = 0, end: int | None = None
    ) -> list[ev.GuidanceGiven]:
        """Return what a task's call, or the lead's, is to read of this part of `guidance`."""
        given = [each for each in self.guidance[start:end] if self._is_for(each.for_task, task_id)]
        if not given:
            return given
        task, call = self.board.tasks.get(task_id or ""), self.calls.get(task_id)
        # A reviewer must not take its orders from those whose work it judges.
        authors = set()
        if task and task.status is TaskStatus.IN_REVIEW:
            authors = {*self._first_authors.get(task.id, ()), *(a.member_id for a in task.history)}
            authors.update(each.member_id for each in task.history[-1].candidates)
        return [
            each
            for each in given
            if each.member_id is None
            or not (
                each.member_id in authors
                or (authors and each.task_id == task_id)
                or (call and each.call == call.began.call)
            )
        ]

    def missed_guidance(self, task_id: str) -> list[ev.GuidanceGiven]:
        """Return what the user said that the task's call, or else its last work, has not read."""
        call = self.calls.get(task_id)
        read = call.guidance_read if call else self._worked_with.get(task_id, 0)
        return [each for each in self.guidance_for(task_id, read) if each.member_id is None]

    def answers_for(self, task_id: str | None) -> list[AskedQuestion]:
        """Return the free questions whose answers bear on a task, or on the lead's work."""
        if not (answers := self._text_answers):
            return []
        if task_id is None or task_id in self.board.output_tasks:
            return [asked for each in answers.values() for asked in each]
        ids = (None, *sorted(self.board.replaces.get(task_id, ())), task_id)
        return [asked for id_ in ids for asked in answers.get(id_, ())]

    def _is_for(self, for_task: str | None, reader: str | None) -> bool:
        """The lead reads everything, and a task also what was said to those that it replaces."""
        if for_task in (None, reader) or reader is None or reader in self.board.output_tasks:
            return True
        return for_task in self.board.replaces.get(reader, ())

    @property
    def is_idle(self) -> bool:
        """Whether there are calls, and each waits for the inbox. The run's clock is stopped."""
        return self._unattended == len(self.calls) and bool(self.calls or self.parked)

    @property
    def is_cancelled(self) -> bool:
        """Whether somebody has stopped the run on purpose, and nobody has resumed it since."""
        stop = self.stopping
        return stop is not None and stop.reason == "cancelled" and not stop.interrupted

    @property
    def is_over(self) -> bool:
        """Whether the run has ended, and neither for an answer nor by its host's stop."""
        ended = self.ended
        return ended is not None and ended.stop_reason != "waiting" and not ended.interrupted

    def open_questions(self) -> list[Question]:
        if self.is_cancelled or not self.can_resume:
            return []
        abandoned = {id_ for call in self.calls.values() for id_ in call.abandoned}
        return [
            each.question
            for id_, each in self.questions.items()
            if each.answer is None and each.awaited and id_ not in abandoned
        ]

    def exhausted(self) -> list[TeamTask]:
        """Return the workers' tasks that are blocked or out of attempts, and are not replaced."""
        return [task for task in self.board.work.values() if self.is_exhausted(task)]

    def is_exhausted(self, task: TeamTask) -> bool:
        if task.status is not TaskStatus.REJECTED or task.replaced_by:
            return False
        if task.id not in self.board.output_tasks:
            return task.blocked or task.attempts >= self.config.max_rounds
        # As with a plan, a lead's replies that cannot be used at all have tries of their own.
        unusable = sum(attempt.error is not None for attempt in task.history)
        return unusable >= TRIES or task.attempts - unusable >= self.config.max_rounds

    @property
    def lacks_output(self) -> bool:
        wanted = self.config.synthesize or self.started.output_schema is not None
        return wanted and self.written_output is None

    @property
    def output_is_due(self) -> bool:
        """Whether all that is missing is the lead's output, and it has an attempt to make."""
        if not (self.board.all_done and self.lacks_output):
            return False
        task = self.board.output_task
        return task is None or (task.status in MOVES["claim"][0] and not self.is_exhausted(task))

    @property
    def lacks_final_checks(self) -> bool:
        return bool(self.started.verification.final_checks) and self.final_checks is None

    @property
    def failed_checks(self) -> list[CheckResult]:
        return [result for result in self.final_checks or () if not result.passed]

    @property
    def finished(self) -> bool:
        """Whether all that the run was to do is done and has passed."""
        if self.unplanned or not (self.planned and self.board.all_done):
            return False
        return not (self.lacks_output or self.lacks_final_checks or self.failed_checks)

    @property
    def assurance(self) -> Assurance:
        """The weakest grade of all that is done, unless final checks have passed the whole."""
        if self.finished and vouching(self.final_checks or ()):
            return "checked"
        grades = [task.assurance for task in self.done_tasks()]
        if self.written_output is not None:
            # In a migrated run the lead wrote it in no task, and nobody judged it.
            output = self.board.output_task
            grades.append(output.assurance if output else "unverified")
        return weakest(grades)

    @property
    def may_replan(self) -> bool:
        """Whether something has failed for good, and the lead may still be asked about it."""
        if self._given_up or self.replans >= self.config.max_replans:
            return False
        return bool(self.failed_checks or self.exhausted())

    @property
    def can_resume(self) -> bool:
        """Whether resuming could change anything."""
        return self.ended is None or self.ended.stop_reason in RESUMABLE

    def tasks(self) -> list[TeamTask]:
        """Return the tasks that a result lists. The lead's is among them only until it is done."""
        output = self.board.output_task
        unwritten = [output] if output and output.status is not TaskStatus.DONE else []
        return [*self.board.work.values(), *unwritten]

    def done_tasks(self) -> list[TeamTask]:
        return [task for task in self.board.work.values() if task.status is TaskStatus.DONE]

    def output(self) -> str:
        """Return the run's output: what the lead wrote, or else the done results."""
        return self.written_output or "\n\n".join(task.result or "" for task in self.board.parts())


_HANDLERS: dict[str, Callable[[RunState, Any], None]] = {
    name.removeprefix("_on_"): method
    for name, method in vars(RunState).items()
    if name.startswith("_on_")
}
