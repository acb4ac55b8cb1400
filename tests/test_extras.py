"""The advice for a missing extra. Each place that gives it has a test of its own."""

import shlex
import sys
import tomllib
from pathlib import Path

from teamrunner.extras import REQUIREMENTS, advice


def test_the_advice_knows_each_extra_as_it_is_declared():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    declared = project["optional-dependencies"]
    assert {name: needs for name, needs in declared.items() if name != "dev"} == REQUIREMENTS


def test_the_command_is_for_this_python_and_never_asks_an_index_for_teamrunner(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my venv/bin/python")
    words = shlex.split(advice("temporal", "not found").partition("; run: ")[2])
    assert words in (
        ["/my venv/bin/python", "-m", "pip", "install", *REQUIREMENTS["temporal"]],
        ["uv", "pip", "install", "--python", "/my venv/bin/python", *REQUIREMENTS["temporal"]],
    )
