"""Reading `.mcp.json`, as Claude Code, Cursor and VS Code write it."""

import os
import re
import shlex
from collections.abc import Mapping
from hashlib import sha256
from io import StringIO
from pathlib import Path
from typing import Any

from teamrunner.agents.files.bounded_yaml import read_text
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.text import clean, quote
from teamrunner.extras import advice
from teamrunner.tools.mcp import MCPServer
from teamrunner.workspace.process import checked_path

# The parser is slow.
MAX_FILE_CHARS = 200_000
MAX_SERVERS = 50
_VARIABLE = re.compile(r"\$\{([^{}]*?)(?::-([^{}]*))?\}")
# By its `type`, the key that says where a server is.
_TYPES = {"stdio": "command"} | dict.fromkeys(("http", "streamablehttp", "sse"), "url")


def load_mcp_servers(
    path: str | os.PathLike[str], *, workspace: str | os.PathLike[str] | None = None
) -> list[MCPServer]:
    """Return the servers in a `.mcp.json`, less those that it disables. It blocks, and starts none.

    They run as you, so load only a file that you trust. `workspace` is the folder that they start
    in, by default the current one. Raises `TeamConfigError`, naming the file and the key at fault.
    """
    return read_servers(checked_path("the path", path), Path(workspace or Path.cwd()).absolute())[0]


def read_servers(path: str, workspace: Path) -> tuple[list[MCPServer], str]:
    """Return the servers, and a digest of what the file says."""
    place = path
    try:
        document = _parsed(read_text(Path(os.path.expanduser(path))))
        listed = _servers_in(document)
        reader, servers = _Reader(workspace, document.get("inputs")), []
        for name, keys in listed.items():
            place = f"{path}: {quote(name)}"
            if not isinstance(keys, dict):
                raise TeamConfigError('must be keys such as "command" or "url"')
            if not (keys.get("disabled") is True or keys.get("enabled") is False):
                servers.append(reader.server(name, keys))
    except TeamConfigError as error:
        raise TeamConfigError(clean(f"{place}: {error}")) from None
    return servers, sha256(ascii(document).encode()).hexdigest()


def _parsed(text: str) -> dict[str, Any]:
    if len(text) > MAX_FILE_CHARS:
        raise TeamConfigError(f"it has over {MAX_FILE_CHARS:,} characters")
    try:
        import json5
    except ImportError as error:
        raise TeamConfigError(advice("mcp", error)) from None
    try:
        # Editors allow comments, and a comma after the last item.
        document = json5.loads(text, allow_duplicate_keys=False)
    except ValueError as error:
        raise TeamConfigError(
            f"it is not JSON: {str(error).replace('<string>:', 'line ')}"
        ) from None
    except RecursionError:
        raise TeamConfigError("it is nested too deeply") from None
    return document if isinstance(document, dict) else {}


def _servers_in(document: dict[str, Any]) -> dict[str, Any]:
    # VS Code's settings.json has them one level down.
    inner = document["mcp"] if isinstance(document.get("mcp"), dict) else document
    found = [inner[key] for key in ("mcpServers", "servers") if inner.get(key)]
    if len(found) > 1:
        raise TeamConfigError('it has both "mcpServers" and "servers"; keep one')
    if not (found and isinstance(found[0], dict)):
        raise TeamConfigError('it names no server under "mcpServers" or "servers"')
    if len(found[0]) > MAX_SERVERS:
        raise TeamConfigError(f"it names over {MAX_SERVERS} servers")
    return found[0]


class _Reader:
    """Makes servers from their keys. Those that are for an editor's own use are passed over."""

    def __init__(self, workspace: Path, inputs: object) -> None:
        self._workspace = workspace
        self._known = {
            **dict.fromkeys(("workspaceFolder", "CLAUDE_PROJECT_DIR"), str(workspace)),
            **dict.fromkeys(("pathSeparator", "/"), os.sep),
            "workspaceFolderBasename": workspace.name,
            "userHome": os.path.expanduser("~"),
        }
        listed = (
            (each for each in inputs if isinstance(each, dict)) if isinstance(inputs, list) else ()
        )
        self._defaults = {str(each.get("id")): each.get("default") for each in listed}

    def server(self, given_name: str, keys: Mapping[str, Any]) -> MCPServer:
        name = re.sub(r"[^\w-]", "_", given_name, flags=re.ASCII)[:40] or None
        if "command" in keys and "url" in keys and not keys.get("type"):
            raise TeamConfigError('it has both "command" and "url"; keep one')
        written = str(keys.get("type") or ("http" if "url" in keys else "stdio"))
        if (kind := re.sub(r"[\W_]", "", written.lower())) not in _TYPES:
            raise TeamConfigError(unknown("type", written, ("stdio", "http", "sse")))
        if not (where := self._text(key := _TYPES[kind], keys.get(key) or "").strip()):
            raise TeamConfigError(f'the key "{key}" is missing')
        if kind != "stdio":
            # Cursor writes no type for the older transport.
            sse = kind == "sse" or (not keys.get("type") and where.rstrip("/").endswith("/sse"))
            return MCPServer.http(where, headers=self._texts("headers", keys), name=name, sse=sse)
        if not isinstance(args := keys.get("args") or [], list):
            raise TeamConfigError('"args" must be a list of words')
        argv = [os.path.expanduser(where), *(self._text("args", each) for each in args)]
        if not args and " " in where and not (self._workspace / argv[0]).exists():
            # Cursor takes a whole command line here.
            argv = _split(where)
        cwd = self._workspace / os.path.expanduser(self._text("cwd", keys.get("cwd") or "."))
        env = self._env_file(keys.get("envFile")) | self._texts("env", keys)
        return MCPServer.stdio(argv, env=env, cwd=cwd, name=name)

    def _env_file(self, written: object) -> dict[str, str]:
        if not written:
            return {}
        from dotenv import dotenv_values

        path = self._workspace / os.path.expanduser(self._text("envFile", written))
        try:
            values = dotenv_values(stream=StringIO(read_text(path)))
        except TeamConfigError as error:
            raise TeamConfigError(f"envFile {path}: {error}") from None
        return {name: value for name, value in values.items() if value is not None}

    def _texts(self, key: str, keys: Mapping[str, Any]) -> dict[str, str]:
        if not isinstance(given := keys.get(key) or {}, dict):
            raise TeamConfigError(f'"{key}" must map names to text')
        return {name: self._text(key, value) for name, value in given.items() if value is not None}

    def _text(self, key: str, value: object) -> str:
        if isinstance(value, list | dict) or value is None:
            raise TeamConfigError(f'"{key}" must hold text')
        return _VARIABLE.sub(self._value, value) if isinstance(value, str) else str(value).lower()

    def _value(self, found: re.Match[str]) -> str:
        name, default = found[1].removeprefix("env:"), found[2]
        if name.startswith("input:"):
            # An editor would ask for it.
            default = self._defaults.get(name := name.removeprefix("input:"))
            name = re.sub(r"\W", "_", name).upper()
        elif name in self._known:
            return self._known[name]
        value = os.environ.get(name) if name else None
        if not value and isinstance(default, str):
            return default
        if value is None:
            raise TeamConfigError(f"{found[0]} has no value; set the variable {quote(name)}")
        return value


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        raise TeamConfigError(f'cannot read "command": {error}') from None
