"""Plans: reading a lead's reply or a caller's list as tasks, and replacing tasks that failed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from teamrunner.core.errors import PlanError, listed, unknown
from teamrunner.core.limits import (
    JSON_CHARS_PER_TASK,
    MAX_CHECK_CHARS,
    MAX_DESCRIPTION_CHARS,
    MAX_JSON_CHARS,
    checked_id,
    checked_text,
)
from teamrunner.core.replies import UnusableReply, check_size, find_json, without_reasoning
from teamrunner.core.tasks import PlannedTask, TeamTask
from teamrunner.core.text import quote

# The id of the lead's first task to write the output. Later ones have a number after it.
OUTPUT_ID = "(output)"
# Shown to the lead. Without the verbs a small model writes topics or answers in place of orders,
# and without the empty lists it chains every task to the one before.
SAMPLE_TASKS: list[dict[str, Any]] = [
    {"id": 1, "description": "Write ...", "depends_on": []},
    {"id": 2, "description": "Give ...", "depends_on": []},
    {"id": 3, "description": "Make ...", "depends_on": []},
]
_KEYS = frozenset(PlannedTask.__dataclass_fields__)
# Ignoring these like other stray keys would lose the order or the worker that a lead meant.
_OTHER_SPELLINGS = {
    **dict.fromkeys(
        ("dependencies", "dependson", "depends", "deps", "requires", "needs", "after"), "depends_on"
    ),
    **dict.fromkeys(("blockedby", "prerequisites"), "depends_on"),
    **dict.fromkeys(("assignee", "assignedto", "worker", "agent"), "assignee"),
    **dict.fromkeys(("acceptance", "acceptancecriteria"), "acceptance"),
    **dict.fromkeys(("id", "taskid"), "id"),
    **{key.replace("_", ""): key for key in _KEYS},
}


@dataclass(frozen=True, slots=True)
class PlanRules:
    """What a plan must fit: the tasks on the board and, once a run has it, the team."""

    posted: Collection[str]
    workers: Collection[str] | None = None
    max_tasks: int | None = None


def read_plan(reply: str, rules: PlanRules) -> tuple[PlannedTask, ...]:
    """Read a lead's reply, or raise `PlanError` with a reason that the lead can act on."""
    try:
        check_size(reply, MAX_JSON_CHARS + JSON_CHARS_PER_TASK * (rules.max_tasks or 0))
        found = find_json(without_reasoning(reply, unopened=True))
    except UnusableReply as error:
        raise PlanError(str(error)) from None
    for item in found:
        if item.broken and "tasks" in item.source:
            raise PlanError(item.broken)
    plans = [
        item.value["tasks"]
        for item in found
        if isinstance(item.value, dict) and "tasks" in item.value
    ]
    # A list inside a sentence or a line of code is part of an answer, not a plan.
    if not plans and len(found) == 1 and isinstance(found[0].value, list):
        plans = [item.value for item in found if item.starts_line and item.ends_line]
    if not plans:
        raise PlanError('the reply holds no JSON object with a "tasks" list')
    plans = [plan for plan in plans if not _is_the_form(plan)] or plans
    if any(plan != plans[0] for plan in plans[1:]):
        raise PlanError("the reply holds more than one plan")
    values = (item.value for item in found if isinstance(item.value, dict))
    if any("description" in value and "tasks" not in value for value in values):
        raise PlanError('the reply holds a task outside the "tasks" list')
    return read_tasks(plans[0], rules, from_model=True)


def read_tasks(
    entries: object, rules: PlanRules, *, from_model: bool = False
) -> tuple[PlannedTask, ...]:
    """Check a list of tasks and give each an id. A stray key is a mistake, unless `from_model`."""
    if not isinstance(entries, list | tuple):
        raise PlanError(f'"tasks" must be a list, not {_kind(entries)}')
    total = len(entries) + len(rules.posted)
    if not total:
        raise PlanError("the plan has no tasks; it needs at least one")
    if rules.max_tasks is not None and total > rules.max_tasks:
        raise PlanError(f"that makes {total:,} tasks, and max_tasks is {rules.max_tasks:,}")
    tasks = []
    for number, entry in enumerate(entries, 1):
        try:
            tasks.append(_read_task(entry, rules, from_model))
        except PlanError as error:
            raise PlanError(f"task {number}: {error}" if len(entries) > 1 else str(error)) from None
    _check_dependencies(tasks, _give_ids(tasks, rules.posted), rules.posted)
    return tuple(tasks)


def _is_the_form(plan: object) -> bool:
    if not (isinstance(plan, list) and all(isinstance(task, dict) for task in plan)):
        return False
    return [task.get("description") for task in plan] == [t["description"] for t in SAMPLE_TASKS]


