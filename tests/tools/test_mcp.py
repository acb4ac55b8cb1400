import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from base64 import b64encode
from http.server import ThreadingHTTPServer

import anyio
import pytest
from trio.testing import MockClock

from teamrunner import AgentRegistry
from teamrunner.core.errors import TeamConfigError
from teamrunner.tools.mcp import MCPServer
from teamrunner.tools.permissions import Gate, Permissions
from teamrunner.tools.toolbox import Toolbox, ToolPool, ToolResult
from tests.support.agent_runs import agent_for, calling, run_tasks, runner_for
from tests.support.model_server import ModelServer
from tests.tools import mcp_server

pytestmark = pytest.mark.anyio

ARGV = [sys.executable, mcp_server.__file__]
HEADERS = {"Authorization": f"Bearer {mcp_server.TOKEN}\n"}


@pytest.fixture(autouse=True)
def sdk(require):
    from importlib.util import find_spec

    require(find_spec("mcp"), "the mcp extra")


# Time passes as usual, and a test makes it jump past limits that are too long to be reached.
CLOCK = MockClock(rate=1)
JUMPING = pytest.mark.parametrize("anyio_backend", [("trio", {"clock": CLOCK})], ids=["trio"])


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), mcp_server.Handler, False) as server:
        server.request_queue_size, server.sessions, server.lost_status = 64, [], 404
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        server.url = f"http://127.0.0.1:{server.server_port}/mcp"
        yield server
        server.shutdown()


@pytest.fixture(params=[pytest.param("stdio", marks=pytest.mark.slow), "http"])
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


async def test_images_and_files_become_attachments_if_a_model_can_read_them(web):
    jpeg, pdf = b"\xff\xd8\xffpixels", b"%PDF-1.7"

    def file(name, data, media_type):
        blob = {"uri": f"file:///{name}", "blob": b64encode(data).decode(), "mimeType": media_type}
        return {"type": "resource", "resource": blob}

    content = [
        {"type": "image", "data": b64encode(jpeg).decode(), "mimeType": "image/png"},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        *(file("a.pdf", pdf, None), file("b.csv", b"x,y", "text/csv"), file("c", b"\0", None)),
    ]
    async with MCPServer.http(web.url, headers=HEADERS).connect() as tools:
        result = await call(tools, "_2fa", content=content)
        failed = await call(tools, "_2fa", content=content, isError=True)
    sent = [(each.data, each.media_type, each.name) for each in result.attachments]
    assert sent == [(jpeg, "image/jpeg", ""), (pdf, "application/pdf", "a.pdf")]
    assert ("x,y" in result.text, result.text.count("not shown")) == (True, 2)
    assert (failed.is_error, failed.attachments) == (True, ())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("texts", "data", "added"),
    [
        (["Found 2 rows"], {"rows": [1, 2]}, True),
        (['{"count": 2}'], {"count": 2, "rows": [1, 2]}, True),
        (["1"], {"ok": True}, True),
        (['{ "rows": [1, 2] }'], {"rows": [1, 2]}, False),
        (["a file's text"], {"content": "a file's text"}, False),
        (["1", "2"], {"result": [1, 2]}, False),
    ],
)
async def test_structured_content_is_shown_unless_the_text_has_it(texts, data, added):
    content = [{"type": "text", "text": each} for each in texts]
    async with MCPServer.stdio(ARGV).connect() as tools:
        result = await call(tools, "_2fa", content=content, structuredContent=data)
    assert result.text.splitlines() == texts + [json.dumps(data)] * added


@pytest.mark.slow
async def test_odd_schemas_are_made_to_fit_and_one_that_cannot_be_fails_alone():
    async with MCPServer.stdio([*ARGV, "--odd"]).connect() as tools:
        schemas = {each.name: each.schema.parameters for each in tools}
        assert (await call(tools, "union", url="a")).text == '{"url": "a"}'
        assert (await call(tools, "untyped", _filter="a")).text == '{"$filter": "a"}'
        assert (await call(tools, "absent")).text == "called absent"
        assert (await call(tools, "php")).text == "called php"
        scalar = await call(tools, "scalar")
        alike = [(await call(tools, name)).text for name in schemas if name.startswith("files")]
    assert scalar.is_error
    assert 'bad schema: its type is "string"' in scalar.text
    assert alike == ["called files.read", "called files_read"]
    assert all(each["type"] == "object" and "oneOf" not in each for each in schemas.values())
    assert schemas["bare_array"]["properties"]["rows"]["items"] == {}


@pytest.mark.slow
@pytest.mark.parametrize("status", [404, 400])
async def test_calls_in_a_session_that_expired_share_one_new_session(web, status):
    web.lost_status, answers = status, []

    async def echo(text):
        answers.append((await call(tools, "echo", text=text)).text)

    async with MCPServer.http(web.url, headers=HEADERS).connect() as tools:
        for _ in range(2):
            web.sessions.append("the server has restarted")
            async with anyio.create_task_group() as tasks:
                for text in "abc":
                    tasks.start_soon(echo, text)
    assert sorted(answers) == list("aabbcc")
    assert len(web.sessions) == 5


