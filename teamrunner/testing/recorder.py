"""Writing down what models and executors answer."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count

from teamrunner.calls.call import CURRENT, ActiveCall
from teamrunner.calls.interception import (
    DrivenRun,
    Interceptor,
    Proceed,
    RunInterceptor,
    installed,
)
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.events import (
    Activity,
    CallCut,
    Event,
    LeadFailed,
    ReviewFailed,
    RunStopping,
    TaskFailed,
)
from teamrunner.core.limits import checked_id
from teamrunner.core.stages import CallRequest
from teamrunner.core.text import clean
from teamrunner.core.tool_schema import ToolSchema
from teamrunner.llm.protocol import (
    Complete,
    LLMClient,
    LLMRequest,
    LLMResponse,
    ToolCall,
    may_be_billed,
)
from teamrunner.llm.providers import keys_in_environment
from teamrunner.testing import asked
from teamrunner.testing.authorship import brief_of, fingerprint
from teamrunner.testing.failures import failure_of
from teamrunner.testing.recording import (
    Calls,
    Failure,
    Job,
    Kind,
    Part,
    Recording,
    RecordingError,
    Reply,
    Report,
    Run,
    Step,
    Stop,
    make_room,
    save,
)
from teamrunner.tools.redaction import redact
from teamrunner.tools.toolbox import ToolResult
from teamrunner.workspace.saving import file_path


@contextmanager
def record(
    path: str | os.PathLike[str],
    *,
    live_members: Iterable[str] = (),
    recorded_tools: Iterable[str] = (),
) -> Iterator[None]:
    """Save what models and executors answer in this `with` block, for `replay`.

    A replay runs no executor of yours except those of `live_members`, and every tool except
    `recorded_tools`. The file is written when the block ends, even by an exception. Raises
    `RecordingError` if it cannot be, or if nothing was called.
    """
    file = file_path("a recording", path).absolute()
    recording = Recording(
        made_by=fingerprint(),
        live_members=_names("live_members", live_members),
        recorded_tools=_names("recorded_tools", recorded_tools),
    )
    make_room(file)
    recorder = _Recorder(recording)
    try:
        with installed(recorder):
            yield
    finally:
        if called := bool(recording.steps or any(run.jobs for run in recording.runs)):
            recorder.look_for_keys()
            save(recording, file, recorder.scrub)
    if not called:
        raise RecordingError(f"nothing was called inside record(), so {file} was not written")
    for kind, names, known in (
        ("member", recording.live_members, recorder.members),
        ("tool", recording.recorded_tools, recorder.tools),
    ):
        for name in set(names) - known:
            raise TeamConfigError(f"recorded, but there was {unknown(kind, name, sorted(known))}")


class Taping(Interceptor):
    """What recording and replay must agree on. One inside the other takes its place."""

    depth = 1

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._secrets = keys_in_environment()

    def keep_secret(self, keys: Collection[str]) -> None:
        self._secrets.update(keys)

    def look_for_keys(self) -> None:
        """A .env file may be loaded, or a variable set, inside the block."""
        self.keep_secret(keys_in_environment())

    def scrub(self, text: str) -> str:
        return clean(redact(text, self._secrets))


@dataclass(slots=True)
class _Place:
    calls: Calls
    brief: str = ""
    last_asked: list[Part] = field(default_factory=list)


class _Recorder(Taping):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self.clock = count()
        self.members: set[str] = set()
        self.tools: set[str] = set()
        self._outside = _Place(recording)
        # None inside a step: a replay never gets there, so nothing there is recorded.
        self.place: ContextVar[_Place | None] = ContextVar("teamrunner.recording")

    @contextmanager
    def run(self, team: str, run_id: str, goal: str | None) -> Iterator[RunInterceptor]:
        self.look_for_keys()
        if place := self._here():
            place.calls.runs.append(run := Run(team, run_id, goal))
            yield _RecordedRun(self, run, place.brief)
        else:
            yield RunInterceptor()

    async def executor(self, call: ActiveCall, proceed: Proceed[str]) -> str:
        if not (place := self._here()) or call.member_id in self.recording.live_members:
            return await proceed()
        parts = asked.of_executor(call, place.brief)
        with self._step(place, "executor", parts) as step, _tapped(step):
            reply = await proceed()
            if isinstance(reply, str):
                step.reply = Reply(reply)
            else:
                kind = type(reply).__name__
                step.failure = Failure("error", f"the executor must return text, not {kind}")
            return reply

    async def model(
        self, client: LLMClient, complete: Complete, request: LLMRequest
    ) -> LLMResponse:
        self.tools.update(tool.name for tool in request.tools)
        if not (place := self._here()):
            return await complete(request)
        parts = asked.of_model(client, request, place.brief)
        with self._step(place, "model", parts) as step, _tapped(step):
            if restart := request.on_restart:

                async def counted() -> int | None:
                    step.restarts += 1
                    return await restart()

                request = replace(request, on_restart=counted)
            response = await complete(request)
            message = response.message
            step.reply = Reply(message.text, [*message.tool_calls], response.stop, response.usage)
            return response

    async def tool(
        self, tool_call: ToolCall, schema: ToolSchema | None, proceed: Proceed[ToolResult]
    ) -> ToolResult:
        if not (place := self._here()) or tool_call.name not in self.recording.recorded_tools:
            return await proceed()
        with self._step(place, "tool", asked.of_tool(tool_call)) as step, _tapped(step):
            result = await proceed()
            step.reply = Reply(result.text, is_error=result.is_error)
            return result

    def _here(self) -> _Place | None:
        return self.place.get(self._outside)

    @contextmanager
    def _step(self, place: _Place, kind: Kind, parts: list[Part]) -> Iterator[Step]:
        kept, place.last_asked = asked.shared(place.last_asked, parts), parts
        step = Step(kind=kind, at=next(self.clock), kept=kept, asked=parts[kept:])
        place.calls.steps.append(step)
        token = self.place.set(None)
        try:
            yield step
        except Exception as error:
            step.failure = failure_of(error)
            raise
        except BaseException as cancellation:
            step.unsent = kind == "model" and not may_be_billed(cancellation)
            raise
        finally:
            self.place.reset(token)
            if step.reply or step.failure:
                step.at = next(self.clock)


class _RecordedRun(RunInterceptor):
    def __init__(self, recorder: _Recorder, run: Run, outer_brief: str) -> None:
        self._recorder = recorder
        self._run = run
        self._outer_brief = outer_brief
        self._begun: dict[CallRequest, Job] = {}

    def began(self, run: DrivenRun) -> None:
        self._recorder.members.update(seat.id for seat in run.state.members)

    async def job(self, call: ActiveCall, proceed: Proceed[object]) -> object:
        self._begun[call._ask] = job = _job_for(call._ask)
        brief = brief_of(self._run.goal, call._ask, self._outer_brief)
        self._recorder.place.set(_Place(job, brief))
        try:
            return await proceed()
        except BaseException:
            if call.clock and call.clock.scope.cancel_called:
                job.ending = "timeout"
            raise

    def ended(self, ask: CallRequest, event: Event) -> None:
        job = self._begun.pop(ask, None) or _job_for(ask)
        job.at = next(self._recorder.clock)
        job.ending = "cut" if isinstance(event, CallCut) else job.ending
        if job.ending != "ended":
            # A call may turn its cancellation into an error of its own, which nobody heard.
            for step in job.steps[-1:]:
                if step.kind == "executor" and step.failure and step.failure.kind == "error":
                    step.failure = None
        elif isinstance(event, TaskFailed | ReviewFailed | LeadFailed) and job.steps:
            # Or it may raise a cancellation that nobody asked for, and that is a failure.
            last = job.steps[-1]
            if last.kind == "executor" and not (last.reply or last.failure):
                last.failure = Failure(
                    "error", event.error if isinstance(event, TaskFailed) else event.reason
                )
        self._run.jobs.append(job)

    def heard(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, RunStopping) and event.reason in ("timeout", "cancelled", "error"):
                self._run.stop = Stop(next(self._recorder.clock), event.reason)


@contextmanager
def _tapped(step: Step) -> Iterator[None]:
    if (call := CURRENT.get()) is None:
        yield
        return

    def report(activity: Activity) -> None:
        if isinstance(activity, Report):
            # A copy, as the run is about to stamp the event.
            step.reports.append(replace(activity))
        call.report(activity)

    token = CURRENT.set(call.variant(report=report))
    try:
        yield
    finally:
        CURRENT.reset(token)


def _job_for(ask: CallRequest) -> Job:
    return Job(
        member=ask.member.id,
        purpose=ask.purpose.value,
        task=ask.task.id if ask.task else None,
        attempt=ask.attempt,
        repeat=ask.repeat,
        at=0,
    )


def _names(option: str, given: Iterable[str]) -> list[str]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TeamConfigError(f"{option} must be a list of names, not {given!r:.80}")
    return sorted({checked_id(f"each of {option}", name) for name in given})
