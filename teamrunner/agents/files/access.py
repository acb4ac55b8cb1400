"""What an agent file lets its agent use: other programs' tools, rules and patterns, as ours.

Each key only takes away, so none undoes another. Where no exact form of a pattern exists, one that
allows comes out narrower and one that limits wider.
"""

import re
from collections.abc import Container, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import NamedTuple

from teamrunner.agents.definition import MAX_TOOLS
from teamrunner.agents.files.bounded_yaml import Value
from teamrunner.agents.files.header import Fields, flag, folded, shown
from teamrunner.core.errors import TeamConfigError, listed, unknown
from teamrunner.core.text import quote
from teamrunner.core.tool_schema import BUILT_IN
from teamrunner.tools.permissions import Outcome, Permissions

MAX_ENTRY_CHARS = 1_000
MAX_RULES = 1_000

WRITING = ("write", "edit")
_SEARCHING = ("glob", "grep")
_READING = ("read", *_SEARCHING)
# The patterns that stand for every call of a tool.
_WHOLE = (None, "*", "**")
# By strictness.
_OUTCOMES: tuple[Outcome, ...] = ("allow", "ask", "deny")
_MODES = ("default", "manual", "acceptEdits", "auto", "bypassPermissions", "dontAsk", "plan")


class Access:
    """The tools and rules of one definition. It starts with every tool and no rule.

    `copilot` says that the file is Copilot's, where `edit` creates files too.
    """

    def __init__(self, warnings: list[str], *, copilot: bool = False) -> None:
        self.warnings = warnings
        self._copilot = copilot
        self._tools: list[str] | None = None
        # By what becomes of a call that matches none of the tool's patterns.
        self._scopes: dict[Outcome, dict[str, list[str]]] = {"ask": {}, "deny": {}}
        self._limits: dict[Outcome, list[str]] = {"ask": [], "deny": []}

    def built_in(self, name: str) -> tuple[str, ...]:
        """Return the built-in tools that a name in this file stands for, which may be none."""
        return WRITING if self._copilot and name.lower() == "edit" else _built_in(name)

    def only(self, names: Iterable[str]) -> None:
        """Take away every tool but these."""
        kept = dict.fromkeys(names)
        self._tools = [n for n in (kept if self._tools is None else self._tools) if n in kept]

    def scope(self, tool: str, patterns: list[str], otherwise: Outcome) -> None:
        """Deny, or ask about, the calls of a built-in tool that match no pattern."""
        scopes = self._scopes[otherwise]
        earlier = set(scopes.get(tool, patterns))
        scopes[tool] = [pattern for pattern in patterns if pattern in earlier]

    def limit(self, outcome: Outcome, tool: str, pattern: str | None = None) -> None:
        """Deny, or ask about, a tool or the calls of it that match."""
        self._limits[outcome].append(tool if pattern in _WHOLE else f"{tool}({pattern})")

    def limit_other(self, outcome: Outcome, name: str) -> None:
        """Limit a tool that is not built in, or a server's tools, under any name they may have."""
        server = _server_tool(name)
        covered = [name]
        if "*" in name or (server and server[1] == "*"):
            if self._tools is None:
                self.only(BUILT_IN)
                self.warn_of_unnamed(name)
            covered = [each for each in self._tools or () if _covers(name, each)]
        if server and server[1].lower() in BUILT_IN:
            # Its bare name would be the built-in tool's, and the server may go by another here.
            self.limit(outcome, f"mcp__*__{server[1]}")
        for each in (own for tool in covered for own in own_names(tool)):
            # No tool that a model can call has any other character in its name.
            if re.fullmatch(r"[\w-]+", each, re.ASCII):
                self.limit(outcome, each)

    def limit_prefixed(self, outcome: Outcome, name: str, spared: Container[str] = ()) -> None:
        """Limit a tool that may be written `_server_tool`, where either part may hold a `_`."""
        self.limit_other(outcome, name)
        words = name[:200].split("_")
        for tail in ("_".join(words[start:]) for start in range(1, len(words))):
            if tail.lower() not in BUILT_IN and tail not in spared:
                self.limit_other(outcome, tail)

    def warn_of_unnamed(self, name: str) -> None:
        self.warnings.append(
            f"which tools {quote(name)} covers cannot be told, so the agent gets only built-in "
            "tools and those that the file names"
        )

    def result(self) -> tuple[tuple[str, ...] | None, Permissions | None]:
        """Return a definition's `tools` and `permissions`."""
        for otherwise, scopes in self._scopes.items():
            self._align_writing(otherwise)
            for tool, patterns in scopes.items():
                if not patterns:
                    self.limit("deny", tool)
                    self.warnings.append(f"{tool} is withheld: its patterns allow nothing here")
        denied = set(self._limits["deny"])

        def scoped(otherwise: Outcome) -> list[str]:
            scopes = self._scopes[otherwise]
            return [
                f"{tool}({pattern})"
                for tool, patterns in scopes.items()
                if tool not in denied and (otherwise == "ask" or set(_WHOLE).isdisjoint(patterns))
                for pattern in patterns
            ]

        tools = None
        if self._tools is not None:
            named = (name for tool in self._tools for name in own_names(tool))
            tools = tuple(name for name in named if name not in denied)
        lists = (scoped("ask"), self._limits["ask"], self._limits["deny"], scoped("deny"))
        allow, ask, deny, only = (list(dict.fromkeys(each)) for each in lists)
        rules = Permissions(allow=allow, ask=ask, deny=deny, only=only)
        return tools, rules if any(lists) else None

    def _align_writing(self, otherwise: Outcome) -> None:
        # Our patterns for write and edit hold for both, so two different sets would add up.
        write, edit = (self._scopes[otherwise].get(tool) for tool in WRITING)
        if write and edit and set(write) != set(edit):
            self.scope("write", edit, otherwise)
            self.scope("edit", write, otherwise)
            self.warnings.append("write and edit get only the paths that both are allowed")


