"""`teamrunner serve`: a team as an MCP server, on stdio or HTTP."""

import os
import re
import secrets
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, field
from functools import partial
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any

import anyio
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from teamrunner.calls.executor import Resources
from teamrunner.cli.flags import Typed, budget_of
from teamrunner.cli.journal import store_at, store_errors
from teamrunner.cli.listening import LOOPBACK, has_token, listen, serve_http
from teamrunner.cli.output import Status, in_flags, one_line
from teamrunner.cli.screen import Screen
from teamrunner.cli.settings import Settings
from teamrunner.cli.signals import run_until_signal
from teamrunner.cli.summary import spending
from teamrunner.cli.team import check_can_run, runner_of, team_of
from teamrunner.core.errors import TeamConfigError, TeamRunnerError
from teamrunner.core.events import Event, Notice
from teamrunner.core.text import quote
from teamrunner.integrations.mcp_server import server_for
from teamrunner.runner.members import open_member
from teamrunner.runner.run import TeamRun

TOKEN_VARIABLE = "TEAMRUNNER_MCP_TOKEN"
_TOKEN = re.compile(r"[!-~]{16,1000}")
_MAKE_ONE = 'make one with: python -c "import secrets; print(secrets.token_urlsafe())"'
_MAX_GOAL_SHOWN = 100
# Room for the longest goal, with every character escaped.
_MAX_BODY_BYTES = 4 * 1024 * 1024
_MAX_LINE_BYTES = 32 * 1024 * 1024
_OWN_NAMES = ["127.0.0.1", "127.0.0.1:*", "localhost", "localhost:*"]


def serve(typed: Typed, listen_at: tuple[str, int] | None) -> Status:
    """Serve the flags' team at a host and port, or else on stdio."""
    # Out of the environment, where a team file could name it as a key.
    token = os.environ.pop(TOKEN_VARIABLE, None)
    address = Address.checked(*listen_at, token and token.strip()) if listen_at else None
    screen = Screen()
    # A terminal is the client's, if there is one at all, so no question may be asked in it.
    screen.is_terminal = False
    team = _ServedTeam(typed, screen)
    name = typed.get("tool_name", None if "team" in typed else "ask_team")
    tool = team.runner.as_tool(name, typed.get("description"))
    server = server_for(team.runner, team.start, tool, typed.get("max_runs"))
    serve_until_stopped(server, team.ready, tool.__name__, address, screen)
    return Status.DONE


class _ServedTeam:
    """Starts each caller's run as `teamrunner run` would, so that `resume` works on it."""

    def __init__(self, typed: Typed, screen: Screen) -> None:
        self._store, self._screen = store_at(typed.get("store")), screen
        self._spec, self._settings = team_of(Settings.of(typed), self._store, screen)
        self.runner = runner_of(self._spec, self._settings)
        self._budget = budget_of(typed, self._spec.options.get("budget"))

    @asynccontextmanager
    async def ready(self) -> AsyncIterator[None]:
        """Find the operator's mistakes before a caller does, and keep the models open."""
        spec, members = self._spec, self.runner.team.members
        with store_errors():
            await self._store.runs(limit=1)
        caps_cost = self._budget is not None and self._budget.max_cost_usd is not None
        async with spec.agent or nullcontext():
            async with Resources() as trial:
                for each in spec.members:
                    session = spec.executor_of(each)
                    await open_member(members[each.id], session, trial, caps_cost=caps_cost)
            await check_can_run(spec)
            yield

    @asynccontextmanager
    async def start(self, goal: str) -> AsyncIterator[TeamRun]:
        run_id, run, screen = secrets.token_hex(6), None, self._screen

        def warn(event: Event) -> None:
            if isinstance(event, Notice):
                screen.warn(f"run {run_id}: {event.message}")

        screen.say(f"run {run_id}: {one_line(goal, _MAX_GOAL_SHOWN)}")
        try:
            async with self.runner.stream(
                goal,
                run_id=run_id,
                budget=self._budget,
                metadata=self._settings.as_metadata(),
                on_event=warn,
            ) as run:
                yield run
        except TeamRunnerError as error:
            if run is None:
                screen.say(f"run {run_id} could not start: {in_flags(str(error))}", "red")
            raise
        finally:
            with suppress(TeamRunnerError):  # A run that failed to close has no result.
                if run:
                    result = run.result
                    why = f" ({in_flags(result.error)})" if result.error else ""
                    ending = f"{result.stop_reason}{why}; {spending(result.usage)}"
                    screen.say(f"run {run_id} ended: {ending}", "" if result.success else "red")


@dataclass(frozen=True, slots=True)
class Address:
    """Where the server listens, and the token that it asks for there."""

    host: IPv4Address | IPv6Address
    port: int
    token: str | None = field(repr=False)

    @classmethod
    def checked(cls, host: str, port: int, token: str | None) -> "Address":
        """Raise `TeamConfigError` unless it is safe to listen there."""
        try:
            address = LOOPBACK if host == "localhost" else ip_address(host.strip("[]"))
        except ValueError:
            raise TeamConfigError(
                f"--host must be an IP address of this machine, with no port, not {quote(host)}"
            ) from None
        if token is None and address != LOOPBACK:
            raise TeamConfigError(
                f"on any address but {LOOPBACK}, set {TOKEN_VARIABLE} to a token that callers "
                f"must send; {_MAKE_ONE}"
            )
        # An empty one is a mistake in a script, and must not turn the token off.
        if token is not None and not _TOKEN.fullmatch(token):
            raise TeamConfigError(
                f"{TOKEN_VARIABLE} must be 16 to 1,000 ASCII characters with no space; {_MAKE_ONE}"
            )
        return cls(address, port, token)

    def url_of(self, listener: socket.socket) -> str:
        host = f"[{self.host}]" if self.host.version == 6 else self.host
        return f"http://{host}:{listener.getsockname()[1]}/mcp"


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

    async def run(place: str, transport: Callable[[], Awaitable[None]]) -> None:
        async with ready():
            screen.say(f"serving the tool {quote(tool)} {place}")
            await transport()

    if address is None:
        run_until_signal(partial(run, "on stdin and stdout", partial(_on_stdio, server, _Stdin())))
        return
    with listen(address.host, address.port) as listener:
        place = f"at {address.url_of(listener)}{' with a token' if address.token else ''}"
        run_until_signal(partial(run, place, partial(_on_http, server, listener, address.token)))


class _Stdin(anyio.AsyncFile[str]):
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


async def _on_stdio(server: Server[Any], requests: _Stdin) -> None:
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

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if token is None or scope["type"] == "lifespan" or has_token(Headers(scope=scope), token):
            return await app(scope, receive, send)
        wanted = 'send the token, as "Authorization: Bearer TOKEN"'
        refusal = PlainTextResponse(wanted, 401, {"WWW-Authenticate": "Bearer"})
        return await refusal(scope, receive, send)

    await serve_http(guarded, listener)
