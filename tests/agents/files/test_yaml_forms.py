import pytest

from teamrunner.agents.definition import AgentDefinition
from teamrunner.tools.permissions import Permissions

CREW = """
scout: &base
  role: >
    {topic} Scout
  goal: Find sources
  backstory: You read widely.
  llm: openai/gpt-5.4-mini
  max_iter: 7
  tools: [search]
writer:
  <<: *base
  role: Writer
broken:
  role: Broken
  max_iter: lots
plain:
  role: Plain
"""


def test_our_own_form_holds_every_field(load):
    report = load(
        "description: Writes docs\nprompt: |\n  One\n  Two\nmodel: haiku\nmax_steps: 5\n"
        "tools: [Read, write, search]\npermissions:\n  allow: [write(docs/**)]\n  deny: bash\n",
        "scribe.yml",
    )
    permissions = Permissions(allow=["write(docs/**)"], deny=["bash"])
    tools = ("read", "write", "search")
    options = {"tools": tools, "permissions": permissions, "model": "haiku", "max_steps": 5}
    assert report.loaded == (AgentDefinition("scribe", "Writes docs", "One\nTwo", **options),)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt: x\npermisions: {}", 'did you mean "permissions"'),
        ("prompt: x\npermissions: {denny: [bash]}", 'did you mean "deny"'),
        ("prompt: x\npermissions: [bash]", "allow, ask, deny and only lists"),
        ("prompt: x\npermissions:\n  deny:\n  - bash(echo a: b)", "put the rule in quotes"),
        ("prompt: x\npermissions: {deny: ['bash(rm']}", "cannot be read"),
        ("prompt: x\ntools: [bash(ls)]", "under permissions"),
        ("prompt: x\nprompt: y", "given twice"),
        ("name: CI\non: push\njobs: {}", "not an agent definition"),
        ("research:\n  description: Look\n  agent: scout", "not an agent definition"),
        ("- a", "not an agent definition"),
        ("", "not an agent definition"),
    ],
)
def test_a_mistake_or_another_kind_of_yaml_gives_no_agent(refusal, text, cause):
    assert cause in refusal(text, "a.yaml")


def test_a_crew_gives_each_of_its_agents_and_a_bad_one_stops_no_other(load):
    report = load(CREW, "agents.yaml")
    scout, writer, plain = report.loaded
    assert scout == AgentDefinition(
        "scout",
        "{topic} Scout: Find sources",
        "Your role: {topic} Scout\n\nYou read widely.\n\nYour goal: Find sources",
        tools=["search"],
        model="openai/gpt-5.4-mini",
        max_steps=7,
    )
    assert (writer.description, writer.max_steps) == ("Writer: Find sources", 7)
    assert plain.tools == ()
    assert report.skipped[0].cause.startswith('"broken": max_iter must be')
    assert report.warnings[0].endswith('"scout": placeholders are not filled in: "{topic}"')
