"""The checks and the worktrees that a team file asks for."""

from collections.abc import Sequence
from pathlib import Path

from teamrunner.autoteam.files.document import at
from teamrunner.autoteam.files.reach import Reach
from teamrunner.autoteam.files.team_format import Check, Worktrees
from teamrunner.checks import CommandCheck
from teamrunner.core.errors import TeamConfigError
from teamrunner.workspace.git import GitWorktrees


def checks_from(key: str, written: Sequence[Check], reach: Reach) -> list[CommandCheck]:
    checks = []
    for index, check in enumerate(written):
        with at(f"{key}[{index}]"):
            cwd = reach.path(check.cwd) if check.cwd else None
            checks.append(CommandCheck(cwd=cwd, **check.model_dump(exclude={"cwd"})))
            reach.command(check.command)
    return checks


def worktrees_from(
    written: Worktrees | None, workspace: Path | None, reach: Reach, *, files_choice: bool
) -> GitWorktrees | None:
    """`files_choice` says that the file, and not the user, chose the workspace."""
    if written is None:
        return None
    with at("worktrees"):
        if workspace is None:
            raise TeamConfigError('there is no folder to make them of; add "workspace: ."')
        share = [reach.unresolved(path) for path in written.share]
        worktrees = GitWorktrees(workspace, share=share, **written.model_dump(exclude={"share"}))
        if written.setup is not None:
            reach.command(written.setup, " outside the sandbox")
        if files_choice:
            reach.repository(workspace)
    return worktrees
