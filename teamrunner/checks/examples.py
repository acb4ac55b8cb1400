"""Reading the examples that a goal gives for a Python function. What is unsure is left out."""

import ast
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Literal

from teamrunner.checks.syntax import parse_python

MAX_EXAMPLES = 50
_MAX_LINE_CHARS = 2_000
_MAX_CALLS_READ = 500
_MAX_DEPTH = 20

Standing = Literal["wanted", "stated", "doubtful"]


@dataclass(frozen=True, slots=True)
class Example:
    """A call of `function`, with literals alone, and what it is to give.

    Attributes:
        expected: A literal, or with `raises` the name of an error's class.
        exact: Whether it was written as code. In prose, 1.41 may stand for 1.41421.
        standing: `wanted` is asked for in so many words. `stated` may describe code that is to
            change, and `doubtful`, in a goal about a bug, may well do so.
    """

    function: str
    call: str
    expected: str
    raises: bool = False
    exact: bool = False
    standing: Standing = "stated"


_CALL = re.compile(r"(?<![\w.])[A-Za-z_]\w*+\(")
_NOT_SPACE = re.compile(r"\S")
_FORMULA = re.compile(r"\b(\w++)\([a-z]\) *= ")
_WRAPPERS = {"abs", "bool", "dict", "len", "list", "max", "min", "print", "round", "set"}
_WRAPPERS |= {"sorted", "str", "sum", "tuple", "int", "float"}
_WORDS = {"true": "True", "false": "False", "null": "None"}
_MUST = r"(?:should|must|shall|ought to|has to|needs to|is expected to|to)"
_LINK = re.compile(
    rf"""`?\s*(?:\#\s*)?(?:
      (?P<sign>={{1,3}}>|-{{1,2}}>|[→➞⇒⟶➔➜]|==|=)
    | (?P<must>{_MUST}\s+)?(?:
        (?P<raises>raises?|throws?)(?:\s+an?)?
      | (?P<verb>returns?|gives?|equals?|evaluates?\s+to|is|be):?
      )(?=[\s`])
    )\s*(?:(?P<also>raises)\s+)?`?""",
    re.VERBOSE | re.IGNORECASE,
)
_ERROR = re.compile(r"(?:\w+\.)*([A-Z]\w*(?:Error|Exception))\b(?:\([^()]*\)|: .*)?")
# What may follow a value. A number, an operator or an "if" would make it part of something more.
_END = re.compile(
    r"""`?(?:\s*(?:$|\#|\"{3}|'{3}|\|\s*$)|[.;](?:\s|$)|,\s*$|\)[.,]?(?:\s|$)
    |,?\s+(?:and\s+`?\w+\(|because\b|since\b|as\b|\([A-Za-z]{2})|,\s*`?\w+\(
    |(?P<contrast>,?\s+(?:not|instead\sof|rather\sthan|but)\b))""",
    re.VERBOSE,
)
# What makes a call part of a larger expression, a definition or a condition.
_NOT_ALONE = re.compile(
    r"(?:\b(?:def|not|if|elif|when|whenever|while|unless|until|whether|return|lambda|or|in|of)"
    r"|[\w)\]]\s*[-+*/%<>=&^@]+|[-+~\[]$|\w\()[\s`]*$",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"[.!?;]\s+(?<!e\.g\. )(?<!i\.e\. )")
