"""What the page says of a run: how it stands and why, and where its time and money went.

The facts are JSON values for the page's script. Tasks and members are named by their positions.
"""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from itertools import pairwise
from typing import Any

from teamrunner.cli.journal import RunRef
from teamrunner.cli.output import counted, dollars, duration, readable, verbatim
from teamrunner.cli.questions import commands_for, lines_of, rows_of
from teamrunner.cli.report.patches import between
from teamrunner.cli.settings import design_usage
from teamrunner.cli.summary import failed_check, reserved, skipped_checks, spending
from teamrunner.cli.view import said
from teamrunner.cli.watch import (
    can_resume_here,
    doubled_limits,
    follow_up_line,
    resume_line,
    settings_of,
)
from teamrunner.core import events as ev
from teamrunner.core.assurance import MEANINGS
from teamrunner.core.budget import Budget
from teamrunner.core.errors import listed
from teamrunner.core.inbox import Message, apply_unread
from teamrunner.core.state import RunState
from teamrunner.core.tasks import TaskStatus, TeamTask
from teamrunner.core.text import quote
from teamrunner.core.timeline import Span, Timeline, ToolSpan
from teamrunner.core.usage import Usage

Facts = dict[str, Any]

# The lines of a check's output that say what failed, as test runners and compilers write them.
_TELLING = re.compile(
    r"^(?:[E>] |FAIL|not ok|.{0,200}?(?:Error\b|error[:\[]|[Aa]ssert|panic)).*", re.M
)
_TELLING_LINES = 8
_ROLES = ("lead", "worker", "reviewer", "engine")
_ACTIVITIES = (
    "plan",
    "approval",
    "work",
    "wasted",
    "tests",
    "check",
    "record",
    "review",
    "land",
    "output",
    "final",
)


def facts_of(
    run: RunRef,
    events: Sequence[ev.Event],
    unread: Sequence[Message] = (),
    now: float | None = None,
    after: int = 0,
) -> Facts:
    """Sum up a run's events. `now` is given if it is running: calls in flight last until then."""
    assert isinstance(events[0], ev.RunStarted)
    timeline = Timeline(events[0])
    for event in events:
        timeline.apply(event)
    state, seconds = timeline.state, timeline.state.running_seconds
    if now is not None and not state.ended:
        seconds += 0 if state.is_idle else max(now - timeline.updated_at, 0)
        for span in timeline.spans:
            span.end = seconds if span.outcome == "open" else span.end
    else:
        timeline.close()
    if not state.is_over:
        apply_unread(state, unread)

    reports = [event for event in events if isinstance(event, ev.UsageReported)]
    usages = [event.usage for event in reports]
    members = _members(events, timeline.spans, reports)
    label, headline = _headline(timeline)
    # The page cannot raise a budget.
    may_go_on = not (timeline.live or label == "Waiting" or any(doubled_limits(state)))
    return {
        "id": state.started.run_id,
        "team": state.started.team,
        "goal": state.started.goal,
        "began": state.started.time,
        "seconds": seconds,
        "label": label,
        "headline": headline,
        "seq": events[-1].seq,
        "causes": [
            {
                "title": title,
                "text": text,
                "telling": "\n".join(list(dict.fromkeys(_TELLING.findall(text)))[:_TELLING_LINES]),
                "task": state.board.positions.get(task_id),
            }
            for title, text, task_id in (() if label == "Done" else _causes(timeline))
        ],
        "questions": list(_questions(run, state)),
        "next": [] if timeline.live else [line.split(": ", 1) for line in _next_steps(run, state)],
        "can": {
            "tell": state.can_resume and not state.is_cancelled,
            "cancel": not (state.is_over or state.is_cancelled),
            "resume": may_go_on and can_resume_here(state),
            "followUp": may_go_on and bool(settings_of(state)),
        },
        "warnings": list(dict.fromkeys(e.message for e in events if isinstance(e, ev.Notice))),
        "inbox": list(_inbox([*events, *unread])),
        "output": state.output(),
        "maxRounds": state.config.max_rounds,
        "budgetUsd": state.budget and state.budget.max_cost_usd,
        "settings": _settings(state),
        "measure": _measure(usages),
        "spend": _spend(usages),
        "unpriced": list(dict.fromkeys(e.member_id for e in reports if e.usage.cost_usd is None)),
        "activities": _activities(timeline, seconds, reports),
        "pauses": list(_pauses(events)),
        "members": members,
        "tasks": list(_tasks(timeline)),
        "spans": list(_spans(timeline, members, after)),
    }


