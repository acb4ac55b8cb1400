"""The one gate that every tool call passes: the rules, and then the approver."""

import copy
import inspect
import logging
import shlex
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from teamrunner.calls.call import CURRENT, clock_stopped
from teamrunner.calls.log import logger
from teamrunner.core.errors import FatalError, TeamConfigError, leaves
from teamrunner.core.text import quote
from teamrunner.tools.permissions import Decision, Kind, Outcome, Permissions, ToolRules, strictest
from teamrunner.tools.tool import GuardedTool, Tool, ToolError, in_thread, rule_names
from teamrunner.workspace.secrets import HiddenFiles

_MAX_GRANT_CHARS = 200


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalRequest:
    """A tool call that waits for the approver's yes.

    Attributes:
        tool: The tool's name.
        arguments: A copy of the model's arguments. Changing it does not change the call.
        reason: Why the permissions ask, in words for a person.
        member_id: Who makes the call; `None` outside a run.
        task_id: The task that it is for, if any.
    """

    tool: str
    arguments: dict[str, Any]
    reason: str
    member_id: str | None = None
    task_id: str | None = None


Approver = Callable[[ApprovalRequest], Awaitable[bool]]


class RuleApprover:
    """An approver with rules to which it always says yes. They open secret files, too."""

    granted: Permissions


