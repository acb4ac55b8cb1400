"""`teamrunner plan` and `run --auto`."""

import asyncio
import json
import signal
import threading
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.autoteam.rosters import agent, roster
from tests.support.model_server import Failure, Reply
from tests.support.repositories import files_at

SCHEMA = Path(__file__).parents[2] / "docs" / "team-file.schema.json"
ROSTER = roster(
    agent("writer", "finder", "ghost", system_prompt="You write."),
    agent("finder", capabilities=["sourcing"], tool_names=["read"], system_prompt="You find."),
)


@pytest.fixture(autouse=True)
def designing(model):
    model.json = ROSTER
    model.tasks = [{"description": "alpha job", "assignee": "writer"}]


def test_plan_shows_the_roster_its_dependencies_and_the_reason_for_its_formation(
    cli, model, tmp_path
):
    ran = cli("plan", "Write about bees", "--workspace", ".")
    assert (ran.returncode, len(model.server.requests), list(tmp_path.iterdir())) == (0, 1, [])
    assert ran.stdout.splitlines() == [
        'team "crew", 2 agents',
        "reasoning: why",
        "- finder: role of finder",
        "    capabilities: sourcing",
        "    tools: read",
        "- writer: role of writer",
        "    needs: finder",
        "formation: sequential, as the agents form one chain",
    ]
    assert 'warning: dropped the dependency of "writer" on "ghost"' in ran.stderr
    assert "in 1 call" in ran.stderr.splitlines()[-1]


def test_a_roster_cannot_drive_the_terminal(cli, model):
    model.json = roster(agent("a", role="\x1b[2Jx\nformation: fake"), reasoning="\x1b]0;y\x07")
    lines = cli("plan", "a task").stdout.splitlines()
    assert not any("\x1b" in line or line.startswith("formation: fake") for line in lines)
    assert r"- a: \x1b[2Jx formation: fake" in lines


@pytest.mark.slow
def test_plan_an_edit_by_hand_and_run_work_in_turn(cli, model, tmp_path, monkeypatch):
    (tmp_path / "teams").mkdir()
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-0123456789")
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.delenv("TEAMRUNNER_MODEL")
    where = ("--model", "openai/mock", "--base-url", model.server.url, "--workspace", ".")
    assert cli("plan", "a task", *where, "-o", "teams/t.yaml").returncode == 0
    text = (file := tmp_path / "teams" / "t.yaml").read_text()
    jsonschema.validate(keys := yaml.safe_load(text), json.loads(SCHEMA.read_text()))
    assert (keys["version"], keys["workspace"], keys["api_key_env"]) == (1, "..", "OPENAI_API_KEY")
    assert "sk-secret" not in text

    edited = text.replace("You write.", "You rhyme.").replace("\n", " \r\n")
    file.write_bytes(f"\ufeff{edited}".encode())
    ran = cli("run", "a goal", "--team", "teams/t.yaml")

    assert (ran.returncode, ran.stdout) == (0, "did alpha job\n")
    _, lead, work, _ = model.server.requests
    assert "writer: Needs the results of finder" in lead.prompt
    assert (work.system, work.tools) == ("You rhyme.", [])
    assert "authorization" not in work.headers
    assert ran.stderr.count("OPENAI_API_KEY is not sent") == 1
    assert f"agents work in copies of {tmp_path}" in ran.stderr
    assert "--trust" in text
    assert cli("run", "a goal", "--team", "teams/t.yaml", "--trust").returncode == 0
    assert model.server.requests[-1].headers["authorization"] == "Bearer sk-secret-0123456789"


def test_plan_replaces_a_file_only_when_forced(cli, model, tmp_path):
    (file := tmp_path / "t.yaml").write_text("my edits")
    for name, complaint in [("t.yaml", "add --force"), ("no/t.yaml", "a folder that exists")]:
        ran = cli("plan", "a task", "-o", name)
        assert (ran.returncode, complaint in ran.stderr) == (2, True)
    assert (file.read_text(), model.server.requests) == ("my edits", [])

    url = f"{model.server.url}?key=hidden"
    assert cli("plan", "x", "-o", "t.yaml", "--force", "--base-url", url).returncode == 0
    assert "finder" in file.read_text()
    assert "hidden" not in file.read_text()


