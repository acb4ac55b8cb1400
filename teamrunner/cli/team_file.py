"""The team in a file, with the flags that were typed laid over it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import typer

from teamrunner.autoteam.files.document import checked_path
from teamrunner.autoteam.files.load import OpenedTeam
from teamrunner.cli.approval import Approvals
from teamrunner.cli.commands.flags import budget_of
from teamrunner.cli.screen import Screen
from teamrunner.cli.status import Status
from teamrunner.cli.streams import complain
from teamrunner.core.errors import TeamConfigError
from teamrunner.runner.runner import TeamRunner


def runner_from(
    path: str, typed: Mapping[str, Any], usual_model: str | None, screen: Screen
) -> TeamRunner:
    """`typed` holds the flags by their parameters' names. A file's model beats `usual_model`."""
    with _in_the_files_words(path):
        team = OpenedTeam.read(path, trust="trust" in typed, config={"synthesize": True})
        rules = {name: typed[name] for name in ("max_rounds", "schedule") if name in typed}
        team.keys.config = replace(team.keys.config, **rules)
        budget = budget_of(typed.get("max_total_tokens"), typed.get("max_cost"), team.keys.budget)
        folder = team.workspace(typed.get("workspace"))
        allow: Sequence[str] = typed.get("allow", ())
        model = typed.get("model", None if team.keys.model else usual_model)
        agent = team.agent(model, typed.get("base_url"), approver=Approvals(allow, folder, screen))
        runner = team.runner(agent, folder, budget=budget)
    if folder and "workspace" not in typed:
        screen.say(f"agents work in {folder}", "dim")
    return runner


@contextmanager
def _in_the_files_words(path: str) -> Iterator[None]:
    """Keep an error about a key such as base_url from being reworded as one about a flag."""
    file = str(checked_path(path))
    try:
        yield
    except TeamConfigError as error:
        if not str(error).startswith(f"{file}: "):
            raise
        complain(str(error).replace("pass trust=True", "add --trust"))
        raise typer.Exit(Status.WRONG_SETUP) from None
