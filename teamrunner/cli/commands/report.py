"""`teamrunner report`."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from teamrunner.cli.commands import flags
from teamrunner.cli.status import Status
from teamrunner.cli.streams import write_output
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.text import quote

_MARKED_BYTES = 200
_JOURNAL_ENDINGS = ("", "-wal", "-shm", "-lock")


def report(
    run_id: flags.RunId,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="The HTML file, or - for stdout.")
    ],
    store: flags.Store = None,
    force: Annotated[
        bool, Option("--force", help="Replace the file even if it is not a report.")
    ] = False,
) -> Status:
    """Write a run's report: one HTML file, which needs no network.

    It shows how the run went, where its time and money went, and every attempt at every task.
    """
    import anyio

    from teamrunner.cli.journal import Entry, store_at
    from teamrunner.cli.report.facts import facts_of
    from teamrunner.cli.report.page import page_of
    from teamrunner.cli.screen import Screen
    from teamrunner.workspace.saving import replace_file

    entry = Entry(store_at(store), run_id)
    file = None if output == "-" else _free_file(output, entry.store.path, force=force)
    with entry.explaining():
        events = anyio.run(entry.store.events, run_id)
        if not events:
            raise TeamConfigError(f"the run {quote(run_id)} has only just begun; try again")
        statuses = {run.run_id: run.status for run in anyio.run(entry.store.runs)}
    # One that ended after its events were read was still running then.
    interrupted = statuses.get(events[0].run_id) == "interrupted"
    page = page_of(facts_of(events, "interrupted" if interrupted else "running", time.time()))
    if file is None:
        write_output(page)
        return Status.DONE
    try:
        replace_file(file, page.encode())
    except OSError as error:
        raise TeamConfigError(
            f"cannot write {quote(output)}: {error.strerror}; name another file with -o"
        ) from None
    Screen().say(f"the report is at {file.absolute().as_uri()}")
    return Status.DONE


def _free_file(name: str, journal: Path, *, force: bool) -> Path:
    """A report can be made again, so it may be replaced. The journal never may."""
    from teamrunner.cli.auto import free_file
    from teamrunner.cli.report.page import MARK

    file = free_file(name, force=True)
    if os.path.realpath(file) in (os.path.realpath(journal) + end for end in _JOURNAL_ENDINGS):
        raise TeamConfigError(f"-o {quote(name)} is the journal itself; choose another name")
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                start = opened.read(_MARKED_BYTES)
            force = force or not start or MARK in start
    return free_file(name, force=force)
