"""The built wheel, away from the checkout."""

import os
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.model_server import ModelServer
from tests.support.obliging_model import TEXT, oblige

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


def output_of(*command, **options):
    ran = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.strip()


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A new virtual environment, and the wheel that its pip built."""
    folder = tmp_path_factory.mktemp("packaging")
    venv.create(folder / "venv", with_pip=True)
    python = folder / "venv" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    output_of(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    return python, wheel


def test_the_wheel_holds_every_file_of_the_package_and_no_other(environment):
    with zipfile.ZipFile(environment[1]) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = [path for path in ROOT.glob("teamrunner/**/*") if path.is_file()]
    assert shipped == {path.relative_to(ROOT).as_posix() for path in files if path.suffix != ".pyc"}
    assert {"teamrunner/py.typed", "teamrunner/llm/local/chat.jinja"} <= shipped


def test_the_installed_command_runs_a_goal_outside_the_checkout(environment, tmp_path):
    python, wheel = environment
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    outside = {"cwd": tmp_path, "env": clean}
    output_of(python, "-m", "pip", "install", "--no-deps", "--no-index", wheel, **outside)
    # Dependencies are borrowed, to save a download. An editable install is not lent this way.
    own = Path(output_of(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (own / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    home = output_of(python, "-c", "import teamrunner; print(teamrunner.__file__)", **outside)
    assert Path(home).is_relative_to(own)

    command = python.with_name("teamrunner")
    assert output_of(command, "--version", **outside) == f"teamrunner {wheel.name.split('-')[1]}"
    with ModelServer(oblige) as server:
        flags = ["--model", "openai/mock", "--base-url", server.url]
        assert output_of(command, "run", "Say hello", *flags, **outside) == TEXT
