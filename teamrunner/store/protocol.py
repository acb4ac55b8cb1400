"""`Store`: the few methods that each store implements, and all that is built on them."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import anyio

from teamrunner.core.errors import FatalError, TeamConfigError, TeamRunnerError
from teamrunner.core.events import Event, QuestionAnswered, RunEnded, RunStarted, StopReason
from teamrunner.core.inbox import (
    Message,
    already_answered,
    answer_message,
    cancel_message,
    check_before_sending,
    guidance_message,
    takes,
)
from teamrunner.core.limits import check_count
from teamrunner.core.questions import Question
from teamrunner.core.result import TeamRunResult, result_of
from teamrunner.core.state import RunState
from teamrunner.core.tasks import Verdict
from teamrunner.core.text import clean, quote
from teamrunner.store.blobs import BlobStore

RunStatus = Literal["running", "interrupted", "ended"]
# A follower's pause grows while its run is quiet, as it may be for days, awaiting a person.
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 0.5


class StoreError(FatalError):
    """A store cannot be read or written: it is full, damaged, too new or not a journal."""


class RunBusyError(TeamRunnerError):
    """The run has an owner, in this process or another."""


class UnknownRunError(TeamRunnerError):
    """The store holds no run with that id. The message names no other run."""


def busy(run_id: str) -> RunBusyError:
    return RunBusyError(f"run {quote(run_id)} is running; wait for it, follow it or stop it")


def unknown_run(run_id: str) -> UnknownRunError:
    # No suggestion: in a service the other runs are other tenants'.
    return UnknownRunError(f"no run {quote(run_id)} in the journal")


@dataclass(frozen=True, slots=True, kw_only=True)
class RunInfo:
    """A stored run. Times are those of its first and last events, in seconds since the epoch.

    Attributes:
        status: `ended` if its last event is `run_ended`; else `running` if it has an owner;
            else `interrupted`.
        stop_reason: `None` unless it has ended.
        parent: The run in the same store that made this one, through a team that is its member.
    """

    run_id: str
    status: RunStatus
    goal: str
    team: str
    started_at: float
    updated_at: float
    stop_reason: StopReason | None
    metadata: dict[str, Any]
    parent: str | None = None

    @classmethod
    def of(cls, run_id: str, first: Event, last: Event, *, owned: bool, parent: str | None) -> Self:
        """Describe a run by its first and last stored events."""
        assert isinstance(first, RunStarted)
        stop_reason = last.stop_reason if isinstance(last, RunEnded) else None
        return cls(
            run_id=run_id,
            status="ended" if stop_reason else "running" if owned else "interrupted",
            goal=first.goal,
            team=first.team,
            started_at=first.time,
            updated_at=last.time,
            stop_reason=stop_reason,
            metadata=first.metadata,
            parent=parent,
        )


@dataclass(frozen=True, slots=True)
class EventPage:
    """What `Store.read` found. With no arguments, it says that there is no such run.

    Attributes:
        events: Stored events in order, from the cursor that was given.
        cursor: Where the next page begins. Only the store knows what it counts.
        started_at: The time of the run's first event, which tells it from a later run of its id.
        owned: Whether the run had an owner just before its events were read.
        more: Whether stored events were left for the next page.
    """

    events: Sequence[Event] = ()
    cursor: int = 0
    started_at: float | None = None
    owned: bool = False
    more: bool = False


@dataclass(frozen=True, slots=True)
class InboxMessage:
    """An answer, guidance or a cancel, as the event it becomes. A run's are numbered from 1."""

    number: int
    message: Message


class Journal(Protocol):
    """The right to write one run, which `Store.take` gives its owner."""

    def append(self, events: Sequence[Event], acknowledge: int = 0) -> None:
        """Store the events as they are now, all or none, soon. It never blocks or raises.

        A run's first event is `run_started`. Text deltas are left out. `acknowledge` is the number
        of the last message that has now been acted on, and is stored with them or not at all.
        """

    async def flush(self) -> None:
        """Return once all that was appended is durable.

        Raises `StoreError` once a write has failed or the run has passed to another owner.
        Nothing that is appended later is stored.
        """

    async def receive(self) -> InboxMessage:
        """Wait for the next message, and return it within a second of its posting.

        The first is the one after the last that any owner acknowledged. To cancel the wait loses
        nothing. It may raise `StoreError` as `flush` does.
        """


