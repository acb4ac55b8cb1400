"""Reading a reviewer's verdict by its form, and checking the evidence that it quotes.

A verdict is JSON with "approved", alone or as the last paragraph; the word APPROVED alone; or a
reply that opens with REJECTED or NOT APPROVED. Anything else is unclear, in any language: words
after an approval may be a condition, and what prose means is not guessed.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from teamrunner.core.replies import Found, UnusableReply, check_size, find_json, without_reasoning
from teamrunner.core.stages import Orders
from teamrunner.core.tasks import Verdict
from teamrunner.core.text import clean, cut, quote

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

_MAX_FINDINGS = 50
_MAX_PIECES = 20
_MAX_SHOWN_CHARS = 500
# A model seldom copies all the words of a requirement.
_MOST = 2 / 3
# What a model writes for a part that is missing, and so cannot be quoted.
_NOTHING = re.compile(r"(?i)n/?a|none|nothing|missing|[(\[].*[)\]]")
# What a model changes as it copies: spacing, quotation marks, Markdown, and a diff's margin.
_DRESSING = re.compile(r"""^[-+]|\\[nt]|\*\*|[\s"'`\\\u2018\u2019\u201c\u201d]""", re.MULTILINE)
_GAP = re.compile(r"\n|\[?(?:\.{3}|…)\]?")
# In scripts that have no spaces, each character stands for a word.
_WORD = re.compile(r"[\u0e00-\u0eff\u2e80-\u9fff]|[^\W\u0e00-\u0eff\u2e80-\u9fff]+")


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


# Evidence. A verdict that its own quotes do not support is unclear.


@dataclass(frozen=True, slots=True)
class _Finding:
    requirement: str
    quote: str
    met: bool


def with_evidence(verdict: Verdict, reply: str, orders: Orders, texts: Iterable[str]) -> Verdict:
    """Return the verdict, a rejection with its evidence added, or raise `UnusableReply`.

    `texts` are all that may be quoted. A verdict in a form that has no "evidence" stands as it is.
    """
    if (findings := _findings(reply)) is None:
        return verdict
    whole, unmet = "\n".join(map(_bare, texts)), [each for each in findings if not each.met]
    own = [each for each in unmet if not _is_another_tasks(each.requirement, orders)]
    asked = f"{orders.own}\n{orders.goal}"
    if verdict.approved:
        if own:
            raise UnusableReply(f"it approves, but says {quote(own[0].requirement)} is not met")
        _check_quotes([each.quote for each in findings if each.met], whole, _bare(asked))
        return verdict
    if not unmet:
        raise UnusableReply("it rejects, but names no requirement that is not met")
    if not (faults := [each for each in own if _share(each.requirement, asked) >= _MOST]):
        wanted = quote(unmet[0].requirement)
        raise UnusableReply(f"this task does not ask for {wanted}; judge it by its own words alone")
    shown = [each for each in faults if _is_in(each.quote, whole) or _NOTHING.fullmatch(each.quote)]
    if not shown:
        raise _not_found(faults[0].quote)
    return Verdict(False, "\n".join(filter(None, [verdict.feedback, *map(_described, shown)])))


def _check_quotes(quotes: Iterable[str], whole: str, asked: str) -> None:
    """An approval must quote some of the work. To repeat the task shows nothing, but is no lie."""
    found = False
    for text in filter(_pieces, quotes):
        if _is_in(text, whole):
            found = True
        elif not _is_in(text, asked):
            raise _not_found(text)
    if not found:
        raise UnusableReply('it approves, but "result_says" copies nothing from the result')


def _findings(reply: str) -> list[_Finding] | None:
    if '"evidence"' not in reply:
        return None
    objects = (found.value for found in find_json(without_reasoning(reply)))
    verdicts = [each for each in objects if isinstance(each, dict) and "approved" in each]
    if not (verdicts and isinstance(items := verdicts[-1].get("evidence"), list)):
        return None
    findings = []
    for item in items[:_MAX_FINDINGS]:
        if not (isinstance(item, dict) and isinstance(item.get("met"), bool)):
            raise UnusableReply('"evidence" needs "requirement", "result_says" and "met"')
        texts = (clean(str(item.get(key) or "")) for key in ("requirement", "result_says"))
        findings.append(_Finding(next(texts), next(texts), item["met"]))
    return findings


def _bare(text: str) -> str:
    return _DRESSING.sub("", text).casefold()


def _pieces(text: str) -> list[str]:
    pieces = (_bare(piece).strip(".,;:") for piece in _GAP.split(text))
    return list(filter(None, pieces))[:_MAX_PIECES]


def _is_in(text: str, whole: str) -> bool:
    return all(piece in whole for piece in _pieces(text))


def _not_found(text: str) -> UnusableReply:
    return UnusableReply(
        f"the quote {quote(text)} is not in the result, its diff or a tool's output; "
        "copy a few words exactly"
    )


def _share(requirement: str, text: str) -> float:
    """Return the share of a requirement's words that a text has."""
    words = set(_WORD.findall(requirement.casefold()))
    return len(words.intersection(_WORD.findall(text.casefold()))) / max(len(words), 1)


def _is_another_tasks(requirement: str, orders: Orders) -> bool:
    least = max(_share(requirement, orders.own), _MOST)
    return any(_share(requirement, other) > least for other in orders.others)


def _described(fault: _Finding) -> str:
    where = f"\n  See: {cut(fault.quote, _MAX_SHOWN_CHARS)}" if fault.quote.strip() else ""
    return f"Not met: {cut(fault.requirement, _MAX_SHOWN_CHARS)}{where}"
