"""`TeamPlan`: saving and loading it, its formation, and its cap."""

import json
from pathlib import Path

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamrunner import (
    GeneratedAgentConfig,
    TeamConfigError,
    TeamFormation,
    TeamPlan,
    TopologySelector,
)
from teamrunner.autoteam.plan import choose_formation
from tests.autoteam.rosters import Model, builder, plan_of

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1"
TEXT = (FORMAT_1 / "plan.yaml").read_text()
PARALLEL, SEQUENTIAL, HIERARCHICAL = TeamFormation
CHAIN = {"c": "b", "a": "", "b": "a"}
FAN_IN = {"a": "", "b": "", "c": "ab"}


@pytest.mark.parametrize("name", ["plan.yaml", "plan.json"])
def test_format_1_is_read_and_written(name, tmp_path):
    plan = TeamPlan.load(FORMAT_1 / name)
    assert (plan.team_name, plan.agent_count, plan.has_dependencies) == ("guides", 3, True)
    assert plan.suggested_formation is TeamFormation.HIERARCHICAL
    assert plan.dependencies == {"writer": ["finder"]}
    assert plan.agents[0] == GeneratedAgentConfig(
        id="finder",
        role="Finds and checks facts",
        system_prompt="You find facts.\nGive a source for each.",
        tool_names=["search"],
        capabilities=["research", "fact checking"],
        parameters={"model": "ollama/fast", "max_steps": 5, "concurrency": 2},
    )
    assert plan.agents[2].parameters["is_lead"] is True
    plan.save(tmp_path / name)
    assert (tmp_path / name).read_text() == (FORMAT_1 / name).read_text()


@pytest.mark.parametrize("name", ["plan.yaml", "plan.json"])
def test_a_bom_crlf_and_stray_spaces_change_nothing(name, tmp_path):
    text = (FORMAT_1 / name).read_text().replace("\n", " \t\r\n")
    (tmp_path / name).write_bytes(f"\ufeff\r\n{text}".encode())
    assert TeamPlan.load(tmp_path / name) == TeamPlan.load(FORMAT_1 / name)


PIECES = [
    "null",
    "no",
    "1.0",
    "~",
    ": ",
    " #",
    "\n",
    " ",
    "\t",
    "\r",
    "\x85",
    "\u2028",
    "\xa0",
    "🐝",
]


TEXTS = st.lists(st.sampled_from([*PIECES, "word " * 30]) | st.text(max_size=3)).map("".join)


@pytest.mark.slow
@given(TEXTS, st.sampled_from(["plan.yaml", "plan.json"]))
def test_any_text_survives_saving(tmp_path_factory, text, name):
    agent = GeneratedAgentConfig(id="null", role="a", system_prompt=text, capabilities=[text])
    plan = TeamPlan(task_description=text, agents=[agent], dependencies={"null": []})
    plan.save(path := tmp_path_factory.getbasetemp() / name)
    assert TeamPlan.load(path) == plan


def test_json_that_another_program_escaped_is_read(tmp_path):
    keys = {"agents": [{"id": 1, "role": "🐝"}]}
    (tmp_path / "plan.json").write_text(json.dumps(keys, indent="\t"))
    assert TeamPlan.load(tmp_path / "plan.json").agents == [GeneratedAgentConfig(id="1", role="🐝")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 2", 'version: this teamrunner reads format 1, not "2"'),
        ("tool_names: [s", "tool_name: [s", 'agents[0]: no key "tool_name"; did you mean "tool_n'),
        ("is_lead", "islead", 'agents[2].parameters: no key "islead"; did you mean "is_lead"?'),
        ("hierarchical", "hierarchy", 'suggested_formation: no choice "hierarchy"; did you mean'),
        ("  role: Writes prose\n", "", 'agents[1]: the key "role" is missing'),
        ("id: writer", "id: finder", 'two agents have the id "finder"'),
        ("parameters: {}", "parameters: {is_lead: yes}", '"writer", "editor" are all leads'),
        ("  writer: [finder]", "  writer: finder\n  finder: writer", "the dependencies form a cy"),
        ("agents:", "members:", "is a team file, not a saved plan"),
        (TEXT, "", "is empty"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, old, new, message):
    (path := tmp_path / "plan.yaml").write_text(TEXT.replace(old, new))
    with pytest.raises(TeamConfigError) as raised:
        TeamPlan.load(path)
    assert str(raised.value).startswith(f"{path}: {message}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"agents": [{"id": "a", "role": "b"}', "cut off"),
        ('{"agents": [], "agents": [1]}', "two values"),
        (TEXT, "not one JSON object"),
    ],
    ids=["cut off", "repeated key", "yaml"],
)
def test_broken_json_is_refused(tmp_path, text, message):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(TeamConfigError, match=message):
        TeamPlan.load(tmp_path / "plan.json")


@pytest.mark.slow
def test_a_plan_that_could_not_be_loaded_does_not_replace_a_saved_one(tmp_path):
    plan, path = plan_of({"a": ""}), tmp_path / "plan.yaml"
    plan.save(path)
    plan.agents[0].parameters["is_leed"] = True
    with pytest.raises(TeamConfigError, match='did you mean "is_lead"'):
        plan.save(path)
    large = plan_of({f"a{n}": "" for n in range(11)})
    for agent in large.agents:
        agent.system_prompt = "x" * 100_000
    with pytest.raises(TeamConfigError, match="over 1,000,000 bytes"):
        large.save(path)
    assert TeamPlan.load(path) == plan_of({"a": ""})


def test_a_path_that_will_not_do_is_named(tmp_path):
    with pytest.raises(TeamConfigError, match=r"plan\.yaml: cannot be written"):
        plan_of({"a": ""}).save(tmp_path / "missing" / "plan.yaml")
    with pytest.raises(TeamConfigError, match=r"plan\.yaml: cannot be read"):
        TeamPlan.load(tmp_path / "plan.yaml")
    with pytest.raises(TeamConfigError, match="a saved plan needs the path of a file"):
        TeamPlan.load(None)


def test_a_plan_of_too_many_values_to_load_is_not_saved(tmp_path, monkeypatch):
    plan = TeamPlan.load(FORMAT_1 / "plan.yaml")
    (path := tmp_path / "plan.yaml").write_text("the old plan")
    monkeypatch.setattr("teamrunner.agents.files.bounded_yaml.MAX_VALUES", 40)
    with pytest.raises(TeamConfigError, match=r"would not load again.* over 40 values"):
        plan.save(path)
    assert path.read_text() == "the old plan"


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


@pytest.mark.slow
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
