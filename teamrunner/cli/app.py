"""The subcommands with their arguments, and `main`, which turns every ending into an exit status.

Each subcommand imports the library only when it is run, to keep `--help` quick.
"""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

import typer
from typer import Argument, Context, Option

from teamrunner.cli.flags import (
    ASKING_FLAGS,
    DEFAULT_MAX_AGENTS,
    RUNS_SHOWN,
    STORE_VARIABLE,
    TEAM_FLAGS,
    TEMPORAL_ADDRESS,
    checked_flags,
    takes,
    typed_flags,
)
from teamrunner.cli.output import (
    Status,
    counted,
    in_flags,
    one_line,
    stdout_width,
    with_advice,
    write_error,
    write_output,
)
from teamrunner.core.errors import TeamConfigError, TeamRunnerError

if TYPE_CHECKING:
    from teamrunner.cli.journal import RunRef

MaxAgents = Annotated[
    int, Option(min=1, metavar="N", help="The most agents in a team that a model designs.")
]
MaxCost = Annotated[
    float | None, Option(metavar="DOLLARS", help="Stop before the cost could pass this.")
]
MaxTotalTokens = Annotated[
    int | None, Option(min=1, metavar="N", help="Stop before the tokens could pass this.")
]
Store = Annotated[
    str | None,
    Option(
        metavar="FILE|URL",
        help=f"The journal: a file, or postgresql://USER@HOST/DATABASE. Else {STORE_VARIABLE}, "
        "else the one in your data folder.",
    ),
]
RunId = Annotated[str, Argument(metavar="RUN_ID", help="As `teamrunner runs` lists it.")]
AsJson = Annotated[
    bool, Option("--json", help="Print the whole result as JSON, in place of the output.")
]

# A little more than the objects that a run's imports make.
_OBJECTS_AT_START = 120_000

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _skip_first_collection()
    status = _status_of(sys.argv[1:] or ["--help"])
    # Or Python would end by searching every imported module for cycles, which is slow.
    gc.freeze()
    sys.exit(status)


def _skip_first_collection() -> None:
    """Keep the collector from searching what the imports make, which stays to the end anyway."""
    usual = gc.get_threshold()

    def resume(*_: object) -> None:
        gc.freeze()
        gc.set_threshold(*usual)
        gc.callbacks.remove(resume)

    gc.set_threshold(_OBJECTS_AT_START)
    gc.callbacks.append(resume)


def _app_for(subcommand: str) -> typer.Typer:
    """Leave out the other subcommands, for each of which Typer would build a parser."""
    narrowed = copy(app)
    narrowed.registered_commands = [
        each
        for each in app.registered_commands
        if each.callback and subcommand == (each.name or each.callback.__name__)
    ]
    return narrowed if narrowed.registered_commands else app


def _status_of(arguments: list[str]) -> int:
    chosen = _app_for(arguments[0]) if arguments else app
    try:
        return int(chosen(arguments, prog_name="teamrunner", standalone_mode=False) or Status.DONE)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "teamrunner"
        write_error(f"{with_advice(error.format_message())} (see `{command} --help`)")
        return Status.WRONG_SETUP
    except TeamRunnerError as error:
        write_error(in_flags(str(error)))
        return Status.WRONG_SETUP if isinstance(error, TeamConfigError) else Status.NOT_DONE
    except KeyboardInterrupt:
        return Status.INTERRUPTED


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        write_output(f"teamrunner {version('teamrunner')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run a team of LLM agents: a lead plans, workers work, a reviewer checks each result."""
    try:
        os.getcwd()
    except FileNotFoundError:
        raise TeamConfigError("the current folder has been deleted; cd to another") from None


@app.command()
@takes(*TEAM_FLAGS)
def run(
    context: Context,
    goal: Annotated[
        str, Argument(metavar="GOAL", help="What the team should achieve, or - to read stdin.")
    ],
    *,
    attach: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="An image, PDF or text to go with the goal. May be repeated."),
    ] = None,
    max_agents: MaxAgents = DEFAULT_MAX_AGENTS,
    max_cost: MaxCost = None,
    max_total_tokens: MaxTotalTokens = None,
    store: Store = None,
    run_id: Annotated[
        str | None,
        Option(metavar="ID", help="Name the run. The same command again then resumes it."),
    ] = None,
    as_json: AsJson = False,
    **_: object,
) -> Status:
    """Take a goal to a reviewed result.

    The output goes to stdout, and progress to stderr. Exit status: 0 done, 1 not done,
    2 wrong set-up, 3 waiting for an answer, 4 blocked, 130 interrupted.
    """
    typed = checked_flags(context)

    from teamrunner.cli.run import start

    return start(goal, typed)


