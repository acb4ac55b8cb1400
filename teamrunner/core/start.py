"""Starting a run: where its first tasks come from, and whether a stored one fits its set-up."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from teamrunner.core.assurance import check_reachable
from teamrunner.core.errors import PlanError, TeamConfigError, listed, unknown
from teamrunner.core.events import RunStarted
from teamrunner.core.outputs import read_output
from teamrunner.core.plans import PlanRules, read_plan, read_tasks
from teamrunner.core.replies import UnusableReply
from teamrunner.core.roster import MemberInfo, Quorum, Revision, TeamConfig, TeamRole, Verification
from teamrunner.core.state import RunState
from teamrunner.core.tasks import PlannedTask, TaskStatus, TeamTask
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


def check_require(started: RunStarted) -> None:
    """Raise `TeamConfigError` if a new run cannot get the grade that it requires."""
    if started.config.require:
        undone = [task for task in started.tasks if task.status is not TaskStatus.DONE]
        given: list[PlannedTask | TeamTask] = [*undone, *(started.plan or ())]
        tasks = None if started.plan is None else given
        check_reachable(started, started.members, started.verification, tasks)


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


def ignored_settings(
    started: RunStarted, config: TeamConfig, metadata: dict[str, Any]
) -> list[str]:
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


def check_revision(
    stored: RunState,
    members: Sequence[MemberInfo],
    revision: Revision,
    output_type: type[BaseModel] | None,
) -> list[str]:
    """Return a warning for each change to a stored run's set-up.

    Raises `TeamConfigError` for those that would make its work wrong, or strand some of it.
    """
    was, now = stored.started.verification, revision.verification
    roles = {member.id: member.role for member in members}
    gone = {m.id: _what_became_of(m, roles) for m in stored.members if roles.get(m.id) != m.role}
    needed = _needed_members(stored, set(roles.values()))
    misfits = [f"{change}, and {needed[id_]}" for id_, change in gone.items() if id_ in needed]
    warnings = [*gone.values(), *_changed_checks(was, now)]
    if was.branch != now.branch:
        misfits.append(f"it ran {'with' if was.branch else 'without'} worktrees")
    if was.copies and not now.copies:
        misfits.append(f"it ran on private copies of {was.copies.folder}")
    elif now.copies and not was.copies:
        misfits.append("it ran without private copies")
    if not _same_schema(stored.started.output_schema, revision.output_schema):
        misfits += _output_misfits(stored, output_type)
        warnings.append("its output_type has changed")
    refuse_misfits(stored, misfits)
    if stored.config.require and _changed_checks(was, now):
        undone = [t for t in stored.tasks() if not (t.status is TaskStatus.DONE or t.replaced_by)]
        check_reachable(stored.started, members, now, undone if stored.planned else None)
    earlier = {member.id: member for member in stored.members}
    if reworded := [
        member.id
        for member in members
        if member.id in earlier and earlier[member.id].instructions not in (0, member.instructions)
    ]:
        warnings.append(f"the prompt or the tools of {listed(reworded)} have changed")
    return [f"the run resumes with a new set-up: {warning}" for warning in warnings]


def check_same_quorum(stored: RunState, now: Quorum | None) -> list[str]:
    """A stored run keeps its numbers. Candidates that two keys have seen cannot be compared."""
    was = stored.started.verification.quorum
    if was and was.key != (now and now.key):
        key = f"the key {was.key}" if was.key else "no key"
        refuse_misfits(stored, [f"its consensus had {key}"])
    if was == now:
        return []
    kept = f"{was.size} of {was.candidates} candidates" if was else "no candidates"
    return [f"the stored run keeps {kept}; another consensus is for new runs only"]


def check_fits_stored(
    stored: RunState,
    members: Sequence[MemberInfo],
    verification: Verification,
    output_schema: dict[str, Any] | None,
) -> None:
    """Raise `TeamConfigError` unless this set-up can make a run's calls with no revision."""
    roles = {member.id: member.role for member in members}
    misfits = [_what_became_of(m, roles) for m in stored.members if roles.get(m.id) != m.role]
    misfits += _changed_checks(stored.started.verification, verification)
    check_same_quorum(stored, verification.quorum)
    if verification.approves_plans and not stored.started.verification.approves_plans:
        misfits.append("it ran without approve_plan")
    if not _same_schema(stored.started.output_schema, output_schema):
        misfits.append("its output_type has changed")
    refuse_misfits(stored, misfits)


def refuse_misfits(stored: RunState, misfits: list[str]) -> None:
    if misfits:
        raise TeamConfigError(
            f"the stored run {quote(stored.started.run_id)} does not fit: "
            f"{'; '.join(misfits)}; set it up as it was, or start a new run"
        )


def _what_became_of(member: MemberInfo, roles: Mapping[str, TeamRole]) -> str:
    now = f"now a {roles[member.id]}" if member.id in roles else "missing"
    return f"its {member.role} {quote(member.id)} is {now}"


def _needed_members(stored: RunState, roles: set[TeamRole]) -> dict[str, str]:
    """Return each member that nobody can stand in for, and why. `roles` are those still filled."""
    needed: dict[str, str] = {}
    if TeamRole.REVIEWER not in roles:
        needed |= dict.fromkeys(stored.reviewers.members, "work would go unreviewed")
    lacks_plan = stored.unplanned or not (stored.planned or stored.proposal is not None)
    if TeamRole.LEAD not in roles and (lacks_plan or stored.lacks_output):
        needed |= dict.fromkeys(stored.leads.members, "a plan or the output is still to be written")
    own_folder = {member.id for member in stored.members if member.own_workspace}
    for task in stored.tasks():
        if task.status is not TaskStatus.DONE and not stored.is_exhausted(task):
            cut = stored.board.interrupted_attempts.get(task.id)
            workers = {each.member_id for each in (*task.history[-1:], cut) if each}
            ids = () if task.replaced_by else (task.assignee, *workers & own_folder)
            needed |= {id_: f"{quote(task.id)} is its task" for id_ in ids if id_}
    for planned in stored.proposal or ():
        needed[planned.assignee or ""] = f"{quote(planned.id)} is its task"
    for steps in stored.steps.values():
        needed[steps[0].member_id] = "it is in the middle of a call"
    for asked in stored.questions.values():
        if asked.question.kind != "plan":
            needed[asked.question.member_id or ""] = "it has asked a question"
    return needed


def _changed_checks(was: Verification, now: Verification) -> list[str]:
    return [
        f"its {option} were {listed(old) or 'none'}, and are now {listed(new) or 'none'}"
        for option, old, new in (
            ("checks", was.checks, now.checks),
            ("final_checks", was.final_checks, now.final_checks),
        )
        if old != new
    ]


def _same_schema(old: dict[str, Any] | None, new: dict[str, Any] | None) -> bool:
    # As a journal writes them, which knows no infinity.
    return to_json(old, inf_nan_mode="null") == to_json(new, inf_nan_mode="null")


def _output_misfits(stored: RunState, output_type: type[BaseModel] | None) -> list[str]:
    """Any new model will do, if it takes the output that has been written so far."""
    schema, task = stored.started.output_schema, stored.board.output_task
    if schema is None or output_type is None:
        return [f"its output_type was {schema and schema.get('title', 'a model')}"]
    in_review = task.result if task and task.status is TaskStatus.IN_REVIEW else None
    try:
        if output := stored.written_output or in_review:
            read_output(output, output_type)
    except UnusableReply as error:
        return [f"its output is no {output_type.__name__} ({error})"]
    return []
