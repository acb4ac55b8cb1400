"""A session's messages during a run: guidance, `ask_user`, `leave_note` and `report_blocked`.

The tools here act on the run and on nothing else. So they need no approval and no private copy,
are safe to run again, and are not among those by which a lead or the scheduler tells members apart.
"""

from functools import partial

from teamrunner.calls.call import ActiveCall, current_call
from teamrunner.calls.interception import INTERCEPTORS, through
from teamrunner.core import prompts
from teamrunner.core.errors import InboxError, TaskBlocked
from teamrunner.core.events import GuidanceGiven, GuidanceRead
from teamrunner.core.text import fence
from teamrunner.core.window import Window
from teamrunner.tools.schemas import closed_object
from teamrunner.tools.tool import Tool, ToolError

_SUBJECT_CHARS = 80
_TEXT = {"type": "string"}
BOARD = "These tasks of your team are unfinished too. Leave them to others."
WAY_OUT = (
    "If the task cannot be done honestly, as when its tests contradict it, call report_blocked: "
    "never fake a result or work around a check."
)


class Listener:
    """The guidance for one conversation. With no `call`, there is never any.

    Attributes:
        count: How far into the run's guidance the model has been shown.
        shown: The texts that it was shown, which a summary must not replace.
    """

    __slots__ = ("_call", "_looked", "_unread", "count", "shown")

    def __init__(self, call: ActiveCall | None) -> None:
        self._call = call
        self.count = self._looked = call.request.guidance_read if call else 0
        self.shown: list[str] = []
        self._unread: list[GuidanceGiven] = []

    async def has_news(self) -> bool:
        """Say whether new guidance must be read before an answer. A note to all need not be."""
        await self._look()
        return any(each.member_id is None or each.for_task for each in self._unread)

    async def read(self, cuts: dict[str, str]) -> str:
        """Return the new guidance as text, or "". What does not fit the model goes into `cuts`."""
        await self._look()
        if not (self._call and self._unread):
            return ""
        window = Window(self._call.request.member)
        text, self._unread = prompts.guidance(window, self._unread), []
        cuts.update(window.cuts)
        self.note_shown(self._looked, text)
        return text

    def note_shown(self, count: int, text: str) -> None:
        self.count = self._looked = max(count, self.count)
        self.shown.append(text)
        if self._call:
            self._call.report(GuidanceRead(self.count))

    async def _look(self) -> None:
        if (call := self._call) and call.messenger:
            start = self._looked
            look = partial(call.messenger.guidance, call, start)
            given, self._looked = await through(
                INTERCEPTORS.get(), lambda each, on: each.guidance(start, on), look
            )
            self._unread += given


def board_for(call: ActiveCall) -> str:
    """List the tasks that a worker could leave a note for, or return "" if there are none."""
    if steps := call.request.steps:
        # A conversation keeps the prompt and the tools that it began with.
        return str(steps[0].get("board", ""))
    tasks = call.messenger.other_tasks(call) if call.messenger else []
    lines = "\n".join(f"{task.id}: {_subject(task.description)}" for task in tasks)
    return lines and f"{BOARD}\n\n{fence('board', lines)}"


def _subject(description: str) -> str:
    line = " ".join(description[:_SUBJECT_CHARS].split())
    return f'"{line}..."' if len(description) > _SUBJECT_CHARS else f'"{line}"'


async def _leave_note(text: str, task_id: object = None) -> str:
    # Models send "" for an argument that they leave out, and a number for an id such as "2".
    to = None if task_id in (None, "") else str(task_id)
    try:
        await current_call().tell(text, to)
    except InboxError as error:
        raise ToolError(f"No note was left: {error}.") from None
    return "The note was left."


async def _ask_user(question: str) -> str:
    try:
        return await current_call().ask(question)
    except InboxError as error:
        raise ToolError(f"Not asked: {error}.") from None


async def _report_blocked(reason: object) -> str:
    if not (isinstance(reason, str) and reason.strip()):
        raise ToolError("Say in words why the task cannot be done.")
    raise TaskBlocked(reason.strip())


REPORT_BLOCKED = Tool(
    "report_blocked",
    "Give up the task for good, and tell the user what makes it impossible and what they must "
    "decide or supply. Not for work that is only hard, or for an error that you can fix.",
    closed_object({"reason": _TEXT}),
    _report_blocked,
)
ASK_USER = Tool(
    "ask_user",
    "Ask the user, and wait for the answer. Use it only for what you cannot find out or sensibly "
    "decide yourself. They see nothing but the question.",
    closed_object({"question": _TEXT}),
    _ask_user,
)
LEAVE_NOTE = Tool(
    "leave_note",
    "Leave a short note for another task on the board, or with no task_id for all. "
    "Use it only for a finding or a change that affects their work.",
    closed_object({"text": _TEXT}, {"task_id": _TEXT}),
    _leave_note,
)
