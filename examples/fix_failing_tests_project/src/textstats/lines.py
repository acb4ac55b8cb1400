def longest_line(text):
    """Return the line with the most characters, or "" if there is none."""
    return max(text.splitlines(), default="")
