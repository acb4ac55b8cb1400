"""The one path that a model's tool call takes, from its JSON to the text that goes back."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from teamrunner.core.errors import FatalError, TeamRunnerError, leaves, unknown
from teamrunner.core.limits import MAX_JSON_CHARS, MAX_NESTING, too_deep
from teamrunner.core.text import clean, cut
from teamrunner.tools.gate import Gate
from teamrunner.tools.pool import by_name
from teamrunner.tools.redaction import redact
from teamrunner.tools.tool import Tool, ToolError

MAX_OUTPUT_CHARS = 30_000
NO_OUTPUT = "(no output)"


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What a model is told of its call. The text is never empty."""

    text: str
    is_error: bool = False


class Toolbox:
    """The tools of one agent, behind its gate. Any number of calls may run at once.

    `secrets`, which may grow later, are taken out of every result. Raises `TeamConfigError` for
    two tools of one name.
    """

    def __init__(self, tools: Iterable[Tool], gate: Gate, *, secrets: Collection[str] = ()) -> None:
        self._tools = by_name(tools)
        self._gate = gate
        self._secrets = secrets
        self.schemas = tuple(
            tool.schema for name, tool in self._tools.items() if not gate.denies_all(name)
        )

    def redact(self, text: str) -> str:
        return redact(text, self._secrets)

    async def run(self, name: str, arguments_json: str) -> ToolResult:
        """Make the call. Only `FatalError` and cancellation are raised; all else is a result."""
        try:
            text, failed = _as_text(await self._call(name, arguments_json)), False
        # A tool that wraps a command-line program's main() may well call sys.exit().
        except (Exception, SystemExit) as error:
            for leaf in leaves(error):
                if not isinstance(leaf, FatalError):
                    continue
                if (said := self.redact(str(leaf))) != str(leaf):
                    raise FatalError(said) from None
                raise leaf from leaf.__cause__
            text, failed = "; ".join(map(explain, leaves(error))), True
        # Redacted first, since a cut through a secret would leave half of it.
        text = clean(cut(self.redact(text), MAX_OUTPUT_CHARS))
        return ToolResult(text if text.strip() else NO_OUTPUT, failed)

    async def _call(self, name: str, arguments_json: str) -> Any:
        if (tool := self._tools.get(name)) is None:
            raise ToolError(unknown("tool", name, (schema.name for schema in self.schemas)))
        try:
            arguments = _parse(arguments_json)
            keywords = tool._keywords(arguments)
        except ToolError as error:
            raise ToolError(f'Bad arguments for "{name}": {error}') from None
        await self._gate.admit(tool, arguments)
        return await tool._call(keywords)


def _parse(text: str) -> dict[str, Any]:
    if len(text) > MAX_JSON_CHARS:
        raise ToolError(f"they have {len(text):,} characters, and the most is {MAX_JSON_CHARS:,}")
    # Models send either of these to a tool that takes no arguments.
    if text.strip() in ("", "null"):
        return {}
    # Never repaired: arguments that were cut off would pass for whole ones.
    try:
        arguments = from_json(clean(text), allow_inf_nan=False)
    except ValueError as error:
        raise ToolError(f"they are not valid JSON ({error})") from None
    if not isinstance(arguments, dict):
        raise ToolError("they must be one JSON object")
    if too_deep(arguments):
        raise ToolError(f"they are nested more than {MAX_NESTING} deep")
    return arguments


def _as_text(result: Any) -> str:
    if result is None:
        return ""
    if isinstance(result, str):
        return result
    if isinstance(result, bytes):
        return result.decode(errors="replace")
    try:
        return to_json(result, fallback=str).decode()
    except ValueError:
        # The tool has done its work, and an error would have the model do it again.
        return repr(result)


def explain(error: BaseException) -> str:
    """As `describe`, but uncut, so that secrets can still be found in it."""
    name, message = type(error).__name__, str(error)
    if isinstance(error, TeamRunnerError):
        return message or name
    return f"{name}: {message}" if message else name
