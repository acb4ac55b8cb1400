"""One try: a request goes out, and its reply is read within limits of time and size."""

import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from time import monotonic

import anyio
import httpx

from teamrunner.core.errors import describe, leaves
from teamrunner.core.limits import MAX_REPLY_CHARS
from teamrunner.llm.faults import OUT_OF_FILES, Fault, Kind, refusal
from teamrunner.llm.sse import EventSplitter, check_size, decode
from teamrunner.llm.wire.base import MALFORMED, Reader, Turn

MAX_ERROR_BYTES = 65_536
MAX_STREAM_BYTES = 256_000_000
# However steadily a reply trickles in, a try lasts at most this many time-outs.
MAX_TIMEOUTS_A_TRY = 12

_LINGER_SECONDS = 1
# A connection that fails later than this was alive, and the server may have done the work.
_STALE_SECONDS = 1
_ERROR_BODY_SECONDS = 10
_MAX_BUFFERED_CHUNKS = 20_000
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
# httpx lets some errors of the socket and of TLS through as they are.
_NETWORK_ERRORS = (httpx.HTTPError, OSError, anyio.BrokenResourceError, anyio.EndOfStream)


class Exchange:
    """One request and its reply.

    Attributes:
        status: The response's, or 0 if none came.
        accepted: Whether the model began to work, so that the provider may bill for it.
        reusable: Whether the connection is fit for another request.
    """

    def __init__(self, reader: Reader, on_text: Callable[[str], None] | None, timeout: float):
        self.accepted = self.reusable = False
        self.status = 0
        self._reader = reader
        self._on_text = on_text
        self._timeout = timeout
        self._splitter = EventSplitter()
        # A body that is not a stream of events.
        self._body = bytearray()
        self._interruption = ""

    async def run(
        self, transport: httpx.AsyncBaseTransport, request: httpx.Request, reused: bool
    ) -> Turn:
        """Return the reply, or raise `Fault`."""
        try:
            return await self._run(transport, request, reused)
        except Fault as fault:
            # Gateways send their 200 early, and then the provider's refusal inside the stream.
            if fault.words and not self._reader.size:
                self.accepted = False
            raise

    async def _run(
        self, transport: httpx.AsyncBaseTransport, request: httpx.Request, reused: bool
    ) -> Turn:
        with anyio.CancelScope(deadline=anyio.current_time() + self._timeout) as scope:
            response = await _respond(transport, request, reused)
            self.status, self.accepted = response.status_code, response.status_code < 300
            await self._read(response, scope)
        if scope.cancelled_caught:
            self._interruption = f"the reply stalled (timeout={self._timeout:g} seconds)"
        if self.status >= 300:
            raise refusal(self._error_body(response), self.status, response.headers)
        if self._body and not self._interruption:
            self._take_whole(response)
        return self._turn()

    async def _read(self, response: httpx.Response, scope: anyio.CancelScope) -> None:
        assert isinstance(response.stream, httpx.AsyncByteStream)
        chunks = aiter(response.stream)
        try:
            if self.status < 300:
                await self._read_reply(response, chunks, scope)
            else:
                await self._read_error(chunks, scope)
        except BaseException:
            await _abandon(response, chunks)
            raise
        if self._interruption:
            await _abandon(response, chunks)
        else:
            await response.aclose()
            self.reusable = True

    async def _read_reply(
        self, response: httpx.Response, chunks: AsyncIterator[bytes], scope: anyio.CancelScope
    ) -> None:
        reader, timeout = self._reader, self._timeout
        last_deadline = scope.deadline + timeout * (MAX_TIMEOUTS_A_TRY - 1)
        received, size, moved_at, events = 0, 0, monotonic(), True
        while (chunk := await self._next(chunks)) is not None:
            if not received:
                events = _is_event_stream(response, chunk)
            if (received := received + len(chunk)) > MAX_STREAM_BYTES:
                raise Fault(Kind.FINAL, f"the stream is over {MAX_STREAM_BYTES:,} bytes")
            if reader.done:
                continue
            self._feed(chunk, events)
            if reader.done:
                # Reading on to the end of the body lets the connection be used again.
                scope.deadline = anyio.current_time() + _LINGER_SECONDS
            elif reader.size > size and monotonic() - moved_at > timeout / 100:
                # Keep-alives add nothing to the reply, so they buy no time.
                size, moved_at = reader.size, monotonic()
                scope.deadline = min(anyio.current_time() + timeout, last_deadline)

    async def _read_error(self, chunks: AsyncIterator[bytes], scope: anyio.CancelScope) -> None:
        scope.deadline = min(scope.deadline, anyio.current_time() + _ERROR_BODY_SECONDS)
        while (chunk := await self._next(chunks)) is not None:
            self._body += chunk
            if len(self._body) >= MAX_ERROR_BYTES:
                self._interruption = "the error is too long"
                return

    async def _next(self, chunks: AsyncIterator[bytes]) -> bytes | None:
        try:
            return await anext(chunks, None)
        except _NETWORK_ERRORS as error:
            self._interruption = f"the reply was cut off ({_explain(error)})"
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
        if not self._reader.done and not self._interruption:
            # The last event may lack its blank line.
            self._feed(b"\n\n", events=True)
        try:
            turn = self._reader.turn()
        except MALFORMED as error:
            raise _malformed(error) from None
        if turn is None:
            raise Fault(Kind.PASSING, self._interruption or "the reply was cut off before its end")
        return turn

    def _error_body(self, response: httpx.Response) -> object:
        if self.status < 400:
            return "a redirect, which is not followed; give the final address as base_url"
        body = bytes(self._body[:MAX_ERROR_BYTES])
        try:
            return decode(body)
        except ValueError:
            return body.decode(errors="replace") or response.reason_phrase


