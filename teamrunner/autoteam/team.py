"""`Team`: fixed members with a mission and a formation.

A formation is only a roster and a ready plan. The engine does all the scheduling.
"""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self, Unpack

from pydantic import BaseModel, ConfigDict

from teamrunner.agents.agent import AgentSession, parts_of
from teamrunner.autoteam.builder import GeneratedAgent, origin_of
from teamrunner.autoteam.plan import Graph, TeamFormation, subgraph
from teamrunner.calls.executor import AgentExecutor, Execute
from teamrunner.core.errors import TeamConfigError, listed, unknown
from teamrunner.core.limits import (
    MAX_DESCRIPTION_CHARS,
    MAX_GOAL_CHARS,
    MAX_ID_CHARS,
    check_count,
    checked_id,
    checked_text,
)
from teamrunner.core.questions import Question
from teamrunner.core.result import TeamRunResult
from teamrunner.core.roster import TeamConfig, TeamRole
from teamrunner.core.tasks import Assurance, CheckResult
from teamrunner.core.team import TeamTaskBoard, checked_role
from teamrunner.core.text import cut, quote
from teamrunner.core.usage import Usage
from teamrunner.runner.checks import Checker
from teamrunner.runner.members import binding_for
from teamrunner.runner.runner import TeamRunner, build_runner, setup_of
from teamrunner.runner.setup import ResumeOptions, RunnerOptions
from teamrunner.runner.spec import MemberSpec, TeamSpec, free_id, slug

_MAX_ROLE_CHARS = 1_000


class ExecuteOptions(ResumeOptions, total=False):
    """The keywords of `Team.execute`."""

    run_id: str | None


class TeamResult(BaseModel):
    """What a `Team` made of a task.

    Attributes:
        output: By formation: all results, the last result, or what the lead wrote.
        success: Whether all the work was accepted.
        assurance: The evidence for that: `unverified`, `reviewed`, `agreed` or `checked`.
        member_results: By member id, the work that was accepted.
        member_errors: By member id, why work was not: the last error, or the reviewer's feedback.
            A member that never started is in neither.
        changed_files: The paths in the workspace that accepted work changed.
        questions: Those that are open. Answer them in the store, and `execute` the same task with
            the same `run_id` again.
        run: The engine's own result, with every task and attempt, and the `error` that ended it.
    """

    model_config = ConfigDict(defer_build=True)

    output: str
    success: bool
    member_results: dict[str, str]
    member_errors: dict[str, str]
    usage: Usage
    run: TeamRunResult
    changed_files: list[str] = []
    questions: list[Question] = []
    assurance: Assurance = "unverified"

    @property
    def waiting(self) -> bool:
        """Whether the team has stopped until one of the `questions` is answered."""
        return self.run.stop_reason == "waiting"


class TeamBuilder:
    """Collects a `Team`'s settings. Each raises `TeamConfigError` for a value that cannot work."""

    def __init__(self) -> None:
        self._name = "team"
        self._mission: str | None = None
        self._formation = TeamFormation.PARALLEL
        self._config = TeamConfig()
        self._members: dict[str, MemberSpec] = {}

    def name(self, name: str, /) -> Self:
        """Name the team, for events and the journal. It is "team" by default."""
        self._name = checked_text("the team's name", name, MAX_ID_CHARS)
        return self

    def mission(self, mission: str, /) -> Self:
        """Say what the team is for. It is required, and every member reads it with each task."""
        self._mission = checked_text("the mission", mission, MAX_GOAL_CHARS)
        return self

    def formation(self, formation: TeamFormation | str | None, /) -> Self:
        """Choose the formation. It is `PARALLEL` by default, and for `None`."""
        name = "parallel" if formation is None else str(formation).strip().lower()
        if name not in list(TeamFormation):
            raise TeamConfigError(unknown("formation", name, TeamFormation))
        self._formation = TeamFormation(name)
        return self

    def config(self, config: TeamConfig, /) -> Self:
        """Set the attempts, the schedule and the time-out. With a lead, `synthesize` is on."""
        if not isinstance(config, TeamConfig):
            raise TeamConfigError(f"config must be a TeamConfig, not {type(config).__name__}")
        self._config = config
        return self

    def member(
        self,
        executor: AgentExecutor | Execute,
        role: TeamRole | str = TeamRole.MEMBER,
        *,
        id: str | None = None,
        description: str | None = None,
        concurrency: int | None = None,
    ) -> Self:
        """Add a generated agent or any executor.

        Args:
            id: By default the agent's, function's or class's name, numbered if it is taken.
            description: What it is good for. By default a session's own.
            concurrency: How many calls it takes at once. A reviewer's default is the workers'.
        """
        if id is None:
            id = free_id(_name_of(executor), self._members)
        elif checked_id("a member's id", id) in self._members:
            raise TeamConfigError(f"the team already has a member {quote(id)}; choose another id")
        if description is None and isinstance(executor, AgentSession):
            description = executor.definition.description
        if description:
            checked_text("a member's description", description, MAX_DESCRIPTION_CHARS)
        if concurrency is not None:
            check_count("concurrency", concurrency)
        elif (origin := origin_of(executor)) and role != TeamRole.REVIEWER:
            concurrency = origin.config.parameters.get("concurrency")
        if not isinstance(executor, TeamRunner):
            binding_for(id, executor)  # A wrong one is refused here, and not by `build`.
        self._members[id] = MemberSpec(
            id=id,
            executor=executor,
            role=checked_role(role),
            description=description,
            concurrency=concurrency,
        )
        return self

    def build(self, **options: Unpack[RunnerOptions]) -> "Team":
        """Make the team, with `TeamRunner`'s options.

        Raises `TeamConfigError` if it has no mission, or no member who works.
        """
        if self._mission is None:
            raise TeamConfigError("the team has no mission; say what it is for with .mission(text)")
        members = _arranged(list(self._members.values()), self._formation)
        spec, config = TeamSpec(name=self._name, members=members, options=options), self._config
        if _lead_of(spec):
            config = replace(config, synthesize=True)
        else:
            _refuse_with_no_lead(synthesize=config.synthesize, max_replans=config.max_replans)
            config = replace(config, max_tasks=max(config.max_tasks, len(spec.workers)))
        return Team(self._mission, self._formation, replace(spec, config=config))


