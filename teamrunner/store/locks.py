"""Who owns a run: an OS lock on one byte of an empty file, so one descriptor serves every run."""

import hashlib
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from teamrunner.core.text import quote
from teamrunner.store.protocol import RunBusyError

_CREATION_BYTE = 0
_RETRY_SECONDS = 0.005

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

    def _unlock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

    def _test(descriptor: int) -> None:
        # Windows refuses to read a locked byte.
        os.read(descriptor, 1)

elif sys.platform == "linux":
    import errno
    import fcntl
    import struct

    # F_OFD_GETLK and F_OFD_SETLK, which a Python that was built for old systems does not name.
    # Their locks belong to the descriptor, so they hold when a tool reads the file and closes it.
    _OF_THE_DESCRIPTOR = {fcntl.F_GETLK: 36, fcntl.F_SETLK: 37}
    _FLOCK = struct.Struct("hhqqi0q")

    def _control(descriptor: int, command: int, kind: int) -> int:
        one_byte = _FLOCK.pack(kind, os.SEEK_CUR, 0, 1, 0)
        try:
            answer = fcntl.fcntl(descriptor, _OF_THE_DESCRIPTOR[command], one_byte)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            # Some emulated kernels have only the locks of a process.
            answer = fcntl.fcntl(descriptor, command, one_byte)
        return int(_FLOCK.unpack(answer)[0])

    def _lock(descriptor: int) -> None:
        _control(descriptor, fcntl.F_SETLK, fcntl.F_WRLCK)

    def _unlock(descriptor: int) -> None:
        _control(descriptor, fcntl.F_SETLK, fcntl.F_UNLCK)

    def _test(descriptor: int) -> None:
        if _control(descriptor, fcntl.F_GETLK, fcntl.F_WRLCK) != fcntl.F_UNLCK:
            raise BlockingIOError

else:

    def _lock(descriptor: int) -> None:
        os.lockf(descriptor, os.F_TLOCK, 1)

    def _unlock(descriptor: int) -> None:
        os.lockf(descriptor, os.F_ULOCK, 1)

    def _test(descriptor: int) -> None:
        os.lockf(descriptor, os.F_TEST, 1)


@dataclass(slots=True)
class _LockFile:
    descriptor: int
    held: set[int] = field(default_factory=set)

    def take(self, byte: int) -> bool:
        if byte in self.held:
            return False
        os.lseek(self.descriptor, byte, os.SEEK_SET)
        try:
            _lock(self.descriptor)
        except (BlockingIOError, PermissionError):
            return False
        self.held.add(byte)
        return True

    def release(self, byte: int) -> None:
        self.held.remove(byte)
        os.lseek(self.descriptor, byte, os.SEEK_SET)
        _unlock(self.descriptor)

    def is_taken(self, byte: int) -> bool:
        if byte in self.held:
            return True
        os.lseek(self.descriptor, byte, os.SEEK_SET)
        try:
            _test(self.descriptor)
        except (BlockingIOError, PermissionError):
            return True
        return False


class _Process:
    """The lock files that this process has open.

    POSIX gives a lock to the whole process, and drops it when any descriptor of its file is
    closed. So all stores have to share one descriptor, and one record of what is held.
    """

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._files: dict[tuple[int, int], _LockFile] = {}
        if sys.platform != "win32":
            os.register_at_fork(
                before=self._mutex.acquire,
                after_in_parent=self._mutex.release,
                after_in_child=self._forget,
            )

    def _forget(self) -> None:
        """A child must not keep its parent's locks alive."""
        while self._files:
            os.close(self._files.popitem()[1].descriptor)
        self._mutex.release()

    @contextmanager
    def using(self, path: Path, *, create: bool) -> Iterator[_LockFile]:
        with self._mutex:
            if create and not path.exists():
                path.touch(0o600)
            status = path.stat()
            key = status.st_dev, status.st_ino
            # One that is opened only to look holds no lock, so it is closed before the next use.
            if key not in self._files:
                self._files[key] = _LockFile(os.open(path, os.O_RDWR if create else os.O_RDONLY))
            with self._keeping(key) as file:
                yield file

    def release(self, file: _LockFile, byte: int) -> None:
        with self._mutex:
            for key in [key for key, ours in self._files.items() if ours is file]:
                with self._keeping(key):
                    file.release(byte)

    @contextmanager
    def _keeping(self, key: tuple[int, int]) -> Iterator[_LockFile]:
        try:
            yield self._files[key]
        finally:
            if not self._files[key].held:
                os.close(self._files.pop(key).descriptor)


_PROCESS = _Process()


class Locks:
    """The locks of the journal at `path`. Every method blocks."""

    def __init__(self, path: Path) -> None:
        self._path = Path(f"{path}-lock")

    def own(self, run_id: str) -> ExitStack:
        """Take a run until what is returned is closed, or raise `RunBusyError`."""
        if (held := self._take(_byte_of(run_id))) is None:
            raise busy(run_id)
        return held

    def creation(self, seconds: float) -> ExitStack:
        """Wait for the right to create the journal."""
        deadline = time.monotonic() + seconds
        while (held := self._take(_CREATION_BYTE)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process has been creating it for {seconds:g} seconds")
            time.sleep(_RETRY_SECONDS)
        return held

    def owned(self, run_ids: Iterable[str]) -> set[str]:
        """Return the runs that have an owner. It takes no lock, so it gets in nobody's way."""
        with suppress(FileNotFoundError), _PROCESS.using(self._path, create=False) as file:
            return {run_id for run_id in run_ids if file.is_taken(_byte_of(run_id))}
        return set()

    def _take(self, byte: int) -> ExitStack | None:
        with _PROCESS.using(self._path, create=True) as file:
            if not file.take(byte):
                return None
        held = ExitStack()
        held.callback(_PROCESS.release, file, byte)
        return held


def busy(run_id: str) -> RunBusyError:
    return RunBusyError(f"run {quote(run_id)} is running; wait for it, follow it or stop it")


def _byte_of(run_id: str) -> int:
    # Five bytes, because ext4 refuses to seek much further.
    return 1 + int.from_bytes(hashlib.sha256(run_id.encode()).digest()[:5])
