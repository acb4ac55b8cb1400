"""Reading a bash command line, with tree-sitter, which is imported when the first line is read.

`parse` gives the line's structure, and `commands_in` its commands: these are for an operator's
lines, and work around what the parser gets wrong. `split` is for a model's lines, which
permission rules judge: it refuses all but a plain subset of bash.
"""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Literal

from teamrunner.core.limits import MAX_NESTING
from teamrunner.core.text import quote

if TYPE_CHECKING:
    from tree_sitter import Node as Syntax


# The parser takes these for a program's name where it has lost its way, and bash does not.
_KEYWORDS = {
    "!", "[[", "]]", "{", "}", "case", "coproc", "do", "done", "elif", "else", "esac", "fi", "for",
    "function", "if", "in", "select", "then", "until", "while",
}  # fmt: skip


class Unreadable(Exception):
    """What the line would run cannot be told for certain."""


def _syntax_tree(source: bytes) -> Syntax:
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language())).parse(source).root_node


# The structure of a line

Kind = Literal[
    "block", "dropped", "condition", "job", "statement", "pipeline",
    "simple", "compound", "function", "word", "redirect",
]  # fmt: skip
# The token before some statements says what becomes of their status.
_BLOCK_AFTER: dict[str, Kind] = {
    **dict.fromkeys(("(", "{", ")", "then", "else"), "block"),
    **dict.fromkeys(("do", "$(", "<(", ">("), "dropped"),
    **dict.fromkeys(("if", "elif", "while", "until"), "condition"),
}
# The parser nests these otherwise than bash does, so only the order of their pieces is used.
_CHAINS = {"list", "pipeline", "redirected_statement"}
_SIMPLE = {"command", "declaration_command", "unset_command", "variable_assignments"}
_COMPOUND = {
    "subshell", "compound_statement", "if_statement", "for_statement", "c_style_for_statement",
    "while_statement", "case_statement", "test_command", "function_definition",
}  # fmt: skip
_IN_A_BLOCK = {*_CHAINS, *_SIMPLE, *_COMPOUND, "variable_assignment", ";", "&"}
_WORDS = {"word", "string", "raw_string", "concatenation"}
_MAX_PASSES = 100
# What has no bearing on a line's structure, and trips the parser.
_NOISE = r"""(?x)
      \\[^\n'] | [^\0-\x7f]                     # an escaped character, or one outside ASCII
    | (?<=\$\{) [^{}$`'"\\\n]+ (?=\})           # the inside of a plain ${...}
    | (?<![^\s;&|(]) (?:\[|export) (?=\s)       # built-ins that it takes for syntax
    | (?<!\$) \$ (?![^\s;|&)])                  # a $ that is mere text
"""
_PLAIN_TEST = r"""\[\[\s((?:[^'"`$]|\$(?!\()|"[^"`(]*"|'[^']*')+?)\s\]\]"""
_TWO_SUBSHELLS = r"\(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)(?!\))"
_TIME = r"time(?:[ \t]+-p)?(?=[ \t]+[^-\s])"
_PIPE = r"(?<!\|)\|&?\s*\Z"
_NEGATION = r"(?<![^\s;&|(])![ \t](?:[ \t]|\\\n|time|-p)*\Z"
_SHELL = r"(?:.*/)?(?:ba|da|a|k|z)?sh"
# These only print or look for their arguments, so an `sh -c` among them is text.
_PRINTS = ("echo", "printf", "grep", "rg")


@dataclass(slots=True)
class Node:
    """A span of a line, with the spans inside it that may hold commands.

    A `block` holds statements, and has the status of the last. So does a `dropped` block, such as
    a loop's body or a `$(...)`, whose status is lost, and a `condition`, whose status is tested.
    A `statement` is pipelines joined by `&&` and `||`, and a `job` is one in the background.
    """

    kind: Kind
    line: str
    start: int
    end: int
    parts: list[Node]
    operator: str = ""
    """The `&&` or `||` that leads to it."""

    @property
    def text(self) -> str:
        return self.line[self.start : self.end]

    @property
    def words(self) -> list[str]:
        """A command's words, still quoted."""
        return [part.text for part in self.parts if part.kind == "word"]


def parse(line: str) -> Node:
    """Return the line as a block, or raise `Unreadable`.

    The nodes' line means the same, but has `$(...)` for backticks, and may have more spaces.
    """
    try:
        line, root = _parse_with_workarounds(line)
        return _Builder(line).block("block", 0, len(line), root.children)
    except RecursionError:
        raise Unreadable("it is nested too deeply") from None


