"""The free check that changed Python, JSON, YAML and TOML files still parse.

A file fails only where that is sure. In doubt it passes, as a false rejection costs good work.
"""

import ast
import json
import re
import sys
import tomllib
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from teamrunner.core.text import clean, cut, quote

FORMATS = {".py": "Python", ".pyi": "Python", ".json": "JSON", ".toml": "TOML"}
FORMATS |= {".yaml": "YAML", ".yml": "YAML"}
_MAX_FILES_NAMED = 20
_MAX_DEPTH = 200
_SOURCE_NAME = "<teamrunner>"

_SAMPLE_FOLDER = re.compile(
    r"(?i)(^|/)_*(fixtures?|test[-_]?data|(test[-_]?)?cases|snapshots?|golden|corpus|templates?"
    r"|invalid|broken|malformed|bad|(tests?|spec)/(.*/)?(\w*data|resources|samples|inputs?))_*/|\{\{"
)
_TEST_FOLDER = re.compile(r"(?i)(^|/)_*(tests?|spec)_*/")
_SAMPLE_NAME = re.compile(
    r"(?i)^(?!test_)(.*[^a-z])?(invalid|broken|bad(syntax)?|malformed|corrupt(ed)?|truncated|unparse?able"
    r"|syntax.?errors?|template|tmpl|tpl|j2|jinja2?)[^a-z]"
)
_TEMPLATE_BLOCK = re.compile(r"(?m)^[ \t]*(\{%|\{\{[- ]|<%|\{#|%[ \t]*(if|for) )")
_PLACEHOLDER = re.compile(r"(?<!\$)\{\{[^{}:]{1,200}\}\}|\{%|<%|\$\{?[A-Za-z_]|%\(\w+\)|@\w+@")
_PYTHON_PLACEHOLDER = re.compile(r"""[^"'#]*(\{\{ ?[\w.]+ ?\}\}|\$\{\w)""")
_ALLOWS_COMMENTS = re.compile(
    r"(^|/)(\.vscode/|\.devcontainer|\.zed/|([tj]sconfig|\.eslintrc|\.babelrc|devcontainer|deno"
    r"|biome|turbo|tslint|typedoc|pyrightconfig|appsettings|launchSettings|renovate)[^/]*$)"
)
_ALWAYS_STRICT = ("package.json", "package-lock.json", "composer.json", "pyproject.toml")
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")
# What a line looks like that needs each version.
_NEWER_PYTHON = {
    (3, 12): r"""\b(def|class) \w+\[|^\s*type \w+(\[.*\])? *=
        |\b(?i:r?fr?)("{3}|'{3}|(?P<q>["']).*\{([^}]*((?P=q)|\\|\#).*\}|[^}"']*$))""",
    (3, 13): r"\b(def|class|type) \w+\[.*=",
    (3, 14): r"""\b(?i:r?tr?)["']|^\s*except\*? [\w.]+ *,""",
    (3, 15): r"^\s*lazy (import|from) |[\[({]\*.* for ",
}
_NEWER_TOML = re.compile(r"= *\{([^}]*$|.*, *\})|\\[ex]|\d\d:\d\d\b(?!:)")


@dataclass(frozen=True, slots=True)
class _Problem:
    line: int
    message: str
    # False where the text may be good under a newer parser, or is too deep to tell.
    sure: bool = True


def syntax_errors(files: Iterable[tuple[str, bytes | None, bytes]], orders: str) -> list[str]:
    """Return a line for each file, given as its path, old content and new, that has been broken.

    `orders` is what the worker was asked, which may be for a broken file. This blocks.
    """
    errors = []
    for path, old, new in files:
        kind = FORMATS[PurePosixPath(path).suffix.lower()]
        problem = _problem(kind, path, new, strict=not _ALLOWS_COMMENTS.search(path))
        if problem and kind == "JSON" and _has_comments(path, old, new):
            problem = _problem(kind, path, new, strict=False)
            old = old and _without_extras(_text(old, kind)).encode(errors="replace")
        if not (problem and problem.sure) or _is_meant(kind, path, old, new, problem, orders):
            continue
        if old is None or not _problem(kind, path, old, strict=not _ALLOWS_COMMENTS.search(path)):
            message = clean(cut(problem.message, 300))
            errors.append(f"{quote(path)}, line {problem.line}: not valid {kind}: {message}")
    if (more := len(errors) - _MAX_FILES_NAMED) > 0:
        errors[_MAX_FILES_NAMED:] = [f"and {more:,} more files"]
    return errors


def parse_python(source: str | bytes, mode: Literal["exec", "eval"] = "exec") -> ast.AST:
    """Parse with no warning, which would be printed or, under `-W error`, fail good code."""
    # `catch_warnings` is not safe among threads, so this filter is for our file name alone.
    warnings.filterwarnings("ignore", module=_SOURCE_NAME)
    return ast.parse(source, _SOURCE_NAME, mode)


def _has_comments(path: str, old: bytes | None, new: bytes) -> bool:
    """Say whether this is JSON with comments: as it was before or, if it is new, as it is now."""
    if PurePosixPath(path).name in _ALWAYS_STRICT:
        return False
    text = _text(new if old is None else old, "JSON")
    return any(not match[1] for match in _COMMENT.finditer(text))


