from textstats.lines import longest_line


def test_the_longest_line_has_the_most_characters():
    assert longest_line("zoo\na long line\nend") == "a long line"


def test_an_empty_text_has_no_longest_line():
    assert longest_line("") == ""
