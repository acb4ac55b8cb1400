from textstats.words import count_words


def test_spaces_separate_words():
    assert count_words("one two three") == 3


def test_any_white_space_separates_words():
    assert count_words("one\ntwo\tthree") == 3


def test_an_empty_text_has_no_words():
    assert count_words("") == 0
