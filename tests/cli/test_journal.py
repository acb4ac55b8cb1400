"""The command's journal: `resume`, `runs`, `show` and `run --run-id`."""

import json
import os
import stat
import sys
from dataclasses import replace
from pathlib import Path

import anyio
import pytest
from anyio.from_thread import start_blocking_portal

from teamrunner import AgentTeam, FatalError, SQLiteStore, TeamRunner, Usage
from teamrunner.autoteam.team_file import TeamFileReader
from teamrunner.cli.journal import RunRef, default_path, store_at
from teamrunner.cli.settings import Settings, design_usage
from tests.autoteam.rosters import agent, roster
from tests.support.model_server import Failure, Reply
from tests.support.repositories import put

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1" / "command-line.json"
ROSTER = roster(agent("writer", system_prompt="You rhyme."))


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


def run_in_python(metadata=None):
    async def work(prompt):
        raise FatalError("stop")

    team = AgentTeam("t")
    team.add_member("worker", "worker")
    runner = TeamRunner(team, store=SQLiteStore(default_path()))
    runner.bind_session("worker", work)
    anyio.run(lambda: runner.run_until_done("Go", tasks=["x"], run_id="job", metadata=metadata))


def test_runs_go_to_a_private_journal_and_are_listed_and_shown(cli, model):
    assert cli("runs") == (0, "", f"there are no runs in {default_path()}\n")
    first = json.loads(cli("run", "First\n\x1b[2Jgoal", "--json").stdout)
    model.review = '{"feedback": "no", "approved": false}'
    cli("run", "Second", "--run-id", "two", "--max-rounds", "1", "--max-replans", "0")
    model.server.requests.clear()

    assert default_path().is_relative_to(os.environ["XDG_DATA_HOME"])
    if sys.platform != "win32":
        modes = {stat.S_IMODE(file.stat().st_mode) for file in default_path().parent.iterdir()}
        assert modes == {0o600}
    rows = [line.split() for line in cli("runs").stdout.splitlines()]
    assert [row[:2] + row[4:] for row in rows] == [
        ["two", "max_rounds", "Second"],
        [first["run_id"], "done", "First", r"\x1b[2Jgoal"],
    ]
    assert json.loads(cli("runs", "--json").stdout)[0]["status"] == "ended"
    assert json.loads(cli("show", first["run_id"], "--json").stdout) == first
    assert cli("show", "two").returncode == cli("resume", "two").returncode == 1
    assert model.server.requests == []


def test_resume_needs_no_flag_and_repeats_no_call(
    cli, model, stopped, agent_file, go_elsewhere, tmp_path, monkeypatch
):
    agent_file("poet")
    (tmp_path / "marker").touch()
    monkeypatch.delenv("OPENAI_BASE_URL")
    flags = ("--agents", "team", "--workspace", ".", "--check", "test -f marker")
    way_on = stopped(*flags, "--base-url", model.server.url).way_on
    go_elsewhere()
    ran = cli(*way_on)
    assert (way_on, ran.returncode, ran.stdout) == (
        ["resume", "job"],
        0,
        "did alpha job\n\ndid beta job\n",
    )
    work, _ = model.server.requests
    assert (work.system.splitlines()[0], work.body["model"]) == ("You are poet.", "mock")
    assert "task-2: checks passed" in ran.stderr
    assert "task-1" not in ran.stderr


def test_checks_with_no_workspace_go_on_in_the_folder_where_they_began(
    cli, stopped, go_elsewhere, tmp_path
):
    (tmp_path / "marker").touch()
    way_on = stopped("--final-check", "test -f marker", "--store", "j.db").way_on
    go_elsewhere()
    assert cli(*way_on).returncode == 0


def test_what_resume_changes_is_in_the_next_command(cli, model, stopped):
    stopped()
    model.review = Failure(401, "no")
    changes = ["--model", "openai/better", "--allow", "bash(ls *)"]
    ran = cli("resume", "job", *changes)
    assert {request.body["model"] for request in model.server.requests} == {"better"}
    assert ran.way_on == ["resume", "job", *changes]


