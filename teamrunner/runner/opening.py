"""Getting a run ready: its journal, executors, repository and state. Nothing is paid for yet."""

import os
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio.to_thread

from teamrunner.calls.call import CURRENT
from teamrunner.calls.executor import Resources
from teamrunner.core.answers import Reader
from teamrunner.core.budget import Amount, Budget, Ledger
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.events import Event, Notice, RunEnded, RunStarted
from teamrunner.core.roster import Copies, MemberInfo, TeamRole, Verification
from teamrunner.core.scheduler import Scheduler
from teamrunner.core.start import check_fits_stored, check_same_work, first_plan, passed_over
from teamrunner.core.state import RunState
from teamrunner.core.task_board import TeamTaskBoard
from teamrunner.core.tasks import Attempt, PlannedTask, TaskStatus, TeamTask
from teamrunner.core.text import clean, quote
from teamrunner.runner.bindings import OpenBinding, open_binding
from teamrunner.runner.checking import name_of
from teamrunner.runner.jobs import Jobs
from teamrunner.runner.logs import RunLog
from teamrunner.runner.request import RunRequest
from teamrunner.store.protocol import (
    FILE_ENDINGS,
    Journal,
    RunBusyError,
    UnknownRunError,
    unknown_run,
)
from teamrunner.tools.redaction import redact
from teamrunner.workspace.secrets import secret_values

if TYPE_CHECKING:
    from teamrunner.workspace.git import Isolation, RunRepository


@dataclass(frozen=True, slots=True)
class Opening:
    """A run that can be driven. It must take its board before the next await."""

    scheduler: Scheduler
    jobs: Jobs
    task_board: TeamTaskBoard
    members: tuple[MemberInfo, ...]
    budget: Budget | None
    ledger: Ledger | None
    notices: list[Notice]


async def take_run(
    request: RunRequest, resources: Resources
) -> tuple[Journal | None, RunState | None]:
    """Become the run's owner. Return its journal, and its stored state unless it is new."""
    if (store := request.setup.store) is None:
        return None, None
    try:
        owning = store._own(request.run_id, create=request.goal is not None)
        journal = await resources.enter_async_context(owning)
    except RunBusyError:
        # The owner of a finished run is only reading its result, as any number of callers may.
        with suppress(UnknownRunError):
            events = await store.events(request.run_id)
            ended = events and isinstance(events[-1], RunEnded)
            if ended and not (state := await _fold(request, events)).can_go_on:
                return None, state
        raise
    if journal.stored:
        return journal, await _fold(request, journal.stored)
    if request.goal is None:
        raise unknown_run(request.run_id)
    return journal, None


async def _fold(request: RunRequest, events: list[Event]) -> RunState:
    state = await anyio.to_thread.run_sync(RunState.fold, events)
    await anyio.to_thread.run_sync(check_same_work, state.started, request.goal, request.tasks)
    if not state.can_go_on:
        # Nothing more is opened for a finished run, and it has no more events to warn in.
        RunLog(request.run_id).write(map(Notice, _not_taken(request, state)))
        board = _free_board(request, state)
        board._lend(state.board, None)
        board._take_back(used=state.course.planned)
    return state


