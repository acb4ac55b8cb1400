"""Holding answers back until they are due, so that a replay schedules as its recording did.

Who gets the next task depends on who answered first. The scheduler decides from that order alone,
so the same order gives each member the same tasks, however long the live parts take.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio

from teamrunner.calls.call import clock_stopped
from teamrunner.calls.interception import DrivenRun
from teamrunner.core.stages import CallRequest
from teamrunner.testing.recording import Job, Stop


@dataclass(slots=True)
class _Progress:
    # The moments of a job that are still to come, in order. The last is its end.
    ahead: list[int]
    cut_short: bool = False
    waiting: dict[anyio.Event, int] = field(default_factory=dict)


class Turns:
    """The order of one run. `job_of` gives a call's recorded job; one that has none goes first."""

    def __init__(
        self, run: DrivenRun, stop: Stop | None, job_of: Callable[[CallRequest], Job | None]
    ) -> None:
        self._run = run
        self._stop = stop
        self._job_of = job_of
        self._progress: dict[CallRequest, _Progress] = {}
        self._thread = threading.get_ident()

    async def wait(self, ask: CallRequest, at: int) -> None:
        """Return when no other job in flight has an earlier moment to come."""
        if not self._applies_to(ask):
            return
        waiting = self._of(ask).waiting
        waiting[due := anyio.Event()] = at
        try:
            self.advance()
            if not due.is_set():
                with clock_stopped():
                    await due.wait()
        finally:
            del waiting[due]

    def passed(self, ask: CallRequest, at: int) -> None:
        if self._applies_to(ask):
            self._of(ask).ahead.remove(at)
            self.advance()

    def advance(self) -> None:
        flying = [self._of(ask) for ask in self._run.in_flight]
        now = min(map(self._next, flying), default=0)
        # An error stops the run by itself. Any other stop is for whoever wakes first to make.
        stop_is_due = self._stop and self._stop.reason != "error" and self._stop.at < now
        for progress in flying:
            for due, at in progress.waiting.items():
                if at <= now or stop_is_due or self._run.state.stopping:
                    due.set()

    def _next(self, progress: _Progress) -> int:
        # One that waits counts as being there, so the earliest job can always move.
        if progress.waiting:
            return min(progress.waiting.values())
        # An answer can slip in just after a stop, so the stop waits until it has been asked for.
        if self._stop and (len(progress.ahead) > 1 or not progress.cut_short):
            return min(progress.ahead[0], self._stop.at)
        return progress.ahead[0]

    def _applies_to(self, ask: CallRequest) -> bool:
        # A call may outlive its job, or come from an event loop in a tool's thread.
        return threading.get_ident() == self._thread and ask in self._run.in_flight

    def _of(self, ask: CallRequest) -> _Progress:
        if ask not in self._progress:
            job = self._job_of(ask)
            ahead = [*sorted(step.at for step in job.steps), job.at] if job else [-1]
            self._progress[ask] = _Progress(ahead, job is not None and job.ending != "ended")
        return self._progress[ask]
