"""The REST routes, and what every request passes first: who it is from, and its limits."""

import json
import logging
import math
from abc import ABC, abstractmethod
from base64 import b64decode
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from importlib.metadata import version
from typing import Annotated, Any

import anyio
from fastapi import Depends, FastAPI, Header, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool
from sse_starlette import EventSourceResponse
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from teamrunner.calls.log import logger
from teamrunner.core import events as ev
from teamrunner.core.content import Attachment
from teamrunner.core.errors import (
    InboxError,
    RunBusyError,
    TeamConfigError,
    TeamRunnerError,
    describe,
)
from teamrunner.core.limits import MAX_NUMBER, checked_id
from teamrunner.core.questions import Question
from teamrunner.core.result import TeamRunResult
from teamrunner.core.tasks import Verdict
from teamrunner.runner.inputs import MAX_ATTACHMENTS
from teamrunner.store.listing import RunInfo, RunStatus
from teamrunner.store.protocol import Store, UnknownRunError

Authenticate = Callable[[Request], Awaitable[str | None]]

# Of a tenant's name and of a run's id, which make the id in the store together.
MAX_NAME_CHARS = 99
# The longest text with every character escaped; and that with the most attachments, in base64.
MAX_BODY_BYTES, MAX_UPLOAD_BYTES = 2_000_000, 70_000_000
# A follower that takes nothing for this long is dropped, and can come back with its last id.
SEND_SECONDS = 30
# What events say of the server: its folders, its PATH and its own notes.
_PRIVATE = {ev.RunStarted: ("verification", "workspace", "metadata"), ev.RunResumed: ("revision",)}


class TooManyError(TeamRunnerError):
    """There is no room for the request now."""


_STATUSES: dict[type[Exception], int] = {
    UnknownRunError: 404,
    InboxError: 409,
    RunBusyError: 409,
    TeamConfigError: 422,
    TooManyError: 429,
}


class Runs(ABC):
    """The runs that the routes serve. A `key` is a tenant's name for one."""

    store: Store

    @abstractmethod
    def key_of(self, run: RunInfo) -> str: ...

    @abstractmethod
    async def find(self, tenant: str, key: str) -> RunInfo:
        """Raise `UnknownRunError` unless the run is the tenant's."""

    @abstractmethod
    async def latest(
        self, tenant: str, status: RunStatus | None, limit: int, after: str | None
    ) -> list[RunInfo]: ...

    @abstractmethod
    async def start(self, tenant: str, key: str, goal: str, files: Sequence[Attachment]) -> None:
        """Return once the run is stored, whether by this call or by an earlier one."""

    @abstractmethod
    async def resume(self, tenant: str, run: RunInfo, message: str | None) -> None: ...


# Bodies


def _from_base64(text: object) -> bytes:
    # Pydantic's own type passes over what is not base64, and so would change the file.
    return b64decode("".join(str(text).split()), validate=True)


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class File(_Body):
    name: str = ""
    media_type: str = Field(examples=["image/png"])
    data: Annotated[bytes, BeforeValidator(_from_base64)] = Field(description="In plain base64.")


class Start(_Body):
    goal: str
    attachments: list[File] = Field([], max_length=MAX_ATTACHMENTS)


class Approval(_Body):
    """The answer to a plan or a tool call."""

    approved: StrictBool
    feedback: str = ""


class Reply(_Body):
    """The answer to a question of the kind `text`."""

    text: str


class Guidance(_Body):
    text: str
    task_id: str | None = None


class Resume(_Body):
    message: str | None = Field(None, description="A follow-up, which asks for more.")


class RunSummary(BaseModel):
    id: str
    status: RunStatus
    stop_reason: ev.StopReason | None
    goal: str
    started_at: float
    updated_at: float
    cursor: str = Field(description="Give it as `after`, to list the runs after this one.")


class RunDetail(RunSummary):
    questions: list[Question]
    result: TeamRunResult | None = Field(description="Set once the run has ended.")


# Routes


