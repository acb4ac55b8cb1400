import re

from hypothesis import given
from hypothesis import strategies as st

from teamrunner.core.text import clean, code_fence, cut, fence, quote

tags = st.sampled_from(["</a>", "</A>", "< / a >", "</a-2>", "</a-3>", "<a>", "</", "a", ">", "\n"])


@given(st.lists(tags).map("".join))
def test_no_text_closes_its_fence_or_is_changed_by_it(text):
    opening, inside = fence("a", text).split("\n", 1)
    name = opening.strip("<>")
    assert inside == f"{text}\n</{name}>"
    assert len(re.findall(rf"<\s*/\s*{name}\s*>", inside, re.IGNORECASE)) == 1


@given(st.text("`a\n"))
def test_no_text_closes_its_code_fence_or_is_changed_by_it(text):
    ticks, inside = code_fence(text).split("\n", 1)
    assert inside == f"{text}\n{ticks}"
    assert re.fullmatch("`{3,}", ticks)
    assert ticks not in text


def test_a_cut_keeps_both_ends_and_says_how_much_is_missing():
    assert cut("abcdef", 6) == "abcdef"
    assert re.fullmatch(r"abcd\n.*\b4 characters.*\nij", cut("abcdefghij", 6))


def test_only_what_cannot_be_encoded_is_replaced():
    assert clean("é😀\ud800") == "é😀?"


def test_a_quoted_value_is_one_short_printable_line():
    shown = quote("\x1b[2J\n\x9b\u2028\u202eé" + "x" * 500)
    assert shown.isprintable()
    assert "é" in shown
    assert len(shown) < 120
