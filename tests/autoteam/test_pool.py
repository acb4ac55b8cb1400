"""The tools and permissions that generated agents get."""

import json
import re
import sys
from dataclasses import replace

import pytest

from teamrunner import (
    Agent,
    MCPServer,
    Message,
    Permissions,
    TeamConfigError,
    Tool,
    ToolCall,
    tool,
)
from tests.autoteam.rosters import (
    PAIR,
    Model,
    agent,
    builder,
    roster,
    search,
    text_of,
)
from tests.tools import mcp_server

pytestmark = pytest.mark.anyio


CLOCK = Tool("clock", "Tell the time.", {"type": "object", "properties": {}}, lambda: "noon")


class Shelf:
    @tool
    def borrow(self, title: str) -> str:
        """Borrow a book."""
        return title


def offered(model):
    return re.findall(r"^(\w+): ", text_of(model.asked["roster"][0]), re.MULTILINE)


def calling(name, **arguments):
    """Work that calls one tool, and answers with what came of it."""

    def work(request):
        if (last := request.messages[-1]).role == "tool":
            return last.text
        return Message("assistant", "", (ToolCall("1", name, json.dumps(arguments)),))

    return work


async def test_every_kind_of_tool_joins_one_pool(tmp_path):
    model = Model(roster(agent("a", tool_names=["echo"])))
    model.work = calling("echo", text="over MCP")
    server = MCPServer.stdio([sys.executable, mcp_server.__file__])
    bell = Tool("bell", "Ring.", {"type": "object", "properties": {}}, lambda: "ding")
    made = builder(Agent(model, tools=[search])).workspace(tmp_path).tools([Shelf()], server)
    built = await made.dynamic_tools(iter([CLOCK])).dynamic_tool(bell).build("a task")

    assert {"search", "borrow", "clock", "bell", "echo", "read", "bash"} <= {*offered(model)}
    assert (await built.runner().run_until_done("a goal")).output == "over MCP"
    assert [each.name for each in model.asked["work"][0].tools] == ["echo", "read_cut"]


async def test_two_tools_of_one_name_are_refused_before_any_call(tmp_path):
    model = Model(PAIR)
    read = Tool("read", "", {"type": "object", "properties": {}}, print)
    for made, name in [
        (builder(model).tools(search).tools(search), "search"),
        (builder(Agent(model, tools=[CLOCK])).dynamic_tool(CLOCK), "clock"),
        (builder(model).workspace(tmp_path).dynamic_tool(read), "read"),
    ]:
        with pytest.raises(TeamConfigError, match=f'"{name}"'):
            await made.plan("a task")
    assert model.calls == 0


async def test_the_operators_agent_gains_no_tools():
    model = Model(PAIR)
    own = Agent(model)
    await builder(own).tools(search).build("a task")
    await builder(own).plan("a task")
    assert "<tools>" not in text_of(model.asked["roster"][1])


async def test_an_agent_has_no_tool_outside_its_list(tmp_path):
    model = Model(roster(agent("a", tool_names=["search"]), agent("b")))
    built = await builder(model).workspace(tmp_path).tools(search).build("a task")
    model.work = calling("write", path="out.txt", content="x")
    assert 'no tool "write"' in await built.group["a"].execute("go")
    model.work = "done"
    await built.group["b"].execute("go")

    assert [[each.name for each in asked.tools] for asked in model.asked["work"]] == [
        ["search", "read_cut"],
        ["search", "read_cut"],
        [],
    ]
    assert not any(tmp_path.iterdir())


async def test_neither_a_roster_nor_a_customizer_passes_the_operators_permissions(tmp_path):
    wish = agent("a", tool_names=["write", "bash"], permissions={"allow": ["write", "bash"]})
    model = Model(roster(wish))
    model.work = calling("write", path="secret.txt", content="x")
    own = Agent(model, permissions=Permissions(deny=["bash", "write(secret.txt)"]))
    made = builder(own).workspace(tmp_path)
    made.agent_customizer(lambda each: replace(each, permissions=Permissions(allow=["write"])))
    built = await made.build("a task")

    assert "bash" not in offered(model)
    assert built.plan.agents[0].tool_names == ["write"]
    assert (await built.agents[0].execute("go")).startswith("Refused")
    assert not any(tmp_path.iterdir())


async def test_the_customizer_sees_each_agent_and_leaves_the_plan_alone():
    made = builder(Model(PAIR)).agent_customizer(lambda d: replace(d, name="x", prompt=d.name))
    built = await made.build("a task")
    assert [(each.id, each.definition.prompt) for each in built.agents] == [
        ("finder", "finder"),
        ("writer", "writer"),
    ]
    assert built.plan.agents[0].system_prompt == "You are role of writer."
    with pytest.raises(TeamConfigError, match="must return an AgentDefinition, not NoneType"):
        await made.agent_customizer(lambda definition: None).build(built.plan)
