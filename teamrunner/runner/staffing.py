"""Filling a team's seats with sessions of one agent."""

from itertools import count
from os import PathLike

from teamrunner.agents.agent import Agent
from teamrunner.agents.options import TeamMemberOptions, checked_workspace
from teamrunner.agents.registry import AgentRegistry
from teamrunner.agents.session import AgentSession
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.roster import TeamMember, TeamRole
from teamrunner.core.team import AgentTeam


class Staffing:
    """The agent, workspace and definitions that a runner's members are made from."""

    def __init__(
        self,
        team: AgentTeam,
        agent: Agent,
        workspace: str | PathLike[str] | None,
        registry: AgentRegistry | None,
    ) -> None:
        if not isinstance(agent, Agent):
            raise TeamConfigError(
                f'agent must be an Agent, such as Agent("local/small"), not {type(agent).__name__}'
            )
        if not isinstance(registry, AgentRegistry | None):
            raise TeamConfigError(
                f"registry must be an AgentRegistry, not {type(registry).__name__}; "
                "make one, and call its load(path)"
            )
        self._team = team
        self._agent = agent
        self.workspace = checked_workspace(workspace)
        self._registry = AgentRegistry() if registry is None else registry
        self._unsized_reviewers: list[TeamMember] = []

    def session(self, agent_name: str, options: TeamMemberOptions | None = None) -> AgentSession:
        definition = self._registry.get(agent_name)
        return self._agent.session_for_agent(self.workspace, definition, options)

    def hire(
        self, role: TeamRole, agent_name: str, options: TeamMemberOptions | None
    ) -> tuple[str, AgentSession]:
        """Add a member. Whatever can fail comes first, so that a failure changes nothing."""
        session = self.session(agent_name, options)
        session._own_workspace = session.workspace != self.workspace
        concurrency = options.concurrency if options else None
        member = self._team.add_member(
            self._free_id(role),
            role,
            concurrency=concurrency or 1,
            description=session.definition.description,
        )
        if role is TeamRole.REVIEWER and concurrency is None:
            self._unsized_reviewers.append(member)
        self.size_reviewers()
        return member.id, session

    def size_reviewers(self) -> None:
        """Let reviewers keep up with the workers, whichever were added first."""
        total = sum(worker.concurrency for worker in self._team.members_by_role(TeamRole.WORKER))
        members = self._team.members
        # A member that has since taken the id of one that was removed keeps its own concurrency.
        ids = [each.id for each in self._unsized_reviewers if members.get(each.id) is each]
        for member_id in ids:
            self._team._resize(member_id, max(total, 1))
        self._unsized_reviewers = [members[member_id] for member_id in ids]

    def _free_id(self, role: TeamRole) -> str:
        numbered = role is TeamRole.WORKER
        ids = (f"{role}-{n}" if numbered or n > 1 else role.value for n in count(1))
        return next(id_ for id_ in ids if id_ not in self._team.members)
