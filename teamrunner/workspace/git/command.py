"""Running git, outside the sandbox. Everything here blocks, and is called in a worker thread.

`run_process` will not do: paths must pass byte for byte, and a cancelled run must not kill git
between two writes.
"""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from teamrunner.core.errors import FatalError, TeamConfigError
from teamrunner.core.text import clean
from teamrunner.workspace.environment import child_environment
from teamrunner.workspace.process import helpful_part

# The first with `git merge-tree --write-tree`.
_OLDEST_GIT = (2, 38)
_MAX_SECONDS = 1_800
_MAX_ERROR_CHARS = 1_000
_INHERITED = re.compile(
    r"GIT_(CONFIG_(GLOBAL|SYSTEM|NOSYSTEM|COUNT|KEY_\d+|VALUE_\d+)|(AUTHOR|COMMITTER)_(NAME|EMAIL)"
    r"|CEILING_DIRECTORIES|SSH|SSH_COMMAND|LFS_SKIP_SMUDGE)|SSH_AUTH_SOCK"
)
# With no optional locks, `git status` leaves the user's index alone.
_ENVIRONMENT = {
    "LC_ALL": "C",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_TERMINAL_PROMPT": "0",
    "TEAMRUNNER_OFF": "false",
}
# The user's settings hold, less those that run hooks, overlook edits or suit only their checkout.
_SETTINGS = f"""
    core.hooksPath={os.devnull} core.fsmonitor=false core.untrackedCache=false core.splitIndex=false
    core.sparseCheckout=false core.ignoreStat=false core.trustctime=true core.checkStat=default
    core.safecrlf=false core.quotePath=false core.filesRefLockTimeout=2000
    core.packedRefsTimeout=5000 submodule.recurse=false gc.auto=0 maintenance.auto=false
    merge.conflictStyle=merge merge.directoryRenames=false i18n.commitEncoding=UTF-8
    log.showSignature=false color.ui=false core.fsync=objects,reference,index core.fsyncMethod=batch
    hook.reference-transaction.enabled=false hook.post-index-change.enabled=false
"""


# Each path's old and new entry, which is git's "mode hash", or "" where there is no file.
Edits = dict[str, tuple[str, str]]


class GitError(FatalError):
    """Git failed for another reason than a conflict, or a worktree could not be made."""


@dataclass(frozen=True, slots=True)
class Git:
    """The git program, with the folder and the environment to run it in."""

    program: str
    cwd: Path
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    held: tuple[int, ...] = ()
    """The run's lock. Git holds it too, so that a resumed run waits for a git that outlived us."""
    settings: tuple[str, ...] = ()
    hooks: tuple[str, ...] = ()
    """The names of hooks in the user's config, which `core.hooksPath` does not switch off."""

    def using(self, cwd: Path | None = None, **env: str) -> "Git":
        return replace(self, cwd=cwd or self.cwd, env={**self.env, **env})

    def __call__(self, *args: str, stdin: str = "", limit: int = -1) -> str:
        """Return the output, or its first `limit` bytes, less the last newline."""
        return self.answer(*args, stdin=stdin, limit=limit, allowed=(0,))[1]

    def paths(self, command: str, *args: str) -> list[str]:
        return self(command, "-z", *args).split("\0")[:-1]

    def answer(
        self, *args: str, stdin: str = "", limit: int = -1, allowed: tuple[int, ...] = (0, 1)
    ) -> tuple[bool, str]:
        """Return whether git said yes, and its output. Raises `GitError` if it failed."""
        settings = [word for each in (*_SETTINGS.split(), *self.settings) for word in ("-c", each)]
        # Unlike -c, this takes a name with a "=" in it.
        settings += [f"--config-env=hook.{name}.enabled=TEAMRUNNER_OFF" for name in self.hooks]
        inherited = {name: text for name, text in os.environ.items() if _INHERITED.fullmatch(name)}
        try:
            with tempfile.TemporaryFile() as output:
                finished = subprocess.run(
                    [self.program, *settings, *args],
                    cwd=self.cwd,
                    env=child_environment({**inherited, **_ENVIRONMENT, **self.env}),
                    input=stdin.encode(errors="surrogateescape"),
                    stdout=output,
                    stderr=subprocess.PIPE,
                    timeout=_MAX_SECONDS,
                    # Ctrl-C must reach us alone: we still need git to shelve the work.
                    start_new_session=True,
                    pass_fds=self.held,
                )
                output.seek(0)
                text = output.read(limit).decode(errors="surrogateescape")
        except subprocess.TimeoutExpired:
            raise GitError(f"git {args[0]} did not end within {_MAX_SECONDS:,} seconds") from None
        except OSError as error:
            raise GitError(clean(f"cannot run git {args[0]}: {error}")) from error
        if finished.returncode not in allowed:
            said = helpful_part(finished.stderr.decode(errors="replace"), _MAX_ERROR_CHARS)
            if "promisor remote" in said:
                said += (
                    "\nThis partial clone lacks files that it cannot fetch now; fetch them with "
                    "`git fetch --refetch --no-filter`, or use private copies in place of worktrees"
                )
            status = finished.returncode
            why = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise GitError(f"git {args[0]} failed: {said or why}")
        return finished.returncode == 0, text.removesuffix("\n")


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


def edits_between(git: Git, old: str, new: str) -> Edits:
    """Return what changed from one commit or tree to another."""
    fields = git.paths("diff-tree", "-r", old, new)
    edits = {}
    for line, path in zip(fields[::2], fields[1::2], strict=True):
        words = line[1:].split()
        before, after = (f"{words[n]} {words[n + 2]}" if int(words[n]) else "" for n in (0, 1))
        edits[path] = (before, after)
    return edits


def blob_sizes(git: Git, hashes: Collection[str]) -> dict[str, int]:
    """Return the size of each of these blobs that git has."""
    text = git("cat-file", "--batch-check", stdin="\n".join(hashes)) if hashes else ""
    lines = map(str.split, text.splitlines())
    return {hash_: int(size[0]) for hash_, kind, *size in lines if kind == "blob"}


def read_blobs(git: Git, sizes: Mapping[str, int]) -> Iterator[tuple[str, bytes]]:
    """Yield the hash and the content of each of these blobs, from one call of git."""
    text = git("cat-file", "--batch=", stdin="\n".join(sizes)) if sizes else ""
    data, at = text.encode(errors="surrogateescape"), 1
    for hash_, size in sizes.items():
        yield hash_, data[at : at + size]
        at += size + 2


def literal(path: str) -> str:
    """Return the pattern that matches just this path."""
    return re.sub(r"[\\*?\[]", r"\\\g<0>", path)