_PRESENT = re.compile(
    r"(?i)\b(current(ly)?|now|today|at (the moment|present)|actual(ly)?|observed|got|gets?|wrong"
    r"(ly)?|incorrect(ly)?|bug(gy)?|broken|before|previously|used to|old|instead|but|not|never"
    r"|no longer|false that|why|mistaken?(ly)?|bad|counter-?examples?|repro(duce|duction)?)\b"
    r"|n't\b|[❌✗✘]"
)
_WANTED = re.compile(
    r"(?i)\b(should|must|expect(ed|s)?|want(ed)?|desired|so that|such that|ensure|make sure"
    r"|after the (fix|change))\b"
)
# Words after an example that take it back.
_CORRECTED = re.compile(
    r"(?i)(\b(it|which|this|that)\s+|\(\s*|\#\s*)(should|must|ought to) (be|return|give)\b"
    r"|\b(make|have) (it|that|this) (return|give)|\b(expected|want(ed)?):? `?[-\d\"'\[({]"
    r"|\b(that|this|which)('s| is) (wrong|incorrect|a bug|not right)"
)
_ABOUT_A_BUG = re.compile(
    r"(?i)\b(fix\w{0,3}|(de)?bug(s|gy)?|wrong(ly)?|incorrect(ly)?|broken|currently|crash\w*"
    r"|regression|repair|fails|failing|mistake|right now|at the moment|off.by.one)\b|n[o']t work"
)
_ABOUT_OLD_CODE = re.compile(
    r"(?i)\b(our|my|existing|reports?|complain\w*|extend|change|update|improve|support)\b"
)
_ASKS_FOR_NEW = re.compile(r"(?i)\b(write|implement|create|complete|a (\w+ )?function)\b")
_KEEPS_BEHAVIOUR = re.compile(r"(?i)\b(refactor\w*|speed up|faster|optimi[sz]e)\b")
_MANY_ANSWERS = re.compile(
    r"(?i)\b(random(ly)?|any (one|valid|such|of them)|current (time|date|year)|might return)\b"
)
_LAZY = re.compile(r"(?i)\b(generators?|yields?|iterators?|lazily)\b")


def examples_in(goal: str) -> list[Example]:
    """Return the first 50 examples that can be read for sure, in the goal's order."""
    lines = [line[: _MAX_LINE_CHARS + 1] for line in goal.splitlines()]
    in_docstring = _docstring_lines(lines)
    prose = "\n".join(line for number, line in enumerate(lines) if number not in in_docstring)
    if _MANY_ANSWERS.search(goal):
        return []
    about_a_bug, lazy = _ABOUT_A_BUG.search(prose), _LAZY.search(goal)
    tells_of_old = about_a_bug or (
        _ABOUT_OLD_CODE.search(prose) and not _ASKS_FOR_NEW.search(prose)
    )
    keeps = not about_a_bug and _KEEPS_BEHAVIOUR.search(prose)
    found: dict[tuple[str, str], Example] = {}
    for number, example, lead_in, remark in _written(lines):
        if number in in_docstring:
            # A docstring says what is meant, whatever the code under it does.
            lead_in = remark = ""
        elif example.standing == "doubtful" and tells_of_old:
            continue
        elif about_a_bug and example.standing == "stated":
            example = replace(example, standing="doubtful")
        wanted, present = (_last(each, lead_in) for each in (_WANTED, _PRESENT))
        if example.standing != "wanted" and (present > wanted or _PRESENT.search(remark)):
            continue
        may_be_past = example.standing != "wanted" and number not in in_docstring
        if may_be_past and _is_taken_back(lines, number):
            continue
        if keeps or wanted > present:
            example = replace(example, standing="wanted")
        elif example.standing == "doubtful" and (number in in_docstring or not about_a_bug):
            example = replace(example, standing="stated")
        if lazy and example.expected[0] == "[" and example.call.startswith(example.function):
            example = replace(example, call=f"list({example.call})")
        found.setdefault((example.call, example.expected), example)
    # Two answers for one call: one is of the bug, or the function has a state.
    answers: dict[str, list[Example]] = {}
    for example in found.values():
        answers.setdefault(example.call, []).append(example)
    kept = []
    for rivals in answers.values():
        sure = [each for each in rivals if len(rivals) == 1 or each.standing == "wanted"]
        kept += sure if len(sure) == 1 else []
    return kept[:MAX_EXAMPLES]


def _is_taken_back(lines: list[str], number: int) -> bool:
    """Look at the rest of the line, and at the next words that are no other example."""
    texts = [lines[number].partition(")")[2]]
    texts += takewhile(lambda line: not _CALL.search(line), lines[number + 1 : number + 5])
    return any(map(_CORRECTED.search, texts))


