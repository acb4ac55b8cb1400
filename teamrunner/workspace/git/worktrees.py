"""The setting that gives each task a worktree, and the opening of one run's repository."""

import os
import posixpath
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path, PurePath

import anyio

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.text import quote
from teamrunner.workspace.commands import GivenCommand, checked_command, checked_env, checked_path
from teamrunner.workspace.git.branches import Branches, run_branch
from teamrunner.workspace.git.changes import Protection
from teamrunner.workspace.git.checkout import survey
from teamrunner.workspace.git.command import GitError
from teamrunner.workspace.git.folder import RunFolder
from teamrunner.workspace.git.ledger import Ledger
from teamrunner.workspace.git.repository import RunRepository, Steps

MAX_PATHS = 200


class GitWorktrees:
    """Gives each task a worktree of `repo`, and lands approved work on `teamrunner/<run_id>`.

    `repo` is a checkout or a folder in one, and the run's branch starts at `base`. A change to a
    path that matches a pattern in `protect` is refused. `setup` is a shell line or an argv that
    runs in each new worktree, outside the sandbox, with `env`. `share` names ignored folders or
    files to link into each worktree. Paths and patterns are relative to `repo`.

    Raises `TeamConfigError` for a wrong argument. The repository is examined when a run starts.

    Attributes:
        repo: The folder that was given, as an absolute path.
    """

    repo: Path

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
        self.repo = Path(os.path.abspath(os.path.expanduser(checked_path("repo", repo))))
        self._base = checked_path("base", base)
        self._protect = [self._pattern(pattern) for pattern in _texts("protect", protect)]
        shared = {self._shared(path) for path in _texts("share", share)}
        self._share = sorted(p for p in shared if not any(p.startswith(f"{q}/") for q in shared))
        self._setup = None if setup is None else checked_command("setup", setup)
        self._env = checked_env(env)

    def __repr__(self) -> str:
        return f"GitWorktrees({str(self.repo)!r}, base={self._base!r})"

    def _branch(self, run_id: str) -> str:
        return run_branch(run_id)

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

    def _shared(self, given: str) -> str:
        path = posixpath.normpath(PurePath(self.repo, given).as_posix())
        inner = PurePath(path).parts[len(self.repo.parts) :]
        if self.repo not in PurePath(path).parents or ".git" in map(str.lower, inner):
            raise TeamConfigError(
                f"share cannot take {quote(given)}; name a folder inside {self.repo}, "
                'such as "node_modules"'
            )
        return "/".join(inner)

    @asynccontextmanager
    async def _open(
        self, run_id: str, *, resume: bool = False, owned: bool = False, landed: Iterable[str] = ()
    ) -> AsyncIterator[RunRepository]:
        """Make the run's branch, or with `resume` go on from what is there, which has `landed`.

        If the run is `owned` in a journal, only a git that outlived a kill can be in its way.
        Raises `TeamConfigError`, having changed nothing. Leaving shelves all unlanded work.
        """
        opening = _Opening(self, run_id, resume, owned)
        steps, repository = Steps(), None
        try:
            try:
                ledger, start = await steps.run(opening.begin, landed)
                opened = RunRepository(ledger, steps, self._setup, self._env)
                await opened._head_workspace(start)
                await steps.run(opening.complete, ledger, start)
            except GitError as error:
                raise TeamConfigError(str(error)) from None
            yield (repository := opened)
        finally:
            with anyio.CancelScope(shield=True):
                try:
                    await (repository.shelve_all() if repository else steps.settle())
                finally:
                    await steps.run(opening.close)


class _Opening:
    """The blocking steps at the start and the end of a run."""

    def __init__(self, settings: GitWorktrees, run_id: str, resume: bool, owned: bool) -> None:
        self._settings = settings
        self._run_id = run_id
        self._resume = resume
        self._owned = owned
        self._folder: RunFolder | None = None
        self._ledger: Ledger | None = None

    def begin(self, landed: Iterable[str]) -> tuple[Ledger, str]:
        settings = self._settings
        checkout = survey(settings.repo, settings._share)
        # A resumed run may have its branch, and then needs no base.
        start = "" if self._resume else checkout.commit_named(settings._base)
        folder = RunFolder(checkout.git_data, self._run_id)
        folder.lock(wait=self._resume or self._owned)
        self._folder = folder
        checkout = replace(checkout, git=replace(checkout.git, held=folder.held))
        branches = Branches(checkout.git, self._run_id, checkout.git_data, folder.path)
        branches.read()
        ledger = Ledger(checkout, folder, branches, Protection(settings._protect, checkout.prefix))
        ledger.adopt()
        self._ledger = ledger
        if lost := next((commit for commit in landed if commit not in branches.found), None):
            raise TeamConfigError(
                f"the branch {branches.name} in {checkout.top} lacks commit {lost[:12]}, which the "
                "run had landed; put the branch back where the run left it, or use another run_id"
            )
        # A run that was killed as it began leaves a branch with no work, and nothing to resume.
        left = [f"the branch {branches.name}"] if branches.head and not branches.unused else []
        left += [f"the branch {branches.work_branch(task_id)}" for task_id in branches.tips]
        left += [f"the worktree {tree.top}" for tree in ledger.trees.values()]
        if left and not self._resume:
            raise TeamConfigError(
                f"{left[0]} exists already, from an earlier run with the id {quote(self._run_id)}; "
                "resume that run, use another run_id, or remove what it left"
            )
        start = start or branches.head or checkout.commit_named(settings._base)
        checkout.check_fits(start)
        if checkout.dirty:
            ledger.warnings.append(
                f"uncommitted changes in {checkout.top} are not included: "
                f"the run works from commit {start[:12]}"
            )
        return ledger, start

    def complete(self, ledger: Ledger, start: str) -> None:
        tree = ledger.head_tree
        ledger.warnings += ledger.protection.survey(tree.git, start)
        if (tree.top / ".gitmodules").exists() and self._settings._setup is None:
            ledger.warnings.append(
                'submodules are empty in worktrees; setup="git submodule update --init" fills them'
            )
        if ledger.branches.head != start:
            ledger.branches.remove_stale_locks()
            ledger.branches.start(start)
        ledger.mend()

    def close(self) -> None:
        try:
            if self._ledger:
                self._ledger.clear()
        finally:
            if self._folder:
                self._folder.unlock()


def _texts(name: str, values: object) -> list[str]:
    if isinstance(values, str | os.PathLike):
        values = [values]
    if not isinstance(values, Iterable):
        raise TeamConfigError(f"{name} must be a list of paths, not {type(values).__name__}")
    texts = [checked_path(f"an entry of {name}", value).strip() for value in values]
    if len(texts) > MAX_PATHS:
        raise TeamConfigError(f"{name} has {len(texts):,} entries; the limit is {MAX_PATHS}")
    return texts
