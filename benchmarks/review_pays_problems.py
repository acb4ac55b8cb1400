"""HumanEval's problems, the examples in their docstrings, and running a model's code on either."""

import ast
import builtins
import gzip
import json
import re
import secrets
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from teamrunner import Verdict
from teamrunner.workspace.sandbox import Sandbox

SECONDS = 20
MAX_FEEDBACK_CHARS = 600
_ARROW = re.compile(r"==>|=>|->|➞|==|=|should return|returns?")
_BLOCK = re.compile(r"```\w*\n(.*?)```", re.DOTALL)
# A reply's own demonstrations are no part of the function.
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign)
_TRY_EXAMPLES = """
for _call, _wanted in {examples!r}:
    if (_got := eval(_call)) != _wanted:
        raise SystemExit(f"{{_call}} gave {{_got!r}}, but must give {{_wanted!r}}")
"""


@dataclass(frozen=True, slots=True)
class Problem:
    task_id: str
    prompt: str
    entry_point: str
    canonical_solution: str
    test: str

    @property
    def examples(self) -> list[tuple[str, object]]:
        """Each call in the docstring that has its value beside or below it, right or wrong."""
        lines = [line.strip(" *") for line in self.prompt.splitlines()]
        found = (next(self._readings(*pair), None) for pair in pairwise([*lines, ""]))
        return [example for example in found if example]

    def _readings(self, line: str, below: str) -> Iterator[tuple[str, object]]:
        text = line.removeprefix(">>>").strip()
        splits = [(text[: arrow.start()], text[arrow.end() :]) for arrow in _ARROW.finditer(text)]
        if line.startswith(">>>"):
            splits.append((text, below or "None"))
        for call, value in splits:
            try:
                tree = ast.parse(call, mode="eval").body
                value = re.sub(r"^(true|false)\b", lambda word: word[0].title(), value.strip())
                wanted = ast.literal_eval(value)
            except (SyntaxError, ValueError):
                continue
            names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
            known = names <= {self.entry_point, *vars(builtins)}
            if isinstance(tree, ast.Call) and self.entry_point in names and known:
                yield ast.unparse(tree), wanted


def read_problems(path: Path) -> list[Problem]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [Problem(**json.loads(line)) for line in lines]


async def try_examples(sandbox: Sandbox, problem: Problem, reply: str) -> Verdict:
    return await _run(sandbox, problem, reply, _TRY_EXAMPLES.format(examples=problem.examples))


async def passes_tests(sandbox: Sandbox, problem: Problem, reply: str) -> bool:
    tests = f"{problem.test}\ncheck({problem.entry_point})"
    return (await _run(sandbox, problem, reply, tests)).approved


async def _run(sandbox: Sandbox, problem: Problem, reply: str, trial: str) -> Verdict:
    heading = f"def {problem.entry_point}("
    blocks = [block for block in _BLOCK.findall(reply) or [reply] if heading in block]
    if not blocks:
        return Verdict(False, f"The reply has no code that defines {problem.entry_point}.")
    try:
        statements = ast.parse(blocks[-1]).body
    except (SyntaxError, ValueError) as error:
        return Verdict(False, f"The code is not valid Python: {error}")
    code = [ast.unparse(node) for node in statements if isinstance(node, _DEFINITIONS)]
    # The status alone would pass code that calls exit().
    mark = secrets.token_hex()
    program = "\n".join([problem.prompt, *code, trial, f"print({mark!r})"])
    with tempfile.TemporaryDirectory() as folder:
        finished = await sandbox.run(
            [sys.executable, "-I", "-"], workspace=Path(folder), stdin=program, seconds=SECONDS
        )
    if finished.status is None:
        return Verdict(False, f"The code did not end within {SECONDS} seconds.")
    if finished.status == 0 and finished.stdout.rstrip().endswith(mark):
        return Verdict(True)
    last_line = finished.stderr.strip().rpartition("\n")[2]
    return Verdict(False, last_line[:MAX_FEEDBACK_CHARS] or "The code ended the program.")
