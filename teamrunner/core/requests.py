"""For each stage, the request that makes its call, and the event that the call's outcome means."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

from pydantic import BaseModel

from teamrunner.core import events as ev
from teamrunner.core import prompts
from teamrunner.core.assurance import grade_of, is_below
from teamrunner.core.commits import commit_message
from teamrunner.core.errors import PlanError, listed
from teamrunner.core.limits import MAX_REPLY_CHARS, TRIES
from teamrunner.core.outputs import is_hollow, read_output
from teamrunner.core.plans import (
    OUTPUT_ID,
    hand_down_changes_tests,
    infer_replacements,
    link_replacements,
    read_plan,
)
from teamrunner.core.replies import UnusableReply, check_size, without_reasoning
from teamrunner.core.roster import MemberInfo, TeamRole
from teamrunner.core.stages import CallRequest, GoalContext, Orders, Purpose, call_id
from teamrunner.core.state import ENGINE_MEMBER, RunState
from teamrunner.core.tasks import (
    Assurance,
    CheckResult,
    Likeness,
    PlannedTask,
    TaskStatus,
    TeamTask,
    Verdict,
    attempt_id,
    feedback_of,
)
from teamrunner.core.text import clean, cut, quote
from teamrunner.core.verdicts import read_verdict, with_evidence
from teamrunner.core.window import Window

# The event that begins a call, and the request for it.
Start = tuple[ev.Event, CallRequest]

_ONE_FUNCTION = re.compile(
    r"(?i)\s*(write|implement|complete|create) (an?|one|this|the) (\w+ )?function\b"
)
_MAX_TASKS_COMPARED = 100
_HOLLOW = CheckResult(
    "the result",
    False,
    "the result holds nothing from the results that it stands for\n"
    "The user sees none of them, so give the answer itself, in their words.",
)
_DRAW_AGAIN = "The result was approved, but did not fit other work that landed before it."
_OVERTAKEN = "This result was begun before the user's guidance came. Follow that guidance."


def plan(state: RunState, lead: MemberInfo) -> Start:
    workers, verification = state.workers.members.values(), state.started.verification
    failed = state.exhausted() if state.planned else []
    posted = [task for task in state.board.work.values() if not task.replaced_by]
    room = max((state.plan_rules.max_tasks or 0) - len(state.board.work) + len(failed), 0)
    if lead.small and _is_one_piece(state):
        room = min(room, 1)
    flags = ["combines"] if room + len(posted) > 1 else []
    has_checks = bool(verification.checks or verification.final_checks)
    may_add_checks = prompts.checks_are_of_use(workers)
    if (has_checks or may_add_checks) and state.has_files and not _is_replan(state):
        flags.append("changes_tests")
    follows_up = state.planned and bool(state.unplanned)
    notes = prompts.results_so_far(state.board.parts(), state.written_output) if follows_up else []
    notes += prompts.why_plan_again(
        failed, state.failed_checks, state.returned_plans, follows_up=follows_up
    )
    best: Assurance = "reviewed" if state.reviewers.members else "unverified"
    best = "agreed" if verification.quorum else best
    if may_add_checks and not has_checks and is_below(best, state.config.require):
        notes.append(prompts.CHECKS_REQUIRED)
    window, attempt = Window(lead), len(state.plan_failures) + 1
    failure = state.plan_failures[-1] if state.plan_failures else None
    updates = _updates(state, lead, None, Purpose.PLAN, state.plan_replies)
    titles = verification.branch is not None and not lead.small
    prompt = prompts.plan(
        window, state.started.goal, workers, posted, room, flags, failure, notes, updates, titles
    )
    schema = prompts.plan_schema(
        workers, room, flags, [task.id for task in failed], state.board.work, titles
    )
    request = CallRequest(
        Purpose.PLAN, lead, None, attempt, prompt, schema, state.plan_replies, cuts=window.cuts
    )
    return ev.LeadAsked("plan", attempt, member_id=lead.id), request


def plan_without_a_lead(state: RunState) -> ev.Event:
    """Make a task of each follow-up, behind all others, and try failed tasks again beside it."""
    board, failed = state.board, state.exhausted()
    ids = (id_ for n in count(1) if (id_ := f"follow-up-{n}") not in board.tasks)
    tasks = [
        PlannedTask(
            next(ids),
            old.description,
            assignee=old.assignee,
            replaces=(old.id,),
            changes_tests=old.changes_tests,
            title=old.title,
        )
        for old in failed
    ]
    unfinished = (task for task in board.work.values() if task.status is not TaskStatus.DONE)
    needs = tuple(task.id for task in (*board.parts(), *unfinished) if not task.replaced_by)
    for message in state.unplanned:
        tasks.append(PlannedTask(next(ids), message, depends_on=needs))
        needs += (tasks[-1].id,)
    link_replacements(tasks, board.work, failed)
    asks_first = state.started.verification.approves_plans
    return (ev.PlanProposed if asks_first else ev.Planned)(tuple(tasks))


def approval(state: RunState) -> Start:
    attempt = len(state.returned_plans) + 1
    request = CallRequest(
        Purpose.APPROVE, ENGINE_MEMBER, None, attempt, "", repeat=state.plan_replies
    )
    return ev.ApprovalAsked(state.proposal or ()), request


def final_checks(state: RunState) -> Start:
    repeat = len(state.board.work)
    request = CallRequest(Purpose.FINAL_CHECKS, ENGINE_MEMBER, None, 1, "", repeat=repeat)
    return ev.FinalChecksStarted(), request


def output_task(state: RunState, lead: MemberInfo) -> ev.TaskPosted:
    earlier = len(state.board.output_tasks)
    task = PlannedTask(
        f"{OUTPUT_ID}-{earlier + 1}" if earlier else OUTPUT_ID,
        prompts.output_task(typed=state.started.output_schema is not None),
        depends_on=tuple(part.id for part in state.board.parts()),
        assignee=lead.id,
        combines=True,
    )
    return ev.TaskPosted(task, task_id=task.id, member_id=ev.ENGINE)


def _work(state: RunState, member: MemberInfo, task: TeamTask) -> Start:
    started, window = state.started, Window(member)
    redo, needed, schema = task.id in state.board.redos, _needed_by(state, task), None
    attempt = task.attempts if redo or task.id in state.board.drawing else task.attempts + 1
    candidate = 0
    # The lead's prose could never be agreed on.
    comparable = member.role is TeamRole.WORKER or started.output_schema is not None
    if started.verification.quorum and comparable and not redo:
        candidate = state.board.drawing.get(task.id, 1)
    updates = _updates(state, member, task, Purpose.WORK, int(redo), attempt, candidate)
    if member.role is TeamRole.LEAD:
        schema = started.output_schema
        prompt = prompts.output(
            window,
            started.goal,
            task,
            needed,
            schema,
            redo=redo,
            updates=updates,
            candidate=candidate,
        )
    else:
        checks = started.verification.checks + ((task.check,) if task.check else ())
        judged = bool(checks or started.verification.final_checks) and state.has_files
        judged &= not task.changes_tests
        prompt = prompts.work(
            window,
            started.goal,
            task,
            needed,
            checks,
            final_checks=started.verification.final_checks,
            protected=started.verification.protected,
            old_tests_judge=judged,
            whole=_is_whole_goal(state, task),
            tools=member.tools,
            replaced=_replaced_by(state, task),
            redo=redo,
            updates=updates,
            candidate=candidate,
        )
    request = CallRequest(
        Purpose.WORK,
        member,
        task,
        attempt,
        prompt,
        schema,
        int(redo),
        cuts=window.cuts,
        candidate=candidate,
    )
    if task.lead_wrote_check and not (task.baseline or task.history):
        # An interrupted call may have changed files, and then it is too late.
        request.needs_baseline = request.id not in state.interrupted_calls
    return ev.TaskStarted(attempt, candidate, task_id=task.id, member_id=member.id), request


def _blind_tests(state: RunState, member: MemberInfo, task: TeamTask) -> Start:
    attempt, window, purpose = task.history[-1], Window(member), Purpose.BLIND_TESTS
    repeat, needed = len(attempt.blind_tests), _needed_by(state, task)
    updates = _updates(state, member, task, purpose, repeat, task.attempts)
    prompt = prompts.blind_tests(window, state.started.goal, task, needed, updates)
    schema = prompts.blind_tests_schema(attempt)
    request = CallRequest(
        purpose, member, task, task.attempts, prompt, schema, repeat, cuts=window.cuts
    )
    return ev.BlindTestsAsked(task_id=task.id, member_id=member.id), request


def _check(state: RunState, engine: MemberInfo, task: TeamTask) -> Start:
    repeat, candidate = int(task.id in state.board.redos), _candidate_of(task)
    if candidate:
        repeat = len((attempt := task.history[-1]).blind_tests) + (attempt.agreed is not None)
    request = CallRequest(
        Purpose.CHECK, engine, task, task.attempts, "", repeat=repeat, candidate=candidate
    )
    if state.started.verification.examples or candidate:
        request.goal_context = _goal_context(state, task)
    return ev.ChecksStarted(task_id=task.id), request


def _candidate_of(task: TeamTask) -> int:
    """Return the candidate whose work the task has. A redo is nobody's."""
    return attempt.candidate if (attempt := task.history[-1]).redo is None else 0


