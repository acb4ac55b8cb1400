"""Which examples are read from a goal."""

import pytest

from teamrunner.checks.examples import examples_in


def read(goal):
    return [
        f"{each.call} {'!' if each.raises else '='} {each.expected}" for each in examples_in(goal)
    ]


@pytest.mark.parametrize(
    "text",
    [
        ">>> f(1)\n2",
        ">>> from mod import f\n>>> f(1)  # small\n2\nThat is all.",
        'def f(n):\n    """Fix up n, not in place.\n\n    >>> f(1)\n    2"""',
        ">>> f(1) == 2",
        "assert f(1) == 2",
        "assert 2 == f(1), 'one'  # small",
        "f(1) -> 2",
        "\ufeffWrite f.\r\n- f( 1 ) => 2\r\n",
        "* f(1) → 2 because it adds one",
        "1. `f(1)` returns `2`.",
        "Write f (e.g. f(1) == 2).",
        "Write f so that f(1) is 2.",
        "f(1)  # -> 2",
        "f(1) should return 2, not 3.",
        "Currently f(1) returns 3, but f(1) should return 2.",
        "A bug.\nActual:\n  f(1) -> 3\nExpected:\n  f(1) -> 2",
        "Fix f. I want f(1) to return 2.",
    ],
)
def test_the_ways_to_write_an_example(text):
    assert read(text) == ["f(1) = 2"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("f(1) -> 2, f(2) -> 3 and f(3) -> 4.", ["f(1) = 2", "f(2) = 3", "f(3) = 4"]),
        ("f('a) -> b', k=[1]) -> 'x. y'", ["f('a) -> b', k=[1]) = 'x. y'"]),
        ("f(1) -> 2.5.", ["f(1) = 2.5"]),
        ("f('not') => false", ["f('not') = False"]),
        (r"f('\d') -> (1, 2)", [r"f('\\d') = (1, 2)"]),
        ("assert not f(1)\nassert f(2) is None", ["bool(f(1)) = False", "f(2) = None"]),
        ("f(-1) raises a ValueError.", ["f(-1) ! ValueError"]),
        (">>> f(0)\nTraceback (most recent call last):\n  ...\nKeyError: 0", ["f(0) ! KeyError"]),
        (">>> round(f(1), 2)\n0.5", ["round(f(1), 2) = 0.5"]),
        (">>> f(1)\n[1,\n 2]", ["f(1) = [1, 2]"]),
        ("Write a generator: f(2) -> [0, 1]", ["list(f(2)) = [0, 1]"]),
    ],
)
def test_values_errors_and_several_on_a_line(text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "f(n) -> 2",
        "f(1) -> n",
        "f(1) -> 1,000",
        "f(1) -> 2, 3",
        "f(1) -> 2 or 3",
        "f(1) -> 2 + 2",
        "f(1) -> 2 items",
        "f(1) -> 2, if the flag is set",
        "f(1) -> [1, 2, ...]",
        "f(1) -> ('a')",
        "f(1) != 2",
        "f(1) >= 2",
        "f(1) is not 2",
        "f(1) should not return 2",
        "Let f(0) = 1.",
        "fib(1) = 1\nfib(n) = fib(n - 1) + fib(n - 2)\nReturn a list of the terms.",
        "2 * f(1) == 4",
        "obj.f(1) == 2",
        "g(f(1)) == 2",
        "def f() -> None:",
        "When f(1) returns None, try again.",
        "f(__import__('os')) -> 2",
        "f(1) -> 2\nf(1) -> 3",
        "Pick at random: f([1, 2]) -> 2",
        ">>> f(1)",
        ">>> f(2)\n1\n2",
        ">>> put('a', 1)\n>>> get('a')\n1",
        ">>> LIMIT = 3\n>>> f(5)\n3",
        "f(" * 900 + ")" * 900 + " -> 1",
        "assert f(" + "1+" * 900 + "1) == 1",
        # The present, wrong behaviour
        "Currently, f(1) returns 3.",
        "f(1) returns 3 instead of 2",
        "f(1) returns 3, but it should return 2.",
        "f(1) -> 3  # wrong",
        "f(1) -> 3 (should be 2)",
        "f(1) -> 3. It should be 2.",
        "f(1) returns 3. Make it return 2.",
        "Fix f. f(1) returns 3.",
        "Our f('1k') returns None. Add support for suffixes.",
        "f([]) raises IndexError. Please fix.",
        "What happens now:\n```\n>>> f(1)\n3\n```",
        "Why does this happen? I get:\nf(1) -> 3",
    ],
    ids=lambda text: text[:40],
)
def test_what_is_unsure_or_is_the_bug_is_left_out(text):
    assert read(text) == []
