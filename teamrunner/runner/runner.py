"""`TeamRunner`, the entry point: a team, its executors, and the methods that run them."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Self, cast

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import MAX_GOAL_CHARS, checked_id, checked_text
from teamrunner.core.roster import TeamRole
from teamrunner.core.team import AgentTeam, TeamTaskBoard, member_of
from teamrunner.core.text import clean, quote
from teamrunner.runner.checks import Check, Checker
from teamrunner.runner.inner import InnerTeam, TeamTool, team_behind, tool_of
from teamrunner.runner.members import binding_for
from teamrunner.runner.run import Run, TeamRun
from teamrunner.runner.setup import (
    ResumeOptions,
    RunnerOptions,
    RunnerSetup,
    RunOptions,
    ToolOptions,
    checked_request,
    checked_setup,
    refuse_unanswerable,
    setups_within,
)
from teamrunner.runner.spec import MemberFactory, TeamSpec, default_team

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
    from teamrunner.core.roster import TeamConfig
    from teamrunner.llm.protocol import LLMClient
    from teamrunner.runner.candidates import Consensus
    from teamrunner.store.protocol import Store
    from teamrunner.workspace.git import InPlace, Isolation


class TeamRunner:
    """Runs a team on goals: any number of them, in turn or at once.

    Args:
        checks: What each task must pass before its review: `CommandCheck`s, or async functions
            from the task and its workspace to a `Verdict`.
        final_checks: What the whole goal must pass. A function gets the output in place of a task.
        isolation: Where tasks work. Left out, each has a private copy of the workspace, which gets
            only approved work. `GitWorktrees` lands it on a branch, and `InPlace` makes no copies.
        store: A journal, so that runs can resume after a stop or a crash.
        budget: The ceiling for each run that is given none of its own.
        consensus: Makes each attempt out of independent candidates, which must agree.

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
        store: Store | None = None,
        budget: Budget | None = None,
        consensus: Consensus | None = None,
    ) -> None:
        checker = Checker(checks, final_checks)
        self._setup = checked_setup(team, checker, isolation, store, budget, consensus)
        self._factory: MemberFactory | None = None

    @classmethod
    def create(
        cls,
        agent: str | LLMClient | Agent,
        *,
        workspace: str | PathLike[str] | None = None,
        workers: int = 4,
        config: TeamConfig | None = None,
        **options: Unpack[RunnerOptions],
    ) -> Self:
        """Make the command line's default team: the built-in lead, worker and reviewer.

        There is nothing to close: connections last as long as a run, or as `async with agent:`.
        The other options are `TeamRunner`'s.

        Args:
            agent: "provider/name", an `LLMClient`, or an `Agent` with its tools and permissions.
                Only an `Agent`'s approver can permit a call that needs it.
            workspace: The folder to work on, each task in a private copy. By default that of
                `isolation`. With neither, members get no file or shell tools.
            workers: The most tasks that are worked on at once, and the most reviews.
            config: In place of `TeamConfig(schedule="pipelined", max_replans=1)`.

        Raises:
            TeamConfigError: An argument cannot work, such as a model with no key.
        """
        from teamrunner.agents.agent import Agent, AgentSession

        if isinstance(agent, AgentSession):
            raise TeamConfigError(
                "agent is a session, which is one member; pass the Agent that made it, "
                "and its folder as workspace="
            )
        agent = agent if isinstance(agent, Agent) else Agent(agent)
        spec = default_team(agent, workspace, workers, config, options)
        return cast("Self", build_runner(spec, cls))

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
        runner = cls(team, **options)
        runner._factory = MemberFactory(team, agent, workspace, registry)
        runner._setup.workspace = runner._factory.workspace
        runner._setup.before_run.append(runner._factory.size_reviewers)
        return runner

    @property
    def team(self) -> AgentTeam:
        """The roster that each run starts with."""
        return self._setup.team

    @property
    def task_board(self) -> TeamTaskBoard:
        """The team's board, which the first run uses. Each later run has its own."""
        return self.team.task_board

    def bind_session(self, member_id: str, executor: AgentExecutor | Execute | TeamRunner) -> None:
        """Give a member its executor, or a team. Raises `TeamConfigError` if either is unusable.

        Runs at once share the executor, so its calls may overlap. It is never opened or closed.
        """
        member_id = member_of(self.team, member_id).id
        # A team's tool would pass off "did not finish" as a result, so its team is bound instead.
        team = (
            InnerTeam(setup_of(executor), {})
            if isinstance(executor, TeamRunner)
            else team_behind(executor)
        )
        if team and any(each is self._setup for each in setups_within(team)):
            raise TeamConfigError(
                f"{quote(member_id)} would make the team a member of itself; bind another runner"
            )
        self._setup.bindings[member_id] = team or binding_for(member_id, executor)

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
        session = MemberFactory(self.team, agent, workspace, registry).session(agent_name)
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
            attachments: Paths or `Attachment`s, which every member gets with the goal. They are
                stored, so a resumed run needs none of the files.
            run_id: The run's name in events and logs. It is random if left out. With a
                store, the call starts that run, resumes it, or returns its stored result.
            budget: The run's ceiling, in place of the runner's.
            account: Whose ceiling it spends from too, as set by `Store.set_budget`. It is stored.
            workspace: A folder to work on in place of the runner's. It is stored.
            output_type: A pydantic model for the lead to write the output as.
            context: Any object, which executors get as `current_call().context`.
            metadata: JSON data that goes onto the result, and is stored with the run.
            on_event: A function, sync or async, that gets each event in order, before the run
                returns. After a cancellation it has 5 seconds for each.
            approve_plan: An async function from each plan's tasks to a `Verdict`. It may raise
                `PlanRefused`.
            reopen: If false, a stored run that was cancelled, failed or ran out of budget or time
                is not resumed, and its result is returned.

        Raises:
            TeamConfigError: The set-up is wrong. No call was made.
            PlanError: There is no usable plan.
            FatalError: The lead met one before there was a plan.
            RunBusyError: The stored run has another owner.
            StoreError: The journal cannot be opened, or failed before there was a plan.
        """
        goal = checked_text("the goal", goal, MAX_GOAL_CHARS)
        refuse_unanswerable(request := checked_request(self._setup, goal, options))
        return await Run(request).to_the_end()

    async def resume(
        self, run_id: str, *, message: str | None = None, **options: Unpack[ResumeOptions]
    ) -> TeamRunResult:
        """Resume a stored run that was killed or stopped, or return its stored result.

        Only the calls that were in flight are made again. A `budget` replaces the stored one and
        counts the run's whole life. A `message` asks for more, of a finished run too: the lead
        plans it on top of the done work, with `max_tasks` and `max_replans` afresh. With no lead,
        it becomes a task after all others, and failed tasks are tried again. Until it is finished,
        the same message counts once. It raises as `run_until_done` does, and `UnknownRunError`.
        """
        if self._setup.store is None:
            raise TeamConfigError(
                "resume needs a journal; pass store=SQLiteStore(path) to the runner"
            )
        for name in options.keys() & {"tasks", "attachments"}:
            raise TypeError(f"resume takes no {name}: a stored run has its own")
        run_id = checked_id("run_id", run_id)
        stored: RunOptions = {**options, "tasks": None, "attachments": None, "run_id": run_id}
        request = checked_request(self._setup, None, stored)
        if message is not None:
            request = replace(request, message=checked_text("the message", message, MAX_GOAL_CHARS))
        return await Run(request).to_the_end()

    def stream(
        self, goal: str, **options: Unpack[RunOptions]
    ) -> AbstractAsyncContextManager[TeamRun]:
        """Run like `run_until_done`, inside an `async with` block that can read the events.

        Leaving the block early stops the run, and its `result` holds the work so far. An
        exception in the block does the same, and comes out as itself.
        """
        goal = checked_text("the goal", goal, MAX_GOAL_CHARS)
        return Run(checked_request(self._setup, goal, options), streamed=True).started()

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
        return tool_of(self._setup, name, description, options)

    def __repr__(self) -> str:
        members = ", ".join(
            f"{member.id} ({member.role}{'' if member.id in self._setup.bindings else ', unbound'})"
            for member in self.team.members.values()
        )
        return f"<TeamRunner {self.team.name!r}: {members or 'no members'}>"

    def _add(self, role: TeamRole, agent_name: str, opts: TeamMemberOptions | None) -> str:
        if self._factory is None:
            raise TeamConfigError(
                f"add_{role} needs an agent; make the runner with "
                "TeamRunner.with_agent(team, agent), or use add_member and bind_session"
            )
        member_id, session = self._factory.add(role, agent_name, opts)
        self._setup.bindings[member_id] = session
        return member_id


def build_runner(spec: TeamSpec, runner_class: type[TeamRunner] = TeamRunner) -> TeamRunner:
    """Make a runner with all the members bound, or raise `TeamConfigError`."""
    team = AgentTeam(spec.name, spec.config)
    if spec.agent:
        runner = runner_class.with_agent(team, spec.agent, spec.workspace, **spec.options)
    else:
        runner = runner_class(team, **spec.options)
        setup_of(runner).workspace = spec.workspace
    setup_of(runner).role_concurrency = spec.role_concurrency
    for member in spec.members:
        try:
            team.add_member(
                member.id,
                member.role,
                concurrency=spec.concurrency_of(member),
                description=member.introduction,
                timeout=member.timeout or ...,
            )
            runner.bind_session(member.id, spec.executor_of(member))
        except TeamConfigError as error:
            if member.source is None:
                raise
            raise TeamConfigError(clean(f"{member.source}: {error}")) from None
    return runner


def setup_of(runner: TeamRunner) -> RunnerSetup:
    """Give the layers above what they build on, without making it public."""
    return runner._setup  # noqa: SLF001
