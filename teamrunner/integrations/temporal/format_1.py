"""Runs that teamrunner 0.1.0 began: reading those that ended, and refusing the others safely.

A history replays only under the scheduler that wrote it, so a run under way needs a 0.1.0 worker.
"""

from pydantic import BaseModel
from temporalio import activity, workflow

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.events import RunStopping
from teamrunner.core.text import quote
from teamrunner.integrations.temporal.messages import (
    CallOutput,
    Refusal,
    RunOutput,
    lines_of,
    pages_of,
)
from teamrunner.store.migration import upgrade_events

WORKFLOW = "teamrunner.run"
REFUSAL = (
    "the run was started by teamrunner 0.1.0, and a worker has a later version; "
    "upgrade all workers and the client, and start the run again, which keeps its work"
)


class _Output(BaseModel):
    chapters: list[str]
    refusal: Refusal | None = None


def upgrade_output(text: str) -> RunOutput:
    """Read the result of a workflow that has ended, with its events in today's format."""
    output = _Output.model_validate_json(text)
    lines = [event.to_json() for event in upgrade_events(lines_of(output.chapters))]
    return RunOutput(pages=pages_of(lines), refusal=output.refusal)


def still_running(workflow_id: str) -> TeamConfigError:
    return TeamConfigError(
        f"the workflow {quote(workflow_id)} is under way from teamrunner 0.1.0, and only a worker "
        "of that version can continue it; with one running, let the run end or cancel it, and "
        "then start it again, which keeps its work"
    )


@workflow.defn(name=WORKFLOW, sandboxed=False)
class RefusedWorkflow:
    """Answers a 0.1.0 client, which would otherwise wait for ever."""

    @workflow.run
    async def run(self, _input: str, *chapters: str) -> str:
        # False if another worker has taken a step. An exception then fails only this step, which
        # Temporal retries, so the history stays as it is for a worker that can replay it.
        if not workflow.patched("refused"):
            raise still_running(workflow.info().workflow_id)
        return _Output(chapters=list(chapters), refusal=Refusal(message=REFUSAL)).model_dump_json()


@activity.defn(name="teamrunner.call")
async def refused_call(_input: str, *_chapters: str) -> str:
    """Stop the run. If no such activity were known, it would count as a call of unknown cost."""
    return CallOutput(events=[RunStopping("error", REFUSAL)]).model_dump_json()
