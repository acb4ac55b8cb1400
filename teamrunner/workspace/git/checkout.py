"""What we learn from the user's checkout or folder before a run. Nothing here writes to it."""

import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.text import quote
from teamrunner.workspace import mounts
from teamrunner.workspace.environment import search_paths
from teamrunner.workspace.git.command import Git, GitError
from teamrunner.workspace.layout import DRAFTS

# The first with `git merge-tree --write-tree`.
_OLDEST_GIT = (2, 38)
_SEEN = ("refs/heads", "refs/tags", "refs/remotes")
_NOBODY = {"name": "teamrunner", "email": "teamrunner@localhost"}
# What git in a worktree needs in order to see its files as the host's git does.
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
        repository = Repository(find_git(root))
    except GitError as error:
        raise TeamConfigError(
            f"{root} is not in a git checkout that can be used; "
            f"for a new project, run `git init` there and commit your files ({error})"
        ) from None
    git, top, prefix = repository.git, repository.top, repository.prefix
    shared = tuple(prefix + path for path in share)
    dirty = bool(git("status", "--porcelain", "-unormal", "--ignore-submodules=dirty", limit=100))
    readable = (*repository.stores, *needed_by(top, shared))
    # Not a venv: a worker could put a check's program of its own in that place.
    searched = searched_in(top, lambda p: bool(git("ls-files", "--", f":(literal){p}", limit=100)))
    seed = repository.seed(shared)
    return Checkout(git, top, prefix, repository.common, shared, readable, seed, dirty, searched)


class Repository:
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


def literal(path: str) -> str:
    """Return the pattern that matches just this path."""
    return re.sub(r"[\\*?\[]", r"\\\g<0>", path)


def find_git(root: Path) -> Git:
    """Return git, to be run in `root`. Raises `TeamConfigError` if it is missing or too old."""
    way_out = "or let agents work in the folder directly with --in-place (isolation=InPlace())"
    if not (program := shutil.which("git")):
        raise TeamConfigError(f"copies and worktrees need git on PATH; install it, {way_out}")
    git = Git(os.path.abspath(program), root)
    version = git.using(Path(root.anchor))("version")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_GIT:
        raise TeamConfigError(
            f"copies and worktrees need git 2.38 or later, not {version}; upgrade it, {way_out}"
        )
    return git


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


def searched_in(top: Path, is_copied: Callable[[str], bool]) -> dict[str, Path]:
    found = {}
    for entry in {entry for entries in search_paths().values() for entry in entries}:
        if os.path.isabs(entry) and (real := Path(os.path.realpath(entry))).is_relative_to(top):
            path = real.relative_to(top)
            if is_copied(path.as_posix()) and real.exists():
                found[entry] = path
    return found


def needed_by(top: Path, shared: Sequence[str]) -> list[str]:
    needed = []
    for path in shared:
        if not (top / path).exists():
            raise TeamConfigError(f"share names {top / path}, which is not there; make it first")
        needed += [(top / path).resolve(), top / path]
    # A shared venv's interpreter lies elsewhere.
    if programs := [str(top / path / "bin") for path in shared]:
        tools = mounts.toolchain_paths(Path(os.path.expanduser("~")), programs)
        needed += [path for path in tools if not mounts.inside(path, needed)]
    return list(dict.fromkeys(map(str, needed)))
