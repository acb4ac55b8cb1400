"""`plan`, `run --auto` and `run --team`."""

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


def test_plan_an_edit_by_hand_and_run_work_in_turn(teamrunner, model, tmp_path):
    (tmp_path / "teams").mkdir()
    env = {"OPENAI_API_KEY": "sk-secret-0123456789", "OPENAI_BASE_URL": "", "TEAMRUNNER_MODEL": ""}
    where = ("--model", "openai/mock", "--base-url", model.server.url, "--workspace", ".")
    assert teamrunner("plan", "a task", *where, "-o", "teams/t.yaml", env=env).returncode == 0
    text = (file := tmp_path / "teams" / "t.yaml").read_text()
    jsonschema.validate(keys := yaml.safe_load(text), json.loads(SCHEMA.read_text()))
    assert (keys["version"], keys["workspace"], keys["api_key_env"]) == (1, "..", "OPENAI_API_KEY")
    assert "sk-secret" not in text

    edited = text.replace("You write.", "You rhyme.").replace("\n", " \r\n")
    file.write_bytes(f"\ufeff{edited}".encode())
    ran = teamrunner("run", "a goal", "--team", "teams/t.yaml", env=env)

    assert (ran.returncode, ran.stdout) == (0, "did alpha job\n")
    _, lead, work, _ = model.server.requests
    assert "writer: Needs the results of finder" in lead.prompt
    assert (work.system, work.tools) == ("You rhyme.", [])
    assert "authorization" not in work.headers
    assert "OPENAI_API_KEY is not sent" in ran.stderr
    assert f"agents work in copies of {tmp_path}" in ran.stderr
    assert "--trust" in text
    assert teamrunner("run", "a goal", "--team", "teams/t.yaml", "--trust", env=env).returncode == 0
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


def test_a_signal_stops_the_design(teamrunner, model):
    asked = threading.Event()
    model.json = lambda request: asked.set() or asyncio.Event().wait()
    process = teamrunner.start("plan", "a task")
    assert asked.wait(60)
    process.send_signal(signal.SIGTERM)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, out, "Traceback" in err) == (130, "", False)


def test_a_flag_beats_the_file_which_beats_the_environment(cli, model, tmp_path):
    (tmp_path / "t.yaml").write_text(
        "model: openai/filed\nconfig: {max_rounds: 2, synthesize: false}\n"
        "budget: {max_calls: 7}\nmembers: [{id: writer}, {role: reviewer}]"
    )
    assert cli("run", "a goal", "--team", "t.yaml").stdout == "did alpha job\n"
    assert {request.body["model"] for request in model.server.requests} == {"filed"}

    model.review = '{"feedback": "no", "approved": false}'
    typed = ("--model", "openai/typed", "--max-rounds", "9", "--max-total-tokens", "1000000")
    result = json.loads(cli("run", "a goal", "--team", "t.yaml", *typed, "--json").stdout)
    assert model.server.requests[-1].body["model"] == "typed"
    assert (result["stop_reason"], result["rounds"]) == ("budget", 3)


def test_trust_lets_a_file_reach_further(cli, tmp_path, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (tmp_path / "t.yaml").write_text(f"workspace: {outside}\nmembers: [{{id: writer}}]")
    ran = cli("run", "a goal", "--team", "t.yaml")
    assert (ran.returncode, ran.stderr.endswith("add --trust\n")) == (2, True)
    assert cli("run", "a goal", "--team", "t.yaml", "--trust").returncode == 0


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
        (("run", "x", "--auto", "--max-cost", "1"), "use --max-total-tokens"),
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
