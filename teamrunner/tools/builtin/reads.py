"""What one call has seen of its files, so that it cannot overwrite a change that it has not."""

import hashlib
import json
import threading
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from teamrunner.tools.builtin.disk import entered
from teamrunner.tools.builtin.paths import Place, locate
from teamrunner.tools.tool import ToolError, in_thread

# In place of a digest, for a content that is no longer known. It equals no file's.
_UNKNOWN = b"unknown"
# For each command that is running, the files that file tools have written since it began.
_written_during: dict[object, set[Path]] = {}


class Reads:
    """The content of each file as one call last read or wrote it, by workspace-relative path.

    It is tied to no root: give it to the tools of a copy, and it goes on there.
    """

    def __init__(self) -> None:
        self._digests: dict[str, bytes | None] = {}
        self._recalled: list[str] = []
        self._lock = threading.Lock()

    def recall(self, steps: Iterable[dict[str, Any]]) -> None:
        """Count as changed each file that was read in a resumed call's saved steps."""
        for step in steps:
            for _, tool, arguments in step["calls"] if step["kind"] == "reply" else ():
                with suppress(ValueError, LookupError, TypeError, RecursionError):
                    if tool == "read":
                        self._recalled.append(str(json.loads(arguments)["path"]))

    def changed(self, root: Path) -> list[str]:
        """Return the files read so far that are now otherwise under `root`. This blocks."""
        known = self._known(root)
        return sorted(name for name, digest in known.items() if _on_disk(root, name) != digest)

    def has(self, place: Place) -> bool:
        return place.name in self._known(place.root)

    def note(self, place: Place, content: bytes | None) -> None:
        """Record what the call has read: `None` if there was no file."""
        self._digests[place.name] = _digest(content)

    def note_written(self, place: Place, content: bytes, *, seen: bool) -> None:
        for written in list(_written_during.values()):
            written.add(place.path)
        if seen:
            self.note(place, content)

    def check(self, place: Place, content: bytes | None) -> None:
        """Raise `ToolError` if the call has seen the file with another content."""
        now = _digest(content)
        seen = self._known(place.root).get(place.name, now)
        if seen == now or (seen == _UNKNOWN and content is None):
            return
        how = "may have changed" if seen == _UNKNOWN else "has changed"
        raise ToolError(
            f"{place} {how} since you read it, so nothing was written. "
            "Read it again, and make your change to what is there now."
        )

    @asynccontextmanager
    async def own_command(self, root: Path) -> AsyncIterator[None]:
        """Take what changes meanwhile as the call's own work, unless a file tool wrote it."""
        stale = await in_thread(lambda: self.changed(root))
        written = _written_during[key := object()] = set()

        def catch_up() -> None:
            for name in self._known(root).keys() - stale:
                digest = _on_disk(root, name)
                if root.resolve() / name not in written:
                    self._digests[name] = digest

        try:
            yield
        finally:
            try:
                await in_thread(catch_up)
            finally:
                del _written_during[key]

    def _known(self, root: Path) -> dict[str, bytes | None]:
        with self._lock:
            while self._recalled:
                with suppress(ToolError):
                    self._digests.setdefault(locate(root, self._recalled.pop()).name, _UNKNOWN)
            return self._digests.copy()


def _digest(content: bytes | None) -> bytes | None:
    return None if content is None else hashlib.sha256(content).digest()


def _on_disk(root: Path, name: str) -> bytes | None:
    with suppress(OSError, ToolError), entered(locate(root, name)) as entry:
        return _digest(entry.read())
    return None
