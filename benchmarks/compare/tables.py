"""The results as blocks of Markdown, and their places in the page."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from benchmarks.compare.entrants import ENTRANTS, FLOOR, OURS, TEAMS, Entrant, Team
from benchmarks.compare.environments import Failed
from benchmarks.compare.parts import FEW_SLOTS, SLOTS
from benchmarks.compare.results import Results
from benchmarks.compare.targets import PLANS, SCHEDULES, Target, over_floor, targets
from benchmarks.samples.idling import SHAPES

# The columns of the peers' table.
COLUMNS = {
    "CPU ms a call": ("calls", "cpu_ms"),
    "Peak MB": ("calls", "peak_mb"),
    "Wall ÷ ideal": ("wall", "over_ideal"),
    "Import ms": ("imports", "ms"),
}


def blocks(results: Results) -> dict[str, str]:
    """Return each block for which some part is done."""
    every = {
        "setting": setting,
        "targets": _targets,
        "teams": _teams,
        "peers": _peers,
        **{part: write for part, write in _BY_PART.items() if results.has(part)},
    }
    return {name: text for name, write in every.items() if (text := write(results))}


def fill(page: str, texts: dict[str, str]) -> str:
    """Put each text between `<!-- measured: NAME -->` and the next `<!-- end -->`."""
    for name, text in texts.items():
        place = rf"<!-- measured: {name} -->\n((?:(?!<!-- measured).)*?)<!-- end -->"
        if not (found := re.search(place, page, re.DOTALL)):
            raise Failed(f"the page lacks <!-- measured: {name} --> or its <!-- end -->")
        page = f"{page[: found.start(1)]}\n{text}\n\n{page[found.end(1) :]}"
    return page


def number(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:,.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}"


def _smaller_sizes(results: Results) -> dict[str, str]:
    """Return the workload of each entrant that ran at another size than ours."""
    return {
        each.name: size
        for part in ("calls", "wall")
        for each in ENTRANTS
        if results.has(part)
        and (size := results.workload(part, each.name)) != results.workload(part, OURS.name)
    }


def spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return "".join(map(number, values))
    return f"{number(statistics.median(values))} ({number(min(values))} to {number(max(values))})"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def setting(results: Results) -> str:
    parts = defaultdict(list)
    for name, part in results.parts.items():
        if part["done"]:
            words = "on {date} at commit {commit}, with {machine}".format(**part["setting"])
            parts[words].append(f"`{name}`")
    if len(parts) == 1:
        return f"Measured {next(iter(parts))}."
    return "\n".join(f"- {', '.join(names)}: measured {words}." for words, names in parts.items())


def _targets(results: Results) -> str:
    return verdicts(targets(results))


def verdicts(found: Iterable[Target]) -> str:
    rows = [
        (
            each.measure,
            each.against,
            f"{each.ratio:.3f}",
            f"{each.least:g} to {each.most:g}" if each.least else f"at most {each.most:g}",
            "yes" if each.holds else "**no**",
        )
        for each in found
    ]
    return table(("teamrunner's", "Against", "Ratio", "Target", "Holds"), rows) if rows else ""


def _teams(results: Results) -> str:
    if not (parts := [part for part in ("team", "team_cpu") if results.has(part)]):
        return ""

    def row(team: Team) -> dict[str, str]:
        def values(part: str, figure: str, scale: float = 1) -> list[float]:
            return [value * scale for value in results.values(part, figure, row=team.name)]

        cells = {"": f"{team.name} {results.values(parts[0], 'version', row=team.name)[0]}"}
        if "team" in parts:
            cells |= {
                f"Seconds, {results.goal('team', OURS.name)}": spread(values("team", "seconds")),
                "Calls": f"{statistics.median(values('team', 'calls')):.0f}",
                "Input, k tokens": number(statistics.median(values("team", "sent", 1e-3))),
                "From the cache": f"{statistics.median(values('team', 'cached')):.0%}",
                "Billed as, k tokens": number(statistics.median(values("team", "billed", 1e-3))),
                "Of that, reviews": f"{statistics.median(values('team', 'for_reviews', 1e-3)):.0f}",
            }
        if "team_cpu" in parts:
            ours, size = (results.goal("team_cpu", name) for name in (OURS.name, team.name))
            cpu = spread(values("team_cpu", "cpu_ms"))
            cells[f"CPU ms a task, {ours}"] = cpu if size == ours else f"{cpu}, at {size}"
        return cells | {"Goes without": team.lacks}

    rows = list(map(row, TEAMS))
    return table(list(rows[0]), (list(each.values()) for each in rows))


def _command(results: Results) -> str:
    tasks = results.sizes("command")[-1]
    names = {
        "Calls for a goal of one task": ("one task", "calls"),
        f"Seconds for {tasks} equal tasks": ("equal tasks", "seconds"),
        "The least possible": ("equal tasks", "least"),
        "ms from its start to its first request": ("one task", "first_ms"),
        "The same for a script with httpx and pydantic": ("script", "first_ms"),
    }

    def cell(row: str, figure: str) -> str:
        values = results.values("command", figure, row=row)
        return f"{max(values):g}" if figure in ("calls", "least") else spread(values)

    return table(("`teamrunner run`", ""), ((name, cell(*at)) for name, at in names.items()))


def _peers(results: Results) -> str:
    columns = {head: source for head, source in COLUMNS.items() if results.has(source[0])}
    smaller, sized = _smaller_sizes(results), results.has("imports")

    def row(entrant: Entrant) -> list[str]:
        name = entrant.name
        cells = [spread(results.values(*source, row=name)) for source in columns.values()]
        if sized:
            sample = results.samples("imports", row=name)[0]
            guest = entrant.environment == OURS.environment and entrant is not OURS
            cells.append("" if guest else f"{sample['installed_mb']:.0f}")
            name += f" {sample['version']}"
        return [name + (f", at {smaller[entrant.name]}" if entrant.name in smaller else ""), *cells]

    head = ["", *columns, *(["Installed MB"] if sized else [])]
    return table(head, map(row, ENTRANTS)) if columns else ""


def _deltas(results: Results) -> str:
    ours, floor = (
        spread(results.values("deltas", "cpu_ms", row=each.name)) for each in (OURS, FLOOR)
    )
    row = ("CPU ms a call, 100 deltas", ours, floor, f"{over_floor(results, 'deltas'):.2f}")
    return table(("", "teamrunner", "The httpx floor", "Ratio"), [row])


def _by_size(results: Results, part: str, row: str) -> list[str]:
    sizes = results.sizes(part)
    return [spread(results.values(part, "cpu_us", row=row, tasks=tasks)) for tasks in sizes]


def _engine(results: Results) -> str:
    names = {shape: f"teamrunner, {shape}" for shape in SHAPES}
    names |= {
        "langgraph": "LangGraph, flat, a node for each call",
        "looping": "LangGraph, flat, a node for each task",
        "floor": "By hand, flat",
    }
    head = ["CPU µs a task", *(f"{tasks:,} tasks" for tasks in results.sizes("engine"))]
    return table(head, ([name, *_by_size(results, "engine", row)] for row, name in names.items()))


def _journal(results: Results) -> str:
    names = {
        "journal": f"teamrunner, {SLOTS} slots",
        "few slots": f"teamrunner, {FEW_SLOTS} slots",
        "checkpointer": f"LangGraph's checkpointer, {SLOTS} slots",
    }
    sizes = results.sizes("journal")
    rows = [
        [
            name,
            *_by_size(results, "journal", row),
            number(results.median("journal", "bytes", row=row, tasks=sizes[-1])),
        ]
        for row, name in names.items()
    ]
    head = ["For each task", *(f"CPU µs, {tasks:,} tasks" for tasks in sizes), "Bytes"]
    resumed = spread(results.values("journal", "seconds", row="resume"))
    return f"{table(head, rows)}\n\nResuming a run of {sizes[-1]:,} tasks took {resumed} s."


def _schedule(results: Results) -> str:
    def cells(figure: str) -> list[str]:
        return [number(results.median("schedule", plan + figure)) for plan in PLANS]

    ways = {"one_review": "`rounds`, one review at a time"}
    ways |= {schedule: f"`{schedule}`" for schedule in SCHEDULES}
    rows = ([name, *cells(f"{way}_to_bound")] for way, name in ways.items())
    slept = (
        [f"`{schedule}`, {way}", *cells(f"{schedule}_{way}")]
        for schedule in SCHEDULES
        for way in ("simulated", "real")
    )
    bounds = table(["Simulated time ÷ lower bound", *PLANS.values()], rows)
    return f"{bounds}\n\n{table(['Seconds for one plan', *PLANS.values()], slept)}"


def _runs(results: Results) -> str:
    sample = results.samples("runs")[0]
    at_once, in_turn = sample["runs_at_once"], sample["runs_in_turn"]
    names = {
        "cpu_us_alone": f"CPU µs a task, {at_once:,} runs, each alone",
        "cpu_us_at_once": "CPU µs a task, the same runs at once",
        "cpu_us_one_large_run": "CPU µs a task, all their tasks in one run",
        "mb_early": f"MB after {in_turn // 10:,} runs in turn",
        "mb_late": f"MB after {in_turn:,}",
    }
    rows = ((name, spread(results.values("runs", figure))) for figure, name in names.items())
    return table(("On one runner", ""), rows)


_BY_PART = {
    "command": _command,
    "deltas": _deltas,
    "engine": _engine,
    "journal": _journal,
    "schedule": _schedule,
    "runs": _runs,
}
