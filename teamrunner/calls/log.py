"""Where log lines go: to the program's own logging, or nowhere if it has configured none."""

import logging
import sys
from typing import Any

_NAME = "teamrunner"


def logger(level: int, **context: Any) -> Any | None:
    """Return a structlog logger bound to `context`, or `None` if nobody listens at `level`."""
    # structlog is slow to import, and a program that has not imported it has not configured it.
    if (loaded := sys.modules.get("structlog")) and loaded.is_configured():
        log = loaded.get_logger(_NAME).bind(**context)
        # Only some of structlog's wrapper classes can say which levels they drop.
        enabled = getattr(type(log), "is_enabled_for", None)
        return log if enabled is None or enabled(log, level) else None

    standard = logging.getLogger(_NAME)
    if not (standard.hasHandlers() and standard.isEnabledFor(level)):
        return None
    import structlog

    renderer = structlog.processors.LogfmtRenderer(key_order=["event"])
    return structlog.stdlib.BoundLogger(standard, [renderer], context)
