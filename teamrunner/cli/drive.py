"""Driving a run to its end in front of the user. Every command that runs a team comes here."""

import asyncio
import os
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from typing import TypeVar

import anyio

from teamrunner.calls.task_group import plain_task_group
from teamrunner.cli.board import Board
from teamrunner.cli.lines import lines_for
from teamrunner.cli.progress import Progress
from teamrunner.cli.screen import Screen
from teamrunner.cli.status import Status
from teamrunner.cli.streams import complain
from teamrunner.cli.summary import spending, sum_up, write_result
from teamrunner.cli.wording import in_flags
from teamrunner.core import events as ev
from teamrunner.core.errors import FatalError, PlanError
from teamrunner.runner.run import TeamRun

T = TypeVar("T")
Stream = AbstractAsyncContextManager[TeamRun]

_FRAME_SECONDS = 0.1
_SECONDS_TO_EXIT = 1
_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def drive(start: Callable[[], Stream], screen: Screen, *, as_json: bool) -> Status:
    """Show the run that `start` opens, print its result, and return the exit status.

    A signal stops the run, and the process then ends within a second of printing the work so far.
    """
    return anyio.run(_drive, start, screen, as_json)


def wait_for(work: Callable[[], Awaitable[T]]) -> T:
    """Return what the work gives. A signal cancels it, and raises `KeyboardInterrupt`."""

    async def interruptible() -> list[T]:
        with anyio.CancelScope() as scope, _cancelled_by_signals(scope):
            return [await work()]
        return []

    if done := anyio.run(interruptible):
        return done[0]
    _exit_soon(Status.INTERRUPTED)
    raise KeyboardInterrupt


async def watch(events: AsyncIterator[ev.Event], screen: Screen) -> None:
    """Show a run's events from its first: as a board in a terminal, and elsewhere as lines."""
    progress = None
    with ExitStack() as stack:
        async with plain_task_group() as group:
            try:
                async for event in events:
                    if isinstance(event, ev.RunStarted) and screen.can_redraw:
                        progress = Progress(event)
                        stack.enter_context(screen.showing(Board(progress)))
                        group.start_soon(_animate, screen)
                    elif isinstance(event, ev.Notice):
                        screen.warn(event.message)
                    if progress:
                        progress.apply(event)
                    else:
                        for line in lines_for(event):
                            screen.say(line)
            finally:
                if progress:
                    progress.doing.clear()
            group.cancel_scope.cancel()


async def _animate(screen: Screen) -> None:
    while True:
        await anyio.sleep(_FRAME_SECONDS)
        screen.redraw()


async def _drive(start: Callable[[], Stream], screen: Screen, as_json: bool) -> Status:
    run, failure = None, None
    with anyio.CancelScope() as scope, _cancelled_by_signals(scope):
        try:
            async with start() as run:
                # The run ends its events when it is cancelled, so the last of them are shown too.
                with anyio.CancelScope(shield=True):
                    await watch(run, screen)
        except (PlanError, FatalError) as error:
            failure = error

    status = Status.INTERRUPTED
    if run:
        write_result(run.result, as_json=as_json)
    if isinstance(failure, FatalError):
        # With no plan yet, a bad key, model or address is a mistake in the command.
        complain(in_flags(str(failure)))
        if run and run.result.usage.total_tokens:
            screen.say(spending(run.result.usage), "dim")
        status = Status.WRONG_SETUP
    elif run:
        sum_up(run.result, screen)
        if run.result.success:
            status = Status.DONE
        elif not scope.cancel_called:
            status = Status.NOT_DONE
    elif failure:
        raise failure
    else:
        screen.say("not done: interrupted before the run began", "red")
    if scope.cancel_called:
        _exit_soon(status)
    return status


@contextmanager
def _cancelled_by_signals(scope: anyio.CancelScope) -> Iterator[None]:
    """A second signal does no more than the first, so an impatient hand loses no work."""
    # anyio's own signal receiver does not work on Windows.
    loop = asyncio.get_running_loop()
    before = {
        number: signal.signal(number, lambda *_: loop.call_soon_threadsafe(scope.cancel))
        for number in _STOP_SIGNALS
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _exit_soon(status: Status) -> None:
    """Python would wait for each thread that is stuck in a tool or a name look-up."""
    timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [status])
    timer.daemon = True
    timer.start()
