"""The targets. Each is a ratio of medians that were taken in turns within one part."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmarks.compare.entrants import FLOOR, OURS, PEER_TEAMS, PEERS
from benchmarks.compare.results import Results
from benchmarks.samples.idling import SHAPES

SCHEDULES = ("rounds", "pipelined")
DEFAULT_SCHEDULE = "pipelined"
# The prefixes of the schedule's figures.
PLANS = {"": "Independent", "dependent_": "With dependencies"}


class Target(NamedTuple):
    measure: str
    against: str
    ratio: float
    most: float
    least: float = 0

    @property
    def holds(self) -> bool:
        return self.least <= self.ratio <= self.most


def targets(results: Results) -> list[Target]:
    """Return those whose parts are done."""
    return [each for part, rows in _BY_PART.items() if results.has(part) for each in rows(results)]


def _beside_peers(results: Results, part: str, figure: str, measure: str, most: float) -> Target:
    # A peer at a smaller size has fewer calls in flight, which brings it nearer to the ideal.
    size = results.workload(part, OURS.name)
    peers = [p.name for p in PEERS if part != "wall" or results.workload(part, p.name) == size]
    return _beside_best(results, part, figure, peers, measure, most)


def _beside_best(
    results: Results, part: str, figure: str, peers: Iterable[str], measure: str, most: float
) -> Target:
    medians = {name: results.median(part, figure, row=name) for name in peers}
    best = min(medians, key=medians.__getitem__)
    ratio = results.median(part, figure, row=OURS.name) / medians[best]
    return Target(measure, f"the best peer, {best}", ratio, most)


def over_floor(results: Results, part: str) -> float:
    ours, floor = (results.median(part, "cpu_ms", row=each.name) for each in (OURS, FLOOR))
    return ours / floor


def _team(results: Results) -> Iterator[Target]:
    size, peers = results.goal("team", OURS.name), [each.name for each in PEER_TEAMS]
    yield _beside_best(results, "team", "seconds", peers, f"Wall time, {size}", 1)
    yield _beside_best(results, "team", "billed", peers, f"Billed input, {size}", 0.5)
    cached = results.median("team", "cached", row=OURS.name)
    yield Target(f"Input read from the cache, {size}", "all its input", cached, 1, 0.8)


def _team_cpu(results: Results) -> Iterator[Target]:
    size, peers = results.goal("team_cpu", OURS.name), [each.name for each in PEER_TEAMS]
    yield _beside_best(results, "team_cpu", "cpu_ms", peers, f"CPU a task, {size}", 0.333)


def _command(results: Results) -> Iterator[Target]:
    def median(row: str, figure: str) -> float:
        return results.median("command", figure, row=row)

    yield Target("Calls for a goal of one task", "3", median("one task", "calls") / 3, 1)
    measure = f"Time for {results.sizes('command')[-1]} equal tasks, by the command"
    ratio = median("equal tasks", "seconds") / median("equal tasks", "least")
    yield Target(measure, "the least possible", ratio, 1.1)
    ratio = median("one task", "first_ms") / median("script", "first_ms")
    yield Target("Time from the command's start to its first request", "a script's", ratio, 1.5)


def _calls(results: Results) -> Iterator[Target]:
    size = results.workload("calls", OURS.name)
    yield _beside_peers(results, "calls", "cpu_ms", f"CPU a model call, {size}", 0.5)
    yield Target(f"CPU a model call, {size}", "the httpx floor", over_floor(results, "calls"), 1.5)
    yield _beside_peers(results, "calls", "peak_mb", f"Peak memory, {size}", 0.8)


def _wall(results: Results) -> Iterator[Target]:
    size = results.workload("wall", OURS.name)
    yield _beside_peers(results, "wall", "over_ideal", f"Wall time ÷ ideal, {size}", 0.6)


def _imports(results: Results) -> Iterator[Target]:
    yield _beside_peers(results, "imports", "ms", "Import time", 0.5)


def _engine(results: Results) -> Iterator[Target]:
    def cpu(row: str, tasks: int) -> float:
        return results.median("engine", "cpu_us", row=row, tasks=tasks)

    small, middle, large = results.sizes("engine")
    for tasks, most in ((small, 0.5), (middle, 0.2)):
        ratio = cpu("flat", tasks) / cpu("langgraph", tasks)
        yield Target(f"Engine CPU a task, {tasks:,} tasks", "LangGraph", ratio, most)
    for shape in SHAPES:
        measure = f"Engine CPU a task, {large:,} tasks, {shape}"
        yield Target(measure, f"{small:,} tasks", cpu(shape, large) / cpu(shape, small), 1.5)


def _journal(results: Results) -> Iterator[Target]:
    for tasks, most in zip(results.sizes("journal"), (0.25, 0.12), strict=True):
        ours, theirs = (
            results.median("journal", "cpu_us", row=row, tasks=tasks)
            for row in ("journal", "checkpointer")
        )
        measure = f"CPU a task with the journal, {tasks:,} tasks"
        yield Target(measure, "LangGraph with its checkpointer", ours / theirs, most)


def _schedule(results: Results) -> Iterator[Target]:
    for (plan, kind), most in zip(PLANS.items(), (1.3, 1.05), strict=True):
        ratio = results.median("schedule", f"{plan}{DEFAULT_SCHEDULE}_to_bound")
        measure = f"Simulated time on the default schedule, {kind.lower()}"
        yield Target(measure, "the lower bound", ratio, most)
    for schedule in SCHEDULES:
        ratios = [
            results.median("schedule", f"{plan}{schedule}_real")
            / results.median("schedule", f"{plan}{schedule}_simulated")
            for plan in PLANS
        ]
        worse = max(ratios, key=lambda ratio: abs(ratio - 1))
        measure = f"Real time with sleeping agents, `{schedule}`"
        yield Target(measure, "the simulated schedule", worse, 1.05, 0.95)


def _runs(results: Results) -> Iterator[Target]:
    def ratio(first: str, second: str) -> float:
        return results.median("runs", first) / results.median("runs", second)

    sample = results.samples("runs")[0]
    measure = f"CPU a task, {sample['runs_at_once']:,} runs at once"
    yield Target(measure, "each run alone", ratio("cpu_us_at_once", "cpu_us_alone"), 1.5)
    measure = f"Memory after {sample['runs_in_turn']:,} runs in turn"
    yield Target(measure, "after a tenth of them", ratio("mb_late", "mb_early"), 1.05)


_BY_PART = {
    "team": _team,
    "team_cpu": _team_cpu,
    "command": _command,
    "calls": _calls,
    "wall": _wall,
    "imports": _imports,
    "engine": _engine,
    "journal": _journal,
    "schedule": _schedule,
    "runs": _runs,
}
