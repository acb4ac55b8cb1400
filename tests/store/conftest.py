import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from blockbuster import blockbuster_ctx

from teamrunner.store.sqlite import SQLiteStore


@pytest.fixture(autouse=True, scope="module")
def nothing_blocks_the_loop():
    with blockbuster_ctx("teamrunner.store"):
        yield


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "runs.db")


@pytest.fixture
def spawn(store):
    """Start a part of tests/store/owners.py as a process of its own, on the store."""
    with ExitStack() as stack:

        def start(part, *args, under=(), dsn=None):
            place = dsn or str(store.path)
            process = subprocess.Popen(
                [*under, sys.executable, "-m", "tests.store.owners", part, place, *args],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start
