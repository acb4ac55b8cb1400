"""`teamrunner run`: its output, its mistakes and its limits."""

import io
import json
import os
import subprocess
import sys

import pytest

from teamrunner import TeamRunResult
from tests.support.model_server import Failure, Reply

REJECTION = '{"feedback": "too short", "approved": false}'


def test_only_the_output_goes_to_stdout_and_the_last_line_is_the_cost(cli, model):
    ran = cli("run", "Write two things")
    assert (ran.returncode, ran.stdout) == (0, "did alpha job\n\ndid beta job\n")
    lines = ran.stderr.splitlines()
    assert lines[1:4] == ["lead: planning", "planned 2 tasks", "task-1: alpha job"]
    assert {"task-1: done (reviewed)", "task-2: done (reviewed)"} <= set(lines)
    assert lines[-1] == "75 tokens (50 in, 25 out) in 5 calls, cost unknown"
    assert not any(request.tools for request in model.server.requests)


def on_stdin(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_json_is_the_whole_result_and_the_goal_may_come_from_stdin(cli, model, monkeypatch):
    model.output = "é \x9b31m"
    on_stdin(monkeypatch, "\ufeffCafé menu\r\n".encode())
    ran = cli("run", "-", "--json", "--synthesize")
    result = TeamRunResult.model_validate_json(ran.stdout)
    assert (ran.returncode, result.output, len(result.done_tasks)) == (0, "é \x9b31m", 2)
    assert ran.stdout.isascii()
    assert "\nCafé menu\n" in model.server.requests[0].prompt


def test_a_run_that_is_not_done_says_why_and_marks_what_was_rejected(cli, model):
    approve = model.review
    model.review = lambda r: REJECTION if model.task_of(r) == "beta job" else approve(r)
    ran = cli("run", "Go", "--max-rounds", "2", "--max-replans", "0")
    assert (ran.returncode, ran.stdout) == (
        1,
        "did alpha job\n\n[rejected: task-2]\ndid beta job\n",
    )
    assert ran.stderr.splitlines()[-3].startswith(
        'not done (1 of 2 tasks done): "task-2" did not pass in 2 attempts (too short); a new run'
    )
    assert cli(*ran.after("to ask for more")[1:3]).stderr.count("to ask for more") == 1


def test_a_lead_with_no_plan_is_not_done_and_its_cost_is_shown(cli, model):
    model.plan = "I would rather not."
    ran = cli("run", "Go", "--json")
    assert (ran.returncode, json.loads(ran.stdout)["stop_reason"]) == (1, "error")
    assert "no usable plan" in ran.stderr.splitlines()[-3]
    assert ran.stderr.splitlines()[-2].startswith("45 tokens")


def test_a_refused_key_is_a_wrong_setup(cli, model):
    model.plan = Failure(401, "no such key")
    ran = cli("run", "Go")
    assert (ran.returncode, ran.stdout) == (2, "")
    assert "check the key in OPENAI_API_KEY (" in ran.stderr.splitlines()[-2]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["Go", "--model", ""], "local/medium (a 6.2 GB download)"),
        (["Go", "--model", "gpt"], '--model must be "provider/name"'),
        (["Go", "--model", "anthropic/claude"], "set ANTHROPIC_API_KEY\n"),
        (["Go", "--base-url", "nowhere"], "--base-url must be a URL"),
        (["Go", "--model", "local/small", "--base-url", "x"], "takes no --base-url;"),
        (["Go", "--workers", "0"], "--workers"),
        (["Go", "--wrokers", "2"], "--workers"),
        (["Go", "--schedule", "fast"], "pipelined"),
        (["Go", "--workspace", "absent\x1b[2J"], '--workspace "absent\\u001b[2J" is not a folder'),
        (["Go", "--workspace", ""], "is not a folder"),
        (["Go", "--agents", "absent"], "no agents can be loaded from "),
        (["Go", "--agents", "."], "` says why"),
        (["Go", "--allow", "bash(ls"], "--allow: the permission rule"),
        (["Go", "--allow", "bsh"], 'did you mean "bash"?'),
        (["Go", "--max-cost", "nan"], "--max-cost must be dollars above 0, not nan"),
        (["Go", "--max-cost", "1"], "cap with --max-total-tokens"),
        (["Go", "--check", " "], "the command of --check or --final-check is empty"),
        (["Go", "--final-check", "no-such-program"], 'no program "no-such-program"'),
        (["Go", "--worktrees"], "git"),
        (["Go", "--worktrees", "--auto"], "git"),
        (["Go", "--check", "no-such-program", "--auto"], "cannot start"),
        (["Go", "--store", ".", "--auto"], "give the journal a file name"),
        (["Go", "--store", ""], "--store needs the path of a file"),
        (["Go", "--run-id", ""], "--run-id is empty"),
        (["Write", "a", "poem"], "(a poem); put text with spaces in quotes"),
        (["Go", "--max-cost", "$2"], "'--max-cost': write a plain number, such as 2.50 ("),
        (["Go", "--max-total-tokens", "100k"], "write a whole number in digits"),
        (["-"], "the goal is empty"),
        ([], "GOAL"),
    ],
)
def test_a_mistake_gets_one_line_and_costs_nothing(cli, model, arguments, advice):
    ran = cli("run", *arguments)
    assert (ran.returncode, ran.stdout, model.server.requests) == (2, "", [])
    assert ran.stderr.startswith("error: ")
    assert ran.stderr.count("\n") == 1
    assert advice in ran.stderr


