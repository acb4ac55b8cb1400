"""Listening on a socket, for the commands that are servers, until they are cancelled."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import IPv4Address, IPv6Address

import anyio
import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from teamrunner.core.errors import TeamConfigError

LOOPBACK = IPv4Address("127.0.0.1")
_SECONDS_TO_CLOSE = 5


def listen(host: IPv4Address | IPv6Address, port: int) -> socket.socket:
    family = socket.AF_INET6 if host.version == 6 else socket.AF_INET
    try:
        return socket.create_server((str(host), port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        flags = "--port" if host == LOOPBACK else "--host or --port"
        raise TeamConfigError(
            f"cannot listen on {host}, port {port} ({reason}); choose another {flags}"
        ) from None


def has_token(headers: Headers, token: str) -> bool:
    scheme, _, sent = headers.get("authorization", "").partition(" ")
    right = secrets.compare_digest(sent.strip().encode(), token.encode())
    return right and scheme.lower() == "bearer"


async def serve_http(app: ASGIApp, listener: socket.socket) -> None:
    requests = _OpenRequests(app)
    config = uvicorn.Config(
        requests,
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
            requests.close()

    async with anyio.create_task_group() as group:
        group.start_soon(stop_when_cancelled)
        with anyio.CancelScope(shield=True):
            await web.serve([listener])
            await requests.drained()
        group.cancel_scope.cancel()
    # The shield has hidden a signal's cancellation so far.
    await anyio.lowlevel.checkpoint()


class _WebServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave them to the command. At a second one, uvicorn would not wait for the journal."""
        yield


class _OpenRequests:
    """ASGI middleware that cancels open requests when it is closed."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._open: dict[anyio.CancelScope, anyio.Event] = {}
        self._closed = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif self._closed:
            await PlainTextResponse("the server is stopping", 503)(scope, receive, send)
        else:
            with anyio.CancelScope() as request:
                self._open[request] = anyio.Event()
                try:
                    await self._app(scope, receive, send)
                finally:
                    self._open.pop(request).set()

    def close(self) -> None:
        self._closed = True
        # Both would complain of each response that is interrupted.
        logging.getLogger("mcp").setLevel(logging.ERROR)
        logging.getLogger("uvicorn.error").disabled = True
        for request in self._open:
            request.cancel()

    async def drained(self) -> None:
        """Wait for the runs' journals and worktrees, which may take longer than uvicorn allows."""
        for left in list(self._open.values()):
            await left.wait()
