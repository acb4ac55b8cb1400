"""A log line for each event. Goals, prompts and results stay out of them."""

import logging
from collections.abc import Iterable

from teamrunner.calls.log import logger
from teamrunner.core import events as ev

# Each event's level, and the fields that its line carries beside the ids.
_LINES: dict[type, tuple[int, tuple[str, ...]]] = {
    ev.RunStarted: (logging.INFO, ("team",)),
    ev.RunResumed: (logging.INFO, ()),
    ev.PlanReturned: (logging.INFO, ()),
    ev.LeadAsked: (logging.DEBUG, ("purpose", "attempt")),
    ev.LeadFailed: (logging.WARNING, ("reason",)),
    ev.Planned: (logging.INFO, ()),
    ev.TaskPosted: (logging.INFO, ()),
    ev.TaskStarted: (logging.INFO, ("attempt",)),
    ev.TaskSubmitted: (logging.DEBUG, ()),
    ev.TaskFailed: (logging.WARNING, ("error",)),
    ev.ReviewStarted: (logging.DEBUG, ()),
    ev.ReviewFailed: (logging.WARNING, ("reason",)),
    ev.TaskApproved: (logging.INFO, ()),
    ev.TaskRejected: (logging.INFO, ()),
    ev.TaskLanded: (logging.INFO, ("commit",)),
    ev.TaskBounced: (logging.INFO, ()),
    ev.WorkKept: (logging.INFO, ("branch",)),
    ev.ToolReturned: (logging.DEBUG, ("tool", "is_error")),
    ev.CallCut: (logging.DEBUG, ()),
    ev.OutputWritten: (logging.DEBUG, ()),
    ev.Notice: (logging.WARNING, ("message",)),
    ev.RunEnded: (logging.INFO, ("stop_reason", "error")),
}


class RunLog:
    """Asks once which levels are on, since even a line that is filtered out costs time."""

    def __init__(self, run_id: str) -> None:
        levels = {logging.DEBUG: "debug", logging.INFO: "info", logging.WARNING: "warning"}
        self._writers = {
            level: getattr(log, name)
            for level, name in levels.items()
            if (log := logger(level, run_id=run_id)) is not None
        }

    def write(self, events: Iterable[ev.Event]) -> None:
        if not self._writers:
            return
        for event in events:
            level, names = _LINES.get(type(event), (logging.NOTSET, ()))
            if write := self._writers.get(level):
                fields = {name: getattr(event, name) for name in ("task_id", "member_id", *names)}
                write(event.type, **{k: v for k, v in fields.items() if v is not None})
