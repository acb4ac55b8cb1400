"""The workflow's account of a budget, under any order of draws, ends and deaths."""

from hypothesis import given
from hypothesis import strategies as st

from teamrunner import Budget, TeamConfig, TeamRole, Usage
from teamrunner.core.budget import Amount
from teamrunner.core.commands import CallRequest, Purpose
from teamrunner.core.events import RunStarted, UsageReported
from teamrunner.core.roster import MemberInfo
from teamrunner.core.state import RunState
from teamrunner.integrations.temporal.messages import Draw
from teamrunner.integrations.temporal.purse import Purse, written_off

SEAT = MemberInfo("worker", TeamRole.WORKER)
MOVES = st.tuples(st.sampled_from("abc"), st.sampled_from(["end", "die"]) | st.integers(1, 400))


def purse_of(tokens):
    started = RunStarted("goal", "team", TeamConfig(), (SEAT,), (), None, {})
    return Purse(RunState(started, ()), Budget(max_total_tokens=tokens))


def enter(purse, id_):
    purse.open(id_, CallRequest(Purpose.WORK, SEAT, None, 1, ""))


def draw(purse, id_, used, need, number=1):
    asked = Draw(activity_id=id_, number=number, used=Amount(used), need=Amount(need))
    return (granted := purse.draw(asked)) and granted.tokens


@given(st.lists(MOVES, min_size=10, max_size=40))
def test_calls_that_spend_all_that_they_are_given_stay_within_the_budget(moves):
    purse, used, spent = purse_of(1_000), {}, 0
    for id_, move in moves:
        if id_ not in used:
            enter(purse, id_)
            used[id_] = 0
        if isinstance(move, int):
            granted = int(draw(purse, id_, used[id_], move) or used[id_])
            spent, used[id_] = spent + granted - used[id_], granted
        else:
            held, reported = purse.close(id_), UsageReported(Usage(used.pop(id_)))
            purse.charge(written_off(held) if move == "die" else reported)
        assert spent <= 1_000


def test_a_call_waits_for_others_and_then_gets_what_is_left():
    purse = purse_of(1_000)
    enter(purse, "a"), enter(purse, "b")
    assert draw(purse, "a", 0, 700) == 700
    assert draw(purse, "b", 0, 700) is None
    assert draw(purse, "a", 400, 700) == 1_000


def test_a_late_draw_gets_nothing_and_takes_nothing_back():
    purse = purse_of(1_000)
    enter(purse, "a")
    assert draw(purse, "a", 0, 700, number=2) == 700
    assert draw(purse, "a", 0, 100, number=1) == 0
    assert purse.close("a").tokens == 700
    assert draw(purse, "a", 50, 100, number=3) == 50
