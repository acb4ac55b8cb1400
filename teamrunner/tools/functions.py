"""Making tools out of typed functions, and finding the `@tool` methods of an object."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.text import quote
from teamrunner.tools.tool import MARK, Tool, ToolError

_MAX_FAULTS_SHOWN = 10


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
            parameters = self._model.model_json_schema(schema_generator=_Untitled)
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

    def _keywords(self, arguments: dict[str, Any]) -> dict[str, Any]:
        super()._keywords(arguments)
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


def marked_methods(owner: object) -> list[Callable[..., Any]]:
    """Return the object's `@tool` methods, without running any of its properties."""
    return [
        getattr(owner, name)
        for name, member in inspect.getmembers_static(owner)
        if is_marked(member)
    ]


def is_marked(member: object) -> bool:
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if inspect.isfunction(member):
        # It may be a proxy, which finds the mark only when it is asked.
        return hasattr(member, MARK)
    # A decorator such as `functools.cache` passes the mark on to something that is no function.
    return inspect.getattr_static(member, MARK, None) is not None


class _Untitled(GenerateJsonSchema):
    """Leaves out titles that only repeat a name, as every model call would pay for them."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def emit_warning(self, kind: Any, detail: str) -> None:
        """A default that is not JSON is just left out of the schema."""


def _mark_of(function: Callable[..., Any]) -> Any:
    """The name and description that `@tool` was given, under any partials."""
    inner = inspect.unwrap(function)
    below = _mark_of(inner.func) if isinstance(inner, functools.partial) else (None, None)
    return getattr(function, MARK, below)


def _source(function: Callable[..., Any]) -> Any:
    """The function that was written, under any decorators and partials."""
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
