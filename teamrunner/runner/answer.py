"""A run's result as the one text that a calling model or team gets."""

from teamrunner.core.events import StopReason
from teamrunner.core.result import TeamRunResult
from teamrunner.core.tasks import TeamTask
from teamrunner.core.text import cut, fence, quote

UNFINISHED = "The team did not finish"
_MAX_TASKS_LISTED = 20
_MAX_REASON_CHARS = 500
_REASONS: dict[StopReason, str] = {
    "max_rounds": "a task used up its attempts",
    "checks_failed": "the final checks failed",
    "plan_refused": "its plan was refused",
    "budget": "its budget ran out",
    "timeout": "its time ran out",
    "cancelled": "it was cancelled",
    "error": "it met an error",
}


def answer_of(result: TeamRunResult, *, typed: bool = False) -> str:
    """Return the output, after an account of what is missing if the run did not finish.

    Nothing is added to a finished output that is `typed`, since it must stay JSON.
    """
    if result.success:
        parts = [result.output]
    else:
        parts = [shortfall_of(result)]
        if result.output:
            parts += ["This is only what it had so far:", fence("partial-output", result.output)]
    if result.branch and result.done_tasks and not (typed and result.success):
        parts.append(f"The done work is on the git branch {result.branch}.")
    return "\n\n".join(parts)


def shortfall_of(result: TeamRunResult) -> str:
    """Say why a run did not finish, and which tasks are left."""
    left, done = [*result.rejected_tasks, *result.unfinished_tasks], len(result.done_tasks)
    head = f"{UNFINISHED} ({result.stop_reason}): {_REASONS[result.stop_reason]}."
    parts = [f"{head} Tasks done: {done:,} of {done + len(left):,}." if done or left else head]
    if result.error:
        parts.append(fence("error", cut(result.error, 2 * _MAX_REASON_CHARS)))
    if left:
        lines = [_line(task) for task in left[:_MAX_TASKS_LISTED]]
        if more := len(left) - len(lines):
            lines.append(f"and {more:,} more")
        parts.append(fence("not-done", "\n".join(lines)))
    return "\n\n".join(parts)


def _line(task: TeamTask) -> str:
    line = f"- {quote(task.description)} ({task.status.value})"
    why = task.error or task.feedback
    return f"{line}: {' '.join(cut(why, _MAX_REASON_CHARS).split())}" if why else line