def commands_in(line: str) -> Iterator[list[str]]:
    """Yield each command's words, unquoted, and then the files that it is redirected to or from.

    What a loop goes over, or a group is redirected to, follows the word "for".
    """

    def under(node: Node) -> Iterator[list[str]]:
        files = [word for part in node.parts if part.kind == "redirect" for word in part.words]
        if node.kind in ("simple", "compound") and (words := node.words + files):
            yield ["for"] * (node.kind == "compound") + list(map(_unquoted, words))
        for part in node.parts:
            yield from under(part)

    try:
        return under(parse(line))
    except Unreadable:
        # Such as a recipe in make's own syntax. Words that may be commands are better than none.
        return (list(map(_unquoted, piece.split())) for piece in re.split(r"[;&|()`\n]", line))


def script_index(words: Sequence[str]) -> int | None:
    """Return the index of the script, if these words hold an `sh -c` or the like."""
    shell = next((i for i, word in enumerate(words) if re.fullmatch(_SHELL, word)), len(words))
    if not set(words[:shell]).isdisjoint(_PRINTS):
        return None
    takes_script = False
    for index in range(shell + 1, len(words)):
        if words[index].startswith(("-", "+")):
            takes_script |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", words[index]))
        elif not re.fullmatch(r"[-+][a-zA-Z]*[oO]", words[index - 1]):
            return index if takes_script else None
    return None


def gives_up(node: Node) -> bool:
    """Whether it is `exit 1` or the like, alone or at the end of braces."""
    pattern = r"(?:\{(?:.*[;\n])?\s*)?(?:exit|return)\s+[1-9]\d*[;\s}]*"
    return bool(re.fullmatch(pattern, node.text, re.DOTALL))


def _unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word))
    except ValueError:
        return word.strip("\"'")


def _parse_with_workarounds(line: str) -> tuple[str, Syntax]:
    """Parse a copy of the line in which all that trips the parser is overwritten, in place."""
    copy = _without_noise(line)
    for _ in range(_MAX_PASSES):
        root = _syntax_tree((parsed := copy).encode())
        for syntax in _descendants(root):
            if respelling := _respelling(syntax, copy, line):
                start, end, text = respelling
                line = line[:start] + text + line[end:]
                copy = copy[:start] + _without_noise(text) + copy[end:]
                break
            if edits := list(_workarounds(syntax, copy, line)):
                for at, text in edits:
                    copy = copy[:at] + text + copy[at + len(text) :]
                # These are common, and what follows them was read rightly.
                if syntax.type not in ("comment", "variable_assignment", "!"):
                    break
        if copy == parsed:
            if root.has_error or any("$(" in _word_text(each, copy) for each in _descendants(root)):
                raise Unreadable("its syntax is wrong or unusual")
            return line, root
    raise Unreadable("too much of its syntax is unusual")


def _without_noise(text: str) -> str:
    text = re.sub(_NOISE, lambda found: "x" * len(found[0]), text)
    # It finds the commands in `${a:-$(b)}`, but not those in `${a#$(b)}`.
    text = re.sub(r"(?<=\$\{)\w+[#%/^,]", lambda found: "-".rjust(len(found[0]), "x"), text)
    return re.sub(r";;&|;&(?!>)", lambda found: ";;".ljust(len(found[0])), text).replace("<>", "< ")


def _word_text(syntax: Syntax, copy: str) -> str:
    """Return the text that the parser took for one word, if the shell would expand it."""
    inert = ("raw_string", "ansi_c_string", "comment", "$(", "$((")
    return "" if syntax.child_count or syntax.type in inert else copy[slice(*syntax.byte_range)]


def _respelling(syntax: Syntax, copy: str, line: str) -> tuple[int, int, str] | None:
    """Return a span of the line, and text that means the same and that the parser can read."""
    start, end = syntax.byte_range
    if syntax.type in ("((", "$((") and re.match(_TWO_SUBSHELLS, copy[end - 2 :]):
        return end - 1, end - 1, " "
    if "`" not in _word_text(syntax, copy):
        return None
    if not (found := re.compile(r"(?s)`((?:[^`\\]|\\.)*)`").match(line, copy.index("`", start))):
        raise Unreadable("a backtick has no partner")
    # Bash strips these backslashes before it reads the command.
    holders = (syntax.parent, syntax.parent and syntax.parent.parent)
    in_string = any(each and each.children[0].type == '"' for each in holders)
    command = re.sub(r'\\([$`\\"])' if in_string else r"\\([$`\\])", r"\1", found[1])
    return *found.span(), f"$( {command}\n)" if "#" in command else f"$( {command} )"


