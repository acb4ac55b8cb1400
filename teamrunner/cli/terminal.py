"""Stderr as Rich draws on it: styled lines, a live board below them, and room for a question."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from teamrunner.cli.output import silence


class Terminal(Console):
    def __init__(self) -> None:
        super().__init__(stderr=True, markup=False, emoji=False, highlight=False)
        self._board: RenderableType | None = None
        self._live_board: Live | None = None
        self._held: list[Text] | None = None

    def on_broken_pipe(self) -> None:
        # Rich would exit, but paid work should continue though nobody reads its progress.
        self.quiet = True
        silence(sys.stderr)

    def show(self, text: str, style: str) -> None:
        """Print above the board, or after the question that is being asked."""
        if self._held is None:
            self.print(Text(text, style), soft_wrap=True)
        else:
            self._held.append(Text(text, style))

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
            self.print(board)
            self.line()

    def redraw(self) -> None:
        if self._live_board:
            self._live_board.refresh()

    @contextmanager
    def held(self) -> Iterator[Console]:
        """Give the terminal to a question. What is shown meanwhile comes afterwards."""
        self._stop_live()
        held: list[Text] = []
        self._held = held
        try:
            yield self
        finally:
            self._held = None
            for line in held:
                self.print(line, soft_wrap=True)
            self._start_live()

    def _start_live(self) -> None:
        if self._board is not None and self._held is None:
            self._live_board = Live(
                self._board,
                console=self,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live_board.start(refresh=True)

    def _stop_live(self) -> None:
        live, self._live_board = self._live_board, None
        if live:
            live.stop()
