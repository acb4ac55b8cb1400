"""The client: starting, watching and stopping runs from any process."""

import asyncio
import hashlib
import secrets
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from os import PathLike
from typing import Any, TypedDict, TypeVar, Unpack

from pydantic import BaseModel
from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowFailureError,
)
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from teamrunner.core.budget import Budget
from teamrunner.core.errors import (
    FatalError,
    PlanError,
    TeamConfigError,
    TeamRunnerError,
    describe,
    unknown,
)
from teamrunner.core.limits import MAX_GOAL_CHARS, TRIES, checked_id, checked_text
from teamrunner.core.plans import PlanRules, read_plan, read_tasks
from teamrunner.core.result import TeamRunResult, result_of
from teamrunner.core.start import another_goal, other_tasks
from teamrunner.core.state import RunState
from teamrunner.core.tasks import PlannedTask
from teamrunner.core.team import TeamTaskBoard, handle_of
from teamrunner.core.text import quote
from teamrunner.integrations.temporal import format_1, messages
from teamrunner.integrations.temporal.messages import BoardOutput, RunInput, RunOutput, state_of
from teamrunner.integrations.temporal.payloads import PayloadBlobs, PayloadStore, with_blob_codec
from teamrunner.runner.setup import ReadyPlan, checked_budget, checked_metadata, schema_of
from teamrunner.store.protocol import UnknownRunError

T = TypeVar("T")

# A connection that breaks in the middle of a request gives one of the last three.
OUTAGE_CODES = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.DEADLINE_EXCEEDED,
)
_OUTAGE_PAUSE = 0.5
_UNDER_WAY = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)
_OPENING_PAUSE = 0.1


class StartOptions(TypedDict, total=False):
    """The keywords of `start` and `run_until_done`, which mean what they do on `TeamRunner`."""

    tasks: ReadyPlan | None
    run_id: str | None
    budget: Budget | None
    output_type: type[BaseModel] | None
    metadata: Mapping[str, Any] | None


