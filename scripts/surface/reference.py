"""docs/api.md, from the public names' signatures and docstrings."""

from collections.abc import Iterator

from griffe import ParameterKind

from scripts.surface import COMMAND
from scripts.surface.names import Argument, Name

_OPENING = f"""\
# API reference

`{COMMAND}` writes this page from the source. Import a name from `teamrunner`, unless its
section gives another module. A class that is shown without brackets is made for you. `name=...` is
an option that may be left out, and is as on `TeamRunner` or its `run_until_done`.
"""
_EVENTS = "teamrunner.events"
_ERRORS = "Errors"
_HANDED_OUT = "Classes that are only returned"
_SECTIONS = {
    "runner": "Running a team",
    "calls": "Running a team",
    "core": "Teams, tasks and results",
    "agents": "Agents",
    "llm": "Models",
    "tools": "Tools",
    "checks": "Checks and worktrees",
    "workspace": "Checks and worktrees",
    "store": "The journal",
    "autoteam": "Automatic teams and formations",
}
# Elsewhere an option that may be left out is passed on to one of these, or to `TeamRunner`.
_WITH_OPTIONS = ("run_until_done", "add_member", "Parameters")
_STARS = {ParameterKind.var_positional: "*", ParameterKind.var_keyword: "**"}


def page_of(names: list[Name]) -> str:
    sections: dict[str, list[Name]] = {title: [] for title in (*_SECTIONS.values(), _ERRORS)}
    for name in names:
        # The events have a table of their own.
        if name.kind not in ("type", "event"):
            sections.setdefault(_title(name), []).append(name)
    parts = [_OPENING, "| Section | Names |\n|---|---|"]
    for title, members in sections.items():
        links = (f"[`{name.name}`](#{name.name.lower()})" for name in members)
        if title == _ERRORS:
            links = iter([f"[`TeamRunnerError` and its kinds](#{_ERRORS.lower()})"])
        parts[-1] += f"\n| {title} | {', '.join(links)} |"
    for title, members in sections.items():
        parts.append(f"## {title}")
        if title == f"`{_EVENTS}`":
            parts.append("`Event` is the union of the classes in [Events](events.md#every-event).")
            parts.append(_event_table([name for name in names if name.kind == "event"]))
        parts += [_error_table(members)] if title == _ERRORS else map(_entry, members)
    page = "\n\n".join(part.strip() for part in parts) + "\n"
    # `Tool` and `tool` have one anchor, and the later gets a number.
    return page.replace("[`tool`](#tool)", "[`tool`](#tool-1)")


def _title(name: Name) -> str:
    if name.module != "teamrunner":
        return f"`{name.module}`" if name.module else _HANDED_OUT
    return _ERRORS if name.kind == "error" else _SECTIONS[name.layer]


def _error_table(errors: list[Name]) -> str:
    rows = (
        f"| `{each.name}` | {_bases(each)} | {' '.join(_described(each)[0])} |"
        for each in sorted(errors, key=lambda each: len(each.bases))
    )
    return "\n".join(["| Error | Is also | Meaning |", "|---|---|---|", *rows])


def _event_table(events: list[Name]) -> str:
    def meaning(event: Name) -> str:
        prose, notes, _ = _described(event)
        return " ".join([*prose, *(f"`{key}`: {text}" for key, text in notes.items())])

    rows = (f"| `{each.name}` | {meaning(each)} |" for each in events)
    return "\n".join(["| Event | Meaning |", "|---|---|", *rows])


def _bases(name: Name) -> str:
    bases = [base for base in name.bases if base != "Exception"] or name.bases
    return ", ".join(f"`{base}`" for base in bases)


def _entry(name: Name) -> str:
    prose, notes, raises = _described(name)
    parts = [f"### `{name.name}`"]
    if name.arguments is not None:
        parts.append(f"`{_signature(name)}`")
    if name.kind == "protocol":
        prose.append("It is a protocol: any object with these methods will do.")
    if name.bases:
        prose.append(f"It is a {_bases(name)}.")
    if name.operations:
        prose.append(f"It supports {', '.join(f'`{words}`' for words in name.operations)}.")
    given = {argument.name for argument in name.arguments or ()}
    shown = {each.name for each in name.members if each.docstring or each.name not in given}
    lines = [f"- `{key}`: {text}" for key, text in notes.items() if key not in shown]
    lines += raises
    bare = []
    for member in (member for member in name.members if member.name in shown):
        if member.arguments is None and not member.docstring and member.name not in notes:
            bare.append(f"`{_signature(member)}`")
        else:
            lines += _member(member, notes.get(member.name))
    if bare:
        lines.insert(0, f"- {', '.join(bare)}")
    return "\n\n".join(filter(None, [*parts, " ".join(prose), "\n".join(lines)]))


def _member(member: Name, note: str | None) -> Iterator[str]:
    prose, notes, raises = _described(member)
    yield f"- `{_signature(member)}`: {note or ' '.join(prose)}".removesuffix(": ")
    yield from (f"  - `{key}`: {text}" for key, text in notes.items())
    yield from (f"  {line}" for line in raises)


def _described(name: Name) -> tuple[list[str], dict[str, str], list[str]]:
    """Return a docstring's prose, its notes on arguments and attributes, and what is raised."""
    prose, notes, raises = [], {}, []
    for section in name.docstring.parse("google", warnings=False) if name.docstring else ():
        match section.kind.value:
            case "text":
                prose.append(_line(section.value))
            case "parameters" | "attributes":
                notes |= {each.name: _line(each.description) for each in section.value}
            case "raises":
                raises += [
                    f"- Raises `{e.annotation}`: {_line(e.description)}" for e in section.value
                ]
            case other:
                raise ValueError(f"{name.name}: the reference cannot show a section of {other}")
    return prose, notes, raises


def _line(text: str) -> str:
    return " ".join(text.split())


def _signature(name: Name) -> str:
    if name.arguments is None:
        joint = " = " if name.kind == "value" else ": "
        return joint.join(filter(None, [name.name, name.type]))
    words = [_argument(each, full=name.name in _WITH_OPTIONS) for each in name.arguments]
    kinds = [each.kind for each in name.arguments]
    if ParameterKind.keyword_only in kinds and ParameterKind.var_positional not in kinds:
        words.insert(kinds.index(ParameterKind.keyword_only), "*")
    if count := kinds.count(ParameterKind.positional_only):
        words.insert(count, "/")
    opening = "async " * ("async" in name.kind) + "classmethod " * ("class method" in name.kind)
    returns = f" -> {name.type}" if name.type not in ("", "None") else ""
    return f"{opening}{name.name}({', '.join(words)}){returns}"


def _argument(argument: Argument, *, full: bool) -> str:
    if stars := _STARS.get(argument.kind):
        return f"{stars}{argument.name}: {argument.type}"
    if argument.default == "..." and argument.kind is ParameterKind.keyword_only and not full:
        return f"{argument.name}=..."
    default = "" if argument.default is None else f" = {argument.default}"
    return f"{argument.name}: {argument.type}{default}"
