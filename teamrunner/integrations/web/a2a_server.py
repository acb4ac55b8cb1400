"""The team as an A2A agent. A task is a run, read from the store, so any replica can serve it."""

import json
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from hashlib import sha256
from importlib.metadata import version
from typing import Any

import anyio
from a2a import types as a2a
from a2a.helpers import new_data_part
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers import RequestHandler
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes import DefaultServerCallContextBuilder, create_jsonrpc_routes
from a2a.utils import errors
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from a2a.utils.task import validate_page_size
from fastapi import FastAPI, Request
from google.protobuf.json_format import MessageToDict
from sse_starlette.sse import AppStatus

from teamrunner.core.content import MODEL_MEDIA_TYPES, Attachment, media_type_of
from teamrunner.core.inbox import Message, answer_message, guidance_message
from teamrunner.core.limits import checked_id
from teamrunner.core.questions import Question
from teamrunner.core.tasks import Verdict
from teamrunner.core.text import fence
from teamrunner.integrations.progress import Progress
from teamrunner.integrations.web.routes import refusal_of, tenant_of
from teamrunner.integrations.web.tenants import TenantRuns
from teamrunner.runner.inner import answer_of, description_of, shortfall_of
from teamrunner.store.listing import RunInfo
from teamrunner.store.protocol import UnknownRunError, send

MAX_LISTED = 1_000
_PAGE_SIZE = 50
_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.05, 1
_YES = ("y", "yes", "approve", "approved")
_HOW_TO_APPROVE = 'Reply "yes" to approve. Anything else refuses, and is passed on as feedback.'
_State = a2a.TaskState
# By stop reason. Any other is a failure.
_STATES = {
    None: _State.TASK_STATE_WORKING,
    "waiting": _State.TASK_STATE_INPUT_REQUIRED,
    "done": _State.TASK_STATE_COMPLETED,
    "cancelled": _State.TASK_STATE_CANCELED,
    "plan_refused": _State.TASK_STATE_REJECTED,
}


def add_a2a(api: FastAPI, runs: TenantRuns, max_waiting: int) -> None:
    handler = _Handler(runs, max_waiting)
    api.router.routes += create_jsonrpc_routes(handler, "/a2a", _Context(), enable_v0_3_compat=True)

    @api.get(AGENT_CARD_WELL_KNOWN_PATH)
    async def agent_card(request: Request) -> dict[str, Any]:
        """Describe the team to A2A clients, which then use JSON-RPC at `/a2a`."""
        url = str(request.url).partition(AGENT_CARD_WELL_KNOWN_PATH)[0] + "/a2a"
        name, about = runs.name, description_of(runs.team)
        card = a2a.AgentCard(
            name=name,
            description=about,
            version=version("teamrunner"),
            supported_interfaces=[
                a2a.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=each)
                for each in ("1.0", "0.3")
            ],
            capabilities=a2a.AgentCapabilities(streaming=True),
            default_input_modes=["text/plain", "application/json", *MODEL_MEDIA_TYPES],
            default_output_modes=["text/plain"],
            skills=[a2a.AgentSkill(id="goal", name=name, description=about, tags=["team"])],
        )
        return agent_card_to_dict(card)


