"""Who needs whose results. In a graph, every agent is a key and maps to those that it needs."""

from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from teamrunner.core.errors import TeamConfigError, listed

Graph = Mapping[str, Sequence[str]]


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


def among(graph: Graph, kept: Collection[str]) -> dict[str, list[str]]:
    """Leave out the other agents. Whoever needed one of them now needs what that one needed."""
    needs: dict[str, list[str]] = {}
    for agent in in_order(graph):
        reached = ([needed] if needed in kept else needs[needed] for needed in graph[agent])
        needs[agent] = list(dict.fromkeys(each for group in reached for each in group))
    return {agent: needs[agent] for agent in graph if agent in kept}
