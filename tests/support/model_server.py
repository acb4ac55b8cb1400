"""A mock model server on 127.0.0.1 that speaks Chat Completions, Responses and Messages.

It runs in a thread of its own, so it serves asyncio, trio and subprocesses alike::

    def answer(request):
        if request.number == 1:
            return Failure(429, retry_after=0.1)
        if "read" in request.tools and not request.tool_results:
            return Reply(tool_calls=[("read", {"path": "a.txt"})])
        return Reply("done", input_tokens=100, output_tokens=5)    # or just "done"

    with ModelServer(answer) as server:
        client = llm_client("openai/mock", base_url=server.url)    # or "anthropic/mock"
        ...
        assert server.requests[-1].prompt == "..."
        assert server.most_in_flight == 4
        await server.until(lambda: server.open_connections == 0)

`answer` gets a `Request` and gives a string, a `Reply`, a `Failure` or a `Raw`. It runs on the
server's own asyncio loop, so it may be async and must not block. In its place, give one answer for
every request, or a list to play in turn, whose last item repeats. What `answer` raises is raised
again when the `with` block ends.
"""

import asyncio
import base64
import inspect
import json
import re
import socket
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import anyio

from tests.support.model_bodies import whole_body
from tests.support.model_streams import STREAMS, error_body

_WIRES = {"completions": "chat", "responses": "responses", "messages": "messages"}
_WIRES |= {"streamRawPredict": "messages", "streamGenerateContent": "gemini"}


@dataclass
class Request:
    """What a client sent. The properties read the same in every wire format."""

    number: int  # from 1
    path: str
    headers: dict[str, str]
    body: dict[str, Any]
    content: bytes = b""

    @property
    def wire(self):
        return _WIRES.get(re.split("[/:]", self.path.partition("?")[0])[-1], "chat")

    @property
    def turns(self):
        """The conversation as (role, text), with the roles system, user, assistant and tool."""
        if self.wire == "gemini":
            parts = [(t["role"], part) for t in self.body["contents"] for part in t["parts"]]
            results = [
                ("tool", str(p["functionResponse"])) for _, p in parts if "functionResponse" in p
            ]
            return [(role, part["text"]) for role, part in parts if "text" in part] + results
        system = self.body.get("system") or self.body.get("instructions")
        turns = [("system", _text(system))] if system else []
        for turn in self.body.get("messages") or self.body["input"]:
            content = turn.get("content")
            blocks = content if isinstance(content, list) else []
            results = [block for block in blocks if block["type"] == "tool_result"]
            turns += [("tool", _text(block["content"])) for block in results]
            if turn.get("type") == "function_call_output":
                turns.append(("tool", _text(turn["output"])))
            elif "role" in turn and (_text(content) or not results):
                turns.append((turn["role"], _text(content)))
        return turns

    @property
    def system(self):
        return "".join(text for role, text in self.turns if role == "system")

    @property
    def prompt(self):
        """The last thing that the user said."""
        return [text for role, text in self.turns if role == "user"][-1]

    @property
    def tool_results(self):
        return [text for role, text in self.turns if role == "tool"]

    @property
    def attachments(self):
        """The images and PDFs anywhere in the conversation, in order, as (media type, bytes)."""
        found = re.findall(
            r'(?:"data:|"media_type": ")([\w/]+)(?:;base64,|", "data": ")([\w+/=]*)"',
            json.dumps(self.body),
        )
        return [(media_type, base64.b64decode(data)) for media_type, data in found]

    @property
    def tools(self):
        """The names of the tools on offer."""
        return [t.get("function", t).get("name") or t["type"] for t in self.body.get("tools", ())]

    @property
    def schema(self):
        """The schema that the reply is held to, or None."""
        holder = self.body.get("text") or self.body.get("output_config") or {}
        shape = self.body.get("response_format") or holder.get("format") or {}
        return shape.get("json_schema", shape).get("schema")

    @property
    def cap(self):
        """The most output tokens asked for, or None."""
        names = ("max_tokens", "max_completion_tokens", "max_output_tokens")
        return next((self.body[name] for name in names if name in self.body), None)


@dataclass
class Reply:
    """A model's turn in the request's wire format, streamed if the request asks for that."""

    text: str | list[str] = ""  # a list is sent as one delta an item
    tool_calls: Iterable[tuple[str, dict | str]] = ()  # names and arguments
    reasoning: str | None = None
    stop: str = "end"  # "length", "refusal", or any word to send as it is
    input_tokens: int = 10  # with the two kinds of cached tokens
    output_tokens: int = 5
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    usage: bool = True
    more_usage: dict = field(default_factory=dict)  # such as `cost` or `inference_geo`
    service_tier: str | None = None
    refusal: str | None = None  # the model's own words, in the place that the format has for them
    search: tuple[str, str] | None = None  # a query of the provider's web search, and a cited URL
    parts: bool = False  # Chat's content as a list of parts, with the reasoning, as Mistral has it
    whole: bool = False  # not streamed, whatever the request asks for
    cut: bool = False  # drop the connection after the content, before the usage
    error: "Failure | None" = None  # send this in the stream, after the content
    delay: float = 0  # seconds before the first byte
    hold: threading.Event | None = None  # send nothing until this is set
    stall: bool = False  # after the content, stay silent until the client hangs up


@dataclass
class Failure:
    """An HTTP error. It asks for a retry at once, to keep tests quick, unless told otherwise."""

    status: int = 500
    message: str = "the mock server failed"
    type: str = "api_error"
    code: str | None = None
    param: str | None = None
    retry_after: float | None = 0
    headers: dict[str, str] = field(default_factory=dict)
    more: dict = field(default_factory=dict)  # further fields of the error