def read_access(fields: Fields, path: Path, warnings: list[str], *, copilot: bool) -> Access:
    """Apply each key of a Markdown header that bears on tools."""
    access = Access(warnings, copilot=copilot)
    key = "tools" if "tools" in fields else "allowedTools"
    if isinstance(tools := fields.get(key), dict):
        _apply_switches(access, tools)
    elif key in fields:
        _keep_listed(access, key, tools)

    _remove_listed(access, fields.get("disallowedTools"))
    for key in ("permission", "permissions"):
        if (rules := fields.get(key)) is not None:
            _apply_permissions(access, key, rules)
    if mode := fields.text("permissionMode"):
        _apply_mode(access, mode)
    if fields.flag("readonly"):
        access.only(_READING)
    _ask_in_place_of_hooks(access, fields.get("hooks"))
    _keep_opencodes_own_limits(access, path)
    return access


def owner_folder(path: Path) -> str:
    """Name the folder that holds the folder of agents, which tells whose file this is."""
    return path.absolute().parent.parent.name


def _apply_mode(access: Access, written: str) -> None:
    mode = next((each for each in _MODES if folded(each) == folded(written)), None)
    if mode is None:
        raise TeamConfigError(unknown("permissionMode", written, _MODES))
    # With dontAsk, Claude Code runs only what its settings allow, and we do not read those.
    if mode in ("plan", "dontAsk"):
        access.only(_READING)
    if mode == "dontAsk":
        access.warnings.append("permissionMode dontAsk leaves only the tools that read")
    elif mode not in ("plan", "default"):
        access.warnings.append(f"permissionMode {mode} is not honoured: your permissions decide")


def _keep_opencodes_own_limits(access: Access, path: Path) -> None:
    """There, a file of one of these names only amends a built-in agent that cannot write."""
    if path.stem in ("plan", "explore") and owner_folder(path).lstrip(".") == "opencode":
        for tool in WRITING:
            access.limit("deny", tool)
        if path.stem == "explore":
            access.only(_READING)
        access.warnings.append(f"cannot write, like OpenCode's own {path.stem}; else rename it")


