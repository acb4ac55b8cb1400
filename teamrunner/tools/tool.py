"""What a tool is: a name, a schema and something to call."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar, cast, overload

import anyio

from teamrunner.core.errors import TeamConfigError, TeamRunnerError, listed, unknown
from teamrunner.core.text import clean
from teamrunner.core.tool_schema import ToolSchema
from teamrunner.tools.schemas import fit

# The names that every provider accepts.
MAX_NAME_CHARS = 64
_NAME = re.compile(rf"[A-Za-z_][A-Za-z0-9_-]{{0,{MAX_NAME_CHARS - 1}}}")
# What is kept of one call's output.
MAX_OUTPUT_CHARS = 1_000_000
# The attribute in which `@tool` leaves its name and description.
MARK = "__teamrunner_tool__"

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
        function: Sync or async, and called with that object's members as keywords. Their values
            are not validated.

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
        # What else permission rules know it by.
        self._other_names: tuple[str, ...] = ()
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
    def _names(self) -> tuple[str, ...]:
        return self.name, *self._other_names

    def _keywords(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Turn a model's arguments into the function's, or raise `ToolError`."""
        schema = self._schema.parameters
        if missing := [name for name in schema.get("required", ()) if name not in arguments]:
            raise ToolError(f"missing {listed(missing)}")
        if schema.get("additionalProperties") is False and "patternProperties" not in schema:
            for name in arguments:
                if name not in schema["properties"]:
                    raise ToolError(unknown("argument", name, schema["properties"]))
        return arguments

    async def _call(self, keywords: dict[str, Any]) -> Any:
        call = functools.partial(self._function, **keywords)
        result = call() if inspect.iscoroutinefunction(call) else await in_thread(call)
        # A lambda or a callable object may hide an async function.
        return await result if inspect.isawaitable(result) else result

    def __repr__(self) -> str:
        return f"<Tool {self.name!r}>"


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
        super().__init__(name, description, parameters, function)
        self.subject = subject
        self.kind = kind
        self.default = default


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

    The name and description default to the function's name and docstring. Raises
    `TeamConfigError` for a name that a provider would refuse.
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
        setattr(marked, MARK, (name, description))
        return marked

    return mark if function is None else mark(function)


async def in_thread(call: Callable[[], _Result]) -> _Result:
    """Run blocking code where `current_call()` works. Cancellation does not wait for it."""
    # A limiter of its own, or 40 slow tools would hold up every other thread user, DNS included.
    limiter = anyio.CapacityLimiter(1)
    # In a list, since trio refuses a result that is a coroutine.
    held = await anyio.to_thread.run_sync(lambda: [call()], abandon_on_cancel=True, limiter=limiter)
    return held[0]


def _copy(function: _Function) -> _Function:
    """Wrap the function, so that one function can be marked twice, under two names."""

    async def awaited(*args: Any, **keywords: Any) -> Any:
        return await function(*args, **keywords)

    def called(*args: Any, **keywords: Any) -> Any:
        return function(*args, **keywords)

    wrapper = awaited if inspect.iscoroutinefunction(function) else called
    return cast(_Function, functools.wraps(function)(wrapper))


def check_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise TeamConfigError(
            f"{name!r:.80} cannot name a tool; use up to {MAX_NAME_CHARS} ASCII letters, digits, "
            '"_" and "-", beginning with a letter or "_", as in @tool(name="search")'
        )
