"""Runs as Temporal workflows, for teams that outgrow one machine. It works on asyncio only."""

from importlib.util import find_spec

if find_spec("temporalio") is None:
    raise ModuleNotFoundError(
        "Temporal needs the extra `temporal`; "
        'in a clone of teamrunner, run: pip install ".[temporal]"',
        name="temporalio",
    )

from teamrunner.integrations.temporal.client import TeamClient
from teamrunner.integrations.temporal.payloads import PayloadStore
from teamrunner.integrations.temporal.worker import team_worker

__all__ = ["PayloadStore", "TeamClient", "team_worker"]
