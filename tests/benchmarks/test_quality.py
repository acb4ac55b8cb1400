import json
import sys

import anyio
import pytest

from benchmarks import quality_cases
from benchmarks.quality_check import fault_in
from teamrunner.cli.cases import read_cases
from teamrunner.workspace.sandbox import find_sandbox

pytestmark = pytest.mark.slow

PROBLEM = {
    "prompt": 'def double(n):\n    """Return twice the number."""\n',
    "entry_point": "double",
    "test": "def check(candidate):\n    assert candidate(21) == 42\n",
}
RIGHT = "def double(n):\n    return 2 * n"


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        (f"Here it is:\n```python\n{RIGHT}\nprint(double())\n```\nThat is all.", True),
        ("    return n + n", True),
        ("<answer>\nimport math\ndef double(n):\n    return math.prod([2, n])\n</answer>", True),
        (f"```\ndef double(n):\n    return n\n```\nOr:\n```\n{RIGHT}\n```", True),
        ("def double(n):\n    return n", False),
        ("def double(n):\n    raise SystemExit(0)", False),
        ("I cannot do that.", False),
        ("", False),
    ],
)
def test_a_reply_is_judged_by_its_code_alone(reply, right):
    assert (fault_in(reply, PROBLEM) is None) == right


def test_the_halves_are_apart_and_their_tests_judge_unseen(tmp_path, monkeypatch, require):
    require(sandbox := anyio.run(find_sandbox), "bwrap")
    data = tmp_path / "problems.jsonl"
    data.write_text("".join(json.dumps(PROBLEM | {"task_id": f"{n}"}) + "\n" for n in range(4)))
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), f"--humaneval={data}", f"--mbpp={data}"])
    quality_cases.main()
    names = ["humaneval-tune", "humaneval-report", "mbpp-tune", "mbpp-report"]
    sets = [read_cases(str(tmp_path / f"{name}.jsonl")) for name in names]
    assert ["".join(case.name for case in each) for each in sets] == ["02", "13", "01", "23"]
    case = sets[0][0]
    assert "42" not in case.goal
    assert anyio.run(case.score, RIGHT, None, sandbox).approved
    assert "AssertionError" in anyio.run(case.score, "return n", None, sandbox).feedback
