"""Opening a run: its journal, executors, repository and state. Nothing is paid for yet."""

import os
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import anyio.to_thread

from teamrunner.calls.call import CURRENT, Blobs
from teamrunner.calls.executor import Resources
from teamrunner.calls.log import RunLog
from teamrunner.core.budget import Account, Amount, Budget, Ledger
from teamrunner.core.content import Attachment
from teamrunner.core.errors import RunBusyError, TeamConfigError, listed
from teamrunner.core.events import Event, Notice, RunEnded, RunStarted
from teamrunner.core.roster import Copies, MemberInfo, Revision, TeamRole, Verification
from teamrunner.core.stages import Purpose
from teamrunner.core.start import (
    check_require,
    check_revision,
    check_same_quorum,
    first_plan,
    ignored_settings,
    refuse_misfits,
)
from teamrunner.core.state import RunState
from teamrunner.core.tasks import PlannedTask, TaskStatus, TeamTask
from teamrunner.core.team import TeamTaskBoard, handle_of
from teamrunner.core.text import clean, quote
from teamrunner.runner.candidates import quorum_of
from teamrunner.runner.checks import gives_examples, name_of
from teamrunner.runner.folders import in_workspace, most_shared
from teamrunner.runner.inputs import (
    Inputs,
    Projects,
    get_files,
    get_projects,
    put_files,
    put_projects,
    read_files,
    survey_projects,
)
from teamrunner.runner.members import OpenMember, open_member
from teamrunner.runner.setup import RunRequest
from teamrunner.store.accounts import open_account
from teamrunner.store.blobs import RunBlobs, get_blob
from teamrunner.store.protocol import InboxMessage, Journal, UnknownRunError, local_files_of, own
from teamrunner.tools.redaction import redact
from teamrunner.workspace.secrets import learn_secrets

if TYPE_CHECKING:
    from teamrunner.workspace.git import Isolation, Past, RunRepository


@dataclass(frozen=True, slots=True)
class OpenRun:
    """All that a run's calls need. Its owner must claim `task_board` before the next await."""

    request: RunRequest
    state: RunState
    members: Mapping[str, OpenMember]
    # The values that no event may hold. Executors add to them.
    secrets: Collection[str]
    workspace: Path | None
    ledger: Ledger | None
    repository: "RunRepository | None" = None
    journal: Journal | None = None
    # What the scheduler is told as the run starts or resumes.
    infos: tuple[MemberInfo, ...] = ()
    budget: Budget | None = None
    notices: Sequence[Notice] = ()
    unread: Sequence[InboxMessage] = ()
    task_board: TeamTaskBoard = field(default_factory=TeamTaskBoard)
    revision: Revision | None = None
    inputs: Inputs = field(default_factory=Inputs)

    def mask(self, text: str) -> str:
        return redact(text, self.secrets) if self.secrets else text


async def take_run(
    request: RunRequest, resources: Resources
) -> tuple[Journal | None, RunState | None]:
    """Become the run's owner. Return its journal, and its stored state unless it is new."""
    if (store := request.setup.store) is None:
        return None, None
    try:
        owning = own(store, request.run_id, create=request.goal is not None, outer=request.outer)
        journal, stored = await resources.enter_async_context(owning)
    except RunBusyError:
        # The owner of a finished run is only reading its result, as any number of callers may.
        with suppress(UnknownRunError):
            events = await store.events(request.run_id)
            if events and isinstance(first := events[0], RunStarted):
                await anyio.to_thread.run_sync(request.check_is, first)
            ended = events and isinstance(events[-1], RunEnded)
            if ended and request.only_reads(state := await _fold(request, events)):
                return None, state
        raise
    return journal, await _fold(request, stored) if stored else None


