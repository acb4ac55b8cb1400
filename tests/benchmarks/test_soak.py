import json
import sys
from dataclasses import replace

import pytest
from pydantic_core import from_json

from benchmarks import soak, soak_gauges
from benchmarks.soak_gauges import Reading, growth
from benchmarks.soak_ledger import Ledger, wanted
from teamrunner import PlanError, current_call
from tests.support.postgres import program
from tests.support.teams import runner_of

pytestmark = pytest.mark.slow

STEADY = Reading(mb=60, objects=300_000, sockets=4, files=7, threads=2)


@pytest.fixture
def soaked(monkeypatch, capsys):
    """Run a tiny soak with no waits. Other tests share this process, so its gauges mean nothing."""
    monkeypatch.setattr("teamrunner.llm.client.backoff", lambda failures: 0)
    monkeypatch.setattr("teamrunner.llm.client.RateLimiter.pause", lambda rate, seconds: None)
    monkeypatch.setattr(soak_gauges, "read", lambda: STEADY)

    def run(*options):
        status = soak.main(["--in-turn", "4", "--at-once", "8", "--bursts", "1", *options])
        return status, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("options", [["--journal"], ["--backend", "trio"]])
def test_every_run_gets_its_own_output_through_every_kind_of_fault(soaked, options):
    status, report = soaked("--faults", "0.3", "--retries", "30", *options)
    assert (status, report["in_turn"]["right"], report["at_once"]["right"]) == (0, 4, 8)
    assert len(report["in_turn"]["faults"] | report["at_once"]["faults"]) == 8


@pytest.mark.parametrize("store", [[], ["--journal"], ["--postgres"]], ids=str)
def test_some_runs_wait_for_an_answer_and_some_draw_candidates(soaked, store, require):
    require("--postgres" not in store or program("postgres"), "postgres")
    status, report = soaked("--faults", "0", *store)
    assert (status, report["at_once"]["questions"], report["at_once"]["agreed"]) == (0, 2, 1)


def test_runs_whose_retries_ran_out_say_so_and_are_counted_apart(soaked):
    status, report = soaked("--faults", "0.7", "--retries", "0")
    assert (status, report["in_turn"]["lost"], report["at_once"]["lost"]) == (0, 0, 0)
    assert report["in_turn"]["gave_up"] + report["at_once"]["gave_up"] > 0


def test_the_soak_fails_if_runs_get_each_others_output(soaked, monkeypatch):
    goal_of = soak.goal_of
    monkeypatch.setattr(soak, "goal_of", lambda order: goal_of(3 if order == 1 else order))
    status, report = soaked("--faults", "0")
    assert (status, report["in_turn"]["right"], report["in_turn"]["lost"]) == (1, 3, 1)


@pytest.mark.anyio
async def test_the_ledger_finds_wrong_usage_other_failures_and_missing_runs(anyio_backend):
    async def worker(prompt):
        if current_call().context:
            raise RuntimeError("no fault of the model")
        return wanted(2)[0]

    ledger, runner = Ledger(), runner_of(worker)
    for failing in (False, True):
        ledger.enter(2, await runner.run_until_done("goal", tasks=["A"], context=failing))
    ledger.enter_error(2, PlanError("the plan is empty"))
    assert ledger.problems(4, {"calls": {"plan": 9}, "faults": {}}) == [
        "order 2: it counted 0 tokens, not 900",
        "order 2: it ended with max_rounds: None",
        "order 2: it raised PlanError('the plan is empty')",
        "4 of 4 runs were lost",
        "the results count (0, 0) tokens, and the server (1800, 900)",
        "the results count 4 calls, not 9 to 9",
    ]


@pytest.mark.parametrize(
    "risen", [{"mb": 64}, {"objects": 303_000}, {"sockets": 5}, {"files": 8}, {"threads": 3}]
)
def test_a_gauge_that_rose_is_named_even_if_it_fell_again(risen):
    [found] = growth(STEADY, [replace(STEADY, **risen), STEADY], "asyncio", sockets=4, threads=2)
    assert found.startswith(*risen)


@pytest.mark.skipif(sys.platform != "linux", reason="the gauges read /proc")
def test_the_gauges_see_kept_strings():
    before = soak_gauges.read()
    kept = [f"run {n}" for n in range(100_000)]
    assert soak_gauges.read().objects - before.objects > len(kept) / 2


@pytest.mark.skipif(sys.platform != "linux", reason="the gauges read /proc")
def test_the_gauges_pass_over_strings_that_only_pydantic_keeps():
    before = soak_gauges.read()
    from_json(json.dumps([f"run {n}" for n in range(100_000)]))
    assert soak_gauges.read().objects - before.objects < 1_000
