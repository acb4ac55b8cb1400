"""Running calls against Python that a model wrote, within limits, for each one's value or error."""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Literal

import anyio.to_thread
from pydantic import TypeAdapter

from teamrunner.core.text import clean
from teamrunner.workspace.process import Finished, StartError, helpful_part, run_process
from teamrunner.workspace.sandbox import Sandbox

CALL_SECONDS = 5.0
# Code that has had to be stopped so often is not started again.
_MAX_STOPS = 2
_MAX_OUTPUT_BYTES = 8_000_000
_START_SECONDS = 30
_ENVIRONMENT = {
    "PYTHONDONTWRITEBYTECODE": "1",
    # The same code must give the same feedback, or a replay would have other prompts.
    "PYTHONHASHSEED": "0",
    # Each thread, and numpy starts many, would reserve memory that counts against the limit.
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}


@dataclass(frozen=True, slots=True)
class Code:
    """Sources that are run in turn as one module: the file `path` of `workspace`, if it is one."""

    sources: tuple[str, ...]
    workspace: Path | None = None
    path: str | None = None


@dataclass(frozen=True, slots=True)
class Outcome:
    """What came of one call.

    Attributes:
        kind: `value` is plain data, and `text` its literal, the same for the same data. `object`
            is anything else, or over 20,000 characters, and its `text` is only for showing.
            `error` was raised. `stopped` met a limit or ended the process. `not_run` says nothing.
        classes: The names of an error's class and of its bases.
        environmental: Whether an error is due to a missing module, file, process or network.
    """

    kind: Literal["value", "object", "error", "stopped", "not_run"]
    text: str
    classes: tuple[str, ...] = ()
    environmental: bool = False


@dataclass(frozen=True, slots=True)
class Execution:
    """An outcome for each call, and the errors of statements that failed as the code was loaded."""

    outcomes: tuple[Outcome, ...]
    load_errors: tuple[Outcome, ...] = ()


_OUTCOMES = TypeAdapter(tuple[Outcome, ...])


async def run_calls(
    code: Code, calls: Sequence[str], sandbox: Sandbox | None, *, seconds: float = CALL_SECONDS
) -> Execution:
    """Evaluate each expression in turn, with `seconds` of CPU for each and 1 GB of memory.

    The code can start no process and write no file. Its stdin is empty, and what it prints is
    dropped. With no `sandbox` it runs as the user, so the caller must have their yes.
    """
    outcomes: list[Outcome] = []
    errors: tuple[Outcome, ...] = ()
    stops, definitions_only = 0, False
    rest = Outcome("not_run", "earlier calls had to be stopped")
    while len(outcomes) < len(calls) and stops < _MAX_STOPS:
        job = {"sources": code.sources, "path": code.path, "calls": calls[len(outcomes) :]}
        text = json.dumps(job | {"seconds": seconds, "definitions_only": definitions_only})
        try:
            finished = await _start(text, code.workspace, sandbox, seconds)
        except StartError as error:
            finished = Finished(1, "", str(error), False)
        if not finished.stdout:
            rest = Outcome("not_run", f"Python did not start: {helpful_part(finished.stderr, 300)}")
            break
        loaded, *lines = finished.stdout.split("\n")[1:] or [""]
        if (read := _read(loaded)) is None:
            # A script with no main guard may serve for ever, and still define a good function.
            if not definitions_only:
                definitions_only = True
                continue
            why = f"as it was loaded, {_why_stopped(finished, seconds * 2)}"
            rest = Outcome("stopped" if finished.status == 0 else "not_run", why)
            break
        errors = read
        for line in [*lines, ""][: len(calls) - len(outcomes)]:
            if len(read := _read(f"[{line}]") or ()) != 1:
                outcomes.append(Outcome("stopped", _why_stopped(finished, seconds)))
                stops += 1
                break
            outcomes += read
    return Execution((*outcomes, *[rest] * (len(calls) - len(outcomes))), errors)


def _read(line: str) -> tuple[Outcome, ...] | None:
    with suppress(ValueError, RecursionError):
        return _OUTCOMES.validate_json(clean(json.dumps(json.loads(line), ensure_ascii=False)))
    return None


def _why_stopped(finished: Finished, seconds: float) -> str:
    # Bubblewrap gives a signal as a status above 128.
    timers = (signal.SIGPROF, signal.SIGALRM)
    if finished.status is None or abs(finished.status) % 128 in timers:
        return f"it did not end within {seconds:g} seconds"
    return "it ended or broke the process"


async def _start(
    job: str, workspace: Path | None, sandbox: Sandbox | None, seconds: float
) -> Finished:
    # The project's own environment has its dependencies.
    venv = workspace and os.environ.get("VIRTUAL_ENV")
    python = os.path.join(venv, "bin", "python") if venv else sys.executable
    argv = [python, "-c", await anyio.to_thread.run_sync(_driver)]
    # The driver's timers stop each call. This is for code that has switched them off.
    most = _START_SECONDS + seconds * 12
    empty = None if workspace else await anyio.to_thread.run_sync(tempfile.TemporaryDirectory)
    folder = Path(empty.name) if empty else workspace
    assert folder
    run = partial(run_process, cwd=folder)
    if sandbox:
        run = partial(sandbox.run, workspace=folder, writable=False)
    try:
        return await run(
            argv, env=_ENVIRONMENT, stdin=job, seconds=most, max_output=_MAX_OUTPUT_BYTES
        )
    finally:
        if empty:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(empty.cleanup)


@cache
def _driver() -> str:
    # Given as text, since the sandbox may not show this package. A file of the workspace's must
    # not stand in for a module that sets the limits.
    source = Path(__file__).with_name("driver.py").read_text(encoding="utf-8")
    return f"import sys\nsys.path[:] = filter(None, sys.path)\n{source}"
