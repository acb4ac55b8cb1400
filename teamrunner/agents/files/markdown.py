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
from teamrunner.agents.files.tool_names import SEARCHING, WRITING
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.tools.permissions import Outcome

_OTHER_KINDS = re.compile(r"(readme|skill|.*\.(instructions|prompt))\.\w+", re.IGNORECASE)
_COPILOT_ENDING = re.compile(r"\.(agent|chatmode)$", re.IGNORECASE)
_SIGNS_OF_AN_AGENT = ("name", "description", "tools", "model", "mode", "permission", "permissions")
_LISTS: dict[str, Outcome] = {"allow": "allow", "ask": "ask", "deny": "deny"}
_READING = ("read", *SEARCHING)
_MODES = ("default", "manual", "acceptEdits", "auto", "bypassPermissions", "dontAsk", "plan")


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

    if hooks := fields.get("hooks"):
        warnings.append("hooks are not run")
    if fields.get("mcpServers"):
        warnings.append("the MCP servers that it names are not started")
    copilot = bool(_COPILOT_ENDING.search(path.stem)) or _home(path) == ".github"
    access = _access(fields, warnings, copilot)
    tool_lists.ask_in_place_of_hooks(access, hooks, copilot=copilot)
    _keep_opencodes_own_limits(access, path)
    tools, permissions = access.result()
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


def _home(path: Path) -> str:
    """Name the folder that holds the folder of agents, which tells whose file this is."""
    return path.absolute().parent.parent.name


def _access(fields: Fields, warnings: list[str], copilot: bool) -> Access:
    access = Access(warnings)
    key = "tools" if "tools" in fields else "allowedTools"
    if isinstance(tools := fields.get(key), dict):
        opencode.apply_switches(access, tools)
    elif key in fields:
        tool_lists.keep_listed(access, key, tools, copilot=copilot)

    tool_lists.remove_listed(access, fields.get("disallowedTools"), copilot=copilot)
    for key in ("permission", "permissions"):
        if (rules := fields.get(key)) is not None:
            _apply_permissions(access, key, rules, copilot)
    if mode := fields.text("permissionMode"):
        _apply_mode(access, mode)
    if fields.flag("readonly"):
        access.only(_READING)
    return access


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
    if path.stem in ("plan", "explore") and _home(path).lstrip(".") == "opencode":
        for tool in WRITING:
            access.limit("deny", tool)
        if path.stem == "explore":
            access.only(_READING)
        access.warnings.append(f"cannot write, like OpenCode's own {path.stem}; else rename it")


def _apply_permissions(access: Access, key: str, rules: Value, copilot: bool) -> None:
    if isinstance(rules, dict) and any(folded(name) in _LISTS for name in rules):
        for name, value in rules.items():
            if folded(name) not in _LISTS:
                raise TeamConfigError(f"{key} mixes allow, ask and deny lists with other keys")
            outcome = _LISTS[folded(name)]
            tool_lists.apply_rules(access, outcome, f"{key}: {outcome}", value, copilot=copilot)
    else:
        opencode.apply_permission(access, key, rules)
