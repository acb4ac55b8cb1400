"""A runner's set-up and each run's options, checked before anything is paid for."""

import json
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from pydantic import BaseModel, PydanticUserError

from teamrunner.calls.call import CURRENT
from teamrunner.calls.executor import BuiltinExecutor
from teamrunner.calls.interception import offline
from teamrunner.calls.questions import ask_later
from teamrunner.core.budget import Budget
from teamrunner.core.content import StoredFile
from teamrunner.core.errors import TeamConfigError, listed, unknown
from teamrunner.core.events import Event, RunStarted
from teamrunner.core.limits import MAX_METADATA_CHARS, checked_id, checked_text
from teamrunner.core.replies import UnusableReply, find_json
from teamrunner.core.roster import TeamMember, TeamRole
from teamrunner.core.start import check_same_work
from teamrunner.core.state import RunState
from teamrunner.core.tasks import PlannedTask, Verdict
from teamrunner.core.team import AgentTeam
from teamrunner.core.text import clean, quote
from teamrunner.runner.candidates import Consensus
from teamrunner.runner.checks import Check, Checker
from teamrunner.runner.inputs import GivenFiles, check_same_files, checked_files
from teamrunner.runner.members import Binding, is_sync

if TYPE_CHECKING:
    from teamrunner.store.protocol import Store
    from teamrunner.workspace.git import InPlace, Isolation

OnEvent = Callable[[Event], Awaitable[object] | object]
ApprovePlan = Callable[[list[PlannedTask]], Awaitable[Verdict]]
ReadyPlan = Sequence[str | Mapping[str, Any] | PlannedTask] | Mapping[str, Any]


class RunnerOptions(TypedDict, total=False):
    """The keywords of `TeamRunner`, for whatever makes one."""

    checks: Iterable[Check]
    final_checks: Iterable[Check]
    isolation: "Isolation | InPlace | None"
    store: "Store | None"
    budget: Budget | None
    consensus: Consensus | None


class ResumeOptions(TypedDict, total=False):
    """The keywords of `resume`."""

    budget: Budget | None
    output_type: type[BaseModel] | None
    context: object
    metadata: Mapping[str, Any] | None
    on_event: OnEvent | None
    approve_plan: ApprovePlan | None
    account: str | None
    workspace: str | PathLike[str] | None
    reopen: bool


class ToolOptions(ResumeOptions, total=False):
    """The keywords of `as_tool`."""

    tasks: ReadyPlan | None
    attachments: GivenFiles | None


class RunOptions(ToolOptions, total=False):
    """The keywords of `run_until_done` and `stream`."""

    run_id: str | None


