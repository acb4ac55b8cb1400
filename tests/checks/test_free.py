"""The free checks, in whole runs."""

import gzip
import json

import pytest

from teamrunner import Agent, InPlace, Permissions, Verdict, current_call
from teamrunner.checks.examples import examples_in
from teamrunner.cli.approval import FlagApprover
from teamrunner.testing import ScriptedExecutor, ScriptedModel, record, replay
from teamrunner.workspace import sandbox
from tests.support.copies import copying, doing
from tests.support.repositories import put
from tests.support.verified import runner_of, write

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.usefixtures("has_sandbox")]

GOAL = "Write double(n). For example, double(2) -> 4 and double(3) -> 6."
GOOD, WRONG = (f"def double(n):\n    return n {how} 2\n" for how in "*+")


@pytest.fixture
def anyio_backend():
    return "asyncio"


def block(code, language="python"):
    return f"Here it is:\n```{language}\n{code}\n```\n"


def how(checks):
    return " ".join("skipped" if c.skipped else "passed" if c.passed else "failed" for c in checks)


async def judged(runner, goal=GOAL, tasks=("Do it",), **options):
    """Return the checks on the first attempt at the first task."""
    await runner.run_until_done(goal, tasks=list(tasks), **options)
    return runner.team.task_board.get("task-1").history[0].checks


async def test_a_wrong_function_goes_back_before_any_other_check_or_review():
    async def mine(task, workspace):
        return Verdict(True)

    worker, reviewer = ScriptedExecutor(block(WRONG), block(GOOD)), ScriptedExecutor("APPROVED")
    runner = runner_of(worker, reviewer=reviewer, checks=[mine])
    [task] = (await runner.run_until_done(GOAL, tasks=["Do it"])).done_tasks
    first, second = task.history
    assert [check.kind for check in (*first.checks, *second.checks)] == [*["examples"] * 2, "given"]
    assert "double(3) should return 6, but it returned 5" in first.verdict.feedback
    assert first.reviewer_id is None


@pytest.mark.parametrize(
    ("goal", "result", "expected"),
    [
        (GOAL, GOOD, "passed"),
        (GOAL, block(WRONG + "import os\nprint('passed')\nos._exit(0)"), "failed"),
        (GOAL, block("def double(n): pass"), "failed"),
        (GOAL, block("def double(n): return math.prod([n, 2])"), "failed"),
        (GOAL, block("def double(n): return twice(n)") + block("twice = (2).__mul__"), "passed"),
        (GOAL, block(WRONG) + "is wrong, so:" + block(GOOD), "skipped"),
        (GOAL, block("import not_installed\ndef double(n): return not_installed.f(n)"), "skipped"),
        (GOAL, block("def double(n):\n    return n *"), "skipped"),
        (GOAL + " Use my `twice`.", block("def double(n): return twice(n)"), "skipped"),
        (GOAL, "Call double(2).", ""),
        (GOAL, block(WRONG, "diff"), ""),
        (GOAL, block("def double(n):\n    ...\n    return n"), ""),
        (GOAL, "> " + block(WRONG).replace("\n", "\n> "), ""),
        (f"Explain this. double(3) should be 6.\n{block(WRONG)}", block(WRONG), ""),
        (f"from math import prod\n{GOAL}", block("def double(n): return prod([n, 2])"), "passed"),
        (
            f"\ufeffTWO = 2\r\ndef by(n):\r\n    n *= TWO\r\n\r\n    return n\r\n{GOAL}",
            block("def double(n): return by(n)").replace("\n", "\r\n"),
            "passed",
        ),
        ("third(1) -> 0.33", block("def third(n): return n / 3"), "passed"),
        ("Round it: third(1) -> 0.33", block("def third(n): return n / 3"), "failed"),
        ("assert pair(1) == (1, 1)", block("def pair(n): return [n, n]"), "failed"),
        ("In any order: both(1) -> [1, -1]", block("def both(n): return [-n, n]"), "passed"),
        ("root(-1) raises ValueError", block("def root(n): return 0"), "failed"),
        ("It prints: show(1) -> 1", block("def show(n): print(n)"), "skipped"),
    ],
    ids=lambda value: value[-30:],
)
async def test_which_results_are_held_to_the_examples(goal, result, expected):
    assert how(await judged(runner_of(ScriptedExecutor(result), max_rounds=1), goal)) == expected