def test_a_stop_for_the_budget_offers_a_higher_one(cli, model):
    model.tasks = [f"job {n}" for n in range(8)]
    model.work = lambda request: Reply("done", output_tokens=min(request.cap, 3_500))
    ran = cli("run", "Go", "--run-id", "job", "--max-total-tokens", "20000")
    assert ran.way_on == ["resume", "job", "--max-total-tokens", "40000"]
    assert cli("resume", "job").way_on == ran.way_on
    assert cli(*ran.way_on).returncode == 0


def test_the_same_command_goes_on_and_then_only_prints_with_one_design(cli, model, stopped):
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
    way_on = cli("run", "Go", "--auto", "--max-total-tokens", "20000").way_on
    assert len(model.server.requests) == 1
    model.json = Failure(401, "asked again")
    assert cli(*way_on).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "other"), [(["Stop"], "goal"), (["Go", "--workspace", "."], "--workspace")]
)
def test_an_id_is_not_used_for_another_command(cli, model, stopped, arguments, other):
    stopped()
    ran = cli("run", *arguments, "--run-id", "job")
    assert (ran.returncode, model.server.requests) == (2, [])
    assert f"began with another {other}; choose a new --run-id" in ran.stderr


def test_no_key_is_stored(cli, model, stopped, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-0123456789")
    url = f"{model.server.url}?key=secret-in-url"
    assert stopped("--base-url", url).way_on == ["resume", "job", "--base-url", "URL"]
    assert not any(b"secret" in file.read_bytes() for file in default_path().parent.iterdir())
    assert "give --base-url again" in cli("resume", "job").stderr
    assert cli("resume", "job", "--base-url", url).returncode == 0


def test_another_providers_key_does_not_go_to_the_stored_endpoint(cli, model, stopped):
    stopped("--base-url", model.server.url)
    ran = cli("resume", "job", "--model", "anthropic/mock")
    # With an endpoint of the user's own, no key would be asked for.
    assert ("set ANTHROPIC_API_KEY" in ran.stderr, model.server.requests) == (True, [])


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
    assert cli(*ran.way_on).returncode == 0


@pytest.mark.parametrize("team", [[], ["--team", "t.yaml"]], ids=["flags", "file"])
@pytest.mark.parametrize("in_place", [[], ["--in-place"]], ids=["copies", "in place"])
def test_file_tools_cannot_reach_a_journal_in_the_workspace(
    cli, model, tmp_path, monkeypatch, team, in_place
):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "da{t,a} (x)"))
    cli("run", "An earlier goal")
    usual = default_path().relative_to(tmp_path).as_posix()
    (tmp_path / "t.yaml").write_text("members: [{id: w}]")
    (tmp_path / "j.db.txt").write_text("mine")
    (tmp_path / "link").symlink_to("j.db-lock")
    refused = [
        *(("read", {"path": path}) for path in (usual, f"{usual}-lock", "j.db-wal", "link")),
        ("write", {"path": "j.db", "content": ""}),
        ("edit", {"path": usual, "old_string": "a", "new_string": "b"}),
    ]
    calls, results = [*refused, ("glob", {"pattern": "*.db*"})], []
    model.tasks = ["alpha job"]
    model.work = lambda r: (
        results.extend(r.tool_results) or "done" if r.tool_results else Reply(tool_calls=calls)
    )
    ran = cli("run", "Go", "--workspace", ".", "--store", "j.db", *team, *in_place)
    warnings = ran.stderr.count("commands can read or remove it")
    assert (ran.returncode, warnings) == (0, 2 if in_place else 0)
    assert ["the deny rule" in each for each in results[:-1]] == [True] * len(refused)
    assert results[-1] == "j.db.txt"