def _others(state: RunState, task: TeamTask) -> list[TeamTask]:
    work = islice(state.board.work.values(), _MAX_TASKS_COMPARED)
    return [each for each in work if each is not task and not each.replaced_by]


def _goal_context(state: RunState, task: TeamTask) -> GoalContext:
    others = _others(state, task)
    return GoalContext(
        state.started.goal,
        bool(state.follow_ups or state.guidance or state.answers_for(task.id)),
        not others,
        tuple(each.description[:1_000] for each in others if each.status is not TaskStatus.DONE),
        tuple(each.result or "" for each in _needed_by(state, task)[:_MAX_TASKS_COMPARED]),
    )


def _review(state: RunState, member: MemberInfo, task: TeamTask) -> Start:
    attempt, window = task.history[-1], Window(member)
    worker = state.workers.members.get(attempt.member_id)
    recorded = prompts.evidence(task, has_tools=bool(worker and worker.tools))
    if _is_typed_output(state, task):
        recorded.append("The result is known to fit the schema, so judge only what it says.")
    failure = failures[-1].reason if (failures := state.review_failures.get(task.id)) else None
    repeat = 2 * state.reviews_repeated.get(task.id, 0) + (attempt.redo is not None)
    candidate = _candidate_of(task)
    updates = _updates(state, member, task, Purpose.REVIEW, repeat, task.attempts, candidate)
    prompt = prompts.review(
        window,
        state.started.goal,
        task,
        _needed_by(state, task),
        failure,
        recorded,
        updates,
        quotes=member.quotes,
        whole=_is_whole_goal(state, task),
    )
    request = CallRequest(
        Purpose.REVIEW,
        member,
        task,
        task.attempts,
        prompt,
        prompts.VERDICT_SCHEMA,
        repeat,
        cuts=window.cuts,
        candidate=candidate,
    )
    if member.quotes:
        said = [*updates.follow_ups, *(each.text for each in updates.guidance)]
        said += [f"{each.question.text} {each.answer}" for each in updates.answers]
        own = "\n".join([task.description, task.acceptance or "", *said])
        others = [] if task.combines else _others(state, task)
        described = tuple(each.description[:1_000] for each in others)
        request.orders = Orders(own, state.started.goal, described)
        asked = own if others else f"{own}\n{state.started.goal}"
        request.output_schema = prompts.quoted_verdict_schema(asked)
    return ev.ReviewStarted(task_id=task.id, member_id=member.id), request


