"""The surface as facts. Each is a thing's name and all that must stay true of it."""

import json
from collections.abc import Collection, Iterator
from inspect import signature
from typing import Annotated, Any, get_args, get_origin

import typer
from griffe import ParameterKind

from scripts.surface.names import Name, choices

Facts = Iterator[tuple[str, str]]
Schema = dict[str, Any]

_VALUES = {bool: "flag", int: "integer", float: "number"}


def python_facts(names: list[Name]) -> Facts:
    for name in names:
        path = f"{name.module or '(returned)'}.{name.name}".removeprefix("teamrunner.")
        yield from _named(path, name)
        yield from ((f"{path} is {base}", "base") for base in name.bases)
        yield from ((f"{path} supports {words}", "operation") for words in name.operations)
        for member in name.members:
            # Users implement an exported protocol, so a new method would be missing from theirs.
            required = name.kind == "protocol" and bool(name.module)
            yield from _named(f"{path}.{member.name}", member, required=required)


def _named(path: str, name: Name, *, required: bool = False) -> Facts:
    kind = f"value {name.type}" if name.kind == "value" else name.kind
    yield path, f"{kind}, required" if required else kind
    yield from ((f"{path} = {choice}", "choice") for choice in choices(name.type))
    for number, argument in enumerate(name.arguments or (), 1):
        default = "required" if argument.default is None else f"default {argument.default}"
        key, fact = {
            ParameterKind.positional_only: (f"#{number}", f"position only, {default}"),
            ParameterKind.positional_or_keyword: (argument.name, f"position {number}, {default}"),
            ParameterKind.keyword_only: (argument.name, f"keyword, {default}"),
            ParameterKind.var_positional: ("*", f"any number from position {number}"),
            ParameterKind.var_keyword: ("**", "any keywords"),
        }[argument.kind]
        yield f"{path}({key})", fact
        yield from ((f"{path}({key}) = {choice}", "choice") for choice in choices(argument.type))


def command_facts(app: typer.Typer) -> Facts:
    group = typer.main.get_command(app)
    commands = {f"teamrunner {name}": each for name, each in group.commands.items()}
    for path, command in {"teamrunner": group, **commands}.items():
        yield path, "command"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        declared = signature(command.callback, eval_str=True).parameters
        for parameter in command.params:
            hint = declared[parameter.name].annotation
            hint = get_args(hint)[0] if get_origin(hint) is Annotated else hint
            inner = [each for part in (hint, *get_args(hint)) for each in get_args(part)]
            words = [each for each in inner if isinstance(each, str)]
            traits = [
                next(
                    (kind for of, kind in _VALUES.items() if of in (hint, *get_args(hint))), "text"
                ),
                parameter.multiple and "repeatable",
                parameter.envvar and f"or ${parameter.envvar}",
                "required" if parameter.required else f"default {parameter.default}",
            ]
            place = parameter in arguments and [f"#{arguments.index(parameter) + 1}"]
            for name in place or [*parameter.opts, *parameter.secondary_opts]:
                yield f"{path} {name}", ", ".join(filter(None, traits))
                yield from ((f"{path} {name} = {word}", "choice") for word in words)


def json_facts(
    path: str, schema: Schema, *, typed: bool = False, named: Collection[str] = ()
) -> Facts:
    """Flatten a JSON schema.

    Args:
        typed: Whether users write this JSON, so that defaults and required keys matter.
        named: Definitions whose fields are listed elsewhere.
    """

    def forms(shape: Schema) -> list[Schema]:
        if (name := shape.get("$ref", "").rpartition("/")[2]) in named:
            return [{"type": name}]
        if name:
            return forms(schema["$defs"][name])
        if isinstance(shape.get("type"), list):
            return [shape | {"type": kind} for kind in shape["type"]]
        return [form for each in shape.get("anyOf", ()) for form in forms(each)] or [shape]

    def flatten(path: str, shape: Schema, *, required: bool = False) -> Facts:
        kinds = " or ".join(sorted({form.get("type", "any") for form in forms(shape)}))
        if typed and required:
            kinds += ", required"
        elif typed and "default" in shape:
            kinds += f", default {json.dumps(shape['default'])}"
        yield path, kinds
        for form in forms(shape):
            for choice in [form["const"]] if "const" in form else form.get("enum", ()):
                yield f"{path} = {choice}", "choice"
            for key, inner in form.get("properties", {}).items():
                yield from flatten(f"{path}.{key}", inner, required=key in form.get("required", ()))
            for mark, key in (("[]", "items"), (".*", "additionalProperties")):
                if isinstance(inner := form.get(key), dict) and inner:
                    yield from flatten(path + mark, inner)

    return flatten(path, schema)
