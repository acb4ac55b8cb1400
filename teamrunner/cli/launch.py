"""Starting a run from flags, or going on with a stored one."""

import os
from collections.abc import Iterator, Mapping
from contextlib import chdir, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from teamrunner.cli.commands.flags import MAX_AGENTS, budget_of
from teamrunner.cli.drive import Stream, drive
from teamrunner.cli.ending import Ending, design_usage
from teamrunner.cli.journal import Entry
from teamrunner.cli.recipe import CHANGEABLE, Recipe, flag, may_hold_a_key
from teamrunner.cli.screen import Screen
from teamrunner.cli.status import Status
from teamrunner.cli.team import FlagTeam
from teamrunner.core.budget import Budget
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.result import result_of
from teamrunner.core.state import RunState
from teamrunner.core.text import quote
from teamrunner.core.usage import NO_USAGE, Usage
from teamrunner.runner.request import OnEvent
from teamrunner.runner.runner import TeamRunner
from teamrunner.store.protocol import UnknownRunError
from teamrunner.store.sqlite import SQLiteStore
from teamrunner.workspace.git import GitWorktrees

# The flags that were typed, by their parameters' names.
Typed = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class ReadyTeam:
    """A team for new runs, each of which `teamrunner resume` can go on with."""

    runner: TeamRunner
    budget: Budget | None
    metadata: dict[str, Any]

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        typed: Typed,
        store: SQLiteStore,
        screen: Screen,
        spent: Usage = NO_USAGE,
    ) -> "ReadyTeam":
        """`spent` is what --auto paid for the recipe's roster."""
        runner, recipe = _runner(recipe, store, screen)
        design = {"design_usage": asdict(spent)} if recipe.auto else {}
        budget = _budget(typed, runner._setup.budget, spent)
        return cls(runner, budget, design | recipe.as_metadata())

    def stream(self, goal: str, run_id: str, on_event: OnEvent | None = None) -> Stream:
        return self.runner.stream(
            goal, run_id=run_id, budget=self.budget, metadata=self.metadata, on_event=on_event
        )


def start(goal: str, recipe: Recipe, typed: Typed, entry: Entry, screen: Screen) -> Status:
    """Start the run or, if the same command has started it before, go on with it."""
    stored = None
    with suppress(UnknownRunError):
        stored = entry.state() if "run_id" in typed else None
    if stored:
        other = ["goal"] if goal != stored.started.goal else []
        other += recipe.differences(Recipe.stored(entry.run_id, stored.started.metadata))
        if other:
            raise TeamConfigError(
                f"the run {quote(entry.run_id)} began with another {' and '.join(other)}; "
                f"choose a new --run-id, or go on as it began with: {entry.command('resume')}"
            )
        return go_on(stored, typed, entry, screen)

    spent = NO_USAGE
    if recipe.auto:
        from teamrunner.cli.auto import design_for_run

        most = typed.get("max_agents", MAX_AGENTS)
        recipe, spent = design_for_run(goal, recipe, most, _budget(typed, None), entry, screen)
    ready = ReadyTeam.of(recipe, typed, entry.store, screen, spent)
    return drive(
        lambda: ready.stream(goal, entry.run_id), Ending(entry, screen, as_json="as_json" in typed)
    )


def go_on(stored: RunState, typed: Typed, entry: Entry, screen: Screen) -> Status:
    """Go on with a stored run, or print the result of one that has come to its end."""
    started = stored.started
    recipe = Recipe.stored(entry.run_id, started.metadata)
    ending = Ending(entry, screen, as_json="as_json" in typed)
    if not stored.can_go_on:
        screen.say(f"run {entry.run_id} has ended already", "dim")
        return ending.tell(result_of(stored), stored)

    changed = recipe.changed(typed)
    ending = replace(ending, changes=tuple(_as_flags(changed, recipe, typed)))
    # Checks with no workspace run in the current folder, and a team file's reach starts there.
    needs_folder = recipe.team or recipe.check or recipe.final_check or recipe.worktrees
    if needs_folder and not recipe.workspace and not os.path.isdir(recipe.folder):
        raise TeamConfigError(f"the run began in {recipe.folder}, which is gone; put it back")
    with chdir(recipe.folder if os.path.isdir(recipe.folder) else os.curdir):
        runner, _ = _runner(changed, entry.store, screen)
        # No flag sets these two, so a team file is the place to raise them.
        filed = runner._setup.budget or Budget()
        base = stored.budget and replace(
            stored.budget, max_calls=filed.max_calls, max_seconds=filed.max_seconds
        )
        budget = _budget(typed, base, design_usage(started.metadata))
        return drive(
            lambda: runner.stream(started.goal, run_id=entry.run_id, budget=budget), ending
        )


def _runner(recipe: Recipe, store: SQLiteStore, screen: Screen) -> tuple[TeamRunner, Recipe]:
    """Make the team, and note in the recipe what only that could tell."""
    if recipe.team is None:
        runner = FlagTeam(recipe, store, screen).runner()
    else:
        from teamrunner.cli.team_file import runner_from

        runner, digest = runner_from(recipe, store, screen)
        recipe = replace(recipe, team_digest=digest)
    isolation = runner._setup.isolation
    repository = str(isolation.repo) if isinstance(isolation, GitWorktrees) else None
    return runner, replace(recipe, repository=repository)


def _budget(typed: Typed, base: Budget | None, spent: Usage = NO_USAGE) -> Budget | None:
    """Lay the typed limits over `base`, less what the design `spent`: they hold for both."""
    tokens, cost = typed.get("max_total_tokens"), typed.get("max_cost")
    budget_of(tokens, cost)  # A wrong limit is refused as it was typed.
    tokens, cost = tokens and tokens - spent.total_tokens, cost and cost - (spent.cost_usd or 0)
    if any(left is not None and left <= 0 for left in (tokens, cost)):
        if base:
            raise TeamConfigError("designing the team spent more than that budget; raise it")
        # Too little for any call, so the run stops at once, but with its roster stored.
        tokens, cost = _at_least(tokens, 1), _at_least(cost, 1e-9)
    return budget_of(tokens, cost, base)


def _at_least(limit: Any, least: float) -> Any:
    return None if limit is None else max(limit, least)


def _as_flags(changed: Recipe, stored: Recipe, typed: Typed) -> Iterator[str]:
    """Yield the changes, which the journal does not keep, as they are to be typed again."""
    for name in CHANGEABLE:
        value = getattr(changed, name)
        if name == "trust":
            yield from ["--trust"] if name in typed else []
        elif name in typed and value != getattr(stored, name):
            if name == "base_url" and may_hold_a_key(value):
                value = "URL"
            for each in value if isinstance(value, list) else [value]:
                yield from (flag(name), each)
