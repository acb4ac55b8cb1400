"""A run's questions as a person sees them: shown in full, and asked in the terminal."""

import asyncio
import json
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

import anyio

from teamrunner.calls.task_group import Bell, plain_task_group
from teamrunner.cli.journal import RunRef
from teamrunner.cli.output import counted, verbatim
from teamrunner.cli.screen import Screen, open_keyboard
from teamrunner.core import events as ev
from teamrunner.core.errors import InboxError
from teamrunner.core.questions import Answer, Question
from teamrunner.core.state import RunState
from teamrunner.core.tasks import Verdict
from teamrunner.runner.run import TeamRun

if TYPE_CHECKING:
    from rich.console import Console

# A terminal drops what is typed past this in one line.
_MAX_LINE_BYTES = 4_096
# Lines that come this close together were pasted, and are one answer.
_PASTE_SECONDS = 0.05
_SECONDS_BETWEEN_PROMPTS = 1
_HINTS = {
    "plan": "y starts the work, other words send it back as feedback.",
    "tool": "y allows it, other words refuse it as feedback.",
    "text": "Type your answer.",
}


# Showing a question


def asker(member_id: str | None, task_id: str | None) -> str:
    member = member_id or "the run"
    return f"{member} on {task_id}" if task_id else member


def rows_of(question: Question, width: int | None) -> tuple[list[str], list[str]]:
    """Return the title and the whole of a question, in rows that fit a terminal of this width.

    All but the first row have a margin, so that no text can pass for a line of the command's.
    """
    title = f"{asker(question.member_id, question.task_id)} asks:"
    if question.kind != "text":
        title = f"{title} {question.text}"
    body = [row for line in lines_of(question) for row in _wrapped(line, width, "  | ", "  : ")]
    return _wrapped(title, width, "", "    "), body


def with_commands(questions: Iterable[Question], run: RunRef, width: int | None) -> str:
    """Return each question in full, followed by the commands that answer it."""
    blocks = []
    for question in questions:
        title, body = rows_of(question, width)
        blocks.append("\n".join([*title, *body, *commands_for(question, run)]))
    return "\n\n".join(blocks)


def commands_for(question: Question, run: RunRef) -> list[str]:
    if question.kind == "text":
        return [f"to answer: {run.command('answer', question.id, 'YOUR ANSWER')}"]
    return [
        f"to approve: {run.command('answer', question.id, options=['--yes'])}",
        f"to refuse: {run.command('answer', question.id, options=['--no'])}",
    ]


def lines_of(question: Question) -> Iterator[str]:
    arguments = question.arguments or {}
    if question.kind == "text":
        yield from question.text.split("\n")
    elif question.tool == "bash" and arguments.keys() == {"command"}:
        yield from str(arguments["command"]).split("\n")
    else:
        for name, value in arguments.items():
            yield from _field(name, value)
    for task in question.plan or ():
        details = asdict(task)
        yield from _field(details.pop("id"), details.pop("description"))
        for name, value in details.items():
            if value:
                yield from _field(f"  {name.replace('_', ' ')}", value)


def _field(name: str, value: object) -> list[str]:
    """Lay out `name: value`, indented so that no line of the value can pass for another field."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    first, *rest = text.split("\n")
    return [f"{name}: {first}", *(f"      {line}" for line in rest)]


def _wrapped(line: str, width: int | None, margin: str, next_margin: str) -> list[str]:
    """Spell out what cannot be seen, and break the line before the terminal would."""
    text = verbatim(line)
    if width is None:
        return [margin + text]
    from rich.cells import cell_len

    rows, start, used, room = [], 0, len(margin), max(width, 20) - 1
    for place, character in enumerate(text):
        # Terminals differ on marks that take no cell of their own, so each is given one.
        cells = 1 if character.isascii() else max(cell_len(character), 1)
        if used + cells > room:
            end = text.rfind(" ", start + (place - start) // 2, place) + 1 or place
            rows.append(margin + text[start:end])
            start, margin = end, next_margin
            used = len(margin) + sum(max(cell_len(each), 1) for each in text[end:place])
        used += cells
    return [*rows, margin + text[start:]]


# Asking one


class Prompt:
    """Asks in the terminal, which it has to itself meanwhile."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        # A read cannot be cancelled, so one that a prompt leaves behind serves the next.
        self._reading: Future[bytes] | None = None

    async def ask(self, question: Question) -> Answer | None:
        """Return the person's answer, or `None` at the end of input."""
        if (keyboard := open_keyboard()) is None:
            return None
        try:
            with self._screen.terminal.held() as console:
                return await self._ask(question, keyboard, console)
        finally:
            os.close(keyboard)

    async def _ask(self, question: Question, keyboard: int, console: "Console") -> Answer | None:
        from rich.text import Text

        title, body = rows_of(question, console.width)
        console.print(Text("\n".join(title), "bold yellow"), soft_wrap=True)
        if body:
            console.print(Text("\n".join(body)), soft_wrap=True)
        console.print(Text(f"{_HINTS[question.kind]} Ctrl-D leaves it open.", "dim"))
        # The start of a long call may have scrolled away by the time that the prompt shows.
        whole = f" all {counted(len(body), 'line')}" if len(body) > 1 else ""
        prompts = {"plan": f"Approve{whole}? [y/n] ", "tool": f"Allow{whole}? [y/N] "}
        while True:
            self._forget_keys(keyboard)
            console.print(Text(prompts.get(question.kind, "Answer: "), "bold"), end="")
            typed = b""
            try:
                typed = await self._next_lines(keyboard)
            finally:
                if not typed.endswith(b"\n"):
                    self._forget_keys(keyboard)
                    console.print()
            if max(map(len, typed.split(b"\n"))) >= _MAX_LINE_BYTES - 1:
                console.print("That line is too long for a terminal; give it to `answer` on stdin.")
            elif not typed.endswith(b"\n"):
                return None
            elif (text := typed.decode(console.encoding, "replace").strip()) or (
                question.kind == "tool"
            ):
                return text if question.kind == "text" else _verdict_of(text)

    def _forget_keys(self, keyboard: int) -> None:
        """Keys from before a prompt are no answer to it, and half an answer is for nobody else."""
        if self._reading and self._reading.done():
            self._reading = None
        if sys.platform != "win32":
            import termios

            with suppress(termios.error):
                termios.tcflush(keyboard, termios.TCIFLUSH)

    async def _next_lines(self, keyboard: int) -> bytes:
        """Return a line and all that was pasted with it. At the end of input it has no newline."""
        typed = b""
        while True:
            self._reading = self._reading or _read_in_thread(os.dup(keyboard))
            typed += await asyncio.wrap_future(self._reading)
            self._reading = None
            if not typed.endswith(b"\n"):
                return typed
            while more := await _pasted(keyboard):
                typed += more
            if typed.endswith(b"\n"):
                return typed


