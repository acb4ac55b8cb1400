"""Reading providers' errors: what kind of failure each is, and how long it asks to wait."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any, TypeVar

T = TypeVar("T")

# A provider that asks for a longer wait is out of its quota for the hour or the day.
MAX_WAIT_SECONDS = 300
_MAX_SEARCHED_CHARS = 4_000
_OPENING_CHARS = 200


class Kind(Enum):
    """Why a try failed."""

    TRANSIENT = auto()  # the server failed, perhaps only on this request
    UNAVAILABLE = auto()  # the server says that it is down
    RATE_LIMITED = auto()  # or overloaded: every call on the client should wait
    UNREACHABLE = auto()  # no connection could be made
    NO_FILES = auto()  # this process can open no more sockets
    STALE = auto()  # the server had closed a connection that was kept for reuse
    INVALID = auto()  # the request may pass without one of its optional parts
    REFUSED = auto()  # by a content filter
    BAD_CALL = auto()  # the server could not read the model's tool call
    OVERFLOW = auto()  # the conversation does not fit the context
    KEY = auto()  # the key is wrong, or lacks permission
    QUOTA = auto()  # the account is out of credit or quota
    MODEL = auto()  # no such model at this address
    FINAL = auto()  # any other failure that a retry cannot fix


class Fault(Exception):
    """One failed try.

    Attributes:
        body: The error that the server sent, if any, in lower case. It may hold the key.
        retry_after: The seconds that the server asked to wait.
        output: What the model wrote, if the error quotes it.
        request_id: What the provider's support knows the request by, if it said.
        seconds: How long the try took.
    """

    request_id = ""
    seconds = 0.0

    def __init__(
        self,
        kind: Kind,
        message: str,
        body: str = "",
        retry_after: float | None = None,
        output: str = "",
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.body = body
        self.retry_after = retry_after
        self.output = output


# Servers disagree on statuses, and a fault inside a stream has none, so what is said comes first.
_KIND_BY_LABEL = {
    Kind.QUOTA: r"insufficient_quota|credit_balance_exhausted|spend_limit_|billing_",
    Kind.KEY: r"invalid_api_key|authentication_error",
    Kind.MODEL: r"model_not_found|deploymentnotfound",
    Kind.OVERFLOW: (
        r"(context|prompt)_(length|window|tokens)_exceeded|exceed_context_size|request_too_large"
    ),
    Kind.REFUSED: r"content_filter|_policy|policyviolation|data_inspection_failed",
    Kind.BAD_CALL: r"tool_use_failed|malformed_function_call",
}
_KIND_BY_PHRASE = {
    Kind.QUOTA: r"credit balance is too low|reached your specified [\w ]*usage limits",
    Kind.KEY: r"api key not valid|pass a valid api key",
    Kind.MODEL: r"model not exist|not a valid model",
    Kind.OVERFLOW: (
        r"request too large for|(prompt|input) (is )?too long|maximum context length"
        r"|exceeds? (the )?(available )?context (window|limit|size|length)"
    ),
    Kind.REFUSED: r"requires moderation|(usage|content \w+) polic(y|ies)|content exists risk",
    Kind.BAD_CALL: r"(error parsing|failed to parse) tool call",
    Kind.RATE_LIMITED: r"in-flight requests",
    # For a model without vision, llama.cpp and Ollama answer 500, and OpenRouter 404.
    Kind.INVALID: r"image input is not supported|(support|required for) image input",
}
# In any wording, a 400 for overflow names the prompt as a whole, a size and an excess.
_SIGNS_OF_OVERFLOW = (
    # But not as a path into the request, or in a validator's "Input should be" or "In context=".
    r"\b(prompt|input|context|messages|conversation|history)\b(?![.\[]\d|=| should| validation)"
    r"|`inputs`|model token limit",
    r"token|length|context|too long",
    r"too (long|large|many|big)|exceed|(long|great|larg)er than|\bmax(imum)?\b|reduce|limit"
    r"|overflow|context size|should be \[|<=",
)
_STATUS_BY_NAME = {
    429: r"rate.?limit|too.many.requests|resource.exhausted|throttl",
    529: r"overloaded|capacity|slow_down",
    503: r"unavailable",
    400: r"invalid_(request|prompt|argument)|bad.?request",
    403: r"permission_error",
    404: r"not_found_error",
}
_KIND_BY_STATUS = {
    400: Kind.INVALID,
    401: Kind.KEY,
    402: Kind.QUOTA,
    403: Kind.KEY,
    404: Kind.MODEL,
    408: Kind.TRANSIENT,
    409: Kind.TRANSIENT,
    413: Kind.OVERFLOW,
    422: Kind.INVALID,
    429: Kind.RATE_LIMITED,
    498: Kind.RATE_LIMITED,  # Groq's flex tier is full
    502: Kind.UNAVAILABLE,
    503: Kind.UNAVAILABLE,
    504: Kind.UNAVAILABLE,
    529: Kind.RATE_LIMITED,
}
_AMOUNT = r"(\d{1,9}(?:\.\d{1,20})?) ?(ms|millisecond|[hms])"
# As in "Please retry after 45 seconds", "try again in 1m2.5s" and `"retryDelay": "45s"`.
_DELAY = rf"(?:(?:retry|try again) (?:in|after) |retrydelay\W{{1,6}})((?:{_AMOUNT}[a-z]* ?){{1,3}})"
_SECONDS_IN = {"ms": 0.001, "millisecond": 0.001, "s": 1, "m": 60, "h": 3_600}


def read_error(body: Any, status: int | None = None, headers: Mapping[str, str] = {}) -> Fault:
    """Read an error: an HTTP response's JSON or text, or an event in a stream that began well."""
    error = body[0] if isinstance(body, list) and body else body
    if isinstance(error, dict) and error.get("error"):
        error = error["error"]
    details = error if isinstance(error, dict) else {}
    said = str(details.get("message") or error or "no reason was given")
    if isinstance(metadata := details.get("metadata"), dict) and metadata.get("raw"):
        # OpenRouter's own message is only "Provider returned error".
        said += f": {metadata['raw']}"
    text = str(error)[:_MAX_SEARCHED_CHARS].lower()
    message = f"HTTP {status}: {said}" if status else f"the reply ended in an error: {said}"

    labels = " ".join(str(details.get(name)) for name in ("type", "code", "status", "details"))
    # Further on, a message may quote the request, which can hold any phrase.
    labels, opening = labels[:_MAX_SEARCHED_CHARS], said[:_OPENING_CHARS]
    status = status or _status_in(details, labels, opening)
    kind = (
        _first(_KIND_BY_LABEL, labels)
        or _first(_KIND_BY_PHRASE, opening)
        or _KIND_BY_STATUS.get(status, Kind.TRANSIENT if status >= 500 else Kind.FINAL)
    )
    if kind is Kind.INVALID and all(re.search(sign, opening, re.I) for sign in _SIGNS_OF_OVERFLOW):
        kind = Kind.OVERFLOW

    if (wait := _wait_in_headers(headers)) is None:
        wait = _wait_in_body(text)
    if status == 402 and (wait or "in_flight_budget" in text):
        # The credit is only held by other requests, for now.
        kind = Kind.RATE_LIMITED
    should_retry = headers.get("x-should-retry")
    if kind in (Kind.TRANSIENT, Kind.UNAVAILABLE, Kind.RATE_LIMITED) and should_retry == "false":
        kind = Kind.FINAL
    elif kind is Kind.RATE_LIMITED and wait and wait > MAX_WAIT_SECONDS:
        kind, message = Kind.QUOTA, f"it asks for a wait of {wait:,.0f} seconds; {message}"
    elif kind in (Kind.INVALID, Kind.FINAL) and should_retry == "true":
        kind = Kind.TRANSIENT
    return Fault(kind, message, text, wait, str(details.get("failed_generation") or ""))


def _status_in(details: Mapping[str, Any], labels: str, opening: str) -> int:
    """Return the status that an error inside a 200 would have had by itself."""
    for name in ("code", "status_code", "statusCode", "status"):
        if re.fullmatch(r"[45]\d\d", code := str(details.get(name))):
            return int(code)
    return _first(_STATUS_BY_NAME, labels) or _first(_STATUS_BY_NAME, opening) or 500


def _first(signs: Mapping[T, str], text: str) -> T | None:
    return next((kind for kind, sign in signs.items() if re.search(sign, text, re.I)), None)


def _wait_in_headers(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 1e-3), ("x-ms-retry-after-ms", 1e-3), ("retry-after", 1)):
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


def _wait_in_body(text: str) -> float | None:
    if delay := re.search(_DELAY, text):
        return sum(float(n) * _SECONDS_IN[unit] for n, unit in re.findall(_AMOUNT, delay[1]))
    # A gateway may copy the header into the body.
    copied = re.search(r"retry[-_]after(?:_seconds)?['\"]: ['\"]?(\d{1,9})", text)
    return float(copied[1]) if copied else None
