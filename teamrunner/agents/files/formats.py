"""Finding agent files, and reading each format. One bad file stops no other.

The formats are Markdown as Claude Code, Copilot and OpenCode have it, CrewAI's agents.yaml, and our
own YAML.
"""

import os
import re
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

from teamrunner.agents.definition import BUILTIN, AgentDefinition
from teamrunner.agents.files.access import (
    WRITING,
    Access,
    entries,
    own_names,
    owner_folder,
    read_access,
    warn_of_others,
)
from teamrunner.agents.files.bounded_yaml import Value, parse_yaml, read_text
from teamrunner.agents.files.header import Fields, folded, shown, split_front_matter
from teamrunner.core.errors import TeamConfigError, listed, unknown
from teamrunner.core.text import quote
from teamrunner.core.tool_schema import BUILT_IN
from teamrunner.tools.permissions import Gate, Permissions

SUFFIXES = (".md", ".markdown", ".yaml", ".yml")
MAX_FILES = 10_000
MAX_ENTRIES = 200_000

# Other people's code and copies of the project, which may hold agents that are not the user's.
_NEVER_ENTERED = frozenset({".git", ".venv", "venv", "node_modules", "site-packages", "__MACOSX"})


def read_definitions(
    root: Path,
) -> tuple[list[tuple[Path, AgentDefinition]], list[tuple[Path, str]], list[str]]:
    """Read a file or a folder. Return its definitions, what was skipped and why, and warnings."""
    files, unlisted = _find_files(root) if os.path.isdir(root) else ([root], {})
    found, skipped, all_warnings = [], list(unlisted.items()), []
    for path in files:
        try:
            readers = _readers(path)
        except TeamConfigError as error:
            skipped.append((path, str(error)))
            continue
        for label, read in readers:
            warnings: list[str] = []
            try:
                definition = read(warnings)
            except TeamConfigError as error:
                skipped.append((path, f"{label}{error}"))
            else:
                found.append((path, definition))
                warnings += _gains_over_built_in(definition)
                all_warnings += [f"{path}: {label}{each}" for each in dict.fromkeys(warnings)]
    return found, skipped, all_warnings


