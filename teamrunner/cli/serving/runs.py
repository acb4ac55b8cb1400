"""The runs that callers ask for: each is what `teamrunner run` would make of its goal."""

import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from teamrunner.agents.session import AgentSession
from teamrunner.calls.executor import Resources
from teamrunner.cli.auto import try_isolation
from teamrunner.cli.journal import explaining_store
from teamrunner.cli.launch import ReadyTeam, Typed
from teamrunner.cli.recipe import Recipe
from teamrunner.cli.screen import Screen
from teamrunner.cli.summary import spending
from teamrunner.cli.wording import in_flags, one_line
from teamrunner.core.errors import TeamRunnerError
from teamrunner.core.events import Event, Notice
from teamrunner.runner.bindings import open_binding
from teamrunner.runner.opening import workers_folder
from teamrunner.runner.run import TeamRun
from teamrunner.store.sqlite import SQLiteStore

_MAX_GOAL_SHOWN = 100


class ServedRuns:
    def __init__(self, recipe: Recipe, typed: Typed, store: SQLiteStore, screen: Screen) -> None:
        self._store, self._screen = store, screen
        self._team = ReadyTeam.of(recipe, typed, store, screen)
        self.runner = self._team.runner

    @asynccontextmanager
    async def ready(self) -> AsyncIterator[None]:
        """Find the operator's mistakes before a caller does, and keep the models open."""
        runner, budget = self.runner, self._team.budget
        with explaining_store():
            await self._store.runs()
        caps_cost = budget is not None and budget.max_cost_usd is not None
        async with AsyncExitStack() as held:
            async with Resources() as trial:
                opened = {}
                for id_, binding in runner._bindings.items():
                    if isinstance(binding, AgentSession):
                        await binding._clients.hold()
                        held.push_async_callback(binding._clients.release)
                    member = runner.team.members[id_]
                    opened[id_] = await open_binding(member, binding, trial, caps_cost=caps_cost)
            setup = runner._setup
            workspace = setup.workspace or workers_folder(opened)
            if not setup.in_place:
                await try_isolation(setup.isolation, workspace)
            await setup.checker.probe((), workspace)
            yield

    @asynccontextmanager
    async def start(self, goal: str) -> AsyncIterator[TeamRun]:
        run_id, run, screen = secrets.token_hex(6), None, self._screen

        def warn(event: Event) -> None:
            if isinstance(event, Notice):
                screen.warn(f"run {run_id}: {event.message}")

        screen.say(f"run {run_id}: {one_line(goal, _MAX_GOAL_SHOWN)}")
        try:
            async with self._team.stream(goal, run_id, warn) as run:
                yield run
        except TeamRunnerError as error:
            if run is None:
                screen.say(f"run {run_id} could not start: {in_flags(str(error))}", "red")
            raise
        finally:
            if run and (result := run._result):
                why = f" ({in_flags(result.error)})" if result.error else ""
                ending = f"{result.stop_reason}{why}; {spending(result.usage)}"
                screen.say(f"run {run_id} ended: {ending}", "" if result.success else "red")
