"""Log lines: one for each event, to the program's own logging if it has configured any.

Goals, prompts and results stay out of them.
"""

import logging
import sys
from collections.abc import Callable, Iterable
from typing import Any

from teamrunner.core import events as ev

_NAME = "teamrunner"
# Each event's level, and the fields that its line carries beside the ids.
_LINES: dict[type, tuple[int, tuple[str, ...]]] = {
    ev.RunStarted: (logging.INFO, ("team",)),
    ev.RunResumed: (logging.INFO, ()),
    ev.FollowedUp: (logging.INFO, ()),
    ev.PlanReturned: (logging.INFO, ()),
    ev.LeadAsked: (logging.DEBUG, ("purpose", "attempt")),
    ev.LeadFailed: (logging.WARNING, ("reason",)),
    ev.Planned: (logging.INFO, ()),
    ev.TaskPosted: (logging.INFO, ()),
    ev.TaskStarted: (logging.INFO, ("attempt",)),
    ev.TaskSubmitted: (logging.DEBUG, ()),
    ev.TaskFailed: (logging.WARNING, ("error", "blocked")),
    ev.CandidateDropped: (logging.INFO, ("candidate",)),
    ev.CandidatesCompared: (logging.INFO, ("outcome", "candidate")),
    ev.ReviewStarted: (logging.DEBUG, ()),
    ev.ReviewFailed: (logging.WARNING, ("reason",)),
    ev.ReviewOutdated: (logging.INFO, ()),
    ev.TaskApproved: (logging.INFO, ()),
    ev.TaskRejected: (logging.INFO, ()),
    ev.TaskLanded: (logging.INFO, ("commit",)),
    ev.TaskBounced: (logging.INFO, ()),
    ev.WorkKept: (logging.INFO, ("branch",)),
    ev.ToolReturned: (logging.DEBUG, ("tool", "is_error")),
    ev.CallWaiting: (logging.INFO, ("question_ids", "attended")),
    ev.QuestionAnswered: (logging.INFO, ("question_id",)),
    ev.GuidanceGiven: (logging.INFO, ("for_task",)),
    ev.CallCut: (logging.DEBUG, ()),
    ev.OutputWritten: (logging.DEBUG, ()),
    ev.Notice: (logging.WARNING, ("message",)),
    ev.RunEnded: (logging.INFO, ("stop_reason", "error")),
}


# Set by the command, which shows warnings as plain sentences and so need not load structlog.
show_warning: Callable[[str], None] | None = None


class _Warnings:
    """Gives `show` each warning or error, except about a run, whose events say the same."""

    def __init__(self, show: Callable[[str], None], context: dict[str, Any]) -> None:
        self._show, self._context = show, context

    def warning(self, event: str, **fields: object) -> None:
        if "run_id" not in (fields := self._context | fields):
            details = ", ".join(f"{name}: {value}" for name, value in fields.items())
            self._show(f"{event} ({details})" if details else event)

    error = warning


def logger(level: int, **context: Any) -> Any | None:
    """Return a logger like structlog's, bound to `context`, or `None` if none hears `level`."""
    # structlog is slow to import, and a program that has not imported it has not configured it.
    if (loaded := sys.modules.get("structlog")) and loaded.is_configured():
        log = loaded.get_logger(_NAME).bind(**context)
        # Only some of structlog's wrapper classes can say which levels they drop.
        enabled = getattr(type(log), "is_enabled_for", None)
        return log if enabled is None or enabled(log, level) else None
    if show_warning:
        return _Warnings(show_warning, context) if level >= logging.WARNING else None

    standard = logging.getLogger(_NAME)
    if not (standard.hasHandlers() and standard.isEnabledFor(level)):
        return None
    import structlog

    renderer = structlog.processors.LogfmtRenderer(key_order=["event"])
    return structlog.stdlib.BoundLogger(standard, [renderer], context)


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
