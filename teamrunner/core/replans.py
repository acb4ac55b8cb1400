"""Plans after the first: for tasks that used up their attempts, or after failed final checks."""

from collections.abc import Mapping, Sequence

from teamrunner.core.errors import PlanError, listed, unknown
from teamrunner.core.plans import check_no_cycle
from teamrunner.core.tasks import PlannedTask, TeamTask
from teamrunner.core.text import quote


def fit_in(
    tasks: Sequence[PlannedTask], board: Mapping[str, TeamTask], failed: Sequence[TeamTask]
) -> None:
    """Tie new tasks to those that they replace, or raise `PlanError`."""
    failed_ids = [task.id for task in failed]
    if tasks and failed and not any(task.replaces for task in tasks):
        if len(failed) > 1:
            raise PlanError(
                f'no task says under "replaces" which of {listed(failed_ids)} it is for'
            )
        for task in tasks:
            task.replaces = (failed[0].id,)
    heirs: dict[str, list[PlannedTask]] = {}
    for task in tasks:
        for old_id in task.replaces:
            if old_id not in failed_ids:
                missing = unknown("failed task", old_id, failed_ids)
                raise PlanError(f"task {quote(task.id)} cannot replace that: {missing}")
            heirs.setdefault(old_id, []).append(task)

    def standing_for(id_: str) -> list[str]:
        later = [heir.id for heir in heirs.get(id_, ())] or (
            id_ in board and board[id_].replaced_by
        )
        return [each for next_id in later for each in standing_for(next_id)] if later else [id_]

    for task in tasks:
        inherited = [id_ for old_id in task.replaces for id_ in board[old_id].depends_on]
        needs = [id_ for id_ in (*inherited, *task.depends_on) if id_ not in task.replaces]
        task.depends_on = tuple(dict.fromkeys(each for id_ in needs for each in standing_for(id_)))
    owed: dict[str, TeamTask] = {}
    for old_id, replacements in heirs.items():
        _hand_down_terms(board[old_id], replacements, owed)
    graph = {
        id_: [e for d in old.depends_on for e in standing_for(d)] for id_, old in board.items()
    }
    check_no_cycle(graph | {task.id: list(task.depends_on) for task in tasks})


def hand_down_changes_tests(tasks: Sequence[PlannedTask], board: Mapping[str, TeamTask]) -> None:
    """Let a new task change tests only if all that it replaces could.

    A lead that has seen the old tests fail must not wave the same work through.
    """
    for task in tasks:
        olds = [board[id_] for id_ in task.replaces]
        task.changes_tests = bool(olds) and all(old.changes_tests for old in olds)


def _hand_down_terms(
    old: TeamTask, replacements: list[PlannedTask], owed: dict[str, TeamTask]
) -> None:
    """Keep a replan from dodging a check: the last replacement must meet the old task's terms.

    `owed` has, for each new task, the old one whose check it has taken over.
    """
    if not (old.check or old.acceptance or old.combines):
        return
    needed = {id_ for task in replacements for id_ in task.depends_on}
    last = next(
        (task for task in reversed(replacements) if task.id not in needed), replacements[-1]
    )
    if old.check and owed.setdefault(last.id, old).check != old.check:
        raise PlanError(
            f"task {quote(last.id)} cannot end the work of both {quote(owed[last.id].id)} and "
            f"{quote(old.id)}, which have different checks; give each a replacement of its own"
        )
    others = (task.id for task in replacements if task is not last)
    last.depends_on = tuple(dict.fromkeys((*last.depends_on, *others)))
    last.acceptance = "\n".join(filter(None, (old.acceptance, last.acceptance))) or None
    last.combines |= old.combines
    # The lead's own check gives way: joined in one shell line, it could mask the other's failure.
    last.check = old.check or last.check
