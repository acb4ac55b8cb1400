"""Accounts: one ceiling on many runs, in any number of processes, kept in one row of a store.

A process writes what its calls may cost into the row before it makes them, and what they did cost
afterwards. So whenever it dies, the row counts all that it can have spent.
"""

import random
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Protocol

import anyio
from anyio.lowlevel import EventLoopToken, current_token
from pydantic import TypeAdapter

from teamrunner.calls.call import HomeLoop
from teamrunner.calls.task_group import plain_task_group
from teamrunner.core.budget import NOTHING, ONE_CALL, UNLIMITED, Amount, Budget, Ledger
from teamrunner.core.errors import BudgetExhausted, FatalError, TeamConfigError, describe
from teamrunner.core.limits import checked_id
from teamrunner.core.text import quote
from teamrunner.core.usage import Usage

# A process that has not renewed its hold for this long is taken for dead, and nobody waits for it.
# A wrong clock can so stop a run early, but never lets one pass the ceiling.
HOLD_SECONDS = 20.0
_RENEW_SECONDS = 5.0
_POLL_SECONDS = 0.1
# Until then a process that was only frozen can come back, and settle what it held.
_FORGET_SECONDS = 3_600
_CLOSING_SECONDS = 10
_Confirm = Callable[[], Coroutine[Any, Any, None]]


class AccountRows(Protocol):
    """What accounts need of a store."""

    async def read_account(self, name: str) -> tuple[int, bytes] | None: ...

    async def write_account(self, name: str, data: bytes, version: int) -> bool: ...


@dataclass(frozen=True, slots=True)
class Spend:
    """What counts towards the limits of a `Budget`. A cost that is unknown counts as 0."""

    total_tokens: int = 0
    cost_usd: float = 0.0
    calls: int = 0


@dataclass(frozen=True, slots=True)
class AccountInfo:
    """An account's ceiling, and the three amounts that count against it.

    Attributes:
        spent: What its runs have reported.
        forfeited: What was reserved for calls that ended uncounted, as at a kill.
        reserved: The most that the calls in flight can cost.
    """

    budget: Budget
    spent: Spend
    forfeited: Spend
    reserved: Spend


@dataclass(slots=True)
class _Hold:
    """One process's part. With its totals so far here, a write that is repeated counts once."""

    reserved: Amount = NOTHING
    spent: Amount = NOTHING
    forfeited: Amount = NOTHING
    until: float = 0.0


@dataclass(slots=True)
class _Row:
    budget: Budget
    spent: Amount = NOTHING
    forfeited: Amount = NOTHING
    holds: dict[str, _Hold] = field(default_factory=dict)

    def reserved(self, now: float) -> tuple[Amount, Amount]:
        """Return what live processes hold, and what dead ones did."""
        holds = self.holds.values()
        live = sum((hold.reserved for hold in holds if hold.until > now), NOTHING)
        return live, sum((hold.reserved for hold in holds if hold.until <= now), NOTHING)

    def forfeit_expired_holds(self, now: float) -> None:
        for id_, hold in list(self.holds.items()):
            if hold.until + _FORGET_SECONDS < now:
                self.forfeited += self.holds.pop(id_).reserved


@cache
def _json() -> TypeAdapter[_Row]:
    return TypeAdapter(_Row)


async def _read(store: AccountRows, name: str) -> tuple[int, _Row]:
    if (found := await store.read_account(name)) is None:
        raise TeamConfigError(
            f"the account {quote(name)} has no budget; check its name, or give it one with "
            "store.set_budget(account, Budget(...))"
        )
    return found[0], _parsed(name, found[1])


def _parsed(name: str, data: bytes) -> _Row:
    try:
        return _json().validate_json(data)
    except ValueError:
        raise FatalError(f"the account {quote(name)} is damaged; restore the store") from None


async def _write(store: AccountRows, name: str, row: _Row, version: int) -> bool:
    if not (written := await store.write_account(name, _json().dump_json(row), version)):
        # Or two processes could keep meeting.
        await anyio.sleep(random.random() / 100)
    return written


async def set_budget(store: AccountRows, name: str, budget: Budget) -> None:
    name = checked_id("account", name)
    if not isinstance(budget, Budget):
        raise TeamConfigError(f"budget must be a Budget, not {type(budget).__name__}")
    if budget.max_seconds is not None:
        raise TeamConfigError(
            "an account limits tokens, cost and calls; give max_seconds in each run's budget="
        )
    done = False
    while not done:
        version, data = await store.read_account(name) or (0, b"")
        row = _parsed(name, data) if version else _Row(budget)
        done = bool(version) and row.budget == budget
        done = done or await _write(store, name, replace(row, budget=budget), version)
    if account := _OPEN.get((id(store), name, current_token())):
        await account.sync()


