"""Collecting an agent's tools, and running a model's call of one, from its JSON to its result."""

import logging
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import from_json, to_json

from teamrunner.calls.log import logger
from teamrunner.core.content import (
    MAX_ATTACHMENT_BYTES,
    MODEL_MEDIA_TYPES,
    Attachment,
    as_part,
    media_type_of,
)
from teamrunner.core.errors import (
    FatalError,
    TaskBlocked,
    TeamConfigError,
    TeamRunnerError,
    leaves,
    unknown,
)
from teamrunner.core.limits import MAX_ID_CHARS, MAX_JSON_CHARS, MAX_NESTING, too_deep
from teamrunner.core.text import clean, cut, fence
from teamrunner.core.tool_schema import BUILT_IN
from teamrunner.tools.mcp import MCPServer
from teamrunner.tools.permissions import Gate
from teamrunner.tools.redaction import MASK, Mask
from teamrunner.tools.schemas import unquoted
from teamrunner.tools.tool import (
    MAX_OUTPUT_CHARS,
    GuardedTool,
    ServerIdentity,
    ServerTool,
    Tool,
    ToolError,
    as_tools,
    call_tool,
    qualified_name,
    rule_names,
)

CHANGE_FILES = frozenset({"write", "edit", "bash"})
NO_OUTPUT = "(no output)"
MAX_ATTACHMENTS = 20
# How arrays and tables give all their values, since their `str` leaves out the middle. pandas'
# `to_dict` would drop the rows and columns whose labels repeat.
_TO_PLAIN_DATA = ("to_csv", "to_dict", "tolist", "to_list", "to_pylist")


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
        tools = (
            each for item in items if not isinstance(item, MCPServer) for each in as_tools(item)
        )
        self.tools = tuple(_by_name(_disambiguated(list(tools))).values())

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[list[Tool]]:
        """Connect to each server, and give every tool. One task must both enter and leave."""
        async with AsyncExitStack() as stack:
            tools = list(self.tools)
            for server in self.servers:
                tools += await stack.enter_async_context(server.connect())
            yield list(_by_name(_disambiguated(tools)).values())


def _disambiguated(tools: list[Tool]) -> list[Tool]:
    """Put its server's name before that of a server's tool, if another tool has that too."""
    servers: dict[ServerIdentity, str] = {}
    seen: Counter[str] = Counter()
    for tool in tools:
        if isinstance(tool, ServerTool) and tool.server not in servers:
            seen[name := tool.server.name] += 1
            servers[tool.server] = name if seen[name] == 1 else f"{name}-{seen[name]}"
    names = (tool.own_name if isinstance(tool, ServerTool) else tool.name for tool in tools)
    uses = Counter([*BUILT_IN, *names])

    def qualified(tool: ServerTool) -> ServerTool:
        schema = replace(tool.schema, name=qualified_name(servers[tool.server], tool.own_name))
        return ServerTool(schema, tool.function, tool.server, tool.own_name, rule_names(tool))

    return [
        qualified(tool) if isinstance(tool, ServerTool) and uses[tool.own_name] > 1 else tool
        for tool in tools
    ]


def is_wanted(tool: Tool, wanted: Collection[str] | None, ours: Collection[str]) -> bool:
    """Whether a definition's list has the tool. `ours` names the built-in and the user's tools."""
    if wanted is None or tool.name in wanted:
        return True
    if not isinstance(tool, ServerTool):
        return False
    if tool.name == tool.own_name:
        return not set(wanted).isdisjoint(rule_names(tool))
    # A shared name stands for all that share it, unless it is ours or a server is named.
    named = any(each.startswith("mcp__") and each.endswith(f"__{tool.own_name}") for each in wanted)
    return tool.own_name in wanted and tool.own_name not in ours and not named


def _by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if tool.name in named:
            raise TeamConfigError(
                f'two tools are named "{tool.name}"; leave one out, or rename it with '
                "@tool(name=...)"
            )
        named[tool.name] = tool
    return named


