"""The two crossings between a thread and an event loop that anyio does not offer."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import anyio
import sniffio

T = TypeVar("T")
CallSoon = Callable[..., object]


def call_soon_here() -> CallSoon:
    """Return what lets any thread schedule a function on this loop, without waiting for it."""
    if sniffio.current_async_library() == "asyncio":
        return asyncio.get_running_loop().call_soon_threadsafe
    from trio.lowlevel import current_trio_token

    return current_trio_token().run_sync_soon


async def to_the_end(function: Callable[[], T]) -> T:
    """Run a function in a thread, and let no cancellation through until it has returned."""
    with anyio.CancelScope(shield=True):
        if sniffio.current_async_library() != "asyncio":
            return await anyio.to_thread.run_sync(function)
        # anyio's shield does not hold against `Task.cancel`.
        future = asyncio.get_running_loop().run_in_executor(None, function)
        cancelled = None
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled:
            raise cancelled from future.exception()
    return future.result()