class Gate:
    """The operator's permissions, narrowed by those of an agent's definition."""

    def __init__(
        self,
        operator: Permissions | None = None,
        definition: Permissions | None = None,
        approver: Approver | None = None,
    ) -> None:
        for given in (operator, definition):
            if not isinstance(given, Permissions | None):
                raise TeamConfigError(f"permissions must be a Permissions, not {given!r:.80}")
        if approver is not None and not callable(approver):
            raise TeamConfigError(f"approver must be an async function, not {approver!r:.80}")
        self._permissions = (operator or Permissions(), definition or Permissions())
        self._approver = approver
        self._rules_by_tool: dict[str, list[ToolRules]] = {}
        # A definition can open nothing.
        self._granted = list(self._permissions[0]._rules["allow"])
        if isinstance(approver, RuleApprover):
            self._granted += approver.granted._rules["allow"]
        self._opening = [rule for rule in self._granted if rule.secret_spellings]

    @property
    def opens_any(self) -> bool:
        return bool(self._opening)

    def opens(self, path: str) -> bool:
        """Whether an allow rule names this secret file."""
        return any(rule.names_secret(path) for rule in self._opening)

    def opens_to_tools(self, path: str) -> bool:
        """Do as `opens` does, and count a rule that has the approver decide on each read."""
        asking = self._permissions[0]._rules["ask"]
        return self.opens(path) or any(r.tool == "read" and r.names_secret(path) for r in asking)

    def hidden_files(self) -> HiddenFiles:
        """Return what is kept from a sandboxed command."""
        denying = [rules for rules in self._rules("read") if rules.denied_patterns]
        if not denying:
            return HiddenFiles(self.opens)
        return HiddenFiles(self.opens, lambda path: any(rules.hides(path) for rules in denying))

    async def admit_checks(self, commands: Sequence[str]) -> None:
        """Get the operator's yes to checks that no sandbox holds, or raise `TeamConfigError`.

        Only allow rules count, so that a yes to a check need not give the agent a shell.
        """
        rules = ToolRules(Permissions(allow=[rule.text for rule in self._granted]), "bash")
        decisions = {line: rules.decide([line], "command", "ask") for line in commands}
        if not (lines := [line for line, each in decisions.items() if each.outcome != "allow"]):
            return
        reason = "there is no sandbox here, so a check runs the code that agents write, as you"
        try:
            await self._ask("bash", {"command": "\n".join(lines)}, Decision("ask", reason))
        except ToolError:
            exact = [f"bash({line})" for line in lines]
            wanted = exact if all(map(_allows, exact, lines)) else ["bash"]
            flags = " ".join(f"--allow {shlex.quote(rule)}" for rule in wanted)
            raise TeamConfigError(
                f"the check {quote(lines[0])} needs permission: {reason}. To give it, pass "
                f"{flags}, or give the Agent Permissions(allow={wanted}) or an approver that says "
                "yes. On Linux, you can install bubblewrap instead."
            ) from None

    def denies_all(self, tool: str) -> bool:
        """Whether no call of the tool can pass, so that a model need not hear of it."""
        return any(rules.denies_all for rules in self._rules(tool))

    def asks_all(self, tool: str, *, default: Literal["allow", "ask"]) -> bool:
        """Whether no call of a tool with this default can pass without a question."""
        asking = (rule for given in self._permissions for rule in given._rules["ask"])
        granted = any(rule.names(tool) for rule in self._permissions[0]._rules["allow"])
        return any(rule.whole and rule.names(tool) for rule in asking) or (
            default == "ask" and not granted
        )

    def may_admit(self, tool: Tool) -> bool:
        """Whether some call of the tool could pass, by the rules or by the approver's yes."""
        default = tool.default if isinstance(tool, GuardedTool) else "allow"
        asks = any(self.asks_all(name, default=default) for name in rule_names(tool))
        return not (
            (asks and self._approver is None) or any(map(self.denies_all, rule_names(tool)))
        )

    def readable(self, path: str) -> bool:
        """Whether a search may show this file, given by its workspace-relative POSIX path."""
        return self._decide("read", [path], "path", "allow").outcome == "allow" and not any(
            rules.hides(path) for tool in ("grep", "glob") for rules in self._rules(tool)
        )

    def allows_command(self, line: str, *, default: Literal["allow", "ask"]) -> bool:
        """Whether `bash`, with this default, would run the line without asking."""
        return self._decide("bash", [line], "command", default).outcome == "allow"

    async def admit(self, tool: Tool, arguments: dict[str, Any]) -> None:
        """Return if the call may go ahead, and otherwise raise `ToolError`, saying why not."""
        if isinstance(tool, GuardedTool):
            decision = await in_thread(
                lambda: self._decide(tool.name, tool.subject(arguments), tool.kind, tool.default)
            )
        else:
            decision = strictest(self._decide(name, (), None, "allow") for name in rule_names(tool))
        if decision.outcome == "deny":
            raise ToolError(f"Refused: {decision.reason}.")
        if decision.outcome == "ask":
            await self._ask(tool.name, arguments, decision)

    async def _ask(self, tool: str, arguments: dict[str, Any], decision: Decision) -> None:
        if self._approver is None:
            raise ToolError(
                f"Refused: {decision.reason}, and there is no approver to ask. "
                f"To allow the call, the operator can {_way_out(tool, decision)}."
            )
        call = CURRENT.get()
        request = ApprovalRequest(
            tool=tool,
            # A copy, so that what runs is what the rules saw.
            arguments=copy.deepcopy(arguments),
            reason=decision.reason,
            member_id=call.member_id if call else None,
            task_id=call.task.id if call and call.task else None,
        )
        try:
            with clock_stopped():
                pending = self._approver(request)
                if not inspect.isawaitable(pending):
                    raise FatalError("the approver must be an async function; use `async def`")
                answer = await pending
        except Exception as error:
            # An approver that asks a model can meet the end of the budget.
            if any(isinstance(leaf, FatalError) for leaf in leaves(error)):
                raise
            if log := logger(logging.WARNING, tool=tool):
                log.warning("approver failed", error=type(error).__name__)
            raise ToolError(f"Refused: the approver failed with {type(error).__name__}.") from error
        if answer is not True:
            raise ToolError("Refused: the approver did not allow this call.")

    def _decide(
        self, tool: str, subjects: Sequence[str], kind: Kind | None, default: Outcome
    ) -> Decision:
        operator, definition = self._rules(tool)
        # Where a definition is silent it has no objection; the default is the operator's concern.
        narrowed = definition.decide(subjects, kind, "allow")
        if narrowed.outcome != "allow":
            reason = f"in this agent's definition, {narrowed.reason}"
            narrowed = replace(narrowed, reason=reason, grant=None)
        return strictest([narrowed, operator.decide(subjects, kind, default)])

    def _rules(self, tool: str) -> list[ToolRules]:
        if tool not in self._rules_by_tool:
            self._rules_by_tool[tool] = [ToolRules(each, tool) for each in self._permissions]
        return self._rules_by_tool[tool]


def _allows(rule: str, line: str) -> bool:
    if len(rule) > _MAX_GRANT_CHARS:
        return False
    try:
        rules = ToolRules(Permissions(allow=[rule]), "bash")
    except TeamConfigError:
        return False
    return rules.decide([line], "command", "ask").outcome == "allow"


def _way_out(tool: str, decision: Decision) -> str:
    if decision.grant is None:
        return "change those rules, or give the Agent an approver"
    rule = decision.grant if len(decision.grant) <= _MAX_GRANT_CHARS else tool
    return (
        f"add the rule {rule!r} to Permissions(allow=[...]), pass it to --allow, "
        "or give the Agent an approver"
    )
