"""The ledger: its own books, a parent's, and credit that it lends to other processes."""

from hypothesis import given
from hypothesis import strategies as st

from teamrunner import Budget, Usage
from teamrunner.core.budget import NOTHING, Amount, Ledger

MOVES = st.tuples(st.sampled_from("abc"), st.sampled_from(["end", "die"]) | st.integers(1, 400))


def ledger_of(tokens, **options):
    return Ledger(Amount.allowed_by(Budget(max_total_tokens=tokens)), **options)


def lend(ledger, key, used, need):
    credit = ledger.lend(key, Amount(used), Amount(need), NOTHING, borrowers=3)
    return credit and credit.tokens


def test_a_reservation_takes_what_is_free_and_only_settling_takes_room():
    ledger = ledger_of(1_000, spent=[Usage(100)])
    ledger.reserve("a", Amount(500))
    assert (ledger.room.tokens, ledger.free.tokens) == (900, 400)
    ledger.settle(Usage(150), forfeited=Usage(50))
    assert ledger.release("a") == Amount(500)
    assert (ledger.room.tokens, ledger.free.tokens) == (700, 700)


def test_an_inner_ledger_keeps_to_both_limits_and_reserves_in_both():
    outer = ledger_of(1_000)
    inner = ledger_of(800, parent=outer, kept=lambda: Amount(100))
    outer.reserve("a", Amount(300))
    inner.reserve("b", Amount(200))
    assert (inner.room.tokens, inner.free.tokens, outer.free.tokens) == (800, 400, 500)
    inner.release("b")
    assert outer.free.tokens == 700


@given(st.lists(MOVES, min_size=10, max_size=40))
def test_borrowers_that_spend_all_their_credit_stay_within_the_budget(moves):
    ledger, used, spent = ledger_of(1_000), {}, 0
    for key, move in moves:
        before = used.pop(key, 0)
        if isinstance(move, int):
            used[key] = int(lend(ledger, key, before, move) or before)
            spent += used[key] - before
        else:
            held = ledger.release(key)
            ledger.settle(Usage(int(held.tokens) if move == "die" else before))
        assert spent <= 1_000


def test_a_borrower_waits_for_others_and_the_last_gets_what_is_left():
    ledger = ledger_of(1_000)
    assert lend(ledger, "a", 0, 700) == 700
    assert lend(ledger, "b", 0, 700) is None
    assert ledger.still_waits("b", NOTHING, Amount(700), NOTHING)
    assert lend(ledger, "a", 400, 700) == 1_000
