"""Each kind of call: the event that begins it, and the command that has it made."""

from typing import Any, Literal

from teamrunner.core import events as ev
from teamrunner.core import evidence, prompts, replans, schemas
from teamrunner.core.commands import Ask, Purpose
from teamrunner.core.roster import Seat, TeamRole
from teamrunner.core.state import RunState
from teamrunner.core.tasks import TeamTask

Begun = tuple[ev.Event, Ask]

# The engine's own jobs are no model calls, so like a session's they count only what is in them.
_ENGINE = Seat(ev.ENGINE, TeamRole.REVIEWER, usd_per_token=(0, 0))


def work(state: RunState, seat: Seat, task_id: str) -> Begun:
    task = state.board.tasks[task_id]
    redo = task_id in state.board.redos
    attempt = task.attempts if redo else task.attempts + 1
    checks = state.started.verification.checks
    prompt = prompts.work(state.started.goal, task, _needed_by(state, task), checks, redo=redo)
    ask = Ask(Purpose.WORK, seat, task, attempt, prompt, repeat=int(redo))
    return ev.TaskStarted(attempt, task_id=task_id, member_id=seat.id), _with_steps(state, ask)


def check(state: RunState, task_id: str) -> Begun:
    return ev.ChecksStarted(task_id=task_id), _engine_job(state, Purpose.CHECK, task_id)


def review(state: RunState, seat: Seat, task_id: str) -> Begun:
    pipeline, task = state.pipeline, state.board.tasks[task_id]
    attempt = task.history[-1]
    failures = pipeline.review_failures.get(task_id)
    worker = pipeline.workers.seats.get(attempt.member_id)
    prompt = prompts.review(
        state.started.goal,
        task,
        _needed_by(state, task),
        failures[-1].reason if failures else None,
        evidence.for_review(attempt, has_tools=bool(worker and worker.tools)),
    )
    repeat = 2 * pipeline.reviews_failed.get(task_id, 0) + (attempt.redo is not None)
    ask = Ask(Purpose.REVIEW, seat, task, task.attempts, prompt, schemas.VERDICT, repeat)
    return ev.ReviewStarted(task_id=task_id, member_id=seat.id), _with_steps(state, ask)


def land(state: RunState, task_id: str) -> Begun:
    message = evidence.commit_message(state.board.tasks[task_id], state.started.run_id)
    return ev.LandingStarted(task_id=task_id), _engine_job(state, Purpose.LAND, task_id, message)


def plan(state: RunState) -> Begun:
    course, workers = state.course, state.pipeline.workers.seats.values()
    failed = state.pipeline.exhausted() if course.planned else []
    posted = [task for task in state.board.tasks.values() if not task.replaced_by]
    room = max(state.config.max_tasks - len(posted) + len(failed), 0)
    notes = replans.notes(failed, course.failed_checks, course.returned)
    prompt = prompts.plan(state.started.goal, workers, posted, room, course.failure, notes)
    schema = schemas.plan(workers, room, [task.id for task in failed])
    return _ask_lead(state, Purpose.PLAN, prompt, schema)


def approval(state: RunState) -> Begun:
    attempt = len(state.course.returned) + 1
    ask = Ask(Purpose.APPROVE, _ENGINE, None, attempt, "", repeat=state.course.replies)
    return ev.ApprovalAsked(state.course.proposal or ()), ask


def output(state: RunState) -> Begun:
    schema = state.started.output_schema
    prompt = prompts.output(state.started.goal, state.done_tasks(), schema, state.course.failure)
    return _ask_lead(state, Purpose.OUTPUT, prompt, schema)


def final_checks(state: RunState) -> Begun:
    ask = Ask(Purpose.FINAL_CHECKS, _ENGINE, None, 1, "", repeat=len(state.board.tasks))
    return ev.FinalChecksStarted(), ask


def tidy() -> Ask:
    return Ask(Purpose.TIDY, _ENGINE, None, 1, "")


def _ask_lead(
    state: RunState,
    purpose: Literal[Purpose.PLAN, Purpose.OUTPUT],
    prompt: str,
    schema: dict[str, Any] | None,
) -> Begun:
    assert state.lead is not None
    attempt = len(state.course.failures) + 1
    ask = Ask(purpose, state.lead, None, attempt, prompt, schema, state.course.replies)
    return ev.LeadAsked(purpose.value, attempt, member_id=state.lead.id), _with_steps(state, ask)


def _engine_job(state: RunState, purpose: Purpose, task_id: str, text: str = "") -> Ask:
    task = state.board.tasks[task_id]
    return Ask(
        purpose, _ENGINE, task, task.attempts, text, repeat=int(task_id in state.board.redos)
    )


def _needed_by(state: RunState, task: TeamTask) -> list[TeamTask]:
    return [state.board.tasks[id_] for id_ in task.depends_on] if task.depends_on else []


def _with_steps(state: RunState, ask: Ask) -> Ask:
    if state.steps and (saved := state.steps.get(ask.task.id if ask.task else None)):
        ask.steps = tuple(event.step for event in saved if event.member_id == ask.seat.id)
    return ask
