"""What a worker does for the workflow: it opens runs, and makes their calls."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

import anyio.to_thread
from pydantic import BaseModel
from temporalio import activity
from temporalio.service import RPCError

from teamrunner.calls.executor import Resources
from teamrunner.calls.task_group import plain_task_group
from teamrunner.core import events as ev
from teamrunner.core import requests
from teamrunner.core.errors import PlanError, TeamConfigError, TeamRunnerError
from teamrunner.core.start import check_fits_stored
from teamrunner.core.state import RunState
from teamrunner.core.text import quote
from teamrunner.integrations.temporal import messages
from teamrunner.integrations.temporal.credit import activity_ledger
from teamrunner.integrations.temporal.messages import Job, Opened, Order, Refusal, Report, state_of
from teamrunner.integrations.temporal.outages import patiently
from teamrunner.integrations.temporal.payloads import PayloadBlobs
from teamrunner.runner.members import OpenMember
from teamrunner.runner.opening import OpenRun, open_run, verification_of, workers_folder
from teamrunner.runner.perform import Performer
from teamrunner.runner.request import RunRequest, check_roster, schema_of

# A cancellation reaches an activity only in the answer to a heartbeat.
HEARTBEAT_SECONDS = 0.5


class Activities:
    """A runner's members and checks, open for as long as the worker runs."""

    def __init__(
        self,
        request: RunRequest,
        bindings: Mapping[str, OpenMember],
        secrets: Collection[str],
        output_types: Sequence[type[BaseModel]],
        payloads: PayloadBlobs,
        heartbeat_timeout: float,
    ) -> None:
        self._request = request
        self._bindings = bindings
        self._secrets = secrets
        self._output_types = [(schema_of(model), model) for model in output_types]
        self._payloads = payloads
        self._heartbeat_timeout = heartbeat_timeout

    @activity.defn(name=messages.OPEN)
    async def open(self, order: str, *chapters: str) -> str:
        async with _heartbeats():
            try:
                opened = await self._open(Order.model_validate_json(order), chapters)
            except TeamRunnerError as error:
                refusal = Refusal(message=str(error), of_the_plan=isinstance(error, PlanError))
                opened = Opened(refusal=refusal)
        return opened.model_dump_json()

    @activity.defn(name=messages.CALL)
    async def call(self, text: str, *chapters: str) -> str:
        job = Job.model_validate_json(text)
        async with _heartbeats():
            try:
                events = await self._call(job, chapters)
            except TeamConfigError as error:
                events = [ev.RunStopping("error", f"a worker is set up differently: {error}")]
            if not activity.is_cancelled():
                await self._until_the_server_is_there()
        return Report(events=events).model_dump_json()

    async def _until_the_server_is_there(self) -> None:
        """Hold an answer, which would be dropped, for as long as the server may still take it."""
        with suppress(RPCError, TimeoutError, asyncio.CancelledError):
            async with asyncio.timeout(self._heartbeat_timeout):
                await patiently(activity.client().service_client.check_health)

    async def _open(self, order: Order, chapters: Sequence[str]) -> Opened:
        if order.version > messages.VERSION:
            raise TeamConfigError("the client has a later teamrunner; upgrade the workers first")
        await self._payloads.check_marker(order.run_id)
        output_type = self._output_type(order.output_schema)
        check_roster(self._request.team, self._bindings, {"output_type": output_type})
        request = replace(
            self._request,
            goal=order.goal,
            run_id=order.run_id,
            tasks=order.tasks,
            budget=order.budget,
            output_type=output_type,
            output_schema=order.output_schema,
            metadata=order.metadata,
        )
        stored = await anyio.to_thread.run_sync(state_of, chapters)
        async with Resources() as resources:
            opening = await open_run(request, stored, resources)
        return Opened(
            started=None if stored else opening.state.started,
            members=opening.infos,
            budget=opening.budget,
            notices=list(opening.notices),
            heartbeat_timeout=self._heartbeat_timeout,
        )

    async def _call(self, job: Job, chapters: Sequence[str]) -> list[ev.Event]:
        request, bindings, ask = self._request, self._bindings, job.ask
        seats = () if ask.member.id == ev.ENGINE else (ask.member,)
        started = ev.RunStarted("", "", job.config, seats, (), job.output_schema, {})
        started.run_id, started.verification = job.run_id, job.verification
        # A call about one task needs nothing of the run but its rules.
        rules = RunState(started, ())
        here = [binding.info for binding in bindings.values()]
        check_fits_stored(rules, here, verification_of(request), job.output_schema)
        state = await anyio.to_thread.run_sync(state_of, chapters) if chapters else None

        run = OpenRun(
            replace(request, run_id=job.run_id, output_type=self._output_type(job.output_schema)),
            state or rules,
            bindings,
            self._secrets,
            request.setup.workspace or workers_folder(bindings),
            activity_ledger(job.room) if job.room else None,
        )
        events: list[ev.Event] = []
        end: ev.Event = requests.interrupted(ask)

        # A reply is read here and not in the workflow, so a history holds what it meant, and a
        # later version that reads replies differently still replays it.
        async def perform() -> None:
            nonlocal end
            end = await Performer(run, lambda event, _: events.append(event)).perform(ask)

        # The group makes the cancellation one that respects shields. What was spent is reported.
        with suppress(asyncio.CancelledError):
            async with plain_task_group() as group:
                group.start_soon(perform)
        return [*events, end]

    def _output_type(self, schema: dict[str, Any] | None) -> type[BaseModel] | None:
        if schema is None:
            return None
        for known, model in self._output_types:
            if known == schema:
                return model
        raise TeamConfigError(
            f"the worker has no output type like {quote(str(schema.get('title', 'that')))}; "
            "pass the same model in output_types= to team_worker"
        )


@asynccontextmanager
async def _heartbeats() -> AsyncIterator[None]:
    async def beat() -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            activity.heartbeat()

    # Outside any task group, so that it goes on while a cancelled call winds up.
    beating = asyncio.create_task(beat())
    try:
        yield
    finally:
        beating.cancel()
