"""What a task's copy holds of the user's checkout or folder. All here blocks, and only reads."""

import fnmatch
import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.text import clean, quote
from teamrunner.workspace.environment import search_paths
from teamrunner.workspace.git.command import Git, GitError, find_git, literal
from teamrunner.workspace.git.swap import parents_of
from teamrunner.workspace.layout import DRAFTS
from teamrunner.workspace.sandbox import inside, toolchain_paths

_SEEN = ("refs/heads", "refs/tags", "refs/remotes")
_NOBODY = {"name": "teamrunner", "email": "teamrunner@localhost"}
# What git in a worktree needs in order to see its files as our git does.
_COPIED = re.compile(
    r"core\.(filemode|ignorecase|symlinks|autocrlf|eol|precomposeunicode)|user\.(name|email)"
)
_DRAFTS = f"--exclude={DRAFTS}"


@dataclass(frozen=True, slots=True)
class Checkout:
    """The user's files, and the repository that holds a run's commits: theirs, or one of ours."""

    git: Git
    """Tied to the repository by name, so that it never looks for a `.git` in a worktree."""
    top: Path
    prefix: str
    """The path of the user's folder from the top: empty, or with a "/" at its end."""
    git_data: Path
    shared: tuple[str, ...]
    """Paths from the top."""
    readable: tuple[str, ...]
    """What a sandboxed command in a worktree needs from outside it."""
    seed: dict[str, bytes]
    """The files of a worktree's own `.git`, if it gets one."""
    dirty: bool
    searched: dict[str, Path]
    """The entries of PATH and its like that lead to tracked files, as paths from the top."""
    left_out: tuple[str, ...] = ("--exclude-standard", "--exclude=__pycache__/", _DRAFTS)
    """The options by which git passes over new files that are no part of a change."""
    is_folder: bool = False
    """Whether worktrees copy the folder as it is, and not one of its commits."""
    hides: bool = False
    """Whether the folder holds the journal or our own data, which no agent may come across."""
    scratch: frozenset[str] = frozenset()
    """Ignored logs and databases. Running the code changes them, which is no part of the work."""
    private: Mapping[str, int] = field(default_factory=dict)
    """The files that not everybody may read, each with the permissions that it withholds."""
    empty: tuple[str, ...] = ()
    """Folders with no file, of which git knows nothing."""

    def commit_named(self, base: str) -> str:
        found, commit = self.git.answer("rev-parse", "-q", "--verify", "--end-of-options", base)
        if found:
            found, commit = self.git.answer("rev-parse", "-q", "--verify", commit + "^{commit}")
        if not found and base == "HEAD":
            raise TeamConfigError(f"{self.top} has no commits; commit your files first")
        if not found:
            raise TeamConfigError(
                f"base {quote(base)} is not a commit in {self.top}; name a branch, tag or commit"
            )
        return commit

    def check_fits(self, commit: str) -> None:
        if self.prefix and not self.tracks(commit, self.prefix):
            raise TeamConfigError(
                f"the folder {quote(self.prefix)} is not in commit {commit[:12]} of {self.top}; "
                "commit it first"
            )
        for path in self.shared:
            if self.tracks(commit, path):
                raise TeamConfigError(
                    f"git tracks {quote(path)}, so every worktree has it; take it out of share"
                )

    def tracks(self, commit: str, path: str) -> bool:
        return bool(self.git("ls-tree", commit, "--", f":(literal){path}", limit=100))


def survey(root: Path, share: Sequence[str]) -> Checkout:
    """Look at the repository that `root` lies in. Raises `TeamConfigError` or `GitError`."""
    if not root.is_dir():
        raise TeamConfigError(f"repo {root} is not a folder")
    try:
        repository = _Repository(find_git(root))
    except GitError as error:
        is_new = not any((folder / ".git").exists() for folder in (root, *root.parents))
        why = "for a new project, run `git init` there and commit your files" if is_new else error
        raise TeamConfigError(f"{root} is not in a git checkout that can be used; {why}") from None
    git, top, prefix = repository.git, repository.top, repository.prefix
    shared = tuple(prefix + path for path in share)
    dirty = bool(git("status", "--porcelain", "-unormal", "--ignore-submodules=dirty", limit=100))
    readable = (*repository.stores, *_needed_by(top, shared))
    # Not a venv: a worker could put a check's program of its own in that place.
    searched = _searched_in(top, lambda p: bool(git("ls-files", "--", f":(literal){p}", limit=100)))
    seed = repository.seed(shared)
    return Checkout(git, top, prefix, repository.common, shared, readable, seed, dirty, searched)


