"""Shell lines: which commands one runs, and making it fail when any part of it fails.

`set -e -o pipefail` will not do. It misses `a && b; c`, `echo $(a)` and background jobs, fails
`yes | head -1`, and makes `! pytest | grep -q FAILED` pass with failing tests. So the line is
parsed, and each part whose status the shell would drop is made to report it. What is added is
POSIX, so that the script of an `sh -c` keeps its own shell.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

# A program that writes this much after its reader has left is taken to be endless.
MAX_UNREAD_BYTES = 16_000_000
# Linux takes 128 kB in one argument.
_MAX_SCRIPT_BYTES = 125_000
# A scope, from __open to __close, fails if a part inside it has signalled. A signal reaches it
# from any subshell, and needs no file.
_FUNCTIONS = f"""\
__open() {{ set +e; __scope=$(exec /bin/sh -c 'echo $PPID'); __failed=0 __endless=0 __jobs=; \
trap __failed=1 USR1; trap __endless=1 USR2; }}; \
__close() {{ __s=$?; exit $((__s ? __s : __failed && !__endless)); }}; \
__report() {{ __s=$?; case $__s in 0) return 0;; 141) ;; \
*) printf '[%s failed with exit status %s]\\n' "$1" $__s >&2;; esac; \
kill -USR1 $__scope 2>/dev/null; return $__s; }}; \
__drain() {{ __s=$?; [ $(command -p head -c {MAX_UNREAD_BYTES} | command -p wc -c) \
-lt {MAX_UNREAD_BYTES} ] || kill -USR2 $__scope; return $__s; }}; \
__watch() {{ set +e; trap 'kill $! 2>/dev/null; wait $!; exit' TERM; wait $!; __s=$?; \
case $__s in 130|137|143) return $__s;; esac; (exit $__s); __report "$1"; }}; \
__linger() {{ __s=$? __n=0; for __job in $__jobs; do while kill -0 $__job 2>/dev/null; do \
[ $((__n += 1)) -le 20 ] || {{ echo '[a background job was still running]' >&2; break; }}; \
command -p sleep 0.1; done; done; return $__s; }}; \
"""
_SHELL = re.compile(r"(?:.*/)?(?:ba|da|a|k|z)?sh")
_ENDLESS = re.compile(r"yes\b(?![-.])|while\s+(?:true|:)[\s;]|tail\s[^|]*(?<=\s)-\w*[fF]\b")
# These only print or look for their arguments, so an `sh -c` among them is text.
_PRINTS = ("echo", "printf", "grep", "rg")
_TEST = r"(?:if\s+)?(?:test\s|\[|\(\(|case\s)"
_RETURNS = r"(?:exit|return)\s"
_ASSIGNS = re.compile(r"(?:local\s+)?(\w+)=")
_TO_STATUS = r"[^;\n]*\$(?:\?|\{?PIPESTATUS)"
_SEARCHES = re.compile(r"(?:[ef]?grep|rg|git\s+grep)\s")
_SETS_UP = re.compile(r"(?:source|\.|export|continue|break)(?:\s|\Z)")
_GIVES_UP = re.compile(r"(?:\{(?:.*[;\n])?\s*)?(?:exit|return)\s+[1-9]\d*[;\s}]*", re.DOTALL)
_CHANGES_THE_SHELL = re.compile(r"\w=|\b(?:cd|exit|return|break|continue|source|read)\b|\s\.\s")
_EXPANSION = r"\$(?:\w+|[@*?$!#]|\{[^{}]*\}|\([^()]*\))"
_END = r"(?=[\s;&|()<>]|\Z)"
_HOLE = "\ue000"


def strict_script(script: str, *, stop_early: bool = False) -> str:
    """Return a script that runs as this one does, and fails if any part of it fails.

    A part whose status the script itself tests, with `if`, `while`, `!`, `||` or `test $?`, may
    fail, and so may a `grep` whose output it tests. `stop_early` ends it at the first failure,
    as `set -e` does.
    """
    options = "set -e; " if stop_early else ""
    try:
        tree = _Parser(script).script()
        body = _Script(script).rewrite(tree, _Role.JUDGED)
    except (_NotParsed, RecursionError):
        body = None
    if body == script:
        return options + script
    if body is not None:
        # Nothing can be using a job that the script ends with, so it is work to wait for.
        wait = "wait; " if tree.parts[-1].kind == "job" else ""
        strict = f"{_FUNCTIONS}__open; ( {options}{body}\n{wait}__linger ); __close"
        if len(strict.encode(errors="replace")) <= _MAX_SCRIPT_BYTES:
            return strict
    return f"set -e; (set -o pipefail) 2>/dev/null && set -o pipefail; {script}"


def strict_argv(argv: Sequence[str]) -> list[str]:
    """Return the argv, with the script of an `sh -c` in it made strict."""
    at = _script_among(argv)
    return [strict_script(word) if index == at else word for index, word in enumerate(argv)]


def needed_commands(command: str | Sequence[str]) -> Iterator[list[str]]:
    """Yield the words, still quoted, of each command that must succeed for this one to pass.

    A part that may or may not run, such as an `if`, is an empty list.
    """
    if not isinstance(command, str):
        yield list(map(shlex.quote, command))
        if at := _script_among(command):
            yield from needed_commands(command[at])
        return
    with suppress(_NotParsed, RecursionError):
        yield from _Script(command).needed(_Parser(command).script())


def _script_among(words: Sequence[str]) -> int | None:
    shell = next((i for i, word in enumerate(words) if _SHELL.fullmatch(word)), len(words))
    if not set(words[:shell]).isdisjoint(_PRINTS):
        return None
    takes_script = False
    for index in range(shell + 1, len(words)):
        if words[index].startswith(("-", "+")):
            takes_script |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", words[index]))
        elif not re.fullmatch(r"[-+][a-zA-Z]*[oO]", words[index - 1]):
            return index if takes_script else None
    return None


class _NotParsed(Exception):
    """The script is not valid, or uses syntax that the parser does not know."""


@dataclass(slots=True)
class _Node:
    """A span of the script, and the spans inside it that may hold commands."""

    kind: str
    start: int
    end: int = 0
    parts: list["_Node"] = field(default_factory=list)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at, self._end = text, 0, len(text)
        self._here_documents: list[str] = []

    def script(self) -> _Node:
        node = self._list("list")
        self._expect(r"\Z")
        return node

    def _sees(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.DOTALL).match(self._text, self._at, self._end)

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := self._sees(pattern):
            self._at = found.end()
        return found

    def _expect(self, pattern: str) -> str:
        if not (found := self._take(pattern)):
            raise _NotParsed
        return found[0]

    def _skip(self, *, lines: bool = False) -> None:
        while self._take(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?") and lines and self._take(r"\n"):
            while self._here_documents:
                last_line = re.escape(self._here_documents.pop(0))
                self._expect(rf"(?:[^\n]*\n)*?\t*{last_line}(?:\n|\Z)")

    def _list(self, kind: str) -> _Node:
        node = _Node(kind, self._at)
        self._skip(lines=True)
        while not self._sees(rf"\Z|\)|;[;&]|(?:then|do|done|fi|elif|else|esac|\}}){_END}"):
            statement = self._joined("statement", r"&&|\|\|", self._pipeline)
            if self._take("&"):
                statement = _Node("job", statement.start, self._at, [statement])
            else:
                self._take(r";(?![;&])")
            node.parts.append(statement)
            self._skip(lines=True)
        node.end = self._at
        return node

    def _joined(self, kind: str, operator: str, parse: Callable[[], _Node]) -> _Node:
        parts = [parse()]
        while self._take(operator):
            self._skip(lines=True)
            parts.append(parse())
        return _Node(kind, parts[0].start, parts[-1].end, parts)

    def _pipeline(self) -> _Node:
        start = self._at
        prefix = self._expect(r"(?:(?:!|time(?:[ \t]+-p)?)[ \t]+)*")
        node = self._joined("pipeline", r"\|(?!\|)&?", self._command)
        return _Node("condition" if "!" in prefix else "timed", start, node.end, [node])

    def _command(self) -> _Node:
        node = _Node("compound", self._at)
        if self._take(r"function\s+[\w:.-]+(?:\s*\(\s*\))?|[\w:.-]+[ \t]*\(\s*\)"):
            self._skip(lines=True)
            body = self._command()
            return _Node("function", node.start, body.end, [body])
        if self._arithmetic(node, r"\(\("):
            pass
        elif opening := self._take(r"\(|\{(?=\s)"):
            node.parts.append(self._list("list"))
            self._expect(r"\)" if opening[0] == "(" else r"\}")
        elif self._take(r"\[\[\s"):
            self._enclosed(node, rf"\]\]{_END}")
        elif self._take(f"if{_END}"):
            keyword = "if"
            while keyword != "fi":
                node.parts.append(self._list("condition" if keyword.endswith("if") else "list"))
                keyword = self._expect("then|elif|else|fi")
        elif self._take(f"(?:while|until){_END}"):
            node.parts.append(self._list("condition"))
            self._loop(node)
        elif self._take(r"(?:for|select)\s"):
            self._enclosed(node, rf"[;\n]\s*(?=do{_END})")
            self._loop(node)
        elif self._take(r"case\s"):
            self._case(node)
        else:
            node.kind = "simple"
        node.end = self._at
        self._words(node)
        if node.end == node.start:
            raise _NotParsed
        return node

    def _loop(self, node: _Node) -> None:
        self._expect("do")
        node.parts.append(self._list("dropped"))
        self._expect("done")

    def _case(self, node: _Node) -> None:
        self._enclosed(node, r"\sin\s")
        self._skip(lines=True)
        while not self._take("esac"):
            self._take(r"\(")
            self._enclosed(node, r"\)")
            node.parts.append(self._list("list"))
            self._take(r";;&?|;&")
            self._skip(lines=True)

    def _words(self, node: _Node) -> None:
        while True:
            self._skip()
            if here := self._take(r"<<(?!<)-?[ \t]*([^\s;&|()<>]+)"):
                self._here_documents.append(re.sub(r"""["'\\]""", "", here[1]))
            elif not self._take(r"<<<|&>>?|>\||[<>](?!\()&?"):
                word = _Node("word", self._at)
                while self._quoted(word) or self._take(r"(?:[^\s;&|()<>'\"\\$`]|\$(?![({']))+"):
                    # An array, or a pattern such as @(a|b).
                    if self._text[self._at - 1] in "=@!+*?" and self._take(r"\("):
                        self._enclosed(word, r"\)")
                if self._at == word.start:
                    return
                word.end = self._at
                node.parts.append(word)
            node.end = self._at

    def _enclosed(self, node: _Node, closing: str) -> None:
        """Pass over text that is no command, such as arithmetic or a pattern."""
        while not self._take(closing):
            if self._take(r"\("):
                self._enclosed(node, r"\)")
            elif not self._quoted(node):
                self._expect(".")

    def _arithmetic(self, node: _Node, opening: str) -> bool:
        """Pass over `(( ))`, but not over a subshell that opens with another: `((a); b)`."""
        start, known = self._at, len(node.parts)
        if self._take(opening):
            self._enclosed(node, r"\)")
            if self._take(r"\)"):
                return True
        self._at, node.parts = start, node.parts[:known]
        return False

    def _quoted(self, node: _Node) -> bool:
        """Pass over a quotation or an expansion, if one starts here."""
        if self._take('"'):
            while not self._take('"'):
                if not self._expansion(node):
                    self._expect(r'\\.|[^"\\$`]+|\$')
        elif self._take(r"[<>]\("):
            node.parts.append(self._list("dropped"))
            self._expect(r"\)")
        else:
            return bool(self._take(r"\\.|'[^']*'|\$'(?:[^'\\]|\\.)*'")) or self._expansion(node)
        return True

    def _expansion(self, node: _Node) -> bool:
        if self._arithmetic(node, r"\$\(\("):
            return True
        if self._take(r"\$\(\s*<[^()<;&|]*\)"):
            pass  # With anything added, `$(<file)` would no longer read the file.
        elif self._take(r"\$\{"):
            self._enclosed(node, r"\}")
        elif self._take(r"\$\("):
            node.parts.append(self._list("dropped"))
            self._expect(r"\)")
        elif found := self._sees(r"`[^`\\]*`"):
            end, self._end, self._at = self._end, found.end() - 1, self._at + 1
            node.parts.append(_Node("backticks", *found.span(), [self._list("dropped")]))
            self._expect(r"\Z")
            self._end, self._at = end, found.end()
        else:
            return bool(self._take(r"`(?:[^`\\]|\\.)*`"))
        return True