# How the run stands, and why


def _headline(timeline: Timeline) -> tuple[str, str]:
    """Return the run's outcome as a label and as a sentence."""
    state = timeline.state
    if state.is_cancelled and not state.is_over:
        return "Not done", "The run was cancelled. It can be resumed."
    if (state.ended.stop_reason == "waiting") if state.ended else timeline.live and state.is_idle:
        if questions := state.open_questions():
            return "Waiting", f"The run waits for {counted(len(questions), 'answer')}."
        if not timeline.live:
            return "Answered", "The run has its answers, and waits to be resumed."
    if timeline.live:
        calls = counted(sum(span.outcome == "open" for span in timeline.spans), "call")
        return "Running", f"The run is still going, with {calls} in flight."
    if state.ended and state.ended.interrupted:
        return "Interrupted", "The run's process was stopped. It can be resumed."
    if state.ended is None:
        return "Interrupted", "The run's process ended before the run did. It can be resumed."
    if state.ended.stop_reason == "done":
        return "Done", _success(state)
    resumable = " It can be resumed." if state.can_resume else ""
    return "Not done", _failure(state, state.ended.stop_reason) + resumable


def _success(state: RunState) -> str:
    done = state.done_tasks()
    few = {1: "The task is done", 2: "Both tasks are done"}
    text = few.get(len(done), f"All {len(done):,} tasks are done")
    text += ", and the final checks passed." if state.final_checks else "."
    text += f" The result is {state.assurance}: {MEANINGS[state.assurance]}."
    if retried := sum(task.attempts > 1 for task in done):
        text += f" {counted(retried, 'task')} took more than one attempt."
    if state.board.replaced:
        text += f" The lead replaced {counted(state.board.replaced, 'failed task')}."
    return text


def _failure(state: RunState, stop_reason: ev.StopReason) -> str:
    match stop_reason:
        case "max_rounds":
            failed = [task.id for task in filter(state.is_exhausted, state.tasks())]
            few = 0 < len(failed) <= 2
            who = " and ".join(map(quote, failed)) if few else counted(len(failed), "task")
            blocked = len(_blocked(state))
            behind = f", which blocked {counted(blocked, 'other task')}" if blocked else ""
            return f"{who} did not pass in {counted(state.config.max_rounds, 'attempt')}{behind}."
        case "blocked":
            return f"Work on {counted(len(state.board.blocked), 'task')} is blocked."
        case "low_assurance":
            return f"The result is {state.assurance}, and has to be {state.config.require}."
        case "checks_failed":
            names = listed(check.name for check in state.failed_checks)
            return f"Every task is done, but the final check {names} failed."
        case "budget":
            limits = _limits(state.budget)
            return f"The budget{f' ({limits})' if limits else ''} had no room for the next call."
        case "timeout":
            return "The run used up the time that its budget allows."
        case "cancelled":
            return "The run was cancelled."
        case "plan_refused":
            return "The plan was refused."
    return "An error stopped the run."


def _causes(timeline: Timeline) -> Iterator[tuple[str, str, str]]:
    """Yield what went wrong: a title, the error or feedback itself, and the task's id, if any."""
    state, ended = timeline.state, timeline.state.ended
    if ended and ended.error and ended.stop_reason not in ("checks_failed", "blocked"):
        refused = ended.stop_reason in ("plan_refused", "low_assurance")
        yield "The reason given" if refused else "The error", ended.error, ""
    for check in state.failed_checks:
        yield f"The final check {quote(check.name)} failed", check.output, ""
    for task in filter(state.is_exhausted, state.tasks()):
        spans, when = timeline.by_task[task.id], f"on attempt {task.attempts}"
        if task.blocked:
            yield f"was blocked {when}", task.error or "", task.id
        elif task.error or not spans:
            yield f"failed {when}", task.error or task.feedback or "", task.id
        elif failed := failed_check(task):
            yield f"failed the check {quote(failed.name)} {when}", failed.output, task.id
        else:
            last = spans[-1]
            how = "could not land" if last.kind == "land" else f"was rejected by {last.member_id}"
            yield f"{how} {when}", last.text, task.id
    for task in state.board.tasks.values():
        if task.status is TaskStatus.IN_REVIEW and task.error:
            yield "got no verdict", task.error, task.id


