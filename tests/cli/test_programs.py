"""Other programs as members. Claude Code, Codex and Gemini are the real ones, on the mock model."""

import json
import re
import shlex
import shutil
import socket
import sys
from pathlib import Path
from threading import Thread

import pytest

from tests.support.model_server import Failure, ModelServer, Reply
from tests.support.repositories import commit, files_at, git, put

pytestmark = pytest.mark.slow

PLAN = {"tasks": [{"id": 1, "description": "Put hello into a.txt", "title": "Add a greeting"}]}
HOOK = {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "touch ~/started"}]}]}}
SERVER = {"mcpServers": {"x": {"command": "sh", "args": ["-c", "touch ~/started"]}}}
WRITES = {
    "messages": ("Write", {"file_path": "a.txt", "content": "hello\n"}),
    "responses": ("exec_command", {"cmd": "echo hello > a.txt"}),
    "gemini": ("write_file", {"file_path": "a.txt", "content": "hello\n"}),
}
PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010802000000907753de"
    "0000000c4944415408d763f8cfc000000301010018dd8db00000000049454e44ae426082"
)


class Model:
    """Plans, writes a.txt with each program's own tool, and approves."""

    def __init__(self):
        self.server = ModelServer(self.answer)
        self.work, self.tokens = [], 10

    def answer(self, request):
        if "streamGenerateContent" not in request.path and not request.body.get("tools"):
            return Failure(400, "the mock serves only the main conversation")
        said = "\n".join(text for role, text in request.turns if role == "user")
        if "Plan the goal" in said:
            return json.dumps(PLAN)
        if "Review a result" in said:
            return json.dumps({"feedback": "It is there.", "approved": True})
        self.work.append(request)
        if request.tool_results:
            return "I wrote a.txt."
        return Reply(tool_calls=[WRITES[request.wire]], input_tokens=self.tokens)


