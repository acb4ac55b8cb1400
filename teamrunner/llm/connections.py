"""A client's connections to its server."""

import ssl
from collections import deque
from contextlib import AsyncExitStack
from dataclasses import dataclass
from time import monotonic

import anyio
import httpx

from teamrunner.core.errors import TeamConfigError
from teamrunner.llm.faults import OUT_OF_FILES
from teamrunner.workspace.environment import proxy_for

_IDLE_SECONDS = 30
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=_IDLE_SECONDS)


@dataclass(frozen=True, slots=True)
class Route:
    """How connections are made."""

    tls: ssl.SSLContext
    proxy: httpx.Proxy | None

    def transport(self) -> httpx.AsyncHTTPTransport:
        return httpx.AsyncHTTPTransport(verify=self.tls, proxy=self.proxy, limits=_ONE_CONNECTION)


def find_route(url: httpx.URL | None) -> Route:
    """Read the environment's proxies and certificates. Blocks, or raises `TeamConfigError`."""
    try:
        # Certificates are slow to load, and plain HTTP needs none.
        secure = url is not None and url.scheme == "https"
        tls = httpx.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    except OSError as error:
        if error.errno in OUT_OF_FILES:
            raise
        raise TeamConfigError(f"cannot read the certificates in SSL_CERT_FILE: {error}") from None
    try:
        route = Route(tls, _proxy(url) if url else None)
        # The first transport imports httpcore, which is better done here than on the event loop.
        route.transport()
    except (ValueError, httpx.InvalidURL):
        raise TeamConfigError(
            'HTTPS_PROXY, HTTP_PROXY or ALL_PROXY must be a URL like "http://proxy:3128"'
        ) from None
    except ImportError:
        raise TeamConfigError('a SOCKS proxy needs: pip install "httpx[socks]"') from None
    return route


def _proxy(url: httpx.URL) -> httpx.Proxy | None:
    address = proxy_for(url.scheme, url.host, url.netloc.decode())
    return httpx.Proxy(address) if address else None


class Connections:
    """One event loop's stack of one-connection transports, one for each request in flight.

    httpx's own pool looks at every connection for every request, and stalls at about a hundred.
    A caller's own transport serves every request, and is never closed here.
    """

    def __init__(self, source: Route | httpx.AsyncBaseTransport) -> None:
        self._source = source
        # Each with the time of its last use, the oldest first.
        self._idle: deque[tuple[float, httpx.AsyncBaseTransport]] = deque()

    async def take(self, fresh: bool) -> tuple[httpx.AsyncBaseTransport, bool]:
        """Return a transport, and whether it has been used before."""
        if not isinstance(self._source, Route):
            return self._source, False
        # httpx sees that a connection has expired only on reuse, which a burst's may never get.
        while self._idle and monotonic() - self._idle[0][0] > _IDLE_SECONDS:
            await self.discard(self._idle.popleft()[1])
        if self._idle and not fresh:
            return self._idle.pop()[1], True
        if self._idle:
            # The new one takes its place, so that there are never more connections than slots.
            await self.discard(self._idle.popleft()[1])
        return self._source.transport(), False

    def keep(self, transport: httpx.AsyncBaseTransport) -> None:
        if transport is not self._source:
            self._idle.append((monotonic(), transport))

    async def discard(self, transport: httpx.AsyncBaseTransport) -> None:
        if transport is not self._source:
            with anyio.CancelScope(shield=True):
                await transport.aclose()

    async def aclose(self) -> None:
        # The stack closes the rest even if asyncio's own cancellation interrupts one.
        async with AsyncExitStack() as stack:
            while self._idle:
                stack.push_async_callback(self._idle.pop()[1].aclose)
