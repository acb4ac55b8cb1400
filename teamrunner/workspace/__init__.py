"""Child processes, the sandbox and git worktrees."""
