"""What there is to show of a run, folded from its events."""

from copy import deepcopy
from dataclasses import dataclass

from teamrunner.core import events as ev
from teamrunner.core.state import RunState
from teamrunner.core.usage import NO_USAGE, Usage

_KEPT_CHARS = 500


@dataclass(slots=True)
class Doing:
    """A call in flight: whose it is, and the end of its text or else its latest tool call."""

    member_id: str
    text: str = ""
    tool: str = ""


class Progress:
    """The run's state, and what each call in flight is doing. The lead's is under `None`."""

    def __init__(self, started: ev.RunStarted) -> None:
        self.state = RunState(started, deepcopy(started.tasks))
        self.doing: dict[str | None, Doing] = {}

    @property
    def usage(self) -> Usage:
        return sum(self.state.usage.values(), NO_USAGE)

    def apply(self, event: ev.Event) -> None:
        self.state.apply(event)
        doing = self.doing.get(event.task_id)
        match event:
            case ev.LeadAsked() | ev.TaskStarted() | ev.ReviewStarted():
                self.doing[event.task_id] = Doing(event.member_id)
            case ev.TextDelta() if doing:
                doing.text = ("" if event.restart else doing.text + event.text)[-_KEPT_CHARS:]
            case ev.ToolCalled() if doing:
                doing.text, doing.tool = "", f"{event.tool} {event.arguments}"
            case (
                ev.LeadFailed()
                | ev.Planned()
                | ev.OutputWritten()
                | ev.TaskSubmitted()
                | ev.TaskFailed()
                | ev.ReviewFailed()
                | ev.TaskApproved()
                | ev.TaskRejected()
                | ev.CallCut()
            ):
                self.doing.pop(event.task_id, None)
