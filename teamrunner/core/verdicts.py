"""Reading a reviewer's reply. Nothing unclear or contradictory is approval."""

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
    (?P<word>approved|rejected|not\ approved) (?![^\W_]) [*_`\]]*+
    (?: \ (?:as[\ -](?:is|written|submitted) | without\ changes
        | with\ (?:minor\ )?(?:suggestions|comments|notes|nits)) \b [*_`]*+ )?""",
    re.IGNORECASE | re.VERBOSE,
)
# What shows that the word stands alone: "Approved vendors are missing" is no verdict.
_PAUSE = re.compile(
    r"""[ \t]*+ (?: [.:!,;({\r\n\u2013\u2014✅✔✓👍🎉] | -+\s | \Z
        | (?:because|The|This|It|All|Looks|Good|Great|Nice|Well)\b )""",
    re.VERBOSE,
)
_SEPARATORS = " \t\r\n.:!,;-\u2013\u2014"
# A no or a false that is an answer, unlike those of "no issues" and "false positives".
_NO = r"""(?: false\b (?!\ positive|\ negative)
    | (?:no|none|0)\b (?!\ (?:of|further|other|major|notes?|comments?|feedback|fail\w*
        |(?:\w+\ )?(?:issue|problem|error|bug|change|concern|correction|mistake|fixe?|edit
            |revision|defect|objection|blocker)s?)\b) )"""
# What turns the approval before it into a question, a condition or a denial.
_HEDGE = re.compile(
    rf"""[\s*_`.:!,;=("'\u2013\u2014-]*+(?:
        [?/❌✗✘👎☐] | {_NO}
        | after\b (?!\ (?:\w+\ ){{0,2}}(?:review|check|read|verif|examin|inspect))
        | (?:n|nope|null|not(?!\ much\ to)|never|denied|maybe
            |partly|partially|in\ part|(?:tentative|provisional|conditional)(?:ly)?
            |if|unless|once|when|until|should|only(?!\ minor)|provided|providing|assuming|pending
            |subject\ to|contingent|(?:as|so)\ long|on\ (?:the\ |one\ )?condition
            |with\ (?!no\ )(?:\w+\ )?(?:condition|change|reservation|caveat|exception)s?
            |but|however|(?:al)?though|yet|except|wait|actually|or|is|was|would|cannot|can't)\b
        | rejected\b (?!\ \w)
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_DENYING_SENTENCE = re.compile(
    r"""[.!?\n] (?:(?<=\n)|\ ) [ \t*_\#`❌]*+ (?: (?-i:REJECT(?:ED)?)\b
        | (?:final\ )?(?:status|answer) [*_]*+ : [ *_]*+ reject | on\ second\ thought
        | (?:no,\ )? (?:the|this)\ (?:result|answer|work)
            \ (?:is\ (?:wrong|incorrect|not\ correct) | does\ not\ do\ what)
        | (?:incorrect|not\ correct|changes\ requested) [*_]*+ (?:[.:,]|$)
        | rejected [*_`]*+ [ \t]*+
            (?:[.:!,;(\r\u2013\u2014-]|$|(?:because|for|due|as|since)\b) )""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_DENYING_PHRASE = re.compile(
    rf"""(?:(?<!that\ are\ )\bnot|\bcannot|n['\u2019]t|\bnever|\bunable\ to)
        \ (?:be\ |yet\ ){{0,2}} approved?\b
    | \bI\ (?:must\ |have\ to\ |am\ )? (?:reject|disapprov)
    | \b(?:approved|verdict|decision) ["'*]*+ \s*+ [:=] [\s"'*]*+ (?:{_NO}|reject)
    | "rejected" \s*+ : \s*+ true""",
    re.IGNORECASE | re.VERBOSE,
)
# Each such phrase has one of these, and looking for them first is many times quicker.
_VERDICT_WORDS = re.compile("approv|reject|verdict|decision")
# Outside the JSON these are a second verdict, or reasoning that the result's own text closed.
_STRAY = re.compile(r"\bREJECTED\b|</(?i:think|thinking|reasoning)>")
_SUPPOSING = re.compile(r"\b(?:if|would|example|otherwise)\b", re.IGNORECASE)
_FENCE_CHARS = " \t\r\n`json"
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}


def read_verdict(reply: str, result: str) -> Verdict:
    """Return the verdict on `result`, or raise `UnusableReply` if there is no clear one."""
    check_size(reply)
    if (plain := _AS_ASKED.fullmatch(reply)) and not _denies(plain[1]):
        return Verdict(plain[2] == "true", clean(plain[1]).strip())
    # A closing tag that the result holds may be a quotation of it.
    text = without_reasoning(reply, unopened="</think>" not in result)
    opening = _OPENING_WORD.match(text)
    rest = text[opening.end() :] if opening else text
    if opening and opening["word"].lower() != "approved":
        if opening["word"].isupper() or _PAUSE.match(rest):
            return Verdict(False, rest.lstrip(_SEPARATORS))
        opening = None

    # Code that an approval quotes need not be whole JSON.
    found = find_json(text) if "approved" in rest.lower() else []
    stated = [(item, verdict) for item in found if (verdict := _stated_in(item))]
    verdicts = [verdict for _, verdict in stated]
    if opening:
        if opening["cross"] or _HEDGE.match(rest) or not _PAUSE.match(rest):
            raise UnusableReply("the approval comes with a question or a condition")
        verdicts.append(Verdict(True, rest.lstrip(_SEPARATORS)))
    if not verdicts:
        raise UnusableReply("the reply holds no verdict")
    if len({verdict.approved for verdict in verdicts}) > 1:
        raise UnusableReply("the reply both approves and rejects")
    prose = text
    for item, _ in stated:
        prose = prose.replace(item.source, "\n")
    prose = prose if prose.strip(_FENCE_CHARS) else ""
    if not verdicts[0].approved:
        return Verdict(False, verdicts[0].feedback or prose.strip())
    if prose and (_denies(prose) or _STRAY.search(prose)):
        raise UnusableReply("the reply both approves and rejects")
    if prose and stated:
        _check_not_quoted(text, [item for item, _ in stated], _squeezed(result))
    return verdicts[0]


def _denies(text: str) -> bool:
    phrase = _VERDICT_WORDS.search(text.lower()) and _DENYING_PHRASE.search(text)
    return bool(phrase or _DENYING_SENTENCE.search(f"\n{text}"))


def _check_not_quoted(text: str, approvals: list[Found], result: str) -> None:
    for item in approvals:
        before, _, after = text.partition(item.source)
        lead_in = before.rstrip(_FENCE_CHARS)[-200:].rpartition("\n")[2].rpartition(". ")[2]
        supposed = _SUPPOSING.search(lead_in) or _HEDGE.match(after)
        if supposed or not item.ends_line or _squeezed(item.source) in result:
            raise UnusableReply("the approval may be a quotation, not your verdict")


def _stated_in(item: Found) -> Verdict | None:
    if item.broken and "approved" in item.source.lower():
        raise UnusableReply(item.broken)
    if not isinstance(item.value, dict):
        return None
    fields = {key.lower(): value for key, value in item.value.items()}
    if "approved" not in fields:
        return None
    approved = fields.pop("approved")
    if isinstance(approved, str):
        approved = _TRUTH.get(approved.strip().lower())
    if not isinstance(approved, bool):
        raise UnusableReply('"approved" must be true or false')
    # A model that is held to no schema gives its reasons under any key.
    said = _as_text(list(fields.values())).strip()
    other_keys = len(item.value) > 1 + ("feedback" in fields)
    if approved and (_denies(said) or (other_keys and _denies(item.source))):
        raise UnusableReply("the feedback rejects what the verdict approves")
    return Verdict(approved, _as_text(fields.get("feedback")) or said)


def _as_text(feedback: Any) -> str:
    if isinstance(feedback, list):
        return "\n".join(map(_as_text, feedback))
    return "" if feedback is None else clean(str(feedback)).strip()


def _squeezed(text: str) -> str:
    return "".join(text.split())
