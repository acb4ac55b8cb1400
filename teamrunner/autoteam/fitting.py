"""Holding a plan, a model's or a person's, to what the operator offers."""

from collections.abc import Collection
from dataclasses import dataclass

from teamrunner.autoteam.graph import among
from teamrunner.autoteam.plan import GeneratedAgentConfig, TeamPlan, checked_plan
from teamrunner.autoteam.topology import TopologySelector
from teamrunner.core.errors import listed
from teamrunner.core.text import quote


@dataclass(frozen=True, slots=True)
class Offer:
    """What a roster may draw on. `tools` maps each name to its description."""

    tools: dict[str, str]
    models: tuple[str, ...]
    max_agents: int


def fitted(given: TeamPlan, offer: Offer) -> TeamPlan:
    """Return a copy within the offer, with its formation, and a warning for each thing dropped.

    Raises `TeamConfigError` for what has no one clear mending, such as a cycle.
    """
    plan = checked_plan(given)
    graph = plan._graph
    warnings = [
        f"dropped the dependencies of {quote(id_)}, which is no agent"
        if id_ not in graph
        else f"dropped the dependency of {quote(id_)} on {listed(lost)}: no such other agent"
        for id_, needs in plan.dependencies.items()
        if (lost := [needed for needed in needs if needed not in graph.get(id_, ())])
    ]
    ranked = list(dict.fromkeys([*plan._leads, *graph]))
    kept, dropped = set(ranked[: offer.max_agents]), ranked[offer.max_agents :]
    if dropped:
        warnings.append(f"dropped {listed(dropped)}, as max_agents is {offer.max_agents}")
    plan.agents = [agent for agent in plan.agents if agent.id in kept]
    plan.dependencies = {id_: needs for id_, needs in among(graph, kept).items() if needs}
    for agent in plan.agents:
        warnings += _equip(agent, offer)
    plan.suggested_formation = TopologySelector.select(plan)
    plan._warnings = tuple(warnings)
    return plan


def _equip(agent: GeneratedAgentConfig, offer: Offer) -> list[str]:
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
