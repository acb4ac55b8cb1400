"""Reading a workspace's instructions for agents, and its layout, once for a run."""

import os
import posixpath
import re
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import anyio.from_thread

from teamrunner.core.project import MAX_INSTRUCTION_CHARS, Folder, Project
from teamrunner.core.text import clean, cut, quote
from teamrunner.tools.builtin.access import Workspace, open_parent
from teamrunner.tools.builtin.search import folders_under
from teamrunner.tools.tool import ToolError
from teamrunner.workspace.secrets import is_secret

# The first that a folder has is the one that counts.
INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md")
MAX_FOLDERS_SEARCHED = 20_000
MAX_INSTRUCTION_FILES = 200
MAX_IMPORTS = 10
_CLAUDES_OWN = ".claude/CLAUDE.md"
_IMPORT = re.compile(r"(?<!\S)@([\w.][\w./-]{0,200}\.md)\b")
_FOLDERS_KEPT = 200
_NAMES_AT_THE_TOP, _NAMES_BELOW = 40, 12


def survey(root: Path, mask: Callable[[str], str]) -> tuple[Project, list[str]]:
    """Return the project, and a warning for what could not be read. Call it in a thread."""
    workspace = Workspace(root)
    folders, instructions, warnings = {}, dict[str, str](), list[str]()
    included = {}
    try:
        walk = folders_under(workspace.locate("."), anyio.from_thread.check_cancelled)
        for relative, entries, is_ignored in islice(walk, MAX_FOLDERS_SEARCHED):
            path = "/".join(relative.parts)
            names = [entry.name for entry in entries]
            # Also one that git ignores: it is meant for agents all the same.
            for name in INSTRUCTION_FILES if len(instructions) < MAX_INSTRUCTION_FILES else ():
                first = [file := posixpath.join(path, name)] * (name in names)
                first += [_CLAUDES_OWN] * (file == "CLAUDE.md" and (root / _CLAUDES_OWN).is_file())
                if texts := _with_imports(workspace, first, warnings):
                    texts = {
                        clean(p): cut(mask(t), MAX_INSTRUCTION_CHARS) for p, t in texts.items()
                    }
                    instructions[clean(file)] = texts.pop(clean(file), "")
                    included[clean(file)] = texts
                    break
            left = iter(names)
            shown = (n for n in left if not (is_ignored(n) or is_secret(posixpath.join(path, n))))
            if some := tuple(
                map(clean, islice(shown, _NAMES_BELOW if path else _NAMES_AT_THE_TOP))
            ):
                folders[clean(path)] = Folder(some, sum(1 for _ in left))
    except ToolError as error:
        warnings.append(f"the project's files were not all listed: {error}")
    kept = sorted(folders, key=lambda path: (bool(path), path.count("/"), path.startswith(".")))
    return Project(instructions, {p: folders[p] for p in kept[:_FOLDERS_KEPT]}, included), warnings


def _with_imports(workspace: Workspace, paths: list[str], warnings: list[str]) -> dict[str, str]:
    """Read files and those that they import, by their real paths, which rules are held to."""
    texts: dict[str, str] = {}
    for path in islice(paths, MAX_IMPORTS):
        real, text = _read(workspace, path, warnings)
        if text and real not in texts:
            texts[real] = text
            near = (posixpath.join(posixpath.dirname(path), p) for p in _IMPORT.findall(text))
            paths += (p for p in islice(near, MAX_IMPORTS) if os.path.isfile(workspace.root / p))
    return texts


def _read(workspace: Workspace, path: str, warnings: list[str]) -> tuple[str, str]:
    try:
        file = workspace.locate(path)
        if os.path.splitext(file.name)[1].lower() != ".md":
            raise ToolError("it is a link to another kind of file")
        with open_parent(file) as entry:
            text = entry.read().decode("utf-8-sig", errors="replace")
        if "\0" in text:
            raise ToolError("save it as UTF-8 text")
    except (OSError, ToolError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        warnings.append(f"agents are not given {quote(path)}: {why}")
        return path, ""
    if len(text) > MAX_INSTRUCTION_CHARS:
        warnings.append(f"agents get only {MAX_INSTRUCTION_CHARS:,} characters of {quote(path)}")
    real = file.path.relative_to(file.root).as_posix()
    return real, text.replace("\r\n", "\n").replace("\r", "\n").strip()
