"""How sure "done" is: the grade that a task's evidence supports, and which a set-up can reach."""

from collections.abc import Iterable, Sequence

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.events import RunStarted
from teamrunner.core.roster import MemberInfo, TeamRole, Verification
from teamrunner.core.tasks import GRADES, Assurance, CheckResult, PlannedTask, TeamTask

MEANINGS: dict[Assurance, str] = {
    "unverified": "no check or reviewer vouches for all of it",
    "reviewed": "a reviewer approved it, but no check vouches for all of it",
    "agreed": "independent candidates, or blind tests, agree with it",
    "checked": "it passed its checks",
}


def is_below(grade: Assurance, required: Assurance | None) -> bool:
    return required is not None and GRADES.index(grade) < GRADES.index(required)


def weakest(grades: Iterable[Assurance]) -> Assurance:
    return min(set(grades), key=GRADES.index, default="unverified")


def vouching(checks: Iterable[CheckResult]) -> set[str]:
    """Name the checks that count. A worker sees the goal's examples, so the free ones do not."""
    return {c.name for c in checks if c.kind == "given" and c.passed and not c.skipped}


def is_checked(task: TeamTask, checks: Sequence[CheckResult], verification: Verification) -> bool:
    """Say whether these checks, of some work on the task, vouch for it."""
    if not (checks and (passed := vouching(checks))):
        return False
    # A lead's check that passed before the work shows nothing about the work.
    telling = not task.lead_wrote_check or (task.baseline and not task.baseline.passed)
    # One that a deploy has dropped has not seen the work as it was merged.
    return bool(task.check and telling) or not passed.isdisjoint(verification.checks)


def grade_of(task: TeamTask, verification: Verification) -> Assurance:
    """Grade a task as it becomes done, by the evidence on its last attempt alone."""
    attempt = task.history[-1]
    if is_checked(task, attempt.checks, verification):
        return "checked"
    if attempt.agreed:
        return "agreed"
    return "reviewed" if attempt.reviewer_id else "unverified"


def remedy(required: Assurance | None) -> str:
    checks = "a check that the work must pass (checks= or final_checks=)"
    lesser = {"reviewed": "a reviewer, or ", "agreed": "candidates (consensus=), or "}
    return lesser.get(required or "", "") + checks


def check_reachable(
    started: RunStarted,
    members: Sequence[MemberInfo],
    verification: Verification,
    tasks: Sequence[PlannedTask | TeamTask] | None,
) -> None:
    """Raise `TeamConfigError` if no run can meet `require`. With no `tasks`, the lead will plan."""
    required = started.config.require
    if required is None or verification.checks or verification.final_checks:
        return
    best: Assurance = "unverified"
    if any(member.role is TeamRole.REVIEWER for member in members):
        best = "reviewed"
    # The lead's prose is never compared.
    if verification.quorum and (started.output_schema is not None or not started.config.synthesize):
        best = "agreed"
    if tasks is None:
        own_checks = any(each.runs_commands for each in members if each.role is TeamRole.WORKER)
    else:
        own_checks = all(task.check for task in tasks)
    # The lead's output has no check of its own.
    if own_checks and not (started.config.synthesize or started.output_schema is not None):
        best = "checked"
    if is_below(best, required):
        raise TeamConfigError(
            f'require="{required}" cannot be met, as this set-up gives "{best}" at best; '
            f"add {remedy(required)}"
        )
