"""Permissions: the rules, how they decide a call, and the gate that every tool call passes."""

import copy
import inspect
import logging
import math
import re
import shlex
import unicodedata
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from itertools import product, takewhile
from typing import Any, Literal

from teamrunner.calls.call import CURRENT, clock_stopped
from teamrunner.calls.log import logger
from teamrunner.calls.questions import ask_later, masked
from teamrunner.core.errors import FatalError, TeamConfigError, leaves, listed, unknown
from teamrunner.core.limits import checked_text
from teamrunner.core.questions import Question
from teamrunner.core.tasks import Verdict
from teamrunner.core.text import fence, quote
from teamrunner.core.tool_schema import BUILT_IN
from teamrunner.tools.tool import GuardedTool, Tool, ToolError, in_thread, rule_names
from teamrunner.workspace.secrets import HiddenFiles, is_secret
from teamrunner.workspace.shell import UNKNOWN, Part, Unreadable, split

# One rule, and the tools, paths and commands that it names


# What a rule must allow, for a model's Python to run with no sandbox.
RUNNING_PYTHON = "python -c code"
MAX_RULE_CHARS = 4_000
MAX_CHOICES = 100

_RULE = re.compile(r"([\w*-]+)\s*(?:\((.*)\))?", re.ASCII | re.DOTALL)
_ASSIGNMENT = re.compile(r"\w+\+?=")
_CHOICE = re.compile(r"\{([^{},]*,[^{}]*)\}")
_TWO_RULES = re.compile(r"[^(]*\)[\s,]*[\w*-]+\(")


@dataclass(frozen=True, slots=True)
class Rule:
    """`tool` or `tool(pattern)`."""

    text: str
    tool: str
    pattern: str | None = None
    # What the pattern stands for: with and without its quotes, or each choice of `{a,b}`.
    spellings: tuple[str, ...] = ("*",)

    @classmethod
    def parse(cls, value: object) -> "Rule":
        """Read a rule, or raise `TeamConfigError`."""
        text = checked_text("a permission rule", value, MAX_RULE_CHARS).strip()
        wrong = f"the permission rule {quote(text)}"
        match = _RULE.fullmatch(text)
        if not match or _TWO_RULES.match(match[2] or "") or UNKNOWN in text:
            raise TeamConfigError(
                f'{wrong} cannot be read; give one rule to a string, such as "read", '
                '"search_*" or "bash(git status*)"'
            )
        tool = match[1].lower() if match[1].lower() in BUILT_IN else match[1]
        if match[2] is None:
            return cls(text, tool)
        if tool not in BUILT_IN:
            raise TeamConfigError(
                f"{wrong} has a pattern, which only built-in tools take: "
                + unknown("built-in tool", tool, BUILT_IN)
            )
        if not (pattern := match[2].strip()):
            raise TeamConfigError(f'{wrong} has an empty pattern; "{tool}" names every call')
        if tool == "bash":
            pattern = " ".join(re.sub(r":\*$", " *", pattern).split())
            return cls(text, tool, pattern, tuple(dict.fromkeys((pattern, _unquoted(pattern)))))
        if "\\" in pattern:
            raise TeamConfigError(f'{wrong} has a backslash; separate folders with "/"')
        choices = [
            piece.split(",") if n % 2 else [piece] for n, piece in enumerate(_CHOICE.split(pattern))
        ]
        if math.prod(map(len, choices)) > MAX_CHOICES:
            raise TeamConfigError(f"{wrong} has more than {MAX_CHOICES} choices in its braces")
        return cls(text, tool, pattern, tuple(map("".join, product(*choices))))

    @property
    def whole(self) -> bool:
        """Whether the rule is about every call of its tool."""
        return self.pattern in (None, "*", "**")

    def names(self, tool: str) -> bool:
        return fnmatchcase(tool, self.tool) or (
            tool in BUILT_IN and fnmatchcase(tool, self.tool.lower())
        )

    def matches_path(self, path: str, *, any_case: bool) -> bool:
        """Match as a line of .gitignore does: the path itself, or a folder that holds it."""
        fold = _folded if any_case else str
        return any(_fits_path(fold(path), fold(each)) for each in self.spellings)

    @property
    def secret_spellings(self) -> list[str]:
        """The patterns that name secret files, as `.env*` and `*.pem` do, and `src/**` does not."""
        if self.tool not in ("read", "write", "edit"):
            return []
        return [
            each
            for each in self.spellings
            if is_secret(each.replace("*", "")) or is_secret(each.replace("*", "x"))
        ]

    def names_secret(self, path: str) -> bool:
        return any(_fits_path(path, each) for each in self.secret_spellings)

    def matches_command(self, command: str) -> bool:
        """Match the whole command; `*` is any text, and `ls *` also matches a bare `ls`."""
        return any(_fits_command(command, each) for each in self.spellings)

    def allows_command(self, command: str) -> bool:
        """Match with no `*` crossing an assignment or a folder on its way to another program."""
        return self.whole or any(_fits_closely(command, each) for each in self.spellings)

    def may_match_command(self, command: str) -> bool:
        """Whether the command could match once the shell has filled in what is unknown."""
        known, gap, _ = command.partition(UNKNOWN)
        return bool(gap) and any(
            # The space lets `git push $NOTHING` meet the pattern `git push`.
            f"{head} ".startswith(known) or (star and known.startswith(head))
            for head, star, _ in (each.partition("*") for each in self.spellings)
        )


