"""Permission for tool calls: --allow and --deny, and what becomes of the calls that they leave."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from teamrunner.calls.questions import ask_later
from teamrunner.cli.questions import Prompt, asker
from teamrunner.cli.screen import Screen
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.events import WEB_SEARCH
from teamrunner.core.questions import Question
from teamrunner.core.tasks import Verdict
from teamrunner.core.tool_schema import BUILT_IN
from teamrunner.tools.permissions import (
    ApprovalRequest,
    Decision,
    Permissions,
    Rule,
    RuleApprover,
    ToolRules,
)
from teamrunner.tools.tool import in_thread

_MAX_HINT_CHARS = 200


def checked_rules(flag: str, rules: Sequence[str], *, any_tool: bool) -> Sequence[str]:
    """Refuse a rule that cannot be read or names no tool, since it would do nothing.

    `any_tool` is for a team with tools whose names are known only once it runs.
    """
    for text in rules:
        try:
            rule = Rule.parse(text)
        except TeamConfigError as error:
            raise TeamConfigError(f"{flag}: {error}") from None
        if not (any_tool or any(map(rule.names, (*BUILT_IN, WEB_SEARCH)))):
            missing = unknown("tool", rule.tool, BUILT_IN)
            raise TeamConfigError(f"{flag}: {missing} (a rule is written as 'read(data/**)')")
    return rules


class FlagApprover(RuleApprover):
    """Approves what --allow covers. The rest is left for a person if `asks`, and else refused."""

    def __init__(
        self, rules: Sequence[str], workspace: Path | None, screen: Screen, *, asks: bool
    ) -> None:
        self.granted = Permissions(allow=rules)
        self._workspace = workspace
        self._screen = screen
        self._asks = asks

    async def __call__(self, request: ApprovalRequest) -> bool:
        if (await in_thread(lambda: self._decide(request, self.granted))).outcome == "allow":
            return True
        if request.member_id is None:
            return await self._admits_checks(request)
        if self._asks:
            await ask_later(request)
        rule = await in_thread(lambda: self._missing_rule(request))
        self._screen.say(
            f"warning: {asker(request.member_id, request.task_id)} was refused {request.tool}, as "
            f"there is no terminal to ask in; to permit the call, add --allow {shlex.quote(rule)}",
            "yellow",
        )
        return False

    async def _admits_checks(self, request: ApprovalRequest) -> bool:
        """This comes before there is a run to keep it open. The run's error says what to add."""
        text = f"May these checks be run? It needs approval: {request.reason}."
        question = Question(id="", kind="tool", text=text, tool="bash", arguments=request.arguments)
        answer = await Prompt(self._screen).ask(question) if self._screen.can_ask else None
        return isinstance(answer, Verdict) and answer.approved

    def _decide(self, request: ApprovalRequest, permissions: Permissions) -> Decision:
        rules = ToolRules(permissions, request.tool)
        if request.tool == "bash":
            return rules.decide([request.arguments["command"]], "command", "ask")
        if request.tool in BUILT_IN and self._workspace:
            from teamrunner.tools.builtin.access import spellings

            path = request.arguments.get("path")
            return rules.decide(spellings(self._workspace, path or "."), "path", "ask")
        return rules.decide((), None, "ask")

    def _missing_rule(self, request: ApprovalRequest) -> str:
        if request.tool not in BUILT_IN:
            return request.tool
        # Given any pattern for the tool, the rules name the narrowest one that is missing.
        patterned = Permissions(allow=[*self.granted.allow, f"{request.tool}(-)"])
        rule = self._decide(request, patterned).grant
        return rule if rule and len(rule) <= _MAX_HINT_CHARS else request.tool
