"""A Chat Completions server that plays all three roles of the workload, and costs next to nothing.

`serving` runs it in a process of its own, so that none of its CPU time is the client's. It plans as
many tasks as the goal names, and rejects the first result of every tenth. It streams if asked to.
If the goal names an order, each result ends with that and its item's number.
"""

import asyncio
import http.client
import json
import random
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks.workload import MODEL, WARM_UP, calls_by_kind

_WORDS = "word " * 100
_TEXTS = {
    "draft": f"DRAFT {_WORDS}",
    "mended": f"MENDED {_WORDS}",
    "approval": json.dumps({"feedback": _WORDS, "approved": True}),
    "rejection": json.dumps({"feedback": _WORDS, "approved": False}),
}
_USAGE = {"prompt_tokens": 200, "completion_tokens": 100, "total_tokens": 300}
_GOAL = re.compile(rb"Write (\d+) items\.")
_ITEM = re.compile(rb"Write item (\d+)\.")
_ORDER = re.compile(rb"For order (\d+)\.")
_STREAM = re.compile(rb'"stream": ?true')


class OtherWork(Exception):
    """A contestant made other calls than the workload's."""


@contextmanager
def serving(*, deltas: int = 1, seconds: float = 0, faults: float = 0) -> Iterator[str]:
    """Yield the base URL of a server that waits `seconds`, and fails a share `faults` of calls."""
    argv = [sys.executable, "-m", __spec__.name, *map(str, (deltas, seconds, faults))]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1"
        finally:
            process.terminate()


def counts(url: str) -> dict[str, Any]:
    """Return what the server has seen since this was last asked."""
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("GET", "/counts")
        return json.load(connection.getresponse())


def check_work(seen: dict[str, Any], tasks: int, slots: int) -> None:
    """Raise `OtherWork` unless these are the counts of exactly one W(tasks, slots)."""
    wanted = Counter(calls_by_kind(tasks))
    if Counter(seen["calls"]) != wanted:
        raise OtherWork(f"the server counted {seen['calls']}, not {dict(wanted)}")
    if repeated := wanted.total() - seen["distinct"]:
        raise OtherWork(f"{repeated} calls repeated another task's in place of their own")
    if seen["most_in_flight"] > slots:
        raise OtherWork(f"{seen['most_in_flight']} calls were in flight at once, not {slots}")


def _whole(body: object, status: str = "200 OK", headers: str = "") -> bytes:
    data = json.dumps(body)
    head = f"HTTP/1.1 {status}\r\n{headers}content-type: application/json\r\n"
    return f"{head}content-length: {len(data)}\r\n\r\n{data}".encode()


def _streamed(events: list[str]) -> bytes:
    head = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n"
    lines = (f"data: {event}\n\n" for event in events)
    chunks = "".join(f"{len(line):x}\r\n{line}\r\n" for line in lines)
    return f"{head}\r\n{chunks}0\r\n\r\n".encode()


@lru_cache
def _reply(text: str, deltas: int | None) -> bytes:
    common = {"id": "chatcmpl-1", "created": 1, "model": MODEL}
    if deltas is None:
        message = {"role": "assistant", "content": text}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        return _whole(common | {"object": "chat.completion", "choices": choices, "usage": _USAGE})

    def event(**fields: object) -> str:
        return json.dumps(common | {"object": "chat.completion.chunk"} | fields)

    def choice(delta: dict[str, str], finish: str | None = None) -> str:
        return event(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    ends = [len(text) * n // deltas for n in range(deltas + 1)]
    events = [choice({"content": text[ends[n] : ends[n + 1]]}) for n in range(deltas)]
    return _streamed([*events, choice({}, "stop"), event(choices=[], usage=_USAGE), "[DONE]"])


_ERROR = {"error": {"message": "Try again."}}


def _ending_in_error(reply: bytes) -> bytes:
    first = re.findall(r"data: (.*)", reply.decode())[:1]
    return _streamed([*first, json.dumps(_ERROR)])


# What is sent in place of a reply, and whether the connection is then closed.
_FAULTS = {
    "429": lambda _: (_whole(_ERROR, "429 Too Many Requests"), False),
    "429, 1 s": lambda _: (_whole(_ERROR, "429 Too Many Requests", "retry-after: 1\r\n"), False),
    "429, 20 ms": lambda _: (
        _whole(_ERROR, "429 Too Many Requests", "retry-after-ms: 20\r\n"),
        False,
    ),
    "500": lambda _: (_whole(_ERROR, "500 Internal Server Error"), False),
    "503": lambda _: (_whole(_ERROR, "503 Service Unavailable"), False),
    "dropped": lambda _: (b"", True),
    "cut": lambda reply: (reply[: len(reply) // 2], True),
    "error event": lambda reply: (_ending_in_error(reply), False),
}


def kind_of(body: bytes) -> tuple[str, int]:
    """Return the reply that a request gets, and the number of its task or, for a plan, of tasks."""
    if b"You lead" in body and (goal := _GOAL.search(body)):
        return "plan", int(goal[1])
    if not (item := _ITEM.search(body)):
        return "unknown", 0
    number, first = int(item[1]), b"DRAFT" in body
    if b"You review" in body:
        return "rejection" if first and number % 10 == 0 else "approval", number
    return "mended" if first else "draft", number


class Model:
    def __init__(self, deltas: int = 1, seconds: float = 0, faults: float = 0) -> None:
        self._deltas = deltas
        self._seconds = seconds
        self._fault_share = faults
        self._dice = random.Random(0)
        self._in_flight = 0
        self._forget()

    def _forget(self) -> None:
        self._calls: Counter[tuple[str, int]] = Counter()
        self._faults: Counter[str] = Counter()
        self._most_in_flight = 0

    def take_counts(self) -> dict[str, Any]:
        by_kind = Counter(kind for kind, _ in self._calls.elements())
        seen = {"calls": dict(by_kind), "distinct": len(self._calls), "faults": dict(self._faults)}
        seen["most_in_flight"] = self._most_in_flight
        self._forget()
        return seen

    async def answer(self, head: bytes, body: bytes) -> tuple[bytes, bool]:
        """Return the bytes to send, and whether to close the connection after them."""
        if head.startswith(b"get /counts "):
            return _whole(self.take_counts()), False
        kind, number = call = kind_of(body)
        if kind == "unknown":
            self._calls[call] += 1
            return _whole({"error": {"message": "Not in the workload."}}, "400 Bad Request"), False
        text = _TEXTS.get(kind) or json.dumps(
            {"tasks": [f"Write item {n}." for n in range(1, number + 1)]}
        )
        if kind in ("draft", "mended") and (order := _ORDER.search(body)):
            text += f"order {int(order[1])} item {number}"
        reply = _reply(text, self._deltas if _STREAM.search(body) else None)
        if WARM_UP.encode() in head:
            return reply, False
        if self._dice.random() < self._fault_share:
            name = list(_FAULTS)[self._faults.total() % len(_FAULTS)]
            self._faults[name] += 1
            return _FAULTS[name](reply)
        self._calls[call] += 1
        self._in_flight += 1
        self._most_in_flight = max(self._most_in_flight, self._in_flight)
        await asyncio.sleep(self._seconds)
        self._in_flight -= 1
        return reply, False

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        last = False
        try:
            while not last:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                length = re.search(rb"content-length: *(\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                reply, last = await self.answer(head, body)
                writer.write(reply)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()


async def _main(deltas: str, seconds: str, faults: str) -> None:
    model = Model(int(deltas), float(seconds), float(faults))
    server = await asyncio.start_server(model.serve, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
