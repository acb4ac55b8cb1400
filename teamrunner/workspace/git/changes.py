"""A task's change: its diff, protected paths, and what may not land. Everything here blocks."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from posixpath import basename, splitext
from typing import NamedTuple

from teamrunner.core.errors import listed
from teamrunner.core.text import clean, quote
from teamrunner.workspace.git.command import Edits, Git, blob_sizes, literal, read_blobs
from teamrunner.workspace.git.swap import LINK
from teamrunner.workspace.layout import worktrees_home
from teamrunner.workspace.secrets import is_secret

MAX_DIFF_BYTES = 8_000_000
MAX_FILE_BYTES = 1_000_000
_MAX_READ_BYTES = 20_000_000
_CUT = "\n[... the rest of the diff was cut ...]"
_MARKER = r"^(<{7}|>{7}|\|{7})( |\r?$)"
# A heading's underline, and markers of a size set in .gitattributes, count only after a conflict.
_LEFT_OVER = r"^={7}\r?$|^(<{8,}|>{8,}) [0-9a-f]{40}"
LEFT_OUT = "[left out, as "


@dataclass(frozen=True, slots=True)
class Change:
    """What a worker left, against the commit that its worktree was cut from."""

    diff: str
    """A stat and then the patch. Empty if the worker left nothing."""
    refusal: str | None
    """Feedback for the worker, if the change cannot land as it is."""
    left_out: str = ""
    """A line on the files that were deleted, if any were. The diff ends with it too."""
    protected: list[str] = field(default_factory=list)


class ChangedFile(NamedTuple):
    """A path from the workspace, and its content. `old` is `None` for a new file."""

    path: str
    old: bytes | None
    new: bytes


class Protection:
    """The paths that no task may change."""

    def __init__(self, patterns: Sequence[str], prefix: str) -> None:
        self._patterns = {pattern: _pathspecs(pattern, prefix) for pattern in patterns}
        self._specs = [spec for specs in self._patterns.values() for spec in specs]

    def survey(self, git: Git, commit: str) -> list[str]:
        """Also protect what protected links lead to, and warn of patterns that match nothing."""
        warnings, nothing = [], git("hash-object", "-t", "tree", "--stdin")
        for pattern, specs in self._patterns.items():
            entries = git.paths("diff-tree", "-r", nothing, commit, "--", *specs)
            if not entries:
                warnings.append(f"protect has {quote(pattern)}, which matches no file yet")
            for modes, path in zip(entries[::2], entries[1::2], strict=True):
                if modes.split()[1] == LINK:
                    target = Path(os.path.realpath(git.cwd / path))
                    if git.cwd in target.parents:
                        self._specs.append(f":(literal){target.relative_to(git.cwd).as_posix()}")
        return warnings

    def touched(self, git: Git, base: str, work: str) -> list[str]:
        if not self._specs:
            return []
        return git.paths("diff-tree", "-r", "--name-only", base, work, "--", *self._specs)


def _pathspecs(pattern: str, prefix: str) -> list[str]:
    """Give a pattern the meaning that it has in a .gitignore, in any case."""
    import bracex

    specs = []
    for choice in bracex.expand(pattern, keep_escapes=True):
        anywhere = "" if "/" in choice.rstrip("/") else "**/"
        body = choice.removeprefix("./").strip("/").removesuffix("/**")
        spec = f":(glob,icase){literal(prefix)}{anywhere}{body}"
        specs += [spec, spec + "/**"]
    return specs


def reverted(
    path: str, entry: str, steps: Sequence[Edits], merge: Callable[[str, str, str], str | None]
) -> str | None:
    """Return a file's entry with the steps taken back, the last first.

    Where somebody else changed it after a step, `merge` gets it with the step's new and old entry.
    """
    for old, new in (step[path] for step in reversed(steps) if path in step):
        if (earlier := old if entry == new else merge(entry, new, old)) is None:
            return None
        entry = earlier
    return entry


def diff(git: Git, base: str, work: str, edits: Edits) -> str:
    """Return a stat and a patch, in which a file of secrets is only named."""
    options = ("-r", "-M", "--stat=160", "--summary", "-p", "--abbrev=12")
    hidden = list(filter(is_secret, edits))
    others = [f":(top,exclude,literal){path}" for path in hidden]
    # Two bytes more: one to show that there is more, and one for the newline that is dropped.
    text = git("diff-tree", *options, base, work, "--", *others, limit=MAX_DIFF_BYTES + 2)
    data = text.encode(errors="surrogateescape")
    text = data[:MAX_DIFF_BYTES].decode(errors="replace") + _CUT * (len(data) > MAX_DIFF_BYTES)
    named = (
        f"[{quote(path)} has changed; it may hold secrets, and is not shown]" for path in hidden
    )
    return "\n".join(filter(None, (text, *named)))


def contents(git: Git, edits: Edits, suffixes: Collection[str], prefix: str) -> list[ChangedFile]:
    """Read the changed files of these types under `prefix`, but for links and the largest."""
    gone = {path: old for path, (old, new) in edits.items() if not new}
    # A file that was moved is no new one. Git knows it by its content, or else by its name.
    moved = {old[7:]: old for old in gone.values()} | {basename(p): old for p, old in gone.items()}
    blobs = {
        path: ((old or moved.get(new[7:]) or moved.get(basename(path), ""))[7:], new[7:])
        for path, (old, new) in edits.items()
        if new.startswith("100") and path.startswith(prefix)
        if splitext(path)[1].lower() in suffixes
    }
    names = dict.fromkeys(name for pair in blobs.values() for name in pair if name)
    wanted, room = {}, _MAX_READ_BYTES
    for name, size in blob_sizes(git, names).items():
        if size <= min(MAX_FILE_BYTES, room):
            wanted[name] = size
            room -= size
    read = dict(read_blobs(git, wanted))
    return [
        ChangedFile(path.removeprefix(prefix), read.get(old), read[new])
        for path, (old, new) in blobs.items()
        if new in read and (not old or old in read)
    ]


def is_shown_by(shown: str, now: str) -> bool:
    """Say whether `shown`, the diff of an earlier `Change`, is of the same work as `now`."""
    start, cut, _ = shown.partition(_CUT)
    if cut:
        return now.startswith(start[:-1])
    return shown == now or shown.startswith(f"{now}\n{LEFT_OUT}".lstrip("\n"))


def refusal(
    git: Git,
    base: str,
    work: str,
    edits: Edits,
    protected: Sequence[str],
    conflicts: Sequence[str],
    nested: Sequence[str],
) -> str | None:
    """Tell the worker why its change cannot land, if it cannot."""
    reasons = []
    if protected:
        reasons.append(
            f"You changed protected paths: {listed(protected)}. They will be put back as they "
            "were; do the task without changing them."
        )
    if marked := _marked(git, base, work, conflicts):
        reasons.append(
            f"There are conflict markers in {listed(marked)}. Keep what both sides meant, and "
            "remove the <<<<<<<, ======= and >>>>>>> lines. If such a line is meant, indent it."
        )
    if nested:
        reasons.append(
            f"{listed(nested)}: a repository inside this one cannot be committed. Remove its .git "
            "to keep the files, or remove it all. A submodule's folder must stay as it was."
        )
    links = (
        path
        for path, (_, new) in edits.items()
        if new.startswith(LINK)
        and git("cat-file", "blob", new[7:]).startswith(f"{worktrees_home()}/")
    )
    if stray := list(links):
        reasons.append(
            f"{listed(stray)}: a link by an absolute path into your workspace would lead nowhere "
            "once your work has landed. Give it a relative target."
        )
    return clean("\n".join(reasons)) or None


def _marked(git: Git, base: str, work: str, conflicts: Sequence[str]) -> list[str]:
    """Return the files that have more marker lines than they had."""
    wanted = "-G^(<{7}|>{7}|[|]{7}" + ("|={7})" if conflicts else ")")
    entries = iter(git.paths("diff-tree", "-r", "-M", "-a", "--diff-filter=d", wanted, base, work))
    found = []
    for entry in entries:
        *_, old, new, status = entry.split()
        path = [next(entries) for _ in range(2 if status[0] == "R" else 1)][-1]
        marker = re.compile(f"{_MARKER}|{_LEFT_OVER}" if path in conflicts else _MARKER, re.M)
        before, after = (
            len(marker.findall(git("cat-file", "blob", blob))) if blob.strip("0") else 0
            for blob in (old, new)
        )
        if after > before:
            found.append(path)
    return found
