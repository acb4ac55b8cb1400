"""Sitting out a restart of the server, which Temporal's own client does for only ten seconds."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from temporalio.service import RPCError, RPCStatusCode

T = TypeVar("T")

# A connection that breaks in the middle of a request gives one of the last three.
PASSING = (
    *(RPCStatusCode.UNAVAILABLE, RPCStatusCode.RESOURCE_EXHAUSTED),
    *(RPCStatusCode.UNKNOWN, RPCStatusCode.CANCELLED, RPCStatusCode.DEADLINE_EXCEEDED),
)
_PAUSE = 0.5


async def patiently(request: Callable[[], Awaitable[T]]) -> T:
    """Repeat the request for as long as the server cannot be reached."""
    while True:
        try:
            return await request()
        except RPCError as error:
            if error.status not in PASSING:
                raise
        await asyncio.sleep(_PAUSE)