def _verdict_of(text: str) -> Verdict:
    word = text.lower()
    return Verdict(word in ("y", "yes"), "" if word in ("y", "yes", "n", "no") else text)


def _read_in_thread(keyboard: int) -> Future[bytes]:
    """Read one line in a thread that cannot hold up the exit, and close."""
    line: Future[bytes] = Future()
    line.set_running_or_notify_cancel()

    def read() -> None:
        try:
            line.set_result(os.read(keyboard, _MAX_LINE_BYTES))
        except OSError:
            line.set_result(b"")
        finally:
            os.close(keyboard)

    threading.Thread(target=read, daemon=True).start()
    return line


async def _pasted(keyboard: int) -> bytes:
    """Return what the terminal holds after a moment, a line that has not been ended too."""
    if sys.platform != "win32":
        import termios

        await anyio.sleep(_PASTE_SECONDS)
        with suppress(termios.error, OSError):
            usual, unbuffered = termios.tcgetattr(keyboard), termios.tcgetattr(keyboard)
            unbuffered[3] &= ~termios.ICANON
            unbuffered[6][termios.VMIN] = unbuffered[6][termios.VTIME] = 0
            termios.tcsetattr(keyboard, termios.TCSANOW, unbuffered)
            try:
                # The terminal keeps a Ctrl-D as a NUL.
                return os.read(keyboard, _MAX_LINE_BYTES).replace(b"\0", b"")
            finally:
                termios.tcsetattr(keyboard, termios.TCSANOW, usual)
    return b""


# Asking all of a run's


class QuestionQueue:
    """Puts a running run's open questions to the person at the terminal, one at a time.

    Attributes:
        answered: The ids of those that were answered here.
    """

    def __init__(self, screen: Screen) -> None:
        self.answered: set[str] = set()
        self._screen = screen
        self._prompt = Prompt(screen)
        self._queued: list[str] = []
        self._left: set[str] = set()
        self._changed = Bell()
        self._serving = anyio.CancelScope()

    def heard(self, event: ev.Event, state: RunState) -> None:
        """Take each of the run's events, with the state that it led to."""
        match event:
            # Not at `question_asked`, since --allow may be about to answer that.
            case ev.CallWaiting(attended=False):
                self._add(event.question_ids)
            case ev.RunResumed():
                parked = state.parked.keys()
                self._add(id_ for id_, asked in state.questions.items() if asked.task_id in parked)
            case ev.RunStopping() | ev.RunEnded():
                self._serving.cancel()
            case _ if self._queued:
                self._changed.ring()

    async def emptied(self, run: TeamRun) -> None:
        """Return once each open question has been answered, or left for later."""
        self._add(question.id for question in run.questions)
        while self._queued:
            await self._changed.wait()

    async def serve(self, run: TeamRun) -> None:
        """Ask what is queued, until the run stops."""
        with self._serving:
            while True:
                while not self._queued:
                    await self._changed.wait()
                await self._ask(self._queued[0], run)
                del self._queued[0]
                self._changed.ring()

    def _add(self, question_ids: Iterable[str]) -> None:
        known = {*self._queued, *self._left}
        self._queued += [id_ for id_ in question_ids if id_ not in known]
        self._changed.ring()

    async def _ask(self, question_id: str, run: TeamRun) -> None:
        async def end_when_closed(prompt: anyio.CancelScope) -> None:
            while _open_in(run, question_id):
                await self._changed.wait()
            prompt.cancel()

        while question := _open_in(run, question_id):
            async with plain_task_group() as group:
                group.start_soon(end_when_closed, prompt := anyio.CancelScope())
                with prompt:
                    answer = await self._prompt.ask(question)
                group.cancel_scope.cancel()
            if prompt.cancelled_caught:
                # A "y" that was meant for this question must not land on the next.
                await anyio.sleep(_SECONDS_BETWEEN_PROMPTS)
            elif answer is None:
                return self._left.add(question_id)
            else:
                self.answered.add(question_id)
                try:
                    return await run.answer(question_id, answer)
                except InboxError as error:
                    self.answered.discard(question_id)
                    self._screen.say(f"your answer was not taken: {error}", "yellow")
        return None


def _open_in(run: TeamRun, question_id: str) -> Question | None:
    return next((each for each in run.questions if each.id == question_id), None)
