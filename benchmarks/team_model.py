"""A Chat Completions server that plays each product's manager, workers and reviewer in T(N).

It answers by what a request holds, as a model must: a worker reads the first part that its
conversation lacks, and a manager hands out the items whose results it has not been shown.
"""

import asyncio
import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import cycle, pairwise
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.mock_model import Model, OtherWork, _streamed, _whole
from benchmarks.team_workload import GOAL, NAMES, STEPS, TASK, WORKERS, goal, read_part, task
from benchmarks.workload import MODEL, WARM_UP

DELTAS = 100
WRONG_EVERY = 5
# OpenAI's cache holds prefixes of 1,024 tokens or more, in steps of 128.
TOKEN_BYTES, BLOCK_TOKENS, LEAST_CACHED = 4, 128, 1_024
CACHED_PRICE = 0.1

_WORDS = "word " * 100
# This makes a tool call long enough for each delta to hold some of it.
_WHY = "The item must agree with all of its sources, and I have not read this part of them yet."
_RIGHT = re.compile(r"Item (\d+) is right\.")
# The tool through which a manager delegates, and its argument that names the worker.
_DELEGATING = {
    "delegate_work_to_coworker": "coworker",
    "delegate_task_to_member": "member_id",
    "ask_worker": None,
}

Request = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Script:
    """How the model behaves.

    Attributes:
        median: Seconds before a reply. The delays are lognormal, with this `sigma`.
        errs: Whether every fifth task is first done wrongly.
        batch: How many tasks a manager hands out in one reply.
    """

    median: float = 0
    sigma: float = 0
    errs: bool = False
    batch: int = WORKERS

    def delay(self, call: str) -> float:
        return self.median * Random(call).lognormvariate(0, self.sigma)


@dataclass(frozen=True, slots=True)
class Reply:
    """`call` names the request in the same way for every product, as in "work 7 1 3"."""

    call: str
    text: str = ""
    tool_calls: list[tuple[str, dict[str, Any]]] = field(default_factory=list)


class Cache:
    """A provider's prompt cache, from which nothing expires."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def read(self, prompt: bytes) -> int:
        """Return how many of the prompt's tokens are cached."""
        tokens = BLOCK_TOKENS * len(self._seen.intersection(self._prefixes(prompt)))
        return tokens if tokens >= LEAST_CACHED else 0

    def write(self, prompt: bytes) -> None:
        self._seen.update(self._prefixes(prompt))

    @staticmethod
    def _prefixes(prompt: bytes) -> Iterator[int]:
        key, size = 0, BLOCK_TOKENS * TOKEN_BYTES
        for end in range(size, len(prompt) + 1, size):
            yield (key := hash((key, prompt[end - size : end])))


def prompt_of(request: Request) -> str:
    """Lay out what the model reads: the tools, the reply's schema, and then the messages."""
    pieces = [json.dumps(request[key]) for key in ("tools", "response_format") if request.get(key)]
    for message in request["messages"]:
        pieces += [message["role"], _text(message)]
        for call in message.get("tool_calls") or ():
            function = call["function"]
            pieces += [function["name"], json.dumps(json.loads(function["arguments"]))]
    return "\n".join(pieces)


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


