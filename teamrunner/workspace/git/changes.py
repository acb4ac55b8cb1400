"""Showing a task's change, and finding what in it may not land. Everything here blocks."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from teamrunner.core.errors import listed
from teamrunner.core.text import clean, quote
from teamrunner.workspace.git.checkout import literal
from teamrunner.workspace.git.command import Git

MAX_DIFF_BYTES = 40_000
_MARKER = r"^(<{7}|>{7}|\|{7})( |\r?$)"
# A heading's underline, and markers of a size set in .gitattributes, count only after a conflict.
_LEFT_OVER = r"^={7}\r?$|^(<{8,}|>{8,}) [0-9a-f]{40}"
_LINK_MODE = "120000"
LEFT_OUT = "[left out, as git ignores them or they are empty: "


@dataclass(frozen=True, slots=True)
class Change:
    """What a worker left, against the commit that its worktree was cut from."""

    diff: str
    """A stat and then the patch, cut at 40,000 bytes. Empty if the worker left nothing."""
    refusal: str | None
    """Feedback for the worker, if the change cannot land as it is."""
    left_out: str = ""
    """A line on the files that were deleted, if any were. The diff ends with it too."""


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
                if modes.split()[1] == _LINK_MODE:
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


def diff(git: Git, base: str, work: str) -> str:
    options = ("-r", "-M", "--stat=160", "--stat-count=100", "--summary", "-p", "--abbrev=12")
    # Two bytes more: one to show that there is more, and one for the newline that is dropped.
    text = git("diff-tree", *options, base, work, limit=MAX_DIFF_BYTES + 2)
    data = text.encode(errors="surrogateescape")
    mark = "\n[... the rest of the diff was cut ...]" if len(data) > MAX_DIFF_BYTES else ""
    return data[:MAX_DIFF_BYTES].decode(errors="replace") + mark


def is_shown_by(shown: str, git: Git, base: str, work: str) -> bool:
    """Say whether `shown` is the `diff` of a `Change` from `base` to `work`."""
    now = diff(git, base, work)
    return shown == now or shown.startswith(f"{now}\n{LEFT_OUT}".lstrip("\n"))


def refusal(
    git: Git,
    base: str,
    work: str,
    protection: Protection,
    conflicts: Sequence[str],
    nested: Sequence[str] = (),
) -> str | None:
    reasons = []
    if touched := protection.touched(git, base, work):
        reasons.append(
            f"You changed protected paths: {listed(touched)}. Put them back as they were "
            "(`git show HEAD:PATH` prints the original), and remove those that you added."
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
