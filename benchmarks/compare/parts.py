"""What is measured. A part is a list of cases, whose samples are taken in turns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from benchmarks import mock_model
from benchmarks.compare.entrants import CREWAI, ENTRANTS, FLOOR, OURS, Entrant
from benchmarks.compare.environments import Failed, installed, python_of, run_module
from benchmarks.compare.results import Sample
from benchmarks.samples.idling import SHAPES
from benchmarks.workload import calls_in

SLOTS = 64
FEW_SLOTS = 4
LATENCY = 0.2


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
    return {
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