def _unquoted(pattern: str) -> str:
    try:
        return " ".join(shlex.split(pattern))
    except ValueError:
        return pattern


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _fits_path(path: str, pattern: str) -> bool:
    names, steps = _segments(path), _segments(pattern)
    if "/" not in pattern.rstrip("/"):
        steps.insert(0, "**")
    # How many of the path's names the steps so far can have used up.
    reached = {0}
    for step in steps:
        if step == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(names) and _fits(names[n], step)}
        if not reached:
            return False
    return True


def _fits_closely(command: str, pattern: str) -> bool:
    wanted, pattern = _assignments(pattern)
    given, command = _assignments(command)
    program, named = command.partition(" ")[0], pattern.partition(" ")[0]
    strays = UNKNOWN in program or ".." in program or program.count("/") != named.count("/")
    return (
        len(given) == len(wanted)
        and all(map(_fits, given, wanted))
        and (program == named or not strays)
        and _fits_command(command, pattern)
    )


def _segments(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def _assignments(command: str) -> tuple[list[str], str]:
    """Split `A=1 B=2 make test` into its assignments and the rest."""
    words = command.split(" ")
    leading = list(takewhile(_ASSIGNMENT.match, words))
    return leading, " ".join(words[len(leading) :])


def _fits_command(command: str, pattern: str) -> bool:
    return _fits(command, pattern) or (pattern.endswith(" *") and _fits(command, pattern[:-2]))


def _fits(text: str, pattern: str) -> bool:
    # Only `*` is special: brackets and question marks are common in paths and commands.
    return fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))


# A set of rules


MAX_RULES = 10_000


@dataclass(frozen=True, init=False)
class Permissions:
    """Rules such as `read`, `search_*`, `write(docs/**)` and `bash(git status*)`.

    Deny beats ask, and ask beats allow. A call that no rule matches gets its tool's default,
    unless `allow` has patterns for that tool: then it is asked about. Secret files such as
    `.env` are hidden, unless an `allow` rule names them, as `read(.env)` does. An `ask` rule
    that names one lets the approver decide on each read, with its passwords still masked.

    In a pattern `?` and brackets are plain text, and `ls *` or `ls:*` also matches a bare `ls`.
    Path patterns in `deny` and `ask` ignore case.

    Attributes:
        allow: Calls that run unasked.
        ask: Calls that go to the agent's approver, and are refused if it has none.
        deny: Calls that never run.
        only: Patterns that a tool is kept to. Its other calls are denied.

    Raises:
        TeamConfigError: A rule cannot be read.
    """

    allow: tuple[str, ...]
    ask: tuple[str, ...]
    deny: tuple[str, ...]
    only: tuple[str, ...]

    def __init__(
        self,
        *,
        allow: Iterable[str] = (),
        ask: Iterable[str] = (),
        deny: Iterable[str] = (),
        only: Iterable[str] = (),
    ) -> None:
        given = {"allow": allow, "ask": ask, "deny": deny, "only": only}
        rules = {outcome: _parse(outcome, texts) for outcome, texts in given.items()}
        # `only=["read"]` looks as if it took the other tools away, and would take nothing.
        if whole := next((rule for rule in rules["only"] if rule.whole), None):
            raise TeamConfigError(
                f"only keeps a tool to patterns, as in only=['bash(git diff*)'], and "
                f"{quote(whole.text)} has none; to take other tools away, deny them"
            )
        for outcome, parsed in rules.items():
            object.__setattr__(self, outcome, tuple(rule.text for rule in parsed))


