"""An httpx transport over one direct connection. It is apart because httpcore is slow to import.

httpx's own transport wraps the same connection in a pool, which takes a tenth of a model call's
processor time. The client has a pool already.
"""

import ssl
from collections.abc import AsyncIterable
from typing import Self

import anyio
import httpcore
import httpx

_ERRORS = (httpcore.NetworkError, httpcore.ProtocolError, httpcore.TimeoutException)


class DirectTransport(httpx.AsyncBaseTransport):
    """Takes one request at a time, and connects again if the server has hung up since the last."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._connection: httpcore.AsyncHTTPConnection | None = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        to, connection = request.url, self._connection
        url = httpcore.URL(scheme=to.raw_scheme, host=to.raw_host, port=to.port, target=to.raw_path)
        if connection is None or not connection.is_available() or connection.has_expired():
            await self.aclose()
            connection = self._connection = httpcore.AsyncHTTPConnection(url.origin, self._tls)
        sent = httpcore.Request(
            request.method,
            url,
            headers=request.headers.raw,
            content=request.stream,
            extensions=request.extensions,
        )
        try:
            got = await connection.handle_async_request(sent)
        except _ERRORS as error:
            raise _as_httpx(error) from error
        return httpx.Response(
            got.status, headers=got.headers, stream=_Stream(got), extensions=dict(got.extensions)
        )

    async def aclose(self) -> None:
        if self._connection:
            with anyio.CancelScope(shield=True):
                await self._connection.aclose()


class _Stream(httpx.AsyncByteStream):
    def __init__(self, response: httpcore.Response) -> None:
        assert isinstance(response.stream, AsyncIterable)
        self._response = response
        self._chunks = aiter(response.stream)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            return await anext(self._chunks)
        except _ERRORS as error:
            raise _as_httpx(error) from error

    async def aclose(self) -> None:
        await self._response.aclose()


def _as_httpx(error: Exception) -> httpx.TransportError:
    """Return httpx's error of the same name, as any other transport would raise."""
    kind: type[httpx.TransportError] = getattr(httpx, type(error).__name__)
    return kind(str(error))
