"""What the end of a call means, as an event."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from pydantic import BaseModel

from teamrunner.core import events as ev
from teamrunner.core.commands import (
    Answered,
    Ask,
    Bounced,
    Checked,
    Cut,
    Ending,
    Failed,
    Landed,
    PlanJudged,
    Purpose,
)
from teamrunner.core.errors import PlanError
from teamrunner.core.evidence import feedback_of
from teamrunner.core.limits import MAX_REPLY_CHARS
from teamrunner.core.outputs import read_output
from teamrunner.core.plans import read_plan
from teamrunner.core.prompts import LAST_REPLY_CHARS
from teamrunner.core.replans import fit_in
from teamrunner.core.replies import UnusableReply, check_size, without_reasoning
from teamrunner.core.state import RunState
from teamrunner.core.tasks import PlannedTask, TeamTask
from teamrunner.core.text import clean, cut, quote
from teamrunner.core.verdicts import read_verdict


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
            return failed(ask, signal.error)
        case Cut():
            return ev.CallCut(signal.out_of_budget, task_id=task_id or None, member_id=ask.seat.id)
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


def failed(ask: Ask, reason: str, reply: str | None = None) -> ev.Event:
    """Record a member's call that gave nothing of use."""
    if ask.task is None:
        shown = None if reply is None else clean(cut(reply, LAST_REPLY_CHARS))
        return ev.LeadFailed(reason, shown, member_id=ask.seat.id)
    failure = ev.TaskFailed if ask.purpose is Purpose.WORK else ev.ReviewFailed
    return failure(reason, task_id=ask.task.id, member_id=ask.seat.id)


def checks_in(reply: object, state: RunState) -> set[str]:
    """Return the commands in a lead's plan, for a driver to try before the plan is judged."""
    try:
        tasks = _tasks(reply, state)[0] if isinstance(reply, str) else ()
    except PlanError:
        return set()
    return {task.check for task in tasks if task.check}


def _answered(ask: Ask, reply: object, state: RunState, reader: Reader) -> ev.Event:
    if not isinstance(reply, str):
        return failed(ask, f"the executor must return text, not {type(reply).__name__}")
    member_id, task = ask.seat.id, ask.task
    try:
        check_size(reply, MAX_REPLY_CHARS)
        if not reply or reply.isspace():
            raise UnusableReply("the reply was empty")
        reply = clean(reply)
        if task is None:
            if ask.purpose is Purpose.OUTPUT:
                return ev.OutputWritten(_output(reply, reader), member_id=member_id)
            tasks = _plan(reply, state, reader)
            asks_first = state.started.verification.approves_plans and tasks
            return (ev.PlanProposed if asks_first else ev.Planned)(tasks, member_id=member_id)
        if ask.purpose is Purpose.WORK:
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
        fit_in(tasks, state.board.tasks, exhausted)
    return tasks


def _output(reply: str, reader: Reader) -> str:
    return read_output(reply, reader.output_type)[0] if reader.output_type else _prose(reply)


def _prose(reply: str) -> str:
    if not (text := without_reasoning(reply)):
        raise UnusableReply("the reply held nothing but reasoning")
    return text