class _Repository:
    """The user's repository, as git finds it from a folder. Raises `GitError` if it finds none."""

    def __init__(self, git: Git) -> None:
        asked = "--show-toplevel --git-dir --git-common-dir --show-object-format --show-prefix"
        answers = git("rev-parse", "--path-format=absolute", *asked.split())
        top, own, common, self._hashes, self.prefix = answers.split("\n", 4)
        self.top, self._own, self.common = Path(top), Path(own), Path(common)
        git = git.using(self.top, GIT_DIR=own, GIT_WORK_TREE=top)
        config = dict(entry.partition("\n")[::2] for entry in git.paths("config", "--list"))
        for part, fallback in _NOBODY.items():
            value = config[f"user.{part}"] = config.get(f"user.{part}") or fallback
            for role in ("author", "committer"):
                name = f"GIT_{role}_{part}".upper()
                chosen = os.environ.get(name) or config.get(f"{role}.{part}") or value
                git = git.using(None, **{name: chosen})
        hooks = (re.fullmatch(r"hook\.(.+)\.event", name, re.DOTALL) for name in config)
        self.git = replace(git, hooks=tuple(found[1] for found in hooks if found))
        self._config = config
        self.stores = [os.path.realpath(self.common / "objects")]
        self.stores += re.findall(r"^alternate: (.*)", git("count-objects", "-v"), re.MULTILINE)

    def seed(self, shared: Sequence[str]) -> dict[str, bytes]:
        """Return the files of a `.git` that borrows the objects, and has copies of the refs."""
        refs = self.git("for-each-ref", "--format=%(objectname) %(refname)", *_SEEN)
        seed = {
            "config": _config(self._config, self._hashes),
            "objects/info/alternates": self.stores[0] + "\n",
            "packed-refs": refs + "\n",
        }
        files = {name: os.fsencode(text) for name, text in seed.items() if text.strip()}
        for name in ("shallow", "info/exclude", "info/attributes"):
            if (file := self.common / name).is_file():
                files[name] = file.read_bytes()
        # A rule such as "node_modules/" does not match the link that stands for that folder.
        links = "".join(f"\n/{literal(path)}" for path in shared)
        files["info/exclude"] = files.get("info/exclude", b"") + os.fsencode(links + "\n")
        return files

    def state(self) -> dict[str, bytes]:
        """Return the further files by which `git status` says in a copy what it says here."""
        named, branch = self.git.answer("symbolic-ref", "-q", "HEAD")
        head = f"ref: {branch}" if named else self.git("rev-parse", "HEAD")
        indexes = [*self._own.glob("index"), *self._own.glob("sharedindex.*")]
        return {"HEAD": os.fsencode(head + "\n")} | {
            file.name: file.read_bytes() for file in indexes
        }


def _config(config: dict[str, str], hashes: str) -> str:
    settings = {name: value for name, value in config.items() if _COPIED.fullmatch(name)}
    settings |= {"core.bare": "false", "commit.gpgsign": "false", "gc.auto": "0"}
    if hashes != "sha1":
        settings |= {"core.repositoryformatversion": "1", "extensions.objectformat": hashes}
    lines = []
    for name, value in settings.items():
        section, key = name.split(".")
        text = re.sub(r'["\\]', r"\\\g<0>", value or "true").replace("\n", " ")
        lines.append(f'[{section}]\n\t{key} = "{text}"\n')
    return "".join(lines)


def _searched_in(top: Path, is_copied: Callable[[str], bool]) -> dict[str, Path]:
    """Return the entries of PATH and its like that lead to copied folders under `top`."""
    found = {}
    for entry in {entry for entries in search_paths().values() for entry in entries}:
        if os.path.isabs(entry) and (real := Path(os.path.realpath(entry))).is_relative_to(top):
            path = real.relative_to(top)
            if is_copied(path.as_posix()) and real.exists():
                found[entry] = path
    return found


def _needed_by(top: Path, shared: Sequence[str]) -> list[str]:
    """Return what the sandbox must show for the shared paths to be of use."""
    needed = []
    for path in shared:
        if not (top / path).exists():
            raise TeamConfigError(f"share names {top / path}, which is not there; make it first")
        needed += [(top / path).resolve(), top / path]
    # A shared venv's interpreter lies elsewhere.
    if programs := [str(top / path / "bin") for path in shared]:
        tools = toolchain_paths(Path(os.path.expanduser("~")), programs)
        needed += [path for path in tools if not inside(path, needed)]
    return list(dict.fromkeys(map(str, needed)))


# A folder as it is: each path is copied, shared (a read-only link to the user's), or skipped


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
            repository = _Repository(find_git(top))
            seed, stores = repository.seed(shared) | repository.state(), repository.stores
    patterns = [*CACHES, _PACKAGES, DRAFTS, *(f"!/{literal(path)}" for path in walk.kept)]
    patterns += [f"/{literal(path)}" for path in (*shared, *walk.skipped)]
    return Checkout(
        git,
        top,
        "",
        Path(git.env["GIT_DIR"]),
        shared,
        (*stores, *_needed_by(top, shared)),
        seed,
        False,
        _searched_in(top, lambda path: set(shared).isdisjoint([path, *parents_of(path)])),
        tuple(f"--exclude={pattern}" for pattern in patterns),
        is_folder=True,
        hides=bool(ours),
        scratch=frozenset(walk.scratch),
        private=walk.private,
        empty=tuple(walk.empty),
    )


class _IgnoreRules:
    """What the repository at a folder ignores and tracks. With none there, `.gitignore` holds."""

    def __init__(self, ours: Git, path: str) -> None:
        self._prefix = path and f"{path}/"
        folder = ours.cwd / path
        self._git = Git(ours.program, folder)
        try:
            # A repository further up may ignore the whole folder, and then says nothing of it.
            is_top = (folder / ".git").exists()
            usable = is_top or not self._git.answer("check-ignore", "-q", ".")[0]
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
        level: dict[_IgnoreRules, list[str]] = {_IgnoreRules(git, ""): [""]}
        # Build output that is copied, though git ignores all that is in it.
        self._output: set[str] = set()
        while level:
            rules, folders = level.popitem()
            doubtful = [each for folder in folders for each in self._scan(folder, rules)]
            ignored = rules.ignored(doubtful)
            for path in doubtful:
                if self._is_copied(path, path in ignored):
                    nested = os.path.lexists(git.cwd / path / ".git")
                    level.setdefault(_IgnoreRules(git, path) if nested else rules, []).append(path)
            if len(self.shared) > MAX_SHARED:
                raise _too_large(git.cwd, f"over {MAX_SHARED:,} ignored folders and large files")

    def _scan(self, folder: str, rules: _IgnoreRules) -> list[str]:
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
