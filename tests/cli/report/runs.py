"""Journals of real runs, and their reports."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import anyio

from teamrunner import SQLiteStore, current_call
from teamrunner.cli.app import _status_of
from tests.store.recording import stored_runner
from tests.support.teams import task


def aside(function, *arguments):
    """Call it in a thread, since playwright keeps an event loop running in this one."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def report_of(store, run_id="job"):
    file = store.path.with_name("report.html")
    assert aside(_status_of, ["report", run_id, "--store", str(store.path), "-o", str(file)]) == 0
    return file


def facts_in(file):
    return json.loads(re.search(r'id="facts">(.*?)</script>', file.read_text())[1])


def journal_of(folder, worker, tasks=None, *, run=(), **settings):
    """Run a team as "job", and return its store. `run` are the run's options."""
    store = SQLiteStore(folder / "runs.db")
    runner = stored_runner(store, worker, **settings)
    aside(
        anyio.run, lambda: runner.run_until_done("The goal", tasks=tasks, run_id="job", **dict(run))
    )
    return store


def retimed(store, time_of):
    """Copy a run to another journal, with each event at the time that `time_of` gives, or none."""

    async def copy():
        events = await store.events("job")
        async with other.take("job") as journal:
            journal.append([replace(e, time=at) for e in events if (at := time_of(e)) is not None])

    other = SQLiteStore(store.path.with_name("retimed.db"))
    aside(anyio.run, copy)
    return other


async def paid(prompt):
    """Costs a dollar for each letter of the task's id."""
    call = current_call()
    call.report_usage(input_tokens=90, output_tokens=10, cost_usd=len(call.task.id))
    return f"result {call.attempt} of {call.task.id}"


async def picky(prompt):
    call = current_call()
    call.report_usage(input_tokens=5, cost_usd=0.25)
    return f"REJECTED: fault {call.attempt}" if call.task.id.startswith("bad") else "APPROVED"


def failed_run(folder):
    """`bad` never passes, and two tasks wait behind it."""
    tasks = [task("a"), task("bad", "a"), task("next", "bad"), task("last", "next", "a")]
    return journal_of(folder, paid, tasks, reviewer=picky, max_rounds=2)


def words(locator):
    return " ".join(locator.inner_text().split())


def panel_on(page, title):
    page.locator("dialog[open] h2").get_by_text(title, exact=True).wait_for()
    return page.locator("dialog")