async def open_run(request: RunRequest, stored: RunState | None, resources: Resources) -> Opening:
    setup = request.setup
    budget = request.budget or (stored.budget if stored else None) or setup.budget
    ledger = _ledger(budget, stored)
    bindings = {
        member.id: await open_binding(
            member, binding, resources, caps_cost=ledger is not None and ledger.caps_cost
        )
        for member, binding in request.members
    }
    workspace = setup.workspace or workers_folder(bindings)
    isolation, folder = await _isolation(request, stored, bindings, workspace)
    verification = verification_of(request, stored, isolation, folder)
    members = _seats(request, bindings, verification, folder)
    if stored:
        check_fits_stored(stored, members, verification, request.output_schema)
    # Made now to find its mistakes early, from copies, so that a refusal leaves the board alone.
    posted = () if stored else deepcopy(tuple(_free_board(request, None)))
    state = stored or _new_state(request, posted, members, budget, verification)

    # A built-in agent has looked through its own workspace.
    for unseen in filter(None, {folder or workspace} - {b.workspace for b in bindings.values()}):
        resources.secrets |= await anyio.to_thread.run_sync(secret_values, unseen)
    mask = partial(redact, secrets=resources.secrets)
    repository = None
    if isolation:
        from teamrunner.tools.toolbox import CHANGE_FILES

        opening = isolation._open(
            verification.copies.key if verification.copies else request.run_id,
            resume=stored is not None,
            owned=setup.store is not None,
            landed=[task.commit for task in state.board.tasks.values() if task.commit],
            wrote=any(
                use.succeeded and use.tool in CHANGE_FILES
                for attempt in _unfinished_attempts(state)
                for use in attempt.tool_calls
            ),
            mask=mask,
            hidden=await anyio.to_thread.run_sync(_journal_files, request),
        )
        repository = await resources.enter_async_context(opening)
    try:
        warnings = await _prepare_checks(request, state, repository, workspace, resources)
    except BaseException:
        if repository and not stored:
            await repository.withdraw()
        raise
    workers = [seat for seat in members if seat.role is TeamRole.WORKER]
    if setup.isolation and all(seat.usd_per_token and not seat.tools for seat in workers):
        warnings.append(
            "no worker has a tool to change its worktree with; "
            "give the repository as the workspace, as in with_agent(team, agent, repo)"
        )
    if setup.store:
        in_place = [binding for binding in bindings.values() if binding.workspace != folder]
        warnings += await _journal_in_reach(setup.store.path, in_place)
    board = _free_board(request, stored)
    warnings += _posted_too_late(request.team.task_board)
    if stored:
        warnings += _not_taken(request, stored)
    elif posted or len(board):
        state = _new_state(request, tuple(board), members, budget, verification)

    jobs = Jobs(request, state, bindings, repository, folder or workspace)
    reader = Reader(
        request.output_type, lambda id_, line: bindings[id_].may_run(line), jobs.obstacles.get
    )
    notices = [
        Notice(mask(text)) for text in (*(repository.warnings if repository else ()), *warnings)
    ]
    return Opening(Scheduler(state, reader), jobs, board, members, budget, ledger, notices)


async def _isolation(
    request: RunRequest,
    stored: RunState | None,
    bindings: Mapping[str, OpenBinding],
    workspace: Path | None,
) -> "tuple[Isolation | None, Path | None]":
    """Return what keeps the run's tasks apart, if anything does, and the folder that it is of."""
    setup = request.setup
    workers = [b.workspace for b in bindings.values() if b.seat.role is TeamRole.WORKER]
    if workspace is None and (most := Counter(filter(None, workers)).most_common(1)):
        workspace = most[0][0] if most[0][1] > 1 else None
    if setup.in_place or not (folder := setup.isolated_folder or workspace):
        return None, None
    from teamrunner.workspace.git import GitWorktrees, PrivateCopies
    from teamrunner.workspace.layout import layout_of, stand_in

    if isinstance(setup.isolation, GitWorktrees):
        return setup.isolation, folder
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
        return setup.isolation, folder
    began_in_place = stored and not stored.started.verification.isolated
    if inside or began_in_place or not {None, folder} & set(workers):
        return None, None
    return PrivateCopies(folder), folder


def _unfinished_attempts(state: RunState) -> list[Attempt]:
    tasks = (task for task in state.board.tasks.values() if task.status is not TaskStatus.DONE)
    attempts = [*state.board.interrupted.values(), *(a for task in tasks for a in task.history)]
    in_place = {seat.id for seat in state.members if seat.own_workspace}
    return [attempt for attempt in attempts if attempt.member_id not in in_place]


def _journal_files(request: RunRequest) -> list[Path]:
    store = request.setup.store
    return [Path(os.path.realpath(store.path) + end) for end in FILE_ENDINGS] if store else []


def verification_of(
    request: RunRequest,
    stored: RunState | None = None,
    isolation: "Isolation | None" = None,
    folder: Path | None = None,
) -> Verification:
    setup, copies = request.setup, None
    branch = isolation._branch(request.run_id) if isolation else None
    if isolation and not branch:
        # Not the run's id, which another journal may have too.
        kept = stored.started.verification.copies if stored else None
        copies = Copies(str(folder), kept.key if kept else secrets.token_hex(8))
    return Verification(
        tuple(map(name_of, setup.checker.checks)),
        tuple(map(name_of, setup.checker.final_checks)),
        branch,
        copies=copies,
        approves_plans=request.approve_plan is not None,
        search_path=clean(os.environ.get("PATH", "")),
    )


def _ledger(budget: Budget | None, stored: RunState | None) -> Ledger | None:
    spent = (*stored.usage.values(), stored.forfeited) if stored else ()
    if (call := CURRENT.get()) and call._host.ledger:
        return Ledger(Amount.allowed_by(budget), spent, call._host.ledger, call._host.kept)
    return None if budget is None else Ledger(Amount.allowed_by(budget), spent)


