"""Carrying an MCP server over stdio or HTTP until it is stopped."""

import logging
import os
import secrets
import socket
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import partial
from typing import Any

import anyio
import uvicorn
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from teamrunner.cli.drive import wait_for
from teamrunner.cli.screen import Screen
from teamrunner.cli.serving.address import Address
from teamrunner.core.errors import TeamConfigError, TeamRunnerError
from teamrunner.core.text import quote

# Room for the longest goal, with every character escaped.
_MAX_BODY_BYTES = 4 * 1024 * 1024
_MAX_LINE_BYTES = 32 * 1024 * 1024
_OWN_NAMES = ["127.0.0.1", "127.0.0.1:*", "localhost", "localhost:*"]
_SECONDS_TO_CLOSE = 5


def serve_until_stopped(
    server: Server[Any],
    ready: Callable[[], AbstractAsyncContextManager[None]],
    tool: str,
    address: Address | None,
    screen: Screen,
) -> None:
    """Serve inside `ready` until stdin ends, or raise `KeyboardInterrupt` after a signal.

    Either way, every run is stopped and journaled first.
    """

    async def serve(place: str, carry: Callable[[], Awaitable[None]]) -> None:
        async with ready():
            screen.say(f"serving the tool {quote(tool)} {place}")
            await carry()

    if address is None:
        wait_for(partial(serve, "on stdin and stdout", partial(_on_stdio, server, _Requests())))
        return
    with address.listen() as listener:
        place = f"at {address.url_of(listener)}{' with a token' if address.token else ''}"
        wait_for(partial(serve, place, partial(_on_http, server, listener, address.token)))


class _Requests(anyio.AsyncFile[str]):
    """Stdin, read so that a signal need not wait for the next line, and no line fills memory."""

    def __init__(self) -> None:
        if sys.stdin is None or sys.stdout is None:
            raise TeamConfigError("stdin or stdout is closed; to serve without them, add --http")
        self.overflowed = False
        # Never closed, since a thread may be waiting in it as the process ends.
        self._pipe = os.fdopen(os.dup(sys.stdin.fileno()), "rb", closefd=False)
        # No child process may take the client's messages.
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), sys.stdin.fileno())

    async def readline(self) -> str:
        line = await anyio.to_thread.run_sync(
            self._pipe.readline, _MAX_LINE_BYTES + 1, abandon_on_cancel=True
        )
        # Half a message cannot be answered, and its sender would wait for ever: so hang up.
        self.overflowed = len(line) > _MAX_LINE_BYTES
        return "" if self.overflowed else line.decode(errors="replace")


async def _on_stdio(server: Server[Any], requests: _Requests) -> None:
    try:
        async with stdio_server(requests) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
    except* BrokenPipeError:
        pass  # The client has gone, as when stdin ends.
    if requests.overflowed:
        raise TeamRunnerError(
            f"a message on stdin has over {_MAX_LINE_BYTES:,} bytes; shorten it, and start again"
        )


async def _on_http(server: Server[Any], listener: socket.socket, token: str | None) -> None:
    # A web page's request has an Origin, and after DNS rebinding a foreign Host. No page has the
    # token, so with one the server may go by any name, such as a proxy's.
    security = TransportSecuritySettings(
        allowed_hosts=_OWN_NAMES, validate_host=token is None, allowed_origins=[]
    )
    app = server.streamable_http_app(
        transport_security=security, max_request_body_size=_MAX_BODY_BYTES
    )
    door = _Door(app, token)
    config = uvicorn.Config(
        door,
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=_SECONDS_TO_CLOSE,
    )
    web = _WebServer(config)

    async def stop_when_cancelled() -> None:
        try:
            await anyio.sleep_forever()
        finally:
            web.should_exit = True
            door.close()

    async with anyio.create_task_group() as group:
        group.start_soon(stop_when_cancelled)
        with anyio.CancelScope(shield=True):
            await web.serve([listener])
            await door.emptied()
        group.cancel_scope.cancel()
    # The shield has hidden a signal's cancellation so far.
    await anyio.lowlevel.checkpoint()


class _WebServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave them to the command. At a second one, uvicorn would not wait for the journal."""
        yield


class _Door:
    """Lets in requests that have the token, and cancels those inside when it is closed."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token
        self._inside: dict[anyio.CancelScope, anyio.Event] = {}
        self._closed = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif not self._admits(Headers(scope=scope)):
            wanted = 'send the token, as "Authorization: Bearer TOKEN"'
            await PlainTextResponse(wanted, 401, {"WWW-Authenticate": "Bearer"})(
                scope, receive, send
            )
        elif self._closed:
            await PlainTextResponse("the server is stopping", 503)(scope, receive, send)
        else:
            with anyio.CancelScope() as request:
                self._inside[request] = anyio.Event()
                try:
                    await self._app(scope, receive, send)
                finally:
                    self._inside.pop(request).set()

    def close(self) -> None:
        self._closed = True
        # Both would complain of each response that is cut short.
        logging.getLogger("mcp").setLevel(logging.ERROR)
        logging.getLogger("uvicorn.error").disabled = True
        for request in self._inside:
            request.cancel()

    async def emptied(self) -> None:
        """Wait for the runs' journals and worktrees, which may take longer than uvicorn allows."""
        for left in list(self._inside.values()):
            await left.wait()

    def _admits(self, headers: Headers) -> bool:
        if self._token is None:
            return True
        scheme, _, sent = headers.get("authorization", "").partition(" ")
        right = secrets.compare_digest(sent.strip().encode(), self._token.encode())
        return right and scheme.lower() == "bearer"
