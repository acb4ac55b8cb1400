"""The entry point: a team, its executors, and the calls that run them."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Self

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import MAX_GOAL_CHARS, checked_id, checked_text
from teamrunner.core.roster import TeamRole
from teamrunner.core.team import AgentTeam
from teamrunner.core.text import quote
from teamrunner.runner.bindings import Binding, binding_for
from teamrunner.runner.checking import Check, Checker
from teamrunner.runner.inner import InnerTeam
from teamrunner.runner.request import (
    ResumeOptions,
    RunnerOptions,
    RunOptions,
    RunRequest,
    ToolOptions,
    checked_request,
    checked_setup,
)
from teamrunner.runner.run import TeamRun

if TYPE_CHECKING:
    from collections.abc import Iterable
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
    from teamrunner.runner.team_tool import TeamTool
    from teamrunner.store.sqlite import SQLiteStore
    from teamrunner.workspace.git import InPlace, Isolation


class TeamRunner:
    """Runs a team on goals: any number of them, in turn or at once.

    Args:
        checks: What each task must pass before its review: `CommandCheck`s, or async functions
            from the task and its workspace to a `Verdict`.
        final_checks: What the whole goal must pass. A function gets the output in place of a task.
        isolation: Where tasks work. Left out, each has a private copy of the workspace, which gets
            only approved work. `GitWorktrees` lands it on a branch, and `InPlace` makes no copies.
        store: A journal, so that runs can go on after a stop or a crash.
        budget: The ceiling for each run that is given none of its own.

    Raises:
        TeamConfigError: An argument is of the wrong kind.
    """

    def __init__(
        self,
        team: AgentTeam,
        *,
        checks: Iterable[Check] = (),
        final_checks: Iterable[Check] = (),
        isolation: Isolation | InPlace | None = None,
        store: SQLiteStore | None = None,
        budget: Budget | None = None,
    ) -> None:
        if not isinstance(team, AgentTeam):
            raise TeamConfigError(f"team must be an AgentTeam, not {type(team).__name__}")
        self._team = team
        self._setup = checked_setup(Checker(checks, final_checks), isolation, store, budget)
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
        """Make a runner whose `add_lead`, `add_worker` and `add_reviewer` draw on this agent.

        Members work in `workspace`, and with none they get no file or shell tools. `registry` has
        their definitions; left out, it is the built-in ones. The options are `TeamRunner`'s.
        Raises `TeamConfigError` for a workspace that is no folder, or an argument of another kind.
        """
        from teamrunner.runner.staffing import Staffing

        runner = cls(team, **options)
        runner._staffing = Staffing(team, agent, workspace, registry)
        runner._setup.workspace = runner._staffing.workspace
        return runner

    @property
    def team(self) -> AgentTeam:
        """The roster that each run starts with."""
        return self._team

    @property
    def task_board(self) -> TeamTaskBoard:
        """The team's board, which the first run uses. Each later run has its own."""
        return self._team.task_board

    def bind_session(self, member_id: str, executor: AgentExecutor | Execute | TeamRunner) -> None:
        """Give a member its executor, or a team. Raises `TeamConfigError` if either will not do."""
        member_id = self._team._member(member_id).id
        binding = binding_for(member_id, executor)
        if isinstance(binding, InnerTeam) and self in binding.runners():
            raise TeamConfigError(
                f"{quote(member_id)} would make the team a member of itself; bind another runner"
            )
        self._bindings[member_id] = binding

    def bind_agent(
        self,
        member_id: str,
        agent: Agent,
        workspace: str | PathLike[str] | None,
        agent_name: str,
        registry: AgentRegistry | None = None,
    ) -> None:
        """Give a member a session of the definition called `agent_name`.

        Raises `TeamConfigError`, changing nothing, for an unknown member or definition.
        """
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
            run_id: The run's name in events and logs. It is random if left out. With a
                store, the call starts that run, goes on with it, or returns its stored result.
            budget: The run's ceiling, in place of the runner's.
            output_type: A pydantic model for the lead to write the output as.
            context: Any object, which executors get as `current_call().context`.
            metadata: JSON data that goes onto the result, and is stored with the run.
            on_event: A function, sync or async, that gets each event in order.
            approve_plan: An async function from each plan's tasks to a `Verdict`. It may raise
                `PlanRefused`.

        Raises:
            TeamConfigError: The set-up is wrong. No call was made.
            PlanError: There is no usable plan.
            FatalError: The lead met one before there was a plan.
            RunBusyError: The stored run has another owner.
            StoreError: The journal cannot be opened, or failed before there was a plan.
        """
        return await self._result(checked_text("the goal", goal, MAX_GOAL_CHARS), options)

    async def resume(self, run_id: str, **options: Unpack[ResumeOptions]) -> TeamRunResult:
        """Go on with a stored run that was killed or stopped, or return its stored result.

        Only the calls that were in flight are made again. A `budget` replaces the stored one and
        counts the run's whole life. It raises as `run_until_done` does, and `UnknownRunError`.
        """
        if self._setup.store is None:
            raise TeamConfigError(
                "resume needs a journal; pass store=SQLiteStore(path) to the runner"
            )
        if "tasks" in options:
            raise TypeError("resume takes no tasks: a stored run has its own")
        return await self._result(
            None, {**options, "tasks": None, "run_id": checked_id("run_id", run_id)}
        )

    def stream(
        self, goal: str, **options: Unpack[RunOptions]
    ) -> AbstractAsyncContextManager[TeamRun]:
        """Run like `run_until_done`, inside an `async with` block that can read the events.

        Leaving the block early stops the run, and its `result` holds the work so far.
        """
        return self._run(checked_text("the goal", goal, MAX_GOAL_CHARS), options, streamed=True)

    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> TeamTool:
        """Return an `async def name(goal: str) -> str` that runs the team, for any agent to call.

        Its answer is the output, or opens with "The team did not finish" and says what is missing.
        The options are those of `run_until_done`, less `run_id`, and hold for each call. Raises
        `TeamConfigError`, or `PlanError` for `tasks`, if they or the team could never run.
        """
        from teamrunner.runner.team_tool import tool_of

        return tool_of(self, name, description, options)

    def __repr__(self) -> str:
        members = ", ".join(
            f"{member.id} ({member.role}{'' if member.id in self._bindings else ', unbound'})"
            for member in self._team.members.values()
        )
        return f"<TeamRunner {self._team.name!r}: {members or 'no members'}>"

    async def _result(self, goal: str | None, options: RunOptions) -> TeamRunResult:
        async with self._run(goal, options, streamed=False) as run:
            await run._over.wait()
        return run.result

    def _run(
        self, goal: str | None, options: RunOptions, *, streamed: bool
    ) -> AbstractAsyncContextManager[TeamRun]:
        return TeamRun(self._request(goal, options), streamed=streamed)._open()

    def _request(self, goal: str | None, options: RunOptions) -> RunRequest:
        if self._staffing:
            self._staffing.size_reviewers()
        if self._setup.isolation:
            self._refuse_inner_worktrees()
        return checked_request(self._team, self._setup, self._bindings, goal, options)

    def _refuse_inner_worktrees(self) -> None:
        """The task would pass its checks and land with none of the work."""
        for worker in self._team.members_by_role(TeamRole.WORKER):
            team = self._bindings.get(worker.id)
            if isinstance(team, InnerTeam) and any(r._setup.isolation for r in team.runners()):
                raise TeamConfigError(
                    f"{quote(worker.id)} is a team with an isolation of its own, so its work would "
                    "never pass this run's checks; give isolation= to the outer runner alone"
                )

    def _add(self, role: TeamRole, agent_name: str, opts: TeamMemberOptions | None) -> str:
        if self._staffing is None:
            raise TeamConfigError(
                f"add_{role} needs an agent; make the runner with "
                "TeamRunner.with_agent(team, agent), or use add_member and bind_session"
            )
        member_id, session = self._staffing.hire(role, agent_name, opts)
        self._bindings[member_id] = session
        return member_id
