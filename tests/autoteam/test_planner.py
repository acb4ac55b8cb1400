"""Reading the rosters that models write."""

import json
import logging

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamrunner import LLMResponse, Message, PlanError, TeamFormation, TeamPlan
from tests.autoteam.rosters import CALL, Model, agent, builder, roster, text_of

pytestmark = pytest.mark.anyio
GOOD = roster(agent("a"), agent("b", "a"))
A, B = {"id": "a", "role": "A"}, {"id": "b", "role": "B"}


def search(query: str) -> str:
    """Search the web."""
    return query


async def planned(reply):
    model = Model(reply)
    plan = await builder(model).tools(search).plan("a task")
    assert len(model.asked["roster"]) == 1
    return plan


@pytest.mark.parametrize(
    "reply",
    [
        GOOD,
        f"Here is the team:\n```json\n{GOOD}\n```\nGood luck!",
        f'<think>Perhaps {{"agents": []}}</think>{GOOD}',
        f"Perhaps {roster(A)}\n</think>\n{GOOD}",
        f"{GOOD}\n{GOOD}",
        "{'agents': [{'id': 'a', 'role': 'A',}, {id: 'b', role: 'B', dependencies: ['a']}],}",
        json.dumps({"plan": json.loads(GOOD)}),
        json.dumps({"team": json.loads(GOOD)}),
        json.dumps({"team": {"agents": [A, B]}, "dependencies": {"b": ["a"]}}),
        json.dumps({"team": {"Members": [A, B | {"needs": [{"agent_id": "a"}]}]}}),
        json.dumps([A, B | {"depends_on": "a"}]),
        json.dumps({"agents": [A, B], "dependencies": {"b": ["a"], "a": None}}),
        json.dumps({"agents": [A, B], "dependencies": [{"agent_id": "b", "depends_on": ["a"]}]}),
        json.dumps({"Agents": {"a": {"role": "A"}, "b": {"role": "B", "dependsOn": [" A "]}}}),
        json.dumps({"members": [{"name": "a"}, {"role": "B", "needs": ["a", "a", "none"]}]}),
        json.dumps({"agents": ["a", "b"], "dependencies": {"b": "a"}}),
        roster(agent("a", role="Fact Finder"), agent("b", "fact_finder")),
        roster(agent("a", parameters={"is_lead": "false", "model": "none"}), agent("b", "a")),
    ],
)
async def test_a_roster_with_one_clear_meaning_costs_no_second_call(reply):
    plan = await planned(reply)
    assert [each.id for each in plan.agents] == ["a", "b"]
    assert plan.dependencies == {"b": ["a"]}
    assert plan.suggested_formation is TeamFormation.SEQUENTIAL
    assert plan.warnings == ()


async def test_ids_are_made_safe_and_unique_and_dependencies_follow_them():
    ids = ["../Data Miner!", "C++", "C#", "c-2", "???", 7, "x" * 500, "作家\n\x1b[2J"]
    plan = await planned(roster(*(agent(id_, role="!") for id_ in ids), agent("z", "C#", 7)))
    made = [each.id for each in plan.agents]
    assert made == ["data-miner", "c", "c-3", "c-2", "agent", "7", "x" * 48, "作家-2j", "z"]
    assert plan.dependencies == {"z": ["c-3", "7"]}


async def test_a_name_that_two_agents_bear_means_both():
    plan = await planned(roster(agent("writer"), agent("writer"), agent("editor", "writer")))
    assert plan.dependencies == {"editor": ["writer", "writer-2"]}


async def test_unknown_tools_models_and_dependencies_are_dropped_with_warnings(caplog):
    first = agent("a", "ghost", "a", tool_names="Search, bash", parameters={"model": "openai/big"})
    with caplog.at_level(logging.WARNING, "teamrunner"):
        plan = await planned(roster(first, dependencies={"nobody": ["a"]}, lead="boss"))
    assert plan.agents[0].tool_names == ["search"]
    assert plan.agents[0].parameters == {}
    assert not plan.has_dependencies
    for name in ("ghost", "bash", "openai/big", "nobody", "boss"):
        assert sum(f'"{name}"' in warning for warning in plan.warnings) == 1
        assert name in caplog.text


