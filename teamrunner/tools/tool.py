"""What a tool is, and how functions and objects become tools."""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, cast, overload

import anyio
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from teamrunner.core.errors import TeamConfigError, TeamRunnerError, listed, unknown
from teamrunner.core.text import clean, quote
from teamrunner.core.tool_schema import ToolSchema
from teamrunner.tools.schemas import fit

# The names that every provider accepts.
MAX_NAME_CHARS = 64
_NAME = re.compile(rf"[A-Za-z_][A-Za-z0-9_-]{{0,{MAX_NAME_CHARS - 1}}}")
# What is kept of one call's output.
MAX_OUTPUT_CHARS = 1_000_000
_MAX_FAULTS_SHOWN = 10
# The attribute in which `@tool` leaves its name and description.
_MARK = "__teamrunner_tool__"

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class ToolError(TeamRunnerError):
    """Raise it in a tool to tell the model, in exactly these words, why the call failed."""


class Tool:
    """A tool made at run time.

    Args:
        name: Up to 64 ASCII letters, digits, `_` and `-`, beginning with a letter or `_`.
        description: What the model is told that it does.
        parameters: The JSON schema of an object. One that providers would refuse is loosened.
        function: Sync or async, and called with that object's members as keywords. Only
            `required` and `additionalProperties` are enforced, at the top level.

    Raises:
        TeamConfigError: An argument is not as described.
    """

    def __init__(
        self,
        name: str,
        description: str,
        parameters: Mapping[str, Any],
        function: Callable[..., Any],
    ) -> None:
        check_name(name)
        if not isinstance(description, str):
            raise TeamConfigError(f'the description of tool "{name}" must be text')
        if not callable(function):
            raise TeamConfigError(f'the function of tool "{name}" cannot be called: {function!r}')
        try:
            self._schema = ToolSchema(name, clean(description), fit(parameters))
        except ValueError as error:
            raise TeamConfigError(
                f'the parameters of tool "{name}" must be the JSON schema of an object, as in '
                f'{{"type": "object", "properties": {{...}}, "required": [...]}}: {error}'
            ) from None
        self._function = function

    @property
    def name(self) -> str:
        """What a model calls it by, and a permission rule names it by."""
        return self._schema.name

    @property
    def schema(self) -> ToolSchema:
        """The name, description and parameters that a model is shown."""
        return self._schema

    @property
    def function(self) -> Callable[..., Any]:
        """What a call runs. To call it directly passes no permission rule."""
        return self._function

    def __repr__(self) -> str:
        return f"<Tool {self.name!r}>"

    def _validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Turn a model's arguments into the function's keywords, or raise `ToolError`."""
        schema = self.schema.parameters
        if missing := [name for name in schema.get("required", ()) if name not in arguments]:
            raise ToolError(f"missing {listed(missing)}")
        if schema.get("additionalProperties") is False and "patternProperties" not in schema:
            for name in arguments:
                if name not in schema["properties"]:
                    raise ToolError(unknown("argument", name, schema["properties"]))
        return arguments


class GuardedTool(Tool):
    """A built-in tool, whose calls a rule's pattern can tell apart.

    `subject` gives what patterns are matched against: each workspace-relative POSIX spelling of
    a path, or the command line. It may block, and may raise `ToolError`. `default` is the
    decision where the operator's rules make none.
    """

    def __init__(
        self,
        name: str,
        description: str,
        parameters: Mapping[str, Any],
        function: Callable[..., Any],
        *,
        subject: Callable[[dict[str, Any]], Sequence[str]],
        kind: Literal["path", "command"],
        default: Literal["allow", "ask"] = "allow",
    ) -> None:
        # These are made for each call, and their schemas are ours, so nothing is checked.
        self._schema = ToolSchema(name, description, {"type": "object", **parameters})
        self._function = function
        self._subject = subject
        self.kind = kind
        self.default = default

    def subject(self, arguments: dict[str, Any]) -> Sequence[str]:
        return self._subject(self._validate(arguments))


@dataclass(frozen=True, eq=False)
class ServerIdentity:
    """Tells the tools of one MCP connection from another's. Two may have the same name."""

    name: str


class ServerTool(Tool):
    """An MCP server's tool.

    Attributes:
        own_name: Its name unless another tool has that too.
        aliases: What else permission rules know it by, such as `mcp__SERVER__NAME`.
    """

    def __init__(
        self,
        schema: ToolSchema,
        function: Callable[..., Any],
        server: ServerIdentity,
        own_name: str,
        aliases: tuple[str, ...],
    ) -> None:
        super().__init__(schema.name, schema.description, schema.parameters, function)
        self.server = server
        self.own_name = own_name
        self.aliases = aliases


