"""Stopping on Ctrl-C, SIGTERM or SIGHUP, without losing work."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import anyio

from teamrunner.cli.output import Status

T = TypeVar("T")

_SECONDS_TO_EXIT = 1
_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def run_until_signal(work: Callable[[], Awaitable[T]]) -> T:
    """Return what the work gives. A signal cancels it, and raises `KeyboardInterrupt`."""

    async def interruptible() -> list[T]:
        with anyio.CancelScope() as scope, cancelled_by_signals(scope):
            return [await work()]
        return []

    if done := anyio.run(interruptible):
        return done[0]
    exit_soon(Status.INTERRUPTED)
    raise KeyboardInterrupt


@contextmanager
def cancelled_by_signals(scope: anyio.CancelScope) -> Iterator[None]:
    """Cancel the scope at a signal. A second does no more, so it cannot interrupt the clean-up."""
    # anyio's own signal receiver does not work on Windows.
    loop = asyncio.get_running_loop()
    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    before = {number: each for number, each in handlers.items() if each is not signal.SIG_IGN}
    for number in before:
        if sys.platform == "win32":
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(scope.cancel))
        else:
            # A plain handler would not wake an idle loop if another thread got the signal.
            loop.add_signal_handler(number, scope.cancel)
    try:
        yield
    finally:
        for number, handler in before.items():
            if sys.platform != "win32":
                loop.remove_signal_handler(number)
            signal.signal(number, handler)


def exit_soon(status: Status) -> None:
    """End the process in a second, though a thread is stuck in a tool or a name look-up."""
    timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [status])
    timer.daemon = True
    timer.start()
