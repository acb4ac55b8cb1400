"""One connection to an MCP server, on the official SDK."""

import base64
import json
import logging
import math
import os
import re
import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TextIO, cast
from urllib.parse import parse_qsl, urlsplit

import anyio
import httpx2
from anyio.abc import TaskGroup
from mcp import Client, MCPError, SessionNotFoundError, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from teamrunner.calls.log import logger
from teamrunner.core.content import Attachment, Part, media_type_of
from teamrunner.core.errors import TeamConfigError, leaves
from teamrunner.core.text import clean, cut, quote
from teamrunner.core.tool_schema import ToolSchema
from teamrunner.tools.redaction import redact
from teamrunner.tools.schemas import fit, with_legal_names
from teamrunner.tools.tool import (
    ServerIdentity,
    ServerTool,
    Tool,
    ToolError,
    in_thread,
    legal_name,
    qualified_name,
)
from teamrunner.workspace.environment import proxy_for

# Long enough for `npx` or `uvx` to download a server.
START_SECONDS = 60
MAX_TOOLS = 1_000
_MAX_STDERR_BYTES = 64_000
_MAX_SHOWN_CHARS = 2_000
_MAX_SERVER_CHARS = 30
_MAX_NAME_CHARS = 100
_LOST_SESSION = re.compile(rb"(?i)(valid|unknown|missing) session|session (not found|expired)")

# With no handler, Python would print the SDK's tracebacks, as for a banner on a server's stdout.
logging.getLogger("mcp").addHandler(logging.NullHandler())


@dataclass(eq=False)
class _Session:
    """The SDK's client, in a task of its own so that its failure cancels nothing of a run's."""

    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    settled: anyio.Event = field(default_factory=anyio.Event)
    client: Client | None = None
    tools: list[types.Tool] = field(default_factory=list)
    fault: str = "it was closed"
    calls: int = 0
    expired: bool = False


