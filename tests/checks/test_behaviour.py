"""Candidates that are code: how they behave on blind tests, in whole runs."""

import json

import pytest

from teamrunner import Agent, AgentTeam, Consensus, Permissions, TeamRunner, current_call
from teamrunner.testing import ScriptedModel
from teamrunner.workspace import sandbox
from tests.support.teams import Script
from tests.support.verified import runner_of

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.usefixtures("has_sandbox")]

GOAL = "Write the Python function double(n)."
GOOD, SAME, WRONG, WORSE = (
    f"```python\ndef double(n):\n    return {body}\n```"
    for body in ("n * 2", "n + n + 0.0", "n + 2", "n ** 2")
)


def blind(*expected):
    return json.dumps({"tests": [f"assert double({n}) == {x}" for n, x in enumerate(expected)]})


TRUE, ONE_FALSE, MOSTLY_FALSE = blind(0, 2, 4, 6), blind(0, 2, 4, 777), blind(0, 1, 2, 3)


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Coder:
    def __init__(self, tests, *candidates):
        self.tests, self.code = Script(*tests), Script(*candidates)

    async def execute(self, prompt):
        return await (self.code if current_call().candidate else self.tests).execute(prompt)


async def compared(tests, *candidates, goal=GOAL, max_rounds=1):
    coder = Coder(tests, *candidates)
    runner = runner_of(coder, consensus=Consensus(3), max_rounds=max_rounds)
    await runner.run_until_done(goal, tasks=["Do it"])
    return next(iter(runner.task_board)), coder


@pytest.mark.parametrize(
    ("tests", "candidates", "accepted"),
    [
        (TRUE, [GOOD], 1),
        (TRUE, [WRONG, WRONG, GOOD], 3),
        (TRUE, [WRONG, "Multiply by two.", GOOD], 3),
        (ONE_FALSE, [GOOD, WRONG, SAME], 3),
        (ONE_FALSE, [GOOD, WRONG, WORSE], None),
        (MOSTLY_FALSE, [GOOD, GOOD, WRONG], None),
        (MOSTLY_FALSE, [GOOD], 3),
        (TRUE, [WRONG, "n * 2", "n * 2"], None),
    ],
)
async def test_either_witness_accepts_but_failing_many_tests_needs_all_to_agree(
    tests, candidates, accepted
):
    task, coder = await compared([tests], *candidates)
    assert (task.history[0].candidate if task.assurance == "agreed" else None) == accepted
    assert (task.status == "done") == bool(accepted)
    (asked,) = coder.tests.prompts
    assert "double(n)" in asked
    assert "return n" not in asked


async def test_feedback_has_an_input_on_which_they_differ_and_no_expected_value():
    task, coder = await compared([ONE_FALSE, TRUE], GOOD, WRONG, WORSE, GOOD, max_rounds=2)
    assert "double(0) gives 0, or 2" in coder.code.prompts[3]
    assert "777" not in "".join(coder.code.prompts)
    assert (task.assurance, task.attempts) == ("agreed", 2)


async def test_the_goals_examples_are_no_blind_tests():
    goal = f"{GOAL} So double(0) -> 0, double(1) -> 2 and double(2) -> 4."
    task, coder = await compared([TRUE], GOOD, goal=goal)
    assert (task.assurance, len(coder.tests.calls)) == ("unverified", 2)
    assert "no usable blind tests" in task.history[0].comparison


HALVE = "```python\ndef halve(n):\n    return n / 2\n```"
HALVES = json.dumps({"tests": [f"assert halve({2 * n}) == {n}" for n in range(3)]})


@pytest.mark.parametrize(
    ("goal", "candidates", "accepted"),
    [
        ("Write double(n) and halve(n).", [GOOD, GOOD + "\n" + HALVE], 2),
        ("Write:\ndef double(n): ...\ndef halve(n): ...", [GOOD, GOOD + "\n" + HALVE], 2),
        ("Write double(n).\ndef halve(n):\n    return n * 0.5", [GOOD + "\n" + HALVE], 1),
        ("Write a function that doubles a number.", [GOOD], 2),
        ("What is twice 21? You may use Python.", [f"{GOOD}\nThe answer is 999."], None),
    ],
)
async def test_blind_tests_alone_vouch_only_for_just_what_was_asked(goal, candidates, accepted):
    task, _ = await compared([TRUE, HALVES], *candidates, goal=goal)
    assert (task.history[0].candidate if task.assurance == "agreed" else None) == accepted


@pytest.mark.parametrize(
    "first",
    [
        OSError("down"),
        "def double(n): pass",
        '{"tests": ["1 +"]}',
        blind(9, 9, 9).replace("(", "(1"),
    ],
)
async def test_tests_of_no_use_are_asked_for_again(first):
    task, coder = await compared([first, f"Sure:\n```json\n{TRUE}\n```"], GOOD)
    assert (task.assurance, len(coder.tests.calls)) == ("agreed", 2)


@pytest.mark.parametrize(
    "body",
    [
        "while True: print('x' * 9999)",
        "return [0] * 10**10",
        "return input()",
        "import os; os.fork(); return n * 2",
        "import os; os._exit(0)",
        "import random; return random.random()",
        "import os; return (n, os.getpid(), id(object()), os.urandom(4))",
        "raise NotImplementedError",
        "return 0",
        "pass",
    ],
)
async def test_code_that_misbehaves_or_does_nothing_agrees_with_no_copy_of_itself(body):
    task, _ = await compared([TRUE], f"def double(n):\n    {body}")
    assert task.assurance == "unverified"


@pytest.mark.parametrize(("allow", "grade"), [([], "unverified"), (["bash"], "agreed")])
async def test_with_no_sandbox_code_runs_only_with_a_yes(monkeypatch, tmp_path, allow, grade):
    async def none():
        return None

    monkeypatch.setattr(sandbox, "find_sandbox", none)
    model = ScriptedModel(lambda request: GOOD if current_call().candidate else TRUE)
    agent = Agent(model, permissions=Permissions(allow=allow))
    runner = TeamRunner.with_agent(AgentTeam("team"), agent, consensus=Consensus(3))
    runner.add_worker("worker")
    (task,) = (await runner.run_until_done(GOAL, tasks=["Do it"])).done_tasks
    assert task.assurance == grade
    assert allow or "there is no sandbox" in task.history[0].comparison
