"""What a run gives back."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from teamrunner.core.errors import OutputError
from teamrunner.core.events import StopReason
from teamrunner.core.outputs import Model, read_output
from teamrunner.core.replies import UnusableReply
from teamrunner.core.state import RunState
from teamrunner.core.tasks import TaskStatus, TeamTask
from teamrunner.core.usage import NO_USAGE, Usage


class TeamRunResult(BaseModel):
    """How a run ended, with all its work. Each task is in exactly one list, in plan order.

    Attributes:
        success: Whether every task is done, and the lead wrote any output that was asked for.
        error: What went wrong, if `stop_reason` is `error`.
        output: What the lead wrote, or else the done results with a blank line between them.
        rounds: The highest attempt that any task reached.
    """

    model_config = ConfigDict(defer_build=True)

    run_id: str
    success: bool
    stop_reason: StopReason
    error: str | None
    output: str
    done_tasks: list[TeamTask]
    rejected_tasks: list[TeamTask]
    unfinished_tasks: list[TeamTask]
    replaced_tasks: list[TeamTask] = []
    rounds: int
    usage: Usage
    usage_by_member: dict[str, Usage]
    branch: str | None = None
    metadata: dict[str, Any]

    def parsed(self, model: type[Model]) -> Model:
        """Return the output as a `model`, or raise `OutputError` if it is not one."""
        try:
            return read_output(self.output, model)[1]
        except UnusableReply as error:
            hint = f"pass output_type={model.__name__} to the run"
            if not self.success:
                hint = f"the run ended with {self.error or self.stop_reason}"
            raise OutputError(f"the output is no {model.__name__} ({error}); {hint}") from None


def result_of(state: RunState) -> TeamRunResult:
    """Sum up a run that has ended."""
    assert state.ended is not None
    tasks = state.board.tasks.values()
    done = [task for task in tasks if task.status is TaskStatus.DONE]
    settled = (TaskStatus.DONE, TaskStatus.REJECTED)
    return TeamRunResult.model_construct(
        run_id=state.started.run_id,
        success=state.ended.stop_reason == "done",
        stop_reason=state.ended.stop_reason,
        error=state.ended.error,
        output=state.output or "\n\n".join(task.result or "" for task in done),
        done_tasks=done,
        rejected_tasks=[task for task in tasks if task.status is TaskStatus.REJECTED],
        unfinished_tasks=[task for task in tasks if task.status not in settled],
        rounds=max((task.attempts for task in tasks), default=0),
        usage=sum(state.usage.values(), NO_USAGE),
        usage_by_member=dict(state.usage),
        metadata=state.started.metadata,
    )