class Run:
    """The model's side of one T(N), and its record."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._cache = Cache()
        self._calls: Counter[str] = Counter()
        self._tokens: dict[str, Counter[str]] = {}
        self._accepted: set[int] = set()
        self._rejected: set[int] = set()
        self._turns = self._streamed = self._working = self._most_working = 0
        self._first_at: float | None = None

    def record(self) -> dict[str, Any]:
        return {
            "calls": self._calls,
            "tokens": self._tokens,
            "accepted": sorted(self._accepted),
            "streamed": self._streamed,
            "most_working": self._most_working,
            "first_at": self._first_at,
        }

    async def answer(self, request: Request) -> bytes:
        self._first_at = self._first_at or time.time()
        prompt = prompt_of(request)
        reply, data = self._reply(request, prompt), prompt.encode()
        role, tokens = reply.call.split()[0], len(data) // TOKEN_BYTES
        cached = self._cache.read(data)
        self._calls[reply.call] += 1
        self._tokens.setdefault(role, Counter()).update(input=tokens, cached=cached)
        self._streamed += bool(request.get("stream"))
        self._working += role == "work"
        self._most_working = max(self._most_working, self._working)
        await asyncio.sleep(self._script.delay(reply.call))
        self._working -= role == "work"
        self._cache.write(data)
        usage = {
            "prompt_tokens": tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens": DELTAS,
            "total_tokens": tokens + DELTAS,
        }
        return _encoded(reply, usage, streams=bool(request.get("stream")))

    def _reply(self, request: Request, prompt: str) -> Reply:
        tools = {tool["function"]["name"] for tool in request.get("tools") or ()}
        if delegating := tools & _DELEGATING.keys():
            return self._delegate(prompt, delegating.pop())
        if "You lead" in prompt:
            return self._lead(json.dumps({"tasks": list(map(task, _items(prompt)))}))
        if "You review" in prompt:
            return self._review(prompt)
        if "read_part" in tools or "You do the task" in prompt:
            return self._work(prompt, STEPS if "read_part" in tools else 0)
        return self._orchestrate(prompt, _text(request["messages"][-1]))

    def _work(self, prompt: str, steps: int) -> Reply:
        item = _item(prompt)
        attempt = 1 + (item in self._rejected)
        for part in range(1, steps + 1):
            if read_part(item, part, _WHY) not in prompt:
                arguments = {"item": item, "part": part, "why": _WHY}
                return Reply(f"work {item} {attempt} {part}", "", [("read_part", arguments)])
        wrong = self._script.errs and item % WRONG_EVERY == 0 and attempt == 1
        result = f"Item {item} is {'wrong' if wrong else 'right'}. {_WORDS}"
        return Reply(f"work {item} {attempt} result", result)

    def _review(self, prompt: str) -> Reply:
        item = _item(prompt)
        call, right = f"review {item} {1 + (item in self._rejected)}", item in _shown(prompt)
        (self._accepted if right else self._rejected).add(item)
        return Reply(call, json.dumps({"feedback": _WORDS, "approved": right}))

    def _delegate(self, prompt: str, tool: str) -> Reply:
        tool_calls = []
        for item, name in zip(self._left(prompt)[: self._script.batch], cycle(NAMES)):
            arguments = {"task": task(item)}
            if key := _DELEGATING[tool]:
                arguments[key] = name
            if key == "coworker":
                arguments["context"] = goal(len(_items(prompt)))
            tool_calls.append((tool, arguments))
        return self._lead("" if tool_calls else _WORDS, tool_calls)

    def _orchestrate(self, prompt: str, question: str) -> Reply:
        """Play Magentic's manager, whose facts, plan and final answer are free text."""
        if "is_request_satisfied" not in question:
            return self._lead(_WORDS)
        item = next(iter(self._left(prompt)), 0)
        answers = {
            "is_request_satisfied": not item,
            "is_in_loop": False,
            "is_progress_being_made": True,
            "next_speaker": NAMES[item % WORKERS],
            "instruction_or_question": task(item) if item else "",
        }
        ledger = {key: {"reason": "", "answer": answer} for key, answer in answers.items()}
        return self._lead(json.dumps(ledger))

    def _left(self, prompt: str) -> list[int]:
        self._accepted |= (shown := _shown(prompt))
        return [item for item in _items(prompt) if item not in shown]

    def _lead(self, text: str, tool_calls: list[Any] | None = None) -> Reply:
        self._turns += 1
        return Reply(f"lead {self._turns}", text, tool_calls or [])


def _item(prompt: str) -> int:
    """Find the task in hand: ours is in tags, and a peer's is the latest."""
    own = re.search(rf"<task>\s*{TASK.pattern}", prompt)
    return int(own[1] if own else TASK.findall(prompt)[-1])


def _items(prompt: str) -> range:
    return range(1, int(GOAL.findall(prompt)[0]) + 1)


def _shown(prompt: str) -> set[int]:
    return set(map(int, _RIGHT.findall(prompt)))


