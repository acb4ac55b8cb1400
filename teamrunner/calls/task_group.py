"""A task group for code whose callers should never meet an `ExceptionGroup`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup


@asynccontextmanager
async def plain_task_group() -> AsyncIterator[TaskGroup]:
    """Open a task group that raises the first error in it as that error itself."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as errors:
        cancelled = anyio.get_cancelled_exc_class()
        first = next((e for e in errors.exceptions if not isinstance(e, cancelled)), errors)
    else:
        return
    # Raised out here, so that the group does not become the error's context.
    raise first
