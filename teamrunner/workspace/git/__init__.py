"""A worktree for each task, and the folder or the branch on which approved work lands."""

from teamrunner.workspace.git.branches import run_branch
from teamrunner.workspace.git.changes import Change
from teamrunner.workspace.git.command import GitError
from teamrunner.workspace.git.isolation import (
    GitWorktrees,
    InPlace,
    Isolation,
    Past,
    PrivateCopies,
    open_repository,
)
from teamrunner.workspace.git.repository import Bounced, Landed, RunRepository, Shelved

__all__ = [
    "Bounced",
    "Change",
    "GitError",
    "GitWorktrees",
    "InPlace",
    "Isolation",
    "Landed",
    "Past",
    "PrivateCopies",
    "RunRepository",
    "Shelved",
    "open_repository",
    "run_branch",
]
