"""`TeamPlan`: the roster that a model proposes, and that a person can read, change and save.

Also here: its dependency graph, the choice of its formation, and dropping what is not on offer.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from graphlib import CycleError, TopologicalSorter
from os import PathLike
from typing import Annotated

from pydantic import Field, PrivateAttr
from typing_extensions import TypedDict

from teamrunner.autoteam.documents import (
    MAX_AGENTS,
    AnyCase,
    Count,
    Name,
    Names,
    StrictModel,
    Text,
    at,
    read_document,
    validated,
    write_document,
)
from teamrunner.core.errors import TeamConfigError, listed
from teamrunner.core.text import quote
from teamrunner.workspace.saving import file_path

# Every agent is a key, and maps to the agents whose results it needs.
Graph = Mapping[str, Sequence[str]]


class TeamFormation(StrEnum):
    """How a `Team` shares out a task: to all at once, to each in turn, or as a lead plans."""

    PARALLEL = "parallel"
    SEQUENTIAL = "sequential"
    HIERARCHICAL = "hierarchical"


class Parameters(TypedDict, total=False):
    """An agent's model, whether it leads, its limit of steps, and its calls at once."""

    model: Name | None
    is_lead: bool
    max_steps: Count
    concurrency: Count


class GeneratedAgentConfig(StrictModel):
    """One agent of a plan. A wrong field raises pydantic's `ValidationError`.

    Attributes:
        id: Its name in the team, and in `dependencies`.
        role: The kind of work that it does. The lead reads this and `capabilities`.
        system_prompt: If it is empty, the agent is told its role and capabilities.
        tool_names: All the tools that it gets.
        parameters: Any of `model`, `is_lead`, `max_steps` and `concurrency`.
    """

    id: Name
    role: Annotated[Text, Field(min_length=1)]
    system_prompt: Text = ""
    tool_names: Names = Field(default_factory=list)
    capabilities: list[Text] = Field(default_factory=list, max_length=100)
    parameters: Parameters = Field(default_factory=Parameters)


class TeamPlan(StrictModel):
    """A roster. Change it freely: `save` and `AutoTeamBuilder.build` check it again.

    To make one with a wrong field raises pydantic's `ValidationError`.

    Attributes:
        task_description: The task that it was made for.
        reasoning: Why the model chose this roster.
        suggested_formation: What `TopologySelector` chose.
        dependencies: From an agent's id to the ids of those whose results it needs.
    """

    task_description: Text = ""
    team_name: Name = "team"
    reasoning: Text = ""
    agents: list[GeneratedAgentConfig] = Field(max_length=MAX_AGENTS)
    suggested_formation: Annotated[TeamFormation | None, AnyCase] = None
    dependencies: dict[Name, Names] = Field(default_factory=dict)

    _warnings: tuple[str, ...] = PrivateAttr(())

    @property
    def agent_count(self) -> int:
        """How many agents it has."""
        return len(self.agents)

    @property
    def has_dependencies(self) -> bool:
        """Whether any agent needs the results of another."""
        return any(self.dependencies.values())

    @property
    def warnings(self) -> tuple[str, ...]:
        """What was dropped or changed while this plan was made. They are not saved."""
        return self._warnings

    def save(self, path: str | PathLike[str]) -> None:
        """Write the plan as YAML, or as JSON to a `.json` file. It blocks while it writes.

        Raises `TeamConfigError` if the plan cannot work or the file cannot be written.
        """
        file = file_path("a saved plan", path)
        with at(file):
            write_document(file, checked_plan(self).model_dump(mode="json"))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "TeamPlan":
        """Read a saved plan, or raise `TeamConfigError` with the file and the key at fault."""
        file = file_path("a saved plan", path)
        with at(file):
            keys = read_document(file)
            if "members" in keys:
                raise TeamConfigError("is a team file, not a saved plan; read it with load_team")
            return checked_plan(keys)

    def __eq__(self, other: object) -> bool:
        """Compare the fields, and not the warnings."""
        return isinstance(other, TeamPlan) and vars(self) == vars(other)


def checked_plan(given: object) -> TeamPlan:
    """Return a copy of a plan or its keys, or raise `TeamConfigError` if it cannot work."""
    plan = validated(TeamPlan, given)
    ids = [agent.id for agent in plan.agents]
    if not ids:
        raise TeamConfigError("the plan has no agents; it needs at least one")
    if repeated := next((id_ for id_ in ids if ids.count(id_) > 1), None):
        raise TeamConfigError(f"two agents have the id {quote(repeated)}; rename one")
    if len(leads := leads_of(plan)) > 1:
        raise TeamConfigError(f"{listed(leads)} are all leads; keep one at most")
    depths(graph_of(plan))
    return plan


def add_warnings(plan: TeamPlan, *warnings: str) -> None:
    plan._warnings += warnings  # noqa: SLF001


def description_of(agent: GeneratedAgentConfig) -> str:
    skills = ", ".join(agent.capabilities)
    return f"{agent.role} ({skills})" if skills else agent.role


def leads_of(plan: TeamPlan) -> list[str]:
    return [agent.id for agent in plan.agents if agent.parameters.get("is_lead")]


def workers_of(plan: TeamPlan) -> list[str]:
    """Return those who work in a runner: all but the lead, unless it is alone."""
    leads = leads_of(plan) if len(plan.agents) > 1 else []
    return [agent.id for agent in plan.agents if agent.id not in leads]


