import pytest

from benchmarks.schedule import Work, draw, simulated

# One worker is held up by "slow" while the other's "quick" is rejected once.
UNEVEN = Work({"slow": [10], "quick": [1, 2]}, {"slow": [], "quick": []})


@pytest.mark.parametrize(
    ("schedule", "reviewers", "seconds"),
    [("pipelined", 2, 10 + 3), ("rounds", 2, 10 + 3 + 2 + 0.6), ("rounds", 1, 10 + 3.3 + 2 + 0.6)],
)
def test_the_simulation_gives_the_times_that_can_be_worked_out(schedule, reviewers, seconds):
    assert simulated(UNEVEN, schedule, 2, reviewers) == pytest.approx(seconds)


@pytest.mark.parametrize("dependent", [False, True])
def test_pipelining_is_faster_than_rounds_and_no_faster_than_the_bound(dependent):
    work = draw(0, 40, dependent)
    pipelined, rounds = (simulated(work, name, 8, 8) for name in ("pipelined", "rounds"))
    assert work.lower_bound(8) - 1e-9 <= pipelined < rounds
