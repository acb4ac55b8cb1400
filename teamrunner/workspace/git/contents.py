"""What a private copy holds of the user's folder. Everything here blocks, and only reads.

A path is copied, shared (a read-only link to the user's own), or skipped.
"""

import fnmatch
import os
import re
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.text import clean
from teamrunner.workspace.git.checkout import (
    Checkout,
    Repository,
    find_git,
    literal,
    needed_by,
    searched_in,
)
from teamrunner.workspace.git.command import Git, GitError
from teamrunner.workspace.git.swap import parents_of
from teamrunner.workspace.layout import DRAFTS

MAX_FILES, MAX_BYTES = 200_000, 2_000_000_000
# Bubblewrap takes 9,000 arguments, and each shared path needs three.
MAX_SHARED = 1_000
# Of ignored files and build output, what is copied and so can be changed. The rest is shared.
_SMALL_FILES, _SMALL_BYTES = 2_000, 20_000_000
# What running code leaves behind, and makes again if it is missing.
CACHES = (
    *("__pycache__", ".*_cache", ".hypothesis", ".tox", ".nox", ".gradle", ".eslintcache"),
    *(".coverage", ".coverage.*", ".DS_Store", "*.pyc", "*.o", "*.class", "*.tsbuildinfo"),
)
_PACKAGES = "node_modules"
_CACHE = re.compile("|".join(map(fnmatch.translate, CACHES)))
# The files by which a folder says that it is an environment, or a cache such as Cargo's target.
ENVIRONMENT_MARKS, CACHE_MARK = ("pyvenv.cfg", "conda-meta/history"), "CACHEDIR.TAG"
_OUTPUT = re.compile(
    r"_?build|dist|out|target|obj|coverage|htmlcov|\.next|\.?te?mp|\.?cache|var|instance|storage"
    r"|media|(output|log|upload|report|(test-)?result|artifact|screenshot)s?"
)
_STATE = re.compile(r".*\.(log(\.\d+)?|pid|rdb|(duck)?db|sqlite3?)(-wal|-shm|-journal)?", re.DOTALL)


def survey_folder(git: Git, hidden: Collection[Path]) -> Checkout:
    """Decide what a copy of the folder holds. `git` is tied to it and to our repository of it.

    No copy holds the `hidden` paths. Raises `TeamConfigError` for a folder that is too large.
    """
    top = git.cwd
    ours = {path.relative_to(top).as_posix() for path in hidden if top in path.parents}
    walk = _Walk(git, ours)
    shared, seed, stores = tuple(walk.shared), {}, []
    if os.path.lexists(top / ".git"):
        with suppress(GitError):
            repository = Repository(find_git(top))
            seed, stores = repository.seed(shared) | repository.state(), repository.stores
    patterns = [*CACHES, _PACKAGES, DRAFTS, *(f"!/{literal(path)}" for path in walk.kept)]
    patterns += [f"/{literal(path)}" for path in (*shared, *walk.skipped)]
    return Checkout(
        git,
        top,
        "",
        Path(git.env["GIT_DIR"]),
        shared,
        (*stores, *needed_by(top, shared)),
        seed,
        False,
        searched_in(top, lambda path: set(shared).isdisjoint([path, *parents_of(path)])),
        tuple(f"--exclude={pattern}" for pattern in patterns),
        is_folder=True,
        hides=bool(ours),
        scratch=frozenset(walk.scratch),
        private=walk.private,
        empty=tuple(walk.empty),
    )


class _Rules:
    """What the repository at a folder ignores and tracks. With none there, `.gitignore` holds."""

    def __init__(self, ours: Git, path: str) -> None:
        self._prefix = path and f"{path}/"
        folder = ours.cwd / path
        self._git = Git(ours.program, folder)
        try:
            # A repository further up may ignore the whole folder, and then says nothing of it.
            usable = (folder / ".git").exists() or not self._git.answer("check-ignore", "-q", ".")[
                0
            ]
            files = self._git.paths("ls-files") if usable else []
        except GitError:
            usable, files = False, []
        if not usable:
            self._git = ours.using(folder, GIT_WORK_TREE=str(folder))
        self.tracked = {self._prefix + file for file in files}
        self.tracked.update(*map(parents_of, {os.path.dirname(p) + "/" for p in self.tracked}))

    def ignored(self, paths: Iterable[str]) -> set[str]:
        # With "./" before it, no name is taken for a pathspec's magic.
        asked = "".join(
            f"./{p.removeprefix(self._prefix)}\0" for p in paths if p not in self.tracked
        )
        if not asked:
            return set()
        _, found = self._git.answer("check-ignore", "-z", "--no-index", "--stdin", stdin=asked)
        return {self._prefix + path[2:] for path in found.split("\0")[:-1]}