def _apply_permissions(access: Access, key: str, rules: Value) -> None:
    if not isinstance(rules, dict) or not any(folded(name) in _OUTCOMES for name in rules):
        _apply_ordered_rules(access, key, rules)
        return
    for name, value in rules.items():
        outcome = next((each for each in _OUTCOMES if each == folded(name)), None)
        if outcome is None:
            raise TeamConfigError(f"{key} mixes allow, ask and deny lists with other keys")
        _apply_rules(access, outcome, f"{key}: {outcome}", value)


# Other programs' names for tools

# A tool that does less than ours, such as Copilot's runTests or NotebookEdit, has no row.
_NAMES = {
    ("read",): "read view readFile read/readFile search/readFile",
    ("write",): "write create createFile edit/createFile",
    ("edit",): "edit MultiEdit str_replace",
    WRITING: "editFiles edit/editFiles patch apply_patch",
    ("glob",): "glob LS list fileSearch listDirectory search/fileSearch search/listDirectory",
    ("grep",): "grep textSearch search/textSearch",
    _SEARCHING: "search",
    ("read", *_SEARCHING): "codebase search/codebase",
    ("bash",): "bash shell execute PowerShell runCommands runInTerminal execute/runInTerminal "
    "runCommands/runInTerminal",
}
_OURS = {name.lower(): tools for tools, names in _NAMES.items() for name in names.split()}
_EDITOR_SETS = frozenset({"read", "edit", "search", "execute", "web", "agent", "vscode"})
_ENTRY = re.compile(r"([^()]+?) ?(?:\((.*)\))?", re.DOTALL)
_CAMEL_OR_MCP = re.compile(r"[A-Z][a-z]+[A-Z]\w*|Task|Agent|Skill|mcp__\S+")


def _built_in(name: str) -> tuple[str, ...]:
    return _OURS.get(name.lower(), ())


def _server_tool(name: str) -> tuple[str, str] | None:
    """Split `mcp__server__tool` or `server/tool`. The tool is `*` for a whole server."""
    if name.startswith("mcp__"):
        server, _, tool = name.removeprefix("mcp__").partition("__")
        return server, tool or "*"
    server, _, tool = name.rpartition("/")
    return (server, tool) if server and tool and server not in _EDITOR_SETS else None


def own_names(name: str) -> tuple[str, ...]:
    """Return what one of the user's tools may be called: a server's tool has two names."""
    found = _server_tool(name)
    if found and "*" not in found[1] and found[1].lower() not in BUILT_IN:
        return tuple(dict.fromkeys((name, f"mcp__{found[0]}__{found[1]}", found[1])))
    return (name,)


def _covers(wildcard: str, name: str) -> bool:
    servers, tool = _server_tool(wildcard), _server_tool(name)
    if servers and tool:
        return all(map(fnmatchcase, tool, servers))
    return fnmatchcase(name.lower(), wildcard.lower())


# Claude Code's and Copilot's lists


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
    return bool(_built_in(name) or _CAMEL_OR_MCP.fullmatch(name))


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


def _keep_listed(access: Access, key: str, value: Value) -> None:
    """Apply `tools`: the agent gets these and no others, each within its patterns."""
    found = entries(key, value)
    if not found and value != []:
        access.warnings.append(f'{key} is empty, so the agent gets none; write "*" for all')
    names: list[str] = []
    others: list[str] = []
    for name, pattern in found:
        ours = access.built_in(name)
        # No pattern can be kept on another tool, so it is not granted under its bare name.
        written = name if pattern in _WHOLE else f"{name}({pattern})"
        names += ours or [written]
        if not ours and name != "*":
            others.append(written)
    if "*" not in names:
        access.only(names)
    _keep_to_patterns(access, found, "deny")
    warn_of_others(access.warnings, others)


def _remove_listed(access: Access, value: Value) -> None:
    """Apply `disallowedTools`. As in Claude Code, one with a pattern removes its whole tool."""
    _apply_rules(access, "deny", "disallowedTools", value)
    for name, pattern in entries("disallowedTools", value, limits=True):
        for tool in access.built_in(name) if pattern not in _WHOLE else ():
            access.limit("deny", tool)
            access.warnings.append(
                f"disallowedTools removes all of {tool}, as in Claude Code; to deny only a "
                f"pattern, write permissions: {{deny: [{name}(...)]}}"
            )


