"""Asking a person from inside a call, about a plan, a tool call or anything else alike.

The call reports the question, and waits until the scheduler lets it continue with the answer.
"""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from traceback import format_exception
from typing import Any, NoReturn

import anyio

from teamrunner.calls.call import (
    ActiveCall,
    Decide,
    HomeLoop,
    is_used_up,
    waits_inside,
)
from teamrunner.calls.interception import INTERCEPTORS, through
from teamrunner.calls.log import logger
from teamrunner.calls.task_group import Bell, plain_task_group
from teamrunner.core import events as ev
from teamrunner.core.errors import FatalError, InboxError, PlanRefused, leaves
from teamrunner.core.inbox import answer_message, check_message
from teamrunner.core.questions import Answer, AskedQuestion, Question
from teamrunner.core.stages import CallRequest
from teamrunner.core.state import RunState
from teamrunner.core.tasks import PlannedTask, TaskStatus, TeamTask
from teamrunner.core.text import quote

_Keys = tuple[str, ...]
MAX_TASKS_SHOWN = 10
# An approver that takes longer is taken to be a person, and its call gives up its slot.
_PATIENCE_SECONDS = 0.2
_APPROVED_BEFORE = " This same call was approved before an interruption, and may have run."


class LeftOpen(Exception):
    """An approver leaves its question for the inbox."""


async def ask_later(request: object) -> NoReturn:
    """Give this as `approver` or `approve_plan`, to leave each question open for `answer`.

    An approver of your own may `return await ask_later(request)` for those that it cannot decide.
    """
    raise LeftOpen("ask_later needs a run, in which the question can be answered")


@dataclass(slots=True)
class _Wait:
    """One question that a call waits for, and whether an approver is at it, and for how long."""

    keys: _Keys
    deciding: bool
    slow: bool = False


@dataclass(slots=True)
class _Caller:
    """One call: its tool calls under way, its questions, and what it last said of waiting."""

    running: set[_Keys] = field(default_factory=set)
    waits: dict[str, _Wait] = field(default_factory=dict)
    asked: dict[str, int] = field(default_factory=Counter)
    announced: tuple[tuple[str, ...], bool] | None = None
    changed: Bell = field(default_factory=Bell)
    clock_is_stopped: bool = False

    @property
    def only_waits(self) -> bool:
        """Whether it has a question, and so has each of its tool calls under way."""
        keys = [wait.keys for wait in self.waits.values()]
        asking = {each[:depth] for each in keys for depth in range(len(each) + 1)}
        return bool(keys) and asking >= self.running

    def set_clock(self, call: ActiveCall) -> None:
        """Stop the clock only while all waits, so that a tool beside a question can time out."""
        if call.clock and self.only_waits != self.clock_is_stopped:
            self.clock_is_stopped = not self.clock_is_stopped
            call.clock.add_pauses(1 if self.clock_is_stopped else -1)