def _find_files(root: Path) -> tuple[list[Path], dict[Path, str]]:
    """Return the files under a folder, shallowest first, and why any folder was not listed.

    Links are followed, and what is reached twice is taken once. Raises `TeamConfigError` for a
    folder that holds too much.
    """
    files: list[Path] = []
    unlisted: dict[Path, str] = {}
    seen = {os.path.realpath(root)}
    folders = deque([root])
    count = 0
    while folders:
        folder = folders.popleft()
        try:
            names = os.listdir(folder)
        except OSError as error:
            unlisted[folder] = f"cannot be read: {error.strerror}"
            continue
        if (count := count + len(names)) > MAX_ENTRIES:
            raise _too_many(root, f"{MAX_ENTRIES:,} files and folders")
        for name in sorted(set(names) - _NEVER_ENTERED):
            path = folder / name
            is_folder = os.path.isdir(path)
            wanted = is_folder or name.lower().endswith(SUFFIXES)
            if wanted and (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                (folders if is_folder else files).append(path)
        if len(files) > MAX_FILES:
            raise _too_many(root, f"{MAX_FILES:,} Markdown and YAML files")
    return files, unlisted


def _too_many(root: Path, what: str) -> TeamConfigError:
    return TeamConfigError(f"{root} holds over {what}; load the folder that has the agents")


def _readers(path: Path) -> list[tuple[str, Callable[[list[str]], AgentDefinition]]]:
    """Return, for each agent in a file, a label for messages and a function that reads it."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise TeamConfigError(f"not an agent file: its name ends in none of {', '.join(SUFFIXES)}")
    text = read_text(path)
    if suffix not in (".yaml", ".yml"):
        return [("", partial(_read_markdown, path, text))]
    document = parse_yaml(text)
    return [
        (f"{quote(name)}: ", partial(_read_crewai, name, entry))
        for name, entry in _crewai_agents(document).items()
    ] or [("", partial(_read_own, path, document))]


def _gains_over_built_in(definition: AgentDefinition) -> list[str]:
    """Whoever asks for "reviewer" may count on its being unable to change what it judges."""
    tools = BUILT_IN if definition.tools is None else definition.tools
    gate = Gate(definition.permissions)
    gained = [name for name in (*WRITING, "bash") if name in tools and not gate.denies_all(name)]
    if gained and any(each.name == definition.name and each.tools for each in BUILTIN):
        return [
            f"replaces the built-in {definition.name}, which only reads, and has {listed(gained)}"
        ]
    return []


# Markdown

_OTHER_KINDS = re.compile(r"(readme|skill|.*\.(instructions|prompt))\.\w+", re.IGNORECASE)
_COPILOT_ENDING = re.compile(r"\.(agent|chatmode)$", re.IGNORECASE)
_SIGNS_OF_AN_AGENT = ("name", "description", "tools", "model", "mode", "permission", "permissions")


def _read_markdown(path: Path, text: str, warnings: list[str]) -> AgentDefinition:
    """People mix the three programs' keys even in one file, so each is read by its shape."""
    if _OTHER_KINDS.fullmatch(path.name):
        raise TeamConfigError("not an agent definition, by its name")
    header, body = split_front_matter(text)
    fields = Fields(header)
    if not any(key in fields for key in _SIGNS_OF_AN_AGENT):
        raise TeamConfigError("not an agent definition: its header has no name or description")
    if fields.flag("disable") or fields.flag("disabled"):
        raise TeamConfigError("disabled in its header")

    if fields.get("hooks"):
        warnings.append("hooks are not run")
    if fields.get("mcpServers"):
        warnings.append("the MCP servers that it names are not started")
    copilot = bool(_COPILOT_ENDING.search(path.stem)) or owner_folder(path) == ".github"
    tools, permissions = read_access(fields, path, warnings, copilot=copilot).result()
    prompt = body or fields.text("prompt")
    if not prompt:
        warnings.append("has no prompt after its header")
    definition = AgentDefinition(
        name=fields.text("name") or _COPILOT_ENDING.sub("", path.stem).strip(),
        description=fields.text("description"),
        prompt=prompt,
        tools=tools,
        permissions=permissions,
        model=fields.model("model"),
        max_steps=fields.count("maxTurns", "steps", "maxSteps"),
    )
    fields.warn_of_unread(warnings)
    return definition


# YAML

_KEYS = ("name", "description", "prompt", "tools", "permissions", "model", "max_steps")
_LISTS = ("allow", "ask", "deny", "only")
_APPROVAL = "tools_requiring_approval"
_CREWAI_MAX_ITER = 25
_PLACEHOLDER = re.compile(r"\{[A-Za-z_][\w-]*\}")


def _crewai_agents(document: Value) -> dict[str, dict[str, Value]]:
    """Return the agents of a CrewAI file by name, or nothing for any other document."""
    return {
        name: entry
        for name, entry in (document.items() if isinstance(document, dict) else ())
        if isinstance(entry, dict) and {"role", "goal", "backstory"} & set(map(folded, entry))
    }


def _read_crewai(name: str, entry: dict[str, Value], warnings: list[str]) -> AgentDefinition:
    fields = Fields(entry)
    role, goal, backstory = map(fields.text, ("role", "goal", "backstory"))
    if not role:
        raise TeamConfigError("has no role")
    parts = f"Your role: {role}", backstory, goal and f"Your goal: {goal}"
    prompt = "\n\n".join(filter(None, parts))
    if holes := dict.fromkeys(_PLACEHOLDER.findall(prompt)):
        warnings.append(f"placeholders are not filled in: {listed(holes)}")
    # CrewAI gives an agent no tool that its file or its Python code does not name.
    if "tools" not in fields:
        warnings.append("names no tools, so it gets none")
    access = Access(warnings)
    for tool, _ in entries(_APPROVAL, fields.get(_APPROVAL), limits=True):
        access.limit_prefixed("ask", tool.lower() if tool.lower() in BUILT_IN else tool)
    definition = AgentDefinition(
        name=name.strip(),
        description=f"{role}: {goal}" if goal else role,
        prompt=prompt,
        tools=_yaml_tools(fields, warnings),
        permissions=access.result()[1],
        model=fields.model("llm"),
        max_steps=fields.count("max_iter") or _CREWAI_MAX_ITER,
    )
    fields.warn_of_unread(warnings)
    return definition


def _read_own(path: Path, document: Value, warnings: list[str]) -> AgentDefinition:
    """Return a definition in our own form, where any unknown key is a mistake."""
    known = set(map(folded, _KEYS))
    keys = set(map(folded, document)) if isinstance(document, dict) else set()
    if not isinstance(document, dict) or not (
        "prompt" in keys or len(keys & known) * 2 > len(keys)
    ):
        raise TeamConfigError(
            "not an agent definition: it has no prompt, and no agent with a role as in CrewAI"
        )
    for key in document:
        if folded(key) not in known:
            raise TeamConfigError(unknown("key", key, _KEYS))
    fields = Fields(document)
    return AgentDefinition(
        name=fields.text("name") or path.stem,
        description=fields.text("description"),
        prompt=fields.text("prompt"),
        tools=_yaml_tools(fields, warnings) if "tools" in fields else None,
        permissions=_permissions(fields.get("permissions")),
        model=fields.model("model"),
        max_steps=fields.count("max_steps"),
    )


def _yaml_tools(fields: Fields, warnings: list[str]) -> list[str] | None:
    """Take names as they are: in these forms `search` is the user's tool, not Copilot's."""
    if "tools" in fields and fields.get("tools") is None:
        warnings.append('tools is empty, so the agent gets none; write "*" for all')
    names = []
    for name, pattern in entries("tools", fields.get("tools")):
        if pattern and name.lower() in BUILT_IN:
            raise TeamConfigError(f"tools takes names; give {name}'s pattern under permissions")
        names.append(name.lower() if name.lower() in BUILT_IN else name)
    if "*" in names:
        return None
    warn_of_others(warnings, [name for name in names if name not in BUILT_IN])
    return [own for name in names for own in own_names(name)]


def _permissions(value: Value) -> Permissions | None:
    if value is None:
        return None
    if not isinstance(value, dict):
        raise TeamConfigError(
            f"permissions takes allow, ask, deny and only lists, not {shown(value)}"
        )
    lists: dict[str, list[str]] = {}
    for key, rules in value.items():
        if key not in _LISTS:
            raise TeamConfigError(unknown("list of permissions", key, _LISTS))
        for rule in rules if isinstance(rules, list) else [rules] if rules else []:
            if not isinstance(rule, str):
                raise TeamConfigError(f"{key} has {shown(rule)} for a rule; put the rule in quotes")
            lists.setdefault(key, []).append(rule)
    return Permissions(**lists)
