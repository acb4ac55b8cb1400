"""Runs as Temporal workflows, for teams that outgrow one machine. It works on asyncio only."""

from teamrunner.extras import missing

try:
    import temporalio  # noqa: F401

    from teamrunner.integrations.temporal.client import TeamClient
    from teamrunner.integrations.temporal.payloads import PayloadStore
    from teamrunner.integrations.temporal.worker import team_worker
except ImportError as error:
    raise missing("temporal", error) from error

__all__ = ["PayloadStore", "TeamClient", "team_worker"]
