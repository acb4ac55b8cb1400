"""`record`: saving what models, executors and tools answer."""

import os
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count

from teamrunner.calls.call import CURRENT, ActiveCall, Decide
from teamrunner.calls.interception import (
    DrivenRun,
    Interceptor,
    News,
    Proceed,
    RunInterceptor,
    installed,
)
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.events import Activity, CallWaiting, Event, GuidanceGiven, Notice, RunStopping
from teamrunner.core.limits import checked_id
from teamrunner.core.questions import Answer, Question
from teamrunner.core.stages import CallRequest
from teamrunner.core.text import clean
from teamrunner.core.timeline import outcome_of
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
from teamrunner.testing import prompts
from teamrunner.testing.recording import (
    CallRecord,
    Exchange,
    Failure,
    File,
    Kind,
    Part,
    Recording,
    RecordingError,
    Reply,
    Report,
    RunRecord,
    ScopeRecord,
    Step,
    Stop,
    check_writable,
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
        made_by=prompts.fingerprint(),
        live_members=_names("live_members", live_members),
        recorded_tools=_names("recorded_tools", recorded_tools),
    )
    check_writable(file)
    recorder = _Recorder(recording)
    try:
        with installed(recorder):
            yield
    finally:
        if called := bool(recording.steps or any(run.calls for run in recording.runs)):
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


def _names(option: str, given: Iterable[str]) -> list[str]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TeamConfigError(f"{option} must be a list of names, not {given!r:.80}")
    return sorted({checked_id(f"each of {option}", name) for name in given})


class RecordingInterceptor(Interceptor):
    """The base of the recorder and the replayer, which must take the same keys out of a text."""

    # So that tracing sees what is played, and a block inside another takes its place.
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
class _Scope:
    """Where steps are added. `brief` is the user's share of the call's prompt."""

    record: ScopeRecord
    brief: str = ""
    last_asked: list[Part] = field(default_factory=list)


class _Recorder(RecordingInterceptor):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self.clock = count()
        self.members: set[str] = set()
        self.tools: set[str] = set()
        outside = _Scope(recording)
        # None inside a step: a replay never gets there, so nothing there is recorded.
        self.scope = ContextVar[_Scope | None]("teamrunner.recording", default=outside)
        # The step that is under way, and the call that it is of.
        self._within = ContextVar[tuple[Step, CallRequest] | None]("teamrunner.step", default=None)
        # By question id.
        self.open: dict[str, Exchange] = {}

    @contextmanager
    def run(self, team: str, run_id: str, goal: str | None) -> Iterator[RunInterceptor]:
        self.look_for_keys()
        if scope := self.scope.get():
            scope.record.runs.append(run := RunRecord(team, run_id, goal))
            yield _RecordedRun(self, run, scope.brief)
        else:
            yield RunInterceptor()

    async def executor(self, call: ActiveCall, proceed: Proceed[str]) -> str:
        if not (scope := self.scope.get()) or call.member_id in self.recording.live_members:
            return await proceed()
        with self._step(scope, "executor", prompts.of_executor(call, scope.brief)) as step:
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
        if not (scope := self.scope.get()):
            return await complete(request)
        with self._step(scope, "model", prompts.of_model(client, request, scope.brief)) as step:
            if restart := request.on_restart:

                async def counted() -> int | None:
                    step.restarts += 1
                    return await restart()

                request = replace(request, on_restart=counted)
            response = await complete(request)
            message = response.message
            step.reply = Reply(message.text, [*message.tool_calls], response.stop, response.usage)
            step.reply.search = response.search
            return response

    async def tool(
        self, tool_call: ToolCall, schema: ToolSchema | None, proceed: Proceed[ToolResult]
    ) -> ToolResult:
        if not (scope := self.scope.get()) or tool_call.name not in self.recording.recorded_tools:
            return await proceed()
        with self._step(scope, "tool", prompts.of_tool(tool_call)) as step:
            result = await proceed()
            files = [File.of(each) for each in result.attachments]
            step.reply = Reply(result.text, is_error=result.is_error, attachments=files)
            return result

    async def question(
        self,
        call: ActiveCall,
        question: Question,
        decide: Decide | None,
        proceed: Callable[[Decide | None], Awaitable[Answer]],
    ) -> Answer:
        exchange = self._add(call, Exchange(at=next(self.clock), question=replace(question, id="")))

        async def unrecorded() -> Answer:
            assert decide is not None
            # A replay gives the approver's answer, and never gets to what it does.
            self.scope.set(None)
            answer = await decide()
            exchange.by_approver = True
            return answer

        self.open[question.id] = exchange
        try:
            exchange.answer = answer = await proceed(decide and unrecorded)
        finally:
            self.open.pop(question.id, None)
        exchange.at = next(self.clock)
        return answer

    async def note(self, call: ActiveCall, note: GuidanceGiven, proceed: Proceed[None]) -> None:
        exchange = Exchange(at=next(self.clock), note=GuidanceGiven(note.text, note.for_task))
        await proceed()
        self._add(call, exchange)

    async def guidance(self, start: int, proceed: Proceed[News]) -> News:
        given, end = await proceed()
        if given and (scope := self.scope.get()):
            read = [
                GuidanceGiven(g.text, g.for_task, member_id=g.member_id, seq=g.seq) for g in given
            ]
            scope.record.exchanges.append(Exchange(at=next(self.clock), read=read, count=end))
        return given, end

    def _add(self, call: ActiveCall, exchange: Exchange) -> Exchange:
        if scope := self.scope.get():
            scope.record.exchanges.append(exchange)
        elif (within := self._within.get()) and within[1] is call.request:
            within[0].exchanges.append(exchange)
        return exchange

    @contextmanager
    def _step(self, scope: _Scope, kind: Kind, parts: list[Part]) -> Iterator[Step]:
        """Add a step, and note in it what the block reports or raises."""
        kept, scope.last_asked = prompts.common_prefix(scope.last_asked, parts), parts
        step = Step(kind=kind, at=next(self.clock), kept=kept, asked=parts[kept:])
        scope.record.steps.append(step)
        call = CURRENT.get()

        def report(activity: Activity | Notice) -> None:
            if isinstance(activity, Report):
                # A copy, as the run is about to stamp the event.
                step.reports.append(replace(activity))
            assert call is not None
            call.report(activity)

        scope_token = self.scope.set(None)
        step_token = self._within.set((step, call.request) if call else None)
        call_token = CURRENT.set(call and call.variant(report=report))
        try:
            yield step
        except Exception as error:
            step.failure = Failure.of(error)
            raise
        except BaseException as cancellation:
            step.unsent = kind == "model" and not may_be_billed(cancellation)
            raise
        finally:
            CURRENT.reset(call_token)
            self._within.reset(step_token)
            self.scope.reset(scope_token)
            if step.reply or step.failure:
                step.at = next(self.clock)


