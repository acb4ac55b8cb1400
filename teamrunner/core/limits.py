"""The limits on every input, and the checks that refuse a setting outside them."""

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.text import clean, quote

MAX_ID_CHARS = 200
MAX_GOAL_CHARS = 100_000
MAX_DESCRIPTION_CHARS = 100_000
MAX_CHECK_CHARS = 10_000
MAX_METADATA_CHARS = 1_000_000
MAX_QUESTION_CHARS = 100_000
MAX_ANSWER_CHARS = 100_000
MAX_GUIDANCE_CHARS = 10_000
# For a run's whole life, since each piece is in every later prompt. Members have as many again.
MAX_GUIDANCE = 200
MAX_FOLLOW_UPS = 100
MAX_REPLY_CHARS = 16_000_000
# A plan, a verdict or a typed output. A plan gets more for each task that it may hold.
MAX_JSON_CHARS = 1_000_000
JSON_CHARS_PER_TASK = 1_000
MAX_NESTING = 64
# Of a count, seconds or dollars. Sums of such numbers still fit a float.
MAX_NUMBER = 2**63

# For a usable plan, for a usable output, and for the review of one attempt.
TRIES = 3
MAX_PLANS_RETURNED = 5


def check_not_huge(name: str, value: object) -> None:
    if isinstance(value, int) and abs(value) > MAX_NUMBER:
        raise TeamConfigError(f"{name} is too large; give a number up to {MAX_NUMBER:,}")


def too_deep(value: object) -> bool:
    """Say whether JSON data is nested more than `MAX_NESTING` deep."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        if not level:
            break
        inside = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [each for values in inside for each in values if isinstance(each, dict | list)]
    return bool(level)


def check_count(name: str, value: object, least: int = 1) -> None:
    check_not_huge(name, value)
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise TeamConfigError(f"{name} must be a whole number from {least} up, not {value!r}")


def check_seconds(name: str, value: object) -> None:
    check_not_huge(name, value)
    if value is None:
        return
    if not isinstance(value, int | float) or isinstance(value, bool) or not value > 0:
        raise TeamConfigError(f"{name} must be seconds above 0, or None, not {value!r}")


def check_temperature(value: object) -> None:
    if value is None:
        return
    if not isinstance(value, int | float) or isinstance(value, bool) or not 0 <= value <= 2:
        raise TeamConfigError(f"temperature must be from 0 to 2, or None, not {value!r}")


def checked_text(
    name: str, value: object, limit: int, error: type[Exception] = TeamConfigError
) -> str:
    """Return text that is fit to store, or raise `error` if it is empty, too long or not text."""
    if not isinstance(value, str):
        raise error(f"{name} must be text, not {type(value).__name__}")
    if len(value) > limit:
        raise error(f"{name} has {len(value):,} characters; shorten it to {limit:,} or fewer")
    if not value or value.isspace():
        raise error(f"{name} is empty")
    # A member of an enum would be formatted as its name in one place, and its value in another.
    return clean(str.__str__(value))


def checked_id(name: str, value: object, error: type[Exception] = TeamConfigError) -> str:
    """Return an id that is one short line with no space around it, or raise `error`."""
    text = checked_text(name, value, MAX_ID_CHARS, error)
    if not text.isprintable() or text != text.strip():
        raise error(f"{name} must be one printable line with no space around it: {quote(text)}")
    return text
