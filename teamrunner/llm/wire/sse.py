"""Server-sent events: from a response's bytes to each event's data, within a limit of size.

httpx-sse (0.4.3) has no such limit: it holds a line that never ends until memory runs out. It also
refuses a stream of another content type, and takes over twice the processor time for each event.
"""

import re

from teamrunner.llm.wire.errors import Fault, Kind

# One event may repeat the whole reply, as the last one of a Responses stream does.
MAX_EVENT_BYTES = 20_000_000
_CR = ord("\r")
_WHOLE_EVENT = re.compile(rb"^(?:event:.*\n)?data:(.*)\n\n", re.MULTILINE)


class EventSplitter:
    """Takes a stream of server-sent events, split anywhere, and gives each event's data."""

    __slots__ = ("_after_cr", "_data", "_line")

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        if self._after_cr:
            chunk, self._after_cr = chunk.removeprefix(b"\n"), False
        if _CR in chunk:
            self._after_cr = chunk.endswith(b"\r")
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if not (self._line or self._data) and len(chunk) <= MAX_EVENT_BYTES:
            # Nearly every chunk is whole events of one line, and this is a call's hottest path.
            if (one := _WHOLE_EVENT.match(chunk)) and one.end() == len(chunk):
                return [event] if (event := one[1].strip()) else []
            parts = _WHOLE_EVENT.split(chunk)
            if not any(parts[::2]):
                return list(filter(None, map(bytes.strip, parts[1::2])))
        *lines, rest = chunk.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest

        events, data = [], self._data
        for line in lines:
            if line.startswith((b"data:", b"\xef\xbb\xbfdata:")):
                data += line.partition(b":")[2]
                data += b"\n"
            elif not line and data:
                check_size(len(data))
                if event := bytes(data).strip():
                    events.append(event)
                data.clear()
        check_size(len(data) + len(self._line))
        return events


def check_size(size: int) -> None:
    if size > MAX_EVENT_BYTES:
        raise Fault(Kind.FINAL, f"an event of the reply is over {MAX_EVENT_BYTES:,} bytes")
