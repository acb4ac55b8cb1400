"""Each kind of call: the event that begins it, and the command that has it made."""

from teamrunner.core import events as ev
from teamrunner.core import evidence, prompts, schemas
from teamrunner.core.commands import CallRequest, Purpose
from teamrunner.core.plans import OUTPUT_ID
from teamrunner.core.roster import MemberInfo, TeamRole
from teamrunner.core.state import RunState
from teamrunner.core.tasks import PlannedTask, TeamTask
from teamrunner.core.window import Window

Begun = tuple[ev.Event, CallRequest]

# The engine's own jobs are no model calls, so like a session's they count only what is in them.
_ENGINE = MemberInfo(ev.ENGINE, TeamRole.REVIEWER, usd_per_token=(0, 0))


def work(state: RunState, seat: MemberInfo, task_id: str) -> Begun:
    task, started, window = state.board.tasks[task_id], state.started, Window(seat)
    redo, needed, schema = task_id in state.board.redos, _needed_by(state, task), None
    if seat.role is TeamRole.LEAD:
        schema = started.output_schema
        prompt = prompts.output(window, started.goal, task, needed, schema, redo=redo)
    else:
        checks = started.verification.checks + ((task.check,) if task.check else ())
        judged = bool(checks or started.verification.final_checks) and state.pipeline.has_files
        judged &= not task.changes_tests
        prompt = prompts.work(
            window, started.goal, task, needed, checks, old_tests_judge=judged, redo=redo
        )
    attempt = task.attempts if redo else task.attempts + 1
    ask = CallRequest(Purpose.WORK, seat, task, attempt, prompt, schema, int(redo), (), window.cuts)
    return ev.TaskStarted(attempt, task_id=task_id, member_id=seat.id), _with_steps(state, ask)


def output_task(state: RunState, lead: MemberInfo) -> ev.TaskPosted:
    earlier = len(state.board.outputs)
    task = PlannedTask(
        f"{OUTPUT_ID}-{earlier + 1}" if earlier else OUTPUT_ID,
        prompts.output_task(typed=state.started.output_schema is not None),
        depends_on=tuple(part.id for part in state.board.parts()),
        assignee=lead.id,
        combines=True,
    )
    return ev.TaskPosted(task, task_id=task.id, member_id=ev.ENGINE)


def check(state: RunState, task_id: str) -> Begun:
    return ev.ChecksStarted(task_id=task_id), _engine_job(state, Purpose.CHECK, task_id)


def review(state: RunState, seat: MemberInfo, task_id: str) -> Begun:
    pipeline, task = state.pipeline, state.board.tasks[task_id]
    attempt = task.history[-1]
    failures = pipeline.review_failures.get(task_id)
    worker = pipeline.workers.seats.get(attempt.member_id)
    recorded = evidence.for_review(task, has_tools=bool(worker and worker.tools))
    if task_id in state.board.outputs and state.started.output_schema is not None:
        recorded.append("The result is known to fit the schema, so judge only what it says.")
    prompt = prompts.review(
        window := Window(seat),
        state.started.goal,
        task,
        _needed_by(state, task),
        failures[-1].reason if failures else None,
        recorded,
    )
    repeat = 2 * pipeline.reviews_failed.get(task_id, 0) + (attempt.redo is not None)
    ask = CallRequest(Purpose.REVIEW, seat, task, task.attempts, prompt, schemas.VERDICT, repeat)
    ask.cuts = window.cuts
    return ev.ReviewStarted(task_id=task_id, member_id=seat.id), _with_steps(state, ask)


def land(state: RunState, task_id: str) -> Begun:
    message = evidence.commit_message(state.board.tasks[task_id], state.started.run_id)
    return ev.LandingStarted(task_id=task_id), _engine_job(state, Purpose.LAND, task_id, message)


def plan(state: RunState, lead: MemberInfo) -> Begun:
    course, workers = state.course, state.pipeline.workers.seats.values()
    failed = state.pipeline.exhausted() if course.planned else []
    posted = [task for task in state.board.work.values() if not task.replaced_by]
    room = max(state.config.max_tasks - len(posted) + len(failed), 0)
    flags = ["combines"] if room + len(posted) > 1 else []
    verification = state.started.verification
    checked = verification.checks or verification.final_checks or schemas.checks_are_of_use(workers)
    if checked and state.pipeline.has_files and not course.planned:
        flags.append("changes_tests")
    notes = prompts.why_plan_again(failed, course.failed_checks, course.returned)
    goal, window, attempt = state.started.goal, Window(lead), len(course.failures) + 1
    prompt = prompts.plan(window, goal, workers, posted, room, flags, course.failure, notes)
    schema = schemas.plan(workers, room, flags, [task.id for task in failed])
    ask = CallRequest(
        Purpose.PLAN, lead, None, attempt, prompt, schema, course.replies, (), window.cuts
    )
    return ev.LeadAsked("plan", attempt, member_id=lead.id), _with_steps(state, ask)


def approval(state: RunState) -> Begun:
    attempt = len(state.course.returned) + 1
    ask = CallRequest(Purpose.APPROVE, _ENGINE, None, attempt, "", repeat=state.course.replies)
    return ev.ApprovalAsked(state.course.proposal or ()), ask


def final_checks(state: RunState) -> Begun:
    ask = CallRequest(Purpose.FINAL_CHECKS, _ENGINE, None, 1, "", repeat=len(state.board.work))
    return ev.FinalChecksStarted(), ask


def tidy() -> CallRequest:
    return CallRequest(Purpose.TIDY, _ENGINE, None, 1, "")


def _engine_job(state: RunState, purpose: Purpose, task_id: str, text: str = "") -> CallRequest:
    task = state.board.tasks[task_id]
    return CallRequest(
        purpose, _ENGINE, task, task.attempts, text, repeat=int(task_id in state.board.redos)
    )


def _needed_by(state: RunState, task: TeamTask) -> list[TeamTask]:
    return [state.board.tasks[id_] for id_ in task.depends_on] if task.depends_on else []


def _with_steps(state: RunState, ask: CallRequest) -> CallRequest:
    if state.steps and (saved := state.steps.get(ask.task.id if ask.task else None)):
        ask.steps = tuple(event.step for event in saved if event.member_id == ask.member.id)
    return ask
