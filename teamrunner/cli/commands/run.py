"""`teamrunner run`."""

from dataclasses import asdict
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from teamrunner.cli.commands import flags
from teamrunner.cli.status import Status
from teamrunner.core.errors import TeamConfigError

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
    agents: Annotated[
        list[str] | None,
        Option(metavar="DIR", help="Agent files to staff the team from. May be repeated."),
    ] = None,
    auto: Annotated[
        bool, Option("--auto", help="Have the model design a team for the goal first.")
    ] = False,
    max_agents: flags.MaxAgents = 10,
    team: Annotated[
        str | None, Option(metavar="FILE", help="Run the team in this file. Flags override it.")
    ] = None,
    trust: Annotated[
        bool, Option("--trust", help="Let the team file name other servers and folders.")
    ] = False,
    allow: Annotated[
        list[str] | None,
        Option(metavar="RULE", help="Say yes beforehand, as in 'bash(pytest *)'. May be repeated."),
    ] = None,
    max_cost: flags.MaxCost = None,
    max_total_tokens: flags.MaxTotalTokens = None,
    as_json: Annotated[
        bool, Option("--json", help="Print the whole result as JSON, in place of the output.")
    ] = False,
) -> Status:
    """Take a goal to a reviewed result.

    The output goes to stdout, and progress to stderr. Exit status: 0 done, 1 not done,
    2 wrong set-up, 130 interrupted.
    """
    typed = _typed(context)
    if not model and team is None:
        raise TeamConfigError(flags.NO_MODEL)

    from teamrunner.agents.agent import Agent
    from teamrunner.agents.options import checked_workspace
    from teamrunner.cli.approval import Approvals
    from teamrunner.cli.drive import drive
    from teamrunner.cli.screen import Screen
    from teamrunner.cli.team import roster_from, runner_for
    from teamrunner.core.roster import TeamConfig

    screen = Screen()
    text = flags.text_of("the goal", goal)
    if team is not None:
        from teamrunner.cli.team_file import runner_from

        runner = runner_from(team, typed, model, screen)
        return drive(lambda: runner.stream(text), screen, as_json=as_json)

    budget, metadata = flags.budget_of(max_total_tokens, max_cost), None
    folder = checked_workspace(workspace)
    agent = Agent(model or "", base_url=base_url, approver=Approvals(allow or (), folder, screen))
    if allow and not folder:
        screen.warn("--allow does nothing without --workspace, which brings the tools")
    if auto:
        from teamrunner.cli.auto import described, design, left_of, roster_of
        from teamrunner.cli.summary import spending

        built = design(text, agent, folder, max_agents, budget, screen)
        screen.console.print("\n".join(described(built.plan)), soft_wrap=True)
        screen.say(f"designing took {spending(built.usage)}", "dim")
        roster, budget = roster_of(built), left_of(budget, built.usage)
        metadata = {"design_usage": asdict(built.usage)}
    else:
        roster = roster_from(agents or (), screen)
    config = TeamConfig(max_rounds=max_rounds, schedule=schedule, synthesize=True)
    runner = runner_for(roster, agent, folder, config, workers, screen)
    return drive(
        lambda: runner.stream(text, budget=budget, metadata=metadata), screen, as_json=as_json
    )


def _typed(context: Context) -> dict[str, Any]:
    """Return the flags that were typed, as opposed to defaults, unless they do not go together."""
    typed = {
        name: value
        for name, value in context.params.items()
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE"
    }
    for pair, complaint in _CLASHES.items():
        if typed.keys() >= set(pair):
            raise TeamConfigError(complaint)
    for name, needed in _NEEDS.items():
        if name in typed and needed not in typed:
            raise TeamConfigError(f"--{name.replace('_', '-')} does nothing without --{needed}")
    return typed
