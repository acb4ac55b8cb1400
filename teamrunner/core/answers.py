"""What the end of a call means, as an event."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from pydantic import BaseModel

from teamrunner.core import events as ev
from teamrunner.core.commands import (
    Answered,
    Bounced,
    CallRequest,
    Checked,
    Cut,
    Ending,
    Failed,
    Landed,
    PlanJudged,
    Purpose,
)
from teamrunner.core.errors import PlanError
from teamrunner.core.evidence import feedback_of, is_hollow
from teamrunner.core.limits import MAX_REPLY_CHARS
from teamrunner.core.outputs import read_output
from teamrunner.core.plans import read_plan
from teamrunner.core.prompts import LAST_REPLY_CHARS
from teamrunner.core.replans import fit_in, hand_down_changes_tests
from teamrunner.core.replies import UnusableReply, check_size, without_reasoning
from teamrunner.core.roster import TeamRole
from teamrunner.core.state import RunState
from teamrunner.core.tasks import CheckResult, PlannedTask, TeamTask
from teamrunner.core.text import clean, cut, quote
from teamrunner.core.verdicts import read_verdict

_HOLLOW = CheckResult(
    "the result",
    False,
    "the result holds nothing from the results that it stands for\n"
    "The user sees none of them, so give the answer itself, in their words.",
)


@dataclass(frozen=True, slots=True)
class Reader:
    """What reading a lead's replies takes that no event can hold. No part does any I/O.

    `may_run` says whether a worker's permissions let it run a command without asking, and
    `obstacle` why a command cannot start, if the driver has found that it cannot.
    """

    output_type: type[BaseModel] | None = None
    may_run: Callable[[str, str], bool] = lambda worker_id, command: False
    obstacle: Callable[[str], str | None] = lambda command: None


def event_of(signal: Ending, state: RunState, reader: Reader) -> ev.Event:
    ask = signal.ask
    if isinstance(signal, Answered):
        return _answered(ask, signal.reply, state, reader)
    task_id = ask.task.id if ask.task else ""
    match signal:
        case Failed():
            event = failed(ask, signal.error)
            if isinstance(event, ev.TaskFailed):
                event.notes, event.refused = signal.notes, signal.refused
            return event
        case Cut():
            return ev.CallCut(
                signal.out_of_budget, task_id=task_id or None, member_id=ask.member.id
            )
        case Checked(checks=checks, diff=diff):
            if ask.task is None:
                return ev.FinalChecksEnded(checks)
            if all(check.passed for check in checks):
                return ev.ChecksPassed(checks, diff, task_id=task_id)
            return ev.TaskRejected(feedback_of(checks), checks, diff, task_id=task_id)
        case Landed():
            return ev.TaskLanded(signal.commit, signal.files, task_id=task_id)
        case Bounced():
            # An attempt has one free redo.
            bounced = ev.TaskRejected if task_id in state.board.redos else ev.TaskBounced
            return bounced(signal.reason, task_id=task_id)
        case PlanJudged(verdict=verdict):
            if verdict.approved:
                return ev.Planned(state.course.proposal or ())
            return ev.PlanReturned(verdict.feedback)


def failed(ask: CallRequest, reason: str, reply: str | None = None) -> ev.Event:
    """Record a member's call that gave nothing of use."""
    shown = None if reply is None else clean(cut(reply, LAST_REPLY_CHARS))
    if ask.task is None:
        return ev.LeadFailed(reason, shown, member_id=ask.member.id)
    if ask.purpose is Purpose.REVIEW:
        return ev.ReviewFailed(reason, task_id=ask.task.id, member_id=ask.member.id)
    # JSON that does not fit is quicker to mend than to write anew.
    notes = shown if ask.output_schema and shown and not shown.isspace() else ""
    return ev.TaskFailed(reason, notes, task_id=ask.task.id, member_id=ask.member.id)


