"""A team as an MCP server with one tool, which takes a goal."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from importlib.metadata import version
from typing import Any, Unpack

import anyio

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
_USUAL_MAX_RUNS = 4
_MAX_WAITING = 100
_ARGUMENTS = {
    "type": "object",
    "properties": {"goal": {"type": "string", "description": _GOAL}},
    "required": ["goal"],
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

    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[tool])

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name != name:
            raise MCPError(types.INVALID_PARAMS, unknown("tool", params.name, [name]))
        try:
            goal = _goal_in(params.arguments or {})
            return _answer(await run_in_turn(goal, _Progress(context.session)), typed)
        except TeamRunnerError as error:
            text = f"{UNFINISHED} (error): no work began.\n\n{fence('error', describe(error))}"
            return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)

    async def run_in_turn(goal: str, progress: _Progress) -> TeamRunResult:
        async with plain_task_group() as group:
            group.start_soon(progress.keep_alive)
            if turns.statistics().tasks_waiting >= _MAX_WAITING:
                raise TeamRunnerError(f"{_MAX_WAITING} calls are waiting already; call again later")
            async with turns:
                progress.news = "starting"
                async with start(goal) as run:
                    async for event in run:
                        await progress.tell(event)
            group.cancel_scope.cancel()
        return run.result

    return Server(
        "teamrunner",
        version=version("teamrunner"),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


def _shares_a_folder(runner: TeamRunner) -> bool:
    folders = (
        each.workspace for each in runner._bindings.values() if isinstance(each, BuiltinExecutor)
    )
    # The runner's own folder is where command-line agents and users' executors work.
    return runner._setup.in_place and any((runner._setup.workspace, *folders))


def _goal_in(arguments: Mapping[str, Any]) -> str:
    if others := sorted(arguments.keys() - {"goal"}):
        raise TeamConfigError(f'this tool takes only "goal"; leave out {listed(others)}')
    if "goal" not in arguments:
        raise TeamConfigError('this tool needs a "goal": what the team should achieve')
    return checked_text("the goal", arguments["goal"], MAX_GOAL_CHARS)


def _answer(result: TeamRunResult, typed: bool) -> types.CallToolResult:
    return types.CallToolResult(
        content=[types.TextContent(text=answer_of(result, typed=typed))],
        is_error=not result.success,
        _meta={"teamrunner/run": {"run_id": result.run_id, "stop_reason": result.stop_reason}},
    )


class _Progress:
    """Counts done tasks, out of all the tasks and one more for the run's ending."""

    def __init__(self, session: ServerSession) -> None:
        self.news = "waiting for another run to end"
        self._session = session
        self._tasks: set[str] = set()
        self._done = 0
        self._notes_since_done = 0
        self._lands = False
        self._sending = anyio.Lock()

    async def keep_alive(self) -> None:
        while True:
            await anyio.sleep(_HEARTBEAT_SECONDS)
            await self._send()

    async def tell(self, event: ev.Event) -> None:
        if news := self._apply(event):
            self.news = news
            await self._send()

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

    async def _send(self) -> None:
        async with self._sending:
            # The protocol wants a higher number each time, so it creeps towards the next whole one.
            notes, total = self._notes_since_done, len(self._tasks)
            self._notes_since_done += 1
            await self._session.report_progress(
                self._done + notes / (notes + 100),
                total + 1 if total else None,
                f"{self._done} of {total} done: {self.news}" if total else self.news,
            )
