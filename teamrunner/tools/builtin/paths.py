"""Turning a path from a model into a place inside the workspace, or refusing it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePath

from teamrunner.core.text import quote
from teamrunner.tools.tool import ToolError

MAX_PATH_CHARS = 1_024
# Windows also opens ".git" as ".git.", ".git::$INDEX_ALLOCATION" and "GIT~1".
_GIT = re.compile(r"(\.git|git~1)[. ]*(:.*)?", re.IGNORECASE | re.DOTALL)
# macOS's HFS+ skips these when it compares names.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


@dataclass(frozen=True, slots=True)
class Place:
    """A path with no link and no `..` in it, under a workspace root that has none either."""

    root: Path
    relative: PurePath

    @property
    def path(self) -> Path:
        return self.root / self.relative

    def __str__(self) -> str:
        return quote(self.relative.as_posix())


def locate(root: Path, path: str) -> Place:
    """Return where `path` leads, or raise `ToolError` if that is outside the workspace."""
    if len(path) > MAX_PATH_CHARS:
        raise ToolError(f"the path has {len(path):,} characters; the limit is {MAX_PATH_CHARS:,}")
    real_root = Path(os.path.realpath(root))
    try:
        path.encode()
        real = Path(os.path.realpath(real_root / path))
    except ValueError as error:
        raise ToolError(f"{quote(path)} is not a valid path: {error}") from None
    if not real.is_relative_to(real_root):
        raise ToolError(f"{quote(path)} is outside the workspace; give a path relative to it")
    return Place(real_root, real.relative_to(real_root))


def locate_writable(root: Path, path: str) -> Place:
    """Do as `locate` does, and refuse git's own files, through which git can run commands."""
    place = locate(root, path)
    names = [name for spelling in spellings(root, path) for name in spelling.split("/")]
    if any(map(is_git, names)) or place.path.is_relative_to(os.path.realpath(root / ".git")):
        raise ToolError(f"{quote(path)} is part of .git, which cannot be changed")
    return place


def spellings(root: Path, path: str) -> list[str]:
    """Return the workspace-relative POSIX forms of `path`: as written, and with links followed."""
    place = locate(root, path)
    found = []
    for base in (Path(os.path.abspath(root)), place.root):
        if (written := Path(os.path.normpath(base / path))).is_relative_to(base):
            found.append(written.relative_to(base).as_posix())
    return list(dict.fromkeys([*found, place.relative.as_posix()]))


def is_git(name: str) -> bool:
    return bool(_GIT.fullmatch(_INVISIBLE.sub("", name)))
