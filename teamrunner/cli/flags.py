"""The flags that describe a team, declared once for every command that takes them."""

# ruff: noqa: RUF009 (`_repeated` returns a `field`)

import sys
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from typer import Context, Option

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import MAX_GOAL_CHARS, checked_text

if TYPE_CHECKING:
    from teamrunner.core.budget import Budget

Command = TypeVar("Command", bound=Callable[..., object])
# The flags that the user typed, as opposed to defaults, by their parameters' names.
Typed = Mapping[str, Any]

EXAMPLE_MODEL = "anthropic/claude-sonnet-5-5"
NO_MODEL = (
    f"choose a model with --model or TEAMRUNNER_MODEL: {EXAMPLE_MODEL} or "
    "openai/gpt-5.4-mini (with an API key), ollama/NAME, or local/medium (a 6.2 GB download); "
    "or use an agent that you have, as in --worker claude"
)
DEFAULT_MAX_AGENTS = 10
STORE_VARIABLE = "TEAMRUNNER_STORE"
RUNS_SHOWN = 50
TEMPORAL_ADDRESS = "localhost:7233"
_MAX_GOAL_BYTES = MAX_GOAL_CHARS * 4
PROGRAM_FLAGS = ("lead", "reviewer", "worker")
_CLASHES = {
    ("team", "auto"): "--team and --auto each choose the team; keep one",
    ("team", "agents"): '--team chooses the team; list agent files under "agents" in the file',
    ("team", "workers"): '--team chooses the workers; set their "concurrency" in the file',
    **{
        (team, role): f"--{team} and --{role} each choose the team; keep one"
        for team in ("team", "auto")
        for role in PROGRAM_FLAGS
    },
    ("in_place", "base"): "--base starts a branch, which needs worktrees; drop --in-place",
    ("auto", "agents"): "--auto and --agents each choose the team; keep one",
    ("in_place", "worktrees"): "--in-place and --worktrees each choose where tasks work; keep one",
    ("in_place", "candidates"): "--candidates needs a copy for each; drop --in-place",
    ("in_place", "protect"): "--protect needs copies, to see each task's change; drop --in-place",
}
_NEEDS = {"trust": "team", "max_agents": "auto", "host": "http", "port": "http"}


def _flag(default: Any, metavar: str | None, help: str, *, shown: Any = None, **more: Any) -> Any:
    """`shown` is the default that --help gives, for a flag that is stored as None until typed."""
    option = {"metavar": metavar, "help": help, **more}
    return field(default=default, metadata={"option": option, "shown": shown or default})


def _switch(help: str) -> Any:
    return _flag(False, None, help)


def _repeated(metavar: str, help: str) -> Any:
    option = {"metavar": metavar, "help": f"{help} May be repeated."}
    return field(default_factory=list, metadata={"option": option, "shown": None})


@dataclass(frozen=True, slots=True, kw_only=True)
class TeamFlags:
    """Each field is a flag of `run`. A run stores them under these names, for `resume`."""

    model: str | None = _flag(
        None,
        "PROVIDER/NAME",
        f"Such as {EXAMPLE_MODEL}, ollama/NAME or local/medium.",
        envvar="TEAMRUNNER_MODEL",
    )
    base_url: str | None = _flag(None, "URL", "The provider's endpoint, if not its usual one.")
    wire_format: Literal["chat", "responses", "messages"] | None = _flag(
        None, "FORMAT", "What the endpoint speaks, if not the usual: chat, responses or messages."
    )
    extra_body: str | None = _flag(None, "JSON", "Fields to merge into each request to the model.")
    effort: Literal["low", "medium", "high"] | None = _flag(
        None, None, "How hard the model is to think."
    )
    fallback: list[str] = _repeated("PROVIDER/NAME", "A model that takes over during an outage.")
    worker: list[str] = _repeated(
        "AGENT",
        "Have claude, codex, gemini, acp:COMMAND or any command do the tasks, on --workspace or "
        "else the current folder.",
    )
    lead: str | None = _flag(None, "AGENT", "Have such an agent plan.")
    reviewer: str | None = _flag(None, "AGENT", "Have such an agent review.")
    workers: int = _flag(4, "N", "The most tasks that are worked on at once.", min=1)
    schedule: Literal["rounds", "pipelined"] | None = _flag(
        None,
        None,
        "Review when no worker is busy, or as soon as each result is in.",
        shown="pipelined",
    )
    max_rounds: int | None = _flag(
        None, "N", "The most attempts that one task gets.", shown=3, min=1
    )
    max_replans: int | None = _flag(
        None, "N", "How often the lead may plan again after a failure.", shown=1, min=0
    )
    synthesize: bool = _switch("Have the lead write one text from all the results.")
    require: Literal["unverified", "reviewed", "agreed", "checked"] | None = _flag(
        None, "GRADE", "The least evidence that counts as done: reviewed, agreed or checked."
    )
    candidates: int | None = _flag(
        None, "N", "Make each attempt of up to N candidates, most of which must agree.", min=2
    )
    no_free_checks: bool = _switch("Do not parse changed files or run the goal's examples.")
    workspace: str | None = _flag(
        None, "DIR", "Let agents read, change and run things in this folder."
    )
    worktrees: bool = _switch(
        "Give each task a git worktree of --workspace, or else of the current folder, "
        "and land done work on a new branch."
    )
    base: str | None = _flag(None, "REF", "Use worktrees, and start the branch here, not at HEAD.")
    in_place: bool = _switch(
        "Let tasks edit the workspace itself, with no copies. Rejected edits then stay."
    )
    protect: list[str] = _repeated("GLOB", "Paths that no task may change, as in 'tests/**'.")
    check: list[str] = _repeated("COMMAND", "What each task must pass before its review.")
    final_check: list[str] = _repeated("COMMAND", "What the whole goal must pass.")
    web: bool = _switch("Let workers use their provider's web search, and pay its fees.")
    network: bool = _switch("Let commands and checks in the sandbox use the network.")
    mcp: list[str] = _repeated("FILE", "Start the MCP servers in this .mcp.json, for their tools.")
    agents: list[str] = _repeated(
        "DIR", "Agent files to take the members from. One whose model is unusable gets --model."
    )
    auto: bool = _switch("Have the model design a team for the goal first.")
    team: str | None = _flag(None, "FILE", "Run the team in this file. Flags override it.")
    trust: bool = _switch("Let the team file run commands, and name servers and folders.")
    allow: list[str] = _repeated("RULE", "Say yes beforehand, as in 'bash(pytest *)'.")
    deny: list[str] = _repeated("RULE", "Refuse these calls, as in 'read(data/**)'.")
    approve_plan: bool = _switch("Start no work before you have approved its plan.")
    ask_user: bool | None = _flag(None, None, "Let agents ask you questions. On in a terminal.")
    ask_later: bool = _switch(
        "With no terminal, have a call that needs permission wait for `answer`. "
        "Otherwise it is refused."
    )


