"""`teamrunner plan`."""

from typing import Annotated

from typer import Argument, Context, Option

from teamrunner.cli.commands import flags
from teamrunner.cli.status import Status
from teamrunner.cli.streams import write_output
from teamrunner.core.errors import TeamConfigError


def plan(
    context: Context,
    task: Annotated[
        str, Argument(metavar="TASK", help="What the team is for, or - to read stdin.")
    ],
    model: flags.Model = None,
    base_url: flags.BaseUrl = None,
    workspace: Annotated[
        str | None,
        Option(metavar="DIR", help="Offer agents the file and shell tools, for this folder."),
    ] = None,
    worktrees: flags.Worktrees = False,
    in_place: flags.InPlace = False,
    protect: flags.Protect = None,
    check: flags.Check = None,
    final_check: flags.FinalCheck = None,
    max_agents: flags.MaxAgents = flags.MAX_AGENTS,
    max_cost: flags.MaxCost = None,
    max_total_tokens: flags.MaxTotalTokens = None,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="Save a team file, for `run --team`."),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
) -> Status:
    """Have a model design a team for a task, and show it. Nothing is run."""
    flags.typed_for_team(context)
    assert model
    verification = {
        "worktrees": worktrees,
        "in_place": in_place,
        "protect": protect,
        "checks": check,
        "final_checks": final_check,
    }
    if output is None and any(verification.values()):
        raise TeamConfigError("checks and where tasks work only go into a team file; add -o FILE")

    from teamrunner.agents.agent import Agent
    from teamrunner.agents.options import checked_workspace
    from teamrunner.checks import CommandCheck
    from teamrunner.cli import auto
    from teamrunner.cli.drive import wait_for
    from teamrunner.cli.screen import Screen
    from teamrunner.cli.summary import spending
    from teamrunner.workspace.git import PrivateCopies

    screen = Screen()
    agent = Agent(model, base_url=base_url)
    folder = checked_workspace("." if worktrees and workspace is None else workspace)
    # What cannot be read is refused before the plan is paid for.
    for line in (*(check or ()), *(final_check or ())):
        CommandCheck(line)
    if folder and protect:
        PrivateCopies(folder, protect=protect)
    file = None if output is None else auto.free_file(output, force=force)
    budget = flags.budget_of(max_total_tokens, max_cost)
    text = flags.text_of("the task", task)
    built = wait_for(lambda: auto.design(text, agent, folder, max_agents, budget, screen))
    write_output("\n".join(auto.described(built.plan)))
    if file:
        auto.save(file, built.plan, model, base_url, folder, verification, screen)
    screen.say(spending(built.usage), "dim")
    return Status.DONE