@app.command()
@takes("base_url", "fallback", "mcp", "allow", "trust", "ask_user", "ask_later")
def resume(
    context: Context,
    run_id: RunId,
    message: Annotated[
        str | None,
        Option("--message", "-m", metavar="TEXT", help="Ask for more, of any run. - reads stdin."),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="PROVIDER/NAME", help="A model in place of the run's.")
    ] = None,
    workspace: Annotated[
        str | None, Option(metavar="DIR", help="Where the run's folder is, if it has moved.")
    ] = None,
    *,
    max_cost: MaxCost = None,
    max_total_tokens: MaxTotalTokens = None,
    store: Store = None,
    as_json: AsJson = False,
    **_: object,
) -> Status:
    """Resume a run that waits, was stopped or was killed, or ask a finished one for more.

    No flag needs repeating, and one that is given replaces the run's. A limit counts all that the
    run has spent so far. To raise max_calls or max_seconds, edit the team file.
    """
    from teamrunner.cli.run import resume

    with _run_in(store, run_id) as stored:
        return resume(stored.state(), typed_flags(context), stored)


@app.command()
def answer(
    run_id: RunId,
    question_id: Annotated[
        str | None, Argument(metavar="QUESTION_ID", help="The question that is answered.")
    ] = None,
    text: Annotated[
        str | None,
        Argument(metavar="TEXT", help="The answer, or feedback with --yes or --no. - reads stdin."),
    ] = None,
    *,
    yes: Annotated[bool, Option("--yes", help="Approve the plan or the tool call.")] = False,
    no: Annotated[bool, Option("--no", help="Refuse it.")] = False,
    store: Store = None,
    as_json: Annotated[bool, Option("--json", help="Show the questions as JSON.")] = False,
) -> Status:
    """Answer a run's question. With no answer, show the open ones in full.

    A running run takes the answer at once, and a stopped one when it is resumed.
    """
    from teamrunner.cli import inbox

    if yes and no:
        raise TeamConfigError("--yes and --no each answer the question; keep one")
    approved = yes if yes or no else None
    with _run_in(store, run_id) as run:
        if approved is None and text is None:
            return inbox.list_questions(run, question_id, as_json=as_json)
        if question_id is None:
            raise TeamConfigError(
                "name the question, so that your answer cannot land on another that came since; "
                f"to see the open ones: {run.command('answer')}"
            )
        return inbox.answer(run, question_id, approved, text)


@app.command()
def tell(
    run_id: RunId,
    text: Annotated[str, Argument(metavar="TEXT", help="The guidance, or - to read stdin.")],
    task: Annotated[
        str | None, Option(metavar="ID", help="The task that it is for, if not for all.")
    ] = None,
    store: Store = None,
) -> Status:
    """Give a run guidance while it works, or for when it is resumed."""
    from teamrunner.cli import inbox

    with _run_in(store, run_id) as run:
        return inbox.tell(run, text, task)


@app.command()
def cancel(run_id: RunId, store: Store = None) -> Status:
    """Stop a run, whichever process has it. Its work is kept, and it can be resumed."""
    from teamrunner.cli import inbox

    with _run_in(store, run_id) as run:
        return inbox.cancel(run)


@app.command()
def runs(
    status: Annotated[
        Literal["running", "waiting", "interrupted", "ended"] | None,
        Option(help="List only these."),
    ] = None,
    limit: Annotated[
        int | None,
        Option(min=1, metavar="N", help=f"The most to list: {RUNS_SHOWN}, or all with --json."),
    ] = None,
    after: Annotated[
        str | None, Option(metavar="RUN_ID", help="List those that come after this one.")
    ] = None,
    store: Store = None,
    as_json: Annotated[bool, Option("--json", help="Print the list as JSON.")] = False,
) -> Status:
    """List the runs in the journal, the latest first.

    An interrupted run was stopped or killed, or has its answer: `resume` continues it. An ended
    run is listed with its stop reason.
    """
    from teamrunner.cli import history, journal

    return history.list_runs(journal.store_at(store), status, limit, after, as_json=as_json)


