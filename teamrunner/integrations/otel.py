"""OpenTelemetry spans for runs, tasks, calls, models and tools, by the GenAI conventions."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import anyio

from teamrunner.calls.call import ActiveCall
from teamrunner.calls.interception import (
    DrivenRun,
    Interceptor,
    Proceed,
    RunInterceptor,
    installed,
)
from teamrunner.core import events as ev
from teamrunner.core.errors import TeamConfigError, describe, leaves
from teamrunner.core.stages import CallRequest, Purpose
from teamrunner.core.state import RunState
from teamrunner.core.tasks import TaskStatus, Verdict
from teamrunner.core.text import clean, cut
from teamrunner.core.timeline import outcome_of
from teamrunner.core.tool_schema import ToolSchema
from teamrunner.core.usage import NO_USAGE, Usage
from teamrunner.extras import missing
from teamrunner.llm.client import target_of
from teamrunner.llm.protocol import (
    Complete,
    LLMClient,
    LLMRequest,
    LLMResponse,
    Message,
    ToolCall,
    model_name,
)
from teamrunner.llm.providers import keys_in_environment
from teamrunner.tools.redaction import redact
from teamrunner.tools.toolbox import ToolResult

try:
    from opentelemetry import trace
    from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider
except ImportError as error:
    raise missing("otel", error) from error

__all__ = ["tracing"]

MAX_TEXT_CHARS = 30_000
_MAX_ID_CHARS = 200
# Where the conventions have another name than ours.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
# Those that the conventions list, and that are reached as "openai/..." with their own URL.
_HOSTS = {
    "api.anthropic.com": "anthropic",
    "api.cohere.ai": "cohere",
    "api.deepseek.com": "deepseek",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral_ai",
    "api.perplexity.ai": "perplexity",
    "api.x.ai": "x_ai",
    "generativelanguage.googleapis.com": "gcp.gemini",
}
_JUDGE_NOTHING = (Purpose.PLAN, Purpose.WORK, Purpose.BLIND_TESTS)
_TALK = (
    ev.QuestionAsked
    | ev.CallWaiting
    | ev.QuestionAnswered
    | ev.CallContinued
    | ev.GuidanceGiven
    | ev.FollowedUp
)
_QUESTION = "teamrunner.question.id"
_FINISH_REASONS = {"end": "stop", "length": "length", "refusal": "content_filter"}


def tracing(
    tracer_provider: TracerProvider | None = None, *, content: bool = False
) -> AbstractContextManager[None]:
    """Trace the runs that start in this `with` block, under the span that is current at each start.

    The provider is the global one unless given. With `content`, spans also hold goals, prompts,
    replies, tools' arguments and results, and the text of errors. Raises `TeamConfigError` for an
    argument of another type.

    Beside the `gen_ai` attributes, ours start with `teamrunner.`. A run has `run.id`,
    `stop_reason` and `assurance`. A task has `task.id`, `task.status`, `task.attempts` and
    `task.assurance`. A call has `call.id`, `attempt.id`, `attempt`, `purpose` and, if it judges,
    `passed`. Questions, answers, guidance and follow-ups are span events. `error.type` is an
    exception's class, a `stop_reason`, `timeout`, `unusable_reply`, `tool_error`, `rejected` or
    `blocked`.
    """
    if not isinstance(tracer_provider, TracerProvider | None):
        kind = type(tracer_provider).__name__
        raise TeamConfigError(f"tracer_provider must be a TracerProvider or None, not {kind}")
    if not isinstance(content, bool):
        raise TeamConfigError(f"content must be True or False, not {content!r:.80}")
    return installed(_Tracing(trace.get_tracer("teamrunner", None, tracer_provider), content))


class _Tracing(Interceptor):
    """Makes the spans of runs, models and tools, and decides what text any span may hold."""

    def __init__(self, tracer: trace.Tracer, content: bool) -> None:
        self._tracer = tracer
        self._content = content
        self._secrets = keys_in_environment() if content else set()

    def keep_secret(self, keys: Collection[str]) -> None:
        if self._content:
            self._secrets.update(keys)

    @contextmanager
    def run(self, team: str, run_id: str, goal: str | None) -> Iterator[RunInterceptor]:
        if self._content:
            self._secrets |= keys_in_environment()
        attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": team,
            "teamrunner.run.id": run_id,
        }
        span = self.start(f"invoke_workflow {team}", attributes)
        traced = _TracedRun(self, span)
        with self.inside(span):
            try:
                yield traced
            finally:
                traced.close()

    async def model(
        self, client: LLMClient, complete: Complete, request: LLMRequest
    ) -> LLMResponse:
        provider, slash, name = model_name(client).partition("/")
        if not slash:
            provider, name = type(client).__name__, provider
        url = target.url if (target := target_of(client)) else None
        provider = _PROVIDERS.get(provider, provider)
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": _HOSTS.get(url.host, provider) if url else provider,
            "gen_ai.request.model": name,
            "gen_ai.request.max_tokens": request.max_output_tokens,
            "gen_ai.request.temperature": request.temperature,
            "gen_ai.output.type": "json" if request.output_schema else None,
            "server.address": url and url.host,
            "server.port": url and (url.port or (443 if url.scheme == "https" else 80)),
        }
        span = self.start(f"chat {name}", attributes, kind=SpanKind.CLIENT)
        with self.inside(span):
            self.set_messages(span, "gen_ai.input.messages", request.messages)
            if request.system and self._holds_content(span):
                parts = [{"type": "text", "content": self._safe(request.system)}]
                span.set_attribute("gen_ai.system_instructions", _json(parts))
            response = await complete(request)
            reason = _FINISH_REASONS.get(response.stop, "error")
            reason = "tool_call" if response.message.tool_calls else reason
            span.set_attribute("gen_ai.response.finish_reasons", [reason])
            self.set_messages(
                span, "gen_ai.output.messages", [response.message], finish_reason=reason
            )
            if response.usage:
                _set_usage(span, response.usage)
            return response

    async def tool(
        self, tool_call: ToolCall, schema: ToolSchema | None, proceed: Proceed[ToolResult]
    ) -> ToolResult:
        # A name that a model made up is content, and would make span names without number.
        name = schema.name if schema else "unknown"
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": clean(tool_call.id[:_MAX_ID_CHARS]),
        }
        span = self.start(f"execute_tool {name}", attributes)
        with self.inside(span):
            self.set_text(span, "gen_ai.tool.description", schema.description if schema else None)
            self.set_text(span, "gen_ai.tool.call.arguments", tool_call.arguments)
            result = await proceed()
            if result.is_error:
                self.fail(span, "tool_error", result.text)
            else:
                self.set_text(span, "gen_ai.tool.call.result", result.text)
            return result

    def start(
        self,
        name: str,
        attributes: dict[str, Any],
        parent: Span | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        context = None if parent is None else trace.set_span_in_context(parent)
        known = {key: value for key, value in attributes.items() if value is not None}
        return self._tracer.start_span(name, context, kind, known)

    @contextmanager
    def inside(self, span: Span, *, end: bool = True) -> Iterator[None]:
        """Make the span current, and mark it with what the block raises."""
        # The API's own record of an exception would hold its text, which may quote a prompt.
        with trace.use_span(span, end, record_exception=False, set_status_on_exception=False):
            try:
                yield
            except anyio.get_cancelled_exc_class():
                # Whoever ends the span later can tell a time-out from a cancellation.
                if end:
                    span.set_attribute("teamrunner.cancelled", True)
                raise
            except Exception as error:
                self.fail(span, type(next(leaves(error))).__qualname__, describe(error))
                raise

    def fail(self, span: Span, kind: str, text: str | None) -> None:
        span.set_attribute("error.type", kind)
        span.set_status(StatusCode.ERROR, self._safe(text) if text and self._content else None)

    def set_text(self, span: Span, key: str, text: str | None) -> None:
        if text and self._holds_content(span):
            span.set_attribute(key, self._safe(text))

    def add_event(
        self, span: Span, name: str, attributes: dict[str, Any], text: str | None
    ) -> None:
        if text and self._holds_content(span):
            attributes["teamrunner.text"] = self._safe(text)
        span.add_event(f"teamrunner.{name}", attributes)

    def set_messages(self, span: Span, key: str, messages: Sequence[Message], **more: str) -> None:
        if self._holds_content(span):
            shaped = [{"role": each.role, "parts": self._parts(each), **more} for each in messages]
            span.set_attribute(key, _json(shaped))

    def _parts(self, message: Message) -> list[dict[str, Any]]:
        text = self._safe(message.text)
        if message.role == "tool":
            id_ = self._safe(message.tool_call_id or "")
            return [{"type": "tool_call_response", "id": id_, "response": text}]
        # An attachment is only named: its data would be too large for a span.
        texts = [text, *(self._safe(f"[{each}]") for each in message.attachments)]
        parts: list[dict[str, Any]] = [{"type": "text", "content": each} for each in texts if each]
        for call in message.tool_calls:
            id_, name, arguments = map(self._safe, (call.id, call.name, call.arguments))
            parts.append({"type": "tool_call", "id": id_, "name": name, "arguments": arguments})
        return parts

    def _holds_content(self, span: Span) -> bool:
        return self._content and span.is_recording()

    def _safe(self, text: str) -> str:
        return clean(cut(redact(text, self._secrets), MAX_TEXT_CHARS))


@dataclass(slots=True)
class _TracedCall:
    span: Span
    usage: Usage = NO_USAGE
    returned: bool = False
    timed_out: bool = False


class _TracedRun(RunInterceptor):
    """Makes the spans of one run's tasks and calls, and finishes the run's own."""

    def __init__(self, tracing: _Tracing, span: Span) -> None:
        self._tracing = tracing
        self._span = span
        self._state: RunState | None = None
        self._tasks: dict[str, Span] = {}
        self._calls: dict[str | None, _TracedCall] = {}

    def began(self, run: DrivenRun) -> None:
        self._state = run.state
        goal = Message("user", run.state.started.goal)
        self._tracing.set_messages(self._span, "gen_ai.input.messages", [goal])

    async def job(self, call: ActiveCall, proceed: Proceed[object]) -> object:
        request, tracing = call.request, self._tracing
        name, parent = request.purpose.value, self._span
        attributes: dict[str, Any] = {
            "teamrunner.run.id": call.run_id,
            "teamrunner.task.id": request.task_id,
        }
        if task := request.task:
            if task.id not in self._tasks:
                self._tasks[task.id] = span = tracing.start("task", attributes, parent)
                tracing.set_text(span, "teamrunner.task.description", task.description)
            parent = self._tasks[task.id]
        attributes |= {
            "teamrunner.call.id": request.id,
            "teamrunner.attempt.id": request.attempt_id,
            "teamrunner.purpose": request.purpose.value,
            "teamrunner.attempt": request.attempt,
        }
        if by_member := call.member_id != ev.ENGINE:
            name = f"invoke_agent {call.member_id}"
            attributes["gen_ai.operation.name"] = "invoke_agent"
            attributes["gen_ai.agent.name"] = call.member_id
        self._calls[request.id] = traced = _TracedCall(tracing.start(name, attributes, parent))
        # The span ends with the call's last event, which says how it went.
        with tracing.inside(traced.span, end=False):
            if by_member:
                tracing.set_messages(
                    traced.span, "gen_ai.input.messages", [Message("user", request.prompt)]
                )
            try:
                reply = await proceed()
            finally:
                traced.timed_out = bool(call.clock and call.clock.scope.cancel_called)
        traced.returned = True
        if isinstance(reply, str):
            output = [Message("assistant", reply)]
            tracing.set_messages(
                traced.span, "gen_ai.output.messages", output, finish_reason="stop"
            )
        return reply

    def ended(self, request: CallRequest, event: ev.Event) -> None:
        if (traced := self._calls.pop(request.id, None)) is None:
            return
        span, (outcome, text) = traced.span, outcome_of(event)
        if outcome == "cut" and self._stops_to_wait():
            span.set_attribute("teamrunner.waiting", True)
        elif outcome == "cut":
            span.set_attribute("teamrunner.cancelled", True)
        elif outcome == "failed" and traced.returned:
            self._tracing.fail(span, "unusable_reply", text)
        elif outcome == "failed" and traced.timed_out:
            self._tracing.fail(span, "timeout", None)
        elif outcome != "failed" and request.purpose not in _JUDGE_NOTHING:
            span.set_attribute("teamrunner.passed", outcome == "ok")
        if traced.usage is not NO_USAGE:
            _set_usage(span, traced.usage)
        span.end()

    def heard(self, events: Sequence[ev.Event]) -> None:
        for event in events:
            if isinstance(event, ev.UsageReported) and (traced := self._calls.get(event.call)):
                traced.usage += event.usage
            elif isinstance(event, _TALK):
                self._add_event(event)
            if event.task_id in self._tasks and self._is_settled(event.task_id):
                self._end_task(event.task_id)

    def _add_event(self, event: _TALK) -> None:
        attributes: dict[str, Any] = {}
        text: str | None = None
        match event:
            case ev.QuestionAsked(question=question):
                attributes = {_QUESTION: question.id, "teamrunner.question.kind": question.kind}
                text = question.text
            case ev.CallWaiting():
                attributes = {"teamrunner.question.ids": event.question_ids}
            case ev.CallContinued():
                attributes = {_QUESTION: event.question_id}
            case ev.QuestionAnswered(answer=str(text)):
                attributes = {_QUESTION: event.question_id}
            case ev.QuestionAnswered(answer=Verdict(approved=approved, feedback=text)):
                attributes = {_QUESTION: event.question_id, "teamrunner.approved": approved}
            case ev.GuidanceGiven(text=text) | ev.FollowedUp(message=text):
                pass
        traced = self._calls.get(event.call)
        self._tracing.add_event(traced.span if traced else self._span, event.type, attributes, text)

    def _stops_to_wait(self) -> bool:
        stopping = self._state and self._state.stopping
        return bool(stopping and stopping.reason == "waiting")

    def close(self) -> None:
        for traced in self._calls.values():
            traced.span.end()
        for task_id in list(self._tasks):
            self._end_task(task_id)
        if not (self._state and (ended := self._state.ended)):
            return
        span, usage = self._span, sum(self._state.usage.values(), NO_USAGE)
        span.set_attribute("teamrunner.stop_reason", ended.stop_reason)
        span.set_attribute("teamrunner.assurance", self._state.assurance)
        _set_usage(span, usage)
        if ended.stop_reason == "done":
            output = [Message("assistant", self._state.output())]
            self._tracing.set_messages(span, "gen_ai.output.messages", output, finish_reason="stop")
        elif ended.stop_reason == "cancelled":
            span.set_attribute("teamrunner.cancelled", True)
        elif ended.stop_reason != "waiting":
            self._tracing.fail(span, ended.stop_reason, ended.error)

    def _is_settled(self, task_id: str) -> bool:
        assert self._state is not None
        task = self._state.board.tasks[task_id]
        return task.status is TaskStatus.DONE or self._state.is_exhausted(task)

    def _end_task(self, task_id: str) -> None:
        assert self._state is not None
        span, task = self._tasks.pop(task_id), self._state.board.tasks[task_id]
        span.set_attribute("teamrunner.task.status", task.status.value)
        span.set_attribute("teamrunner.task.attempts", task.attempts)
        if task.status is TaskStatus.DONE:
            span.set_attribute("teamrunner.task.assurance", task.assurance)
        elif task.status is TaskStatus.REJECTED:
            how = "blocked" if task.blocked else "rejected"
            self._tracing.fail(span, how, task.error or task.feedback)
        span.end()


def _set_usage(span: Span, usage: Usage) -> None:
    if usage.total_tokens:
        span.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens)
        span.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)
        span.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens)
    if usage.cost_usd is not None:
        span.set_attribute("teamrunner.cost_usd", usage.cost_usd)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
