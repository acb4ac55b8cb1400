"""A run as plain lines, for a pipe or a log file."""

from teamrunner.cli.progress import Progress
from teamrunner.cli.wording import counted, in_flags, one_line
from teamrunner.core import events as ev
from teamrunner.core.tasks import PlannedTask

_MAX_TEXT_CHARS = 300


def lines_for(event: ev.Event, progress: Progress) -> list[str]:
    """Return what an event, once applied, is worth in a log: for most, one line or none."""
    match event:
        case ev.Planned():
            verb = "replanned" if progress.state.course.replans else "planned"
            return [f"{verb} {counted(len(event.tasks), 'task')}", *map(_planned, event.tasks)]
        case ev.TaskStarted() if event.task_id in progress.state.board.outputs:
            again = f" (attempt {event.attempt})" if event.attempt > 1 else ""
            return [f"{event.member_id}: writing the output{again}"]
        case ev.FinalChecksStarted():
            return [f"final checks: {_short(progress.doing[None].tool)}"]
        case ev.FinalChecksEnded():
            failed = [check.name for check in event.checks if not check.passed]
            return [f"final check failed: {_short(failed[0])}" if failed else "final checks passed"]
    news = _news(event, progress)
    return [f"{event.task_id or event.member_id}: {news}"] if news else []


def _planned(task: PlannedTask) -> str:
    replaces = f" (replaces {', '.join(task.replaces)})" if task.replaces else ""
    tests = " (may change tests)" if task.changes_tests else ""
    return f"{task.id}{replaces}{tests}: {_short(task.description)}"


def _news(event: ev.Event, progress: Progress) -> str | None:
    state = progress.state
    match event:
        case ev.LeadAsked():
            again = f" (try {event.attempt})" if event.attempt > 1 else ""
            return ("replanning" if state.course.planned else "planning") + again
        case ev.LeadFailed():
            return f"failed: {_short(in_flags(event.reason))}"
        case ev.TaskPosted() if event.member_id != ev.ENGINE:
            return _short(event.task.description)
        case ev.TaskStarted() if event.task_id in state.board.redos:
            return f"redo started by {event.member_id}"
        case ev.TaskStarted():
            return f"started by {event.member_id} (attempt {event.attempt})"
        case ev.ToolCalled():
            return f"{event.member_id} calls {event.tool} {_short(event.arguments)}"
        case ev.ToolReturned(is_error=True):
            return f"{event.tool} failed: {_short(event.output)}"
        case ev.TaskSubmitted() if event.task_id not in state.pipeline.unchecked:
            return "in review"
        case ev.ChecksStarted() if checks := progress.doing[event.task_id].tool:
            return f"checking: {_short(checks)}"
        case ev.ChecksPassed():
            return "checks passed, in review" if event.checks else "in review"
        case ev.TaskFailed():
            return f"failed: {_short(in_flags(event.error))}"
        case ev.ReviewFailed():
            return f"no verdict: {_short(in_flags(event.reason))}"
        case ev.TaskApproved():
            return "approved" if state.started.verification.isolated else "done"
        case ev.LandingStarted():
            return "landing"
        case ev.TaskLanded() if event.files and not state.started.verification.branch:
            return f"done, and changed {_short(', '.join(event.files))}"
        case ev.TaskLanded():
            return (
                f"done, landed as {event.commit[:12]}" if event.commit else "done, with no change"
            )
        case ev.TaskBounced():
            return f"could not land, and gets a redo: {_short(event.reason)}"
        case ev.TaskRejected():
            return f"rejected: {_short(event.feedback)}"
    return None


def _short(text: str) -> str:
    return one_line(text, _MAX_TEXT_CHARS)
