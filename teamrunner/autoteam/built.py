"""The agents that are made from a plan, and the runner that they staff."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from teamrunner.agents.agent import Agent
from teamrunner.agents.session import AgentSession
from teamrunner.autoteam.graph import Graph, among
from teamrunner.autoteam.plan import GeneratedAgentConfig, TeamPlan
from teamrunner.autoteam.seating import introduction
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.roster import TeamConfig, TeamRole
from teamrunner.core.team import AgentTeam
from teamrunner.core.usage import Usage
from teamrunner.runner.request import RunnerOptions
from teamrunner.runner.runner import TeamRunner


class GeneratedAgent(AgentSession):
    """A session that `AutoTeamBuilder.build` made. A `Team` keeps to its place in the plan.

    Attributes:
        id: Its id in the plan.
    """

    def __init__(
        self, _session: AgentSession, _config: GeneratedAgentConfig, _graph: Graph
    ) -> None:
        vars(self).update(vars(_session))
        self.id: str = _config.id
        self._own_workspace = False
        self._is_lead = _config.parameters.get("is_lead", False)
        self._concurrency = _config.parameters.get("concurrency", 1)
        # One object for all the agents of a build, which tells them from another build's.
        self._graph = _graph


class AgentGroup:
    """The agents that `AutoTeamBuilder.build` made, as a named set.

    It has `len`, iteration, `id in group` and `group[id]`, which raises `TeamConfigError` for an
    id that is not in it.

    Attributes:
        name: The plan's `team_name`.
    """

    def __init__(self, _name: str, _agents: Iterable[GeneratedAgent]) -> None:
        self.name: str = _name
        self._agents = {agent.id: agent for agent in _agents}

    def __getitem__(self, id: str) -> GeneratedAgent:
        if id not in self:
            raise TeamConfigError(unknown("agent", str(id), self._agents))
        return self._agents[id]

    def __contains__(self, id: object) -> bool:
        return isinstance(id, str) and id in self._agents

    def __iter__(self) -> Iterator[GeneratedAgent]:
        return iter(self._agents.values())

    def __len__(self) -> int:
        return len(self._agents)

    def __repr__(self) -> str:
        return f"<AgentGroup {self.name!r}: {', '.join(self._agents)}>"


@dataclass(frozen=True, slots=True)
class BuiltTeam:
    """What `AutoTeamBuilder.build` made. Its public name is `AutoTeamBuilder.Result`.

    Attributes:
        plan: The plan as it was built, with its `warnings`.
        group: The agents, by id.
        agents: The sessions, each after those that it depends on. Each has an `id`.
        usage: What planning cost in this call: nothing, for a plan that was given.
    """

    plan: TeamPlan
    group: AgentGroup
    agents: list[GeneratedAgent]
    usage: Usage
    _workers: Sequence[str] = field(repr=False)
    _maker: Agent = field(repr=False)
    _workspace: Path | None = field(repr=False)

    def runner(
        self, config: TeamConfig | None = None, **options: Unpack[RunnerOptions]
    ) -> TeamRunner:
        """Make a runner in which the plan's lead leads and the others work.

        A lone agent always works. The built-in lead and reviewer fill the empty seats. `options`
        are `TeamRunner`'s, and a wrong one raises `TeamConfigError`.
        """
        team = AgentTeam(self.group.name, config)
        runner = TeamRunner.with_agent(team, self._maker, self._workspace, **options)
        needs = among(self.agents[0]._graph, self._workers)
        for agent in self.agents:
            team.add_member(
                agent.id,
                TeamRole.WORKER if agent.id in needs else TeamRole.LEAD,
                concurrency=agent._concurrency,
                description=introduction(agent.definition.description, needs.get(agent.id, ())),
            )
            runner.bind_session(agent.id, agent)
        if not team.members_by_role(TeamRole.LEAD):
            runner.add_lead("lead")
        runner.add_reviewer("reviewer")
        return runner
