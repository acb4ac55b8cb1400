"""A Chat Completions server that costs next to nothing, for a process of its own.

    python benchmarks/instant_model.py TASKS DELTAS SECONDS

It prints its port. It plans TASKS tasks, rejects the first result of every tenth, and sends each
reply after SECONDS, in DELTAS pieces. GET gives its counts since the last GET.
"""

import asyncio
import json
import re
import sys

WORDS = "word " * 100
TENTH_TASK = re.compile(rb"Write item \d*0\.")
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def response(events: list[str]) -> bytes:
    chunks = (b"%x\r\n%s\r\n" % (len(event), event.encode()) for event in events)
    return HEAD + b"".join(chunks) + b"0\r\n\r\n"


def stream(text: str, deltas: int) -> bytes:
    def event(**fields: object) -> str:
        common = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "model": "instant"}
        return json.dumps(common | fields)

    def choice(delta: dict[str, str], finish: str | None = None) -> str:
        return event(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    ends = [len(text) * n // deltas for n in range(deltas + 1)]
    events = [choice({"content": text[ends[n] : ends[n + 1]]}) for n in range(deltas)]
    usage = event(choices=[], usage={"prompt_tokens": 200, "completion_tokens": 100})
    return response(
        [f"data: {data}\n\n" for data in (*events, choice({}, "stop"), usage, "[DONE]")]
    )


class Model:
    def __init__(self, tasks: int, deltas: int, seconds: float) -> None:
        self.seconds = seconds
        self.calls = self.in_flight = self.most_in_flight = 0
        plan = {"tasks": [f"Write item {n}." for n in range(1, tasks + 1)]}
        self.plan = stream(json.dumps(plan), deltas)
        self.draft = stream(f"DRAFT {WORDS}", deltas)
        self.mended = stream(f"MENDED {WORDS}", deltas)
        self.approval = stream(json.dumps({"feedback": WORDS, "approved": True}), deltas)
        self.rejection = stream(json.dumps({"feedback": WORDS, "approved": False}), deltas)

    def reply(self, body: bytes) -> bytes:
        if b"You lead" in body:
            return self.plan
        if b"You review" not in body:
            return self.mended if b"DRAFT" in body else self.draft
        return self.rejection if b"DRAFT" in body and TENTH_TASK.search(body) else self.approval

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while head := (await reader.readuntil(b"\r\n\r\n")).lower():
                if head.startswith(b"get"):
                    writer.write(response([json.dumps([self.calls, self.most_in_flight])]))
                    self.calls = self.most_in_flight = 0
                    continue
                length = int(head.partition(b"content-length:")[2].split()[0])
                reply = self.reply(await reader.readexactly(length))
                self.calls += 1
                self.in_flight += 1
                self.most_in_flight = max(self.most_in_flight, self.in_flight)
                if self.seconds:
                    await asyncio.sleep(self.seconds)
                self.in_flight -= 1
                writer.write(reply)
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()


async def main(tasks: str, deltas: str, seconds: str) -> None:
    model = Model(int(tasks), int(deltas), float(seconds))
    server = await asyncio.start_server(model.serve, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
