import io
import json
import re

import pytest
from rich.cells import cell_len
from rich.console import Console

from teamrunner import PlannedTask, TeamConfig, TeamRole, Usage
from teamrunner import events as ev
from teamrunner.cli.board import Board
from teamrunner.core.roster import MemberInfo, Verification
from teamrunner.core.tasks import CheckResult
from teamrunner.core.timeline import Timeline
from tests.support.model_server import Reply

HOSTILE = "[red]x[/nope] :smile: \x1b]0;title\x07\x1b[2J\x9b1m\u202e"


def work_on(task_id):
    return {"task_id": task_id, "member_id": "writer", "call": f"work on {task_id}"}


def busy_run(tasks=300, working=3):
    members = (MemberInfo("writer", TeamRole.WORKER, 500), MemberInfo("judge", TeamRole.REVIEWER))
    timeline = Timeline(ev.RunStarted("A goal", "team", TeamConfig(), members, (), None, {}))
    plan = tuple(PlannedTask(f"t{n}", f"仕事 number {n} " * 20) for n in range(tasks))
    ids = [work_on(task.id) for task in reversed(plan)]
    judged = ids[2] | {"member_id": "judge", "call": "review"}
    for event in (
        ev.Planned(plan),
        *(ev.TaskStarted(1, **each) for each in ids[:working]),
        ev.TextDelta("文字 " * 300 + "newest", **ids[0]),
        ev.ToolCalled("1", "grep", '{"pattern": "x"}', **ids[1]),
        ev.TaskSubmitted("result", **ids[2]),
        ev.ReviewStarted(**judged),
        ev.TaskRejected("too short", **judged),
    ):
        timeline.apply(event)
    return timeline


def drawn(timeline, width, height):
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(Board(timeline))
    return console.file.getvalue().splitlines()


@pytest.mark.parametrize(
    ("tasks", "working"),
    [(3, 3), (12, 6), *(pytest.param(300, n, marks=pytest.mark.slow) for n in (3, 200))],
)
def test_the_board_fits_any_terminal(tasks, working):
    timeline = busy_run(tasks, working)
    for width in (5, 20, 50, 72, 96, 200):
        for height in (2, 3, 4, 5, 6, 7, 10, 24, 60):
            lines = drawn(timeline, width, height)
            assert 0 < len(lines) < height
            assert max(map(cell_len, lines)) <= width


def test_of_hundreds_of_tasks_those_at_work_are_shown():
    *_, rejected, feedback, calling, tool, writing, text, rest, totals = drawn(busy_run(), 80, 14)
    assert rejected.split()[1:5] == ["t297", "rejected", "1/3", "writer"]
    assert feedback.endswith("too short")
    assert (calling.split()[1], writing.split()[1]) == ("t298", "t299")
    assert tool.endswith("grep pattern: x")
    assert text.endswith("newest")
    assert "more: 293 to do" in rest
    assert totals.startswith(f"{'─' * 24} 0/300 done")


def test_no_task_at_work_is_hidden_while_there_is_a_row_for_it():
    lines = drawn(busy_run(tasks=12, working=4), 60, 10)
    assert [line.split()[1] for line in lines if "working" in line] == ["t8", "t10", "t11"]


def test_a_wide_board_has_each_tasks_cost_and_clock_and_a_bar_of_what_is_done():
    timeline = busy_run(tasks=3)
    first = work_on("t2")
    for event in (
        ev.UsageReported(Usage(10, 5, calls=1, cost_usd=0.25), **first),
        ev.TaskSubmitted("result", **first),
        ev.TaskApproved("", task_id="t2"),
        ev.UsageReported(Usage(10, 5, calls=1, cost_usd=None), **work_on("t1")),
    ):
        timeline.apply(event)
    *_, working, _, done, totals = drawn(timeline, 120, 20)
    assert re.search(r"15 tokens  [\d:]+$", working)
    assert done.endswith("$0.2500")
    assert totals.startswith(f"{'━' * 8}{'─' * 16} 1/3 done")
    assert "$0.25" not in "".join(drawn(timeline, 80, 20))


def test_a_task_keeps_the_cost_of_a_call_that_was_interrupted():
    timeline, call = busy_run(tasks=3), work_on("t2")
    timeline.apply(ev.UsageReported(Usage(10, 5, calls=1, cost_usd=0.25), **call))
    timeline.apply(ev.CallCut(**call))
    assert re.search(r"t2 +to do .*\$0\.2500$", drawn(timeline, 120, 20)[-2])


def hostile_run(model):
    model.tasks = [{"id": "[b]", "description": HOSTILE}]
    model.work = lambda request: (
        HOSTILE
        if request.tool_results
        else Reply(HOSTILE, tool_calls=[("read", {"path": HOSTILE})])
    )
    model.review = json.dumps({"feedback": HOSTILE, "approved": False})
    return "run", HOSTILE, "--workspace", ".", "--max-rounds", "1"


@pytest.mark.slow
def test_a_terminal_gets_a_board_and_no_outside_control_code(teamrunner, model):
    terminal = teamrunner.in_terminal(*hostile_run(model))
    assert terminal.finish() == 1
    assert "✗ [b]  rejected   1/1  worker  [red]x[/nope] :smile: \\x1b]0;title" in terminal.text
    assert "[rejected: [b]]\r\n[red]x[/nope] :smile: \\x1b]0;title\\x07\\x1b[2J" in terminal.text
    assert not set("\x1b\x07\x9b\u202e") & set(terminal.text)


@pytest.mark.slow
def test_a_pipe_gets_the_output_unchanged_and_progress_with_no_control_code(teamrunner, model):
    ran = teamrunner(*hostile_run(model))
    assert HOSTILE in ran.stdout
    assert "[b]: rejected: [red]x[/nope] :smile: \\x1b" in ran.stderr
    assert not set("\x1b\x07\x9b\u202e") & set(ran.stderr)


def test_the_board_follows_checks_landing_a_redo_final_checks_and_a_replan():
    members = (MemberInfo("lead", TeamRole.LEAD), MemberInfo("writer", TeamRole.WORKER))
    config, verification = TeamConfig(max_replans=1), Verification(("lint",), ("pytest",), "b")
    timeline = Timeline(
        ev.RunStarted("", "", config, members, (), None, {}, None, None, verification)
    )
    task, writer = {"task_id": "t", "call": "the engine's"}, work_on("t")

    def shown(*events):
        for event in events:
            timeline.apply(event)
        return " ".join(" ".join(drawn(timeline, 80, 10)).split())

    submit = (ev.TaskSubmitted("result", **writer), ev.ChecksStarted(**task))
    approve = (ev.ChecksPassed((), "", **task), ev.TaskApproved("", **task))
    shown(ev.Planned((PlannedTask("t", "job"),)), ev.TaskStarted(1, **writer))
    assert "t checking 1/3 writer job └ lint" in shown(*submit)
    assert "t approved" in shown(*approve)
    assert "t landing" in shown(ev.LandingStarted(**task))
    assert "↻ t redo 1/3 writer job └ a conflict" in shown(ev.TaskBounced("a conflict", **task))
    assert "t redo 1/3" in shown(ev.TaskStarted(1, **writer))
    assert "✓ t done" in shown(
        *submit, *approve, ev.LandingStarted(**task), ev.TaskLanded("abc", **task)
    )
    assert "final checks pytest" in shown(ev.FinalChecksStarted())
    failed = ev.FinalChecksEnded((CheckResult("pytest", False),))
    assert "✗ final check failed: pytest" in shown(failed)
    assert "lead is replanning (1/1)" in shown(ev.LeadAsked("plan", 1, member_id="lead"))
