"""`replay`: answering calls from a recording.

A run's call is found by its id, and a step inside it by what it is asked. Who gets the next task
depends on who answered first, so answers are also held back until they are due: the same order
gives each member the same tasks, however long the parts that really run take.
"""

import math
import os
import re
import threading
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from operator import eq
from pathlib import Path
from typing import NoReturn

import anyio

from teamrunner.calls.call import CURRENT, ActiveCall, CallClock, Decide, clock_stopped, report
from teamrunner.calls.interception import DrivenRun, News, Proceed, RunInterceptor, installed
from teamrunner.calls.task_group import Bell
from teamrunner.core import events as ev
from teamrunner.core.errors import FatalError, TeamConfigError
from teamrunner.core.questions import Answer, Question
from teamrunner.core.stages import CallRequest, Purpose
from teamrunner.core.text import quote
from teamrunner.core.tool_schema import ToolSchema
from teamrunner.llm.protocol import (
    Complete,
    LLMClient,
    LLMRequest,
    LLMResponse,
    Message,
    ToolCall,
    mark_billed,
)
from teamrunner.testing import prompts
from teamrunner.testing.prompts import diff, fingerprint, users_changes
from teamrunner.testing.recorder import RecordingInterceptor
from teamrunner.testing.recording import (
    CallRecord,
    Exchange,
    Kind,
    Part,
    Reply,
    RunRecord,
    ScopeRecord,
    Step,
    load,
)
from teamrunner.tools.toolbox import ToolResult
from teamrunner.workspace.saving import file_path


class ReplayMismatch(FatalError):
    """A replay asked for something else than was recorded, or left recorded calls unmade."""


class ReplayWarning(UserWarning):
    """Another version of teamrunner made the recording, and it was played though prompts differ."""


@contextmanager
def replay(
    path: str | os.PathLike[str], *, ignore: Iterable[str | re.Pattern[str]] = ()
) -> Iterator[None]:
    """Answer the calls in this `with` block from a file that `record` wrote.

    Text that matches a regular expression in `ignore` may differ. Any other difference raises
    `ReplayMismatch`, from the run and, if that is caught, again as the block ends. Raises
    `RecordingError` for a file that cannot be used.

    A file from another version of teamrunner is held only to what you wrote, not to teamrunner's
    own wording. If that differs, the block ends with a `ReplayWarning`. A recorded time-out or
    cancellation is played at once, and only a cancelled run may leave recorded calls unmade.
    """
    replayer = _Replayer(file_path("a recording", path).absolute(), _patterns(ignore))
    try:
        with installed(replayer):
            yield
    except Exception as error:
        # Whatever went wrong after a mismatch came of it.
        if replayer.mismatch and replayer.mismatch is not error:
            raise replayer.mismatch from None
        raise
    replayer.raise_mismatch()
    if left := replayer.outside.leftover():
        replayer.fail(left)
    if replayer.rewording:
        message = (
            f"another version of teamrunner made {replayer.path}, and its prompts differ; "
            f"record it again to have all of them checked. The first is {replayer.rewording}"
        )
        # The frames are this one, contextlib's and the user's.
        warnings.warn(message, ReplayWarning, stacklevel=3)


def _patterns(given: Iterable[str | re.Pattern[str]]) -> list[re.Pattern[str]]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TeamConfigError(f"ignore must be a list of regular expressions, not {given!r:.80}")
    patterns = []
    for each in given:
        try:
            patterns.append(pattern := re.compile(each))
            pattern.search("")
        except (re.error, TypeError, RecursionError, OverflowError) as error:
            raise TeamConfigError(
                f"ignore holds {each!r:.80}, which is no pattern: {error}"
            ) from None
    return patterns


