"""Following runs as they are stored.

A follower reads what is stored for itself. Once it has caught up, it takes new pages from its run's
`_Tail`, which it shares. One `Reader` for each store and event loop fills the tails. That has no
task of its own: one of the waiting followers does its work, so there is nothing to close.
"""

import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self
from weakref import WeakValueDictionary

import anyio

from teamrunner.core.events import Event

_POLL_SECONDS = 0.1
# Each poll that finds all runs quiet adds that much to the next pause, up to this many times.
_MOST_PAUSES = 5
# A follower that falls further behind than this reads for itself again.
_KEPT_EVENTS = 1_000
# To let other tasks run after each event would cost far more than the event does.
_EVENTS_PER_CHECKPOINT = 200


@dataclass(frozen=True, slots=True)
class EventPage:
    """What `Store.read` found. With no arguments, it says that there is no such run.

    Attributes:
        events: Stored events in order, from the cursor that was given.
        cursor: Where the next page begins. It rises, and only the store knows what it counts.
        started_at: The time of the run's first event, which tells it from a later run of its id.
        owned: Whether the run had an owner just before its events were read.
        more: Whether stored events were left for the next page.
    """

    events: Sequence[Event] = ()
    cursor: int = 0
    started_at: float | None = None
    owned: bool = False
    more: bool = False


NextPage = Callable[[str, EventPage], Awaitable[EventPage]]
Changed = Callable[[Mapping[str, int]], Awaitable[Collection[str]]]


@dataclass(eq=False)
class _Tail:
    """The latest pages of a running run, from the cursor `start` on.

    It is `closed` once the run has no owner or cannot be read. Its followers find out which.
    """

    run_id: str
    last: EventPage
    start: int
    pages: deque[EventPage] = field(default_factory=deque)
    closed: bool = False

    def add(self, page: EventPage) -> None:
        if page.cursor > self.last.cursor:
            self.pages.append(page)
        self.last, self.closed = page, not (page.owned or page.more)
        while len(self.pages) > 1 and sum(len(p.events) or 1 for p in self.pages) > _KEPT_EVENTS:
            self.start = self.pages.popleft().cursor

    def has_news(self, cursor: int) -> bool:
        return self.closed or self.last.cursor > cursor


class Reader:
    """Reads a store for all its followers in one thread."""

    def __init__(self, next_page: NextPage, changed: Changed) -> None:
        self._next_page = next_page
        self._changed = changed
        self._tails: WeakValueDictionary[tuple[str, float | None], _Tail] = WeakValueDictionary()
        self._waiting: dict[anyio.Event, tuple[_Tail, int]] = {}
        self._reads: dict[tuple[str, float | None, int], tuple[anyio.Event, list[EventPage]]] = {}
        self._leader: anyio.Event | None = None
        self._next_poll, self._pauses = 0.0, 0

    async def read(self, run_id: str, last: EventPage) -> EventPage:
        """Return the next page. Followers that start or lag together parse it once."""
        if reading := self._reads.get(key := (run_id, last.started_at, last.cursor)):
            await reading[0].wait()
            # A read that began before we asked cannot say that the run is over.
            for page in reading[1]:
                if page.owned or page.more:
                    return page
            return await self._next_page(run_id, last)
        done, pages = self._reads[key] = anyio.Event(), []
        try:
            pages.append(await self._next_page(run_id, last))
            return pages[0]
        finally:
            del self._reads[key]
            done.set()

    def tail(self, run_id: str, page: EventPage) -> _Tail:
        tail = self._tails.get(key := (run_id, page.started_at))
        if tail is None or tail.closed:
            tail = self._tails[key] = _Tail(run_id, page, page.cursor)
        return tail

    async def wait(self, tail: _Tail, cursor: int) -> None:
        """Return once the tail has passed the cursor or is closed."""
        while not tail.has_news(cursor):
            self._waiting[woken := anyio.Event()] = tail, cursor
            try:
                if self._leader is not None:
                    await woken.wait()
                if self._leader in (None, woken):
                    self._leader = woken
                    while not tail.has_news(cursor):
                        await self._poll()
            finally:
                del self._waiting[woken]
                if self._leader is woken:
                    self._leader = next(iter(self._waiting), None)
                    if self._leader:
                        self._leader.set()

    async def _poll(self) -> None:
        await anyio.sleep(max(0, self._next_poll - time.monotonic()))
        tails = {tail for tail, _ in self._waiting.values()}
        # Of two tails of one id, the one that is behind must not be passed over.
        cursors = {t.run_id: t.last.cursor for t in sorted(tails, key=lambda t: -t.last.cursor)}
        try:
            changed = await self._changed(cursors)
            for tail in tails:
                if tail.run_id in changed or tail.last.cursor != cursors[tail.run_id]:
                    await self._extend(tail)
        except Exception:
            # Each follower then meets the error itself, and all at once.
            for tail in tails:
                tail.closed = True
        finally:
            for woken, (tail, cursor) in self._waiting.items():
                if tail.has_news(cursor):
                    woken.set()
        moved = any(tail.last.cursor != cursors[tail.run_id] for tail in tails)
        self._pauses = 1 if moved else min(self._pauses + 1, _MOST_PAUSES)
        if not any(tail.last.more for tail in tails):
            self._next_poll = time.monotonic() + _POLL_SECONDS * self._pauses

    async def _extend(self, tail: _Tail) -> None:
        tail.add(await self.read(tail.run_id, tail.last))
        # The tails of a run that had no event yet are found by its start from now on.
        if not tail.closed:
            self._tails.setdefault((tail.run_id, tail.last.started_at), tail)


_readers: WeakValueDictionary[tuple[int, int], Reader] = WeakValueDictionary()


def reader_of(store: object, next_page: NextPage, changed: Changed) -> Reader:
    """Return the store's reader in this thread. It lasts as long as it has a follower."""
    return _readers.setdefault((id(store), threading.get_ident()), Reader(next_page, changed))


class Follower:
    """A run's events as they are stored. Unlike a generator, it needs no closing."""

    def __init__(self, find_reader: Callable[[], Reader], run_id: str, after: int) -> None:
        self._find_reader = find_reader
        self._reader: Reader | None = None
        self._run_id = run_id
        self._after = after
        self._page = EventPage(more=True)
        self._tail: _Tail | None = None
        # Both have the next event last. `_ready` is what comes before the next checkpoint.
        self._ready: list[Event] = []
        self._rest: list[Event] = []

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not self._ready:
            await self._refill()
        return self._ready.pop()

    async def _refill(self) -> None:
        await anyio.lowlevel.checkpoint()
        while not self._rest:
            self._page = page = await self._next_page()
            self._rest = [*reversed(page.events)]
            while self._rest and self._rest[-1].seq <= self._after:
                self._rest.pop()
        self._after = self._rest[0].seq
        self._ready = self._rest[-_EVENTS_PER_CHECKPOINT:]
        del self._rest[-_EVENTS_PER_CHECKPOINT:]

    async def _next_page(self) -> EventPage:
        reader = self._reader = self._reader or self._find_reader()
        page = self._page
        if tail := self._tail:
            await reader.wait(tail, page.cursor)
            if tail.start <= page.cursor < tail.last.cursor:
                return next(each for each in tail.pages if each.cursor > page.cursor)
        # Whatever an owner stores, it stores before it lets go.
        elif not (page.more or page.owned):
            raise StopAsyncIteration
        page = await reader.read(self._run_id, page)
        self._tail = reader.tail(self._run_id, page) if page.owned and not page.more else None
        return page
