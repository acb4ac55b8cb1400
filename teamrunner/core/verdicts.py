"""Reading a reviewer's reply by its form. What its prose means, in any language, is not guessed."""

import re
from typing import Any

from teamrunner.core.replies import Found, UnusableReply, check_size, find_json, without_reasoning
from teamrunner.core.tasks import Verdict
from teamrunner.core.text import clean

# Nearly every reply is just what the schema asks for, and needs none of the search below.
_AS_ASKED = re.compile(
    r'\{\s*+"feedback":\s*+"([^"\\]*+)",\s*+"approved":\s*+(true|false)\s*+\}\s*+'
)
_OPENING_WORD = re.compile(
    r"""[\s*_\#`\[✅\ufeff]*+ (?P<cross>❌[\s*_]*+)?
    (?: (?:final\ )?(?:verdict|decision|status|review) [*_]*+ [:\n] [\s*_`\[✅]*+ )?
    (?P<word>approved|rejected|not\ approved) (?![^\W_]) [*_`\]]*+""",
    re.IGNORECASE | re.VERBOSE,
)
_DECORATION = " \t\r\n*_`.!✅✔✓👍🎉\ufe0f"
_SEPARATORS = " \t\r\n.:!,;-\u2013\u2014"
# Outside the JSON these are a second verdict, or reasoning that the result's own text closed.
_STRAY = re.compile(r"\bREJECTED\b|\bNOT APPROVED\b|</(?i:think|thinking|reasoning)>")
# A blank line, a fence, or a heading of a word or two.
_SET_APART = re.compile(r"(?:\n[ \t\r]*\n|```(?i:json)?|(?:\A|\n)\w+(?: \w+)?:)\s*\Z")
_FENCE_CHARS = " \t\r\n`json"
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
# Under any other key, "rejected" may well be what the work did to a loan or an input.
_VERDICT_KEYS = ("verdict", "decision", "status", "review", "result")
_CONTRADICTION = "the reply both approves and rejects"
_ONLY_JSON = 'reply with only {"feedback": "...", "approved": true or false}'


def read_verdict(reply: str, result: str) -> Verdict:
    """Return the verdict on `result`, or raise `UnusableReply` if there is no clear one."""
    check_size(reply)
    if plain := _AS_ASKED.fullmatch(reply):
        return Verdict(plain[2] == "true", clean(plain[1]).strip())
    # A closing tag that the result holds may be a quotation of it.
    text = without_reasoning(reply, unopened="</think>" not in result)
    opening = _OPENING_WORD.match(text)
    rest = text[opening.end() :] if opening else text
    approves = opening and opening["word"].lower() == "approved"
    if opening and approves and not opening["cross"] and not rest.strip(_DECORATION):
        return Verdict(True)
    # "Rejected rows are logged" is a sentence, and no verdict.
    if opening and not approves and (opening["word"].isupper() or not re.match(r" +\w", rest)):
        return Verdict(False, rest.lstrip(_SEPARATORS))

    found = find_json(text) if "approved" in rest.lower() else []
    stated = [(item, verdict) for item in found if (verdict := _stated_in(item))]
    if not stated:
        why = 'words after "APPROVED" may be a condition' if approves else "it holds no verdict"
        raise UnusableReply(f"the reply is unclear, as {why}; {_ONLY_JSON}")
    item, verdict = stated[-1]
    if any(other.approved != verdict.approved for _, other in stated):
        raise UnusableReply(_CONTRADICTION)
    before, _, after = text.rpartition(item.source)
    if verdict.approved:
        _check_stands_alone(before, item.source, after, result)
        return verdict
    if approves:
        raise UnusableReply(_CONTRADICTION)
    prose = "\n".join(part for part in (before, after) if part.strip(_FENCE_CHARS))
    return Verdict(False, verdict.feedback or prose.strip())


def _check_stands_alone(before: str, approval: str, after: str, result: str) -> None:
    """Prose may lead up to an approval. Any that follows it may take it back."""
    if after.strip(" \t\r\n`."):
        raise UnusableReply(f"the words after the approval may be a condition; {_ONLY_JSON}")
    if not before.strip(_FENCE_CHARS):
        return
    if _STRAY.search(before):
        raise UnusableReply(_CONTRADICTION)
    if not _SET_APART.search(before[-200:]) or _squeezed(approval) in _squeezed(result):
        raise UnusableReply(f"the approval may be a quotation, not your verdict; {_ONLY_JSON}")


def _stated_in(item: Found) -> Verdict | None:
    if item.broken and "approved" in item.source.lower():
        raise UnusableReply(item.broken)
    if not isinstance(item.value, dict):
        return None
    fields = {key.lower(): value for key, value in item.value.items()}
    if "approved" not in fields:
        return None
    if (approved := _truth(fields.pop("approved"))) is None:
        raise UnusableReply('"approved" must be true or false')
    if approved and _rejects(item.value):
        raise UnusableReply(_CONTRADICTION)
    # A model that is held to no schema gives its reasons under any key.
    return Verdict(approved, _as_text(fields.get("feedback")) or _as_text([*fields.values()]))


def _rejects(value: Any, key: str = "") -> bool:
    """Whether any field, at any depth, is itself a rejection."""
    if isinstance(value, dict):
        return any(_rejects(item, name.lower()) for name, item in value.items())
    if isinstance(value, list):
        return any(map(_rejects, value))
    if key in ("approved", "rejected"):
        return _truth(value) is (key == "rejected")
    return key in _VERDICT_KEYS and str(value).lower() in ("reject", "rejected", "not approved")


def _truth(value: Any) -> bool | None:
    if isinstance(value, str):
        return _TRUTH.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def _as_text(feedback: Any) -> str:
    if isinstance(feedback, list):
        return "\n".join(map(_as_text, feedback)).strip()
    return "" if feedback is None else clean(str(feedback)).strip()


def _squeezed(text: str) -> str:
    return "".join(text.split())
