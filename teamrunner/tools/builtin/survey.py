"""Reading a workspace's instructions for agents, and its layout, once for a run."""

import os
import posixpath
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import anyio.from_thread

from teamrunner.core.project import MAX_INSTRUCTION_CHARS, Folder, Project
from teamrunner.core.text import clean, cut, quote
from teamrunner.tools.builtin.access import Reads, Workspace, open_parent
from teamrunner.tools.builtin.search import folders_under
from teamrunner.tools.redaction import Mask
from teamrunner.tools.tool import ToolError
from teamrunner.workspace.secrets import is_secret

# The first that a folder has is the one that counts.
INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md")
MAX_FOLDERS_SEARCHED = 20_000
MAX_INSTRUCTION_FILES = 200
_FOLDERS_KEPT = 200
_NAMES_AT_THE_TOP, _NAMES_BELOW = 40, 12


def survey(root: Path, mask: Callable[[str], str]) -> tuple[Project, list[str]]:
    """Return the project, and a warning for what could not be read. Call it in a thread."""
    workspace = Workspace(root, lambda path: True, lambda path: False, Reads(), Mask())
    folders, instructions, warnings = {}, dict[str, str](), list[str]()
    try:
        walk = folders_under(workspace.locate("."), anyio.from_thread.check_cancelled)
        for relative, entries, is_ignored in islice(walk, MAX_FOLDERS_SEARCHED):
            path = "/".join(relative.parts)
            names = [entry.name for entry in entries]
            # Also one that git ignores: it is meant for agents all the same.
            for name in INSTRUCTION_FILES if len(instructions) < MAX_INSTRUCTION_FILES else ():
                if name in names:
                    file = posixpath.join(path, name)
                    if text := _read(workspace, file, warnings):
                        instructions[clean(file)] = cut(mask(text), MAX_INSTRUCTION_CHARS)
                        break
            left = iter(names)
            shown = (n for n in left if not (is_ignored(n) or is_secret(posixpath.join(path, n))))
            if first := tuple(
                map(clean, islice(shown, _NAMES_BELOW if path else _NAMES_AT_THE_TOP))
            ):
                folders[clean(path)] = Folder(first, sum(1 for _ in left))
    except ToolError as error:
        warnings.append(f"the project's files were not all listed: {error}")
    kept = sorted(folders, key=lambda path: (bool(path), path.count("/"), path.startswith(".")))
    return Project(instructions, {path: folders[path] for path in kept[:_FOLDERS_KEPT]}), warnings


def _read(workspace: Workspace, path: str, warnings: list[str]) -> str:
    try:
        file = workspace.locate(path)
        # A link must not make instructions of a file that a rule hides.
        if os.path.splitext(file.name)[1].lower() != ".md":
            raise ToolError("it is a link to another kind of file")
        with open_parent(file) as entry:
            text = entry.read().decode("utf-8-sig", errors="replace")
        if "\0" in text:
            raise ToolError("save it as UTF-8 text")
    except (OSError, ToolError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        warnings.append(f"agents are not given {quote(path)}: {why}")
        return ""
    if len(text) > MAX_INSTRUCTION_CHARS:
        warnings.append(f"agents get only {MAX_INSTRUCTION_CHARS:,} characters of {quote(path)}")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()