class RunMessenger:
    """The `Messenger` of one run's calls.

    Args:
        state: The run's, which its driver keeps up to date. It calls `wake` for `call_continued`.
        emit: Takes an event to the scheduler.
        flush: Returns once all that was emitted is durable.
        send: Takes an approver's answer the way that any other comes, so that only one counts.
    """

    def __init__(
        self,
        state: RunState,
        emit: Callable[[ev.Event, CallRequest | None], None],
        flush: Callable[[], Awaitable[None]],
        send: Callable[[ev.QuestionAnswered], Awaitable[None]],
    ) -> None:
        self._state = state
        self._emit, self._flush, self._send = emit, flush, send
        self._loop = HomeLoop()
        self._guided = Bell()
        self._stopped = False
        self._standing_by: anyio.TaskInfo | None = None
        # By the id of the call.
        self._callers: defaultdict[str | None, _Caller] = defaultdict(_Caller)

    def wake(self, call_id: str | None) -> None:
        if caller := self._callers.get(call_id):
            caller.changed.ring()

    def end(self, call_id: str) -> None:
        """Let go of what a call that has ended still waits for, in a thread or a stray task."""
        if caller := self._callers.pop(call_id, None):
            caller.changed.ring()

    async def stand_by(self) -> None:
        """Run this beside the calls, so that it is cancelled when they all are."""
        self._standing_by = anyio.get_current_task()
        try:
            await anyio.sleep_forever()
        finally:
            self._stop()

    @property
    def _is_cancelled(self) -> bool:
        task = self._standing_by
        return task.has_pending_cancellation() if task else self._stopped

    def _stop(self) -> None:
        """Say why the calls are cancelled, unless the run has a reason already."""
        self._emit(ev.RunStopping("cancelled", None, interrupted=True), None)
        self._standing_by, self._stopped = None, True
        # No cancellation reaches a wait in another thread.
        for caller in self._callers.values():
            caller.changed.ring()

    def tool_began(self, call_id: str, keys: _Keys) -> None:
        self._callers[call_id].running.add(keys)

    def tool_ended(self, call_id: str, keys: _Keys) -> None:
        if caller := self._callers.get(call_id):
            caller.running.discard(keys)
            if caller.waits:
                self._loop.run(caller.changed.ring)

    def asked_in(self, call_id: str) -> Sequence[AskedQuestion]:
        return self._state.asked_in.get(call_id, ())

    def wake_listeners(self) -> None:
        self._guided.ring()

    async def guidance(self, call: ActiveCall, start: int) -> tuple[list[ev.GuidanceGiven], int]:
        async def read() -> tuple[list[ev.GuidanceGiven], int]:
            state = self._state
            return state.guidance_for(call.request.task_id, start), len(state.guidance)

        return await self._loop.wait_for(read) if start < len(self._state.guidance) else ([], start)

    async def wait_for_guidance(self, start: int) -> None:
        async def wait() -> None:
            while start >= len(self._state.guidance):
                await self._guided.wait()

        await self._loop.wait_for(wait)

    def other_tasks(self, call: ActiveCall) -> list[TeamTask]:
        return self._loop.run(other_tasks, self._state, call.request.task_id)

    async def tell(self, call: ActiveCall, note: ev.GuidanceGiven) -> None:
        tell = partial(self._loop.wait_for, self._tell, call, note)
        await through(INTERCEPTORS.get(), lambda each, on: each.note(call, note, on), tell)

    async def _tell(self, call: ActiveCall, note: ev.GuidanceGiven) -> None:
        # A call that starts again leaves its notes again, perhaps for a task that is done by now.
        left = (each for each in self._state.guidance if each.call == call.id)
        if not any((each.text, each.for_task) == (note.text, note.for_task) for each in left):
            await self._record_note(call, note)

    async def _record_note(self, call: ActiveCall, note: ev.GuidanceGiven) -> None:
        check_message(self._state, note)
        self._emit(note, call.request)
        await self._flush()

    async def ask(
        self, call: ActiveCall, question: Question, keys: _Keys, decide: Decide | None
    ) -> Answer:
        """Return the answer: the stored one, the approver's or the inbox's, whichever is first."""
        put: Callable[[Decide | None], Awaitable[Answer]]
        put = partial(self._loop.wait_for, self._ask, call, question, keys)
        for each in reversed(INTERCEPTORS.get()):
            put = partial(each.question, call, question, proceed=put)
        return await put(decide)

    async def _ask(
        self, call: ActiveCall, question: Question, keys: _Keys, decide: Decide | None
    ) -> Answer:
        request, questions = call.request, self._state.questions
        caller = self._callers[request.id]
        stored = questions.get(id_ := question.id)
        taken = stored.taken if stored else 0
        if stored and stored.answer is not None:
            decide = None
        caller.waits[id_] = wait = _Wait(keys, deciding=decide is not None)
        answer = None
        try:
            caller.set_clock(call)
            self._emit(ev.QuestionAsked(question, keys), request)
            await self._flush()
            async with plain_task_group() as group:
                if decide:
                    group.start_soon(self._decide, call, question, decide, wait, caller)
                # The call's other tool calls, which start with this one, must count as running.
                await anyio.lowlevel.checkpoint()
                while not ((asked := questions.get(id_)) and asked.taken > taken):
                    if asked is None or self._callers.get(request.id) is not caller:
                        raise FatalError("the call ended before its question was answered")
                    if self._stopped:
                        await anyio.lowlevel.checkpoint_if_cancelled()
                        raise InboxError("the run stopped before the question was answered")
                    caller.set_clock(call)
                    if not self._announce(request, caller):
                        await caller.changed.wait()
                        # A wait that was woken and cancelled at once must not say that it waits.
                        await anyio.lowlevel.checkpoint_if_cancelled()
                answer = asked.answer
                group.cancel_scope.cancel()
        finally:
            del caller.waits[id_]
            caller.announced = None
            caller.set_clock(call)
            if answer is None:
                # A shutdown may get here first, and must not pass for giving up on the question.
                if self._is_cancelled:
                    self._stop()
                self._emit(ev.CallContinued(id_, answered=False), request)
            # What is left may be all that the call now does.
            if not keys:
                caller.changed.ring()
        # Whatever is killed from here on, an approval is not used a second time.
        await self._flush()
        assert answer is not None
        return answer

    async def named(self, call: ActiveCall, question: Question, keys: _Keys) -> Question:
        return await self._loop.wait_for(self._named, call, question, keys)

    async def _named(self, call: ActiveCall, question: Question, keys: _Keys) -> Question:
        subject = question.text if question.kind == "text" else question.plan or question.arguments
        place = (call.run_id, call.began, call.id, question.member_id, keys, question.tool)
        base = hashlib.sha256(ascii((place, _plain(subject))).encode()).hexdigest()
        asked, text = self._callers[call.id].asked, question.text
        for number in count(asked[base]):
            id_ = hashlib.sha256(f"{base}{number}".encode()).hexdigest()[:12]
            earlier = self._state.questions.get(id_)
            # A call that has ended is made again under its id after a deploy, as a check is.
            if earlier is None and id_ in self._state.answered:
                continue
            # A tool that was approved, and then asked something itself, starts again on that yes.
            if not (earlier and is_used_up(earlier)) or waits_inside(self.asked_in(call.id), keys):
                break
            text = question.text + _APPROVED_BEFORE
        asked[base] = number + 1
        return replace(question, id=id_, text=text)

    def _announce(self, request: CallRequest, caller: _Caller) -> bool:
        """Tell the scheduler if the call now does nothing but wait. Return whether it was told."""
        waits = caller.waits.values()
        if any(wait.deciding and not wait.slow for wait in waits):
            return False
        now = tuple(caller.waits), any(wait.deciding for wait in waits)
        if now == caller.announced or not caller.only_waits:
            return False
        caller.announced = now
        self._emit(ev.CallWaiting(*now), request)
        return True

    async def _decide(
        self, call: ActiveCall, question: Question, decide: Decide, wait: _Wait, caller: _Caller
    ) -> None:
        async def lose_patience() -> None:
            await anyio.sleep(_PATIENCE_SECONDS)
            wait.slow = True
            caller.changed.ring()

        try:
            async with plain_task_group() as group:
                group.start_soon(lose_patience)
                message = answer_message(question.id, await decide())
                group.cancel_scope.cancel()
        except (Exception, anyio.get_cancelled_exc_class()) as error:
            # On asyncio an approver may pass on the cancellation of a future that it waited for.
            await anyio.lowlevel.checkpoint_if_cancelled()
            if self._is_cancelled:
                raise
            # An approver that asks a model can meet the end of the budget.
            stops = (FatalError, PlanRefused) if question.kind == "plan" else FatalError
            if any(isinstance(leaf, stops) for leaf in leaves(error)):
                raise
            if not all(isinstance(leaf, LeftOpen) for leaf in leaves(error)):
                self._warn(call, question, error)
        else:
            # The inbox may have had an answer first.
            with suppress(InboxError):
                await self._send(message)
                # All that it may wait for now is a slot, which is nothing for a person to answer.
                return
        wait.deciding = False
        caller.changed.ring()

    def _warn(self, call: ActiveCall, question: Question, error: BaseException) -> None:
        name = type(next(leaves(error))).__name__
        if log := logger(logging.WARNING, question_id=question.id):
            log.warning("approver failed", error=call.mask("".join(format_exception(error))))
        message = (
            f"the approver failed with {name}, so question {quote(question.id)} is still open; "
            "answer it, or have the approver return a no"
        )
        self._emit(ev.Notice(message, task_id=question.task_id), None)


