"""With no sandbox, a check runs what agents wrote, and needs the yes that `bash` would."""

import pytest

from teamrunner import (
    AgentDefinition,
    AgentTeam,
    CommandCheck,
    Permissions,
    TeamConfigError,
    TeamRunner,
)
from teamrunner.workspace import sandbox
from tests.support.agent_runs import agent_for, calling
from tests.support.model_server import ModelServer
from tests.support.tool_scripts import fill, write

pytestmark = pytest.mark.anyio

CHECK = "sh check.sh"


@pytest.fixture(autouse=True)
def no_sandbox(monkeypatch):
    async def none():
        return None

    monkeypatch.setattr(sandbox, "find_sandbox", none)


@pytest.fixture
def server():
    with ModelServer(calling(write("made", "x"))) as server:
        yield server


@pytest.fixture
def run(server, tmp_path):
    async def start(where="checks", tools=None, **options):
        fill(tmp_path / "work", {"check.sh": f"touch {tmp_path}/ran"})
        checks = {} if where == "task" else {where: [CommandCheck(CHECK)]}
        runner, agent = TeamRunner(AgentTeam("team"), **checks), agent_for(server, **options)
        for name in ("one", "two"):
            runner.team.add_member(name, "worker")
            definition = AgentDefinition(name, tools=tools)
            runner.bind_session(name, agent.session_for_agent(tmp_path / "work", definition))
        task = {"id": "a", "description": "Do it", "check": CHECK if where == "task" else None}
        return await runner.run_until_done("Goal", tasks=[task])

    return start


async def no(request):
    return False


@pytest.mark.parametrize("where", ["checks", "final_checks", "task"])
@pytest.mark.parametrize(
    "options",
    [{}, {"tools": ["edit"]}, {"approver": no}, {"permissions": Permissions(allow=["bash(ls)"])}],
)
async def test_with_no_yes_nothing_runs_or_is_paid_for(run, server, tmp_path, where, options):
    with pytest.raises(TeamConfigError, match=r"no sandbox.*--allow 'bash\(sh check.sh\)'"):
        await run(where, **options)
    assert (server.requests, (tmp_path / "ran").exists()) == ([], False)


@pytest.mark.slow
async def test_the_approver_is_asked_once_before_any_call(run, server):
    asked = []

    async def yes(request):
        asked.append((request.tool, request.arguments, len(server.requests)))
        return True

    assert (await run(approver=yes)).success
    assert asked == [("bash", {"command": CHECK}, 0)]


@pytest.mark.parametrize(
    "options",
    [
        {"permissions": Permissions(allow=["bash"])},
        {"permissions": Permissions(allow=[f"bash({CHECK})"], deny=["bash"])},
        {"permissions": Permissions(deny=["write", "edit"])},
        {"tools": ["read", "grep"]},
    ],
)
@pytest.mark.slow
async def test_a_rule_is_a_yes_and_an_agent_that_cannot_write_needs_none(run, options):
    assert (await run(**options)).success
