"""Finding the files that may hold definitions."""

import os
from collections import deque
from pathlib import Path

from teamrunner.core.errors import TeamConfigError

SUFFIXES = (".md", ".markdown", ".yaml", ".yml")
MAX_FILES = 10_000
MAX_ENTRIES = 200_000

# Other people's code and copies of the project, which may hold agents that are not the user's.
_NEVER_ENTERED = frozenset({".git", ".venv", "venv", "node_modules", "site-packages", "__MACOSX"})


def find_files(root: Path) -> tuple[list[Path], dict[Path, str]]:
    """Return the files under a folder, shallowest first, and why any folder was not listed.

    Links are followed, and what is reached twice is taken once. Raises `TeamConfigError` for a
    folder that holds too much.
    """
    files: list[Path] = []
    unlisted: dict[Path, str] = {}
    seen = {os.path.realpath(root)}
    folders = deque([root])
    entries = 0
    while folders:
        folder = folders.popleft()
        try:
            names = os.listdir(folder)
        except OSError as error:
            unlisted[folder] = f"cannot be read: {error.strerror}"
            continue
        if (entries := entries + len(names)) > MAX_ENTRIES:
            raise _too_many(root, f"{MAX_ENTRIES:,} files and folders")
        for name in sorted(set(names) - _NEVER_ENTERED):
            path = folder / name
            is_folder = os.path.isdir(path)
            wanted = is_folder or name.lower().endswith(SUFFIXES)
            if wanted and (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                (folders if is_folder else files).append(path)
        if len(files) > MAX_FILES:
            raise _too_many(root, f"{MAX_FILES:,} Markdown and YAML files")
    return files, unlisted


def _too_many(root: Path, what: str) -> TeamConfigError:
    return TeamConfigError(f"{root} holds over {what}; load the folder that has the agents")