async def _fold(request: RunRequest, events: list[Event]) -> RunState:
    state = await anyio.to_thread.run_sync(RunState.fold, events)
    await anyio.to_thread.run_sync(request.check_is, state.started)
    if state.is_cancelled and not (state.ended or request.reopen or request.message):
        # Its owner died as it stopped, and it is listed as cancelled.
        last = events[-1]
        state.apply(RunEnded("cancelled", None, run_id=last.run_id, seq=last.seq, time=last.time))
    if request.only_reads(state):
        # Nothing more is opened for a finished run, and it has no more events to warn in.
        RunLog(request.run_id).write(map(Notice, _ignored_changes(request, state)))
        board = _free_board(request, state)
        handle_of(board).lend(state.board, None)
        handle_of(board).take_back(used=state.planned)
    return state


async def open_run(
    request: RunRequest,
    stored: RunState | None,
    resources: Resources,
    journal: Journal | None = None,
    blobs: Blobs | None = None,
) -> OpenRun:
    started = stored.started if stored else None
    if request.workspace is not None or (started and started.workspace):
        request = await anyio.to_thread.run_sync(in_workspace, request, started)
    setup = request.setup
    if setup.store:
        blobs = RunBlobs(setup.store.blobs(request.run_id))
    files = await _attachments(request, started, blobs)
    budget = request.budget or (stored.budget if stored else None) or setup.budget
    ledger = _ledger(budget, stored, await _open_account(request, started, resources, journal))
    if ledger and ledger.account:
        request = replace(request, account=ledger.account.name)
    members = {
        member.id: await open_member(
            member, binding, resources, caps_cost=ledger is not None and ledger.caps_cost
        )
        for member, binding in request.members
    }
    for each in members.values():
        for file in files:
            each.executor.check_attachment(file)
    workspace = setup.workspace or workers_folder(members)
    shared = setup.isolated_folder or workspace or most_shared(_workers_folders(members))
    isolation = await _isolation(request, stored, members, shared)
    folder = shared if isolation else None
    verification = verification_of(request, stored, isolation, folder)
    if folder and setup.store:
        from teamrunner.workspace.git.worktree import site_of

        verification = replace(verification, site=await anyio.to_thread.run_sync(site_of, folder))
    infos = _member_infos(request, members, verification, shared)
    if verification.quorum:
        _check_candidates_are_apart(members, infos, None if isolation else shared)
    revision, changes = None, []
    if stored:
        own = None if request.workspace is None else str(request.workspace)
        revision = Revision(verification, request.output_schema, request.account, own)
        changes = check_revision(stored, infos, revision, request.output_type)
        changes += check_same_quorum(stored, quorum_of(setup.consensus))
        changes += await _check_folder(stored, verification)
    # Made now to find its mistakes early, from copies, so that a refusal leaves the board alone.
    posted = () if stored else deepcopy(tuple(_free_board(request, None)))
    state = stored or _new_state(request, posted, infos, budget, verification)

    if top := folder or workspace:
        await learn_secrets(top, resources)
    mask = partial(redact, secrets=resources.secrets)
    journal_files = await local_files_of(setup.store)
    repository = None
    if isolation:
        opening = _open_repository(
            request, isolation, state, verification.site, mask, journal_files
        )
        repository = await resources.enter_async_context(opening)
    try:
        warnings = await _prepare_checks(request, state, repository, workspace, resources)
        # A follow-up to finished work starts from the project as it is now.
        is_new = not stored or (
            request.message and stored.ended and stored.ended.stop_reason == "done"
        )
        projects = await get_projects(verification.project, blobs) if blobs and not is_new else {}
        if not projects:
            projects, said = await _survey(request, stored, members, infos, top, repository, mask)
            warnings += said
            key = await put_projects(projects, blobs) if blobs and projects else None
            verification = replace(verification, project=key)
        named = () if stored else request.stored_files or await put_files(files, blobs)
    except BaseException:
        if repository and not stored:
            await repository.withdraw()
        raise
    warnings += _uncapped_programs(members, ledger)
    workers = [info for info in infos if info.role is TeamRole.WORKER]
    if setup.isolation and all(info.usd_per_token and not info.tools for info in workers):
        warnings.append(
            "no worker has a tool to change its worktree with; "
            "give the repository as the workspace, as in with_agent(team, agent, repo)"
        )
    if journal_files:
        in_place = [each for each in members.values() if each.workspace != folder]
        warnings += await _journal_in_reach(journal_files[0], in_place)
    unread = await setup.store.unread(request.run_id) if setup.store and stored else ()
    board = _free_board(request, stored)
    warnings += _posted_too_late(request.team.task_board)
    if stored:
        warnings += changes + _ignored_changes(request, stored)
    elif posted or len(board):
        state = _new_state(request, tuple(board), infos, budget, verification)
    if revision:
        revision = replace(revision, verification=verification)
    else:
        state.started.verification, state.started.attachments = verification, named

    notices = [
        Notice(mask(text)) for text in (*(repository.warnings if repository else ()), *warnings)
    ]
    return OpenRun(
        request,
        state,
        members,
        resources.secrets,
        folder or workspace,
        ledger,
        repository,
        journal,
        infos,
        budget,
        notices,
        unread,
        board,
        revision,
        Inputs(files, projects),
    )


