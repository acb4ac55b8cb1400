"""What the floors share. They stream as teamrunner does, with no retries, usage or events."""

import json
from collections.abc import AsyncIterable

from benchmarks.workload import KEY, MODEL, ROLES

HEADERS = {"authorization": f"Bearer {KEY}"}


def body(role: str, prompt: str) -> dict[str, object]:
    messages = [{"role": "system", "content": ROLES[role]}, {"role": "user", "content": prompt}]
    return {"model": MODEL, "messages": messages, "stream": True}


async def text_of(chunks: AsyncIterable[bytes]) -> str:
    pieces, rest = [], b""
    async for chunk in chunks:
        *events, rest = (rest + chunk).split(b"\n\n")
        for event in events:
            if event != b"data: [DONE]" and (choices := json.loads(event[6:])["choices"]):
                pieces.append(choices[0]["delta"].get("content", ""))
    return "".join(pieces)
