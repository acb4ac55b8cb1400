import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer

import anyio
import pytest

from teamrunner.core.errors import TeamConfigError
from teamrunner.tools.gate import Gate
from teamrunner.tools.mcp import MCPServer
from teamrunner.tools.permissions import Permissions
from teamrunner.tools.pool import ToolPool
from teamrunner.tools.toolbox import Toolbox, ToolResult
from tests.tools import mcp_server

pytestmark = pytest.mark.anyio

ARGV = [sys.executable, mcp_server.__file__]
HEADERS = {"Authorization": f"Bearer {mcp_server.TOKEN}\n"}


@pytest.fixture(autouse=True)
def sdk(require):
    from importlib.util import find_spec

    require(find_spec("mcp"), "the mcp extra")


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), mcp_server.Handler, False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        server.url = f"http://127.0.0.1:{server.server_port}/mcp"
        yield server
        server.shutdown()


@pytest.fixture(params=["stdio", "http"])
def server(request):
    if request.param == "stdio":
        return MCPServer.stdio(ARGV)
    return MCPServer.http(request.getfixturevalue("web").url, headers=HEADERS)


async def call(tools, name, **arguments):
    return await Toolbox(tools, Gate()).run(name, json.dumps(arguments))


async def failure(server):
    with pytest.raises(TeamConfigError) as caught:
        async with server.connect():
            pass
    return str(caught.value)


async def pid_in(flag):
    # Another process writes it, so there is no event to wait on.
    while not (flag.exists() and flag.read_text()):  # noqa: ASYNC110
        await anyio.sleep(0.01)
    return flag.read_text()


def assert_gone(pid):
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


def mute(flag):
    """A server that says who it is and then nothing."""
    code = "import os, sys; open(sys.argv[1], 'w').write(str(os.getpid())); sys.stdin.read()"
    return MCPServer.stdio([sys.executable, "-c", code, flag])


async def test_every_page_of_tools_is_offered_under_legal_names(server):
    async with server.connect() as tools:
        results = [await call(tools, each.name) for each in tools[-4:]]
    assert [each.name for each in tools[-4:-2]] == ["files_read_all", "_2fa"]
    assert [each.text for each in results] == [f"called {x}" for x in mcp_server.PAGES[1][-4:]]
    assert len(tools) == 12


async def test_each_kind_of_result_becomes_text(server):
    async with server.connect() as tools:
        assert await call(tools, "echo", text="é") == ToolResult("é")
        assert await call(tools, "fail") == ToolResult("no such row", is_error=True)
        assert (await call(tools, "structured")).text == '{"rows": 2}'
        assert (await call(tools, "media")).text == "[image of type image/png, not shown]\na note"


async def test_other_tasks_call_at_once_and_each_gets_its_own_answer(server):
    answers = {}

    async def echo(tools, text):
        answers[text] = (await call(tools, "echo", text=text)).text

    async with server.connect() as tools, anyio.create_task_group() as tasks:
        for n in range(10):
            tasks.start_soon(echo, tools, str(n))
    assert answers == {str(n): str(n) for n in range(10)}


async def test_an_error_in_the_block_comes_out_as_itself(server):
    with pytest.raises(KeyError):
        async with server.connect() as tools:
            raise KeyError
    assert "is closed" in (await call(tools, "echo", text="late")).text


async def test_each_connection_has_its_own_child_and_leaves_none():
    server = MCPServer.stdio(ARGV)
    async with server.connect() as first, server.connect() as second:
        pids = {(await call(tools, "pid")).text for tools in (first, second)}
    assert len(pids) == 2
    for pid in pids:
        assert_gone(pid)


async def test_the_child_gets_its_env_and_no_provider_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-the-parent")
    async with MCPServer.stdio(ARGV, env={"GIVEN": "yes"}).connect() as tools:
        environment = json.loads((await call(tools, "environment")).text)
    assert environment["GIVEN"] == "yes"
    assert "OPENAI_API_KEY" not in environment


async def test_a_server_that_dies_fails_its_calls_and_nothing_else():
    async with MCPServer.stdio(ARGV).connect() as tools:
        results = [await call(tools, "die"), await call(tools, "echo", text="x")]
    assert all(each.is_error and "MCP server" in each.text for each in results)


async def test_an_http_server_that_goes_away_fails_its_calls_and_nothing_else(web):
    async with MCPServer.http(web.url, headers=HEADERS).connect() as tools:
        await anyio.to_thread.run_sync(web.shutdown)
        web.server_close()
        result = await call(tools, "echo", text="x")
    assert result.is_error
    assert "MCP server" in result.text


async def test_cancelling_ends_a_server_that_is_stuck_in_a_call(tmp_path):
    async def run():
        async with MCPServer.stdio(ARGV).connect() as tools:
            await call(tools, "hang", flag=str(tmp_path / "pid"))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        pid = await pid_in(tmp_path / "pid")
        tasks.cancel_scope.cancel()
    assert_gone(pid)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("starts", [True, False])
async def test_cancelling_an_asyncio_task_leaves_no_child(tmp_path, starts):
    flag = tmp_path / "pid"

    async def run():
        async with (MCPServer.stdio(ARGV) if starts else mute(flag)).connect() as tools:
            flag.write_text((await call(tools, "pid")).text)
            await anyio.sleep_forever()

    task = asyncio.create_task(run())
    pid = await pid_in(flag)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert_gone(pid)


