"""Driving a run to its end in front of the user. Every command that runs a team comes here."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from typing import TypeVar

import anyio

from teamrunner.calls.task_group import plain_task_group
from teamrunner.cli.ending import Ending
from teamrunner.cli.journal import Entry
from teamrunner.cli.screen import Screen
from teamrunner.cli.status import Status
from teamrunner.cli.streams import complain
from teamrunner.cli.summary import spending, write_result
from teamrunner.cli.view import Board, lines_for
from teamrunner.cli.wording import counted, in_flags
from teamrunner.core import events as ev
from teamrunner.core.errors import FatalError, PlanError
from teamrunner.core.timeline import Timeline
from teamrunner.runner.run import TeamRun

T = TypeVar("T")
Stream = AbstractAsyncContextManager[TeamRun]

_FRAME_SECONDS = 0.1
_SECONDS_TO_EXIT = 1
_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def drive(start: Callable[[], Stream], ending: Ending) -> Status:
    """Show the run that `start` opens, print its result, and return the exit status.

    A signal stops the run. Its journal and worktrees get all the time that they need, and the
    process then ends within a second of printing the work so far.
    """
    return anyio.run(_drive, start, ending)


def wait_for(work: Callable[[], Awaitable[T]]) -> T:
    """Return what the work gives. A signal cancels it, and raises `KeyboardInterrupt`."""

    async def interruptible() -> list[T]:
        with anyio.CancelScope() as scope, cancelled_by_signals(scope):
            return [await work()]
        return []

    if done := anyio.run(interruptible):
        return done[0]
    _exit_soon(Status.INTERRUPTED)
    raise KeyboardInterrupt


class Watcher:
    """Shows a run's events: as a board in a terminal, and elsewhere as lines."""

    def __init__(self, screen: Screen) -> None:
        self.progress: Timeline | None = None
        self._screen = screen

    async def watch(self, events: AsyncIterator[ev.Event], entry: Entry) -> None:
        screen = self._screen
        with ExitStack() as stack:
            async with plain_task_group() as group:
                try:
                    async for event in events:
                        if self.progress is None:
                            self.progress = await self._catch_up(event, entry)
                            if screen.can_redraw:
                                stack.enter_context(screen.showing(Board(self.progress)))
                                group.start_soon(_animate, screen)
                        self._show(event, self.progress)
                finally:
                    if self.progress:
                        self.progress.close()
                group.cancel_scope.cancel()

    async def _catch_up(self, first: ev.Event, entry: Entry) -> Timeline:
        """Fold what came before the first event, which for a resumed run is in the middle."""
        if isinstance(first, ev.RunStarted):
            self._screen.say(f"run {entry.run_id}", "dim")
            return Timeline(first)
        # Read only now that the run is ours, so that no other process can have added to it.
        past = [event for event in await entry.store.events(entry.run_id) if event.seq < first.seq]
        assert isinstance(past[0], ev.RunStarted)
        progress = Timeline(past[0])
        for event in past:
            progress.apply(event)
        done = len(progress.state.done_tasks())
        self._screen.say(f"run {entry.run_id} goes on, with {counted(done, 'task')} done", "dim")
        return progress

    def _show(self, event: ev.Event, progress: Timeline) -> None:
        progress.apply(event)
        if isinstance(event, ev.Notice):
            self._screen.warn(event.message)
        elif not self._screen.can_redraw:
            for line in lines_for(event, progress):
                self._screen.say(line)


async def _animate(screen: Screen) -> None:
    while True:
        await anyio.sleep(_FRAME_SECONDS)
        screen.redraw()


async def _drive(start: Callable[[], Stream], ending: Ending) -> Status:
    screen, scope = ending.screen, anyio.CancelScope()
    watcher, run, failure = Watcher(screen), None, None
    # The handlers stay to the last line, which is the one that says how to go on.
    with cancelled_by_signals(scope):
        with scope:
            try:
                async with start() as run:
                    # A cancelled run ends its events, so the last of them are shown too.
                    with anyio.CancelScope(shield=True):
                        await watcher.watch(run, ending.entry)
            except (PlanError, FatalError) as error:
                failure = error

        status = Status.INTERRUPTED
        if run is None or watcher.progress is None:
            if failure:
                raise failure
            screen.say("not done: interrupted before the run began", "red")
        elif isinstance(failure, FatalError):
            # With no plan yet, a bad key, model or address is a mistake in the command.
            write_result(run.result, as_json=ending.as_json)
            complain(in_flags(str(failure)))
            if run.result.usage.total_tokens:
                screen.say(spending(run.result.usage), "dim")
            ending.offer_to_go_on(watcher.progress.state)
            status = Status.WRONG_SETUP
        else:
            told = ending.tell(run.result, watcher.progress.state)
            status = told if told is Status.DONE or not scope.cancel_called else status
    if scope.cancel_called:
        _exit_soon(status)
    return status


@contextmanager
def cancelled_by_signals(scope: anyio.CancelScope) -> Iterator[None]:
    """A second signal does no more than the first, so an impatient hand loses no work."""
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


def _exit_soon(status: Status) -> None:
    """Python would wait for each thread that is stuck in a tool or a name look-up."""
    timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [status])
    timer.daemon = True
    timer.start()