def _land(state: RunState, engine: MemberInfo, task: TeamTask) -> Start:
    message, redo = commit_message(task, state.started.run_id), task.id in state.board.redos
    request = CallRequest(Purpose.LAND, engine, task, task.attempts, message, repeat=int(redo))
    return ev.LandingStarted(task_id=task.id), request


FOR_TASK: dict[Purpose, Callable[[RunState, MemberInfo, TeamTask], Start]] = {
    Purpose.WORK: _work,
    Purpose.BLIND_TESTS: _blind_tests,
    Purpose.CHECK: _check,
    Purpose.REVIEW: _review,
    Purpose.LAND: _land,
}


def _updates(
    state: RunState,
    member: MemberInfo,
    task: TeamTask | None,
    purpose: Purpose,
    repeat: int,
    attempt: int = 1,
    candidate: int = 0,
) -> prompts.Updates:
    if not (state.guidance or state.answered or state.follow_ups):
        return prompts.NO_UPDATES
    task_id = task.id if task else None
    # A call that starts again is not shown its own words, so that it takes the same way again.
    own = call_id(purpose, task_id and attempt_id(task_id, attempt), repeat, candidate)
    given = state.guidance_for(task_id, 0, state.guidance_in_prompt(own, member.id))
    return prompts.Updates(
        state.follow_ups,
        [each for each in state.answers_for(task_id) if each.call != own],
        [each for each in given if each.call != own],
    )


