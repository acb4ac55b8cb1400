"""The free check that a task's code meets the examples in the goal."""

import ast
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from teamrunner.checks.examples import Example
from teamrunner.checks.execution import Code, Execution, Outcome, run_calls
from teamrunner.checks.sources import (
    TEST_FILE,
    FunctionNode,
    blocks_in,
    context_of,
    functions_in,
    is_sketch,
    is_stub,
    module_of,
    parts_of,
)
from teamrunner.core.tasks import CheckResult
from teamrunner.core.text import clean, cut
from teamrunner.workspace.sandbox import Sandbox

NAME = "the goal's examples"
_MAX_VERSIONS = 3
_MAX_FAILURES_SHOWN = 5
_MAX_SHOWN_CHARS = 500
_NO_RETURN = re.compile(r"(?i)\b(prints?|printed|in.place|mutates?|modif(y|ies))\b")
_ONLY_USES = re.compile(r"(?i)\b(\w*test|doc|readme|review|verif|explain|using|uses?\b|calls?\b)")


@dataclass(frozen=True, slots=True)
class Version:
    """Code in which a task defines a function, and the code that had it before, if any did."""

    function: str
    code: Code
    before: Code | None


@dataclass(frozen=True, slots=True)
class GoalCheck:
    """The examples of a goal, for one task.

    Attributes:
        alone: Whether no other task shares the goal.
        to_come: The descriptions of the other tasks that are not done yet.
    """

    goal: str
    examples: Sequence[Example]
    alone: bool
    to_come: Sequence[str]

    def in_files(
        self, files: Iterable[tuple[str, bytes | None, bytes]], workspace: Path | None
    ) -> list[Version]:
        """Find the functions that a change adds or alters. This blocks."""
        versions = []
        for path, old, new in files:
            if not path.endswith(".py") or TEST_FILE.search(path):
                continue
            if not any(each.function.encode() in new for each in self.examples):
                continue
            was, now = module_of(old or b""), module_of(new)
            for name, node in self._with_examples(now):
                earlier = dict(self._with_examples(was)).get(name)
                assert now
                if was and earlier and parts_of(earlier, was) == parts_of(node, now):
                    continue
                before = Code((ast.unparse(was),), workspace, path) if was and earlier else None
                versions.append(Version(name, Code((ast.unparse(now),), workspace, path), before))
        return versions

    def in_result(self, result: str, given: Iterable[str]) -> list[Version]:
        """Find the functions that a result's code blocks define, beyond the results `given` it.

        The goal's own imports and helpers are there for them. This blocks.
        """
        known = context_of(self.goal, given)
        blocks = list(filter(None, map(module_of, blocks_in(result) or [result])))
        earlier = [pair for module in known for pair in self._with_examples(module)]
        context, sources = tuple(map(ast.unparse, known)), list(map(ast.unparse, blocks))
        versions = []
        for number, block in enumerate(blocks):
            for name, node in self._with_examples(block):
                olds = [old for each, old in earlier if each == name]
                if any(ast.unparse(old) == ast.unparse(node) for old in olds):
                    continue
                # It comes last too, so that its definitions hold over those of later blocks.
                again = sources[number : number + 1] if number < len(blocks) - 1 else []
                before = Code(context) if not all(map(is_sketch, olds)) else None
                versions.append(Version(name, Code((*context, *sources, *again)), before))
        return versions

    def is_attempted_in(self, result: str) -> bool:
        """Say whether a block that does not parse begins one of the functions. This blocks."""
        names = "|".join(each.function for each in self.examples)
        begins = re.compile(rf"(?m)^def ({names})\(")
        return any(begins.search(block) and not module_of(block) for block in blocks_in(result))

    def _with_examples(self, module: ast.Module | None) -> Iterator[tuple[str, FunctionNode]]:
        names = {each.function for each in self.examples}
        for name, node in functions_in(module).items():
            # A stub in a file is wrong only if no other task is there to fill it in.
            if name in names and not (is_sketch(node) and not (self.alone and is_stub(node))):
                yield name, node

    async def run(self, versions: Sequence[Version], sandbox: Sandbox | None) -> CheckResult | None:
        """Judge the versions. One that defines a function twice fails only if both are wrong."""
        total = _Tally()
        for name in dict.fromkeys(each.function for each in versions):
            own = [each for each in versions if each.function == name][-_MAX_VERSIONS:]
            tallies = [await self._try(each, sandbox) for each in own]
            if len({bool(each.failures) for each in tallies}) > 1:
                total.doubts.append(f"{name} is defined more than once, and not always wrongly")
                continue
            if tallies[-1].failures and any(_works_on(name, each) for each in self.to_come):
                total.doubts.append(f"another task has yet to work on {name}")
                continue
            total.passed += tallies[-1].passed
            total.failures += tallies[-1].failures
            total.doubts += tallies[-1].doubts
        if total.failures:
            count = len(total.failures) + total.passed
            lines = [f"`{NAME}` failed: {len(total.failures)} of {count} gave something else"]
            lines += total.failures[:_MAX_FAILURES_SHOWN]
            return CheckResult(NAME, False, clean("\n".join(lines)), "examples")
        if total.doubts:
            return skipped(total.doubts[0])
        if not total.passed:
            return None
        return CheckResult(NAME, True, f"`{NAME}` passed: {total.passed} run", "examples")

    async def _try(self, version: Version, sandbox: Sandbox | None) -> "_Tally":
        examples = [each for each in self.examples if each.function == version.function]
        examples = await self._without_old_behaviour(examples, version.before, sandbox)
        ran = await run_calls(version.code, [each.call for each in examples], sandbox)
        tally = _Tally()
        for example, outcome in zip(examples, ran.outcomes, strict=True):
            call, came = cut(example.call, _MAX_SHOWN_CHARS), _shown(outcome, ran)
            if meets(example, outcome, self.goal):
                tally.passed += 1
            elif self._is_in_doubt(example, outcome, ran):
                tally.doubts.append(f"{call} cannot be judged here: {came}")
            else:
                wanted = "raise" if example.raises else "return"
                where = f" in {version.code.path}" if version.code.path else ""
                expected = cut(example.expected, _MAX_SHOWN_CHARS)
                tally.failures.append(f"{call}{where} should {wanted} {expected}, but {came}")
        return tally

    async def _without_old_behaviour(
        self, examples: Sequence[Example], before: Code | None, sandbox: Sandbox | None
    ) -> list[Example]:
        """Leave out what may be the behaviour that is to change: the old code shows which."""
        if before is None or all(each.standing == "wanted" for each in examples):
            return [each for each in examples if each.standing != "doubtful"]
        ran = await run_calls(before, [each.call for each in examples], sandbox)
        return [
            each
            for each, old in zip(examples, ran.outcomes, strict=True)
            if each.standing == "wanted"
            or (
                not (meets(each, old, self.goal) or self._is_in_doubt(each, old, ran))
                # Another task may have changed it since the goal was written.
                and (self.alone or each.standing == "stated")
            )
        ]

    def _is_in_doubt(self, example: Example, outcome: Outcome, ran: Execution) -> bool:
        """Say whether good code could have missed the example, here or as it is written."""
        if outcome.kind == "not_run" or outcome.environmental:
            return True
        if any("OSError" in each.classes for each in ran.load_errors):
            return True
        if outcome.kind == "error":
            errors = (outcome, *ran.load_errors)
            names = [
                name for e in errors for name in re.findall(r"^NameError: name '(\w+)'", e.text)
            ]
            names = [name for name in names if name != example.function]
            # The name may be the user's own, another task's, or that of a statement which failed.
            unloaded = any("NameError" not in each.classes for each in ran.load_errors)
            if "NameError" in outcome.classes and (unloaded or not self.alone):
                return True
            return any(re.search(rf"`{name}\b|\b{name}(\(| = )", self.goal) for name in names)
        if outcome.text == "None":
            return bool(_NO_RETURN.search(self.goal))
        # As in "to_binary(5) -> 101", for a function that is to return a string.
        unquoted = not example.exact and outcome.text == repr(example.expected)
        return unquoted and bool(re.search(r"(?i)\b(str|string|text)\b", self.goal))


