"""The entry point: a team, its executors, and the calls that run them."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Self

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.roster import TeamRole
from teamrunner.core.team import AgentTeam
from teamrunner.runner.bindings import Binding, binding_for
from teamrunner.runner.request import RunnerOptions, RunOptions, checked_budget, checked_request
from teamrunner.runner.run import TeamRun

if TYPE_CHECKING:
    from os import PathLike
    from typing import Unpack

    from teamrunner.agents.agent import Agent
    from teamrunner.agents.options import TeamMemberOptions
    from teamrunner.agents.registry import AgentRegistry
    from teamrunner.calls.executor import AgentExecutor, Execute
    from teamrunner.core.budget import Budget
    from teamrunner.core.result import TeamRunResult
    from teamrunner.core.task_board import TeamTaskBoard
    from teamrunner.runner.staffing import Staffing


class TeamRunner:
    """Runs a team on goals: any number of them, in turn or at once.

    Args:
        budget: The ceiling for each run that is given none of its own.
    """

    def __init__(self, team: AgentTeam, *, budget: Budget | None = None) -> None:
        if not isinstance(team, AgentTeam):
            raise TeamConfigError(f"team must be an AgentTeam, not {type(team).__name__}")
        self._team = team
        self._budget = checked_budget(budget)
        self._bindings: dict[str, Binding] = {}
        self._staffing: Staffing | None = None

    @classmethod
    def with_agent(
        cls,
        team: AgentTeam,
        agent: Agent,
        workspace: str | PathLike[str] | None = None,
        registry: AgentRegistry | None = None,
        **options: Unpack[RunnerOptions],
    ) -> Self:
        """Make a runner whose `add_lead`, `add_worker` and `add_reviewer` draw on this agent."""
        from teamrunner.runner.staffing import Staffing

        runner = cls(team, **options)
        runner._staffing = Staffing(team, agent, workspace, registry)
        return runner

    @property
    def team(self) -> AgentTeam:
        return self._team

    @property
    def task_board(self) -> TeamTaskBoard:
        """The team's board, which the first run uses. Each later run has its own."""
        return self._team.task_board

    def bind_session(self, member_id: str, executor: AgentExecutor | Execute) -> None:
        """Give a member its executor. Raises `TeamConfigError` if either will not do."""
        member_id = self._team._member(member_id).id
        self._bindings[member_id] = binding_for(member_id, executor)

    def bind_agent(
        self,
        member_id: str,
        agent: Agent,
        workspace: str | PathLike[str] | None,
        agent_name: str,
        registry: AgentRegistry | None = None,
    ) -> None:
        """Give a member a session of the definition called `agent_name`."""
        from teamrunner.runner.staffing import Staffing

        session = Staffing(self._team, agent, workspace, registry).session(agent_name)
        self.bind_session(member_id, session)

    def add_lead(self, agent_name: str, opts: TeamMemberOptions | None = None) -> str:
        """Add the lead, `"lead"`. Raises `TeamConfigError`, changing nothing, if it cannot."""
        return self._add(TeamRole.LEAD, agent_name, opts)

    def add_worker(self, agent_name: str, opts: TeamMemberOptions | None = None) -> str:
        """Add a worker like `add_lead`, and return its id: `"worker-1"`, `"worker-2"`, ..."""
        return self._add(TeamRole.WORKER, agent_name, opts)

    def add_reviewer(self, agent_name: str, opts: TeamMemberOptions | None = None) -> str:
        """Add a reviewer like `add_lead`, and return its id: `"reviewer"`, `"reviewer-2"`, ...

        Unless `opts` says otherwise, its concurrency is the total of the workers'.
        """
        return self._add(TeamRole.REVIEWER, agent_name, opts)

    async def run_until_done(self, goal: str, **options: Unpack[RunOptions]) -> TeamRunResult:
        """Run the team until every task is done or nothing more can be, and return all its work.

        Args:
            goal: What the team should achieve.
            tasks: A ready plan, in any form that a lead may use. Then no lead is needed.
            run_id: The run's name in events and logs. It is random if left out.
            budget: The run's ceiling, in place of the runner's.
            output_type: A pydantic model for the lead to write the output as.
            context: Any object, which executors get as `current_call().context`.
            metadata: JSON data that goes onto the result.
            on_event: A function, sync or async, that gets each event in order.

        Raises:
            TeamConfigError: The set-up is wrong. No call was made.
            PlanError: There is no usable plan.
            FatalError: The lead met one before there was a plan.
        """
        async with self._run(goal, options, streamed=False) as run:
            await run._over.wait()
        return run.result

    def stream(
        self, goal: str, **options: Unpack[RunOptions]
    ) -> AbstractAsyncContextManager[TeamRun]:
        """Run like `run_until_done`, inside an `async with` block that can read the events.

        Leaving the block early stops the run, and its `result` holds the work so far.
        """
        return self._run(goal, options, streamed=True)

    def __repr__(self) -> str:
        members = ", ".join(
            f"{member.id} ({member.role}{'' if member.id in self._bindings else ', unbound'})"
            for member in self._team.members.values()
        )
        return f"<TeamRunner {self._team.name!r}: {members or 'no members'}>"

    def _run(
        self, goal: str, options: RunOptions, *, streamed: bool
    ) -> AbstractAsyncContextManager[TeamRun]:
        if self._staffing:
            self._staffing.size_reviewers()
        options["budget"] = options.get("budget") or self._budget
        request = checked_request(self._team, self._bindings, goal, options)
        return TeamRun(request, streamed=streamed)._open()

    def _add(self, role: TeamRole, agent_name: str, opts: TeamMemberOptions | None) -> str:
        if self._staffing is None:
            raise TeamConfigError(
                f"add_{role} needs an agent; make the runner with "
                "TeamRunner.with_agent(team, agent), or use add_member and bind_session"
            )
        member_id, self._bindings[member_id] = self._staffing.hire(role, agent_name, opts)
        return member_id
