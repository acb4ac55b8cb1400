"""`teamrunner run`."""

import secrets
from typing import Annotated

from typer import Argument, Context, Option

from teamrunner.cli.commands import flags
from teamrunner.cli.status import Status
from teamrunner.core.limits import checked_id


def run(
    context: Context,
    goal: Annotated[
        str, Argument(metavar="GOAL", help="What the team should achieve, or - to read stdin.")
    ],
    model: flags.Model = None,
    base_url: flags.BaseUrl = None,
    workers: flags.Workers = 4,
    schedule: flags.Schedule = "pipelined",
    max_rounds: flags.MaxRounds = 3,
    max_replans: flags.MaxReplans = 1,
    synthesize: flags.Synthesize = False,
    workspace: flags.Workspace = None,
    worktrees: flags.Worktrees = False,
    in_place: flags.InPlace = False,
    protect: flags.Protect = None,
    check: flags.Check = None,
    final_check: flags.FinalCheck = None,
    agents: flags.Agents = None,
    auto: flags.Auto = False,
    max_agents: flags.MaxAgents = flags.MAX_AGENTS,
    team: flags.Team = None,
    trust: flags.Trust = False,
    allow: flags.Allow = None,
    deny: flags.Deny = None,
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
    typed = flags.typed_for_team(context)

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