class _Context(DefaultServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        context = super().build(request)
        # Never `context.tenant`, which the caller may name itself.
        context.state.update(request=request, caller=tenant_of(request))
        return context


@contextmanager
def _as_a2a_errors() -> Iterator[None]:
    """The SDK would tell the caller all of any other error."""
    try:
        yield
    except errors.A2AError:
        raise
    except Exception as error:
        status, words = refusal_of(error)
        kinds = {
            404: errors.TaskNotFoundError,
            429: errors.InternalError,
            503: errors.InternalError,
        }
        raise kinds.get(status, errors.InvalidParamsError)(words) from None


class _Handler(RequestHandler):
    def __init__(self, runs: TenantRuns, max_waiting: int) -> None:
        self._runs, self._store, self._max_waiting = runs, runs.store, max_waiting
        self._waiting: Counter[str] = Counter()

    async def on_message_send(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> a2a.Task:
        tenant, pause = context.state["caller"], _LEAST_PAUSE_SECONDS
        at_once = (
            params.configuration.return_immediately or self._waiting[tenant] >= self._max_waiting
        )
        self._waiting[tenant] += 1
        with _as_a2a_errors(), ExitStack() as leaving:
            leaving.callback(self._waiting.__isub__, Counter([tenant]))
            key = await self._take(tenant, params)
            while (run := await self._awake(tenant, key)).stop_reason is None:
                # A server does not stop while a request is open, nor end one whose caller has left.
                is_over = AppStatus.should_exit or await context.state["request"].is_disconnected()
                if is_over or at_once:
                    break
                await anyio.sleep(pause := min(pause * 1.2, _MOST_PAUSE_SECONDS))
            return await self._task(run)

    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        tenant, since = context.state["caller"], time.time()
        with _as_a2a_errors():
            async for update in self._updates(tenant, await self._take(tenant, params), since):
                yield update

    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _as_a2a_errors():
            _refuse_ended(await self._runs.find(context.state["caller"], params.id))
            async for update in self._updates(context.state["caller"], params.id, time.time()):
                yield update

    async def on_get_task(self, params: a2a.GetTaskRequest, context: ServerCallContext) -> a2a.Task:
        with _as_a2a_errors():
            return await self._task(await self._runs.find(context.state["caller"], params.id))

    async def on_list_tasks(
        self, params: a2a.ListTasksRequest, context: ServerCallContext
    ) -> a2a.ListTasksResponse:
        validate_page_size(size := params.page_size if params.HasField("page_size") else _PAGE_SIZE)
        labels = {"context_id": params.context_id} if params.context_id else None
        since = params.status_timestamp_after.ToNanoseconds() / 1e9

        async def matching(after: str | None) -> list[RunInfo]:
            runs = await self._runs.latest(context.state["caller"], None, MAX_LISTED, after, labels)
            runs = [run for run in runs if run.updated_at >= since]
            return [run for run in runs if params.status in (0, _state_of(run))]

        with _as_a2a_errors():
            whole = await matching(None)
            left = await matching(params.page_token) if params.page_token else whole
            tasks = [await self._task(run, whole=params.include_artifacts) for run in left[:size]]
        token = left[size - 1].cursor if len(left) > size else ""
        return a2a.ListTasksResponse(
            tasks=tasks, next_page_token=token, page_size=size, total_size=len(whole)
        )

    async def on_cancel_task(
        self, params: a2a.CancelTaskRequest, context: ServerCallContext
    ) -> a2a.Task:
        with _as_a2a_errors():
            run = await self._runs.find(context.state["caller"], params.id)
            await self._store.cancel(run.run_id)
            async for _ in self._store.follow(run.run_id):
                pass
            if (run := await self._store.info(run.run_id)).stop_reason != "cancelled":
                raise errors.TaskNotCancelableError("the task has ended already")
            return await self._task(run)

    async def _no_pushing(self, params: object, context: ServerCallContext) -> Any:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_pushing
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_pushing

    async def on_get_extended_agent_card(self, params: object, context: ServerCallContext) -> Any:
        raise errors.UnsupportedOperationError

    # What a caller sends

    async def _take(self, tenant: str, params: a2a.SendMessageRequest) -> str:
        """Start a run, or give one an answer or guidance. Each message id has its effect once."""
        message = params.message
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        once = sha256(checked_id("messageId", message.message_id).encode()).hexdigest()[:32]
        text = "\n\n".join(part.text for part in message.parts if part.HasField("text"))
        if not message.task_id:
            await self._start(tenant, once, text, message)
            return once
        _refuse_ended(run := await self._runs.find(tenant, message.task_id))
        if any(part.HasField("raw") or part.HasField("url") for part in message.parts):
            raise errors.ContentTypeNotSupportedError("files can come only with a new task")
        data = [MessageToDict(part.data) for part in message.parts if part.HasField("data")]
        asked = await self._store.questions(run.run_id) if run.status == "waiting" else ()
        await send(self._store, run.run_id, _message_of(text, data, asked), once=f"a2a {once}")
        return message.task_id

    async def _start(self, tenant: str, key: str, goal: str, message: a2a.Message) -> None:
        digest = sha256(message.SerializeToString(deterministic=True)).hexdigest()[:32]
        with suppress(UnknownRunError):
            if (await self._runs.find(tenant, key)).metadata.get("message") != digest:
                raise errors.InvalidParamsError("another message has had this messageId")
            return
        files = [_file_of(part) for part in message.parts if not part.HasField("text")]
        labels = {"context_id": checked_id("contextId", message.context_id or key)}
        # A conversation goes on from its last task that is over.
        for run in await self._runs.latest(tenant, "ended", 1, None, labels):
            said = answer_of(await self._store.result(run.run_id))
            earlier = f"{fence('earlier-goal', run.goal)}\n\n{fence('earlier-answer', said)}"
            files.append(Attachment(earlier.encode(), "text/plain", "the conversation so far"))
        await self._runs.start(tenant, key, goal, files, labels | {"message": digest})

    # What it is told

    async def _awake(self, tenant: str, key: str) -> RunInfo:
        if (run := await self._runs.find(tenant, key)).status == "interrupted":
            await self._runs.wake(tenant, run)
        return run

    async def _updates(self, tenant: str, key: str, since: float) -> AsyncGenerator[Event]:
        run, progress, seq = await self._awake(tenant, key), Progress(), 0
        yield (task := await self._task(run))
        ids: dict[str, Any] = {"task_id": task.id, "context_id": task.context_id}
        if run.stop_reason:
            return
        while run.stop_reason is None:
            async for event in self._store.follow(run.run_id, seq):
                seq = event.seq
                if progress.apply(event) and event.time >= since:
                    said = _said(task, f"{task.id}-{seq}", [a2a.Part(text=progress.line)])
                    status = a2a.TaskStatus(state=_State.TASK_STATE_WORKING, message=said)
                    yield a2a.TaskStatusUpdateEvent(status=status, **ids)
            if (run := await self._awake(tenant, key)).stop_reason is None:
                await anyio.sleep(_MOST_PAUSE_SECONDS)
        task = await self._task(run)
        for artifact in task.artifacts:
            yield a2a.TaskArtifactUpdateEvent(artifact=artifact, last_chunk=True, **ids)
        yield a2a.TaskStatusUpdateEvent(status=task.status, **ids)

    async def _task(self, run: RunInfo, *, whole: bool = True) -> a2a.Task:
        key, parts = self._runs.key_of(run), []
        task = a2a.Task(id=key, context_id=run.metadata.get("context_id", key))
        task.status.state = _state_of(run)
        task.status.timestamp.FromNanoseconds(int(run.updated_at * 1e9))
        if whole and run.status == "waiting":
            for question in (await self._store.questions(run.run_id))[:1]:
                parts = [a2a.Part(text=_worded(question)), new_data_part(_as_json(question))]
        elif whole and run.status == "ended":
            result = await self._store.result(run.run_id)
            about = {"assurance": result.assurance, "branch": result.branch}
            task.metadata.update({"stop_reason": result.stop_reason, **about})
            if result.output:
                name = "output" if result.success else "partial output"
                task.artifacts.add(artifact_id="output", name=name).parts.add(text=result.output)
            if not result.success:
                parts = [a2a.Part(text=shortfall_of(result))]
        if parts:
            task.status.message.CopyFrom(_said(task, f"{key}-{run.updated_at}", parts))
        return task


def _state_of(run: RunInfo) -> a2a.TaskState:
    return _STATES.get(run.stop_reason, _State.TASK_STATE_FAILED)


def _refuse_ended(run: RunInfo) -> None:
    if run.status == "ended":
        raise errors.UnsupportedOperationError(
            "the task has ended, and takes no message; GetTask gives its outcome"
        )


def _said(task: a2a.Task, message_id: str, parts: list[a2a.Part]) -> a2a.Message:
    ids: dict[str, Any] = {"task_id": task.id, "context_id": task.context_id}
    return a2a.Message(role=a2a.Role.ROLE_AGENT, message_id=message_id, parts=parts, **ids)


def _as_json(question: Question) -> Any:
    return json.loads(json.dumps(asdict(question)))


def _worded(question: Question) -> str:
    if question.kind == "text":
        return question.text
    about = _as_json(question)["arguments" if question.kind == "tool" else "plan"]
    return f"{question.text}\n\n{json.dumps(about, indent=2)}\n\n{_HOW_TO_APPROVE}"


def _message_of(text: str, data: Sequence[Any], asked: Sequence[Question]) -> Message:
    """Read a message as the answer to the question that was shown, or else as guidance."""
    match data:
        case [{"question_id": id_, "approved": bool(approved)}]:
            return answer_message(id_, Verdict(approved, text))
        case [{"question_id": id_} as only] if len(only) == 1:
            return answer_message(id_, text)
        case [_, *_]:
            raise errors.InvalidParamsError('an answer\'s data has "question_id", and "approved"')
    if not asked:
        return guidance_message(text, None)
    if asked[0].kind == "text":
        return answer_message(asked[0].id, text)
    approved = text.strip(" \n.!").lower() in _YES
    return answer_message(asked[0].id, Verdict(approved, "" if approved else text))


def _file_of(part: a2a.Part) -> Attachment:
    if part.HasField("data"):
        data = json.dumps(MessageToDict(part.data), ensure_ascii=False).encode()
        return Attachment(data, "application/json", part.filename)
    if not part.HasField("raw"):
        # Fetching it would let a caller reach whatever this server can.
        raise errors.ContentTypeNotSupportedError("send a file's bytes, and not its address")
    media_type = part.media_type or media_type_of(part.raw) or "text/plain"
    return Attachment(part.raw, media_type, part.filename)
