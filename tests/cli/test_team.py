"""The team that flags and team files describe: its members, its config and where it works."""

import json
from itertools import accumulate

import pytest

from teamrunner import (
    TeamConfig,
)
from teamrunner.cli.journal import RunRef, default_path, store_at
from tests.support.model_server import Reply
from tests.support.repositories import files_at

ONCE = ("--max-rounds", "1", "--max-replans", "0")


@pytest.mark.slow
def test_files_take_the_roles_and_workers_caps_their_sum(cli, model, agent_file):
    names = [f"expert-{n}" for n in range(100)]
    for name in (*names, "Lead", "reviewer"):
        agent_file(name, "model: sonnet")
    model.tasks = [{"description": f"job {n}", "assignee": names[n * 9]} for n in range(8)]
    ran = cli("run", "Go", "--agents", "team", "--workers", "3")
    assert ran.returncode == 0
    moves = [("started by" in line) - ("in review" in line) for line in ran.stderr.splitlines()]
    assert max(accumulate(moves)) == 3
    plan, *_ = requests = model.server.requests
    assert all(f"Good at {name}" in plan.prompt for name in names)
    used = {"Lead", "reviewer", *names[:64:9]}
    assert {request.system.strip() for request in requests} == {f"You are {n}." for n in used}
    assert ran.stderr.count("warning: no alias for this model") == 1


def test_a_files_model_neither_stops_the_run_nor_starts_a_download(cli, model, agent_file):
    agent_file("keyless", "model: anthropic/mock")
    agent_file("hungry", "model: local/absent.gguf")
    ran = cli("run", "Go", "--agents", "team")
    assert ran.returncode == 0
    assert "get --model instead: anthropic/mock needs an API key" in ran.stderr
    assert "only --model can name a local model" in ran.stderr
    assert {request.body["model"] for request in model.server.requests} == {"mock"}


def test_more_workers_than_the_lead_is_shown_are_refused(cli, agent_file):
    for n in range(201):
        agent_file(f"expert-{n}")
    ran = cli("run", "Go", "--agents", "team")
    assert ran.returncode == 2
    assert "201 workers" in ran.stderr


def test_agents_lists_files_skipped_ones_and_warnings(cli, agent_file, tmp_path):
    agent_file("auditor", "tools: Read, Grep\nmodel: opus")
    (tmp_path / "team/copy.md").write_text((tmp_path / "team/auditor.md").read_text())
    (tmp_path / "team/[red]\x1b[2J.yaml").write_text("a: [")
    ran = cli("agents", "team")
    lines = ran.stdout.splitlines()
    assert (ran.returncode, lines[-1]) == (0, "2 agents, 1 skipped, 1 warning")
    assert lines[:3] == [
        "auditor (team/auditor.md)",
        "  Good at auditor",
        "  tools: read, grep; model: opus",
    ]
    assert lines[-3].startswith("skipped: team/[red]\\x1b[2J.yaml: ")
    assert lines[-2].startswith("warning: team/copy.md: ")


def test_agents_with_no_folder_lists_the_built_in_ones(cli):
    assert "reviewer (built in)" in cli("agents").stdout


def config_of(run_id):
    return RunRef(store_at(None), run_id).state().config


@pytest.mark.slow
@pytest.mark.parametrize("team", [(), ("--team", "team.yaml")])
def test_the_command_has_defaults_of_its_own_and_flags_change_them(cli, tmp_path, team):
    (tmp_path / "team.yaml").write_text("members: [{id: writer}]")
    assert cli("run", "Go", *team, "--run-id", "a").stdout == "did alpha job\n\ndid beta job\n"
    assert config_of("a") == TeamConfig(schedule="pipelined", max_replans=1)
    flags = ("--synthesize", "--schedule", "rounds", "--max-replans", "0")
    assert cli("run", "Go", *team, "--run-id", "b", *flags).stdout == "the final answer\n"
    assert config_of("b") == TeamConfig(synthesize=True)


def test_a_team_files_config_comes_before_the_commands_defaults(cli, tmp_path):
    config = "config: {schedule: rounds, max_replans: 0, synthesize: true}"
    (tmp_path / "team.yaml").write_text(f"members: [{{id: writer}}]\n{config}")
    cli("run", "Go", "--team", "team.yaml", "--run-id", "a")
    assert config_of("a") == TeamConfig(synthesize=True)


@pytest.mark.parametrize("rule", ["data/**", "raed(data/**)", "read(data"])
def test_a_deny_rule_that_would_deny_nothing_is_refused(cli, model, rule):
    ran = cli("run", "Go", "--workspace", ".", "--deny", rule)
    assert (ran.returncode, ran.stderr[:15], model.server.requests) == (2, "error: --deny: ", [])


def test_a_flag_beats_the_file_which_beats_the_environment(cli, model, tmp_path):
    model.tasks = ["alpha job"]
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


