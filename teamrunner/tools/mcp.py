"""An MCP server as a user gives it. The SDK is imported only on connecting."""

import importlib
import math
import os
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Self
from urllib.parse import urlsplit

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.text import quote
from teamrunner.extras import advice
from teamrunner.tools.tool import Tool, in_thread
from teamrunner.workspace.process import checked_command, checked_env, checked_path

SILENT_SECONDS = 600
_SERVER_NAME = re.compile(r"[\w-]{1,40}", re.ASCII)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class MCPServer:
    """A server whose tools go wherever tools go. Only `stdio` and `http` make one.

    Both take a `name`, in place of the one that the server gives itself: where two tools have one
    name, a server's is offered as `mcp__NAME__TOOL`. A call fails after `timeout` seconds with
    neither an answer nor a report of progress.
    """

    def __init__(
        self,
        argv_or_url: tuple[str, ...] | str,
        env_or_headers: dict[str, str],
        label: str,
        name: str | None,
        timeout: float,
        *,
        cwd: str | None = None,
        sse: bool = False,
    ) -> None:
        if name is not None and not (isinstance(name, str) and _SERVER_NAME.fullmatch(name)):
            raise TeamConfigError(
                f'name must be up to 40 ASCII letters, digits, "_" and "-", not {name!r:.80}'
            )
        if type(timeout) not in (int, float) or not 0 < timeout <= math.inf:
            raise TeamConfigError(f"timeout must be seconds above 0, not {timeout!r:.80}")
        self._target, self._settings = argv_or_url, env_or_headers
        self._name, self._timeout, self._cwd, self._sse = name, timeout, cwd, sse
        # Arguments, paths and queries often hold keys, so messages show only a program or a host.
        self._label = label

    @classmethod
    def stdio(
        cls,
        argv: Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        name: str | None = None,
        timeout: float = SILENT_SECONDS,
    ) -> Self:
        """A server that is started as a child process in `cwd`, outside the sandbox.

        It gets `env` and a few harmless variables such as PATH and HOME, and no others. At the
        end its stdin is closed, and its process group is killed if it still runs two seconds later.
        Raises `TeamConfigError` unless `argv` is a list of words and `env` maps text to text.
        """
        if not argv or isinstance(words := checked_command("argv", argv), str):
            raise TeamConfigError(
                'argv must be a list of words, as in ["mcp-server-git", "--repository", "."]'
            )
        folder = None if cwd is None else checked_path("cwd", cwd)
        return cls(words, checked_env(env), words[0], name, timeout, cwd=folder)

    @classmethod
    def http(
        cls,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        sse: bool = False,
        name: str | None = None,
        timeout: float = SILENT_SECONDS,
    ) -> Self:
        """A server that speaks Streamable HTTP at `url`, and gets `headers` with each request.

        With `sse`, it speaks the older transport of that name.

        Raises `TeamConfigError` for a URL that is not http(s), or a header that cannot be sent.
        """
        try:
            parts = urlsplit(url.strip())
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except (ValueError, AttributeError):
            usable = False
        if not usable:
            raise TeamConfigError('the url of an MCP server must be like "https://host/mcp"')
        label = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        return cls(url.strip(), _checked_headers(headers), label, name, timeout, sse=sse)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[list[Tool]]:
        """Open a connection of its own, and give the server's tools until the block is left.

        One task must both enter and leave; any task may call the tools. Raises
        `TeamConfigError` if the `mcp` extra is missing or the server does not start.
        """
        try:
            # The SDK takes long enough to import that it would stall the event loop.
            await in_thread(lambda: importlib.import_module("teamrunner.tools.mcp_connection"))
        except ImportError as error:
            raise TeamConfigError(advice("mcp", error)) from error
        from teamrunner.tools.mcp_connection import HTTPConnection, StdioConnection

        given = (self._settings, self._label, self._timeout)
        connection = (
            HTTPConnection(self._target, *given, sse=self._sse)
            if isinstance(self._target, str)
            else StdioConnection(self._target, *given, self._cwd)
        )
        async with connection.open(self._name) as tools:
            yield tools

    def __repr__(self) -> str:
        return f"<MCPServer {self._label!r}>"


def _checked_headers(given: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise TeamConfigError(f"headers must be a dict, not {type(given).__name__}")
    headers = {}
    for name, value in (given or {}).items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TeamConfigError(f"headers[{name!r}] must be text, not {type(value).__name__}")
        # A token that was read from a file ends with a newline.
        headers[name] = line = value.strip()
        if not (_HEADER_NAME.fullmatch(name) and line.isascii() and line.isprintable()):
            raise TeamConfigError(f"the header {quote(name)} must be one line of ASCII")
    return headers