def _last(words: re.Pattern[str], text: str) -> int:
    return max((match.start() for match in words.finditer(text)), default=-1)


def _docstring_lines(lines: list[str]) -> set[int]:
    inside, numbers, previous = False, set(), ""
    for number, line in enumerate(lines):
        marks = line.count('"""') + line.count("'''")
        if inside or (marks and previous.endswith(":") and line[0].isspace()):
            numbers.add(number)
            inside ^= marks % 2 == 1
        previous = line.strip() or previous
    return numbers


def _written(lines: list[str]) -> Iterator[tuple[int, Example, str, str]]:
    """Yield each example with its line, the words that lead up to it, and those after it.

    One that is only told, as in "f(1) returns 2", comes as `doubtful`.
    """
    heading, set_up, calls_read = "", False, 0
    formulas = {name for line in lines for name in _FORMULA.findall(line)}
    for number, whole in enumerate(lines):
        line = whole.strip()
        prompted = line.startswith(">>>")
        line = line.removeprefix(">>>").strip()
        if len(whole) > _MAX_LINE_CHARS or calls_read > _MAX_CALLS_READ:
            continue
        calls_read += len(_CALL.findall(line))
        if line.startswith("assert "):
            if (example := asserted(line)) and not re.search(r"(?i)wrong|passes|old\b", heading):
                yield number, example, "", line.partition("#")[2]
            continue
        found = list(_inline(line, formulas))
        if prompted and not found:
            example = _doctest(line, lines[number + 1 : number + 30])
            # After a statement that we do not run, a session's calls may give something else.
            set_up |= not (example or line.startswith(("import ", "from ")) or _call_in(line))
            set_up |= not example and bool(_call_in(line)) and _is_prompt(lines, number + 1)
            if example and not set_up:
                yield number, example, heading, line.partition("#")[2]
            continue
        for example, before, after in found:
            *earlier, lead_in = _SENTENCE_END.split(before)
            remark = _SENTENCE_END.split(after)[0]
            if (call := _CALL.search(remark)) and not remark.lstrip().startswith("#"):
                remark = remark[: call.start()]
            yield number, example, lead_in if earlier else f"{heading} {lead_in}", remark
        is_output = number and lines[number - 1].lstrip().startswith(">>>")
        if line and not (found or is_output or line.startswith(("```", "~~~"))):
            if not _CALL.match(line.lstrip("-*` ")):
                heading = _SENTENCE_END.split(line)[-1]
            set_up &= not line.startswith("def ")


def _is_prompt(lines: list[str], number: int) -> bool:
    return number < len(lines) and lines[number].lstrip().startswith(">>>")


def _inline(line: str, formulas: Collection[str]) -> Iterator[tuple[Example, str, str]]:
    read_to = 0
    for start in (match.start() for match in _CALL.finditer(line)):
        before = line[:start]
        if start < read_to or _NOT_ALONE.search(before[-40:]):
            continue
        ends = (start + match.end() for match in re.finditer(r"\)", line[start:]))
        end = next((end for end in islice(ends, 100) if _expression(line[start:end])), None)
        if end is None:
            return
        read_to = end
        if not ((call := _call_in(line[start:end])) and (link := _LINK.match(line, end))):
            continue
        # "f(0) = 1" may be mathematics: a term of a sequence, say, and not what the code returns.
        if link["sign"] == "=" and (len(call[0]) == 1 or call[0] in formulas):
            continue
        if not (value := _value_at(line, link.end())):
            continue
        expected, raises, ending = value
        if not raises and (link["raises"] or link["also"]):
            continue
        read_to = ending.start()
        # "to" asks for it only after a word such as "want", which the caller looks for.
        must = link["must"] and link["must"].strip().lower() != "to"
        if must and re.search(r"(?i)\b(not|never|no)\b|n't", _SENTENCE_END.split(before)[-1]):
            continue
        if ending["contrast"] and not must:
            continue
        standing: Standing = "wanted" if must else "stated" if link["sign"] else "doubtful"
        if link["must"] and _last(_WANTED, before) > _last(_PRESENT, before):
            standing = "wanted"
        exact = before.rstrip("` ").endswith("assert")
        yield Example(*call, expected, raises, exact, standing), before, line[read_to:]


