"""The one path that a model's tool call takes, from its JSON to the text that goes back."""

import logging
import traceback
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from teamrunner.calls.log import logger
from teamrunner.core.errors import FatalError, TeamRunnerError, leaves, unknown
from teamrunner.core.limits import MAX_JSON_CHARS, MAX_NESTING, too_deep
from teamrunner.core.text import clean, cut
from teamrunner.tools.gate import Gate
from teamrunner.tools.pool import by_name
from teamrunner.tools.redaction import redact
from teamrunner.tools.tool import MAX_OUTPUT_CHARS, GuardedTool, Tool, ToolError

CHANGE_FILES = frozenset({"write", "edit", "bash"})
NO_OUTPUT = "(no output)"
_JSON_TYPES = {list: "array", dict: "object", bool: "boolean", int: "integer", float: "number"}
# How arrays and tables give all their values, since their `str` leaves out the middle. pandas'
# `to_dict` would drop the rows and columns whose labels repeat.
_TO_PLAIN_DATA = ("to_csv", "to_dict", "tolist", "to_list", "to_pylist")


@dataclass(frozen=True, slots=True)
class ToolResult:
    """A call's whole output, with no secret in it. The text is never empty."""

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
            tool.schema
            for tool in self._tools.values()
            if not any(map(gate.denies_all, tool._names))
        )

    def redact(self, text: str) -> str:
        return redact(text, self._secrets)

    def may_write(self) -> bool:
        """Whether a call could change a file. Of a user's tool nobody can say that it cannot."""
        return any(
            self._gate.may_admit(tool)
            and (name in CHANGE_FILES or not isinstance(tool, GuardedTool))
            for name, tool in self._tools.items()
        )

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
            text, failed = "; ".join(self._told(name, leaf) for leaf in leaves(error)), True
        # Redacted first, since a cut through a secret would leave half of it.
        text = clean(cut(self.redact(text), MAX_OUTPUT_CHARS))
        return ToolResult(text if text.strip() else NO_OUTPUT, failed)

    def _told(self, tool: str, error: BaseException) -> str:
        """Only a `ToolError` is meant for the model. Another may hold a password or a query."""
        if isinstance(error, ToolError):
            return explain(error)
        if log := logger(logging.WARNING, tool=tool):
            log.warning(
                "tool failed", error=self.redact("".join(traceback.format_exception(error)))
            )
        return f"the tool failed with {type(error).__name__}"

    async def _call(self, name: str, arguments_json: str) -> Any:
        if (tool := self._tools.get(name)) is None:
            raise ToolError(unknown("tool", name, (schema.name for schema in self.schemas)))
        try:
            schema = tool.schema.parameters
            arguments = _unquoted(_parse(arguments_json), [schema], schema)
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
        if isinstance(arguments, str) and arguments.startswith("{"):
            arguments = from_json(arguments, allow_inf_nan=False)
    except ValueError as error:
        raise ToolError(f"they are not valid JSON ({error})") from None
    if not isinstance(arguments, dict):
        raise ToolError("they must be one JSON object")
    if too_deep(arguments):
        raise ToolError(f"they are nested more than {MAX_NESTING} deep")
    return arguments


def _unquoted(value: Any, schemas: list[Any], root: dict[str, Any]) -> Any:
    """Read the JSON that a model put in a string, wherever none of `schemas` takes a string."""
    forms = _forms(schemas, root)
    types = [form.get("type") for form in forms]
    kinds = [kind for each in types for kind in (each if isinstance(each, list) else [each])]
    if isinstance(value, str) and kinds and None not in kinds and "string" not in kinds:
        with suppress(ValueError):
            read = from_json(value, allow_inf_nan=False)
            kind = "null" if read is None else _JSON_TYPES.get(type(read))
            if (kind in kinds or (kind == "integer" and "number" in kinds)) and not too_deep(read):
                value = read
    if isinstance(value, list):
        items = [form["items"] for form in forms if "items" in form and "prefixItems" not in form]
        return [_unquoted(each, items, root) for each in value] if items else value
    if isinstance(value, dict):
        members = [each for form in forms if isinstance(each := form.get("properties"), dict)]
        others = [each for form in forms if (each := form.get("additionalProperties"))]
        return {
            key: _unquoted(inner, [each[key] for each in members if key in each] or others, root)
            for key, inner in value.items()
        }
    return value


def _forms(schemas: list[Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """Follow references and unions to the plain schemas. `{}` stands for any value."""
    forms: list[dict[str, Any]] = []
    seen, pending = set(), list(schemas)
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            forms.append({})
        elif id(schema) in seen:
            continue
        elif isinstance(reference := schema.get("$ref"), str):
            target: Any = root
            for part in reference.split("/")[1:]:
                target = target.get(part) if isinstance(target, dict) else None
            pending.append(target)
        elif "type" not in schema and isinstance(
            union := schema.get("anyOf") or schema.get("oneOf"), list
        ):
            pending += union
        else:
            forms.append(schema)
        seen.add(id(schema))
    return forms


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