async def create(store: AccountRows, name: str) -> None:
    """Make an account that only counts, unless there is one of this name."""
    if await store.read_account(name) is None:
        await _write(store, name, _Row(Budget()), 0)


async def info(store: AccountRows, name: str) -> AccountInfo:
    _, row = await _read(store, checked_id("account", name))
    live, dead = row.reserved(time.time())
    amounts = (row.spent, row.forfeited + dead, live)
    spends = (Spend(round(each.tokens), float(each.usd), round(each.calls)) for each in amounts)
    return AccountInfo(row.budget, *spends)


@dataclass(slots=True, eq=False)
class _Request:
    """A call that wants `need`, and must leave `kept`. `room` is what there was for it."""

    need: Amount
    kept: Amount
    answered: anyio.Event
    room: Amount = NOTHING
    error: Exception | None = None


class _Account:
    """An account as all the runs on one event loop use it. One write serves all that wait."""

    def __init__(self, store: AccountRows, name: str) -> None:
        self.runs = 0
        # What all others have left of the ceiling, as the row last said.
        self._room = NOTHING
        self._store, self._name, self._id = store, name, secrets.token_hex(6)
        self._ledger = Ledger(UNLIMITED)
        self._forfeited = NOTHING
        self._written = _Hold()
        self._waiting: dict[Hashable, _Request] = {}
        self._changed = anyio.Event()
        self._serving, self._syncing = anyio.Lock(), anyio.Lock()
        self._begun = self._done = 0

    @property
    def room(self) -> Amount:
        return self._room - self._ledger.spent - self._forfeited

    def ask(self, key: Hashable, need: Amount, kept: Amount) -> _Request:
        self._waiting[key] = request = _Request(need, kept, anyio.Event())
        self._changed.set()
        return request

    def settle(self, spent: Amount, forfeited: Amount) -> None:
        self._ledger.spent += spent
        self._forfeited += forfeited
        self._changed.set()

    def release(self, key: Hashable) -> Amount:
        """End a reservation, or the wait for one. Return what it held."""
        self._waiting.pop(key, None)
        self._changed.set()
        return self._ledger.release(key)

    async def serve(self) -> None:
        """Keep the row up to date. Each run does this, and one of them at a time has the turn."""
        async with self._serving:
            try:
                while True:
                    with anyio.move_on_after(_POLL_SECONDS if self._waiting else _RENEW_SECONDS):
                        await self._changed.wait()
                    self._changed = anyio.Event()
                    try:
                        await self.sync()
                    except Exception as error:
                        for request in self._waiting.values():
                            request.error = error
                            request.answered.set()
                        self._waiting.clear()
            finally:
                self._changed.set()

    async def sync(self) -> None:
        """Return once the row has all that has happened here so far."""
        begun = self._begun
        async with self._syncing:
            if self._done <= begun:
                self._begun += 1
                while not await self._exchange():
                    pass
                self._done = self._begun

    async def _exchange(self) -> bool:
        """Report our spending, and reserve for those that wait. False if another wrote first."""
        version, row = await _read(self._store, self._name)
        now, ledger = time.time(), self._ledger
        old = row.holds.pop(self._id, None)
        counted = self._written = old or replace(self._written, reserved=NOTHING)
        new = _Hold(ledger.reserved, ledger.spent, self._forfeited, now + HOLD_SECONDS)
        row.spent += new.spent - counted.spent
        row.forfeited += new.forfeited - counted.forfeited
        row.forfeit_expired_holds(now)
        others, dead = row.reserved(now)
        room = Amount.allowed_by(row.budget) - row.spent - row.forfeited - dead
        answers = self._answers(room, others)
        new.reserved = sum((need for _, need in answers.values()), new.reserved)
        settled = (new.spent, new.forfeited) == (counted.spent, counted.forfeited)
        # A hold goes only after a write that added nothing to it, which is safe to repeat.
        if new.reserved != NOTHING or not settled:
            row.holds[self._id] = new
            fresh = new.until - counted.until < _RENEW_SECONDS / 2
            due = not (settled and fresh and new.reserved == counted.reserved)
        else:
            due = old is not None
        if due and not await _write(self._store, self._name, row, version):
            return False
        self._written, self._room = new, room + new.spent + new.forfeited
        for key, (left, need) in answers.items():
            if request := self._waiting.pop(key, None):
                ledger.reserve(key, need)
                request.room = left
                request.answered.set()
        return True

    def _answers(self, room: Amount, others: Amount) -> dict[Hashable, tuple[Amount, Amount]]:
        """Return the room and the reservation of each call, in turn, up to one that must wait."""
        answers: dict[Hashable, tuple[Amount, Amount]] = {}
        free = room - others - self._ledger.reserved
        # A call further out may be waiting for one inside it, so nobody waits outwards.
        deepest = max(map(_depth_of, self._ledger.reservations), default=-1)
        if others != NOTHING:
            deepest = max(deepest, 0)
        for key in sorted(self._waiting, key=_depth_of, reverse=True):
            request, depth = self._waiting[key], _depth_of(key)
            left, hopeless = free - request.kept, not (room - request.kept).covers(ONE_CALL)
            if not (left.covers(request.need) or hopeless) and deepest >= depth:
                break
            answers[key] = left, (need := NOTHING if hopeless else (request.need & left) | NOTHING)
            if not hopeless:
                free, deepest = free - need, max(deepest, depth)
        return answers