def _ask_in_place_of_hooks(access: Access, hooks: Value) -> None:
    """A PreToolUse hook can refuse a call. It is not run, so the approver has to decide."""
    guards: list[Value] = []
    if isinstance(hooks, dict):
        for event, value in hooks.items():
            if folded(event) == "pretooluse" and value:
                guards += value if isinstance(value, list) else [value]
    elif "pretooluse" in str(hooks).lower():
        guards.append(None)
    for guard in guards:
        matcher = guard.get("matcher") if isinstance(guard, dict) else None
        # Any other matcher is a regular expression, which may match anything.
        plain = isinstance(matcher, str) and re.fullmatch(r"[\w-]+( *[|,] *[\w-]+)*", matcher)
        for name in re.findall(r"[\w-]+", plain[0]) if plain else ["*"]:
            if tools := ("*",) if name == "*" else access.built_in(name):
                for tool in tools:
                    access.limit("ask", tool)
            else:
                access.limit_other("ask", name)
    if guards:
        access.warnings.append("calls that a PreToolUse hook would check need approval")


def _apply_rules(access: Access, outcome: Outcome, key: str, value: Value) -> None:
    """Apply one list of rules."""
    found = entries(key, value, limits=outcome != "allow")
    if outcome == "allow":
        _keep_to_patterns(access, found, "ask")
        return
    others = []
    for name, pattern in found:
        ours = access.built_in(name)
        if not ours:
            access.limit_other(outcome, name)
            others.append(name)
        for tool in ours:
            for each in _from_claude(tool, pattern, limits=True) if pattern else [None]:
                access.limit(outcome, tool, each)
    if others := [name for name in others if name != "*"]:
        access.warnings.append(f"{key} limits no built-in tool by {listed(others)}")


def warn_of_others(warnings: list[str], names: list[str]) -> None:
    if names:
        warnings.append(
            f"not built in, so granted only if you supply a tool of that name: {listed(names)}"
        )


def _keep_to_patterns(
    access: Access, found: list[tuple[str, str | None]], otherwise: Outcome
) -> None:
    scopes: dict[str, list[str]] = {}
    whole = set()
    for name, pattern in found:
        for tool in access.built_in(name):
            if pattern in _WHOLE:
                whole.add(tool)
            else:
                patterns = _from_claude(tool, pattern, limits=False) if pattern else []
                scopes.setdefault(tool, []).extend(patterns)
    for tool, patterns in scopes.items():
        if tool not in whole:
            access.scope(tool, patterns, otherwise)


# OpenCode's maps of booleans and its ordered rules, where the last match wins

_ACTIONS = {tool: (tool,) for tool in BUILT_IN} | {"write": ("edit",), "bash": ("bash", "shell")}
_NOT_TOOLS = ("external_directory", "doom_loop")


class _Rule(NamedTuple):
    action: str
    pattern: str
    outcome: Outcome


def _apply_switches(access: Access, switches: dict[str, Value]) -> None:
    """Apply `tools: {bash: false}`, which changes the tools that it names and leaves the rest."""
    rules = _bounded(
        [
            _Rule(name.strip(), "*", "allow" if flag(f"tools: {quote(name)}", value) else "deny")
            for name, value in switches.items()
        ]
    )
    for tool in BUILT_IN:
        # `write` and `edit` each stand for both, unless the other is set too.
        family = WRITING if tool in WRITING else (tool,)
        named = any(rule.action.lower() == tool for rule in rules)
        bearing = [
            rule
            for rule in rules
            if fnmatchcase(tool, rule.action.lower())
            or (not named and rule.outcome == "deny" and set(_built_in(rule.action)) & set(family))
        ]
        if bearing and bearing[-1].outcome == "deny":
            access.limit("deny", tool)
    _apply_to_others(access, rules)