class Store(ABC):
    """Where runs are kept, so that they outlive their process. Subclass it to write a store.

    A subclass implements `take`, `read`, `runs`, `remove`, `add_message`, `unread` and `blobs`,
    and gets the rest. Any method raises `StoreError` if the store cannot be used, and each that is
    about one stored run raises `UnknownRunError` if it is not there.
    """

    @abstractmethod
    def take(self, run_id: str, parent: str | None = None) -> AbstractAsyncContextManager[Journal]:
        """Become the only owner of a run, stored or new, or raise `RunBusyError`.

        A new run is listed with this `parent`. Leaving the block flushes, even if cancelled, and
        frees the run. So does the owner's death, at once or when its lease is over.
        """

    @abstractmethod
    async def read(self, run_id: str, cursor: int = 0) -> EventPage:
        """Return a run's stored events: from the first, or from the `cursor` of an earlier page."""

    @abstractmethod
    async def runs(self) -> list[RunInfo]:
        """Return every run that has a stored event, the latest to start first."""

    @abstractmethod
    async def remove(self, run_ids: Collection[str]) -> None:
        """Erase the events, messages and blobs of runs that the caller has taken, all or none."""

    @abstractmethod
    async def add_message(self, run_id: str, message: Message, key: str | None) -> bool:
        """Add to a stored run's inbox, durably; or return False if it has ever had this `key`."""

    @abstractmethod
    async def unread(self, run_id: str) -> list[InboxMessage]:
        """Return a stored run's messages that no owner has acknowledged, in order."""

    @abstractmethod
    def blobs(self, run_id: str) -> BlobStore:
        """Return a run's own blobs. Its owner puts each before the event that holds its key."""

    @abstractmethod
    async def read_account(self, name: str) -> tuple[int, bytes] | None:
        """Return an account's version and data, or `None` if it was never written."""

    @abstractmethod
    async def write_account(self, name: str, data: bytes, version: int) -> bool:
        """Durably replace the data of this version, which rises by 1; or else return False.

        An account that does not exist has version 0.
        """

    def local_files(self) -> list[Path]:
        """Return the store's files on this machine, to keep out of workspaces. It may block."""
        return []

    async def events(self, run_id: str) -> list[Event]:
        """Return the events that a run has stored so far."""
        return (await _read_all(self, checked_id(run_id)))[0]

    async def result(self, run_id: str) -> TeamRunResult:
        """Return a run's result, or its work so far. Raises `RunBusyError` while it runs."""
        events, owned = await _read_all(self, run_id := checked_id(run_id))
        if owned and not (events and isinstance(events[-1], RunEnded)):
            raise busy(run_id)
        return await anyio.to_thread.run_sync(lambda: result_of(RunState.fold(events)))

    def follow(self, run_id: str, after: int = 0) -> AsyncIterator[Event]:
        """Yield the events whose `seq` is above `after`: the stored ones, then live ones.

        It ends once the run has no owner and all are read. It may be abandoned at any point.
        """
        check_count("after", after, least=0)
        return _Follower(self, checked_id(run_id), after)

    async def questions(self, run_id: str) -> list[Question]:
        """Return a run's open questions, whether or not it is running."""
        return (await _state_with_unread(self, run_id)).open_questions()

    async def answer(self, run_id: str, question_id: str, value: str | Verdict) -> None:
        """Answer a question: an approval with a `Verdict`, and any other with text.

        A running run acts within a second, and a stopped one when it is resumed. Raises
        `InboxError` for an unknown question, a second answer or one of the wrong kind.
        """
        await send(self, run_id, answer_message(question_id, value))

    async def tell(self, run_id: str, text: str, task_id: str | None = None) -> None:
        """Give guidance to one task, or to all. Raises `InboxError` if nobody would read it."""
        await send(self, run_id, guidance_message(text, task_id))

    async def cancel(self, run_id: str) -> None:
        """Stop a run with `cancelled`, keeping its work. For one that has ended it does nothing."""
        await send(self, run_id, cancel_message())

    async def delete(self, run_id: str, *more: str) -> None:
        """Remove runs, all or none, and erase their events, messages and blobs.

        Their inner runs in this store go too, and what they kept of a workspace. Raises
        `RunBusyError` if one has an owner, and `StoreError` if they were removed but not erased.
        """
        firsts: dict[str, list[Event]] = {}
        async with AsyncExitStack() as taken:

            async def take_all(run_ids: list[str]) -> None:
                # Reading first refuses a damaged or unknown run before anything is touched.
                new = {id_: (await self.events(id_))[:1] for id_ in run_ids if id_ not in firsts}
                for id_ in new:
                    await taken.enter_async_context(self.take(id_))
                firsts.update(new)

            await take_all([checked_id(id_) for id_ in (run_id, *more)])
            await take_all(_inner_runs(await self.runs(), firsts))
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(_forget_copies, chain(*firsts.values()))
                await self.remove(list(firsts))


