"""A worktree for each task, and the branch on which approved work lands."""

from teamrunner.workspace.git.changes import Change
from teamrunner.workspace.git.command import GitError
from teamrunner.workspace.git.ledger import Bounced, Landed, Shelved
from teamrunner.workspace.git.repository import RunRepository
from teamrunner.workspace.git.worktrees import GitWorktrees

__all__ = ["Bounced", "Change", "GitError", "GitWorktrees", "Landed", "RunRepository", "Shelved"]
