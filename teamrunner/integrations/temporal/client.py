"""The client: starting, watching, answering and stopping runs from any process."""

import asyncio
import hashlib
import inspect
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from typing import Any, TypedDict, TypeVar, Unpack, cast
from weakref import WeakValueDictionary

from pydantic import BaseModel
from temporalio.client import (
    Client,
    WorkflowContinuedAsNewError,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowFailureError,
    WorkflowHandle,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.common import WorkflowIDReusePolicy
from temporalio.converter import WorkflowSerializationContext
from temporalio.exceptions import ApplicationError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from teamrunner.calls.questions import ask_later
from teamrunner.core.budget import Budget
from teamrunner.core.errors import (
    FatalError,
    InboxError,
    PlanError,
    RunBusyError,
    TeamConfigError,
    TeamRunnerError,
    describe,
    unknown,
)
from teamrunner.core.events import Event, parse_event
from teamrunner.core.inbox import (
    Message,
    answer_message,
    apply_unread,
    check_before_sending,
    guidance_message,
)
from teamrunner.core.limits import MAX_GOAL_CHARS, TRIES, check_count, checked_id, checked_text
from teamrunner.core.plans import PlanRules, read_plan, read_tasks
from teamrunner.core.questions import Question
from teamrunner.core.result import TeamRunResult, result_of
from teamrunner.core.start import another_goal, other_tasks
from teamrunner.core.state import RunState
from teamrunner.core.tasks import PlannedTask, Verdict
from teamrunner.core.team import TeamTaskBoard, handle_of
from teamrunner.core.text import quote
from teamrunner.integrations.temporal import format_1, messages
from teamrunner.integrations.temporal.messages import (
    BoardOutput,
    CallOptions,
    QuestionsOutput,
    RunInput,
    RunOutput,
    lines_of,
    state_of,
)
from teamrunner.integrations.temporal.payloads import (
    PayloadBlobs,
    PayloadStore,
    RunBlobs,
    with_blob_codec,
)
from teamrunner.runner.inputs import (
    GivenFiles,
    check_same_files,
    checked_files,
    put_files,
    read_files,
)
from teamrunner.runner.setup import (
    ApprovePlan,
    OnEvent,
    ReadyPlan,
    checked_budget,
    checked_metadata,
    schema_of,
)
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
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
# Longer than a run takes to notice that a worker is lost, by default.
_WORKER_SECONDS = 60
# It is sent with every call.
_MAX_CONTEXT_CHARS = 100_000
# An eleventh update in flight makes the server abort the other ten, so a crowd gets none through.
_UPDATES_AT_ONCE = 3
_SENDERS: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()
_UNSUPPORTED = {
    "account": "an account's budget is kept in a store, which a run on Temporal does not have; "
    "give the run a budget=",
    "workspace": "a run on Temporal works in its workers' workspace; "
    "serve each workspace on a task queue of its own",
    "on_event": "start does not wait for events; use run_until_done, or follow(run_id)",
}


# Not `ResumeOptions`, or type checkers would accept the keywords in `_UNSUPPORTED`.
class _Options(TypedDict, total=False):
    budget: Budget | None
    output_type: type[BaseModel] | None
    context: object
    metadata: Mapping[str, Any] | None
    approve_plan: ApprovePlan | None
    reopen: bool


class StartOptions(_Options, total=False):
    """The keywords of `start` and `run_until_done`, which mean what they do on `TeamRunner`."""

    tasks: ReadyPlan | None
    attachments: GivenFiles | None
    run_id: str | None


@dataclass(frozen=True, slots=True)
class _Execution:
    """The latest execution of a run's workflow.

    `stopped` is the run's stop reason, if the execution is open only to keep its inbox.
    """

    info: WorkflowExecutionDescription
    handle: WorkflowHandle[Any, Any]
    is_open: bool
    is_cancelling: bool
    stopped: str | None

    @property
    def is_running(self) -> bool:
        return self.is_open and not self.stopped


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

    async def run_until_done(
        self, goal: str, *, on_event: OnEvent | None = None, **options: Unpack[StartOptions]
    ) -> TeamRunResult:
        """`start` a run and wait for its `result`, raising what either does.

        `on_event` gets each of the run's events, from its first. If it raises, the run goes on.
        """
        _check_on_event(on_event)
        return await self._watch(await self.start(goal, **options), on_event)

    async def start(self, goal: str, **options: Unpack[StartOptions]) -> str:
        """Start a run, and return its id.

        A `run_id` that is under way or finished is left as it is, and one that stopped for
        `waiting`, `budget`, `timeout`, `cancelled` or `error` is resumed. Another goal or other
        `tasks` under the same id raise `TeamConfigError`, and a plan that no team could use
        raises `PlanError`. `context` must be JSON data of up to 100,000 characters, and
        `approve_plan` can only be `ask_later`.
        """
        _check_names(options, StartOptions.__optional_keys__)
        run = _run_input(checked_text("the goal", goal, MAX_GOAL_CHARS), options)
        given = checked_files(options.get("attachments"))
        # Each is a few bytes that Temporal keeps beside the run, whatever the goal's length.
        memo = {
            "goal": quote(run.goal),
            "digest": _digest(run.goal),
            "tasks": _digest(run.model_dump_json(include={"tasks"}, exclude_defaults=True)),
        }
        async with _worker_deadline(run.run_id):
            while True:
                latest = await self._latest(run.run_id)
                stored = await self._stored(latest) if latest else None
                if latest is None or (stored and not stored.pages):
                    if given:
                        files = await asyncio.to_thread(read_files, given)
                        run.attachments = await put_files(
                            files, RunBlobs(self._blobs, self._client)
                        )
                        memo["files"] = " ".join(f.blob for f in await put_files(files, None))
                    if await self._start_workflow(run, [], memo, latest):
                        return run.run_id
                    continue
                if (known := await latest.info.memo())["digest"] != memo["digest"]:
                    raise another_goal(run.run_id, known["goal"])
                if run.tasks is not None and known["tasks"] != memo["tasks"]:
                    raise other_tasks(run.run_id)
                keys = known.get("files", "").split()
                await asyncio.to_thread(check_same_files, run.run_id, given, keys)
                if stored is None or await self._resume(run, latest, stored, options):
                    return run.run_id

    async def resume(
        self,
        run_id: str,
        *,
        message: str | None = None,
        on_event: OnEvent | None = None,
        **options: Unpack[_Options],
    ) -> TeamRunResult:
        """Resume a run if it has stopped, and wait for its `result`.

        A `message` asks for more, of a finished run too. The run keeps its `budget`, `output_type`,
        `context` and `approve_plan`, unless they are given. If it is under way, a message or an
        option raises `RunBusyError`.
        """
        _check_names(options, _Options.__optional_keys__)
        _check_on_event(on_event)
        run_id = checked_id("run_id", run_id)
        run = _run_input("", {**options, "tasks": None, "attachments": None, "run_id": run_id})
        if message is not None:
            run.message = checked_text("the message", message, MAX_GOAL_CHARS)
        async with _worker_deadline(run_id):
            while stored := await self._stored(latest := await self._known(run_id)):
                if not stored.pages or await self._resume(run, latest, stored, options):
                    break
            else:
                changes = (options.get(name) for name in options.keys() - {"reopen", "metadata"})
                if run.message or any(value is not None for value in changes):
                    raise RunBusyError(
                        f"run {quote(run_id)} is running; tell it, or wait for its result first"
                    )
        return await self._watch(run_id, on_event)

    async def result(self, run_id: str) -> TeamRunResult:
        """Wait until the run has ended or needs an answer, and return all its work.

        With `stop_reason="waiting"`, to `answer` one of its `questions` resumes it.

        Raises:
            TeamConfigError: The set-up is wrong. No call was made.
            PlanError: There is no usable plan.
            FatalError: The lead met one before there was a plan.
        """
        latest = await self._known(run_id)
        while not (output := await self._stored(latest, wait=True)):
            latest = await retry_in_outage(lambda: self._known(run_id))
        if output.refusal:
            raise _error_of(output)
        result = result_of(state := await _state_in(output))
        if result.stop_reason == "error" and not state.planned:
            raise (FatalError if len(state.plan_failures) < TRIES else PlanError)(result.error)
        return result

    async def task_board(self, run_id: str) -> TeamTaskBoard:
        """Return a copy of the run's board as it is now. While it runs, a worker must answer."""
        board = TeamTaskBoard()
        while not (stored := await self._stored(latest := await self._known(run_id))):
            if tasks := await latest.handle.query(messages.BOARD_QUERY):
                handle_of(board).board.adopt(BoardOutput.model_validate_json(tasks).tasks)
                return board
            await asyncio.sleep(_FIRST_PAUSE)
        handle_of(board).board.adopt((await _state_in(stored)).board.tasks.values())
        return board

    def follow(self, run_id: str, after: int = 0) -> AsyncIterator[Event]:
        """Yield the events whose `seq` is above `after`: the earlier ones, then live ones.

        It ends once the run has ended or needs an answer. It may be abandoned at any point.
        """
        check_count("after", after, least=0)
        return self._follow(checked_id("run_id", run_id), after)

    async def questions(self, run_id: str) -> list[Question]:
        """Return a run's open questions, whether or not it is running."""
        while not (latest := await self._known(run_id)).is_cancelling:
            # Any other open workflow may have taken answers since it got its input.
            as_stored = latest.stopped == "waiting" or not latest.is_open
            if as_stored and (stored := await self._stored(latest)):
                return (await _state_with_unread(stored)).open_questions()
            _refuse_if_stranded(latest)
            if asked := await latest.handle.query(messages.QUESTIONS_QUERY):
                return QuestionsOutput.model_validate_json(asked).questions
            await asyncio.sleep(_FIRST_PAUSE)
        return []

    async def answer(self, run_id: str, question_id: str, value: str | Verdict) -> None:
        """Answer a question: an approval with a `Verdict`, and any other with text.

        A run that is `waiting` goes on by itself. Raises `InboxError` for an unknown question, a
        second answer or one of the wrong kind, and `TeamRunnerError` after a minute with no worker.
        """
        await self._send(run_id, answer_message(question_id, value))

    async def tell(self, run_id: str, text: str, task_id: str | None = None) -> None:
        """Give guidance to one task, or to all. Raises `InboxError` if nobody would read it."""
        await self._send(run_id, guidance_message(text, task_id))

    async def cancel(self, run_id: str) -> None:
        """Stop a run with `cancelled`, keeping its work. For one that has ended it does nothing."""
        if (latest := await self._known(run_id)).is_running or latest.stopped == "waiting":
            await self._client.get_workflow_handle(latest.info.id).cancel()

    def __repr__(self) -> str:
        return f"<TeamClient of {self._task_queue!r}>"

    async def _watch(self, run_id: str, on_event: OnEvent | None) -> TeamRunResult:
        if on_event:
            async for event in self.follow(run_id):
                if inspect.isawaitable(returned := on_event(event)):
                    await returned
        return await self.result(run_id)

    async def _follow(self, run_id: str, after: int) -> AsyncIterator[Event]:
        latest, seen, pause = await self._known(run_id), None, _FIRST_PAUSE
        while not (stored := await self._stored(latest)):
            # The server says whether anything has happened, so a quiet run costs workers nothing.
            if seen != (now := (latest.info.run_id, latest.info.history_length)):
                while page := await _events_after(latest, after):
                    for event in map(parse_event, lines_of([page.decode()])):
                        after, pause = event.seq, _FIRST_PAUSE
                        yield event
                seen = None if page is None else now
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
            latest = await retry_in_outage(lambda: self._known(run_id))
        lines = lines_of(stored.pages)
        for line in lines[messages.place_after(lines, after) :]:
            yield parse_event(line)

    async def _send(self, run_id: str, message: Message) -> None:
        async with _worker_deadline(run_id):
            while True:
                _refuse_if_stranded(latest := await self._known(run_id))
                if not latest.is_open and (stored := await self._stored(latest)):
                    state = await _state_with_unread(stored)
                    check_before_sending(state, message)
                    run = _run_input(state.started.goal, {"run_id": run_id})
                    run.options, run.unread, run.stopped = stored.options, stored.unread, True
                    memo = await _memo_after(latest, result_of(state).stop_reason)
                    run.output_schema = state.started.output_schema
                    await self._start_workflow(run, stored.pages, memo, latest)
                # What is sent after a cancel must not overtake it.
                elif latest.is_cancelling:
                    await asyncio.sleep(_FIRST_PAUSE)
                elif await _update(latest, messages.INBOX_UPDATE, message.to_json()):
                    return

    async def _resume(
        self, run: RunInput, latest: _Execution, stored: RunOutput, options: _Options
    ) -> bool:
        """Resume a stopped run, if that could change anything. Return False to be called again."""
        state = await _state_in(stored)
        goes_on = state.can_resume and (options.get("reopen", True) or not state.is_over)
        # A run that cannot go on is started only so that its result is no longer a refusal.
        if not (goes_on or run.message or (stored.refusal and not state.can_resume)):
            return True
        given = run.options.model_dump(exclude_defaults=True)
        kept = {
            "goal": state.started.goal,
            "output_schema": run.output_schema or state.started.output_schema,
            "options": stored.options.model_copy(update=given),
            "unread": stored.unread,
        }
        run = run.model_copy(update=kept)
        if latest.is_open:
            return await _update(latest, messages.RESUME_UPDATE, run.model_dump_json())
        memo = await _memo_after(latest, None)
        return await self._start_workflow(run, stored.pages, memo, latest)

    async def _start_workflow(
        self, run: RunInput, pages: list[str], memo: Mapping[str, Any], after: _Execution | None
    ) -> bool:
        """Start the workflow, unless another client has done so meanwhile."""
        await self._blobs.write_marker(run.run_id)
        if after and (await self._known(run.run_id)).info.run_id != after.info.run_id:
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

    async def _latest(self, run_id: str) -> _Execution | None:
        try:
            info = await self._client.get_workflow_handle(_workflow_id(run_id)).describe()
        except RPCError as error:
            if error.status is RPCStatusCode.NOT_FOUND:
                return None
            raise
        if info.task_queue != self._task_queue:
            raise TeamConfigError(
                f"the run {quote(run_id)} belongs to the task queue {quote(info.task_queue)}; "
                "run ids must differ across a namespace"
            )
        if info.workflow_type not in (messages.WORKFLOW, format_1.WORKFLOW):
            raise TeamConfigError(
                f"the run {quote(run_id)} is from a later teamrunner; upgrade this client"
            )
        handle = self._client.get_workflow_handle(info.id, run_id=info.run_id)
        is_open = info.status in _UNDER_WAY
        cancelling = is_open and info.raw_description.workflow_extended_info.cancel_requested
        stopped = await info.memo_value(messages.STOPPED_MEMO, None)
        return _Execution(
            info, handle, is_open, cancelling, stopped if is_open and not cancelling else None
        )

    async def _known(self, run_id: str) -> _Execution:
        if (latest := await self._latest(run_id)) is None:
            raise UnknownRunError(f"Temporal has no run {quote(run_id)}, or keeps it no longer")
        return latest

    async def _stored(self, latest: _Execution, *, wait: bool = False) -> RunOutput | None:
        """Read a run that is not running. With `wait`, first wait for this execution's end."""
        _refuse_if_stranded(latest)
        if latest.stopped:
            return await retry_in_outage(lambda: self._input_of(latest))
        if latest.is_open and not wait:
            return None
        try:
            text = await retry_in_outage(lambda: latest.handle.result(follow_runs=False))
        except WorkflowContinuedAsNewError:
            return None
        except WorkflowFailureError as error:
            raise TeamRunnerError(
                f"Temporal ended the workflow {quote(latest.info.id)} with no result "
                f"({describe(error.cause)}); reset it, or use a new run_id"
            ) from error
        if latest.info.workflow_type == format_1.WORKFLOW:
            return await asyncio.to_thread(format_1.upgrade_output, text)
        return RunOutput.model_validate_json(text)

    async def _input_of(self, latest: _Execution) -> RunOutput:
        first = await anext(latest.handle.fetch_history_events(page_size=1))
        context = WorkflowSerializationContext(self._client.namespace, latest.info.id)
        given = first.workflow_execution_started_event_attributes.input.payloads
        text, *pages = await self._client.data_converter.with_context(context).decode(given)
        run = RunInput.model_validate_json(text)
        return RunOutput(pages=pages, options=run.options, unread=run.unread)


async def _memo_after(latest: _Execution, stopped: str | None) -> dict[str, Any]:
    memo = await latest.info.memo()
    return {**memo, messages.STOPPED_MEMO: stopped, messages.HISTORY_MEMO: None}


def _error_of(output: RunOutput) -> TeamRunnerError:
    assert output.refusal is not None
    return (PlanError if output.refusal.of_the_plan else TeamConfigError)(output.refusal.message)


async def _state_in(output: RunOutput) -> RunState:
    if (state := await asyncio.to_thread(state_of, output.pages)) is None:
        raise _error_of(output)
    return state


async def _state_with_unread(output: RunOutput) -> RunState:
    apply_unread(state := await _state_in(output), output.unread)
    return state


@asynccontextmanager
async def _worker_deadline(run_id: str) -> AsyncIterator[None]:
    """Temporal's client would wait for ever for a worker to take an update."""
    try:
        async with asyncio.timeout(_WORKER_SECONDS):
            yield
    except TimeoutError:
        raise TeamRunnerError(
            f"no worker has taken this for the run {quote(run_id)} in {_WORKER_SECONDS} seconds, "
            "though one still may; see that one is serving its task queue"
        ) from None


async def _update(latest: _Execution, name: str, text: str) -> bool:
    """Send an update. If it is not taken, pause, and return False to have the run read again."""
    try:
        await execute_update(latest.handle, name, text)
    except NotNow:
        pass
    except RPCError as error:
        # The execution has closed meanwhile, or has ten updates in flight.
        if error.status not in (RPCStatusCode.NOT_FOUND, RPCStatusCode.RESOURCE_EXHAUSTED):
            raise
    else:
        return True
    await asyncio.sleep(_FIRST_PAUSE)
    return False


class NotNow(Exception):
    """The workflow cannot take an update yet."""


async def execute_update(run: WorkflowHandle[Any, Any], name: str, text: str) -> Any:
    """Return an update's result, or raise what its validator meant: `InboxError` or `NotNow`."""
    key = asyncio.get_running_loop(), run.id
    try:
        async with _SENDERS.setdefault(key, asyncio.Semaphore(_UPDATES_AT_ONCE)):
            return await run.execute_update(name, text)
    except WorkflowUpdateFailedError as error:
        cause = error.cause
        if isinstance(cause, ApplicationError) and cause.type == InboxError.__name__:
            raise InboxError(cause.message) from None
        if isinstance(cause, ApplicationError) and cause.type == messages.NOT_NOW:
            raise NotNow from None
        raise
    except WorkflowUpdateRPCTimeoutOrCancelledError as error:
        # Temporal's client turns a cancellation into this too.
        if isinstance(error.__cause__, asyncio.CancelledError):
            raise error.__cause__ from None
        raise RPCError(str(error), RPCStatusCode.DEADLINE_EXCEEDED, b"") from error


async def _events_after(latest: _Execution, seq: int) -> bytes | None:
    """Return a page of events, or `None` if no worker or no server is there to give it."""
    try:
        return cast(bytes, await latest.handle.query(messages.EVENTS_QUERY, seq))
    except RPCError as error:
        if error.status not in (*OUTAGE_CODES, RPCStatusCode.FAILED_PRECONDITION):
            raise
    return None


async def retry_in_outage(request: Callable[[], Awaitable[T]]) -> T:
    """Repeat the request while the server cannot be reached. Temporal's client does for 10 s."""
    while True:
        try:
            return await request()
        except RPCError as error:
            if error.status not in OUTAGE_CODES:
                raise
        await asyncio.sleep(_OUTAGE_PAUSE)


def _refuse_if_stranded(latest: _Execution) -> None:
    """Raise for a run that today's workers cannot continue, in place of waiting for ever."""
    if latest.is_open and latest.info.workflow_type == format_1.WORKFLOW:
        raise format_1.still_running(latest.info.id)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _workflow_id(run_id: str) -> str:
    return f"teamrunner/{checked_id('run_id', run_id)}"


def _check_names(options: Mapping[str, object], known: frozenset[str]) -> None:
    for name in options.keys() - known:
        if name not in _UNSUPPORTED:
            raise TypeError(unknown("option", name, sorted(known)))
        if options[name] is not None:
            raise TeamConfigError(f"{name}= cannot be used here: {_UNSUPPORTED[name]}")


def _check_on_event(on_event: object) -> None:
    if on_event is not None and not callable(on_event):
        raise TeamConfigError(f"on_event must be a function, not {type(on_event).__name__}")


def _run_input(goal: str, options: StartOptions) -> RunInput:
    run_id, approve_plan = options.get("run_id"), options.get("approve_plan")
    if approve_plan not in (None, ask_later):
        raise TeamConfigError(
            "a function cannot be sent to workers; give approve_plan to team_worker, or pass "
            "approve_plan=ask_later here and answer the question"
        )
    if not isinstance(reopen := options.get("reopen", True), bool):
        raise TeamConfigError(f"reopen must be True or False, not {reopen!r:.80}")
    return RunInput(
        version=messages.VERSION,
        run_id=secrets.token_hex(8) if run_id is None else checked_id("run_id", run_id),
        goal=goal,
        tasks=_tasks(options.get("tasks")),
        budget=checked_budget(options.get("budget")),
        output_schema=schema_of(options.get("output_type")),
        metadata=checked_metadata(options.get("metadata")),
        options=CallOptions(
            context=_context_json(options.get("context")),
            asks_about_plans=approve_plan is not None,
        ),
    )


def _context_json(context: object) -> str | None:
    if context is None:
        return None
    with suppress(TypeError, ValueError, RecursionError):
        # A tuple, or a key that is a number, would reach executors as something else.
        if json.loads(text := json.dumps(context, allow_nan=False)) == context:
            return checked_text("context", text, _MAX_CONTEXT_CHARS)
    raise TeamConfigError(
        "context is sent to workers, so it must be JSON data: lists, dicts with text as keys, "
        "text, numbers and booleans; give any other object to team_worker as its context"
    )


def _tasks(given: object) -> tuple[PlannedTask, ...] | None:
    """Read a ready plan. The worker, which knows the team, holds it to the team's rules."""
    if given is None:
        return None
    if isinstance(given, str):
        return read_plan(given, PlanRules(()))
    return read_tasks(given.get("tasks") if isinstance(given, Mapping) else given, PlanRules(()))