async def test_a_server_that_never_answers_is_given_up_and_ended(tmp_path, monkeypatch):
    monkeypatch.setattr("teamrunner.tools.mcp_connection.START_SECONDS", 0.5)
    assert "did not answer within 0.5 seconds" in await failure(mute(tmp_path / "pid"))
    assert_gone(await pid_in(tmp_path / "pid"))


async def test_a_failed_start_shows_stderr_without_secrets_and_prints_nothing(capfd):
    code = "import os, sys; sys.exit('bad token ' + os.environ['TOKEN'] + chr(27))"
    server = MCPServer.stdio([sys.executable, "-c", code], env={"TOKEN": "very-secret-1"})
    assert (await failure(server)).endswith("bad token [redacted]")
    assert capfd.readouterr() == ("", "")


def test_a_noisy_server_prints_nothing_in_a_program_with_no_logging():
    code = (
        "import anyio; from teamrunner.tools.mcp import MCPServer\n"
        "async def main():\n"
        f"    async with MCPServer.stdio({ARGV!r}).connect() as tools: print(len(tools))\n"
        "anyio.run(main)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("12\n", "")


async def test_a_missing_program_is_named(tmp_path):
    assert "no such program" in await failure(MCPServer.stdio([tmp_path / "absent"]))


async def test_a_list_that_never_ends_is_refused():
    assert "more than 1,000" in await failure(MCPServer.stdio([*ARGV, "--endless"]))


async def test_a_refused_token_is_explained_and_not_shown(web):
    message = await failure(MCPServer.http(web.url, headers={"Authorization": "Bearer wrong-key"}))
    assert "HTTP 401" in message
    assert "wrong-key" not in message


async def test_a_server_that_is_not_listening_fails_at_the_start():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        assert f'"{url}" did not start' in await failure(MCPServer.http(url + "/mcp"))


async def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "teamrunner.tools.mcp_connection", raising=False)
    monkeypatch.setitem(sys.modules, "mcp", None)
    assert ' "mcp>=' in await failure(MCPServer.stdio(ARGV))


def test_a_repr_shows_no_secret():
    stdio = MCPServer.stdio(["serve", "--key", "hush"], env={"KEY": "hush"})
    http = MCPServer.http("https://me:hush@host.test/hush?key=hush", headers={"Key": "hush"})
    assert repr([stdio, http]) == "[<MCPServer 'serve'>, <MCPServer 'https://host.test'>]"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: MCPServer.stdio("serve --fast"), "list of words"),
        (lambda: MCPServer.stdio([]), "list of words"),
        (lambda: MCPServer.stdio(["serve", "a\0"]), "NUL"),
        (lambda: MCPServer.stdio(["serve"], env={"KEY": None}), "must be text"),
        (lambda: MCPServer.http("host.test/mcp"), "https://"),
        (lambda: MCPServer.http("http://host.test:port"), "https://"),
        (lambda: MCPServer.http("http://host.test", headers={"A": "b\nc"}), "one line"),
    ],
)
def test_a_wrong_server_is_refused_when_it_is_made(make, cause):
    with pytest.raises(TeamConfigError, match=cause):
        make()


async def test_a_pool_joins_local_tools_and_a_servers_behind_one_gate():
    def local() -> str:
        return "here"

    async with ToolPool([MCPServer.stdio(ARGV), local]).connect() as tools:
        box = Toolbox(tools, Gate(Permissions(deny=["ech*"])))
        assert (await box.run("local", "{}")).text == "here"
        assert (await box.run("_2fa", "{}")).text == "called 2fa"
        assert (await box.run("echo", '{"text": "x"}')).text.startswith("Refused")


async def test_a_server_may_not_take_the_name_of_another_tool():
    def echo() -> None: ...

    with pytest.raises(TeamConfigError, match='two tools are named "echo"'):
        async with ToolPool([echo, MCPServer.stdio(ARGV)]).connect():
            pass


SDK_SERVER = """
import socket, uvicorn
from mcp.server.mcpserver import MCPServer
server = MCPServer("sums")
@server.tool()
def add(a: int, b: int) -> int:
    return a + b
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run([listener])
"""


@pytest.fixture(scope="module")
def sdk_url():
    pytest.importorskip("mcp")
    with subprocess.Popen([sys.executable, "-c", SDK_SERVER], stdout=subprocess.PIPE) as child:
        try:
            yield f"http://127.0.0.1:{int(child.stdout.readline())}/mcp"
        finally:
            child.kill()


async def test_the_sdks_own_http_server_is_understood(sdk_url):
    async with MCPServer.http(sdk_url).connect() as tools:
        assert await call(tools, "add", a=1, b=2) == ToolResult("3")
        assert (await call(tools, "add", a="one", b=2)).is_error


async def test_the_real_git_server_reports_on_a_repository_and_is_ended(require, tmp_path):
    require(shutil.which("mcp-server-git"), "mcp-server-git")
    await anyio.run_process(["git", "init", "-q", tmp_path / "repo"])
    (tmp_path / "repo" / "new.txt").write_text("x")
    script = 'echo $$ > "$0/pid"; exec mcp-server-git --repository "$0/repo"'
    async with MCPServer.stdio(["sh", "-c", script, tmp_path]).connect() as tools:
        result = await call(tools, "git_status", repo_path=str(tmp_path / "repo"))
    assert "new.txt" in result.text
    assert not result.is_error
    assert_gone(await pid_in(tmp_path / "pid"))
