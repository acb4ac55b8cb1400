"""One permission rule: how it is written, and which tools, paths and commands it names."""

import math
import re
import shlex
import unicodedata
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import product, takewhile

from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.limits import checked_text
from teamrunner.core.text import quote
from teamrunner.workspace.secrets import is_secret

BUILT_IN = ("read", "write", "edit", "glob", "grep", "bash")
MAX_RULE_CHARS = 4_000
MAX_CHOICES = 100
# Stands in a command for text that is known only once the shell runs, such as `$HOME`.
UNKNOWN = "\0"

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
    """Part `A=1 B=2 make test` into its assignments and the rest."""
    words = command.split(" ")
    leading = list(takewhile(_ASSIGNMENT.match, words))
    return leading, " ".join(words[len(leading) :])


def _fits_command(command: str, pattern: str) -> bool:
    return _fits(command, pattern) or (pattern.endswith(" *") and _fits(command, pattern[:-2]))


def _fits(text: str, pattern: str) -> bool:
    # Only `*` is special: brackets and question marks are common in paths and commands.
    return fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))
