"""Candidates: when to draw another, which are alike, and which of them goes on."""

import json
import re
from collections.abc import Sequence

from teamrunner.core import events as ev
from teamrunner.core.answers import MAX_PHRASE_WORDS, Answer, final_answer, is_refusal
from teamrunner.core.assurance import is_checked
from teamrunner.core.roster import Quorum
from teamrunner.core.state import RunState
from teamrunner.core.tasks import Attempt, Candidate, Likeness, TeamTask
from teamrunner.core.text import cut

# How often in an attempt a worker is asked for blind tests, if its replies are of no use.
TEST_TRIES = 2
REFUSAL = Likeness("void", why="the reply is a refusal")
_PROSE = Likeness("prose", why="prose cannot be compared")
_ACKNOWLEDGEMENT = re.compile(
    r"\b(done|ok|okay|completed?|finished|success\w*|wrote|written|made"
    r"|(fix|add|updat|chang|creat|remov|implement|resolv)ed)\b"
)
_MAX_SHOWN_CHARS = 300


def likeness_of_reply(reply: str) -> Likeness:
    """Compare a reply that is no code by its final answer."""
    answer = final_answer(reply)
    if answer is None:
        return REFUSAL if is_refusal(reply) else _PROSE
    if not answer.value.startswith(("{", "[")) and _ACKNOWLEDGEMENT.search(answer.value):
        return Likeness("prose", why="a reply that only says that it is done cannot be compared")
    return Likeness("answer", value=answer.value, detail=answer.detail)


def for_candidate(event: ev.Event, state: RunState) -> ev.Event:
    """Turn a candidate's failure into its dropping out, unless that is the attempt's end."""
    if not isinstance(event, ev.TaskFailed | ev.TaskRejected):
        return event
    task = state.board.tasks[event.task_id]
    attempt, quorum = task.history[-1], _quorum(state)
    others = [each for each in attempt.candidates if each.number != attempt.candidate]
    if isinstance(event, ev.TaskFailed):
        hopeless = quorum.candidates - attempt.candidate < quorum.size
        ends = event.blocked or (hopeless and not any(each.result for each in others))
        reason = event.error
    else:
        ends = bool(attempt.agreed) or not _fallbacks(others, task, state)
        reason = event.feedback
    if ends:
        return event
    reason = reason or "No reason was given."
    return ev.CandidateDropped(
        attempt.candidate, reason, task_id=event.task_id, member_id=event.member_id
    )


def compare(state: RunState, task: TeamTask) -> ev.Event:
    """Decide what is next for a task, now that one of its candidates is checked or has dropped."""
    attempt, quorum = task.history[-1], _quorum(state)
    drawn, last = len(attempt.candidates), attempt.candidates[-1]

    def then(outcome: ev.Next, number: int, summary: str = "") -> ev.Event:
        return ev.CandidatesCompared(
            outcome, number, summary, task_id=task.id, attempt_id=attempt.id
        )

    if _kind(last) == "untested":
        return then("test", drawn)
    # No earlier one had a witness, so any that has one now is the last, or is like it.
    if summary := _witnesses(last, attempt.candidates, quorum):
        return then("agreed", drawn, summary)
    if _can_be_decided(attempt, quorum):
        return then("draw", drawn + 1)
    summary = _why_no_quorum(attempt.candidates, quorum)
    if fallbacks := _fallbacks(attempt.candidates, task, state):
        return then("chosen", fallbacks[0].number, summary)
    failures = [each.error for each in attempt.candidates if each.error]
    feedback = "\n\n".join([summary, *failures[-1:]])
    return ev.TaskRejected(feedback, task_id=task.id, attempt_id=attempt.id)


def _quorum(state: RunState) -> Quorum:
    assert state.started.verification.quorum
    return state.started.verification.quorum


def _kind(candidate: Candidate) -> str | None:
    return candidate.likeness.kind if candidate.likeness and candidate.error is None else None


def _comparable(candidates: Sequence[Candidate]) -> list[Likeness]:
    return [c.likeness for c in candidates if c.likeness and _kind(c) in ("answer", "code")]


def _alike(one: Likeness, other: Likeness) -> bool:
    same_answer = Answer(one.value, one.detail).agrees_with(Answer(other.value, other.detail))
    return one.kind == other.kind and same_answer and one.outcomes == other.outcomes


