"""The checks and the isolation that a team file asks for."""

from collections.abc import Sequence
from pathlib import Path

from teamrunner.autoteam.files.document import at
from teamrunner.autoteam.files.reach import Reach
from teamrunner.autoteam.files.team_format import Check, TeamFile
from teamrunner.checks import CommandCheck
from teamrunner.core.errors import TeamConfigError
from teamrunner.workspace.git import GitWorktrees, InPlace, Isolation, PrivateCopies


def checks_from(key: str, written: Sequence[Check], reach: Reach) -> list[CommandCheck]:
    checks = []
    for index, check in enumerate(written):
        with at(f"{key}[{index}]"):
            cwd = reach.path(check.cwd) if check.cwd else None
            checks.append(CommandCheck(cwd=cwd, **check.model_dump(exclude={"cwd"})))
            reach.command(check.command)
    return checks


def isolation_from(
    keys: TeamFile, workspace: Path | None, reach: Reach
) -> Isolation | InPlace | None:
    written = keys.worktrees
    if keys.in_place:
        if written or keys.protect:
            other = "worktrees" if written else "protect"
            raise TeamConfigError(f"{other} needs copies, and in_place makes none; keep one")
        return InPlace()
    if not (written or keys.protect):
        return None
    with at("worktrees" if written else "protect"):
        if workspace is None:
            raise TeamConfigError('there is no folder to work on; add "workspace: ."')
        if written is None:
            return PrivateCopies(workspace, protect=keys.protect)
        worktrees = GitWorktrees(
            workspace,
            share=[reach.unresolved(path) for path in written.share],
            protect=[*written.protect, *keys.protect],
            **written.model_dump(exclude={"share", "protect"}),
        )
        if written.setup is not None:
            reach.command(written.setup, " outside the sandbox")
        # The file, and not the user, chose the folder.
        if keys.workspace is not None:
            reach.repository(workspace)
    return worktrees
