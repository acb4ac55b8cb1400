"""The workflow's side of a budget: the slices that calls hold never add up to more than is left."""

import math
from dataclasses import astuple

from teamrunner.core.budget import NOTHING, Amount, Budget
from teamrunner.core.commands import CallRequest, Purpose
from teamrunner.core.events import BudgetLeft, UsageReported
from teamrunner.core.state import RunState
from teamrunner.core.usage import Usage
from teamrunner.integrations.temporal.messages import Draw


class Purse:
    """The slices of the calls in flight, by activity id."""

    def __init__(self, state: RunState, budget: Budget) -> None:
        self._state = state
        self._asks: dict[str, CallRequest] = {}
        self._slices: dict[str, Amount] = {}
        self._waiting: set[str] = set()
        self._draws: dict[str, int] = {}
        spent = (*state.usage.values(), state.forfeited)
        limits = Amount.up_to(budget.max_total_tokens, budget.max_cost_usd, budget.max_calls)
        self._left = limits - sum(map(Amount.of, spent), NOTHING)

    def room(self) -> BudgetLeft:
        tokens, usd, calls = (None if n == math.inf else n for n in astuple(self._left))
        return BudgetLeft(tokens, usd, calls)

    def open(self, activity_id: str, ask: CallRequest) -> BudgetLeft:
        """Let a call draw. It holds nothing yet, or calls would wait for one that has no worker."""
        self._asks[activity_id] = ask
        self._draws[activity_id] = 0
        return self.room()

    def keeps_waiting(self, draw: Draw) -> bool:
        """Say whether the call has been told to wait, and nothing has changed for it."""
        return not draw.insists and draw.activity_id in self._waiting and self._must_wait(draw)

    def draw(self, draw: Draw) -> Amount | None:
        """Return the call's whole slice from now on, or `None` if it is to ask again later."""
        id_ = draw.activity_id
        # Its worker was taken for dead, or a later draw has overtaken this one.
        if id_ not in self._asks or draw.number < self._draws[id_]:
            return draw.used
        self._draws[id_] = draw.number
        if self._must_wait(draw):
            self._waiting.add(id_)
            self._slices[id_] = draw.used
            return None
        self._waiting.discard(id_)
        free = (self._free_for(id_) - draw.used) | NOTHING
        # Doubling spares a long tool loop most of its draws, and bounds what a death writes off.
        spare = draw.used & ((free - draw.need) | NOTHING) * (1 / (2 * len(self._asks)))
        self._slices[id_] = draw.used + (draw.need & free) + spare
        return self._slices[id_]

    def charge(self, spent: UsageReported) -> None:
        self._left -= Amount.of(spent.usage) + Amount.of(spent.forfeited or Usage())

    def close(self, activity_id: str) -> Amount:
        """Take a call's slice back, and return it."""
        del self._asks[activity_id], self._draws[activity_id]
        self._waiting.discard(activity_id)
        return self._slices.pop(activity_id, NOTHING)

    def _must_wait(self, draw: Draw) -> bool:
        id_ = draw.activity_id
        may_give_back = self._slices.keys() - self._waiting - {id_}
        return bool(may_give_back) and not (self._free_for(id_) - draw.used).covers(draw.need)

    def _free_for(self, activity_id: str) -> Amount:
        others = (amount for id_, amount in self._slices.items() if id_ != activity_id)
        free = self._left - sum(others, NOTHING)
        allowance = self._state.allowance
        if allowance and self._asks[activity_id].purpose is Purpose.WORK:
            return free - allowance.kept_for_reviews()
        return free


def written_off(held: Amount) -> UsageReported:
    """Count a call whose worker died as one call of unknown cost that spent its whole slice."""
    more_calls = max(math.floor(held.calls) - 1, 0)
    forfeited = Usage(math.ceil(held.tokens), calls=more_calls, cost_usd=held.usd)
    return UsageReported(Usage(calls=1, cost_usd=None), forfeited if held != NOTHING else None)
