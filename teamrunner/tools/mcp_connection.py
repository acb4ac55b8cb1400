"""One connection to an MCP server, on the official SDK."""

import hashlib
import json
import logging
import os
import re
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import IO, Any, TextIO, cast
from urllib.parse import parse_qsl, urlsplit

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client

from teamrunner.core.errors import TeamConfigError, leaves
from teamrunner.core.text import clean, cut, quote
from teamrunner.tools.mcp import Command, Endpoint
from teamrunner.tools.redaction import redact
from teamrunner.tools.tool import MAX_NAME_CHARS, Tool, ToolError, in_thread

# Long enough for `npx` or `uvx` to download a server.
START_SECONDS = 60
MAX_TOOLS = 1_000
_MAX_STDERR_BYTES = 64_000
_MAX_SHOWN_CHARS = 2_000

# With no handler, Python would print the SDK's tracebacks, as for a banner on a server's stdout.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class Connection:
    """The SDK's client, in a task of its own so that its failure cancels nothing of a run's."""

    def __init__(self, target: Command | Endpoint, label: str) -> None:
        self._target = target
        self._name = f"the MCP server {quote(label)}"
        self._client: Client | None = None
        self._tools: list[Tool] | None = None
        self._fault = f"it did not answer within {START_SECONDS} seconds"
        self._http_status: int | None = None
        self._settled = anyio.Event()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[list[Tool]]:
        stderr = await anyio.to_thread.run_sync(_stderr_file)
        raised: BaseException | None = None
        with stderr:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._hold, stderr)
                with anyio.move_on_after(START_SECONDS):
                    await self._settled.wait()
                if (tools := self._tools) is not None:
                    try:
                        yield tools
                    except anyio.get_cancelled_exc_class():
                        raise
                    except BaseException as error:
                        # Raised below, where the task group cannot wrap it.
                        raised = error
                tasks.cancel_scope.cancel()
            if raised is not None:
                raise raised
            if tools is None:
                raise TeamConfigError(await self._start_failure(stderr))

    async def _hold(self, stderr: IO[bytes]) -> None:
        try:
            async with AsyncExitStack() as stack:
                transport = await self._transport(stack, stderr)
                # Results go to a model as text, so a slip against an output schema is no failure.
                client = Client(transport, cache=None, validate_tool_results=False)
                self._client = await stack.enter_async_context(client)
                self._tools = [self._tool(each) for each in await _list_tools(client)]
                self._settled.set()
                await anyio.sleep_forever()
        except Exception as error:
            self._fault = self._explain(error)
        finally:
            self._client = None
            self._settled.set()

    async def _transport(self, stack: AsyncExitStack, stderr: IO[bytes]) -> Any:
        target = self._target
        if isinstance(target, Command):
            command, *args = target.argv
            server = StdioServerParameters(command=command, args=args, env=target.env)
            return stdio_client(server, errlog=cast(TextIO, stderr))

        async def note_status(response: httpx2.Response) -> None:
            self._http_status = response.status_code

        # In a thread, as it reads certificates. A slow tool is left to the call's own time-out.
        http = await in_thread(
            lambda: httpx2.AsyncClient(
                headers=target.headers,
                timeout=httpx2.Timeout(START_SECONDS, read=None, pool=None),
                event_hooks={"response": [note_status]},
            )
        )
        stack.push_async_callback(_close, http)
        return streamable_http_client(target.url, http_client=http, keep_open_on_network_error=True)

    def _tool(self, listed: types.Tool) -> Tool:
        async def call(**arguments: Any) -> str:
            if self._client is None:
                raise ToolError(f"the connection to {self._name} is closed")
            try:
                result = await self._client.call_tool(listed.name, arguments)
            except Exception as error:
                raise ToolError(f"{self._name} failed: {self._explain(error)}") from None
            text = _as_text(result)
            if result.is_error:
                raise ToolError(self._redact(text) or "the tool failed, and gave no reason")
            return text

        description = listed.description or listed.title or ""
        return Tool(_legal_name(listed.name), description, listed.input_schema, call)

    async def _start_failure(self, stderr: IO[bytes]) -> str:
        def tail() -> str:
            stderr.seek(max(stderr.seek(0, os.SEEK_END) - _MAX_STDERR_BYTES, 0))
            return stderr.read(_MAX_STDERR_BYTES).decode(errors="replace")

        message = f"{self._name} did not start: {self._fault}"
        if self._http_status and self._http_status >= 400:
            message += f" (HTTP {self._http_status}; check its url and headers)"
        if said := self._redact(await anyio.to_thread.run_sync(tail))[-_MAX_SHOWN_CHARS:].strip():
            # Control characters would be obeyed by the terminal that shows this error.
            message += "\nIts stderr ends:\n" + re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", said)
        return message

    def _explain(self, error: BaseException) -> str:
        first = next(leaves(error))
        if isinstance(first, FileNotFoundError):
            return "there is no such program; install it, or give its full path"
        plain = isinstance(first, MCPError | TeamConfigError)
        text = str(first) if plain else f"{type(first).__name__}: {first}"
        return clean(cut(self._redact(text), _MAX_SHOWN_CHARS))

    def _redact(self, text: str) -> str:
        if isinstance(self._target, Command):
            return redact(text, self._target.env.values())
        url, headers = urlsplit(self._target.url), self._target.headers.values()
        # The token of "Bearer <token>" may be echoed alone.
        tokens = [value.rpartition(" ")[2] for value in headers]
        queried = [value for _, value in parse_qsl(url.query)]
        return redact(text, [*headers, *tokens, *queried, url.password or "", url.path])


def _stderr_file() -> IO[bytes]:
    # Unlike a pipe, a file needs no reader to keep a talkative server from blocking.
    return tempfile.TemporaryFile("a+b", buffering=0)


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


def _legal_name(name: str) -> str:
    """Rename a tool so that every provider accepts it, the same way in every run."""
    legal = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if not re.match(r"[A-Za-z_]", legal):
        legal = f"_{legal}"
    # Where much of the name is lost, a digest keeps it apart from its neighbours.
    if len(legal) > MAX_NAME_CHARS or not name.isascii():
        digest = hashlib.sha256(name.encode()).hexdigest()[:8]
        legal = f"{legal[: MAX_NAME_CHARS - len(digest) - 1]}_{digest}"
    return legal


def _as_text(result: types.CallToolResult) -> str:
    parts = [_block_as_text(block) for block in result.content]
    has_text = any(isinstance(block, types.TextContent) for block in result.content)
    if result.structured_content is not None and not has_text:
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(parts)


def _block_as_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return resource.text
        case types.EmbeddedResource():
            return f"[binary resource {block.resource.uri}, not shown]"
        case types.ResourceLink():
            return f"[link to the resource {block.uri}]"
        case _:
            return f"[{block.type} of type {block.mime_type}, not shown]"
