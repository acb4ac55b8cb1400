"""One try: a request goes out, and its reply is read within limits of time and size."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from time import monotonic

import anyio
import httpx

from teamrunner.core.errors import describe
from teamrunner.core.limits import MAX_REPLY_CHARS
from teamrunner.llm.faults import Fault, Kind, refusal
from teamrunner.llm.sse import EventSplitter, check_size, decode
from teamrunner.llm.wire.base import MALFORMED, Reader, Turn

MAX_ERROR_BYTES = 65_536
MAX_STREAM_BYTES = 256_000_000
# However steadily a reply trickles in, a try lasts at most this many time-outs.
MAX_TIMEOUTS_A_TRY = 12

_LINGER_SECONDS = 1
_ERROR_BODY_SECONDS = 10
_MAX_BUFFERED_CHUNKS = 20_000
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
# httpx lets some errors of the socket and of TLS through as they are.
_NETWORK_ERRORS = (httpx.HTTPError, OSError, anyio.BrokenResourceError, anyio.EndOfStream)


class Exchange:
    """After `run`, `reusable` says whether the connection is fit for another request."""

    def __init__(self, reader: Reader, on_text: Callable[[str], None] | None, timeout: float):
        self.reusable = False
        self.status = 0
        self._reader = reader
        self._on_text = on_text
        self._timeout = timeout
        self._splitter = EventSplitter()
        self._body = bytearray()

    async def run(
        self, transport: httpx.AsyncBaseTransport, request: httpx.Request, reused: bool
    ) -> Turn:
        """Return the reply, or raise `Fault`."""
        try:
            response = await self._fetch(transport, request, reused)
            if not 200 <= self.status < 300:
                raise refusal(self._error_body(response), self.status, response.headers)
            if self._body:
                self._take_whole(response)
            return self._turn()
        except Fault as fault:
            unsent = fault.kind in (Kind.UNREACHABLE, Kind.STALE)
            fault.billed = not unsent and self.status < 300
            raise

    async def _fetch(
        self, transport: httpx.AsyncBaseTransport, request: httpx.Request, reused: bool
    ) -> httpx.Response:
        response = None
        with anyio.move_on_after(self._timeout) as scope:
            try:
                response = await transport.handle_async_request(request)
            except _NETWORK_ERRORS as error:
                kind = Kind.STALE if reused else Kind.PASSING
                if isinstance(error, _NOT_SENT):
                    kind = Kind.UNREACHABLE
                raise Fault(kind, f"no response came ({describe(error)})") from None
            self.status = response.status_code
            await self._read(response, scope)
        if response is None or (scope.cancelled_caught and self.status < 300):
            if not self._reader.done:
                raise Fault(Kind.PASSING, f"the reply stalled (timeout={self._timeout:g} seconds)")
        assert response is not None
        return response

    async def _read(self, response: httpx.Response, scope: anyio.CancelScope) -> None:
        assert isinstance(response.stream, httpx.AsyncByteStream)
        chunks, reader = aiter(response.stream), self._reader
        failed = self.status >= 300
        if failed:
            scope.deadline = min(scope.deadline, anyio.current_time() + _ERROR_BODY_SECONDS)
        last_deadline = scope.deadline + self._timeout * (MAX_TIMEOUTS_A_TRY - 1)
        received, size, moved_at, events, ended = 0, 0, monotonic(), None, False
        try:
            while (chunk := await self._next(chunks)) is not None:
                received += len(chunk)
                if failed:
                    self._body += chunk
                    if received >= MAX_ERROR_BYTES:
                        return
                elif received > MAX_STREAM_BYTES:
                    raise Fault(Kind.FINAL, f"the stream is over {MAX_STREAM_BYTES:,} bytes")
                elif not reader.done:
                    if events is None:
                        events = _is_event_stream(response, chunk)
                    self._feed(chunk, events)
                    if reader.done:
                        # Reading on to the end of the body lets the connection be used again.
                        scope.deadline = anyio.current_time() + _LINGER_SECONDS
                    elif reader.size > size and monotonic() - moved_at > self._timeout / 100:
                        # Keep-alives add nothing to the reply, so they buy no time.
                        size, moved_at = reader.size, monotonic()
                        scope.deadline = min(anyio.current_time() + self._timeout, last_deadline)
            ended = True
        finally:
            if not ended:
                await _unwind(chunks)
            if not self.reusable:
                with anyio.CancelScope(shield=True):
                    await response.aclose()
        await response.aclose()

    async def _next(self, chunks: AsyncIterator[bytes]) -> bytes | None:
        try:
            return await anext(chunks)
        except StopAsyncIteration:
            self.reusable = True
        except _NETWORK_ERRORS as error:
            if self.status < 300 and not self._reader.done:
                raise Fault(Kind.PASSING, f"the reply was cut off ({describe(error)})") from None
        return None

    def _feed(self, chunk: bytes, events: bool) -> None:
        if events:
            for data in self._splitter.feed(chunk):
                self._take(data)
        else:
            self._body += chunk
            check_size(len(self._body))

    def _take(self, data: bytes) -> None:
        reader = self._reader
        if reader.done or data == b"[DONE]":
            reader.done = True
            return
        try:
            event = decode(data)
            if isinstance(event, list) or event.get("error") or event.get("type") == "error":
                raise refusal(event)
            text = reader.take(event)
        except MALFORMED as error:
            raise _malformed(error) from None
        if reader.size > MAX_REPLY_CHARS:
            raise Fault(Kind.FINAL, f"the reply is over {MAX_REPLY_CHARS:,} characters")
        if text and self._on_text:
            self._on_text(text)

    def _take_whole(self, response: httpx.Response) -> None:
        if not self._body.lstrip().startswith((b"{", b"[")):
            kind = response.headers.get("content-type", "something else")
            raise Fault(Kind.MODEL, f"the server sent {kind}, not a model's reply")
        self._take(bytes(self._body))

    def _turn(self) -> Turn:
        # The last event may lack its blank line.
        for data in () if self._reader.done else self._splitter.feed(b"\n\n"):
            self._take(data)
        try:
            turn = self._reader.turn()
        except MALFORMED as error:
            raise _malformed(error) from None
        if turn is None:
            raise Fault(Kind.PASSING, "the reply was cut off before its end")
        return turn

    def _error_body(self, response: httpx.Response) -> object:
        if self.status < 400:
            return "a redirect, which is not followed; give the final address as base_url"
        body = bytes(self._body[:MAX_ERROR_BYTES])
        try:
            return decode(body)
        except ValueError:
            return body.decode(errors="replace") or response.reason_phrase


def _is_event_stream(response: httpx.Response, first_chunk: bytes) -> bool:
    if first_chunk.startswith((b"data:", b"event:")):
        return True
    kind = response.headers.get("content-type", "")
    return "json" not in kind and "html" not in kind


def _malformed(error: Exception) -> Fault:
    return Fault(Kind.PASSING, f"the reply is malformed ({describe(error)})")


async def _unwind(chunks: AsyncIterator[bytes]) -> None:
    """End httpx's nested generators with a cancelled read: closing one leaves the rest open."""
    with anyio.CancelScope() as scope, suppress(StopAsyncIteration, *_NETWORK_ERRORS):
        scope.cancel()
        for _ in range(_MAX_BUFFERED_CHUNKS):
            await anext(chunks)
