"""Splitting a bash command line into the parts that permission rules judge.

Only a plain subset of bash is read. Whatever is outside it, or is known to be read one way by
the parser and another by bash, is `Unreadable`, which the rules treat as the worst case.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from teamrunner.core.limits import MAX_NESTING
from teamrunner.core.text import quote
from teamrunner.tools.rules import UNKNOWN

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_COMMAND_CHARS = 100_000
MAX_PARTS = 1_000
_MAX_WRAPPED_WORDS = 64

# Nodes that do nothing themselves but hold commands.
_GROUPS = {
    "program", "list", "pipeline", "subshell", "compound_statement", "negated_command",
    "redirected_statement", "if_statement", "elif_clause", "else_clause", "while_statement",
    "do_group", "variable_assignments",
}  # fmt: skip
# Programs that run a command found among their arguments.
_WRAPPERS = {
    "builtin", "busybox", "command", "doas", "env", "exec", "find", "flock", "ionice", "nice",
    "nohup", "setsid", "stdbuf", "sudo", "time", "timeout", "watch", "xargs",
}  # fmt: skip
_SHELLS = {"bash", "dash", "ksh", "sh", "zsh"}
_RUNS_TEXT = {"alias", "eval", "trap"}
# The parser takes these for a program's name where it has lost its way, and bash does not.
_KEYWORDS = {
    "!", "[[", "]]", "{", "}", "case", "coproc", "do", "done", "elif", "else", "esac", "fi", "for",
    "function", "if", "in", "select", "then", "until", "while",
}  # fmt: skip
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\ufeff]")
_VARIABLE = re.compile(r"\$(?:[A-Za-z_]\w*|[\d?@*#$!]|\{\w+\})", re.ASCII)
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# In both: (1) an escaped character, (2) something that the shell expands, (3) something amiss.
_SPECIAL = r"\\\s$`'\"<>|&;()"
_BARE = re.compile(rf"\\(.)|([*?]|(?<![^=:])~|[\[{{][^{_SPECIAL}]*)|([{_SPECIAL}])", re.ASCII)
_QUOTED = re.compile(
    rf"\\([$`\"\\])|({_VARIABLE.pattern})|(\\\n|`|\"|\$(?![\s.,:;/|)]|\Z))", re.ASCII
)
_HARMLESS_REDIRECT = re.compile(r"\d?[<>]& (\d|-)|(\d?[<>]|\d?>>|&>>?) /dev/null")


class Unreadable(Exception):
    """What the line would run cannot be told for certain."""


@dataclass(frozen=True, slots=True)
class Part:
    """One simple command, assignment or redirection to a file."""

    written: str
    # For allow rules: unquoted, singly spaced, with any assignments before it.
    plain: str
    # For deny and ask rules: also without assignments, the program's folder, or a wrapper.
    may_run: tuple[str, ...]


def split(line: str) -> list[Part]:
    """Return every part of the line, those inside substitutions too, or raise `Unreadable`."""
    if len(line) > MAX_COMMAND_CHARS:
        raise Unreadable(f"it is longer than {MAX_COMMAND_CHARS:,} characters")
    if _CONTROL.search(line):
        raise Unreadable("it holds a control character")
    # The parser's time and memory can grow with the square of these.
    if max(line.count("|"), line.count("$")) > MAX_PARTS:
        raise Unreadable(f'it has more than {MAX_PARTS:,} of "|" or "$"')
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    source = line.encode()
    root = Parser(Language(tree_sitter_bash.language())).parse(source).root_node
    if root.has_error:
        raise Unreadable("its syntax is wrong or unusual")
    nodes = root.children
    if (source[: nodes[0].start_byte] + source[nodes[-1].end_byte :] if nodes else source).strip():
        raise Unreadable("it has a stray backslash")
    reader = _Reader(source)
    reader.statement(root, 0)
    return reader.parts


class _Reader:
    def __init__(self, source: bytes) -> None:
        self._source = source
        self.parts: list[Part] = []

    def statement(self, node: Node, depth: int) -> None:
        match node.type:
            case "command":
                self._command(node, depth)
            case "variable_assignment":
                self._add(node, self._assignment(node, depth))
            case "for_statement":
                self._loop(node, depth)
            case "test_command" | "declaration_command" | "unset_command":
                self._built_in(node)
            case "file_redirect" | "herestring_redirect":
                self._redirect(node, depth)
            case "heredoc_redirect":
                self._here_document(node, depth)
            case "comment":
                if self._source[max(node.start_byte - 1, 0) : node.start_byte] not in b" \t\n":
                    raise self._unusual(node)
            case kind if kind in _GROUPS and not self._text(node).startswith("(("):
                self._statements(node, depth)
            case _:
                raise self._unusual(node)

    def _statements(self, node: Node, depth: int) -> None:
        for child in self._children(node, depth):
            if child.is_named:
                self.statement(child, depth + 1)

    def _command(self, node: Node, depth: int) -> None:
        assignments: list[str] = []
        words: list[str] = []
        for child in self._children(node, depth, words=True):
            if child.type == "variable_assignment":
                assignments.append(self._assignment(child, depth + 1))
            elif child.type.endswith("_redirect"):
                self.statement(child, depth + 1)
            else:
                words.append(self._word(child, depth + 1))
        if not words or words[0] in _KEYWORDS or re.search(r"[\s=]", words[0]):
            raise self._unusual(node)
        self._add(node, " ".join(assignments + words), *_may_run(words))

    def _built_in(self, node: Node) -> None:
        """Read `[ ... ]`, `export` and the like, which the parser treats as syntax, if simple."""
        text = self._text(node)
        if not re.fullmatch(r"(\[ [\w ./=!:,+-]* \]|\w+ [\w ./=:,+-]*)", text, re.ASCII):
            raise self._unusual(node)
        self._add(node, " ".join(text.split()))

    def _assignment(self, node: Node, depth: int) -> str:
        name, operator, *value = children = self._children(node, depth)
        if not _NAME.fullmatch(self._text(name)) or not _touching(children):
            raise self._unusual(node)
        text = "".join(self._word(each, depth + 1) for each in value)
        # Left as they are, the spaces in `A="1 git status" rm` would look like those of a command.
        return self._text(name) + self._text(operator) + re.sub(r"\s", UNKNOWN, text)

    def _loop(self, node: Node, depth: int) -> None:
        for child in self._children(node, depth):
            if child.type == "variable_name":
                # A loop sets a variable, and that may be PATH.
                self._add(child, f"{self._text(child)}={UNKNOWN}")
            elif child.type == "do_group":
                self.statement(child, depth + 1)
            elif child.is_named:
                self._word(child, depth + 1)

    def _redirect(self, node: Node, depth: int) -> None:
        children = self._children(node, depth)
        targets = [each for each in children if each.is_named and each.type != "file_descriptor"]
        # The parser takes the `push` of `git >log push` for a second target.
        if len(targets) != 1 or "\n" in self._between(node.start_byte, targets[0].start_byte):
            raise self._unusual(node)
        operator = "".join(map(self._text, children[:-1]))
        if not re.fullmatch(r"\d?[<>&|]+", operator):
            raise self._unusual(node)
        target = self._word(targets[0], depth + 1)
        # An expansion may hold `..`, so then nothing of the path is known.
        plain = f"{operator} {UNKNOWN if UNKNOWN in target else posixpath.normpath(target)}"
        if node.type == "file_redirect" and not _HARMLESS_REDIRECT.fullmatch(plain):
            self._add(node, plain)

    def _here_document(self, node: Node, depth: int) -> None:
        """Accept a here-document that expands nothing and ends where bash would end it."""
        first, _, rest = self._text(node).partition("\n")
        opening = re.fullmatch(r"<< ?(['\"]?)(\w+)\1( [^\\'\"`$(]*)?", first, re.ASCII)
        *body, last = rest.split("\n")
        if (
            not opening
            or last != opening[2]
            or last in body
            or self._source[node.end_byte : node.end_byte + 1] not in b"\n"
            or (not opening[1] and re.search(r"[$`\\]", rest))
        ):
            raise self._unusual(node)
        for child in node.named_children:
            if child.type not in ("heredoc_start", "heredoc_body", "heredoc_end"):
                if child.end_byte > node.start_byte + len(first.encode()):
                    raise self._unusual(node)
                self.statement(child, depth + 1)

    def _word(self, node: Node, depth: int) -> str:
        """Return the word as the program would get it, and note the commands inside it."""
        text = self._text(node)
        # Just before a redirection, `2` and `{name}` are file descriptors and not words.
        if self._source.startswith((b"<", b">"), node.end_byte) and re.search(r"^\d+$|}$", text):
            raise self._unusual(node)
        match node.type:
            case "word" | "number" if not node.child_count:
                return text if text == "{}" else _BARE.sub(_unescape, text)
            case "raw_string":
                return text[1:-1]
            case "string":
                return self._string(node, depth)
            case "concatenation" | "command_name" if _touching(node.children):
                if text == "{}":
                    return text
                pieces = [self._word(each, depth + 1) for each in self._children(node, depth)]
                return "".join(pieces)
            case "simple_expansion" | "expansion" if _VARIABLE.fullmatch(text):
                return UNKNOWN
            case "command_substitution" | "process_substitution" if _plain_substitution(text):
                self._statements(node, depth)
                return UNKNOWN
        raise self._unusual(node)

    def _string(self, node: Node, depth: int) -> str:
        pieces, start = [], node.start_byte + 1
        for child in node.named_children:
            if child.type == "command_substitution":
                text = self._text(child)
                before = self._between(start, child.start_byte) + text.removesuffix(text.lstrip())
                pieces.append(_QUOTED.sub(_unescape, before))
                pieces.append(self._word(child, depth + 1))
                start = child.end_byte
        pieces.append(_QUOTED.sub(_unescape, self._between(start, node.end_byte - 1)))
        return "".join(pieces)

    def _children(self, node: Node, depth: int, *, words: bool = False) -> list[Node]:
        """Return the children, having checked that the parser skipped only space between them."""
        if depth > MAX_NESTING:
            raise Unreadable(f"it is nested or chained more than {MAX_NESTING} deep")
        children = node.children
        for left, right in pairwise(children):
            gap = self._between(left.end_byte, right.start_byte)
            # A continued line is a gap only with a space: bash joins `r\<newline>m` into `rm`.
            space = gap.replace("\\\n", "")
            one_line = words or right.type.endswith("_redirect")
            if space.strip(" \t" if one_line else " \t\n") or (gap and not space):
                raise self._unusual(node)
            # A keyword is one only as a word of its own: `!x` names a program.
            if not gap and left.type in _KEYWORDS and left.type not in ("}", "done", "fi"):
                raise self._unusual(node)
            if words and not gap and not self._text(right).startswith(("<", ">")):
                raise self._unusual(node)
        return children

    def _add(self, node: Node, plain: str, *may_run: str) -> None:
        if len(self.parts) == MAX_PARTS:
            raise Unreadable(f"it has more than {MAX_PARTS:,} parts")
        self.parts.append(Part(self._text(node), plain, tuple(dict.fromkeys((plain, *may_run)))))

    def _text(self, node: Node) -> str:
        return self._between(node.start_byte, node.end_byte)

    def _between(self, start: int, end: int) -> str:
        return self._source[start:end].decode()

    def _unusual(self, node: Node) -> Unreadable:
        return Unreadable(f"{quote(self._text(node))} is not plain enough")


def _may_run(words: list[str]) -> Iterator[str]:
    """Spell out the commands that these words may come to, as far as that can be seen."""
    wrapped = posixpath.basename(words[0]) in _WRAPPERS
    if wrapped and len(words) > _MAX_WRAPPED_WORDS:
        yield UNKNOWN
        return
    for start in range(len(words) if wrapped else 1):
        program, rest = posixpath.basename(words[start]), words[start + 1 :]
        yield " ".join(words[start:])
        yield " ".join([program, *rest])
        runs_a_script = rest and not rest[0].startswith(("-", "+", UNKNOWN))
        if program in _RUNS_TEXT or (program in _SHELLS and not runs_a_script):
            yield UNKNOWN


def _touching(nodes: list[Node]) -> bool:
    return all(left.end_byte == right.start_byte for left, right in pairwise(nodes))


def _plain_substitution(text: str) -> bool:
    # In a string, the parser may count the space before a substitution as part of it.
    text = text.lstrip()
    if text.startswith("`"):
        # Bash strips backslashes between backticks, and ends at the next one whatever quotes it.
        return "\\" not in text and text.count("`") == 2
    return text.startswith(("$(", "<(", ">(")) and not text.startswith("$((")


def _unescape(match: re.Match[str]) -> str:
    if match[3]:
        raise Unreadable(f"{quote(match.string)} is not plain enough")
    return match[1] or UNKNOWN
