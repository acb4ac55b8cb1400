"""The examples run here, in one process, since each framework takes seconds to import."""

import re
import runpy
from pathlib import Path

import pytest

from tests.support.frameworks import FRAMEWORKS
from tests.support.model_server import Reply
from tests.support.obliging_model import TEXT, oblige

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
EXAMPLES = {path.name: path for path in sorted(ROOT.glob("examples/frameworks/*.py"))}


def answer(request):
    if request.tool_results:
        return f"The team wrote: {request.tool_results[-1]}"
    if "write" in request.tools:
        return Reply(tool_calls=[("write", {"goal": request.prompt})])
    return oblige(request)


@pytest.mark.parametrize("direction", ["calls_team", "as_member"])
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_it_runs_in_twenty_lines(name, direction, server, capsys):
    FRAMEWORKS[name](None)
    example = EXAMPLES[f"{name}_{direction}.py"]
    server.answer = answer
    runpy.run_path(str(example))
    printed = capsys.readouterr().out
    if direction == "calls_team":
        assert printed == f"The team wrote: {TEXT}\n"
    else:
        assert printed.startswith(f"{TEXT} Usage(input_tokens=30,")
        assert float(re.search(r"calls=3, cost_usd=(.*)\)", printed)[1]) > 0
        assert [request.system for request in server.requests][1] == "Write plainly."
    assert len(example.read_text(encoding="utf-8").splitlines()) <= 20
