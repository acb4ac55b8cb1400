"""Who owns a run: an OS lock on one byte of an empty file, so one descriptor serves every run.

`filelock` locks whole files, which would take a descriptor for each run, and it cannot test a lock
without taking it. These bytes are also the ones by which earlier versions own a run.
"""

import errno
import hashlib
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from teamrunner.store.protocol import busy

_CREATION_BYTE = 0
_RETRY_SECONDS = 0.005
_Operation = Literal["lock", "unlock", "test"]

# Each `_control` acts on `length` bytes at the descriptor's position, or with 0 on all from there.
# It raises `BlockingIOError` or `PermissionError` if another process holds one.
if sys.platform == "win32":
    import msvcrt

    def _control(descriptor: int, operation: _Operation, length: int) -> None:
        if operation == "test":
            # Windows refuses to read a locked byte.
            os.read(descriptor, length)
        else:
            mode = msvcrt.LK_NBLCK if operation == "lock" else msvcrt.LK_UNLCK
            msvcrt.locking(descriptor, mode, length)

elif sys.platform == "linux":
    import fcntl
    import struct

    # F_OFD_GETLK and F_OFD_SETLK, which a Python that was built for old systems does not name.
    # Their locks belong to the descriptor, so they hold when a tool reads the file and closes it.
    _PER_DESCRIPTOR = {fcntl.F_GETLK: 36, fcntl.F_SETLK: 37}
    _FLOCK = struct.Struct("hhqqi0q")

    def _control(descriptor: int, operation: _Operation, length: int) -> None:
        command = fcntl.F_GETLK if operation == "test" else fcntl.F_SETLK
        kind = fcntl.F_UNLCK if operation == "unlock" else fcntl.F_WRLCK
        request = _FLOCK.pack(kind, os.SEEK_CUR, 0, length, 0)
        try:
            answer = fcntl.fcntl(descriptor, _PER_DESCRIPTOR[command], request)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            # Some emulated kernels have only the locks of a process.
            answer = fcntl.fcntl(descriptor, command, request)
        if operation == "test" and _FLOCK.unpack(answer)[0] != fcntl.F_UNLCK:
            raise BlockingIOError

else:

    def _control(descriptor: int, operation: _Operation, length: int) -> None:
        commands = {"lock": os.F_TLOCK, "unlock": os.F_ULOCK, "test": os.F_TEST}
        os.lockf(descriptor, commands[operation], length)


@dataclass(slots=True)
class _LockFile:
    """An open lock file, and the bytes of it that this process holds."""

    descriptor: int
    held: set[int] = field(default_factory=set)

    def attempt(self, operation: _Operation, byte: int, length: int = 1) -> bool:
        """Return `False` if the byte is held already, in any process."""
        if byte in self.held:
            return False
        os.lseek(self.descriptor, byte, os.SEEK_SET)
        try:
            _control(self.descriptor, operation, length)
        except (BlockingIOError, PermissionError):
            return False
        return True


# POSIX gives a lock to the whole process, and drops it when any descriptor of its file is closed.
# So all stores share one descriptor for each lock file, which is found by its device and inode.
_open_files: dict[tuple[int, int], _LockFile] = {}
_mutex = threading.Lock()


def _close_in_child() -> None:
    """A forked child must not keep its parent's locks alive."""
    while _open_files:
        os.close(_open_files.popitem()[1].descriptor)
    _mutex.release()


if sys.platform != "win32":
    os.register_at_fork(
        before=_mutex.acquire, after_in_parent=_mutex.release, after_in_child=_close_in_child
    )


def _close_unused() -> None:
    for key in [key for key, file in _open_files.items() if not file.held]:
        os.close(_open_files.pop(key).descriptor)


def _release(file: _LockFile, byte: int) -> None:
    with _mutex:
        file.held.remove(byte)
        # A forked child has closed the file.
        if any(file is other for other in _open_files.values()):
            file.attempt("unlock", byte)
            _close_unused()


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
        with suppress(FileNotFoundError), self._open(create=False) as file:
            return {run_id for run_id in run_ids if not file.attempt("test", _byte_of(run_id))}
        return set()

    def any_owned(self) -> bool:
        """Whether another process owns some run. Windows cannot tell, and says no."""
        with suppress(FileNotFoundError), self._open(create=False) as file:
            return not file.attempt("test", _CREATION_BYTE + 1, length=0)
        return False

    def _take(self, byte: int) -> ExitStack | None:
        with self._open(create=True) as file:
            if not file.attempt("lock", byte):
                return None
            file.held.add(byte)
        held = ExitStack()
        held.callback(_release, file, byte)
        return held

    @contextmanager
    def _open(self, *, create: bool) -> Iterator[_LockFile]:
        with _mutex:
            if create and not self._path.exists():
                self._path.touch(0o600)
            status = self._path.stat()
            # One that is opened only to look holds no lock, so it is closed before the next use.
            if (key := (status.st_dev, status.st_ino)) not in _open_files:
                mode = os.O_RDWR if create else os.O_RDONLY
                _open_files[key] = _LockFile(os.open(self._path, mode))
            try:
                yield _open_files[key]
            finally:
                _close_unused()


def _byte_of(run_id: str) -> int:
    # Five bytes, because ext4 refuses to seek much further.
    return 1 + int.from_bytes(hashlib.sha256(run_id.encode()).digest()[:5])
