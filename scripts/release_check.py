"""Install the last commit in each way that a user may, and use it. Run this before a release.

    python3 scripts/release_check.py [STEP ...]

    lowest    Python 3.11, the lowest declared versions: the wheel, bare and with each extra alone
    newest    Python 3.13: the bare wheel, and each extra alone, added as its error message says
    git       Plain pip and a git URL, with one extra asked for and one added afterwards
    scripts   Both of the README's scripts, in a fresh clone with an empty home folder and no uv
    tests     The tests that lean most on dependencies, at their lowest versions and on Python 3.13

The sdist and the wheel are always built and checked. It needs uv, git, openssl, Postgres, the
Temporal CLI, both Pythons and the network, and it downloads local/tiny.
"""

import asyncio
import email
import importlib
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
import tomllib
import traceback
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GOAL = "Name the capital of France."
TEAM_FILE = "name: docs\nmembers: [{id: writer}]\n"
TEST_TOOLS = "blockbuster hypothesis jsonschema pytest pytest-asyncio pytest-timeout trio"
TESTS = """
    agents/files/test_bounded_yaml.py agents/test_agent.py autoteam/test_team_file.py calls
    cli/test_control_codes.py cli/test_run.py cli/report/test_patches.py core/test_plans.py
    llm/test_prices.py llm/test_schemas.py runner/test_cancellation.py store/test_fixtures.py
    testing/test_recording.py tools/builtin/test_search.py tools/test_tool.py
    workspace/test_process.py workspace/test_shell.py
"""


