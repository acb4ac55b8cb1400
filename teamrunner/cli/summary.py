"""What is printed when a run has ended: its work on stdout, and how it went on stderr."""

import json

from teamrunner.cli.output import counted, dollars, in_flags, one_line, write_output
from teamrunner.cli.screen import Screen
from teamrunner.core.assurance import MEANINGS
from teamrunner.core.budget import Budget
from teamrunner.core.errors import listed
from teamrunner.core.result import TeamRunResult
from teamrunner.core.state import RunState
from teamrunner.core.tasks import CheckResult, TaskStatus, TeamTask
from teamrunner.core.text import quote
from teamrunner.core.usage import Usage
from teamrunner.workspace.process import helpful_part

_MAX_FEEDBACK_CHARS = 300
_MAX_CHECKS_SHOWN = 3
_MAX_CHECK_CHARS = 3_000


def write_result(result: TeamRunResult, *, as_json: bool) -> None:
    """Print the run's work, or its whole result as JSON."""
    # As ASCII, JSON is exact and holds no control codes, wherever it goes.
    write_output(json.dumps(result.model_dump(mode="json"), indent=2) if as_json else _work(result))


def write_summary(result: TeamRunResult, state: RunState, screen: Screen) -> None:
    """Say how sure "done" is, or else why the run is not done; and what it cost."""
    for line in skipped_checks(state)[:_MAX_CHECKS_SHOWN]:
        screen.say(one_line(line, _MAX_FEEDBACK_CHARS), "yellow")
    for address in result.sources:
        screen.say(f"source: {one_line(address)}", "dim")
    if result.success:
        grade = result.assurance
        style = "green" if grade in ("agreed", "checked") else "yellow"
        screen.say(f"done ({grade}): {MEANINGS[grade]}", style)
    else:
        for task in list(state.board.blocked.values())[:_MAX_CHECKS_SHOWN]:
            screen.say(f"{quote(task.id)} is blocked. Its worker says:", "red")
            screen.show("\n".join(f"  | {line}" for line in (task.error or "").splitlines()))
        for subject, check in _failed_checks(result, state)[:_MAX_CHECKS_SHOWN]:
            how, _, output = check.output.partition("\n")
            screen.say(f"{subject}: {how}", "red")
            lines = helpful_part(output, _MAX_CHECK_CHARS).splitlines()
            screen.show("\n".join(f"  | {line}" for line in lines))
        done = len(result.done_tasks)
        total = done + len(result.rejected_tasks) + len(result.unfinished_tasks)
        tally = f" ({done:,} of {counted(total, 'task')} done)" if total else ""
        style = "yellow" if result.stop_reason == "waiting" else "red"
        screen.say(f"not done{tally}: {_reason(result, state)}", style)
    screen.say(spending(result.usage), "dim")
    if amount := reserved(result.forfeited):
        screen.say(
            f"the budget also counts {amount}, as the most that broken-off calls cost", "yellow"
        )


def skipped_checks(state: RunState) -> list[str]:
    """Return why checks could not run on the done work, each reason once."""
    checks = (check for task in state.done_tasks() for a in task.history[-1:] for check in a.checks)
    return list(dict.fromkeys(check.output for check in checks if check.skipped))


def reserved(usage: Usage) -> str:
    """Describe forfeited reservations, or return "" if there are none."""
    parts = [
        counted(usage.total_tokens, "token") if usage.total_tokens else "",
        dollars(usage.cost_usd) if usage.cost_usd else "",
        counted(usage.calls, "call") if usage.calls else "",
    ]
    return ", ".join(filter(None, parts))


def spending(usage: Usage) -> str:
    """Describe usage in one line: its tokens, calls and cost."""
    cached = f", {usage.cached_tokens:,} of them cached" if usage.cached_tokens else ""
    return (
        f"{counted(usage.total_tokens, 'token')} "
        f"({usage.input_tokens:,} in{cached}, {usage.output_tokens:,} out) "
        f"in {counted(usage.calls, 'call')}, {dollars(usage.cost_usd)}"
    )


