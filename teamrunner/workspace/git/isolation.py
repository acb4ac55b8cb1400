"""Isolation: in place, private copies or git worktrees; and opening a run's repository."""

import os
import posixpath
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

import anyio
import anyio.from_thread

from teamrunner.core.errors import TeamConfigError, listed
from teamrunner.core.text import quote
from teamrunner.workspace.git.branches import Branches
from teamrunner.workspace.git.checkout import Checkout, survey, survey_folder
from teamrunner.workspace.git.command import GitError
from teamrunner.workspace.git.patches import Patch, check_landed_in
from teamrunner.workspace.git.repository import RunRepository, Settings, Threads
from teamrunner.workspace.git.user_folder import History, UserFolder, refuse_if_undone
from teamrunner.workspace.git.worktree import RunFolder, remove
from teamrunner.workspace.layout import worktrees_home
from teamrunner.workspace.process import (
    GivenCommand,
    checked_command,
    checked_env,
    checked_path,
)

MAX_PATHS = 200


class InPlace:
    """Lets every member work in its workspace itself, with no copy.

    Edits are there at once, rejected ones too, and checks and reviews see those of other tasks.
    """

    def __repr__(self) -> str:
        return "InPlace()"


class Isolation:
    """The base of `PrivateCopies` and `GitWorktrees`, in which only approved work lands."""

    repo: Path

    def __init__(self, name: str, folder: object, protect: Iterable[str]) -> None:
        self.repo = Path(os.path.abspath(os.path.expanduser(checked_path(name, folder))))
        self._settings = Settings([self._pattern(each) for each in _texts("protect", protect)])

    @property
    def protected(self) -> tuple[str, ...]:
        """The patterns of the paths that no task may change."""
        return tuple(self._settings.protect)

    def _pattern(self, pattern: str) -> str:
        import bracex

        if pattern.startswith(f"{self.repo}/"):
            pattern = pattern.removeprefix(str(self.repo))
        if pattern.startswith("!") or ".." in pattern.split("/") or not pattern.strip("./"):
            raise TeamConfigError(
                f"protect cannot take {quote(pattern)}; "
                'give patterns inside the folder, such as "tests/**", with no "!" before them'
            )
        try:
            bracex.expand(pattern, limit=MAX_PATHS)
        except (bracex.ExpansionLimitException, RecursionError):
            raise TeamConfigError(
                f"the braces in {quote(pattern)} give over {MAX_PATHS} patterns; use a * instead"
            ) from None
        return pattern


class PrivateCopies(Isolation):
    """Gives each task a copy of `folder` as it is then, and writes approved work to the folder.

    A runner with a workspace does this by itself. Name it for executors of your own, or to have a
    change refused if its path matches a pattern in `protect`. Those are `.gitignore` patterns with
    braces and without `!`. They ignore case, and also cover what a matching link leads to.

    In a copy, ignored files and compiled programs are dated 2000, so that `make` rebuilds them.
    Commands get a `PYTHONPATH` that points an editable install at the copy. Without the sandbox
    that misses `python -I` and a line that replaces `PYTHONPATH`. It never reaches a process that
    your own function starts.

    Raises `TeamConfigError` for a wrong argument. The folder is examined when a run starts.

    Attributes:
        repo: The folder that was given, as an absolute path.
    """

    def __init__(self, folder: str | os.PathLike[str], *, protect: Iterable[str] = ()) -> None:
        super().__init__("folder", folder, protect)

    def __repr__(self) -> str:
        return f"PrivateCopies({str(self.repo)!r})"


