"""The tool `bash`: one command line, in the sandbox where there is one."""

import shutil
from functools import partial
from pathlib import Path

import anyio.to_thread

from teamrunner.tools.tool import MAX_OUTPUT_CHARS, ToolError
from teamrunner.workspace.process import StartError, run_process, without_terminal_codes
from teamrunner.workspace.sandbox import Sandbox
from teamrunner.workspace.strict import watched

DEFAULT_SECONDS = 120
MAX_SECONDS = 1_200
# Linux takes 128 kB in one argument.
MAX_COMMAND_BYTES = 100_000
# With room for the mark of a cut, and for the status.
_MAX_OUTPUT_BYTES = MAX_OUTPUT_CHARS - 200


async def run(root: Path, sandbox: Sandbox | None, command: str, timeout: int = 0) -> str:  # noqa: ASYNC109
    """Return the output, or raise it as a `ToolError`, with the status, if it failed."""
    if not command.strip():
        raise ToolError("the command is empty")
    if len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
        raise ToolError(f"the command is over {MAX_COMMAND_BYTES:,} bytes; write it to a file")
    # Given a bare name, Windows would start its own WSL launcher before looking on PATH.
    shell = "bash" if sandbox else await anyio.to_thread.run_sync(shutil.which, "bash")
    if not shell:
        raise ToolError("bash is not installed here, so no command can be run")
    seconds = min(timeout or DEFAULT_SECONDS, MAX_SECONDS)
    start = partial(sandbox.run, workspace=root) if sandbox else partial(run_process, cwd=root)
    try:
        finished = await start(
            [shell, "-c", "--", watched(command)],
            seconds=seconds,
            max_output=_MAX_OUTPUT_BYTES,
            merge_stderr=True,
        )
    except StartError as error:
        raise ToolError(str(error)) from None
    output = without_terminal_codes(finished.stdout, "[text up to a \\r left out] ")
    lines = [output.removesuffix("\n")] if output else []
    if finished.status == 0:
        return "\n".join(lines) or "[exit status 0]"
    if finished.status is None:
        lines.append(f"[killed after {seconds} s; timeout can be up to {MAX_SECONDS}]")
    elif finished.status < 0:
        lines.append(f"[killed by signal {-finished.status}]")
    else:
        lines.append(f"[exit status {finished.status}]")
    raise ToolError("\n".join(lines))
