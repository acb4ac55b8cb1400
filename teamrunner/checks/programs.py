"""Which programs and paths a command plainly names. In doubt, none: a wrong guess ends a run."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path

from teamrunner.workspace.commands import Command, shown
from teamrunner.workspace.shell import needed_commands

_ASSIGNMENT = re.compile(r"(?!\w*PATH=)\w+=.*", re.DOTALL)
_PLAIN_WORD = re.compile(r"(?!\d+$)[\w./+@ -]+")
# What follows one of these may be found elsewhere, or never be run.
_TURNS = re.compile(r"\.|source|export|eval|exec|exit|alias|declare|hash|nvm|conda")
_ABSOLUTE = re.compile(r"""(?<![^\s'"=:<>(])~?/(?!/)[^\s'";:&|<>()]*""")
# Not a path, which could be a program of a worker's.
_PYTHON = re.compile(r"python[\d.]*")
# Any other module may be one that a worker is to write.
_PYTHON_TOOLS = {
    "pytest",
    "mypy",
    "ruff",
    "black",
    "flake8",
    "pylint",
    "pyright",
    "coverage",
    "tox",
}
_SETS_ITS_OWN_PATH = re.compile(r"\bactivate\b|\bnvm\s|\bPATH=")
# A script, a build tool or a variable starts programs that the line does not name.
_INDIRECT = re.compile(r"(?<![\w.-])(?:make|just|npm|npx|yarn|pnpm|\./\S+)(?![\w.-])|\.sh\b|\$")
_TOOLCHAINS = ("python", "python3", "pytest", "node", "ruby", "java", "go", "cargo")


def programs(command: Command) -> list[str]:
    """Return the first word of each command that runs whenever those before it succeed."""
    return [words[0] for words in _plain_commands(command)]


def python_tools(command: Command) -> Iterator[tuple[str, str]]:
    """Yield the Python and the module of each `python -m pytest` or the like."""
    for words in _plain_commands(command):
        if words[1:2] == ["-m"] and _PYTHON.fullmatch(words[0]):
            yield from ((words[0], module) for module in _PYTHON_TOOLS.intersection(words[2:3]))


def displaced_program(command: Command, first_path: str) -> tuple[Path, Path | None] | None:
    """Find a program that is still where `first_path` had it, but that PATH no longer leads to.

    Return it, and what its name leads to now. This reads the disk.
    """
    line, path = shown(command), os.environ.get("PATH", "")
    if path == first_path or _SETS_ITS_OWN_PATH.search(line):
        return None
    names = re.findall(r"(?<![\w./+-])\w[\w.+-]*+(?!/)", line)
    if _INDIRECT.search(line) or any("/" in program for program in programs(command)):
        names += _TOOLCHAINS
    for name in dict.fromkeys(names):
        then, now = _which(name, first_path), _which(name, path)
        if then and not (now and _identity(then) == _identity(now)):
            return then, now
    return None


def _which(name: str, path: str) -> Path | None:
    folders = os.pathsep.join(filter(os.path.isabs, path.split(os.pathsep)))
    return Path(found) if (found := shutil.which(name, path=folders)) else None


def _identity(program: Path) -> Path:
    # The Pythons of two virtual environments are links to one file.
    folder = program.parent.resolve()
    return folder if (folder.parent / "pyvenv.cfg").exists() else program.resolve()


def _plain_commands(command: Command) -> Iterator[list[str]]:
    for quoted in needed_commands(command):
        words = [word.strip("\"'") for word in dropwhile(_ASSIGNMENT.fullmatch, quoted)]
        if quoted and not words:
            continue
        if not words or _TURNS.fullmatch(words[0]) or not _PLAIN_WORD.fullmatch(words[0]):
            return
        yield words
        if "install" in words:
            return


def absolute_paths(command: Command) -> list[str]:
    """Return what looks like a path from the root or from "~", also inside a longer word."""
    words = [command] if isinstance(command, str) else list(command)
    found = [path for word in words for path in _ABSOLUTE.findall(word)]
    if isinstance(command, str):
        with suppress(ValueError):
            words = shlex.split(command)
    return [*found, *(word for word in words if word.startswith("/"))]