def api_for(runs: Runs, authenticate: Authenticate, max_streams: int) -> FastAPI:
    # FastAPI's own pages of docs load their scripts from elsewhere.
    api = FastAPI(title="teamrunner", version=version("teamrunner"), docs_url=None, redoc_url=None)
    api.add_middleware(_Door, authenticate, max_streams)
    api.add_exception_handler(TeamRunnerError, _refuse)
    api.add_exception_handler(RequestValidationError, _refuse)
    store = runs.store

    async def callers_run(request: Request, run_id: str) -> RunInfo:
        return await runs.find(tenant_of(request), run_id)

    Run = Annotated[RunInfo, Depends(callers_run)]

    def summary(run: RunInfo) -> dict[str, Any]:
        fields = RunSummary.model_fields.keys() - {"id"}
        return {"id": runs.key_of(run), **{name: getattr(run, name) for name in fields}}

    @api.put("/runs/{run_id}", status_code=202)
    async def start(request: Request, run_id: str, body: Start) -> RunSummary:
        """Start a run under an id of your choice. It is safe to repeat."""
        files = [Attachment(each.data, each.media_type, each.name) for each in body.attachments]
        await runs.start(tenant_of(request), run_id, body.goal, files)
        return RunSummary(**summary(await callers_run(request, run_id)))

    @api.get("/runs")
    async def list_runs(
        request: Request,
        status: RunStatus | None = None,
        limit: Annotated[int, Query(ge=1, le=200)] = 50,
        after: str | None = None,
    ) -> list[RunSummary]:
        """List your runs, the latest first."""
        found = await runs.latest(tenant_of(request), status, limit, after)
        return [RunSummary(**summary(run)) for run in found]

    @api.get("/runs/{run_id}")
    async def show(run: Run) -> RunDetail:
        """Give a run's status, its open questions and, once it has ended, its result."""
        result = await store.result(run.run_id) if run.status == "ended" else None
        result = result and result.model_copy(update={"metadata": {}})
        questions = [] if result else await store.questions(run.run_id)
        return RunDetail(**summary(run), questions=questions, result=result)

    @api.get(
        "/runs/{run_id}/events",
        responses={200: {"content": {"text/event-stream": {}}}, 204: {"description": "No more"}},
        response_class=Response,
    )
    async def follow(
        run: Run, last_event_id: Annotated[int, Header(ge=0, le=MAX_NUMBER)] = 0
    ) -> Response:
        """Stream events while the run is running. Reconnect until the answer is 204."""
        if run.status == "ended" and not await anext(store.follow(run.run_id, last_event_id), None):
            return Response(status_code=204)
        events = store.follow(run.run_id, last_event_id)
        return EventSourceResponse(_as_sse(events))

    @api.post("/runs/{run_id}/answers/{question_id}", status_code=204)
    async def answer(run: Run, question_id: str, body: Approval | Reply) -> None:
        """Answer a question. A run that has stopped to wait is then resumed."""
        value = body.text if isinstance(body, Reply) else Verdict(body.approved, body.feedback)
        await store.answer(run.run_id, question_id, value)

    @api.post("/runs/{run_id}/guidance", status_code=204)
    async def tell(run: Run, body: Guidance) -> None:
        """Steer the run, or one of its tasks."""
        await store.tell(run.run_id, body.text, body.task_id)

    @api.post("/runs/{run_id}/resume", status_code=202, response_class=Response)
    async def resume(request: Request, run: Run, body: Resume | None = None) -> None:
        """Resume after a cancel, an error or a used-up budget, or follow up with a message."""
        await runs.resume(tenant_of(request), run, body.message if body else None)

    @api.post("/runs/{run_id}/cancel", status_code=204)
    async def cancel(run: Run) -> None:
        """Stop the run, and keep its work."""
        await store.cancel(run.run_id)

    return api


