"""What the engine itself saw of an attempt, put into words for a reviewer, a worker or a commit."""

import re
from collections.abc import Iterable, Sequence
from textwrap import fill, shorten

from teamrunner.core.tasks import Attempt, CheckResult, TeamTask
from teamrunner.core.text import fence
from teamrunner.core.window import Part, Quote

_INLINE_ARGUMENT_CHARS = 300
_COMMIT_CHARS = 2_000
_SUBJECT_CHARS = 72
_OUTCOMES = {True: "ok", False: "failed", None: "interrupted"}

# A result may be hollow if it is under the first, and what it combines is over the second.
_SHORT_CHARS, _SUBSTANTIAL_CHARS = 300, 100
# About three words of English, or five Chinese characters.
_PHRASE_BYTES = 16
_NOT_WORDS = re.compile(r"\W+")
_NUMBER = re.compile(r"\w*\d\w+|\w+\d\w*")
_FIGURE = re.compile(r"\d[\d ]*\w*")
_WITHIN_A_SENTENCE = re.compile(r"(?<=[\w,] )\w\w+")


def for_review(task: TeamTask, *, has_tools: bool) -> list[Part]:
    """Return the parts of a prompt that show what was really done, if anything is known."""
    *earlier, attempt = task.history
    parts: list[Part] = []
    if attempt.diff is not None:
        parts.append(Quote("diff", attempt.diff or "No file was changed.", "diff"))
    # An attempt starts from the files that the last one left.
    if calls := [quote for each in earlier for quote in _tool_calls(each, "earlier-tool-call")]:
        parts.append(calls)
    if has_tools or attempt.tool_calls:
        parts.append(
            _tool_calls(attempt, "tool-call") or fence("tool-calls", "No tool was called.")
        )
    if attempt.checks:
        numbered = enumerate(attempt.checks, 1)
        parts.append(
            [Quote(f"check-{n}", check.output, "check", log=True) for n, check in numbered]
        )
    return (
        ["This was recorded, and counts for more than the worker's word:", *parts] if parts else []
    )


def feedback_of(checks: Iterable[CheckResult]) -> str:
    return "\n\n".join(check.output for check in checks if not check.passed)


def is_hollow(result: str, combined: Sequence[str], asked: str) -> bool:
    """Say whether a result is far shorter than those that it stands for, and has nothing of theirs.

    It goes by form, in any language: a phrase, a number or a name from them is enough. So is a
    bare figure, which may be their sum, or a word of what was `asked`, which may be a choice.
    """
    if len(result) > _SHORT_CHARS or sum(map(len, combined)) < max(
        _SUBSTANTIAL_CHARS, 2 * len(result)
    ):
        return False
    words = _NOT_WORDS.sub(" ", result).strip().casefold()
    if _FIGURE.fullmatch(words) or words in _NOT_WORDS.sub(" ", asked).casefold().split():
        return False
    names = [word for word in _WITHIN_A_SENTENCE.findall(result) if word[0].isupper()]
    marks = [f" {word.casefold()} ".encode() for word in (words, *names, *_NUMBER.findall(result))]
    own = words.encode()
    marks += [own[at : at + _PHRASE_BYTES] for at in range(len(own) - _PHRASE_BYTES + 1)]
    theirs = _NOT_WORDS.sub(" ", f" {' '.join(combined)} ").casefold().encode()
    return not any(mark in theirs for mark in marks)


def commit_message(task: TeamTask, run_id: str) -> str:
    """Say what the commit was meant to do, in git's usual shape."""
    text = "".join(
        c if c.isprintable() or c == "\n" else " " for c in task.description[:_COMMIT_CHARS]
    )
    first = text.strip().partition("\n")[0]
    subject = shorten(first, _SUBJECT_CHARS, placeholder="...")
    subject = subject if subject.strip(".") else first[:_SUBJECT_CHARS] or task.id
    body = "\n".join(fill(line, _SUBJECT_CHARS) for line in text.strip().splitlines())
    parts = [subject, body if body != subject else "", f"Task: {task.id}\nRun: {run_id}"]
    return "\n\n".join(filter(None, parts))


def _tool_calls(attempt: Attempt, tag: str) -> list[Quote]:
    """The first line in each tag is the engine's own, so no tool's output can pass for it."""
    quotes = []
    for number, use in enumerate(attempt.tool_calls, 1):
        call, text = f"{use.tool} {use.arguments}", use.output or ""
        if len(call) > _INLINE_ARGUMENT_CHARS:
            call, text = f"{call[:_INLINE_ARGUMENT_CHARS]}...", f"Called: {call}\nReturned: {text}"
        heading = f"{' '.join(call.split())} -> {_OUTCOMES[use.succeeded]}" + "\n" * bool(text)
        quotes.append(Quote(f"tool-call-{attempt.number}.{number}", text, tag, heading, log=True))
    return quotes
