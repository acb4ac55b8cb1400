"""`teamrunner resume` and `run --run-id`, and the settings that a run stores for them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from teamrunner import Usage
from teamrunner.autoteam.team_file import TeamFileReader
from teamrunner.cli.journal import RunRef, default_path, store_at
from teamrunner.cli.settings import Settings, design_usage
from tests.autoteam.rosters import agent, roster
from tests.support.model_server import Failure, Reply
from tests.support.repositories import files_at, put

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1" / "command-line.json"
ROSTER = roster(agent("writer", system_prompt="You rhyme."))
ONCE = ("--max-rounds", "1", "--max-replans", "0")


@pytest.fixture
def stopped(cli, model):
    """Start the run "job", which does its first task and is then refused by the provider."""

    def start(*flags):
        work = model.work
        model.tasks = ["alpha job", {"description": "beta job", "depends_on": ["task-1"]}]
        model.work = lambda r: Failure(401, "no") if model.task_of(r) == "beta job" else work(r)
        ran = cli("run", "Go", "--run-id", "job", *flags)
        assert (ran.returncode, "task-1: done" in ran.stderr) == (1, True), ran.stderr
        model.work = work
        model.server.requests.clear()
        return ran

    return start


@pytest.fixture
def go_elsewhere(tmp_path_factory, monkeypatch):
    def go():
        monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
        monkeypatch.setenv("TEAMRUNNER_MODEL", "openai/another")

    return go


@pytest.mark.slow
def test_resume_needs_no_flag_and_repeats_no_call(
    cli, model, stopped, agent_file, go_elsewhere, tmp_path, monkeypatch
):
    agent_file("poet")
    (tmp_path / "marker").touch()
    monkeypatch.delenv("OPENAI_BASE_URL")
    flags = ("--agents", "team", "--workspace", ".", "--check", "test -f marker")
    resume_command = stopped(*flags, "--base-url", model.server.url).resume_command
    go_elsewhere()
    ran = cli(*resume_command)
    assert (resume_command, ran.returncode, ran.stdout) == (
        ["resume", "job"],
        0,
        "did alpha job\n\ndid beta job\n",
    )
    work, _ = model.server.requests
    assert (work.system.splitlines()[0], work.body["model"]) == ("You are poet.", "mock")
    assert "task-2: checks passed" in ran.stderr
    assert "task-1" not in ran.stderr


@pytest.mark.slow
def test_checks_with_no_workspace_resume_in_the_folder_where_they_began(
    cli, stopped, go_elsewhere, tmp_path
):
    (tmp_path / "marker").touch()
    resume_command = stopped("--final-check", "test -f marker", "--store", "j.db").resume_command
    go_elsewhere()
    assert cli(*resume_command).returncode == 0


@pytest.mark.slow
def test_what_resume_changes_is_in_the_next_command(cli, model, stopped):
    stopped()
    model.review = Failure(401, "no")
    changes = ["--model", "openai/better", "--allow", "bash(ls *)"]
    ran = cli("resume", "job", *changes)
    assert {request.body["model"] for request in model.server.requests} == {"better"}
    assert ran.resume_command == ["resume", "job", *changes]


@pytest.mark.slow
def test_a_stop_for_the_budget_offers_a_higher_one(cli, model):
    model.tasks = [f"job {n}" for n in range(8)]
    model.work = lambda request: Reply("done", output_tokens=min(request.cap, 3_500))
    ran = cli("run", "Go", "--run-id", "job", "--max-total-tokens", "20000")
    assert ran.resume_command == ["resume", "job", "--max-total-tokens", "40000"]
    assert cli("resume", "job").resume_command == ran.resume_command
    assert cli(*ran.resume_command).returncode == 0


def test_the_same_command_resumes_and_then_only_prints_with_one_design(cli, model, stopped):
    model.json = ROSTER
    stopped("--auto")
    for _ in range(2):
        assert cli("run", "Go", "--run-id", "job", "--auto")[:2] == (
            0,
            "did alpha job\n\ndid beta job\n",
        )
        work, _ = model.server.requests
        assert work.system == "You rhyme."


def test_a_design_that_spent_the_budget_is_kept(cli, model):
    model.json = Reply(ROSTER, input_tokens=20_000)
    resume_command = cli("run", "Go", "--auto", "--max-total-tokens", "20000").resume_command
    assert len(model.server.requests) == 1
    model.json = Failure(401, "asked again")
    assert cli(*resume_command).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "other"), [(["Stop"], "goal"), (["Go", "--workspace", "."], "--workspace")]
)
def test_an_id_is_not_used_for_another_command(cli, model, stopped, arguments, other):
    stopped()
    ran = cli("run", *arguments, "--run-id", "job")
    assert (ran.returncode, model.server.requests) == (2, [])
    assert f"began with another {other}; choose a new --run-id" in ran.stderr


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--worktrees"], ["--check", "true"], []])
def test_an_id_is_not_used_in_another_folder_if_the_folder_matters(
    cli, go_elsewhere, request, monkeypatch, flags
):
    if "--worktrees" in flags:
        monkeypatch.chdir(request.getfixturevalue("repo"))
    assert cli("run", "Go", "--run-id", "job", *flags).returncode == 0
    go_elsewhere()
    ran = cli("run", "Go", "--run-id", "job", *flags)
    assert (ran.returncode, "another current folder" in ran.stderr) == (
        (2, True) if flags else (0, False)
    )


def test_no_key_is_stored(cli, model, stopped, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-0123456789")
    url = f"{model.server.url}?key=secret-in-url"
    assert stopped("--base-url", url).resume_command == ["resume", "job", "--base-url", "URL"]
    assert not any(b"secret" in file.read_bytes() for file in default_path().parent.iterdir())
    assert "give --base-url again" in cli("resume", "job").stderr
    assert cli("resume", "job", "--base-url", url).returncode == 0


@pytest.mark.slow
def test_another_providers_key_does_not_go_to_the_stored_endpoint(cli, model, stopped):
    stopped("--base-url", model.server.url)
    ran = cli("resume", "job", "--model", "anthropic/mock")
    # With an endpoint of the user's own, no key would be asked for.
    assert ("set ANTHROPIC_API_KEY" in ran.stderr, model.server.requests) == (True, [])


@pytest.mark.slow
def test_trust_lasts_only_while_the_team_file_is_unchanged(cli, stopped, go_elsewhere, tmp_path):
    text = "checks: 'true'\nmembers: [{id: w}]\n"
    (file := tmp_path / "t.yaml").write_text(text)
    stopped("--team", "t.yaml", "--trust")
    stopped("--team", "t.yaml", "--trust", "--run-id", "twin")
    go_elsewhere()
    file.write_text(f"# A comment changes nothing.\n{text}")
    assert cli("resume", "twin").returncode == 0

    file.write_text(text.replace("'true'", "{command: 'true', network: true}"))
    ran = cli("resume", "job")
    assert (ran.returncode, "has changed since the run began" in ran.stderr) == (2, True)
    assert cli("resume", "job", "--trust").returncode == 0


def test_a_team_files_own_limits_are_raised_in_the_file(cli, tmp_path):
    (file := tmp_path / "t.yaml").write_text("budget: {max_calls: 2}\nmembers: [{id: w}]")
    ran = cli("run", "Go", "--team", "t.yaml")
    assert "raise budget.max_calls" in ran.stderr
    file.write_text(file.read_text().replace("2", "9"))
    assert cli(*ran.resume_command).returncode == 0


@pytest.mark.parametrize("folder", ["format-1", "format-2"])
def test_settings_of_each_format_are_still_read(folder):
    stored = json.loads((FORMAT_1.parents[1] / folder / FORMAT_1.name).read_text())
    again = Settings.stored("job", stored).as_metadata()["command_line"]
    assert {name: again[name] for name in stored["command_line"]} == stored["command_line"]
    assert design_usage(stored) == Usage(900, 100, 300, 2, 0.25)


@pytest.mark.slow
@pytest.mark.parametrize("team", [(), ("--team", "team.yaml")])
def test_a_run_of_format_1_resumes_with_the_defaults_that_it_had(
    cli, stopped, tmp_path, monkeypatch, team
):
    (tmp_path / "team.yaml").write_text("members: [{id: writer}]")
    old = json.loads(FORMAT_1.read_text())["command_line"]
    as_metadata, of = Settings.as_metadata, Settings.of

    def in_format_1(settings):
        return {"command_line": {name: as_metadata(settings)["command_line"][name] for name in old}}

    with monkeypatch.context() as release:
        release.setattr(Settings, "of", lambda *given: replace(of(*given), version=1))
        release.setattr(Settings, "as_metadata", in_format_1)
        stopped(*team)
    ran = cli("run", "Go", "--run-id", "job", *team)
    assert (ran.stdout, "warning" in ran.stderr) == ("the final answer\n", False)


@pytest.mark.slow
@pytest.mark.parametrize("team", [(), ("--team", "team.yaml")])
def test_deny_holds_when_the_run_is_resumed(cli, model, stopped, tmp_path, team):
    (tmp_path / "team.yaml").write_text("members: [{id: writer}]")
    put(tmp_path, {"work/data/wages": "high", "work/notes": "plain"})
    stopped(*team, "--workspace", "work", "--deny", "read(data/**)")
    calls = [("read", {"path": "data/wages"}), ("read", {"path": "notes"})]
    model.work = lambda r: " ".join(r.tool_results) or Reply(tool_calls=calls)
    out = cli("resume", "job").stdout
    assert ("high" in out, "deny rule" in out, "plain" in out) == (False, True, True)
    assert RunRef(store_at(None), "job").state().started.metadata["command_line"]["version"] == 2


def test_a_team_file_has_the_digest_that_a_journal_of_format_1_holds():
    stored = json.loads(FORMAT_1.read_text())["command_line"]["team_digest"]
    assert TeamFileReader(FORMAT_1.with_name("team.yaml"), trust=False).digest == stored


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "files"), [(("--in-place",), ["a", "b"]), (("--protect", "b.*"), ["a"])]
)
def test_a_resumed_run_works_as_it_began(cli, model, repo, flags, files):
    write, model.work = model.work, Failure(401, "no")
    cli("run", "Go", "--workspace", repo, "--run-id", "job", *ONCE, *flags)
    model.work = write
    assert "stored run" not in cli("resume", "job").stderr
    assert sorted(file.stem for file in repo.glob("*.txt")) == files


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [("--worktrees", "--protect", "readme"), ("--team", "t.yaml")], ids=["flags", "file"]
)
def test_protect_adds_up_and_holds_when_the_run_is_resumed(cli, model, repo, tmp_path, flags):
    (tmp_path / "t.yaml").write_text("worktrees: {protect: README}\nmembers: [{id: w}]")
    write, model.tasks = model.work, ["README=mine", "tests/a.py=pass", "b.txt=two"]
    model.work = Failure(401, "no")
    run = ("run", "Go", *flags, "--workspace", repo, "--max-rounds", "1", "--run-id", "job")
    assert cli(*run, "--protect", "tests/**").returncode == 1
    assert "began with another --protect" in cli(*run, "--protect", "docs/**").stderr

    model.work = write
    ran = cli("resume", "job")
    assert files_at(repo, "teamrunner/job") == {"README": "hello", "b.txt": "two"}
    assert (ran.returncode, "protected paths" in ran.stderr) == (1, True)
