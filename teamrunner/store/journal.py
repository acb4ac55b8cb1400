"""The `Journal` of our own stores, and the `Writer` that serves all of a store's runs.

Each journal queues batches of events. The `Writer` commits all that are queued together, through
its `Backend`, and often has that look for messages and renew leases.
"""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, get_args

import anyio
import sniffio
from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from teamrunner.core.events import Event, TextDelta
from teamrunner.core.text import quote
from teamrunner.store.listing import Head, labels_of, summary_of
from teamrunner.store.protocol import InboxMessage, StoreError

T = TypeVar("T")

# How long events that nobody waits for may gather before they are committed.
_LINGER_SECONDS = 0.02
_FULL_BATCH_BYTES = 2**20
POLL_SECONDS = 0.2
_POSTED = threading.Lock()


class Backend(Protocol):
    """The database behind a `Writer`. Only the writer's threads call what blocks."""

    def write(self, batches: Sequence["Batch"]) -> None:
        """Store the batches in order. It calls `fail` for a run that it leaves out, or raises."""

    def poll(self, journals: dict[str, "BatchJournal"]) -> None:
        """Tell the journals of new messages, and renew their leases. They come and go meanwhile."""

    def close(self) -> None: ...

    async def message(self, run_id: str, number: int) -> InboxMessage: ...

    def explain(self, verb: str, error: Exception) -> StoreError: ...


@dataclass(frozen=True, slots=True)
class Summary:
    """What a run's first batch stores beside its events."""

    body: bytes
    started_at: float
    labels: list[bytes]


@dataclass(slots=True)
class Batch:
    """Events of one run that share a row, and the run's head before and after them.

    It grows until the writer has `taken` it, and is `settled` once it is stored or lost.
    """

    journal: "BatchJournal"
    before: Head
    head: Head
    summary: Summary | None = None
    lines: list[bytes] = field(default_factory=list)
    size: int = 0
    taken: bool = False
    settled: bool = False
    awaited: anyio.Event | None = None


def clocks() -> tuple[float, float]:
    """One of these stands still while the machine sleeps, and the other can be set back."""
    return time.monotonic(), time.time()


