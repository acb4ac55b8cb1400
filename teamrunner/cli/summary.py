"""What is printed when a run has ended: its work on stdout, and how it went on stderr."""

import json

from teamrunner.cli.screen import Screen
from teamrunner.cli.streams import write_output
from teamrunner.cli.wording import counted, dollars, in_flags, one_line
from teamrunner.core.errors import listed
from teamrunner.core.result import TeamRunResult
from teamrunner.core.tasks import TaskStatus
from teamrunner.core.usage import Usage

_MAX_FEEDBACK_CHARS = 300


def write_result(result: TeamRunResult, *, as_json: bool) -> None:
    # As ASCII, JSON is exact and holds no control codes, wherever it goes.
    write_output(json.dumps(result.model_dump(mode="json"), indent=2) if as_json else _work(result))


def sum_up(result: TeamRunResult, screen: Screen) -> None:
    """Say why the run is not done, if it is not, and what it cost."""
    if not result.success:
        done = len(result.done_tasks)
        total = done + len(result.rejected_tasks) + len(result.unfinished_tasks)
        tally = f" ({done:,} of {counted(total, 'task')} done)" if total else ""
        screen.say(f"not done{tally}: {_reason(result)}", "red")
    screen.say(spending(result.usage), "dim")


def spending(usage: Usage) -> str:
    cached = f", {usage.cached_tokens:,} of them cached" if usage.cached_tokens else ""
    return (
        f"{counted(usage.total_tokens, 'token')} "
        f"({usage.input_tokens:,} in{cached}, {usage.output_tokens:,} out) "
        f"in {counted(usage.calls, 'call')}, {dollars(usage.cost_usd)}"
    )


def _work(result: TeamRunResult) -> str:
    """Return the output, and after it each result that has no approval, marked as such."""
    parts = [result.output] if result.output else []
    for task in (*result.unfinished_tasks, *result.rejected_tasks):
        if task.result:
            mark = "not reviewed" if task.status is TaskStatus.IN_REVIEW else "rejected"
            parts.append(f"[{mark}: {task.id}]\n{task.result}")
    return "\n\n".join(parts)


def _reason(result: TeamRunResult) -> str:
    match result.stop_reason:
        case "cancelled":
            return "interrupted"
        case "budget":
            return (
                "the budget has no room for the next call; raise --max-cost or --max-total-tokens"
            )
        case "max_rounds" if tasks := result.rejected_tasks:
            last = in_flags(tasks[0].error) if tasks[0].error else tasks[0].feedback
            return (
                f"{listed(task.id for task in tasks)} did not pass in "
                f"{counted(result.rounds, 'attempt')} "
                f"({one_line(last or 'no reason was given', _MAX_FEEDBACK_CHARS)}); "
                "raise --max-rounds, or choose a stronger --model"
            )
    return in_flags(result.error or result.stop_reason.replace("_", " "))