@dataclass(frozen=True, slots=True)
class ToolResult:
    """A call's whole output. The text has no secret, is never empty, and names each attachment."""

    text: str
    is_error: bool = False
    attachments: tuple[Attachment, ...] = ()


class Toolbox:
    """Tools behind their gate. Any number of calls may run at once.

    The secrets in `mask` are taken out of every result. Raises `TeamConfigError` for two tools of
    one name.
    """

    def __init__(self, tools: Iterable[Tool], gate: Gate, mask: Mask | None = None) -> None:
        self._tools = _by_name(tools)
        self._gate = gate
        self._mask = mask or Mask()
        self.redact = self._mask.hide
        # Gives the digests of the files that its tools have seen since it was last called.
        self.newly_seen: Callable[[], dict[str, str | None]] = dict
        self.schemas = tuple(
            tool.schema
            for tool in self._tools.values()
            if not any(map(gate.denies_all, rule_names(tool)))
        )

    def ungated(self, tool: Tool) -> "Toolbox":
        """Return a toolbox with the same secrets and only this tool, to which no rule applies."""
        alone = Toolbox([tool], Gate())
        alone.redact = self.redact
        return alone

    def note_users_words(self, text: str) -> None:
        """The inbox masks secrets itself, and its mask must reach no file either."""
        self._mask.shown |= MASK in text

    def may_write(self) -> bool:
        """Whether a call could change a file. Of a user's tool nobody can say that it cannot."""
        return any(
            self._gate.may_admit(tool)
            and (name in CHANGE_FILES or not isinstance(tool, GuardedTool))
            for name, tool in self._tools.items()
        )

    async def run(self, name: str, arguments_json: str) -> ToolResult:
        """Make the call. All but `FatalError`, `TaskBlocked` and cancellation is a result."""
        attachments: list[Attachment] = []
        feedback = ""
        try:
            tool, arguments, keywords = self._read(name, arguments_json)
            feedback = await self._gate.admit(tool, arguments, self.redact)
            result = await call_tool(tool, keywords)
            text, failed = _as_text(_take_attachments(result, attachments)), False
        # A tool that wraps a command-line program's main() may well call sys.exit().
        except (Exception, SystemExit) as error:
            for leaf in leaves(error):
                if not isinstance(leaf, FatalError):
                    continue
                if (said := self.redact(str(leaf))) != str(leaf):
                    raise FatalError(said) from None
                raise leaf from leaf.__cause__
            for leaf in leaves(error):
                if isinstance(leaf, TaskBlocked):
                    raise TaskBlocked(self.redact(str(leaf))) from None
            text, failed = "; ".join(self._error_text(name, leaf) for leaf in leaves(error)), True
        if feedback:
            self.note_users_words(feedback)
            text = f"The call was approved, with this:\n{fence('feedback', feedback)}\n\n{text}"
        # Redacted first, since a cut through a secret would leave half of it.
        text = clean(cut(self.redact(text), MAX_OUTPUT_CHARS))
        # A file's name goes to the provider and the journal too.
        files = (
            replace(each, name=self.redact(each.name)[:MAX_ID_CHARS].strip())
            for each in attachments
        )
        return ToolResult(text if text.strip() else NO_OUTPUT, failed, () if failed else (*files,))

    def _error_text(self, tool: str, error: BaseException) -> str:
        """Only a `ToolError` is meant for the model. Another may hold a password or a query."""
        if isinstance(error, ToolError):
            return explain(error)
        if log := logger(logging.WARNING, tool=tool):
            log.warning(
                "tool failed", error=self.redact("".join(traceback.format_exception(error)))
            )
        return f"the tool failed with {type(error).__name__}"

    def _read(self, name: str, arguments_json: str) -> tuple[Tool, dict[str, Any], dict[str, Any]]:
        """Return the tool, the arguments as the model gave them, and as the tool takes them."""
        if (tool := self._tools.get(name)) is None:
            raise ToolError(unknown("tool", name, (schema.name for schema in self.schemas)))
        if not isinstance(tool, GuardedTool):
            # It may write the mask to a file, and only built-in tools can put the secret back.
            arguments_json = self._mask.restore(arguments_json)
        try:
            arguments = unquoted(_parse(arguments_json), tool.schema.parameters)
            keywords = tool._validate(arguments)  # noqa: SLF001
        except ToolError as error:
            raise ToolError(f'Bad arguments for "{name}": {error}') from None
        return tool, arguments, keywords