def graph_of(plan: TeamPlan) -> dict[str, list[str]]:
    """Return the dependencies, less any on an agent itself or on one that is not in the plan."""
    ids = dict.fromkeys(agent.id for agent in plan.agents)
    return {
        id_: [n for n in dict.fromkeys(plan.dependencies.get(id_, ())) if n in ids and n != id_]
        for id_ in ids
    }


class DependencyCycle(TeamConfigError):
    """Agents wait for each other."""


def depths(graph: Graph) -> dict[str, int]:
    """Count the edges of the longest path behind each agent. A cycle is a `TeamConfigError`."""
    found: dict[str, int] = {}
    try:
        for agent in TopologicalSorter(graph).static_order():
            found[agent] = max((found[needed] + 1 for needed in graph[agent]), default=0)
    except CycleError as error:
        cycle = listed(error.args[1][1:])
        raise DependencyCycle(
            f"the dependencies form a cycle through {cycle}; take one of them out"
        ) from None
    return found


def in_order(graph: Graph) -> list[str]:
    """List each agent after those that it needs, and equals in the order given."""
    return sorted(graph, key=depths(graph).__getitem__)


def subgraph(graph: Graph, kept: Collection[str]) -> dict[str, list[str]]:
    """Leave out the other agents. Whoever needed one of them now needs what that one needed."""
    needs: dict[str, list[str]] = {}
    for agent in in_order(graph):
        reached = ([needed] if needed in kept else needs[needed] for needed in graph[agent])
        needs[agent] = list(dict.fromkeys(each for group in reached for each in group))
    return {agent: needs[agent] for agent in graph if agent in kept}


class TopologySelector:
    """Finds the formation that fits a plan."""

    @staticmethod
    def select(plan: TeamPlan) -> TeamFormation:
        """Return the formation, or raise `TeamConfigError` for a cycle.

        The plan's own suggestion counts only if its shape does not decide.
        """
        if not isinstance(plan, TeamPlan):
            raise TeamConfigError(f"select takes a TeamPlan, not {type(plan).__name__}")
        return choose_formation(plan)[0]


def choose_formation(plan: TeamPlan) -> tuple[TeamFormation, str]:
    """Return the formation of the first row that fits, and in a few words why."""
    graph, lead, suggested = graph_of(plan), bool(leads_of(plan)), plan.suggested_formation
    edges = sum(map(len, graph.values()))
    longest = max(depths(graph).values(), default=0)
    rows = (
        (len(graph) == 1, "parallel", "there is one agent"),
        (lead and edges, "hierarchical", "there is a lead, and agents depend on each other"),
        (0 < edges == longest == len(graph) - 1, "sequential", "the agents form one chain"),
        (longest >= 2, "hierarchical", "the dependencies run two or more steps deep"),
        (lead, "hierarchical", "there is a lead"),
        (not edges, "parallel", "no agent depends on another"),
        (suggested, suggested, "it was suggested, and the dependencies are one step deep"),
        (True, "parallel", "the dependencies are one step deep"),
    )
    return next((TeamFormation(str(name)), reason) for fits, name, reason in rows if fits)


@dataclass(frozen=True, slots=True)
class Offer:
    """The tools, with their descriptions, and the models that a plan may use, and its size."""

    tools: dict[str, str]
    models: tuple[str, ...]
    max_agents: int


def within_offer(given: TeamPlan, offer: Offer) -> TeamPlan:
    """Return a copy within the offer, with its formation, and a warning for each thing dropped.

    Raises `TeamConfigError` for what has no one clear fix, such as a cycle.
    """
    plan = checked_plan(given)
    graph = graph_of(plan)
    warnings = [
        f"dropped the dependencies of {quote(id_)}, which is no agent"
        if id_ not in graph
        else f"dropped the dependency of {quote(id_)} on {listed(lost)}: no such other agent"
        for id_, needs in plan.dependencies.items()
        if (lost := [needed for needed in needs if needed not in graph.get(id_, ())])
    ]
    ranked = list(dict.fromkeys([*leads_of(plan), *graph]))
    kept, dropped = set(ranked[: offer.max_agents]), ranked[offer.max_agents :]
    if dropped:
        warnings.append(f"dropped {listed(dropped)}, as max_agents is {offer.max_agents}")
    plan.agents = [agent for agent in plan.agents if agent.id in kept]
    plan.dependencies = {id_: needs for id_, needs in subgraph(graph, kept).items() if needs}
    for agent in plan.agents:
        warnings += _drop_unoffered(agent, offer)
    plan.suggested_formation = TopologySelector.select(plan)
    add_warnings(plan, *warnings)
    return plan


def _drop_unoffered(agent: GeneratedAgentConfig, offer: Offer) -> list[str]:
    warnings = []
    tools = {name: _offered(name, offer.tools) for name in agent.tool_names}
    agent.tool_names = list(dict.fromkeys(filter(None, tools.values())))
    if lost := [name for name, found in tools.items() if not found]:
        warnings.append(f"dropped {listed(lost)} from {quote(agent.id)}: no such tool is on offer")
    if wanted := agent.parameters.pop("model", None):
        if model := _offered(wanted, offer.models):
            agent.parameters["model"] = model
        else:
            warnings.append(
                f"{quote(agent.id)} gets the default model, as {quote(wanted)} is not on offer"
            )
    return warnings


def _offered(name: str, names: Collection[str]) -> str | None:
    """Find the one name that is meant, whatever its case, and a model with no provider too."""
    if name in names:
        return name
    wanted = name.casefold().removeprefix("functions.").removesuffix("()")
    alike = [each for each in names if f"/{each.casefold()}".endswith(f"/{wanted}")]
    return alike[0] if len(alike) == 1 else None
