"""Which programs and paths a command plainly names. In doubt, none: a wrong guess ends a run."""

import re
import shlex
from contextlib import suppress

from teamrunner.workspace.commands import Command

_ASSIGNMENT = re.compile(r"(?!PATH=)\w+=.*", re.DOTALL)
_PLAIN_WORD = re.compile(r"[\w./+@ -]+")
# What follows one of these may be found elsewhere, or never be run.
_TURNS = re.compile(
    r"\.|source|export|eval|exec|exit|alias|declare|hash|if|for|while|until|case|select|function"
)
_SEPARATORS = ("&&", ";", "|")
_ABSOLUTE = re.compile(r"""(?<![^\s'"=:<>(])~?/(?!/)[^\s'";:&|<>()]*""")


def programs(command: Command) -> list[str]:
    """Return the first word of each command that runs whenever those before it succeed."""
    if not isinstance(command, str):
        return [command[0]]
    if any(doubt in command for doubt in ("||", "<<", "`", "(", "\\", "#")):
        return []
    lexer = shlex.shlex(command.replace("\n", " ; "), posix=False, punctuation_chars=True)
    lexer.whitespace_split = True
    found: list[str] = []
    starting = True
    try:
        for word in lexer:
            if word in _SEPARATORS:
                starting = True
            elif word.count('"') % 2 or word.count("'") % 2:
                break
            elif starting and not _ASSIGNMENT.fullmatch(word):
                name = word.strip("\"'")
                if _TURNS.fullmatch(name) or not _PLAIN_WORD.fullmatch(name) or name.isdigit():
                    break
                found.append(name)
                starting = False
    except ValueError:
        return []
    return found


def absolute_paths(command: Command) -> list[str]:
    """Return what looks like a path from the root or from "~", also inside a longer word."""
    words = [command] if isinstance(command, str) else list(command)
    found = [path for word in words for path in _ABSOLUTE.findall(word)]
    if isinstance(command, str):
        with suppress(ValueError):
            words = shlex.split(command)
    return [*found, *(word for word in words if word.startswith("/"))]
