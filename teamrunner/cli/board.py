"""A run as a board that fits whatever terminal it is drawn in."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from teamrunner.cli.progress import Doing, Progress, standing
from teamrunner.cli.wording import counted, dollars, duration, one_line
from teamrunner.core.events import ENGINE
from teamrunner.core.tasks import TaskStatus, TeamTask
from teamrunner.core.usage import NO_USAGE


class _Look(NamedTuple):
    mark: str
    word: str
    style: str


# In order of their claim to a row, when there are too few.
_LOOKS = {
    look.word: look
    for look in (
        _Look("●", "working", "cyan"),
        _Look("↻", "redo", "yellow"),
        _Look("◐", "checking", "magenta"),
        _Look("◐", "in review", "magenta"),
        _Look("◐", "landing", "green"),
        _Look("◐", "approved", "green"),
        _Look("✗", "rejected", "red"),
        _Look("○", "to do", "dim"),
        _Look("✓", "done", "green"),
        _Look("✗", "replaced", "dim"),
    )
}
_RANKS = {word: rank for rank, word in enumerate(_LOOKS)}
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_ASCII = str.maketrans(f"●↻◐✗○✓·└…━─{_SPINNER}", "*<?xo+|`~#-" + "*" * len(_SPINNER))
_WIDTH_FOR_STATUS = 50
_WIDTH_FOR_MEMBER = 72
_WIDTH_FOR_FIGURES = 96
_MAX_NAME_CELLS = 20
_BAR_CELLS = range(6, 25)


@dataclass(frozen=True, slots=True)
class Board:
    """A Rich renderable: the goal, the lead, the tasks that matter most, and the totals."""

    progress: Progress

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # With the last row left free, taking the board down never scrolls the terminal.
        for line in self._lines(options.max_width, max(console.height - 1, 1)):
            if options.ascii_only:
                line.plain = line.plain.translate(_ASCII)
            line.truncate(options.max_width, overflow="crop" if options.ascii_only else "ellipsis")
            yield line

    def _lines(self, width: int, height: int) -> list[Text]:
        goal = Text(one_line(self.progress.state.started.goal), "bold")
        top = [*([goal] if height > 5 else []), *self._lead(width)][: height - 1]
        return [*top, *self._tasks(width, height - len(top) - 1), self._totals(width)]

    def _lead(self, width: int) -> list[Text]:
        state, doing = self.progress.state, self.progress.doing.get(None)
        if state.stopping and not state.ended and self.progress.live:
            return [Text.assemble((_spinner(), "cyan"), " stopping, and saving the work")]
        if doing is None:
            return self._final_checks()
        if doing.member_id == ENGINE:
            checks = one_line(doing.tool)
            return [Text.assemble((_spinner(), "cyan"), " final checks  ", (checks, "dim"))]
        work = "is planning"
        if state.may_replan:
            work = f"is replanning ({state.course.replans + 1}/{state.config.max_replans})"
        again = f" (try {len(state.course.failures) + 1})" if state.course.failures else ""
        line = Text.assemble((_spinner(), "cyan"), f" {one_line(doing.member_id)} {work}{again}  ")
        line.append(_latest(doing, width - line.cell_len), "dim")
        return [line]

    def _final_checks(self) -> list[Text]:
        course = self.progress.state.course
        if failed := course.failed_checks:
            return [Text.assemble(("✗", "red"), f" final check failed: {one_line(failed[0].name)}")]
        passed = Text.assemble(("✓", "green"), " final checks passed")
        return [passed] if course.final_checks else []

    def _tasks(self, width: int, room: int) -> list[Text]:
        tasks = list(self.progress.state.board.tasks.values())
        ranked = sorted(tasks, key=self._rank)
        # Tasks with news get a second line before idle ones get a first.
        in_flight = sum(task.id in self.progress.doing for task in tasks)
        rejected = sum(task.status is TaskStatus.REJECTED for task in tasks)
        # One place goes to the count of those that are left out.
        places = max(room - in_flight - rejected, room // 2, min(in_flight + 1, room))
        shown = ranked if len(tasks) <= places else ranked[: max(places - 1, 0)]
        hidden = ranked[len(shown) :]
        notes = [(task.id, note) for task in shown if (note := self._note(task, width - 4))]
        noted = dict(notes[: max(room - len(shown) - bool(hidden), 0)])

        id_width = _widest([task.id for task in shown], width // 4)
        member_width = _widest([self._member(task) for task in shown], width // 6)
        shown.sort(key=lambda task: self.progress.state.board.positions[task.id])
        rows = [self._row(task, width, id_width, member_width) for task in shown]
        if width >= _WIDTH_FOR_FIGURES:
            _add_figures(rows, [self._figures(task) for task in shown], width)
        lines = []
        for task, row in zip(shown, rows, strict=True):
            lines.append(row)
            if task.id in noted:
                lines.append(Text.assemble(("  └ ", "dim"), noted[task.id]))
        if hidden and room > 0:
            counts = Counter(self._word(task) for task in hidden)
            kinds = ", ".join(f"{count:,} {word}" for word, count in counts.items())
            lines.append(Text(f"  … {len(hidden):,} more: {kinds}", "dim"))
        return lines

    def _rank(self, task: TeamTask) -> tuple[bool, int]:
        return task.id not in self.progress.doing, _RANKS[self._word(task)]

    def _word(self, task: TeamTask) -> str:
        return standing(task, self.progress.state)

    def _member(self, task: TeamTask) -> str:
        doing = self.progress.doing.get(task.id)
        return doing.member_id if doing and doing.member_id != ENGINE else task.assigned_to or ""

    def _row(self, task: TeamTask, width: int, id_width: int, member_width: int) -> Text:
        look, most = _LOOKS[self._word(task)], self.progress.state.config.max_rounds
        mark = _spinner() if task.id in self.progress.doing else look.mark
        attempt = f"{task.attempts}/{most}" if task.attempts else ""
        cells = [Text(mark, look.style), _cell(task.id, id_width, "bold")]
        if width >= _WIDTH_FOR_STATUS:
            cells.append(_cell(look.word, len("in review"), look.style))
        cells.append(
            _cell(attempt, len(f"{most}/{most}"), "yellow" if task.attempts > 1 else "dim")
        )
        if width >= _WIDTH_FOR_MEMBER:
            cells.append(_cell(self._member(task), member_width, "blue"))
        cells.append(Text(one_line(task.description)))
        return Text(" " if width < _WIDTH_FOR_MEMBER else "  ").join(
            [Text(" ").join(cells[:2]), *cells[2:]]
        )

    def _figures(self, task: TeamTask) -> tuple[str, str]:
        """Return what the task has cost so far, and how long its call has been in flight."""
        # An attempt that was cut short is paid for, though it has left the task's history.
        cut = self.progress.state.board.interrupted.get(task.id)
        attempts = [*task.history, *([cut] if cut else [])]
        usage = sum((each.usage + each.review_usage for each in attempts), NO_USAGE)
        tokens = counted(usage.total_tokens, "token") if usage.total_tokens else ""
        doing = self.progress.doing.get(task.id)
        clock = duration(time.time() - doing.since) if doing else ""
        return dollars(usage.cost_usd) if usage.cost_usd else tokens, clock

    def _note(self, task: TeamTask, width: int) -> Text | None:
        if (doing := self.progress.doing.get(task.id)) and (latest := _latest(doing, width)):
            return Text(latest, "dim")
        if task.replaced_by:
            return Text(one_line(f"replaced by {', '.join(task.replaced_by)}"), "dim")
        if self._word(task) == "redo":
            return Text(one_line(task.history[-1].redo or ""), "yellow")
        if task.error:
            return Text(one_line(task.error), "red")
        if task.feedback and task.status not in (TaskStatus.DONE, TaskStatus.IN_REVIEW):
            return Text(one_line(task.feedback), "yellow")
        return None

    def _totals(self, width: int) -> Text:
        state, usage = self.progress.state, self.progress.usage
        tasks = [task for task in state.tasks() if not task.replaced_by]
        done = sum(task.status is TaskStatus.DONE for task in tasks)
        running = self.progress.live and not state.ended
        since = time.time() - self.progress.updated_at if running else 0
        parts = [
            *([f"{done:,}/{len(tasks):,} done"] if tasks else []),
            duration(state.running_seconds + since),
            counted(usage.total_tokens, "token"),
            dollars(usage.cost_usd),
        ]
        while len(parts) > 1 and len(" · ".join(parts)) > width:
            parts.pop()
        totals = Text(" · ".join(parts), "dim")
        cells = min(width - totals.cell_len - 1, _BAR_CELLS[-1])
        if not tasks or cells not in _BAR_CELLS:
            return totals
        full = cells * done // len(tasks)
        return Text.assemble(("━" * full, "green"), ("─" * (cells - full), "dim"), " ", totals)


def _add_figures(rows: Sequence[Text], figures: Sequence[tuple[str, str]], width: int) -> None:
    """Put the figures in columns after the longest row, or at the edge if that is nearer."""
    sizes = [max(map(len, column)) for column in zip(*figures, strict=True)]
    room = width - sum(size + 2 for size in sizes if size)
    edge = min(max((row.cell_len for row in rows), default=0), room)
    for row, cells in zip(rows, figures, strict=True):
        row.truncate(edge, overflow="ellipsis", pad=True)
        for cell, size in zip(cells, sizes, strict=True):
            row.append(cell.rjust(size + 2 if size else 0), "dim")
        row.rstrip()


def _spinner() -> str:
    return _SPINNER[int(time.monotonic() * 10) % len(_SPINNER)]


def _latest(doing: Doing, width: int) -> str:
    """Return the end of the text so far, where it grows, or else the tool call."""
    text = one_line(doing.text)
    if cell_len(text) <= width:
        return text or one_line(doing.tool)
    text = text[-max(width, 1) :]
    while text and cell_len(text) >= width:
        text = text[1:]
    return f"…{text}"


def _widest(names: Sequence[str], limit: int) -> int:
    widest = max((cell_len(one_line(name)) for name in names), default=0)
    return max(min(widest, limit, _MAX_NAME_CELLS), 1)


def _cell(text: str, width: int, style: str) -> Text:
    cell = Text(one_line(text), style)
    cell.truncate(width, overflow="ellipsis", pad=True)
    return cell