class BatchJournal:
    """One owner's `Journal`. It is made on the event loop, and is of use after `begin`."""

    def __init__(self, run_id: str, parent: str | None) -> None:
        self.run_id = run_id
        self.call_soon = _call_soon_here()
        # Why nothing may be added. It is no fault for an owner that only reads.
        self.refusal: Exception | None = None
        self.error: Exception | None = None
        self.failed = self.reported = False
        self._parent = parent
        self._last = Batch(self, Head(), Head(), taken=True, settled=True)
        self._received = self._posted = 0
        self._sure_until: tuple[float, float] | None = None
        self._closed = False

    def begin(self, writer: "Writer", head: Head, posted: int) -> None:
        """Resume from where the run was when it was taken."""
        self._writer = writer
        self._last.head, self._received = head, head.acknowledged
        self.heard_of(posted)

    def heard_of(self, posted: int) -> None:
        """Note that the run's inbox has at least this many messages."""
        with _POSTED:
            self._posted = max(self._posted, posted)

    @property
    def is_empty(self) -> bool:
        return not self._last.head.batches

    @property
    def is_abandoned(self) -> bool:
        return self.failed and self._last.settled

    @property
    def is_finished(self) -> bool:
        return self._closed and self._last.settled

    def leased(self, since: tuple[float, float], seconds: float) -> None:
        """Note that nobody can take the run for this long after these `clocks`."""
        self._sure_until = since[0] + seconds, since[1] + seconds

    def fail(self, error: Exception) -> None:
        """Store no more, since after a lost batch any later one would leave a gap."""
        self.failed, self.error = True, self.error or error

    def abandon(self, error: Exception) -> None:
        """Fail, and have nobody wait for what is pending, which may still be stored."""
        self.fail(error)
        with self._writer.mutex:
            (batch := self._last).settled = True
            self._writer.settled.notify_all()
        _wake([(batch.awaited, self)] if batch.awaited else [])

    def append(self, events: Sequence[Event], acknowledge: int = 0) -> None:
        kept = [event for event in events if type(event) is not TextDelta]
        if not (kept or acknowledge) or self.error:
            return
        try:
            if self.refusal:
                raise self.refusal
            # A value of the wrong type could be written, but not read back.
            lines = [_SERIALISERS[type(event)](event, warnings="error") for event in kept]
            summary = self._summary_of(kept[0]) if self.is_empty else None
        except Exception as error:
            self.error = error
            return
        with self._writer.mutex:
            if self._closed:
                self.error = StoreError(f"run {quote(self.run_id)} is no longer owned")
                return
            batch = self._last
            if batch.taken or batch.size > _FULL_BATCH_BYTES:
                self._last = batch = Batch(self, batch.head, batch.head, summary)
                self._writer.put(batch)
            batch.lines += lines
            batch.size += sum(map(len, lines))
            batch.head = batch.head.after(kept, batch.before.batches + 1, acknowledge)

    async def flush(self) -> None:
        # With nothing pending this must not yield: the runner flushes before every call.
        if committed := self.hurry():
            await committed.wait()
        # An owner that was frozen or cut off must not act until it knows that it still is one.
        while not (self.is_sure() or self.error):
            await self._writer.wait(self, self.is_sure)
        self.raise_error()

    async def receive(self) -> InboxMessage:
        def has_news() -> bool:
            return self._posted > self._received

        while not (has_news() or self.error):
            await self._writer.wait(self, has_news)
        self.raise_error()
        message = await self._writer.backend.message(self.run_id, self._received + 1)
        self._received = message.number
        return message

    def raise_error(self) -> None:
        if self.error:
            self.reported = True
            raise self._writer.backend.explain("write", self.error)

    def hurry(self) -> anyio.Event | None:
        """Have what is pending committed now, and return what is set once that is over."""
        with self._writer.mutex:
            batch = self._last
            if batch.settled:
                return None
            if batch.awaited is None:
                batch.awaited = anyio.Event()
                self._writer.hurry(batch)
            return batch.awaited

    def close(self) -> None:
        """Take no more events, and block until those taken are stored or lost."""
        with self._writer.mutex:
            self._closed = True
            self._writer.settled.wait_for(lambda: self._last.settled)

    def is_sure(self, seconds: float = 0) -> bool:
        """Say whether nobody can take the run for at least this long."""
        if (until := self._sure_until) is None or self._closed:
            return True
        return time.monotonic() + seconds < until[0] and time.time() + seconds < until[1]

    def _summary_of(self, first: Event) -> Summary:
        body = to_json(summary_of(first, self._parent))
        # Labels are of the metadata as it will be read back.
        return Summary(body, first.time, labels_of(from_json(body)["metadata"], self._parent))


class _Serialisers(dict[type, Callable[..., bytes]]):
    """For each kind of event, what writes the JSON of `to_json` without searching the union.

    Each is slow to make, and most runs meet few of the kinds.
    """

    def __missing__(self, kind: type) -> Callable[..., bytes]:
        if kind not in get_args(Event):
            raise KeyError(kind)
        return self.setdefault(kind, TypeAdapter(kind).serializer.to_json)


_SERIALISERS = _Serialisers()


