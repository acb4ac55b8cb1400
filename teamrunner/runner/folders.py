"""A run's own workspace: the runner's set-up, as it is for that folder. This reads the disk."""

from collections import Counter
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from pathlib import Path

from teamrunner.calls.executor import BuiltinExecutor
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.events import RunStarted
from teamrunner.core.roster import TeamRole
from teamrunner.core.text import clean, quote
from teamrunner.runner.members import Binding
from teamrunner.runner.setup import RunnerSetup, RunRequest, setups_within
from teamrunner.runner.spec import without_journal


def in_workspace(request: RunRequest, started: RunStarted | None) -> RunRequest:
    """Return the request for the folder that it names, or else for its stored run's.

    Raises `TeamConfigError` if that is no folder, or cannot be the stored run's.
    """
    from teamrunner.agents.options import checked_workspace

    shared, folder = _shared_folder(request.setup), checked_workspace(request.workspace)
    if started:
        copies = started.verification.copies
        stored = started.workspace or (copies.folder if copies else shared)
        folder = _stored_or_moved(started.run_id, Path(stored) if stored else None, folder)
    assert folder is not None
    setup = _moved(request.setup, shared, folder)
    members = [(member, setup.bindings[member.id]) for member, _ in request.members]
    workers = (binding for member, binding in members if member.role is TeamRole.WORKER)
    if shared is None and all(_folder_of(each) not in (None, folder) for each in workers):
        raise TeamConfigError(
            "every worker has a folder of its own, so none would work in workspace=; "
            "make them with no folder, or with the same one"
        )
    return replace(request, setup=setup, members=members, workspace=folder)


def _stored_or_moved(run_id: str, stored: Path | None, given: Path | None) -> Path | None:
    if stored is None:
        raise TeamConfigError(f"the run {quote(run_id)} began with no workspace; leave that out")
    if given is None and not stored.is_dir():
        raise TeamConfigError(
            clean(f"the workspace of the run {quote(run_id)}, {stored}, is not there; ")
            + "if it has moved, give its new place as workspace="
        )
    # Only a folder that is gone can have moved. Any other may be another tenant's.
    if given and stored.is_dir() and not given.samefile(stored):
        raise TeamConfigError(
            clean(f"the run {quote(run_id)} has another workspace than {given}; ")
            + "leave out workspace= to resume it in its own"
        )
    return given or stored.resolve()


def _folder_of(binding: Binding) -> Path | None:
    return binding.workspace if isinstance(binding, BuiltinExecutor) else None


def _shared_folder(setup: RunnerSetup) -> Path | None:
    """Return the folder that a run's own takes the place of."""
    workers = setup.team.members_by_role(TeamRole.WORKER)
    folders = (_folder_of(setup.bindings[each.id]) for each in workers)
    return setup.isolated_folder or setup.workspace or most_shared(folders)


def most_shared(folders: Iterable[Path | None]) -> Path | None:
    """Return the workers' only folder, or else the commonest if two or more have it."""
    counts = Counter(filter(None, folders))
    return next((f for f, count in counts.most_common(1) if count > 1 or len(counts) == 1), None)


def _moved(setup: RunnerSetup, old: Path | None, new: Path) -> RunnerSetup:
    if old and old != new:
        _refuse_checks_of(setup, old)
    moved = replace(setup, workspace=new, bindings=dict(setup.bindings))
    if setup.isolation:
        moved.isolation = isolation = copy(setup.isolation)
        moved.isolated_folder = isolation.repo = new
    for id_, binding in setup.bindings.items():
        if isinstance(binding, BuiltinExecutor) and (place := _place_of(binding, old, new)):
            moved.bindings[id_] = _binding_in(binding, place, setup)
    return moved


def _place_of(binding: BuiltinExecutor, old: Path | None, new: Path) -> Path | None:
    """Return a member's folder in this run, or `None` if it stays as it is."""
    inner = next(setups_within(binding), None)
    own = _shared_folder(inner) if inner else binding.workspace
    if not (old and own):
        # Beside members that have a folder, one with none was meant to have no file tools.
        return new if old == own else None
    if not own.is_relative_to(old):
        return None
    place = (new / own.relative_to(old)).resolve()
    if not (place.is_dir() and place.is_relative_to(new)):
        raise TeamConfigError(
            clean(f"a member works in {own.relative_to(old)}, and {new} has no such folder")
        )
    return place


def _binding_in(binding: BuiltinExecutor, folder: Path, setup: RunnerSetup) -> BuiltinExecutor:
    from teamrunner.agents.agent import AgentSession, parts_of

    moved = copy(binding)
    moved.workspace = folder
    if inner := next(setups_within(binding), None):
        vars(moved)["setup"] = _moved(inner, _shared_folder(inner), folder)
        moved.workspace = None if inner.isolation else folder
    elif isinstance(moved, AgentSession):
        parts_of(moved).tools.check_room_for_workspace_tools()
        journal = setup.store.local_files() if setup.store else ()
        moved.definition = without_journal(moved.definition, journal, folder)
    return moved


def _refuse_checks_of(setup: RunnerSetup, folder: Path) -> None:
    """Such a check would judge the runner's folder, whatever the run had done in its own."""
    for check in setup.checker.commands():
        if check.cwd.is_absolute() and check.cwd.resolve().is_relative_to(folder):
            raise TeamConfigError(
                f"the check {quote(check.name)} runs in {check.cwd}, and not in the run's "
                "workspace; give it a relative cwd"
            )
