"""Commands that an operator writes: checking them, starting them, and quoting their output."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import checked_text
from teamrunner.core.text import quote
from teamrunner.workspace.shell import strict_argv, strict_script

# Linux takes 128 kB in one argument, and a character may need four bytes.
MAX_COMMAND_CHARS = 30_000
_MAX_PATH_CHARS = 1_024
# A shell line, or a program and its arguments.
Command = str | tuple[str, ...]
GivenCommand = str | Sequence[str | os.PathLike[str]]
_TERMINAL_CODES = re.compile(
    r"\x1b\[[0-?]*+[ -/]*+[@-~] | \x1b\][^\x07\x1b\n]*+(?:\x07|\x1b\\)? | \x1b[ -/]*+[0-~]"
    r"| [\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]",
    re.VERBOSE,
)


def checked_command(name: str, value: object) -> Command:
    """Return a shell line or an argv that can be started, or raise `TeamConfigError`."""
    if isinstance(value, str):
        command: Command = value.replace("\r\n", "\n").strip()
    elif isinstance(value, list | tuple):
        command = tuple(os.fspath(w) if isinstance(w, os.PathLike) else w for w in value)
        if wrong := [word for word in command if not isinstance(word, str)]:
            raise TeamConfigError(f"each word of {name} must be text, not {wrong[0]!r:.80}")
        checked_text(f"the program of {name}", command[0] if command else "", MAX_COMMAND_CHARS)
    else:
        raise TeamConfigError(f"{name} must be text or a list of words, not {type(value).__name__}")
    if "\0" in checked_text(name, shown(command), MAX_COMMAND_CHARS):
        raise TeamConfigError(f"{name} holds a NUL character, which no command can take")
    return command


def checked_path(name: str, value: object) -> str:
    """Return a path, or other text for one argument, or raise `TeamConfigError`."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if "\0" in checked_text(name, text, _MAX_PATH_CHARS):
        raise TeamConfigError(f"{name} holds a NUL character")
    # Not the checked text, which has lost the bytes of a name that is not UTF-8.
    return str.__str__(text)


def checked_env(value: object) -> dict[str, str]:
    """Return a copy of `env=`. An error never shows a value, which may be a key."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise TeamConfigError(f"env must map names to text, not be a {type(value).__name__}")
    for name, text in value.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^=\0]+", name):
            raise TeamConfigError('each name in env must be text, with no "=" in it')
        if not isinstance(text, str) or "\0" in text:
            kind = "text with a NUL" if isinstance(text, str) else type(text).__name__
            raise TeamConfigError(f"env[{quote(name)}] must be text, not {kind}")
    return dict(value)


def shown(command: Command) -> str:
    return command if isinstance(command, str) else shlex.join(command)


def shell() -> str:
    """Return bash, in which people try their lines, or else sh. This reads the disk."""
    system = None if sys.platform == "win32" else shutil.which("bash", path=os.defpath)
    return system or shutil.which("bash") or "/bin/sh"


def argv_of(command: Command) -> list[str]:
    """Return what to start, so that it fails if any part of it fails. This reads the disk."""
    if not isinstance(command, str):
        return strict_argv(command)
    return [shell(), "-c", "--", strict_script(command, stop_early="\n" in command)]


def plain_output(output: str) -> str:
    """Return output as a terminal would leave it."""
    lines = _TERMINAL_CODES.sub("", output).split("\n")
    # A progress bar draws its line again after each carriage return.
    return "\n".join(line.rstrip().rpartition("\r")[2] for line in lines).strip("\n")


def helpful_part(output: str, limit: int) -> str:
    """Return plain output, cut to a little of its start and its end."""
    text = plain_output(output)
    if len(text) <= limit:
        return text
    head = limit // 6
    return f"{text[:head]}\n[... the middle was cut ...]\n{text[head - limit :]}"