class _Replayer(RecordingInterceptor):
    """Answers each model, executor and recorded tool from the scope that it is called in."""

    offline = True

    def __init__(self, path: Path, ignored: Sequence[re.Pattern[str]]) -> None:
        super().__init__(load(path))
        self.path = path
        self._ignored = ignored
        self.same_version = self.recording.made_by == fingerprint()
        self.mismatch: ReplayMismatch | None = None
        # The first difference in another version's wording.
        self.rewording: str | None = None
        self.outside = _Scope(self, self.recording, "outside a run")
        self.scope = ContextVar("teamrunner.replaying", default=self.outside)

    def comparable(self, text: str) -> str:
        text = self.scrub(text)
        for pattern in self._ignored:
            text = pattern.sub(lambda found: found[0] and "[ignored]", text)
        return text

    def fail(self, problem: str) -> NoReturn:
        """Raise the first mismatch, of which any later one is only an effect."""
        self.mismatch = self.mismatch or ReplayMismatch(
            f"{problem}\nIf the change is meant, record {self.path} again."
        )
        raise self.mismatch

    def raise_mismatch(self) -> None:
        if self.mismatch:
            raise self.mismatch

    @contextmanager
    def run(self, team: str, run_id: str, goal: str | None) -> Iterator[RunInterceptor]:
        self.look_for_keys()
        outer = self.scope.get()
        run = _ReplayedRun(self, outer.take_run(team, run_id, goal), outer, goal)
        yield run
        self.raise_mismatch()
        run.check_all_played()

    async def executor(self, call: ActiveCall, proceed: Proceed[str]) -> str:
        if call.member_id in self.recording.live_members:
            return await proceed()
        scope = self.scope.get()
        return (await scope.play("executor", prompts.of_executor(call, scope.brief))).text

    async def model_due(self, client: LLMClient, request: LLMRequest) -> None:
        scope = self.scope.get()
        if number := scope.find("model", prompts.of_model(client, request, scope.brief)):
            await scope.wait(scope.steps[number][0].at)
        elif scope.interrupted and not scope.steps:
            # The budget may have refused it, and must then be as spent as it was.
            await scope.wait(None)

    async def model(
        self, client: LLMClient, complete: Complete, request: LLMRequest
    ) -> LLMResponse:
        scope = self.scope.get()
        reply = await scope.play("model", prompts.of_model(client, request, scope.brief), request)
        if reply.text and request.on_text:
            request.on_text(reply.text)
        message = Message("assistant", reply.text, tuple(reply.tool_calls))
        return LLMResponse(message, reply.usage, reply.stop, reply.search)

    async def tool(
        self, tool_call: ToolCall, schema: ToolSchema | None, proceed: Proceed[ToolResult]
    ) -> ToolResult:
        if tool_call.name not in self.recording.recorded_tools:
            return await proceed()
        reply = await self.scope.get().play("tool", prompts.of_tool(tool_call))
        attachments = tuple(file.attachment() for file in reply.attachments)
        return ToolResult(reply.text, reply.is_error, attachments)

    async def question(
        self,
        call: ActiveCall,
        question: Question,
        decide: Decide | None,
        proceed: Callable[[Decide | None], Awaitable[Answer]],
    ) -> Answer:
        scope = self.scope.get()
        if (exchange := scope.find_question(question)) is None:
            # A version that recorded no questions had approvers decide in a replay too.
            if self.same_version or decide is None:
                changes = diff([], prompts.of_question(question))
                self.fail(f"{scope.label}: this question is not in the recording\n{changes}")
            return await proceed(decide)
        scope.exchanges.remove(exchange)
        if (recorded := exchange.answer) is None:
            return await proceed(decide)

        async def play() -> Answer:
            await scope.wait_to_answer(exchange)
            return recorded

        try:
            answer = await proceed(play)
        finally:
            scope.passed(exchange.at)
        if self.comparable(repr(answer)) != self.comparable(repr(recorded)):
            changes = diff([("answer", str(recorded))], [("answer", str(answer))])
            self.fail(f"{scope.label}: the answer to {quote(question.text)} has changed\n{changes}")
        return answer

    async def note(self, call: ActiveCall, note: ev.GuidanceGiven, proceed: Proceed[None]) -> None:
        scope, text = self.scope.get(), self.scrub(note.text)
        found = [each for each in scope.exchanges if each.note and each.note.text == text]
        if not found:
            return await proceed()
        async with scope.playing(found[0]):
            return await proceed()

    async def guidance(self, start: int, proceed: Proceed[News]) -> News:
        """Give a session what it read before its next recorded step, whatever has come by now."""
        scope = self.scope.get()
        due = min((step.at for step, _ in scope.steps.values()), default=math.inf)
        if not (found := [each for each in scope.exchanges if each.read and each.at < due]):
            return [], start
        async with scope.playing(found[0]):
            return found[0].read, found[0].count


