"""Writing to stdout and stderr, either of which may be a terminal, a file or a closed pipe."""

import io
import os
import sys
from typing import TextIO

from teamrunner.cli.wording import harmless, one_line
from teamrunner.core.errors import TeamRunnerError

_MAX_COMPLAINT_CHARS = 4_000


def write_output(text: str, *, raw_bytes: bool = False) -> None:
    """Put text on stdout: unchanged and as UTF-8, unless that is a terminal.

    With `raw_bytes`, surrogates stand for bytes that are not UTF-8, and are written as those.
    """
    stdout = sys.stdout
    if not text or stdout is None:
        return
    terminal = stdout.isatty()
    if isinstance(stdout, io.TextIOWrapper):
        errors = "surrogateescape" if raw_bytes and not terminal else "backslashreplace"
        stdout.reconfigure(encoding=None if terminal else "utf-8", errors=errors)
    try:
        stdout.write((harmless(text) if terminal else text).removesuffix("\n") + "\n")
        stdout.flush()
    except OSError as error:
        silence(stdout)
        if not isinstance(error, BrokenPipeError):
            raise TeamRunnerError(f"cannot write the output: {error.strerror}") from error


def complain(message: str) -> None:
    """Put an error on stderr, as one line."""
    if sys.stderr is None:
        return
    try:
        sys.stderr.write(f"error: {one_line(message, _MAX_COMPLAINT_CHARS)}\n")
    except OSError:
        silence(sys.stderr)


def silence(stream: TextIO) -> None:
    """Send the rest to nowhere, or Python's last flush would fail aloud."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