class _Role(Enum):
    JUDGED = auto()
    """Its failure fails the line."""
    HANDLED = auto()
    """It stands before `||`, which must see its failure."""


class _Script:
    def __init__(self, text: str) -> None:
        self._text = text
        # Where each `grep` starts whose output is tested, as in `test -z "$(grep TODO a)"`.
        self._may_find_nothing: set[int] = set()

    def needed(self, node: _Node) -> Iterator[list[str]]:
        source, parts = self._source(node), node.parts
        if node.kind == "simple":
            words = [self._source(part) for part in parts]
            yield words
            if _script_among(words) == 2 and re.fullmatch(r"'[^']*'|\"[^\"\\]*\"", words[2]):
                yield from needed_commands(words[2][1:-1])
            return
        if node.kind == "statement" and any(self._follows("||", part) for part in parts):
            parts = (
                parts[:1] if len(parts) == 2 and _GIVES_UP.fullmatch(self._source(parts[1])) else []
            )
        if (
            not parts
            or node.kind in ("condition", "function")
            or (node.kind == "compound" and source[0] not in "({")
        ):
            # What it runs is not known, and it may change what later commands find.
            yield []
            return
        for part in parts:
            yield from self.needed(part)

    def rewrite(self, node: _Node, role: _Role) -> str:
        if node.kind == "condition":
            return self._source(node)
        match node.kind:
            case "list" | "dropped":
                statements = list(self._statements(node, role))
                in_subshell = self._text.endswith("(", 0, node.start)
                if in_subshell and any(part.kind == "job" for part in node.parts):
                    statements[-1] += " __linger" if node.parts[-1].kind == "job" else "; __linger"
                return self._with(node, statements)
            case "statement":
                return self._with(node, list(self._operands(node, role)))
            case "pipeline" if len(node.parts) > 1:
                return self._pipeline(node)
            case "backticks":
                return f"$( {self.rewrite(node.parts[0], role)} )"
            case "compound" if role is _Role.HANDLED:
                source = self._source(node)
                if source.startswith("(") or not _CHANGES_THE_SHELL.search(source):
                    return f" ( __open; ( {self.rewrite(node, _Role.JUDGED)} ); __close )"
            case "simple" if node.start in self._may_find_nothing:
                self._may_find_nothing.remove(node.start)
                return f"{{ {self.rewrite(node, role)}; __s=$?; (exit $((__s == 1 ? 0 : __s))); }}"
        if re.match(_TEST, self._source(node)) or (node.kind == "simple" and self._is_used(node)):
            self._may_find_nothing.update(self._searches(node))
        parts = [self.rewrite(part, role) for part in node.parts]
        if node.kind == "simple" and (at := _script_among([p.strip("\"'") for p in parts])):
            parts[at] = _strict_word(self._source(node.parts[at])) or parts[at]
        return self._with(node, parts)

    def _searches(self, node: _Node) -> Iterator[int]:
        """Yield the start of each `grep` in a command's `$(...)`, if its status decides nothing."""
        for part in node.parts:
            if part.kind in ("word", "backticks"):
                yield from self._searches(part)
            elif part.kind == "dropped":
                for found in _SEARCHES.finditer(self._text, part.start, part.end):
                    if not re.search(r"&&|\|\||<<", self._source(part)):
                        yield found.start()

    def _statements(self, node: _Node, role: _Role) -> Iterator[str]:
        for part, after in zip(node.parts, [*node.parts[1:], None], strict=False):
            if after and re.match(_TEST + _TO_STATUS, self._source(after)):
                yield self._keeping_status(part, after, _Role.HANDLED)
            elif after and self._passes_status_on(after):
                yield self._keeping_status(part, after, role)
            elif role is _Role.HANDLED:
                yield self.rewrite(part, role)
            elif part.kind == "job":
                job, name = self.rewrite(part.parts[0], role), self._name(part.parts[0])
                yield f'{{ {job} & __watch {name}; }} & __jobs="$__jobs $!"; '
            elif (after is None and node.kind == "list") or self._may_fail(part):
                yield self.rewrite(part, role)
            else:
                yield f'{self.rewrite(part, role)}; __report {self._name(part)} "${{_-}}"'

    def _keeping_status(self, node: _Node, after: _Node, role: _Role) -> str:
        """A pipeline that is rewritten has only one status, and not one for each part."""
        return (
            self._source(node) if "PIPESTATUS" in self._source(after) else self.rewrite(node, role)
        )

    def _passes_status_on(self, node: _Node) -> bool:
        """Whether this returns the last status, or keeps it to be tested or returned."""
        if re.match(_ASSIGNS.pattern + _TO_STATUS, self._source(node)):
            return self._is_used(node)
        return bool(re.match(_RETURNS + _TO_STATUS, self._source(node)))

    def _is_used(self, node: _Node) -> bool:
        """Whether this sets a variable that is tested or returned before it is set again."""
        if not (name := _ASSIGNS.match(self._source(node))):
            return False
        rest = re.split(rf"\b{name[1]}=", self._text[node.end :])[0]
        return bool(re.search(rf"(?:{_TEST}|{_RETURNS})[^;\n]*\$\{{?{name[1]}\b", rest))

    def _operands(self, node: _Node, role: _Role) -> Iterator[str]:
        for index, part in enumerate(node.parts):
            rest = node.parts[index + 1 :]
            if self._is_guard(rest[:1]):
                yield self._source(part)
            else:
                # `a || exit 1` fails all the same.
                handled = any(
                    self._follows("||", later) and not _GIVES_UP.fullmatch(self._source(later))
                    for later in rest
                )
                yield self.rewrite(part, _Role.HANDLED if handled else role)

    def _may_fail(self, statement: _Node) -> bool:
        """Whether it is a guard, or a step that is optional: `[ -f a ] && . ./a`."""
        first, *rest = statement.parts
        return self._is_guard(rest) or bool(
            len(rest) == 1
            and self._follows("&&", rest[0])
            and re.match(_TEST, self._source(first))
            and _SETS_UP.match(self._source(rest[0]))
        )

    def _is_guard(self, operands: Sequence[_Node]) -> bool:
        """Whether they end as `a && exit 1` does, in which `a` is meant to fail."""
        return any(
            self._follows("&&", last) and _GIVES_UP.fullmatch(self._source(last))
            for last in operands[-1:]
        )

    def _follows(self, operator: str, node: _Node) -> bool:
        return self._text[: node.start].rstrip(" \t\n\\").endswith(operator)

    def _pipeline(self, node: _Node) -> str:
        """A reader that leaves early does not end its writer, whose own status is wanted."""
        last = node.parts[0]
        text = self.rewrite(last, _Role.JUDGED)
        for part in node.parts[1:]:
            writer = _Node("pipeline", node.start, last.end)
            pipe, reader = self._text[last.end : part.start], self.rewrite(part, _Role.JUDGED)
            if last is node.parts[0] and _ENDLESS.match(self._source(last)):
                text = f"( __open; {self._source(last)}{pipe}{reader}; __close )"
            else:
                text = (
                    f"( __open; {{ ( {text} ); __report {self._name(writer)}; }}"
                    f"{pipe}{{ ( {reader} ); __drain; }}; __close )"
                )
            last = part
        # In `$(a | b)` two brackets side by side would open arithmetic.
        return f" {text} "

    def _with(self, node: _Node, parts: Sequence[str]) -> str:
        pieces, at = [], node.start
        for part, text in zip(node.parts, parts, strict=True):
            pieces += [self._text[at : part.start], text]
            at = part.end
        return "".join([*pieces, self._text[at : node.end]])

    def _source(self, node: _Node) -> str:
        return self._text[node.start : node.end]

    def _name(self, node: _Node) -> str:
        return shlex.quote(" ".join(self._source(node).replace(_HOLE, "...").split())[:80])


def _strict_word(word: str) -> str | None:
    """Rewrite a quoted script. What the outer shell expands in it stays that shell's to expand."""
    expansions: list[str] = []

    def unquoted(found: re.Match[str]) -> str:
        if found[0].startswith("$"):
            expansions.append(found[0])
            return _HOLE
        return found[0][1:].strip("\n")

    if inside := re.fullmatch(r'"((?:[^"\\`]|\\.)*)"', word, re.DOTALL):
        script = re.sub(rf'\\["\\$`\n]|{_EXPANSION}', unquoted, inside[1])
    elif re.fullmatch(r"""(?:'[^']*'|\\'|"'")+""", word):
        script = shlex.split(word)[0]
    else:
        return None
    if _HOLE in word or (strict := strict_script(script)) == script:
        return None
    return re.sub(_HOLE, lambda _: f"'\"{expansions.pop(0)}\"'", shlex.quote(strict))