async def test_a_model_cannot_grant_itself_steps_or_concurrency():
    plan = await planned(roster(agent("a", parameters={"max_steps": 999, "concurrency": 99})))
    assert plan.agents[0].parameters == {}


@pytest.mark.parametrize(
    "reply",
    [
        roster(A, B | {"parameters": {"is_lead": True}}),
        roster(A, B | {"isLead": "Yes"}),
        roster(A, B, lead="B"),
    ],
)
async def test_a_lead_is_found_however_it_is_marked(reply):
    assert [each.parameters for each in (await planned(reply)).agents] == [{}, {"is_lead": True}]


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("The answer is 42.", 'no JSON object with an "agents" list'),
        ("", "no JSON object"),
        ("{}", "no JSON object"),
        ("null", "no JSON object"),
        ('{"agents": []}', "at least one agent"),
        ('{"agents": 3}', "must be a list"),
        (GOOD[:-20], "cut off"),
        (LLMResponse(Message("assistant", GOOD), CALL, "length"), "cut off"),
        (LLMResponse(Message("assistant", "No."), CALL, "refusal"), "the model refused: No."),
        (f"{GOOD} or {roster(A)}", "more than one roster"),
        (roster(A, {"id": {"x": 1}}), 'agent 2: it needs an "id" and a "role"'),
        (roster(A, None), "agent 2: it must be an object"),
        (roster(A | {"tool_names": [["search"]]}), '"tool_names" must hold only names'),
        (roster(agent("a", "b"), agent("b", "a")), "cycle through"),
        (roster(A | {"is_lead": True}, B | {"is_lead": True}), '"a", "b" are all leads'),
        (roster(A, B, dependencies=[["a", "b"]]), 'its own "dependencies"'),
        (roster(A, B, dependencies=[{"from": "a", "to": "b"}]), 'its own "dependencies"'),
        (roster(*[A] * 201), "far too many"),
        ('{"agents": ' + "[" * 100 + "]" * 100 + "}", "nested"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_the_rest_goes_back_with_the_reason_and_three_tries_are_all(reply, reason):
    model = Model(reply, GOOD)
    assert (await builder(model).plan("a task")).agent_count == 2
    assert reason in text_of(model.asked["roster"][1]).partition("<reason>")[2]

    model = Model(reply)
    with pytest.raises(PlanError, match="no usable roster in 3 tries") as raised:
        await builder(model).plan("a task")
    assert reason in str(raised.value)
    assert model.calls == 3


async def test_after_a_cycle_the_model_is_asked_for_stages_which_cannot_form_one():
    stages = {"d": 7, "a": 1, "b": "1", "c": 2}
    staged = roster(*(agent(id_, stage=stage) for id_, stage in stages.items()))
    model = Model(roster(agent("a", "b"), agent("b", "a")), staged)
    plan = await builder(model).plan("a task")
    assert plan.dependencies == {"c": ["a", "b"], "d": ["c"]}
    first, second = (json.dumps(request.output_schema) for request in model.asked["roster"])
    assert ('"stage"' in first, '"stage"' in second) == (False, True)
    assert '"dependencies"' not in second


async def test_the_default_cap_is_ten_and_keeps_a_lead_that_is_listed_last():
    workers = [agent(f"w{n}") for n in range(12)]
    plan = await planned(roster(*workers, agent("boss", is_lead=True)))
    assert [each.id for each in plan.agents] == [*(f"w{n}" for n in range(9)), "boss"]
    assert plan.warnings == ('dropped "w9", "w10", "w11", as max_agents is 10',)


KEYS = st.sampled_from(
    "id role name tools capabilities dependencies parameters is_lead model system_prompt".split()  # noqa: SIM905
)


TEXTS = st.sampled_from(["a", "b", "", " ", "\ud800", "\x1f", "x,\x00"]) | st.text(max_size=5)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=6,
)


@pytest.mark.slow
@given(st.lists(st.dictionaries(KEYS, VALUES), max_size=3), st.none() | VALUES, VALUES)
def test_any_reply_gives_a_plan_that_can_be_kept_or_a_plan_error(
    tmp_path_factory, agents, dependencies, name
):
    reply = roster(*agents, dependencies=dependencies, team_name=name, reasoning=name)
    try:
        plan = anyio.run(builder(Model(reply)).build, "a task").plan
    except PlanError:
        return
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    plan.save(path)
    assert TeamPlan.load(path) == plan