@lru_cache(maxsize=128)
def _rules_of(permissions: Permissions) -> dict[str, list[Rule]]:
    return {outcome: _parse(outcome, texts) for outcome, texts in vars(permissions).items()}


def _parse(outcome: str, texts: Iterable[str]) -> list[Rule]:
    if isinstance(texts, str | bytes | dict) or not isinstance(texts, Iterable):
        raise TeamConfigError(
            f'{outcome} must be a list of rules, as in {outcome}=["read"], not {texts!r:.80}'
        )
    texts = list(texts)
    if len(texts) > MAX_RULES:
        raise TeamConfigError(f"{outcome} has {len(texts):,} rules; the most is {MAX_RULES:,}")
    return [Rule.parse(text) for text in texts]


# Deciding a call

Outcome = Literal["allow", "ask", "deny"]
Kind = Literal["path", "command"]
_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}
# A pattern is about a path, so another tool that reaches the path is no way around it.
_SHARED_PATTERNS = {"write": "edit", "edit": "write"}


@dataclass(frozen=True, slots=True)
class Decision:
    """An outcome and, unless it is "allow", why; `grant` is a rule that would allow the call."""

    outcome: Outcome
    reason: str = ""
    grant: str | None = None


ALLOWED = Decision("allow")


def bash_default(sandbox: object | None) -> Literal["allow", "ask"]:
    """Return the decision on a command where the operator's rules make none."""
    return "allow" if sandbox else "ask"


def strictest(decisions: Iterable[Decision]) -> Decision:
    return max(decisions, key=lambda each: _STRICTNESS[each.outcome], default=ALLOWED)


