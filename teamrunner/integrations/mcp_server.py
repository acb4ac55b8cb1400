"""A team as an MCP server with one tool, which takes a goal."""

import math
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any, Unpack

import anyio
from anyio.abc import TaskGroup

from teamrunner.calls.task_group import plain_task_group
from teamrunner.core import events as ev
from teamrunner.core.errors import TeamConfigError, TeamRunnerError, describe, listed, unknown
from teamrunner.core.limits import MAX_GOAL_CHARS, check_count, checked_text
from teamrunner.core.result import TeamRunResult
from teamrunner.core.text import fence
from teamrunner.extras import missing
from teamrunner.integrations.progress import Progress
from teamrunner.runner.inner import GOAL_DESCRIPTION, UNFINISHED, InnerTeam, TeamTool, answer_of
from teamrunner.runner.relay import stop_waiting
from teamrunner.runner.run import Run, TeamRun
from teamrunner.runner.runner import TeamRunner, setup_of
from teamrunner.runner.setup import ToolOptions, shares_a_folder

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
        "goal": {"type": "string", "description": GOAL_DESCRIPTION},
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
    inner = InnerTeam(setup_of(runner), {**options, "run_id": None})
    typed = options.get("output_type") is not None

    def start(goal: str) -> AbstractAsyncContextManager[TeamRun]:
        return Run(inner.request(goal, None), streamed=True, while_waiting=stop_waiting).started()

    return server_for(runner, start, label, max_runs, typed=typed)


def server_for(
    runner: TeamRunner,
    start: StartRun,
    label: TeamTool,
    max_runs: int | None,
    *,
    typed: bool = False,
) -> Server[Any]:
    """Make a server whose tool has the name and docstring of `label`. `start` opens each run."""
    if max_runs is None:
        max_runs = 1 if shares_a_folder(setup_of(runner)) else _USUAL_MAX_RUNS
    check_count("max_runs", max_runs)
    tool = _TeamTool(start, label, max_runs, typed)
    return Server(
        "teamrunner",
        version=version("teamrunner"),
        lifespan=_lifespan,
        on_list_tools=tool.list_tools,
        on_call_tool=tool.call_tool,
    )


@asynccontextmanager
async def _lifespan(server: object) -> AsyncIterator[TaskGroup]:
    """Runs belong to the server, since one may outlast the call that began it."""
    async with plain_task_group() as group:
        yield group
        group.cancel_scope.cancel()


class _TeamTool:
    """The server's one tool, and its runs by ticket."""

    def __init__(self, start: StartRun, label: TeamTool, max_runs: int, typed: bool) -> None:
        self._start = start
        self._tool = types.Tool(
            name=label.__name__, description=label.__doc__, input_schema=_ARGUMENTS
        )
        self._max_runs = max_runs
        self._typed = typed
        self._slots = anyio.Semaphore(max_runs)
        self._runs: dict[str, _ServedRun] = {}

    async def list_tools(self, context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[self._tool])

    async def call_tool(
        self, context: ServerRequestContext[TaskGroup], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name != self._tool.name:
            raise MCPError(types.INVALID_PARAMS, unknown("tool", params.name, [self._tool.name]))
        try:
            ticket = self._ticket_for(params.arguments or {}, context.lifespan_context)
        except TeamRunnerError as error:
            return _refusal(error)
        run = self._runs[ticket]
        try:
            await run.wait(context.session)
        except anyio.get_cancelled_exc_class():
            self._runs.pop(ticket, None)
            raise
        if not run.ended.is_set():
            return _still_working(ticket, run.progress.line)
        self._runs.pop(ticket, None)
        if isinstance(run.outcome, TeamRunResult):
            return _answer(run.outcome, self._typed)
        if isinstance(run.outcome, TeamRunnerError):
            return _refusal(run.outcome)
        raise run.outcome

    def _ticket_for(self, arguments: Mapping[str, Any], group: TaskGroup) -> str:
        """Return the caller's ticket, or start a run on its goal and return a new one."""
        if others := sorted(arguments.keys() - {"goal", "ticket"}):
            raise TeamConfigError(f'this tool takes only "goal"; leave out {listed(others)}')
        if ticket := arguments.get("ticket"):
            if not isinstance(ticket, str) or ticket not in self._runs:
                raise TeamConfigError('no run has this ticket; to start one, give only a "goal"')
            return ticket
        if "goal" not in arguments:
            raise TeamConfigError('this tool needs a "goal": what the team should achieve')
        goal = checked_text("the goal", arguments["goal"], MAX_GOAL_CHARS)
        ended = [each for each, run in self._runs.items() if run.ended.is_set()]
        if len(self._runs) - len(ended) >= self._max_runs + _MAX_WAITING:
            raise TeamRunnerError(f"{_MAX_WAITING} calls are waiting already; call again later")
        for each in ended[:-_MAX_KEPT_ANSWERS]:
            del self._runs[each]
        # Whoever has it gets the run's output, so it is not the run's id, which logs show.
        self._runs[ticket := secrets.token_hex(12)] = run = _ServedRun()
        group.start_soon(run.run, self._slots, partial(self._start, goal))
        return ticket


class _ServedRun:
    """A run, which may outlast the call that began it. Later calls wait for it by its ticket."""

    def __init__(self) -> None:
        self.progress = _Progress()
        self.ended = anyio.Event()
        self.outcome: TeamRunResult | Exception = TeamRunnerError("it was stopped before it began")
        self._scope = anyio.CancelScope()

    async def run(
        self, slots: anyio.Semaphore, start: Callable[[], AbstractAsyncContextManager[TeamRun]]
    ) -> None:
        run = None
        try:
            with self._scope:
                if not slots.value:
                    self.progress.news = "waiting for another run to end"
                async with slots:
                    self.progress.news = "starting"
                    async with start() as run:
                        async for event in run:
                            await self.progress.update(event)
            if run is not None:
                self.outcome = run.result
        except Exception as error:
            self.outcome = error
        finally:
            self.ended.set()

    async def wait(self, session: ServerSession) -> None:
        """Return when the run ends, or before the client times out. Cancelling stops the run."""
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


class _Progress(Progress):
    """A run's progress notifications: done tasks, out of all and one more for the run's end."""

    def __init__(self) -> None:
        super().__init__()
        # The session of the call that is waiting for the run, if there is one.
        self.session: ServerSession | None = None
        self._sent: Counter[int] = Counter()
        self._sending = anyio.Lock()

    async def update(self, event: ev.Event) -> None:
        if self.apply(event):
            await self.send()

    async def send(self) -> None:
        async with self._sending:
            # The protocol wants a higher number each time, so it creeps towards the next whole one.
            sent, total = self._sent[self.done], len(self.tasks)
            self._sent[self.done] += 1
            if self.session:
                await self.session.report_progress(
                    self.done + sent / (sent + 100), total + 1 if total else None, self.line
                )