def _apply_ordered_rules(access: Access, key: str, value: Value) -> None:
    """Apply `permission`: one outcome, a map by tool and pattern, or a list of rules."""
    rules = _bounded(list(_rules(key, value)))
    for tool, actions in _ACTIONS.items():
        own = [r for r in rules if any(fnmatchcase(each, r.action.lower()) for each in actions)]
        _apply_in_order(access, tool, own)
        # OpenCode ignores a key such as `write`. Its limits were meant, but it lifts none.
        aliased = [r for r in rules if tool in _built_in(r.action) and r not in own]
        _apply_in_order(access, tool, aliased)
    _apply_to_others(access, rules)


def _apply_in_order(access: Access, tool: str, rules: list[_Rule]) -> None:
    last = max((n for n, rule in enumerate(rules) if rule.pattern in _WHOLE), default=-1)
    rest = rules[last].outcome if last >= 0 else "allow"
    if any(rule.pattern not in _WHOLE and rule.outcome != rest for rule in rules[: max(last, 0)]):
        access.warnings.append(f'the rules for {tool} before its last "*" have no effect')
    outcomes = {rule.pattern: rule.outcome for rule in rules[last + 1 :]}

    # The patterns that are excepted from the rule for the rest.
    spared: list[str] = []
    limiting: list[str] = []
    for pattern, outcome in outcomes.items():
        ours = _from_opencode(tool, pattern, limits=outcome != "allow")
        if outcome != "allow":
            limiting.append(pattern)
            for each in ours:
                access.limit(outcome, tool, each)
            if (outcome, rest) == ("ask", "deny"):
                spared += _from_opencode(tool, pattern, limits=False)
            continue
        spared += ours
        if wider := next((each for each in limiting if fnmatchcase(pattern, each)), None):
            access.warnings.append(f"{quote(pattern)} cannot be an exception to {quote(wider)}")

    if rest != "allow" and not spared:
        access.limit(rest, tool)
    elif rest != "allow":
        access.scope(tool, spared, rest)
        for path in spared if tool != "bash" else ():
            # Our pattern would also cover what is in a folder of that name, and theirs does not.
            if not path.endswith("*") and not any(each.startswith(f"{path}/") for each in spared):
                access.limit(rest, tool, f"{path}/*")


def _apply_to_others(access: Access, rules: list[_Rule]) -> None:
    """Apply the rules to the user's own and MCP tools."""
    wild = [rule for rule in rules if "*" in rule.action]
    named = {
        rule.action: _strictest([each for each in rules if fnmatchcase(rule.action, each.action)])
        for rule in rules
        if "*" not in rule.action and not _built_in(rule.action) and rule.action not in _NOT_TOOLS
    }
    opened = [n for n, rule in enumerate(wild) if rule == ("*", "*", "allow")]
    limits = [r for r in wild[opened[-1] if opened else 0 :] if r.outcome != "allow"]
    if limits:
        access.only([*BUILT_IN, *named])
        if limits[-1] != ("*", "*", "deny"):
            access.warn_of_unnamed(limits[-1].action)
    for name, outcome in named.items():
        if outcome != "allow":
            access.limit_prefixed(outcome, name, spared=named)


def _strictest(rules: list[_Rule]) -> Outcome:
    """Only built-in tools take patterns, so any other gets the strictest rule still in force."""
    last = max((n for n, rule in enumerate(rules) if rule.pattern in _WHOLE), default=0)
    return max((rule.outcome for rule in rules[last:]), key=_OUTCOMES.index, default="deny")


def _rules(key: str, value: Value) -> Iterator[_Rule]:
    if isinstance(value, list):
        for item in value:
            if not isinstance(item, dict) or set(item) != {"action", "resource", "effect"}:
                raise TeamConfigError(f"each rule in {key} needs action, resource and effect")
            yield _rule(key, item["action"], item["resource"], item["effect"])
    elif isinstance(value, dict):
        for action, inner in value.items():
            for pattern, effect in inner.items() if isinstance(inner, dict) else [("*", inner)]:
                yield _rule(key, action, pattern, effect)
    else:
        yield _rule(key, "*", "*", value)