class ToolRules:
    """The rules of one `Permissions` that bear on one tool."""

    def __init__(self, permissions: Permissions, tool: str) -> None:
        def bearing(outcome: str) -> list[Rule]:
            shared = {_SHARED_PATTERNS.get(tool)}
            # Whether an edit matches tells what the file holds.
            if tool == "edit" and outcome in ("ask", "deny"):
                shared.add("read")
            return [
                rule
                for rule in _rules_of(permissions)[outcome]
                if rule.names(tool) or (rule.pattern and rule.tool in shared)
            ]

        self._tool = tool
        self._allow = bearing("allow")
        # A rule that opens a secret file does not keep its tool from all the others.
        self._narrowed = any(len(r.secret_spellings) < len(r.spellings) for r in self._allow)
        self._only = bearing("only")
        self._limits: list[tuple[Outcome, Rule]] = [
            (outcome, rule) for outcome in ("deny", "ask") for rule in bearing(outcome)
        ]
        self.denied_patterns = [rule for rule in bearing("deny") if not rule.whole]

    @property
    def denies_all(self) -> bool:
        return any(outcome == "deny" and rule.whole for outcome, rule in self._limits)

    def hides(self, path: str) -> bool:
        """Whether a deny rule's pattern names the path."""
        return any(rule.matches_path(path, any_case=True) for rule in self.denied_patterns)

    def decide(self, subjects: Sequence[str], kind: Kind | None, default: Outcome) -> Decision:
        """Judge a call by its paths or its command line, all of which must pass."""
        rules = [*self._allow, *self._only, *(rule for _, rule in self._limits)]
        if not subjects or kind is None or all(rule.whole for rule in rules):
            return self._without_patterns(default, "this call")
        judge = self._path if kind == "path" else self._command_line
        return strictest(judge(subject, default) for subject in subjects)

    def _path(self, path: str, default: Outcome) -> Decision:
        if self._only and not any(rule.matches_path(path, any_case=False) for rule in self._only):
            return self._outside(quote(path))
        for outcome, rule in self._limits:
            # Many file systems ignore case, so a limit does too.
            if rule.whole or rule.matches_path(path, any_case=True):
                return _limited(outcome, rule, f"matches {quote(path)}")
        if any(rule.whole or rule.matches_path(path, any_case=False) for rule in self._allow):
            return ALLOWED
        return self._unmatched(default, quote(path), f"{self._tool}(/{path})")

    def _command_line(self, line: str, default: Outcome) -> Decision:
        try:
            parts = split(line)
        except Unreadable as error:
            what = f"a command line that cannot be checked ({error})"
            return self._without_patterns(default, what)
        # A limit may be about a whole line, as `curl * | sh` is.
        whole = [
            _limited(outcome, rule, f"matches {quote(line)}")
            for outcome, rule in self._limits
            if rule.matches_command(" ".join(line.split()))
        ]
        judged = [self._command(part, default) for part in parts]
        return strictest(judged + whole)

    def _command(self, part: Part, default: Outcome) -> Decision:
        shown = quote(part.written)
        if self._only and not _covered(part, self._only):
            return self._outside(shown)
        for outcome, rule in self._limits:
            if any(map(rule.matches_command, (part.written, *part.may_run))):
                return _limited(outcome, rule, f"matches {shown}")
            if any(map(rule.may_match_command, part.may_run)):
                return _limited(outcome, rule, f"may match {shown} once the shell has expanded it")
        if _covered(part, self._allow):
            return ALLOWED
        return self._unmatched(default, shown, f"bash({part.plain.replace(UNKNOWN, '*')})")

    def _without_patterns(self, default: Outcome, what: str) -> Decision:
        """Judge a call that no pattern can be tried on: each limit holds, and no pattern allows."""
        if self._only:
            return self._outside(what)
        if self._limits:
            return _limited(*self._limits[0], f"applies to {what}")
        if any(rule.whole for rule in self._allow):
            return ALLOWED
        return self._unmatched(default, what, self._tool)

    def _unmatched(self, default: Outcome, what: str, grant: str) -> Decision:
        if default == "allow" and not self._narrowed:
            return ALLOWED
        return Decision("ask", f"no allow rule covers {what}", grant)

    def _outside(self, what: str) -> Decision:
        rules = listed(rule.text for rule in self._only)
        return Decision("deny", f"{self._tool} is kept to {rules}, which does not cover {what}")


def _covered(part: Part, rules: Iterable[Rule]) -> bool:
    return any(rule.allows_command(part.plain) or rule.pattern == part.written for rule in rules)


def _limited(outcome: Outcome, rule: Rule, how: str) -> Decision:
    return Decision(outcome, f"the {outcome} rule {quote(rule.text)} {how}")


# The gate: the rules, and then the approver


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


Approver = Callable[[ApprovalRequest], Awaitable[bool | Verdict]]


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
        self._operator, self._definition = map(_rules_of, self._permissions)
        self._approver = approver
        self._rules_by_tool: dict[str, list[ToolRules]] = {}
        # A definition can open nothing.
        self._granted = list(self._operator["allow"])
        if isinstance(approver, RuleApprover):
            self._granted += _rules_of(approver.granted)["allow"]
        self._opening = [rule for rule in self._granted if rule.secret_spellings]

    @property
    def opens_any(self) -> bool:
        return bool(self._opening)

    def opens(self, path: str) -> bool:
        """Whether an allow rule names this secret file."""
        return any(rule.names_secret(path) for rule in self._opening)

    def opens_to_tools(self, path: str) -> bool:
        """Do as `opens` does, and count a rule that has the approver decide on each read."""
        asking = self._operator["ask"]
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
        granted = Permissions(allow=[rule.text for rule in self._granted])
        if not (lines := [line for line in dict.fromkeys(commands) if not _covers(granted, line)]):
            return
        reason = "there is no sandbox here, so a check runs the code that agents write, as you"
        try:
            await _ask(
                self._approver, "bash", {"command": "\n".join(lines)}, Decision("ask", reason)
            )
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
        asking = (*self._operator["ask"], *self._definition["ask"])
        granted = any(rule.names(tool) for rule in self._operator["allow"])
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

    def grants_command(self, line: str) -> bool:
        """Whether `bash` would run the line with no sandbox, and with no person to ask."""
        outcome = self._decide("bash", [line], "command", "ask").outcome
        if outcome == "ask" and isinstance(self._approver, RuleApprover):
            return _covers(self._approver.granted, line)
        return outcome == "allow"

    async def admit(
        self, tool: Tool, arguments: dict[str, Any], hide: Callable[[str], str] = str
    ) -> str:
        """Return any words that came with the call's approval, or raise `ToolError` if refused.

        `hide` takes secrets out of what a question shows.
        """
        if isinstance(tool, GuardedTool):
            decision = await in_thread(
                lambda: self._decide(tool.name, tool.subject(arguments), tool.kind, tool.default)
            )
        else:
            decision = strictest(self._decide(name, (), None, "allow") for name in rule_names(tool))
        if decision.outcome == "deny":
            raise ToolError(f"Refused: {decision.reason}.")
        approver = self._approver
        # A question outlives the rules and the approver that it was asked under, and so does a no.
        if (call := CURRENT.get()) and call.lacks_approval():
            approver = _agree if decision.outcome == "allow" else approver or ask_later
        elif decision.outcome == "allow":
            return ""
        return await _ask(approver, tool.name, arguments, decision, hide)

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


