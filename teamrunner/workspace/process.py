"""Child processes: checking a command, running it within limits, and quoting its output."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import anyio
import anyio.to_thread

from teamrunner.core.errors import TeamConfigError, TeamRunnerError
from teamrunner.core.limits import checked_text
from teamrunner.core.text import quote
from teamrunner.workspace.environment import child_environment
from teamrunner.workspace.layout import layout_of

# Commands that an operator writes


# Linux takes 128 kB in one argument, and a character may need four bytes.
MAX_COMMAND_CHARS = 30_000
_MAX_PATH_CHARS = 1_024
# A shell line, or a program and its arguments.
Command = str | tuple[str, ...]
GivenCommand = str | Sequence[str | os.PathLike[str]]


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


# Running a process, with nothing left behind


MAX_OUTPUT_BYTES = 1_000_000
# Only a process that left the group can still hold a pipe, and it may hold it for ever.
_DRAIN_SECONDS = 1.0


class StartError(TeamRunnerError):
    """A child process could not be started."""


@dataclass(frozen=True, slots=True)
class Finished:
    """How a child ended, and what it wrote."""

    status: int | None
    """The exit status; minus the number of a signal that killed it; `None` after a time-out."""
    stdout: str
    stderr: str
    cut: bool
    """Whether the middle of either stream was left out. The gap is marked in the text."""


async def run_process(
    argv: Sequence[str],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: str | None = None,
    seconds: float | None = None,
    max_output: int = MAX_OUTPUT_BYTES,
    merge_stderr: bool = False,
    read: Callable[[str], object] | None = None,
) -> Finished:
    """Run `argv`, with no shell, for at most `seconds`, keeping `max_output` bytes of each stream.

    The child inherits no credentials: `env` is added to `child_environment()`. Its whole process
    group is killed when it exits, times out or is cancelled. In a task's worktree, Python imports
    that worktree's code. `read` gets stdout however it ends, cancelled too. Raises `StartError`.
    """
    child = _Child(max_output)

    def spawn() -> subprocess.Popen[bytes]:
        try:
            layout = layout_of(cwd) if cwd else None
            return subprocess.Popen(
                argv,
                cwd=cwd,
                env=child_environment(layout.environment(env) if layout else env),
                stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if merge_stderr else subprocess.PIPE,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise StartError(f"cannot start {quote(argv[0])}: {error}") from error

    # Long commands must not use up the threads that the rest of the program shares.
    threads = anyio.CapacityLimiter(1)
    try:
        with anyio.move_on_after(seconds):
            await anyio.to_thread.run_sync(
                child.run, spawn, stdin or "", abandon_on_cancel=True, limiter=threads
            )
    finally:
        if not child.over:
            child.stop()
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(child.wait, limiter=threads)
        if read:
            read(child.stdout.text())
    out, err = child.stdout, child.stderr
    return Finished(child.status, out.text(), err.text(), bool(out.dropped or err.dropped))


class _Capture:
    """The start and the end of a stream. The end gets more: that is where failures are told."""

    def __init__(self, limit: int) -> None:
        self._head_limit = limit // 3
        self._limit = limit
        self._kept = bytearray()
        self.dropped = 0

    def fill(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := os.read(pipe.fileno(), 65_536):
                self._kept += chunk
                if (excess := len(self._kept) - self._limit) > 0:
                    del self._kept[self._head_limit : self._head_limit + excess]
                    self.dropped += excess

    def text(self) -> str:
        kept = bytes(self._kept)
        if self.dropped:
            gap = f"\n[... {self.dropped:,} bytes cut ...]\n".encode()
            kept = kept[: self._head_limit] + gap + kept[self._head_limit :]
        return kept.decode(errors="replace")


class _Child:
    """One process, started and reaped by the same thread.

    `anyio.open_process` will not do. Linux sends the sandbox's parent-death signal when the
    starting *thread* ends, and trio starts children in a thread that ends after ten idle seconds;
    asyncio starts them on the event loop, and blocks it.
    """

    def __init__(self, max_output: int) -> None:
        self.stdout, self.stderr = _Capture(max_output), _Capture(max_output)
        self.status: int | None = None
        self.over = False
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False
        self._running = threading.Lock()

    def run(self, spawn: Callable[[], subprocess.Popen[bytes]], stdin: str) -> None:
        with self._running:
            if self._stopped:
                return
            self._process = process = spawn()
            try:
                pumps = [
                    _pump(job, pipe)
                    for job, pipe in [
                        (self.stdout.fill, process.stdout),
                        (self.stderr.fill, process.stderr),
                        (lambda pipe: _feed(pipe, stdin), process.stdin),
                    ]
                    if pipe
                ]
                # A stop that came during the spawn found no process to kill.
                if not self._stopped:
                    status = process.wait()
                    self.status = None if self._stopped else status
            finally:
                self.stop()
                self._process = None
                process.wait()
            deadline = time.monotonic() + _DRAIN_SECONDS
            for pump in pumps:
                pump.join(deadline - time.monotonic())
            self.over = True

    def stop(self) -> None:
        self._stopped = True
        if process := self._process:
            # macOS answers with PermissionError where only zombies are left.
            with suppress(ProcessLookupError, PermissionError):
                if sys.platform == "win32":
                    process.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)

    def wait(self) -> None:
        with self._running:
            pass


def _pump(job: Callable[[IO[bytes]], None], pipe: IO[bytes]) -> threading.Thread:
    thread = threading.Thread(target=job, args=[pipe], daemon=True)
    thread.start()
    return thread


def _feed(pipe: IO[bytes], text: str) -> None:
    # A child is free to exit without reading its input.
    with suppress(OSError), pipe:
        pipe.write(text.encode(errors="replace"))


# Quoting its output

_TO_LINE_START = re.compile(r"\x1b\[[01]?G")
_TERMINAL_CODES = re.compile(
    r"\x1b\[[0-?]*+[ -/]*+[@-~] | \x1b\][^\x07\x1b\n]*+(?:\x07|\x1b\\)? | \x1b[ -/]*+[0-~]"
    r"| [\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]",
    re.VERBOSE,
)


def without_terminal_codes(output: str, mark: str = "") -> str:
    """Take out colours, and all but the last state of a progress bar, which gets the `mark`."""

    def last_drawn(line: str) -> str:
        *earlier, last = [state for state in line.split("\r") if state.strip()] or [""]
        return mark * bool(earlier) + last

    text = _TERMINAL_CODES.sub("", _TO_LINE_START.sub("\r", output.replace("\0", "\n")))
    return "\n".join([last_drawn(line) if "\r" in line[:-1] else line for line in text.split("\n")])


def plain_output(output: str) -> str:
    """Return output as a terminal would leave it."""
    return "\n".join(map(str.rstrip, without_terminal_codes(output).split("\n"))).strip("\n")


def helpful_part(output: str, limit: int) -> str:
    """Return plain output, cut to a little of its start and its end."""
    text = plain_output(output)
    if len(text) <= limit:
        return text
    head = limit // 6
    return f"{text[:head]}\n[... the middle was cut ...]\n{text[head - limit :]}"
