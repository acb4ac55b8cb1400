import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamrunner import TeamConfigError, TeamFormation, TopologySelector
from teamrunner.autoteam.plan import choose_formation
from tests.autoteam.rosters import Model, builder, plan_of

PARALLEL, SEQUENTIAL, HIERARCHICAL = TeamFormation
CHAIN = {"c": "b", "a": "", "b": "a"}
FAN_IN = {"a": "", "b": "", "c": "ab"}


@pytest.mark.parametrize(
    ("graph", "lead", "suggested", "formation", "reason"),
    [
        ({"a": ""}, "a", HIERARCHICAL, PARALLEL, "one agent"),
        (CHAIN, "a", SEQUENTIAL, HIERARCHICAL, "a lead, and agents depend"),
        (CHAIN, None, PARALLEL, SEQUENTIAL, "one chain"),
        ({"a": "", "b": "a"}, None, PARALLEL, SEQUENTIAL, "one chain"),
        (CHAIN | {"d": ""}, None, PARALLEL, HIERARCHICAL, "two or more steps"),
        (CHAIN | {"c": "ab"}, None, SEQUENTIAL, HIERARCHICAL, "two or more steps"),
        ({"a": "", "b": "a", "c": "a", "d": "bc"}, None, None, HIERARCHICAL, "two or more steps"),
        ({"a": "", "b": ""}, "b", PARALLEL, HIERARCHICAL, "there is a lead"),
        ({"a": "", "b": ""}, None, SEQUENTIAL, PARALLEL, "no agent depends"),
        (FAN_IN, None, HIERARCHICAL, HIERARCHICAL, "suggested"),
        (FAN_IN, None, SEQUENTIAL, SEQUENTIAL, "suggested"),
        (FAN_IN, None, None, PARALLEL, "one step deep"),
        ({"a": "a", "b": "x"}, None, SEQUENTIAL, PARALLEL, "no agent depends"),
    ],
)
def test_the_first_row_that_fits_gives_the_formation(graph, lead, suggested, formation, reason):
    plan = plan_of(graph, lead, suggested_formation=suggested)
    assert TopologySelector.select(plan) is formation
    assert reason in choose_formation(plan)[1]


def test_only_a_plan_has_a_formation():
    with pytest.raises(TeamConfigError, match="takes a TeamPlan, not dict"):
        TopologySelector.select({})


def test_a_cycle_has_no_formation():
    with pytest.raises(TeamConfigError, match="cycle through"):
        TopologySelector.select(plan_of({"a": "b", "b": "a"}))


@st.composite
def graphs(draw):
    """An acyclic graph whose agents are listed in no helpful order."""
    ids = [f"a{n}" for n in range(draw(st.integers(1, 12)))]
    graph = {id_: [other for other in ids[:n] if draw(st.booleans())] for n, id_ in enumerate(ids)}
    return {id_: graph[id_] for id_ in draw(st.permutations(ids))}


def behind(graph, start):
    found, waiting = set(), list(graph.get(start, ()))
    while waiting:
        if (id_ := waiting.pop()) not in found:
            found.add(id_)
            waiting += graph.get(id_, ())
    return found


@given(graphs(), st.integers(1, 12), st.data())
def test_the_cap_keeps_the_lead_and_exactly_the_order_among_those_kept(graph, cap, data):
    lead = data.draw(st.sampled_from([None, *graph]))
    built = anyio.run(builder(Model()).max_agents(cap).build, plan_of(graph, lead))

    kept, capped = {agent.id for agent in built.plan.agents}, built.plan.dependencies
    assert len(kept) == min(cap, len(graph))
    assert lead is None or lead in kept
    assert kept >= {*capped, *(id_ for needs in capped.values() for id_ in needs)}
    order = [agent.id for agent in built.agents]
    for id_ in kept:
        assert id_ not in behind(capped, id_)
        assert behind(capped, id_) == behind(graph, id_) & kept
        assert behind(capped, id_) <= set(order[: order.index(id_)])
    assert bool(built.plan.warnings) == (cap < len(graph))
