"""Turning a path from a model into a place inside the workspace, or refusing it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePath

from teamrunner.core.text import quote
from teamrunner.tools.tool import ToolError
from teamrunner.workspace.layout import layout_of
from teamrunner.workspace.mounts import SharedLink, shared_links

MAX_PATH_CHARS = 1_024
# Windows also opens ".git" as ".git.", ".git::$INDEX_ALLOCATION" and "GIT~1".
_GIT = re.compile(r"(\.git|git~1)[. ]*(:.*)?", re.IGNORECASE | re.DOTALL)
# macOS's HFS+ skips these when it compares names.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


@dataclass(frozen=True, slots=True)
class Place:
    """A path with no `..` in it, under a workspace root that has none either.

    Nor has it a link, unless it begins with `shared`: a copy's link to the user's folder.
    """

    root: Path
    relative: PurePath
    shared: SharedLink | None = None

    @property
    def path(self) -> Path:
        return self.root / self.relative

    @property
    def name(self) -> str:
        return self.relative.as_posix()

    def on_disk(self) -> "Place":
        """Return the same file, by a way that has no link."""
        if self.shared is None:
            return self
        link, target = self.shared
        return Place(target.parent, target.name / self.path.relative_to(link))

    def __str__(self) -> str:
        return quote(self.name)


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
    if real.is_relative_to(real_root):
        return Place(real_root, real.relative_to(real_root))
    for shared in shared_links(layout_of(real_root)):
        if real.is_relative_to(shared.target) and shared.link.is_relative_to(real_root):
            inner = shared.link / real.relative_to(shared.target)
            return Place(real_root, inner.relative_to(real_root), shared)
    raise ToolError(f"{quote(path)} is outside the workspace; give a path relative to it")


def locate_writable(root: Path, path: str) -> Place:
    """Do as `locate` does, and refuse git's own files, through which git can run commands."""
    place = locate(root, path)
    if place.shared:
        link = quote(place.shared.link.relative_to(place.root).as_posix())
        raise ToolError(f"{place} is read-only: {link} is shared with the user's own folder")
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
    return list(dict.fromkeys([*found, place.name]))


def is_git(name: str) -> bool:
    return bool(_GIT.fullmatch(_INVISIBLE.sub("", name)))
