"""`teamrunner serve`."""

from typing import Annotated

from typer import Context, Option

from teamrunner.cli.commands import flags
from teamrunner.cli.status import Status
from teamrunner.core.errors import TeamConfigError


def serve(
    context: Context,
    http: Annotated[bool, Option("--http", help="Serve over HTTP, in place of stdio.")] = False,
    host: Annotated[
        str,
        Option(metavar="ADDRESS", help="Where to listen. Any other needs TEAMRUNNER_MCP_TOKEN."),
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, metavar="N", help="0 takes a free one.")] = 8765,
    tool_name: Annotated[
        str | None, Option(metavar="NAME", help="What callers know the team as.")
    ] = None,
    description: Annotated[
        str | None, Option(metavar="TEXT", help="Tells a caller's model when to use the team.")
    ] = None,
    max_runs: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="The most runs at once: 4, or 1 if they would share a folder. Other calls wait.",
        ),
    ] = None,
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
    team: flags.Team = None,
    trust: flags.Trust = False,
    allow: flags.Allow = None,
    deny: flags.Deny = None,
    max_cost: flags.MaxCost = None,
    max_total_tokens: flags.MaxTotalTokens = None,
    store: flags.Store = None,
) -> Status:
    """Offer a team as an MCP server, with one tool that takes a goal.

    The team's flags are those of `run`, and a limit holds for each run. Nobody is asked for
    permission, so give --allow for what needs it.
    """
    typed = flags.typed_for_team(context)

    from teamrunner.cli.serving.address import Address, take_token

    token = take_token()
    address = Address.checked(host, port, token) if http else None
    try:
        from teamrunner.integrations.mcp_server import server_for
    except ImportError as error:
        raise TeamConfigError(str(error)) from None

    from teamrunner.cli.journal import store_at
    from teamrunner.cli.recipe import Recipe
    from teamrunner.cli.screen import Screen
    from teamrunner.cli.serving.runs import ServedRuns
    from teamrunner.cli.serving.transports import serve_until_stopped

    screen = Screen()
    # A terminal is the client's, if there is one at all, so no question may be asked in it.
    screen.is_terminal = False
    recipe = Recipe.of(typed, None if "model" in typed else model)
    runs = ServedRuns(recipe, typed, store_at(store), screen)
    if tool_name is None and team is None:
        tool_name = "ask_team"
    label = runs.runner.as_tool(tool_name, description)
    server = server_for(runs.runner, runs.start, label, max_runs)
    serve_until_stopped(server, runs.ready, label.__name__, address, screen)
    return Status.DONE
