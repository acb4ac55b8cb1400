"""Reading and replacing a workspace's files while other tools and commands are changing them."""

import os
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio.from_thread

from teamrunner.tools.builtin.paths import Place
from teamrunner.tools.tool import ToolError
from teamrunner.workspace.locking import lock_within
from teamrunner.workspace.saving import draft_beside

MAX_FILE_BYTES = 10_000_000
_LOCK_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Entry:
    """A name in an open folder or, where folders cannot be opened, a whole path."""

    place: Place
    folder: int | None
    name: str

    def read(self) -> bytes:
        """Return the content. Raises `OSError`, or `ToolError` for what is no small file."""
        self._check(os.stat(self.name, dir_fd=self.folder, follow_symlinks=False))
        with open(self.name, "rb", opener=self._open) as file:
            return file.read(self._check(os.fstat(file.fileno())))

    def replace(self, content: bytes) -> None:
        """Write the file in one step, so that a reader or a crash finds the old or the new."""
        if len(content) > MAX_FILE_BYTES:
            raise self._too_large(len(content))
        old = None
        with suppress(FileNotFoundError):
            old = os.stat(self.name, dir_fd=self.folder, follow_symlinks=False)
        if old and not os.access(self.name, os.W_OK, dir_fd=self.folder):
            raise ToolError(f"{self.place} is read-only")
        draft = draft_beside(Path(self.name))
        try:
            with open(draft, "xb", opener=self._open) as file:
                if old and sys.platform != "win32":
                    with suppress(OSError):
                        os.fchown(file.fileno(), old.st_uid, old.st_gid)
                    os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            anyio.from_thread.check_cancelled()
            os.replace(draft, self.name, src_dir_fd=self.folder, dst_dir_fd=self.folder)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=self.folder)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags | _CAREFULLY, 0o666, dir_fd=self.folder)

    def _check(self, status: os.stat_result) -> int:
        if stat.S_ISDIR(status.st_mode):
            raise ToolError(f"{self.place} is a folder; list its files with glob")
        if not stat.S_ISREG(status.st_mode):
            raise ToolError(f"{self.place} is not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise self._too_large(status.st_size)
        return status.st_size

    def _too_large(self, size: int) -> ToolError:
        return ToolError(
            f"{self.place} is too large: {size:,} bytes, where the limit is {MAX_FILE_BYTES:,}; "
            "use bash for it"
        )


if sys.platform == "win32":
    _CAREFULLY = 0
    # Windows cannot lock a folder, so there edits take turns only within this process.
    _TURN = threading.Lock()

    @contextmanager
    def entered(place: Place, *, create: bool = False) -> Iterator[Entry]:
        if create:
            place.path.parent.mkdir(parents=True, exist_ok=True)
        yield Entry(place, None, str(place.path))

    @contextmanager
    def turn(entry: Entry) -> Iterator[None]:
        with _TURN:
            yield

else:
    import fcntl

    # Neither follow a link nor wait for a FIFO that has just taken the file's place.
    _CAREFULLY = os.O_NOFOLLOW | os.O_NONBLOCK

    @contextmanager
    def entered(place: Place, *, create: bool = False) -> Iterator[Entry]:
        """Open the folder that holds `place`, a name at a time and through no link.

        A sandboxed command may have swapped a folder for a link since the path was checked.
        """
        real = place.on_disk()
        folder = os.open(real.root, os.O_DIRECTORY)
        try:
            for name in real.relative.parent.parts:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                outer, folder = folder, os.open(name, os.O_DIRECTORY | _CAREFULLY, dir_fd=folder)
                os.close(outer)
            yield Entry(place, folder, real.relative.name or ".")
        finally:
            os.close(folder)

    @contextmanager
    def turn(entry: Entry) -> Iterator[None]:
        """Keep out other writers, in any process. The folder is locked: the file gets replaced."""
        assert entry.folder is not None
        if not lock_within(entry.folder, _LOCK_SECONDS, anyio.from_thread.check_cancelled):
            raise ToolError(f"another program has locked the folder of {entry.place}")
        try:
            yield
        finally:
            fcntl.flock(entry.folder, fcntl.LOCK_UN)
