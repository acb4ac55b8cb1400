"""A team as an MCP server with one tool, which takes a goal."""

import math
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any, Unpack

import anyio
from anyio.abc import TaskGroup

from teamrunner.calls.executor import BuiltinExecutor
from teamrunner.calls.task_group import plain_task_group
from teamrunner.core import events as ev
from teamrunner.core.errors import TeamConfigError, TeamRunnerError, describe, listed, unknown
from teamrunner.core.limits import MAX_GOAL_CHARS, check_count, checked_text
from teamrunner.core.result import TeamRunResult
from teamrunner.core.text import fence
from teamrunner.extras import missing
from teamrunner.runner.answer import UNFINISHED, answer_of
from teamrunner.runner.inner import InnerTeam
from teamrunner.runner.request import ToolOptions
from teamrunner.runner.run import TeamRun
from teamrunner.runner.runner import TeamRunner
from teamrunner.runner.team_tool import _GOAL, TeamTool

try:
    from mcp import MCPError, types
    from mcp.server import Server, ServerRequestContext
    from mcp.server.session import ServerSession
except ImportError as error:
    raise missing("mcp", error) from error

__all__ = ["team_server"]

StartRun = Callable[[str], AbstractAsyncContextManager[TeamRun]]

# Clients give up on a call that is silent for about a minute, as one model call can be.
_HEARTBEAT_SECONDS = 10
# Many give up after a minute even so, and their cancellation would stop the run.
ANSWER_SECONDS = 50
# Those that wait while they hear of progress, by the name they give. The first is the Python SDK.
_PATIENT_CLIENTS = ("mcp", "claude-code")
# How long a run goes on with no call that waits for it.
ABANDONED_SECONDS = 600
_MAX_KEPT_ANSWERS = 100
_USUAL_MAX_RUNS = 4
_MAX_WAITING = 100
_ARGUMENTS = {
    "type": "object",
    "properties": {
        "goal": {"type": "string", "description": _GOAL},
        "ticket": {
            "type": "string",
            "description": "Only if an answer gave you one, in place of a goal: waits for its run",
        },
    },
    "additionalProperties": False,
}


def team_server(
    runner: TeamRunner,
    name: str | None = None,
    description: str | None = None,
    *,
    max_runs: int | None = None,
    **options: Unpack[ToolOptions],
) -> Server[Any]:
    """Make a server of the MCP SDK whose one tool runs the team on a caller's goal.

    `max_runs` is the most runs at once: 4 unless given, or 1 if they would share a folder. The
    other arguments, and what a wrong one raises, are those of `TeamRunner.as_tool`.
    """
    if not isinstance(runner, TeamRunner):
        raise TeamConfigError(f"runner must be a TeamRunner, not {type(runner).__name__}")
    label = runner.as_tool(name, description, **options)
    inner = InnerTeam(runner, {**options, "run_id": None})
    typed = options.get("output_type") is not None

    def start(goal: str) -> AbstractAsyncContextManager[TeamRun]:
        return TeamRun(inner._request(goal, None), streamed=True)._open()

    return server_for(runner, start, label, max_runs, typed=typed)


