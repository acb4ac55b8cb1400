"""`teamrunner worker`, and the manual's page."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from teamrunner.cli.app import _status_of
from tests.support.docs_runner import as_a_reader, run_python
from tests.support.model_server import ModelServer
from tests.support.obliging_model import TEXT, oblige

TEAM = "version: 1\nname: {}\nmodel: openai/mock\nmembers:\n  - id: writer\n    prompt: Write.\n"


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        monkeypatch.delenv(name)
    (tmp_path / "temporal.toml").touch()
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))
    monkeypatch.setenv("OPENAI_API_KEY", "a-key-for-the-mock")
    (team := tmp_path / "team.yaml").write_text(TEAM.format("docs"))
    return ["worker", "--team", str(team), "--payloads", str(tmp_path / "payloads")]


@pytest.mark.anyio
async def test_it_serves_a_team_file_until_it_is_stopped(site, arguments):
    Path(arguments[2]).write_text(TEAM.format(site.queue) + "workspace: .")  # noqa: ASYNC240
    arguments.append("--in-place")
    with ModelServer(oblige) as server:
        command = [sys.executable, "-m", "teamrunner", *arguments, "--base-url", server.url]
        env = os.environ | {"TEMPORAL_ADDRESS": site.address}
        async with await anyio.open_process(command, env=env, stdin=subprocess.DEVNULL) as worker:
            try:
                said = b""
                while b"serving the task queue" not in said:
                    said += await worker.stderr.receive()
                result = await site.client.run_until_done("Say hello")
            finally:
                worker.terminate()
            log = b"".join([chunk async for chunk in worker.stderr]).decode()
            assert await worker.wait() == 130
    assert f"level=info event=run_ended run_id={result.run_id} stop_reason=done" in log
    assert (result.success, result.done_tasks[0].result) == (True, TEXT)


def test_a_team_with_a_workspace_needs_in_place(arguments, temporal_address, capsys):
    Path(arguments[2]).write_text(TEAM.format("docs") + "workspace: .")
    assert _status_of([*arguments, "--address", temporal_address]) == 2
    assert "accept that with --in-place" in capsys.readouterr().err


def test_a_server_that_is_not_there_is_one_line(arguments, capsys):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert _status_of([*arguments, "--address", address]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: cannot use Temporal at {address}; check --address")


def test_an_unknown_namespace_is_one_line(arguments, temporal_address, monkeypatch, capsys):
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "nowhere")
    assert _status_of([*arguments, "--address", temporal_address]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "nowhere is not found" in line


def test_a_missing_extra_names_the_command_that_installs_it(arguments, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "teamrunner.integrations.temporal", raising=False)
    monkeypatch.setitem(sys.modules, "temporalio", None)
    assert _status_of(arguments) == 2
    assert ' "temporalio>=' in capsys.readouterr().err


def test_the_manuals_example_runs(temporal_address, tmp_path):
    text = (Path(__file__).parents[3] / "docs" / "temporal.md").read_text(encoding="utf-8")
    assert "localhost:7233" in text
    text = text.replace("localhost:7233", temporal_address)
    (page := tmp_path / "temporal.md").write_text(text, encoding="utf-8")
    with as_a_reader(tmp_path) as server:
        run_python(page)
    assert server.requests
