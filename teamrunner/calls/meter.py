"""Holding a budget as a ceiling: each model call reserves the most that it can cost."""

import math
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field

import anyio
from anyio.lowlevel import EventLoopToken, current_token

from teamrunner.core.budget import NOTHING, Amount, Budget
from teamrunner.core.errors import BudgetExhausted
from teamrunner.core.usage import Usage

# Under a lower cap than this, a reply is not worth the price of its prompt.
_LEAST_CAP = 64
# A sync tool may run a team on an event loop of its own, which cannot wake the others.
_POLL_SECONDS = 0.05

# A model client may itself run a team, whose calls must not wait for the call that they are in.
_ENCLOSING: ContextVar[tuple["Reservation", ...]] = ContextVar("teamrunner.reserved", default=())


@dataclass(slots=True, eq=False)
class Reservation:
    """Room for one model call with this output cap, until it is released."""

    meter: "Meter"
    cap: int
    amount: Amount
    # How many model calls this one is inside.
    depth: int
    loop: EventLoopToken = field(default_factory=current_token)

    def release(self) -> None:
        _ENCLOSING.set(tuple(held for held in _ENCLOSING.get() if held is not self))
        self.meter._release(self)


class Meter:
    """One run's spending. A reservation counts against the budgets of the runs around it too.

    `kept` gives the part of `parent`'s budget that the call around this run must leave alone.
    A resumed run has `spent` some of its own budget already.
    """

    def __init__(
        self,
        budget: Budget | None,
        parent: "Meter | None",
        kept: Callable[[], Amount] = lambda: NOTHING,
        spent: Iterable[Usage] = (),
    ) -> None:
        budget = budget or Budget()
        self._left = Amount.up_to(budget.max_total_tokens, budget.max_cost_usd, budget.max_calls)
        for usage in spent:
            self.charge(usage)
        if parent:
            # That run stops counting when it ends, and this one may outlive it.
            self._left &= parent.room
        self._parent = parent
        self._kept = kept
        self._chain: tuple[Meter, ...] = (self, *parent._chain) if parent else (self,)
        self._held: set[Reservation] = set()
        self._reserved = NOTHING
        # All the meters of a chain share these. An event belongs to the event loop that made it.
        self._lock: threading.Lock = parent._lock if parent else threading.Lock()
        self._freed: dict[EventLoopToken, anyio.Event] = parent._freed if parent else {}

    @property
    def room(self) -> Amount:
        """What is not yet spent, under the tightest budget around."""
        return self._left & (self._parent.room - self._kept()) if self._parent else self._left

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
        in_flight = self._chain[-1]._held
        while True:
            await self._chain[-1]._top_up(most(cap) + kept())
            with self._lock:
                depth = len(in_flight.intersection(_ENCLOSING.get()))
                if (free := self._free() - kept()).covers(most(cap)):
                    return self._hold(Reservation(self, cap, most(cap), depth))
                # A call further out may be waiting for one inside it, so nobody waits outwards.
                if not (loops := {held.loop for held in in_flight if held.depth >= depth}):
                    cap = _lowered(cap, most, free)
                    return self._hold(Reservation(self, cap, most(cap), depth))
                freed = self._freed.setdefault(loop := current_token(), anyio.Event())
            with anyio.move_on_after(None if loops == {loop} else _POLL_SECONDS):
                await freed.wait()

    async def _top_up(self, need: Amount) -> None:
        """Ask for more, in a meter that holds only a slice of its budget."""

    def _hold(self, reservation: Reservation) -> Reservation:
        for meter in self._chain:
            meter._held.add(reservation)
            meter._reserved += reservation.amount
        _ENCLOSING.set((*_ENCLOSING.get(), reservation))
        return reservation

    def _release(self, reservation: Reservation) -> None:
        with self._lock:
            for meter in self._chain:
                meter._held.remove(reservation)
                meter._reserved = meter._reserved - reservation.amount if meter._held else NOTHING
            if freed := self._freed.pop(reservation.loop, None):
                freed.set()

    def _free(self) -> Amount:
        free = self._left - self._reserved
        return free & (self._parent._free() - self._kept()) if self._parent else free


def _lowered(cap: int, most: Callable[[int], Amount], free: Amount) -> int:
    cap = bisect_left(range(1, cap), True, key=lambda n: not free.covers(most(n)))
    if cap < _LEAST_CAP:
        raise BudgetExhausted("the budget has no room for another model call")
    return cap
