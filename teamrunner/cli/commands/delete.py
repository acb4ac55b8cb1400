"""`teamrunner delete`."""

from typing import Annotated

from typer import Argument

from teamrunner.cli.commands import flags
from teamrunner.cli.status import Status


def delete(
    run_ids: Annotated[
        list[str], Argument(metavar="RUN_ID", help="As `teamrunner runs` lists them.")
    ],
    store: flags.Store = None,
) -> Status:
    """Remove runs from the journal, for good.

    What `undo` needs goes too, and git branches stay. If one is unknown or still going on,
    none is removed.
    """
    import anyio

    from teamrunner.cli.journal import Entry, explaining_store, store_at
    from teamrunner.cli.screen import Screen

    journal, screen = store_at(store), Screen()
    with explaining_store():
        states = {run.run_id: run.status for run in anyio.run(journal.runs)}
    refused = (run_id for run_id in run_ids if states.get(run_id, "running") == "running")
    with Entry(journal, next(refused, run_ids[0])).explaining():
        anyio.run(lambda: journal.delete(*run_ids))
    for run_id in dict.fromkeys(run_ids):
        screen.say(f"deleted the run {run_id}", "dim")
    return Status.DONE