def _work(result: TeamRunResult) -> str:
    """Return the output, and after it each result that is not done, marked as such."""
    parts = [result.output] if result.output else []
    left = (*result.unfinished_tasks, *result.rejected_tasks)
    if parts and not (result.success or left):
        # With every task done, nothing else here would tell this from a success.
        whys = {"checks_failed": "a final check failed", "low_assurance": "too little evidence"}
        why = whys.get(result.stop_reason, "stopped early")
        parts[0] = f"[not done: {why}]\n{parts[0]}"
    for task in left:
        if task.result:
            parts.append(f"[{_mark(task)}: {task.id}]\n{task.result}")
    return "\n\n".join(parts)


def _mark(task: TeamTask) -> str:
    if task.blocked:
        return "blocked"
    last = task.history[-1] if task.history else None
    if last and task.status is not TaskStatus.REJECTED:
        approved = last.verdict.approved if last.verdict else bool(last.redo)
        if approved:
            return "not landed"
    return "not reviewed" if task.status is TaskStatus.IN_REVIEW else "rejected"


def _failed_checks(result: TeamRunResult, state: RunState) -> list[tuple[str, CheckResult]]:
    """Return the checks that are why the run is not done, each after what it checked."""
    failed = [("final check", check) for check in state.failed_checks]
    tasks = filter(state.is_exhausted, result.rejected_tasks)
    return failed + [(task.id, check) for task in tasks if (check := failed_check(task))]


def failed_check(task: TeamTask) -> CheckResult | None:
    """Return the check that the task's last attempt failed, if it failed one."""
    checks = task.history[-1].checks if task.history and not task.error else ()
    return next((check for check in checks if not check.passed), None)


def _reason(result: TeamRunResult, state: RunState) -> str:
    match result.stop_reason:
        case _ if state.is_cancelled:
            return "cancelled"
        case "cancelled":
            return "interrupted"
        case "waiting" if result.questions:
            return f"waiting for {counted(len(result.questions), 'answer')}"
        case "waiting":
            return "it has its answers, and waits to be resumed"
        case "plan_refused":
            return f"the plan was refused{f' ({result.error})' if result.error else ''}"
        case "timeout":
            return "the time is up; raise budget.max_seconds"
        case "budget" if not result.error:
            budget = state.budget or Budget()
            limits = {
                "--max-cost": budget.max_cost_usd,
                "--max-total-tokens": budget.max_total_tokens,
                "budget.max_calls": budget.max_calls,
            }
            names = " or ".join(name for name, limit in limits.items() if limit) or "it"
            return f"the budget has no room for the next call; raise {names}"
        case "checks_failed":
            return f"the final check {listed(c.name for c in state.failed_checks)} failed"
        case "blocked":
            behind = [task.id for task in result.unfinished_tasks if task.blocked_by]
            too = f", and so {listed(behind)} could not start" if behind else ""
            return f"{listed(state.board.blocked)} cannot be done as it stands{too}"
        case "max_rounds" if result.rejected_tasks:
            advice = "a new run can have more --max-rounds, or a stronger --model"
            if "changes_tests" in (result.rejected_tasks[0].feedback or ""):
                advice = "if those files are meant to change, say so in the goal"
            return f"{_did_not_pass(result.rejected_tasks)}; {advice}"
        case "error" if state.may_replan and (tasks := state.exhausted()):
            return f"{_did_not_pass(tasks)}, and then {in_flags(result.error or '')}"
    return in_flags(result.error or result.stop_reason.replace("_", " "))


def _did_not_pass(tasks: list[TeamTask]) -> str:
    if tasks[0].blocked:
        return f"{quote(tasks[0].id)} is blocked"
    last = in_flags(tasks[0].error) if tasks[0].error else tasks[0].feedback
    if check := failed_check(tasks[0]):
        last = check.output.partition("\n")[0]
    return (
        f"{listed(task.id for task in tasks)} did not pass in "
        f"{counted(tasks[0].attempts, 'attempt')} "
        f"({one_line(last or 'no reason was given', _MAX_FEEDBACK_CHARS)})"
    )