@dataclass(slots=True)
class _Tally:
    passed: int = 0
    failures: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def skipped(why: str) -> CheckResult:
    return CheckResult(NAME, True, clean(f"`{NAME}` were skipped: {why}"), "examples", skipped=True)


def meets(example: Example, outcome: Outcome, goal: str) -> bool:
    if example.raises:
        return example.expected in outcome.classes
    if outcome.kind != "value":
        return False
    try:
        got, expected = (ast.literal_eval(each) for each in (outcome.text, example.expected))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return False
    lists = isinstance(got, list) and isinstance(expected, list)
    if lists and re.search(r"(?i)\bany order|order does(n't| not) matter", goal):
        got, expected = sorted(got, key=repr), sorted(expected, key=repr)
    rounded = not (example.exact or re.search(r"(?i)\bround|decimal places", goal))
    return _equal(got, expected, rounded=rounded)


def _shown(outcome: Outcome, ran: Execution) -> str:
    text = cut(outcome.text, _MAX_SHOWN_CHARS)
    if outcome.kind in ("stopped", "not_run"):
        return text
    if outcome.kind != "error":
        return f"it returned {text}"
    if "NameError" in outcome.classes and ran.load_errors:
        return f"loading the code raised {ran.load_errors[0].text}"
    return f"it raised {text}"


def _equal(got: object, expected: object, *, rounded: bool) -> bool:
    if isinstance(got, float) and isinstance(expected, int | float) and abs(expected) < 1e300:
        places = len(repr(expected).partition(".")[2])
        slack = 10.0**-places * 0.999 if rounded and places > 1 else 0
        return math.isclose(got, expected, rel_tol=1e-9, abs_tol=max(slack, 1e-12))
    if isinstance(got, list | tuple) and isinstance(expected, list | tuple):
        pairs = zip(got, expected, strict=False)
        alike = type(got) is type(expected) and len(got) == len(expected)
        return alike and all(_equal(a, b, rounded=rounded) for a, b in pairs)
    if isinstance(got, dict) and isinstance(expected, dict):
        alike = got.keys() == expected.keys()
        return alike and all(_equal(got[key], expected[key], rounded=rounded) for key in got)
    return got == expected


def _works_on(name: str, description: str) -> bool:
    return bool(re.search(rf"\b{name}\b", description)) and not _ONLY_USES.search(description)
