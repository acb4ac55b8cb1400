"""`teamrunner worker`: a team file, served on Temporal."""

import asyncio
import logging
import signal
from typing import Any, NoReturn

import anyio
import structlog
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError

from teamrunner.cli.flags import TEMPORAL_ADDRESS, Typed
from teamrunner.cli.output import Status
from teamrunner.cli.screen import Screen
from teamrunner.cli.settings import Settings
from teamrunner.cli.signals import cancelled_by_signals
from teamrunner.cli.team import runner_of, team_of
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.text import quote
from teamrunner.integrations.temporal import team_worker
from teamrunner.runner.runner import TeamRunner


def work(typed: Typed) -> Status:
    """Serve the team until a signal."""
    screen = Screen()
    runner = runner_of(*team_of(Settings.of(typed), None, screen))
    _log_runs(screen)
    asyncio.run(_serve(runner, typed, screen))
    return Status.INTERRUPTED


async def _serve(runner: TeamRunner, typed: Typed, screen: Screen) -> None:
    client = await _connect(typed.get("address"))
    task_queue = typed.get("task_queue") or runner.team.name
    async with team_worker(runner, client, task_queue, payloads=typed["payloads"]):
        with anyio.CancelScope() as scope, cancelled_by_signals(scope):
            screen.say(f"serving the task queue {quote(task_queue)}")
            await anyio.sleep_forever()
        # A second one ends the process at once, which its runs survive.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        screen.say("stopping once the calls in flight have ended")


def _log_runs(screen: Screen) -> None:
    """Send the log to stderr, since a worker does not show its runs' events."""

    def show(_logger: object, _level: str, line: Any) -> NoReturn:
        screen.say(line)
        raise structlog.DropEvent

    structlog.configure(
        processors=[
            structlog.processors.TimeStamper("iso", key="time"),
            structlog.processors.add_log_level,
            structlog.processors.LogfmtRenderer(key_order=["time", "level", "event"]),
            show,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
    )


async def _connect(address: str | None) -> Client:
    try:
        config = ClientConfig.load_client_connect_config()
        address = config["target_host"] = address or config.get("target_host") or TEMPORAL_ADDRESS
        client = await Client.connect(**config)
        asked = DescribeNamespaceRequest(namespace=client.namespace)
        await client.workflow_service.describe_namespace(asked)
    except (RuntimeError, ValueError, RPCError) as error:
        raise TeamConfigError(
            f"cannot use Temporal{f' at {address}' if address else ''}; check --address and "
            f"the TEMPORAL_ variables ({error})"
        ) from None
    return client
