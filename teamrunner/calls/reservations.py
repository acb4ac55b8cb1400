"""Waiting for room in a ledger, to reserve the most that a model call can cost."""

import math
import threading
from bisect import bisect_left
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import cast

import anyio
from anyio.lowlevel import EventLoopToken, current_token

from teamrunner.core.budget import Amount, Ledger
from teamrunner.core.errors import BudgetExhausted

# Under a lower cap than this, a reply is not worth the price of its prompt.
_LEAST_CAP = 64
# A sync tool may run a team on an event loop of its own, which cannot wake the others.
_POLL_SECONDS = 0.05
# Sums of dollars round differently in two ledgers, and a credit of $0 covers nothing.
_MARGIN = Amount(usd=1e-9)

# Held to change a ledger's reservations, which the event loops of several threads may share.
_LOCK = threading.Lock()
# What the calls that wait for room wait on, by root ledger and event loop.
_RELEASED: dict[tuple[Ledger, EventLoopToken], anyio.Event] = {}
# A model client may itself run a team, whose calls must not wait for the call that they are in.
_ENCLOSING: ContextVar[tuple["Reservation", ...]] = ContextVar("teamrunner.reserved", default=())


@dataclass(slots=True, eq=False)
class Reservation:
    """Room in a ledger for one model call with this output cap, until it is released."""

    ledger: Ledger
    cap: int
    amount: Amount
    # How many model calls this one is inside.
    depth: int
    loop: EventLoopToken

    def release(self) -> None:
        """Give the room back. What the call cost must have been settled first."""
        _ENCLOSING.set(tuple(held for held in _ENCLOSING.get() if held is not self))
        if self.ledger.account:
            self.ledger.account.release(self)
        with _LOCK:
            self.ledger.release(self)
            if released := _RELEASED.pop((self.ledger.root, self.loop), None):
                released.set()


async def reserve(
    ledger: Ledger, most: Callable[[int], Amount], cap: int, kept: Callable[[], Amount]
) -> Reservation:
    """Reserve `most(cap)` and leave `kept()` free, or raise `BudgetExhausted`.

    A call that does not fit waits for those in flight, and then gets a lower cap.
    """
    held = await _reserve_in(ledger, most, cap, kept)
    if account := ledger.account:
        try:
            room = await account.reserve(held, held.amount, kept() + ledger.kept_in_account)
            if not room.covers(held.amount):
                held.cap = _lowered(held.cap, most, room)
                held.amount = most(held.cap)
        except BaseException:
            held.release()
            raise
    return held


async def _reserve_in(
    ledger: Ledger, most: Callable[[int], Amount], cap: int, kept: Callable[[], Amount]
) -> Reservation:
    root, loop = ledger.root, current_token()
    in_flight = cast(dict[Reservation, Amount], root.reservations)
    while True:
        if root.top_up:
            await root.top_up(most(cap) + kept())
        need = most(cap)
        with _LOCK:
            depth = sum(held in in_flight for held in _ENCLOSING.get())
            fits = (free := ledger.free - kept()).covers(need)
            # A call further out may be waiting for one inside it, so nobody waits outwards.
            loops = set() if fits else {held.loop for held in in_flight if held.depth >= depth}
            if not loops:
                if not fits:
                    need = most(cap := _lowered(cap, most, free))
                ledger.reserve(reservation := Reservation(ledger, cap, need, depth, loop), need)
                _ENCLOSING.set((*_ENCLOSING.get(), reservation))
                return reservation
            released = anyio.Event()
            if loop in loops:
                released = _RELEASED.setdefault((root, loop), released)
        with anyio.move_on_after(None if loops == {loop} else _POLL_SECONDS):
            await released.wait()


def _lowered(cap: int, most: Callable[[int], Amount], free: Amount) -> int:
    cap = bisect_left(range(1, cap), True, key=lambda n: not free.covers(most(n)))
    if cap < _LEAST_CAP:
        raise BudgetExhausted("the budget has no room for another model call")
    return cap


def borrowing_ledger(room: Amount, borrow: Callable[[Amount, Amount], Awaitable[Amount]]) -> Ledger:
    """Make a ledger that draws on one in another process, which has `room` left.

    `borrow(used, need)` asks that ledger's `lend` until it gives a credit, and returns it.
    """
    ledger, loop, asking = Ledger(room), current_token(), anyio.Lock(fast_acquire=True)
    unlimited = Amount(*(math.inf if limit is None else 0 for limit in room.limits()))

    async def top_up(need: Amount) -> None:
        if current_token() != loop:
            await anyio.to_thread.run_sync(partial(anyio.from_thread.run, top_up, need, token=loop))
            return
        async with asking:
            with _LOCK:
                if ledger.free.covers(need):
                    return
                # The lender takes back the rest as soon as it hears, so none of it may be spent.
                used = ledger.spent + ledger.reserved
                ledger.credit = used | unlimited
            ledger.credit = await borrow(used, need + _MARGIN) | unlimited

    ledger.credit, ledger.top_up = unlimited, top_up
    return ledger
