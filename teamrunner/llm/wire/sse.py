"""Server-sent events: from a response's bytes to each event's data, within a limit of size.

httpx-sse (0.4.3) has no such limit: it holds a line that never ends until memory runs out. It also
refuses a stream of another content type, and takes over twice the processor time for each event.
"""

from teamrunner.llm.wire.errors import Fault, Kind

# One event may repeat the whole reply, as the last one of a Responses stream does.
MAX_EVENT_BYTES = 20_000_000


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
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        # On bytes this breaks at CR and LF only. On text it would also break at U+2028.
        lines = chunk.splitlines()
        if _is_one_event(lines) and chunk.endswith(b"\n") and not (self._line or self._data):
            # Nearly every chunk is one whole event, and this is the hottest path of a call.
            check_size(len(chunk))
            return [event] if (event := lines[-2][5:].strip()) else []
        rest = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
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


def _is_one_event(lines: list[bytes]) -> bool:
    named = len(lines) == 3 and lines[0].startswith(b"event:")
    return (named or len(lines) == 2) and not lines[-1] and lines[-2].startswith(b"data:")


def check_size(size: int) -> None:
    if size > MAX_EVENT_BYTES:
        raise Fault(Kind.FINAL, f"an event of the reply is over {MAX_EVENT_BYTES:,} bytes")
