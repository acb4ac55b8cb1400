"""Why a try failed, and so whether to try again."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any

# A provider that asks for a longer wait is out of its quota for the hour or the day.
MAX_WAIT_SECONDS = 300
_MAX_SEARCHED_CHARS = 4_000
_OPENING_CHARS = 200


class Kind(Enum):
    PASSING = auto()
    BUSY = auto()  # every call on the client should wait
    UNREACHABLE = auto()
    STALE = auto()  # the server had closed a connection that was kept for reuse
    INVALID = auto()  # the request may pass without one of its optional parts
    FINAL = auto()
    OVERFLOW = auto()
    KEY = auto()
    QUOTA = auto()
    MODEL = auto()


class Fault(Exception):
    """One failed try. `words` is all that the server said, in lower case, and may hold the key."""

    def __init__(self, kind: Kind, message: str, words: str = "", wait: float | None = None):
        super().__init__(message)
        self.kind = kind
        self.words = words
        self.wait = wait


# Servers disagree on statuses, and a fault inside a stream has none, so what is said comes first.
_KIND_BY_LABEL = {
    Kind.QUOTA: r"insufficient_quota|credit_balance_exhausted|spend_limit_|billing_",
    Kind.KEY: r"invalid_api_key|authentication_error",
    Kind.MODEL: r"model_not_found|deploymentnotfound",
    Kind.OVERFLOW: r"context_length_exceeded|exceed_context_size|request_too_large",
    Kind.FINAL: r"content_filter|content_policy",
}
_KIND_BY_PHRASE = {
    Kind.QUOTA: r"credit balance is too low|reached your specified [\w ]*usage limits",
    Kind.KEY: r"api key not valid|pass a valid api key",
    Kind.MODEL: r"model not exist|not a valid model",
    Kind.OVERFLOW: (
        r"request too large for|(prompt|input) is too long|maximum context length"
        r"|exceeds? (the )?(available )?context (window|limit|size|length)"
        r"|input token count.{0,40}exceeds"
    ),
    Kind.FINAL: r"requires moderation",
}
_STATUS_BY_TYPE = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 529,
}
_KIND_BY_STATUS = {
    400: Kind.INVALID,
    401: Kind.KEY,
    402: Kind.QUOTA,
    403: Kind.KEY,
    404: Kind.MODEL,
    408: Kind.PASSING,
    409: Kind.PASSING,
    413: Kind.OVERFLOW,
    422: Kind.INVALID,
    429: Kind.BUSY,
    529: Kind.BUSY,
}


def refusal(body: Any, status: int | None = None, headers: Mapping[str, str] = {}) -> Fault:
    """Read an error: an HTTP response's JSON or text, or an event in a stream that began well."""
    error = body[0] if isinstance(body, list) and body else body
    if isinstance(error, dict) and error.get("error"):
        error = error["error"]
    details = error if isinstance(error, dict) else {}
    said = str(details.get("message") or error or "no reason was given")
    words = str(error)[:_MAX_SEARCHED_CHARS].lower()
    message = f"HTTP {status}: {said}" if status else f"the reply ended in an error: {said}"

    if status is None:
        code, name = details.get("code"), str(details.get("type"))
        by_name = _STATUS_BY_TYPE.get(str(code)) or _STATUS_BY_TYPE.get(name, 500)
        status = code if isinstance(code, int) and 400 <= code < 600 else by_name
    labels = " ".join(str(details.get(name)) for name in ("type", "code", "details"))
    kind = (
        _first(_KIND_BY_LABEL, labels[:_MAX_SEARCHED_CHARS])
        # Further on, a message may quote the request, which can hold any phrase.
        or _first(_KIND_BY_PHRASE, said[:_OPENING_CHARS])
        or _KIND_BY_STATUS.get(status, Kind.PASSING if status >= 500 else Kind.FINAL)
    )

    wait, passing = _wait(headers), kind in (Kind.PASSING, Kind.BUSY)
    if passing and headers.get("x-should-retry") == "false":
        kind = Kind.FINAL
    elif passing and wait and wait > MAX_WAIT_SECONDS:
        kind, message = Kind.QUOTA, f"it asks for a wait of {wait:,.0f} seconds; {message}"
    elif kind in (Kind.INVALID, Kind.FINAL) and headers.get("x-should-retry") == "true":
        kind = Kind.PASSING
    return Fault(kind, message, words, wait and min(wait, MAX_WAIT_SECONDS))


def _first(signs: Mapping[Kind, str], text: str) -> Kind | None:
    return next((kind for kind, sign in signs.items() if re.search(sign, text, re.I)), None)


def _wait(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if (text := headers.get(name)) is None:
            continue
        try:
            seconds = float(text) * unit
        except ValueError:
            try:
                seconds = parsedate_to_datetime(text).timestamp() - time.time()
            except (ValueError, OverflowError):
                continue
        if 0 <= seconds < math.inf:
            return seconds
    return None