async def _attachments(
    request: RunRequest, started: RunStarted | None, blobs: Blobs | None
) -> tuple[Attachment, ...]:
    if named := started.attachments if started else request.stored_files:
        assert blobs
        return await get_files(named, blobs)
    if started or not request.attachments:
        return ()
    return await anyio.to_thread.run_sync(read_files, request.attachments)


async def _survey(
    request: RunRequest,
    stored: RunState | None,
    members: Mapping[str, OpenMember],
    infos: Sequence[MemberInfo],
    shared: Path | None,
    repository: "RunRepository | None",
    mask: Callable[[str], str],
) -> tuple[Projects, list[str]]:
    """Read the project in each folder that members work in."""
    folders = {
        info.id: cast(Path, members[info.id].workspace) for info in infos if info.own_workspace
    }
    if shared and (outer := CURRENT.get()) and outer.project and outer.workspace:
        from teamrunner.workspace.layout import stand_in

        # The task's copy may hold the edits of an earlier attempt.
        if await anyio.to_thread.run_sync(stand_in, shared, outer.workspace) == outer.workspace:
            return {"": outer.project}, []
    if repository and repository.differs_from_checkout(resumed=stored is not None):
        shared = await repository.head_workspace()
    if not (folders := folders | ({"": shared} if shared else {})):
        return {}, []
    return await survey_projects(folders, mask)


def _uncapped_programs(members: Mapping[str, OpenMember], ledger: Ledger | None) -> list[str]:
    """Warn of the other programs that a limit cannot bind."""
    tokens, dollars, _ = ledger.room.limits() if ledger else (None, None, None)
    reporting = {id_: each.executor.reports for id_, each in members.items()}
    warnings = []
    for limit, what, silent in (
        (dollars, "cost", ("tokens", "nothing")),
        (tokens, "tokens", ("nothing",)),
    ):
        if limit is not None and (ids := [id_ for id_ in reporting if reporting[id_] in silent]):
            warnings.append(f"the cap on {what} cannot bind {listed(ids)}, which may not report it")
    if tokens is not None and (ids := [i for i in reporting if reporting[i] in ("cost", "tokens")]):
        warnings.append(f"the cap on tokens cannot stop {listed(ids)} in the middle of a task")
    return warnings