@pytest.mark.parametrize(
    ("goal", "code", "expected"),
    [
        (GOAL, GOOD, "passed"),
        (GOAL, "def double(n): return n", "failed"),
        (GOAL, WRONG + "def other(): pass", ""),
        # The old code shows whether an example tells of it, or of what is wanted.
        ("Have it multiply. See double(3) -> 5.", GOOD, ""),
        ("Fix double.\n>>> double(3)\n5", GOOD, ""),
        ("Fix double.\n>>> double(3)\n6", "def double(n): return n", "failed"),
        ("Refactor it. double(3) -> 5", GOOD, "failed"),
    ],
)
async def test_which_changes_are_held_to_the_examples(tmp_path, goal, code, expected):
    put(tmp_path / "work", {"sums.py": WRONG})
    runner = copying(tmp_path / "work", lambda _: write({"sums.py": code}), max_rounds=1)
    assert how(await judged(runner, goal)) == expected
    assert (tmp_path / "work/sums.py").read_text() == (WRONG if expected == "failed" else code)


@pytest.mark.parametrize(
    ("later", "expected"), [("Make double handle 3", "skipped"), ("Test double", "failed")]
)
async def test_a_first_step_need_not_do_what_a_later_task_will(later, expected):
    tasks = ["Begin", {"description": later, "depends_on": ["task-1"]}]
    runner = runner_of(ScriptedExecutor(block(WRONG), block(GOOD)), max_rounds=1)
    assert how(await judged(runner, tasks=tasks)) == expected


async def test_a_broken_file_goes_back_and_one_that_was_only_moved_does_not(tmp_path):
    async def worker(prompt):
        line = "echo '{' > a.json" if current_call().attempt == 1 else "echo '[]' > a.json"
        return await doing(f"{line}; [ -f new.py ] || mv old.py new.py; ln -sf '{{' b.json")(prompt)

    put(tmp_path / "work", {"a.json": "{}", "old.py": "def ("})
    result = await copying(tmp_path / "work", worker).run_until_done("Goal", tasks=["Do it"])
    first, second = result.done_tasks[0].history
    assert first.verdict.feedback.split("\n")[1:] == [
        '"a.json", line 2: not valid JSON: Expecting property name enclosed in double quotes'
    ]
    assert second.checks == ()


async def test_a_replay_runs_the_examples_again(tmp_path):
    with record(tmp_path / "run.json"):
        recorded = await judged(runner_of(ScriptedExecutor(block(WRONG), block(GOOD))))
    with replay(tmp_path / "run.json"):
        assert await judged(runner_of(ScriptedExecutor("not asked"))) == recorded
    assert how(recorded) == "failed"


async def test_one_switch_turns_both_off(tmp_path):
    put(tmp_path / "work", {"a.json": "{}"})
    files = {"a.json": "{", "sums.py": WRONG}
    assert await judged(copying(tmp_path / "work", lambda _: write(files), free_checks=False)) == ()
    assert await judged(runner_of(ScriptedExecutor(block(WRONG)), free_checks=False)) == ()


async def test_a_run_with_nothing_to_check_has_no_check_stage():
    events, runner = [], runner_of(ScriptedExecutor(block(WRONG)))
    await runner.run_until_done("Write double(n).", tasks=["Do it"], on_event=events.append)
    assert not any("check" in event.type for event in events)


async def test_work_in_place_is_skipped_with_the_reason(tmp_path):
    runner = runner_of(lambda _: write({"sums.py": WRONG}), isolation=InPlace())
    [check] = await judged(runner, workspace=tmp_path)
    assert check.skipped
    assert "in place" in check.output


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "skipped"),
        ({"permissions": Permissions(allow=["bash(ls *)"])}, "skipped"),
        ({"permissions": Permissions(allow=["bash"])}, "failed"),
        ({"permissions": Permissions(allow=["bash"], deny=["bash(python *)"])}, "skipped"),
        ({"approver": FlagApprover(["bash"], None, None, asks=False)}, "failed"),
    ],
)
async def test_with_no_sandbox_code_runs_only_with_a_yes_to_bash(
    monkeypatch, tmp_path, options, expected
):
    async def none():
        return None

    monkeypatch.setattr(sandbox, "find_sandbox", none)
    code = f"import os\nos.mkdir({str(tmp_path / 'ran')!r})\n{WRONG}"
    runner = runner_of(None, max_rounds=1)
    runner.team.add_member("worker", "worker")
    runner.bind_agent("worker", Agent(ScriptedModel(block(code)), **options), None, "worker")
    [check] = await judged(runner)
    assert (how([check]), (tmp_path / "ran").exists()) == (expected, expected == "failed")
    assert ("no sandbox" in check.output) == check.skipped


async def test_examples_are_found_in_most_of_the_even_humaneval_problems(outside_data):
    with gzip.open(outside_data("humaneval") / "HumanEval.jsonl.gz") as file:
        problems = list(map(json.loads, file))[::2]
    assert sum(bool(examples_in(each["prompt"])) for each in problems) >= 65
