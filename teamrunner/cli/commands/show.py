"""`teamrunner show`."""

from teamrunner.cli.commands import flags
from teamrunner.cli.status import Status


def show(run_id: flags.RunId, store: flags.Store = None, as_json: flags.AsJson = False) -> Status:
    """Show a run and its result. One that is going on is followed to its end.

    No model is called, and Ctrl-C does not stop the run. The exit status is the run's.
    """
    from teamrunner.cli.drive import Watcher, wait_for
    from teamrunner.cli.ending import Ending
    from teamrunner.cli.journal import Entry, store_at
    from teamrunner.cli.screen import Screen
    from teamrunner.core.result import result_of

    entry, screen = Entry(store_at(store), run_id), Screen()
    watcher = Watcher(screen)
    with entry.explaining():
        wait_for(lambda: watcher.watch(entry.store.follow(run_id), entry))
    assert watcher.progress is not None
    state = watcher.progress.state
    return Ending(entry, screen, as_json).tell(result_of(state), state)
