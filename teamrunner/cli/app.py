"""Reading the command line, and turning every way of ending into an exit status."""

import gc
import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from teamrunner.cli.commands.agents import agents
from teamrunner.cli.commands.changes import diff, undo
from teamrunner.cli.commands.delete import delete
from teamrunner.cli.commands.plan import plan
from teamrunner.cli.commands.report import report
from teamrunner.cli.commands.resume import resume
from teamrunner.cli.commands.run import run
from teamrunner.cli.commands.runs import runs
from teamrunner.cli.commands.serve import serve
from teamrunner.cli.commands.show import show
from teamrunner.cli.commands.worker import worker
from teamrunner.cli.status import Status
from teamrunner.cli.streams import complain, write_output
from teamrunner.cli.wording import in_flags, plainly
from teamrunner.core.errors import TeamConfigError, TeamRunnerError

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
for command in (run, resume, runs, show, diff, undo, report, delete, plan, agents, serve, worker):
    app.command()(command)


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


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = _status_of(sys.argv[1:] or ["--help"])
    # Or Python would end by searching every imported module for cycles, which is slow.
    gc.freeze()
    sys.exit(status)


def _status_of(arguments: list[str]) -> int:
    try:
        return int(app(arguments, prog_name="teamrunner", standalone_mode=False) or Status.DONE)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "teamrunner"
        complain(f"{plainly(error.format_message())} (see `{command} --help`)")
        return Status.WRONG_SETUP
    except TeamRunnerError as error:
        complain(in_flags(str(error)))
        return Status.WRONG_SETUP if isinstance(error, TeamConfigError) else Status.NOT_DONE
    except KeyboardInterrupt:
        return Status.INTERRUPTED