def _is_whole_goal(state: RunState, task: TeamTask) -> bool:
    """Say whether the lead's plan is this one task. A caller's one task is meant as it is."""
    started, board = state.started, state.board
    is_alone = len(board.work) - board.replaced == 1 and task.id in board.work
    return is_alone and not (started.plan or started.tasks)


def _is_one_piece(state: RunState) -> bool:
    """Say whether the goal is one function, with no file in which steps could build it up.

    Whatever it is told, a small model often splits that into steps, whose results are fragments.
    """
    apart = (
        state.has_files
        or state.follow_ups
        or prompts.workers_differ(state.workers.members.values())
    )
    return not apart and bool(_ONE_FUNCTION.match(state.started.goal))


def _is_replan(state: RunState) -> bool:
    """Say whether the plan that is due answers a failure, and no word of the user's."""
    return state.planned and not state.unplanned


def _needed_by(state: RunState, task: TeamTask) -> list[TeamTask]:
    return [state.board.tasks[id_] for id_ in task.depends_on] if task.depends_on else []


def _replaced_by(state: RunState, task: TeamTask) -> list[TeamTask]:
    ids = sorted(state.board.replaces.get(task.id, ()), key=state.board.positions.__getitem__)
    return [state.board.tasks[id_] for id_ in ids]


def _is_typed_output(state: RunState, task: TeamTask) -> bool:
    return task.id in state.board.output_tasks and state.started.output_schema is not None


# How a call ends


@dataclass(frozen=True, slots=True)
class ReplyRules:
    """What reading a lead's replies needs that no event can hold. No part does any I/O.

    `may_run` says whether a worker's permissions let it run a command without asking, and
    `obstacle` why a command cannot start, if the driver has found that it cannot.
    """

    output_type: type[BaseModel] | None = None
    may_run: Callable[[str, str], bool] = lambda worker_id, command: False
    obstacle: Callable[[str], str | None] = lambda command: None


def answered(
    request: CallRequest,
    reply: object,
    state: RunState,
    rules: ReplyRules,
    seen: Sequence[str] = (),
) -> ev.Event:
    """Read a member's reply as a plan, a result or a verdict. One that is none is a failure.

    `seen` is what a reviewer's own tools returned.
    """
    if not isinstance(reply, str):
        return failed(request, f"the executor must return text, not {type(reply).__name__}")
    member_id, task = request.member.id, request.task
    try:
        check_size(reply, MAX_REPLY_CHARS)
        if not reply or reply.isspace():
            raise UnusableReply("the reply was empty")
        reply = clean(reply)
        if task is None:
            tasks = _plan(reply, state, rules)
            asks_first = state.started.verification.approves_plans and tasks
            return (ev.PlanProposed if asks_first else ev.Planned)(tasks, member_id=member_id)
        if request.purpose is Purpose.WORK:
            if request.member.role is TeamRole.LEAD:
                model = rules.output_type
                reply = read_output(reply, model)[0] if model else _prose(reply)
            else:
                _prose(reply)
            return ev.TaskSubmitted(reply, task_id=task.id, member_id=member_id)
        if request.purpose is Purpose.BLIND_TESTS:
            tests = cut(_prose(reply), prompts.LAST_REPLY_CHARS)
            return ev.BlindTestsWritten(tests, task_id=task.id, member_id=member_id)
        verdict = read_verdict(reply, task.result or "")
        # At the last try, even an ill-founded rejection is of more use than the run's end.
        is_last = len(state.review_failures.get(task.id, ())) >= TRIES - 1
        if request.orders and (verdict.approved or not is_last):
            verdict = with_evidence(verdict, reply, request.orders, [*_shown(task), *seen])
    except (UnusableReply, PlanError) as error:
        return failed(request, str(error), reply)
    judged = ev.TaskApproved if verdict.approved else ev.TaskRejected
    return judged(verdict.feedback, task_id=task.id, member_id=member_id)


