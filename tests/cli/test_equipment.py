"""The flags and team-file keys that equip the built-in agents."""

import json
import shutil
import sys

import pytest

from tests.support.model_server import Failure, ModelServer, Reply
from tests.support.repositories import commit, files_at, git, put
from tests.tools import mcp_server

PNG = b"\x89PNG\r\n\x1a\npixels"


def test_flags_reach_the_request_and_a_resume_keeps_them(cli, model, tmp_path):
    put(tmp_path, {"shot.png": PNG})
    model.tasks, model.work = ["look"], Failure(401)
    flags = [
        "--effort",
        "high",
        "--wire-format",
        "responses",
        "--extra-body",
        '{"seed": 1}',
        "--web",
    ]
    stopped = cli("run", "Go", *flags, "--attach", "shot.png")
    (tmp_path / "shot.png").unlink()
    model.work = Reply("So.", search=("q", "https://example.com/a"))
    ran = cli(*stopped.resume_command)
    assert (ran.stdout, "source: https://example.com/a" in ran.stderr) == ("So.\n", True)
    work = model.server.requests[-2]
    assert (work.body["reasoning"], work.body["seed"]) == ({"effort": "high"}, 1)
    assert (work.tools, work.attachments) == (["web_search"], [("image/png", PNG)])


def test_a_run_that_an_outage_stopped_resumes_with_a_fallback(cli, model, monkeypatch):
    model.work = Failure(429, type="insufficient_quota")
    stopped = cli("run", "Go")
    with ModelServer(lambda request: model.review(request)) as other:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", other.url)
        ran = cli(*stopped.resume_command, "--fallback", "anthropic/mock")
    assert (ran.returncode, "openai/mock is passed over" in ran.stderr) == (0, True)


def test_base_starts_a_branch_elsewhere_whose_commits_have_the_leads_titles(cli, model, repo):
    git(repo, "tag", "v1")
    commit(repo, {"later.txt": "x"})
    model.tasks = [{"description": "a.txt=one", "title": "Add the first file"}]
    assert cli("run", "Go", "--workspace", repo, "--base", "v1", "--run-id", "a").returncode == 0
    assert files_at(repo, "teamrunner/a").keys() == {"README", "a.txt"}
    assert git(repo, "log", "-1", "--format=%s", "teamrunner/a") == "Add the first file"
    wrong = cli("run", "Go", "--workspace", repo, "--base", "v2")
    assert (wrong.returncode, '"v2"' in wrong.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--network"]])
def test_commands_reach_a_server_only_with_network_and_show_no_colours(
    cli, model, repo, flags, require
):
    require(shutil.which("bwrap"), "bubblewrap")
    reach = f"(exec 3<>/dev/tcp/127.0.0.1/{model.server.port}) 2>/dev/null"
    line = rf"printf '1%%\r2%%\r\e[32mok\e[0m  \n'; if {reach}; then echo reached; fi"
    model.tasks = ["look"]
    model.work = lambda r: (
        repr(r.tool_results[0])
        if r.tool_results
        else Reply(tool_calls=[("bash", {"command": line})])
    )
    ran = cli("run", "Go", "--workspace", repo, *flags)
    assert ran.stdout.strip() == repr(r"[text up to a \r left out] ok  " + "\nreached" * len(flags))


@pytest.mark.slow
def test_mcp_starts_only_the_named_file_and_only_as_it_was(cli, model, tmp_path):
    file = {"mcpServers": {"kit": {"command": sys.executable, "args": [mcp_server.__file__]}}}
    put(tmp_path, {".mcp.json": json.dumps(file)})
    model.tasks = ["look"]
    assert cli("run", "Go").returncode == 0
    assert not any(request.tools for request in model.server.requests)

    work, model.work = model.work, Failure(401)
    stopped = cli("run", "Go", "--mcp", ".mcp.json", "--deny", "mcp__kit__echo")
    offered = model.server.requests[-1].tools
    assert (len(offered) > 3, "echo" in offered) == (True, False)
    file["mcpServers"]["kit"]["env"] = {"A": "b"}
    put(tmp_path, {".mcp.json": json.dumps(file)})
    model.work = work
    refused = cli(*stopped.resume_command)
    assert (refused.returncode, "has changed" in refused.stderr) == (2, True)
    assert cli(*stopped.resume_command, "--mcp", ".mcp.json").returncode == 0


@pytest.mark.parametrize(
    "keys",
    [{"web": True}, {"network": True}, {"extra_body": {"a": 1}}, {"extra_headers": {"a": "b"}}],
)
def test_a_team_file_needs_trust_to_send_more_elsewhere(cli, tmp_path, keys):
    put(tmp_path, {"team.yaml": json.dumps({"model": "openai/mock", "members": [{}], **keys})})
    ran = cli("run", "Go", "--team", "team.yaml")
    assert (ran.returncode, "add --trust" in ran.stderr) == (2, True)


def test_a_team_file_equips_the_team_and_each_member(cli, model, tmp_path, monkeypatch):
    monkeypatch.setenv("GATE", "open")
    model.tasks = ["look"]
    text = """
        model: openai/first
        fallback: openai/second
        effort: Low
        extra_headers: {x-gate: "${GATE}"}
        members:
          - {id: w, effort: high, wire_format: responses, extra_body: {seed: 1, a: ["1", True]}}
    """
    put(tmp_path, {"team.yaml": text})
    model.work = lambda request: "ok" if request.body["model"] == "second" else Failure(404)
    ran = cli("run", "Go", "--team", "team.yaml", "--trust")
    assert ran.stdout == "ok\n", ran.stderr
    plan, work, again = model.server.requests
    assert (plan.body["reasoning_effort"], plan.headers["x-gate"]) == ("low", "open")
    assert (work.body["reasoning"], work.body["seed"]) == ({"effort": "high"}, 1)
    assert work.body["a"] == ["1", True]
    assert (work.headers["x-gate"], again.body["reasoning_effort"]) == ("open", "high")
