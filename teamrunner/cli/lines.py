"""A run as plain lines, for a pipe or a log file."""

from teamrunner.cli.wording import counted, in_flags, one_line
from teamrunner.core import events as ev

_MAX_TEXT_CHARS = 300


def lines_for(event: ev.Event) -> list[str]:
    """Return what the event is worth in a log, which for most is one line or none."""
    if isinstance(event, ev.Planned):
        tasks = [f"{task.id}: {_short(task.description)}" for task in event.tasks]
        return [f"planned {counted(len(tasks), 'task')}", *tasks]
    news = _news(event)
    return [f"{event.task_id or event.member_id}: {news}"] if news else []


def _news(event: ev.Event) -> str | None:
    match event:
        case ev.LeadAsked():
            again = f" (try {event.attempt})" if event.attempt > 1 else ""
            return ("planning" if event.purpose == "plan" else "writing the output") + again
        case ev.LeadFailed():
            return f"failed: {_short(in_flags(event.reason))}"
        case ev.TaskPosted():
            return _short(event.task.description)
        case ev.TaskStarted():
            return f"started by {event.member_id} (attempt {event.attempt})"
        case ev.ToolCalled():
            return f"{event.member_id} calls {event.tool} {_short(event.arguments)}"
        case ev.ToolReturned(is_error=True):
            return f"{event.tool} failed: {_short(event.output)}"
        case ev.TaskSubmitted():
            return "in review"
        case ev.TaskFailed():
            return f"failed: {_short(in_flags(event.error))}"
        case ev.ReviewFailed():
            return f"no verdict: {_short(in_flags(event.reason))}"
        case ev.TaskApproved():
            return "done"
        case ev.TaskRejected():
            return f"rejected: {_short(event.feedback)}"
    return None


def _short(text: str) -> str:
    return one_line(text, _MAX_TEXT_CHARS)
