"""The programs that take samples, at tiny sizes, and the tables that read their figures."""

import asyncio
import json
import sys
from importlib.util import find_spec

import pytest

from benchmarks import many_runs, schedule
from benchmarks.compare.results import Results
from benchmarks.compare.tables import blocks
from benchmarks.compare.targets import targets
from benchmarks.samples import idling

pytestmark = pytest.mark.slow


def sample(engine, folder, shape="flat"):
    # Enough tasks for a second layer. A sample raises unless it made the workload's calls.
    return asyncio.run(idling.sample(engine, shape, idling.LAYER + 16, 4, folder))


@pytest.mark.parametrize(
    ("engine", "shape"), [("floor", "flat"), *(("ours", shape) for shape in idling.SHAPES)]
)
def test_an_engine_does_the_workload(engine, shape, tmp_path):
    assert sample(engine, tmp_path, shape).keys() == {"cpu_us", "bytes"}


@pytest.mark.parametrize("engine", ["langgraph", "looping"])
def test_each_graph_does_the_workload(engine, tmp_path, require):
    require(find_spec("langgraph"), "langgraph")
    assert sample(engine, tmp_path).keys() == {"cpu_us", "bytes"}


def test_the_journals_bytes_leave_none_out_in_a_log(tmp_path):
    assert sample("journal", tmp_path)["bytes"] > 0
    assert not list(tmp_path.glob("*-wal"))


def test_a_run_is_resumed(tmp_path):
    assert sample("resume", tmp_path)["seconds"] > 0


@pytest.mark.parametrize(
    ("part", "script", "flags"),
    [
        ("schedule", schedule, "--tasks 4 --median 0.001 --seeds 1"),
        pytest.param(
            "runs",
            many_runs,
            "--at-once 5 --in-turn 10",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="the gauges read /proc"),
        ),
    ],
)
def test_a_script_prints_what_its_table_and_targets_need(part, script, flags, tmp_path, capsys):
    script.main(flags.split())
    results = Results(tmp_path / "results.json")
    results.parts[part] = {
        "setting": dict.fromkeys(("date", "commit", "machine")),
        "samples": [json.loads(capsys.readouterr().out)],
        "done": True,
    }
    assert part in blocks(results)
    assert {each.ratio > 0 for each in targets(results)} == {True}
