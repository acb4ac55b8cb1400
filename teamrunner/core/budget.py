"""Budgets, and the ledger that holds spending to them: reserve, settle, release."""

import math
from collections.abc import Awaitable, Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Protocol

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import check_count, check_not_huge, check_seconds
from teamrunner.core.usage import Usage


@dataclass(frozen=True, slots=True)
class Budget:
    """The most that a run or an account may spend. A limit not above 0 raises `TeamConfigError`.

    Built-in sessions never pass it. Other executors reserve nothing, so their calls in flight can.

    Attributes:
        max_total_tokens: Input and output tokens, cached ones included.
        max_cost_usd: Dollars. Every model's price must be known.
        max_calls: Model calls, and calls of other executors.
        max_seconds: Running time, after which the calls in flight are cancelled.
    """

    max_total_tokens: int | None = None
    max_cost_usd: float | None = None
    max_calls: int | None = None
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        for name in ("max_total_tokens", "max_calls"):
            if (count := getattr(self, name)) is not None:
                check_count(name, count)
        check_seconds("max_seconds", self.max_seconds)
        check_not_huge("max_cost_usd", cost := self.max_cost_usd)
        if cost is not None and (type(cost) not in (int, float) or not 0 < cost < math.inf):
            raise TeamConfigError(f"max_cost_usd must be dollars above 0, or None, not {cost!r}")


@dataclass(frozen=True, slots=True)
class Amount:
    """Tokens, dollars and calls. Where there is no limit, the room left is infinite."""

    tokens: float = 0
    usd: float = 0
    calls: float = 0

    @classmethod
    def of(cls, usage: Usage) -> "Amount":
        return cls(usage.total_tokens, usage.cost_usd or 0, usage.calls)

    @classmethod
    def up_to(cls, *limits: float | None) -> "Amount":
        """Make an amount of limits on tokens, dollars and calls, where `None` is no limit."""
        return cls(*(math.inf if limit is None else limit for limit in limits))

    @classmethod
    def allowed_by(cls, budget: Budget | None) -> "Amount":
        if budget is None:
            return UNLIMITED
        return cls.up_to(budget.max_total_tokens, budget.max_cost_usd, budget.max_calls)

    def limits(self) -> tuple[float | None, float | None, float | None]:
        """The inverse of `up_to`, for JSON, which has no infinity."""
        tokens, usd, calls = (
            None if n == math.inf else n for n in (self.tokens, self.usd, self.calls)
        )
        return tokens, usd, calls

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens + other.tokens, self.usd + other.usd, self.calls + other.calls)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens - other.tokens, self.usd - other.usd, self.calls - other.calls)

    def __mul__(self, times: float) -> "Amount":
        return Amount(self.tokens * times, self.usd * times, self.calls * times)

    def __or__(self, other: "Amount") -> "Amount":
        """The greater of each."""
        return Amount(
            max(self.tokens, other.tokens), max(self.usd, other.usd), max(self.calls, other.calls)
        )

    def __and__(self, other: "Amount") -> "Amount":
        """The lesser of each."""
        return Amount(
            min(self.tokens, other.tokens), min(self.usd, other.usd), min(self.calls, other.calls)
        )

    def covers(self, need: "Amount") -> bool:
        """Say whether there is this much room. A limit that is used up covers nothing."""
        fits = need.tokens <= self.tokens and need.usd <= self.usd and need.calls <= self.calls
        return fits and min(self.tokens, self.usd, self.calls) > 0

    def fits_in(self, room: "Amount") -> float:
        """Return how many times this amount fits in `room`."""
        pairs = ((self.tokens, room.tokens), (self.usd, room.usd), (self.calls, room.calls))
        return min(0 if left <= 0 else left / each if each else math.inf for each, left in pairs)


NOTHING = Amount()
ONE_CALL = Amount(calls=1)
# Stands in for the spending of a run that could not afford its first call.
A_SMALL_CALL = Amount(tokens=2_000, usd=0.005, calls=1)
UNLIMITED = Amount(math.inf, math.inf, math.inf)


class Account(Protocol):
    """A ceiling that a run shares with others, as that run sees it. Any thread may use it."""

    name: str

    @property
    def room(self) -> Amount:
        """What is not yet spent."""

    async def reserve(self, key: Hashable, need: Amount, kept: Amount) -> Amount:
        """Hold `need` if it fits beside `kept`, or else what does once no call is in flight.

        Returns the room that there was. Whatever happens, `release` must follow.
        """

    def release(self, key: Hashable) -> None: ...

    def settle(self, usage: Usage, forfeited: Usage | None) -> None: ...

    async def prepay(self) -> None:
        """Count a call that cannot reserve, but is sure to be made. Raises `BudgetExhausted`."""

    def refund(self) -> None:
        """Take back a `prepay`, as that call is about to be settled."""


