"""What there is to show of a run, folded from its events."""

from copy import deepcopy
from dataclasses import dataclass

from teamrunner.cli.wording import readable
from teamrunner.core import events as ev
from teamrunner.core.state import RunState
from teamrunner.core.tasks import TaskStatus, TeamTask
from teamrunner.core.usage import NO_USAGE, Usage

_KEPT_CHARS = 500
_WORDS = {
    TaskStatus.IN_PROGRESS: "working",
    TaskStatus.REJECTED: "rejected",
    TaskStatus.TODO: "to do",
    TaskStatus.DONE: "done",
}


@dataclass(slots=True)
class Doing:
    """A call in flight: whose it is, since when, and the end of its text or its latest tool call.

    For the engine's own calls, `tool` names the checks.
    """

    member_id: str
    since: float
    text: str = ""
    tool: str = ""


class Progress:
    """The run's state, and what each call in flight is doing. The lead's is under `None`."""

    def __init__(self, started: ev.RunStarted) -> None:
        self.state = RunState(started, deepcopy(started.tasks))
        self.doing: dict[str | None, Doing] = {}
        self.updated_at = started.time
        # False once nothing more will happen, so that the clock stands still.
        self.live = True

    @property
    def usage(self) -> Usage:
        return sum(self.state.usage.values(), NO_USAGE)

    def apply(self, event: ev.Event) -> None:
        self.state.apply(event)
        self.updated_at = event.time
        doing = self.doing.get(event.task_id)
        match event:
            case ev.LeadAsked() | ev.TaskStarted() | ev.ReviewStarted():
                self.doing[event.task_id] = Doing(event.member_id, event.time)
            case ev.ChecksStarted() | ev.LandingStarted() | ev.FinalChecksStarted():
                checks = ", ".join(self._checks(event))
                self.doing[event.task_id] = Doing(ev.ENGINE, event.time, tool=checks)
            case ev.TextDelta() if doing:
                doing.text = ("" if event.restart else doing.text + event.text)[-_KEPT_CHARS:]
            case ev.ToolCalled() if doing:
                doing.text, doing.tool = "", f"{event.tool} {readable(event.arguments)}"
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
                | ev.PlanProposed()
                | ev.ChecksPassed()
                | ev.TaskLanded()
                | ev.TaskBounced()
                | ev.FinalChecksEnded()
            ):
                self.doing.pop(event.task_id, None)

    def _checks(self, event: ev.Event) -> list[str]:
        verification = self.state.started.verification
        if event.task_id is None:
            return list(verification.final_checks)
        if isinstance(event, ev.LandingStarted):
            return []
        return [*verification.checks, *filter(None, [self.state.board.tasks[event.task_id].check])]


def standing(task: TeamTask, state: RunState) -> str:
    """Say where a task is, more finely than its status does."""
    pipeline = state.pipeline
    if task.replaced_by:
        return "replaced"
    if task.status is not TaskStatus.IN_REVIEW:
        return "redo" if task.id in pipeline.board.redos else _WORDS[task.status]
    if task.id in pipeline.checking or task.id in pipeline.unchecked:
        return "checking"
    if pipeline.active.get(task.id) == ev.ENGINE:
        return "landing"
    return "approved" if task.id in pipeline.unlanded else "in review"