async def _agree(request: ApprovalRequest) -> bool:
    return True


async def _ask(
    approver: Approver | None,
    tool: str,
    arguments: dict[str, Any],
    decision: Decision,
    hide: Callable[[str], str] = str,
) -> str:
    if approver is None:
        raise ToolError(
            f"Refused: {decision.reason}, and there is no approver to ask. "
            f"To allow the call, the operator can {_how_to_allow(tool, decision)}."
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
    decide = partial(_verdict_of, approver, request)
    if call and call.messenger:
        shown = masked(arguments, lambda text: call.mask(hide(text)))
        # A reason quotes the start of a command or path, and so may hold the start of a secret.
        why = f"It needs approval: {decision.reason}"
        why = why if shown == arguments else "It needs approval, and its arguments hold a secret"
        text = f"May {quote(tool)} be called? {why}."
        question = Question(id="", kind="tool", text=text, tool=tool, arguments=shown)
        verdict = await call.put(question, decide)
    else:
        with clock_stopped():
            verdict = await _outside_a_run(decide, tool)
    assert isinstance(verdict, Verdict)
    if not verdict.approved:
        said = f"\n{fence('feedback', verdict.feedback)}" if verdict.feedback else ""
        raise ToolError(f"Refused: the approver did not allow this call.{said}")
    return verdict.feedback


async def _verdict_of(approver: Approver, request: ApprovalRequest) -> Verdict:
    pending = approver(request)
    if not inspect.isawaitable(pending):
        raise FatalError("the approver must be an async function; use `async def`")
    answer = await pending
    return answer if isinstance(answer, Verdict) else Verdict(answer is True)


async def _outside_a_run(decide: Callable[[], Awaitable[Verdict]], tool: str) -> Verdict:
    """With no run to keep a question open, an approver that gives no answer refuses the call."""
    try:
        return await decide()
    except Exception as error:
        # An approver that asks a model can meet the end of the budget.
        if any(isinstance(leaf, FatalError) for leaf in leaves(error)):
            raise
        if log := logger(logging.WARNING, tool=tool):
            log.warning("approver failed", error=type(error).__name__)
        raise ToolError(f"Refused: the approver failed with {type(error).__name__}.") from error


def _allows(rule: str, line: str) -> bool:
    if len(rule) > _MAX_GRANT_CHARS:
        return False
    try:
        return _covers(Permissions(allow=[rule]), line)
    except TeamConfigError:
        return False


def _covers(permissions: Permissions, line: str) -> bool:
    """Whether the rules let a command line run with no sandbox and no question."""
    return ToolRules(permissions, "bash").decide([line], "command", "ask").outcome == "allow"


def _how_to_allow(tool: str, decision: Decision) -> str:
    if decision.grant is None:
        return "change those rules, or give the Agent an approver"
    rule = decision.grant if len(decision.grant) <= _MAX_GRANT_CHARS else tool
    return (
        f"add the rule {rule!r} to Permissions(allow=[...]), pass it to --allow, "
        "or give the Agent an approver"
    )
