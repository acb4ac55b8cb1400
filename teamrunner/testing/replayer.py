"""Answering calls from a recording."""

import os
import re
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import anyio

from teamrunner.calls.call import ActiveCall, report
from teamrunner.calls.interception import DrivenRun, Proceed, RunInterceptor, installed
from teamrunner.core.errors import FatalError, TeamConfigError
from teamrunner.core.events import Event, RunStopping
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
from teamrunner.testing import asked
from teamrunner.testing.authorship import brief_of, fingerprint, is_output
from teamrunner.testing.failures import error_of
from teamrunner.testing.recorder import Taping
from teamrunner.testing.recording import (
    Calls,
    Job,
    Kind,
    Part,
    Reply,
    Run,
    Step,
    load,
)
from teamrunner.testing.turns import Turns
from teamrunner.testing.unplayed import Unplayed, key_of, label_of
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
    own wording. If that differs, the block ends with a `ReplayWarning`.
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
    if left := replayer.outside.unplayed.leftover():
        replayer.differ(left)
    if replayer.rewording:
        # The frames are this one, contextlib's and the user's.
        warnings.warn(replayer.rewording, ReplayWarning, stacklevel=3)


class _Place:
    """Where calls are made: outside any run, or as a subclass, in one job."""

    def __init__(self, unplayed: Unplayed) -> None:
        self.unplayed = unplayed
        self.brief = ""
        self.cut_short = False

    async def wait(self, at: int | None) -> None:
        """Wait for a recorded moment, or with `None` for the recorded end."""

    def passed(self, at: int) -> None: ...

    async def hang(self) -> NoReturn:
        """Stand in for a call that was cancelled before it answered."""
        await anyio.sleep_forever()
        raise AssertionError


class _Replayer(Taping):
    offline = True

    def __init__(self, path: Path, ignored: Sequence[re.Pattern[str]]) -> None:
        super().__init__(load(path))
        self._path = path
        self._ignored = ignored
        self.mismatch: ReplayMismatch | None = None
        self.rewording: str | None = None
        self._same_code = self.recording.made_by == fingerprint()
        self.outside = _Place(self.unplayed(self.recording, "outside a run"))
        self.place: ContextVar[_Place] = ContextVar("teamrunner.replaying")

    def unplayed(self, calls: Calls | None, label: str) -> Unplayed:
        return Unplayed(calls, label, self._comparable, None if self._same_code else self._reworded)

    def _reworded(self, difference: Callable[[], str]) -> None:
        self.rewording = self.rewording or (
            f"another version of teamrunner made {self._path}, and its prompts differ; "
            f"record it again to have all of them checked. The first is {difference()}"
        )

    def _comparable(self, text: str) -> str:
        text = self.scrub(text)
        for pattern in self._ignored:
            text = pattern.sub(lambda found: found[0] and "[ignored]", text)
        return text

    def differ(self, problem: str) -> NoReturn:
        """Raise the first mismatch, of which any later one is only an effect."""
        self.mismatch = self.mismatch or ReplayMismatch(
            f"{problem}\nIf the change is meant, record {self._path} again."
        )
        raise self.mismatch

    def raise_mismatch(self) -> None:
        if self.mismatch:
            raise self.mismatch

    @contextmanager
    def run(self, team: str, run_id: str, goal: str | None) -> Iterator[RunInterceptor]:
        self.look_for_keys()
        place = self._here()
        recorded = place.unplayed.take_run(team, run_id, goal)
        if recorded is None:
            self.differ(f"{place.unplayed.label}: no run of the team {quote(team)} is left to play")
        replayed = _ReplayedRun(self, recorded, place, goal)
        yield replayed
        self.raise_mismatch()
        replayed.check_all_played()

    async def executor(self, call: ActiveCall, proceed: Proceed[str]) -> str:
        if call.member_id in self.recording.live_members:
            return await proceed()
        return (await self._answer("executor", asked.of_executor(call, self._here().brief))).text

    async def model_due(self, client: LLMClient, request: LLMRequest) -> None:
        place = self._here()
        if step := place.unplayed.find("model", asked.of_model(client, request, place.brief)):
            await place.wait(step.at)
        elif place.cut_short and not place.unplayed.steps:
            # The budget may have refused it, and must then be as spent as it was.
            await place.wait(None)

    async def model(
        self, client: LLMClient, complete: Complete, request: LLMRequest
    ) -> LLMResponse:
        parts = asked.of_model(client, request, self._here().brief)
        reply = await self._answer("model", parts, request)
        if reply.text and request.on_text:
            request.on_text(reply.text)
        message = Message("assistant", reply.text, tuple(reply.tool_calls))
        return LLMResponse(message, reply.usage, reply.stop)

    async def tool(
        self, tool_call: ToolCall, schema: ToolSchema | None, proceed: Proceed[ToolResult]
    ) -> ToolResult:
        if tool_call.name not in self.recording.recorded_tools:
            return await proceed()
        reply = await self._answer("tool", asked.of_tool(tool_call))
        return ToolResult(reply.text, reply.is_error)

    def _here(self) -> _Place:
        return self.place.get(self.outside)

    async def _answer(
        self, kind: Kind, parts: list[Part], request: LLMRequest | None = None
    ) -> Reply:
        self.raise_mismatch()
        place = self._here()
        if (step := place.unplayed.take(kind, parts)) is None:
            if place.cut_short and not place.unplayed.steps:
                await place.hang()
            self.differ(place.unplayed.why_not(kind, parts))
        try:
            return await _play(step, place, request)
        except BaseException as error:
            if step.unsent:
                mark_billed(error, False)
            raise


