"""Whole collections load with their tools and prompts, however an editor saved them."""

import re

import pytest

from teamrunner.agents.registry import AgentRegistry
from teamrunner.core.tool_schema import BUILT_IN
from teamrunner.tools.permissions import Permissions, ToolRules

OURS = {
    "loose.md": "---\nname: loose\ndescription: Use on: 'audit'\ntools: Read, Grep, WebFetch\n"
    "model: sonnet\n---\n\nAudit {it}.\n\n---\n\nThen report.\n",
    "none.md": "---\nname: none\ndescription: >\n  Thinks\n  only\ntools: []\n---\nThink.\n",
    "plan.agent.md": "---\nname: Plan Maker\ntools: [\n  'search',\n  'edit/editFiles'\n]\n"
    "mcp-servers:\n  db:\n    tools: ['*']\n---\nPlan.\n",
    "guard.md": "---\n# A comment\nname: guard\ntools:\n  read: true\n  bash: false\n"
    'permissions:\n  edit:\n    "**/*.key": "deny"\n---\nGuard.\n',
}


def spaced(text):
    _, header, body = re.split(r"(?m)^---$", text, maxsplit=2)
    return "\n --- " + header.replace("\n", "  \n") + "--- \t" + body + "\n\n"


SAVED = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "trailing spaces": spaced,
    "space before tools": lambda text: text.replace("\ntools:", "\n tools:", 1),
    "all": lambda text: "\ufeff" + spaced(text).replace("\n", "\r\n"),
}


@pytest.fixture(params=["ours", "outside"])
def folder(request, tmp_path, outside_data):
    if request.param == "outside":
        return outside_data("agent-files")
    (tmp_path / "ours").mkdir()
    for name, text in OURS.items():
        (tmp_path / "ours" / name).write_text(text)
    return tmp_path / "ours"


def test_every_definition_loads_with_its_prompt_and_tools_whole(folder):
    registry = AgentRegistry()
    report = registry.load(folder)
    assert report.skipped == ()
    assert {registry.source(each.name) for each in report.loaded} == set(folder.rglob("*.md"))
    for definition in report.loaded:
        text = registry.source(definition.name).read_text(encoding="utf-8")
        _, header, body = re.split(r"(?m)^---$", text, maxsplit=2)
        assert definition.prompt == body.strip()

        value = re.search(r"(?ms)^tools:(.*?)(?=^\w|\Z)", header)
        if switches := re.findall(r"(\w+): (true|false)", value[1] if value else ""):
            for tool, state in switches:
                rules = ToolRules(definition.permissions or Permissions(), tool)
                assert tool not in BUILT_IN or rules.denies_all == (state == "false")
        elif value:
            written = set(re.findall(r"\w[\w./*-]*", value[1]))
            assert set(definition.tools) & set(BUILT_IN) == meant(written, definition, registry)
            assert {w for w in written if w.lower() not in (*BUILT_IN, *ALIASES)} <= {
                *definition.tools
            }
        else:
            assert definition.tools is None


ALIASES = {
    "search": "glob grep",
    "codebase": "read glob grep",
    "read/readfile": "read",
    "edit/editfiles": "write edit",
    **dict.fromkeys(["shell", "execute", "runcommands", "execute/runinterminal"], "bash"),
}


def meant(written, definition, registry):
    aliases = dict(ALIASES)
    if registry.source(definition.name).name.endswith(".agent.md"):
        aliases["edit"] = "write edit"
    named = {tool for name in written for tool in aliases.get(name.lower(), name.lower()).split()}
    return named & set(BUILT_IN)


@pytest.mark.parametrize("save", SAVED.values(), ids=list(SAVED))
@pytest.mark.slow
def test_a_copy_saved_another_way_reads_the_same(folder, tmp_path, save):
    for path in folder.rglob("*.md"):
        copy = tmp_path / "copy" / path.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(save(path.read_text(encoding="utf-8")).encode())
    report = AgentRegistry().load(tmp_path / "copy")
    assert report.skipped == ()
    assert report.loaded == AgentRegistry().load(folder).loaded