class TeamClient:
    """The runs of the team that is served on a task queue. `payloads` must be its workers' store.

    A run does not depend on its client: to cancel a call here only stops the waiting. Methods that
    take a run's id raise `UnknownRunError` if Temporal has no such run, and all raise Temporal's
    `RPCError` if they are called while the server cannot be reached.
    """

    def __init__(
        self, client: Client, task_queue: str, *, payloads: PayloadStore | str | PathLike[str]
    ) -> None:
        self._blobs = PayloadBlobs(payloads)
        self._client = with_blob_codec(client, self._blobs)
        self._task_queue = checked_id("task_queue", task_queue)

    async def run_until_done(self, goal: str, **options: Unpack[StartOptions]) -> TeamRunResult:
        """`start` a run and wait for its `result`, raising what either does."""
        return await self.result(await self.start(goal, **options))

    async def start(self, goal: str, **options: Unpack[StartOptions]) -> str:
        """Start a run, and return its id.

        A `run_id` that is under way or finished is left as it is, and one that stopped for
        `budget`, `timeout`, `cancelled` or `error` is resumed. Another goal or other `tasks` under
        the same id raise `TeamConfigError`, and a plan that no team could use raises `PlanError`.
        """
        run = _run_input(goal, options)
        # Each is a few bytes that Temporal keeps beside the run, whatever the goal's length.
        memo = {
            "goal": quote(run.goal),
            "digest": _digest(run.goal),
            "tasks": _digest(run.model_dump_json(include={"tasks"}, exclude_defaults=True)),
        }
        while True:
            latest, pages = await self._latest(run.run_id), []
            _refuse_if_stranded(latest)
            if latest and latest.status not in _UNDER_WAY:
                pages = (await self._output(run.run_id, latest)).pages
            if latest and (pages or latest.status in _UNDER_WAY):
                if (known := await latest.memo())["digest"] != memo["digest"]:
                    raise another_goal(run.run_id, known["goal"])
                if run.tasks is not None and known["tasks"] != memo["tasks"]:
                    raise other_tasks(run.run_id)
                memo = dict(known)
                state = await asyncio.to_thread(state_of, pages)
                if state is None or not state.can_resume:
                    return run.run_id
            if await self._start_workflow(run, pages, memo, latest):
                return run.run_id

    async def result(self, run_id: str) -> TeamRunResult:
        """Wait for the run's end, and return all its work.

        Raises:
            TeamConfigError: The set-up is wrong. No call was made.
            PlanError: There is no usable plan.
            FatalError: The lead met one before there was a plan.
        """
        state = await self._final_state(run_id)
        result = result_of(state)
        if result.stop_reason == "error" and not state.planned:
            raise (FatalError if len(state.plan_failures) < TRIES else PlanError)(result.error)
        return result

    async def task_board(self, run_id: str) -> TeamTaskBoard:
        """Return a copy of the run's board as it is now. While it runs, a worker must answer."""
        board, run = TeamTaskBoard(), self._client.get_workflow_handle(_workflow_id(run_id))
        while (latest := await self._known(run_id)).status in _UNDER_WAY:
            _refuse_if_stranded(latest)
            if tasks := await run.query(messages.BOARD_QUERY):
                handle_of(board).board.adopt(BoardOutput.model_validate_json(tasks).tasks)
                return board
            await asyncio.sleep(_OPENING_PAUSE)
        handle_of(board).board.adopt((await self._final_state(run_id)).board.tasks.values())
        return board

    async def cancel(self, run_id: str) -> None:
        """Ask the run to stop, if it has not. Its `result` then holds the work so far."""
        if (await self._known(run_id)).status in _UNDER_WAY:
            await self._client.get_workflow_handle(_workflow_id(run_id)).cancel()

    def __repr__(self) -> str:
        return f"<TeamClient of {self._task_queue!r}>"

    async def _start_workflow(
        self,
        run: RunInput,
        pages: list[str],
        memo: dict[str, str],
        after: WorkflowExecutionDescription | None,
    ) -> bool:
        """Start the workflow, unless another client has done so meanwhile."""
        await self._blobs.write_marker(run.run_id)
        if after and (await self._known(run.run_id)).run_id != after.run_id:
            return False
        reuse = WorkflowIDReusePolicy
        with suppress(WorkflowAlreadyStartedError):
            await self._client.start_workflow(
                messages.WORKFLOW,
                args=[run.model_dump_json(), *pages],
                id=_workflow_id(run.run_id),
                task_queue=self._task_queue,
                id_reuse_policy=reuse.ALLOW_DUPLICATE if after else reuse.REJECT_DUPLICATE,
                memo=memo,
            )
            return True
        return False

    async def _latest(self, run_id: str) -> WorkflowExecutionDescription | None:
        try:
            latest = await self._client.get_workflow_handle(_workflow_id(run_id)).describe()
        except RPCError as error:
            if error.status is RPCStatusCode.NOT_FOUND:
                return None
            raise
        if latest.task_queue != self._task_queue:
            raise TeamConfigError(
                f"the run {quote(run_id)} belongs to the task queue {quote(latest.task_queue)}; "
                "run ids must differ across a namespace"
            )
        if latest.workflow_type not in (messages.WORKFLOW, format_1.WORKFLOW):
            raise TeamConfigError(
                f"the run {quote(run_id)} is from a later teamrunner; upgrade this client"
            )
        return latest

    async def _known(self, run_id: str) -> WorkflowExecutionDescription:
        if (latest := await self._latest(run_id)) is None:
            raise UnknownRunError(f"Temporal has no run {quote(run_id)}, or keeps it no longer")
        return latest

    async def _output(self, run_id: str, latest: WorkflowExecutionDescription) -> RunOutput:
        run = self._client.get_workflow_handle(latest.id, run_id=latest.run_id)
        try:
            text = await retry_in_outage(run.result)
        except WorkflowFailureError as error:
            raise TeamRunnerError(
                f"Temporal ended the run {quote(run_id)} with no result "
                f"({describe(error.cause)}); reset its workflow, or use a new run_id"
            ) from error
        if latest.workflow_type == format_1.WORKFLOW:
            return await asyncio.to_thread(format_1.upgrade_output, text)
        return RunOutput.model_validate_json(text)

    async def _final_state(self, run_id: str) -> RunState:
        _refuse_if_stranded(latest := await self._known(run_id))
        output = await self._output(run_id, latest)
        if refusal := output.refusal:
            raise (PlanError if refusal.of_the_plan else TeamConfigError)(refusal.message)
        state = await asyncio.to_thread(state_of, output.pages)
        assert state is not None
        return state


async def retry_in_outage(request: Callable[[], Awaitable[T]]) -> T:
    """Repeat the request while the server cannot be reached. Temporal's client does for 10 s."""
    while True:
        try:
            return await request()
        except RPCError as error:
            if error.status not in OUTAGE_CODES:
                raise
        await asyncio.sleep(_OUTAGE_PAUSE)


def _refuse_if_stranded(latest: WorkflowExecutionDescription | None) -> None:
    """Raise for a run that today's workers cannot continue, in place of waiting for ever."""
    if latest and latest.status in _UNDER_WAY and latest.workflow_type == format_1.WORKFLOW:
        raise format_1.still_running(latest.id)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _workflow_id(run_id: str) -> str:
    return f"teamrunner/{checked_id('run_id', run_id)}"


def _run_input(goal: str, options: StartOptions) -> RunInput:
    for name in options.keys() - StartOptions.__optional_keys__:
        raise TypeError(unknown("option", name, sorted(StartOptions.__optional_keys__)))
    run_id = options.get("run_id")
    return RunInput(
        version=messages.VERSION,
        run_id=secrets.token_hex(8) if run_id is None else checked_id("run_id", run_id),
        goal=checked_text("the goal", goal, MAX_GOAL_CHARS),
        tasks=_tasks(options.get("tasks")),
        budget=checked_budget(options.get("budget")),
        output_schema=schema_of(options.get("output_type")),
        metadata=checked_metadata(options.get("metadata")),
    )


def _tasks(given: object) -> tuple[PlannedTask, ...] | None:
    """Read a ready plan. The worker, which knows the team, holds it to the team's rules."""
    if given is None:
        return None
    if isinstance(given, str):
        return read_plan(given, PlanRules(()))
    return read_tasks(given.get("tasks") if isinstance(given, Mapping) else given, PlanRules(()))
