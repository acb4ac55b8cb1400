"""A run's progress in words: a plain line for each step."""

from teamrunner.cli.output import both_ends, counted, in_flags, one_line
from teamrunner.core import events as ev
from teamrunner.core.stages import Purpose
from teamrunner.core.state import RunState
from teamrunner.core.tasks import PlannedTask, feedback_of
from teamrunner.core.text import quote
from teamrunner.core.timeline import Timeline

_MAX_LINE_CHARS = 300


def lines_for(event: ev.Event, timeline: Timeline) -> list[str]:
    """Return the log lines, mostly one or none, for an event that the timeline has applied."""
    state = timeline.state
    match event:
        case ev.Planned():
            verb = "replanned" if state.replans else "planned"
            return [f"{verb} {counted(len(event.tasks), 'task')}", *map(_planned, event.tasks)]
        case ev.TaskStarted() if event.task_id in state.board.output_tasks:
            again = f" (attempt {event.attempt})" if event.attempt > 1 else ""
            return [f"{event.member_id}: writing the output{again}"]
        case ev.FinalChecksStarted():
            return [f"final checks: {_short(check_names(state, None))}"]
        case ev.FinalChecksEnded():
            failed = [check.name for check in event.checks if not check.passed]
            return [f"final check failed: {_short(failed[0])}" if failed else "final checks passed"]
    step = _step(event, state)
    return [f"{_label(event.task_id or event.member_id or '')}: {step}"] if step else []


def inbox_line(event: ev.QuestionAnswered | ev.GuidanceGiven | ev.FollowedUp) -> str:
    title, text = said(event)
    return f"{title}: {_short(text)}" if text else title


def said(event: ev.QuestionAnswered | ev.GuidanceGiven | ev.FollowedUp) -> tuple[str, str]:
    """Return what a run was told, as a title and the words themselves."""
    if isinstance(event, ev.FollowedUp):
        return "follow-up", event.message
    if isinstance(event, ev.GuidanceGiven):
        kind = f"note from {event.member_id}" if event.member_id else "guidance"
        return f"{kind} for {event.for_task or 'all'}", event.text
    about = f"question {event.question_id}{f' of {event.task_id}' if event.task_id else ''}"
    if isinstance(event.answer, str):
        return f"{about} was answered", event.answer
    return (
        f"{about} was {'approved' if event.answer.approved else 'refused'}",
        event.answer.feedback,
    )


def check_names(state: RunState, task_id: str | None) -> str:
    """List a task's checks, or for `None` the final checks."""
    verification = state.started.verification
    if task_id is None:
        return ", ".join(verification.final_checks)
    return ", ".join(filter(None, [*verification.checks, state.board.tasks[task_id].check]))


def _label(id_: str) -> str:
    """Quote an id such as "to approve", whose line could pass for a command to type."""
    return id_ if len(id_.split()) == 1 else quote(id_)


def _planned(task: PlannedTask) -> str:
    replaces = f" (replaces {', '.join(task.replaces)})" if task.replaces else ""
    tests = " (may change tests)" if task.changes_tests else ""
    return f"{_label(task.id)}{replaces}{tests}: {_short(task.description)}"


def _step(event: ev.Event, state: RunState) -> str | None:
    match event:
        case ev.LeadAsked():
            again = f" (try {event.attempt})" if event.attempt > 1 else ""
            replans = state.planned and not state.unplanned
            return ("replanning" if replans else "planning") + again
        case ev.LeadFailed():
            return f"failed: {_short(in_flags(event.reason))}"
        case ev.TaskPosted() if event.member_id != ev.ENGINE:
            return _short(event.task.description)
        case ev.TaskStarted() if event.task_id in state.board.redos:
            return f"redo started by {event.member_id}"
        case ev.TaskStarted():
            candidate = f", candidate {event.candidate}" if event.candidate else ""
            return f"started by {event.member_id} (attempt {event.attempt}{candidate})"
        case ev.BlindTestsAsked():
            return f"{event.member_id} writes blind tests"
        case ev.BlindTestsWritten(error=str(error)):
            return f"no blind tests: {_short(in_flags(error))}"
        case ev.CandidateChecked(likeness=None):
            return f"candidate {event.candidate} is out: {_short(feedback_of(event.checks))}"
        case ev.CandidateDropped():
            return f"candidate {event.candidate} is out: {_short(in_flags(event.reason))}"
        case ev.CandidatesCompared(outcome="agreed" | "chosen"):
            return f"{_short(in_flags(event.summary))}; candidate {event.candidate} goes on"
        case ev.ToolCalled():
            return f"{event.member_id} calls {event.tool} {_short(event.arguments)}"
        case ev.ToolReturned(is_error=True):
            return f"{event.tool} failed: {_short(event.output)}"
        case ev.TaskSubmitted() if event.task_id not in state.waiting[Purpose.CHECK]:
            return "in review"
        case ev.ChecksStarted() if checks := check_names(state, event.task_id):
            return f"checking: {_short(checks)}"
        case ev.ChecksPassed():
            return "checks passed, in review" if event.checks else "in review"
        case ev.BaselineChecked(check=check):
            how = "passes already, and so shows nothing" if check.passed else "fails, as it should"
            return f"before the work, the lead's check {how}"
        case ev.TaskFailed(blocked=True):
            return f"blocked: {_short(event.error)}"
        case ev.TaskFailed():
            return f"failed: {_short(in_flags(event.error))}"
        case ev.ReviewFailed():
            return f"no verdict: {_short(in_flags(event.reason))}"
        case ev.ReviewOutdated():
            return "in review again, with the new guidance"
        case ev.TaskApproved():
            return "approved" if state.started.verification.isolated else _done(event, state)
        case ev.LandingStarted():
            return "landing"
        case ev.TaskLanded() if event.files and not state.started.verification.branch:
            return f"{_done(event, state)}, and changed {_short(', '.join(event.files))}"
        case ev.TaskLanded():
            how = f"landed as {event.commit[:12]}" if event.commit else "with no change"
            return f"{_done(event, state)}, {how}"
        case ev.TaskBounced():
            return f"could not land, and gets a redo: {_short(event.reason)}"
        case ev.TaskRejected():
            return f"rejected: {both_ends(event.feedback, _MAX_LINE_CHARS)}"
    return None


def _done(event: ev.TaskEvent, state: RunState) -> str:
    return f"done ({state.board.tasks[event.task_id].assurance})"


def _short(text: str) -> str:
    return one_line(text, _MAX_LINE_CHARS)