def _parse(text: str) -> dict[str, Any]:
    if len(text) > MAX_JSON_CHARS:
        raise ToolError(f"they have {len(text):,} characters, and the most is {MAX_JSON_CHARS:,}")
    # Models send either of these to a tool that takes no arguments.
    if text.strip() in ("", "null"):
        return {}
    # Never repaired: arguments that were cut off would pass for whole ones.
    try:
        arguments = from_json(clean(text), allow_inf_nan=False)
        if isinstance(arguments, str) and arguments.startswith("{"):
            arguments = from_json(arguments, allow_inf_nan=False)
    except ValueError as error:
        raise ToolError(f"they are not valid JSON ({error})") from None
    if not isinstance(arguments, dict):
        raise ToolError("they must be one JSON object")
    if too_deep(arguments):
        raise ToolError(f"they are nested more than {MAX_NESTING} deep")
    return arguments


def _take_attachments(result: Any, taken: list[Attachment]) -> Any:
    """Move a result's images and PDFs to `taken`, and return it with a line in place of each."""

    def line(attachment: Attachment) -> str:
        if isinstance(part := as_part(attachment), str):
            return part
        about = f"{attachment}, of {len(attachment.data):,} bytes"
        if attachment.media_type not in MODEL_MEDIA_TYPES:
            return f"[{about}, is not shown: models cannot read that type]"
        if len(taken) == MAX_ATTACHMENTS:
            return f"[{about}, is not shown: a result has {MAX_ATTACHMENTS} at most]"
        taken.append(attachment)
        return f"[{about}]"

    if isinstance(result, bytes | bytearray) and len(result) <= MAX_ATTACHMENT_BYTES:
        media_type = media_type_of(data := bytes(result))
        return line(Attachment(data, media_type)) if media_type else result
    if isinstance(result, Attachment):
        return line(result)
    if isinstance(result, dict) and Attachment in map(type, result.values()):
        return {key: line(v) if isinstance(v, Attachment) else v for key, v in result.items()}
    if isinstance(result, list | tuple) and Attachment in map(type, result):
        return "\n".join(line(v) if isinstance(v, Attachment) else _as_text(v) for v in result)
    return result


def _as_text(result: Any) -> str:
    if result is None:
        return ""
    if isinstance(result, str):
        return result
    if isinstance(result, bytes | bytearray | memoryview):
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := bytes(result).decode()):
                return text
        raise ToolError(
            f"The tool ran, but its result cannot be shown: {len(bytes(result)):,} bytes "
            "that are not UTF-8 text."
        )
    try:
        if hasattr(type(result), "to_csv") and isinstance(table := _plain_data(result), str):
            return table
        return to_json(result, fallback=_plain_data).decode()
    except (TypeError, ValueError):
        # The tool has done its work, and an error might have the model do it again.
        if "..." not in (text := repr(result)):
            return text
    raise ToolError(f"The tool ran, but its result cannot be shown whole. In part: {text}")


def _plain_data(value: Any) -> Any:
    if type(value).__module__ == "numpy" and str(getattr(value, "dtype", "")).startswith("date"):
        # numpy's times would become counts of nanoseconds.
        value = value.astype(str)
    if method := next((name for name in _TO_PLAIN_DATA if hasattr(type(value), name)), None):
        return getattr(value, method)()
    # A database's row, whose `str` may be only its address.
    return dict(value) if hasattr(type(value), "keys") else str(value)


def explain(error: BaseException) -> str:
    """As `describe`, but uncut, so that secrets can still be found in it."""
    name, message = type(error).__name__, str(error)
    if isinstance(error, TeamRunnerError):
        return message or name
    return f"{name}: {message}" if message else name
