"""What the engine itself saw of an attempt, put into words for a reviewer, a worker or a commit."""

from collections.abc import Iterable
from textwrap import fill, shorten

from teamrunner.core.tasks import Attempt, CheckResult, TeamTask, ToolUse
from teamrunner.core.text import cut, fence

_DIFF_CHARS = 60_000
_CHECK_CHARS = 4_000
_TOOL_CALLS_CHARS = 20_000
_COMMIT_CHARS = 2_000
_SUBJECT_CHARS = 72
_OUTCOMES = {True: "ok", False: "failed", None: "interrupted"}


def for_review(attempt: Attempt, *, has_tools: bool) -> list[str]:
    """Return the parts of a prompt that show what was really done, if anything is known."""
    parts = []
    if attempt.diff is not None:
        parts.append(fence("diff", cut(attempt.diff, _DIFF_CHARS) or "No file was changed."))
    if has_tools or attempt.tool_calls:
        calls = "\n".join(map(_line, attempt.tool_calls)) or "No tool was called."
        parts.append(fence("tool-calls", cut(calls, _TOOL_CALLS_CHARS)))
    for check in attempt.checks:
        parts.append(fence("check", cut(check.output, _CHECK_CHARS)))
    return (
        ["This was recorded, and counts for more than the worker's word:", *parts] if parts else []
    )


def feedback_of(checks: Iterable[CheckResult]) -> str:
    return "\n\n".join(check.output for check in checks if not check.passed)


def commit_message(task: TeamTask, run_id: str) -> str:
    """Say what the commit was meant to do, in git's usual shape."""
    text = "".join(
        c if c.isprintable() or c == "\n" else " " for c in task.description[:_COMMIT_CHARS]
    )
    first = text.strip().partition("\n")[0]
    subject = shorten(first, _SUBJECT_CHARS, placeholder="...")
    subject = subject if subject.strip(".") else first[:_SUBJECT_CHARS] or task.id
    body = "\n".join(fill(line, _SUBJECT_CHARS) for line in text.strip().splitlines())
    parts = [subject, body if body != subject else "", f"Task: {task.id}\nRun: {run_id}"]
    return "\n\n".join(filter(None, parts))


def _line(use: ToolUse) -> str:
    return f"{use.tool} {' '.join(use.arguments.split())} -> {_OUTCOMES[use.succeeded]}"
