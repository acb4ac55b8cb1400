"""Reading a reviewer's reply. Nothing unclear or contradictory is approval."""

import re
from typing import Any

from teamrunner.core.replies import Found, UnusableReply, check_size, find_json, without_reasoning
from teamrunner.core.tasks import Verdict
from teamrunner.core.text import clean

_OPENING_WORD = re.compile(r"[\s*_#`✅❌]*+(approved|rejected)(?![^\W_])[*_`]*+", re.IGNORECASE)
_PAUSE = re.compile(r"[ \t]*+(?:[.:!,;\r\n\u2013\u2014✅]|-\s|\Z)")
_SEPARATORS = " \t\r\n.:!,;-\u2013\u2014"
# What turns the word before it into a question, a condition, a denial or the start of a sentence.
_HEDGE = re.compile(
    r"""[\s*_`.:!,;=("'\u2013\u2014-]*+(?:
        \? | /
        | (?:no|false|0|not|never|none)[*_`"')]*+[ \t]*+(?:[.,:;!\r\n\u2013\u2014]|-\s|\Z)
        | (?:if|unless|once|when|after|until|only|provided|assuming|pending|subject|conditionally
            |but|however|except|or|is|was|would|cannot|can't|not\ yet|rejected)\b
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_DENIAL = re.compile(
    r"""\bREJECTED\b | </(?i:think|thinking|reasoning)>
    | (?i:^[ \t*_\#`]*+rejected\b
        | \b(?:not|cannot|can't|never)\ (?:be\ |yet\ )?approved?\b
        | \b(?:approved|verdict)["'*]*+\s*+[:=][\s"'*]*+(?:false|rejected)\b)""",
    re.MULTILINE | re.VERBOSE,
)
_TRUTH = {"true": True, "false": False}


def read_verdict(reply: str, result: str) -> Verdict:
    """Return the verdict on `result`, or raise `UnusableReply` if there is no clear one."""
    check_size(reply)
    text = without_reasoning(reply)
    word = _OPENING_WORD.match(text)
    rest = text[word.end() :] if word else text
    if word and word[1].lower() == "rejected":
        return Verdict(False, rest.lstrip(_SEPARATORS))

    found = find_json(text)
    stated = [(item, verdict) for item in found if (verdict := _stated_in(item))]
    verdicts = [verdict for _, verdict in stated]
    if word:
        # In lower case it needs a pause after it: "Approved vendors are missing" is no verdict.
        if _HEDGE.match(rest) or not (word[1].isupper() or _PAUSE.match(rest)):
            raise UnusableReply("the approval comes with a question or a condition")
        verdicts.append(Verdict(True, rest.lstrip(_SEPARATORS)))
    if not verdicts:
        raise UnusableReply("the reply holds no verdict")
    if len(verdicts) > 1 and len({verdict.approved for verdict in verdicts}) > 1:
        raise UnusableReply("the reply both approves and rejects")
    if verdicts[0].approved:
        _check_approval(text, stated, result)
    return verdicts[0]


def _check_approval(text: str, stated: list[tuple[Found, Verdict]], result: str) -> None:
    prose = text
    for item, verdict in stated:
        prose = prose.replace(item.source, "\n")
        if _DENIAL.match(verdict.feedback):
            raise UnusableReply("the feedback rejects what the verdict approves")
    if _DENIAL.search(prose):
        raise UnusableReply("the reply both approves and rejects")
    if prose.strip(" \t\r\n`json"):
        for item, _ in stated:
            if not item.ends_line or _squeezed(item.source) in _squeezed(result):
                raise UnusableReply("the approval may be a quotation, not your verdict")


def _stated_in(item: Found) -> Verdict | None:
    if item.broken and "approved" in item.source.lower():
        raise UnusableReply(item.broken)
    if not isinstance(item.value, dict) or "approved" not in item.value:
        return None
    approved = item.value["approved"]
    if isinstance(approved, str):
        approved = _TRUTH.get(approved.strip().lower())
    if not isinstance(approved, bool):
        raise UnusableReply('"approved" must be true or false')
    return Verdict(approved, _as_text(item.value.get("feedback")))


def _as_text(feedback: Any) -> str:
    if isinstance(feedback, list):
        return "\n".join(map(_as_text, feedback))
    return "" if feedback is None else clean(str(feedback)).strip()


def _squeezed(text: str) -> str:
    return "".join(text.split())