class Team:
    """Members who take on any number of tasks, in turn or at once. Make one with `builder()`."""

    def __init__(self, _mission: str, _formation: TeamFormation, _spec: TeamSpec) -> None:
        self._mission = _mission
        self._formation = _formation
        self._spec = _spec
        self._lead = _lead_of(_spec)
        self._runner = build_runner(_spec)
        self._held: AsyncExitStack | None = None
        self._closed = False

    @staticmethod
    def builder() -> TeamBuilder:
        """Return a builder, which needs a `mission` and a `member` before its `build`."""
        return TeamBuilder()

    @property
    def name(self) -> str:
        """What the team is called."""
        return self._spec.name

    @property
    def mission(self) -> str:
        """What the team is for."""
        return self._mission

    @property
    def formation(self) -> TeamFormation:
        """How it shares out a task."""
        return self._formation

    async def start(self) -> None:
        """Keep built-in sessions' model connections open until `aclose`. It may be repeated."""
        self._closed = False
        if self._held:
            return
        self._held = held = AsyncExitStack()
        sessions = [m.executor for m in self._spec.members if isinstance(m.executor, AgentSession)]
        try:
            for clients in {parts_of(each).clients for each in sessions}:
                await clients.hold()
                held.push_async_callback(clients.release)
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        """Release the connections. Tasks in progress finish, and your executors stay open."""
        held, self._held, self._closed = self._held, None, True
        if held:
            await held.aclose()

    async def execute(self, task: str, **options: Unpack[ExecuteOptions]) -> TeamResult:
        """Run the formation on a task, with the options of `run_until_done` other than `tasks`.

        A member's failure is in the result. Raises `TeamConfigError` for an empty task or a
        closed team, and `PlanError` if a lead gives no plan.
        """
        task = checked_text("the task", task, MAX_GOAL_CHARS)
        if self._closed:
            raise TeamConfigError("the team is closed; await team.start() to use it again")
        if "tasks" in options:
            raise TeamConfigError("a formation is the plan; for tasks= of your own, use TeamRunner")
        if not self._lead:
            _refuse_with_no_lead(output_type=options.get("output_type"))
        # A journal knows a run by its goal, so other words here would strand stored runs.
        same = task.strip() == self._mission.strip()
        goal = task if same else f"{task}\n\nThe team's mission: {self._mission}"
        checked_text("the task with the mission", goal, MAX_GOAL_CHARS)
        tasks = None if self._lead else _tasks(task, self._spec.workers)
        runner = self._runner_for_a_task()
        return self._result_of(await runner.run_until_done(goal, tasks=tasks, **options))

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Team {self.name!r}, {self._formation}: {', '.join(self._runner.team.members)}>"

    def _runner_for_a_task(self) -> TeamRunner:
        setup = setup_of(self._runner)
        if self._formation is not TeamFormation.SEQUENTIAL or not setup.checker.final_checks:
            return self._runner
        # A new team's board is that of its first run, so the checker reads this task's alone.
        runner = build_runner(self._spec)
        last = self._spec.workers[-1].id
        setup_of(runner).checker = _LastResultChecker(setup.checker, runner.task_board, last)
        return runner

    def _result_of(self, run: TeamRunResult) -> TeamResult:
        results: dict[str, list[str]] = {}
        for task in run.done_tasks:
            results.setdefault(task.assigned_to or "", []).append(task.result or "")
        output = run.output
        if self._formation is TeamFormation.SEQUENTIAL and run.done_tasks:
            output = run.done_tasks[-1].result or ""
        if self._lead and run.success:
            results[self._lead.id] = [output]
        failed = [*run.rejected_tasks, *(task for task in run.unfinished_tasks if task.error)]
        return TeamResult(
            output=output,
            success=run.success,
            member_results={id_: "\n\n".join(texts) for id_, texts in results.items()},
            member_errors={
                task.assigned_to or "": task.error or task.feedback or "rejected with no reason"
                for task in failed
            },
            usage=run.usage,
            run=run,
            changed_files=run.changed_files,
            questions=run.questions,
            assurance=run.assurance,
        )