def _value_at(line: str, start: int) -> tuple[str, bool, re.Match[str]] | None:
    """Read a literal or an error's name that nothing continues."""
    if (error := _ERROR.match(line, start)) and (ending := _END.match(line, error.end())):
        return error[1], True, ending
    endings = (_END.match(line, each.end()) for each in _NOT_SPACE.finditer(line, start))
    for ending, _ in zip(filter(None, endings), range(50), strict=False):
        text = line[start : ending.start()]
        node = _expression(text)
        # Without brackets, "1,000" and "2, 3" need not be tuples; ("a") may be meant for one.
        if node and isinstance(node, ast.Tuple) != text.startswith("("):
            return None
        if node and (literal := _literal(node)):
            return literal, False, ending
    return None


def _doctest(line: str, following: list[str]) -> Example | None:
    if not (call := _call_in(line)) or "doctest:" in line:
        return None
    output = []
    for text in map(str.strip, following):
        if not text or text.startswith((">>>", '"""', "'''", "```", "~~~")):
            break
        output.append(re.sub(r"""(?<!["'])("{3}|'{3})$""", "", text))
    if output and output[0].startswith("Traceback"):
        error = next(filter(None, map(_ERROR.fullmatch, output)), None)
        return error and Example(*call, error[1], raises=True, exact=True)
    # Prose may follow with no blank line, but a second value means that the lines were printed.
    if len(output) > 1 and _expression(output[0]) and _expression(output[1]):
        return None
    for count in range(1, len(output) + 1):
        if node := _expression("\n".join(output[:count])):
            literal = _literal(node)
            return Example(*call, literal, exact=True) if literal else None
    return None


def asserted(line: str) -> Example | None:
    # Read as a tuple, it takes the message that may follow.
    match _expression(f"({line.removeprefix('assert ')}\n,)"):
        case ast.Tuple([ast.Compare(left, [ast.Eq() | ast.Is()], [right]), *_]):
            left, right = (right, left) if _literal(left) else (left, right)
            call, expected = ast.unparse(left), _literal(right)
        case ast.Tuple([ast.UnaryOp(ast.Not(), ast.Call() as test), *_]):
            call, expected = f"bool({ast.unparse(test)})", "False"
        case ast.Tuple([ast.Call() as test, *_]):
            call, expected = f"bool({ast.unparse(test)})", "True"
        case _:
            return None
    found = _call_in(call)
    return Example(*found, expected, exact=True) if found and expected else None


def _call_in(text: str) -> tuple[str, str] | None:
    """Return the one function that an expression tries, and the expression."""
    names = []

    def is_plain(node: ast.expr) -> bool:
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            return _is_literal(node)
        names.append(node.func.id)
        return all(map(is_plain, [*node.args, *(each.value for each in node.keywords)]))

    node = _expression(text)
    if not (isinstance(node, ast.Call) and is_plain(node)) or "print" in names:
        return None
    own = set(names) - _WRAPPERS or set(names)
    return (own.pop(), ast.unparse(node)) if len(own) == 1 else None


def _expression(text: str) -> ast.expr | None:
    try:
        tree = parse_python(text.strip(), "eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    assert isinstance(tree, ast.Expression)
    # Writing a deep tree out again would overflow the stack.
    level: list[ast.AST] = [tree]
    for _ in range(_MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    return None if level else tree.body


def _literal(node: ast.expr) -> str | None:
    if isinstance(node, ast.Name):
        return _WORDS.get(node.id)
    return ast.unparse(node) if _is_literal(node) else None


def _is_literal(node: ast.expr) -> bool:
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError, OverflowError):
        return False
    # "[1, 2, ...]" leaves something out.
    return not any(isinstance(each, ast.Constant) and each.value is ... for each in ast.walk(node))
