"""The arguments that several commands take."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Context, Option

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import MAX_GOAL_CHARS, checked_text

if TYPE_CHECKING:
    from teamrunner.core.budget import Budget

EXAMPLE_MODEL = "anthropic/claude-sonnet-5-5"
NO_MODEL = (
    f"choose a model with --model or TEAMRUNNER_MODEL: {EXAMPLE_MODEL} or "
    "openai/gpt-5.4-mini (with an API key), ollama/NAME, or local/small (a 3.4 GB download)"
)
MAX_AGENTS = 10
_MAX_GOAL_BYTES = MAX_GOAL_CHARS * 4
_CLASHES = {
    ("team", "auto"): "--team and --auto each choose the team; keep one",
    ("team", "agents"): '--team chooses the team; list agent files under "agents" in the file',
    ("team", "workers"): '--team chooses the workers; set their "concurrency" in the file',
    ("auto", "agents"): "--auto and --agents each choose the team; keep one",
    ("in_place", "worktrees"): "--in-place and --worktrees each choose where tasks work; keep one",
    ("in_place", "protect"): "--protect needs copies, to see each task's change; drop --in-place",
}
_NEEDS = {"trust": "team", "max_agents": "auto", "host": "http", "port": "http"}

Model = Annotated[
    str | None,
    Option(
        envvar="TEAMRUNNER_MODEL",
        metavar="PROVIDER/NAME",
        help=f"Such as {EXAMPLE_MODEL}, ollama/NAME or local/small.",
    ),
]
BaseUrl = Annotated[
    str | None, Option(metavar="URL", help="The provider's endpoint, if not its usual one.")
]
Workers = Annotated[
    int, Option(min=1, metavar="N", help="The most tasks that are worked on at once.")
]
Schedule = Annotated[
    Literal["rounds", "pipelined"],
    Option(help="Review when no worker is busy, or as soon as each result is in."),
]
MaxRounds = Annotated[int, Option(min=1, metavar="N", help="The most attempts that one task gets.")]
MaxReplans = Annotated[
    int, Option(min=0, metavar="N", help="How often the lead may plan again after a failure.")
]
Synthesize = Annotated[
    bool, Option("--synthesize", help="Have the lead write one text from all the results.")
]
Workspace = Annotated[
    str | None, Option(metavar="DIR", help="Let agents read, change and run things in this folder.")
]
Agents = Annotated[
    list[str] | None,
    Option(metavar="DIR", help="Agent files to staff the team from. May be repeated."),
]
Auto = Annotated[bool, Option("--auto", help="Have the model design a team for the goal first.")]
Team = Annotated[
    str | None, Option(metavar="FILE", help="Run the team in this file. Flags override it.")
]
MaxAgents = Annotated[
    int, Option(min=1, metavar="N", help="The most agents in a team that a model designs.")
]
MaxCost = Annotated[
    float | None, Option(metavar="DOLLARS", help="Stop before the cost could pass this.")
]
MaxTotalTokens = Annotated[
    int | None, Option(min=1, metavar="N", help="Stop before the tokens could pass this.")
]
Allow = Annotated[
    list[str] | None,
    Option(metavar="RULE", help="Say yes beforehand, as in 'bash(pytest *)'. May be repeated."),
]
Deny = Annotated[
    list[str] | None,
    Option(metavar="RULE", help="Refuse these calls, as in 'read(data/**)'. May be repeated."),
]
Trust = Annotated[
    bool, Option("--trust", help="Let the team file run commands, and name servers and folders.")
]
Check = Annotated[
    list[str] | None,
    Option(metavar="COMMAND", help="What each task must pass before its review. May be repeated."),
]
FinalCheck = Annotated[
    list[str] | None,
    Option(metavar="COMMAND", help="What the whole goal must pass. May be repeated."),
]
Worktrees = Annotated[
    bool,
    Option(
        "--worktrees",
        help="Give each task a git worktree of --workspace, or else of the current folder, "
        "and land done work on a new branch.",
    ),
]
InPlace = Annotated[
    bool,
    Option(
        "--in-place",
        help="Let tasks edit the workspace itself, with no copies. Rejected edits then stay.",
    ),
]
Protect = Annotated[
    list[str] | None,
    Option(
        metavar="GLOB",
        help="Paths that no task may change, as in 'tests/**'. May be repeated.",
    ),
]
Store = Annotated[
    str | None, Option(metavar="FILE", help="The journal, if not the one in your data folder.")
]
RunId = Annotated[str, Argument(metavar="RUN_ID", help="As `teamrunner runs` lists it.")]
AsJson = Annotated[
    bool, Option("--json", help="Print the whole result as JSON, in place of the output.")
]


def typed_in(context: Context) -> dict[str, Any]:
    """Return the arguments that were typed, as opposed to defaults, by their parameters' names."""
    return {
        name: value
        for name, value in context.params.items()
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE"
    }


def typed_for_team(context: Context) -> dict[str, Any]:
    """Return what `typed_in` does, unless the flags clash or leave the team without a model."""
    typed = typed_in(context)
    for pair, complaint in _CLASHES.items():
        if typed.keys() >= set(pair):
            raise TeamConfigError(complaint)
    for name, needed in _NEEDS.items():
        if name in typed and needed not in typed:
            raise TeamConfigError(f"--{name.replace('_', '-')} does nothing without --{needed}")
    # A team file may name the folder itself.
    for name in typed.keys() & {"in_place", "protect"}:
        if not typed.keys() & {"workspace", "worktrees", "team"}:
            raise TeamConfigError(f"--{name.replace('_', '-')} does nothing without --workspace")
    if not context.params["model"] and "team" not in typed:
        raise TeamConfigError(NO_MODEL)
    return typed


def budget_of(
    tokens: int | None, cost: float | None, base: "Budget | None" = None
) -> "Budget | None":
    """Put the limits that were given in place of those of `base`."""
    from teamrunner.core.budget import Budget

    limits = {"max_total_tokens": tokens, "max_cost_usd": cost}
    given: dict[str, Any] = {name: limit for name, limit in limits.items() if limit is not None}
    return replace(base or Budget(), **given) if given else base


def text_of(what: str, argument: str) -> str:
    """Return a goal or a task, from stdin if the argument is a dash."""
    return checked_text(what, _read_stdin(what) if argument == "-" else argument, MAX_GOAL_CHARS)


def _read_stdin(what: str) -> str:
    data = sys.stdin.buffer.read(_MAX_GOAL_BYTES + 1) if sys.stdin else b""
    if len(data) > _MAX_GOAL_BYTES:
        raise TeamConfigError(f"{what} is too long; shorten it to {MAX_GOAL_CHARS:,} characters")
    try:
        return data.decode("utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise TeamConfigError(
            f"{what} on stdin is not UTF-8 (byte {error.start:,}); save it as UTF-8 text"
        ) from None
