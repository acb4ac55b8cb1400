"""The comparison, from samples to the page, with made-up figures in place of processes."""

import re
import shutil
from collections import Counter
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import pytest

from benchmarks.compare import __main__ as command
from benchmarks.compare.environments import ROOT, Failed
from benchmarks.compare.parts import Case, parts
from benchmarks.compare.results import Results
from benchmarks.compare.sampling import current_setting, measure
from benchmarks.compare.tables import fill
from benchmarks.compare.targets import DEFAULT_SCHEDULE
from teamrunner.runner.spec import DEFAULT_CONFIG

SETTING = {"date": "2030-01-02", "machine": "a machine", "commit": "abc1234", "stamp": "one"}
COSTS = {
    "teamrunner": 2,
    "Agno": 5,
    "By hand: the floor, httpx": 1,
    "flat": 2,
    "chained": 2,
    "journal": 1,
    "looping": 4,
    "one task": 20,
}
SCHEDULE = {
    f"{plan}{way}_{figure}": 1.0
    for plan in ("", "dependent_")
    for way in ("rounds", "pipelined", "one_review")
    for figure in ("real", "simulated", "to_bound")
} | {"dependent_rounds_real": 0.9}
RUNS = {"runs_at_once": 1_000, "runs_in_turn": 10_000, "mb_early": 50, "mb_late": 51}
RUNS |= {"cpu_us_alone": 100, "cpu_us_at_once": 120, "cpu_us_one_large_run": 90}


class Bench:
    """The command, with a copy of the page, and samples that cost 1, 3, 5... times `COSTS`."""

    def __init__(self, folder, monkeypatch):
        self.page = folder / "docs" / "benchmarks.md"
        self.picture = folder / "docs" / "images" / "benchmarks.svg"
        self.picture.parent.mkdir(parents=True)
        shutil.copy(ROOT / "docs" / "benchmarks.md", self.page)
        self.taken = Counter()
        self.setting = SETTING
        self.fails_at = None
        monkeypatch.setattr(command, "ROOT", folder)
        monkeypatch.setattr(command, "HOME", folder / "home")
        monkeypatch.setattr(command, "current_setting", lambda: self.setting)
        monkeypatch.setattr(command, "parts", self._parts)

    def run(self, *flags):
        command.main(["--repeats", "2", *flags])
        return self.page.read_text(encoding="utf-8")

    def _parts(self, quick):
        return {
            name: [replace(c, take=partial(self._take, name, c), prepare=list) for c in cases]
            for name, cases in parts(quick).items()
        }

    def _take(self, part, case):
        if self.taken.total() == self.fails_at:
            raise Failed("a peer broke")
        key = part, case.row, case.tasks
        cost = COSTS.get(case.row, 10) * (1 + 2 * self.taken[key])
        self.taken[key] += 1
        if (case.row, case.tasks) == ("chained", 100_000):
            cost *= 2
        figures = dict.fromkeys(("cpu_ms", "peak_mb", "ms", "cpu_us", "bytes", "seconds"), cost)
        figures["over_ideal"] = 1 if case.row == "CrewAI" else cost
        figures |= {"billed": cost * 1e3, "for_reviews": 0, "sent": 9e4, "cached": 0.75, "calls": 3}
        figures |= {"first_ms": cost, "least": 16}
        figures |= {"version": "1.2", "installed_mb": 30}
        return {"schedule": SCHEDULE, "runs": RUNS}.get(part, figures)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def test_the_page_gets_each_target_with_its_ratio_and_verdict(bench):
    page = bench.run()
    for row in (
        "Wall time, T(16) | the best peer, Agno | 0.400 | at most 1 | yes",
        "Billed input, T(16) | the best peer, Agno | 0.400 | at most 0.5 | yes",
        "Input read from the cache, T(16) | all its input | 0.750 | 0.8 to 1 | **no**",
        "CPU a task, T(200) | the best peer, Agno | 0.400 | at most 0.333 | **no**",
        "Calls for a goal of one task | 3 | 1.000 | at most 1 | yes",
        "16 equal tasks, by the command | the least possible | 1.250 | at most 1.1 | **no**",
        "its first request | a script's | 2.000 | at most 1.5 | **no**",
        "default schedule, with dependencies | the lower bound | 1.000 | at most 1.05 | yes",
        "CPU a model call, W(2000, 64) | the best peer, Agno | 0.400 | at most 0.5 | yes",
        "CPU a model call, W(2000, 64) | the httpx floor | 2.000 | at most 1.5 | **no**",
        "Peak memory, W(2000, 64) | the best peer, Agno | 0.400 | at most 0.8 | yes",
        "Wall time ÷ ideal, W(1000, 256) | the best peer, Agno | 0.400 | at most 0.6 | yes",
        "Import time | the best peer, Agno | 0.400 | at most 0.5 | yes",
        "1,000 tasks | LangGraph | 0.200 | at most 0.5 | yes",
        "10,000 tasks | LangGraph | 0.200 | at most 0.2 | yes",
        "100,000 tasks, flat | 1,000 tasks | 1.000 | at most 1.5 | yes",
        "100,000 tasks, chained | 1,000 tasks | 2.000 | at most 1.5 | **no**",
        "10,000 tasks | LangGraph with its checkpointer | 0.100 | at most 0.12 | yes",
        "`rounds` | the simulated schedule | 0.900 | 0.95 to 1.05 | **no**",
        "`pipelined` | the simulated schedule | 1.000 | 0.95 to 1.05 | yes",
        "1,000 runs at once | each run alone | 1.200 | at most 1.5 | yes",
        "10,000 runs in turn | after a tenth of them | 1.020 | at most 1.05 | yes",
    ):
        assert row in page


