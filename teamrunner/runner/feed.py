"""The buffer of events between a run and one reader, which slows the run if the reader lags."""

import inspect
import math
from collections import deque
from collections.abc import Callable, Iterable

import anyio
from anyio.lowlevel import checkpoint

from teamrunner.calls.task_group import Bell, plain_task_group
from teamrunner.core.events import Event, TextDelta

# For a reader this many events behind, text deltas are dropped; then no more calls start.
DROP_DELTAS_AT = 1_000
HOLD_CALLS_AT = 2_000
# Once a run is cancelled, a callback that takes this long over one event gets no more.
PATIENCE_SECONDS = 5.0


class Feed:
    """A buffer that never blocks its writer. The driver keeps it small by waiting for `room`."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._closed = False
        self._filled = Bell()
        self._drained = Bell()
        self._starved = False

    def put(self, events: Iterable[Event]) -> None:
        if self._closed:
            return
        for event in events:
            behind = len(self._events) >= DROP_DELTAS_AT
            if not (behind and isinstance(event, TextDelta) and not event.restart):
                self._events.append(event)
        self._filled.ring()

    async def room(self) -> None:
        while len(self._events) >= HOLD_CALLS_AT and not self._closed:
            await self._drained.wait()

    async def caught_up(self) -> None:
        """Return once the reader has dealt with every event, and asks for another."""
        while (self._events or not self._starved) and not self._closed:
            await self._drained.wait()

    def close(self) -> None:
        """Take no more events. Those already here can still be read."""
        self._closed = True
        self._filled.ring()
        self._drained.ring()

    async def deliver(self, callback: Callable[[Event], object]) -> None:
        """Give the callback each event until the feed is closed, even if this is cancelled."""
        scope, finished = anyio.CancelScope(shield=True), anyio.Event()
        patience, busy = math.inf, False

        async def drain() -> None:
            nonlocal busy
            async for event in self:
                if inspect.isawaitable(returned := callback(event)):
                    busy, scope.deadline = True, anyio.current_time() + patience
                    try:
                        await returned
                    finally:
                        busy, scope.deadline = False, math.inf

        async def drain_shielded() -> None:
            with scope:
                try:
                    await drain()
                except anyio.get_cancelled_exc_class():
                    # No shield stops asyncio's own cancellation of every task, as at a shutdown.
                    if not scope.cancel_called:
                        await drain()
                    raise
            finished.set()

        async with plain_task_group() as group:
            group.start_soon(drain_shielded, name="teamrunner on_event")
            try:
                await finished.wait()
            finally:
                patience = PATIENCE_SECONDS
                if busy:
                    scope.deadline = anyio.current_time() + patience

    def __aiter__(self) -> "Feed":
        return self

    async def __anext__(self) -> Event:
        await checkpoint()
        while not self._events:
            if self._closed:
                raise StopAsyncIteration
            self._starved = True
            self._drained.ring()
            await self._filled.wait()
        self._starved = False
        if len(self._events) <= DROP_DELTAS_AT:
            self._drained.ring()
        return self._events.popleft()