def test_a_recipe_of_format_1_is_still_read():
    stored = json.loads(FORMAT_1.read_text())
    again = Settings.stored("job", stored).as_metadata()["command_line"]
    assert {name: again[name] for name in stored["command_line"]} == stored["command_line"]
    assert design_usage(stored) == Usage(900, 100, 300, 2, 0.25)


@pytest.mark.parametrize("team", [(), ("--team", "team.yaml")])
def test_a_run_of_format_1_goes_on_with_the_defaults_that_it_had(
    cli, stopped, tmp_path, monkeypatch, team
):
    (tmp_path / "team.yaml").write_text("members: [{id: writer}]")
    old = json.loads(FORMAT_1.read_text())["command_line"]
    as_metadata, of = Settings.as_metadata, Settings.of

    def in_format_1(recipe):
        return {"command_line": {name: as_metadata(recipe)["command_line"][name] for name in old}}

    with monkeypatch.context() as release:
        release.setattr(Settings, "of", lambda *given: replace(of(*given), version=1))
        release.setattr(Settings, "as_metadata", in_format_1)
        stopped(*team)
    ran = cli("run", "Go", "--run-id", "job", *team)
    assert (ran.stdout, "warning" in ran.stderr) == ("the final answer\n", False)


@pytest.mark.parametrize("team", [(), ("--team", "team.yaml")])
def test_deny_holds_when_the_run_goes_on(cli, model, stopped, tmp_path, team):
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


def test_runs_are_deleted_together_or_not_at_all(cli):
    for name in ("one", "two", "three"):
        assert cli("run", "Go", "--run-id", name).returncode == 0
    ran = cli("delete", "one", "thre", "two")
    assert (ran.returncode, "deleted" in ran.stderr) == (2, False)
    assert 'did you mean "three"?' in ran.stderr
    assert cli("delete", "three", "one", "three").returncode == 0
    assert [run["run_id"] for run in json.loads(cli("runs", "--json").stdout)] == ["two"]


def test_a_run_that_is_going_on_is_not_deleted(cli):
    run_in_python()
    with start_blocking_portal() as portal:
        with portal.wrap_async_context_manager(SQLiteStore(default_path())._own("job")):
            ran = cli("delete", "job")
        assert (ran.returncode, "is going on in another process" in ran.stderr) == (2, True)
    assert cli("runs").stdout.startswith("job ")


@pytest.mark.parametrize(
    ("metadata", "arguments", "advice"),
    [
        (None, ["resume", "job"], 'go on there with runner.resume("job")'),
        (None, ["run", "Go", "--run-id", "job"], "was started from Python"),
        ({"command_line": {"version": 3}}, ["resume", "job"], "upgrade teamrunner"),
        ({"command_line": {"version": 1}}, ["resume", "job"], "has damaged flags"),
        (None, ["resume", "jbo"], 'did you mean "job"?'),
        (None, ["show", "other"], "teamrunner runs)"),
        (None, ["show", "job", "--store", "absent.db"], "there is no journal at"),
        *(
            (None, [*command, "--store", "notes.txt"], "journal; name another with --store")
            for command in (
                ["run", "Go"],
                ["resume", "job"],
                ["runs"],
                ["show", "job"],
                ["delete", "job"],
            )
        ),
        (None, ["run", "Go", "--store", "notes.txt/j.db"], "name another with --store"),
    ],
)
def test_what_cannot_be_done_gets_one_line(cli, model, tmp_path, metadata, arguments, advice):
    run_in_python(metadata)
    (notes := tmp_path / "notes.txt").write_text("my notes\n" * 100)
    ran = cli(*arguments)
    assert (ran.returncode, ran.stdout, ran.stderr.count("\n")) == (2, "", 1)
    assert advice in ran.stderr
    assert (notes.read_text(), model.server.requests) == ("my notes\n" * 100, [])


def test_a_run_from_python_is_shown_with_no_offer_to_resume_it(cli):
    run_in_python()
    ran = cli("show", "job")
    assert (ran.returncode, "not done" in ran.stderr, "to go on" in ran.stderr) == (1, True, False)
