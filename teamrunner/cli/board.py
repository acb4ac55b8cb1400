"""A run's progress as a live board, for a terminal."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from teamrunner.cli.output import counted, dollars, duration, one_line, readable
from teamrunner.cli.view import check_names
from teamrunner.core import events as ev
from teamrunner.core.tasks import TaskStatus, TeamTask
from teamrunner.core.timeline import Span, Timeline
from teamrunner.core.usage import NO_USAGE

# Each status's mark and style. When rows are too few, the first of these get them.
_LOOKS = {
    "waiting": ("?", "yellow"),
    "working": ("●", "cyan"),
    "redo": ("↻", "yellow"),
    "checking": ("◐", "magenta"),
    "in review": ("◐", "magenta"),
    "landing": ("◐", "green"),
    "approved": ("◐", "green"),
    "rejected": ("✗", "red"),
    "blocked": ("✗", "yellow"),
    "to do": ("○", "dim"),
    "done": ("✓", "green"),
    "replaced": ("✗", "dim"),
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

    timeline: Timeline

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # With the last row left free, taking the board down never scrolls the terminal.
        for line in self._lines(options.max_width, max(console.height - 1, 1)):
            if options.ascii_only:
                line.plain = line.plain.translate(_ASCII)
            line.truncate(options.max_width, overflow="crop" if options.ascii_only else "ellipsis")
            yield line

    def _lines(self, width: int, height: int) -> list[Text]:
        goal = Text(one_line(self.timeline.state.started.goal), "bold")
        top = [*([goal] if height > 5 else []), *self._lead(width)][: height - 1]
        return [*top, *self._tasks(width, height - len(top) - 1), self._totals(width)]

    def _lead(self, width: int) -> list[Text]:
        state, calls = self.timeline.state, self.timeline.in_flight(None)
        if state.stopping and not state.ended and self.timeline.live:
            return [Text.assemble((_spinner(), "cyan"), " stopping, and saving the work")]
        if question := self._question(None):
            return [Text.assemble(("?", "yellow"), " ", question)]
        if not calls or (call := calls[-1]).kind == "approval":
            return self._final_checks()
        if call.kind == "final":
            checks = one_line(check_names(state, None))
            return [Text.assemble((_spinner(), "cyan"), " final checks  ", (checks, "dim"))]
        work = "is planning"
        if state.unplanned:
            work = "is planning the follow-up"
        elif state.may_replan:
            work = f"is replanning ({state.replans + 1}/{state.config.max_replans})"
        again = f" (try {len(state.plan_failures) + 1})" if state.plan_failures else ""
        line = Text.assemble((_spinner(), "cyan"), f" {one_line(call.member_id)} {work}{again}  ")
        line.append(self._latest(call, width - line.cell_len), "dim")
        return [line]

    def _final_checks(self) -> list[Text]:
        state = self.timeline.state
        if failed := state.failed_checks:
            return [Text.assemble(("✗", "red"), f" final check failed: {one_line(failed[0].name)}")]
        passed = Text.assemble(("✓", "green"), " final checks passed")
        return [passed] if state.final_checks else []

    def _tasks(self, width: int, room: int) -> list[Text]:
        tasks = list(self.timeline.state.board.tasks.values())
        ranked = sorted(tasks, key=self._rank)
        # Busy and rejected tasks get a second line before idle ones get a first.
        in_flight = sum(map(self._is_busy, tasks))
        rejected = sum(task.status is TaskStatus.REJECTED for task in tasks)
        # One place goes to the count of those that are left out.
        places = max(room - in_flight - rejected, room // 2, min(in_flight + 1, room))
        shown = ranked if len(tasks) <= places else ranked[: max(places - 1, 0)]
        hidden = ranked[len(shown) :]
        notes = [(task.id, note) for task in shown if (note := self._note(task, width - 4))]
        noted = dict(notes[: max(room - len(shown) - bool(hidden), 0)])

        id_width = _widest([task.id for task in shown], width // 4)
        member_width = _widest([self._member(task) for task in shown], width // 6)
        shown.sort(key=lambda task: self.timeline.state.board.positions[task.id])
        rows = [self._row(task, width, id_width, member_width) for task in shown]
        if width >= _WIDTH_FOR_FIGURES:
            _add_figures(rows, [self._figures(task) for task in shown], width)
        lines = []
        for task, row in zip(shown, rows, strict=True):
            lines.append(row)
            if task.id in noted:
                lines.append(Text.assemble(("  └ ", "dim"), noted[task.id]))
        if hidden and room > 0:
            counts = Counter(map(self.timeline.status, hidden))
            kinds = ", ".join(f"{count:,} {word}" for word, count in counts.items())
            lines.append(Text(f"  … {len(hidden):,} more: {kinds}", "dim"))
        return lines

    def _rank(self, task: TeamTask) -> tuple[bool, int]:
        return not self._is_busy(task), _RANKS[self.timeline.status(task)]

    def _is_busy(self, task: TeamTask) -> bool:
        return bool(self.timeline.in_flight(task.id))

    def _member(self, task: TeamTask) -> str:
        members = {call.member_id for call in self.timeline.in_flight(task.id)} - {ev.ENGINE}
        return ", ".join(sorted(members)) or task.assigned_to or ""

    def _row(self, task: TeamTask, width: int, id_width: int, member_width: int) -> Text:
        status, most = self.timeline.status(task), self.timeline.state.config.max_rounds
        mark, style = _LOOKS[status]
        mark = _spinner() if self._is_busy(task) and status != "waiting" else mark
        attempt = f"{task.attempts}/{most}" if task.attempts else ""
        cells = [Text(mark, style), _cell(task.id, id_width, "bold")]
        if width >= _WIDTH_FOR_STATUS:
            cells.append(_cell(status, len("in review"), style))
        cells.append(
            _cell(attempt, len(f"{most}/{most}"), "yellow" if task.attempts > 1 else "dim")
        )
        if width >= _WIDTH_FOR_MEMBER:
            cells.append(_cell(self._member(task), member_width, "blue"))
        grade = f"({task.assurance}) " if task.status is TaskStatus.DONE else ""
        cells.append(Text.assemble((grade, "dim"), one_line(task.description)))
        return Text(" " if width < _WIDTH_FOR_MEMBER else "  ").join(
            [Text(" ").join(cells[:2]), *cells[2:]]
        )

    def _figures(self, task: TeamTask) -> tuple[str, str]:
        """Return what the task has cost so far, and how long its oldest call has been running."""
        spans = self.timeline.by_task[task.id]
        usage = sum((each for span in spans for each in span.usages), NO_USAGE)
        tokens = counted(usage.total_tokens, "token") if usage.total_tokens else ""
        calls = self.timeline.in_flight(task.id)
        clock = duration(time.time() - calls[0].began.time) if calls else ""
        return dollars(usage.cost_usd) if usage.cost_usd else tokens, clock

    def _note(self, task: TeamTask, width: int) -> Text | None:
        """Return the task's second line: what it is doing, or what last went wrong."""
        if question := self._question(task.id):
            return question
        for call in self.timeline.in_flight(task.id):
            if latest := self._latest(call, width):
                return Text(latest, "dim")
        if task.replaced_by:
            return Text(one_line(f"replaced by {', '.join(task.replaced_by)}"), "dim")
        if task.blocked_by:
            return Text(one_line(f"blocked by {', '.join(task.blocked_by)}"), "dim")
        if self.timeline.status(task) == "redo":
            return Text(one_line(task.history[-1].redo or ""), "yellow")
        if task.error:
            return Text(one_line(task.error), "red")
        if task.feedback and task.status not in (TaskStatus.DONE, TaskStatus.IN_REVIEW):
            return Text(one_line(task.feedback), "yellow")
        return None

    def _question(self, task_id: str | None) -> Text | None:
        waits = self.timeline.is_waiting(task_id)
        for question in self.timeline.state.open_questions() if waits else ():
            if question.task_id == task_id:
                return Text(one_line(f"{question.member_id} asks: {question.text}"), "yellow")
        return None

    def _latest(self, call: Span, width: int) -> str:
        """Return the end of the text that the call streams, or else its tool call or checks."""
        if call.kind == "check":
            return one_line(check_names(self.timeline.state, call.began.task_id))
        text = one_line(call.streamed)
        if not text and call.tools:
            called = call.tools[-1].called
            return one_line(f"{called.tool} {readable(called.arguments)}")
        if cell_len(text) <= width:
            return text
        text = text[-max(width, 1) :]
        while text and cell_len(text) >= width:
            text = text[1:]
        return f"…{text}"

    def _totals(self, width: int) -> Text:
        state = self.timeline.state
        usage = sum(state.usage.values(), NO_USAGE)
        tasks = [task for task in state.tasks() if not task.replaced_by]
        done = sum(task.status is TaskStatus.DONE for task in tasks)
        running = self.timeline.live and not (state.ended or state.is_idle)
        since = time.time() - self.timeline.updated_at if running else 0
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


def _widest(names: Sequence[str], limit: int) -> int:
    widest = max((cell_len(one_line(name)) for name in names), default=0)
    return max(min(widest, limit, _MAX_NAME_CELLS), 1)


def _cell(text: str, width: int, style: str) -> Text:
    cell = Text(one_line(text), style)
    cell.truncate(width, overflow="ellipsis", pad=True)
    return cell
