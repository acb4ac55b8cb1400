"""HumanEval's problems, the examples in their docstrings, and running a model's code on either."""

import ast
import builtins
import gzip
import json
import re
import secrets
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path

from teamrunner import Verdict
from teamrunner.workspace.sandbox import Sandbox

SECONDS = 20
MAX_FEEDBACK_CHARS = 600
_ARROW = re.compile(r"==>|=>|->|➞|==|=|should return|returns?")
_WRAPPING = re.compile(r"\s*(```\w*|</?[\w-]+>)\s*")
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


def code_in(reply: str, problem: Problem) -> str:
    """Return the reply's definitions, or a bare body under its heading. Raises `SyntaxError`.

    Fences, tags and prose around the code are passed over, so that form is not scored as a fault.
    """
    lines = [line for line in reply.splitlines() if not _WRAPPING.fullmatch(line)]
    heading = f"def {problem.entry_point}("
    if heading not in reply:
        body = textwrap.indent(textwrap.dedent("\n".join(lines)), "    ")
        return ast.unparse(ast.parse(f"{problem.prompt}\n{body}"))
    unindented = [at for at, line in enumerate(lines) if line[:1].strip()]
    last = max((at for at in unindented if lines[at].startswith(heading)), default=0)
    starts = [at for at in unindented if at <= last] or [0]
    ends = [len(lines), *(at for at in reversed(unindented) if at > last)]
    for start, end in product(starts, ends):
        try:
            statements = ast.parse(textwrap.dedent("\n".join(lines[start:end]))).body
        except SyntaxError as error:
            failure = error
        else:
            return "\n".join(ast.unparse(it) for it in statements if isinstance(it, _DEFINITIONS))
    raise failure


async def _run(sandbox: Sandbox, problem: Problem, reply: str, trial: str) -> Verdict:
    try:
        code = code_in(reply, problem)
    except (SyntaxError, ValueError) as error:
        return Verdict(False, f"The code is not valid Python: {error}")
    # The status alone would pass code that calls exit().
    mark = secrets.token_hex()
    program = "\n".join([problem.prompt, code, trial, f"print({mark!r})"])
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
