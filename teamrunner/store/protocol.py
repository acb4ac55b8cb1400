"""`Store`: the few methods that each store implements, and all that is built on them."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakValueDictionary

import anyio
from anyio.lowlevel import current_token

from teamrunner.core.budget import Budget
from teamrunner.core.errors import (
    FatalError,
    InboxError,
    RunBusyError,
    TeamConfigError,
    TeamRunnerError,
)
from teamrunner.core.events import (
    Event,
    GuidanceGiven,
    QuestionAnswered,
    RunEnded,
    RunResumed,
    RunStarted,
    RunStopping,
)
from teamrunner.core.inbox import (
    Message,
    already_answered,
    answer_message,
    apply_unread,
    cancel_message,
    check_before_sending,
    guidance_message,
    takes,
)
from teamrunner.core.limits import check_count
from teamrunner.core.questions import Question
from teamrunner.core.result import TeamRunResult, result_of
from teamrunner.core.roster import Copies, Revision
from teamrunner.core.state import RESUMABLE, RunState
from teamrunner.core.tasks import Verdict
from teamrunner.core.text import clean, quote
from teamrunner.store import accounts
from teamrunner.store.blobs import BlobStore
from teamrunner.store.following import EventPage as EventPage
from teamrunner.store.following import Follower, reader_of
from teamrunner.store.listing import RunInfo as RunInfo
from teamrunner.store.listing import RunQuery, RunStatus

# How long, and how often, a resume asks again for a run whose owner is about to let go.
_HANDOVER_SECONDS = 5
_HANDOVER_PAUSE_SECONDS = 0.05
# A store remembers the state of this many runs, if they have this many events, for the inbox.
_KEPT_VIEWS, _LONG_RUN_EVENTS = 16, 200
# Each thread keeps memory of its own, and more would mostly wait for the GIL.
_THREADS_PER_PURPOSE = 3
_limiters: WeakValueDictionary[tuple[int, object, str], anyio.CapacityLimiter] = (
    WeakValueDictionary()
)


class StoreError(FatalError):
    """A store cannot be read or written: it is full, damaged, too new or not a journal."""


class UnknownRunError(TeamRunnerError):
    """The store holds no run with that id. The message names no other run."""


def busy(run_id: str) -> RunBusyError:
    return RunBusyError(f"run {quote(run_id)} is running; wait for it, follow it or stop it")


def unknown_run(run_id: str) -> UnknownRunError:
    # No suggestion: in a service the other runs are other tenants'.
    return UnknownRunError(f"no run {quote(run_id)} in the journal")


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

    A subclass implements the abstract methods, and gets the rest. Any method raises `StoreError` if
    the store cannot be used, and each that is about one stored run raises `UnknownRunError` if it
    is not there.
    """

    @abstractmethod
    def take(self, run_id: str, parent: str | None = None) -> AbstractAsyncContextManager[Journal]:
        """Become the only owner of a run, stored or new, or raise `RunBusyError`.

        A new run is listed with this `parent`. Leaving the block flushes, even if cancelled, and
        frees the run. So does the owner's death, at once or when its lease is over.
        """

    @abstractmethod
    async def read(self, run_id: str, cursor: int = 0) -> EventPage:
        """Return a run's stored events: from the first, or from the `cursor` of an earlier page.

        Find out `owned` before you read the events. An unknown run's `started_at` is `None`.
        """

    @abstractmethod
    async def find(self, query: RunQuery) -> list[RunInfo]:
        """Return what `query.select` would of all runs with an event. See `RunInfo.of`."""

    @abstractmethod
    async def remove(self, run_ids: Collection[str]) -> None:
        """Erase the events, messages and blobs of runs that the caller has taken, all or none."""

    @abstractmethod
    async def add_message(self, run_id: str, message: Message, key: str | None) -> bool:
        """Add to a stored run's inbox, durably; or return False if it has ever had this `key`."""

    @abstractmethod
    async def unread(self, run_id: str, after: int = 0) -> list[InboxMessage]:
        """Return in order a run's unacknowledged messages whose numbers are above `after`."""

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

    async def changed(self, cursors: Mapping[str, int]) -> Collection[str]:
        """Of runs that are followed, return at least those that have passed their cursor or have
        no owner. The others are not read."""
        return cursors.keys()

    def _watching(self, run_id: str) -> AbstractAsyncContextManager[None]:
        """Wrap an owned run, so that a store sees a cancellation which the run shields from."""
        return nullcontext()

    @cached_property
    def _views(self) -> dict[tuple[str, object], "_View"]:
        return {}

    async def runs(
        self,
        *,
        status: RunStatus | None = None,
        metadata: Mapping[str, Any] | None = None,
        parent: str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> list[RunInfo]:
        """Return the stored runs that match, the latest to start first. It reads no events.

        Args:
            status: Only runs of this status.
            metadata: Only runs whose metadata has each of these keys, with the same JSON value.
            parent: Only the inner runs of this run.
            limit: The most to return. A shorter page is the last.
            after: The `cursor` of the last run of the page before.
        """
        parent = None if parent is None else checked_id(parent)
        return await self.find(RunQuery.checked(status, metadata, parent, limit, after))

    async def info(self, run_id: str) -> RunInfo:
        """Return one run's status, goal and metadata. It reads no events."""
        for run in await self.find(RunQuery(run_id=(run_id := checked_id(run_id)))):
            return run
        raise unknown_run(run_id)

    async def events(self, run_id: str) -> list[Event]:
        """Return the events that a run has stored so far."""
        return (await _read_rest(self, checked_id(run_id), EventPage()))[0]

    async def result(self, run_id: str) -> TeamRunResult:
        """Return a run's result, or its work so far. Raises `RunBusyError` while it runs."""
        events, page = await _read_rest(self, run_id := checked_id(run_id), EventPage())
        if page.owned and not (events and isinstance(events[-1], RunEnded)):
            raise busy(run_id)
        state = await anyio.to_thread.run_sync(RunState.fold, events)
        if not state.is_over:
            apply_unread(state, [each.message for each in await self.unread(run_id)])
        result = await anyio.to_thread.run_sync(result_of, state)
        if state.is_cancelled and not state.is_over:
            return result.model_copy(update={"stop_reason": "cancelled"})
        return result

    def follow(self, run_id: str, after: int = 0) -> AsyncIterator[Event]:
        """Yield the events whose `seq` is above `after`: the stored ones, then live ones.

        It ends once the run has no owner and all are read. It may be abandoned at any point.
        Followers of one run are given the same objects, so do not change them.
        """
        check_count("after", after, least=0)
        reader = partial(reader_of, self, partial(_next_page, self), self.changed)
        return Follower(reader, checked_id(run_id), after)

    async def questions(self, run_id: str) -> list[Question]:
        """Return a run's open questions, whether or not it is running."""
        async with _viewing(self, run_id) as view:
            return view.state_for(None).open_questions()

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

    async def set_budget(self, account: str, budget: Budget) -> None:
        """Set the ceiling on all runs of an account together. What it has spent still counts.

        `Budget()` only counts. Raises `TeamConfigError` for `max_seconds`.
        """
        await accounts.set_budget(self, account, budget)

    async def account(self, account: str) -> accounts.AccountInfo:
        """Return an account's budget and spending. Raises `TeamConfigError` if it has no budget."""
        return await accounts.info(self, account)

    async def delete(self, run_id: str, *more: str) -> None:
        """Remove runs, all or none, and erase their events, messages and blobs.

        Their inner runs in this store go too, and what they kept of a workspace. Raises
        `RunBusyError` if one has an owner, and `StoreError` if they were removed but not erased.
        """
        copies: dict[str, set[Copies]] = {}
        async with AsyncExitStack() as taken:
            level = [checked_id(id_) for id_ in (run_id, *more)]
            while level:
                # Reading first refuses a damaged or unknown run before anything is touched.
                new = {id_: _copies_in(await self.events(id_)) for id_ in level}
                for id_ in new:
                    await taken.enter_async_context(self.take(id_))
                copies |= new
                inner = [run.run_id for id_ in level for run in await self.runs(parent=id_)]
                level = [id_ for id_ in inner if id_ not in copies]
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(_forget_copies, chain(*copies.values()))
                await self.remove(list(copies))
        for key in [key for key in list(self._views) if key[0] in copies]:
            self._views.pop(key, None)


def limiter_of(owner: object, purpose: str) -> anyio.CapacityLimiter:
    """Return what bounds an object's threads for one purpose, on this event loop."""
    if (limiter := _limiters.get(key := (id(owner), current_token(), purpose))) is None:
        limiter = _limiters[key] = anyio.CapacityLimiter(_THREADS_PER_PURPOSE)
    return limiter


async def local_files_of(store: Store | None) -> list[Path]:
    if store is None or type(store).local_files is Store.local_files:
        return []
    return await anyio.to_thread.run_sync(store.local_files, limiter=limiter_of(store, "files"))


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
    async with AsyncExitStack() as taken:
        journal = await _take_when_free(store, run_id, parent, taken)
        stored = await store.events(run_id)
        if not (stored or create):
            raise unknown_run(run_id)
        async with store._watching(run_id):  # noqa: SLF001
            yield journal, stored


async def _take_when_free(
    store: Store, run_id: str, parent: str | None, taken: AsyncExitStack
) -> Journal:
    """Wait briefly for an owner that is stopping, as whoever answers and then resumes may meet."""
    page, turn, deadline = EventPage(), None, anyio.current_time() + _HANDOVER_SECONDS
    while True:
        try:
            return await taken.enter_async_context(store.take(run_id, parent))
        except RunBusyError as error:
            refusal = error
        try:
            # An owner that has missed an answer may not have stored its stop yet.
            unread = await store.unread(run_id)
            events, page = await _read_rest(store, run_id, page)
        except UnknownRunError:
            raise refusal from None
        for event in events:
            if isinstance(event, RunStopping | RunEnded | RunResumed):
                turn = event
        answered = any(isinstance(each.message, QuestionAnswered) for each in unread)
        match turn:
            # A resume that came before a cancel must not undo it.
            case RunStopping("cancelled", interrupted=False) | RunEnded("cancelled", _, False):
                raise refusal
            case RunResumed() | None if not answered:
                raise refusal
        if anyio.current_time() > deadline:
            raise refusal
        await anyio.sleep(_HANDOVER_PAUSE_SECONDS if page.owned else 0)


async def post(store: Store, run_id: str, message: Message) -> None:
    """Add a message that has been checked. Of two answers, the first in the store counts."""
    key = message.question_id if isinstance(message, QuestionAnswered) else None
    if not await store.add_message(run_id, message, key):
        raise already_answered(key or "")


async def send(store: Store, run_id: str, message: Message, once: str | None = None) -> None:
    """Check a message against the stored run, and add it if it has an effect. Raises `InboxError`.

    Of all that are sent with the same `once`, only the first is added.
    """
    async with _viewing(store, run_id) as view:
        check_before_sending(state := view.state_for(message), message)
        has_effect = takes(state, message)
    if has_effect and once:
        await store.add_message(checked_id(run_id), message, once)
    elif has_effect:
        await post(store, checked_id(run_id), message)
        # The owner may have ended the run between our look at it and its last at the inbox.
        if isinstance(message, GuidanceGiven) and state.can_resume:
            over = (await store.info(run_id)).stop_reason not in (None, *RESUMABLE)
            if over and message in (each.message for each in await store.unread(run_id)):
                raise InboxError("the run ended before it read this; resume it with a message")


class _View:
    """A run as its senders see it. Each look reads only what is new, however long the run is."""

    def __init__(self) -> None:
        self.lock = anyio.Lock()
        self.forget()

    def forget(self) -> None:
        # Of events alone, since the messages come again as events.
        self.state: RunState | None = None
        self._page = EventPage()
        self._forget_messages()

    def _forget_messages(self) -> None:
        self._number, self._moved = 0, False
        self._answered: set[str] = set()
        self._others: list[Message] = []

    async def update(self, store: Store, run_id: str) -> None:
        # Only with a new batch can messages have been acknowledged.
        if self._moved:
            self._forget_messages()
        kept, cursor = self._number, self._page.cursor
        # In this order, a message that the owner takes meanwhile is seen twice, and never missed.
        for each in await store.unread(run_id, self._number):
            self._number = each.number
            if isinstance(each.message, QuestionAnswered):
                self._answered.add(each.message.question_id)
            else:
                self._others.append(each.message)
        events, self._page = await _read_rest(store, run_id, self._page)
        if events:
            self.state = await anyio.to_thread.run_sync(_folded, self.state, events)
        elif self.state is None:
            raise unknown_run(run_id)
        self._moved = self._page.cursor != cursor
        if self._moved and kept:
            await self.update(store, run_id)

    def state_for(self, message: Message | None) -> RunState:
        """Return the state, with the unread messages that bear on this one or on `questions`."""
        assert self.state
        state = copy(self.state)
        state.guidance = [*state.guidance]
        for each in self._others:
            if takes(state, each):
                if isinstance(each, GuidanceGiven):
                    state.guidance.append(each)
                elif isinstance(each, RunStopping):
                    state.stopping = each
        id_ = message.question_id if isinstance(message, QuestionAnswered) else None
        if id_ in self._answered:
            state.answered = self._answered
        elif message is None or (id_ and id_ not in state.questions and id_ not in state.answered):
            state.questions = {k: v for k, v in state.questions.items() if k not in self._answered}
        return state


def _folded(state: RunState | None, events: list[Event]) -> RunState:
    if state is None:
        return RunState.fold(events)
    for event in events:
        state.apply(event)
    return state


@asynccontextmanager
async def _viewing(store: Store, run_id: str) -> AsyncIterator[_View]:
    views, key = store._views, (run_id := checked_id(run_id), current_token())  # noqa: SLF001
    last = views.pop(key, None)
    view = views[key] = last or _View()
    try:
        async with view.lock:
            try:
                try:
                    await view.update(store, run_id)
                except UnknownRunError:
                    # Its id may be a new run's by now.
                    view.forget()
                    await view.update(store, run_id)
            except BaseException:
                view.forget()
                raise
            yield view
    finally:
        if not (view.state and view.state.seq >= _LONG_RUN_EVENTS):
            views.pop(key, None)
        for old in [key for key, each in list(views.items()) if each.state][:-_KEPT_VIEWS]:
            views.pop(old, None)


async def state_with_unread(store: Store, run_id: str) -> RunState:
    # In this order, a message that the owner takes meanwhile is seen twice, and never missed.
    unread = await store.unread(run_id := checked_id(run_id))
    # A run that is being deleted has an owner, and no event.
    if not (events := await store.events(run_id)):
        raise unknown_run(run_id)
    state = await anyio.to_thread.run_sync(RunState.fold, events)
    apply_unread(state, [each.message for each in unread])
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


async def _read_rest(store: Store, run_id: str, page: EventPage) -> tuple[list[Event], EventPage]:
    """Return all the events after a page, and the last page without its own."""
    events: list[Event] = []
    while True:
        page = await _next_page(store, run_id, page)
        events += page.events
        if not page.more:
            return events, replace(page, events=())


def _copies_in(events: Iterable[Event]) -> set[Copies]:
    """Return where a run has kept copies of its folder, which may have moved between resumes."""
    setups = (e.revision if isinstance(e, RunResumed) else e for e in events)
    places = (s.verification.copies for s in setups if isinstance(s, RunStarted | Revision))
    return {place for place in places if place}


def _forget_copies(places: Iterable[Copies]) -> None:
    for copies in places:
        from teamrunner.workspace.git.user_folder import forget

        try:
            forget(copies)
        except OSError as error:
            raise StoreError(f"cannot remove the copies of {copies.folder}: {error}") from error
