"""The final answer of a reply, in a form in which equal answers compare equal.

In doubt there is none: two replies that are wrongly taken to agree do more harm than two that are
wrongly taken to differ. So 3/2 equals 1.5, "Yes, it is." equals "true" and "(b)" equals "B) Paris",
but 1/3 is not 0.33 and 5 km is not 5000 m. In JSON, the order of keys does not matter.
"""

import json
import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

from teamrunner.core.limits import MAX_JSON_CHARS, too_deep
from teamrunner.core.replies import UnusableReply, without_reasoning

MAX_PHRASE_WORDS = 8
_MAX_PHRASE_CHARS = 100
# Only this much of each end of a reply is read, which bounds the time for every pattern.
_END_CHARS = 2_000
# A longer reply that opens with "Yes," is about more than that.
_MAX_YES_OR_NO_CHARS = 600

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "dozen": 12}
_TRUTH = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
# Each line is one unit. Any other word after a number only names what is counted.
_SPELLINGS = """
    $ usd dollar | € eur euro | £ gbp | ¥ jpy yen | ₹ inr rupee | ¢ cent | % percent
    mm millimeter millimetre | cm centimeter centimetre | m meter metre | km kilometer kilometre
    inch inche | ft foot feet | yd yard | mi mile | mph | kph km/h | m/s
    mg milligram | g gram | kg kilogram kilo | oz ounce | lb pound | ton tonne
    ml milliliter millilitre | l liter litre | gal gallon | kb kilobyte | mb megabyte | gb gigabyte
    ms millisecond | s sec second | min minute | h hr hour | day | week | month | yr year
    °c celsius | °f fahrenheit | am a.m | pm p.m | bc bce | ad ce
    north | south | east | west
"""
_UNITS = {
    word: names.split()[0] for names in re.split(r"[|\n]", _SPELLINGS) for word in names.split()
}
# Not a part of a word, a date, a time, a version or a code with leading zeros.
_NUMBER = re.compile(
    rf"""(?<![\w.,/^-])(?<!\d:) (?P<sign>[-+]?) (?:(?P<currency>[$€£¥₹])\ ?)? (?P<inner>-?)
    (?: (?:(?P<whole>\d{{1,30}})\ )? (?P<top>\d{{1,30}})/(?P<bottom>[1-9]\d{{0,29}})
      | (?P<decimal> (?: (?:[1-9]\d{{0,2}}(?:,\d{{3}}){{1,20}} | [1-9]\d{{0,59}} | 0)
          (?:\.\d{{1,60}})? | \.\d{{1,60}} ) (?:e[-+]?\d{{1,3}})? ) )
    (?![.,:/^-]?\d) (?:\ (?P<scale>{"|".join(_SCALES)})\b)?
    (?: \ ?(?P<unit>[%$€£¢]|°?[a-z]+(?:[./][a-z]+)?) | (?!\w) )""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_FENCE = re.compile(r"```(\w*+)[ \t]*+\n((?:(?!```).)*+)```\Z", re.DOTALL)
_BOXED = re.compile(
    r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}|<answer>([^<]*)</answer>"
)
_LATEX = {
    r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}": r"\1",
    r"(?<=\d)(?=\\[dt]?frac)": " ",
    r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}": r"\1/\2",
    r"\{,\}": ",",
    r"\^\{?\\circ\}?": "°",
    r"\\[()\[\]!]|\$\$": "",
    r"\\[,; ]": " ",
    r"(?<!\\)\$([^$\s]*[^$\s\\])\$": r"\1",
    r"\\([$%])": r"\1",
}
_LABEL = re.compile(
    r"(?:\banswer(?: is\b:?| ?[:=])|^\W*(?:final )?(?:answer$|result ?:))\s*+(.*)",
    re.IGNORECASE | re.MULTILINE,
)
_UNFENCED_CODE = re.compile(r"[{;]$[^}]*+}[;)]*+$|^\s*+return\b.*+\s*+\Z", re.MULTILINE)
_NAMED_VALUE = re.compile(r"[^\W\d][\w ]{0,40}[:=] ?(.+)")
_SUM = re.compile(r"\b(?:total|sum|altogether)\b", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<=[^\sA-Z][.!?])\s+(?=[A-Z])")
_CONCLUDES = re.compile(r"(?:so|therefore|thus|hence|in total|altogether)\b", re.IGNORECASE)
_WORKING = re.compile(r"\d ?[-+*/x\u00d7÷] ?\$?\d[^=\n]{0,80}=")
_STATED = re.compile(r"(?:\b(?:is|are|was|were|equals)|=) (?!.*(?:\b(?:is|are|was|were)|=) )(.+)")
_TWO_RESULTS = re.compile(r"(?:\b(?:is|are|was|were)|=) \S+(?: \w+)?(?:,| and) .*\d")
_YES_OR_NO = re.compile(r"(yes|no|true|false)(?:[.,!:;\n]| [-\u2013\u2014])", re.IGNORECASE)
_CHOICE = re.compile(r"(?i:option |choice )?\(?([A-H]|[a-h](?=\)|$))(?:\)|\.(?= )|$) ?(.*)")
_LIST_ITEM = re.compile(r"(?:[-*+•]|\(?\w{1,2}[.)]) ")
# With one of these, a number is not simply what the sentence says.
_QUALIFIED = re.compile(
    r"n't\b|[<>≤≥≠√π²³^?]|\b(?:not|no|never|or|than|least|most|if|unless|between|maybe"
    r"|(?:over|under) \W?\d+"
    r"|minus|negative|squared|cubed|pi|sqrt|root|halves|thirds?|quarters?|half)\b",
    re.IGNORECASE,
)
_COURTESY = re.compile(r"(?:let me know|(?:i )?hope th|feel free|would you like)", re.IGNORECASE)
_REFUSAL = re.compile(
    r"\b(?:i|we)(?: am|'m| are)? (?:can ?not|can't|won't|will not|do not know|don't know|unable"
    r"|not (?:able|sure)|(?:do not|don't) have|must decline|refuse|apologi[sz]e|have no)\b"
    r"|\b(?:sorry|as an ai|(?:can ?not|can't) be (?:determined|answered)|unable to"
    r"|(?:not enough|insufficient) (?:information|data)|no (?:answer|idea))\b"
    r"|^\W*(?:unknown|unsure|not sure|unclear|n/a|null|todo|tbd)\W*$",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Answer:
    """A normalised answer. `detail` is what may be left unsaid: a unit, or a choice's words."""

    value: str
    detail: str = ""

    def agrees_with(self, other: "Answer") -> bool:
        """5 km agrees with 5, and not with 5 miles."""
        return self.value == other.value and len({self.detail, other.detail} - {""}) < 2

    def __str__(self) -> str:
        return f"{self.value} {self.detail}".rstrip()


def final_answer(reply: str) -> Answer | None:
    """Return what a reply comes to, or `None` for prose, code, an empty reply or a refusal."""
    try:
        text = without_reasoning(reply).replace("\r\n", "\n").strip()
    except UnusableReply:
        return None
    if fenced := _FENCE.match(text, max(text.rfind("```", 0, -3), 0)):
        is_data = fenced[1].lower() in ("", "json", "text")
        return (_json(fenced[2]) or _number(fenced[2].strip())) if is_data else None
    if data := _json(text):
        return data
    start, end = _plain(text[:_END_CHARS]), _plain(text[-_END_CHARS:])
    lines = [line for each in end.splitlines() if any(map(str.isalnum, line := each.strip()))]
    if len(lines) > 1 and _COURTESY.match(lines[-1]):
        lines.pop()
    if not lines or _REFUSAL.search(lines[-1]):
        return None
    if boxes := _BOXED.findall(end):
        answers = {_short("".join(box)) for box in boxes}
        return answers.pop() if len(answers) == 1 else None
    if _UNFENCED_CODE.search(end):
        return None
    if "```" not in end and (labelled := _LABEL.findall(_unmarked(end))):
        return _labelled(labelled[-1])
    opening = _unmarked(start).partition("\n")[0].strip()
    if _REFUSAL.search(opening) or "```" in text:
        return None
    if len(text) <= _MAX_YES_OR_NO_CHARS and (word := _YES_OR_NO.match(f"{opening}\n")):
        return Answer(_TRUTH[word[1].lower()])
    if len(lines) == 1 and len(text) <= _END_CHARS:
        return _number(opening) or _concluded(lines[0], end) or _short(opening)
    # An answer may also come first, with its reasons below.
    return _last_line(lines, end) or (_number(opening) if "\n\n" in start[:40] else None)


def states_an_answer(reply: str) -> bool:
    """Say whether a reply labels an answer after any code, which may then be only its working."""
    return bool(_LABEL.search(_unmarked(_plain(reply[-_END_CHARS:].rpartition("```")[2]))))


def is_refusal(reply: str) -> bool:
    """Say whether a short reply only declines, or says that it does not know."""
    return (
        len(reply) <= _MAX_YES_OR_NO_CHARS
        and "```" not in reply
        and bool(_REFUSAL.search(_plain(reply)))
    )


def _labelled(line: str) -> Answer | None:
    sentence = _SENTENCE_END.split(line)[0]
    claim = re.split(r",? (?:because|since)\b", sentence)[0]
    if word := _YES_OR_NO.match(claim):
        return Answer(_TRUTH[word[1].lower()])
    return _number(claim) or _concluded(claim, "", sure=True) or _short(claim)


def _last_line(lines: list[str], text: str) -> Answer | None:
    """Read the end of a longer reply, unless that is only the last of several like items."""
    before, last = map(_unmarked, lines[-2:] if len(lines) > 1 else ["", *lines])
    if _LIST_ITEM.match(last) and not _WORKING.search(last):
        return None
    if number := _line_value(last):
        return None if _line_value(before) and not _SUM.search(last) else number
    if re.fullmatch(r"\*\*[^*]+\*\*\.?", lines[-1]) and before.endswith(":"):
        return _short(last)
    return _concluded(lines[-1], text, alone=False)


def _line_value(line: str) -> Answer | None:
    named = _NAMED_VALUE.fullmatch(line)
    return _number(named[1] if named else line, counted=False)


def _concluded(line: str, text: str, *, sure: bool = False, alone: bool = True) -> Answer | None:
    """Read a line's last sentence, if something shows that it states a result."""
    *earlier, marked = _SENTENCE_END.split(line)
    sentence = _unmarked(marked).rstrip(".!")
    # "So" opens advice too, which has no figures before it.
    has_figures = any(map(str.isdigit, text[: text.rfind(marked)])) or text.startswith(marked)
    sure = sure or bool((_CONCLUDES.match(sentence) and has_figures) or _WORKING.search(text))
    if _QUALIFIED.search(sentence):
        return None
    bold = re.findall(r"\*\*([^*]+)\*\*", marked)
    if not (sure or (alone and (bold or not earlier))):
        return None
    if len(bold) == 1 and (number := _number(bold[0])):
        return number
    if _TWO_RESULTS.search(sentence):
        return None
    if stated := _STATED.search(sentence):
        if number := _number(stated[1]):
            return number
        # Only a name: "The Nile is the longest" must not agree with "The Amazon is the longest".
        is_name = all(word[0].isupper() for word in stated[1].split())
        if bold == [stated[1]] or (is_name and re.search(r"\b[Tt]he [a-z]|^It ", sentence)):
            return _short(stated[1])
    if number := _line_value(sentence):
        return number
    result = sentence.rpartition("=")[2]
    found = _NUMBER.search(result)
    if found and (sure or sentence.startswith("There ")):
        rest = result[: found.start()] + result[found.end() :]
        return None if any(map(str.isdigit, rest)) else _quantity(found)
    return None


def _short(text: str) -> Answer | None:
    """Read text that is all answer."""
    text = " ".join(_unmarked(text).split()).rstrip(".!").strip("\"'“”").rstrip(".")
    if answer := _json(text) or _line_value(text) or _number(text):
        return answer
    words = text.casefold().split()
    too_long = len(words) > MAX_PHRASE_WORDS or len(text) > _MAX_PHRASE_CHARS
    if choice := _CHOICE.fullmatch(text):
        return Answer(choice[1].lower(), choice[2].casefold())
    if too_long or not any(map(str.isalnum, text)) or text[-1] in ":?" or _REFUSAL.search(text):
        return None
    phrase = " ".join(words[1:] if words[0] in ("the", "a", "an") and words[1:] else words)
    if phrase in _SMALL:
        return Answer(str(_SMALL.index(phrase)))
    return Answer(_TRUTH.get(phrase, re.sub(r" ?, ?", ", ", phrase)))


def _number(text: str, *, counted: bool = True) -> Answer | None:
    """Read a number with its unit and, if `counted`, a few words for what it counts."""
    text = re.sub(r"^(?:about|approximately|exactly|[~≈]) ?", "", text.strip().rstrip(".!"))
    if not (found := _NUMBER.match(text)) or _QUALIFIED.search(text):
        return None
    rest = rf"(?: [^\W\d]+){{0,{3 if counted else 1}}}"
    return _quantity(found) if re.fullmatch(rest, text[found.end() :]) else None


def _quantity(found: re.Match[str]) -> Answer | None:
    word = (found["unit"] or "").lower()
    unit = _UNITS.get(word) or _UNITS.get(word.removesuffix("s"), "")
    # As in 2x, 5k or 3rd, the letters change what the number means. So may a name: 4 July.
    attached = word and found.string[found.start("unit") - 1] != " "
    if not unit and word and (attached or not found["unit"].islower()):
        return None
    if found["top"]:
        value = int(found["whole"] or 0) + Fraction(int(found["top"]), int(found["bottom"]))
    else:
        value = Fraction(found["decimal"].replace(",", ""))
    value *= _SCALES.get((found["scale"] or "").lower(), 1)
    value *= -1 if "-" in (found["sign"], found["inner"]) else 1
    is_decimal = value.denominator > 1 and Fraction(repr(float(value))) == value
    return Answer(repr(float(value)) if is_decimal else str(value), found["currency"] or unit)


def _json(text: str) -> Answer | None:
    if not text.lstrip().startswith(("{", "[")) or len(text) > MAX_JSON_CHARS:
        return None
    try:
        data = json.loads(text, parse_float=lambda n: int(x) if (x := float(n)) % 1 == 0 else x)
    except (ValueError, RecursionError):
        return None
    return None if too_deep(data) else Answer(json.dumps(data, sort_keys=True))


def _plain(text: str) -> str:
    """Spell in plain characters what LaTeX or typography has dressed up."""
    text = re.sub(r"[¼-¾⅐-⅞]", lambda found: f" {unicodedata.normalize('NFKC', found[0])}", text)
    text = unicodedata.normalize("NFC", text).translate(
        {0x2212: "-", 0x2044: "/", 0x2019: "'", 0xA0: " ", 0x202F: " "}
    )
    for pattern, replacement in _LATEX.items():
        text = re.sub(pattern, replacement, text)
    return text


def _unmarked(text: str) -> str:
    """Drop Markdown's emphasis and headings. Two stars between digits are a power."""
    return re.sub(r"(?m)(?<!\d)\*\*|\*\*(?!\d)|`|^#+ ", "", text).strip()
