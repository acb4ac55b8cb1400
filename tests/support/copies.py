"""Scripted teams on private copies of a folder."""

import os
from pathlib import Path

import anyio

from teamrunner import PrivateCopies, current_call
from tests.support.verified import runner_of

LINES = "".join(f"{number}\n" for number in range(1, 10))


def copying(folder, worker, protect=(), **options):
    return runner_of(worker, isolation=PrivateCopies(folder, protect=protect), **options)


async def sh(line, folder=None):
    done = await anyio.run_process(["sh", "-ec", line], cwd=folder or current_call().workspace)
    return done.stdout.decode() or "Done."


def doing(line):
    """Return a worker that runs a shell line in its workspace."""
    return lambda prompt: sh(line)


def kept_data():
    """Return the kind of each thing that runs have left in the data folder."""
    data = Path(os.environ["XDG_DATA_HOME"], "teamrunner")
    return sorted(path.parent.name for path in data.glob("*/*"))
