"""Starting a run: where its first tasks come from, and whether a stored one fits its set-up."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from pydantic_core import to_json

from teamrunner.core.errors import PlanError, TeamConfigError, listed, unknown
from teamrunner.core.events import RunStarted
from teamrunner.core.plans import PlanRules, read_plan, read_tasks
from teamrunner.core.roster import MemberInfo, TeamConfig, TeamRole, Verification
from teamrunner.core.state import RunState
from teamrunner.core.tasks import PlannedTask, TaskStatus
from teamrunner.core.text import quote

_HINT = "pass a list, even for one task"


def first_plan(started: RunStarted, given: object) -> tuple[PlannedTask, ...] | None:
    """Return the tasks to add to those already posted, or `None` if the lead is to write them.

    Raises `PlanError` for a given plan that is not usable, and `TeamConfigError` if the posted
    tasks do not fit the team or nobody can plan.
    """
    workers = {member.id: member for member in started.members if member.role is TeamRole.WORKER}
    posted, max_tasks = started.tasks, started.config.max_tasks
    if len(posted) > max_tasks:
        raise TeamConfigError(f"{len(posted):,} tasks are posted; raise max_tasks from {max_tasks}")
    for task in posted:
        if task.assignee not in (None, *workers) and task.status is not TaskStatus.DONE:
            missing = unknown("worker", task.assignee or "", workers)
            raise TeamConfigError(f"task {quote(task.id)} cannot be done: {missing}")

    rules = PlanRules({task.id for task in posted}, workers, max_tasks)
    if isinstance(given, str):
        try:
            return read_plan(given, rules)
        except PlanError as error:
            raise PlanError(f"tasks= is text, read as a lead's reply: {error}; {_HINT}") from None
    if isinstance(given, Mapping) and "tasks" not in given:
        raise PlanError(f'tasks= is a dict with no "tasks" in it; {_HINT}')
    if given is not None:
        return read_tasks(given["tasks"] if isinstance(given, Mapping) else given, rules)
    if any(member.role is TeamRole.LEAD for member in started.members):
        return None if len(posted) < max_tasks else ()
    if not posted:
        raise TeamConfigError(
            "the team has no lead to write a plan; "
            "add one with add_member(id, TeamRole.LEAD), or pass a ready plan as tasks="
        )
    return ()


def check_same_work(started: RunStarted, goal: str | None, tasks: object) -> None:
    """Raise `TeamConfigError` if a stored run's id is given with another goal or ready plan."""
    if goal not in (None, started.goal):
        raise another_goal(started.run_id, quote(started.goal))
    if tasks is not None:
        with suppress(PlanError):
            if first_plan(started, tasks) == started.plan:
                return
        raise other_tasks(started.run_id)


def another_goal(run_id: str, quoted: str) -> TeamConfigError:
    return TeamConfigError(
        f"the run {quote(run_id)} has another goal, {quoted}; give a new goal a new run_id"
    )


def other_tasks(run_id: str) -> TeamConfigError:
    return TeamConfigError(
        f"the run {quote(run_id)} did not begin with these tasks; "
        "give new tasks a new run_id, or leave out tasks= to resume it with its own"
    )


def passed_over(started: RunStarted, config: TeamConfig, metadata: dict[str, Any]) -> list[str]:
    """Return a warning for each setting that is given anew, but that a stored run keeps."""
    now = asdict(config)
    warnings = [
        f"the stored run keeps {name}={value!r}; {now[name]!r} is for new runs only"
        for name, value in asdict(started.config).items()
        # Members bring their time-outs with them.
        if value != now[name] and name != "call_timeout"
    ]
    if metadata and metadata != started.metadata:
        warnings.append("the stored run keeps the metadata that it began with")
    return warnings


def check_fits_stored(
    stored: RunState,
    members: Sequence[MemberInfo],
    verification: Verification,
    output_schema: dict[str, Any] | None,
) -> None:
    """Raise `TeamConfigError` if a run cannot resume with this set-up. New members are welcome."""
    roles = {member.id: member.role for member in members}
    was = stored.started.verification
    differences = [
        f"its {member.role} {quote(member.id)} is "
        + (f"now a {roles[member.id]}" if member.id in roles else "missing")
        for member in stored.members
        if roles.get(member.id) is not member.role
    ]
    for option, then, now in (
        ("checks", was.checks, verification.checks),
        ("final_checks", was.final_checks, verification.final_checks),
    ):
        if then != now:
            differences.append(
                f"its {option} were {listed(then) or 'none'}, not {listed(now) or 'none'}"
            )
    if was.branch != verification.branch:
        differences.append(f"it ran {'with' if was.branch else 'without'} worktrees")
    then_in, now_in = (each.copies and each.copies.folder for each in (was, verification))
    if then_in and now_in and then_in != now_in:
        differences.append(f"its workspace was {then_in}, not {now_in}")
    elif then_in != now_in:
        differences.append(
            f"it ran on private copies of {then_in}" if then_in else "it ran without private copies"
        )
    may_plan = not stored.planned or stored.replans < stored.config.max_replans
    # The other way round, its plans wait for an answer through the inbox.
    if may_plan and verification.approves_plans and not was.approves_plans:
        differences.append("it ran without approve_plan")
    schema = stored.started.output_schema
    # As a journal writes them, which knows no infinity.
    if to_json(schema, inf_nan_mode="null") != to_json(output_schema, inf_nan_mode="null"):
        name = schema and str(schema.get("title", "a model"))
        differences.append(
            f"its output_type was {name}"
            + (", with another schema" if name and output_schema else "")
        )
    if differences:
        raise TeamConfigError(
            f"the stored run {quote(stored.started.run_id)} does not fit: "
            f"{'; '.join(differences)}; set it up as it was, or start a new run"
        )