def _workarounds(syntax: Syntax, copy: str, line: str) -> Iterator[tuple[int, str]]:
    """Yield what to write into the copy, and where, if the parser misreads this piece."""
    (start, end), before, parent = syntax.byte_range, syntax.prev_sibling, syntax.parent
    assert parent
    in_command = parent.type in _SIMPLE or parent.type.endswith("_redirect")
    if syntax.type == "comment" and copy[start - 1 : start] not in " \t\n;&|()":
        yield start, "x"
    elif syntax.type == "comment" or (syntax.type == "!" and parent.type == "negated_command"):
        yield start, " " * (end - start)
    elif syntax.type == "heredoc_start" and before:
        first, last = _here_document(line, start)
        yield before.start_byte, "<".ljust(start - before.start_byte)
        yield first, " " * (last - first)
    elif syntax.type == "[[" and parent.has_error:
        if (test := re.compile(_PLAIN_TEST).match(copy, start)) and test[1].strip("x"):
            yield test.start(1), "x" * len(test[1])
    elif syntax.type in ("==", "=~") and parent.type != "binary_expression":
        # It takes all that follows for a regular expression.
        yield start, "xx"
    elif syntax.type == "variable_assignment" and (name := re.match(r"\w+(?==[^(])", copy[start:])):
        # Assignments have rules of their own, which fail before a redirection.
        yield from [] if parent.type == "c_style_for_statement" else [(start + name.end(), "x")]
    elif syntax.type == "command_name" and not before:
        # After a pipe, `time` is a program and not a keyword.
        if (time := re.match(_TIME, copy[start:])) and not re.search(_PIPE, copy[:start]):
            yield start, " " * len(time[0])
    elif before and (in_command or syntax.type.endswith("_redirect")):
        # It may take the next line for more words of this command.
        newline = re.compile(r"(?<!\\)\n").search(copy, before.end_byte, start)
        yield from [(newline.start(), ";")] if newline else []


def _descendants(syntax: Syntax) -> Iterator[Syntax]:
    for child in syntax.children:
        yield child
        yield from _descendants(child)


def _here_document(line: str, at: int) -> tuple[int, int]:
    """Return the span of the lines that belong to the delimiter that starts here."""
    opening = re.compile(r"[ \t]*([^\s;&|()<>]+)(?:\\\n|.)*").match(line, at)
    last = re.escape(re.sub(r"""["'\\]""", "", opening[1])) if opening else ""
    if opening and (end := re.compile(rf"\n\t*{last}$", re.MULTILINE).search(line, opening.end())):
        return opening.end(), end.end()
    raise Unreadable("a here-document has no end")


class _Builder:
    """Turns the parser's tree into nodes that are grouped as bash groups them."""

    def __init__(self, line: str) -> None:
        self._line = line

    def block(self, kind: Kind, start: int, end: int, children: Sequence[Syntax]) -> Node:
        parts: list[Node] = []
        for child in children:
            if child.type == "&":
                parts[-1] = Node("job", self._line, parts[-1].start, child.end_byte, parts[-1:])
            elif child.is_named:
                parts.append(self._statement(child))
        return Node(kind, self._line, start, end, parts)

    def _statement(self, syntax: Syntax) -> Node:
        parts = []
        for operator, pieces in _divided(list(_pieces(syntax)), "&&", "||"):
            commands = [self._command(each) for _, each in _divided(pieces, "|", "|&")]
            node = self._node("pipeline", pieces, commands)
            if negation := re.compile(_NEGATION).search(self._line, node.start - 80, node.start):
                node = Node("condition", self._line, negation.start(), node.end, [node])
            node.operator = operator
            parts.append(node)
        return Node("statement", self._line, parts[0].start, parts[-1].end, parts)

    def _command(self, pieces: list[Syntax]) -> Node:
        """The pieces are a command and its redirections."""
        first, *rest = pieces
        if first.type in _COMPOUND:
            kind: Kind = "function" if first.type == "function_definition" else "compound"
            return self._node(kind, pieces, [*self._inside(first), *map(self._word, rest)])
        words = [*first.children, *rest] if first.type in _SIMPLE else pieces
        node = self._node("simple", pieces, list(map(self._word, words)))
        if node.parts[0].text in _KEYWORDS:
            raise Unreadable(f"{quote(node.text)} is not plain enough")
        return node

    def _word(self, syntax: Syntax) -> Node:
        kind: Kind = "redirect" if syntax.type.endswith("_redirect") else "word"
        return self._node(kind, [syntax], self._inside(syntax))

    def _inside(self, syntax: Syntax) -> list[Node]:
        """Return the blocks in a piece of syntax, and the words that a loop or redirection has."""
        found, opener = [], None
        for in_block, run in groupby(syntax.children, lambda child: child.type in _IN_A_BLOCK):
            children = list(run)
            if in_block and opener and (kind := _BLOCK_AFTER.get(opener.type)):
                after = children[-1].next_sibling
                end = after.start_byte if after else syntax.end_byte
                found.append(self.block(kind, opener.end_byte, end, children))
                continue
            for opener in children:
                has_words = syntax.type in ("for_statement", "file_redirect")
                is_word = has_words and opener.type in _WORDS
                found += [self._word(opener)] if is_word else self._inside(opener)
        return found

    def _node(self, kind: Kind, pieces: Sequence[Syntax], parts: list[Node]) -> Node:
        return Node(kind, self._line, pieces[0].start_byte, pieces[-1].end_byte, parts)


