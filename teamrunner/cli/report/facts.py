"""What the page's script is given, as JSON values. Tasks and members go by their positions."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from graphlib import TopologicalSorter
from typing import Any

from teamrunner.cli.ending import design_usage
from teamrunner.cli.progress import standing
from teamrunner.cli.report import shares
from teamrunner.cli.report.findings import blocked, finding, limits
from teamrunner.cli.report.spans import History, Span, Spend, ToolSpan
from teamrunner.cli.summary import reserved, spending
from teamrunner.cli.wording import counted, readable
from teamrunner.core.state import RunState
from teamrunner.core.tasks import TeamTask
from teamrunner.core.usage import Usage

Facts = dict[str, Any]

_ROLES = ("lead", "worker", "reviewer", "engine")


def facts_of(history: History) -> Facts:
    state, found = history.state, finding(history)
    places, members = state.board.positions, _members(history)
    lanes = {member["id"]: place for place, member in enumerate(members)}
    return {
        "id": state.started.run_id,
        "team": state.started.team,
        "goal": state.started.goal,
        "began": state.started.time,
        "seconds": history.seconds,
        "label": found.label,
        "headline": found.headline,
        "causes": [
            {"title": each.title, "text": each.text, "task": places.get(each.task_id or "")}
            for each in found.causes
        ],
        "warnings": list(dict.fromkeys(history.warnings)),
        "output": state.output(),
        "maxRounds": state.config.max_rounds,
        "budgetUsd": state.budget and state.budget.max_cost_usd,
        "settings": list(_settings(state)),
        "measure": shares.measure(history),
        "spend": _spend(shares.spend_of(event.usage for event in history.usages)),
        "activities": [
            {"name": name, "seconds": share.seconds, "spend": _spend(share.spend)}
            for name, share in shares.by_activity(history).items()
        ],
        "pauses": [asdict(pause) for pause in history.pauses],
        "members": members,
        "tasks": list(_tasks(history)),
        "spans": [
            _span(span, lanes[span.member_id], row, places)
            for span, row in zip(history.spans, shares.rows(history.spans), strict=True)
        ],
    }


def _members(history: History) -> list[Facts]:
    usages: defaultdict[str, list[Usage]] = defaultdict(list)
    for event in history.usages:
        usages[event.member_id].append(event.usage)
    members = []
    for id_ in dict.fromkeys([*history.seats, *(s.member_id for s in history.spans), *usages]):
        seat = history.seats.get(id_)
        role, spend = seat.role.value if seat else "engine", _spend(shares.spend_of(usages[id_]))
        members.append({"id": id_, "role": role, "spend": spend})
    return sorted(members, key=lambda member: _ROLES.index(str(member["role"])))


def _tasks(history: History) -> Iterator[Facts]:
    state = history.state
    places, waiting, depths = state.board.positions, blocked(state), _depths(state.board.tasks)
    usages: defaultdict[str | None, list[Usage]] = defaultdict(list)
    for span in history.spans:
        usages[span.task_id] += span.usages
    worked = {span.task_id for span in history.spans if span.kind in ("work", "output")}
    for task in state.board.tasks.values():
        status = "blocked" if task.id in waiting else standing(task, state)
        if history.status == "interrupted" and task.id in state.pipeline.active:
            status = "interrupted"
        yield {
            "id": task.id,
            "description": task.description,
            "status": status,
            "attempts": task.attempts,
            "depth": depths[task.id],
            "needs": [places[id_] for id_ in task.depends_on],
            "heirs": [places[id_] for id_ in task.replaced_by],
            "spend": _spend(shares.spend_of(usages[task.id])),
        } | _given(
            member=task.assigned_to,
            acceptance=task.acceptance,
            check=task.check,
            branch=task.branch,
            commit=task.commit,
            # A task may come to a run with its work already done.
            earlier=None if task.id in worked else task.result,
        )


def _depths(tasks: Mapping[str, TeamTask]) -> dict[str, int]:
    """Return each task's column in the graph: after what it needs, and after what it replaces."""
    before = {id_: list(task.depends_on) for id_, task in tasks.items()}
    for task in tasks.values():
        for heir in task.replaced_by:
            before[heir].append(task.id)
    depths: dict[str, int] = {}
    for id_ in TopologicalSorter(before).static_order():
        depths[id_] = max((depths[other] + 1 for other in before[id_]), default=0)
    return depths


def _span(span: Span, lane: int, row: int, places: Mapping[str, int]) -> Facts:
    facts: Facts = {
        "kind": span.kind,
        "member": lane,
        "row": row,
        "task": places.get(span.task_id or ""),
        "attempt": span.attempt,
        "start": round(span.start, 6),
        "end": round(span.end, 6),
        "outcome": span.outcome,
        "spend": _spend(shares.spend_of(span.usages)),
    }
    if span.diff is not None:
        facts["diff"] = span.diff
    if span.plan is not None:
        facts["text"] = "\n".join(f"{task.id}: {task.description}" for task in span.plan)
    return facts | _given(
        redo=span.redo,
        wasted=span.wasted,
        text=span.text,
        reply=span.reply,
        checks=[asdict(check) for check in span.checks],
        tools=[_tool(tool) for tool in span.tools],
    )


def _tool(tool: ToolSpan) -> Facts:
    called, returned = tool.called, tool.returned
    facts: Facts = {"name": called.tool, "arguments": readable(called.arguments)}
    if returned:
        seconds = round(max(returned.time - called.time, 0), 6)
        facts |= {"output": returned.output, "failed": returned.is_error, "seconds": seconds}
    return facts


def _spend(spend: Spend) -> Facts:
    return _given(
        usd=round(spend.usd, 9),
        tokens=spend.input_tokens + spend.output_tokens,
        output=spend.output_tokens,
        cached=spend.cached_tokens,
        calls=spend.calls,
        unpriced=spend.unpriced,
    )


def _settings(state: RunState) -> Iterator[list[str]]:
    config, verification = state.config, state.started.verification
    design = design_usage(state.started.metadata)
    settings = {
        "Stop reason": state.ended and state.ended.stop_reason,
        "Schedule": f"{config.schedule}, with {counted(config.max_rounds, 'attempt')} for a task",
        "Replans": config.max_replans and f"{state.course.replans} of {config.max_replans}",
        "Budget": ", ".join(limits(state.budget)),
        "Checks": "\n".join(verification.checks),
        "Final checks": "\n".join(verification.final_checks),
        "Branch": verification.branch,
        "Team design, not in the totals": design.calls and spending(design),
        "Reserved but never counted, not in the totals": reserved(state.forfeited),
    }
    return ([name, str(value)] for name, value in settings.items() if value)


def _given(**values: object) -> Facts:
    """Leave out what is empty, which at thousands of tasks is much of the file."""
    return {name: value for name, value in values.items() if value}
