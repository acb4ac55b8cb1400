"""Where a run's first tasks come from: the board, the caller or the lead."""

from collections.abc import Mapping

from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.events import RunStarted
from teamrunner.core.plans import PlanRules, read_plan, read_tasks
from teamrunner.core.roster import TeamRole
from teamrunner.core.tasks import PlannedTask, TaskStatus
from teamrunner.core.text import quote


def first_plan(started: RunStarted, given: object) -> tuple[PlannedTask, ...] | None:
    """Return the tasks to add to those already posted, or `None` if the lead is to write them.

    Raises `PlanError` for a given plan that is not usable, and `TeamConfigError` if the posted
    tasks do not fit the team or nobody can plan.
    """
    workers = {seat.id: seat for seat in started.members if seat.role is TeamRole.WORKER}
    posted, max_tasks = started.tasks, started.config.max_tasks
    if len(posted) > max_tasks:
        raise TeamConfigError(f"{len(posted):,} tasks are posted; raise max_tasks from {max_tasks}")
    for task in posted:
        if task.assignee not in (None, *workers) and task.status is not TaskStatus.DONE:
            missing = unknown("worker", task.assignee or "", workers)
            raise TeamConfigError(f"task {quote(task.id)} cannot be done: {missing}")

    rules = PlanRules({task.id for task in posted}, workers, max_tasks)
    if isinstance(given, str):
        return read_plan(given, rules)
    if given is not None:
        return read_tasks(given.get("tasks") if isinstance(given, Mapping) else given, rules)
    if any(seat.role is TeamRole.LEAD for seat in started.members):
        return None if len(posted) < max_tasks else ()
    if not posted:
        raise TeamConfigError(
            "the team has no lead to write a plan; "
            "add one with add_member(id, TeamRole.LEAD), or pass a ready plan as tasks="
        )
    return ()
