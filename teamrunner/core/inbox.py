"""The messages that a run takes from outside: answers, guidance, and the word to stop.

A message is the event that it becomes. Its sender holds it to the run's state, to get a clear
error, and the scheduler does so again, since the run may have moved on meanwhile.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from teamrunner.core.errors import InboxError, TeamConfigError, listed, unknown
from teamrunner.core.events import GuidanceGiven, Notice, QuestionAnswered, RunStopping
from teamrunner.core.limits import (
    MAX_ANSWER_CHARS,
    MAX_FOLLOW_UPS,
    MAX_GUIDANCE,
    MAX_GUIDANCE_CHARS,
    checked_id,
    checked_text,
)
from teamrunner.core.stages import Purpose
from teamrunner.core.state import RunState
from teamrunner.core.tasks import TaskStatus, TeamTask, Verdict
from teamrunner.core.text import quote

Message = QuestionAnswered | GuidanceGiven | RunStopping
_text = partial(checked_text, error=InboxError)


def answer_message(question_id: object, value: object) -> QuestionAnswered:
    id_ = checked_id("question_id", question_id, InboxError)
    if isinstance(value, Verdict):
        said = value.feedback.strip() and _text("the feedback", value.feedback, MAX_ANSWER_CHARS)
        return QuestionAnswered(id_, Verdict(value.approved, said))
    if not isinstance(value, str):
        raise InboxError(f"an answer must be text or a Verdict, not {type(value).__name__}")
    return QuestionAnswered(id_, _text("the answer", value, MAX_ANSWER_CHARS))


def guidance_message(text: object, task_id: object) -> GuidanceGiven:
    for_task = None if task_id is None else checked_id("task_id", task_id, InboxError)
    return GuidanceGiven(_text("the guidance", text, MAX_GUIDANCE_CHARS), for_task)


def cancel_message() -> RunStopping:
    return RunStopping("cancelled", None)


def without_secrets(message: Message, mask: Callable[[str], str]) -> Message:
    if isinstance(message, GuidanceGiven):
        return replace(message, text=mask(message.text))
    if not isinstance(message, QuestionAnswered):
        return message
    if isinstance(said := message.answer, Verdict):
        return replace(message, answer=Verdict(said.approved, mask(said.feedback)))
    return replace(message, answer=mask(said))


def held_a_secret() -> Notice:
    return Notice(
        "an answer or guidance held a secret of the run, which nobody gets to read; "
        "have the code take it from its file or its variable"
    )


def check_message(state: RunState, message: Message) -> None:
    """Raise `InboxError` unless the run, as it is now, can take the message."""
    if isinstance(message, QuestionAnswered):
        _check_answer(state, message)
    elif isinstance(message, GuidanceGiven):
        _check_guidance(state, message)


def check_before_sending(state: RunState, message: Message) -> None:
    """Also refuse to answer a cancelled run. An answer that only races the cancel is kept."""
    if isinstance(message, QuestionAnswered) and state.is_cancelled:
        raise InboxError("the run was cancelled, and takes no answer until it asks again")
    check_message(state, message)


def takes(state: RunState, message: Message) -> bool:
    """Say whether a message that was posted earlier still has an effect."""
    if isinstance(message, RunStopping):
        return not (state.is_over or state.is_cancelled)
    try:
        check_message(state, message)
    except InboxError:
        return False
    return True


def apply_unread(state: RunState, unread: Iterable[Message]) -> None:
    """Make a stored run's state fit to check the next message against, but not to resume."""
    for message in unread:
        if takes(state, message):
            state.apply(message)


def check_follow_up(state: RunState, message: str) -> None:
    """Raise `TeamConfigError` if the run cannot be resumed with this message."""
    if message != state.open_follow_up and len(state.follow_ups) >= MAX_FOLLOW_UPS:
        raise TeamConfigError(
            f"the run has had {MAX_FOLLOW_UPS} follow-ups, which is the most; start a new run"
        )


def reached_nobody(guidance: GuidanceGiven) -> Notice:
    return Notice(
        f"the guidance {quote(guidance.text)} came too late, and nobody has read it; "
        "to have it followed, resume the run with it as a message"
    )


def unused_answer(question_id: str) -> Notice:
    return Notice(
        f"the answer to question {quote(question_id)} was not used, "
        "as whoever asked has gone on without it"
    )


def already_answered(question_id: str) -> InboxError:
    return InboxError(f"question {quote(question_id)} has been answered already")


def _check_answer(state: RunState, message: QuestionAnswered) -> None:
    id_ = message.question_id
    if id_ in state.answered:
        raise already_answered(id_)
    if id_ not in state.questions:
        # Never the nearest id, which would invite a yes to something else.
        ids = [question.id for question in state.open_questions()]
        known = f"the open ones are {listed(ids)}" if ids else "the run has none open"
        raise InboxError(f"no question {quote(id_)}; {known}")
    kind = state.questions[id_].question.kind
    if kind == "text" and not isinstance(message.answer, str):
        raise InboxError(f"question {quote(id_)} takes text, not a Verdict")
    if kind != "text" and not isinstance(message.answer, Verdict):
        raise InboxError(
            f"question {quote(id_)} asks for approval; "
            "answer with a Verdict, which has `approved` and `feedback`, and not with text"
        )


def _check_guidance(state: RunState, message: GuidanceGiven) -> None:
    by_member = message.member_id is not None
    if (task_id := message.for_task) is not None:
        if (task := state.board.tasks.get(task_id)) is None:
            raise InboxError(unknown("task", task_id, state.board.work))
        if why := _why_settled(state, task):
            more = "" if by_member else "; to ask for more, resume the run with a message"
            raise InboxError(f"task {quote(task_id)} {why}, so nobody would read this{more}")
    if not state.can_resume:
        how = "is done" if state.finished else "has ended"
        raise InboxError(f"the run {how}; to ask for more, resume it with a message")
    # Counted apart, so that members cannot use up the user's room.
    if sum((each.member_id is not None) == by_member for each in state.guidance) >= MAX_GUIDANCE:
        whose = "notes from its members" if by_member else "pieces of guidance"
        raise InboxError(f"the run has had {MAX_GUIDANCE} {whose}, which is the most")


def _why_settled(state: RunState, task: TeamTask) -> str | None:
    """Say why no more calls will be made for a task, or in its place."""
    if task.replaced_by:
        return f"is replaced by {listed(task.replaced_by)}"
    if task.status is TaskStatus.DONE:
        return "is done"
    call = state.calls.get(task.id) or state.parked.get(task.id)
    approved = task.id in state.waiting[Purpose.LAND] or task.id in state.held
    if approved or (call and call.purpose is Purpose.LAND):
        return "is approved"
    if state.is_exhausted(task) and not (state.may_replan or state.unplanned):
        return "has used up its attempts"
    return None
