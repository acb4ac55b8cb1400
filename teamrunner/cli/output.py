"""What the command prints and returns: text that is harmless to a terminal, errors in terms of
flags, and the exit status. It imports nothing heavy, as `--help` loads it.
"""

import io
import json
import os
import re
import shutil
import sys
from enum import IntEnum
from typing import TextIO

from teamrunner.core.errors import TeamRunnerError

MAX_LINE_CHARS = 4_000
_WIDTH_OF_A_PIPE = 200
# Control codes, lone surrogates, and the marks that reorder or break a line.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PASSWORD = re.compile(r"(postgres[\w+]*:/+[^\s:/@]*:)\S+(?=@)|([?&](?:ssl)?password=)[^\s&]+")
# From the library's words in an error to the command's.
_FLAGS = {
    r", or pass api_key| or api_key|, api_key or wire_format": "",
    r"pass api_key": "set the provider's key variable, such as OPENAI_API_KEY",
    r"(^|(?:: |\b(?:pass|as|its|no|check) ))base_url(?=[ ,;)]|\.?$)": r"\1--base-url",
    r"^max_cost_usd (.*), or None": r"--max-cost \1",
    r"^model (?=must|is empty|has)": "--model ",
    r"^the workspace\b": "--workspace",
    r"give it with price=Price\(.*": "give it in a team file, or cap with --max-total-tokens",
    r"(?<=name its folder )in share": "under worktrees.share in a team file",
    r"\b(another|a new) run_id\b": r"\1 --run-id",
    r"^run_id\b": "--run-id",
    r"^extra_body\b": "--extra-body",
    r"^a check's command\b": "the command of --check or --final-check",
    r"^protect (?!has \")": "--protect ",
    r"^a store needs\b": "--store needs",
    r"isolation=InPlace\(\)(?= \(in a team)": "--in-place",
    r"^require=\"(\w+)\"": r"--require \1",
    r"\(checks= or final_checks=\)": "(--check or --final-check)",
    r"candidates \(consensus=\)|(?<=without )consensus=|^candidates(?= must)": "--candidates",
    r"with no key=, ": "",
    r"resume the run with a final check, or (?=start anew)": "",
    r"raise max_steps": "raise max_steps in the agent's file",
    r", as in @tool\(.*": "",
}
# Quotations and paths are the user's own text, or a model's.
_VERBATIM = re.compile(r""""(?:[^"\\]|\\.)*+"|(?<!\S)[^\s/]*+/\S*+""")
_USAGE = {
    r"^Got unexpected extra argument.*": r"\g<0>; put text with spaces in quotes",
    r"Input should be a valid number.*": "write a plain number, such as 2.50",
    r"Input should be a valid integer.*": "write a whole number in digits",
    r"Value error, ": "",
}


class Status(IntEnum):
    """The exit status."""

    DONE = 0
    NOT_DONE = 1
    WRONG_SETUP = 2
    WAITING = 3
    BLOCKED = 4
    INTERRUPTED = 130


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


def write_error(message: str) -> None:
    """Put an error on stderr, as one line."""
    if sys.stderr is None:
        return
    try:
        sys.stderr.write(f"error: {one_line(without_passwords(message), MAX_LINE_CHARS)}\n")
    except OSError:
        silence(sys.stderr)


def without_passwords(text: str) -> str:
    """Mask the password of a database's address, such as an error repeats if it was misplaced."""
    return _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", text)


def silence(stream: TextIO) -> None:
    """Send the rest to nowhere, or Python's last flush would fail aloud."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def terminal_width() -> int | None:
    return shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else None


def stdout_width() -> int:
    return terminal_width() or _WIDTH_OF_A_PIPE


def harmless(text: str) -> str:
    """Spell out whatever a terminal would obey. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda found: _spelled(found[0]), text.replace("\r\n", "\n"))


def verbatim(line: str) -> str:
    """Spell out every character that cannot be seen, for text that a person is to vouch for."""
    return "".join(each if each.isprintable() else _spelled(each) for each in line)


def one_line(text: str, limit: int = 1_000) -> str:
    line = harmless(" ".join(text[:limit].split()))
    return f"{line}..." if len(text) > limit else line


def both_ends(text: str, limit: int) -> str:
    """Cut the middle out of a text such as a check's output, which says the most at its end."""
    if len(text) <= limit:
        return one_line(text, limit)
    return f"{one_line(text, limit // 3)} {one_line(text[limit // 3 - limit :], limit)}"


def readable(arguments: str) -> str:
    """Lay out a tool's JSON arguments as `name: value`. Any that are cut or broken stay so."""
    try:
        given = {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in json.loads(arguments).items()
        }
    except (ValueError, AttributeError, RecursionError):
        return arguments
    return "\n".join(
        f"{n}:\n{text}" if "\n" in text else f"{n}: {text}" for n, text in given.items()
    )


def in_flags(message: str) -> str:
    """Reword a library error, which names Python arguments, for someone who types flags."""
    return _reworded(message, _FLAGS)


def with_advice(message: str) -> str:
    """Add the way out to the parser's complaint about a command line."""
    return _reworded(message.rstrip("."), _USAGE)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(max(int(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def dollars(cost: float | None) -> str:
    if cost is None:
        return "cost unknown"
    if 0 < cost < 0.0001:
        return "under $0.0001"
    return f"${cost:,.4f}" if 0 < cost < 1 else f"${cost:,.2f}"


def _reworded(message: str, changes: dict[str, str]) -> str:
    for pattern, replacement in changes.items():
        for found in reversed(list(re.finditer(pattern, message))):
            start, end = found.span()
            if not any(kept.start() <= start < kept.end() for kept in _VERBATIM.finditer(message)):
                message = message[:start] + found.expand(replacement) + message[end:]
    return message


def _spelled(character: str) -> str:
    return character.encode("unicode_escape").decode()
