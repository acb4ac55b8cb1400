"""Holding a verdict to the evidence that it quotes. One that is not borne out is unclear."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from teamrunner.core.replies import UnusableReply, find_json, without_reasoning
from teamrunner.core.stages import Orders
from teamrunner.core.tasks import Verdict
from teamrunner.core.text import clean, cut, quote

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