def _rule(key: str, action: Value, pattern: Value, effect: Value) -> _Rule:
    if not isinstance(action, str) or len(action.split()) != 1:
        raise TeamConfigError(f"{key} has {shown(action)} where a tool's name belongs")
    if not isinstance(pattern, str) or not pattern.strip():
        raise TeamConfigError(f"{key} has {shown(pattern)} where a pattern belongs")
    for outcome in _OUTCOMES:
        if isinstance(effect, str) and effect.strip().lower() == outcome:
            return _Rule(action.strip(), pattern.strip(), outcome)
    raise TeamConfigError(
        f"{key} for {quote(action)} must be allow, ask or deny, not {shown(effect)}"
    )


def _bounded(rules: list[_Rule]) -> list[_Rule]:
    longest = max((len(text) for rule in rules for text in rule), default=0)
    if len(rules) > MAX_RULES or longest > MAX_ENTRY_CHARS:
        raise TeamConfigError(f"keep to {MAX_RULES:,} rules of {MAX_ENTRY_CHARS:,} characters")
    return rules


# Path and command patterns

_OUTSIDE = ("//", "~", "$HOME")
_MAX_INNER_STARS = 3
_MAX_FOLDERS = 32


def _from_claude(tool: str, pattern: str, *, limits: bool) -> list[str]:
    """Claude Code matches commands as we do, and paths as .gitignore does."""
    if tool == "bash":
        return [pattern]
    if limits:
        pattern = _only_stars(pattern.replace("\\", "/"))
        return _inside_any_root(pattern) if pattern.startswith(_OUTSIDE) else [pattern]
    return [] if pattern.startswith(_OUTSIDE) or _is_odd(pattern) else [pattern]


def _from_opencode(tool: str, pattern: str, *, limits: bool) -> list[str]:
    """OpenCode matches the whole value; its `*` crosses folders, and `?` is one character."""
    if tool == "bash":
        # Here a final `:*` is a colon and any text, as in `npm run test:*`, not our short form.
        exact = re.sub(r":\*$", ":**", pattern)
        return [*dict.fromkeys((exact.replace("?", "*"), pattern))] if limits else [exact]
    if limits and tool in _SEARCHING and not re.search(r"[./]", pattern):
        # There it limits what is searched for, which our rules cannot see.
        return ["*"]
    pattern = pattern.replace("\\", "/").removeprefix("./")
    outside = pattern.startswith(("/", *_OUTSIDE)) or pattern[1:3] == ":/"
    if not limits:
        # There `**` is only `*` twice, so `**/*.md` needs a folder.
        single = re.sub(r"\*+", "*", pattern)
        return [] if outside or _is_odd(pattern) else [_crossing_folders(single)]
    pattern = _only_stars(pattern)
    forms = _inside_any_root(pattern) if outside else [pattern]
    return [wide for form in forms for wide in _every_crossing(form)]


def _is_odd(pattern: str) -> bool:
    return "\\" in pattern or ".." in pattern.split("/")


def _only_stars(pattern: str) -> str:
    return re.sub(r"(?:\?|\[[^\[\]/]*\]|\{[^{}/]*\})+", "*", pattern)


def _inside_any_root(pattern: str) -> list[str]:
    """The workspace is not known yet, so take each folder of an absolute path for its root."""
    names = [name for name in pattern.split("/") if name][-_MAX_FOLDERS:]
    tails = ("/".join(names[start:]) for start in range(len(names)))
    return [f"/{tail}" for tail in tails if tail.strip("*/")]


def _crossing_folders(pattern: str) -> str:
    """Anchor a pattern, and let a `*` that opens a name stand for folders too."""
    names = pattern.strip("/").split("/")
    path = "/".join(f"**/{name}" if name[:1] == "*" and name != "**" else name for name in names)
    return "/" + re.sub(r"(?:\*\*/)+", "**/", path)


def _every_crossing(pattern: str) -> list[str]:
    pattern = re.sub(r"(?<![^/])\*+(?=/)", "**", pattern)
    pieces = re.split(r"(?<=[^/*])\*+(?=[^*])", pattern)
    if len(pieces) > _MAX_INNER_STARS + 1:
        return [_crossing_folders(pieces[0] + "*")]
    return [
        _crossing_folders("".join(map(str.__add__, pieces, (*stars, ""))))
        for stars in product(("*", "*/*"), repeat=len(pieces) - 1)
    ]
