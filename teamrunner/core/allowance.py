"""Which calls a budget leaves room to start, so that it buys finished work.

These are forecasts. The ceiling itself is held by the meter, when a session reserves a model call.
"""

from teamrunner.core.budget import NOTHING, ONE_CALL, Amount
from teamrunner.core.pipeline import Pipeline
from teamrunner.core.roster import MemberInfo
from teamrunner.core.tasks import Attempt
from teamrunner.core.usage import Usage

# What is supposed of a session until the run has seen one finish, in tokens and model calls.
_PROMPT_BEYOND_THE_GOAL = 1_000
_RESULT = 2_000
_VERDICT = 128
_BYTES_PER_TOKEN = 3
_MOST_EVIDENCE = 100_000
_STEPS_WITH_TOOLS = 8
# A step with tools reads all the steps before it, and writes little.
_MEAN_HISTORY, _STEP_OUTPUT = 7_000, 500
# Too high a guess only delays a task, but too much kept back cuts off one that has started.
_STEPS_KEPT_FOR_A_REVIEW = 3


class _Mean:
    def __init__(self) -> None:
        self._total, self._count = NOTHING, 0
        self.value: Amount | None = None

    def add(self, usage: Usage) -> None:
        self._total += Amount.of(usage)
        self._count += 1
        self.value = self._total * (1 / self._count) | ONE_CALL


class Allowance:
    """The room that the meter last reported, and what work and reviews have cost so far."""

    def __init__(self, goal: str, pipeline: Pipeline) -> None:
        self.room = NOTHING
        self._pipeline = pipeline
        self._prompt = len(goal.encode()) + _PROMPT_BEYOND_THE_GOAL
        self._longest_result = 0
        self._work, self._review = _Mean(), _Mean()

    def saw_work(self, attempt: Attempt, result: str) -> None:
        self._work.add(attempt.usage)
        # The reviewer reads what the tools returned too.
        evidence = sum(len(use.arguments) + len(use.output or "") for use in attempt.tool_calls)
        size = len(result) + min(evidence, _MOST_EVIDENCE)
        self._longest_result = max(self._longest_result, size)

    def saw_review(self, usage: Usage) -> None:
        self._review.add(usage)

    def kept_for_reviews(self) -> Amount:
        """What workers must leave untouched, for every task that has started to be judged."""
        # Reviews that are under way have, on average, been half paid for.
        unpaid = self._pipeline.unjudged - self._pipeline.reviewers.busy // 2
        return self._for_reviews(unpaid, _STEPS_KEPT_FOR_A_REVIEW)

    def lets_work(self, seat: MemberInfo) -> bool:
        call = _guess(seat, self._prompt, _RESULT)
        step = _guess(seat, self._prompt + _MEAN_HISTORY, _STEP_OUTPUT)
        each = self._work.value or (step * _STEPS_WITH_TOOLS if _loops(seat) else call)
        # A call reserves more than it costs, and one that cannot would stop the run.
        work = each * self._pipeline.workers.busy + (each | call)
        if self.room.covers(work + self._for_reviews(self._pipeline.unjudged + 1)):
            return True
        # Alone, a session may try with what is left: the meter refuses it before it costs too much.
        calls = Amount(calls=2 if self._pipeline.reviewers.seats else 1)
        is_session = seat.usd_per_token is not None
        return is_session and not self._pipeline.unjudged and self.room.covers(calls)

    def lets_review(self, seat: MemberInfo) -> bool:
        busy = self._pipeline.reviewers.busy
        if seat.usd_per_token is None:
            reviews = (self._review.value or ONE_CALL) * (busy + 1)
        else:
            # Reviews that share too little room would all stop half-way. Alone, one may try.
            reviews = self._for_reviews(busy + 1) if busy else ONE_CALL
        return self.room.covers(reviews + ONE_CALL * self._pipeline.workers.busy)

    def lets_lead(self) -> bool:
        return self.room.covers(ONE_CALL)

    def _for_reviews(self, count: int, steps: int = _STEPS_WITH_TOOLS) -> Amount:
        seat = next(iter(self._pipeline.reviewers.seats.values()), None)
        if seat is None or not count:
            return NOTHING
        call = _guess(seat, self._prompt + self._longest_result // _BYTES_PER_TOKEN, _VERDICT)
        each = self._review.value or (call * steps if _loops(seat) else call)
        # The last review must be able to reserve its prompt at one token a byte.
        last = _guess(seat, self._prompt + self._longest_result, _VERDICT)
        return each * (count - 1) + ((self._review.value or last) | last)


def _loops(seat: MemberInfo) -> bool:
    return bool(seat.tools and seat.usd_per_token)


def _guess(seat: MemberInfo, input_tokens: int, output_tokens: int) -> Amount:
    if seat.usd_per_token is None:
        return ONE_CALL
    usd = input_tokens * seat.usd_per_token[0] + output_tokens * seat.usd_per_token[1]
    return Amount(input_tokens + output_tokens, usd, 1)