async def _as_sse(events: AsyncIterator[ev.Event]) -> AsyncIterator[bytes]:
    try:
        async for event in events:
            if not isinstance(event, ev.StepSaved):
                data = event.to_json()
                if private := _PRIVATE.get(type(event)):
                    data = json.dumps(
                        {k: v for k, v in json.loads(data).items() if k not in private}
                    )
                yield f"id: {event.seq}\nevent: {event.type}\ndata: {data}\n\n".encode()
                # Or a backlog would all be written to a follower that has left.
                await anyio.lowlevel.checkpoint()
    except TeamRunnerError as error:
        refusal_of(error)  # The stream ends, and its follower hears why when it comes back.


def refusal_of(error: Exception) -> tuple[int, str]:
    """Return the status and the words for an error. One that is ours to fix is only logged."""
    if isinstance(error, RequestValidationError):
        places = ((".".join(map(str, e["loc"]))[:100], e["msg"]) for e in error.errors()[:5])
        return 422, "; ".join(f"{place}: {message}" for place, message in places)
    if status := _STATUSES.get(type(error)):
        return status, str(error)
    if log := logger(logging.ERROR):
        log.error("request_failed", error=describe(error))
    return 503, "the server could not do that, and has logged why; try again later"


async def _refuse(request: Request, error: Exception) -> Response:
    return _refusal(*refusal_of(error))


def _refusal(status: int, detail: str) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}}.get(status)
    return Response(json.dumps({"detail": detail}), status, headers, JSONResponse.media_type)


def tenant_of(request: Request) -> str:
    return str(request.scope["teamrunner.tenant"])


class _Door:
    """Admits a request to any route, before its body is read."""

    def __init__(self, app: ASGIApp, authenticate: Authenticate, max_streams: int) -> None:
        self._app, self._authenticate, self._max_streams = app, authenticate, max_streams
        self._streams: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        if (tenant := await self._authenticate(request)) is None:
            return await _refusal(401, "you are not known here")(scope, receive, send)
        # Anything else, such as False or "", must not become one tenant that all strangers share.
        if len(checked_id("the tenant that authenticate gave", tenant)) > MAX_NAME_CHARS:
            raise TeamConfigError(f"a tenant's name has at most {MAX_NAME_CHARS} characters")
        is_upload = request.method == "PUT" or scope["path"].endswith("/a2a")
        limit = MAX_UPLOAD_BYTES if is_upload else MAX_BODY_BYTES
        if refusal := _refusal_by_headers(request, limit):
            return await refusal(scope, receive, send)
        streaming = False

        async def watched(message: Message) -> None:
            nonlocal streaming, refusal
            if b"text/event-stream" in dict(message.get("headers", ())).get(b"content-type", b""):
                if self._streams[tenant] < self._max_streams:
                    streaming, self._streams[tenant] = True, self._streams[tenant] + 1
                else:
                    refusal = _refusal(
                        429, f"you have {self._max_streams:,} streams open, the most"
                    )
            elif message.get("status") == 413:
                refusal = _too_large(limit)
            if refusal:
                answering.cancel()
            else:
                answering.deadline = anyio.current_time() + SEND_SECONDS
                await send(message)
                answering.deadline = math.inf

        try:
            with anyio.CancelScope() as answering:
                limited = RequestBodyLimitMiddleware(self._app, limit)
                await limited({**scope, "teamrunner.tenant": tenant}, receive, watched)
        finally:
            if streaming:
                self._streams -= Counter([tenant])
        return await refusal(scope, receive, send) if refusal else None


def _refusal_by_headers(request: Request, limit: int) -> Response | None:
    size, kind = (request.headers.get(f"content-{name}", "") for name in ("length", "type"))
    if size.isdecimal() and int(size[:20]) > limit:
        return _too_large(limit)
    # Any site can have a browser post a form with its user's cookies, but never JSON.
    must_be_json = size not in ("", "0") or (
        request.method == "POST" and "origin" in request.headers
    )
    if must_be_json and not kind.partition(";")[0].strip().lower().endswith(("/json", "+json")):
        return _refusal(415, "send JSON, with Content-Type: application/json")
    return None


def _too_large(limit: int) -> Response:
    return _refusal(413, f"the body has over {limit:,} bytes")
