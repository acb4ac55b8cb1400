"""How much of a file or a search a model is shown at once."""

from collections.abc import Iterable

MAX_CHARS = 24_000


def first_lines(lines: Iterable[str], limit: int) -> tuple[list[str], bool]:
    """Return the first `limit` lines, or as many as fit, and whether there were more."""
    shown: list[str] = []
    room = MAX_CHARS
    for line in lines:
        room -= len(line) + 1
        if room < 0 or len(shown) == limit:
            return shown, True
        shown.append(line)
    return shown, False