async def _open_account(
    request: RunRequest, started: RunStarted | None, resources: Resources, journal: Journal | None
) -> Account | None:
    """Return the run's account, unless it has none or spends from that of the run around it."""
    stored = started.account if started else None
    outer = call.ledger.account if (call := CURRENT.get()) and call.ledger else None
    if stored and request.account not in (None, stored):
        raise TeamConfigError(
            f"the run {quote(request.run_id)} spends from another account than "
            f"{quote(request.account or '')}; leave out account= to resume it with its own"
        )
    if (name := request.account or stored) is None or (outer and name == outer.name):
        return None
    if outer:
        raise TeamConfigError(
            f"this run is inside one that spends from the account {quote(outer.name)}, "
            f"so it cannot have {quote(name)}; give account= to the outer run alone"
        )
    if request.setup.store is None or journal is None:
        raise TeamConfigError(
            "an account is kept in a store; pass store=SQLiteStore(path) to the runner"
        )
    return await resources.enter_async_context(
        open_account(request.setup.store, name, journal.flush)
    )


async def _check_folder(stored: RunState, now: Verification) -> list[str]:
    """Only a folder that is gone can have moved to the one that the runner has now."""
    old, new = (each.copies and each.copies.folder for each in (stored.started.verification, now))
    if not (old and new) or old == new:
        return []
    if await anyio.Path(old).is_dir() and not await anyio.Path(old).samefile(new):
        refuse_misfits(stored, [f"its workspace was {old}, not {new}"])
    return [clean(f"the run's workspace has moved from {old} to {new}")]


async def _isolation(
    request: RunRequest,
    stored: RunState | None,
    members: Mapping[str, OpenMember],
    folder: Path | None,
) -> "Isolation | None":
    """Return what gives each task its own copy of the folder, if anything does."""
    setup = request.setup
    if setup.in_place or not folder:
        return None
    from teamrunner.workspace.git import GitWorktrees, PrivateCopies
    from teamrunner.workspace.layout import layout_of, stand_in

    if isinstance(setup.isolation, GitWorktrees):
        return setup.isolation
    # A run inside a task works in that task's copy, which is judged and lands as a whole.
    enclosing = call.workspace if (call := CURRENT.get()) else None
    inside = await anyio.to_thread.run_sync(
        lambda: layout_of(stand_in(folder, enclosing) if enclosing else folder)
    )
    if inside and setup.isolation:
        raise TeamConfigError(
            f"this run is inside a task that has a copy of {folder} already; "
            "give isolation= to the outer runner alone"
        )
    if setup.isolation:
        return setup.isolation
    began_in_place = stored and not stored.started.verification.isolated
    if inside or began_in_place or not {None, folder} & set(_workers_folders(members)):
        return None
    return PrivateCopies(folder)


def _open_repository(
    request: RunRequest,
    isolation: "Isolation",
    state: RunState,
    site: str | None,
    mask: Callable[[str], str],
    hidden: list[Path],
) -> "AbstractAsyncContextManager[RunRepository]":
    from teamrunner.workspace.git import open_repository

    copies = state.started.verification.copies
    return open_repository(
        isolation,
        copies.key if copies else request.run_id,
        resume=state.seq > 0,
        owned=request.setup.store is not None,
        past=_past_of(request, state, site),
        mask=mask,
        hidden=hidden,
    )


def _past_of(request: RunRequest, state: RunState, site: str | None) -> "Past":
    from teamrunner.tools.toolbox import CHANGE_FILES
    from teamrunner.workspace.git import Past
    from teamrunner.workspace.git.patches import Patch, read_patch

    tasks, was = state.board.tasks, state.started.verification
    landed = {id_: commit for id_ in state.landed if (commit := tasks[id_].commit)}
    earlier = state.landed if request.message else state.landed[: state.landed_earlier]
    unfinished = [id_ for id_, task in tasks.items() if task.status is not TaskStatus.DONE]
    attempts = [
        *state.board.interrupted_attempts.values(),
        *(attempt for id_ in unfinished for attempt in tasks[id_].history),
    ]
    in_place = {info.id for info in state.members if info.own_workspace}
    uses = (use for a in attempts if a.member_id not in in_place for use in a.tool_calls)
    wrote = any(use.succeeded and use.tool in CHANGE_FILES for use in uses)

    async def patches() -> dict[str, Patch]:
        assert request.setup.store
        get = partial(get_blob, request.setup.store.blobs(request.run_id))
        ids = [*(landed if was.copies else ()), *unfinished]
        return {id_: await read_patch(k, get) for id_ in ids if (k := state.saved_work.get(id_))}

    return Past(
        landed,
        sum(id_ in landed for id_ in earlier),
        followed_up=request.message is not None,
        wrote=wrote or not state.saved_work.keys().isdisjoint(unfinished),
        landing=next((id_ for id_, c in state.calls.items() if c.purpose is Purpose.LAND), None),
        patches=patches if was.site not in (None, site) else None,
    )