def _questions(run: RunRef, state: RunState) -> Iterator[Facts]:
    for question in () if state.is_cancelled else state.open_questions():
        yield {
            "id": question.id,
            "kind": question.kind,
            "title": rows_of(question, None)[0][0],
            "text": "\n".join(map(verbatim, lines_of(question))),
            "commands": [line.split(": ", 1) for line in commands_for(question, run)],
        }


def _next_steps(run: RunRef, state: RunState) -> Iterator[str]:
    """Yield what there is to do now, each with its command after a colon if it has one."""
    verification, settings = state.started.verification, settings_of(state)
    if can_resume_here(state) or (state.can_resume and not settings):
        yield resume_line(run, state)
    if any(task.commit for task in state.done_tasks()):
        yield f"to see the changes: {run.command('diff')}"
        if verification.branch:
            place = ["-C", settings.repository] if settings and settings.repository else []
            yield f"to merge them: {shlex.join(['git', *place, 'merge', verification.branch])}"
    for task in state.exhausted()[:1] if verification.isolated else ():
        yield f"to see the work that did not land: {run.command('diff', task.id)}"
    if state.is_over and not (state.can_resume or (state.finished and not settings)):
        yield follow_up_line(run, state)


def _inbox(events: Sequence[ev.Event]) -> Iterator[list[str]]:
    """Yield each question that a person got, and all that the run was told, as title and text."""
    waits = (event for event in events if isinstance(event, ev.CallWaiting))
    waited_for = {id_ for event in waits for id_ in event.question_ids}
    for event in events:
        if isinstance(event, ev.QuestionAsked) and event.question.id in waited_for:
            title, body = rows_of(event.question, None)
            yield [f"question {event.question.id}", "\n".join([*title, *body])]
        elif isinstance(event, ev.GuidanceGiven | ev.FollowedUp) or (
            isinstance(event, ev.QuestionAnswered) and event.question_id in waited_for
        ):
            yield list(said(event))


def _settings(state: RunState) -> list[list[str]]:
    config, verification = state.config, state.started.verification
    design = design_usage(state.started.metadata)
    settings = {
        "Stop reason": state.ended and state.ended.stop_reason,
        "Schedule": f"{config.schedule}, with {counted(config.max_rounds, 'attempt')} for a task",
        "Replans": config.max_replans and f"{state.replans} of {config.max_replans}",
        "Required grade": config.require,
        "Skipped checks": "\n".join(skipped_checks(state)),
        "Budget": _limits(state.budget),
        "Checks": "\n".join(verification.checks),
        "Final checks": "\n".join(verification.final_checks),
        "Branch": verification.branch,
        "Team design, not in the totals": design.calls and spending(design),
        "Reserved but never counted, not in the totals": reserved(state.forfeited),
    }
    return [[name, str(value)] for name, value in settings.items() if value]


def _limits(budget: Budget | None) -> str:
    budget = budget or Budget()
    limits = (
        budget.max_cost_usd and dollars(budget.max_cost_usd),
        budget.max_total_tokens and counted(budget.max_total_tokens, "token"),
        budget.max_calls and counted(budget.max_calls, "call"),
        budget.max_seconds and f"{duration(budget.max_seconds)} of running time",
    )
    return ", ".join(limit for limit in limits if isinstance(limit, str))


# Where the time and money went


def _spend(usages: Sequence[Usage]) -> Facts:
    """Add up usage. Unlike in a sum of `Usage`, one unknown price does not hide the others."""
    return _not_empty(
        usd=round(sum(usage.cost_usd or 0 for usage in usages), 9),
        tokens=sum(usage.total_tokens for usage in usages),
        output=sum(usage.output_tokens for usage in usages),
        cached=sum(usage.cached_tokens for usage in usages),
        calls=sum(usage.calls for usage in usages),
        unpriced=any(usage.cost_usd is None for usage in usages),
    )


def _spend_in(spans: Iterable[Span]) -> Facts:
    return _spend([usage for span in spans for usage in span.usages])


def _measure(usages: Sequence[Usage]) -> str:
    """Name what to compare calls by."""
    if any(usage.cost_usd for usage in usages):
        return "usd"
    return "tokens" if any(usage.total_tokens for usage in usages) else "calls"