def test_the_page_gets_medians_ranges_and_a_chart_and_keeps_its_own_words(bench):
    before = bench.page.read_text(encoding="utf-8")
    page = bench.run()
    assert "on 2030-01-02 at commit abc1234, with a machine." in page
    assert "| Agno 1.2 | 10.0 (5.00 to 15.0) |" in page
    assert "| CrewAI 1.2, at W(200, 16) |" in page
    assert "| LangGraph, flat, a node for each task | 8.00 (4.00 to 12.0) |" in page
    assert "| `rounds`, real | 1.00 | 0.90 |" in page
    own_words = partial(re.sub, r"(?s)<!-- measured.*?<!-- end -->", "")
    assert own_words(page) == own_words(before)
    assert len(set(re.findall(r"<!-- measured: (\w+) -->\n\n[^<]", page))) >= 11
    words = list(ElementTree.parse(bench.picture).getroot().itertext())
    assert {"teamrunner", "Agno", "The wait, seconds", "4.00", "10.0"} <= set(words)
    assert "The default team" in words
    assert bench.run("--report") == page


def test_the_teams_table_says_who_ran_smaller_and_what_each_goes_without(bench):
    cells = "| 3 | 90.0 | 75% | 20.0 | 0 | 20.0 (10.0 to 30.0), at T(64) | Review, journal"
    assert cells in bench.run()


def test_the_schedule_that_is_judged_is_the_commands_default():
    assert DEFAULT_CONFIG["schedule"] == DEFAULT_SCHEDULE


@pytest.mark.parametrize("flags", [["--quick"], ["--only", "calls"], ["--report"]])
def test_a_quick_or_partial_run_leaves_the_docs_alone(bench, flags):
    before = bench.page.read_text(encoding="utf-8")
    assert bench.run(*flags) == before
    assert not bench.picture.exists()


def test_a_stopped_run_goes_on_and_takes_no_sample_twice(bench):
    bench.fails_at = 25
    with pytest.raises(Failed):
        bench.run()
    bench.fails_at = None
    bench.run()
    assert set(bench.taken.values()) == {2}
    assert bench.picture.exists()


def test_a_part_begins_afresh_on_request_or_after_a_change(bench):
    bench.run()
    bench.run("--only", "deltas", "--again")
    bench.setting = SETTING | {"stamp": "two", "commit": "def5678"}
    page = bench.run("--only", "runs")
    assert {part for (part, *_), count in bench.taken.items() if count == 4} == {"deltas", "runs"}
    assert "- `runs`: measured on 2030-01-02 at commit def5678" in page


@pytest.mark.parametrize(
    ("file", "afresh"),
    [
        ("teamrunner/core/state.py", True),
        ("benchmarks/team_model.py", True),
        ("benchmarks/compare/entrants.py", True),
        ("benchmarks/compare/environments.py", True),
        ("benchmarks/compare/parts.py", True),
        ("benchmarks/compare/tables.py", False),
    ],
)
def test_the_stamp_changes_with_whatever_decides_a_sample(file, afresh, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.compare.sampling.ROOT", tmp_path)
    (tmp_path / file).parent.mkdir(parents=True)
    shutil.copy(ROOT / file, tmp_path / file)
    before = current_setting()["stamp"]
    (tmp_path / file).write_text("changed = True")
    assert (current_setting()["stamp"] != before) is afresh


def test_cases_take_turns_and_a_slow_one_is_repeated_less(tmp_path, monkeypatch):
    order, seconds = [], {"a": 1, "b": 1, "slow": 40}
    clock = type("Clock", (), {"perf_counter": lambda: sum(map(seconds.get, order))})
    monkeypatch.setattr("benchmarks.compare.sampling.time", clock)
    cases = [Case(row, lambda row=row: order.append(row) or {}, list) for row in seconds]
    measure(Results(tmp_path / "results.json"), "part", cases, SETTING, repeats=3, patience=60)
    assert order == ["a", "b", "slow", "slow", "b", "a", "a", "b"]


def test_a_block_that_lost_its_end_does_not_swallow_the_next():
    page = "<!-- measured: a -->\nProse\n<!-- measured: b -->\n<!-- end -->\n"
    with pytest.raises(Failed, match="lacks <!-- measured: a -->"):
        fill(page, {"a": "new"})