def verification_of(
    request: RunRequest,
    stored: RunState | None = None,
    isolation: "Isolation | None" = None,
    folder: Path | None = None,
) -> Verification:
    setup, branch, copies = request.setup, None, None
    # With no approver now, its plans wait for an answer through the inbox.
    approved_plans = bool(stored and stored.started.verification.approves_plans)
    if isolation:
        from teamrunner.workspace.git import GitWorktrees, run_branch

        if isinstance(isolation, GitWorktrees):
            branch = run_branch(request.run_id)
        else:
            # Not the run's id, which another journal may have too.
            kept = stored.started.verification.copies if stored else None
            copies = Copies(str(folder), kept.key if kept else secrets.token_hex(8))
    return Verification(
        tuple(map(name_of, setup.checker.checks)),
        tuple(map(name_of, setup.checker.final_checks)),
        branch,
        copies=copies,
        approves_plans=approved_plans or request.approve_plan is not None,
        search_path=clean(os.environ.get("PATH", "")),
        examples=(
            stored.started.verification.examples
            if stored
            else request.team.config.free_checks and gives_examples(request.goal or "")
        ),
        quorum=stored.started.verification.quorum if stored else quorum_of(setup.consensus),
        protected=isolation.protected if isolation else (),
        project=stored.started.verification.project if stored else None,
    )


def _check_candidates_are_apart(
    members: Mapping[str, OpenMember], infos: Sequence[MemberInfo], in_place: Path | None
) -> None:
    """In one folder, each would build on the last, and the edits of all would stay."""
    for info in infos:
        folder = members[info.id].workspace if info.own_workspace else in_place
        if folder and info.role is TeamRole.WORKER and info.writes:
            raise TeamConfigError(
                f"each candidate needs a copy of its own, but {quote(info.id)} works in place, in "
                f"{folder}; let the run make copies, or do without consensus="
            )


def _ledger(
    budget: Budget | None, stored: RunState | None, account: Account | None
) -> Ledger | None:
    limit, spent = Amount.allowed_by(budget), stored.spent if stored else ()
    if (call := CURRENT.get()) and call.ledger:
        return Ledger(limit, spent, call.ledger, call.kept, account)
    return Ledger(limit, spent, account=account) if budget or account else None


def _member_infos(
    request: RunRequest,
    members: Mapping[str, OpenMember],
    verification: Verification,
    folder: Path | None,
) -> tuple[MemberInfo, ...]:
    """Describe the members to the scheduler. `folder` is the one that the team shares."""
    shared = (None, folder)
    apart = {id_: each.workspace for id_, each in members.items() if each.workspace not in shared}
    for id_, workspace in apart.items() if verification.branch else ():
        raise TeamConfigError(
            f"{quote(id_)} has a workspace of its own, {workspace}, but with worktrees "
            f"every member works in copies of {folder}; give it that folder"
        )
    limit = request.setup.role_concurrency
    return tuple(
        replace(each.info, own_workspace=id_ in apart, role_concurrency=limit)
        for id_, each in members.items()
    )


def _free_board(request: RunRequest, stored: RunState | None) -> TeamTaskBoard:
    board = request.team.task_board
    taken = handle_of(board).used or (stored and _posted_for_another(board, stored))
    return TeamTaskBoard() if taken else board


