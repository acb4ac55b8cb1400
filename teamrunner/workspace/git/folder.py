"""The folder that holds one run's worktrees, and the lock on it. Everything here blocks."""

import hashlib
import os
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path

from teamrunner.core.errors import TeamConfigError
from teamrunner.workspace.layout import worktrees_home
from teamrunner.workspace.locking import lock_within

# A git that a killed run started may still be finishing.
_PATIENCE_SECONDS = 10


class RunFolder:
    """Outside the checkout, so that no tool finds the user's files by looking upwards."""

    def __init__(self, git_data: Path, run_id: str) -> None:
        digest = hashlib.sha256(ascii((str(git_data), run_id)).encode()).hexdigest()
        self.path = worktrees_home() / digest[:16]
        self.held: tuple[int, ...] = ()

    def lock(self, *, wait: bool) -> None:
        self.held = make_and_lock(self.path, _PATIENCE_SECONDS if wait else 0)

    def slots(self) -> list[Path]:
        return sorted(
            path for path in self.path.iterdir() if path.is_dir() and path.name != "staged"
        )

    def unlock(self) -> None:
        """Let go, and remove the folder unless a worktree was kept in it."""
        with suppress(OSError):
            self.path.rmdir()
        while self.held:
            os.close(self.held[0])
            self.held = ()


def make_and_lock(path: Path, seconds: float, *, shared: bool = False) -> tuple[int, ...]:
    """Return the lock on one of our folders, which its last holder removes. Windows has none."""
    while True:
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise TeamConfigError(
                f"cannot make a folder for copies ({error}); set XDG_DATA_HOME to another place"
            ) from None
        if sys.platform == "win32":
            return ()
        with suppress(FileNotFoundError):
            handle = os.open(path, os.O_RDONLY)
            locked = lock_within(handle, seconds, shared=shared)
            if locked and os.fstat(handle).st_nlink:
                return (handle,)
            os.close(handle)
            if not locked:
                raise TeamConfigError(
                    "the run is going on in this folder already; wait for it, or use another run_id"
                )


def remove(path: Path) -> None:
    """Remove whatever is there, following no link."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        # Go's module cache, for one, is made of read-only folders.
        path.chmod(stat.S_IRWXU)
        for parent, folders, files in os.walk(path):
            for name in folders + (files if sys.platform == "win32" else []):
                if not (inner := Path(parent, name)).is_symlink():
                    inner.chmod(stat.S_IRWXU)
        shutil.rmtree(path)