async def _play(step: Step, place: _Place, request: LLMRequest | None) -> Reply:
    try:
        await place.wait(step.at)
        if request and request.on_restart:
            for _ in range(step.restarts):
                await request.on_restart()
        for activity in step.reports:
            report(replace(activity))
    finally:
        place.passed(step.at)
    if step.failure:
        raise error_of(step.failure)
    return step.reply or await place.hang()


class _ReplayedRun(RunInterceptor):
    turns: Turns

    def __init__(
        self, replayer: _Replayer, recorded: Run, around: _Place, goal: str | None
    ) -> None:
        self.replayer = replayer
        self._recorded = recorded
        self._around = around
        self._goal = goal
        self._run: DrivenRun | None = None
        self._unasked: defaultdict[object, deque[Job]] = defaultdict(deque)
        for job in recorded.jobs:
            key = (job.purpose, job.task, job.attempt, job.repeat)
            self._unasked[Purpose.OUTPUT if job.purpose == "output" else key].append(job)
        self._jobs: dict[CallRequest, Job | None] = {}
        self._begun: dict[int, Unplayed] = {}
        self._landing: CallRequest | None = None

    def began(self, run: DrivenRun) -> None:
        self._run = run
        self.turns = Turns(run, self._recorded.stop, self._job_of)

    async def job(self, call: ActiveCall, proceed: Proceed[object]) -> object:
        ask, replayer = call._ask, self.replayer
        job = self._job_of(ask)
        label = label_of(ask.member.id, *key_of(ask))
        if job and job.purpose == "output":
            # It was recorded when nobody judged an output, so there is no verdict to play.
            ask.purpose = Purpose.OUTPUT
        if job and job.member != ask.member.id:
            replayer.differ(f"{label}: in the recording this fell to {quote(job.member)}")
        self._begun[id(job)] = unplayed = replayer.unplayed(job, label)
        replayer.place.set(place := _InJob(unplayed, self, call, job))
        place.brief = brief_of(self._goal, ask, self._around.brief)
        try:
            ending = await proceed()
        except Exception:
            await place.end()
            raise
        await place.end()
        return ending

    def ended(self, ask: CallRequest, event: Event) -> None:
        self._landing = ask

    def heard(self, events: Sequence[Event]) -> None:
        assert self._run is not None
        if self._landing and self._landing not in self._run.in_flight:
            self._landing = None
            self.turns.advance()
        elif any(isinstance(event, RunStopping) for event in events):
            self.turns.advance()

    @property
    def stopping(self) -> bool:
        return self._run is not None and self._run.state.stopping is not None

    async def stop_if_before(self, at: int) -> None:
        """Stop the run where a clock or its caller did, without waiting for either."""
        stop = self._recorded.stop
        if stop and stop.reason != "error" and stop.at < at and not self.stopping:
            assert self._run is not None
            if stop.reason == "cancelled" and self._around.cut_short:
                await self._around.hang()
            budget = self._run.state.budget
            if stop.reason == "timeout" and not (budget and budget.max_seconds is not None):
                self.replayer.differ(
                    "the recorded run ran out of time, and this has no max_seconds"
                )
            self._run.stop(stop.reason)

    def check_all_played(self) -> None:
        ended = self._run.state.ended if self._run else None
        if ended and ended.stop_reason == "cancelled":
            return
        stop = self._recorded.stop
        for job in self._recorded.jobs:
            # What was in flight at a stop got as far as chance let it.
            if stop and stop.at < job.at and ended and ended.stop_reason == stop.reason:
                continue
            label = label_of(job.member, job.purpose, job.task, job.attempt, job.repeat)
            unplayed = self._begun.get(id(job)) or Unplayed(job, label)
            if left := unplayed.leftover():
                how = (ended.error or ended.stop_reason) if ended else "its stored result"
                self.replayer.differ(f"{left}; the run ended with: {how}")

    def _job_of(self, ask: CallRequest) -> Job | None:
        if ask not in self._jobs:
            jobs = self._unasked.get(key_of(ask))
            if not jobs and ask.purpose is Purpose.WORK and is_output(ask):
                jobs = self._unasked.get(Purpose.OUTPUT)
            self._jobs[ask] = jobs.popleft() if jobs else None
        return self._jobs[ask]


class _InJob(_Place):
    def __init__(
        self, unplayed: Unplayed, run: _ReplayedRun, call: ActiveCall, job: Job | None
    ) -> None:
        super().__init__(unplayed)
        self.cut_short = job is not None and job.ending != "ended"
        # Cancelled to play a time-out.
        assert call.clock is not None
        self.scope = call.clock.scope
        self._run = run
        self._ask = call.request
        self._job = job

    async def wait(self, at: int | None) -> None:
        if self._job:
            at = self._job.at if at is None else at
            await self._run.turns.wait(self._ask, at)
            await self._run.stop_if_before(at)
            if self._run.stopping and self.cut_short and at == self._job.at:
                await anyio.sleep_forever()

    def passed(self, at: int) -> None:
        self._run.turns.passed(self._ask, at)

    async def end(self) -> None:
        # Code that catches everything may have swallowed it.
        self._run.replayer.raise_mismatch()
        await self.wait(None)

    async def hang(self) -> NoReturn:
        if self._job and self.cut_short:
            await self.wait(None)
            if self._job.ending != "timeout" or self._ask.member.timeout is None:
                problem = "this was cut short in the recording, and nothing cuts it short now"
                self._run.replayer.differ(f"{self.unplayed.label}: {problem}")
            self.scope.cancel()
        await super().hang()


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