@asynccontextmanager
async def own(
    store: Store, run_id: str, *, create: bool = True, outer: tuple[str, float] | None = None
) -> AsyncIterator[tuple[Journal, list[Event]]]:
    """Take a run, and give its journal and its stored events: none, if it is new.

    Without `create`, a new run raises `UnknownRunError`. `outer` is the id and the start time of
    the run that makes this one, which becomes its parent if it is in this store.
    """
    run_id, parent = checked_id(run_id), None
    if not create:
        await _next_page(store, run_id, EventPage())
    if outer:
        with suppress(UnknownRunError):
            parent = outer[0] if (await store.read(outer[0])).started_at == outer[1] else None
    async with store.take(run_id, parent) as journal:
        stored = await store.events(run_id)
        if not (stored or create):
            raise unknown_run(run_id)
        yield journal, stored


async def post(store: Store, run_id: str, message: Message) -> None:
    """Add a message that has been checked. Of two answers, the first in the store counts."""
    key = message.question_id if isinstance(message, QuestionAnswered) else None
    if not await store.add_message(run_id, message, key):
        raise already_answered(key or "")


async def send(store: Store, run_id: str, message: Message) -> None:
    """Hold a message to the stored run, and add it if it has an effect. Raises `InboxError`."""
    state = await _state_with_unread(store, run_id)
    check_before_sending(state, message)
    if takes(state, message):
        await post(store, checked_id(run_id), message)


async def _state_with_unread(store: Store, run_id: str) -> RunState:
    # In this order, a message that the owner takes meanwhile is seen twice, and never missed.
    unread = await store.unread(run_id := checked_id(run_id))
    state = await anyio.to_thread.run_sync(RunState.fold, await store.events(run_id))
    for each in unread:
        if takes(state, each.message):
            state.apply(each.message)
    return state


def checked_id(run_id: object) -> str:
    if not isinstance(run_id, str):
        raise TeamConfigError(f"run_id must be text, not {type(run_id).__name__}")
    return clean(run_id)


async def _next_page(store: Store, run_id: str, last: EventPage) -> EventPage:
    page = await store.read(run_id, last.cursor)
    if last.started_at not in (None, page.started_at):
        raise UnknownRunError(f"run {quote(run_id)} was deleted while it was read")
    if page.started_at is None and not page.owned:
        raise unknown_run(run_id)
    return page


async def _read_all(store: Store, run_id: str) -> tuple[list[Event], bool]:
    """Return a run's events, and whether it had an owner just before the last were read."""
    events: list[Event] = []
    page = EventPage(more=True)
    while page.more:
        page = await _next_page(store, run_id, page)
        events += page.events
    return events, page.owned


class _Follower:
    """A run's events as they are stored. Unlike a generator, it needs no closing."""

    def __init__(self, store: Store, run_id: str, after: int) -> None:
        self._store = store
        self._run_id = run_id
        self._after = after
        self._page = EventPage(more=True)
        self._ready: deque[Event] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        await anyio.lowlevel.checkpoint()
        pause = _FIRST_PAUSE_SECONDS
        while not self._ready:
            # Whatever an owner stores, it stores before it lets go.
            if not (self._page.more or self._page.owned):
                raise StopAsyncIteration
            self._page = page = await _next_page(self._store, self._run_id, self._page)
            self._ready += (event for event in page.events if event.seq > self._after)
            if page.owned and not page.events:
                await anyio.sleep(pause)
                pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
        return self._ready.popleft()


def _inner_runs(runs: list[RunInfo], outer_ids: Collection[str]) -> list[str]:
    """Return the runs that these made, at any depth."""
    children = defaultdict(list)
    for run in runs:
        children[run.parent].append(run.run_id)
    found, waiting = [], list(outer_ids)
    while waiting:
        inner = children.pop(waiting.pop(), [])
        found += inner
        waiting += inner
    return found


def _forget_copies(firsts: Iterable[Event]) -> None:
    for first in firsts:
        if isinstance(first, RunStarted) and (copies := first.verification.copies):
            from teamrunner.workspace.git.user_folder import forget

            try:
                forget(copies)
            except OSError as error:
                raise StoreError(f"cannot remove the copies of {copies.folder}: {error}") from error