def test_auto_goes_from_a_sentence_to_a_result(cli, model):
    ran = cli("run", "Write about bees", "--auto", "--max-agents", "2", "--json")
    result = json.loads(ran.stdout)
    assert (ran.returncode, result["output"]) == (0, "did alpha job")
    assert result["usage_by_member"].keys() == {"lead", "finder", "writer", "reviewer"}
    assert result["metadata"]["design_usage"]["calls"] == 1
    assert "- finder: role of finder" in ran.stderr
    design, lead, work, _ = model.server.requests
    assert "2 at most" in design.prompt
    assert "writer: Needs the results of finder" in lead.prompt
    assert work.system == "You write."


def test_one_ceiling_holds_for_the_design_and_the_run(cli, model):
    capped = ("run", "a goal", "--auto", "--max-total-tokens", "20000")
    assert cli(*capped).returncode == 0
    calls = len(model.server.requests)

    model.json = Reply(ROSTER, input_tokens=19_900)
    ran = cli(*capped)
    assert (ran.returncode, len(model.server.requests)) == (1, calls + 1)
    assert "budget" in ran.stderr


@pytest.mark.parametrize(
    ("answer", "status", "complaint"),
    [("prose", 1, "no usable roster in 3 tries"), (Failure(401, "bad key"), 2, "bad key")],
)
def test_a_design_that_fails_says_why_and_what_it_cost(cli, model, answer, status, complaint):
    model.json = answer
    ran = cli("run", "a goal", "--auto")
    assert (ran.returncode, ran.stdout) == (status, "")
    assert ("in 3 calls" in ran.stderr) == (answer == "prose")
    assert complaint in ran.stderr.splitlines()[-1]


@pytest.mark.slow
def test_a_signal_stops_the_design(teamrunner, model):
    asked = threading.Event()
    model.json = lambda request: asked.set() or asyncio.Event().wait()
    process = teamrunner.start("plan", "a task")
    assert asked.wait(60)
    process.send_signal(signal.SIGTERM)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, out, "Traceback" in err) == (130, "", False)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("run", "x", "--team", "t.yaml"), 't.yaml: no key "baseurl"; did you mean "base_url"?'),
        (("run", "x", "--team", "gone.yaml"), "gone.yaml: cannot be read"),
        (("run", "x", "--team", ""), "a team needs the path of a file"),
        (("run", "x", "--team", "t.yaml", "--auto"), "--team and --auto each choose the team"),
        (("run", "x", "--team", "t.yaml", "--workers", "4"), "--team chooses the workers"),
        (("run", "x", "--auto", "--agents", "."), "--auto and --agents each choose the team"),
        (("run", "x", "--max-agents", "2"), "--max-agents does nothing without --auto"),
        (("run", "x", "--auto", "--max-cost", "1"), "cap with --max-total-tokens"),
        (("plan", "x", "--check", "true"), "add -o FILE"),
        (("plan", " "), "the task is empty"),
        (("plan", "x", "--max-agents", "0"), "--max-agents"),
    ],
)
def test_a_mistake_gets_one_line_and_no_call(cli, model, tmp_path, arguments, complaint):
    (tmp_path / "t.yaml").write_text("baseurl: x\nmembers: []")
    ran = cli(*arguments)
    assert (ran.returncode, model.server.requests) == (2, [])
    (line,) = (line for line in ran.stderr.splitlines() if line != "designing a team")
    assert complaint in line


@pytest.mark.parametrize(
    ("flags", "saved"), [(("--in-place",), "in_place: true"), (("--protect", "a"), "protect:")]
)
def test_plan_saves_where_tasks_work(cli, model, tmp_path, flags, saved):
    model.json = roster(agent("writer", system_prompt="You rhyme."))
    assert cli("plan", "Go", "--workspace", ".", "-o", "team.yaml", *flags).returncode == 0
    assert f"\n{saved}" in (tmp_path / "team.yaml").read_text()


@pytest.mark.slow
def test_auto_and_a_saved_plan_keep_checks_and_worktrees(cli, model, repo, monkeypatch):
    monkeypatch.chdir(repo)
    model.json = roster(agent("writer", tool_names=["write"], system_prompt="You write."))
    flags = ("--worktrees", "--protect", "README", "--check", "true", "--final-check", "cat a.txt")
    command = cli("plan", "a task", *flags, "-o", "my t.yaml").after("saved; run it with")
    saved = yaml.safe_load((repo / "my t.yaml").read_text())
    assert (saved["workspace"], saved["checks"]) == (".", ["true"])
    assert (saved["worktrees"], saved["protect"]) == (True, ["README"])

    for arguments in (command[command.index("run") :], ["run", "Go", "--auto", *flags]):
        ran = cli(*arguments)
        assert (ran.returncode, "final checks passed" in ran.stderr) == (0, True)
        assert "b.txt" in files_at(repo, ran.after("to merge it")[-1])
