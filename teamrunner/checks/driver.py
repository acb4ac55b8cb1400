"""The program that `execution.py` starts: it loads code, makes calls, and writes a line for each.

It runs under the project's Python, so it imports only the standard library. It is never told what
a call should give, and so the code that it loads has no pass to fake.
"""

import __future__

import ast
import ctypes
import importlib
import json
import numbers
import os
import re
import resource
import signal
import struct
import sys
import types
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

_MAX_MEMORY = 2**30
_MAX_VALUE_CHARS = 20_000
_MAX_ERROR_CHARS = 500
# The limit is on CPU time, so that a busy machine fails no good work. This one is for sleepers.
_WALL_FACTOR = 4
# The system calls clone, fork and vfork.
_FORKS = {"x86_64": (56, 57, 58), "aarch64": (220,)}
_CLONE3, _CLONE_THREAD = 435, 0x10000
# These come from where the code runs, and say nothing about the code.
_ENVIRONMENTAL = (ImportError, OSError)


def main() -> None:
    job = json.load(sys.stdin)
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    _set_limits()
    print("{}", file=answers)
    _set_timers(job["seconds"] * 2)
    names, errors = _load(job)
    print(json.dumps(errors), file=answers)
    for call in job["calls"]:
        _set_timers(job["seconds"])
        print(json.dumps(_outcome_of(call, names)), file=answers)
    # Threads and exit handlers of the code's must not keep us.
    os._exit(0)


def _set_limits() -> None:
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: 0, resource.RLIMIT_AS: _MAX_MEMORY}
    if not _forbid_forks():
        limits[resource.RLIMIT_NPROC] = 0
    for kind, most in limits.items():
        # A limit may be lower already, and macOS takes none on memory.
        with suppress(ValueError, OSError):
            resource.setrlimit(kind, (most, most))


def _forbid_forks() -> bool:
    """Use seccomp, since RLIMIT_NPROC does not bind root, and forbids threads too."""
    if sys.platform != "linux" or not (forks := _FORKS.get(os.uname().machine)):
        return False
    load, if_equal, if_set, give = 0x20, 0x15, 0x45, 0x06
    allow, refuse, unknown = ((give, 0, 0, how) for how in (0x7FFF0000, 0x50001, 0x50026))
    # The flags of clone3 cannot be read here. Told that there is none, libc uses clone.
    rules = [(load, 0, 0, 0), (if_equal, 0, 1, _CLONE3), unknown]
    for number in forks[1:]:
        rules += [(if_equal, 0, 1, number), refuse]
    rules += [(if_equal, 0, 3, forks[0]), (load, 0, 0, 16), (if_set, 1, 0, _CLONE_THREAD)]
    rules += [refuse, allow]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    no_new_privileges, set_seccomp = 38, 22
    prctl(no_new_privileges, word(1), word(0), word(0), word(0))
    return not prctl(set_seccomp, word(2), program)


def _set_timers(seconds: float) -> None:
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, seconds * _WALL_FACTOR)


def _load(job: Mapping[str, Any]) -> "tuple[dict[str, Any], list[dict[str, Any]]]":
    """Run each statement by itself, so that a demonstration which fails costs no definition."""
    module = _module_at(job["path"])
    errors = []
    for source in job["sources"]:
        flags = 0
        try:
            statements = ast.parse(source).body
        except SyntaxError as error:
            errors.append(_error(error) | {"environmental": True})
            continue
        for statement in statements:
            if job["definitions_only"] and not _defines(statement):
                continue
            try:
                tree = ast.Module([statement], [])
                code = compile(tree, job["path"] or "<code>", "exec", flags)
                flags |= code.co_flags & __future__.annotations.compiler_flag
                exec(code, vars(module))
            except BaseException as error:
                errors.append(_error(error))
    return vars(module), errors[:20]


def _defines(statement: ast.stmt) -> bool:
    return type(statement).__name__.endswith(("Def", "Import", "ImportFrom", "Assign"))


def _module_at(path: "str | None") -> types.ModuleType:
    """Make the module that an import of this file would, with its package around it."""
    file = os.path.abspath(path or "solution.py")
    folder, parts = os.path.dirname(file), [os.path.basename(file).removesuffix(".py")]
    while path and os.path.isfile(os.path.join(folder, "__init__.py")):
        folder, name = os.path.split(folder)
        parts.insert(0, name)
    package = ".".join(parts[:-1])
    module = types.ModuleType(package if parts[-1] == "__init__" else ".".join(parts))
    module.__file__, module.__package__ = file, package
    if path:
        sys.path[:0] = [folder, os.getcwd()]
    if parts[-1] == "__init__":
        module.__path__ = [os.path.dirname(file)]
    elif package:
        # If the code needs its package, its own import says what is wrong.
        with suppress(BaseException):
            importlib.import_module(package)
    sys.modules[module.__name__] = module
    return module


def _outcome_of(call: str, names: "dict[str, Any]") -> "dict[str, Any]":
    try:
        value = eval(call, names)
        if isinstance(value, types.CoroutineType):
            import asyncio

            value = asyncio.run(value)
        if (text := _literal(value)) is None or len(text) > _MAX_VALUE_CHARS:
            shown = text or re.sub(r" at 0x\w+", "", repr(value))
            return {"kind": "object", "text": shown[:_MAX_ERROR_CHARS]}
        return {"kind": "value", "text": text}
    except BaseException as error:
        return _error(error)


def _literal(value: Any) -> "str | None":
    """Write plain data by what it holds, in one order, and never by its own `__repr__`."""
    if value is None or isinstance(value, bool):
        return repr(value)
    for kind in (str, bytes, int, float, complex):
        if isinstance(value, kind):
            return kind.__repr__(value)
    if type(value).__module__ == "numpy":
        return _literal(value.tolist())
    if isinstance(value, (numbers.Real, Decimal)):
        return repr(float(value))
    if isinstance(value, Mapping):
        pairs = [(_literal(key), _literal(each)) for key, each in value.items()]
        items = [key and each and f"{key}: {each}" for key, each in pairs]
    elif isinstance(value, (list, tuple, set, frozenset)):
        items = [_literal(each) for each in value]
    else:
        return None
    texts: Sequence[str] = [each for each in items if each]
    if len(texts) < len(items):
        return None
    if isinstance(value, list):
        return f"[{', '.join(texts)}]"
    if isinstance(value, tuple):
        return f"({', '.join(texts)}{',' * (len(texts) == 1)})"
    return f"{{{', '.join(sorted(texts))}}}" if texts or isinstance(value, Mapping) else "set()"


def _error(error: BaseException) -> "dict[str, Any]":
    causes = [error, error.__cause__ or error.__context__]
    return {
        "kind": "error",
        "text": f"{type(error).__name__}: {error}".removesuffix(": ")[:_MAX_ERROR_CHARS],
        "classes": [each.__name__ for each in type(error).__mro__],
        "environmental": any(isinstance(each, _ENVIRONMENTAL) for each in causes),
    }


if __name__ == "__main__":
    main()