def unreviewed(state: RunState, task_id: str) -> ev.TaskApproved | ev.TaskRejected:
    """With no reviewer, accept a result unless it would put nothing in the place of paid work."""
    task = state.board.tasks[task_id]
    if task.combines:
        attempt, combined = task.history[-1], (state.board.tasks[id_] for id_ in task.depends_on)
        typed = task_id in state.board.outputs and state.started.output_schema is not None
        # A result may be short because the work went into files.
        excused = typed or attempt.diff
        results, asked = [each.result or "" for each in combined], state.started.goal
        if not excused and is_hollow(task.result or "", results, asked):
            checks = (*attempt.checks, _HOLLOW)
            return ev.TaskRejected(
                _HOLLOW.output, checks, attempt.diff, task_id=task_id, attempt_id=attempt.id
            )
    return ev.TaskApproved("", task_id=task_id, attempt_id=task.history[-1].id)


def checks_in(reply: object, state: RunState) -> set[str]:
    """Return the commands in a lead's plan, for a driver to try before the plan is judged."""
    try:
        tasks = _tasks(reply, state)[0] if isinstance(reply, str) else ()
    except PlanError:
        return set()
    return {task.check for task in tasks if task.check}


def _answered(ask: CallRequest, reply: object, state: RunState, reader: Reader) -> ev.Event:
    if not isinstance(reply, str):
        return failed(ask, f"the executor must return text, not {type(reply).__name__}")
    member_id, task = ask.member.id, ask.task
    try:
        check_size(reply, MAX_REPLY_CHARS)
        if not reply or reply.isspace():
            raise UnusableReply("the reply was empty")
        reply = clean(reply)
        if ask.purpose is Purpose.OUTPUT:
            return ev.OutputWritten(_output(reply, reader), member_id=member_id)
        if task is None:
            tasks = _plan(reply, state, reader)
            asks_first = state.started.verification.approves_plans and tasks
            return (ev.PlanProposed if asks_first else ev.Planned)(tasks, member_id=member_id)
        if ask.purpose is Purpose.WORK:
            if ask.member.role is TeamRole.LEAD:
                reply = _output(reply, reader)
            else:
                _prose(reply)
            return ev.TaskSubmitted(reply, task_id=task.id, member_id=member_id)
        verdict = read_verdict(reply, task.result or "")
    except (UnusableReply, PlanError) as error:
        return failed(ask, str(error), reply)
    judged = ev.TaskApproved if verdict.approved else ev.TaskRejected
    return judged(verdict.feedback, task_id=task.id, member_id=member_id)


def _tasks(reply: str, state: RunState) -> tuple[tuple[PlannedTask, ...], list[TeamTask]]:
    """Return a plan's tasks, and the failed tasks that they may replace."""
    rules = state.plan_rules
    exhausted = state.pipeline.exhausted() if state.course.planned else []
    room = (rules.max_tasks or 0) + len(exhausted)
    return read_plan(reply, replace(rules, max_tasks=room)), exhausted


def _plan(reply: str, state: RunState, reader: Reader) -> tuple[PlannedTask, ...]:
    tasks, exhausted = _tasks(reply, state)
    workers = state.pipeline.workers.seats
    for task in tasks:
        for worker_id in (task.assignee,) if task.assignee else workers:
            if task.check and not reader.may_run(worker_id, task.check):
                raise PlanError(
                    f"task {quote(task.id)}: {quote(worker_id)} is not allowed to run the check "
                    f'{quote(task.check)}; leave "check" out, or give a command that is allowed'
                )
        if task.check and (obstacle := reader.obstacle(task.check)):
            raise PlanError(f'task {quote(task.id)}: {obstacle}. Or leave "check" out')
    if exhausted or any(task.replaces for task in tasks) or state.board.replaced:
        fit_in(tasks, state.board.work, exhausted)
    if state.course.planned:
        hand_down_changes_tests(tasks, state.board.tasks)
    return tasks


def _output(reply: str, reader: Reader) -> str:
    return read_output(reply, reader.output_type)[0] if reader.output_type else _prose(reply)


def _prose(reply: str) -> str:
    if not (text := without_reasoning(reply)):
        raise UnusableReply("the reply held nothing but reasoning")
    return text
