"""A formation as a roster and a plan for the engine, which does all the scheduling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from teamrunner.autoteam.built import GeneratedAgent
from teamrunner.autoteam.graph import Graph, among
from teamrunner.autoteam.plan import TeamFormation
from teamrunner.autoteam.seating import introduction
from teamrunner.core.errors import TeamConfigError, listed
from teamrunner.core.limits import MAX_DESCRIPTION_CHARS
from teamrunner.core.roster import TeamConfig, TeamRole
from teamrunner.core.task_board import TeamTaskBoard
from teamrunner.core.tasks import CheckResult
from teamrunner.core.team import AgentTeam
from teamrunner.core.text import cut
from teamrunner.runner.bindings import Binding
from teamrunner.runner.checking import Checker

_MAX_ROLE_CHARS = 1_000


@dataclass(frozen=True, slots=True)
class Member:
    id: str
    executor: Binding
    role: TeamRole
    description: str
    concurrency: int | None


class Lineup:
    """Who leads, who works after whom, and who reviews. Raises `TeamConfigError` if nobody can."""

    def __init__(self, formation: TeamFormation, members: Sequence[Member]) -> None:
        self.members = tuple(members)
        doers = [member for member in members if member.role is not TeamRole.REVIEWER]
        if not doers:
            raise TeamConfigError("the team has nobody to do the work; add one with .member(agent)")
        led = formation is TeamFormation.HIERARCHICAL and len(doers) > 1
        self.lead = _lead(doers) if led else None
        self.workers = [member for member in doers if member is not self.lead]
        self._needs = _planned_needs(self.workers)
        if formation is TeamFormation.SEQUENTIAL:
            self._needs = _in_sequence([worker.id for worker in self.workers], self._needs)

    def check_lead_for(self, **options: object) -> None:
        """Raise `TeamConfigError` for an option that is set and that only a lead can serve."""
        if not self.lead and (name := next(filter(options.get, options), None)):
            raise TeamConfigError(
                f"{name} needs a lead; use the hierarchical formation, with two members or more"
            )

    def team(self, name: str, config: TeamConfig) -> AgentTeam:
        self.check_lead_for(synthesize=config.synthesize, max_replans=config.max_replans)
        if self.lead:
            config = replace(config, synthesize=True)
        else:
            config = replace(config, max_tasks=max(config.max_tasks, len(self.workers)))
        team = AgentTeam(name, config)
        total = sum(worker.concurrency or 1 for worker in self.workers)
        for member in self.members:
            reviews = member.role is TeamRole.REVIEWER
            role = TeamRole.LEAD if member is self.lead else TeamRole.WORKER
            team.add_member(
                member.id,
                TeamRole.REVIEWER if reviews else role,
                concurrency=member.concurrency or (total if reviews else 1),
                description=introduction(member.description, self._needs.get(member.id, ())),
            )
        return team

    def tasks(self, task: str) -> list[dict[str, Any]] | None:
        """Return one task for each worker, under the worker's id, unless a lead is to plan."""
        if self.lead:
            return None
        return [
            {
                "id": worker.id,
                "description": _part(task, worker) if len(self.workers) > 1 else task,
                "assignee": worker.id,
                "depends_on": self._needs.get(worker.id, []),
            }
            for worker in self.workers
        ]


class LastResultChecker(Checker):
    """Gives final checks a sequence's output. The engine's own holds the earlier drafts too."""

    def __init__(self, checker: Checker, board: TeamTaskBoard, last: str) -> None:
        super().__init__(checker.checks, checker.final_checks)
        self._board = board
        self._last = last

    async def for_output(
        self, output: str, workspace: Path | None, seconds: float | None
    ) -> tuple[CheckResult, ...]:
        result = self._board.get(self._last).result
        return await super().for_output(result or "", workspace, seconds)


def _part(task: str, worker: Member) -> str:
    """A reviewer must not hold a researcher to the whole task."""
    # A journal knows a run by its tasks, so other words here would strand stored runs.
    part = f"{task}\n\nDo the part that fits your role: {cut(worker.description, _MAX_ROLE_CHARS)}"
    return part if worker.description and len(part) <= MAX_DESCRIPTION_CHARS else task


def _lead(doers: Sequence[Member]) -> Member:
    by_role = [member for member in doers if member.role is TeamRole.LEAD]
    if len(by_role) > 1:
        leads = listed(member.id for member in by_role)
        raise TeamConfigError(f"{leads} are all leads; a hierarchical team has one")
    by_plan = [m for m in doers if isinstance(m.executor, GeneratedAgent) and m.executor._is_lead]
    return (by_role or by_plan or doers)[0]


def _in_sequence(ids: Sequence[str], planned: Graph) -> dict[str, list[str]]:
    """Each needs the one before, and any earlier one that its plan says it needs."""
    return {
        after: [id_ for id_ in ids[:place] if id_ in planned.get(after, ())] + [before]
        for place, (before, after) in enumerate(pairwise(ids))
    }


def _planned_needs(workers: Sequence[Member]) -> dict[str, list[str]]:
    """Keep each plan's order among those of its agents who work here, whatever their ids are."""
    agents = {w.id: w.executor for w in workers if isinstance(w.executor, GeneratedAgent)}
    needs = {}
    for graph in {id(agent._graph): agent._graph for agent in agents.values()}.values():
        seats = {seat: agent.id for seat, agent in agents.items() if agent._graph is graph}
        kept = among(graph, set(seats.values()))
        for seat, agent_id in seats.items():
            needs[seat] = [other for other, id_ in seats.items() if id_ in kept[agent_id]]
    return needs