def _is_meant(
    kind: str, path: str, old: bytes | None, new: bytes, problem: _Problem, orders: str
) -> bool:
    """Say whether the file may be a template or a sample, which need not parse."""
    name, text = PurePosixPath(path).name, _text(new, kind)
    if name in _ALWAYS_STRICT and not _SAMPLE_FOLDER.search(path) and old is not None:
        return False
    line = "".join(text.split("\n")[problem.line - 1 : problem.line])
    if kind == "Python":
        is_template = bool(_TEMPLATE_BLOCK.match(line) or _PYTHON_PLACEHOLDER.match(line))
    else:
        is_template = bool(_TEMPLATE_BLOCK.search(text) or _PLACEHOLDER.search(line))
    if is_template:
        return True
    asks = (
        rf"(?i)\b(create|add|write|make|generate|leave)s?( \S+){{0,4}} ((invalid|malformed|broken"
        rf"|corrupt\w*) ({kind}|file|{re.escape(name)})|syntax error)"
        r"|\b(deliberately|intentionally) (invalid|malformed|broken|corrupt|break)"
    )
    if _SAMPLE_NAME.search(name) or _SAMPLE_FOLDER.search(path) or re.search(asks, orders):
        return True
    if old is not None:
        return False
    # Stored by git LFS, encrypted, or in an encoding that the file does not name.
    if text.startswith("version https://git-lfs") or "\0" in text or "\ufffd" in text:
        return True
    if kind == "Python":
        return problem.message.startswith("Missing parentheses in call to")
    return bool(_TEST_FOLDER.search(path)) or not text.strip() or problem.message == _JSON_LINES


def _text(data: bytes, kind: str) -> str:
    encoding = json.detect_encoding(data) if kind in ("JSON", "YAML") else "utf-8-sig"
    return data.decode(encoding, errors="replace")


def _problem(kind: str, path: str, data: bytes, *, strict: bool) -> _Problem | None:
    try:
        if kind == "Python":
            return _python(data)
        text = _text(data, kind)
        if kind == "JSON":
            return _json(text if strict else _without_extras(text))
        return _yaml(text) if kind == "YAML" else _toml(text, PurePosixPath(path).name)
    except (RecursionError, MemoryError, SystemError, ValueError):
        return _Problem(1, "it is too large or too deep to parse", sure=False)


def _python(data: bytes) -> _Problem | None:
    if b"\0" in data:
        return _Problem(data.count(b"\n", 0, data.index(b"\0")) + 1, "it holds a NUL byte")
    try:
        parse_python(data)
    except SyntaxError as error:
        number = max(error.lineno or 1, 1)
        line = b"".join(data.splitlines()[number - 1 : number])[:500].decode(errors="replace")
        newer = (each for version, each in _NEWER_PYTHON.items() if sys.version_info < version)
        is_newer = any(re.search(re.sub(r"\n +", "", each), line) for each in newer)
        is_newer |= sys.version_info < (3, 12) and error.msg.startswith("f-string expression")
        return _Problem(number, error.msg, not is_newer and "too many" not in error.msg)
    return None


_JSON_LINES = "it holds a value on each line, and not one value"


def _json(text: str) -> _Problem | None:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        lines = [line for line in text.split("\n") if line.strip()]
        with suppress(ValueError):
            if list(map(json.loads, lines)):
                return _Problem(error.lineno, _JSON_LINES)
        return _Problem(error.lineno, error.msg.removesuffix(" at"))
    return None


def _without_extras(text: str) -> str:
    """Take out comments and commas before a closing bracket, and keep each line's number."""

    def keep(match: re.Match[str]) -> str:
        return match[1] or "\n" * match[0].count("\n")

    return _LAST_COMMA.sub(keep, _COMMENT.sub(keep, text))


def _yaml(text: str) -> _Problem | None:
    """Only parse: tags, anchors and further documents are the business of the file's reader."""
    import yaml

    depth = 0
    try:
        # libyaml is quick, and takes tabs where the specification does.
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_DEPTH:
                raise RecursionError
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        message = str(error.problem)
        if error.context and error.context_mark:
            message += f", {error.context} from line {error.context_mark.line + 1}"
        # YAML 1.2 allows these, and the parser is of 1.1. Or it has met a limit of its own.
        newer = re.search("unexpected ':'|anchor|alias|incompatible YAML|directive|depth", message)
        return _Problem(line, message, not newer)
    except yaml.YAMLError:
        return _Problem(1, "it holds a control character", sure=False)
    return None


def _toml(text: str, name: str) -> _Problem | None:
    lines = text.split("\n")
    # tomllib needs time and memory by the square of a key's parts.
    if any(line.count(".") > _MAX_DEPTH * 5 for line in lines):
        raise RecursionError
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        message, _, place = str(error).rpartition(" (at ")
        number = int(found[1]) if (found := re.match(r"line (\d+)", place)) else len(lines)
        newer = name not in _ALWAYS_STRICT and _NEWER_TOML.search(lines[number - 1][:500])
        return _Problem(number, message, not newer)
    return None