class _Scope:
    """The steps and runs that are left to play outside any run or, as a subclass, in one call."""

    # Whether the recorded call was cancelled or timed out.
    interrupted = False
    # The user's share of the call's prompt.
    brief = ""

    def __init__(self, replayer: _Replayer, record: ScopeRecord, label: str) -> None:
        self.replayer = replayer
        self.label = label
        # By number, each with all that it was asked.
        self.steps = dict(enumerate(record.steps_in_full(), 1))
        self._step_count = len(self.steps)
        self._runs = list(record.runs)
        self.exchanges = sorted(record.all_exchanges(), key=lambda each: each.at)
        # A conversation repeats all its earlier turns at each step.
        self._comparable = cache(replayer.comparable)

    def find(self, kind: Kind, parts: Sequence[Part]) -> int | None:
        """Return the number of the earliest step that was asked this. Steps may overlap."""
        new = self._plain(parts)
        left = {number: old for number, (step, old) in self.steps.items() if step.kind == kind}
        for number, old in left.items():
            if len(old) == len(new) and prompts.same(self._plain(old), new):
                return number
        if not self.replayer.same_version:
            for number, old in left.items():
                if eq(*users_changes(self._plain(old), new)):
                    return number
        return None

    def find_question(self, question: Question) -> Exchange | None:
        new = self._plain(prompts.of_question(question))
        alike = (
            each
            for each in self.exchanges
            if each.question and self._plain(prompts.of_question(each.question)) == new
        )
        return next(alike, None)

    async def play(
        self, kind: Kind, parts: Sequence[Part], request: LLMRequest | None = None
    ) -> Reply:
        """Wait until the step that was asked this is due, and return or raise what it did."""
        replayer = self.replayer
        replayer.raise_mismatch()
        if (number := self.find(kind, parts)) is None:
            if self.interrupted and not self.steps:
                await self.hang()
            replayer.fail(self._why_not_found(kind, parts))
        step, recorded = self.steps.pop(number)
        old, new = self._plain(recorded), self._plain(parts)
        if not (replayer.rewording or prompts.same(old, new)):
            replayer.rewording = f"{self.label}, step {number}\n{diff(old, new)}"
        try:
            return await self._outcome_of(step, request)
        except BaseException as error:
            if step.unsent:
                mark_billed(error, False)
            raise

    @asynccontextmanager
    async def playing(self, exchange: Exchange) -> AsyncIterator[None]:
        """Wait until a note or guidance is due, and hold back later ones until the block ends."""
        self.exchanges.remove(exchange)
        try:
            await self.wait(exchange.at)
            yield
        finally:
            self.passed(exchange.at)

    def take_run(self, team: str, run_id: str, goal: str | None) -> RunRecord:
        """Return the team's likeliest run. One with another goal will show that in a diff."""
        goal = goal and self._comparable(goal)

        def unlikeness(run: RunRecord) -> tuple[bool, bool]:
            return run.run_id != run_id, (run.goal and self._comparable(run.goal)) != goal

        found = min((run for run in self._runs if run.team == team), key=unlikeness, default=None)
        if found is None:
            self.replayer.fail(f"{self.label}: no run of the team {quote(team)} is left to play")
        self._runs = [run for run in self._runs if run is not found]
        return found

    def join_resumes(self, run: RunRecord) -> None:
        """Add to a run that stopped for an answer all that it did each time that it was resumed."""
        for later in [each for each in self._runs if each.run_id == run.run_id]:
            if run.waited:
                run.join(later)
                self._runs = [each for each in self._runs if each is not later]

    def leftover(self) -> str | None:
        """Name something that was recorded here and not played, if there is any."""
        for number, (step, _) in self.steps.items():
            return f"{self.label}, step {number}: the recorded {step.kind} call was not made"
        for run in self._runs:
            return f"{self.label}: the recorded run of the team {quote(run.team)} was not started"
        return None

    async def wait(self, at: int | None) -> None:
        """Wait for a recorded moment, or with `None` for the call's end."""

    async def wait_to_answer(self, exchange: Exchange) -> None:
        """Wait until a question's recorded answer is due."""

    def passed(self, at: int) -> None:
        """Note that a step's moment is over."""

    async def hang(self) -> NoReturn:
        """Stand in for a step that was cancelled before it answered."""
        await anyio.sleep_forever()
        raise AssertionError

    async def _outcome_of(self, step: Step, request: LLMRequest | None) -> Reply:
        try:
            if call := CURRENT.get():
                for each in step.exchanges:
                    if each.question:
                        await call.put(each.question)
                    elif each.note:
                        await call.tell(each.note.text, each.note.for_task)
            await self.wait(step.at)
            if request and request.on_restart:
                for _ in range(step.restarts):
                    await request.on_restart()
            for activity in step.reports:
                report(replace(activity))
        finally:
            self.passed(step.at)
        if step.failure:
            raise step.failure.exception()
        return step.reply or await self.hang()

    def _why_not_found(self, kind: Kind, parts: Sequence[Part]) -> str:
        for number, (step, recorded) in self.steps.items():
            if step.kind == kind:
                sides = self._plain(recorded), self._plain(parts)
                changes = diff(*(sides if self.replayer.same_version else users_changes(*sides)))
                return f"{self.label}, step {number}: the prompt has changed\n{changes}"
        number, changes = self._step_count - len(self.steps) + 1, diff([], self._plain(parts[-1:]))
        return f"{self.label}, step {number}: this {kind} call is not in the recording\n{changes}"

    def _plain(self, parts: Sequence[Part]) -> list[Part]:
        return [(part[0], self._comparable(part[1]), self._comparable(part[-1])) for part in parts]