@dataclass
class Raw:
    """Any response at all. `body` may be an endless iterable; a float in it is a pause."""

    body: bytes | Iterable[bytes | float] = b""
    status: int | None = 200  # None hangs up with no response
    headers: dict[str, str] = field(default_factory=lambda: {"content-type": "text/event-stream"})
    cut: bool = False


class ModelServer:
    """See the module's docstring. With `split`, a body goes out that many bytes at a time."""

    def __init__(self, answer="ok", *, split=None, ssl=None):
        self.answer = answer
        self.split = split
        self.requests = []
        self.connections = 0
        self.in_flight = 0
        self.most_in_flight = 0
        self._open = set()
        self._errors = []
        self._ssl = ssl

    @property
    def open_connections(self):
        return len(self._open)

    async def until(self, condition, seconds=60):
        """Wait until `condition()` holds, or raise `TimeoutError`."""
        with anyio.fail_after(seconds):
            while not condition():  # noqa: ASYNC110 (the state changes in another thread)
                await anyio.sleep(0.002)

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = listener.getsockname()[1]
        self.url = f"http{'s' if self._ssl else ''}://127.0.0.1:{self.port}/v1"
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=(listener,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        if self._errors:
            raise self._errors[0]

    def _run(self, listener):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._listen(listener))

    async def _listen(self, listener):
        server = await self._loop.create_server(
            lambda: _Connection(self), sock=listener, backlog=1024, ssl=self._ssl
        )
        await self._stop.wait()
        self._loop.remove_reader(listener)
        for _ in range(3):  # lets connections that were just accepted get their transports
            await asyncio.sleep(0)
        server.close()
        for connection in list(self._open):
            connection.transport.abort()
        await asyncio.sleep(0)

    async def _response(self, request):
        answer = self.answer
        if isinstance(answer, list):
            answer = answer[min(request.number, len(answer)) - 1]
        if callable(answer):
            answer = answer(request)
        if inspect.isawaitable(answer):
            answer = await answer
        if isinstance(answer, Raw):
            return answer
        if isinstance(answer, Failure):
            wait = {} if answer.retry_after is None else {"retry-after": str(answer.retry_after)}
            headers = {"content-type": "application/json", **wait, **answer.headers}
            return Raw(
                json.dumps(error_body(request.wire, answer)).encode(), answer.status, headers
            )
        reply = Reply(answer) if isinstance(answer, str) else answer
        await asyncio.sleep(reply.delay)
        while reply.hold and not reply.hold.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.002)
        if reply.whole or not (request.body.get("stream") or request.wire == "gemini"):
            # Frameworks share one pool across event loops, where a kept connection would go bad.
            headers = {"content-type": "application/json", "connection": "close"}
            return Raw(whole_body(request, reply), headers=headers)
        content, failure, end = STREAMS[request.wire](reply, request.number)
        if reply.stall:
            return Raw([content, 3600.0])
        return Raw(content if reply.cut else content + (failure or end), cut=reply.cut)


class _Connection(asyncio.Protocol):
    def __init__(self, server):
        self.server = server
        self.buffer = bytearray()
        self.task = None
        self.writable = asyncio.Event()
        self.pause_writing, self.resume_writing = self.writable.clear, self.writable.set

    def connection_made(self, transport):
        self.transport = transport
        self.writable.set()
        self.server.connections += 1
        self.server._open.add(self)

    def connection_lost(self, error):
        self.server._open.discard(self)
        if self.task:
            self.task.cancel()

    def data_received(self, data):
        self.buffer += data
        if (end := self.buffer.find(b"\r\n\r\n")) < 0:
            return
        first, *lines = self.buffer[:end].decode().split("\r\n")
        headers = {k.lower(): v for k, _, v in (line.partition(": ") for line in lines)}
        if len(self.buffer) < end + 4 + int(headers.get("content-length", 0)):
            return
        content, self.buffer = bytes(self.buffer[end + 4 :]), bytearray()
        body = json.loads(content or "{}")
        request = Request(len(self.server.requests) + 1, first.split()[1], headers, body, content)
        self.server.requests.append(request)
        self.task = asyncio.create_task(self.serve(request))

    async def serve(self, request):
        server = self.server
        server.in_flight += 1
        server.most_in_flight = max(server.most_in_flight, server.in_flight)
        try:
            raw = await server._response(request)
            if raw.status is not None:
                await self.send(raw)
        except Exception as error:
            server._errors.append(error)
            raw = Raw(status=None)
        finally:
            server.in_flight -= 1
        if raw.cut or raw.status is None:
            self.transport.close()
        elif not self.transport.is_closing():
            self.transport.write(b"0\r\n\r\n")

    async def send(self, raw):
        headers = "".join(f"{name}: {value}\r\n" for name, value in raw.headers.items())
        head = f"HTTP/1.1 {raw.status} Mock\r\n{headers}transfer-encoding: chunked\r\n\r\n"
        self.transport.write(head.encode())
        whole = isinstance(raw.body, bytes)
        for part in [raw.body] if whole else raw.body:
            if self.transport.is_closing():
                return
            if isinstance(part, float):
                await asyncio.sleep(part)
                continue
            step = self.server.split or len(part) or 1
            pieces = (part[start : start + step] for start in range(0, len(part), step))
            self.transport.write(b"".join(b"%x\r\n%s\r\n" % (len(p), p) for p in pieces))
            if not whole:
                await self.writable.wait()
                await asyncio.sleep(0)


def _text(content):
    if isinstance(content, list):
        return "".join(block.get("text", "") for block in content)
    return content or ""
