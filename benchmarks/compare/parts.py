"""What is measured. A part is a list of cases, whose samples are taken in turns."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from benchmarks import mock_model, team_model
from benchmarks.compare.entrants import CREWAI, ENTRANTS, FLOOR, OURS, TEAMS, Entrant, Team
from benchmarks.compare.environments import Failed, installed, python_of, run_module
from benchmarks.compare.results import Sample
from benchmarks.samples.idling import SHAPES
from benchmarks.team_model import Script
from benchmarks.team_workload import STEPS, WORKERS, goal
from benchmarks.workload import MODEL, calls_in

SLOTS = 64
FEW_SLOTS = 4
LATENCY = 0.2
# The median seconds before a reply in T(16), and the sigma of their logarithm.
TEAM_LATENCY, TEAM_SIGMA = 0.4, 0.5
# Every reply to the command's equal tasks takes this long.
EQUAL_SECONDS = 2


@dataclass(frozen=True, slots=True)
class Case:
    """`take` returns the figures of one sample. `prepare` does what should be in none."""

    row: str
    take: Callable[[], Sample]
    prepare: Callable[[], object]
    tasks: int = 0
    slots: int = 0

    @property
    def label(self) -> Sample:
        return {"row": self.row, "tasks": self.tasks, "slots": self.slots}


def parts(quick: bool) -> dict[str, list[Case]]:
    def sized(entrant: Entrant, tasks: int, slots: int) -> tuple[int, int]:
        # CrewAI would take longer than all the others together.
        tasks, slots = (200, 16) if entrant is CREWAI else (tasks, slots)
        return (tasks // 20, slots // 4) if quick else (tasks, slots)

    small, middle, large = (100, 200, 400) if quick else (1_000, 10_000, 100_000)
    few, many, pace = (5, 10, 0.1) if quick else (16, 200, 1)
    return {
        "team": [_team_case(each, few, TEAM_LATENCY * pace) for each in TEAMS],
        "team_cpu": [_team_case(each, min(many, each.most_tasks), 0) for each in TEAMS],
        "command": [
            _command_case("equal tasks", "command", few, EQUAL_SECONDS * pace),
            _command_case("one task", "command", 1),
            _command_case("script", "script", 0),
        ],
        "imports": [_import_case(each) for each in ENTRANTS],
        "calls": [_http_case(each, *sized(each, 2_000, SLOTS)) for each in ENTRANTS],
        "deltas": [
            _http_case(each, *sized(each, 2_000, SLOTS), deltas=100) for each in (OURS, FLOOR)
        ],
        "wall": [_http_case(each, *sized(each, 1_000, 256), seconds=LATENCY) for each in ENTRANTS],
        "engine": [
            *(
                _idle_case(graph, graph, tasks)
                for graph in ("langgraph", "looping")
                for tasks in (small, middle)
            ),
            *(_idle_case("floor", "floor", tasks) for tasks in (small, middle, large)),
            *(
                _idle_case(shape, "ours", tasks, shape=shape)
                for shape in SHAPES
                for tasks in (small, middle, large)
            ),
        ],
        "journal": [
            *(
                _idle_case(row, engine, tasks, slots)
                for tasks in (small, middle)
                for row, engine, slots in (
                    ("checkpointer", "checkpointer", SLOTS),
                    ("journal", "journal", SLOTS),
                    ("few slots", "journal", FEW_SLOTS),
                )
            ),
            _idle_case("resume", "resume", middle),
        ],
        "schedule": [_script_case("schedule", quick)],
        "runs": [_script_case("many_runs", quick)],
    }


def call_over_http(
    python: str, module: str, tasks: int, slots: int, *, deltas: int = 1, seconds: float = 0
) -> Sample:
    """Take one sample of W(tasks, slots). Raises `Failed` if the server saw any other work."""
    with mock_model.serving(deltas=deltas, seconds=seconds) as url:
        taken = run_module(python, "benchmarks.samples.calling", module, url, tasks, slots)
        seen = mock_model.counts(url)
    try:
        mock_model.check_work(seen, tasks, slots)
    except mock_model.OtherWork as error:
        raise Failed(f"{module} did other work than W({tasks}, {slots}): {error}") from None
    if seconds:
        # The plan comes first and alone; after it every slot is always busy.
        taken["over_ideal"] = taken["seconds"] / (seconds * (1 + (calls_in(tasks) - 1) / slots))
    return taken | {"most_in_flight": seen["most_in_flight"]}


def run_team(python: str, team: Team, tasks: int, median: float) -> Sample:
    """Take one sample of T(tasks). Raises `Failed` if the server saw any other work."""
    script = Script(median, TEAM_SIGMA, team.reviews, tasks if team.queues else WORKERS)
    with team_model.serving(script) as url:
        taken = run_module(python, "benchmarks.samples.teaming", team.module, url, tasks)
        seen = mock_model.counts(url)
    _check_team(team.name, seen, tasks, STEPS, errs=team.reviews)
    return taken | team_model.bill(seen) | {"calls": sum(seen["calls"].values())}


def run_command(python: str, who: str, tasks: int, seconds: float) -> Sample:
    """Time a whole process, whose tasks need no tools and are right at once."""
    with team_model.serving(Script(seconds)) as url:
        start = time.time()
        run_module(python, "benchmarks.samples.commanding", who, url, MODEL, goal(tasks))
        took = time.time() - start
        seen = mock_model.counts(url)
    _check_team(who, seen, tasks, 0, errs=False)
    return {
        "seconds": took,
        # The plan, each worker's tasks in turn, and the last review.
        "least": seconds * (1 + math.ceil(tasks / WORKERS) + 1),
        "first_ms": (seen["first_at"] - start) * 1e3,
        "calls": sum(seen["calls"].values()),
    }


def _check_team(name: str, seen: Sample, tasks: int, steps: int, *, errs: bool) -> None:
    try:
        team_model.check_work(seen, tasks, steps, errs=errs)
    except mock_model.OtherWork as error:
        raise Failed(f"{name} did other work than T({tasks}): {error}") from None


def _team_case(team: Team, tasks: int, median: float) -> Case:
    python = partial(python_of, team.environment)

    def take() -> Sample:
        return run_team(python(), team, tasks, median) | installed(team.environment, team.package)

    return Case(team.name, take, python, tasks, WORKERS)


def _command_case(row: str, who: str, tasks: int, seconds: float = 0) -> Case:
    def take(seconds: float = seconds) -> Sample:
        return run_command(python_of(OURS.environment), who, tasks, seconds)

    # A first run compiles bytecode.
    return Case(row, take, partial(take, 0), tasks)


@cache
def _rehearse(entrant: Entrant) -> None:
    """A first run compiles bytecode, which takes time and far more memory than any later one."""
    call_over_http(python_of(entrant.environment), entrant.module, 10, 2)


def _import_case(entrant: Entrant) -> Case:
    def take() -> Sample:
        python = python_of(entrant.environment)
        taken = run_module(python, "benchmarks.samples.importing", entrant.imports)
        return taken | installed(entrant.environment, entrant.package)

    return Case(entrant.name, take, partial(_rehearse, entrant))


def _http_case(entrant: Entrant, tasks: int, slots: int, **server: float) -> Case:
    def take() -> Sample:
        python = python_of(entrant.environment)
        return call_over_http(python, entrant.module, tasks, slots, **server)

    return Case(entrant.name, take, partial(_rehearse, entrant), tasks, slots)


def _idle_case(row: str, engine: str, tasks: int, slots: int = SLOTS, shape: str = "flat") -> Case:
    theirs = engine in ("langgraph", "looping", "checkpointer")
    python = partial(python_of, "langgraph-sqlite" if theirs else OURS.environment)

    def take() -> Sample:
        return run_module(python(), "benchmarks.samples.idling", engine, shape, tasks, slots)

    return Case(row, take, python, tasks, slots)


def _script_case(script: str, quick: bool) -> Case:
    def take() -> Sample:
        flags = ["--quick"] if quick else []
        return run_module(python_of(OURS.environment), f"benchmarks.{script}", *flags)

    return Case(script, take, partial(_rehearse, OURS))