class _RecordedRun(RunInterceptor):
    def __init__(self, recorder: _Recorder, run: RunRecord, outer_brief: str) -> None:
        self._recorder = recorder
        self._run = run
        self._outer_brief = outer_brief
        self._in_flight: dict[str, CallRecord] = {}

    def began(self, run: DrivenRun) -> None:
        self._recorder.members.update(member.id for member in run.state.members)

    async def job(self, call: ActiveCall, proceed: Proceed[object]) -> object:
        self._in_flight[call.id] = record = CallRecord(id=call.id, member=call.member_id, at=0)
        record.resumed = bool(call.request.steps)
        brief = self._outer_brief or prompts.brief_of(self._run.goal, call.request)
        self._recorder.scope.set(_Scope(record, brief))
        try:
            return await proceed()
        except BaseException:
            if call.clock and call.clock.scope.cancel_called:
                record.ending = "timeout"
            raise

    def ended(self, request: CallRequest, event: Event) -> None:
        never_begun = CallRecord(id=request.id, member=request.member.id, at=0)
        record = self._in_flight.pop(request.id, never_begun)
        outcome, error = outcome_of(event)
        record.at = next(self._recorder.clock)
        record.ending = "cut" if outcome == "cut" else record.ending
        if record.steps and (last := record.steps[-1]).kind == "executor":
            if record.ending != "ended":
                # An executor may turn its cancellation into an error, which the run ignores.
                if last.failure and last.failure.kind == "error":
                    last.failure = None
            elif outcome == "failed" and not (last.reply or last.failure):
                # Or it may raise a cancellation that nobody asked for, and that is a failure.
                last.failure = Failure("error", error)
        self._run.calls.append(record)

    def heard(self, events: Sequence[Event]) -> None:
        run, recorder = self._run, self._recorder
        for event in events:
            match event:
                case RunStopping(reason="timeout" | "cancelled" | "error" as reason):
                    run.stop = Stop(next(recorder.clock), reason)
                case RunStopping(reason="waiting"):
                    run.waited = True
                case GuidanceGiven(member_id=None):
                    given = GuidanceGiven(event.text, event.for_task)
                    run.guidance.append((next(recorder.clock), given))
                case CallWaiting():
                    for id_ in recorder.open.keys() & event.question_ids:
                        recorder.open[id_].waited = True
