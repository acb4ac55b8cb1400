"""`teamrunner run`."""

import secrets
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from teamrunner.cli.commands import flags
from teamrunner.cli.status import Status
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import checked_id

_CLASHES = {
    ("team", "auto"): "--team and --auto each choose the team; keep one",
    ("team", "agents"): '--team chooses the team; list agent files under "agents" in the file',
    ("team", "workers"): '--team chooses the workers; set their "concurrency" in the file',
    ("auto", "agents"): "--auto and --agents each choose the team; keep one",
}
_NEEDS = {"trust": "team", "max_agents": "auto"}


def run(
    context: Context,
    goal: Annotated[
        str, Argument(metavar="GOAL", help="What the team should achieve, or - to read stdin.")
    ],
    model: flags.Model = None,
    base_url: flags.BaseUrl = None,
    workers: Annotated[
        int, Option(min=1, metavar="N", help="The most tasks that are worked on at once.")
    ] = 4,
    schedule: Annotated[
        Literal["rounds", "pipelined"],
        Option(help="Review when no worker is busy, or as soon as each result is in."),
    ] = "rounds",
    max_rounds: Annotated[
        int, Option(min=1, metavar="N", help="The most attempts that one task gets.")
    ] = 3,
    workspace: Annotated[
        str | None,
        Option(metavar="DIR", help="Let agents read, change and run things in this folder."),
    ] = None,
    worktrees: flags.Worktrees = False,
    check: flags.Check = None,
    final_check: flags.FinalCheck = None,
    agents: Annotated[
        list[str] | None,
        Option(metavar="DIR", help="Agent files to staff the team from. May be repeated."),
    ] = None,
    auto: Annotated[
        bool, Option("--auto", help="Have the model design a team for the goal first.")
    ] = False,
    max_agents: flags.MaxAgents = flags.MAX_AGENTS,
    team: Annotated[
        str | None, Option(metavar="FILE", help="Run the team in this file. Flags override it.")
    ] = None,
    trust: flags.Trust = False,
    allow: flags.Allow = None,
    max_cost: flags.MaxCost = None,
    max_total_tokens: flags.MaxTotalTokens = None,
    store: flags.Store = None,
    run_id: Annotated[
        str | None,
        Option(metavar="ID", help="Name the run. The same command again then goes on with it."),
    ] = None,
    as_json: flags.AsJson = False,
) -> Status:
    """Take a goal to a reviewed result.

    The output goes to stdout, and progress to stderr. Exit status: 0 done, 1 not done,
    2 wrong set-up, 130 interrupted.
    """
    typed = _typed(context)
    if not model and team is None:
        raise TeamConfigError(flags.NO_MODEL)

    from teamrunner.cli.journal import Entry, store_at
    from teamrunner.cli.launch import start
    from teamrunner.cli.recipe import Recipe
    from teamrunner.cli.screen import Screen

    text = flags.text_of("the goal", goal)
    recipe = Recipe.of(typed, None if "model" in typed else model)
    name = secrets.token_hex(6) if run_id is None else checked_id("--run-id", run_id)
    entry = Entry(store_at(store), name)
    with entry.explaining():
        return start(text, recipe, typed, entry, Screen())


def _typed(context: Context) -> dict[str, Any]:
    """Return the flags that were typed, as opposed to defaults, unless they do not go together."""
    typed = flags.typed_in(context)
    for pair, complaint in _CLASHES.items():
        if typed.keys() >= set(pair):
            raise TeamConfigError(complaint)
    for name, needed in _NEEDS.items():
        if name in typed and needed not in typed:
            raise TeamConfigError(f"--{name.replace('_', '-')} does nothing without --{needed}")
    return typed
