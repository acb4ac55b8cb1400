"""Reading a recording of format 1. Nothing else knows that format, and no file is rewritten.

Format 1 named a call by its purpose, task, attempt and repeat, which give its id. The lead's output
could be a call of no task, which nobody judged; it becomes work on the output's task.
"""

from collections import defaultdict
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from teamrunner.core.plans import OUTPUT_ID
from teamrunner.core.stages import Purpose, call_id
from teamrunner.core.tasks import attempt_id


# Each model has only the fields that are read here. The others are the same in format 2.
class _Scope(BaseModel, extra="allow"):
    runs: list["_Run"] = []


class _Job(_Scope):
    purpose: Literal[
        "plan", "approve", "work", "check", "review", "land", "output", "final checks", "tidy"
    ]
    task: str | None = None
    attempt: int
    repeat: int = 0
    ending: str = "ended"


class _Run(BaseModel, extra="allow"):
    run_id: str
    jobs: list[_Job] = []


class _Output(NamedTuple):
    """A finished call for the output. Its `repeat` counted all the lead's replies, plans too."""

    run: _Run
    repeat: int
    task_number: int
    attempt: int


def migrate(data: dict[str, Any]) -> dict[str, Any]:
    """Return a recording's JSON in format 2. Raises `ValidationError` if it is damaged."""
    return _scope(_Scope.model_validate(data), defaultdict(list))


def _scope(scope: _Scope, outputs: defaultdict[str, list[_Output]]) -> dict[str, Any]:
    runs = []
    for run in scope.runs:
        calls = [
            # The outputs are kept by run id, since a resumed run counts on from where it was.
            _scope(job, outputs) | _identity(job, run, outputs[run.run_id]) | {"ending": job.ending}
            for job in run.jobs
            if job.purpose != "tidy"
        ]
        runs.append({**(run.model_extra or {}), "run_id": run.run_id, "calls": calls})
    return {**(scope.model_extra or {}), "runs": runs}


def _identity(job: _Job, run: _Run, outputs: list[_Output]) -> dict[str, Any]:
    if job.purpose not in ("plan", "approve", "output"):
        attempt = attempt_id(job.task, job.attempt) if job.task else None
        return {"id": call_id(Purpose(job.purpose), attempt, job.repeat)}
    # Any later ones are of an earlier run that had the same id.
    outputs[:] = [each for each in outputs if each.repeat < job.repeat]
    if job.purpose != "output":
        return {"id": call_id(Purpose(job.purpose), None, job.repeat - len(outputs))}

    last = outputs[-1] if outputs else None
    # The lead's tries began again at 1 in a resumed run, where a task's attempts do not.
    if last and last.repeat == job.repeat - 1 and (job.attempt > 1 or last.run is not run):
        output = _Output(run, job.repeat, last.task_number, last.attempt + 1)
    else:
        output = _Output(run, job.repeat, last.task_number + 1 if last else 1, job.attempt)
    if job.ending != "cut":
        outputs.append(output)
    task_id = OUTPUT_ID if output.task_number == 1 else f"{OUTPUT_ID}-{output.task_number}"
    return {"id": call_id(Purpose.WORK, attempt_id(task_id, output.attempt), 0), "unjudged": True}