@pytest.mark.parametrize(
    ("data", "advice"),
    [("Go".encode("utf-16"), "not UTF-8"), (b"x" * 500_000, "too long")],
    ids=["utf-16", "long"],
)
def test_an_unreadable_goal_on_stdin_is_refused(cli, monkeypatch, data, advice):
    on_stdin(monkeypatch, data)
    ran = cli("run", "-")
    assert ran.returncode == 2
    assert advice in ran.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "spent", "cap"),
    [
        (["--max-total-tokens", "20000"], "total_tokens", 20_000),
        (["--max-cost", "0.01", "--model", "openai/gpt-4o-mini"], "cost_usd", 0.01),
    ],
)
def test_a_cap_stops_the_run_and_says_so(cli, model, flags, spent, cap):
    model.tasks = [f"job {n}" for n in range(20)]
    model.work = lambda request: Reply("done", output_tokens=min(request.cap, 4_000))
    ran = cli("run", "Go", "--json", *flags)
    result = json.loads(ran.stdout)
    assert (ran.returncode, result["stop_reason"]) == (1, "budget")
    assert 0 < result["usage"][spent] <= cap
    assert flags[0] in ran.stderr.splitlines()[-3]


@pytest.mark.slow
@pytest.mark.parametrize("closed", ["stdout", "stderr"])
def test_a_closed_pipe_is_quiet_and_stops_nothing(teamrunner, closed):
    reading, writing = os.pipe()
    os.close(reading)
    ran = teamrunner("run", "Go", **{closed: writing})
    os.close(writing)
    assert ran.returncode == 0
    if closed == "stdout":
        assert ran.stderr.endswith("cost unknown\n")
    else:
        assert ran.stdout == "did alpha job\n\ndid beta job\n"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot delete the current folder")
def test_a_deleted_current_folder_is_named(cli, tmp_path):
    tmp_path.rmdir()
    assert cli("run", "Go") == (
        2,
        "",
        "error: the current folder has been deleted; cd to another\n",
    )


@pytest.mark.slow
def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "teamrunner", "run", "--help"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--max-cost" in ran.stdout
    loaded = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"anyio", "httpx", "rich", "structlog"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["base_url", "a base_url b", "pass api_key", "a new run_id"])
def test_a_path_in_an_error_is_not_reworded(cli, name):
    for flag in ("--workspace", "--agents", "--team"):
        ran = cli("run", "Go", flag, f"no/{name}/such")
        assert (ran.returncode, f"no/{name}/such" in ran.stderr) == (2, True), ran.stderr
    assert cli("run", "Go", "--base-url", name).stderr.startswith("error: --base-url must be")


def test_what_the_budget_gave_up_on_interrupted_calls_is_shown(cli, model):
    replies = iter([Reply("half a", cut=True)])
    model.tasks, model.work = ["a job"], lambda request: next(replies, "did it")
    ran = cli("run", "Go", "--max-total-tokens", "1000000", "--json")
    tokens = json.loads(ran.stdout)["forfeited"]["total_tokens"]
    assert tokens > 0
    assert f"the budget also counts {tokens:,} tokens" in ran.stderr


# Prints what is loaded when the command first connects, which is to the model.
_AT_FIRST_REQUEST = """
import os, sys
def report(event, _):
    if event == "socket.connect":
        print(*sys.modules, flush=True)
        os._exit(0)
sys.addaudithook(report)
"""


@pytest.mark.slow
def test_the_first_request_waits_for_no_import_that_it_can_do_without(teamrunner, monkeypatch):
    # httpx imports Rich for a command of its own, if Click is installed.
    before = f"{_AT_FIRST_REQUEST}sys.modules['click'] = None\n"
    for name in "FORCE_COLOR", "TTY_COMPATIBLE":
        monkeypatch.delenv(name, raising=False)
    loaded = set(teamrunner("run", "Go", before=before).stdout.split())
    assert "httpcore" in loaded
    assert not loaded & {"filelock", "pygments", "rich", "structlog", "tree_sitter", "yaml"}
    ours = ("autoteam", "checks", "integrations", "tools.builtin", "workspace.git")
    assert not loaded & {f"teamrunner.{name}" for name in ours}


@pytest.mark.slow
def test_the_collector_works_as_usual_once_the_command_has_started(teamrunner):
    before = """
import atexit, gc
usual = gc.get_threshold()
@atexit.register
def report():
    many = [[] for _ in range(200_000)]
    print(gc.isenabled(), gc.get_threshold() == usual, gc.callbacks)
"""
    assert teamrunner("--version", before=before).stdout.endswith("\nTrue True []\n")


@pytest.mark.parametrize("forced", ["", "1"])
def test_a_pipe_gets_styles_only_if_they_are_forced(cli, monkeypatch, forced):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", forced)
    assert ("\x1b[" in cli("run", "Go").stderr) == bool(forced)
