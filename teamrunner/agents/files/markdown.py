"""Definitions in Markdown, as Claude Code, Copilot and OpenCode have them.

People mix the three in one folder and even in one file, so each key is read by its shape.
"""

import re
from pathlib import Path

from teamrunner.agents.definition import AgentDefinition
from teamrunner.agents.files import opencode, tool_lists
from teamrunner.agents.files.access import Access
from teamrunner.agents.files.bounded_yaml import Value
from teamrunner.agents.files.fields import Fields, folded
from teamrunner.agents.files.front_matter import split_front_matter
from teamrunner.agents.files.tool_names import SEARCHING
from teamrunner.core.errors import TeamConfigError
from teamrunner.tools.permissions import Outcome

_OTHER_KINDS = re.compile(r"(readme|skill|.*\.(instructions|prompt))\.\w+", re.IGNORECASE)
_COPILOT_ENDING = re.compile(r"\.(agent|chatmode)$", re.IGNORECASE)
_SIGNS_OF_AN_AGENT = ("name", "description", "tools", "model", "mode", "permission", "permissions")
_LISTS: dict[str, Outcome] = {"allow": "allow", "ask": "ask", "deny": "deny"}


def read_markdown(path: Path, text: str, warnings: list[str]) -> AgentDefinition:
    """Return the file's definition, or raise `TeamConfigError` with the cause."""
    if _OTHER_KINDS.fullmatch(path.name):
        raise TeamConfigError("not an agent definition, by its name")
    header, body = split_front_matter(text)
    fields = Fields(header)
    if not any(key in fields for key in _SIGNS_OF_AN_AGENT):
        raise TeamConfigError("not an agent definition: its header has no name or description")
    if fields.flag("disable") or fields.flag("disabled"):
        raise TeamConfigError("disabled in its header")

    if fields.get("hooks"):
        warnings.append("hooks are not run, so no check that they make holds")
    if fields.get("mcpServers"):
        warnings.append("the MCP servers that it names are not started")
    copilot = bool(_COPILOT_ENDING.search(path.stem)) or path.parent.parent.name == ".github"
    tools, permissions = _access(fields, warnings, copilot).result()
    prompt = body or fields.text("prompt")
    if not prompt:
        warnings.append("has no prompt after its header")
    return AgentDefinition(
        name=fields.text("name") or _COPILOT_ENDING.sub("", path.stem).strip(),
        description=fields.text("description"),
        prompt=prompt,
        tools=tools,
        permissions=permissions,
        model=fields.model("model"),
        max_steps=fields.count("maxTurns", "steps", "maxSteps"),
    )


def _access(fields: Fields, warnings: list[str], copilot: bool) -> Access:
    access = Access(warnings)
    key = "tools" if "tools" in fields else "allowedTools"
    if isinstance(tools := fields.get(key), dict):
        opencode.apply_switches(access, tools)
    elif key in fields:
        tool_lists.keep_listed(access, key, tools, copilot=copilot)

    denied = fields.get("disallowedTools")
    tool_lists.apply_rules(access, "deny", "disallowedTools", denied, copilot=copilot)
    for key in ("permission", "permissions"):
        if (rules := fields.get(key)) is not None:
            _apply_permissions(access, key, rules, copilot)
    if fields.text("permissionMode").lower() == "plan" or fields.flag("readonly"):
        access.only(("read", *SEARCHING))
    return access


def _apply_permissions(access: Access, key: str, rules: Value, copilot: bool) -> None:
    if isinstance(rules, dict) and any(folded(name) in _LISTS for name in rules):
        for name, value in rules.items():
            if folded(name) not in _LISTS:
                raise TeamConfigError(f"{key} mixes allow, ask and deny lists with other keys")
            outcome = _LISTS[folded(name)]
            tool_lists.apply_rules(access, outcome, f"{key}: {outcome}", value, copilot=copilot)
    else:
        opencode.apply_permission(access, key, rules)
