"""Holding a budget as a ceiling: each model call reserves the most that it can cost."""

import math
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import anyio

from teamrunner.core.budget import NOTHING, Amount, Budget
from teamrunner.core.errors import BudgetExhausted
from teamrunner.core.usage import Usage

# Under a lower cap than this, a reply is not worth the price of its prompt.
_LEAST_CAP = 64

# A model client may itself run a team, whose calls must not wait for the call that they are in.
_ENCLOSING: ContextVar[tuple["Reservation", ...]] = ContextVar("teamrunner.reserved", default=())


@dataclass(slots=True, eq=False)
class Reservation:
    """Room for one model call with this output cap, until it is released."""

    meter: "Meter"
    cap: int
    amount: Amount

    def release(self) -> None:
        _ENCLOSING.set(tuple(held for held in _ENCLOSING.get() if held is not self))
        for meter in self.meter.chain:
            meter.release(self)


class Meter:
    """One run's spending. A reservation counts against the budgets of the runs around it too."""

    def __init__(self, budget: Budget | None, parent: "Meter | None") -> None:
        budget = budget or Budget()
        self._left = Amount.up_to(budget.max_total_tokens, budget.max_cost_usd, budget.max_calls)
        self._thread = threading.get_ident()
        if parent and parent._thread != self._thread:
            # Two event loops cannot wait for each other, so this one takes what is free now.
            self._left, parent = self._left & parent._free(), None
        self.chain: tuple[Meter, ...] = (self, *parent.chain) if parent else (self,)
        self._held: set[Reservation] = set()
        self._reserved = NOTHING
        self._freed: anyio.Event | None = None

    @property
    def room(self) -> Amount:
        """What is not yet spent, under the tightest budget around."""
        return _least(meter._left for meter in self.chain)

    @property
    def caps_cost(self) -> bool:
        return self.room.usd < math.inf

    def charge(self, usage: Usage) -> None:
        """Count against this run alone: a run around it hears of the usage itself."""
        self._left -= Amount.of(usage)

    async def reserve(
        self, most: Callable[[int], Amount], cap: int, kept: Callable[[], Amount]
    ) -> Reservation:
        """Reserve `most(cap)` and leave `kept()` free, or raise `BudgetExhausted`.

        A call that does not fit waits for those in flight, and then gets a lower cap.
        """
        root = self.chain[-1]
        while not (free := self._free() - kept()).covers(most(cap)):
            if root._held.issubset(_ENCLOSING.get()):
                cap = bisect_left(range(1, cap), True, key=lambda n: not free.covers(most(n)))
                if cap < _LEAST_CAP:
                    raise BudgetExhausted("the budget has no room for another model call")
                break
            root._freed = root._freed or anyio.Event()
            await root._freed.wait()
        reservation = Reservation(self, cap, most(cap))
        for meter in self.chain:
            meter._held.add(reservation)
            meter._reserved += reservation.amount
        _ENCLOSING.set((*_ENCLOSING.get(), reservation))
        return reservation

    def release(self, reservation: Reservation) -> None:
        self._held.remove(reservation)
        self._reserved = self._reserved - reservation.amount if self._held else NOTHING
        if self._freed:
            self._freed.set()
            self._freed = None

    def _free(self) -> Amount:
        return _least(meter._left - meter._reserved for meter in self.chain)


def _least(amounts: Iterator[Amount]) -> Amount:
    least = next(amounts)
    for amount in amounts:
        least &= amount
    return least
