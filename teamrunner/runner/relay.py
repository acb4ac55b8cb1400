"""A run inside a call of another: its questions go out, and answers and guidance come in."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import anyio

from teamrunner.calls.call import ActiveCall, in_tool_call
from teamrunner.calls.questions import masked
from teamrunner.calls.task_group import plain_task_group
from teamrunner.core import events as ev
from teamrunner.core import prompts
from teamrunner.core.errors import InboxError
from teamrunner.core.questions import Question
from teamrunner.core.state import RunState
from teamrunner.core.text import quote
from teamrunner.core.window import Window
from teamrunner.runner.run import Run, TeamRun
from teamrunner.runner.setup import RunRequest
from teamrunner.store.protocol import UnknownRunError, state_with_unread

_READING = ev.LeadAsked | ev.TaskStarted | ev.BlindTestsAsked | ev.ReviewStarted | ev.GuidanceRead


async def stop_waiting(run: TeamRun) -> None:
    """As `while_waiting`, this ends a run with `waiting`, even a stream with no store."""


async def with_guidance(goal: str, call: ActiveCall) -> str:
    """Add to a goal that a model wrote all that the user has told the call so far."""
    given, _ = await _users_guidance(call, 0)
    return f"{goal}\n\n{prompts.guidance(Window(call.request.member), given)}" if given else goal


class Relay:
    """Takes one inner run to its end, for the outer run's `call`."""

    def __init__(self, request: RunRequest, call: ActiveCall) -> None:
        self.run = Run(request, streamed=True, while_waiting=self._ask)
        self._call = call
        # By its id in the inner run: what tells a question from the others, and its outer form.
        self._places: dict[str, tuple[str, int]] = {}
        self._outer: dict[str, Question] = {}
        self._alike: Counter[str] = Counter()
        # How much of the outer guidance was passed on, and when a member last read the inner's.
        self._passed = self._read_at = 0

    def report_guidance_read(self) -> None:
        """Spare the outer task another attempt, if a member here has read all that it was told."""
        if self.run.driver and self._passed > self._call.request.guidance_read:
            told = [each for each in self.run.driver.state.guidance if each.member_id is None]
            if told and told[-1].seq < self._read_at:
                self._call.report(ev.GuidanceRead(self._passed))

    async def to_the_end(self, on_event: Callable[[ev.Event], None]) -> None:
        run, scope, ended = self.run, anyio.CancelScope(shield=True), anyio.Event()
        if self._call.was_interrupted and run.request.outer and (store := run.request.setup.store):
            # Into its inbox, so that it has the guidance before any of its calls starts again.
            with suppress(UnknownRunError, InboxError):
                await self._catch_up(await state_with_unread(store, run.request.run_id))

        async def live() -> None:
            with scope:
                async with run.started() as events, plain_task_group() as group:
                    if run.driver:
                        group.start_soon(self._pass_guidance, run.driver.state)
                    async for event in events:
                        on_event(event)
                        if isinstance(event, _READING):
                            self._read_at = event.seq
                    group.cancel_scope.cancel()
            ended.set()

        async with plain_task_group() as group:
            group.start_soon(live)
            try:
                await ended.wait()
            finally:
                # It then ends for the same reason as the outer run, in its store and in a replay.
                if run.driver and not run.driver.is_ending and run.driver.state.is_idle:
                    run.driver.stop("waiting")
                else:
                    scope.cancel()

    async def _ask(self, inner: TeamRun) -> None:
        """Put all the open questions, and take the first answer back. The run may then move."""

        async def put(question: Question) -> None:
            # With a key of its own, so that it is never taken for the approval of the outer tool.
            with in_tool_call(self._place_of(question)):
                answer = await self._call.put(await self._outer_form(question))
                # Somebody may have answered the inner run itself.
                with suppress(InboxError):
                    await inner.answer(question.id, answer)
                group.cancel_scope.cancel()

        if self._call.messenger:
            async with plain_task_group() as group:
                for question in inner.questions:
                    group.start_soon(put, question)

    def _place_of(self, question: Question) -> tuple[str, int]:
        if question.id not in self._places:
            content = ascii(replace(question, id=""))
            self._places[question.id] = content, self._alike[content]
            self._alike[content] += 1
        return self._places[question.id]

    async def _outer_form(self, question: Question) -> Question:
        if question.id not in self._outer:
            call, request = self._call, self.run.request
            text = f"May the inner team {quote(request.team.name)} work on this plan?"
            outer = replace(
                question,
                # A run that is not stored starts afresh with new ids, so it is known by its words.
                id=question.id if request.outer else "",
                text=text if question.kind == "plan" else call.mask(question.text),
                member_id="/".join(filter(None, (call.member_id, question.member_id))),
                arguments=masked(question.arguments, call.mask),
            )
            self._outer[question.id] = await call.named(outer)
        return self._outer[question.id]

    async def _pass_guidance(self, inner: RunState) -> None:
        messenger = self._call.messenger
        # If it is too late, the outer run deals with guidance that was not read.
        with suppress(InboxError):
            await self._catch_up(inner)
            while messenger:
                await messenger.wait_for_guidance(self._passed)
                given, end = await _users_guidance(self._call, self._passed)
                for each in given:
                    if _told(inner)[-1:] != [each.text]:
                        await self.run.send(ev.GuidanceGiven(each.text))
                self._passed = end

    async def _catch_up(self, inner: RunState) -> None:
        """Pass on what the inner run has neither in its goal nor from before an interruption."""
        given, end = await _users_guidance(self._call, 0)
        for each in given:
            in_goal = f"{each.text}\n</user-guidance" in inner.started.goal
            if not (in_goal or each.text in _told(inner)):
                await self.run.send(ev.GuidanceGiven(each.text))
        self._passed = end


async def _users_guidance(call: ActiveCall, start: int) -> tuple[list[ev.GuidanceGiven], int]:
    given, end = await call.messenger.guidance(call, start) if call.messenger else ([], start)
    return [each for each in given if each.member_id is None], end


def _told(state: RunState) -> list[str]:
    return [each.text for each in state.guidance if each.member_id is None]
