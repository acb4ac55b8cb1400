"""What a candidate's Python does on the inputs of blind tests, as a `Likeness` to compare it by."""

import ast
import builtins
import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from teamrunner.checks.examples import Example, asserted, examples_in
from teamrunner.checks.execution import Code, Outcome, run_calls
from teamrunner.checks.goal import meets
from teamrunner.checks.sources import (
    TEST_FILE,
    blocks_in,
    context_of,
    functions_in,
    is_sketch,
    module_of,
    parts_of,
)
from teamrunner.core.replies import UnusableReply, find_json
from teamrunner.core.tasks import Likeness
from teamrunner.core.text import cut
from teamrunner.workspace.sandbox import Sandbox

MAX_FUNCTIONS = 5
MAX_TESTS = 30
# With fewer inputs than this for a function, much that is wrong would behave like what is right.
LEAST_TESTS = 3
_MAX_TEST_CHARS = 2_000
_MAX_VALUE_CHARS = 200
_STOPPED = ("stopped", "not_run")
_DOCUMENT = re.compile(r"(?i)\.(md|rst)$")
_ASKS_FOR_CODE = re.compile(r"(?i)\b(functions?|python|implement\w*|code)\b")
_CALLED = re.compile(r"(?<![\w.])([a-z_]\w{2,}+)\((?!s\))")
_HELPER_OR_TEST = re.compile(r"_|test|main$")


@dataclass(frozen=True, slots=True)
class Function:
    """A function that a candidate has written or changed, and the code to load for it."""

    name: str
    signature: str
    code: Code


def functions_in_result(result: str, orders: str, given: Iterable[str]) -> list[Function]:
    """Return the functions that a result was written to deliver, if any. This blocks."""
    modules = list(filter(None, map(module_of, blocks_in(result) or [result])))
    whole = ast.Module([statement for each in modules for statement in each.body], [])
    known = context_of(orders, given)
    old = {ast.unparse(statement) for each in known for statement in each.body}
    new = {n: f for n, f in functions_in(whole).items() if ast.unparse(f) not in old}
    names = [name for name in new if _is_named(name, orders)]
    # A helper that the goal has written out may be copied along, in other words.
    helpers = {n for each in known for n, f in functions_in(each).items() if not is_sketch(f)}
    names = [name for name in names if name not in helpers] or names
    has_class = any(isinstance(statement, ast.ClassDef) for statement in whole.body)
    # Prose may show code in passing, and tests of a function say little of a class beside it.
    if not names and _ASKS_FOR_CODE.search(orders) and not has_class:
        own = {name: node for name, node in new.items() if not _HELPER_OR_TEST.match(name)}
        used = {text for f in own.values() for text in parts_of(f, whole) - {ast.unparse(f)}}
        names = [name for name, node in own.items() if ast.unparse(node) not in used]
    code = Code(tuple(map(ast.unparse, (*known, whole))))
    return [Function(name, _signature(new[name]), code) for name in names]


def functions_in_files(
    paths: Iterable[str],
    files: Iterable[tuple[str, bytes | None, bytes]],
    workspace: Path | None,
    orders: str,
) -> list[Function]:
    """Return the functions that a change alters, or none unless they are all of it. This blocks.

    `paths` are all that changed, and `files` the Python among them, with old and new content.
    """
    contents = {path: (old, new) for path, old, new in files}
    functions, is_the_work = [], bool(_ASKS_FOR_CODE.search(orders))
    for path in paths:
        if TEST_FILE.search(path) or _DOCUMENT.search(path):
            continue
        old, new = contents.get(path, (None, None))
        was, now = module_of(old or b""), None if new is None else module_of(new)
        if not (was and now):
            return []
        before, code = functions_in(was), Code((ast.unparse(now),), workspace, path)
        covered: set[str] = set()
        for name, node in functions_in(now).items():
            parts, earlier = parts_of(node, now), before.get(name)
            old_parts = parts_of(earlier, was) if earlier else set()
            if not name.startswith("_") and parts != old_parts:
                functions.append(Function(name, _signature(node), code))
                covered |= parts | old_parts
        if not covered >= _statements(was) ^ _statements(now):
            return []
        rebound = {name for name, _ in _imports(was) ^ _imports(now)}
        untried = set(re.findall(r"\w+", "\n".join(_statements(now) - covered)))
        if untried and not rebound.isdisjoint({"*", *untried}):
            return []
        # A new file may be no more than a worker's notepad.
        is_the_work |= old is not None or any(_is_named(name, orders) for name in functions_in(now))
    return functions if is_the_work else []


def are_as_asked(functions: Sequence[Function], orders: str) -> bool:
    """Say whether the orders name each function, and none that the code lacks. This blocks."""
    modules = (module_of(source) for each in functions for source in each.code.sources)
    defined = {n for each in modules for n, f in functions_in(each).items() if not is_sketch(f)}
    is_whole = defined.union(dir(builtins)).issuperset(_CALLED.findall(orders))
    return is_whole and all(_is_named(each.name, orders) for each in functions)


