"""`teamrunner resume`."""

from typing import Annotated

from typer import Context, Option

from teamrunner.cli.commands import flags
from teamrunner.cli.status import Status


def resume(
    context: Context,
    run_id: flags.RunId,
    model: Annotated[
        str | None, Option(metavar="PROVIDER/NAME", help="A model in place of the run's.")
    ] = None,
    base_url: flags.BaseUrl = None,
    allow: flags.Allow = None,
    trust: flags.Trust = False,
    max_cost: flags.MaxCost = None,
    max_total_tokens: flags.MaxTotalTokens = None,
    store: flags.Store = None,
    as_json: flags.AsJson = False,
) -> Status:
    """Go on with a run that was stopped or killed.

    No flag needs repeating, and one that is given replaces the run's. A limit counts all that the
    run has spent so far.
    """
    from teamrunner.cli.journal import Entry, store_at
    from teamrunner.cli.launch import go_on
    from teamrunner.cli.screen import Screen

    entry = Entry(store_at(store), run_id)
    with entry.explaining():
        return go_on(entry.state(), flags.typed_in(context), entry, Screen())