TEAM_FLAGS = tuple(each.name for each in fields(TeamFlags))
# Those that only make sense with a person to answer.
ASKING_FLAGS = ("approve_plan", "ask_user", "ask_later")


def takes(*names: str) -> Callable[[Command], Command]:
    """Add these of the `TeamFlags` to a command, which reads them with `typed_flags`.

    Typer reads a command's signature, so they go into that, before its keyword-only parameters.
    """
    shared = [
        Parameter(
            each.name,
            Parameter.KEYWORD_ONLY,
            default=each.metadata["shown"],
            annotation=Annotated[each.type, Option(_spelling(each), **each.metadata["option"])],
        )
        for each in fields(TeamFlags)
        if each.name in names
    ]

    def add(command: Command) -> Command:
        own = signature(command).parameters.values()
        before = [each for each in own if each.kind is each.POSITIONAL_OR_KEYWORD]
        after = [each for each in own if each.kind is each.KEYWORD_ONLY]
        vars(command)["__signature__"] = Signature([*before, *shared, *after])
        return command

    return add


def _spelling(each: Field[Any]) -> str:
    either_way = each.type == bool | None
    return f"{flag(each.name)}/{flag(f'no_{each.name}')}" if either_way else flag(each.name)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def typed_flags(context: Context) -> Typed:
    return {
        name: value
        for name, value in context.params.items()
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE"
    }


def checked_flags(context: Context) -> Typed:
    """Return the typed flags, unless they clash or leave the team without a model."""
    typed = typed_flags(context)
    for pair, message in _CLASHES.items():
        if typed.keys() >= set(pair):
            raise TeamConfigError(message)
    if "base" in typed:
        typed = {**typed, "worktrees": True}
    if "worker" in typed and not typed.keys() & {"workspace", "worktrees", "cases"}:
        typed = {**typed, "workspace": "."}
    for name, needed in _NEEDS.items():
        if name in typed and needed not in typed:
            raise TeamConfigError(f"{flag(name)} does nothing without --{needed}")
    # A team file may name the folder itself.
    for name in typed.keys() & {"in_place", "protect"}:
        if not typed.keys() & {"workspace", "worktrees", "team", "cases"}:
            raise TeamConfigError(f"{flag(name)} does nothing without --workspace")
    # Or it would be found only once the design is paid for.
    may_check = typed.keys() & {"check", "final_check", "workspace", "worktrees", "cases"}
    beyond = ("checked",) if "candidates" in typed else ("agreed", "checked")
    if "auto" in typed and typed.get("require") in beyond and not may_check:
        raise TeamConfigError(
            f"--require {typed['require']} cannot be met; add --check or --final-check"
        )
    if not (context.params["model"] or typed.keys() & {"team", "worker"}):
        raise TeamConfigError(NO_MODEL)
    return typed


def budget_of(typed: Typed, base: "Budget | None" = None) -> "Budget | None":
    """Put the typed limits in place of those of `base`."""
    from teamrunner.core.budget import Budget

    limits = {
        "max_total_tokens": typed.get("max_total_tokens"),
        "max_cost_usd": typed.get("max_cost"),
    }
    given: dict[str, Any] = {name: limit for name, limit in limits.items() if limit is not None}
    return replace(base or Budget(), **given) if given else base


def text_of(what: str, argument: str) -> str:
    """Return a goal, an answer or the like, from stdin if the argument is a dash."""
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