def _pieces(text: str, count: int) -> list[str]:
    return [text[a:b] for a, b in pairwise(len(text) * n // count for n in range(count + 1))]


def _encoded(reply: Reply, usage: dict[str, Any], *, streams: bool) -> bytes:
    name = reply.call.replace(" ", "_")
    common = {"id": f"chatcmpl-{name}", "created": 1, "model": MODEL}
    finish = "tool_calls" if reply.tool_calls else "stop"
    calls = [
        {
            "id": f"call_{name}_{index}",
            "type": "function",
            "function": {"name": tool, "arguments": json.dumps(arguments)},
        }
        for index, (tool, arguments) in enumerate(reply.tool_calls)
    ]
    if not streams:
        message = {"role": "assistant", "content": reply.text or None, "tool_calls": calls or None}
        choices = [{"index": 0, "message": message, "finish_reason": finish}]
        return _whole(common | {"object": "chat.completion", "choices": choices, "usage": usage})

    def event(**fields: object) -> str:
        return json.dumps(common | {"object": "chat.completion.chunk"} | fields)

    def choice(delta: dict[str, Any], finish: str | None = None) -> str:
        return event(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    deltas: list[dict[str, Any]] = []
    for index, call in enumerate(calls):
        first, *rest = _pieces(call["function"]["arguments"], max(DELTAS // len(calls), 1))
        opening = call | {"function": call["function"] | {"arguments": first}}
        parts = [opening, *({"function": {"arguments": piece}} for piece in rest)]
        deltas += [{"tool_calls": [{"index": index} | part]} for part in parts]
    deltas = deltas or [{"content": piece} for piece in _pieces(reply.text, DELTAS)]
    deltas[0]["role"] = "assistant"
    ending = [choice({}, finish), event(choices=[], usage=usage), "[DONE]"]
    return _streamed([*map(choice, deltas), *ending])


def check_work(seen: dict[str, Any], tasks: int, steps: int, *, errs: bool) -> None:
    """Raise `OtherWork` unless each task took each step once, and its right result was read.

    A second attempt need not read again what its conversation still holds.
    """
    items, calls = range(1, tasks + 1), Counter(seen["calls"])
    redone = [item for item in items if errs and item % WRONG_EVERY == 0]
    parts = [*range(1, steps + 1), "result"]
    needed = Counter(f"work {item} 1 {part}" for item in items for part in parts)
    needed.update(f"work {item} 2 result" for item in redone)
    allowed = needed | Counter(f"work {item} 2 {part}" for item in redone for part in parts)
    if missing := needed - calls:
        raise OtherWork(f"these calls were not made: {list(missing)[:5]}")
    if extra := [call for call in calls - allowed if call.startswith("work")]:
        raise OtherWork(f"these calls were made too often: {extra[:5]}")
    if unread := sorted({*items} - {*seen["accepted"]}):
        raise OtherWork(f"no manager or reviewer was shown the results of {unread[:5]}")
    if seen["most_working"] > WORKERS:
        raise OtherWork(f"{seen['most_working']} tasks were worked on at once, not {WORKERS}")


def bill(seen: dict[str, Any]) -> dict[str, float]:
    """Return the input tokens sent, the share that was cached, and what they cost in fresh ones."""

    def cost(tokens: Counter[str]) -> float:
        return tokens["input"] - tokens["cached"] * (1 - CACHED_PRICE)

    total = sum(map(Counter, seen["tokens"].values()), Counter())
    return {
        "sent": total["input"],
        "cached": total["cached"] / total["input"],
        "billed": cost(total),
        "for_reviews": cost(Counter(seen["tokens"].get("review"))),
    }


class Server(Model):
    def __init__(self, script: Script) -> None:
        super().__init__()
        self._run, self._warm_up = Run(script), Run(Script())

    async def answer(self, head: bytes, body: bytes) -> tuple[bytes, bool]:
        if head.startswith(b"get /counts "):
            return _whole(self._run.record()), False
        run = self._warm_up if WARM_UP.encode() in head else self._run
        return await run.answer(json.loads(body)), False


@contextmanager
def serving(script: Script) -> Iterator[str]:
    """Yield the base URL of a server for one run, whose record `mock_model.counts` returns."""
    argv = [sys.executable, "-m", __spec__.name, json.dumps(asdict(script))]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1"
        finally:
            process.terminate()


async def _main(script: Script) -> None:
    server = await asyncio.start_server(Server(script).serve, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_main(Script(**json.loads(sys.argv[1]))))