class _ReplayedCall(_Scope):
    """One call of a run, and the recorded moments that it has yet to pass."""

    # Set once the run asks for it.
    request: CallRequest
    clock: CallClock | None = None

    def __init__(self, run: "_ReplayedRun", record: CallRecord) -> None:
        super().__init__(run.replayer, record, f"{quote(record.member)}, call {quote(record.id)}")
        self.record = record
        self.interrupted = record.ending != "ended"
        self.waiting: dict[anyio.Event, int] = {}
        self._run = run
        # The last is the call's end.
        # A step that stopped at a question never gets to its own moment.
        moments = [step.at for step in record.steps if not any(e.is_open for e in step.exchanges)]
        moments += (each.at for each in self.exchanges if not (each.is_open or self._relays(each)))
        self._ahead = [*sorted(moments), record.at]

    def _relays(self, exchange: Exchange) -> bool:
        """Say whether it is an inner team's question, which is answered in that team's own run."""
        asker = exchange.question and exchange.question.member_id
        return bool(asker and asker.startswith(f"{self.record.member}/"))

    def next_moment(self) -> int:
        # One that waits counts as being there, so the earliest call can always move.
        if self.waiting:
            return min(self.waiting.values())
        # An answer can slip in just after a stop, so the stop waits until it has been asked for.
        if (stop := self._run.record.stop) and (len(self._ahead) > 1 or not self.interrupted):
            return min(self._ahead[0], stop.at)
        return self._ahead[0]

    async def wait(self, at: int | None) -> None:
        if self.record.at < 0:
            return
        run, at = self._run, self.record.at if at is None else at
        if run.is_running(self.request):
            self.waiting[due := anyio.Event()] = at
            try:
                run.release_due()
                if not due.is_set():
                    with clock_stopped():
                        await due.wait()
            finally:
                del self.waiting[due]
            await run.give_guidance_before(at)
        await run.stop_if_before(at)
        if run.driver.state.stopping and self.interrupted and at == self.record.at:
            await anyio.sleep_forever()

    async def wait_to_answer(self, exchange: Exchange) -> None:
        run = self._run
        # Other tasks had its slot meanwhile.
        while exchange.waited and not run.driver.state.calls[self.request.task_id].waits:
            await run.moved.wait()
        await self.wait(exchange.at)
        if not exchange.by_approver:
            # The test may give the answer itself, and would be refused if it came second.
            await run.driver.caught_up()

    def passed(self, at: int) -> None:
        if self._run.is_running(self.request) and at in self._ahead[:-1]:
            self._ahead.remove(at)
            self._run.release_due()

    async def hang(self) -> NoReturn:
        if self.interrupted:
            await self.wait(None)
            if self.record.ending != "timeout" or self.request.member.timeout is None:
                problem = "this was interrupted in the recording, and nothing interrupts it now"
                self.replayer.fail(f"{self.label}: {problem}")
            assert self.clock is not None
            self.clock.scope.cancel()
        await super().hang()

    async def end(self) -> None:
        # Code that catches everything may have swallowed it.
        self.replayer.raise_mismatch()
        await self.wait(None)


