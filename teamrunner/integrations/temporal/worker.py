"""Serving a runner's team on a task queue."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import timedelta
from os import PathLike
from typing import Any

from pydantic import BaseModel
from temporalio.client import Client
from temporalio.worker import Worker

from teamrunner.calls.executor import Resources
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.events import Notice
from teamrunner.core.limits import checked_id
from teamrunner.core.team import handle_of
from teamrunner.integrations.temporal.activities import HEARTBEAT_SECONDS, Activities
from teamrunner.integrations.temporal.messages import HEARTBEAT_TIMEOUT
from teamrunner.integrations.temporal.payloads import PayloadBlobs, PayloadStore, with_blob_codec
from teamrunner.integrations.temporal.workflow import RunWorkflow
from teamrunner.runner.members import open_member
from teamrunner.runner.request import ApprovePlan, RunRequest, checked_request
from teamrunner.runner.runner import TeamRunner

# With as many checks beside them, the calls that start at once still fit one message.
MAX_CONCURRENCY = 400
_LEAST_HEARTBEAT_TIMEOUT, _MOST_HEARTBEAT_TIMEOUT = 2, 86_400
_CACHED_PAYLOAD_BYTES = 64_000_000
_DEFAULTS: dict[str, Any] = {
    "max_heartbeat_throttle_interval": timedelta(seconds=HEARTBEAT_SECONDS * 2),
    # How long a run waits for the worker that last drove it, which may be dead.
    "sticky_queue_schedule_to_start_timeout": timedelta(seconds=3),
    "graceful_shutdown_timeout": timedelta(seconds=25),
}


@asynccontextmanager
async def team_worker(
    runner: TeamRunner,
    client: Client,
    task_queue: str,
    *,
    payloads: PayloadStore | str | PathLike[str],
    output_types: Iterable[type[BaseModel]] = (),
    context: object = None,
    approve_plan: ApprovePlan | None = None,
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT,
    **worker_options: Any,
) -> AsyncIterator[None]:
    """Drive runs and make their calls for as long as the `async with` block lasts.

    Args:
        task_queue: One name for each team. All its workers must have the same runner.
        payloads: A folder that every worker and client shares, or a `PayloadStore`.
        output_types: The models that clients may give as `output_type`.
        context: What executors get as `current_call().context`, in every run.
        approve_plan: As on `run_until_done`, for every run.
        heartbeat_timeout: Seconds of silence after which a worker's calls are made again.
        worker_options: For `temporalio.worker.Worker`, such as `max_concurrent_activities`.

    Raises:
        TeamConfigError: The set-up is wrong, or has worktrees.
    """
    request = _checked(runner, context, approve_plan)
    least, most = _LEAST_HEARTBEAT_TIMEOUT, _MOST_HEARTBEAT_TIMEOUT
    if not (isinstance(heartbeat_timeout, int | float) and least <= heartbeat_timeout <= most):
        raise TeamConfigError(
            f"heartbeat_timeout must be {least} to {most:,} seconds, not {heartbeat_timeout!r}"
        )
    if not isinstance(output_types, Iterable):
        raise TeamConfigError("output_types must be a list, as in output_types=[Report]")
    store = PayloadBlobs(payloads, _CACHED_PAYLOAD_BYTES)
    client = with_blob_codec(client, store)
    await store.write_marker(checked_id("task_queue", task_queue))
    # The first event to be written builds a serialiser, which a workflow has no time for.
    Notice("").to_json()
    async with Resources() as resources:
        bindings = {
            member.id: await open_member(member, binding, resources, caps_cost=False)
            for member, binding in request.members
        }
        activities = Activities(
            request, bindings, resources.secrets, list(output_types), store, heartbeat_timeout
        )
        async with Worker(
            client,
            task_queue=task_queue,
            workflows=[RunWorkflow],
            activities=[activities.open, activities.call],
            **_DEFAULTS | worker_options,
        ):
            yield


def _checked(runner: object, context: object, approve_plan: ApprovePlan | None) -> RunRequest:
    if not isinstance(runner, TeamRunner):
        raise TeamConfigError(f"runner must be a TeamRunner, not {type(runner).__name__}")
    if runner._setup.isolation:
        raise TeamConfigError(
            "copies and worktrees belong to one machine, so a Temporal worker cannot have them; "
            "leave them out, or run this team in one process with a journal"
        )
    folders = (getattr(binding, "workspace", None) for binding in runner._bindings.values())
    if not runner._setup.in_place and any((runner._setup.workspace, *folders)):
        raise TeamConfigError(
            "a Temporal worker makes no private copies, so rejected edits would stay in the "
            "workspace; accept that with isolation=InPlace() (in a team file, in_place: true), "
            "or run this team in one process with a journal"
        )
    if len(runner.task_board) and not handle_of(runner.task_board).used:
        raise TeamConfigError(
            "tasks are posted on the team's board, which no other process sees; "
            "have the client pass them as tasks="
        )
    if runner._staffing:
        runner._staffing.size_reviewers()
    total = sum(member.concurrency for member in runner.team.members.values())
    if total > MAX_CONCURRENCY:
        raise TeamConfigError(
            f"the members' concurrency adds up to {total:,}; on Temporal, lower it to "
            f"{MAX_CONCURRENCY} or less, and start more runs"
        )
    return checked_request(
        replace(runner._setup, store=None),
        None,
        {"context": context, "approve_plan": approve_plan},
    )
