"""Definitions in YAML: our own form, and CrewAI's agents.yaml."""

import re
from pathlib import Path

from teamrunner.agents.definition import AgentDefinition
from teamrunner.agents.files.access import Access
from teamrunner.agents.files.bounded_yaml import Value
from teamrunner.agents.files.fields import Fields, folded, shown
from teamrunner.agents.files.tool_lists import warn_of_others
from teamrunner.agents.files.tool_names import entries, own_names
from teamrunner.core.errors import TeamConfigError, listed, unknown
from teamrunner.tools.permissions import Permissions
from teamrunner.tools.rules import BUILT_IN

_KEYS = ("name", "description", "prompt", "tools", "permissions", "model", "max_steps")
_LISTS = ("allow", "ask", "deny", "only")
_APPROVAL = "tools_requiring_approval"
_CREW_MAX_ITER = 25
_PLACEHOLDER = re.compile(r"\{[A-Za-z_][\w-]*\}")


def crew_entries(document: Value) -> dict[str, dict[str, Value]]:
    """Return the agents of a CrewAI file by name, or nothing for any other document."""
    return {
        name: entry
        for name, entry in (document.items() if isinstance(document, dict) else ())
        if isinstance(entry, dict) and {"role", "goal", "backstory"} & set(map(folded, entry))
    }


def read_crew_entry(name: str, entry: dict[str, Value], warnings: list[str]) -> AgentDefinition:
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
        tools=_tools(fields, warnings),
        permissions=access.result()[1],
        model=fields.model("llm"),
        max_steps=fields.count("max_iter") or _CREW_MAX_ITER,
    )
    fields.warn_of_unread(warnings)
    return definition


def read_own(path: Path, document: Value, warnings: list[str]) -> AgentDefinition:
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
        tools=_tools(fields, warnings) if "tools" in fields else None,
        permissions=_permissions(fields.get("permissions")),
        model=fields.model("model"),
        max_steps=fields.count("max_steps"),
    )


def _tools(fields: Fields, warnings: list[str]) -> list[str] | None:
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
