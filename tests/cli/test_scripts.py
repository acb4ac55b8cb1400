"""When the scripts install, with the slow commands themselves left out."""

import importlib.util
from pathlib import Path

import pytest


@pytest.fixture
def environment(tmp_path):
    """scripts/environment.py in a clone of its own, where commands are only noted."""
    copy = tmp_path / "scripts/environment.py"
    copy.parent.mkdir()
    copy.write_bytes((Path(__file__).parents[2] / "scripts/environment.py").read_bytes())
    (tmp_path / "pyproject.toml").write_text("first")
    spec = importlib.util.spec_from_file_location("environment", copy)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def steps_of(environment, *extras, interrupted=False):
    steps = []

    def step(command, advice):
        environment.VENV.mkdir(exist_ok=True)
        steps.append("new venv" if "--clear" in command else command[-1])
        if interrupted:
            raise KeyboardInterrupt

    environment.step = step
    environment.prepare(set(extras))
    return steps


def test_only_what_is_missing_or_changed_is_installed(environment, tmp_path):
    assert steps_of(environment, "local") == ["new venv", ".[local]"]
    assert steps_of(environment) == []
    assert steps_of(environment, "dev") == [".[dev,local]"]
    (tmp_path / "pyproject.toml").write_text("second")
    assert steps_of(environment) == ["new venv", ".[dev,local]"]


def test_an_interrupted_install_is_never_taken_for_whole(environment):
    steps_of(environment)
    with pytest.raises(KeyboardInterrupt):
        steps_of(environment, "dev", interrupted=True)
    assert steps_of(environment) == ["new venv", "."]
