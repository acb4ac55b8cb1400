from contextlib import closing

import pytest

from teamrunner.tools.builtin import workspace_tools
from teamrunner.tools.builtin.access import Workspace
from teamrunner.tools.tool import ToolError
from teamrunner.workspace.sandbox import find_sandbox
from tests.support.lifeline import Lifeline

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
    with pytest.raises(ToolError) as failed:
        await call("bash", sandbox=sandbox, command=command)
    assert str(failed.value) == "text\nkey=\n[exit status 2]"
    assert await call("bash", sandbox=sandbox, command="true") == "[exit status 0]"


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ('echo a > f; echo "$(<f)" > g; cat g', "a"),
        ("mkdir d; cd $_; basename $PWD", "d"),
        ("echo sh -c 'a; b'", "sh -c a; b"),
        ("true | true; echo ${PIPESTATUS[@]}", "0 0"),
        ("set -x; echo a; echo b", "+ echo a\na\n+ echo b\nb"),
        ("(while echo y; do sleep 0.1; done) | head -1", "y"),
        ("[ -f missing ] && cat missing; echo end", "end"),
    ],
)
async def test_a_command_does_just_what_it_does_in_bash(call, command, shown):
    assert await call("bash", command=command) == shown


async def test_a_time_out_is_an_error_with_the_output_so_far(call, root, sandbox):
    async def run():
        command = f"echo begun; {lifeline.hold} wait"
        with pytest.raises(ToolError) as failed:
            await call("bash", sandbox=sandbox, command=command, timeout=7)
        return str(failed.value)

    with closing(Lifeline(root)) as lifeline:
        said = await lifeline.time_out(7, run())
    assert said == "begun\n[killed after 7 s; timeout can be up to 1200]"


async def test_output_past_the_limit_keeps_both_ends(call):
    shown = await call("bash", command="seq 300000")
    assert (shown[:4], shown[-7:]) == ("1\n2\n", "\n300000")
    assert "bytes cut" in shown
    assert 999_000 < len(shown) < 1_000_000


async def test_bash_needs_permission_exactly_where_it_could_write_outside(call, root, sandbox):
    bash = workspace_tools(Workspace(root), sandbox)[-1]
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