def _is_named(name: str, orders: str) -> bool:
    return bool(re.search(rf"\b{name}(\(|`)|(?i:function) {name}\b", orders))


def _imports(module: ast.Module) -> set[tuple[str, str]]:
    """Return each name that an import binds, with where it is from."""
    return {
        (alias.asname or alias.name.partition(".")[0], getattr(each, "module", None) or alias.name)
        for each in module.body
        if isinstance(each, ast.Import | ast.ImportFrom)
        for alias in each.names
    }


def _statements(module: ast.Module) -> set[str]:
    body = module.body[ast.get_docstring(module) is not None :]
    return {ast.unparse(each) for each in body if not isinstance(each, ast.Import | ast.ImportFrom)}


def _signature(node: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    return f"{node.name}({cut(ast.unparse(node.args), _MAX_VALUE_CHARS)})"


def read_tests(replies: Iterable[str], names: Sequence[str], orders: str) -> list[Example] | None:
    """Return the examples of the orders and then the blind tests. This blocks.

    It is `None` if some function has too few blind ones, for every candidate has seen the
    examples, or if a stub could meet all its tests.
    """
    seen = {each.call for each in examples_in(orders)}
    tests: dict[str, Example] = {}
    for line in (line for reply in replies for line in _lines(reply)):
        line = re.sub(r"^(assert\b ?)?", "assert ", line.strip(), count=1)
        test = asserted(line) if len(line) <= _MAX_TEST_CHARS else None
        if test and test.function in names and test.call not in seen and len(tests) < MAX_TESTS:
            tests.setdefault(test.call, test)
    found = [*examples_of(names, orders), *tests.values()]
    for name in names:
        expected = {test.expected for test in found if test.function == name}
        if len(expected) < 2 or sum(test.function == name for test in tests.values()) < LEAST_TESTS:
            return None
    return found


def examples_of(names: Sequence[str], orders: str) -> list[Example]:
    found = (each for each in examples_in(orders) if each.standing != "doubtful")
    return list({each.call: each for each in found if each.function in names}.values())[:MAX_TESTS]


def _lines(reply: str) -> list[str]:
    with suppress(UnusableReply):
        for found in find_json(reply):
            listed = found.value.get("tests") if isinstance(found.value, dict) else None
            if isinstance(listed, list):
                return [line for test in listed for line in str(test).splitlines()]
    return [line for line in reply.splitlines() if line.lstrip().startswith("assert")]


async def behaviour_of(
    functions: Sequence[Function],
    tests: Sequence[Example],
    orders: str,
    sandbox: Sandbox | None,
    mask: Callable[[str], str],
) -> Likeness:
    """Run each test twice, so that code which gives different results each time shows it."""
    outcomes: dict[str, str | None] = {}
    missed = 0
    for function in functions:
        own = [test for test in tests if test.function == function.name]
        ran = (await run_calls(function.code, [test.call for test in own] * 2, sandbox)).outcomes
        for test, first, second in zip(own, ran, ran[len(own) :], strict=False):
            call = mask(cut(test.call, _MAX_TEST_CHARS))
            if first.kind == "object" or first.environmental:
                why = f"what {call} gives cannot be compared here: {mask(first.text)}"
                return Likeness("prose", why=why)
            if stopped := next((o for o in (first, second) if o.kind in _STOPPED), None):
                return Likeness("void", why=f"on {call}, {mask(stopped.text)}")
            if _value(first) != _value(second):
                return Likeness("void", why=f"{call} gives different results each time")
            outcomes[call] = (value := _value(first)) and _short(mask(value))
            missed += not meets(test, first, orders)
        if {_value(each) for each in ran} == {"None"}:
            return Likeness("prose", why=f"{function.name} returns nothing to compare")
        # A stub does so, and code that the inputs do not tell from one.
        if len({_value(each) for each in ran} - {None}) < 2:
            return Likeness("void", why=f"{function.name} fails, or gives one value, on all inputs")
    return Likeness("code", outcomes=outcomes, tests=len(tests), missed=missed)


def _value(outcome: Outcome) -> str | None:
    """Return a value's literal, in which numbers that differ only by rounding are the same."""
    if outcome.kind != "value":
        return None
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        tree = ast.parse(outcome.text, mode="eval")
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, float):
                whole = node.value.is_integer()
                rounded = node.value if whole else float(f"{node.value:.9g}")
                node.value = int(rounded) if rounded.is_integer() else rounded
        return ast.unparse(tree)
    return outcome.text


def _short(value: str) -> str:
    if len(value) <= _MAX_VALUE_CHARS:
        return value
    digest = hashlib.sha256(value.encode(errors="replace")).hexdigest()[:12]
    return f"{value[:_MAX_VALUE_CHARS]}... (digest {digest})"