def _shown(task: TeamTask) -> list[str]:
    """Return the texts of a review's prompt that count as evidence."""
    attempt = task.history[-1]
    uses = (use for each in task.history for use in each.tool_calls)
    texts = [task.result, attempt.redo_reply, attempt.diff, *(c.output for c in attempt.checks)]
    if attempt.diff == "":
        texts.append(prompts.NO_CHANGE)
    if not attempt.tool_calls:
        texts.append(prompts.NO_TOOL_CALL)
    return list(filter(None, [*texts, *(t for use in uses for t in (use.arguments, use.output))]))


def failed(
    request: CallRequest,
    reason: str,
    reply: str | None = None,
    *,
    notes: str = "",
    refused: bool = False,
    blocked: bool = False,
) -> ev.Event:
    """A member raised, timed out or gave a `reply` of no use. Only a worker can be `blocked`."""
    member_id = request.member.id
    shown = None if reply is None else clean(cut(reply, prompts.LAST_REPLY_CHARS))
    if request.task_id is None:
        return ev.LeadFailed(reason, shown, member_id=member_id)
    if request.purpose is Purpose.REVIEW:
        return ev.ReviewFailed(reason, task_id=request.task_id, member_id=member_id)
    if request.purpose is Purpose.BLIND_TESTS:
        return ev.BlindTestsWritten("", reason, task_id=request.task_id, member_id=member_id)
    # JSON that does not fit is quicker to fix than to write anew.
    if request.output_schema and shown and not shown.isspace():
        notes = shown
    blocked &= request.member.role is TeamRole.WORKER
    return ev.TaskFailed(
        reason, notes, refused, blocked, task_id=request.task_id, member_id=member_id
    )


def interrupted(request: CallRequest, *, out_of_budget: bool = False) -> ev.CallCut:
    """A call ended early or never began, because the run is stopping or the budget refused it."""
    return ev.CallCut(out_of_budget, task_id=request.task_id, member_id=request.member.id)


def compares(request: CallRequest) -> bool:
    """Say whether a check is of a candidate that has not been chosen yet."""
    return bool(request.candidate and request.task and request.task.history[-1].agreed is None)


def checked(
    request: CallRequest,
    checks: tuple[CheckResult, ...],
    diff: str | None = None,
    likeness: Likeness | None = None,
) -> ev.Event:
    """The checks ran, up to the first that failed."""
    if request.task_id is None:
        return ev.FinalChecksEnded(checks)
    passed = all(check.passed for check in checks)
    if compares(request):
        likeness = likeness if passed else None
        return ev.CandidateChecked(
            request.candidate, checks, diff, likeness, task_id=request.task_id
        )
    if passed:
        return ev.ChecksPassed(checks, diff, task_id=request.task_id)
    return ev.TaskRejected(feedback_of(checks), checks, diff, task_id=request.task_id)


def not_landed(request: CallRequest, reason: str, state: RunState) -> ev.Event:
    """Approved work conflicts, or fails a check once it is merged. An attempt has one free redo."""
    task, verification = request.task, state.started.verification
    assert task
    # A redo is one worker's, so it loses the grade that the candidates gave.
    needs_agreement = state.config.require == "agreed" and not verification.final_checks
    if needs_agreement and grade_of(task, verification) == "agreed":
        return ev.TaskRejected(_DRAW_AGAIN, task_id=task.id)
    kind = ev.TaskRejected if request.repeat else ev.TaskBounced
    return kind(reason, task_id=task.id)


def plan_judged(verdict: Verdict, state: RunState) -> ev.Event:
    if verdict.approved:
        return ev.Planned(state.proposal or ())
    return ev.PlanReturned(verdict.feedback)