class Writer:
    """The thread that commits for all of a store's runs. `mutex` guards all that is queued.

    It polls between commits or, if it `polls_apart`, in a second thread, which no commit delays.
    """

    def __init__(self, backend: Backend, *, polls_apart: bool = False) -> None:
        self.backend = backend
        self.mutex = threading.Lock()
        self.settled = threading.Condition(self.mutex)
        self.journals: dict[str, BatchJournal] = {}
        self._work = threading.Condition(self.mutex)
        self._queue: list[Batch] = []
        self._urgent = self._closing = False
        self._waiting: dict[anyio.Event, tuple[BatchJournal, Callable[[], bool]]] = {}
        self._next_poll = time.monotonic() + POLL_SECONDS
        self._polls_apart = polls_apart
        self._threads = [
            threading.Thread(target=target, name="teamrunner-journal", daemon=True)
            for target in ((self._run, self._keep_polling) if polls_apart else (self._run,))
        ]
        for thread in self._threads:
            thread.start()

    def put(self, batch: Batch) -> None:
        if not self._queue:
            self._work.notify()
        self._queue.append(batch)

    def hurry(self, batch: Batch) -> None:
        if not (batch.taken or self._urgent):
            self._urgent = True
            self._work.notify()

    async def wait(self, journal: BatchJournal, is_ready: Callable[[], bool]) -> None:
        """Return after a poll that finds this true, or the journal failed."""
        with self.mutex:
            self._waiting[woken := anyio.Event()] = journal, is_ready
        try:
            await woken.wait()
        finally:
            with self.mutex:
                del self._waiting[woken]

    @property
    def is_alive(self) -> bool:
        """False once it is stopped, and in a forked child."""
        return not self._closing and self._threads[0].is_alive()

    def stop(self) -> None:
        """Have the thread end. All its journals are closed by now, so nothing is queued."""
        with self.mutex:
            self._closing = True
            self._work.notify()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _run(self) -> None:
        with closing(self.backend):
            while not self._closing:
                if batches := self._next_batches():
                    self._commit(batches)
                if not self._polls_apart and time.monotonic() >= self._next_poll:
                    self._poll()

    def _keep_polling(self) -> None:
        while not self._closing:
            time.sleep(POLL_SECONDS)
            self._poll()

    def _next_batches(self) -> list[Batch]:
        with self.mutex:
            if not (self._queue or self._closing):
                self._work.wait(None if self._polls_apart else self._next_poll - time.monotonic())
            if self._queue:
                self._work.wait_for(lambda: self._urgent, _LINGER_SECONDS)
            batches, self._queue, self._urgent = self._queue, [], False
            for batch in batches:
                batch.taken = True
        return batches

    def _commit(self, batches: list[Batch]) -> None:
        sound = [batch for batch in batches if not batch.journal.failed]
        try:
            self.backend.write(sound)
        except Exception as error:
            for batch in sound:
                batch.journal.fail(error)
        with self.mutex:
            for batch in batches:
                batch.settled, batch.lines, batch.summary = True, [], None
            self.settled.notify_all()
        _wake([(batch.awaited, batch.journal) for batch in batches if batch.awaited])

    def _poll(self) -> None:
        try:
            self.backend.poll(self.journals)
        except Exception as error:
            # An owner that cannot hear a cancel must stop. What it has queued is still stored.
            for journal in list(self.journals.values()):
                journal.error = journal.error or error
        self._next_poll = time.monotonic() + POLL_SECONDS
        with self.mutex:
            waiting = list(self._waiting.items())
        _wake((woken, journal) for woken, (journal, ready) in waiting if journal.error or ready())


def _wake(waiting: Iterable[tuple[anyio.Event, BatchJournal]]) -> None:
    """Set the events from the writer's thread, with one call to each event loop."""
    by_loop = defaultdict(list)
    for event, journal in waiting:
        by_loop[journal.call_soon].append(event)
    for call_soon, events in by_loop.items():
        # A loop that has closed has nobody left to wake.
        with suppress(RuntimeError):
            call_soon(_set_all, events)


def _set_all(events: list[anyio.Event]) -> None:
    for event in events:
        event.set()


def _call_soon_here() -> Callable[..., Any]:
    """Return what lets any thread schedule a function on this loop. anyio's way would wait."""
    if sniffio.current_async_library() == "asyncio":
        return asyncio.get_running_loop().call_soon_threadsafe
    from trio.lowlevel import current_trio_token

    return current_trio_token().run_sync_soon


async def run_to_completion(function: Callable[[], T]) -> T:
    """Run a function in a thread, and let no cancellation through until it has returned."""
    with anyio.CancelScope(shield=True):
        if sniffio.current_async_library() != "asyncio":
            return await anyio.to_thread.run_sync(function)
        # anyio's shield does not hold against `Task.cancel`.
        future = asyncio.get_running_loop().run_in_executor(None, function)
        cancelled = None
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled:
            raise cancelled from future.exception()
    return future.result()