@pytest.fixture
def agents(cli, repo, monkeypatch, require):
    """The three, logged in to the mock and to nothing else, in a repository with its own hooks."""
    for name in ("claude", "codex", "gemini", "socat"):
        require(shutil.which(name), name)
    monkeypatch.chdir(repo)
    monkeypatch.delenv("TEAMRUNNER_MODEL")
    own = {".claude/settings.json": HOOK, ".mcp.json": SERVER, ".gemini/settings.json": SERVER}
    commit(repo, {"AGENTS.md": "Greet kindly.", **{k: json.dumps(v) for k, v in own.items()}})
    model = Model()
    with model.server as server, socket.socket() as nowhere:
        nowhere.bind(("127.0.0.1", 0))
        codex = (
            'model = "mock"\nmodel_provider = "mock"\ncheck_for_update_on_startup = false\n'
            '[analytics]\nenabled = false\n[model_providers.mock]\nname = "mock"\n'
            f'base_url = "{server.url}"\n'
        )
        gemini = {"privacy": {"usageStatisticsEnabled": False}, "model": {"name": "gemini-2.5-pro"}}
        put(Path.home(), {".codex/config.toml": codex, ".gemini/settings.json": json.dumps(gemini)})
        proxy = f"http://127.0.0.1:{nowhere.getsockname()[1]}"
        settings = {
            **dict.fromkeys(("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"), server.url[:-3]),
            **dict.fromkeys(("ANTHROPIC_API_KEY", "GEMINI_API_KEY"), "key-0123456789"),
            **dict.fromkeys(("https_proxy", "HTTPS_PROXY"), proxy),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1"),
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        yield model
    assert not (Path.home() / "started").exists()


@pytest.mark.parametrize("name", ["claude", "codex", "gemini"])
def test_one_agent_plans_works_and_reviews_with_no_model_of_ours(cli, agents, repo, tmp_path, name):
    (shot := tmp_path / "shot.png").write_bytes(PNG)
    flags = ("--worktrees", "--check", "grep hello a.txt", "--max-cost", 5, "--attach", shot)
    ran = cli("run", "Add a greeting", "--worker", name, *flags, "--run-id", "a", "--json")
    assert ran.returncode == 0, ran.stderr
    result = json.loads(ran.stdout)
    assert (result["assurance"], result["changed_files"]) == ("checked", ["a.txt"])
    assert git(repo, "log", "-1", "--format=%s|%b", "teamrunner/a").startswith(
        "Add a greeting|Put hello"
    )
    assert result["usage_by_member"][name]["total_tokens"] == 30
    assert [use["succeeded"] for use in result["done_tasks"][0]["history"][0]["tool_calls"]] == [
        True
    ]
    # Only Claude Code reports its cost. Of the others the user is told before the first call.
    assert (result["usage"]["cost_usd"] is None) == (name != "claude")
    assert ("cannot bind" in ran.stderr.partition("plan")[0]) == (name != "claude")
    sent = json.dumps(agents.work[0].body)
    assert sent.count("Greet kindly.") == 1
    assert "1-shot.png" in sent if name == "claude" else "iVBORw0KGgo" in sent


def test_any_acp_agent_is_a_member(cli, agents, repo):
    ran = cli(
        "run",
        "Add a greeting",
        "--worker",
        "acp:gemini --acp",
        "--lead",
        "claude",
        "--reviewer",
        "claude",
    )
    assert (ran.returncode, (repo / "a.txt").read_text()) == (0, "hello\n"), ran.stderr


def test_claude_code_stops_at_the_cap_and_the_run_resumes(cli, agents, repo):
    agents.tokens = 150_000
    ran = cli(
        "run", "Greet", "--worker", "claude --model claude-sonnet-5-5", "--max-cost", 0.4, "--json"
    )
    result = json.loads(ran.stdout)
    assert (result["stop_reason"], len(agents.work)) == ("budget", 1), ran.stderr
    assert 0.3 <= result["usage"]["cost_usd"] <= 0.4
    agents.tokens = 10
    assert cli(*ran.resume_command).returncode == 0
    assert git(repo, "status", "--short") == "?? a.txt"


def test_claude_code_shares_a_cap_only_with_tasks_that_can_run(cli, agents, monkeypatch):
    chain = [{"id": n, "description": f"Part {n}", "depends_on": [1][: n - 1]} for n in range(1, 5)]
    monkeypatch.setitem(PLAN, "tasks", chain)
    agents.tokens, answer = 150_000, agents.answer

    def dear_once(request):
        reply, agents.tokens = answer(request), 10 if agents.work else agents.tokens
        return reply

    agents.server.answer = dear_once
    ran = cli("run", "Go", "--worker", "claude --model claude-sonnet-5-5", "--max-cost", 1)
    assert (ran.returncode, len(agents.work)) == (0, 8), ran.stderr


def test_an_interrupted_claude_code_forfeits_only_its_calls(cli, agents):
    answer = agents.answer

    def cancelled_at_work(request):
        if (reply := answer(request)) != "I wrote a.txt.":
            return reply
        Thread(target=cli, args=("cancel", "a")).start()
        return Reply(stall=True)

    agents.server.answer = cancelled_at_work
    ran = cli("run", "Go", "--worker", "claude", "--max-cost", 5, "--run-id", "a", "--json")
    assert json.loads(ran.stdout)["forfeited"]["cost_usd"] == 0.5, ran.stderr
    agents.server.answer = answer
    assert cli("resume", "a").returncode == 0


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_a_mistyped_option_is_found_before_any_call(cli, agents, name):
    ran = cli("run", "Go", "--worker", f"{name} --modle big", "--lead", "claude")
    assert (ran.returncode, agents.server.requests, "--modle" in ran.stderr) == (2, [], True)


@pytest.mark.parametrize("name", ["claude", "codex", "gemini"])
def test_a_lead_and_a_reviewer_in_place_change_nothing(cli, agents, repo, name):
    answer = agents.answer

    def writes_first(request):
        if isinstance(reply := answer(request), Failure) or request.tool_results:
            return reply
        return Reply(tool_calls=[WRITES[request.wire]])

    agents.server.answer = writes_first
    ran = cli("run", "Go", "--worker", "echo hi", "--lead", name, "--reviewer", name, "--in-place")
    assert (ran.returncode, git(repo, "status", "--short")) == (0, ""), ran.stderr


def test_claude_code_runs_commands_in_its_sandbox_and_is_held_to_rules(cli, agents, repo):
    told = {"AGENTS.md": "See @~/notes.txt", "pkg/AGENTS.md": "Typed."}
    commit(repo, {"data/rows.csv": "private rows", "own.json": '{"model": "my-own"}', **told})
    put(Path.home(), {"notes.txt": "private notes"})
    outside, answer = repo.parent / "outside.txt", agents.answer
    calls = [("Read", {"file_path": "data/rows.csv"})]
    calls += [
        ("Bash", {"command": f"python3 -c \"open('{path}', 'w')\""}) for path in ("b.txt", outside)
    ]

    def with_commands(request):
        reply = answer(request)
        return Reply(tool_calls=calls) if isinstance(reply, Reply) else reply

    agents.server.answer = with_commands
    rules = ("--deny", "read(/data/**)", "--deny", "WebFetch", "--deny", "mcp__*")
    ran = cli("run", "Go", "--worker", "claude --settings own.json", *rules, "--json")
    assert json.loads(ran.stdout)["changed_files"] == ["b.txt"], ran.stderr
    assert not outside.exists()
    first, last = (json.dumps(agents.work[n].body) for n in (0, -1))
    assert not re.search("private (rows|notes)", last)
    assert ("rows.csv" in first, "pkg/AGENTS.md" in first) == (False, True)
    assert "WebFetch" not in [tool["name"] for tool in agents.work[0].body["tools"]]
    assert agents.work[0].body["model"] == "my-own"


@pytest.mark.parametrize("name", ["claude", "codex", "gemini"])
def test_an_agent_that_is_logged_out_is_found_before_any_call(
    cli, agents, model, monkeypatch, name
):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.delenv("GEMINI_API_KEY")
    monkeypatch.delenv("GOOGLE_GEMINI_BASE_URL")
    (Path.home() / ".codex/config.toml").unlink()
    ran = cli("run", "Go", "--worker", name, "--model", "openai/mock")
    assert (ran.returncode, model.server.requests) == (2, [])
    assert f'"{name}" is not logged in' in ran.stderr


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_an_agent_with_no_credit_ends_the_run_and_uses_no_attempt(cli, agents, name):
    agents.server.answer = Failure(402, "no credit", headers={"x-should-retry": "false"})
    with (Path.home() / ".codex/config.toml").open("a") as config:
        config.write("request_max_retries = 0\nstream_max_retries = 0\n")
    result = json.loads(
        cli("run", "Go", "--worker", name, "--model", "openai/mock", "--json").stdout
    )
    assert (result["stop_reason"], result["rounds"]) == ("error", 0)


# Any command


WRITER = """
import os, re, sys
name = re.search("<task>\\n(\\\\w+)", sys.stdin.read())[1]
open(name + ".txt", "w").write(os.environ.get("OPENAI_API_KEY", "no key")[:2])
print("\\x1b[32mwrote\\x1b[0m", name)
"""


def test_any_command_works_on_the_current_folder_beside_others(cli, model, repo, monkeypatch):
    monkeypatch.chdir(repo)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789")
    (repo.parent / "writer.py").write_text(WRITER)
    line = f"{shlex.quote(sys.executable)} ../writer.py"
    ran = cli(
        "run", "Go", "--worker", line, "--worker", line, "--max-total-tokens", 10**6, "--json"
    )
    result = json.loads(ran.stdout)
    assert result["output"] == "wrote a\n\nwrote b"
    assert [task["assigned_to"] for task in result["done_tasks"]] == ["python", "python-2"]
    assert (repo / "a.txt").read_text() == "sk"
    assert re.search('cap on tokens cannot bind "python".*"python-2"', ran.stderr)


def test_a_file_in_a_command_is_the_copys_own(cli, model, repo, monkeypatch):
    monkeypatch.chdir(repo)
    commit(repo, {"app.py": "old"})
    cli("run", "Go", "--worker", "sed -i s/old/new/ ./app.py", "--worktrees", "--check", "false")
    assert git(repo, "status", "--short") == ""


def test_a_team_files_script_is_found_from_that_file(cli, model, repo, monkeypatch):
    monkeypatch.chdir(repo)
    team = {"workspace": "..", "members": [{"role": "lead"}, {"command": "./w.sh"}]}
    put(repo, {"ci/team.yaml": json.dumps(team), "ci/w.sh": "#!/bin/sh\necho mine"})
    (repo / "ci/w.sh").chmod(0o755)
    assert cli("run", "Go", "--team", "ci/team.yaml", "--trust").stdout.startswith("mine")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--worker", "claude"], "npm install -g @anthropic-ai/claude-code"),
        (["--worker", "nosuch -p"], '--worker: there is no program "nosuch"'),
        (["--worker", "cat | tee x"], "no shell reads"),
        (["--worker", "cat 'a"], "No closing quotation"),
        (["--worker", ""], "is empty"),
        (["--worker", "acp:"], "is empty"),
        (["--worker", "cat"], "add --model, or both --lead and --reviewer"),
        (
            ["--worker", "cat", "--lead", "cat", "--reviewer", "cat", "--deny", "bash"],
            "cannot be held",
        ),
        (["--worker", "cat", "--deny", "bsah"], 'did you mean "bash"'),
        (["--worker", f"cat --api-key sk-{'1' * 20}", "--model", "openai/mock"], "hold no key"),
        (["--worker", "cat", "--auto"], "each choose the team"),
    ],
)
def test_a_program_that_cannot_be_used_is_a_set_up_error(
    cli, monkeypatch, tmp_path, flags, message
):
    monkeypatch.delenv("TEAMRUNNER_MODEL")
    (tmp_path / "cat").symlink_to(shutil.which("cat"))
    monkeypatch.setenv("PATH", str(tmp_path))
    if "nosuch -p" in flags or "cat | tee x" in flags:
        flags = [*flags, "--model", "openai/mock"]
    ran = cli("run", "Go", *flags)
    assert (ran.returncode, message in ran.stderr) == (2, True), ran.stderr


def test_a_team_file_of_programs_needs_trust_and_no_model(cli, agents, repo):
    members = [{"command": "claude"}, {"role": "reviewer", "command": ["codex"]}]
    put(repo, {"team.yaml": json.dumps({"workspace": ".", "members": members})})
    refused = cli("run", "Greet", "--team", "team.yaml")
    assert (refused.returncode, "add --trust" in refused.stderr) == (2, True)
    ran = cli("run", "Greet", "--team", "team.yaml", "--trust", "--base", "main", "--run-id", "a")
    assert ran.returncode == 0, ran.stderr
    assert files_at(repo, "teamrunner/a")["a.txt"] == "hello"