class _Walk:
    """Sorts a folder's contents, a level at a time, and stops as soon as there is too much."""

    def __init__(self, git: Git, hidden: Collection[str]) -> None:
        self.shared: list[str] = []
        self.skipped = list(hidden)
        self.empty: list[str] = []
        self.scratch: list[str] = []
        self.private: dict[str, int] = {}
        self.kept: list[str] = []
        """What git tracks, though it has the name of a cache."""
        self._git = git
        self._hidden = hidden
        self._size = _Size(git.cwd)
        level: dict[_Rules, list[str]] = {_Rules(git, ""): [""]}
        # Build output that is copied, though git ignores all that is in it.
        self._output: set[str] = set()
        while level:
            rules, folders = level.popitem()
            doubtful = [each for folder in folders for each in self._scan(folder, rules)]
            ignored = rules.ignored(doubtful)
            for path in doubtful:
                if self._is_copied(path, path in ignored):
                    nested = os.path.lexists(git.cwd / path / ".git")
                    level.setdefault(_Rules(git, path) if nested else rules, []).append(path)
            if len(self.shared) > MAX_SHARED:
                raise _too_large(git.cwd, f"over {MAX_SHARED:,} ignored folders and large files")

    def _scan(self, folder: str, rules: _Rules) -> list[str]:
        """Sort what is in a folder, and return the paths for which git's rules decide."""
        doubtful, empty = [], True
        with os.scandir(self._git.cwd / folder) as entries:
            for entry in entries:
                path, empty = f"{folder}/{entry.name}" if folder else entry.name, False
                if entry.name != ".git" and path not in self._hidden:
                    with suppress(FileNotFoundError):
                        doubtful += self._sort(entry, path, tracked=path in rules.tracked)
        if folder and empty:
            self.empty.append(folder)
        return doubtful

    def _sort(self, entry: os.DirEntry[str], path: str, *, tracked: bool) -> list[str]:
        is_folder = entry.is_dir(follow_symlinks=False)

        def has(*marks: str) -> bool:
            return is_folder and any(os.path.exists(f"{entry.path}/{mark}") for mark in marks)

        if tracked:
            if is_cache(entry.name) or entry.name == _PACKAGES:
                self.kept.append(path)
        elif is_cache(entry.name):
            return []
        elif (entry.name == _PACKAGES and entry.is_dir()) or has(*ENVIRONMENT_MARKS):
            self.shared.append(path)
            return []
        if (has(CACHE_MARK) and not tracked) or not (
            entry.is_symlink() or os.access(entry, os.R_OK)
        ):
            self.skipped.append(path)
            return []
        if is_folder:
            return [path]
        status = entry.stat(follow_symlinks=False)
        if not status.st_mode & stat.S_IROTH:
            self.private[path] = ~status.st_mode & 0o077
        if status.st_size > _SMALL_BYTES or _STATE.fullmatch(entry.name):
            return [path]
        self._size.add(status.st_size)
        return []

    def _is_copied(self, path: str, ignored: bool) -> bool:
        """Sort a path that git may ignore, and say whether it is a folder to look into."""
        place = self._git.cwd / path
        is_folder, size = place.is_dir() and not place.is_symlink(), 0
        with suppress(FileNotFoundError):
            size = 0 if is_folder else place.lstat().st_size
        if ignored and not is_folder and size <= _SMALL_BYTES:
            self.scratch.append(path)
        elif ignored and self._output.isdisjoint(parents_of(path)):
            if not (is_folder and _OUTPUT.fullmatch(place.name) and _is_small(place)):
                self.shared.append(path)
                return False
            self._output.add(path)
        self._size.add(size)
        return is_folder


class _Size:
    def __init__(self, top: Path) -> None:
        self._top, self._files, self._bytes = top, 0, 0

    def add(self, size: int) -> None:
        self._files += 1
        self._bytes += size
        if self._files > MAX_FILES:
            raise _too_large(self._top, f"over {MAX_FILES:,} files")
        if self._bytes > MAX_BYTES:
            raise _too_large(self._top, f"over {MAX_BYTES / 1e9:g} GB")


def check_size(top: Path, paths: Iterable[str]) -> None:
    """Raise `TeamConfigError` if these files are too many or too large to copy."""
    total = _Size(top)
    for path in paths:
        with suppress(OSError):
            total.add(os.lstat(f"{top}/{path}").st_size)


def _too_large(top: Path, what: str) -> TeamConfigError:
    return TeamConfigError(
        clean(f"the workspace {top} is too large to copy, with {what}; name a smaller folder, ")
        + "list its large folders in .gitignore, or let agents work in it directly with "
        "--in-place (isolation=InPlace())"
    )


def _is_small(folder: Path) -> bool:
    total = 0
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    for count, file in enumerate(files, 1):
        with suppress(OSError):
            total += file.lstat().st_size
        if count > _SMALL_FILES or total > _SMALL_BYTES:
            return False
    return True


def is_cache(path: str) -> bool:
    return bool(_CACHE.match(os.path.basename(path)))
