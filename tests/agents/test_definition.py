from dataclasses import FrozenInstanceError

import pytest

from teamrunner.agents.definition import AgentDefinition
from teamrunner.core.errors import TeamConfigError
from teamrunner.tools.permissions import Permissions


def test_tools_become_a_tuple_without_repeats():
    assert AgentDefinition("a", tools=["read", "grep", "read"]).tools == ("read", "grep")


def test_no_tools_is_not_all_tools():
    assert AgentDefinition("a", tools=[]).tools == ()
    assert AgentDefinition("a").tools is None


def test_a_definition_is_a_frozen_value():
    one, two = (
        AgentDefinition("a", tools=["x"], permissions=Permissions(deny=["x"])) for _ in "12"
    )
    assert len({one, two}) == 1
    with pytest.raises(FrozenInstanceError):
        one.name = "b"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"name": ""}, "name is empty"),
        ({"name": "a\nb"}, "one printable line"),
        ({"description": None}, "description must be text"),
        ({"prompt": "x" * 1_000_001}, "shorten it"),
        ({"tools": "read"}, "list of names"),
        ({"tools": [1]}, "tool's name must be text"),
        ({"tools": ["x"] * 1_001}, "1,000 or fewer"),
        ({"permissions": {"deny": ["bash"]}}, "permissions must be"),
        ({"model": " "}, "model is empty"),
        ({"max_steps": 0}, "from 1 up"),
        ({"max_steps": True}, "from 1 up"),
    ],
)
def test_a_value_that_cannot_work_is_refused(values, message):
    with pytest.raises(TeamConfigError, match=message):
        AgentDefinition(**{"name": "a"} | values)
