"""A fixed set of members with a mission and a formation."""

from contextlib import AsyncExitStack
from copy import copy
from dataclasses import replace
from typing import Self, Unpack

from pydantic import BaseModel, ConfigDict

from teamrunner.agents.session import AgentSession
from teamrunner.autoteam.built import GeneratedAgent
from teamrunner.autoteam.formations import LastResultChecker, Lineup, Member
from teamrunner.autoteam.plan import TeamFormation
from teamrunner.autoteam.seating import free_id, safe_id
from teamrunner.calls.executor import AgentExecutor, Execute
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.limits import (
    MAX_DESCRIPTION_CHARS,
    MAX_GOAL_CHARS,
    MAX_ID_CHARS,
    check_count,
    checked_id,
    checked_text,
)
from teamrunner.core.result import TeamRunResult
from teamrunner.core.roster import TeamConfig, TeamRole
from teamrunner.core.team import _role
from teamrunner.core.text import quote
from teamrunner.core.usage import Usage
from teamrunner.runner.bindings import binding_for
from teamrunner.runner.request import ResumeOptions, RunnerOptions
from teamrunner.runner.runner import TeamRunner


class ExecuteOptions(ResumeOptions, total=False):
    """The keywords of `Team.execute`."""

    run_id: str | None


class TeamResult(BaseModel):
    """What a `Team` made of a task.

    Attributes:
        output: By formation: all results, the last result, or what the lead wrote.
        success: Whether all the work was accepted.
        member_results: By member id, the work that was accepted.
        member_errors: By member id, why work was not: the last error, or the reviewer's feedback.
        changed_files: The paths in the workspace that accepted work changed.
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


class TeamBuilder:
    """Collects a `Team`'s settings. Each raises `TeamConfigError` for a value that cannot work."""

    def __init__(self) -> None:
        self._name = "team"
        self._mission: str | None = None
        self._formation = TeamFormation.PARALLEL
        self._config = TeamConfig()
        self._members: dict[str, Member] = {}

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
        """Set the attempts, the schedule and the time-out."""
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
        elif isinstance(executor, GeneratedAgent) and role != TeamRole.REVIEWER:
            concurrency = executor._concurrency
        binding = binding_for(id, executor)
        self._members[id] = Member(id, binding, _role(role), description or "", concurrency)
        return self

    def build(self, **options: Unpack[RunnerOptions]) -> "Team":
        """Make the team, with `TeamRunner`'s options.

        Raises `TeamConfigError` if it has no mission, or no member who works.
        """
        if self._mission is None:
            raise TeamConfigError("the team has no mission; say what it is for with .mission(text)")
        lineup = Lineup(self._formation, list(self._members.values()))
        runner = TeamRunner(lineup.team(self._name, self._config), **options)
        for member in lineup.members:
            runner.bind_session(member.id, member.executor)
        return Team(self._mission, self._formation, lineup, runner)


class Team:
    """Members who take on any number of tasks, in turn or at once. Make one with `builder()`."""

    def __init__(
        self, _mission: str, _formation: TeamFormation, _lineup: Lineup, _runner: TeamRunner
    ) -> None:
        self._mission = _mission
        self._formation = _formation
        self._lineup = _lineup
        self._runner = _runner
        self._held: AsyncExitStack | None = None
        self._closed = False

    @staticmethod
    def builder() -> TeamBuilder:
        """Return a builder, which needs a `mission` and a `member` before its `build`."""
        return TeamBuilder()

    @property
    def name(self) -> str:
        """What the team is called."""
        return self._runner.team.name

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
        sessions = [member.executor for member in self._lineup.members]
        try:
            for clients in {each._clients for each in sessions if isinstance(each, AgentSession)}:
                await clients.hold()
                held.push_async_callback(clients.release)
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        """Let go of the connections. Tasks in progress finish, and your executors stay open."""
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
        self._lineup.check_lead_for(output_type=options.get("output_type"))
        # A journal knows a run by its goal, so other words here would strand stored runs.
        same = task.strip() == self._mission.strip()
        goal = task if same else f"{task}\n\nThe team's mission: {self._mission}"
        checked_text("the task with the mission", goal, MAX_GOAL_CHARS)
        runner, tasks = self._runner_for_a_task(), self._lineup.tasks(task)
        return self._summed_up(await runner.run_until_done(goal, tasks=tasks, **options))

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Team {self.name!r}, {self._formation}: {', '.join(self._runner.team.members)}>"

    def _runner_for_a_task(self) -> TeamRunner:
        setup = self._runner._setup
        if self._formation is not TeamFormation.SEQUENTIAL or not setup.checker.final_checks:
            return self._runner
        # A new team's board is that of its first run, so the checker reads this task's alone.
        runner = copy(self._runner)
        runner._team = team = self._lineup.team(self.name, self._runner.team.config)
        checker = LastResultChecker(setup.checker, team.task_board, self._lineup.workers[-1].id)
        runner._setup = replace(setup, checker=checker)
        return runner

    def _summed_up(self, run: TeamRunResult) -> TeamResult:
        results: dict[str, list[str]] = {}
        for task in run.done_tasks:
            results.setdefault(task.assigned_to or "", []).append(task.result or "")
        output = run.output
        if self._formation is TeamFormation.SEQUENTIAL and run.done_tasks:
            output = run.done_tasks[-1].result or ""
        if self._lineup.lead and run.success:
            results[self._lineup.lead.id] = [output]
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
        )


def _name_of(executor: object) -> str:
    if isinstance(executor, GeneratedAgent):
        return executor.id
    if isinstance(executor, AgentSession):
        return executor.definition.name
    name = getattr(executor, "__name__", type(executor).__name__)
    return (name != "<lambda>" and safe_id(str(name))) or "member"
