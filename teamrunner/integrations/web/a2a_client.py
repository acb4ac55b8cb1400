"""`A2AExecutor`: a remote A2A agent as a member."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from hashlib import sha256
from typing import Any, TypeVar, cast
from uuid import uuid4

import anyio
import httpx
from a2a import types as a2a
from a2a.client import A2ACardResolver, A2AClientError, Client, ClientConfig, ClientFactory
from a2a.utils.errors import A2AError, InternalError, TaskNotFoundError
from google.protobuf.json_format import MessageToDict

from teamrunner.agents.command import served_call
from teamrunner.calls.call import CURRENT, ActiveCall, in_tool_call
from teamrunner.calls.executor import BuiltinExecutor, Opened, Resources
from teamrunner.calls.interception import offline
from teamrunner.core.errors import FatalError, TeamConfigError, TeamRunnerError, describe
from teamrunner.core.limits import MAX_REPLY_CHARS, TRIES
from teamrunner.core.text import cut, quote

T = TypeVar("T")

MAX_RESPONSE_BYTES = 100_000_000
_MAX_ERROR_CHARS = 1_500
_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.05, 2
_CANCEL_SECONDS = 5
# An agent may ignore the wish to return at once, so only the member's timeout limits a reply.
_TIMEOUT = httpx.Timeout(30, read=None)
_ASK_SECONDS = 30
_State = a2a.TaskState
_BUSY = (_State.TASK_STATE_SUBMITTED, _State.TASK_STATE_WORKING)


class A2AExecutor(BuiltinExecutor):
    """Gives each call, with the run's attachments, to the A2A agent whose card is under `url`.

    Its questions become the run's, and a resumed run goes back to the task that it had begun.
    `headers` go with every request, and only to that origin. It reports no usage.

    Raises `TeamConfigError` for a `url` that is not HTTP. A run raises that, before any call, if
    the card cannot be read.
    """

    def __init__(self, url: str, *, headers: Mapping[str, str] | None = None) -> None:
        try:
            self._url, self._headers = httpx.URL(url), httpx.Headers(headers)
        except (httpx.InvalidURL, TypeError, ValueError, AttributeError):
            raise TeamConfigError("A2AExecutor takes a URL, and headers of ASCII text") from None
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise TeamConfigError("an A2A agent's url must begin with http:// or https://")
        self._name = f"the agent at {self._url.netloc.decode()}"

    def __repr__(self) -> str:
        return f"<A2AExecutor {self._url.netloc.decode()}>"

    async def open(self, resources: Resources) -> Opened:
        resources.secrets.update(
            word for value in self._headers.values() for word in value.split() if len(word) >= 16
        )
        client = cast(Client, None) if offline() else await resources.hold(self, self._connected)

        async def execute(prompt: str) -> str:
            return await _Conversation(self._name, client, prompt).answer()

        # It has no way to the workspace, so it is told nothing of that.
        return Opened(execute, reserves=False, reports="nothing", readable=lambda path: False)

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Client]:
        make = partial(
            httpx.AsyncClient,
            headers={**self._headers, "accept-encoding": "identity"},
            timeout=_TIMEOUT,
            event_hooks={"response": [_limit_size]},
        )
        async with await anyio.to_thread.run_sync(make) as http:
            try:
                with anyio.fail_after(_ASK_SECONDS):
                    card = await A2ACardResolver(http, str(self._url)).get_agent_card()
                for each in card.supported_interfaces:
                    if each.protocol_binding != "GRPC" and _origin(each.url) != _origin(self._url):
                        raise ValueError(
                            f"it leads to {quote(each.url)}; if you trust it, use that"
                        )
                config = ClientConfig(
                    streaming=False,
                    polling=True,
                    httpx_client=http,
                    supported_protocol_bindings=["JSONRPC", "HTTP+JSON"],
                )
                client = ClientFactory(config).create(card)
            except (A2AError, ValueError, TimeoutError, httpx.InvalidURL) as error:
                why = cut(describe(error), _MAX_ERROR_CHARS)
                raise TeamConfigError(f"cannot use the card of {self._name}: {why}") from None
            yield client


def _origin(url: str | httpx.URL) -> tuple[str, bytes]:
    return httpx.URL(url).scheme, httpx.URL(url).netloc


async def _limit_size(response: httpx.Response) -> None:
    if response.headers.get("content-encoding", "identity") != "identity":
        raise A2AClientError("its response is compressed, which was not asked for")
    response.stream = _Limited(cast(httpx.AsyncByteStream, response.stream))


class _Limited(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        room = MAX_RESPONSE_BYTES
        async for chunk in self._stream:
            if (room := room - len(chunk)) < 0:
                raise A2AClientError(f"its response has over {MAX_RESPONSE_BYTES:,} bytes")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


class _Conversation:
    """One call. Each message that the agent has taken is a saved step, with its task's id."""

    def __init__(self, name: str, client: Client, prompt: str) -> None:
        self._name, self._client, self._prompt = name, client, prompt
        self._call: ActiveCall | None = served_call(prompt)
        call = self._call
        self._sent: list[Any] = (
            [s for s in call.request.steps if s["kind"] == "a2a"] if call else []
        )
        # The same after a crash, so that an agent can tell a repeat.
        place = ascii((call.key, call.began, call.attempt, prompt)) if call else uuid4().hex
        self._key = sha256(place.encode()).hexdigest()[:32]

    async def answer(self) -> str:
        reply: a2a.Task | a2a.Message | None = None
        with suppress(TaskNotFoundError):
            reply = await self._get(self._sent[-1]["task"]) if self._sent else None
        if not isinstance(reply, a2a.Task) or reply.status.state == _State.TASK_STATE_CANCELED:
            files = self._call.attachments if self._call else ()
            parts = (a2a.Part(raw=f.data, media_type=f.media_type, filename=f.name) for f in files)
            reply = await self._send(a2a.Message(parts=[a2a.Part(text=self._prompt), *parts]))
        while isinstance(reply, a2a.Task):
            task = await self._settled(reply)
            said = _text_of(task.status.message.parts)
            if task.status.state != _State.TASK_STATE_INPUT_REQUIRED:
                return self._outcome(task, said)
            if (call := CURRENT.get()) is None:
                raise FatalError(f"{self._name} has a question, and nobody can answer it: {said}")
            # Its next question may have the same words, and must not get the same answer.
            with in_tool_call(len(self._sent)) if self._call else nullcontext():
                words = await call.ask(said or "The remote agent needs more input.")
            answer = a2a.Message(task_id=task.id, context_id=task.context_id)
            answer.parts.add(text=words)
            reply = await self._send(answer)
        return _text_of(reply.parts)

    def _outcome(self, task: a2a.Task, said: str) -> str:
        if task.status.state == _State.TASK_STATE_COMPLETED:
            spoken = [each for each in task.history if each.role == a2a.Role.ROLE_AGENT]
            made = "\n\n".join(_text_of(artifact.parts) for artifact in task.artifacts)
            return cut(
                made or said or (_text_of(spoken[-1].parts) if spoken else ""), MAX_REPLY_CHARS
            )
        state = _State.Name(task.status.state).removeprefix("TASK_STATE_").lower()
        error = FatalError if state == "auth_required" else TeamRunnerError
        raise error(f"{self._name} ended with {state}: {cut(said, _MAX_ERROR_CHARS)}")

    async def _send(self, message: a2a.Message) -> a2a.Task | a2a.Message:
        message.role, message.message_id = a2a.Role.ROLE_USER, f"{self._key}-{len(self._sent)}"

        async def send() -> a2a.StreamResponse:
            request = a2a.SendMessageRequest(message=message)
            return [each async for each in self._client.send_message(request)][-1]

        # Not every agent can tell a repeat, so it is sent once.
        if not (reply := await self._tried(send, 1)).HasField("task"):
            return reply.message
        self._sent.append({"kind": "a2a", "task": reply.task.id})
        if self._call:
            await self._call.save(self._sent[-1])
        if message.task_id and reply.task.status.state == _State.TASK_STATE_INPUT_REQUIRED:
            # An agent that returns at once may not have read the answer yet.
            await anyio.sleep(_MOST_PAUSE_SECONDS)
            return await self._get(reply.task.id)
        return reply.task

    async def _settled(self, task: a2a.Task) -> a2a.Task:
        """Wait for the task. If the call is stopped meanwhile, so is the task, which may cost."""
        pause = _LEAST_PAUSE_SECONDS
        try:
            while task.status.state in _BUSY:
                await anyio.sleep(pause := min(pause * 1.2, _MOST_PAUSE_SECONDS))
                task = await self._get(task.id)
        except anyio.get_cancelled_exc_class():
            with anyio.move_on_after(_CANCEL_SECONDS, shield=True), suppress(A2AError):
                await self._client.cancel_task(a2a.CancelTaskRequest(id=task.id))
            raise
        return task

    async def _get(self, task_id: str) -> a2a.Task:
        async def get() -> a2a.Task:
            with anyio.fail_after(_ASK_SECONDS):
                return await self._client.get_task(a2a.GetTaskRequest(id=task_id, history_length=1))

        return await self._tried(get, TRIES)

    async def _tried(self, request: Callable[[], Awaitable[T]], tries: int) -> T:
        """An agent that is away or busy ends the run, which uses no attempt and can resume."""
        while True:
            try:
                return await request()
            except (A2AClientError, InternalError, TimeoutError) as error:
                if not (tries := tries - 1):
                    why = cut(describe(error), _MAX_ERROR_CHARS)
                    raise FatalError(f"cannot reach {self._name}: {why}") from None
                await anyio.sleep(_MOST_PAUSE_SECONDS)


def _text_of(parts: Iterable[a2a.Part]) -> str:
    """Join the text, as chunks of a stream are. Data counts only where there is no text."""
    parts = list(parts)
    text = "".join(part.text for part in parts)
    others = [
        _described(p) for p in parts if not (p.HasField("text") or (text and p.HasField("data")))
    ]
    return "\n\n".join(filter(None, [text, *others]))


def _described(part: a2a.Part) -> str:
    if part.HasField("data"):
        return json.dumps(MessageToDict(part.data), ensure_ascii=False)
    with suppress(UnicodeDecodeError):
        return part.url or part.raw.decode()
    return f"[the file {quote(part.filename)}, of {len(part.raw):,} bytes, is not text]"
