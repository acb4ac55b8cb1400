import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.postgres import program

pytestmark = pytest.mark.slow


@pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")
@pytest.mark.parametrize("flags", [[], ["--postgres"]], ids=["sqlite", "postgres"])
def test_runs_that_are_killed_in_every_phase_repeat_only_calls_in_flight(flags, require):
    require(shutil.which("git"), "git")
    require(not flags or program("postgres"), "postgres")
    # The script holds the checks, and forks away from pytest's threads.
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.kill_stress", "--kills", "8", *flags],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    for phase in ("tool loops", "approved calls", "reviews", "merges"):
        assert f"kills in {phase}:" in finished.stdout
    assert "stops at the cap: 0" not in finished.stdout
