"""A worktree for each task, and the folder or the branch on which approved work lands."""

from teamrunner.workspace.git.changes import Change
from teamrunner.workspace.git.command import GitError
from teamrunner.workspace.git.isolation import GitWorktrees, InPlace, Isolation, PrivateCopies
from teamrunner.workspace.git.ledger import Bounced, Landed, Shelved
from teamrunner.workspace.git.repository import RunRepository

__all__ = [
    "Bounced",
    "Change",
    "GitError",
    "GitWorktrees",
    "InPlace",
    "Isolation",
    "Landed",
    "PrivateCopies",
    "RunRepository",
    "Shelved",
]