def run(*command, statuses=(0,), **options):
    """Return all that the command printed."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    ran = subprocess.run(command, text=True, **pipes, **options)
    said = f"{shlex.join(map(str, command))} ended with {ran.returncode}\n{ran.stdout}"
    assert ran.returncode in statuses, said
    return ran.stdout


# What a user does. Each of these runs in the environment under test, against a mock model.


def command(*arguments, **options):
    return run("teamrunner", *arguments, **options)


def finish(executor=None, agent=None):
    from teamrunner import Agent, AgentTeam, TeamRole, TeamRunner

    runner = TeamRunner.with_agent(AgentTeam("docs"), agent or Agent("openai/mock"))
    if executor:
        runner.team.add_member("worker", TeamRole.WORKER)
        runner.bind_session("worker", executor)
    else:
        runner.add_worker("worker")
    result = asyncio.run(runner.run_until_done(GOAL, tasks=[GOAL]))
    assert result.success, result
    assert result.output
    return result


def use_base():
    import teamrunner

    assert Path(teamrunner.__file__).is_relative_to(sys.prefix)
    assert all(getattr(teamrunner, name) for name in teamrunner.__all__)
    finish()
    flags = ("--model", "openai/gpt-4o-mini", "--workspace", ".", "--max-cost", "1")
    assert "finished work" in command("run", GOAL, *flags, "--run-id", "first")
    assert "</html>" in command("report", "first", "-o", "-")


def use_web():
    import httpx

    from teamrunner import SQLiteStore, TeamRunner
    from teamrunner.integrations import web
    from tests.support.web import by_token, served

    async def as_a_member():
        runner = TeamRunner.create("openai/mock", store=SQLiteStore("runs.db"))
        async with served(web.app(runner, authenticate=by_token)) as url:
            member = web.A2AExecutor(url, headers={"Authorization": "Bearer north"})
            assert "finished work" in await member.execute(GOAL)

    asyncio.run(as_a_member())
    serve = ["teamrunner", "ui", "--store", "runs.db"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as ui:
        try:
            url, _, token = ui.stdout.readline().strip().partition("#token=")
            with httpx.Client(
                headers={"Authorization": f"Bearer {token}"}, trust_env=False
            ) as client:
                assert "function goLive" in client.get(url).text
                assert client.get(f"{url}runs").json()[0]["stop_reason"] == "done"
        finally:
            ui.terminate()


def use_postgres():
    import teamrunner.store.postgres

    teamrunner.store.postgres.PostgresStore("postgresql://127.0.0.1/unopened")
    from tests.support.postgres import Server

    with Server() as server:
        assert "finished work" in command("run", GOAL, "--store", server.new_database())


def use_bedrock():
    from teamrunner import Agent

    os.environ.update(AWS_REGION="eu-west-1", AWS_ACCESS_KEY_ID="a", AWS_SECRET_ACCESS_KEY="b" * 40)
    os.environ.update(AWS_EC2_METADATA_DISABLED="true")
    finish(agent=Agent("bedrock/qwen.mock", base_url=os.environ["OPENAI_BASE_URL"][:-3]))


def use_vertex():
    from teamrunner import Agent

    class Tokens(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"access_token": "a", "expires_in": 3600}')

    tokens = HTTPServer(("127.0.0.1", 0), Tokens)
    threading.Thread(target=tokens.serve_forever, daemon=True).start()
    account = {"type": "service_account", "project_id": "a", "client_email": "a@example.com"}
    account["private_key"] = run("openssl", "genpkey", "-quiet", "-algorithm", "RSA")
    account["token_uri"] = f"http://127.0.0.1:{tokens.server_port}"
    Path("account.json").write_text(json.dumps(account))
    os.environ.update(GOOGLE_APPLICATION_CREDENTIALS="account.json", NO_GCE_CHECK="true")
    finish(agent=Agent("vertex/mock", base_url=os.environ["OPENAI_BASE_URL"]))


def use_local():
    from teamrunner import Agent

    assert finish(agent=Agent("local/tiny", temperature=0, max_output_tokens=100)).usage.calls


def use_mcp():
    """Our client calls our server, on both transports."""
    from teamrunner import MCPServer
    from teamrunner.tools.permissions import Gate
    from teamrunner.tools.toolbox import Toolbox

    async def ask(server):
        async with server.connect() as tools:
            answer = await Toolbox(tools, Gate()).run("ask_team", '{"goal": "Say hello"}')
        assert "finished work" in answer.text, answer

    asyncio.run(ask(MCPServer.stdio(["teamrunner", "serve"], env=dict(os.environ))))
    serve = ["teamrunner", "serve", "--http", "--port", "0"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            asyncio.run(ask(MCPServer.http(re.search(r"http://\S+", server.stderr.readline())[0])))
        finally:
            server.terminate()


def use_temporal():
    from teamrunner.integrations.temporal import TeamClient

    async def through_a_worker():
        from temporalio.testing import WorkflowEnvironment

        program = shutil.which("temporal")
        assert program, "the Temporal CLI is not on PATH"
        async with await WorkflowEnvironment.start_local(dev_server_existing_path=program) as dev:
            address = dev.client.service_client.config.target_host
            flags = ("--team", "team.yaml", "--payloads", "payloads", "--address", address)
            worker = await asyncio.create_subprocess_exec("teamrunner", "worker", *flags)
            try:
                client = TeamClient(dev.client, "docs", payloads="payloads")
                return await asyncio.wait_for(client.run_until_done(GOAL), 600)
            finally:
                worker.terminate()
                await worker.wait()

    assert asyncio.run(through_a_worker()).success


def use_otel():
    from teamrunner.integrations.otel import tracing

    from opentelemetry import trace  # isort: skip

    names = []

    # The extra has no SDK, so spans are noted here.
    class Tracer(trace.NoOpTracer):
        def start_span(self, name, *arguments, **options):
            names.append(name)
            return super().start_span(name, *arguments, **options)

    class Provider(trace.NoOpTracerProvider):
        def get_tracer(self, *arguments, **options):
            return Tracer()

    with tracing(Provider()):
        finish()
    assert "invoke_workflow docs" in names, names


def use_langgraph():
    from teamrunner.integrations.langgraph import LangGraphExecutor

    from langchain_core.language_models import FakeListChatModel  # isort: skip

    model = FakeListChatModel(responses=["Paris"])
    assert finish(LangGraphExecutor(model)).output == "Paris"


def use_pydantic_ai():
    from teamrunner.integrations.pydantic_ai import PydanticAIExecutor

    from pydantic_ai import Agent  # isort: skip

    assert finish(PydanticAIExecutor(Agent("test"))).usage.output_tokens


def use_openai_agents():
    importlib.import_module("teamrunner.integrations.openai_agents")
    runpy.run_path("openai_agents_as_member.py")


def use(name):
    from tests.support.model_server import ModelServer
    from tests.support.obliging_model import oblige

    with ModelServer(oblige) as server:
        os.environ.update(
            OPENAI_BASE_URL=server.url,
            OPENAI_API_KEY="a-key-for-the-mock",
            OPENAI_AGENTS_DISABLE_TRACING="1",
            TEAMRUNNER_MODEL="openai/mock",
        )
        globals()[f"use_{name.replace('-', '_')}"]()


class Release:
    """The last commit, built, and one environment that is made anew for each install."""

    def __init__(self, folder):
        self.folder, self.clone, self.venv = folder, folder / "clone", folder / "venv"
        self.python = self.venv / "bin" / "python"
        run("git", "clone", ROOT, self.clone)
        self.project = tomllib.loads((self.clone / "pyproject.toml").read_text())["project"]
        self.extras = sorted(self.project["optional-dependencies"].keys() - {"dev"})
        # The wheel is built from the sdist.
        run("uv", "build", "--out-dir", folder, self.clone)
        (self.wheel,), (self.sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
        shutil.copytree(self.clone / "tests/support", folder / "mock/tests/support")
        self.env = os.environ | {
            "PATH": f"{self.python.parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(folder / "mock"),
            # Bytecode outlives each environment, and so is made once.
            "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
            "PYTHONDONTWRITEBYTECODE": "",
        }

    def contents(self):
        tracked = set(run("git", "ls-files", cwd=self.clone).splitlines())
        with zipfile.ZipFile(self.wheel) as wheel:
            names = set(wheel.namelist())
            (info,) = {name.partition("/")[0] for name in names} - {"teamrunner"}
            metadata = email.message_from_bytes(wheel.read(f"{info}/METADATA"))
        shipped = {name for name in names if not name.startswith(info)}
        assert shipped == {name for name in tracked if name.startswith("teamrunner/")}
        assert f"{info}/licenses/LICENSE" in names
        assert f"## {metadata['Version']}" in (self.clone / "CHANGELOG.md").read_text()
        assert metadata.get_payload().startswith("# teamrunner")
        with tarfile.open(self.sdist) as sdist:
            sources = {name.partition("/")[2] for name in sdist.getnames()}
        assert sources == tracked | {"PKG-INFO"}, sources ^ tracked

    def install(self, version, extra=None, *, lowest=False):
        run("uv", "venv", "--clear", "--python", version, self.venv)
        wanted = [f"{self.wheel}[{extra}]" if extra else self.wheel]
        if lowest:
            # Only what is named here counts as direct.
            needs = self.project["optional-dependencies"].get(extra, ())
            wanted += ["--resolution", "lowest-direct", *self.project["dependencies"], *needs]
        run("uv", "pip", "install", "--python", self.python, *wanted)

    def as_user(self, *arguments, **options):
        desk = Path(tempfile.mkdtemp(dir=self.folder))
        (desk / "team.yaml").write_text(TEAM_FILE)
        shutil.copy(self.clone / "examples/frameworks/openai_agents_as_member.py", desk)
        env = self.env | {"XDG_DATA_HOME": f"{desk}-data"}
        return run(self.python, *arguments, cwd=desk, env=env, timeout=1_800, **options)

    def use(self, name, **options):
        return self.as_user("-P", Path(__file__).resolve(), "--use", name, **options)

    def follow_advice(self, extra):
        said = self.use(extra, statuses=[1])
        advice = re.search(rf"needs the extra `{extra}`.*; run: (.*)", said)
        assert advice, said
        others = {
            "local": ["run", GOAL, "--model", "local/tiny"],
            "mcp": ["serve", "--model", "ollama/mock"],
            "web": ["ui"],
            "temporal": ["worker", "--team", "team.yaml", "--payloads", "payloads"],
        }
        if extra in others:
            said = self.as_user("-m", "teamrunner", *others[extra], statuses=[2])
            assert advice[1] in said, said
        if extra == "mcp":
            code = "import teamrunner.integrations.mcp_server"
            assert advice[1] in self.as_user("-c", code, statuses=[1])
        run("sh", "-c", advice[1], cwd=self.folder)

    def lowest(self, extra):
        self.install("3.11", extra, lowest=True)
        self.use(extra or "base")

    def newest(self, extra):
        self.install("3.13")
        if extra:
            self.follow_advice(extra)
        self.use(extra or "base")

    def git(self):
        run(sys.executable, "-m", "venv", "--clear", self.venv)
        # Older pips take no URL without a host after a name.
        wanted = f"teamrunner[otel] @ git+file://localhost{self.clone}"
        run(self.python, "-m", "pip", "install", "--no-compile", wanted)
        self.use("base")
        self.use("otel")
        self.follow_advice("pydantic-ai")
        self.use("pydantic-ai")

    def scripts(self):
        clone, home = self.folder / "a fresh clone", self.folder / "home"
        home.mkdir()
        run("git", "clone", self.clone, clone)
        env = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "TEAMRUNNER_"))}
        path = [each for each in os.get_exec_path() if not shutil.which("uv", path=each)]
        env |= {"HOME": str(home), "PATH": os.pathsep.join(path), "PYTHONDONTWRITEBYTECODE": ""}
        flags = ("--model", "local/tiny", "--max-rounds", "1", "--max-total-tokens", "3000")
        # So small a model may well leave the goal not done.
        said = run(
            sys.executable, "scripts/run.py", GOAL, *flags, cwd=clone, env=env, statuses=[0, 1]
        )
        assert re.search(r"tokens \([1-9].* in, [1-9].* out\)", said), said
        run(sys.executable, "scripts/test.py", "tests/test_extras.py", cwd=clone, env=env)
        assert not run("git", "status", "--porcelain", cwd=clone)

    def tests(self, version):
        self.install(version, lowest=version == "3.11")
        run("uv", "pip", "install", "--python", self.python, *TEST_TOOLS.split())
        files = [f"tests/{name}" for name in TESTS.split()]
        # Only a maintainer writes the schema, and older pydantics word it otherwise.
        files += ["-k", "not published_schema_is_up_to_date"]
        env = self.env | {"PYTHONPATH": ""}
        print(
            run(self.python, "-m", "pytest", "-q", *files, cwd=self.clone, env=env).splitlines()[-1]
        )

    def checks(self):
        """Yield each check's name, whose first word is its step, its function and arguments."""
        for step in (self.lowest, self.newest):
            for extra in (None, *self.extras):
                yield f"{step.__name__} {extra or 'base'}", step, extra
        yield "git", self.git
        yield "scripts", self.scripts
        yield "tests lowest", self.tests, "3.11"
        yield "tests newest", self.tests, "3.13"


def main(steps):
    known = {"lowest", "newest", "git", "scripts", "tests"}
    if {step.partition(" ")[0] for step in steps} - known:
        sys.exit(__doc__)
    if not shutil.which("uv"):
        sys.exit("error: this needs uv on PATH; run: pip install uv")
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        release = Release(Path(folder).resolve())
        chosen = [each for each in release.checks() if each[0].startswith((*steps,) or "")]
        for name, check, *arguments in [("contents", release.contents), *chosen]:
            print(f"== {name}", flush=True)
            try:
                check(*arguments)
            except (AssertionError, subprocess.TimeoutExpired):
                traceback.print_exc()
                failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
    print(f"== all {len(chosen) + 1} checks passed")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--use"]:
        use(sys.argv[2])
    else:
        main(sys.argv[1:])
