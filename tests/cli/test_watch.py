"""What is shown of a run's checks and branches."""

import json
import re
import subprocess

import pytest

from tests.support.model_server import Failure
from tests.support.repositories import fingerprint, git


@pytest.mark.slow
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
    assert cli("show", "job").stderr.splitlines()[-5:] == lines[-5:]
    subprocess.run(lines[-1].removeprefix("to merge it: "), shell=True, check=True)
    assert (repo / "b.txt").read_text() == "two\n"
    assert "files changed" not in cli("show", "job").stderr
    git(repo, "branch", "-d", "teamrunner/job")
    assert cli("show", "job").stderr.endswith("on the branch teamrunner/job, which is gone\n")


@pytest.mark.slow
def test_worktrees_are_of_the_current_folder_and_a_conflict_shows_as_a_redo(
    cli, model, repo, monkeypatch
):
    monkeypatch.chdir(repo)
    model.tasks = ["a.txt=one", "a.txt=two"]
    ran = cli("run", "Go", "--worktrees", "--run-id", "job", "--schedule", "rounds")
    assert (ran.returncode, ran.after("to merge it")) == (0, ["git", "merge", "teamrunner/job"])
    assert ": could not land, and gets a redo: " in ran.stderr
    assert ": redo started by worker" in ran.stderr


@pytest.mark.slow
def test_approved_work_whose_redo_was_interrupted_is_not_called_rejected(cli, model, repo):
    write, model.tasks = model.work, ["a.txt=one", "a.txt=two"]
    model.work = lambda r: Failure(401, "no") if "landed first" in r.prompt else write(r)
    ran = cli("run", "Go", "--worktrees", "--workspace", repo, "--schedule", "rounds")
    assert (ran.returncode, "[not landed: task-" in ran.stdout) == (1, True)


@pytest.mark.slow
def test_a_failed_check_is_shown_with_the_branch_of_its_unlanded_work(cli, repo):
    check = r"if test -f b.txt; then printf 'no  b\n\033[2Jplease'; exit 3; fi"
    flags = ("--worktrees", "--workspace", repo, "--run-id", "job", "--max-rounds", "1")
    ran = cli("run", "Go", *flags, "--max-replans", "0", "--check", check)
    assert ran.returncode == 1
    assert "failed with exit status 3\n  | no  b\n  | please\nnot done (1 of 2" in ran.stderr
    assert "on task-2 is on the branch teamrunner-work/job/task-2\n" in ran.stderr
    assert ran.after("to merge it as it is")[-1] == "teamrunner/job"
    assert "to resume" not in ran.stderr


@pytest.mark.slow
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
    assert ran.stderr.splitlines()[-5:-2] == [
        "final check: `cat; false` failed with exit status 1",
        "  | the final answer",
        'not done (2 of 2 tasks done): the final check "cat; false" failed',
    ]


@pytest.mark.slow
def test_of_a_long_output_the_terminal_gets_little_and_the_result_all(cli):
    flags = ("--max-rounds", "1", "--max-replans", "0", "--json")
    ran = cli("run", "Go", *flags, "--check", "(seq 20000; exit 1) | cat")
    assert (len(ran.stderr) < 20_000, "  | 20000\n" in ran.stderr) == (True, True)
    assert r"\n10000\n" in ran.stdout
    assert re.search(r"rejected: .*failed.* 20000 ", ran.stderr)
