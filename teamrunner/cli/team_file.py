"""The team in a file, with the flags that were typed laid over it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import typer

from teamrunner.autoteam.files.load import OpenedTeam
from teamrunner.autoteam.files.reach import Reach
from teamrunner.autoteam.files.team_format import Worktrees
from teamrunner.checks import CommandCheck
from teamrunner.cli.approval import Approvals
from teamrunner.cli.journal import kept_from, warn_of_other_journal
from teamrunner.cli.recipe import CONFIG_DEFAULTS, Recipe
from teamrunner.cli.screen import Screen
from teamrunner.cli.status import Status
from teamrunner.cli.streams import complain
from teamrunner.cli.team import denying, with_flags
from teamrunner.core.errors import TeamConfigError
from teamrunner.runner.request import RunnerOptions
from teamrunner.runner.runner import TeamRunner
from teamrunner.store.sqlite import SQLiteStore
from teamrunner.workspace.git import PrivateCopies
from teamrunner.workspace.saving import file_path


def runner_from(recipe: Recipe, store: SQLiteStore, screen: Screen) -> tuple[TeamRunner, str]:
    """Return the runner, and a digest of what the file says."""
    path = recipe.team or ""
    with in_the_files_words(path):
        team = OpenedTeam.read(path, trust=recipe.trust, config=CONFIG_DEFAULTS[recipe.version])
        keys = team.keys
        if recipe.team_digest not in (None, team.digest):
            # An agent may have changed it, and the user trusted only what it said before.
            screen.warn(f"{team.path} has changed since the run began")
            team = replace(team, reach=Reach(team.path, trust=False))
        keys.config = with_flags(keys.config, recipe)
        if recipe.worktrees:
            keys.worktrees, keys.in_place = keys.worktrees or Worktrees(), False
        if recipe.in_place:
            keys.protect += keys.worktrees.protect if keys.worktrees else []
            keys.worktrees, keys.in_place = None, True
        PrivateCopies(recipe.folder, protect=recipe.protect)  # A slip here is not the file's.
        keys.protect += recipe.protect
        here = recipe.folder if recipe.worktrees and keys.workspace is None else None
        folder = team.workspace(recipe.workspace or here)
        own = team.own_workspaces()
        warn_of_other_journal([folder, *own] if keys.in_place else own, store, screen)
        agent = team.agent(
            recipe.model or (None if keys.model else recipe.usual_model),
            recipe.base_url,
            permissions=denying([*recipe.deny, *kept_from([folder, *own], store)]),
            approver=Approvals(recipe.allow, folder, screen),
        )
        for warning in dict.fromkeys(team.reach.warnings):
            screen.warn(f"{warning}; if it needs it, add --trust")
        options: RunnerOptions = {"store": store}
        if recipe.check:
            options["checks"] = [CommandCheck(line) for line in recipe.check]
        if recipe.final_check:
            options["final_checks"] = [CommandCheck(line) for line in recipe.final_check]
        runner = team.runner(agent, folder, **options)
    if folder and not recipe.workspace:
        where = "worktrees of " if keys.worktrees else "" if keys.in_place else "copies of "
        screen.say(f"agents work in {where}{folder}", "dim")
    return runner, team.digest


@contextmanager
def in_the_files_words(path: str) -> Iterator[None]:
    """Keep an error about a key such as base_url from being reworded as one about a flag."""
    file = str(file_path("a team", path))
    try:
        yield
    except TeamConfigError as error:
        if not str(error).startswith(f"{file}: "):
            raise
        complain(str(error).replace("pass trust=True", "add --trust"))
        raise typer.Exit(Status.WRONG_SETUP) from None
