"""How a run stands and why, in the words that open its report."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from teamrunner.cli.report.spans import History, Span
from teamrunner.cli.wording import counted, dollars, duration
from teamrunner.core.budget import Budget
from teamrunner.core.errors import listed
from teamrunner.core.state import RunState
from teamrunner.core.tasks import TaskStatus, TeamTask
from teamrunner.core.text import cut, quote

_MAX_CAUSE_CHARS = 1_500


@dataclass(frozen=True, slots=True)
class Cause:
    """One thing that went wrong, with the words of whoever said so."""

    title: str
    text: str = ""
    task_id: str | None = None


@dataclass(frozen=True, slots=True)
class Finding:
    label: Literal["Done", "Not done", "Running", "Interrupted"]
    headline: str
    causes: list[Cause]


def finding(history: History) -> Finding:
    state = history.state
    causes = [
        Cause(cause.title, cut(cause.text, _MAX_CAUSE_CHARS), cause.task_id)
        for cause in _causes(history)
    ]
    if history.status == "running":
        calls = counted(sum(span.outcome == "open" for span in history.spans), "call")
        return Finding("Running", f"The run is still going, with {calls} in flight.", causes)
    if state.ended is None:
        headline = "The run's process ended before the run did. It can be resumed."
        return Finding("Interrupted", headline, causes)
    if state.ended.stop_reason == "done":
        return Finding("Done", _success(state), [])
    resumable = " It can be resumed." if state.can_go_on else ""
    return Finding("Not done", _failure(state) + resumable, causes)


def blocked(state: RunState) -> set[str]:
    """Return the tasks that wait, at any remove, for one that has used up its attempts."""
    dependents = defaultdict(list)
    for task in state.board.tasks.values():
        for needed in task.depends_on:
            dependents[needed].append(task.id)
    found: set[str] = set()
    pending = [task.id for task in state.pipeline.exhausted()]
    while pending:
        fresh = [id_ for id_ in dependents[pending.pop()] if id_ not in found]
        found.update(fresh)
        pending += fresh
    return found


def limits(budget: Budget | None) -> list[str]:
    budget = budget or Budget()
    named = (
        budget.max_cost_usd and dollars(budget.max_cost_usd),
        budget.max_total_tokens and counted(budget.max_total_tokens, "token"),
        budget.max_calls and counted(budget.max_calls, "call"),
        budget.max_seconds and f"{duration(budget.max_seconds)} of running time",
    )
    return [limit for limit in named if isinstance(limit, str)]


def _success(state: RunState) -> str:
    done = state.done_tasks()
    few = {1: "The task is done", 2: "Both tasks are done"}
    sentence = few.get(len(done), f"All {len(done):,} tasks are done")
    if state.course.final_checks:
        sentence += ", and the final checks passed"
    extras = []
    if retried := sum(task.attempts > 1 for task in done):
        extras.append(f" {counted(retried, 'task')} took more than one attempt.")
    if state.board.replaced:
        extras.append(f" The lead replaced {counted(state.board.replaced, 'failed task')}.")
    return f"{sentence}.{''.join(extras)}"


def _failure(state: RunState) -> str:
    assert state.ended is not None
    match state.ended.stop_reason:
        case "max_rounds":
            failed = [task.id for task in filter(state.pipeline.is_exhausted, state.tasks())]
            few = 0 < len(failed) <= 2
            who = " and ".join(map(quote, failed)) if few else counted(len(failed), "task")
            waiting = len(blocked(state))
            behind = f", which blocked {counted(waiting, 'other task')}" if waiting else ""
            return f"{who} did not pass in {counted(state.config.max_rounds, 'attempt')}{behind}."
        case "checks_failed":
            names = listed(check.name for check in state.course.failed_checks)
            return f"Every task is done, but the final check {names} failed."
        case "budget":
            named = ", ".join(limits(state.budget))
            return f"The budget{f' ({named})' if named else ''} had no room for the next call."
        case "timeout":
            return "The run used up the time that its budget allows."
        case "cancelled":
            return "The run was cancelled."
        case "plan_refused":
            return "The plan was refused."
    return "An error stopped the run."


def _causes(history: History) -> Iterator[Cause]:
    state = history.state
    ended = state.ended
    if ended and ended.error and ended.stop_reason != "checks_failed":
        refused = ended.stop_reason == "plan_refused"
        yield Cause("The reason given" if refused else "The error", ended.error)
    for check in state.course.failed_checks:
        yield Cause(f"The final check {quote(check.name)} failed", check.output)
    last = {span.task_id: span for span in history.spans}
    for task in filter(state.pipeline.is_exhausted, state.tasks()):
        yield _last_attempt(task, last)
    for task in state.board.tasks.values():
        if task.status is TaskStatus.IN_REVIEW and task.error:
            yield Cause("got no verdict", task.error, task.id)


def _last_attempt(task: TeamTask, last: Mapping[str | None, Span]) -> Cause:
    span, when = last.get(task.id), f"on attempt {task.attempts}"
    if task.error or span is None:
        return Cause(f"failed {when}", task.error or task.feedback or "", task.id)
    if check := next((check for check in task.history[-1].checks if not check.passed), None):
        return Cause(f"failed the check {quote(check.name)} {when}", check.output, task.id)
    how = "could not land" if span.kind == "land" else f"was rejected by {span.member_id}"
    return Cause(f"{how} {when}", span.text, task.id)
