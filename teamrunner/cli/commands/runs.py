"""`teamrunner runs`."""

import json
import shutil
import sys
import time
from dataclasses import asdict
from typing import Annotated

from typer import Option

from teamrunner.cli.commands import flags
from teamrunner.cli.status import Status
from teamrunner.cli.streams import write_output
from teamrunner.cli.wording import harmless, one_line

_MAX_ID_WIDTH = 30


def runs(
    store: flags.Store = None,
    as_json: Annotated[bool, Option("--json", help="Print the list as JSON.")] = False,
) -> Status:
    """List the runs in the journal, the latest first."""
    import anyio

    from teamrunner.cli.journal import explaining_store, store_at
    from teamrunner.cli.screen import Screen

    journal = store_at(store)
    with explaining_store():
        found = anyio.run(journal.runs)
    if as_json:
        write_output(json.dumps([asdict(run) for run in found], indent=2))
    elif not found:
        Screen().say(f"there are no runs in {journal.path}")
    else:
        width = shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else 200
        id_width = min(max(len(run.run_id) for run in found), _MAX_ID_WIDTH)
        states = [run.stop_reason or run.status for run in found]
        state_width, lines = max(map(len, states)), []
        for run, state in zip(found, states, strict=True):
            began = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started_at))
            head = f"{harmless(run.run_id):{id_width}}  {state:{state_width}}  {began}  "
            lines.append(head + one_line(run.goal, max(width - len(head) - 4, 20)))
        write_output("\n".join(lines))
    return Status.DONE
