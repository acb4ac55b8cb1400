"""Claude Code's and Copilot's lists of tools and rules."""

import re

from teamrunner.agents.files.access import WHOLE, Access
from teamrunner.agents.files.bounded_yaml import Value
from teamrunner.agents.files.fields import folded
from teamrunner.agents.files.patterns import from_claude
from teamrunner.agents.files.tool_names import built_in, entries
from teamrunner.core.errors import listed
from teamrunner.tools.permissions import Outcome


def keep_listed(access: Access, key: str, value: Value, *, copilot: bool) -> None:
    """Apply `tools`: the agent gets these and no others, each within its patterns."""
    found = entries(key, value)
    if not found and value != []:
        access.warnings.append(f'{key} is empty, so the agent gets none; write "*" for all')
    names: list[str] = []
    others: list[str] = []
    for name, pattern in found:
        ours = built_in(name, copilot=copilot)
        # No pattern can be kept on another tool, so it is not granted under its bare name.
        written = name if pattern in WHOLE else f"{name}({pattern})"
        names += ours or [written]
        if not ours and name != "*":
            others.append(written)
    if "*" not in names:
        access.only(names)
    _keep_to_patterns(access, found, "deny", copilot)
    warn_of_others(access.warnings, others)


def remove_listed(access: Access, value: Value, *, copilot: bool) -> None:
    """Apply `disallowedTools`. As in Claude Code, one with a pattern removes its whole tool."""
    apply_rules(access, "deny", "disallowedTools", value, copilot=copilot)
    for name, pattern in entries("disallowedTools", value, limits=True):
        for tool in built_in(name, copilot=copilot) if pattern not in WHOLE else ():
            access.limit("deny", tool)
            access.warnings.append(
                f"disallowedTools removes all of {tool}, as in Claude Code; to deny only a "
                f"pattern, write permissions: {{deny: [{name}(...)]}}"
            )


def ask_in_place_of_hooks(access: Access, hooks: Value, *, copilot: bool) -> None:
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
            if tools := ("*",) if name == "*" else built_in(name, copilot=copilot):
                for tool in tools:
                    access.limit("ask", tool)
            else:
                access.limit_other("ask", name)
    if guards:
        access.warnings.append("calls that a PreToolUse hook would check need approval")


def apply_rules(access: Access, outcome: Outcome, key: str, value: Value, *, copilot: bool) -> None:
    """Apply one list of rules."""
    found = entries(key, value, limits=outcome != "allow")
    if outcome == "allow":
        _keep_to_patterns(access, found, "ask", copilot)
        return
    others = []
    for name, pattern in found:
        ours = built_in(name, copilot=copilot)
        if not ours:
            access.limit_other(outcome, name)
            others.append(name)
        for tool in ours:
            for each in from_claude(tool, pattern, limits=True) if pattern else [None]:
                access.limit(outcome, tool, each)
    if others := [name for name in others if name != "*"]:
        access.warnings.append(f"{key} limits no built-in tool by {listed(others)}")


def warn_of_others(warnings: list[str], names: list[str]) -> None:
    if names:
        warnings.append(
            f"not built in, so granted only if you supply a tool of that name: {listed(names)}"
        )


def _keep_to_patterns(
    access: Access, found: list[tuple[str, str | None]], otherwise: Outcome, copilot: bool
) -> None:
    scopes: dict[str, list[str]] = {}
    whole = set()
    for name, pattern in found:
        for tool in built_in(name, copilot=copilot):
            if pattern in WHOLE:
                whole.add(tool)
            else:
                patterns = from_claude(tool, pattern, limits=False) if pattern else []
                scopes.setdefault(tool, []).extend(patterns)
    for tool, patterns in scopes.items():
        if tool not in whole:
            access.scope(tool, patterns, otherwise)
