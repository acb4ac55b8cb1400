"""`teamrunner agents`."""

import shutil
import sys
from typing import Annotated

from typer import Argument

from teamrunner.cli.status import Status
from teamrunner.cli.streams import write_output
from teamrunner.cli.wording import counted, one_line


def agents(
    path: Annotated[
        str | None,
        Argument(metavar="[DIR]", help="A folder or file. With none, the built-in agents."),
    ] = None,
) -> Status:
    """List the agents that --agents would load.

    Each is shown with its file, tools and model. What was skipped, and any warnings, come last.
    """
    from teamrunner.agents.registry import AgentRegistry, LoadReport

    registry = AgentRegistry()
    report = LoadReport(tuple(registry), (), ()) if path is None else registry.load(path)
    width = shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else 200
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
