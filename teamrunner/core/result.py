"""What a run gives back."""

import re
from typing import Any

from pydantic import BaseModel, ConfigDict

from teamrunner.core.errors import OutputError
from teamrunner.core.events import WEB_SEARCH, RunEnded, StopReason
from teamrunner.core.outputs import Model, read_output
from teamrunner.core.questions import Question
from teamrunner.core.replies import UnusableReply
from teamrunner.core.state import RunState
from teamrunner.core.tasks import Assurance, TaskStatus, TeamTask
from teamrunner.core.usage import NO_USAGE, Usage

_ADDRESS = re.compile(r"^https?://\S+", re.MULTILINE)


class TeamRunResult(BaseModel):
    """How a run ended, with all its work. Each task is in exactly one list, in plan order.

    Attributes:
        success: Whether every task is done, any output is written, the final checks pass and the
            grade is what the team requires.
        stop_reason: `done`, `waiting`, `max_rounds`, `blocked`, `checks_failed`, `low_assurance`,
            `plan_refused`, `budget`, `timeout`, `cancelled` or `error`.
        assurance: The evidence for what is done: `checked` if final checks passed, or else the
            weakest grade among the done tasks and any output of the lead's.
        questions: Those that are open. With `waiting`, answer any of them and resume the run.
        error: What went wrong, which final check failed, or why a task is blocked, the grade too
            low or the plan refused.
        output: What the lead wrote, or else the done results that no task has combined, with a
            blank line between them.
        done_tasks: The workers' tasks that are done. The lead's task to write the output is never
            here, but is in one of the next two lists if it is not done.
        unfinished_tasks: Those that are `todo` or in review.
        replaced_tasks: Failed tasks that a replan put others in place of.
        rounds: The highest attempt that any task reached.
        forfeited: What the budget had reserved for calls that ended uncounted. It may have been
            spent, and counts against the budget, but is not in `usage`.
        branch: With worktrees, the branch that holds the done work.
        changed_files: The files that landed work changed, sorted, relative to the workspace.
        sources: The addresses of the web pages that done tasks drew on, under `Agent(web=True)`.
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
    replaced_tasks: list[TeamTask]
    rounds: int
    usage: Usage
    usage_by_member: dict[str, Usage]
    branch: str | None
    metadata: dict[str, Any]
    changed_files: list[str] = []
    forfeited: Usage = NO_USAGE
    questions: list[Question] = []
    assurance: Assurance = "unverified"
    sources: list[str] = []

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
    """Sum up a run. One that never ended counts as cancelled."""
    ended = state.ended or RunEnded("cancelled", None)
    tasks, done = state.tasks(), state.done_tasks()
    rejected = [task for task in tasks if task.status is TaskStatus.REJECTED]
    settled = (TaskStatus.DONE, TaskStatus.REJECTED)
    return TeamRunResult.model_construct(
        run_id=state.started.run_id,
        success=ended.stop_reason == "done",
        stop_reason=ended.stop_reason,
        error=ended.error,
        output=state.output(),
        done_tasks=done,
        rejected_tasks=[task for task in rejected if not task.replaced_by],
        unfinished_tasks=[task for task in tasks if task.status not in settled],
        replaced_tasks=[task for task in rejected if task.replaced_by],
        rounds=max((task.attempts for task in tasks), default=0),
        usage=sum(state.usage.values(), NO_USAGE),
        usage_by_member=dict(state.usage),
        branch=state.started.verification.branch,
        metadata=state.started.metadata,
        changed_files=sorted(state.changed_files),
        forfeited=state.forfeited,
        questions=state.open_questions(),
        assurance=state.assurance,
        sources=_sources(done),
    )


def _sources(tasks: list[TeamTask]) -> list[str]:
    uses = (use for task in tasks for attempt in task.history for use in attempt.tool_calls)
    lines = (use.output or "" for use in uses if use.tool == WEB_SEARCH)
    return list(dict.fromkeys(url for text in lines for url in _ADDRESS.findall(text)))
