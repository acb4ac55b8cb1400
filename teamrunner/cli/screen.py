"""Stderr, which messages, warnings, the live board and questions to the user share."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any, NoReturn

import structlog
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from teamrunner.cli.output import MAX_LINE_CHARS, harmless, in_flags, one_line, silence
from teamrunner.core.errors import describe


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit, but paid work should continue though nobody reads its progress.
        self.quiet = True
        silence(sys.stderr)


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
        self.console = _Console(stderr=True, markup=False, emoji=False, highlight=False)
        self.is_terminal = self.console.file.isatty()
        self.can_redraw = self.is_terminal and self.console.is_interactive
        self._board: RenderableType | None = None
        self._live: Live | None = None
        self._held: list[Text] | None = None
        logging.lastResort = _LastResort(self.say)
        structlog.configure(
            processors=[self._show_log],
            wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING),
        )

    @property
    def can_ask(self) -> bool:
        """Whether there is a terminal to show a question in, and a keyboard to answer it with."""
        if not self.is_terminal or (keyboard := open_keyboard()) is None:
            return False
        os.close(keyboard)
        return True

    @property
    def width(self) -> int | None:
        return self.console.width if self.is_terminal else None

    def say(self, message: str, style: str = "") -> None:
        """Show one line, whatever the message holds."""
        self.show(one_line(message, MAX_LINE_CHARS), style)

    def show(self, text: str, style: str = "") -> None:
        """Show text with its lines and spaces as they are, such as a command to paste."""
        line = Text(harmless(text), style)
        if not text:
            return
        if self._held is None:
            self.console.print(line, soft_wrap=True)
        else:
            self._held.append(line)

    def warn(self, message: str) -> None:
        self.say(f"warning: {in_flags(message)}", "yellow")

    @contextmanager
    def showing(self, board: RenderableType) -> Iterator[None]:
        """Keep the board below all else, and leave its last state behind."""
        self._board = board
        self._start_live()
        try:
            yield
        finally:
            self._stop_live()
            self._board = None
            self.console.print(board)
            self.console.line()

    def redraw(self) -> None:
        if self._live:
            self._live.refresh()

    @contextmanager
    def held(self) -> Iterator[Console]:
        """Give the terminal to a question. What is said meanwhile comes afterwards."""
        self._stop_live()
        held: list[Text] = []
        self._held = held
        try:
            yield self.console
        finally:
            self._held = None
            for line in held:
                self.console.print(line, soft_wrap=True)
            self._start_live()

    def _start_live(self) -> None:
        if self._board is not None and self._held is None:
            self._live = Live(
                self._board,
                console=self.console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start(refresh=True)

    def _stop_live(self) -> None:
        live, self._live = self._live, None
        if live:
            live.stop()

    def _show_log(self, _logger: object, _level: str, entry: MutableMapping[str, Any]) -> NoReturn:
        # What is logged about a run is in its events too.
        if "run_id" not in entry:
            message = entry.pop("event")
            details = ", ".join(f"{name}: {value}" for name, value in entry.items())
            self.warn(f"{message} ({details})" if details else message)
        raise structlog.DropEvent