@pytest.fixture
def proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return monkeypatch.setenv


@pytest.mark.slow
@pytest.mark.parametrize(("variable", "scheme"), [("HTTP_PROXY", "http"), ("ALL_PROXY", "socks5")])
async def test_a_server_on_loopback_is_reached_past_any_proxy(web, proxies, variable, scheme):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        proxies(variable, f"{scheme}://127.0.0.1:{deaf.getsockname()[1]}")
        async with MCPServer.http(web.url, headers=HEADERS).connect() as tools:
            assert (await call(tools, "echo", text="x")).text == "x"


@pytest.mark.slow
async def test_any_other_server_is_reached_through_the_proxy(web, proxies):
    server = MCPServer.http("http://wiki.invalid/mcp", headers=HEADERS)
    proxies("HTTP_PROXY", f"127.0.0.1:{web.server_port}")
    async with server.connect() as tools:
        assert (await call(tools, "echo", text="x")).text == "x"
    proxies("HTTP_PROXY", f"gopher://127.0.0.1:{web.server_port}")
    assert "must be a URL like" in await failure(server)


@pytest.mark.slow
@JUMPING
@pytest.mark.parametrize("reports", [False, True])
async def test_a_call_fails_after_its_timeout_unless_it_reports_progress(reports):
    results = []

    async def held():
        results.append(await call(tools, "echo", text="x", hold=True))

    async with MCPServer.stdio(ARGV).connect() as tools, anyio.create_task_group() as tasks:
        tasks.start_soon(held)
        for step in (1, 2):
            await anyio.wait_all_tasks_blocked()
            await call(tools, "echo", text="y", progress=reports and step)
            await anyio.wait_all_tasks_blocked()
            CLOCK.jump(400)
        await anyio.wait_all_tasks_blocked()
        assert (await call(tools, "echo", text="z", release=True)).text == "z"
    assert results[0].is_error != reports
    assert results[0].text == "x" if reports else "silent for 600 seconds" in results[0].text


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


@pytest.mark.slow
async def test_each_connection_has_its_own_child_and_leaves_none():
    server = MCPServer.stdio(ARGV)
    async with server.connect() as first, server.connect() as second:
        pids = {(await call(tools, "pid")).text for tools in (first, second)}
    assert len(pids) == 2
    for pid in pids:
        assert_gone(pid)


@pytest.mark.slow
async def test_the_child_gets_its_env_and_no_provider_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-the-parent")
    async with MCPServer.stdio(ARGV, env={"GIVEN": "yes"}).connect() as tools:
        environment = json.loads((await call(tools, "environment")).text)
    assert environment["GIVEN"] == "yes"
    assert "OPENAI_API_KEY" not in environment


@pytest.mark.slow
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


@pytest.mark.slow
async def test_cancelling_ends_a_server_that_is_stuck_in_a_call(tmp_path):
    async def run():
        async with MCPServer.stdio(ARGV).connect() as tools:
            await call(tools, "hang", flag=str(tmp_path / "pid"))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        pid = await pid_in(tmp_path / "pid")
        tasks.cancel_scope.cancel()
    assert_gone(pid)


@pytest.mark.slow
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


@pytest.mark.slow
@JUMPING
async def test_a_server_that_never_answers_is_given_up_and_ended(tmp_path):
    async def jump():
        await pid_in(tmp_path / "pid")
        CLOCK.jump(60)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(jump)
        assert "did not answer within 60 seconds" in await failure(mute(tmp_path / "pid"))
    assert_gone(await pid_in(tmp_path / "pid"))


@pytest.mark.slow
async def test_a_failed_start_shows_stderr_without_secrets_and_prints_nothing(capfd):
    code = "import os, sys; sys.exit('bad token ' + os.environ['TOKEN'] + chr(27))"
    server = MCPServer.stdio([sys.executable, "-c", code], env={"TOKEN": "very-secret-1"})
    assert (await failure(server)).endswith("bad token [redacted]")
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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
        (lambda: MCPServer.stdio(["serve"], name="my server"), "name must be"),
        (lambda: MCPServer.stdio(["serve"], timeout=0), "timeout must be"),
        (lambda: MCPServer.http("host.test/mcp"), "https://"),
        (lambda: MCPServer.http("http://host.test:port"), "https://"),
        (lambda: MCPServer.http("http://host.test", headers={"A": "b\nc"}), "one line"),
    ],
)
def test_a_wrong_server_is_refused_when_it_is_made(make, cause):
    with pytest.raises(TeamConfigError, match=cause):
        make()


@pytest.mark.slow
async def test_a_pool_joins_local_tools_and_a_servers_behind_one_gate():
    def local() -> str:
        return "here"

    async with ToolPool([MCPServer.stdio(ARGV), local]).connect() as tools:
        box = Toolbox(tools, Gate(Permissions(deny=["ech*"])))
        assert (await box.run("local", "{}")).text == "here"
        assert (await box.run("_2fa", "{}")).text == "called 2fa"
        assert (await box.run("echo", '{"text": "x"}')).text.startswith("Refused")