def _pieces(syntax: Syntax) -> Iterator[Syntax]:
    """Yield a statement's commands, redirections and operators, in their order."""
    if syntax.type in _CHAINS:
        for child in syntax.children:
            yield from _pieces(child)
    else:
        yield syntax


def _divided(pieces: list[Syntax], *operators: str) -> list[tuple[str, list[Syntax]]]:
    """Return the runs between these operators, each with the operator before it."""
    runs: list[tuple[str, list[Syntax]]] = [("", [])]
    for piece in pieces:
        if piece.type in operators:
            runs.append((piece.type, []))
        else:
            runs[-1][1].append(piece)
    return runs


# The parts that permission rules judge

# Stands in a command for text that is known only once the shell runs, such as `$HOME`.
UNKNOWN = "\0"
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
    root = _syntax_tree(source := line.encode())
    if root.has_error:
        raise Unreadable("its syntax is wrong or unusual")
    nodes = root.children
    if (source[: nodes[0].start_byte] + source[nodes[-1].end_byte :] if nodes else source).strip():
        raise Unreadable("it has a stray backslash")
    splitter = _Splitter(source)
    splitter.statement(root, 0)
    return splitter.parts


class _Splitter:
    def __init__(self, source: bytes) -> None:
        self._source = source
        self.parts: list[Part] = []

    def statement(self, node: Syntax, depth: int) -> None:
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

    def _statements(self, node: Syntax, depth: int) -> None:
        for child in self._children(node, depth):
            if child.is_named:
                self.statement(child, depth + 1)

    def _command(self, node: Syntax, depth: int) -> None:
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

    def _built_in(self, node: Syntax) -> None:
        """Read `[ ... ]`, `export` and the like, which the parser treats as syntax, if simple."""
        text = self._text(node)
        if not re.fullmatch(r"(\[ [\w ./=!:,+-]* \]|\w+ [\w ./=:,+-]*)", text, re.ASCII):
            raise self._unusual(node)
        self._add(node, " ".join(text.split()))

    def _assignment(self, node: Syntax, depth: int) -> str:
        name, operator, *value = children = self._children(node, depth)
        if not _NAME.fullmatch(self._text(name)) or not _touching(children):
            raise self._unusual(node)
        text = "".join(self._word(each, depth + 1) for each in value)
        # Left as they are, the spaces in `A="1 git status" rm` would look like those of a command.
        return self._text(name) + self._text(operator) + re.sub(r"\s", UNKNOWN, text)

    def _loop(self, node: Syntax, depth: int) -> None:
        for child in self._children(node, depth):
            if child.type == "variable_name":
                # A loop sets a variable, and that may be PATH.
                self._add(child, f"{self._text(child)}={UNKNOWN}")
            elif child.type == "do_group":
                self.statement(child, depth + 1)
            elif child.is_named:
                self._word(child, depth + 1)

    def _redirect(self, node: Syntax, depth: int) -> None:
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

    def _here_document(self, node: Syntax, depth: int) -> None:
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

    def _word(self, node: Syntax, depth: int) -> str:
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

    def _string(self, node: Syntax, depth: int) -> str:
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

    def _children(self, node: Syntax, depth: int, *, words: bool = False) -> list[Syntax]:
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

    def _add(self, node: Syntax, plain: str, *may_run: str) -> None:
        if len(self.parts) == MAX_PARTS:
            raise Unreadable(f"it has more than {MAX_PARTS:,} parts")
        self.parts.append(Part(self._text(node), plain, tuple(dict.fromkeys((plain, *may_run)))))

    def _text(self, node: Syntax) -> str:
        return self._between(node.start_byte, node.end_byte)

    def _between(self, start: int, end: int) -> str:
        return self._source[start:end].decode()

    def _unusual(self, node: Syntax) -> Unreadable:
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


def _touching(nodes: list[Syntax]) -> bool:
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
