"""The check of the quality benchmark's cases: does the code on stdin pass a problem's own tests?

`quality_cases.py` puts a copy beside the cases. It runs a model's code, so leave it to
`teamrunner eval`, which has a sandbox. It needs only the standard library.
"""

import ast
import json
import re
import resource
import secrets
import subprocess
import sys
import textwrap
from itertools import product
from pathlib import Path

MAX_MEMORY_BYTES = 2 << 30
_WRAPPING = re.compile(r"\s*(```\w*|</?[\w-]+>)\s*")
# A reply's own demonstrations are no part of the function.
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign)


def code_in(reply: str, prompt: str, name: str) -> str:
    """Return the reply's definitions, or a bare body under its heading. Raises `SyntaxError`.

    Fences, tags and prose around the code are passed over, so that form is not scored as a fault.
    """
    lines = [line for line in reply.splitlines() if not _WRAPPING.fullmatch(line)]
    heading = f"def {name}("
    if heading not in reply:
        body = textwrap.indent(textwrap.dedent("\n".join(lines)), "    ")
        return ast.unparse(ast.parse(f"{prompt}\n{body}"))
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


def fault_in(reply: str, problem: dict[str, str]) -> str | None:
    prompt, name = problem["prompt"], problem["entry_point"]
    try:
        code = code_in(reply, prompt, name)
    except (SyntaxError, ValueError) as error:
        return f"The code is not valid Python: {error}"
    # The status alone would pass code that calls exit().
    mark = secrets.token_hex()
    # Some of MBPP's tests use these without importing them.
    tests = f"import math, sys\n{problem['test']}\ncheck({name})\nprint({mark!r})"
    program = "\n".join([prompt, code, tests])
    ended = subprocess.run(
        [sys.executable, "-I", "-"], input=program.encode(), capture_output=True, check=False
    )
    if ended.returncode == 0 and ended.stdout.rstrip().endswith(mark.encode()):
        return None
    return ended.stderr.decode(errors="replace").strip() or "The code ended the program."


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    sys.exit(fault_in(sys.stdin.read(), json.loads(Path(sys.argv[1]).read_bytes())))