async def _respond(
    transport: httpx.AsyncBaseTransport, request: httpx.Request, reused: bool
) -> httpx.Response:
    began = monotonic()
    try:
        return await transport.handle_async_request(request)
    except _NETWORK_ERRORS as error:
        if lack := _lack_of_files(error):
            raise Fault(Kind.NO_FILES, describe(lack)) from None
        if isinstance(error, _NOT_SENT):
            raise Fault(Kind.UNREACHABLE, _explain(error)) from None
        kind = Kind.STALE if reused and monotonic() - began < _STALE_SECONDS else Kind.PASSING
        raise Fault(kind, f"no response came ({_explain(error)})") from None


def _lack_of_files(error: BaseException) -> OSError | None:
    """Find the process's own limit behind an error that blames the network."""
    for leaf in leaves(error):
        if isinstance(leaf, OSError) and leaf.errno in OUT_OF_FILES:
            return leaf
        if isinstance(leaf, socket.gaierror):
            # A resolver that can open nothing says only that the name is unknown.
            try:
                os.close(os.open(os.devnull, os.O_RDONLY))
            except OSError as lack:
                return lack if lack.errno in OUT_OF_FILES else None
        if (cause := leaf.__cause__ or leaf.__context__) and (found := _lack_of_files(cause)):
            return found
    return None


def _explain(error: BaseException) -> str:
    """httpx's errors often have no text of their own, and their cause has."""
    while not str(error) and (cause := error.__cause__ or error.__context__):
        if not isinstance(cause, Exception):
            break
        error = cause
    return describe(error)


def _is_event_stream(response: httpx.Response, first_chunk: bytes) -> bool:
    if first_chunk.startswith((b"data:", b"event:")):
        return True
    kind = response.headers.get("content-type", "")
    return "json" not in kind and "html" not in kind


def _malformed(error: Exception) -> Fault:
    return Fault(Kind.PASSING, f"the reply is malformed ({describe(error)})")


async def _abandon(response: httpx.Response, chunks: AsyncIterator[bytes]) -> None:
    # A cancelled read ends all of httpx's nested generators. Closing one leaves the rest open.
    with anyio.CancelScope() as scope, suppress(StopAsyncIteration, *_NETWORK_ERRORS):
        scope.cancel()
        for _ in range(_MAX_BUFFERED_CHUNKS):
            await anext(chunks)
    with anyio.CancelScope(shield=True):
        await response.aclose()
