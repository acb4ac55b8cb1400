"""`AutoTeamBuilder`, which has a model design a team for a task, and the agents that it builds."""

import logging
from collections.abc import Callable, Iterable, Iterator, KeysView, ValuesView
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeAlias, Unpack

from teamrunner.agents.agent import Agent, AgentSession, offered_tools, parts_of, with_tools
from teamrunner.agents.definition import AgentDefinition
from teamrunner.agents.options import Model, TeamMemberOptions, Workspace, checked_workspace
from teamrunner.autoteam.documents import MAX_AGENTS
from teamrunner.autoteam.plan import (
    GeneratedAgentConfig,
    Graph,
    Offer,
    TeamPlan,
    description_of,
    graph_of,
    in_order,
    subgraph,
    within_offer,
    workers_of,
)
from teamrunner.autoteam.planner import Planner
from teamrunner.autoteam.prompts import plain_system_prompt
from teamrunner.calls.log import logger
from teamrunner.core.budget import Budget
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.limits import (
    MAX_GOAL_CHARS,
    check_count,
    check_temperature,
    checked_id,
    checked_text,
)
from teamrunner.core.roster import TeamConfig, TeamRole
from teamrunner.core.text import quote
from teamrunner.core.usage import NO_USAGE, Usage
from teamrunner.llm.protocol import LLMClient
from teamrunner.runner.runner import TeamRunner, build_runner
from teamrunner.runner.setup import RunnerOptions, checked_budget
from teamrunner.runner.spec import MemberSpec, TeamSpec, built_in
from teamrunner.tools.tool import Tool

Customizer = Callable[[AgentDefinition], AgentDefinition]

