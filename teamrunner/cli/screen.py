"""Stderr, which messages, warnings, the live board and questions to the user share."""

import logging
import os
import sys
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from teamrunner.calls import log
from teamrunner.cli.output import MAX_LINE_CHARS, harmless, in_flags, one_line, silence
from teamrunner.core.errors import describe

if TYPE_CHECKING:
    from teamrunner.cli.terminal import Terminal

# With these, Rich may style what goes to a pipe too.
_STYLE_VARIABLES = ("FORCE_COLOR", "TTY_COMPATIBLE")


class _LastResort(logging.Handler):
    """Other packages log what a model, a server or a caller said, which Python would print as is.

    Each record gets one line, so that none can pass for a line of ours.
    """

    def __init__(self, say: Callable[[str, str], None]) -> None:
        super().__init__(logging.WARNING)
        self._say = say

    def emit(self, record: logging.LogRecord) -> None:
        try:
            error = record.exc_info[1] if record.exc_info else None
            cause = f": {describe(error)}" if error else ""
            self._say(f"warning: {record.getMessage()}{cause}", "yellow")
        except Exception:
            self.handleError(record)


def open_keyboard() -> int | None:
    """Open the terminal, also where stdin has brought the goal."""
    try:
        if os.isatty(0):
            return os.dup(0)
        return os.open("CONIN$" if sys.platform == "win32" else "/dev/tty", os.O_RDONLY)
    except OSError:
        return None


class Screen:
    """Writes to stderr. Once one is made, every logged warning is shown through it."""

    def __init__(self) -> None:
        self.is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self.can_redraw = self.is_terminal and self.terminal.is_interactive
        self._is_styled = self.is_terminal or any(map(os.environ.get, _STYLE_VARIABLES))
        logging.lastResort = _LastResort(self.say)
        log.show_warning = self.warn

    @cached_property
    def terminal(self) -> "Terminal":
        # Rich is slow to import, and a pipe does without it.
        from teamrunner.cli.terminal import Terminal

        return Terminal()

    @property
    def can_ask(self) -> bool:
        """Whether there is a terminal to show a question in, and a keyboard to answer it with."""
        if not self.is_terminal or (keyboard := open_keyboard()) is None:
            return False
        os.close(keyboard)
        return True

    @property
    def width(self) -> int | None:
        return self.terminal.width if self.is_terminal else None

    def say(self, message: str, style: str = "") -> None:
        """Show one line, whatever the message holds."""
        self.show(one_line(message, MAX_LINE_CHARS), style)

    def show(self, text: str, style: str = "") -> None:
        """Show text with its lines and spaces as they are, such as a command to paste."""
        if text and self._is_styled:
            self.terminal.show(harmless(text), style)
        elif text and sys.stderr is not None:
            try:
                sys.stderr.write(f"{harmless(text).expandtabs()}\n")
                sys.stderr.flush()
            except BrokenPipeError:
                # Paid work should continue though nobody reads its progress.
                silence(sys.stderr)

    def warn(self, message: str) -> None:
        self.say(f"warning: {in_flags(message)}", "yellow")