@app.command()
def show(run_id: RunId, store: Store = None, as_json: AsJson = False) -> Status:
    """Show a run and its result. One that is running is followed to its end.

    No model is called, and Ctrl-C does not stop the run. The exit status is the run's.
    """
    from teamrunner.cli.screen import Screen
    from teamrunner.cli.watch import RunDisplay

    with _run_in(store, run_id) as stored:
        return RunDisplay(stored, Screen(), as_json=as_json).follow()


@app.command()
def diff(
    run_id: RunId,
    task_id: Annotated[
        str | None, Argument(metavar="TASK", help="Show each attempt at this task instead.")
    ] = None,
    store: Store = None,
) -> Status:
    """Show what a run changed, or what each attempt at one task did, rejected ones too.

    A run's changes are printed in the order in which they landed, as `git apply` takes them.
    """
    from teamrunner.cli import history

    with _run_in(store, run_id) as run:
        return history.diff(run, task_id)


@app.command()
def undo(run_id: RunId, store: Store = None) -> Status:
    """Take a run's changes back out of its workspace.

    A file that has been edited since is left alone and named, and the exit status is then 1.
    """
    from teamrunner.cli import history

    with _run_in(store, run_id) as run:
        return history.undo(run)


@app.command()
def report(
    run_id: RunId,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="The HTML file, or - for stdout.")
    ],
    store: Store = None,
    force: Annotated[
        bool, Option("--force", help="Replace the file even if it is not a report.")
    ] = False,
) -> Status:
    """Write a run's report: one HTML file, which needs no network.

    It shows how the run went, where its time and money went, and every attempt at every task.
    """
    from teamrunner.cli import history

    with _run_in(store, run_id) as run:
        return history.report(run, output, force=force)


@app.command()
def ui(
    store: Store = None,
    port: Annotated[int, Option(min=0, max=65_535, metavar="N", help="0 takes a free one.")] = 0,
) -> Status:
    """Serve a live page of the journal's runs, on this machine, and print its address.

    There you follow a run of any process, see each attempt, answer questions and steer.
    """
    _import_extra("web")

    from teamrunner.cli import journal, ui

    return ui.ui(journal.store_at(store), port)


@app.command()
def delete(
    run_ids: Annotated[
        list[str], Argument(metavar="RUN_ID", help="As `teamrunner runs` lists them.")
    ],
    store: Store = None,
) -> Status:
    """Remove runs from the journal, for good.

    Their inner runs and what `undo` needs go too. Git branches stay, and so do the worktrees of a
    run that was killed. If one is unknown or still running, none is removed.
    """
    from teamrunner.cli import history, journal

    return history.delete(journal.store_at(store), run_ids)


_SAVED_BY_PLAN = ("worktrees", "in_place", "protect", "check", "final_check")


@app.command()
@takes("model", "base_url", *_SAVED_BY_PLAN)
def plan(
    context: Context,
    task: Annotated[
        str, Argument(metavar="TASK", help="What the team is for, or - to read stdin.")
    ],
    *,
    workspace: Annotated[
        str | None,
        Option(metavar="DIR", help="Offer agents the file and shell tools, for this folder."),
    ] = None,
    max_agents: MaxAgents = DEFAULT_MAX_AGENTS,
    max_cost: MaxCost = None,
    max_total_tokens: MaxTotalTokens = None,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="Save a team file, for `run --team`."),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
    **_: object,
) -> Status:
    """Have a model design a team for a task, and show it. Nothing is run.

    The formation is for a Team in Python. With `run`, a lead always assigns the tasks.
    """
    typed = checked_flags(context)
    if output is None and typed.keys() & _SAVED_BY_PLAN:
        raise TeamConfigError("checks and where tasks work only go into a team file; add -o FILE")

    from teamrunner.cli import design

    return design.plan(task, typed, output, force=force)


