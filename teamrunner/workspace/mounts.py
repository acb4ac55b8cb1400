"""Which parts of the machine a sandboxed command may read. All else is simply not there."""

import os
import stat
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from teamrunner.workspace.layout import Layout

_SYSTEM = (
    "/usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /opt /snap /nix/store /gnu/store "
    "/sys/devices/system/cpu /sys/fs/cgroup"
)
_PROGRAM_FOLDERS = ("bin", "sbin", "shims")
# What a toolchain needs from beside its programs. Its logins are kept there too
# (~/.cargo/credentials.toml, a venv's pip.conf), so the folder is never shown whole.
_TOOLCHAIN_PARTS = (
    "bin sbin shims lib lib64 libexec include share pyvenv.cfg conda-meta ssl versions version "
    "plugins installs pyenv.d rbenv.d registry git pkg conf boot release"
)
_GO_PARTS = "src go.env VERSION"
# Toolchains and package stores that no folder on PATH leads to.
_UNDER_HOME = ".rustup .local/share/uv/python .pyenv/versions .m2/repository go/pkg/mod"
_MAX_POINTER_CHARS = 4_096
# For one folder. Bubblewrap takes 9,000 arguments, and a link needs three.
_MAX_STAND_INS = 1_000


def system_paths() -> list[Path]:
    return [Path(name) for name in _SYSTEM.split() if os.path.exists(name)]


def private_paths(folder: Path) -> Iterator[Path]:
    """Yield what this user, but not everybody, may read under `folder`: for root, /etc/shadow."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if not entry.stat(follow_symlinks=False).st_mode & stat.S_IROTH:
                    if os.access(entry, os.R_OK):
                        yield Path(entry)
                elif entry.is_dir(follow_symlinks=False):
                    yield from private_paths(Path(entry))


def toolchain_paths(home: Path, folders: Iterable[str] = ()) -> list[Path]:
    """Return what the programs in `folders` need outside the system's folders.

    With no `folders`, the programs are those on PATH, and this Python.
    """
    system = system_paths()

    def in_view(path: Path) -> bool:
        return inside(path, system) and (home == Path("/") or not path.is_relative_to(home))

    found = {home / name for name in _UNDER_HOME.split()}
    found.add(Path(os.environ.get("RUSTUP_HOME") or home / ".rustup"))
    on_path = list(folders) or [*os.get_exec_path(), os.path.dirname(sys.executable)]
    waiting = [Path(os.path.normpath(name)) for name in on_path if os.path.isabs(name)]
    seen = set()
    while waiting:
        folder = waiting.pop()
        if folder in seen or not os.path.isdir(folder):
            continue
        seen.add(folder)
        if (real := folder.resolve()) != folder:
            # A venv in a workspace may be on PATH, and an agent can relink that to ~/.ssh.
            if folder.is_symlink() and real.name not in _PROGRAM_FOLDERS:
                continue
            waiting.append(real)
        if in_view(folder):
            continue
        found.update(_toolchain(folder, home))
        for program in _linked_programs(folder):
            if program.parent.name in _PROGRAM_FOLDERS:
                waiting.append(program.parent)
            else:
                found.add(program)
    kept: list[Path] = []
    for path in sorted(found):
        if not os.path.exists(path) or in_view(path) or inside(path, kept):
            continue
        if not any(wide.is_relative_to(path.resolve()) for wide in (home.resolve(), Path("/tmp"))):
            kept.append(path)
    return kept


def _toolchain(folder: Path, home: Path) -> Iterator[Path]:
    yield folder
    prefix = folder.parent
    real = prefix.resolve()
    if folder.name not in _PROGRAM_FOLDERS or home.resolve().is_relative_to(real):
        return
    parts = _TOOLCHAIN_PARTS.split()
    if real == (home / ".local").resolve():
        parts = ["lib"]  # ~/.local/share holds keyrings and every application's data.
    elif os.path.exists(prefix / "go.env"):
        parts += _GO_PARTS.split()
    for part in parts:
        if Path(os.path.realpath(prefix / part)) in (real / part, real / "lib"):
            yield prefix / part


def _linked_programs(folder: Path) -> Iterator[Path]:
    """Yield where the links in a folder lead: a venv's interpreter, a program from pipx."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink() and os.path.isfile(entry) and os.access(entry, os.X_OK):
                target = Path(os.path.normpath(folder.resolve() / os.readlink(entry)))
                if os.path.isfile(target) and os.access(target, os.X_OK):
                    yield target


def git_paths(checkout: Path) -> list[Path]:
    """Return a checkout's `.git` and, for a worktree or submodule, the data that it points to.

    A command can make a `.git` where there was none, so a pointer alone proves nothing.
    """
    dot_git = checkout / ".git"
    if not Path(os.path.realpath(dot_git)).is_relative_to(checkout) or not dot_git.exists():
        return []
    found = [dot_git.resolve()]
    if data := _pointed_to(dot_git, "gitdir:"):
        if _pointed_to(data / "gitdir") == dot_git and not data.is_relative_to(checkout):
            found += [data, _pointed_to(data / "commondir") or data]
        elif inside(data, (parent / ".git" for parent in checkout.parents)):
            found.append(data)
    return found


def _pointed_to(file: Path, label: str = "") -> Path | None:
    with suppress(OSError, ValueError):
        if file.is_file():
            with file.open(encoding="utf-8", errors="surrogateescape") as text:
                target = text.read(_MAX_POINTER_CHARS).removeprefix(label).strip()
            return Path(os.path.realpath(file.parent / target, strict=True))
    return None


def stand_ins(checkout: Path, tree: Path, mounted: Collection[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield the links that make paths in the checkout lead to the worktree, around what is mounted.

    Editable installs, and links in a shared node_modules, name the checkout.
    """
    if inside(checkout, mounted) or os.path.islink(tree) or not os.path.isdir(tree):
        return
    beneath = [path for path in mounted if path.is_relative_to(checkout)]
    for name in sorted(set(os.listdir(tree)) - {".git"})[:_MAX_STAND_INS]:
        if any(path.is_relative_to(checkout / name) for path in beneath):
            yield from stand_ins(checkout / name, tree / name, beneath)
        else:
            yield tree / name, checkout / name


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


def inside(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)
