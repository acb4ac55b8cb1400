"""`teamrunner worker`."""

import os
import signal
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from typer import Option

from teamrunner.cli.commands import flags
from teamrunner.cli.status import Status
from teamrunner.core.errors import TeamConfigError

if TYPE_CHECKING:
    from temporalio.client import Client

    from teamrunner.cli.screen import Screen
    from teamrunner.runner.runner import TeamRunner

_USUAL_ADDRESS = "localhost:7233"


def worker(
    team: Annotated[str, Option(metavar="FILE", help="The team to serve.")],
    payloads: Annotated[
        str, Option(metavar="DIR", help="A folder for long texts, shared with all clients.")
    ],
    task_queue: Annotated[
        str | None, Option(metavar="NAME", help="The team's name, unless given.")
    ] = None,
    address: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help=f"Else TEMPORAL_ADDRESS, else {_USUAL_ADDRESS}."),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="PROVIDER/NAME", help="In place of the file's model.")
    ] = None,
    base_url: flags.BaseUrl = None,
    trust: flags.Trust = False,
    deny: flags.Deny = None,
    in_place: flags.InPlace = False,
) -> Status:
    """Serve a team on Temporal, until interrupted.

    Start one on each machine. The namespace, key and TLS come from Temporal's own settings.
    """
    import asyncio

    from teamrunner.autoteam.files.load import OpenedTeam
    from teamrunner.cli.recipe import CONFIG_DEFAULTS, VERSION
    from teamrunner.cli.team import denying
    from teamrunner.cli.team_file import in_the_files_words

    try:
        import teamrunner.integrations.temporal  # noqa: F401
    except ImportError as error:
        raise TeamConfigError(str(error)) from None
    with in_the_files_words(team):
        opened = OpenedTeam.read(team, trust=trust, config=CONFIG_DEFAULTS[VERSION])
        opened.keys.in_place |= in_place
        usual_model = None if opened.keys.model else os.environ.get("TEAMRUNNER_MODEL") or None
        agent = opened.agent(model or usual_model, base_url, permissions=denying(deny or ()))
        runner = opened.runner(agent, opened.workspace(None))
    asyncio.run(_serve(runner, address, task_queue or runner.team.name, payloads))
    return Status.INTERRUPTED


async def _serve(runner: "TeamRunner", address: str | None, task_queue: str, payloads: str) -> None:
    import anyio

    from teamrunner.cli.drive import cancelled_by_signals
    from teamrunner.cli.screen import Screen
    from teamrunner.core.text import quote
    from teamrunner.integrations.temporal import team_worker

    screen = Screen()
    _log_runs(screen)
    async with team_worker(runner, await _connect(address), task_queue, payloads=payloads):
        with anyio.CancelScope() as scope, cancelled_by_signals(scope):
            screen.say(f"serving the task queue {quote(task_queue)}")
            await anyio.sleep_forever()
        # A second one ends the process at once, which its runs survive.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        screen.say("stopping once the calls in flight have ended")


def _log_runs(screen: "Screen") -> None:
    """Other commands show a run's events in place of its log, but a worker has only the log."""
    import logging

    import structlog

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


async def _connect(address: str | None) -> "Client":
    from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig
    from temporalio.service import RPCError

    try:
        config = ClientConfig.load_client_connect_config()
        address = config["target_host"] = address or config.get("target_host") or _USUAL_ADDRESS
        client = await Client.connect(**config)
        asked = DescribeNamespaceRequest(namespace=client.namespace)
        await client.workflow_service.describe_namespace(asked)
    except (RuntimeError, ValueError, RPCError) as error:
        raise TeamConfigError(
            f"cannot use Temporal{f' at {address}' if address else ''}; check --address and "
            f"the TEMPORAL_ variables ({error})"
        ) from None
    return client