@app.command()
def agents(
    path: Annotated[
        str | None,
        Argument(metavar="[DIR]", help="A folder or file. With none, the built-in agents."),
    ] = None,
) -> Status:
    """List the agents that --agents would load.

    Each is shown with its file, tools and model. What was skipped, and any warnings, come last.
    The exit status is 1 if there is no agent.
    """
    from teamrunner.agents.registry import AgentRegistry, LoadReport

    registry = AgentRegistry()
    report = LoadReport(tuple(registry), (), ()) if path is None else registry.load(path)
    width = stdout_width()
    lines = []
    for agent in report.loaded:
        tools = "all" if agent.tools is None else ", ".join(agent.tools) or "none"
        model = f"; model: {agent.model}" if agent.model else ""
        lines.append(one_line(f"{agent.name} ({registry.source(agent.name) or 'built in'})"))
        if agent.description:
            lines.append(f"  {one_line(agent.description, max(width - 6, 20))}")
        lines.append(f"  {one_line(f'tools: {tools}{model}')}")
    lines += [
        "",
        *(one_line(f"skipped: {file.path}: {file.cause}") for file in report.skipped),
        *(one_line(f"warning: {warning}") for warning in report.warnings),
        f"{counted(len(report.loaded), 'agent')}, {len(report.skipped):,} skipped, "
        f"{counted(len(report.warnings), 'warning')}",
    ]
    write_output("\n".join(lines).lstrip("\n"))
    return Status.DONE if report.loaded else Status.NOT_DONE


@app.command()
@takes(*(name for name in TEAM_FLAGS if name not in ("auto", *ASKING_FLAGS)))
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
    *,
    max_cost: MaxCost = None,
    max_total_tokens: MaxTotalTokens = None,
    store: Store = None,
    **_: object,
) -> Status:
    """Offer a team as an MCP server, with one tool that takes a goal.

    The team's flags are those of `run`, and a limit holds for each run. Nobody is asked for
    permission, so give --allow for what needs it.
    """
    typed = checked_flags(context)
    _import_extra("mcp_server")

    from teamrunner.cli.serve import serve

    return serve(typed, (host, port) if http else None)


@app.command()
@takes("base_url", "trust", "deny", "in_place")
def worker(
    context: Context,
    team: Annotated[str, Option(metavar="FILE", help="The team to serve.")],
    payloads: Annotated[
        str, Option(metavar="DIR", help="A folder for long texts, shared with all clients.")
    ],
    task_queue: Annotated[
        str | None, Option(metavar="NAME", help="The team's name, unless given.")
    ] = None,
    address: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help=f"Else TEMPORAL_ADDRESS, else {TEMPORAL_ADDRESS}."),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="PROVIDER/NAME", help="In place of the file's model.")
    ] = None,
    **_: object,
) -> Status:
    """Serve a team on Temporal, until interrupted.

    Start one on each machine. The namespace, key and TLS come from Temporal's own settings.
    A tool call that needs permission is refused. At Ctrl-C the calls in flight get time to end.
    """
    _import_extra("temporal")

    from teamrunner.cli.worker import work

    return work(typed_flags(context))


_NOT_IN_EVAL = ("team", "auto", "worktrees", "base", *ASKING_FLAGS)


@app.command("eval")
@takes(*(name for name in TEAM_FLAGS if name not in _NOT_IN_EVAL))
def evaluate(
    context: Context,
    cases: Annotated[
        str,
        Argument(metavar="CASES", help='JSON lines, each with "goal", and "expect" or "check".'),
    ],
    *,
    team: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Measure the team in this file. May be repeated."),
    ] = None,
    baseline: Annotated[
        bool, Option("--baseline", help="Also measure one plain call of the model.")
    ] = False,
    solo: Annotated[
        bool, Option("--solo", help="Also measure one worker, given the team's tokens to retry.")
    ] = False,
    max_cost: MaxCost = None,
    max_total_tokens: MaxTotalTokens = None,
    store: Store = None,
    as_json: Annotated[
        bool, Option("--json", help="Print a list, with each team's counts and results.")
    ] = False,
    **_: object,
) -> Status:
    """Measure how often a team is right, wrong or not done, on goals of your own.

    The team's flags are those of `run`, and a limit holds for all cases together. The same command
    resumes, and pays only for what is new or has changed. After changing a program that the team
    calls, name another --store. Exit status: 0 once all are scored.
    """
    typed = checked_flags(context)

    from teamrunner.cli.evaluate import evaluate

    return evaluate(cases, typed)


@contextmanager
def _run_in(store: str | None, run_id: str) -> Iterator["RunRef"]:
    from teamrunner.cli.journal import RunRef, store_at

    with (run := RunRef(store_at(store), run_id)).errors():
        yield run


def _import_extra(integration: str) -> None:
    """Import an integration, or raise `TeamConfigError` with what to install."""
    try:
        import_module(f"teamrunner.integrations.{integration}")
    except ImportError as error:
        raise TeamConfigError(str(error)) from None
