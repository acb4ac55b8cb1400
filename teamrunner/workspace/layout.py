"""What a command needs to work in a task's worktree, found from the worktree's path alone."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from teamrunner.workspace.environment import search_paths

_NOTE = "layout.json"
# What a file tool writes before it renames it. A kill can leave one, which is no part of the work.
DRAFTS = ".teamrunner-*.tmp"


def worktrees_home() -> Path:
    """Return the folder that holds every run's worktrees, each at `<run>/<slot>/tree/<name>`."""
    import platformdirs

    data = platformdirs.user_data_dir("teamrunner", appauthor=False)
    return Path(os.path.realpath(os.path.join(data, "worktrees")))


@dataclass(frozen=True, slots=True)
class Layout:
    """A note in a worktree's slot: beside the worktree, where no sandboxed command can write."""

    tree: str
    checkout: str
    """The top of the user's checkout, for which `tree` stands in."""
    startup: str
    """The folder of a `sitecustomize` that turns Python's imports from `checkout` to `tree`."""
    readable: list[str]
    moved: dict[str, str] = field(default_factory=dict)
    """Folders of the checkout that PATH and its like name, each with the worktree's own."""
    shares_venv: bool = False

    def save(self, slot: Path) -> None:
        (slot / _NOTE).write_text(json.dumps(asdict(self)), encoding="utf-8")

    def twin_of(self, path: Path) -> Path | None:
        """Return a path of the checkout as it is in the worktree. This reads the disk."""
        real = Path(os.path.realpath(path))
        inside = real.is_relative_to(self.checkout)
        return self.tree / real.relative_to(self.checkout) if inside else None

    def environment(self, given: Mapping[str, str] | None) -> dict[str, str]:
        # Bytecode would go stale between quick edits, and be written into shared folders.
        env = {"PYTHONDONTWRITEBYTECODE": "1"}
        if self.shares_venv:
            # Or `uv run` would point the user's venv at this worktree, which is soon gone.
            env["UV_NO_SYNC"] = "1"
        for name, entries in search_paths().items() if self.moved else ():
            env[name] = os.pathsep.join(self.moved.get(entry, entry) for entry in entries)
        env |= given or {}
        rest = env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        return env | {"PYTHONPATH": os.pathsep.join(filter(None, [self.startup, rest]))}


def stand_in(folder: Path, workspace: Path) -> Path:
    """Return a checkout's `folder` as the worktree at `workspace` has it. This reads the disk."""
    layout = layout_of(workspace)
    twin = layout.twin_of(folder) if layout else None
    return twin if twin and twin.is_dir() else folder


def layout_of(folder: Path) -> Layout | None:
    """Return the layout of the worktree that `folder` lies in, if it does. This reads the disk."""
    real, home = Path(os.path.realpath(folder)), worktrees_home()
    if not real.is_relative_to(home):
        return None
    note = home.joinpath(*real.relative_to(home).parts[:2], _NOTE)
    return Layout(**json.loads(note.read_bytes())) if os.path.isfile(note) else None


class SharedLink(NamedTuple):
    """A link in a copy, and the real path of the user's file or folder that it stands for."""

    link: Path
    target: Path


def shared_links(layout: Layout | None) -> Iterator[SharedLink]:
    """Yield the links that a copy was made with. One that a command has made is not among them."""
    if layout is None:
        return
    for path in map(Path, layout.readable):
        if path.is_relative_to(layout.checkout):
            link, target = layout.tree / path.relative_to(layout.checkout), os.path.realpath(path)
            if os.path.islink(link) and os.path.realpath(link) == target:
                yield SharedLink(link, Path(target))
