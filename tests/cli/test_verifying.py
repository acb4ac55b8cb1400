"""--check, --final-check and --worktrees, on real repositories."""

import json
import subprocess

import pytest
import yaml

from tests.autoteam.rosters import agent, roster
from tests.support.model_server import Failure
from tests.support.repositories import files_at, fingerprint


def test_a_run_ends_with_its_branch_what_changed_and_a_command_that_merges_it(cli, repo):
    before = fingerprint(repo)
    checks = ("--check", "test -f README", "--check", "true", "--final-check", "cat a.txt b.txt")
    ran = cli("run", "Go", "--worktrees", "--workspace", repo, "--run-id", "job", *checks)
    lines = ran.stderr.splitlines()
    assert (ran.returncode, fingerprint(repo)) == (0, before)
    assert {
        "task-1: checking: test -f README, true",
        "task-1: checks passed, in review",
        "task-1: approved",
        "task-1: landing",
        "final checks passed",
    } <= set(lines)
    assert lines[-5:-1] == [
        "branch teamrunner/job has 2 commits",
        " a.txt | 1 +",
        " b.txt | 1 +",
        " 2 files changed, 2 insertions(+)",
    ]
    subprocess.run(lines[-1].removeprefix("to merge it: "), shell=True, check=True)
    assert (repo / "b.txt").read_text() == "two\n"
    assert cli("show", "job").stderr.splitlines()[-5:] == lines[-5:]


def test_worktrees_are_of_the_current_folder_and_a_conflict_shows_as_a_redo(
    cli, model, repo, monkeypatch
):
    monkeypatch.chdir(repo)
    model.tasks = ["a.txt=one", "a.txt=two"]
    ran = cli("run", "Go", "--worktrees", "--run-id", "job")
    assert (ran.returncode, ran.after("to merge it")) == (0, ["git", "merge", "teamrunner/job"])
    assert ": could not land, and gets a redo: " in ran.stderr
    assert ": redo started by worker" in ran.stderr


def test_approved_work_whose_redo_was_cut_short_is_not_called_rejected(cli, model, repo):
    write, model.tasks = model.work, ["a.txt=one", "a.txt=two"]
    model.work = lambda r: Failure(401, "no") if "landed first" in r.prompt else write(r)
    ran = cli("run", "Go", "--worktrees", "--workspace", repo)
    assert (ran.returncode, "[not landed: task-" in ran.stdout) == (1, True)


def test_a_failed_check_is_shown_with_the_branch_of_its_unlanded_work(cli, repo):
    check = r"if test -f b.txt; then printf 'no  b\n\033[2Jplease'; exit 3; fi"
    flags = ("--worktrees", "--workspace", repo, "--run-id", "job", "--max-rounds", "1")
    ran = cli("run", "Go", *flags, "--max-replans", "0", "--check", check)
    assert ran.returncode == 1
    assert "failed with exit status 3\n  | no  b\n  | please\nnot done (1 of 2" in ran.stderr
    assert ran.stderr.endswith("on task-2 is on the branch teamrunner-work/job/task-2\n")
    assert ran.after("to merge it as it is")[-1] == "teamrunner/job"
    assert "to go on" not in ran.stderr


@pytest.mark.parametrize("flag", ["--check", "--final-check"])
def test_a_failed_check_is_shown_though_the_replan_fails_too(cli, model, flag):
    plans = iter([json.dumps({"tasks": ["a job"]})])
    model.plan = lambda request: next(plans, "No idea.")
    ran = cli("run", "Go", flag, "echo broken; false")
    assert (ran.returncode, ran.stdout[0]) == (1, "[")
    assert "  | broken\nnot done" in ran.stderr
    assert "no usable plan" in ran.stderr.rpartition("not done")[2]


def test_a_failed_final_check_is_shown_and_gets_the_output(cli):
    ran = cli("run", "Go", "--synthesize", "--max-replans", "0", "--final-check", "cat; false")
    assert (ran.returncode, ran.stdout) == (
        1,
        "[not done: a final check failed]\nthe final answer\n",
    )
    assert ran.stderr.splitlines()[-4:-1] == [
        "final check: `cat; false` failed with exit status 1",
        "  | the final answer",
        'not done (2 of 2 tasks done): the final check "cat; false" failed',
    ]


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
    "flags", [("--worktrees", "--protect", "readme"), ("--team", "t.yaml")], ids=["flags", "file"]
)
def test_protect_adds_up_and_holds_when_the_run_goes_on(cli, model, repo, tmp_path, flags):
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


@pytest.mark.parametrize(
    "command",
    [
        ("run", "Go"),
        ("run", "Go", "--auto"),
        ("run", "Go", "--team", "t.yaml"),
        ("plan", "Go", "-o", "new.yaml"),
        ("serve",),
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


def test_typed_checks_replace_a_files_and_need_no_trust(cli, repo, monkeypatch):
    monkeypatch.chdir(repo)
    (repo / "t.yaml").write_text("checks: ['false']\nmembers: [{id: w}]")
    ran = cli("run", "Go", "--team", "t.yaml", "--worktrees", "--check", "true", "--json")
    result = json.loads(ran.stdout)
    assert [check["name"] for check in result["done_tasks"][0]["history"][0]["checks"]] == ["true"]
    assert "a.txt" in files_at(repo, result["branch"])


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


def test_of_a_long_output_the_terminal_gets_little_and_the_result_all(cli):
    flags = ("--max-rounds", "1", "--max-replans", "0", "--json")
    ran = cli("run", "Go", *flags, "--check", "(seq 20000; exit 1) | cat")
    assert (len(ran.stderr) < 20_000, "  | 20000\n" in ran.stderr) == (True, True)
    assert r"\n10000\n" in ran.stdout
