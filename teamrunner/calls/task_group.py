"""Two additions to anyio: a task group that raises no `ExceptionGroup`, and a reusable event."""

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


class Bell:
    """Wakes whoever is waiting now, and costs next to nothing when nobody is."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def ring(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        if self._event is None:
            self._event = anyio.Event()
        await self._event.wait()
