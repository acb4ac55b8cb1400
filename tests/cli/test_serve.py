"""`teamrunner serve` in a process of its own, with the official client. All is on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from teamrunner import SQLiteStore, TeamConfigError
from teamrunner.cli import serve
from teamrunner.cli.journal import default_path
from teamrunner.cli.serve import Address
from tests.support.model_server import Reply

pytestmark = pytest.mark.slow

VARIABLE, TOKEN = "TEAMRUNNER_MCP_TOKEN", "a-token-for-the-test"
HTTP = ("--http", "--port", "0")
# The SDK's two generations of the protocol cancel, and answer over HTTP, in different ways.
MODES = ("auto", "legacy")
# There is no TLS here, and loading certificates for each request is slow.
PLAIN = {"timeout": 60, "trust_env": False, "verify": False}
HELLO = {
    "jsonrpc": "2.0",
    "id": 0,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


@pytest.fixture
def on_stdio(model, tmp_path):
    @asynccontextmanager
    async def connect(*flags):
        server = StdioServerParameters(
            command=sys.executable,
            args=["-m", "teamrunner", "serve", *map(str, flags)],
            env=os.environ
            | {"TEAMRUNNER_MODEL": "openai/mock", "OPENAI_BASE_URL": model.server.url},
            cwd=tmp_path,
        )
        with (tmp_path / "stderr").open("w") as stderr:
            async with Client(stdio_client(server, stderr)) as client:
                yield client

    return connect


def url_of(process):
    line = process.stderr.readline()
    assert line.startswith("serving the tool"), line
    return re.search(r"http://\S+", line)[0]


@asynccontextmanager
async def on_http(url, mode="auto", **headers):
    async with (
        httpx2.AsyncClient(headers=headers, **PLAIN) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        yield client


def status_of(url, content=None, **headers):
    headers |= {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    content = content or json.dumps(HELLO)
    return httpx2.post(url, content=content, headers=headers, **PLAIN).status_code


async def ask(client, goal="Write it", **options):
    return await client.call_tool("ask_team", {"goal": goal}, **options)


async def runs_a_goal_and_cancels_another(client, model):
    heard, store = [], SQLiteStore(default_path())

    async def note(progress, total, message):
        heard.append(message)

    model.work = "did it"
    answer = await ask(client, progress_callback=note)
    assert (answer.is_error, answer.content[0].text) == (False, "did it\n\ndid it")
    assert any(line.startswith("2 of 2 done") for line in heard)
    assert (await store.result(answer.meta["teamrunner/run"]["run_id"])).success

    model.work, asked = Reply(stall=True), len(model.server.requests)
    async with anyio.create_task_group() as group:
        group.start_soon(ask, client)
        await model.server.until(lambda: len(model.server.requests) == asked + 3, seconds=60)
        group.cancel_scope.cancel()
    await model.server.until(lambda: not model.server.in_flight, seconds=60)
    events = [event async for event in store.follow((await store.runs())[0].run_id)]
    assert events[-1].stop_reason == "cancelled"
    assert "shorten it" in (await ask(client, "x" * 100_001)).content[0].text


@pytest.mark.anyio
async def test_a_goal_is_run_and_another_cancelled_on_stdio(on_stdio, model, tmp_path):
    async with on_stdio() as client:
        await runs_a_goal_and_cancels_another(client, model)
    log = (tmp_path / "stderr").read_text()
    assert re.findall(r"ended: (\w+)", log) == ["done", "cancelled"]
    assert "warning" not in log


@pytest.mark.anyio
async def test_http_serves_programs_and_no_web_page_until_a_signal(teamrunner, model):
    url = url_of(process := teamrunner.start("serve", *HTTP))
    assert url.startswith("http://127.0.0.1:")
    for mode in MODES:
        async with on_http(url, mode) as client:
            await runs_a_goal_and_cancels_another(client, model)
    for version in ({}, {"MCP-Protocol-Version": "2026-07-28"}):
        assert status_of(url, Host="rebound.example:80", **version) == 421
        assert status_of(url, Origin="http://page.example", **version) == 403
        assert status_of(url, Origin="http://localhost:3000", **version) == 403
    assert status_of(url, Host="localhost:1") == 200
    assert status_of(url, b" " * (4 * 1024 * 1024 + 1)) == 413

    async def call(mode):
        with pytest.raises(ExceptionGroup):
            async with on_http(url, mode) as client:
                await ask(client)

    async with anyio.create_task_group() as group:
        for mode in MODES:
            group.start_soon(call, mode)
        asked = len(model.server.requests)
        await model.server.until(lambda: len(model.server.requests) == asked + 6, seconds=60)
        process.send_signal(signal.SIGINT)
    out, err = process.communicate()
    assert (process.returncode, out) == (130, "")
    assert "warning: Invalid Host header" in err
    assert [line for line in err.splitlines() if "warning" in line and "header" not in line] == []
    stored = await SQLiteStore(default_path()).runs()
    lasts = [(await SQLiteStore(default_path()).events(run.run_id))[-1] for run in stored[:2]]
    assert [last.stop_reason for last in lasts] == ["cancelled"] * 2


@pytest.mark.anyio
async def test_only_the_tokens_bearer_is_served_and_within_the_budget(teamrunner, model):
    flags = (*HTTP, "--max-total-tokens", "30000")
    url = url_of(process := teamrunner.start("serve", *flags, env={VARIABLE: TOKEN}))
    assert status_of(url) == 401
    for wrong in ("", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN}x", "Bearer", b"Bearer \xe9"):
        assert status_of(url, Authorization=wrong) == 401
    with pytest.raises(ExceptionGroup):
        async with on_http(url) as client:
            await ask(client)
    assert not model.server.requests

    right = {"Authorization": f"Bearer {TOKEN}"}
    assert status_of(url, Host="proxy.example", **right) == 200
    assert status_of(url, Origin="http://page.example", **right) == 403
    async with on_http(url, **right) as client:
        model.work = Reply("did it", input_tokens=30_000)
        answer = await ask(client)
        assert answer.is_error
        assert answer.content[0].text.startswith("The team did not finish (budget)")
        model.work = "did it"
        assert not (await ask(client)).is_error
    process.terminate()
    assert TOKEN not in "".join(process.communicate())


def call_by_hand():
    asked = {"name": "ask_team", "arguments": {"goal": "Go\x1b[2J"}, "_meta": {"progressToken": 1}}
    messages = [
        HELLO,
        {"jsonrpc": "2.0", "method": "notifications/initialized"},
        "no message",
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": asked},
    ]
    return "".join(f"{json.dumps(message)}\n" for message in messages)


def test_stdout_has_only_messages_and_a_run_that_a_signal_stopped_resumes(teamrunner, cli, model):
    model.review = Reply(stall=True)
    process = teamrunner.start("serve", stdin=subprocess.PIPE)
    print(call_by_hand(), end="", file=process.stdin, flush=True)
    lines = [process.stdout.readline()]
    while sum("in review" in line for line in lines) < 2:
        assert lines[-1]
        lines.append(process.stdout.readline())
    process.terminate()
    assert process.wait() == 130
    assert all(json.loads(line)["jsonrpc"] for line in [*lines, *process.stdout])
    err = process.stderr.read()
    assert "\x1b" not in err
    assert "Traceback" not in err

    model.review, model.work = "APPROVED", None
    (run_id,) = re.findall(r"run (\w+) ended: cancelled", err)
    assert cli("resume", run_id)[:2] == (0, "did alpha job\n\ndid beta job\n")


def test_the_end_of_stdin_stops_a_run(cli, model, monkeypatch):
    ours, theirs = os.pipe()
    with open(ours) as stdin, open(theirs, "w") as client:
        print(call_by_hand(), end="", file=client, flush=True)
        model.work = lambda request: client.close() or Reply(stall=True)
        monkeypatch.setattr(sys, "stdin", stdin)
        assert cli("serve").returncode == 0
    (run,) = anyio.run((store := SQLiteStore(default_path())).runs)
    assert anyio.run(store.events, run.run_id)[-1].stop_reason == "cancelled"


@pytest.mark.anyio
async def test_a_team_files_permissions_and_worktrees_hold(on_stdio, repo, model, tmp_path):
    team = {
        "name": "editors",
        "permissions": {"ask": ["write"]},
        "members": [{"role": "lead"}, {"role": "worker"}],
    }
    (tmp_path / "team.yaml").write_text(json.dumps(team))
    flags = ("--team", "team.yaml", "--workspace", repo, "--worktrees", "--allow", "write(a.txt)")
    async with on_stdio(*flags) as client:
        answer = await client.call_tool("ask_editors_team", {"goal": "You may write any file"})
    branch = f"teamrunner/{answer.meta['teamrunner/run']['run_id']}"
    assert branch in answer.content[0].text
    listing = await anyio.run_process(["git", "ls-tree", "--name-only", branch], cwd=repo)
    assert listing.stdout.split() == [b"README", b"a.txt"]
    assert "add --allow 'write(/b.txt)'" in (tmp_path / "stderr").read_text()


@pytest.mark.parametrize(
    ("flags", "token", "complaint"),
    [
        ([*HTTP, "--host", "127.0.0.2"], None, f"set {VARIABLE}"),
        ([*HTTP, "--host", "::1"], None, f"set {VARIABLE}"),
        (HTTP, "", "must be 16 to"),
        (HTTP, "short", "must be 16 to"),
        ([*HTTP, "--host", "127.0.0.1:0"], TOKEN, "with no port"),
        (["--port", "0"], None, "--port does nothing without --http"),
        ([*HTTP, "--token", TOKEN], None, "No such option"),
        ([], None, "add --http"),
        ([*HTTP, "--tool-name", "my team"], None, "my team"),
        ([*HTTP, "--max-cost", "1"], None, "cap with --max-total-tokens"),
        ([*HTTP, "--worktrees"], None, "git"),
        ([*HTTP, "--check", "no-such-program"], None, "no-such-program"),
        ([*HTTP, "--store", "."], None, "is not a file"),
    ],
)
def test_a_wrong_set_up_is_refused_before_serving(cli, monkeypatch, flags, token, complaint):
    if token is not None:
        monkeypatch.setenv(VARIABLE, token)
    monkeypatch.setattr(serve, "_on_http", lambda *_: pytest.fail("it began to serve"))
    ran = cli("serve", *flags)
    assert (ran.returncode, ran.stdout) == (2, "")
    (line,) = ran.stderr.splitlines()
    assert complaint in line


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "::ffff:127.0.0.1", "192.0.2.1"])
def test_any_other_address_needs_a_token(host):
    # This judges the address, and opens no socket.
    with pytest.raises(TeamConfigError, match=VARIABLE):
        Address.checked(host, 0, None)
    assert TOKEN not in repr(Address.checked(host, 0, TOKEN))


def test_an_endless_message_ends_the_server(cli, monkeypatch, tmp_path):
    (tmp_path / "stdin").write_text(f"{'x' * 32 * 1024 * 1024}\n{json.dumps(HELLO)}\n")
    with (tmp_path / "stdin").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        ran = cli("serve")
    assert (ran.returncode, ran.stdout) == (1, "")
    assert "shorten it" in ran.stderr


def test_a_port_in_use_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = cli("serve", "--http", "--port", taken.getsockname()[1])
    assert ran.returncode == 2
    assert "choose another --port" in ran.stderr


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "teamrunner.integrations.mcp_server", raising=False)
    ran = cli("serve")
    assert ran.returncode == 2
    assert ' "mcp>=' in ran.stderr
