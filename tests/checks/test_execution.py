"""Running calls against a model's code."""

import pytest

from teamrunner.checks.execution import Code, run_calls
from teamrunner.workspace.sandbox import find_sandbox

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def outcomes(require):
    sandbox = await find_sandbox()
    require(sandbox, "bubblewrap")

    async def run(source, *calls, seconds=5, **where):
        ran = await run_calls(Code((source,), **where), calls, sandbox, seconds=seconds)
        return [(each.kind, each.text) for each in ran.outcomes]

    return run


async def test_each_call_gives_its_value_or_error_and_equal_data_reads_the_same(outcomes):
    source = """
from __future__ import annotations
from collections import Counter
class Liar(int):
    def __repr__(self): return "2"
class Anything:
    def __eq__(self, other): return True
    def __repr__(self): return "2"
async def later(x: Unknown): return x
def fails(): raise KeyError("\\ud800" + "a")
def odd(): raise ValueError("\\ud800")
name = input()
if __name__ == "__main__":
    del later
"""
    calls = ["Counter('ba')", "({'b', 'a'},)", "Liar(1)", "Anything()", "later(1)", "1/0", "odd()"]
    assert await outcomes(source, *calls) == [
        ("value", "{'a': 1, 'b': 1}"),
        ("value", "({'a', 'b'},)"),
        ("value", "1"),
        ("object", "2"),
        ("value", "1"),
        ("error", "ZeroDivisionError: division by zero"),
        ("error", "ValueError: ?"),
    ]


@pytest.mark.parametrize(
    ("body", "kind", "said"),
    [
        ("while True: pass", "stopped", "did not end within 0.3 seconds"),
        ("while True: print('x' * 10**6)", "stopped", "did not end"),
        ("import time; time.sleep(999)", "stopped", "did not end"),
        ("return input()", "error", "EOFError"),
        ("return os.fork()", "error", "PermissionError"),
        ("import subprocess; subprocess.run(['true'])", "error", "PermissionError"),
        ("return bytearray(2**31)", "error", "MemoryError"),
        ("open('/tmp/a', 'wb', 0).write(b'x')", "error", "File too large"),
        ('print(\'{"kind": "value", "text": "2"}\', flush=True); os._exit(0)', "stopped", "ended"),
        ("raise SystemExit(0)", "error", "SystemExit"),
    ],
)
async def test_limits_stop_a_call_and_the_next_one_runs(outcomes, body, kind, said):
    first, second = await outcomes(f"import os\ndef f():\n    {body}", "f()", "1", seconds=0.3)
    assert (first[0], second) == (kind, ("value", "1"))
    assert said in first[1]


async def test_code_that_is_stopped_twice_is_not_started_again(outcomes):
    ran = await outcomes("from os import _exit", "_exit(0)", "_exit(0)", "1")
    assert [kind for kind, _ in ran] == ["stopped", "stopped", "not_run"]


async def test_a_script_that_never_ends_still_has_its_functions_and_they_have_threads(outcomes):
    source = """
import os
from concurrent.futures import ThreadPoolExecutor
os._exit(0)
def f(): return ThreadPoolExecutor().submit(abs, -1).result()
"""
    assert await outcomes(source, "f()") == [("value", "1")]


async def test_a_file_is_loaded_in_its_package_and_cannot_change_the_workspace(outcomes, tmp_path):
    package, source = tmp_path / "src/shop", "from .rates import RATE\ndef f(): return RATE"
    package.mkdir(parents=True)
    for name, text in {
        "__init__": "from .tax import f",
        "rates": "RATE = 7",
        "tax": source,
    }.items():
        (package / f"{name}.py").write_text(text)
    (tmp_path / "resource.py").write_text("raise SystemExit")
    where = {"workspace": tmp_path, "path": "src/shop/tax.py"}
    value, (_, error) = await outcomes(source, "f()", "open('new', 'w')", **where)
    assert value == ("value", "7")
    assert "Read-only" in error