@dataclass(slots=True)
class RunnerSetup:
    """What all the runs of one runner have in common.

    With no `isolation` and not `in_place`, each run makes private copies of any workspace.
    """

    team: AgentTeam
    checker: Checker
    isolation: "Isolation | None"
    isolated_folder: Path | None
    in_place: bool
    store: "Store | None"
    budget: Budget | None
    consensus: Consensus | None
    workspace: Path | None = None
    bindings: dict[str, Binding] = field(default_factory=dict)
    # The most calls that the members of one role have in flight together.
    role_concurrency: int | None = None
    # Each is called as a run is asked for, and may adjust the team.
    before_run: list[Callable[[], None]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class RunRequest:
    """One run to start or, with no `goal`, to resume."""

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
    # The id and the start time of the run that makes this one, through a team that is its member.
    outer: tuple[str, float] | None = None
    # The follow-up that a stored run is resumed with.
    message: str | None = None
    reopen: bool = True
    account: str | None = None
    workspace: str | PathLike[str] | None = None
    attachments: GivenFiles = ()
    # In their place, those that a client has stored already.
    stored_files: tuple[StoredFile, ...] = ()

    @property
    def team(self) -> AgentTeam:
        return self.setup.team

    def check_is(self, first: Event) -> None:
        """Raise `TeamConfigError` unless it asks for the run that began so. It may block."""
        assert isinstance(first, RunStarted)
        check_same_work(first, self.goal, self.tasks)
        check_same_files(self.run_id, self.attachments, [each.blob for each in first.attachments])

    def only_reads(self, stored: RunState) -> bool:
        """Say whether the stored run is left as it is, and its result returned."""
        if self.message:
            return False
        return not stored.can_resume or (stored.is_over and not self.reopen)


def checked_setup(
    team: AgentTeam,
    checker: Checker,
    isolation: "Isolation | InPlace | None",
    store: "Store | None",
    budget: Budget | None,
    consensus: Consensus | None,
) -> RunnerSetup:
    if not isinstance(team, AgentTeam):
        raise TeamConfigError(f"team must be an AgentTeam, not {type(team).__name__}")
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
        from teamrunner.store.protocol import Store

        if not isinstance(store, Store):
            raise TeamConfigError(
                f"store must be a Store, such as SQLiteStore(path), not {store!r:.80}"
            )
    if not isinstance(consensus, Consensus | None):
        raise TeamConfigError(f"consensus must be Consensus(candidates=N), not {consensus!r:.80}")
    folder = isolated.repo.resolve() if isolated else None
    in_place = isolation is not isolated
    return RunnerSetup(
        team, checker, isolated, folder, in_place, store, checked_budget(budget), consensus
    )


def checked_request(setup: RunnerSetup, goal: str | None, options: RunOptions) -> RunRequest:
    """Raise `TeamConfigError` for a set-up that cannot work, with the way to fix it."""
    team, bindings = setup.team, setup.bindings
    for prepare in setup.before_run:
        prepare()
    check_option_names(options, RunOptions.__optional_keys__)
    check_roster(team, bindings, options)
    if setup.isolation:
        _refuse_inner_isolation(setup)
    run_id, on_event = options.get("run_id"), options.get("on_event")
    if on_event is not None and not callable(on_event):
        raise TeamConfigError(f"on_event must be a function, not {type(on_event).__name__}")
    approve_plan = options.get("approve_plan")
    if approve_plan is not None and (not callable(approve_plan) or is_sync(approve_plan)):
        raise TeamConfigError("approve_plan must be an async function from tasks to a Verdict")
    account = options.get("account")
    if not isinstance(reopen := options.get("reopen", True), bool):
        raise TeamConfigError(f"reopen must be True or False, not {reopen!r:.80}")
    return RunRequest(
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
        reopen=reopen,
        account=None if account is None else checked_id("account", account),
        workspace=options.get("workspace"),
        attachments=checked_files(options.get("attachments")),
    )


def check_option_names(options: Mapping[str, object], known: frozenset[str]) -> None:
    for name in options.keys() - known:
        raise TypeError(unknown("option", name, sorted(known)))


def refuse_unanswerable(request: RunRequest) -> None:
    """Raise `TeamConfigError` if a run that is not streamed could only lose its work by asking."""
    if request.setup.store or CURRENT.get() or offline():
        return
    bindings = [binding for _, binding in request.members]
    bindings += [b for each in bindings for s in setups_within(each) for b in s.bindings.values()]
    if request.approve_plan is ask_later:
        asker = "approve_plan=ask_later"
    elif any(isinstance(each, BuiltinExecutor) and each.asks_later for each in bindings):
        asker = "an agent with approver=ask_later or ask_user=True"
    else:
        return
    raise TeamConfigError(
        f"{asker} leaves questions open, and nobody could answer them in this run; give the "
        "runner store=SQLiteStore(path), or use runner.stream and answer them there"
    )


def _refuse_inner_isolation(setup: RunnerSetup) -> None:
    """A task would pass its checks and land with none of such a team's work."""
    for worker in setup.team.members_by_role(TeamRole.WORKER):
        if any(inner.isolation for inner in setups_within(setup.bindings[worker.id])):
            raise TeamConfigError(
                f"{quote(worker.id)} is a team with an isolation of its own, so its work would "
                "never pass this run's checks; give isolation= to the outer runner alone"
            )


def setups_within(binding: Binding) -> Iterator[RunnerSetup]:
    """If the executor is a team, yield its set-up and those of the teams in it at any depth."""
    if isinstance(binding, BuiltinExecutor) and isinstance(
        setup := getattr(binding, "setup", None), RunnerSetup
    ):
        yield setup
        for inner in setup.bindings.values():
            yield from setups_within(inner)


def shares_a_folder(setup: RunnerSetup) -> bool:
    """Say whether two runs at once would edit the same files."""
    folders = {
        each.workspace for each in setup.bindings.values() if isinstance(each, BuiltinExecutor)
    }
    # The runner's own folder is where command-line agents and users' executors work.
    folders = {setup.isolated_folder or setup.workspace, *folders} - {None}
    # Only one folder is copied: a member with another edits that in place.
    return len(folders) > (0 if setup.in_place else 1)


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
