import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")
def test_a_run_that_is_killed_in_every_phase_repeats_only_calls_in_flight(require):
    require(shutil.which("git"), "git")
    # The script holds the checks, and forks away from pytest's threads.
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.kill_stress", "--kills", "7"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    for phase in ("planning", "tool loops", "reviews", "merges"):
        assert f"kills in {phase}:" in finished.stdout
