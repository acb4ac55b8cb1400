"""What Claude Code, Copilot and OpenCode call their tools, and which of ours each name means."""

import re

from teamrunner.agents.definition import MAX_TOOLS
from teamrunner.agents.files.bounded_yaml import Value
from teamrunner.agents.files.fields import shown
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.text import quote
from teamrunner.tools.rules import BUILT_IN

MAX_ENTRY_CHARS = 1_000

WRITING = ("write", "edit")
SEARCHING = ("glob", "grep")

# A tool that does less than ours, such as Copilot's runTests or NotebookEdit, has no row.
_NAMES = {
    ("read",): "read view readFile read/readFile search/readFile",
    ("write",): "write create createFile edit/createFile",
    ("edit",): "edit MultiEdit str_replace",
    WRITING: "editFiles edit/editFiles patch apply_patch",
    ("glob",): "glob LS list fileSearch listDirectory search/fileSearch search/listDirectory",
    ("grep",): "grep textSearch search/textSearch",
    SEARCHING: "search",
    ("read", *SEARCHING): "codebase search/codebase",
    ("bash",): "bash shell execute PowerShell runCommands runInTerminal execute/runInTerminal "
    "runCommands/runInTerminal",
}
_OURS = {name.lower(): tools for tools, names in _NAMES.items() for name in names.split()}
_EDITOR_SETS = frozenset({"read", "edit", "search", "execute", "web", "agent", "vscode"})
_ENTRY = re.compile(r"([^()]+?) ?(?:\((.*)\))?", re.DOTALL)
_CAMEL_OR_MCP = re.compile(r"[A-Z][a-z]+[A-Z]\w*|Task|Agent|Skill|mcp__\S+")


def built_in(name: str, *, copilot: bool = False) -> tuple[str, ...]:
    """Return the built-in tools that a foreign name stands for, which may be none."""
    if copilot and name.lower() == "edit":
        return WRITING
    return _OURS.get(name.lower(), ())


def server_tool(name: str) -> tuple[str, str] | None:
    """Split `mcp__server__tool` or `server/tool`. The tool is `*` for a whole server."""
    if name.startswith("mcp__"):
        server, _, tool = name.removeprefix("mcp__").partition("__")
        return server, tool or "*"
    server, _, tool = name.rpartition("/")
    return (server, tool) if server and tool and server not in _EDITOR_SETS else None


def own_names(name: str) -> tuple[str, ...]:
    """Return what one of the user's tools may be called: a server's tool has two names."""
    found = server_tool(name)
    if found and "*" not in found[1] and found[1].lower() not in BUILT_IN:
        return tuple(dict.fromkeys((name, f"mcp__{found[0]}__{found[1]}", found[1])))
    return (name,)


def entries(key: str, value: Value, *, limits: bool = False) -> list[tuple[str, str | None]]:
    """Read `Read, Bash(git diff:*)`, or a list of the same, as names with their patterns."""
    items = value if isinstance(value, list) else [value]
    for item in items:
        if isinstance(item, list | dict):
            raise TeamConfigError(f"{key} must hold names, not {shown(item)}")
    # Joined first, because YAML cuts a list in brackets at the commas inside a pattern too.
    text = ",".join(item for item in items if isinstance(item, str))
    found: list[tuple[str, str | None]] = []
    for part in _split(text, ",;|\n"):
        # YAML folds an unevenly indented list into "Read - Grep".
        words = [word for word in _split(part, " \t\xa0") if word != "-"]
        # Spaces separate names too, but "Read but no Bash" grants neither.
        for entry in words if limits or all(map(_is_tool, words)) else [part]:
            if not (match := _ENTRY.fullmatch(entry.strip("'\"`"))):
                raise TeamConfigError(f"{key} has {quote(entry)}; write Tool or Tool(pattern)")
            found += [(match[1], pattern) for pattern in _patterns(match[2])]
            if len(found) > MAX_TOOLS or len(entry) > MAX_ENTRY_CHARS:
                raise TeamConfigError(
                    f"{key} takes up to {MAX_TOOLS:,} entries of {MAX_ENTRY_CHARS:,} characters"
                )
    return found


def _is_tool(word: str) -> bool:
    name = word.partition("(")[0].strip()
    return bool(built_in(name) or _CAMEL_OR_MCP.fullmatch(name))


def _patterns(text: str | None) -> list[str | None]:
    if text is None:
        return [None]
    parts = [part.strip() for part in text.split(",")]
    return [*parts] if all(part.endswith("*") for part in parts) else [text.strip()]


def _split(text: str, separators: str) -> list[str]:
    """Split outside parentheses."""
    parts, start, depth = [], 0, 0
    for index, char in enumerate(text):
        depth += (char == "(") - (char == ")")
        if char in separators and depth == 0 and text[index : index + 2] != " (":
            parts.append(text[start:index])
            start = index + 1
    if depth:
        raise TeamConfigError(f"the parentheses in {quote(text[start:].strip())} do not match")
    return [part.strip() for part in (*parts, text[start:]) if part.strip()]