def with_latest_guidance(verdict: ev.TaskApproved | ev.TaskRejected, state: RunState) -> ev.Event:
    """Void a review that would be the last word on a task, but has not read what the user said."""
    task = state.board.tasks[verdict.task_id]
    is_last = isinstance(verdict, ev.TaskApproved) or task.attempts >= state.config.max_rounds
    if verdict.member_id and is_last and state.missed_guidance(task.id):
        return ev.ReviewOutdated(task_id=task.id, member_id=verdict.member_id)
    return verdict


def unreviewed(state: RunState, task: TeamTask) -> list[ev.Event]:
    """With no reviewer, accept a result, unless it is hollow or was overtaken by guidance."""
    attempt = task.history[-1]
    # A result may be short because the work went into files.
    if task.combines and not (attempt.diff or _is_typed_output(state, task)):
        results = [each.result or "" for each in _needed_by(state, task)]
        if is_hollow(task.result or "", results, " ".join([state.started.goal, *state.follow_ups])):
            checks = (*attempt.checks, _HOLLOW)
            return [
                ev.TaskRejected(
                    _HOLLOW.output, checks, attempt.diff, task_id=task.id, attempt_id=attempt.id
                )
            ]
    approved = ev.TaskApproved("", task_id=task.id, attempt_id=attempt.id)
    if not (state.guidance and (missed := state.missed_guidance(task.id))):
        return [approved]
    # A word to all is no reason to pay for every call in flight, and its side effects, again.
    if any(each.for_task == task.id for each in missed) and task.attempts < state.config.max_rounds:
        return [ev.TaskRejected(_OVERTAKEN, task_id=task.id, attempt_id=attempt.id)]
    message = (
        f"the guidance {listed(each.text for each in missed)} came too late for the work on "
        f"{quote(task.id)}, and there is no reviewer to hold the result to it"
    )
    return [ev.Notice(message, task_id=task.id), approved]


def checks_in(reply: object, state: RunState) -> set[str]:
    """Return the commands in a lead's plan, for a driver to try before the plan is read."""
    try:
        tasks = _tasks(reply, state)[0] if isinstance(reply, str) else ()
    except PlanError:
        return set()
    return {task.check for task in tasks if task.check}


def _tasks(reply: str, state: RunState) -> tuple[tuple[PlannedTask, ...], list[TeamTask]]:
    """Return a plan's tasks, and the failed tasks that they may replace."""
    rules = state.plan_rules
    exhausted = state.exhausted() if state.planned else []
    room = (rules.max_tasks or 0) + len(exhausted)
    return read_plan(reply, replace(rules, max_tasks=room)), exhausted


def _plan(reply: str, state: RunState, rules: ReplyRules) -> tuple[PlannedTask, ...]:
    tasks, exhausted = _tasks(reply, state)
    workers = state.workers.members
    for task in tasks:
        for worker_id in (task.assignee,) if task.assignee else workers:
            if task.check and not rules.may_run(worker_id, task.check):
                raise PlanError(
                    f"task {quote(task.id)}: {quote(worker_id)} is not allowed to run the check "
                    f'{quote(task.check)}; leave "check" out, or give a command that is allowed'
                )
        if task.check and (obstacle := rules.obstacle(task.check)):
            raise PlanError(f'task {quote(task.id)}: {obstacle}. Or leave "check" out')
    if state.unplanned and not (tasks or state.has_open_work):
        raise PlanError(
            "with no new task, nobody would act on the follow-up; give at least one, "
            "if only to answer it"
        )
    # A follow-up may be about something else, so there only the lead's word replaces a task.
    if tasks and exhausted and _is_replan(state):
        infer_replacements(tasks, exhausted)
    if exhausted or any(task.replaces for task in tasks) or state.board.replaced:
        link_replacements(tasks, state.board.work, exhausted)
    if _is_replan(state):
        hand_down_changes_tests(tasks, state.board.tasks)
    return tasks


def _prose(reply: str) -> str:
    if not (text := without_reasoning(reply)):
        raise UnusableReply("the reply held nothing but reasoning")
    return text
