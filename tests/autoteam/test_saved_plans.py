import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamrunner import GeneratedAgentConfig, TeamConfigError, TeamFormation, TeamPlan
from tests.autoteam.rosters import plan_of

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1"
TEXT = (FORMAT_1 / "plan.yaml").read_text()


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
