"""Making a shell line fail when any part of it fails.

`set -e -o pipefail` will not do. It misses `a && b; c`, `echo $(a)` and background jobs, fails
`yes | head -1`, and makes `! pytest | grep -q FAILED` pass with failing tests.

A check must miss no failure, so it is rewritten: each part whose status the shell would drop is
made to report it. What is added is POSIX, so that the script of an `sh -c` keeps its own shell.
An agent's command must do just what it does in bash, which rewriting cannot promise (`set -x`, a
writer that waits for SIGPIPE). So that is only watched by traps, which see less.
"""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest

from teamrunner.workspace.process import Command, shown
from teamrunner.workspace.shell import Node, Unreadable, gives_up, parse, script_index

# A program that writes this much after its reader has left is taken to be endless.
MAX_UNREAD_BYTES = 16_000_000
# Linux takes 128 kB in one argument.
_MAX_SCRIPT_BYTES = 125_000
# A scope, from __open to __close, fails if a part inside it has signalled. A signal reaches it
# from any subshell, and needs no file. __open keeps `$?`, which the part may be about to test.
_FUNCTIONS = f"""\
__open() {{ __s=$?; set +e; __scope=$(exec /bin/sh -c 'echo $PPID'); \
__failed=0 __endless=0 __jobs=; trap __failed=1 USR1; trap __endless=1 USR2; return $__s; }}; \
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
# These note a failure that `| tail` or `; echo` would drop, and keep `$_` as it was.
_TRAPS = """\
__piped() { case ${1//141/0} in *[1-9]*[!0-9][0-9]*) \
__failure="the parts of a pipe ended with exit statuses $1";; esac; }; \
__end() { set +x; [ "$1" != 0 ] || [ -z "${__failure-}" ] || { echo "[$__failure]"; exit 1; }; }; \
__failed() { __failure="${1:0:80} failed with exit status $2"; }; \
trap '{ __failed "$BASH_COMMAND" $? "$_"; } 2>/dev/null' ERR; \
trap '{ __piped "${PIPESTATUS[*]-}" "$_"; } 2>/dev/null' DEBUG; \
trap '{ __end $?; } >&2 2>/dev/null' EXIT
"""
_ENDLESS = re.compile(r"yes\b(?![-.])|while\s+(?:true|:)[\s;]|tail\s[^|]*(?<=\s)-\w*[fF]\b")
_TEST = r"(?:if\s+)?(?:test\s|\[|\(\(|case\s)"
_RETURNS = r"(?:exit|return)\s"
_ASSIGNS = re.compile(r"(?:local\s+)?(\w+)=")
_TO_STATUS = r"[^;\n]*\$(?:\?|\{?PIPESTATUS)"
_SEARCHES = re.compile(r"(?:[ef]?grep|rg|git\s+grep)\s")
_SETS_UP = re.compile(r"(?:source|\.|export|continue|break)(?:\s|\Z)")
_CHANGES_THE_SHELL = re.compile(r"\w=|\b(?:cd|exit|return|break|continue|source|read)\b|\s\.\s")
_EXPANSION = r"\$(?:\w+|[@*?$!#]|\{[^{}]*\}|\([^()]*\)|\(\([^()]*\)\))"
# Holds the place of an expansion that belongs to an outer shell.
_HOLE = "\ue000"
# Holds the place of the commands in such an expansion.
_COMMANDS = "\ue001"
_QUOTED_PIECE = rf"""(?sx)
      '([^']*)'
    | "((?:{_EXPANSION} | \\. | \$(?![({{]) | [^"\\$])*+)"
    | ({_EXPANSION} | \\. | [\w./=:,+@%-])