def _posted_for_another(board: TeamTaskBoard, stored: RunState) -> bool:
    """A program that starts again posts a run's tasks again, and no other run must do those."""
    if handle_of(board).used or not len(board):
        return False
    posted = [(task.id, task.description) for task in board]
    return posted != [(task.id, task.description) for task in stored.started.tasks]


def _posted_too_late(board: TeamTaskBoard) -> list[str]:
    """Return a warning, once, for tasks that were posted after the board's run had ended."""
    handle = handle_of(board)
    late, handle.late = handle.late, 0
    if not late:
        return []
    return [
        f"no run takes what was posted to the team's board after its first run ({late:,} in all); "
        "give a later run its tasks as tasks="
    ]


def _ignored_changes(request: RunRequest, stored: RunState) -> list[str]:
    """Return a warning for all that the caller has changed to no effect."""
    warnings = ignored_settings(stored.started, request.team.config, request.metadata)
    if _posted_for_another(request.team.task_board, stored):
        warnings.append("the stored run keeps its own tasks; those posted wait for a new run")
    ran_out = stored.ended and stored.ended.stop_reason in ("budget", "timeout")
    if ran_out and not request.budget and request.setup.budget not in (None, stored.budget):
        warnings.append("the stored run keeps its budget; to replace it, pass budget= in the call")
    return warnings


async def _journal_in_reach(path: Path, members: Iterable[OpenMember]) -> list[str]:
    if not (folders := {each.workspace for each in members if each.workspace}):
        return []

    def is_inside() -> bool:
        return any(path.is_relative_to(os.path.realpath(folder)) for folder in folders)

    if not await anyio.to_thread.run_sync(is_inside):
        return []
    return [
        clean(f"the journal {path} is inside the workspace, where an agent's commands can read ")
        + "or remove it; keep it elsewhere"
    ]


def _new_state(
    request: RunRequest,
    posted: tuple[TeamTask, ...],
    infos: tuple[MemberInfo, ...],
    budget: Budget | None,
    verification: Verification,
) -> RunState:
    started = RunStarted(
        request.goal or "",
        request.team.name,
        request.team.config,
        infos,
        deepcopy(posted),
        request.output_schema,
        request.metadata,
        budget,
        verification=verification,
        account=request.account,
        workspace=None if request.workspace is None else str(request.workspace),
        run_id=request.run_id,
    )
    started.plan = first_plan(started, request.tasks)
    check_require(started)
    return RunState(started, posted)


def workers_folder(members: Mapping[str, OpenMember]) -> Path | None:
    """Return the folder that the workers have, if they have just one between them."""
    folders = set(_workers_folders(members)) - {None}
    return folders.pop() if len(folders) == 1 else None


def _workers_folders(members: Mapping[str, OpenMember]) -> list[Path | None]:
    return [each.workspace for each in members.values() if each.info.role is TeamRole.WORKER]


async def _prepare_checks(
    request: RunRequest,
    state: RunState,
    repository: "RunRepository | None",
    workspace: Path | None,
    resources: Resources,
) -> list[str]:
    checker = request.setup.checker
    tasks: tuple[PlannedTask | TeamTask, ...] = (
        *(state.proposal or ()),
        *state.board.tasks.values(),
    )
    lines = dict.fromkeys(task.check for task in tasks if task.check)
    if not (lines or checker.checks or checker.final_checks):
        return []
    commands = checker.commands()
    if resources.check_gates and (commands or lines):
        from teamrunner.workspace.process import shown

        for admit in resources.check_gates:
            await admit([*(shown(each.command) for each in commands), *lines])
    folder = await repository.head_workspace() if repository else workspace
    warnings = await checker.probe(lines, folder, state.started.verification.search_path)
    return warnings if state.seq else await checker.already_failing(folder)
