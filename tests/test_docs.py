"""Every Python block of the manual, and every example, runs against a mock model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.docs_runner import blocks
from tests.support.model_server import ModelServer
from tests.support.obliging_model import oblige

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RUNNABLE = [
    *(page for page in PAGES if any(blocks(page.read_text(encoding="utf-8")))),
    *sorted(ROOT.glob("examples/*.py")),
]


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def failure_of(file, folder):
    """Run the file in an empty folder. Return None, or the line that failed and the traceback."""
    folder.mkdir()
    with ModelServer(oblige) as server:
        ran = subprocess.run(
            [sys.executable, "-m", "tests.support.docs_runner", str(server.port), str(file)],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=100,
        )
    if ran.returncode == 0:
        return None
    line = re.search(rf'"{re.escape(str(file))}", line (\d+)', ran.stderr)
    place = f"{file}:{line[1]}" if line else file
    return f"{place} failed with status {ran.returncode}\n{ran.stdout[-2_000:]}{ran.stderr}"


@pytest.mark.parametrize("file", RUNNABLE, ids=name_of)
def test_it_runs(file, tmp_path):
    if failure := failure_of(file, tmp_path / "empty"):
        pytest.fail(failure, pytrace=False)


def test_a_failure_names_its_page_and_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 1\n```\n"
        "<!-- not tried -->\n```python\nraise SystemExit(3)\n```\n"
        "- Listed:\n  ```python\n  import anyio\n  await anyio.sleep(0)\n  assert x == 2\n  ```\n"
    )
    assert failure_of(page, tmp_path / "empty").startswith(f"{page}:12 failed with status 1")


TYPED_RUNS = """```python
from datetime import date
from typing import Literal

from pydantic import BaseModel, Field

from teamrunner import Agent, AgentTeam, Budget, TeamRunner


class Part(BaseModel):
    kind: Literal["bolt", "nut"]
    count: int = Field(ge=10)
    parts: list["Part"]


class Order(BaseModel):
    due: date | None
    parts: list[Part] = Field(min_length=2)


for model in ("local/small", "anthropic/claude-sonnet-4-5", "openai/gpt-5.4-mini"):
    runner = TeamRunner.with_agent(AgentTeam("shop"), Agent(model), ".")
    runner.add_lead("lead"), runner.add_worker("worker"), runner.add_reviewer("reviewer")
    result = await runner.run_until_done("Order", output_type=Order, budget=Budget(max_cost_usd=9))
    assert len(result.parsed(Order).parts) == 2, result
```
"""


def test_the_mock_takes_any_model_to_a_typed_output(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(TYPED_RUNS)
    assert failure_of(page, tmp_path / "empty") is None