"""
# Without one of these, a script is one command, and has its status.
_SEVERAL_PARTS = re.compile(r"[;&|\n`]|[$<>]\(|\$'")


def find_shell() -> str:
    """Return bash, in which people try their lines, or else sh. This reads the disk."""
    system = None if sys.platform == "win32" else shutil.which("bash", path=os.defpath)
    return system or shutil.which("bash") or "/bin/sh"


def strict_argv(command: Command) -> list[str]:
    """Return what to start, so that it fails if any part of it fails. This reads the disk.

    Raises `Unreadable` if that cannot be promised. The message says what to do instead.
    """
    try:
        if _COMMANDS in shown(command):
            raise Unreadable("it holds the character U+E001")
        if isinstance(command, str):
            return [find_shell(), "-c", "--", _strict_script(command, stop_early="\n" in command)]
        at = script_index(command)
        return [_strict_script(word) if n == at else word for n, word in enumerate(command)]
    except (Unreadable, RecursionError) as error:
        why = error if isinstance(error, Unreadable) else "it is nested too deeply"
        raise Unreadable(
            f"{why}, so a part of it could fail unnoticed; write it more simply, "
            "or put it in a script that exits with the right status"
        ) from None


def _strict_script(script: str, *, stop_early: bool = False) -> str:
    """Return a script that runs as this one does, and fails if any part of it fails.

    A part whose status the script itself tests, with `if`, `while`, `!`, `||` or `test $?`, may
    fail, and so may a `grep` whose output it tests. `stop_early` ends it at the first failure,
    as `set -e` does.
    """
    if not _SEVERAL_PARTS.search(script):
        return script
    options, tree = "set -e; " if stop_early else "", parse(script)
    if (body := _Rewriter().rewrite(tree)) == tree.text:
        return options + script
    # Nothing can be using a job that the script ends with, so it is work to wait for.
    wait = "wait; " if tree.parts[-1].kind == "job" else ""
    strict = f"{_FUNCTIONS}__open; ( {options}{body}\n{wait}__linger ); __close"
    if len(strict.encode(errors="replace")) > _MAX_SCRIPT_BYTES:
        raise Unreadable("it has too many parts")
    return strict


def watched(line: str) -> str:
    """Return a bash script that runs the line as it is, and fails if `|` or `;` drop a failure."""
    return _TRAPS + line


class _Rewriter:
    """Rewrites one script. A part is `handled` if a `||` or a test of `$?` must see its failure."""

    def __init__(self) -> None:
        # Where each `grep` starts whose output is tested, as in `test -z "$(grep TODO a)"`.
        self._may_find_nothing: set[int] = set()

    def rewrite(self, node: Node, *, handled: bool = False) -> str:
        match node.kind:
            case "condition":
                return node.text
            case "block" | "dropped":
                statements = list(self._statements(node, handled))
                in_subshell = node.line.endswith("(", 0, node.start)
                if in_subshell and any(part.kind == "job" for part in node.parts):
                    statements[-1] += " __linger" if node.parts[-1].kind == "job" else "; __linger"
                return _with_parts(node, statements)
            case "statement":
                return _with_parts(node, list(self._operands(node, handled)))
            case "pipeline" if len(node.parts) > 1:
                return self._pipeline(node)
            case "compound" if handled and "PIPESTATUS" not in node.text:
                if node.text.startswith("(") or not _CHANGES_THE_SHELL.search(node.text):
                    return f" ( __open; ( {self.rewrite(node)} ); __close )"
            case "simple" if node.start in self._may_find_nothing:
                self._may_find_nothing.remove(node.start)
                search = self.rewrite(node, handled=handled)
                return f"{{ {search}; __s=$?; (exit $((__s == 1 ? 0 : __s))); }}"
        if re.match(_TEST, node.text) or (node.kind == "simple" and _sets_tested_variable(node)):
            self._may_find_nothing.update(_searches(node))
        at = node.kind == "simple" and script_index([part.text.strip("\"'") for part in node.parts])
        parts = [
            self._script(part, handled) if at and n == at else self.rewrite(part, handled=handled)
            for n, part in enumerate(node.parts)
        ]
        return _with_parts(node, parts)

    def _script(self, word: Node, handled: bool) -> str:
        """Rewrite the script of an `sh -c`, and the commands that the outer shell runs in it."""
        strict = _strict_word(_with_parts(word, [_COMMANDS] * len(word.parts)))
        parts = (self.rewrite(part, handled=handled) for part in word.parts)
        return re.sub(_COMMANDS, lambda _: next(parts), strict)

    def _statements(self, block: Node, handled: bool) -> Iterator[str]:
        for part, after in zip_longest(block.parts, block.parts[1:]):
            tested = bool(after and re.match(_TEST + _TO_STATUS, after.text))
            if tested or (after and _passes_status_on(after)):
                # A pipeline that is rewritten has only one status, and not one for each part.
                kept = "PIPESTATUS" in after.text
                yield part.text if kept else self.rewrite(part, handled=handled or tested)
            elif handled:
                yield self.rewrite(part, handled=True)
            elif part.kind == "job":
                job, name = self.rewrite(part.parts[0]), _label(part.parts[0].text)
                yield f'{{ {job} & __watch {name}; }} & __jobs="$__jobs $!"; '
            elif (after is None and block.kind == "block") or _may_fail(part):
                yield self.rewrite(part)
            else:
                yield f'{self.rewrite(part)}; __report {_label(part.text)} "${{_-}}"'

    def _operands(self, statement: Node, handled: bool) -> Iterator[str]:
        for index, part in enumerate(statement.parts):
            rest = statement.parts[index + 1 :]
            if rest and _ends_a_guard(rest[0]):
                yield part.text
            else:
                # `a || exit 1` fails all the same.
                rescued = any(later.operator == "||" and not gives_up(later) for later in rest)
                yield self.rewrite(part, handled=handled or rescued)

    def _pipeline(self, node: Node) -> str:
        """A reader that leaves early does not end its writer, whose own status is wanted."""
        text = self.rewrite(node.parts[0])
        for last, part in pairwise(node.parts):
            pipe, reader = node.line[last.end : part.start], self.rewrite(part)
            if last is node.parts[0] and _ENDLESS.match(last.text):
                text = f"( __open; {last.text}{pipe}{reader}; __close )"
            else:
                writer = _label(node.line[node.start : last.end])
                text = (
                    f"( __open; {{ ( {text} ); __report {writer}; }}"
                    f"{pipe}{{ ( {reader} ); __drain; }}; __close )"
                )
        # In `$(a | b)` two brackets side by side would open arithmetic.
        return f" {text} "


def _searches(node: Node) -> Iterator[int]:
    """Yield the start of each `grep` in a command's `$(...)`, if its status decides nothing."""
    for part in node.parts:
        if part.kind == "word":
            yield from _searches(part)
        elif part.kind == "dropped" and not re.search(r"&&|\|\||<<", part.text):
            yield from (part.start + found.start() for found in _SEARCHES.finditer(part.text))