def rule_names(tool: Tool) -> tuple[str, ...]:
    """Return every name by which a permission rule applies to the tool."""
    return (tool.name, *tool.aliases) if isinstance(tool, ServerTool) else (tool.name,)


def check_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise TeamConfigError(
            f"{name!r:.80} cannot name a tool; use up to {MAX_NAME_CHARS} ASCII letters, digits, "
            '"_" and "-", beginning with a letter or "_", as in @tool(name="search")'
        )


def legal_name(name: str, *, apart: bool = False) -> str:
    """Rename a tool so that every provider accepts it, the same way in every run."""
    legal = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if not re.match(r"[A-Za-z_]", legal):
        legal = f"_{legal}"
    # Where much of the name is lost, a digest keeps it apart from its neighbours.
    if apart or len(legal) > MAX_NAME_CHARS or not name.isascii():
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
        legal = f"{legal[: MAX_NAME_CHARS - len(digest) - 1]}_{digest}"
    return legal


def qualified_name(server: str, tool: str) -> str:
    return legal_name(f"mcp__{server}__{tool}")


# Calling a tool


async def call_tool(tool: Tool, keywords: dict[str, Any]) -> Any:
    call = functools.partial(tool.function, **keywords)
    result = call() if inspect.iscoroutinefunction(call) else await in_thread(call)
    # A lambda or a callable object may hide an async function.
    return await result if inspect.isawaitable(result) else result


async def in_thread(call: Callable[[], _Result]) -> _Result:
    """Run blocking code where `current_call()` works. Cancellation does not wait for it."""
    # A limiter of its own, or 40 slow tools would hold up every other thread user, DNS included.
    limiter = anyio.CapacityLimiter(1)
    # In a list, since trio refuses a result that is a coroutine.
    held = await anyio.to_thread.run_sync(lambda: [call()], abandon_on_cancel=True, limiter=limiter)
    return held[0]


# Functions and objects as tools


@overload
def tool(function: _Function, /) -> _Function: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None
) -> Callable[[_Function], _Function]: ...
def tool(
    function: Any = None, /, *, name: str | None = None, description: str | None = None
) -> Any:
    """Mark a typed function or method, sync or async, as a tool. It can be called as before.

    The name and description default to the function's name and docstring. A parameter's
    description comes from `Field(description=...)`, a string in `Annotated`, or a Google, NumPy or
    Sphinx docstring. What a `functools.partial` fixes is hidden from the model, and your own
    decorators must use `functools.wraps`. A sync tool runs to its end even if its run is cancelled.
    Raises `TeamConfigError` for a name that a provider would refuse.
    """
    if name is not None:
        check_name(name)

    def mark(target: Any) -> Any:
        if isinstance(target, staticmethod | classmethod):
            return type(target)(mark(target.__func__))
        if not callable(target):
            raise TeamConfigError(
                f"@tool goes on a function, not on {target!r}; to name one, use @tool(name=...)"
            )
        marked = _copy(target)
        setattr(marked, _MARK, (name, description))
        return marked

    return mark if function is None else mark(function)


def _copy(function: _Function) -> _Function:
    """Wrap the function, so that one function can be marked twice, under two names."""

    async def awaited(*args: Any, **keywords: Any) -> Any:
        return await function(*args, **keywords)

    def called(*args: Any, **keywords: Any) -> Any:
        return function(*args, **keywords)

    wrapper = awaited if inspect.iscoroutinefunction(function) else called
    return cast(_Function, functools.wraps(function)(wrapper))


def as_tools(item: object) -> list[Tool]:
    """Return the tools that one item of `tools=[...]` gives, or raise `TeamConfigError`."""
    if isinstance(item, Tool):
        return [item]
    if inspect.isclass(item):
        raise TeamConfigError(f"the class {item.__name__} is not a tool; give an instance of it")
    # A decorated function holds the marked one inside it, which must not be called directly.
    wraps = inspect.getattr_static(item, "__wrapped__", None) is not None
    if inspect.isroutine(item) or (callable(item) and wraps):
        return [FunctionTool(item)]
    if callable(item) and any(map(_is_marked, getattr(item, "__dict__", {}).values())):
        raise TeamConfigError(
            f"a {type(item).__name__} can be called and also holds a tool; if it is a decorator, "
            "have it call functools.update_wrapper, and if not, give that tool itself"
        )
    # Statically, so that none of the object's properties is run.
    if names := [name for name, member in inspect.getmembers_static(item) if _is_marked(member)]:
        return [FunctionTool(getattr(item, name)) for name in names]
    if callable(item):
        return [FunctionTool(item)]
    raise TeamConfigError(
        f"a {type(item).__name__} is not a tool; give a function, a Tool, an MCPServer, "
        "or an object with @tool methods"
    )