def _depth_of(key: Hashable) -> int:
    """Return how many model calls a `Reservation` is inside."""
    return getattr(key, "depth", 0)


_OPEN: dict[tuple[int, str, EventLoopToken], _Account] = {}


class RunAccount:
    """One run's side of its account: the `Account` of its `Ledger`."""

    def __init__(self, account: _Account, name: str, confirm: _Confirm) -> None:
        self.name = name
        self._account, self._confirm = account, confirm
        self._loop = HomeLoop()
        self._keys: set[Hashable] = set()
        # The calls of users' executors that were counted as they began, and not yet in the run.
        self._prepaid = 0
        self._closed = False

    @property
    def room(self) -> Amount:
        return self._account.room + ONE_CALL * self._prepaid

    async def reserve(self, key: Hashable, need: Amount, kept: Amount) -> Amount:
        if self._closed:
            raise BudgetExhausted("the run around this call has ended, and its account is closed")
        request = self._loop.run(self._ask, key, need, kept)
        await self._loop.wait_for(request.answered.wait)
        if request.error:
            raise FatalError(f"cannot use the account: {describe(request.error)}")
        # The wait may have been an outage, in which another process took the run.
        await self._loop.wait_for(self._confirm)
        return request.room

    def _ask(self, key: Hashable, need: Amount, kept: Amount) -> _Request:
        self._keys.add(key)
        return self._account.ask(key, need, kept)

    def release(self, key: Hashable) -> None:
        if key in self._keys:
            self._keys.remove(key)
            self._loop.run(self._account.release, key)

    async def prepay(self) -> None:
        key = object()
        try:
            if not (await self.reserve(key, ONE_CALL, NOTHING)).covers(ONE_CALL):
                raise BudgetExhausted("the account has no room for another call")
            self._loop.run(self._add_prepaid, 1)
        finally:
            self.release(key)

    def refund(self) -> None:
        if not self._closed:
            self._loop.run(self._add_prepaid, -1)

    def _add_prepaid(self, calls: int) -> None:
        self._prepaid += calls
        self._account.settle(ONE_CALL * calls, NOTHING)

    def settle(self, usage: Usage, forfeited: Usage | None) -> None:
        self._account.settle(Amount.of(usage), Amount.of(forfeited) if forfeited else NOTHING)

    def close(self) -> None:
        # What is still held is a stray thread's or task's, whose cost the run will never hear.
        self._closed = True
        while self._keys:
            self._account.settle(NOTHING, self._account.release(self._keys.pop()))


@asynccontextmanager
async def open_account(
    store: AccountRows, name: str, confirm: _Confirm
) -> AsyncIterator[RunAccount]:
    """Let a run spend from an account. Raises `TeamConfigError` if that has no budget.

    `confirm` raises unless the run is still this process's.
    """
    key = (id(store), name, current_token())
    account = _OPEN[key] = _OPEN.get(key) or _Account(store, name)
    account.runs += 1
    run = RunAccount(account, name, confirm)
    try:
        await account.sync()
        async with plain_task_group() as group:
            group.start_soon(account.serve, name="teamrunner account")
            yield run
            group.cancel_scope.cancel()
    finally:
        run.close()
        account.runs -= 1
        if last := not account.runs:
            del _OPEN[key]
        # If the store cannot be reached, what we hold there counts as spent.
        with anyio.move_on_after(_CLOSING_SECONDS, shield=True), suppress(Exception):
            await account.sync()
            if last:
                await account.sync()