class GitWorktrees(Isolation):
    """Gives each task a worktree of `repo`, and lands approved work on `teamrunner/<run_id>`.

    `repo` is a checkout or a folder in one, and the run's branch starts at `base`. A change to a
    path that matches a pattern in `protect` is refused. `setup` is a shell line or an argv that
    runs in each new worktree, outside the sandbox, with `env`. `share` names ignored folders or
    files to link into each worktree. Paths and patterns are relative to `repo`.

    `setup` may take 30 minutes, and its edits to tracked files are undone. It does not run before
    each check, so a check must build what depends on the change. Ignored files that a worker
    writes are deleted before the checks, unless it used `git add --force`. A submodule is empty
    unless `setup` fetches it by an absolute URL, and cannot be edited. A follow-up lands on the
    same branch, which first moves to `base` if it has been merged there.

    Raises `TeamConfigError` for a wrong argument. The repository is examined when a run starts.

    Attributes:
        repo: The folder that was given, as an absolute path.
    """

    def __init__(
        self,
        repo: str | os.PathLike[str],
        *,
        base: str = "HEAD",
        protect: Iterable[str] = (),
        setup: GivenCommand | None = None,
        share: Iterable[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__("repo", repo, protect)
        shared = {self._shared(path) for path in _texts("share", share)}
        self._settings = replace(
            self._settings,
            base=checked_path("base", base),
            share=sorted(p for p in shared if not any(p.startswith(f"{q}/") for q in shared)),
            setup=None if setup is None else checked_command("setup", setup),
            env=checked_env(env),
        )

    @property
    def base(self) -> str:
        """Where a run's branch starts."""
        return self._settings.base

    def __repr__(self) -> str:
        return f"GitWorktrees({str(self.repo)!r}, base={self._settings.base!r})"

    def _shared(self, given: str) -> str:
        path = posixpath.normpath(PurePath(self.repo, given).as_posix())
        inner = PurePath(path).parts[len(self.repo.parts) :]
        if self.repo not in PurePath(path).parents or ".git" in map(str.lower, inner):
            raise TeamConfigError(
                f"share cannot take {quote(given)}; name a folder inside {self.repo}, "
                'such as "node_modules"'
            )
        return "/".join(inner)


def _texts(name: str, values: object) -> list[str]:
    if isinstance(values, str | os.PathLike):
        values = [values]
    if not isinstance(values, Iterable):
        raise TeamConfigError(f"{name} must be a list of paths, not {type(values).__name__}")
    texts = [checked_path(f"an entry of {name}", value).strip() for value in values]
    if len(texts) > MAX_PATHS:
        raise TeamConfigError(f"{name} has {len(texts):,} entries; the limit is {MAX_PATHS}")
    return texts


# Opening a run's repository


@dataclass(frozen=True, slots=True)
class Past:
    """What the journal says of a run that resumes.

    Attributes:
        landed: The commit of each task that landed one, in order.
        earlier: How many of those came before its latest follow-up.
        followed_up: Whether it is resumed with one now.
        wrote: Whether a task that is not done has changed its copy.
        landing: The task that was landing when it was killed.
        patches: If it last ran elsewhere: gives the change of each task, the landed ones first.
    """

    landed: Mapping[str, str] = field(default_factory=dict)
    earlier: int = 0
    followed_up: bool = False
    wrote: bool = False
    landing: str | None = None
    patches: Callable[[], Coroutine[Any, Any, dict[str, Patch]]] | None = None


@dataclass(frozen=True, slots=True)
class _Run:
    """The arguments of `open_repository`, and what closes all that it opens."""

    folder: Path
    settings: Settings
    name: str
    resume: bool
    owned: bool
    past: Past
    mask: Callable[[str], str]
    hidden: Collection[Path]
    threads: Threads = field(default_factory=Threads)
    cleanup: ExitStack = field(default_factory=ExitStack)


@asynccontextmanager
async def open_repository(
    isolation: Isolation,
    name: str,
    *,
    resume: bool = False,
    owned: bool = False,
    past: Past | None = None,
    mask: Callable[[str], str] = str,
    hidden: Collection[Path] = (),
) -> AsyncIterator[RunRepository]:
    """Make the branch of the run `name`, or `resume` the one that has this `past`.

    If the run is `owned` in a journal, only a git that outlived a kill can be in its way.
    Every diff passes through `mask`, and no copy holds a `hidden` path.
    Raises `TeamConfigError`, having changed nothing. Leaving shelves all unlanded work.
    """
    settings = isolation._settings  # noqa: SLF001
    run = _Run(isolation.repo, settings, name, resume, owned, past or Past(), mask, hidden)
    begin = _open_on_branch if isinstance(isolation, GitWorktrees) else _open_on_folder
    repository = None
    try:
        try:
            opened, start = await run.threads.run(begin, run)
            await opened.start(start)
        except GitError as error:
            raise TeamConfigError(str(error)) from None
        yield (repository := opened)
    finally:
        with anyio.CancelScope(shield=True):
            try:
                await (repository.shelve_all() if repository else run.threads.settle())
            finally:
                await run.threads.run(run.cleanup.close)


def _open_on_folder(run: _Run) -> tuple[RunRepository, str | None]:
    if not (top := run.folder.resolve()).is_dir():
        raise TeamConfigError(f"the workspace {run.folder} is not a folder")
    history, repository = History(top), None

    def close() -> None:
        # Only a journal leads back to it, or else the worktree that holds uncommitted work.
        journaled = run.owned and repository and not repository.withdrawn
        kept = run.resume or journaled or (repository and repository.worktrees)
        history.close(None if kept else run.name)

    run.cleanup.callback(close)
    if run.resume:
        refuse_if_undone(top, run.name)
    past, patches = run.past, _patches_of(run)
    if patches is not None:
        if lost := [id_ for id_ in past.landed if not (id_ in patches and patches[id_].landed)]:
            raise TeamConfigError(
                f"the store lacks what {listed(lost)} landed; resume the run where it last ran"
            )
        check_landed_in(top, [patch for patch in patches.values() if patch.landed], past.earlier)
    checkout = survey_folder(history.git, [worktrees_home().parent, *run.hidden])
    repository = _repository(checkout, run, history)
    branches = repository.branches
    if patches is not None:
        repository.recover()
        repository.restore(patches, past.landing)
    if not past.landed.keys() <= branches.landed.keys() or (past.wrote and not branches.head):
        raise TeamConfigError(
            f"the run's work and the folder's earlier states were in {history.path}, and are "
            "gone; put that back, or start a new run"
        )
    repository.recover()
    return repository, None


def _open_on_branch(run: _Run) -> tuple[RunRepository, str | None]:
    """Return the repository, and the commit at which the run's branch is to be."""
    checkout = survey(run.folder, run.settings.share)
    # A resumed run may have its branch, and then needs no base.
    start = "" if run.resume else checkout.commit_named(run.settings.base)
    repository = _repository(checkout, run)
    branches = repository.branches
    # Work that landed in the user's repository is on the branch, whatever became of its patch.
    patches = {id_: p for id_, p in (_patches_of(run) or {}).items() if id_ not in run.past.landed}
    start = start or _start_again(run, checkout, branches, patches)
    # A run that was killed as it began leaves a branch with no work, and nothing to resume.
    left = [f"the branch {branches.name}"] if branches.head and not branches.unused else []
    left += [f"the branch {branches.work_branch(task_id)}" for task_id in branches.tips]
    left += [f"the worktree {tree.top}" for tree in repository.worktrees.values()]
    if left and not run.resume:
        raise TeamConfigError(
            f"{left[0]} exists already, from an earlier run with the id {quote(run.name)}; "
            "resume that run, use another run_id, or remove what it left"
        )
    checkout.check_fits(start)
    if patches:
        repository.recover(start)
        repository.restore(patches)
    if checkout.dirty:
        repository.warnings.append(
            f"uncommitted changes in {checkout.top} are not included: "
            f"the run works from commit {start[:12]}"
        )
    if run.settings.setup is None and checkout.tracks(start, ".gitmodules"):
        repository.warnings.append(
            'submodules are empty in worktrees; setup="git submodule update --init" fills them'
        )
    return repository, start


def _start_again(
    run: _Run, checkout: Checkout, branches: Branches, patches: Mapping[str, Patch]
) -> str:
    """Return the commit at which a resumed run's branch is to be."""
    past, landed = run.past, list(run.past.landed.values())
    # A clone has no reflog to say so.
    found = {id_: commit for id_, commit in past.landed.items() if commit in branches.found}
    branches.landed = found | branches.landed
    # Before a follow-up, the user may have merged the branch, and rewritten or deleted it.
    lost = [commit for commit in landed[past.earlier :] if commit not in branches.found]
    bases = [patch.base for patch in patches.values()]
    lost += [commit for commit in bases if not branches.has(commit)]
    last = branches.head or next(filter(branches.has, (landed or bases)[-1:]), "")
    if lost or (landed and not (branches.head or (last and past.followed_up))):
        raise TeamConfigError(
            f"the branch {branches.name} in {checkout.top} lacks commit "
            f"{(lost or landed[-1:])[0][:12]}, which the run builds on; "
            "put the branch back where the run left it, or use another run_id"
        )
    if last and (not past.followed_up or branches.tips or patches):
        return last
    base = checkout.commit_named(run.settings.base)
    # Once its work is merged, a follow-up builds on all that the user has done since.
    return last if last and not branches.holds(base, last) else base


def _patches_of(run: _Run) -> dict[str, Patch] | None:
    return anyio.from_thread.run(run.past.patches) if run.past.patches else None


def _repository(checkout: Checkout, run: _Run, history: History | None = None) -> RunRepository:
    folder = RunFolder(checkout.git_data, run.name, wait=run.resume or run.owned)
    run.cleanup.callback(folder.close)
    if run.past.patches:
        # Whatever is here is from before the run's last life, and older than its patches.
        for path in set(folder.path.iterdir()) - {folder.lock.file}:
            remove(path)
        if history:
            Branches(checkout.git, run.name, checkout.git_data, folder.path).remove_stale_locks()
            history.delete_branches(run.name)
    checkout = replace(checkout, git=replace(checkout.git, held=folder.lock.descriptors))
    branches = Branches(checkout.git, run.name, checkout.git_data, folder.path)
    branches.read()
    user_folder = UserFolder(history, branches, folder, checkout.left_out) if history else None
    if user_folder:
        run.cleanup.callback(user_folder.close)
    repository = RunRepository(
        checkout, folder, branches, user_folder, run.settings, run.mask, run.threads
    )
    run.cleanup.callback(repository.remove_spare_worktrees)
    return repository