def _passes_status_on(node: Node) -> bool:
    """Whether this returns the last status, or keeps it to be tested or returned."""
    if re.match(_ASSIGNS.pattern + _TO_STATUS, node.text):
        return _sets_tested_variable(node)
    return bool(re.match(_RETURNS + _TO_STATUS, node.text))


def _sets_tested_variable(node: Node) -> bool:
    """Whether this sets a variable that is tested or returned before it is set again."""
    if not (name := _ASSIGNS.match(node.text)):
        return False
    rest = re.split(rf"\b{name[1]}=", node.line[node.end :])[0]
    return bool(re.search(rf"(?:{_TEST}|{_RETURNS})[^;\n]*\$\{{?{name[1]}\b", rest))


def _may_fail(statement: Node) -> bool:
    """Whether it is a guard, or a step that is optional: `[ -f a ] && . ./a`."""
    match statement.parts:
        case [first, then] if then.operator == "&&" and _SETS_UP.match(then.text):
            return bool(re.match(_TEST, first.text))
    return _ends_a_guard(statement.parts[-1])


def _ends_a_guard(operand: Node) -> bool:
    """Whether it is the `exit 1` of `a && exit 1`, in which `a` is meant to fail."""
    return operand.operator == "&&" and gives_up(operand)


def _with_parts(node: Node, parts: Sequence[str]) -> str:
    pieces, at = [], node.start
    for part, text in zip(node.parts, parts, strict=True):
        pieces += [node.line[at : part.start], text]
        at = part.end
    return "".join([*pieces, node.line[at : node.end]])


def _label(text: str) -> str:
    return shlex.quote(" ".join(text.replace(_HOLE, "...").split())[:80])


def _strict_word(word: str) -> str:
    """Rewrite a quoted script. What the outer shell expands in it stays that shell's to expand."""
    expansions: list[str] = []

    def unescaped(found: re.Match[str]) -> str:
        if found[0].startswith("$"):
            expansions.append(found[0])
            return _HOLE
        return found[0][1:].strip("\n")

    def unquoted(piece: re.Match[str]) -> str:
        single, double, bare = piece.groups("")
        quoted = re.sub(rf'\\["\\$`\n]|{_EXPANSION}', unescaped, double)
        return single + quoted + re.sub(rf"(?s)\\.|{_EXPANSION}", unescaped, bare)

    script = re.sub(_QUOTED_PIECE, unquoted, word)
    if re.sub(_QUOTED_PIECE, "", word) or _HOLE in word or _COMMANDS in script:
        if _SEVERAL_PARTS.search(word):
            raise Unreadable("the quotes round the script of an `sh -c` are unusual")
        return word
    if (strict := _strict_script(script)) == script:
        return word
    return re.sub(_HOLE, lambda _: f"'\"{expansions.pop(0)}\"'", shlex.quote(strict))
