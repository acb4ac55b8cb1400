"""A client while it has users: its connections and, for a local model, its server."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Self

import anyio
import httpx

from teamrunner.llm.connections import Connections
from teamrunner.llm.exchange import Exchange
from teamrunner.llm.pacing import Pacer
from teamrunner.llm.wire.base import Turn, Wire

# An exchange keeps its own time once connected.
_EXTENSIONS = {"timeout": {"connect": 10.0}}
_BYTES_PER_TOKEN = 4


@dataclass(slots=True)
class Charge:
    """Whether the provider may bill for a call's latest try."""

    possible: bool = False


class _Body(httpx.AsyncByteStream):
    """httpx's own is a generator, which trio warns of if a cancelled write abandons it."""

    def __init__(self, content: bytes, charge: Charge) -> None:
        self._content = content
        self._charge = charge
        self._given = False

    def __aiter__(self) -> Self:
        self._given = False
        return self

    async def __anext__(self) -> bytes:
        if self._given:
            raise StopAsyncIteration
        self._given = self._charge.possible = True
        return self._content


class Link:
    """Sends single tries to one endpoint, each in its turn."""

    def __init__(
        self,
        wire: Wire,
        base_url: httpx.URL,
        key: str,
        connections: Connections,
        pacer: Pacer,
        timeout: float,
        resources: AsyncExitStack,
    ) -> None:
        self.key = key
        self.reached = False
        self._wire = wire
        self._url = base_url.copy_with(path=base_url.path.rstrip("/") + wire.path)
        self._connections = connections
        self._pacer = pacer
        self._queue = anyio.Lock(fast_acquire=True)
        self._timeout = timeout
        self._resources = resources
        resources.push_async_callback(connections.aclose)
        headers = {
            "host": self._url.netloc.decode(),
            "user-agent": "teamrunner",
            "content-type": "application/json",
            "accept-encoding": "identity",
            **wire.headers,
        }
        if key:
            name = wire.provider.key_header
            headers[name] = f"Bearer {key}" if name == "authorization" else key
        self._headers = [(name.encode(), value.encode()) for name, value in headers.items()]

    async def send(
        self, body: bytes, on_text: Callable[[str], None] | None, fresh: bool, charge: Charge
    ) -> Turn:
        """Return the reply to one request, or raise `Fault`. `fresh` asks for a new connection."""
        connections, estimate = self._connections, len(body) // _BYTES_PER_TOKEN
        await connections.acquire()
        try:
            await self._pacer.admit(estimate, self._queue)
            request = httpx.Request(
                "POST",
                self._url,
                headers=[*self._headers, (b"content-length", b"%d" % len(body))],
                stream=_Body(body, charge),
                extensions=_EXTENSIONS,
            )
            exchange = Exchange(self._wire.reader(), on_text, self._timeout)
            transport, reused = await connections.take(fresh)
            try:
                turn = await exchange.run(transport, request, reused)
            finally:
                if exchange.status:
                    self.reached, charge.possible = True, exchange.status < 300
                if exchange.reusable:
                    connections.keep(transport)
                else:
                    await connections.discard(transport)
        finally:
            connections.release()
        if turn.tokens:
            self._pacer.count(turn.tokens.input + turn.tokens.output - estimate)
        return turn

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._resources.aclose()
