"""The public Python names, read from the source so that no extra need be imported."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import griffe

import teamrunner

# Users get these from the library and never make one, so their constructors are free to change.
_NOT_MADE_BY_USERS = {
    "AgentGroup",
    "AgentSession",
    "Call",
    "FakeCall",
    "MCPServer",
    "Team",
    "TeamRun",
}
# What only teamrunner's own code uses of a public class, by the internal base class that has it.
_INTERNAL = {"BuiltinExecutor": re.compile("open"), "ActiveCall": re.compile(".*")}
_OPERATIONS = {
    "__aenter__": "async with",
    "__enter__": "with",
    "__aiter__": "async for",
    "__iter__": "for",
    "__len__": "len()",
    "__contains__": "in",
    "__getitem__": "[]",
    "__add__": "+",
    "__call__": "()",
}
_BLOCKS = {"asynccontextmanager": "AsyncContextManager", "contextmanager": "ContextManager"}


@dataclass(frozen=True)
class Argument:
    name: str
    kind: griffe.ParameterKind
    type: str
    default: str | None


@dataclass
class Name:
    """A class, a function, a value, or a member of a class.

    Attributes:
        module: Where users import it from; empty for a class that they are only handed.
        layer: The package that defines it.
        type: What it holds or returns or, in an enum, its value.
        arguments: `None` unless users call it.
    """

    name: str
    kind: str
    docstring: griffe.Docstring | None
    module: str = ""
    layer: str = ""
    type: str = ""
    arguments: list[Argument] | None = None
    bases: list[str] = field(default_factory=list)
    operations: list[str] = field(default_factory=list)
    members: list["Name"] = field(default_factory=list)


class _Unpack(griffe.UnpackTypedDictExtension):
    def on_class(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        # griffe takes a TypedDict's keys out of it, and so out of each subclass that it reads
        # later. What it reads later depends on the order in which the disk lists files.
        keys = dict(cls.members)
        super().on_class(cls=cls, **kwargs)
        cls.members.update(keys)


def public_names(root: Path) -> list[Name]:
    """Return each exported name, and then each other class that one of them returns."""
    extensions = griffe.load_extensions(_Unpack())
    package = griffe.load(
        "teamrunner",
        search_paths=[root],
        try_relative_path=False,
        allow_inspection=False,
        extensions=extensions,
    )
    return _Walk(package).names()


class _Walk:
    def __init__(self, package: griffe.Module) -> None:
        self._modules = package.modules_collection
        integrations = [each for _, each in sorted(package["integrations"].modules.items())]
        others = [package["events"], package["testing"], *integrations]
        exports = {package: teamrunner.__all__} | {each: each.exports or () for each in others}
        self._exported = [
            (module.path, name, self._find(f"{module.path}.{name}"))
            for module, names in exports.items()
            for name in sorted(map(str, names))
            if name in module.members
        ]
        self._public = {found.path for _, _, found in self._exported}
        self._handed_out: list[griffe.Class] = []

    def names(self) -> list[Name]:
        names = [self._top(*each) for each in self._exported]
        # The list grows while it is read.
        for found in self._handed_out:
            names.append(self._top("", found.name, found))
        return names

    def _find(self, path: str) -> griffe.Object | None:
        try:
            found = self._modules[path]
            return found.final_target if found.is_alias else found
        except (KeyError, griffe.AliasResolutionError):
            return None

    def _top(self, module: str, name: str, found: griffe.Object) -> Name:
        # The manual gives an event's fields as JSON, and not the classes inside them.
        if found.is_class and module == "teamrunner.events":
            described = Name(name, "event", found.docstring)
        elif found.is_class:
            made = bool(module) and name not in _NOT_MADE_BY_USERS
            described = self._class(found, made_by_users=made)
        elif found.is_function:
            described = self._function(found, "function")
        else:
            described = Name(name, "type", found.docstring)
        described.name, described.module, described.layer = name, module, found.path.split(".")[1]
        return described

    def _class(self, cls: griffe.Class, *, made_by_users: bool) -> Name:
        line = [cls, *cls.mro()]
        outside = (base for each in line for base in each.bases if not self._ours(base))
        bases = [each.name for each in line[1:] if each.path in self._public]
        bases += dict.fromkeys(re.split(r"[.]", str(base).split("[")[0])[-1] for base in outside)
        found = {name: member for each in reversed(line) for name, member in each.members.items()}
        for base in line:
            for name in (
                filter(_INTERNAL[base.name].fullmatch, base.members)
                if base.name in _INTERNAL
                else ()
            ):
                found.pop(name, None)
        kind = "class"
        if any(base.endswith("Enum") for base in bases):
            kind = "enum"
        elif "Protocol" in map(str, cls.bases):
            kind = "protocol"
        elif any(base.endswith(("Error", "Exception", "Warning")) for base in bases):
            kind = "error"
        elif "TypedDict" in bases:
            kind = "dict"
        described = Name(cls.name, kind, cls.docstring)
        described.bases = [base for base in bases if kind == "error" or base == "BaseModel"]
        described.operations = [words for name, words in _OPERATIONS.items() if name in found]
        members = [each for name, each in found.items() if not re.match("_|model_config", name)]
        described.members = [self._member(each, kind) for each in members]
        if kind == "dict":
            described.arguments, described.members = self._arguments(found["__init__"]), []
        elif made_by_users and kind == "class" and "BaseModel" in bases:
            fields = (m for m in members if m.is_attribute and "property" not in m.labels)
            described.arguments = [self._field(each) for each in fields]
        elif made_by_users and kind == "class":
            described.arguments = self._arguments(found["__init__"]) if "__init__" in found else []
        return described

    def _member(self, member: griffe.Object, within: str) -> Name:
        if member.is_function:
            on_class = member.labels & {"classmethod", "staticmethod"}
            return self._function(member, "class method" if on_class else "method")
        if within == "enum":
            return Name(member.name, "value", member.docstring, type=str(member.value))
        hint = member.value if str(member.annotation) == "TypeAlias" else member.annotation
        hint = hint or _type_of_argument(member)
        return Name(member.name, "attribute", member.docstring, type=self._text(hint, output=True))

    def _function(self, function: griffe.Function, kind: str) -> Name:
        returns = self._text(function.returns, output=True)
        for decorator in function.decorators:
            if block := _BLOCKS.get(str(decorator.value)):
                returns = re.sub(r"^\w+", block, returns)
        if "async" in function.labels and not returns.startswith("Async"):
            kind = f"async {kind}"
        returns, arguments = returns.removeprefix("Abstract"), self._arguments(function)
        return Name(function.name, kind, function.docstring, type=returns, arguments=arguments)

    def _arguments(self, function: griffe.Function) -> list[Argument]:
        return [
            Argument(
                each.name,
                each.kind,
                self._text(each.annotation),
                None if each.default is None else self._text(each.default),
            )
            for each in function.parameters
            if each.name not in ("self", "cls")
        ]

    def _field(self, member: griffe.Attribute) -> Argument:
        default = member.value
        if isinstance(default, griffe.ExprCall) and str(default.function) == "Field":
            given = {getattr(each, "name", "default"): each for each in default.arguments}
            factory = given.get("default_factory")
            default = f"{factory.value}()" if factory else given.get("default")
        default = None if default is None else self._text(getattr(default, "value", default))
        kind = griffe.ParameterKind.keyword_only
        return Argument(member.name, kind, self._text(member.annotation), default)

    def _ours(self, expression: griffe.Expr | str) -> griffe.Object | None:
        path = getattr(expression, "canonical_path", "")
        return self._find(path) if path.startswith("teamrunner.") else None

    def _text(self, expression: griffe.Expr | str | None, *, output: bool = False) -> str:
        """Spell out private aliases and constants, and note the private classes in an output."""
        if not isinstance(expression, griffe.Expr):
            return expression or ""
        if isinstance(expression, griffe.ExprAttribute):
            return str(expression)
        if isinstance(expression, griffe.ExprSubscript) and str(expression.left) == "Annotated":
            return self._text(expression.slice.elements[0], output=output)
        if not isinstance(expression, griffe.ExprName):
            return "".join(
                self._text(part, output=output) for part in expression.iterate(flat=False)
            )
        found = self._ours(expression)
        if found is None or found.path in self._public:
            return expression.name
        if found.is_attribute and not str(found.value).startswith(("TypeVar(", "ParamSpec(")):
            value = found.value
            if not found.name.isupper():
                # An alias may quote the names in it.
                node = ast.parse(str(value), mode="eval").body
                value = griffe.get_annotation(node, found.parent, parse_strings=True)
            return self._text(value, output=output)
        if output and found.is_class and found not in self._handed_out:
            self._handed_out.append(found)
        return expression.name


def _type_of_argument(attribute: griffe.Attribute) -> griffe.Expr | str | None:
    """`self.name = name` has the type of that argument."""
    maker = attribute.parent.members.get("__init__")
    given = str(attribute.value)
    return maker.parameters[given].annotation if maker and given in maker.parameters else None


def choices(hint: str) -> Iterator[str]:
    """Yield each text that a `Literal` in this type allows."""
    for listed in re.findall(r"Literal\[(.*?)\]", hint):
        yield from listed.split(", ")