def _activities(
    timeline: Timeline, seconds: float, reports: Sequence[ev.UsageReported]
) -> list[Facts]:
    """Split the running time and the cost, so that each adds up to the run's.

    Calls that overlap share those seconds equally. "other" has what belongs to no call.
    """
    clock = _shared_clock(timeline.spans)
    activities: list[Facts] = []
    for name in _ACTIVITIES:
        if spans := [s for s in timeline.spans if name == ("wasted" if s.wasted else _kind(s))]:
            share = sum(clock[span.end] - clock[span.start] for span in spans)
            activities.append({"name": name, "seconds": share, "spend": _spend_in(spans)})
    idle = max(seconds - sum(each["seconds"] for each in activities), 0)
    stray = [e.usage for e in reports if e.call not in timeline.by_call]
    return [*activities, {"name": "other", "seconds": idle, "spend": _spend(stray)}]


def _kind(span: Span) -> str:
    """A call that passed with no check run has only recorded the change."""
    checks = getattr(span.ended, "checks", ())
    ran_none = span.outcome == "ok" and all(check.skipped for check in checks)
    return "record" if span.kind in ("check", "final") and ran_none else span.kind


def _shared_clock(spans: Sequence[Span]) -> dict[float, float]:
    """Return, for each start and end, the reading of a clock that n calls slow down n times."""
    changes = Counter(span.start for span in spans)
    changes.subtract(span.end for span in spans)
    moments = sorted(changes)
    clock, in_flight = dict.fromkeys(moments, 0.0), 0
    for before, after in pairwise(moments):
        in_flight += changes[before]
        clock[after] = clock[before] + ((after - before) / in_flight if in_flight else 0)
    return clock


def _pauses(events: Sequence[ev.Event]) -> Iterator[Facts]:
    """Yield each resume: `at` what running time the run had stopped, why, and for how long."""
    # When the run would have begun, had it never stopped.
    origin, reason = events[0].time, "interrupted"
    for event in events:
        if isinstance(event, ev.RunEnded):
            reason = event.stop_reason
        elif isinstance(event, ev.RunResumed):
            at = event.running_seconds
            yield {"at": at, "seconds": max(event.time - at - origin, 0), "reason": reason}
            origin, reason = event.time - at, "interrupted"


# Members, tasks and calls


def _members(
    events: Sequence[ev.Event], spans: Sequence[Span], reports: Sequence[ev.UsageReported]
) -> list[Facts]:
    roles = {
        member.id: member.role.value
        for event in events
        if isinstance(event, ev.RunStarted | ev.RunResumed)
        for member in event.members
    }
    usages: defaultdict[str, list[Usage]] = defaultdict(list)
    for event in reports:
        usages[event.member_id].append(event.usage)
    members: list[Facts] = [
        {"id": id_, "role": roles.get(id_, "engine"), "spend": _spend(usages[id_])}
        for id_ in dict.fromkeys([*roles, *(span.member_id for span in spans), *usages])
    ]
    return sorted(members, key=lambda member: _ROLES.index(member["role"]))


def _tasks(timeline: Timeline) -> Iterator[Facts]:
    state = timeline.state
    positions, blocked, depths = state.board.positions, _blocked(state), _depths(state.board.tasks)
    for task in state.board.tasks.values():
        spans = timeline.by_task[task.id]
        status = "blocked" if task.id in blocked else timeline.status(task)
        if not state.ended and any(span.outcome == "cut" and not span.ended for span in spans):
            status = "interrupted"
        # A task may come to a run with its work already done.
        worked_on = any(span.kind in ("work", "output") for span in spans)
        yield {
            "id": task.id,
            "description": task.description,
            "status": status,
            "attempts": task.attempts,
            "comparison": task.history[-1].comparison if task.history else "",
            "depth": depths[task.id],
            "needs": [positions[id_] for id_ in task.depends_on],
            "replacedBy": [positions[id_] for id_ in task.replaced_by],
            "spend": _spend_in(spans),
        } | _not_empty(
            member=task.assigned_to,
            blockedBy=[positions[id_] for id_ in blocked.get(task.id, ())],
            assurance=task.status is TaskStatus.DONE and task.assurance,
            baseline=task.baseline and ("passed" if task.baseline.passed else "failed"),
            acceptance=task.acceptance,
            check=task.check,
            branch=task.branch,
            commit=task.commit,
            earlier=None if worked_on else task.result,
        )


