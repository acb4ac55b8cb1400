"""Finding the Python in a model's work: its blocks, its functions, and what each of them uses."""

import ast
import re
import textwrap
from collections.abc import Iterable

from teamrunner.checks.syntax import parse_python

_MAX_BLOCKS = 100
_FENCE = re.compile(r"[ \t]*(`{3,}|~{3,})[ \t]*([^\s`]*)[^`]*")
_PYTHON = ("", "python", "python3", "py", "py3")
_DEFINITION = re.compile(
    r"(?m)^(?:import|from|def|async def|class|[A-Z_]+ =) .*(?:\n(?:[ \t)].*|$))*"
)
TEST_FILE = re.compile(r"(^|/)(tests?/|test_[^/]*$|conftest\.py$)|_test\.py$")
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


def context_of(goal: str, given: Iterable[str]) -> list[ast.Module]:
    """Return the code that a result may build on: the goal's, and that of the results `given`."""
    texts = (*blocks_in(goal), "\n".join(goal.removeprefix("\ufeff").splitlines()))
    chunks = [match[0] for text in texts for match in _DEFINITION.finditer(text)]
    chunks = [*dict.fromkeys(chunks), *(block for text in given for block in blocks_in(text))]
    return list(filter(None, map(module_of, chunks[:_MAX_BLOCKS])))


def functions_in(module: ast.Module | None) -> dict[str, FunctionNode]:
    """Return a module's own functions. Of two with one name, the last holds."""
    body = module.body if module else ()
    return {node.name: node for node in body if isinstance(node, FunctionNode)}


def blocks_in(text: str) -> list[str]:
    """Return the fenced blocks that may be Python. One in a quotation has no fence to us."""
    blocks, lines, fence, language = [], list[str](), "", ""
    for line in text.replace("\r\n", "\n").split("\n"):
        mark = _FENCE.fullmatch(line[:200])
        if not fence and mark:
            fence, language, lines = mark[1], mark[2].lower(), []
        elif fence and mark and mark[1].startswith(fence) and not mark[2]:
            blocks += [textwrap.dedent("\n".join(lines))] if language in _PYTHON else []
            fence = ""
        else:
            lines.append(line)
    blocks += [textwrap.dedent("\n".join(lines))] if fence and language in _PYTHON else []
    return blocks[-_MAX_BLOCKS:]


def module_of(source: str | bytes) -> ast.Module | None:
    try:
        module = parse_python(source)
        # What is too deep to write out again cannot be compared or run either.
        ast.unparse(module)
    except (SyntaxError, ValueError, RecursionError, MemoryError, SystemError):
        return None
    assert isinstance(module, ast.Module)
    return module


def parts_of(function: FunctionNode, module: ast.Module) -> set[str]:
    """Return the text of a function and of all that it uses in its module, at any remove."""
    binding: dict[str, list[ast.stmt]] = {}
    for statement in module.body:
        targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
        for target in targets:
            name = getattr(target, "name", None) or getattr(target, "id", "")
            binding.setdefault(name, []).append(statement)
    parts: list[ast.stmt] = [function]
    for part in parts:
        for node in ast.walk(part):
            parts += binding.pop(node.id, ()) if isinstance(node, ast.Name) else ()
    return set(map(ast.unparse, parts))


def is_stub(node: FunctionNode) -> bool:
    """Say whether its body is `pass` or a `NotImplementedError`, after any docstring."""
    body = node.body[ast.get_docstring(node) is not None :]
    return len(body) == 1 and bool(re.match("pass$|raise NotImpl", ast.unparse(body[0])))


def is_sketch(node: FunctionNode) -> bool:
    """Say whether it is a stub, a signature with a docstring, or has `...` for a part left out."""
    statements = (each.value for each in ast.walk(node) if isinstance(each, ast.Expr))
    if any(isinstance(each, ast.Constant) and each.value is ... for each in statements):
        return True
    return is_stub(node) or (len(node.body) == 1 and ast.get_docstring(node) is not None)
