"""Sorting the mixed list that a user gives into tools and MCP servers."""

import inspect
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import AsyncExitStack, asynccontextmanager

from teamrunner.core.errors import TeamConfigError
from teamrunner.tools.functions import FunctionTool, is_marked, marked_methods
from teamrunner.tools.mcp import MCPServer, ServerTool, Source, full_name
from teamrunner.tools.rules import BUILT_IN
from teamrunner.tools.tool import Tool


class ToolPool:
    """Tools, typed functions, objects with `@tool` methods and MCP servers, checked once.

    Raises `TeamConfigError` for anything else, and for two tools of one name, unless one is a
    server's.
    """

    def __init__(self, items: Iterable[object] = ()) -> None:
        if isinstance(items, str | dict) or not isinstance(items, Iterable):
            raise TeamConfigError(
                f"tools must be a list, as in tools=[search], not {type(items).__name__}"
            )
        items = list(items)
        self.servers = tuple(item for item in items if isinstance(item, MCPServer))
        tools = (each for item in items if not isinstance(item, MCPServer) for each in _tools(item))
        self.tools = tuple(by_name(_told_apart(list(tools))).values())

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[list[Tool]]:
        """Connect to each server, and give every tool. One task must both enter and leave."""
        async with AsyncExitStack() as stack:
            tools = list(self.tools)
            for server in self.servers:
                tools += await stack.enter_async_context(server.connect())
            yield list(by_name(_told_apart(tools)).values())


def _told_apart(tools: list[Tool]) -> list[Tool]:
    """Put its server's name before that of a server's tool, if another tool has that too."""
    servers: dict[Source, str] = {}
    seen: Counter[str] = Counter()
    for tool in tools:
        if isinstance(tool, ServerTool) and tool.source not in servers:
            seen[name := tool.source.name] += 1
            servers[tool.source] = name if seen[name] == 1 else f"{name}-{seen[name]}"
    names = (tool.own_name if isinstance(tool, ServerTool) else tool.name for tool in tools)
    uses = Counter([*BUILT_IN, *names])
    return [
        tool.renamed(full_name(servers[tool.source], tool.own_name))
        if isinstance(tool, ServerTool) and uses[tool.own_name] > 1
        else tool
        for tool in tools
    ]


def is_wanted(tool: Tool, wanted: Collection[str] | None, ours: Collection[str]) -> bool:
    """Whether a definition's list has the tool. `ours` names the built-in and the user's tools."""
    if wanted is None or tool.name in wanted:
        return True
    if not isinstance(tool, ServerTool):
        return False
    if tool.name == tool.own_name:
        return not set(wanted).isdisjoint(tool._names)
    # A shared name stands for all that share it, unless it is ours or a server is named.
    named = any(each.startswith("mcp__") and each.endswith(f"__{tool.own_name}") for each in wanted)
    return tool.own_name in wanted and tool.own_name not in ours and not named


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if tool.name in named:
            raise TeamConfigError(
                f'two tools are named "{tool.name}"; leave one out, or rename it with '
                "@tool(name=...)"
            )
        named[tool.name] = tool
    return named


def _tools(item: object) -> list[Tool]:
    if isinstance(item, Tool):
        return [item]
    if inspect.isclass(item):
        raise TeamConfigError(f"the class {item.__name__} is not a tool; give an instance of it")
    # A decorated function holds the marked one inside it, which must not be called directly.
    wraps = inspect.getattr_static(item, "__wrapped__", None) is not None
    if inspect.isroutine(item) or (callable(item) and wraps):
        return [FunctionTool(item)]
    if callable(item) and any(map(is_marked, getattr(item, "__dict__", {}).values())):
        raise TeamConfigError(
            f"a {type(item).__name__} can be called and also holds a tool; if it is a decorator, "
            "have it call functools.update_wrapper, and if not, give that tool itself"
        )
    if methods := marked_methods(item):
        return [FunctionTool(method) for method in methods]
    if callable(item):
        return [FunctionTool(item)]
    raise TeamConfigError(
        f"a {type(item).__name__} is not a tool; give a function, a Tool, an MCPServer, "
        "or an object with @tool methods"
    )
