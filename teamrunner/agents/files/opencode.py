"""OpenCode's maps of booleans and its ordered rules, where the last match wins."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from teamrunner.agents.files.access import WHOLE, Access
from teamrunner.agents.files.bounded_yaml import Value
from teamrunner.agents.files.fields import flag, shown
from teamrunner.agents.files.patterns import from_opencode
from teamrunner.agents.files.tool_names import MAX_ENTRY_CHARS, WRITING, built_in
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.text import quote
from teamrunner.tools.permissions import Outcome
from teamrunner.tools.rules import BUILT_IN

MAX_RULES = 1_000

# By strictness.
_OUTCOMES: tuple[Outcome, ...] = ("allow", "ask", "deny")
_ACTIONS = {tool: (tool,) for tool in BUILT_IN} | {"write": ("edit",), "bash": ("bash", "shell")}
_NOT_TOOLS = ("external_directory", "doom_loop")


class _Rule(NamedTuple):
    action: str
    pattern: str
    outcome: Outcome


def apply_switches(access: Access, switches: dict[str, Value]) -> None:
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
            or (not named and rule.outcome == "deny" and set(built_in(rule.action)) & set(family))
        ]
        if bearing and bearing[-1].outcome == "deny":
            access.limit("deny", tool)
    _apply_to_others(access, rules)


def apply_permission(access: Access, key: str, value: Value) -> None:
    """Apply `permission`: one outcome, a map by tool and pattern, or a list of rules."""
    rules = _bounded(list(_rules(key, value)))
    for tool, actions in _ACTIONS.items():
        own = [r for r in rules if any(fnmatchcase(each, r.action.lower()) for each in actions)]
        _apply_in_order(access, tool, own)
        # OpenCode ignores a key such as `write`. Its limits were meant, but it lifts none.
        aliased = [r for r in rules if tool in built_in(r.action) and r not in own]
        _apply_in_order(access, tool, aliased)
    _apply_to_others(access, rules)


def _apply_in_order(access: Access, tool: str, rules: list[_Rule]) -> None:
    last = max((n for n, rule in enumerate(rules) if rule.pattern in WHOLE), default=-1)
    rest = rules[last].outcome if last >= 0 else "allow"
    if any(rule.pattern not in WHOLE and rule.outcome != rest for rule in rules[: max(last, 0)]):
        access.warnings.append(f'the rules for {tool} before its last "*" have no effect')
    outcomes = {rule.pattern: rule.outcome for rule in rules[last + 1 :]}

    # The patterns that are excepted from the rule for the rest.
    spared: list[str] = []
    limiting: list[str] = []
    for pattern, outcome in outcomes.items():
        ours = from_opencode(tool, pattern, limits=outcome != "allow")
        if outcome != "allow":
            limiting.append(pattern)
            for each in ours:
                access.limit(outcome, tool, each)
            if (outcome, rest) == ("ask", "deny"):
                spared += from_opencode(tool, pattern, limits=False)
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
        if "*" not in rule.action and not built_in(rule.action) and rule.action not in _NOT_TOOLS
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
    last = max((n for n, rule in enumerate(rules) if rule.pattern in WHOLE), default=0)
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