class _ReplayedRun(RunInterceptor):
    """Gives each of a run's calls its record, and keeps them all to the recorded order."""

    driver: DrivenRun

    def __init__(
        self, replayer: _Replayer, record: RunRecord, outer: _Scope, goal: str | None
    ) -> None:
        self.replayer = replayer
        self.record = record
        self._outer = outer
        self._goal = goal
        self._thread = threading.get_ident()
        self.moved = Bell()
        self._recorded: list[_ReplayedCall] = []
        # A call that the budget refused may have been made again, with the same id.
        self._by_id: defaultdict[str, deque[_ReplayedCall]] = defaultdict(deque)
        # The user's guidance that has come since this start, and is not yet matched.
        self._told: Counter[tuple[str, str | None]] = Counter()
        self._by_request: dict[CallRequest, _ReplayedCall] = {}
        self._unjudged_attempts: set[str | None] = set()

    def began(self, run: DrivenRun) -> None:
        self.driver = run
        if not run.journaled:
            self._outer.join_resumes(self.record)
        self._take_calls()

    def _take_calls(self) -> None:
        self._recorded = [_ReplayedCall(self, call) for call in self.record.calls]
        for call in self._recorded:
            self._by_id[call.record.id].append(call)

    def skip(self, request: CallRequest) -> ev.Event | None:
        if request.task_id is None or request.attempt_id not in self._unjudged_attempts:
            return None
        passes: dict[Purpose, ev.Event] = {
            Purpose.CHECK: ev.ChecksPassed((), None, task_id=request.task_id),
            Purpose.REVIEW: ev.TaskApproved("", task_id=request.task_id),
            Purpose.LAND: ev.TaskLanded(None, task_id=request.task_id),
        }
        return passes.get(request.purpose)

    async def job(self, call: ActiveCall, proceed: Proceed[object]) -> object:
        request, replayed = call.request, self._call_for(call.request)
        if (member_id := replayed.record.member) != call.member_id:
            fell_to = f"this fell to {quote(call.member_id)}, and not to {quote(member_id)}"
            self.replayer.fail(f"call {quote(call.id)}: {fell_to} as in the recording")
        if replayed.record.unjudged and request.task:
            self._unjudged_attempts.add(request.attempt_id)
            # Or, with no reviewer, the scheduler itself would hold it to the results it combines.
            request.task.combines = False
        replayed.clock = call.clock
        replayed.brief = self._outer.brief or prompts.brief_of(self._goal, request)
        self.replayer.scope.set(replayed)
        try:
            outcome = await proceed()
        except Exception:
            await replayed.end()
            raise
        await replayed.end()
        if replayed.record.read_late:
            call.report(ev.GuidanceRead(len(self.driver.state.guidance)))
        return outcome

    def heard(self, events: Sequence[ev.Event]) -> None:
        for event in events:
            if isinstance(event, ev.GuidanceGiven) and event.member_id is None:
                self._told[self.replayer.scrub(event.text), event.for_task] += 1
        if any(isinstance(event, ev.RunResumed) for event in events):
            self._give_what_came_while_stopped()
        self.moved.ring()
        self.release_due()

    async def give_guidance_before(self, at: int) -> None:
        """Give the user's guidance from before this moment, unless the test gives it itself."""
        pending = self.record.guidance
        while pending and pending[0][0] < at:
            given = (first := pending[0])[1]
            if not self._told[given.text, given.for_task]:
                await self.driver.caught_up()
            if pending and pending[0] is first:
                self._give_next_guidance()

    def _give_next_guidance(self) -> None:
        _, given = self.record.guidance.pop(0)
        if not self._told[key := (given.text, given.for_task)]:
            self.driver.receive(given)
        self._told[key] = max(self._told[key] - 1, 0)

    def _give_what_came_while_stopped(self) -> None:
        first = min((call.next_moment() for call in self._recorded), default=0)
        while self.record.guidance and self.record.guidance[0][0] < first:
            self._give_next_guidance()
        # A call that waited starts again only on an answer.
        state = self.driver.state
        for question in state.open_questions():
            calls = self._by_id.get(self.replayer.scrub(state.questions[question.id].call or ""))
            if calls and (exchange := calls[0].find_question(question)) and exchange.answer:
                self.driver.receive(ev.QuestionAnswered(question.id, exchange.answer))

    def is_running(self, request: CallRequest) -> bool:
        # A step may outlive its call, or come from an event loop in a tool's thread.
        return threading.get_ident() == self._thread and request in self.driver.in_flight

    def release_due(self) -> None:
        """Wake whoever waits for a moment, unless a call in flight has an earlier one to come."""
        calls = [self._call_for(request) for request in self.driver.in_flight]
        now, stop = min((call.next_moment() for call in calls), default=0), self.record.stop
        # An error stops the run by itself. Any other stop is for whoever wakes first to make.
        stops = self.driver.state.stopping or (stop and stop.reason != "error" and stop.at < now)
        for call in calls:
            for due, at in call.waiting.items():
                if at <= now or stops:
                    due.set()

    async def stop_if_before(self, at: int) -> None:
        """Stop the run where a clock or its caller did, without waiting for either."""
        stop, state = self.record.stop, self.driver.state
        if stop and stop.reason != "error" and stop.at < at and not state.stopping:
            if stop.reason == "cancelled" and self._outer.interrupted:
                await self._outer.hang()
            if stop.reason == "timeout" and (not state.budget or state.budget.max_seconds is None):
                self.replayer.fail("the recorded run ran out of time, and this has no max_seconds")
            self.driver.stop(stop.reason)

    def check_all_played(self) -> None:
        # A run whose result was stored never begins.
        ended = self.driver.state.ended if hasattr(self, "driver") else None
        if ended and ended.stop_reason == "cancelled":
            return
        if not hasattr(self, "driver"):
            self._take_calls()
        stop = self.record.stop
        for call in self._recorded:
            # What was in flight at a stop got as far as chance let it.
            if stop and stop.at < call.record.at and ended and ended.stop_reason == stop.reason:
                continue
            if left := call.leftover():
                how = (ended.error or ended.stop_reason) if ended else "its stored result"
                self.replayer.fail(f"{left}; the run ended with: {how}")

    def _call_for(self, request: CallRequest) -> _ReplayedCall:
        if request not in self._by_request:
            if recorded := self._by_id.get(self.replayer.scrub(request.id)):
                call = recorded.popleft()
            else:
                # It goes first, and is a mismatch only if it asks a model or an executor.
                new = CallRecord(id=request.id, member=request.member.id, at=-1)
                call = _ReplayedCall(self, new)
            call.request = request
            self._by_request[request] = call
        return self._by_request[request]