def server_for(
    runner: TeamRunner,
    start: StartRun,
    label: TeamTool,
    max_runs: int | None,
    *,
    typed: bool = False,
) -> Server[Any]:
    """Make a server whose one tool is called as `label` is, and has `start` open each run."""
    if max_runs is None:
        max_runs = 1 if _shares_a_folder(runner) else _USUAL_MAX_RUNS
    check_count("max_runs", max_runs)
    name = label.__name__
    tool = types.Tool(name=name, description=label.__doc__, input_schema=_ARGUMENTS)
    turns = anyio.Semaphore(max_runs)
    jobs: dict[str, _Job] = {}

    @asynccontextmanager
    async def lifespan(server: object) -> AsyncIterator[TaskGroup]:
        """Runs belong to the server, since one may outlast the call that began it."""
        async with plain_task_group() as group:
            yield group
            group.cancel_scope.cancel()

    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[tool])

    async def call_tool(
        context: ServerRequestContext[TaskGroup], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name != name:
            raise MCPError(types.INVALID_PARAMS, unknown("tool", params.name, [name]))
        try:
            ticket = ticket_for(params.arguments or {}, context.lifespan_context)
        except TeamRunnerError as error:
            return _refusal(error)
        job = jobs[ticket]
        try:
            await job.wait(context.session)
        except anyio.get_cancelled_exc_class():
            jobs.pop(ticket, None)
            raise
        if not job.ended.is_set():
            return _still_working(ticket, job.progress.line)
        jobs.pop(ticket, None)
        if isinstance(job.outcome, TeamRunResult):
            return _answer(job.outcome, typed)
        if isinstance(job.outcome, TeamRunnerError):
            return _refusal(job.outcome)
        raise job.outcome

    def ticket_for(arguments: Mapping[str, Any], runs: TaskGroup) -> str:
        if others := sorted(arguments.keys() - {"goal", "ticket"}):
            raise TeamConfigError(f'this tool takes only "goal"; leave out {listed(others)}')
        if ticket := arguments.get("ticket"):
            if not isinstance(ticket, str) or ticket not in jobs:
                raise TeamConfigError('no run has this ticket; to start one, give only a "goal"')
            return ticket
        if "goal" not in arguments:
            raise TeamConfigError('this tool needs a "goal": what the team should achieve')
        goal = checked_text("the goal", arguments["goal"], MAX_GOAL_CHARS)
        ended = [each for each, job in jobs.items() if job.ended.is_set()]
        if len(jobs) - len(ended) >= max_runs + _MAX_WAITING:
            raise TeamRunnerError(f"{_MAX_WAITING} calls are waiting already; call again later")
        for each in ended[:-_MAX_KEPT_ANSWERS]:
            del jobs[each]
        # Whoever has it gets the run's output, so it is not the run's id, which logs show.
        jobs[ticket := secrets.token_hex(12)] = job = _Job()
        runs.start_soon(job.run, turns, partial(start, goal))
        return ticket

    return Server(
        "teamrunner",
        version=version("teamrunner"),
        lifespan=lifespan,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


class _Job:
    """One run, and the calls that wait for it, one after another."""

    def __init__(self) -> None:
        self.progress = _Progress()
        self.ended = anyio.Event()
        self.outcome: TeamRunResult | Exception = TeamRunnerError("it was stopped before it began")
        self._scope = anyio.CancelScope()

    async def run(
        self, turns: anyio.Semaphore, start: Callable[[], AbstractAsyncContextManager[TeamRun]]
    ) -> None:
        run = None
        try:
            with self._scope:
                async with turns:
                    self.progress.news = "starting"
                    async with start() as run:
                        async for event in run:
                            await self.progress.tell(event)
            if run is not None:
                self.outcome = run.result
        except Exception as error:
            self.outcome = error
        finally:
            self.ended.set()

    async def wait(self, session: ServerSession) -> None:
        """Return when the run ends or the client's patience may. Cancellation stops the run."""
        client = session.client_params and session.client_params.client_info.name
        self._scope.deadline, self.progress.session = math.inf, session
        try:
            with anyio.move_on_after(math.inf if client in _PATIENT_CLIENTS else ANSWER_SECONDS):
                while not self.ended.is_set():
                    with anyio.move_on_after(_HEARTBEAT_SECONDS) as beat:
                        await self.ended.wait()
                    if beat.cancelled_caught:
                        await self.progress.send()
        except anyio.get_cancelled_exc_class():
            self._scope.cancel()
            with anyio.CancelScope(shield=True):
                await self.ended.wait()
            raise
        finally:
            self.progress.session = None
            self._scope.deadline = anyio.current_time() + ABANDONED_SECONDS


def _shares_a_folder(runner: TeamRunner) -> bool:
    folders = {
        each.workspace for each in runner._bindings.values() if isinstance(each, BuiltinExecutor)
    }
    # The runner's own folder is where command-line agents and users' executors work.
    folders = {runner._setup.isolated_folder or runner._setup.workspace, *folders} - {None}
    # Only one folder is copied: a member with another edits that in place.
    return len(folders) > (0 if runner._setup.in_place else 1)


def _refusal(error: TeamRunnerError) -> types.CallToolResult:
    text = f"{UNFINISHED} (error): no work began.\n\n{fence('error', describe(error))}"
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


def _still_working(ticket: str, progress: str) -> types.CallToolResult:
    text = (
        f"The team is still working ({progress}), so this is not its answer. To wait for that, "
        f'call this tool again with only {{"ticket": "{ticket}"}}. The goal would start a new run.'
    )
    # An error, so that no program takes it for the output.
    return types.CallToolResult(
        content=[types.TextContent(text=text)],
        is_error=True,
        _meta={"teamrunner/run": {"ticket": ticket}},
    )


def _answer(result: TeamRunResult, typed: bool) -> types.CallToolResult:
    return types.CallToolResult(
        content=[types.TextContent(text=answer_of(result, typed=typed))],
        is_error=not result.success,
        _meta={"teamrunner/run": {"run_id": result.run_id, "stop_reason": result.stop_reason}},
    )


class _Progress:
    """Counts done tasks, out of all the tasks and one more for the run's ending."""

    def __init__(self) -> None:
        self.news = "waiting for another run to end"
        # That of the call which waits for the run now, if any does.
        self.session: ServerSession | None = None
        self._tasks: set[str] = set()
        self._done = 0
        self._notes_since_done = 0
        self._lands = False
        self._sending = anyio.Lock()

    @property
    def line(self) -> str:
        total = len(self._tasks)
        return f"{self._done} of {total} done: {self.news}" if total else self.news

    async def tell(self, event: ev.Event) -> None:
        if news := self._apply(event):
            self.news = news
            await self.send()

    def _apply(self, event: ev.Event) -> str | None:
        match event:
            case ev.RunStarted():
                self._lands = event.verification.isolated
                self._tasks.update(task.id for task in event.tasks if task.status != "done")
                return f"run {event.run_id} started"
            case ev.LeadAsked():
                return "planning" if event.purpose == "plan" else "writing the output"
            case ev.Planned():
                self._tasks.update(task.id for task in event.tasks)
                self._tasks.difference_update(id_ for task in event.tasks for id_ in task.replaces)
                return "planned"
            case ev.TaskPosted():
                self._tasks.add(event.task_id)
            case ev.TaskStarted():
                return f"{event.task_id} started by {event.member_id} (attempt {event.attempt})"
            case ev.TaskSubmitted():
                return f"{event.task_id} is in review"
            case ev.TaskFailed():
                return f"{event.task_id} failed"
            case ev.TaskRejected():
                return f"{event.task_id} was rejected"
            case ev.TaskApproved() if self._lands:
                return f"{event.task_id} was approved"
            case ev.TaskApproved() | ev.TaskLanded():
                self._done, self._notes_since_done = self._done + 1, 0
                return f"{event.task_id} is done"
            case ev.FinalChecksStarted():
                return "running the final checks"
        return None

    async def send(self) -> None:
        async with self._sending:
            # The protocol wants a higher number each time, so it creeps towards the next whole one.
            notes, total = self._notes_since_done, len(self._tasks)
            self._notes_since_done += 1
            if self.session:
                await self.session.report_progress(
                    self._done + notes / (notes + 100), total + 1 if total else None, self.line
                )
