"""Taking turns at a folder with other processes. This blocks, and Windows has no such lock."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress

_RETRY_SECONDS = 0.005


def lock_within(
    folder: int,
    seconds: float,
    checkpoint: Callable[[], None] = lambda: None,
    *,
    shared: bool = False,
) -> bool:
    """Lock an open folder, and say whether that was possible. `checkpoint` may end the wait."""
    assert sys.platform != "win32"
    import fcntl

    deadline = time.monotonic() + seconds
    while True:
        # A blocking flock has no time-out, and any command could be holding the lock.
        with suppress(BlockingIOError):
            fcntl.flock(folder, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        checkpoint()
        time.sleep(_RETRY_SECONDS)
