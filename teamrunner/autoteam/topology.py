"""Choosing a plan's formation from its shape."""

from teamrunner.autoteam.graph import depths
from teamrunner.autoteam.plan import TeamFormation, TeamPlan
from teamrunner.core.errors import TeamConfigError


class TopologySelector:
    """Finds the formation that fits a plan."""

    @staticmethod
    def select(plan: TeamPlan) -> TeamFormation:
        """Return the formation, or raise `TeamConfigError` for a cycle.

        The plan's own suggestion counts only if its shape does not decide.
        """
        if not isinstance(plan, TeamPlan):
            raise TeamConfigError(f"select takes a TeamPlan, not {type(plan).__name__}")
        return first_fit(plan)[0]


def first_fit(plan: TeamPlan) -> tuple[TeamFormation, str]:
    """Return the formation, and in a few words why."""
    graph, lead, suggested = plan._graph, bool(plan._leads), plan.suggested_formation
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