def other_tasks(state: RunState, own_id: str | None) -> list[TeamTask]:
    """Return the last few other tasks that could still read a note, in plan order."""
    board = state.board
    # From the end, where the unfinished ones are, so that a long plan is not walked each time.
    undone = (t for t in reversed(board.tasks.values()) if t.status is not TaskStatus.DONE)
    readers = (
        task
        for task in islice(undone, len(board.tasks) - board.counts[TaskStatus.DONE])
        if task.id != own_id and not (task.replaced_by or state.is_exhausted(task))
    )
    return list(islice(readers, MAX_TASKS_SHOWN))[::-1]


def masked(value: Any, mask: Callable[[str], str]) -> Any:
    """Return JSON data with the secrets taken out of each text in it."""
    if isinstance(value, dict):
        return {mask(key): masked(each, mask) for key, each in value.items()}
    if isinstance(value, list):
        return [masked(each, mask) for each in value]
    return mask(value) if isinstance(value, str) else value


def _plain(subject: object) -> object:
    """Leave out what a later version may change: the order of keys, a plan's new fields."""
    if isinstance(subject, dict):
        return sorted((key, _plain(value)) for key, value in subject.items())
    if isinstance(subject, list | tuple):
        return list(map(_plain, subject))
    return (subject.id, subject.description) if isinstance(subject, PlannedTask) else subject