def _seats(
    request: RunRequest,
    bindings: Mapping[str, OpenBinding],
    verification: Verification,
    folder: Path | None,
) -> tuple[MemberInfo, ...]:
    limit = request.team._role_concurrency
    seats = tuple(
        replace(b.seat, role_concurrency=limit) if limit else b.seat for b in bindings.values()
    )
    if not verification.isolated:
        return seats
    own = {id_: b.workspace for id_, b in bindings.items() if b.workspace not in (None, folder)}
    for id_, workspace in own.items():
        if verification.branch:
            raise TeamConfigError(
                f"{quote(id_)} has a workspace of its own, {workspace}, but with worktrees "
                f"every member works in copies of {folder}; give it that folder"
            )
    return tuple(replace(seat, own_workspace=seat.id in own) for seat in seats)


def _free_board(request: RunRequest, stored: RunState | None) -> TeamTaskBoard:
    board = request.team.task_board
    taken = board._spent or (stored and _posted_for_another(board, stored))
    return TeamTaskBoard() if taken else board


def _posted_for_another(board: TeamTaskBoard, stored: RunState) -> bool:
    """A program that starts again posts a run's tasks again, and no other run must do those."""
    if board._spent or not len(board):
        return False
    posted = [(task.id, task.description) for task in board]
    return posted != [(task.id, task.description) for task in stored.started.tasks]


def _posted_too_late(board: TeamTaskBoard) -> list[str]:
    late, board._late = board._late, 0
    if not late:
        return []
    return [
        f"no run takes what was posted to the team's board after its first run ({late:,} in all); "
        "give a later run its tasks as tasks="
    ]


def _not_taken(request: RunRequest, stored: RunState) -> list[str]:
    """Return a warning for all that the caller has changed to no effect."""
    warnings = passed_over(stored.started, request.team.config, request.metadata)
    if _posted_for_another(request.team.task_board, stored):
        warnings.append("the stored run keeps its own tasks; those posted wait for a new run")
    ran_out = stored.ended and stored.ended.stop_reason in ("budget", "timeout")
    if ran_out and not request.budget and request.setup.budget not in (None, stored.budget):
        warnings.append("the stored run keeps its budget; to replace it, pass budget= in the call")
    return warnings


async def _journal_in_reach(path: Path, bindings: Iterable[OpenBinding]) -> list[str]:
    if not (folders := {binding.workspace for binding in bindings if binding.workspace}):
        return []

    def is_inside() -> bool:
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(os.path.realpath(folder)) for folder in folders)

    if not await anyio.to_thread.run_sync(is_inside):
        return []
    return [
        clean(f"the journal {path} is inside the workspace, where an agent's commands can read ")
        + "or remove it; keep it elsewhere"
    ]


def _new_state(
    request: RunRequest,
    posted: tuple[TeamTask, ...],
    members: tuple[MemberInfo, ...],
    budget: Budget | None,
    verification: Verification,
) -> RunState:
    started = RunStarted(
        request.goal or "",
        request.team.name,
        request.team.config,
        members,
        deepcopy(posted),
        request.output_schema,
        request.metadata,
        budget,
        verification=verification,
        run_id=request.run_id,
    )
    started.plan = first_plan(started, request.tasks)
    return RunState(started, posted)


def workers_folder(bindings: Mapping[str, OpenBinding]) -> Path | None:
    folders = {b.workspace for b in bindings.values() if b.seat.role is TeamRole.WORKER} - {None}
    return folders.pop() if len(folders) == 1 else None


async def _prepare_checks(
    request: RunRequest,
    state: RunState,
    repository: "RunRepository | None",
    workspace: Path | None,
    resources: Resources,
) -> list[str]:
    checker = request.setup.checker
    tasks: tuple[PlannedTask | TeamTask, ...] = (
        *(state.course.proposal or ()),
        *state.board.tasks.values(),
    )
    own = dict.fromkeys(task.check for task in tasks if task.check)
    if not (own or checker.checks or checker.final_checks):
        return []
    if resources.check_gates and (lines := [*checker.command_lines(), *own]):
        for admit in resources.check_gates:
            await admit(lines)
    folder = await repository.head_workspace() if repository else workspace
    await checker.probe(own, folder, state.started.verification.search_path)
    return [] if state.seq else await checker.already_failing(folder)
