"""The worker: it serves a runner's team on a task queue, opening runs and making their calls."""

import asyncio
import json
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import Any

import anyio
from pydantic import BaseModel
from temporalio import activity
from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import Worker

from teamrunner.calls.executor import Resources
from teamrunner.calls.questions import ask_later
from teamrunner.core import events as ev
from teamrunner.core.errors import PlanError, TeamConfigError, TeamRunnerError
from teamrunner.core.inbox import check_follow_up
from teamrunner.core.limits import checked_id
from teamrunner.core.roster import MemberInfo
from teamrunner.core.start import check_fits_stored
from teamrunner.core.state import RunState
from teamrunner.core.team import handle_of
from teamrunner.core.text import quote
from teamrunner.integrations.temporal import format_1, messages
from teamrunner.integrations.temporal.call import ledger_for, make_call
from teamrunner.integrations.temporal.client import retry_in_outage
from teamrunner.integrations.temporal.messages import (
    HEARTBEAT_TIMEOUT,
    CallInput,
    CallOptions,
    CallOutput,
    OpenOutput,
    Refusal,
    RunInput,
    state_of,
)
from teamrunner.integrations.temporal.payloads import (
    PayloadBlobs,
    PayloadStore,
    RunBlobs,
    with_blob_codec,
)
from teamrunner.integrations.temporal.workflow import RunWorkflow
from teamrunner.runner.inputs import Inputs, get_files, get_projects
from teamrunner.runner.members import OpenMember, open_member
from teamrunner.runner.opening import OpenRun, open_run, verification_of, workers_folder
from teamrunner.runner.runner import TeamRunner, setup_of
from teamrunner.runner.setup import (
    ApprovePlan,
    RunRequest,
    check_roster,
    checked_request,
    schema_of,
)
from teamrunner.workspace.secrets import secret_values

