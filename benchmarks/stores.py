"""Measure the stores under a service's load, and write the figures into docs/benchmarks.md.

It starts a Postgres server of its own, and installs LangGraph under .venv-benchmarks. The parts
that are named are measured afresh, and the page is written once each has been. It needs Linux.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from benchmarks.compare.environments import HOME, ROOT, Failed, python_of, run_module
from benchmarks.compare.parts import FEW_SLOTS, SLOTS, Case
from benchmarks.compare.results import Results, Sample
from benchmarks.compare.sampling import current_setting, measure
from benchmarks.compare.tables import fill, setting, spread, table, verdicts
from benchmarks.compare.targets import Target
from benchmarks.soak_gauges import RSS_GROWTH
from tests.support.postgres import Server

STORES = ("SQLite", "Postgres")
ENGINES = {
    "ours": "teamrunner",
    "connection": "LangGraph, one connection",
    "pool": "LangGraph, a pool",
}
# Runs, how many of them at once, tasks in each, and slots.
LOADS = {
    "one run of 1,000 tasks": (1, 1, 1_000, SLOTS),
    "100 runs of 10, at once": (100, 100, 10, FEW_SLOTS),
    "100 runs of 10, in turn": (100, 1, 10, FEW_SLOTS),
}
GAUGES = {
    "mb": "Resident MB",
    "objects": "Python's allocated blocks",
    "sockets": "Sockets",
    "files": "Other descriptors",
    "threads": "Threads",
}
QUERIES = {
    "first": "The first page",
    "deep": "A page near the end",
    "waiting": "`waiting`: one run in 10",
    "interrupted": "`interrupted`: the 10 oldest",
    "tenant": "Metadata of one run in 100",
    "order": "Metadata of one old run",
    "both": "A status and metadata, never found together",
}
FOLLOWERS = (0, 1, 200)


def parts(new_database: Callable[[], str], quick: bool) -> dict[str, list[Case]]:
    def case(row: str, store: str, sample: str, *arguments: object, theirs: bool = False) -> Case:
        python = partial(python_of, "langgraph-postgres") if theirs else lambda: sys.executable

        def take() -> Sample:
            with tempfile.TemporaryDirectory() as folder:
                address = new_database() if store == "Postgres" else f"{folder}/runs.db"
                module = "benchmarks.samples.storing"
                return run_module(python(), module, sample, address, *arguments)

        return Case(row, take, python)

    def sized(size: int) -> int:
        return -(-size // 50) if quick else size

    return {
        "waiting": [case(store, store, "waiting", sized(10_000)) for store in STORES],
        "connections": [case("Postgres", "Postgres", "connections", sized(1_000))],
        "cpu": [
            case(f"{engine}, {load}", "Postgres", "cpu", engine, *sizes, theirs=engine != "ours")
            for load, (runs, at_once, tasks, slots) in LOADS.items()
            for sizes in [(sized(runs), at_once, max(sized(tasks), 10), slots)]
            for engine in ENGINES
        ],
        "listing": [case(store, store, "listing", sized(100_000)) for store in STORES],
        "following": [
            case(f"{store}, {n}", store, "following", n, sized(1_000), sized(3))
            for store in STORES
            for n in FOLLOWERS
        ],
    }


def targets(results: Results) -> Iterator[Target]:
    median = results.median
    for store in STORES if results.has("waiting") else ():
        ratio = median("waiting", "mb_late", row=store) / median("waiting", "mb_early", row=store)
        yield Target(f"Memory with 10,000 runs waiting, {store}", "with 1,000", ratio, RSS_GROWTH)
    if results.has("connections"):
        most = max(results.values("connections", "most"))
        yield Target("Connections for 1,000 runs on two processes", "20", most / 20, 1)
    for load in LOADS if results.has("cpu") else ():
        ours, *theirs = (median("cpu", "client_us", row=f"{engine}, {load}") for engine in ENGINES)
        measure = f"The client's CPU a task on Postgres, {load}"
        yield Target(measure, "LangGraph's cheaper way", ours / min(theirs), 0.333)
    for store in STORES if results.has("following") else ():
        one, many = (median("following", "idle_ms", row=f"{store}, {n}") for n in FOLLOWERS[1:])
        yield Target(f"CPU of an idle run with 200 followers, {store}", "with one", many / one, 1.5)


def blocks(results: Results) -> dict[str, str]:
    def cell(part: str, figure: str, row: str) -> str:
        values = results.values(part, figure, row=row)
        return f"{max(values):,}" if isinstance(values[0], int) else spread(values)

    def as_it_grows(part: str, what: str, names: dict[str, str], *sizes: str) -> str:
        head = [what, *(f"{store}, {size}" for store in STORES for size in sizes)]
        columns = [(when, store) for store in STORES for when in ("early", "late")]
        rows = (
            [name, *(cell(part, f"{figure}_{when}", store) for when, store in columns)]
            for figure, name in names.items()
        )
        return table(head, rows)

    def connections() -> str:
        most, ever = (max(results.values("connections", figure)) for figure in ("most", "ever"))
        return f"The server had at most {most} connections at a time, and {ever} in all."

    def cpu() -> str:
        figures = ("client_us", "server_us", "both_us")
        rows = (
            [f"{name}: {load}", *(cell("cpu", each, f"{engine}, {load}") for each in figures)]
            for load in LOADS
            for engine, name in ENGINES.items()
        )
        return table(["CPU µs a task", "Client", "Server", "Both"], rows)

    def following() -> str:
        cases = [f"{store}, {n}" for store in STORES for n in FOLLOWERS]
        rows = (
            [c, *(cell("following", each, c) for each in ("idle_ms", "busy_us"))] for c in cases
        )
        return table(["Followers", "Idle: CPU ms a second", "Busy: CPU µs a task"], rows)

    by_part = {
        "waiting": partial(as_it_grows, "waiting", "With runs waiting", GAUGES, "1,000", "10,000"),
        "connections": connections,
        "cpu": cpu,
        "listing": partial(as_it_grows, "listing", "ms for a page", QUERIES, "10,000", "100,000"),
        "following": following,
    }
    texts = {"setting": setting(results), "targets": verdicts(targets(results))}
    texts |= {part: write() for part, write in by_part.items() if results.has(part)}
    return {f"stores-{name}": text for name, text in texts.items()}


def main(argv: Sequence[str] | None = None) -> None:
    names = list(parts(str, quick=False))
    parser = argparse.ArgumentParser("python -m benchmarks.stores", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the parts to run")
    parser.add_argument("--quick", action="store_true", help="small sizes; the docs are left alone")
    options = parser.parse_args(argv)

    results = Results(HOME / ("stores-quick.json" if options.quick else "stores.json"))
    with Server(durable=True) as server:
        cases = parts(server.new_database, options.quick)
        for name in options.only:
            results.parts.pop(name, None)
            measure(results, name, cases[name], current_setting(), 1 if options.quick else 3, 20)
    print("\n\n".join((texts := blocks(results)).values()))
    if results.has(*names) and not options.quick:
        page = ROOT / "docs" / "benchmarks.md"
        page.write_text(fill(page.read_text(encoding="utf-8"), texts), encoding="utf-8")
        print("\nWrote docs/benchmarks.md")


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        sys.exit(f"error: {error}")
