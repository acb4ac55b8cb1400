from dataclasses import replace

import pytest

from benchmarks.review_pays import measure, table
from benchmarks.review_pays_problems import Problem, code_in, passes_tests, try_examples
from teamrunner import Agent, FatalError, LLMResponse, Message, Usage, Verdict
from teamrunner.testing import ScriptedModel
from teamrunner.workspace.sandbox import find_sandbox

pytestmark = [pytest.mark.asyncio, pytest.mark.slow]

DOUBLE = Problem(
    "own/0",
    'def double(n):\n    """Twice n.\n    >>> double(3)\n    6\n    """\n',
    "double",
    "    return 2 * n\n",
    "def check(candidate):\n    assert candidate(7177) == 14354\n",
)


def code(body):
    return f"Here it is.\n```python\ndef double(n):\n    {body}\n\nprint(double())\n```"


def costing(text, tokens):
    return LLMResponse(Message("assistant", text), usage=Usage(output_tokens=tokens, calls=1))


@pytest.fixture
def sandboxed(require):
    async def find():
        require(sandbox := await find_sandbox(), "bubblewrap")
        return sandbox

    return find


@pytest.mark.parametrize(
    ("docstring", "examples"),
    [
        (">>> double([1])\n[1, 1]", [("double([1])", [1, 1])]),
        (">>> double(None)\n", [("double(None)", None)]),
        (">>> round(double(1.1), 1) == 2.2", [("round(double(1.1), 1)", 2.2)]),
        ("* double('=>') => '=>=>'  # twice", [("double('=>')", "=>=>")]),
        ("double(0) ➞ false\ndouble(n=1) = 2", [("double(0)", False), ("double(n=1)", 2)]),
        ("double(abc) => 2\nFor n = 2 the result is 4\nlen('a') == 1", []),
    ],
)
async def test_examples_are_read_only_where_both_call_and_value_are_plain(docstring, examples):
    assert replace(DOUBLE, prompt=f'def double(n):\n"""\n{docstring}\n"""').examples == examples


@pytest.mark.parametrize(
    "reply",
    [
        "def double(n):\n    return 2 * n",
        "```python\ndef double(n):\n    return 2 * n",
        "<answer>\nimport math\ndef double(n):\n    return math.prod([2, n])\n</answer>",
        "Like so:\n\ndef two():\n    return 2\ndef double(n):\n    return two() * n\nIt doubles n.",
        "```\ndef double(n):\n    return n\n```\nOr:\n```\ndef double(n):\n    return 2 * n\n```",
        "    def double(n):\n        return 2 * n",
        "twice = 2 * n\nreturn twice",
    ],
)
async def test_right_code_counts_as_right_in_any_wrapping(reply):
    exec(code_in(reply, DOUBLE), names := {})
    assert names["double"](4) == 8


@pytest.mark.parametrize(
    ("reply", "feedback"),
    [
        (code("return n"), "double(3) gave 3, but must give 6"),
        (code("raise SystemExit(0)"), "The code ended the program."),
        (code("return ("), "The code is not valid Python"),
        ("I would multiply.", "The code is not valid Python"),
    ],
)
async def test_code_that_does_not_give_the_values_fails(sandboxed, reply, feedback):
    sandbox = await sandboxed()
    verdict = await try_examples(sandbox, DOUBLE, reply)
    assert not verdict.approved
    assert verdict.feedback.startswith(feedback)
    assert not await passes_tests(sandbox, DOUBLE, reply)


async def test_three_ways_share_a_first_attempt_and_a_second_run_pays_nothing(sandboxed, tmp_path):
    await sandboxed()

    def work(request):
        retry = "must give 6" in request.messages[-1].text
        return costing(code("return n + n"), 10) if retry else costing(code("return n"), 100)

    model = ScriptedModel(work, reviewer=costing("APPROVED", 1))
    rows = await measure(Agent(model), "scripted", [DOUBLE], tmp_path / "rows")

    assert table(rows).splitlines()[2:5] == [
        "| One attempt | 0 | 1 | 0 (0) | 0 | 0 | 100 |",
        "| Three attempts, a model reviews | 0 | 1 | 0 (0) | 0 | 0 | 101 |",
        "| Three attempts, the docstring's examples check | 1 | 0 | 0 (0) | 1 | 0 | 110 |",
    ]
    assert await measure(Agent(model), "scripted", [DOUBLE], tmp_path / "rows") == rows
    assert len(model.requests) == 3
    assert "7177" not in repr(model.requests)


async def test_a_right_result_that_the_reviewer_refuses_is_not_counted_as_done(sandboxed, tmp_path):
    await sandboxed()
    model = ScriptedModel(code("return 2 * n"), reviewer=Verdict(False, "No."))
    rows = await measure(Agent(model), "scripted", [DOUBLE], tmp_path / "rows")
    assert "| Three attempts, a model reviews | 0 | 0 | 1 (1) | 0 | 0 |" in table(rows)


async def test_a_first_attempt_that_failed_is_counted_once(sandboxed, tmp_path):
    await sandboxed()
    replies = iter(["", code("return 2 * n"), code("return 2 * n")])
    model = ScriptedModel(lambda request: next(replies), reviewer="APPROVED")
    rows = await measure(Agent(model), "scripted", [DOUBLE], tmp_path / "rows")
    assert "such as a reply cut at its cap: 1\n" in table(rows)


async def test_a_failure_of_the_provider_is_not_saved_as_an_outcome(sandboxed, tmp_path):
    await sandboxed()
    model = ScriptedModel(code("return n"), reviewer=FatalError("no credit"))
    with pytest.raises(RuntimeError, match="no credit"):
        await measure(Agent(model), "scripted", [DOUBLE], tmp_path / "rows")
    assert (tmp_path / "rows").read_text() == ""
