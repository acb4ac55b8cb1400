"""The built-in reviewer's shell, in which it runs the work and can change none of it."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import anyio.to_thread

from teamrunner.agents.definition import REVIEWER, AgentDefinition

RUN_IT = "Before you judge code, run it with bash, also on cases that the worker has not tried."
IN_SCRATCH = "Your folder holds the result as result.md, and any Python in it as result.py."


def is_built_in_reviewer(definition: AgentDefinition) -> bool:
    return (definition.name, definition.tools) == (REVIEWER.name, REVIEWER.tools)


def holds_code(result: str) -> bool:
    return "```" in result or result.startswith("def ") or "\ndef " in result


@asynccontextmanager
async def scratch_folder(result: str) -> AsyncIterator[Path]:
    """Give a folder for a run with no workspace. A model that retyped the code might mend it."""
    from teamrunner.checks.sources import blocks_in

    def fill() -> tempfile.TemporaryDirectory[str]:
        made = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        code = "\n\n".join(blocks_in(result)) if "```" in result else result
        for name, text in ("result.md", result), ("result.py", code):
            Path(made.name, name).write_text(text + "\n", encoding="utf-8")
        return made

    folder = await anyio.to_thread.run_sync(fill)
    try:
        yield Path(folder.name)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(folder.cleanup)