class Ledger:
    """What has been spent of a limit, and what is reserved for the calls in flight.

    A call reserves the most that it can cost, out of what is `free`; settles what it did cost; and
    then releases its reservation. So calls at once cannot pass the limit together.

    A ledger can draw on another one:

    - In one process that is its `parent`, in which its reservations count too. `kept` gives the
      part of the parent's budget that it must leave alone.
    - Across processes it spends only its `credit`, which the other ledger holds as one reservation
      (see `lend`). Its `top_up` asks for more, and is awaited by whoever waits for room.

    With an `account`, its own or its parent's, a call that fits here must then reserve there too.
    """

    def __init__(
        self,
        limit: Amount,
        spent: Iterable[Usage] = (),
        parent: "Ledger | None" = None,
        kept: Callable[[], Amount] = lambda: NOTHING,
        account: Account | None = None,
    ) -> None:
        self.spent = sum(map(Amount.of, spent), NOTHING)
        # The parent stops counting when its run ends, and this run may outlive that one.
        self.limit = limit & (parent.own_room + self.spent) if parent else limit
        self.parent = parent
        self.account: Account | None = account or (parent.account if parent else None)
        self._own_account = account
        self.reservations: dict[Hashable, Amount] = {}
        self.reserved = NOTHING
        self.credit = UNLIMITED
        self.top_up: Callable[[Amount], Awaitable[None]] | None = None
        self._kept = kept
        self._waiting: set[Hashable] = set()

    @property
    def root(self) -> "Ledger":
        """The outermost ledger of this process, which has the reservations of all inside it."""
        return self.parent.root if self.parent else self

    @property
    def room(self) -> Amount:
        """What is not yet spent, under the tightest budget around."""
        room = self.limit - self.spent
        if self._own_account:
            room &= self._own_account.room
        return room & (self.parent.room - self._kept()) if self.parent else room

    @property
    def own_room(self) -> Amount:
        """`room` without the account, whose ceiling may change at any time."""
        room = self.limit - self.spent
        return room & (self.parent.own_room - self._kept()) if self.parent else room

    @property
    def kept_in_account(self) -> Amount:
        """What the runs around this one need of the account that it spends from."""
        if self._own_account or not self.parent:
            return NOTHING
        return self._kept() + self.parent.kept_in_account

    @property
    def free(self) -> Amount:
        """What can be reserved now."""
        free = (self.limit & self.credit) - self.spent - self.reserved
        return free & (self.parent.free - self._kept()) if self.parent else free

    @property
    def caps_cost(self) -> bool:
        return self.room.usd < math.inf

    def reserve(self, key: Hashable, amount: Amount) -> None:
        """Hold `amount` for `key`, in place of what it held. The caller has seen that it fits."""
        self.reserved += amount - self.reservations.get(key, NOTHING)
        self.reservations[key] = amount
        if self.parent:
            self.parent.reserve(key, amount)

    def settle(self, usage: Usage, forfeited: Usage | None = None) -> None:
        """Count what was spent, in this ledger alone: the parent's run is told of it too."""
        self.spent += Amount.of(usage)
        if forfeited:
            self.spent += Amount.of(forfeited)
        if self._own_account:
            self._own_account.settle(usage, forfeited)

    def release(self, key: Hashable) -> Amount:
        """End the reservation of `key`, if it has one, and return what it held."""
        held = self.reservations.pop(key, NOTHING)
        # Starting again from nothing drops the rounding errors of dollars.
        self.reserved = self.reserved - held if self.reservations else NOTHING
        self._waiting.discard(key)
        if self.parent:
            self.parent.release(key)
        return held

    def lend(
        self, key: Hashable, used: Amount, need: Amount, kept: Amount, borrowers: int
    ) -> Amount | None:
        """Reserve credit for another process's ledger, which has `used` some and has more `need`.

        Returns its whole credit from now on, which is short of the need only if no other borrower
        can give any back. `None` means that it keeps only `used`, and is to ask again later.
        """
        if self._must_wait(key, used + need + kept):
            self._waiting.add(key)
            self.reserve(key, used)
            return None
        self._waiting.discard(key)
        free = (self._free_for(key) - kept - used) | NOTHING
        # Doubling spares a long tool loop most of its requests, and bounds what a crash forfeits.
        spare = used & ((free - need) | NOTHING) * (1 / (2 * borrowers))
        # Whole tokens and calls add up exactly.
        spare = Amount(math.floor(spare.tokens), spare.usd, math.floor(spare.calls))
        self.reserve(key, credit := used + (need & free) + spare)
        return credit

    def still_waits(self, key: Hashable, used: Amount, need: Amount, kept: Amount) -> bool:
        """Say whether `lend` has told this borrower to wait, and would only say so again."""
        return key in self._waiting and self._must_wait(key, used + need + kept)

    def _must_wait(self, key: Hashable, total: Amount) -> bool:
        may_give_back = self.reservations.keys() - self._waiting - {key}
        return bool(may_give_back) and not self._free_for(key).covers(total)

    def _free_for(self, key: Hashable) -> Amount:
        return self.free + self.reservations.get(key, NOTHING)