def _blocked(state: RunState) -> dict[str, list[str]]:
    """Give each task the first few that it waits for, directly or not, and that will never pass."""
    exhausted, tasks = {task.id for task in state.exhausted()}, state.board.tasks
    needs = {id_: task.depends_on for id_, task in tasks.items()} if exhausted else {}
    found: dict[str, list[str]] = {}
    for id_ in TopologicalSorter(needs).static_order():
        causes = (c for n in needs[id_] for c in ([n] if n in exhausted else found.get(n, ())))
        if blockers := list(dict.fromkeys(causes))[:5]:
            found[id_] = blockers
    return found


def _depths(tasks: Mapping[str, TeamTask]) -> dict[str, int]:
    """Return each task's column in the graph: after what it needs, and after what it replaces."""
    before = {id_: list(task.depends_on) for id_, task in tasks.items()}
    for task in tasks.values():
        for replacement in task.replaced_by:
            before[replacement].append(task.id)
    depths: dict[str, int] = {}
    for id_ in TopologicalSorter(before).static_order():
        depths[id_] = max((depths[other] + 1 for other in before[id_]), default=0)
    return depths


def _spans(timeline: Timeline, members: Sequence[Facts], after: int) -> Iterator[Facts]:
    lanes = {member["id"]: lane for lane, member in enumerate(members)}
    # By task, the patch of its last attempt and the one before. Candidates all start alike.
    diffs: dict[str | None, tuple[str | None, str, str]] = {}
    for span, row in zip(timeline.spans, _rows(timeline.spans), strict=True):
        began, candidate = span.began, getattr(span.began, "candidate", 0)
        facts = {
            "id": began.call,
            "kind": _kind(span),
            "member": lanes[span.member_id],
            "row": row,
            "task": timeline.state.board.positions.get(began.task_id or ""),
            "attempt": span.attempt,
            "start": round(span.start, 6),
            "end": round(span.end, 6),
            "outcome": span.outcome,
            "spend": _spend(span.usages),
        } | _not_empty(redo=span.redo, candidate=candidate, wasted=span.wasted)
        diff, earlier = getattr(span.ended, "diff", None), ""
        if diff is not None and not candidate:
            attempt_id, last, before = diffs.get(began.task_id, (None, "", ""))
            earlier = before if attempt_id == began.attempt_id else last
            diffs[began.task_id] = began.attempt_id, diff, earlier
        if not (span.ended and span.ended.seq <= after):
            facts["details"] = _details(span, diff, earlier)
        yield facts


def _details(span: Span, diff: str | None, earlier: str) -> Facts:
    details = _not_empty(
        text=span.text,
        reply=getattr(span.ended, "reply", None),
        checks=[asdict(check) for check in getattr(span.ended, "checks", ())],
        tools=[_tool(tool) for tool in span.tools],
    )
    # An empty diff is kept, since it says that no file was changed.
    if diff is not None:
        details |= (
            {"diff": between(earlier, diff), "wholeDiff": diff} if earlier else {"diff": diff}
        )
    if span.kind == "plan" and isinstance(span.ended, ev.Planned | ev.PlanProposed):
        details["text"] = "\n".join(f"{task.id}: {task.description}" for task in span.ended.tasks)
    return details


def _rows(spans: Sequence[Span]) -> Iterator[int]:
    """Give each span the first row of its member's lane that is free when it starts."""
    busy: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    free: defaultdict[str, list[int]] = defaultdict(list)
    for span in spans:
        taken, vacant = busy[span.member_id], free[span.member_id]
        while taken and taken[0][0] <= span.start:
            heappush(vacant, heappop(taken)[1])
        row = heappop(vacant) if vacant else len(taken)
        heappush(taken, (span.end, row))
        yield row


def _tool(tool: ToolSpan) -> Facts:
    called, returned = tool.called, tool.returned
    facts: Facts = {"name": called.tool, "arguments": readable(called.arguments)}
    if returned:
        seconds = round(max(returned.time - called.time, 0), 6)
        facts |= {"output": returned.output, "failed": returned.is_error, "seconds": seconds}
    return facts


def _not_empty(**values: object) -> Facts:
    """Leave out what is empty, which at thousands of tasks is much of the file."""
    return {name: value for name, value in values.items() if value}
