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

    What `undo` needs goes too, and git branches stay. A run that is still going on is refused.
    """
    import anyio

    from teamrunner.cli.journal import Entry, store_at
    from teamrunner.cli.screen import Screen

    journal, screen = store_at(store), Screen()
    for run_id in dict.fromkeys(run_ids):
        with Entry(journal, run_id).explaining():
            anyio.run(journal.delete, run_id)
        screen.say(f"deleted the run {run_id}", "dim")
    return Status.DONE
