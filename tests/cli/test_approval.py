import signal

import anyio
import pytest

from teamrunner.workspace.sandbox import find_sandbox
from tests.support.model_server import Reply

NO_SANDBOX = """
from teamrunner.workspace import sandbox
async def find_sandbox():
    return None
sandbox.find_sandbox = find_sandbox
"""
RUN = ("run", "Go", "--workspace", ".")


@pytest.fixture
def no_sandbox(monkeypatch):
    async def find_sandbox():
        return None

    monkeypatch.setattr("teamrunner.workspace.sandbox.find_sandbox", find_sandbox)


def calls(model, by_task):
    """Have each task make its tool calls, and then answer with what they returned."""
    model.tasks = list(by_task)

    def work(request):
        wanted = by_task[model.task_of(request)]
        if wanted and not request.tool_results:
            return Reply(tool_calls=wanted)
        return f"got {request.tool_results}"

    model.work = work


def bash(command):
    return "bash", {"command": command}


def made(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.slow
def test_allow_grants_its_commands_and_a_pipe_is_told_the_missing_rule(
    cli, model, tmp_path, no_sandbox
):
    write = "write", {"path": "notes", "content": "x"}
    calls(model, {"job": [bash("touch yes"), bash("touch no && mkdir no2"), write]})
    ran = cli(*RUN, "--allow", "bash(touch *)", "--allow", "write(a/**)")
    assert made(tmp_path) == {"yes", "notes"}
    assert "add --allow 'bash(mkdir no2)'" in ran.stderr


@pytest.mark.slow
def test_allow_makes_no_sandboxed_command_ask(cli, model, tmp_path, require):
    require(anyio.run(find_sandbox), "a working bubblewrap")
    calls(model, {"job": [bash("touch other")]})
    cli(*RUN, "--allow", "bash(pytest *)")
    assert "other" in made(tmp_path)


@pytest.mark.slow
def test_allow_answers_a_files_ask_but_not_its_deny(cli, model, tmp_path, agent_file):
    agent_file("careful", "mode: subagent\npermission:\n  edit: ask\n  bash: deny")
    writes = [("write", {"path": path, "content": "x"}) for path in ("a.md", "b.txt")]
    calls(model, {"job": [*writes, bash("touch c")]})
    cli(*RUN, "--agents", "team", "--allow", "write(*.md)", "--allow", "bash")
    assert made(tmp_path) == {"team", "a.md"}


@pytest.mark.slow
def test_a_terminal_is_asked_one_whole_command_at_a_time(teamrunner, model, tmp_path):
    padding = f"# {'long ' * 1_000}end\r\x1b[2K\u200b"
    by_task = {name: [bash(f"touch {name}\n{padding}")] for name in ("one", "two")}
    calls(model, by_task | {"free": []})
    terminal = teamrunner.in_terminal(*RUN, "--schedule", "pipelined", before=NO_SANDBOX)
    terminal.type("y\n")  # Typed ahead, so no answer.
    terminal.wait_for(" lines? [y/N]")
    requests = model.server.requests
    reviewed = lambda: any("got []" in request.prompt for request in requests)  # noqa: E731
    anyio.run(model.server.until, reviewed)
    whole = terminal.text.replace("\r\n  : ", "")
    assert f"# {'long ' * 1_000}end\\r\\x1b[2K\\u200b" in whole
    first, second = ("one", "two") if "| touch one" in terminal.text else ("two", "one")
    assert f"| touch {second}" not in terminal.text
    terminal.type("\n")
    terminal.wait_for("[y/N]", times=2)
    terminal.type("y\n")
    assert terminal.finish() == 0
    assert f"| touch {first}" in terminal.text
    assert made(tmp_path) == {second}


@pytest.mark.slow
def test_a_signal_at_a_question_allows_nothing(teamrunner, model, tmp_path):
    calls(model, {"job": [bash("touch no")]})
    terminal = teamrunner.in_terminal(*RUN, before=NO_SANDBOX)
    terminal.wait_for("Allow? [y/N]")
    terminal.process.send_signal(signal.SIGINT)
    assert terminal.finish() == 130
    assert not made(tmp_path)
    assert terminal.raw.rfind(b"\x1b[?25h") > terminal.raw.rfind(b"\x1b[?25l")


def test_allow_opens_the_secret_file_that_it_names(cli, model, tmp_path):
    for name in (".env", "prod.env"):
        (tmp_path / name).write_text(f"PASSWORD=made-up-for-{name}")
    calls(model, {"job": [("read", {"path": name}) for name in (".env", "prod.env")]})
    cli(*RUN, "--allow", "read(.env)", "--allow", "read")
    sent = repr([request.body for request in model.server.requests])
    assert ("made-up-for-.env" in sent, "made-up-for-prod.env" in sent) == (True, False)


def test_a_check_with_no_sandbox_needs_allow(cli, model, no_sandbox):
    calls(model, {"job": []})
    refused = cli(*RUN, "--check", "true")
    assert "--allow 'bash(true)'" in " ".join(refused.stderr.split())
    assert not model.server.requests
    allowed = cli(*RUN, "--check", "true", "--allow", "bash(true)")
    assert allowed.returncode == 0
