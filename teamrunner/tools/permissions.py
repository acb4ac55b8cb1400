"""Which tool calls are allowed, asked about or denied."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from teamrunner.core.errors import TeamConfigError, listed
from teamrunner.core.text import quote
from teamrunner.tools.rules import UNKNOWN, Rule
from teamrunner.tools.shell import Part, Unreadable, split

Outcome = Literal["allow", "ask", "deny"]
Kind = Literal["path", "command"]

MAX_RULES = 10_000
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


def strictest(decisions: Iterable[Decision]) -> Decision:
    return max(decisions, key=lambda each: _STRICTNESS[each.outcome], default=ALLOWED)


@dataclass(frozen=True, init=False)
class Permissions:
    """Rules such as `read`, `search_*`, `write(docs/**)` and `bash(git status*)`.

    Deny beats ask, and ask beats allow. A call that no rule matches gets its tool's default,
    unless `allow` has patterns for that tool: then it is asked about. Secret files such as
    `.env` are hidden, unless an `allow` rule names them, as `read(.env)` does.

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
    _rules: dict[str, list[Rule]] = field(init=False, repr=False, compare=False)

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
        object.__setattr__(self, "_rules", rules)
        for outcome, parsed in rules.items():
            object.__setattr__(self, outcome, tuple(rule.text for rule in parsed))


def _parse(outcome: str, texts: Iterable[str]) -> list[Rule]:
    if isinstance(texts, str | bytes | dict) or not isinstance(texts, Iterable):
        raise TeamConfigError(
            f'{outcome} must be a list of rules, as in {outcome}=["read"], not {texts!r:.80}'
        )
    texts = list(texts)
    if len(texts) > MAX_RULES:
        raise TeamConfigError(f"{outcome} has {len(texts):,} rules; the most is {MAX_RULES:,}")
    return [Rule.parse(text) for text in texts]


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
                for rule in permissions._rules[outcome]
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
            return self._blind(default, "this call")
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
            return self._blind(default, f"a command line that cannot be checked ({error})")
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

    def _blind(self, default: Outcome, what: str) -> Decision:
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