# With as many checks beside them, the calls that start at once still fit one message.
_MAX_CONCURRENCY = 400
_LEAST_HEARTBEAT_TIMEOUT, _MOST_HEARTBEAT_TIMEOUT = 2, 86_400
# A cancellation reaches an activity only in the answer to a heartbeat.
_HEARTBEAT_SECONDS = 0.5
_CACHED_PAYLOAD_BYTES = 64_000_000
_WORKER_DEFAULTS: dict[str, Any] = {
    "max_heartbeat_throttle_interval": timedelta(seconds=_HEARTBEAT_SECONDS * 2),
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
        context: What executors get as `current_call().context`, in a run that is given none.
        approve_plan: As on `run_until_done`, for a run that is given none.
        heartbeat_timeout: Seconds of silence after which a worker's calls are made again.
        worker_options: For `temporalio.worker.Worker`, such as `max_concurrent_activities`.
            On leaving the block, calls get `graceful_shutdown_timeout` (25 seconds) to end.

    Raises:
        TeamConfigError: The set-up is wrong, or has copies or worktrees.
    """
    request = _checked_request(runner, context, approve_plan)
    least, most = _LEAST_HEARTBEAT_TIMEOUT, _MOST_HEARTBEAT_TIMEOUT
    if not (isinstance(heartbeat_timeout, int | float) and least <= heartbeat_timeout <= most):
        raise TeamConfigError(
            f"heartbeat_timeout must be {least} to {most:,} seconds, not {heartbeat_timeout!r}"
        )
    if not isinstance(output_types, Iterable):
        raise TeamConfigError("output_types must be a list, as in output_types=[Report]")
    schemas = {model: schema_of(model) for model in output_types}
    blobs = PayloadBlobs(payloads, _CACHED_PAYLOAD_BYTES)
    client = with_blob_codec(client, blobs)
    await blobs.write_marker(checked_id("task_queue", task_queue))
    # The first event to be written builds a serialiser, which a workflow has no time for.
    ev.Notice("").to_json()
    async with Resources() as resources:
        members = {
            member.id: await open_member(member, binding, resources, caps_cost=False)
            for member, binding in request.members
        }
        workspace = request.setup.workspace or workers_folder(members)
        # A built-in agent has looked through its own workspace.
        if workspace and all(member.workspace != workspace for member in members.values()):
            resources.secrets |= await anyio.to_thread.run_sync(secret_values, workspace)
        activities = _Activities(
            request, members, workspace, resources.secrets, schemas, blobs, heartbeat_timeout
        )
        async with Worker(
            client,
            task_queue=task_queue,
            workflows=[RunWorkflow, format_1.RefusedWorkflow],
            activities=[activities.open, activities.call, format_1.refused_call],
            **_WORKER_DEFAULTS | worker_options,
        ):
            yield


def _checked_request(
    runner: object, context: object, approve_plan: ApprovePlan | None
) -> RunRequest:
    """Return what all the worker's runs have in common, or refuse what needs one machine."""
    if not isinstance(runner, TeamRunner):
        raise TeamConfigError(f"runner must be a TeamRunner, not {type(runner).__name__}")
    setup = replace(setup_of(runner), store=None)
    if setup.isolation:
        raise TeamConfigError(
            "copies and worktrees belong to one machine, so a Temporal worker cannot have them; "
            "leave them out, or run this team in one process with a journal"
        )
    folders = (getattr(binding, "workspace", None) for binding in setup.bindings.values())
    if not setup.in_place and any((setup.workspace, *folders)):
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
    request = checked_request(setup, None, {"context": context, "approve_plan": approve_plan})
    total = sum(member.concurrency for member, _ in request.members)
    if total > _MAX_CONCURRENCY:
        raise TeamConfigError(
            f"the members' concurrency adds up to {total:,}; on Temporal, lower it to "
            f"{_MAX_CONCURRENCY} or less, and start more runs"
        )
    return request


@dataclass(frozen=True, slots=True)
class _Activities:
    """What a worker does for the workflow. Its members stay open for as long as it runs."""

    request: RunRequest
    members: Mapping[str, OpenMember]
    workspace: Path | None
    secrets: Collection[str]
    schemas: Mapping[type[BaseModel], dict[str, Any] | None]
    blobs: PayloadBlobs
    heartbeat_timeout: float

    @activity.defn(name=messages.OPEN_ACTIVITY)
    async def open(self, text: str, *pages: str) -> str:
        """Check a new or resumed run against this worker's set-up, before anything is paid for."""
        async with _heartbeats():
            try:
                opened = await self._open(RunInput.model_validate_json(text), pages)
            except TeamRunnerError as error:
                refusal = Refusal(message=str(error), of_the_plan=isinstance(error, PlanError))
                opened = OpenOutput(refusal=refusal)
        return opened.model_dump_json()

    @activity.defn(name=messages.CALL_ACTIVITY)
    async def call(self, text: str, *pages: str) -> str:
        """Make one call.

        Its reply is read here and not in the workflow, so the history holds what it meant, and a
        later version that reads replies differently still replays that.
        """
        call, output = CallInput.model_validate_json(text), CallOutput()
        async with _heartbeats():
            try:
                run = await self._run_for(call, pages)
            except TeamConfigError as error:
                output.events = [
                    ev.RunStopping("error", f"a worker is set up differently: {error}")
                ]
            else:
                output = await make_call(run, call, self.blobs)
            if not activity.is_cancelled():
                await self._wait_for_server()
        return output.model_dump_json()

    async def _open(self, run: RunInput, pages: Sequence[str]) -> OpenOutput:
        if run.version > messages.VERSION:
            raise TeamConfigError("the client has a later teamrunner; upgrade the workers first")
        if run.version < messages.VERSION:
            raise TeamConfigError(format_1.REFUSAL)
        await self.blobs.check_marker(run.run_id)
        stored, schema = await anyio.to_thread.run_sync(state_of, pages), run.output_schema
        if stored and run.message:
            check_follow_up(stored, run.message)
        if stored and schema and schema == stored.started.output_schema:
            schema = self._successor_of(schema)
        request = replace(
            self._request_for(run.run_id, schema, run.options),
            goal=run.goal,
            tasks=run.tasks,
            budget=run.budget,
            metadata=run.metadata,
            message=run.message,
            stored_files=run.attachments,
        )
        check_roster(request.team, self.members, {"output_type": request.output_type})
        async with Resources() as resources:
            opened = await open_run(request, stored, resources, blobs=self._files())
        return OpenOutput(
            started=None if stored else opened.state.started,
            members=opened.infos,
            budget=opened.budget,
            notices=list(opened.notices),
            revision=opened.revision,
            heartbeat_timeout=self.heartbeat_timeout,
        )

    async def _run_for(self, call: CallInput, pages: Sequence[str]) -> OpenRun:
        """Return as much of the run as the call needs, which for one task is only its rules."""
        member, here = call.request.member, [each.info for each in self.members.values()]
        needed = _empty_state(call, [] if member.id == ev.ENGINE else [member])
        check_fits_stored(needed, here, verification_of(self.request), call.output_schema)
        request = self._request_for(call.run_id, call.output_schema, call.options)
        state = await anyio.to_thread.run_sync(state_of, pages) if pages else None
        state = state or _empty_state(call, here)
        ledger = ledger_for(call.serial, call.room) if call.room else None
        inputs = Inputs(
            await get_files(call.attachments, blobs := self._files()),
            await get_projects(call.verification.project, blobs),
        )
        return OpenRun(
            request, state, self.members, self.secrets, self.workspace, ledger, inputs=inputs
        )

    def _files(self) -> RunBlobs:
        return RunBlobs(self.blobs, activity.client())

    def _request_for(
        self, run_id: str, schema: dict[str, Any] | None, options: CallOptions
    ) -> RunRequest:
        model = next((model for model, known in self.schemas.items() if known == schema), None)
        if schema is not None and model is None:
            raise TeamConfigError(
                f"the worker has no output type like {quote(str(schema.get('title', 'that')))}; "
                "pass the same model in output_types= to team_worker"
            )
        request = replace(self.request, run_id=run_id, output_type=model, output_schema=schema)
        if options.context is not None:
            request = replace(request, context=json.loads(options.context))
        return replace(request, approve_plan=ask_later) if options.asks_about_plans else request

    def _successor_of(self, schema: dict[str, Any]) -> dict[str, Any]:
        """A run may wait through a deploy that changes its output type, which keeps its name."""
        known = [each for each in self.schemas.values() if each]
        named = [each for each in known if each.get("title") == schema.get("title")]
        return named[0] if len(named) == 1 else schema

    async def _wait_for_server(self) -> None:
        """Hold an answer, which would be dropped, for as long as the server may still take it."""
        with suppress(RPCError, TimeoutError, asyncio.CancelledError):
            async with asyncio.timeout(self.heartbeat_timeout):
                await retry_in_outage(activity.client().service_client.check_health)


def _empty_state(call: CallInput, members: Sequence[MemberInfo]) -> RunState:
    started = ev.RunStarted("", "", call.config, tuple(members), (), call.output_schema, {})
    started.run_id, started.verification = call.run_id, call.verification
    started.time = call.began
    state = RunState(started, ())
    if call.was_interrupted:
        state.interrupted_calls.add(call.request.id)
    return state


@asynccontextmanager
async def _heartbeats() -> AsyncIterator[None]:
    async def beat() -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            activity.heartbeat()

    # Outside any task group, so that it continues while a cancelled call cleans up.
    beating = asyncio.create_task(beat())
    try:
        yield
    finally:
        beating.cancel()
