import pytest

from teamrunner.tools.builtin import workspace_tools
from teamrunner.tools.tool import ToolError
from teamrunner.workspace.sandbox import find_sandbox

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["sandboxed", "bare"])
async def sandbox(request, require):
    if request.param == "bare":
        return None
    found = await find_sandbox()
    require(found, "bubblewrap")
    return found


async def test_bash_shows_output_and_status_and_no_key(call, put, sandbox, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "hidden")
    put("a", "text\n")
    command = "cat a; echo key=$ANTHROPIC_API_KEY >&2; exit 2"
    assert await call("bash", sandbox=sandbox, command=command) == "text\nkey=\n[exit status 2]"
    assert await call("bash", sandbox=sandbox, command="true") == "[exit status 0]"


async def test_bash_marks_cut_output_and_a_time_out(call, sandbox):
    shown = await call("bash", sandbox=sandbox, command="seq 100000; sleep 60", timeout=1)
    assert shown.startswith("1\n2\n")
    assert len(shown) < 25_000
    assert shown.split("\n")[-3:] == [
        "100000",
        "[the output was cut; filter it with grep, head or tail to see the rest]",
        "[killed after 1 s; timeout can be up to 1200]",
    ]


async def test_bash_needs_permission_exactly_where_it_could_write_outside(call, root, sandbox):
    bash = workspace_tools(root, sandbox)[-1]
    assert bash.subject({"command": "a && b"}) == ["a && b"]
    await call("bash", sandbox=sandbox, command="touch ../outside")
    escaped = (root.parent / "outside").exists()
    assert (bash.default, escaped) == (("allow", False) if sandbox else ("ask", True))


@pytest.mark.parametrize(
    ("command", "message"),
    [(" ", "empty"), ("a\0", "null byte"), ("x" * 100_001, "100,000")],
    ids=["empty", "null", "long"],
)
async def test_a_command_that_cannot_run_gets_its_cause(call, command, message):
    with pytest.raises(ToolError, match=message):
        await call("bash", command=command)
