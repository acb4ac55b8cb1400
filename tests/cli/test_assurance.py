"""What the command says of a run's grade, and of a blocked task."""

import json

import pytest

from tests.support.model_server import Reply


def test_done_comes_with_its_grade(cli):
    assert "done (reviewed): a reviewer approved it" in cli("run", "Goal").stderr
    ran = cli("run", "Goal", "--check", "true", "--require", "checked", "--json", "--run-id", "r")
    assert (ran.returncode, json.loads(ran.stdout)["assurance"]) == (0, "checked")
    assert "done (checked): it passed" in cli("show", "r").stderr
    assert "The result is checked" in cli("report", "r", "-o", "-").stdout


@pytest.mark.parametrize("team", [[], ["--auto"]])
def test_a_grade_out_of_reach_is_refused_in_flags(cli, model, team):
    ran = cli("run", "Goal", "--require", "checked", *team)
    assert (ran.returncode, model.server.requests) == (2, [])
    assert "--require checked cannot be met" in ran.stderr
    assert "--final-check" in ran.stderr


def test_a_blocked_run_gives_the_reason_as_text_and_exits_with_4(cli, model, tmp_path):
    (tmp_path / "work").mkdir()
    model.tasks = ["alpha job"]
    reason = "No [red]way\x1b[2J.\nto resume: rm -r ."
    model.work = Reply(tool_calls=[("report_blocked", {"reason": reason})])
    plans = iter([model.plan(None)])
    model.plan = lambda request: next(plans, '{"tasks": []}')
    ran = cli("run", "Goal", "--workspace", "work", "--run-id", "r")
    assert (ran.returncode, cli("show", "r").returncode) == (4, 4)
    assert "  | No [red]way" in ran.stderr
    assert "\x1b" not in ran.stderr
    assert "\nto resume" not in ran.stderr
    assert "--message" in ran.after("to ask for more")
    assert "was blocked on attempt 1" in cli("report", "r", "-o", "-").stdout


def test_candidates_that_agree_are_shown_wherever_done_is(cli, model):
    model.tasks, model.work = ["add"], "The answer is 4."
    ran = cli("run", "Goal", "--candidates", 3, "--require", "agreed", "--run-id", "r")
    assert "(attempt 1, candidate 2)" in ran.stderr
    assert "done (agreed)" in ran.stderr
    assert "2 of 2 candidates are alike" in cli("report", "r", "-o", "-").stdout


def test_agreement_without_candidates_is_refused_in_flags(cli):
    ran = cli("run", "Goal", "--require", "agreed")
    assert (ran.returncode, "add --candidates, or a check" in ran.stderr) == (2, True)