def _count_alike(likeness: Likeness, candidates: Sequence[Candidate]) -> int:
    """Count the largest group that has it. 5 is like 5 km and like 5 miles, but they differ."""
    alike = [each for each in _comparable(candidates) if _alike(likeness, each)]
    details = [each.detail for each in alike]
    return details.count("") + max(map(details.count, set(details) - {""}), default=0)


def _is_doubted(likeness: Likeness) -> bool:
    """Some blind tests are wrong. But code that misses many may have a mistake that most share."""
    return likeness.missed * 3 > likeness.tests


def _witnesses(candidate: Candidate, candidates: Sequence[Candidate], quorum: Quorum) -> str:
    """Say what agrees with a candidate, if that is enough."""
    for likeness in _comparable([candidate]):
        met = f"{likeness.tests - likeness.missed} of {likeness.tests} tests"
        if likeness.as_asked and likeness.tests and not likeness.missed:
            return f"candidate {candidate.number} meets {met}"
        count = _count_alike(likeness, candidates)
        # Where every candidate is alike, it is more often the tests that have misread the task.
        if count >= (quorum.candidates if _is_doubted(likeness) else quorum.size):
            alike = f"{count} of {len(candidates)} candidates are alike"
            return f"{alike}, and meet {met}" if likeness.tests else alike
    return ""


def _can_be_decided(attempt: Attempt, quorum: Quorum) -> bool:
    candidates = attempt.candidates
    if not (left := quorum.candidates - len(candidates)):
        return False
    counts = (_count_alike(each, candidates) for each in _comparable(candidates))
    if max(counts, default=0) + left >= quorum.size:
        return True
    # One more may be enough: if it meets the blind tests, or passes checks that all have failed.
    kinds = set(map(_kind, candidates))
    return "code" in kinds or (kinds == {None} and any(each.checks for each in candidates))


def _fallbacks(candidates: Sequence[Candidate], task: TeamTask, state: RunState) -> list[Candidate]:
    """Return those that may go on with no agreement, the best first."""
    left = [each for each in candidates if _kind(each)]
    if checked := [
        each for each in left if is_checked(task, each.checks, state.started.verification)
    ]:
        return sorted(checked, key=lambda each: _rank(each, candidates))
    # What cannot be compared does not disagree either, and so is left to the reviewer.
    prose = [each for each in left if _kind(each) == "prose" or _has_prose(each)]
    return prose if len(prose) * 2 > len(left) else []


def _rank(candidate: Candidate, candidates: Sequence[Candidate]) -> tuple[bool, int, int]:
    likeness = candidate.likeness
    assert likeness
    return likeness.kind == "void", likeness.missed, -_count_alike(likeness, candidates)


def _has_prose(candidate: Candidate) -> bool:
    """Say whether it is JSON with a sentence, which two right answers may word differently."""
    value = candidate.likeness.value if candidate.likeness else ""
    if not value.startswith(("{", "[")):
        return False
    texts = re.findall(r'"(?:[^"\\]++|\\.)*+"', value)
    return any(len(text.split()) > MAX_PHRASE_WORDS for text in texts)


def _why_no_quorum(candidates: Sequence[Candidate], quorum: Quorum) -> str:
    """Give an input on which they differ, and never what a blind test expects of it."""
    likenesses = _comparable(candidates)
    whys = [each.likeness.why for each in candidates if each.likeness and each.likeness.why]
    start = f"fewer than {quorum.size} candidates agree"
    for call in next((each.outcomes for each in likenesses if each.outcomes), ()):
        values = dict.fromkeys(each.outcomes.get(call) or "an error" for each in likenesses)
        if len(values) > 1:
            return f"{start}: {call} gives {', or '.join(values)}. Work out what it should give."
    if len(likenesses) >= quorum.size and any(map(_is_doubted, likenesses)):
        return "the candidates behave alike, but not as tests written from the task alone expect"
    answers = dict.fromkeys(str(Answer(each.value, each.detail)) for each in likenesses)
    if len(answers) > 1 and not quorum.key:
        shown = (json.dumps(cut(each, _MAX_SHOWN_CHARS), ensure_ascii=False) for each in answers)
        return f"{start}: their answers are {', '.join(shown)}"
    if any(_kind(each) == "prose" for each in candidates) and not likenesses:
        start = "nothing is agreed on"
    return f"{start}: {whys[0]}" if whys else start
