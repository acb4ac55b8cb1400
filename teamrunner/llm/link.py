"""A client while it has users: its connections and, for a local model, its server."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Self

import anyio
import httpx

from teamrunner.llm.connections import Connections
from teamrunner.llm.exchange import Exchange
from teamrunner.llm.pacing import Pacer, Semaphore
from teamrunner.llm.providers import Target
from teamrunner.llm.wire.base import Turn, Wire

# An exchange keeps its own time once connected.
_EXTENSIONS = {"timeout": {"connect": 10.0}}
BYTES_PER_TOKEN = 4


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
    """Sends single tries to one endpoint from one event loop, each in its turn."""

    def __init__(
        self,
        target: Target,
        connections: Connections,
        slots: Semaphore,
        pacer: Pacer,
        resources: AsyncExitStack,
    ) -> None:
        self.target = target
        self._connections = connections
        self._slots = slots
        self._pacer = pacer
        self._resources = resources
        resources.push_async_callback(connections.aclose)
        self._addresses: dict[Wire, tuple[httpx.URL, list[tuple[bytes, bytes]]]] = {}

    async def send(
        self, wire: Wire, body: bytes, exchange: Exchange, charge: Charge, *, fresh: bool = False
    ) -> Turn:
        """Return the reply to one request, or raise `Fault`. `fresh` asks for a new connection."""
        connections, estimate = self._connections, len(body) // BYTES_PER_TOKEN
        url, headers = self._addresses.get(wire) or self._address(wire)
        async with self._slots:
            await self._pacer.admit(estimate)
            request = httpx.Request(
                "POST",
                url,
                headers=[*headers, (b"content-length", b"%d" % len(body))],
                stream=_Body(body, charge),
                extensions=_EXTENSIONS,
            )
            transport, reused = await connections.take(fresh)
            try:
                turn = await exchange.run(transport, request, reused)
            finally:
                if exchange.status:
                    charge.possible = exchange.accepted
                if exchange.reusable:
                    connections.keep(transport)
                else:
                    await connections.discard(transport)
        if turn.tokens:
            self._pacer.count(turn.tokens.input + turn.tokens.output - estimate)
        return turn

    def _address(self, wire: Wire) -> tuple[httpx.URL, list[tuple[bytes, bytes]]]:
        base, key, name = self.target.url, self.target.key, self.target.provider.key_header
        assert base is not None
        url = base.copy_with(path=base.path.rstrip("/") + wire.path)
        headers = {
            "host": url.netloc.decode(),
            "user-agent": "teamrunner",
            "content-type": "application/json",
            "accept-encoding": "identity",
            **wire.headers,
        }
        if key:
            headers[name] = f"Bearer {key}" if name == "authorization" else key
        headers |= self.target.headers
        self._addresses[wire] = url, [(k.encode(), value.encode()) for k, value in headers.items()]
        return self._addresses[wire]

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._resources.aclose()
