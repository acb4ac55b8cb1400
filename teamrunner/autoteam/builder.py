"""From one sentence to a team."""

import logging
from collections.abc import Callable, Iterable, Iterator, KeysView, ValuesView
from copy import copy
from pathlib import Path
from typing import Any, Self, TypeAlias

from teamrunner.agents.agent import Agent
from teamrunner.agents.definition import AgentDefinition
from teamrunner.agents.equipment import Equipment
from teamrunner.agents.options import Model, TeamMemberOptions, Workspace, checked_workspace
from teamrunner.agents.session import AgentSession
from teamrunner.autoteam.built import AgentGroup, BuiltTeam, GeneratedAgent
from teamrunner.autoteam.fields import MAX_AGENTS
from teamrunner.autoteam.fitting import Offer, fitted
from teamrunner.autoteam.graph import in_order
from teamrunner.autoteam.plan import GeneratedAgentConfig, TeamPlan
from teamrunner.autoteam.planner import Planner
from teamrunner.autoteam.prompts import plain_system_prompt
from teamrunner.calls.executor import Resources
from teamrunner.calls.log import logger
from teamrunner.core.budget import Budget
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import (
    MAX_GOAL_CHARS,
    check_count,
    check_temperature,
    checked_id,
    checked_text,
)
from teamrunner.core.text import quote
from teamrunner.core.usage import NO_USAGE, Usage
from teamrunner.llm.protocol import LLMClient
from teamrunner.runner.request import checked_budget
from teamrunner.tools.tool import Tool

Customizer = Callable[[AgentDefinition], AgentDefinition]

_DEFAULT_MAX_AGENTS = 10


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
        maker = self._maker()
        if isinstance(task, TeamPlan):
            plan = _logged(fitted(task, await self._offer(maker, self._max_agents or MAX_AGENTS)))
            usage = NO_USAGE
        else:
            plan, usage = await self._planned(task)
        graph, configs = plan._graph, {config.id: config for config in plan.agents}
        agents = [
            GeneratedAgent(self._session(maker, configs[id_]), configs[id_], graph)
            for id_ in in_order(graph)
        ]
        group = AgentGroup(plan.team_name, agents)
        return BuiltTeam(plan, group, agents, usage, plan._workers, maker, self._workspace)

    async def _planned(self, task: str) -> tuple[TeamPlan, Usage]:
        task = checked_text("the task", task, MAX_GOAL_CHARS)
        maker = self._maker()
        offer = await self._offer(maker, self._max_agents or _DEFAULT_MAX_AGENTS)
        planner = Planner(task, maker, offer, self._temperature)
        try:
            return _logged(await planner.plan(self._budget)), planner.usage
        finally:
            self._usage += planner.usage

    def _maker(self) -> Agent:
        """Return the operator's agent, with its own clients and permissions and the whole pool."""
        if self._agent is None:
            raise TeamConfigError('the builder has no model; call .llm("provider/name") first')
        own, maker = self._agent._equipment, copy(self._agent)
        pool = [*own.pool.tools, *own.pool.servers, *self._tools]
        maker._equipment = Equipment(pool, own._permissions, own._approver)
        if self._workspace:
            maker._equipment.check_room_for_workspace_tools()
        return maker

    def _choices(self, maker: Agent) -> dict[str, LLMClient]:
        """Return the models on offer by name, the default first."""
        default = maker._clients.default
        choices = {getattr(default, "model", "default"): default}
        for model in self._models:
            client = maker._clients.get(model)
            name = model.strip() if isinstance(model, str) else getattr(client, "model", None)
            if name is None:
                raise TeamConfigError(
                    f"a {type(client).__name__} has no name to be chosen by; "
                    "give it a `model` attribute, or name it in the Agent's model_aliases"
                )
            if choices.setdefault(checked_id("a model's name", name), client) is not client:
                raise TeamConfigError(f"two models are named {quote(name)}; leave one out")
        return choices

    async def _offer(self, maker: Agent, max_agents: int) -> Offer:
        models = tuple(self._choices(maker))
        async with Resources() as resources:
            everything = AgentDefinition("pool")
            outfit = await maker._equipment.open(everything, self._workspace, (), resources)
            tools = {tool.name: tool.description for tool in outfit(self._workspace).schemas}
        return Offer(tools, models, max_agents)

    def _session(self, maker: Agent, config: GeneratedAgentConfig) -> AgentSession:
        definition = self._customizer(
            AgentDefinition(
                config.id,
                config._description,
                config.system_prompt or plain_system_prompt(config),
                tools=config.tool_names,
                model=config.parameters.get("model"),
                max_steps=config.parameters.get("max_steps"),
            )
        )
        if not isinstance(definition, AgentDefinition):
            raise TeamConfigError(
                f"agent_customizer must return an AgentDefinition, not {type(definition).__name__};"
                " make a changed one with dataclasses.replace"
            )
        options = TeamMemberOptions(model=self._choices(maker).get(definition.model or ""))
        return maker.session_for_agent(self._workspace, definition, options)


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
