"""`teamrunner run`."""

import sys
from typing import Annotated, Literal

from typer import Argument, Option

from teamrunner.cli.status import Status
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import MAX_GOAL_CHARS, checked_text

_NO_MODEL = (
    "choose a model with --model or TEAMRUNNER_MODEL: anthropic/claude-sonnet-4-5 or "
    "openai/gpt-5.4-mini (with an API key), ollama/NAME, or local/small (a 3.4 GB download)"
)
_MAX_GOAL_BYTES = MAX_GOAL_CHARS * 4


def run(
    goal: Annotated[
        str, Argument(metavar="GOAL", help="What the team should achieve, or - to read stdin.")
    ],
    model: Annotated[
        str | None,
        Option(
            envvar="TEAMRUNNER_MODEL",
            metavar="PROVIDER/NAME",
            help="Such as anthropic/claude-sonnet-4-5, ollama/NAME or local/small.",
        ),
    ] = None,
    base_url: Annotated[
        str | None, Option(metavar="URL", help="The provider's endpoint, if not its usual one.")
    ] = None,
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
    allow: Annotated[
        list[str] | None,
        Option(metavar="RULE", help="Say yes beforehand, as in 'bash(pytest *)'. May be repeated."),
    ] = None,
    max_cost: Annotated[
        float | None, Option(metavar="DOLLARS", help="Stop before the cost could pass this.")
    ] = None,
    max_total_tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="Stop before the tokens could pass this.")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print the whole result as JSON, in place of the output.")
    ] = False,
) -> Status:
    """Take a goal to a reviewed result.

    The output goes to stdout, and progress to stderr. Exit status: 0 done, 1 not done,
    2 wrong set-up, 130 interrupted.
    """
    if not model:
        raise TeamConfigError(_NO_MODEL)

    from teamrunner.agents.agent import Agent
    from teamrunner.agents.options import checked_workspace
    from teamrunner.cli.approval import Approvals
    from teamrunner.cli.drive import drive
    from teamrunner.cli.screen import Screen
    from teamrunner.cli.team import roster_from, runner_for
    from teamrunner.core.budget import Budget
    from teamrunner.core.roster import TeamConfig

    screen = Screen()
    capped = max_total_tokens is not None or max_cost is not None
    budget = Budget(max_total_tokens, max_cost) if capped else None
    folder = checked_workspace(workspace)
    agent = Agent(model, base_url=base_url, approver=Approvals(allow or (), folder, screen))
    if allow and not folder:
        screen.warn("--allow does nothing without --workspace, which brings the tools")
    config = TeamConfig(max_rounds=max_rounds, schedule=schedule, synthesize=True)
    runner = runner_for(roster_from(agents or (), screen), agent, folder, config, workers, screen)
    text = checked_text("the goal", _read_goal() if goal == "-" else goal, MAX_GOAL_CHARS)
    return drive(lambda: runner.stream(text, budget=budget), screen, as_json=as_json)


def _read_goal() -> str:
    data = sys.stdin.buffer.read(_MAX_GOAL_BYTES + 1) if sys.stdin else b""
    if len(data) > _MAX_GOAL_BYTES:
        raise TeamConfigError(f"the goal is too long; shorten it to {MAX_GOAL_CHARS:,} characters")
    try:
        return data.decode("utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise TeamConfigError(
            f"the goal on stdin is not UTF-8 (byte {error.start:,}); save it as UTF-8 text"
        ) from None
