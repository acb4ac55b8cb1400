"""A running run's side of its inbox."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from teamrunner.core.errors import InboxError
from teamrunner.core.events import Notice, RunStopping
from teamrunner.core.inbox import Message, check_before_sending, held_a_secret, without_secrets
from teamrunner.core.state import RunState
from teamrunner.runner.opening import OpenRun
from teamrunner.store.protocol import InboxMessage, StoreError, post


def run_has_ended() -> InboxError:
    return InboxError("the run has ended, and with no store it cannot be resumed")


class Inbox:
    """Hands each message to `deliver` once and in order, with its number in the store.

    `deliver` returns False once the run is ending, and what is stored then waits for its resume.
    With a store, what is sent in this process goes through the store too. Its order there decides
    between two answers, so that whoever is not refused has given the answer that counts.
    """

    def __init__(
        self, run: OpenRun, deliver: Callable[[Message, int], bool], warn: Callable[[Notice], None]
    ) -> None:
        self._state: RunState = run.state
        self._run_id, self._journal = run.request.run_id, run.journal
        self._store = run.request.setup.store if run.journal else None
        self._deliver, self._warn, self._mask = deliver, warn, run.mask
        self._delivered = run.unread[-1].number if run.unread else 0

    async def send(self, message: Message) -> None:
        """Return once the run has the message, or its store has. Raises `InboxError`."""
        check_before_sending(self._state, message)
        message = self._masked(message)
        if not (self._store and self._journal):
            if not (self._deliver(message, 0) or isinstance(message, RunStopping)):
                raise run_has_ended()
            return
        await self._journal.flush()
        await post(self._store, self._run_id, message)
        await self.read()

    async def read(self) -> None:
        """Deliver all that has been posted by now."""
        if self._store:
            self._take(await self._store.unread(self._run_id))

    async def undelivered(self) -> list[Message]:
        """Return what came as the run was ending. It stays in the store, for a follow-up."""
        # If the store is down, writing the run's end will say so.
        with suppress(StoreError):
            posted = await self._store.unread(self._run_id) if self._store else ()
            return [self._masked(each.message) for each in posted if each.number > self._delivered]
        return []

    async def listen(self) -> None:
        """Deliver messages as they come, until cancelled. Raises `StoreError`."""
        while self._journal:
            self._take([await self._journal.receive()])

    def _take(self, posted: Iterable[InboxMessage]) -> None:
        for each in posted:
            is_new = each.number > self._delivered
            if is_new and self._deliver(self._masked(each.message), each.number):
                self._delivered = each.number

    def _masked(self, message: Message) -> Message:
        if (masked := without_secrets(message, self._mask)) != message:
            self._warn(held_a_secret())
        return masked
