"""One permission rule: how it is written, and which tools, paths and commands it names."""

import re
import unicodedata
from dataclasses import dataclass
from fnmatch import fnmatchcase

from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.limits import checked_text
from teamrunner.core.text import quote

BUILT_IN = ("read", "write", "edit", "glob", "grep", "bash")
MAX_RULE_CHARS = 4_000
# Stands in a command for text that is known only once the shell runs, such as `$HOME`.
UNKNOWN = "\0"

_RULE = re.compile(r"([\w*-]+)\s*(?:\((.*)\))?", re.ASCII | re.DOTALL)
_TWO_RULES = re.compile(r"[^(]*\)[\s,]*[\w*-]+\(")


@dataclass(frozen=True, slots=True)
class Rule:
    """`tool` or `tool(pattern)`."""

    text: str
    tool: str
    pattern: str | None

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
            return cls(text, tool, None)
        if tool not in BUILT_IN:
            raise TeamConfigError(
                f"{wrong} has a pattern, which only built-in tools take: "
                + unknown("built-in tool", tool, BUILT_IN)
            )
        if not (pattern := match[2].strip()):
            raise TeamConfigError(f'{wrong} has an empty pattern; "{tool}" names every call')
        if tool == "bash":
            pattern = " ".join(re.sub(r":\*$", " *", pattern).split())
        elif "\\" in pattern:
            raise TeamConfigError(f'{wrong} has a backslash; separate folders with "/"')
        return cls(text, tool, pattern)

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
        pattern = self.pattern or "*"
        if any_case:
            pattern, path = (unicodedata.normalize("NFC", x).casefold() for x in (pattern, path))
        steps = _segments(pattern)
        if "/" not in pattern.rstrip("/"):
            steps.insert(0, "**")
        names = _segments(path)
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

    def matches_command(self, command: str) -> bool:
        """Match the whole command; `*` is any text, and `ls *` also matches a bare `ls`."""
        pattern = self.pattern or "*"
        return _fits(command, pattern) or (pattern.endswith(" *") and _fits(command, pattern[:-2]))

    def may_match_command(self, command: str) -> bool:
        """Whether the command matches, or could once the shell has filled in what is unknown."""
        if UNKNOWN not in command:
            return self.matches_command(command)
        known = command.partition(UNKNOWN)[0]
        head, star, _ = (self.pattern or "*").partition("*")
        # The space lets `git push $NOTHING` meet the pattern `git push`.
        return f"{head} ".startswith(known) or bool(star and known.startswith(head))


def _segments(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def _fits(text: str, pattern: str) -> bool:
    # Only `*` is special: brackets and question marks are common in paths and commands.
    return fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))
