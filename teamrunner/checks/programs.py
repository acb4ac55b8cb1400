"""Which programs a command plainly needs. In doubt it names none: a wrong guess ends a run."""

import re
import shlex

from teamrunner.workspace.commands import Command

_ASSIGNMENT = re.compile(r"(?!PATH=)\w+=.*", re.DOTALL)
_PLAIN_WORD = re.compile(r"[\w./+@ -]+")
# What follows one of these may be found elsewhere, or never be run.
_TURNS = re.compile(
    r"\.|source|export|eval|exec|exit|alias|declare|hash|if|for|while|until|case|select|function"
)
_SEPARATORS = ("&&", ";", "|")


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
