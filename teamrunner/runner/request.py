"""What a run is asked to do, checked before anything is paid for."""

import json
import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from pydantic import BaseModel, PydanticUserError

from teamrunner.core.budget import Budget
from teamrunner.core.errors import TeamConfigError, listed, unknown
from teamrunner.core.events import Event
from teamrunner.core.limits import MAX_METADATA_CHARS, checked_id, checked_text
from teamrunner.core.replies import UnusableReply, find_json
from teamrunner.core.roster import TeamMember, TeamRole
from teamrunner.core.tasks import PlannedTask, Verdict
from teamrunner.core.team import AgentTeam
from teamrunner.core.text import clean
from teamrunner.runner.bindings import Binding, is_sync
from teamrunner.runner.checking import Check, Checker

if TYPE_CHECKING:
    from teamrunner.store.sqlite import SQLiteStore
    from teamrunner.workspace.git import InPlace, Isolation

OnEvent = Callable[[Event], Awaitable[object] | object]
ApprovePlan = Callable[[list[PlannedTask]], Awaitable[Verdict]]
ReadyPlan = Sequence[str | Mapping[str, Any] | PlannedTask] | Mapping[str, Any]


class RunnerOptions(TypedDict, total=False):
    """The keywords of `TeamRunner`, for whatever makes one."""

    checks: Iterable[Check]
    final_checks: Iterable[Check]
    isolation: "Isolation | InPlace | None"
    store: "SQLiteStore | None"
    budget: Budget | None


class ResumeOptions(TypedDict, total=False):
    """The keywords of `resume`."""

    budget: Budget | None
    output_type: type[BaseModel] | None
    context: object
    metadata: Mapping[str, Any] | None
    on_event: OnEvent | None
    approve_plan: ApprovePlan | None


class ToolOptions(ResumeOptions, total=False):
    """The keywords of `as_tool`."""

    tasks: ReadyPlan | None


class RunOptions(ToolOptions, total=False):
    """The keywords of `run_until_done` and `stream`."""

    run_id: str | None


@dataclass(slots=True)
class RunnerSetup:
    """What all the runs of one runner have in common.

    With no `isolation` and not `in_place`, each run makes private copies of any workspace.
    """

    checker: Checker
    isolation: "Isolation | None"
    isolated_folder: Path | None
    in_place: bool
    store: "SQLiteStore | None"
    budget: Budget | None
    workspace: Path | None = None


@dataclass(frozen=True, slots=True)
class RunRequest:
    """One run to start or, with no `goal`, to resume."""

    team: AgentTeam
    setup: RunnerSetup
    members: list[tuple[TeamMember, Binding]]
    goal: str | None
    run_id: str
    tasks: ReadyPlan | None
    budget: Budget | None
    output_type: type[BaseModel] | None
    output_schema: dict[str, Any] | None
    context: object
    metadata: dict[str, Any]
    on_event: OnEvent | None
    approve_plan: ApprovePlan | None


def checked_setup(
    checker: Checker,
    isolation: "Isolation | InPlace | None",
    store: "SQLiteStore | None",
    budget: Budget | None,
) -> RunnerSetup:
    isolated = None
    if isolation is not None:
        from teamrunner.workspace.git import InPlace, Isolation

        if not isinstance(isolation, Isolation | InPlace):
            raise TeamConfigError(
                "isolation must be PrivateCopies(folder), GitWorktrees(repo) or InPlace(), "
                f"not {isolation!r:.80}"
            )
        isolated = isolation if isinstance(isolation, Isolation) else None
    if store is not None:
        from teamrunner.store.sqlite import SQLiteStore

        if not isinstance(store, SQLiteStore):
            raise TeamConfigError(f"store must be SQLiteStore(path), not {store!r:.80}")
    folder = isolated.repo.resolve() if isolated else None
    in_place = isolation is not isolated
    return RunnerSetup(checker, isolated, folder, in_place, store, checked_budget(budget))


def checked_request(
    team: AgentTeam,
    setup: RunnerSetup,
    bindings: Mapping[str, Binding],
    goal: str | None,
    options: RunOptions,
) -> RunRequest:
    """Raise `TeamConfigError` for a set-up that cannot work, with the way to mend it."""
    for name in options.keys() - RunOptions.__optional_keys__:
        raise TypeError(unknown("option", name, sorted(RunOptions.__optional_keys__)))
    check_roster(team, bindings, options)
    run_id, on_event = options.get("run_id"), options.get("on_event")
    if on_event is not None and not callable(on_event):
        raise TeamConfigError(f"on_event must be a function, not {type(on_event).__name__}")
    approve_plan = options.get("approve_plan")
    if approve_plan is not None and (not callable(approve_plan) or is_sync(approve_plan)):
        raise TeamConfigError("approve_plan must be an async function from tasks to a Verdict")
    return RunRequest(
        team=team,
        setup=setup,
        members=[(member, bindings[member.id]) for member in team.members.values()],
        goal=goal,
        run_id=secrets.token_hex(8) if run_id is None else checked_id("run_id", run_id),
        tasks=options.get("tasks"),
        budget=checked_budget(options.get("budget")),
        output_type=options.get("output_type"),
        output_schema=schema_of(options.get("output_type")),
        context=options.get("context"),
        metadata=checked_metadata(options.get("metadata")),
        on_event=on_event,
        approve_plan=approve_plan,
    )


def checked_budget(budget: object) -> Budget | None:
    if not isinstance(budget, Budget | None):
        raise TeamConfigError(f"budget must be a Budget or None, not {type(budget).__name__}")
    return budget


def check_roster(team: AgentTeam, bindings: Mapping[str, object], options: RunOptions) -> None:
    if not team.members_by_role(TeamRole.WORKER):
        raise TeamConfigError(
            "the team has no worker; add one with add_member(id, TeamRole.WORKER)"
        )
    if unbound := [id_ for id_ in team.members if id_ not in bindings]:
        raise TeamConfigError(
            f"no executor for {listed(unbound)}; call bind_session(id, executor) for each member"
        )
    if team.members_by_role(TeamRole.LEAD):
        return
    add_lead = "add one with add_member(id, TeamRole.LEAD)"
    if team.config.max_replans:
        raise TeamConfigError(f"max_replans needs a lead to write new plans; {add_lead}")
    if team.config.synthesize or options.get("output_type"):
        option = "synthesize" if team.config.synthesize else "output_type"
        raise TeamConfigError(f"{option} needs a lead to write the output; {add_lead}")


def schema_of(output_type: object) -> dict[str, Any] | None:
    if output_type is None:
        return None
    if not (isinstance(output_type, type) and issubclass(output_type, BaseModel)):
        raise TeamConfigError(
            f"output_type must be a subclass of pydantic.BaseModel, not {output_type!r}; "
            "wrap any other type in pydantic.RootModel"
        )
    try:
        return output_type.model_json_schema()
    except PydanticUserError as error:
        raise TeamConfigError(f"output_type has no JSON schema: {error.message}") from error


def checked_metadata(metadata: object) -> dict[str, Any]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise TeamConfigError(f"metadata must be a dict, not {type(metadata).__name__}")
    try:
        text = clean(json.dumps(dict(metadata), ensure_ascii=False, allow_nan=False))
        (found,) = find_json(checked_text("metadata", text, MAX_METADATA_CHARS))
    except (TypeError, ValueError, RecursionError, UnusableReply) as error:
        raise TeamConfigError(
            f"metadata must be JSON ({error}); use context= for objects"
        ) from None
    return dict(found.value)
