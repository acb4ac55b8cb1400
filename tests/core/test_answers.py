import random

import pytest

from teamrunner.core.answers import final_answer

ALIKE = {
    "1200": [
        "1,200", "$1,200.00", "1200 dollars.", "1.2 thousand", "1.2e3", "**1200**", "`1200`",
        r"So we get \boxed{1{,}200}.", r"$\boxed{\$1200}$", "<answer>1200</answer>",
        "The answer is 1200 because 3 * 400 is that.", "**Final answer:** 1,200 apples",
        "## Answer\n\n1200", "<think>Maybe 7.</think>\n1200", "The total is $1200.",
        "Each costs 400.\n3 * 400 = 1200\nShe pays $1,200 at the till.", "x = 1200",
        "Rent: 1000\nFood: 200\nTotal: 1200", "Add them up.\r\n\r\n1200\r\n", "3 * 400 = 1200",
        "1200\n\nThat is what three of them cost.", "There are 1200 seats in the hall.",
        "Of the 3 shops, she pays **$1200** in all.", "```\n1200\n```",
        "We add the 3 parts. Therefore, he walks 1200 steps a day.",
        "So it is **$1,200**.\n\nLet me know if you need more!", "The sum of 200 and 1000 is 1200.",
    ],
    "1.5": ["3/2", "1 1/2", "1½", r"\frac{3}{2}", r"\(1\frac{1}{2}\)", "1.50 hours"],
    "-5": ["\u22125", "-$5", "$-5", "It is -5 °C."],
    "7": ["seven", "Seven.", "+7", "7.0", "Answer: 5\nNo, wait.\nAnswer: 7"],
    "5 km": ["5km", "5 kilometres", r"\boxed{5 \text{ km}}", "5"],
    "yes": ["Yes.", "**Yes**, 7 is prime.", "True", "Answer: yes, it is", "YES\n\nIt has to be."],
    "no": ["No, 9 is 3 * 3.", "false"],
    "B": ["(b)", "B) Paris", "Option B", "The correct answer is **B**.", "B. Paris"],
    "Paris": ["paris.", '"Paris"', "The capital of France is Paris.", "The city:\n**Paris**"],
    "blue whale": ["The Blue  Whale", "The largest animal is **blue whale**."],
    '{"a": 1, "b": [2]}': ['{"b":[2.0],"a":1}', 'Here:\n```json\n{"a": 1,\n"b": [2]}\n```'],
}  # fmt: skip
DIFFERENT = [
    ("5 km", "5 miles"), ("$5", "€5"), ("5", "-5"), ("5", "5 million"), ("5", "5k"), ("2", "2x"),
    ("1,5", "15"), ("007", "7"), ("3:30", "3:45"), ("1.2.3", "1.2.4"), ("3 pm", "3 am"),
    ("2024-01-02", "2024-01-03"), ("4 July", "4 June"), ("18", "18 or 19"), ("2**3", "23"),
    ("18", "The answer is not 18."), ("18", "So it is more than 18."), ("C++", "C#"),
    ("2", "2 and a half"), ("2", "2²"), ("2", r"\boxed{\sqrt{2}}"), ("2", r"\boxed{2\pi}"),
    ("The Nile is the longest.", "The Amazon is the longest."), ("C. Darwin", "C. Dickens"),
    ("Paris is in France.", "Rome is in France."), ("Sleep 8 hours.", "Work 8 hours."),
    ("x = 1, y = 2", "x = 3, y = 2"), ("[1, 2]", "[2, 1]"), ('{"a": "X"}', '{"a": "x"}'),
    ("5 north", "5 south"), ("A is 1 and B is 2", "A is 3 and B is 2"),
    ("no", "No one knows"), ("0.33", "1/3"), ("12345678901234567890", "12345678901234567891"),
]  # fmt: skip
NONE = [
    "function f(a) {\n  let answer = 0;\n  for (const x of a) answer += x;\n  return answer;\n}",
    "def f(a):\n    answer = 0\n    return answer + a",
    "", " \n", "...", "<think>It is 5", "I don't know.", "Unknown", "N/A", "Answer: unknown",
    "I'm sorry, but I can't help with that.", "No, I cannot do that.", "The answer is:",
    "I cannot answer that.\n\nSo call 112.", "It cannot be determined.", "Which file?",
    "Go to bed at the same time each night, and try to get 8 hours of sleep.",
    "Cook at home.\n\nSo aim to save 20% of your pay.",
    "Roses are red\nViolets are blue", "Tips:\n1. Rest\n2. Walk 5 km", "Width: 3\nHeight: 4",
    "1\n2\n3", "```python\nanswer = 5\n```", "def f():\n    return 5", r"\boxed{1} or \boxed{2}",
    "Our shop opened last spring. It is small. The best seller is Rye.", "[" * 5_000,
]  # fmt: skip


@pytest.mark.parametrize(("one", "other"), [(a, b) for a, same in ALIKE.items() for b in same])
def test_equal_answers_agree_however_they_are_written(one, other):
    assert final_answer(other).agrees_with(final_answer(one))


@pytest.mark.parametrize("pair", DIFFERENT)
def test_different_answers_do_not_agree(pair):
    one, other = map(final_answer, pair)
    assert not (one and other and one.agrees_with(other))


@pytest.mark.parametrize("reply", NONE, ids=lambda reply: reply[:30])
def test_prose_code_refusals_and_empty_replies_have_no_answer(reply):
    assert final_answer(reply) is None


def test_no_reply_makes_it_raise():
    pieces = [*"0123456789/.,-$e{}[]()\n :=*`\\½\ud800٣", "answer is ", r"\boxed{", "1e999", "```"]
    chance = random.Random(1)
    for _ in range(3_000):
        final_answer("".join(chance.choices(pieces, k=chance.randrange(12))))
    for piece in pieces:
        final_answer(piece * 20_000)