def _is_marked(member: object) -> bool:
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if inspect.isfunction(member):
        # It may be a proxy, which finds the mark only when it is asked.
        return hasattr(member, _MARK)
    # A decorator such as `functools.cache` passes the mark on to something that is no function.
    return inspect.getattr_static(member, _MARK, None) is not None


class FunctionTool(Tool):
    """A function whose signature is the schema, and whose arguments pydantic validates."""

    def __init__(self, function: Callable[..., Any]) -> None:
        import docstring_parser

        source = _source(function)
        name, description = _mark_of(function)
        name = name or getattr(source, "__name__", type(source).__name__)
        docstring = docstring_parser.parse(inspect.getdoc(source) or "")
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            raise TeamConfigError(f"the tool {quote(name)} yields; make it return its result")
        try:
            self._model = _arguments_model(name, function)
            parameters = self._model.model_json_schema(schema_generator=Untitled)
        except (TypeError, ValueError, NameError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise TeamConfigError(
                f"the parameters of {quote(name)} do not make a JSON schema: {cause}"
            ) from error
        parameters.pop("title", None)
        documented = {each.arg_name: each.description for each in docstring.params}
        for field in self._model.model_fields.values():
            notes = [each for each in field.metadata if isinstance(each, str)]
            note = notes[-1] if notes else documented.get(str(field.alias))
            if note and field.alias in parameters["properties"]:
                parameters["properties"][field.alias].setdefault("description", note)
        if description is None:
            description = (docstring.description or "").strip()
        super().__init__(name, description, parameters, function)

    def _validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        super()._validate(arguments)
        try:
            # As JSON, so that a strict date or tuple accepts the only form that a model can send.
            values = self._model.model_validate_json(to_json(arguments))
        except ValidationError as error:
            faults = error.errors()[:_MAX_FAULTS_SHOWN]
            lines = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in faults)
            raise ToolError("; ".join(lines)) from None
        return {
            str(field.alias): getattr(values, key)
            for key, field in self._model.model_fields.items()
            # A plain default is left to the function, since pydantic would hand over a copy.
            if key in values.model_fields_set or key.startswith("field")
        }


class Untitled(GenerateJsonSchema):
    """Leaves out titles that only repeat a name, which every model call would pay for."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def emit_warning(self, kind: Any, detail: str) -> None:
        """A default that is not JSON is just left out of the schema."""


def _mark_of(function: Callable[..., Any]) -> Any:
    """Return the name and description that `@tool` was given, under any partials."""
    inner = inspect.unwrap(function)
    below = _mark_of(inner.func) if isinstance(inner, functools.partial) else (None, None)
    return getattr(function, _MARK, below)


def _source(function: Callable[..., Any]) -> Any:
    """Return the function that was written, under any decorators and partials."""
    source = inspect.unwrap(function)
    return _source(source.func) if isinstance(source, functools.partial) else source


def _arguments_model(name: str, function: Callable[..., Any]) -> type[BaseModel]:
    unwrapped = inspect.unwrap(function)
    # What a partial has fixed, a key or a tenant perhaps, is not the model's to see or change.
    fixed = unwrapped.keywords if isinstance(unwrapped, functools.partial) else {}
    fields: dict[str, Any] = {}
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{quote(parameter.name)} is {parameter.kind.description}")
        if place == 0 and parameter.name == "self":
            raise TypeError('"self" is not bound; give an instance, not its class or function')
        if parameter.name in fixed:
            continue
        hint: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
        default = ... if parameter.default is parameter.empty else parameter.default
        plain = default is not ... and not isinstance(default, type(Field()))
        # Under an alias, a parameter may have any name, even one of BaseModel's own.
        key = f"plain{place}" if plain else f"field{place}"
        fields[key] = (Annotated[hint, Field(alias=parameter.name)], default)
    module = getattr(_source(function), "__module__", None) or __name__
    return create_model(name, __config__=ConfigDict(extra="forbid"), __module__=module, **fields)