def _name_of(executor: object) -> str:
    if isinstance(executor, GeneratedAgent):
        return executor.id
    if isinstance(executor, AgentSession):
        return executor.definition.name
    name = getattr(executor, "__name__", type(executor).__name__)
    return (name != "<lambda>" and slug(str(name))) or "member"


def _arranged(members: Sequence[MemberSpec], formation: TeamFormation) -> list[MemberSpec]:
    """Give each member the role and the needs that it has in the formation."""
    doers = [member for member in members if member.role is not TeamRole.REVIEWER]
    if not doers:
        raise TeamConfigError("the team has nobody to do the work; add one with .member(agent)")
    led = formation is TeamFormation.HIERARCHICAL and len(doers) > 1
    lead = _choose_lead(doers) if led else None
    workers = [member for member in doers if member is not lead]
    needs = _planned_needs(workers)
    if formation is TeamFormation.SEQUENTIAL:
        needs = _in_sequence([worker.id for worker in workers], needs)
    roles = {each.id: TeamRole.LEAD if each is lead else TeamRole.WORKER for each in doers}
    return [
        replace(member, role=roles.get(member.id, member.role), needs=needs.get(member.id, ()))
        for member in members
    ]


def _choose_lead(doers: Sequence[MemberSpec]) -> MemberSpec:
    by_role = [member for member in doers if member.role is TeamRole.LEAD]
    if len(by_role) > 1:
        leads = listed(member.id for member in by_role)
        raise TeamConfigError(f"{leads} are all leads; a hierarchical team has one")
    by_plan = [
        member
        for member in doers
        if (origin := origin_of(member.executor)) and origin.config.parameters.get("is_lead")
    ]
    return (by_role or by_plan or doers)[0]


def _lead_of(spec: TeamSpec) -> MemberSpec | None:
    return next((member for member in spec.members if member.role is TeamRole.LEAD), None)


def _refuse_with_no_lead(**options: object) -> None:
    for name in filter(options.get, options):
        raise TeamConfigError(
            f"{name} needs a lead; use the hierarchical formation, with two members or more"
        )


def _planned_needs(workers: Sequence[MemberSpec]) -> dict[str, list[str]]:
    """Keep each plan's order among those of its agents who work here, whatever their ids are."""
    origins = {worker.id: origin for worker in workers if (origin := origin_of(worker.executor))}
    needs = {}
    for graph in {id(origin.graph): origin.graph for origin in origins.values()}.values():
        planned = {id_: each.config.id for id_, each in origins.items() if each.graph is graph}
        kept = subgraph(graph, set(planned.values()))
        for id_, planned_id in planned.items():
            needs[id_] = [other for other in planned if planned[other] in kept[planned_id]]
    return needs


def _in_sequence(ids: Sequence[str], planned: Graph) -> dict[str, list[str]]:
    """Each needs the one before, and any earlier one that its plan says it needs."""
    return {
        after: [id_ for id_ in ids[:place] if id_ in planned.get(after, ())] + [before]
        for place, (before, after) in enumerate(pairwise(ids))
    }


def _tasks(task: str, workers: Sequence[MemberSpec]) -> list[dict[str, Any]]:
    """Return the ready plan: one task for each worker, under the worker's id."""
    return [
        {
            "id": worker.id,
            "description": _part(task, worker) if len(workers) > 1 else task,
            "assignee": worker.id,
            "depends_on": list(worker.needs),
        }
        for worker in workers
    ]


def _part(task: str, worker: MemberSpec) -> str:
    """Narrow the task to the worker's role, or a reviewer would hold a researcher to all of it."""
    role = cut(worker.description or "", _MAX_ROLE_CHARS)
    # A journal knows a run by its tasks, so other words here would strand stored runs.
    part = f"{task}\n\nDo the part that fits your role: {role}"
    return part if role and len(part) <= MAX_DESCRIPTION_CHARS else task


class _LastResultChecker(Checker):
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
