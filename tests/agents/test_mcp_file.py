"""`.mcp.json` as editors write it."""

import json
import socket
import sys
import threading

import pytest

from teamrunner import TeamConfigError, load_mcp_servers
from tests.support.repositories import put

CLAUDE = """{"mcpServers": {
  "db": {"command": "npx", "args": ["-y", "${PACKAGE}", "${PORT:-5432}"], "env": {"KEY": "${KEY}"}},
  "wiki": {"type": "http", "url": "${BASE:-https://wiki.example}/mcp",
           "headers": {"Authorization": "Bearer ${KEY}"}}}}"""
CURSOR = """{"mcpServers": {
  "db": {"command": "npx -y ${env:PACKAGE} 5432", "envFile": "${workspaceFolder}${/}.env"},
  "wiki": {"url": "https://wiki.example/mcp", "headers": {"Authorization": "Bearer ${env:KEY}"}},
  "old": {"command": "${UNSET}", "disabled": true}}}"""
VS_CODE = """\ufeff{ // Servers for https://example.com\r
  "inputs": [{"type": "promptString", "id": "key"}, {"id": "db-port", "default": "5432"},],\r
  /* The database */ "servers": {\r
    "db": {"type": "stdio", "command": "npx", "args": ["-y", "db", "${input:db-port}"],\r
           "env": {"KEY": "${input:key}", "OTHER": null}, "dev": {"watch": "*.ts"}},\r
    "wiki": {"type": "streamable-http", "url": "https://wiki.example/mcp",\r
             "headers": {"Authorization": "Bearer ${input:key}"},},},}\r
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKAGE", "db")
    monkeypatch.setenv("KEY", "s3cret")
    for name in ("PORT", "BASE", "UNSET", "DB_PORT"):
        monkeypatch.delenv(name, raising=False)

    def load(text):
        put(tmp_path, {"mcp.json": text, ".env": "# Keys\r\nexport KEY='s3cret'\r\n"})
        return load_mcp_servers(tmp_path / "mcp.json", workspace=tmp_path)

    return load


@pytest.mark.parametrize("text", [CLAUDE, CURSOR, VS_CODE], ids=["claude", "cursor", "vscode"])
def test_each_editors_file_gives_the_same_servers(load, tmp_path, text):
    assert [(each._name, each._target, each._settings, each._cwd) for each in load(text)] == [
        ("db", ("npx", "-y", "db", "5432"), {"KEY": "s3cret"}, str(tmp_path)),
        ("wiki", "https://wiki.example/mcp", {"Authorization": "Bearer s3cret"}, None),
    ]


def server(**keys):
    return json.dumps({"mcpServers": {"my db": keys}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"mcpServers": {\n"a": {"command": “npx”}}}', "not JSON: line 2"),
        ('{"servers": {"a": {}, "a": {}}}', 'Duplicate key "a"'),
        (CLAUDE.encode("utf-16"), "save it as UTF-8"),
        ("", "not JSON"),
        ("[]", "names no server"),
        ("[" * 5_000, "nested too deeply"),
        (" " * 200_001, "over 200,000 characters"),
        (server(command="${UNSET}"), '"my db": .* set the variable "UNSET"'),
        (server(command="a", env={"K": "${input:api-key}"}), 'set the variable "API_KEY"'),
        (server(comand="a"), 'the key "command" is missing'),
        (server(command="a", url="http://b"), "keep one"),
        (server(type="ws", url="ws://b"), 'no type "ws"'),
        (server(command="a", args="-y b"), "must be a list"),
        (server(command="a", env={"K": ["b"]}), '"env" must hold text'),
        (server(command="a", envFile="gone"), "envFile .*gone: cannot be read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named_with_its_file(load, text, message):
    with pytest.raises(TeamConfigError, match=f"mcp.json: .*{message}"):
        load(text)


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_server_starts_in_the_workspace_and_one_on_the_older_transport_answers(
    load, tmp_path
):
    import uvicorn
    from mcp.server import MCPServer

    program = (
        "from mcp.server import MCPServer\ns = MCPServer()\ns.tool('near')(lambda: 1)\ns.run()"
    )
    put(tmp_path, {"server.py": program})
    old = MCPServer()
    old.tool("far")(lambda: 1)
    web = uvicorn.Server(uvicorn.Config(old.sse_app(), log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/sse"
        (thread := threading.Thread(target=web.run, args=([listener],))).start()
        servers = {"a": {"command": sys.executable, "args": ["server.py"]}, "b": {"url": url}}
        try:
            for each, name in zip(
                load(json.dumps({"mcpServers": servers})), ("near", "far"), strict=True
            ):
                async with each.connect() as (tool,):
                    assert (tool.name, await tool.function()) == (name, "1")
        finally:
            web.should_exit = True
            thread.join()
