"""What a conversation saves as it goes, to go on after a cut. docs/journal-format.md lists it."""

import json
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from teamrunner.agents.model_call import Counted
from teamrunner.calls.call import Call
from teamrunner.core.text import clean
from teamrunner.llm.protocol import Message, ToolCall
from teamrunner.tools.toolbox import ToolResult


@dataclass(frozen=True, slots=True)
class SavedTurn:
    """A reply, and the results of those of its tool calls that ended, by their place in it."""

    reply: Message
    counted: Counted
    results: dict[int, ToolResult] = field(default_factory=dict)


class Steps:
    """The steps of one call. Each holds only what is new, and is durable once it is saved.

    `earlier` has the turns from before the cut, and as text the notes of each restart among them.
    `basis` is what else a request's size depends on. With no `call`, nothing is saved.
    """

    def __init__(self, call: Call | None, redact: Callable[[str], str], basis: object) -> None:
        self._host = call._host if call and call._host.journaled else None
        self._redact = redact
        self._basis = zlib.crc32(ascii(basis).encode()) if self._host else 0
        self.earlier = self._read(call._ask.steps if call else ())

    async def save_reply(self, reply: Message, counted: Counted) -> None:
        if self._host:
            calls = [(call.id, call.name, call.arguments) for call in reply.tool_calls]
            await self._host.save(
                {
                    "kind": "reply",
                    "text": self._safe(reply.text),
                    "calls": [list(map(self._safe, call)) for call in calls],
                    "raw": self._sealed(reply.raw),
                    "counted": [counted.messages, counted.tokens, self._basis],
                }
            )

    async def save_result(self, index: int, result: ToolResult) -> None:
        if self._host:
            step = {"kind": "result", "call": index, "text": result.text, "error": result.is_error}
            await self._host.save(step)

    async def save_notes(self, notes: str) -> None:
        if self._host:
            await self._host.save({"kind": "notes", "text": self._safe(notes)})

    def _safe(self, text: str) -> str:
        return clean(self._redact(text))

    def _sealed(self, raw: object) -> str | None:
        """Return it as JSON text, which a journal reads back at any depth. It is never altered."""
        try:
            text = json.dumps(raw, separators=(",", ":"))
        except (TypeError, ValueError, RecursionError):
            return None
        return None if raw is None or self._redact(text) != text else text

    def _read(self, steps: Iterable[dict[str, Any]]) -> deque[SavedTurn | str]:
        earlier: deque[SavedTurn | str] = deque()
        for step in steps:
            if step["kind"] == "reply":
                calls = tuple(ToolCall(*call) for call in step["calls"])
                raw = step["raw"] and json.loads(step["raw"])
                messages, tokens, basis = step["counted"]
                # A count made under another prompt or model would let a reservation fall short.
                counted = Counted(messages, tokens) if basis == self._basis else Counted()
                turn = SavedTurn(Message("assistant", step["text"], calls, raw=raw), counted)
                earlier.append(turn)
            elif step["kind"] == "result":
                turn.results[step["call"]] = ToolResult(step["text"], step["error"])
            else:
                earlier.append(step["text"])
        return earlier