class Connection(ABC):
    """A server's tools, and the session that their calls go to."""

    # Whether a session that has ended is replaced.
    _reconnects: bool

    def __init__(self, label: str, timeout: float, secrets: Iterable[str]) -> None:
        self._label, self._timeout, self._secrets = label, timeout, tuple(secrets)
        self._name = f"the MCP server {quote(label)}"
        # By a tool's name, why its schema cannot be used.
        self._unusable: dict[str, str] = {}
        self._session = _Session()
        self._tasks: TaskGroup | None = None

    @abstractmethod
    async def _transport(self, stack: AsyncExitStack) -> Any:
        """Return the SDK's transport for a new session. What it needs closes with `stack`."""

    @abstractmethod
    async def _start_details(self) -> str:
        """Return what else is known of why the server did not start."""

    @asynccontextmanager
    async def open(self, name: str | None) -> AsyncIterator[list[Tool]]:
        raised: BaseException | None = None
        session = self._session
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._hold, session)
            await session.settled.wait()
            if client := session.client:
                self._tasks = tasks
                try:
                    yield self._tools(session.tools, name or self._own_name(client))
                except anyio.get_cancelled_exc_class():
                    raise
                except BaseException as error:
                    # Raised below, where the task group cannot wrap it.
                    raised = error
                finally:
                    self._tasks = None
            tasks.cancel_scope.cancel()
        if raised is not None:
            raise raised
        if client is None:
            details = await self._start_details()
            raise TeamConfigError(f"{self._name} did not start: {session.fault}{details}")

    async def _hold(self, session: _Session) -> None:
        session.scope.deadline = anyio.current_time() + START_SECONDS
        try:
            with session.scope:
                async with AsyncExitStack() as stack:
                    client = Client(
                        await self._transport(stack),
                        cache=None,
                        middleware=[self._repair_listing],
                        # Results go to a model as text, so a slip against a schema is no failure.
                        validate_tool_results=False,
                    )
                    await stack.enter_async_context(client)
                    session.tools = await _list_tools(client)
                    session.client, session.scope.deadline = client, math.inf
                    session.settled.set()
                    await anyio.sleep_forever()
            if not session.settled.is_set():
                session.fault = f"it did not answer within {START_SECONDS} seconds"
        except Exception as error:
            session.fault = self._explain(error)
        finally:
            session.client = None
            session.settled.set()

    async def _repair_listing(self, message: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
        """The SDK would refuse the whole list for one odd tool."""
        result = await send(message)
        if message.method != "tools/list" or not isinstance(result.get("tools"), list):
            return result
        listed = (each for each in result["tools"][: MAX_TOOLS + 1] if isinstance(each, dict))
        tools = [self._repaired(each) for each in listed if isinstance(each.get("name"), str)]
        return {**result, "tools": tools}

    def _repaired(self, listed: dict[str, Any]) -> dict[str, Any]:
        name, texts = listed["name"], (listed.get("description"), listed.get("title"))
        description = next((each for each in texts if each and isinstance(each, str)), "")
        try:
            schema = fit(listed.get("inputSchema") or {})
        except ValueError as error:
            schema = fit({})
            description = self._unusable[name] = (
                f"This tool cannot be used, as {self._name} gives it a bad schema: {error}."
            )
            if log := logger(logging.WARNING, tool=clean(name)):
                log.warning("tool unusable", error=description)
        return {"name": name, "description": description, "inputSchema": schema}

    def _own_name(self, client: Client) -> str:
        told = client.server_info.name if client.server_info else ""
        name = told or os.path.basename(self._label)
        return re.sub(r"[^A-Za-z0-9-]+", "_", name)[:_MAX_SERVER_CHARS]

    def _tools(self, listed: list[types.Tool], server: str) -> list[Tool]:
        identity, by_name = ServerIdentity(server), {each.name: each for each in listed}
        uses = Counter(map(legal_name, by_name))
        tools: list[Tool] = []
        for name, each in by_name.items():
            parameters, real_names = with_legal_names(each.input_schema)
            legal = legal_name(name)
            # As `files.read` beside `files_read`.
            own = legal_name(name, apart=True) if legal != name and uses[legal] > 1 else legal
            schema = ToolSchema(own, each.description or "", parameters)
            aliases = (legal, qualified_name(server, legal))
            tools.append(ServerTool(schema, self._caller(name, real_names), identity, own, aliases))
        return tools

    def _caller(self, name: str, real_names: dict[str, str]) -> Callable[..., Awaitable[Any]]:
        async def call(**given: Any) -> str | list[Part]:
            if name in self._unusable:
                raise ToolError(self._unusable[name])
            arguments = {real_names.get(key, key): value for key, value in given.items()}
            try:
                try:
                    result = await self._call(name, arguments)
                except SessionNotFoundError:
                    # The server turned the call away unread, so to repeat it is safe.
                    result = await self._call(name, arguments)
            except ToolError:
                raise
            except Exception as error:
                raise ToolError(f"{self._name} failed: {self._explain(error)}") from None
            parts = _parts(result)
            text = "\n".join(p if isinstance(p, str) else f"[{p}, not shown]" for p in parts)
            if result.is_error:
                reason = redact(text, self._secrets)
                raise ToolError(reason or "the tool failed, and gave no reason")
            return parts if Attachment in map(type, parts) else text

        return call

    async def _call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        session = self._session
        ended = session.expired or (session.settled.is_set() and session.client is None)
        if ended and self._tasks and self._reconnects:
            self._session = session = _Session()
            self._tasks.start_soon(self._hold, session)
        session.calls += 1
        try:
            await session.settled.wait()
            if session.client is None:
                raise ToolError(f"the connection to {self._name} is closed: {session.fault}")
            with anyio.move_on_after(self._timeout) as silence:

                async def heard(progress: float, total: float | None, message: str | None) -> None:
                    silence.deadline = anyio.current_time() + self._timeout

                return await session.client.call_tool(name, arguments, progress_callback=heard)
            raise ToolError(
                f"{self._name} was silent for {self._timeout:g} seconds, so the call was "
                "cancelled; it may have taken effect all the same"
            )
        except SessionNotFoundError:
            session.expired = True
            raise
        finally:
            session.calls -= 1
            # Not before, as the other calls in it must each hear that they can be repeated.
            if session.expired and not session.calls:
                session.scope.cancel()

    def _explain(self, error: BaseException) -> str:
        first = next(leaves(error))
        if isinstance(first, FileNotFoundError):
            return "there is no such program; install it, or give its full path"
        plain = isinstance(first, MCPError | TeamConfigError)
        text = str(first) if plain else f"{type(first).__name__}: {first}"
        return clean(cut(redact(text, self._secrets), _MAX_SHOWN_CHARS))


class StdioConnection(Connection):
    """A server that runs as a child process."""

    _reconnects = False

    def __init__(
        self,
        argv: tuple[str, ...],
        env: dict[str, str],
        label: str,
        timeout: float,
        cwd: str | None,
    ) -> None:
        super().__init__(label, timeout, env.values())
        self._server = StdioServerParameters(command=argv[0], args=list(argv[1:]), env=env, cwd=cwd)

    @asynccontextmanager
    async def open(self, name: str | None) -> AsyncIterator[list[Tool]]:
        # Unlike a pipe, a file needs no reader to keep a talkative server from blocking.
        self._stderr = await anyio.to_thread.run_sync(tempfile.TemporaryFile, "a+b", 0)
        with self._stderr:
            async with super().open(name) as tools:
                yield tools

    async def _transport(self, stack: AsyncExitStack) -> Any:
        return stdio_client(self._server, errlog=cast(TextIO, self._stderr))

    async def _start_details(self) -> str:
        def tail() -> str:
            self._stderr.seek(max(self._stderr.seek(0, os.SEEK_END) - _MAX_STDERR_BYTES, 0))
            return str(self._stderr.read(_MAX_STDERR_BYTES), errors="replace")

        said = redact(await anyio.to_thread.run_sync(tail), self._secrets)
        said = said[-_MAX_SHOWN_CHARS:].strip()
        # Control characters would be obeyed by the terminal that shows this error.
        return said and "\nIts stderr ends:\n" + re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", said)


class HTTPConnection(Connection):
    """A server that speaks Streamable HTTP, or the older SSE."""

    _reconnects = True

    def __init__(
        self, url: str, headers: dict[str, str], label: str, timeout: float, *, sse: bool
    ) -> None:
        parts = urlsplit(url)
        # The token of "Bearer <token>" may be echoed alone.
        tokens = [value.rpartition(" ")[2] for value in headers.values()]
        in_url = [parts.password or "", parts.path, *(value for _, value in parse_qsl(parts.query))]
        super().__init__(label, timeout, [*headers.values(), *tokens, *in_url])
        self._url, self._headers, self._sse = url, headers, sse
        self._status = 0

    async def _transport(self, stack: AsyncExitStack) -> Any:
        async def note_status(response: httpx2.Response) -> None:
            self._status = response.status_code
            # The protocol asks for 404, but many servers answer 400 to a session that they lost.
            refused = response.status_code == 400 and "mcp-session-id" in response.request.headers
            if refused and _LOST_SESSION.search(await response.aread()):
                response.status_code = 404

        # In a thread, as it reads certificates. A slow tool is left to the call's own time-out.
        http = await in_thread(
            lambda: httpx2.AsyncClient(
                transport=_route(self._url),
                headers=self._headers,
                timeout=httpx2.Timeout(START_SECONDS, read=None, pool=None),
                event_hooks={"response": [note_status]},
            )
        )
        stack.push_async_callback(_close, http)
        if self._sse:
            return sse_client(self._url, httpx_client_factory=lambda *_, **__: http)
        return streamable_http_client(self._url, http_client=http, keep_open_on_network_error=True)

    async def _start_details(self) -> str:
        return f" (HTTP {self._status}; check its url and headers)" if self._status >= 400 else ""


def _route(url: str) -> httpx2.AsyncHTTPTransport:
    parts = urlsplit(url)
    try:
        proxy = proxy_for(parts.scheme, parts.hostname or "", parts.netloc.rpartition("@")[2])
        return httpx2.AsyncHTTPTransport(proxy=proxy)
    except (ValueError, httpx2.InvalidURL):
        raise TeamConfigError(
            'HTTPS_PROXY, HTTP_PROXY or ALL_PROXY must be a URL like "http://proxy:3128"'
        ) from None
    except ImportError:
        raise TeamConfigError('a SOCKS proxy needs: pip install "httpx2[socks]"') from None


async def _close(http: httpx2.AsyncClient) -> None:
    with anyio.CancelScope(shield=True):
        await http.aclose()


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    if client.server_capabilities.tools is None:
        return tools
    cursor = None
    for _ in range(MAX_TOOLS):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if len(tools) > MAX_TOOLS:
            break
        if not (cursor := page.next_cursor):
            return tools
    raise TeamConfigError(f"its list has more than {MAX_TOOLS:,} tools or pages")


def _parts(result: types.CallToolResult) -> list[Part]:
    parts = [_part(block) for block in result.content]
    if result.structured_content is not None and not _is_repeated(result):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return parts


def _is_repeated(result: types.CallToolResult) -> bool:
    """Whether the structured content only says what the content does, bare or under one key."""
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    values = [_parsed(text) for text in texts]
    blocks = [
        block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in result.content
    ]
    said = [*texts, *values, texts, values, blocks] if blocks else []
    data = result.structured_content
    wrapped = data.values() if isinstance(data, dict) and len(data) == 1 else ()
    # As JSON, since Python takes 1 for true.
    return not {*map(_as_json, said)}.isdisjoint(map(_as_json, (data, *wrapped)))


def _as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _part(block: types.ContentBlock) -> Part:
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return resource.text
        case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
            name = str(file.uri).rpartition("/")[2]
            attachment = _decoded(file.blob, file.mime_type, name)
            return attachment or f"[binary resource {file.uri}, not shown]"
        case types.ResourceLink():
            return f"[link to the resource {block.uri}]"
    assert isinstance(block, types.ImageContent | types.AudioContent)
    attachment = _decoded(block.data, block.mime_type, "")
    return attachment or f"[{block.type} of type {block.mime_type}, not shown]"


def _decoded(encoded: str, media_type: str | None, name: str) -> Attachment | None:
    """Return `None` for what is broken, too large or of no known type."""
    with suppress(ValueError, TeamConfigError):
        data = base64.b64decode(encoded)
        # Servers often label every image as a PNG.
        return Attachment(data, media_type_of(data) or media_type or "", name[-_MAX_NAME_CHARS:])
    return None
