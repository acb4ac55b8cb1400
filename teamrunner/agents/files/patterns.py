"""Other programs' path and command patterns, as ours.

Where no exact form exists, a pattern that allows comes out narrower and one that limits wider.
"""

import re
from itertools import product

from teamrunner.agents.files.tool_names import SEARCHING

_OUTSIDE = ("//", "~", "$HOME")
_MAX_INNER_STARS = 3
_MAX_FOLDERS = 32


def from_claude(tool: str, pattern: str, *, limits: bool) -> list[str]:
    """Claude Code matches commands as we do, and paths as .gitignore does."""
    if tool == "bash":
        return [pattern]
    if limits:
        pattern = _only_stars(pattern.replace("\\", "/"))
        return _inside_any_root(pattern) if pattern.startswith(_OUTSIDE) else [pattern]
    return [] if pattern.startswith(_OUTSIDE) or _is_odd(pattern) else [pattern]


def from_opencode(tool: str, pattern: str, *, limits: bool) -> list[str]:
    """OpenCode matches the whole value; its `*` crosses folders, and `?` is one character."""
    if tool == "bash":
        # Here a final `:*` is a colon and any text, as in `npm run test:*`, not our short form.
        exact = re.sub(r":\*$", ":**", pattern)
        return [*dict.fromkeys((exact.replace("?", "*"), pattern))] if limits else [exact]
    if limits and tool in SEARCHING and not re.search(r"[./]", pattern):
        # There it limits what is searched for, which our rules cannot see.
        return ["*"]
    pattern = pattern.replace("\\", "/").removeprefix("./")
    outside = pattern.startswith(("/", *_OUTSIDE)) or pattern[1:3] == ":/"
    if not limits:
        # There `**` is only `*` twice, so `**/*.md` needs a folder.
        single = re.sub(r"\*+", "*", pattern)
        return [] if outside or _is_odd(pattern) else [_crossing_folders(single)]
    pattern = _only_stars(pattern)
    forms = _inside_any_root(pattern) if outside else [pattern]
    return [wide for form in forms for wide in _every_crossing(form)]


def _is_odd(pattern: str) -> bool:
    return "\\" in pattern or ".." in pattern.split("/")


def _only_stars(pattern: str) -> str:
    return re.sub(r"(?:\?|\[[^\[\]/]*\]|\{[^{}/]*\})+", "*", pattern)


def _inside_any_root(pattern: str) -> list[str]:
    """The workspace is not known yet, so take each folder of an absolute path for its root."""
    names = [name for name in pattern.split("/") if name][-_MAX_FOLDERS:]
    tails = ("/".join(names[start:]) for start in range(len(names)))
    return [f"/{tail}" for tail in tails if tail.strip("*/")]


def _crossing_folders(pattern: str) -> str:
    """Anchor a pattern, and let a `*` that opens a name stand for folders too."""
    names = pattern.strip("/").split("/")
    path = "/".join(f"**/{name}" if name[:1] == "*" and name != "**" else name for name in names)
    return "/" + re.sub(r"(?:\*\*/)+", "**/", path)


def _every_crossing(pattern: str) -> list[str]:
    pattern = re.sub(r"(?<![^/])\*+(?=/)", "**", pattern)
    pieces = re.split(r"(?<=[^/*])\*+(?=[^*])", pattern)
    if len(pieces) > _MAX_INNER_STARS + 1:
        return [_crossing_folders(pieces[0] + "*")]
    return [
        _crossing_folders("".join(map(str.__add__, pieces, (*stars, ""))))
        for stars in product(("*", "*/*"), repeat=len(pieces) - 1)
    ]