def test_trust_lets_a_file_name_a_folder_elsewhere(cli, tmp_path, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (tmp_path / "t.yaml").write_text(f"workspace: {outside}\nmembers: [{{id: writer}}]")
    ran = cli("run", "a goal", "--team", "t.yaml")
    assert (ran.returncode, ran.stderr.endswith("add --trust\n")) == (2, True)
    assert cli("run", "a goal", "--team", "t.yaml", "--trust").returncode == 0


@pytest.fixture
def run(cli, model, repo, tmp_path):
    """Run tasks that write a.txt, which is approved, and b.txt, which is rejected."""
    approve = model.review
    model.review = lambda r: "REJECTED: too short" if "b.txt" in model.task_of(r) else approve(r)

    def run(keys, *flags):
        (tmp_path / "team.yaml").write_text(f"members: [{{id: w}}, {{role: reviewer}}]\n{keys}")
        team = () if keys is None else ("--team", "team.yaml")
        return cli("run", "Go", "--workspace", repo, *ONCE, *team, *flags)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "flags", "files"),
    [
        (None, (), "a"),
        (None, ("--in-place",), "ab"),
        (None, ("--protect", "a.*"), ""),
        ("", (), "a"),
        ("in_place: true", (), "ab"),
        ("protect: a.*", (), ""),
        ("protect: c.*", ("--protect", "a.*"), ""),
        ("worktrees: true", ("--in-place",), "ab"),
        ("in_place: true", ("--worktrees",), ""),
    ],
)
def test_only_what_was_asked_for_reaches_the_folder(run, repo, keys, flags, files):
    assert run(keys, *flags).returncode == 1
    assert "".join(sorted(file.stem for file in repo.glob("*.txt"))) == files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        (None, ("--in-place", "--protect", "a")),
        (None, ("--in-place", "--worktrees")),
        ("in_place: true\nworktrees: true", ()),
        ("in_place: true", ("--protect", "a")),
        ("protect: a", ("--in-place",)),
        ("worktrees: {protect: a}", ("--in-place",)),
    ],
)
def test_working_in_place_never_drops_a_protection(run, model, keys, flags):
    ran = run(keys, *flags)
    assert (ran.returncode, "place" in ran.stderr, model.server.requests) == (2, True, [])


@pytest.mark.slow
def test_a_team_file_protects_paths_and_has_failed_work_replanned(cli, model, repo, tmp_path):
    (tmp_path / "t.yaml").write_text(
        f"workspace: {repo.name}\nworktrees: {{protect: README}}\nfinal_checks: test -f b.txt\n"
        "config: {max_rounds: 1, max_replans: 2}\nmembers: [{id: w}]"
    )
    plans = iter([("x", "README=mine"), ("y", "a.txt=one"), ("z", "b.txt=two")])
    model.plan = lambda _: json.dumps(
        {"tasks": [dict(zip(("id", "description"), next(plans), strict=True))]}
    )
    refused = cli("run", "Go", "--team", "t.yaml")
    assert (refused.returncode, model.server.requests) == (2, [])
    assert 'would run "test -f b.txt"; if you trust the file, add --trust' in refused.stderr

    ran = cli("run", "Go", "--team", "t.yaml", "--trust", "--run-id", "job")
    assert ran.returncode == 0
    assert files_at(repo, "teamrunner/job") == {"README": "hello", "a.txt": "one", "b.txt": "two"}
    assert {
        "lead: replanning",
        "replanned 1 task",
        "y (replaces x): a.txt=one",
        "final check failed: test -f b.txt",
        "final checks passed",
    } <= set(ran.stderr.splitlines())


@pytest.mark.parametrize(
    "command",
    [
        ("run", "Go"),
        ("run", "Go", "--auto"),
        ("run", "Go", "--team", "t.yaml"),
        ("plan", "Go", "-o", "new.yaml"),
        pytest.param(("serve",), marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_protect_that_cannot_hold_is_refused_before_any_call(cli, model, tmp_path, command):
    (tmp_path / "t.yaml").write_text("members: [{id: w}]")
    for flags, complaint in (
        (["tests"], "workspace"),
        (["!tests", "--worktrees"], 'error: --protect cannot take "!tests"'),
    ):
        ran = cli(*command, "--protect", *flags)
        assert (ran.returncode, model.server.requests) == (2, [])
        assert complaint in ran.stderr


@pytest.mark.slow
def test_typed_checks_replace_a_files_and_need_no_trust(cli, repo, monkeypatch):
    monkeypatch.chdir(repo)
    (repo / "t.yaml").write_text("checks: ['false']\nmembers: [{id: w}]")
    ran = cli("run", "Go", "--team", "t.yaml", "--worktrees", "--check", "true", "--json")
    result = json.loads(ran.stdout)
    assert [check["name"] for check in result["done_tasks"][0]["history"][0]["checks"]] == ["true"]
    assert "a.txt" in files_at(repo, result["branch"])


@pytest.mark.slow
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
