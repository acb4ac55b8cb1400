"""One call of a run, made by the same driver that makes all the calls of a run in one process."""

from collections.abc import Callable, Sequence

from teamrunner.core import events as ev
from teamrunner.core.commands import (
    Abort,
    CallRequest,
    Ending,
    Remarked,
    Reported,
    Signal,
    Stop,
)
from teamrunner.core.scheduler import Scheduler, Step
from teamrunner.core.state import RunState


class OneCall(Scheduler):
    """Stands in for the scheduler, which is in the workflow: it asks once, and keeps what it hears.

    A reply is read here and not there, so a history holds what it meant, and a later version that
    reads replies differently still replays it.
    """

    def __init__(
        self, state: RunState, ask: CallRequest, read: Callable[[Ending], ev.Event]
    ) -> None:
        super().__init__(state)
        self.heard: list[ev.Event] = []
        self.in_flight[ask] = None
        self._read = read

    def start(self, remarks: Sequence[ev.Remark], now: float) -> Step:
        return [], [*self.in_flight]

    def step(self, signal: Signal, now: float) -> Step:
        if self.state.ended:
            return [], []
        if isinstance(signal, Reported):
            self.heard.append(signal.activity)
        elif isinstance(signal, Remarked) and isinstance(signal.remark, ev.Notice):
            self.heard.append(signal.remark)
        # To cancel an activity is not to cancel the run: its worker may be shutting down.
        elif isinstance(signal, Stop) and signal.reason != "cancelled":
            self.heard.append(ev.RunStopping(signal.reason, signal.error))
            return [], [Abort()]
        elif isinstance(signal, Ending):
            self.heard.append(self._read(signal))
            self.in_flight.clear()
            self.state.ended = ev.RunEnded("done", None)
        return [], []
