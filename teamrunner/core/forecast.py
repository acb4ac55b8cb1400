"""Which calls a budget leaves room to start, so that it buys finished work.

These are forecasts. The ceiling itself is held by the ledger, when a session reserves a model call.
"""

from teamrunner.core.budget import NOTHING, ONE_CALL, Amount
from teamrunner.core.roster import MemberInfo
from teamrunner.core.stages import CallRequest, Purpose
from teamrunner.core.state import RunState

# What is supposed of a session until the run has seen one finish, in tokens and model calls.
_PROMPT_BEYOND_THE_GOAL = 1_000
_RESULT = 2_000
_VERDICT = 128
_BYTES_PER_TOKEN = 3
_STEPS_WITH_TOOLS = 8
# A step with tools reads all the steps before it, and writes little.
_MEAN_HISTORY, _STEP_OUTPUT = 7_000, 500
# Too high a guess only delays a task, but too much kept back cuts off one that has started.
_STEPS_KEPT_FOR_A_REVIEW = 3


def affords(state: RunState, purpose: Purpose, member: MemberInfo) -> bool:
    """Say whether the budget has room for one more call of this stage, beside those in flight."""
    if purpose is Purpose.BLIND_TESTS:
        purpose = Purpose.WORK
    if state.out_of_budget and purpose in (Purpose.PLAN, Purpose.WORK):
        return False
    if (room := state.budget_left) is None:
        return True
    if purpose is Purpose.WORK:
        return _affords_work(state, room, member)
    if purpose is Purpose.REVIEW:
        return _affords_review(state, room, member)
    return purpose is not Purpose.PLAN or room.covers(ONE_CALL)


def kept_from(state: RunState, request: CallRequest) -> Amount:
    """Return what a call must leave unspent, so that every task that has started can be judged."""
    if state.budget_left is None or request.purpose not in (Purpose.WORK, Purpose.BLIND_TESTS):
        return NOTHING
    # Reviews that are under way have, on average, been half paid for.
    unpaid = _unjudged(state) - state.reviewers.in_flight // 2
    return _reviews(state, unpaid, _STEPS_KEPT_FOR_A_REVIEW)


def _affords_work(state: RunState, room: Amount, member: MemberInfo) -> bool:
    prompt, unjudged = _prompt(state), _unjudged(state)
    call = _guess(member, prompt, _RESULT)
    step = _guess(member, prompt + _MEAN_HISTORY, _STEP_OUTPUT)
    each = state.work_cost.value or (step * _STEPS_WITH_TOOLS if _loops(member) else call)
    # A call reserves more than it costs, and one that cannot would stop the run.
    work = each * state.workers.in_flight + (each | call)
    if room.covers(work + _reviews(state, unjudged + 1)):
        return True
    # Alone, a session may try with what is left: the ledger refuses it before it costs too much.
    calls = Amount(calls=2 if state.reviewers.members else 1)
    return member.usd_per_token is not None and not unjudged and room.covers(calls)


def _affords_review(state: RunState, room: Amount, member: MemberInfo) -> bool:
    busy = state.reviewers.in_flight
    if member.usd_per_token is None:
        reviews = (state.review_cost.value or ONE_CALL) * (busy + 1)
    else:
        # Reviews that share too little room would all stop half-way. Alone, one may try.
        reviews = _reviews(state, busy + 1) if busy else ONE_CALL
    return room.covers(reviews + ONE_CALL * state.workers.in_flight)


def _unjudged(state: RunState) -> int:
    """Count the tasks that have started and will need a review."""
    waiting = len(state.waiting[Purpose.CHECK]) + len(state.waiting[Purpose.REVIEW])
    return waiting + len(state.calls) - state.pools[Purpose.LAND].in_flight


def _reviews(state: RunState, count: int, steps: int = _STEPS_WITH_TOOLS) -> Amount:
    reviewer = next(iter(state.reviewers.members.values()), None)
    if reviewer is None or not count:
        return NOTHING
    prompt, seen = _prompt(state), state.review_cost.value
    call = _guess(reviewer, prompt + state.longest_result // _BYTES_PER_TOKEN, _VERDICT)
    each = seen or (call * steps if _loops(reviewer) else call)
    # The last review must be able to reserve its prompt at one token a byte.
    last = _guess(reviewer, prompt + state.longest_result, _VERDICT)
    return each * (count - 1) + ((seen or last) | last)


def _prompt(state: RunState) -> int:
    orders = (state.started.goal, *state.follow_ups[-1:])
    return sum(len(text.encode()) for text in orders) + _PROMPT_BEYOND_THE_GOAL


def _loops(member: MemberInfo) -> bool:
    return bool(member.tools and member.usd_per_token)


def _guess(member: MemberInfo, input_tokens: int, output_tokens: int) -> Amount:
    if member.usd_per_token is None:
        return ONE_CALL
    usd = input_tokens * member.usd_per_token[0] + output_tokens * member.usd_per_token[1]
    return Amount(input_tokens + output_tokens, usd, 1)
