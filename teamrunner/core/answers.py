"""What the end of a call means, as an event."""

from pydantic import BaseModel

from teamrunner.core import events as ev
from teamrunner.core.commands import Ask, Purpose
from teamrunner.core.errors import PlanError
from teamrunner.core.limits import MAX_REPLY_CHARS
from teamrunner.core.outputs import read_output
from teamrunner.core.plans import read_plan
from teamrunner.core.prompts import LAST_REPLY_CHARS
from teamrunner.core.replies import UnusableReply, check_size, without_reasoning
from teamrunner.core.state import RunState
from teamrunner.core.text import clean, cut
from teamrunner.core.verdicts import read_verdict


def answered(
    ask: Ask, reply: object, state: RunState, output_type: type[BaseModel] | None
) -> ev.Event:
    """Read whatever an executor returned."""
    if not isinstance(reply, str):
        return failed(ask, f"the executor must return text, not {type(reply).__name__}")
    member_id, task = ask.seat.id, ask.task
    try:
        check_size(reply, MAX_REPLY_CHARS)
        if not reply or reply.isspace():
            raise UnusableReply("the reply was empty")
        reply = clean(reply)
        if task is None:
            if ask.purpose is Purpose.PLAN:
                return ev.Planned(read_plan(reply, state.plan_rules), member_id=member_id)
            text = read_output(reply, output_type)[0] if output_type else _prose(reply)
            return ev.OutputWritten(text, member_id=member_id)
        if ask.purpose is Purpose.WORK:
            _prose(reply)
            return ev.TaskSubmitted(reply, task_id=task.id, member_id=member_id)
        verdict = read_verdict(reply, task.result or "")
    except (UnusableReply, PlanError) as error:
        return failed(ask, str(error), reply)
    judged = ev.TaskApproved if verdict.approved else ev.TaskRejected
    return judged(verdict.feedback, task_id=task.id, member_id=member_id)


def failed(ask: Ask, reason: str, reply: str | None = None) -> ev.Event:
    """Record a call that gave nothing of use."""
    if ask.task is None:
        shown = None if reply is None else clean(cut(reply, LAST_REPLY_CHARS))
        return ev.LeadFailed(reason, shown, member_id=ask.seat.id)
    failure = ev.TaskFailed if ask.purpose is Purpose.WORK else ev.ReviewFailed
    return failure(reason, task_id=ask.task.id, member_id=ask.seat.id)


def _prose(reply: str) -> str:
    if not (text := without_reasoning(reply)):
        raise UnusableReply("the reply held nothing but reasoning")
    return text