def _read_task(entry: object, rules: PlanRules, from_model: bool) -> PlannedTask:
    if isinstance(entry, str):
        return PlannedTask("", _description(entry, from_model))
    if isinstance(entry, PlannedTask):
        entry = asdict(entry)
    if not isinstance(entry, Mapping):
        raise PlanError(f"a task must be a string or an object, not {_kind(entry)}")
    fields = dict(entry)
    for key in entry:
        if key in _KEYS:
            continue
        if not from_model:
            raise PlanError(unknown("task field", str(key), sorted(_KEYS)))
        plain = key.lower().replace("_", "").replace("-", "").replace(" ", "")
        if plain in ("tasks", "subtasks") and entry[key]:
            raise PlanError(f"a task cannot hold {quote(key)}; put every task in the one list")
        if (meant := _OTHER_SPELLINGS.get(plain)) and not _given(fields.get(meant)):
            fields[meant] = entry[key]
    if fields.get("description") is None:
        raise PlanError('"description" is missing')
    task = PlannedTask("", _description(fields["description"], from_model))
    if _given(id_ := fields.get("id")):
        task.id = _id("the id", id_)
        if task.id.startswith(OUTPUT_ID):
            raise PlanError(
                f"the id {quote(task.id)} is kept for the lead's output; choose another"
            )
    if _given(needs := fields.get("depends_on")):
        task.depends_on = _ids("a dependency", needs)
    if _given(replaced := fields.get("replaces")):
        if not from_model:
            raise PlanError('only a lead\'s new plan can say what a task "replaces"')
        task.replaces = _ids("a replaced task", replaced)
    if _given(check := fields.get("check")):
        task.check = checked_text("the check", check, MAX_CHECK_CHARS, PlanError).strip()
        if "\0" in task.check:
            raise PlanError("the check holds a NUL character")
    if _given(assignee := fields.get("assignee")):
        task.assignee = _worker(_id("the assignee", assignee), rules.workers)
    if _given(acceptance := fields.get("acceptance")):
        if isinstance(acceptance, list) and all(isinstance(line, str) for line in acceptance):
            acceptance = "\n".join(acceptance)
        task.acceptance = _text("the acceptance", acceptance)
    if _given(title := fields.get("title")) and (isinstance(title, str) or not from_model):
        task.title = _text("the title", title)
    task.combines = _flag("combines", fields.get("combines"))
    task.changes_tests = _flag("changes_tests", fields.get("changes_tests"))
    return task


def _description(value: object, from_model: bool) -> str:
    text = _text("the description", value)
    if from_model and any(text == sample["description"] for sample in SAMPLE_TASKS):
        raise PlanError("the description is copied from the form; say what to produce")
    return text


def _given(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], ())


def _flag(name: str, value: object) -> bool:
    if isinstance(value, str):
        value = {"true": True, "false": False}.get(value.strip().lower(), value)
    if _given(value) and not isinstance(value, bool):
        raise PlanError(f'"{name}" must be true or false, not {quote(str(value))}')
    return value is True


def _kind(value: object) -> str:
    return "null" if value is None else type(value).__name__


def _text(name: str, value: object) -> str:
    return checked_text(name, value, MAX_DESCRIPTION_CHARS, PlanError).strip()


def _id(name: str, value: Any) -> str:
    if type(value) in (int, float):
        value = str(value)
    return checked_id(name, value.strip() if isinstance(value, str) else value, PlanError)


def _ids(name: str, value: object) -> tuple[str, ...]:
    values = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys([_id(name, each) for each in values]))


def _worker(name: str, workers: Collection[str] | None) -> str:
    if workers is None or name in workers:
        return name
    alike = [worker for worker in workers if worker.casefold() == name.casefold()]
    if len(alike) != 1:
        raise PlanError(f"no worker {quote(name)}; the workers are {listed(workers)}")
    return alike[0]


def _give_ids(tasks: Sequence[PlannedTask], posted: Collection[str]) -> set[str]:
    taken: set[str] = set()
    for task in tasks:
        if task.id in taken or task.id in posted:
            raise PlanError(f"two tasks have the id {quote(task.id)}")
        if task.id:
            taken.add(task.id)
    number = 0
    for position, task in enumerate(tasks, len(posted) + 1):
        while not task.id:
            number = max(number + 1, position)
            if (id_ := f"task-{number}") not in taken and id_ not in posted:
                task.id = id_
                taken.add(id_)
    return taken


def _check_dependencies(
    tasks: Sequence[PlannedTask], ids: set[str], posted: Collection[str]
) -> None:
    earlier: set[str] = set()
    in_order = True
    for task in tasks:
        for needed in task.depends_on:
            if needed in earlier or needed in posted:
                continue
            if needed not in ids:
                known = listed([*posted, *(task.id for task in tasks)])
                raise PlanError(
                    f"task {quote(task.id)} depends on {quote(needed)}, which is no task's id; "
                    f"the ids are {known}"
                )
            in_order = False
        earlier.add(task.id)
    if not in_order:
        _check_no_cycle({task.id: task.depends_on for task in tasks})


def _check_no_cycle(needs: Mapping[str, Sequence[str]]) -> None:
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        cycle = listed(error.args[1][1:])
        raise PlanError(f"the dependencies form a cycle through {cycle}") from None


# Plans after the first: for tasks that used up their attempts, failed checks or a follow-up


def infer_replacements(tasks: Sequence[PlannedTask], failed: Sequence[TeamTask]) -> None:
    """Have tasks that name none replace the one task that failed, or raise `PlanError`."""
    if any(task.replaces for task in tasks):
        return
    if len(failed) > 1:
        ids = listed(task.id for task in failed)
        raise PlanError(f'no task says under "replaces" which of {ids} it is for')
    for task in tasks:
        task.replaces = (failed[0].id,)


def link_replacements(
    tasks: Sequence[PlannedTask], board: Mapping[str, TeamTask], failed: Sequence[TeamTask]
) -> None:
    """Tie new tasks to those that they replace, or raise `PlanError`."""
    failed_ids = [task.id for task in failed]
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
    _check_no_cycle(graph | {task.id: list(task.depends_on) for task in tasks})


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