@pytest.mark.slow
async def test_tools_of_one_name_are_told_apart_by_their_servers():
    def echo() -> str:
        return "ours"

    async with ToolPool([echo, MCPServer.stdio(ARGV), MCPServer.stdio(ARGV)]).connect() as tools:
        assert (await call(tools, "echo")).text == "ours"
        assert (await call(tools, "mcp__test__echo", text="theirs")).text == "theirs"
        pids = {(await call(tools, f"mcp__{name}__pid")).text for name in ("test", "test-2")}
    assert len(set(map(int, pids))) == 2


@pytest.mark.slow
async def test_the_tools_of_connections_that_the_user_holds_are_told_apart_too():
    first, second = (MCPServer.stdio(ARGV, name=name) for name in "ab")
    async with first.connect() as a, second.connect() as b:
        tools = ToolPool(ToolPool([*a, *b]).tools).tools
        assert (await call(tools, "mcp__b__pid")) == await call(b, "pid") != await call(a, "pid")


@pytest.mark.slow
@pytest.mark.parametrize("whose", ["operator", "definition"])
async def test_rules_hold_for_a_tool_under_both_of_its_names(whose):
    async def passing(tools, **rules):
        box = Toolbox(tools, Gate(**{whose: Permissions(**rules)}))
        names = [each.name for each in tools if each.name.endswith("echo")]
        return [name for name in names if not (await box.run(name, '{"text": "x"}')).is_error]

    servers = [MCPServer.stdio(ARGV, name=name) for name in "ab"]
    async with ToolPool(servers).connect() as tools:
        assert await passing(tools) == ["mcp__a__echo", "mcp__b__echo"]
        assert await passing(tools, deny=["echo"]) == await passing(tools, ask=["ech*"]) == []
        assert await passing(tools, deny=["mcp__a__*"]) == ["mcp__b__echo"]
    async with ToolPool(servers[:1]).connect() as tools:
        assert await passing(tools, deny=["mcp__b__echo"]) == ["echo"]
        assert await passing(tools, deny=["mcp__a__echo"]) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "offered"),
    [
        ("tools: php", ["mcp__a__php", "mcp__b__php"]),
        ("tools: mcp__b__php", ["mcp__b__php"]),
        ("tools: [a/php, Read]", ["read", "mcp__a__php"]),
        ("tools: mcp__a__read", ["mcp__a__read"]),
        ("tools: mcp__a__read, php\ndisallowedTools: php, mcp__other__read", []),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_agent_file_gets_the_tools_that_it_means(tmp_path, header, offered):
    (tmp_path / "clerk.md").write_text(f"---\n{header}\n---\nWork.")
    (registry := AgentRegistry()).load(tmp_path)
    servers = [MCPServer.stdio([*ARGV, "--odd"], name=name) for name in "ab"]
    with ModelServer() as model:
        agent = agent_for(model, tools=servers)
        await agent.session_for_agent(tmp_path, registry.get("clerk")).execute("Work")
    assert [name for name in model.requests[0].tools if name != "read_cut"] == offered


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


@pytest.mark.slow
async def test_the_sdks_own_http_server_is_understood(sdk_url):
    async with MCPServer.http(sdk_url).connect() as tools:
        assert await call(tools, "add", a=1, b=2) == ToolResult("3")
        assert (await call(tools, "add", a="one", b=2)).is_error


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_real_servers_with_tools_of_one_name_work_in_one_agent(require, tmp_path):
    for program in ("mcp-server-git", "mcp-server-filesystem"):
        require(shutil.which(program), program)
    repo, notes = tmp_path / "repo", tmp_path / "notes"
    for folder in (repo, notes):
        await anyio.run_process(["git", "init", "-q", folder])
        (folder / f"{folder.name}.txt").write_text(f"in {folder.name}")
    # The two programs have no name in common, so a second of each brings the clashes.
    servers = [
        MCPServer.stdio(["mcp-server-git", "--repository", repo]),
        MCPServer.stdio(["mcp-server-filesystem", repo], name="code"),
        MCPServer.stdio(["mcp-server-git", "--repository", notes], name="log"),
        MCPServer.stdio(["mcp-server-filesystem", notes], name="notes"),
    ]
    calls = [
        ("mcp__mcp-git__git_status", {"repo_path": str(repo)}),
        ("mcp__log__git_status", {"repo_path": str(notes)}),
        ("mcp__code__read_text_file", {"path": str(repo / "repo.txt")}),
        ("mcp__notes__read_text_file", {"path": str(notes / "notes.txt")}),
        ("mcp__notes__write_file", {"path": str(notes / "notes.txt"), "content": "lost"}),
    ]
    with ModelServer(calling(*calls)) as model:
        agent = agent_for(model, tools=servers, permissions=Permissions(deny=["write_file"]))
        result, _ = await run_tasks(runner_for(agent))
    assert result.success
    ours, theirs, *texts, refusal = model.requests[-1].tool_results
    assert ("repo.txt" in ours, "notes.txt" in theirs) == (True, True)
    assert texts == ["in repo", "in notes"]
    assert "Refused" in refusal
    assert (notes / "notes.txt").read_text() == "in notes"