_DEFAULT_MAX_AGENTS = 10


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a generated agent came from. The agents of one build share one `graph` object."""

    config: GeneratedAgentConfig
    graph: Graph


class GeneratedAgent(AgentSession):
    """A session that `AutoTeamBuilder.build` made. A `Team` keeps to its place in the plan.

    Attributes:
        id: Its id in the plan.
    """

    def __init__(self, _session: AgentSession, _origin: Origin) -> None:
        vars(self).update(vars(_session))
        self.id: str = _origin.config.id
        self._origin = _origin


def origin_of(executor: object) -> Origin | None:
    return executor._origin if isinstance(executor, GeneratedAgent) else None  # noqa: SLF001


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
    _spec: TeamSpec = field(repr=False)

    def runner(
        self, config: TeamConfig | None = None, **options: Unpack[RunnerOptions]
    ) -> TeamRunner:
        """Make a runner in which the plan's lead leads and the others work.

        A lone agent always works. The built-in reviewer is added, and the built-in lead if the plan
        has none. `options` are `TeamRunner`'s, and a wrong one raises `TeamConfigError`.
        """
        runner = build_runner(replace(self._spec, config=config, options=options))
        # Added so, it keeps up with any workers that the caller adds later.
        runner.add_reviewer("reviewer")
        return runner


class AutoTeamBuilder:
    """Has a model design a team for a task, and makes its agents.

    Each option returns the builder, and raises `TeamConfigError` for a value that cannot work.
    Tools and models add up over calls. One builder may plan and build any number of teams.
    """

    Result: TypeAlias = BuiltTeam

    def __init__(self) -> None:
        self._agent: Agent | None = None
        self._workspace: Path | None = None
        self._models: list[Model] = []
        self._tools: list[object] = []
        self._max_agents: int | None = None
        self._temperature: float | None = 0.4
        self._budget: Budget | None = None
        self._customizer: Customizer = lambda definition: definition
        self._usage = NO_USAGE

    @classmethod
    def create(cls) -> Self:
        """Return a builder with no option set."""
        return cls()

    @property
    def usage(self) -> Usage:
        """What all its planning has cost so far, including any that failed or was cancelled."""
        return self._usage

    def llm(self, llm: Model | Agent, /) -> Self:
        """Set the model that plans and works. An `Agent` brings its tools and permissions."""
        self._agent = llm if isinstance(llm, Agent) else Agent(llm)
        return self

    def workspace(self, workspace: Workspace, /) -> Self:
        """Add the file and shell tools to the pool, working in this folder."""
        self._workspace = checked_workspace(workspace)
        return self

    def models(self, *models: Model | Iterable[Model]) -> Self:
        """Name other models that an agent may get: "provider/name", an alias or a client."""
        self._models += _flattened(models)
        return self

    def tools(self, *tools: object) -> Self:
        """Add objects with `@tool` methods, functions or MCP servers to the pool, or lists."""
        self._tools += _flattened(tools)
        return self

    def dynamic_tools(self, tools: Iterable[Tool], /) -> Self:
        """Add `Tool`s that were made at run time to the pool."""
        return self.tools(list(tools) if isinstance(tools, Iterable) else tools)

    def dynamic_tool(self, tool: Tool, /) -> Self:
        """Add one `Tool` that was made at run time to the pool."""
        return self.tools(tool)

    def max_agents(self, most: int, /) -> Self:
        """Cap the roster. Unless this is called, a model's is cut to 10 and a given plan is not."""
        check_count("max_agents", most)
        self._max_agents = min(most, MAX_AGENTS)
        return self

    def temperature(self, temperature: float | None, /) -> Self:
        """Set the temperature for planning, 0.4 by default. `None` sends none."""
        check_temperature(temperature)
        self._temperature = temperature
        return self

    def budget(self, budget: Budget | None, /) -> Self:
        """Cap what planning one team may spend. A run has a budget of its own."""
        self._budget = checked_budget(budget)
        return self

    def agent_customizer(self, customizer: Customizer, /) -> Self:
        """Have each agent's definition pass through this function before the agent is made."""
        if not callable(customizer):
            kind = type(customizer).__name__
            raise TeamConfigError(f"agent_customizer takes a function, not {kind}")
        self._customizer = customizer
        return self

    async def plan(self, task: str) -> TeamPlan:
        """Return a roster with its prompts and formation. No agent is made.

        Raises:
            TeamConfigError: The set-up is wrong. No call was made.
            PlanError: The model gave no usable roster in three tries, or within the budget.
            LLMError: A call failed.
        """
        plan, _ = await self._planned(task)
        return plan

    async def build(self, task: str | TeamPlan) -> BuiltTeam:
        """Plan as `plan` does, raising what it raises, and make the agents.

        Given a `TeamPlan` it calls no model, and raises `TeamConfigError` if that cannot work.
        """
        agent = self._agent_with_all_tools()
        if isinstance(task, TeamPlan):
            offer = await self._offer(agent, self._max_agents or MAX_AGENTS)
            plan, usage = _logged(within_offer(task, offer)), NO_USAGE
        else:
            plan, usage = await self._planned(task)
        # Copies, as the caller may still edit the plan.
        configs = {config.id: config.model_copy(deep=True) for config in plan.agents}
        graph, members, agents = graph_of(plan), [], []
        for member in members_of(plan):
            if member.definition and member.id in configs:
                session = self._session(agent, member.definition)
                agents.append(GeneratedAgent(session, Origin(configs[member.id], graph)))
                member = replace(member, executor=agents[-1], definition=session.definition)
            if member.role is not TeamRole.REVIEWER:
                members.append(member)
        spec = TeamSpec(
            name=plan.team_name, members=members, agent=agent, workspace=self._workspace
        )
        return BuiltTeam(plan, AgentGroup(plan.team_name, agents), agents, usage, spec)

    async def _planned(self, task: str) -> tuple[TeamPlan, Usage]:
        task = checked_text("the task", task, MAX_GOAL_CHARS)
        agent = self._agent_with_all_tools()
        offer = await self._offer(agent, self._max_agents or _DEFAULT_MAX_AGENTS)
        planner = Planner(task, agent, offer, self._temperature)
        try:
            return _logged(await planner.plan(self._budget)), planner.usage
        finally:
            self._usage += planner.usage

    def _agent_with_all_tools(self) -> Agent:
        """Return a copy of the caller's agent, with its clients, its permissions and more tools."""
        if self._agent is None:
            raise TeamConfigError('the builder has no model; call .llm("provider/name") first')
        return with_tools(self._agent, self._tools, self._workspace)

    def _models_by_name(self, agent: Agent) -> dict[str, LLMClient]:
        """Return the models on offer by name, the default first."""
        clients = parts_of(agent).clients
        choices = {getattr(clients.default, "model", "default"): clients.default}
        for model in self._models:
            client = clients.get(model)
            name = model.strip() if isinstance(model, str) else getattr(client, "model", None)
            if name is None:
                raise TeamConfigError(
                    f"a {type(client).__name__} has no name to be chosen by; "
                    "give it a `model` attribute, or name it in the Agent's model_aliases"
                )
            if choices.setdefault(checked_id("a model's name", name), client) is not client:
                raise TeamConfigError(f"two models are named {quote(name)}; leave one out")
        return choices

    async def _offer(self, agent: Agent, max_agents: int) -> Offer:
        models = tuple(self._models_by_name(agent))
        return Offer(await offered_tools(agent, self._workspace), models, max_agents)

    def _session(self, agent: Agent, planned: AgentDefinition) -> AgentSession:
        definition = self._customizer(planned)
        if not isinstance(definition, AgentDefinition):
            raise TeamConfigError(
                f"agent_customizer must return an AgentDefinition, not {type(definition).__name__};"
                " make a changed one with dataclasses.replace"
            )
        options = TeamMemberOptions(model=self._models_by_name(agent).get(definition.model or ""))
        return agent.session_for_agent(self._workspace, definition, options)


def members_of(plan: TeamPlan) -> list[MemberSpec]:
    """Describe the plan's agents, each after those that it needs, and then the built-in members."""
    graph, configs = graph_of(plan), {config.id: config for config in plan.agents}
    needs = subgraph(graph, workers_of(plan))
    members = [
        MemberSpec(
            id=id_,
            role=TeamRole.WORKER if id_ in needs else TeamRole.LEAD,
            definition=_definition_of(configs[id_]),
            needs=needs.get(id_, ()),
            concurrency=configs[id_].parameters.get("concurrency"),
        )
        for id_ in in_order(graph)
    ]
    if len(needs) == len(graph):
        members.append(built_in(TeamRole.LEAD, graph))
    return [*members, built_in(TeamRole.REVIEWER, graph)]


def _definition_of(config: GeneratedAgentConfig) -> AgentDefinition:
    return AgentDefinition(
        config.id,
        description_of(config),
        config.system_prompt or plain_system_prompt(config),
        tools=config.tool_names,
        model=config.parameters.get("model"),
        max_steps=config.parameters.get("max_steps"),
    )


def _flattened(items: Iterable[object]) -> list[Any]:
    # Not any iterable: an object with `@tool` methods may be one.
    several = (list, tuple, set, Iterator, KeysView, ValuesView)
    lists = (item if isinstance(item, several) else [item] for item in items)
    return [each for items in lists for each in items]


def _logged(plan: TeamPlan) -> TeamPlan:
    if plan.warnings and (log := logger(logging.WARNING)):
        for warning in plan.warnings:
            log.warning(warning)
    return plan
