"""A simulated run, cut after each of its events in turn, and resumed."""

from itertools import chain
from random import Random

import pytest

from teamrunner.core import events as ev
from teamrunner.core import requests
from teamrunner.core.result import result_of
from teamrunner.core.scheduler import Scheduler
from teamrunner.core.stages import Purpose
from teamrunner.core.state import RunState
from tests.core.conversation import Call, answer_to, asked, questions_of
from tests.core.simulation import MAX_STEPS, answer, begin, case_of

pytestmark = pytest.mark.slow
CUTS = 60


def finish(case, scheduler, step, order):
    """Drive the run through all its lives. Return its events, and the `seq` of each answer."""
    events, calls, answered = [], [], {}
    for _ in range(MAX_STEPS):
        state = scheduler.state
        events += step[0]
        calls += [Call(request, list(chain(*questions_of(case, request)))) for request in step[1]]
        for event in step[0]:
            if isinstance(event, ev.CallContinued):
                (call,) = (each for each in calls if each.request.id == event.call)
                call.waits, call.has_slot = {}, True
        if scheduler.outcome:
            events += scheduler.end([], 0)[0]
            message = next_message(case, state)
            if not (message or state.ended.stop_reason == "waiting"):
                return events, answered
            scheduler, unread = Scheduler(state), list(map(answer_to, state.open_questions()))
            step = scheduler.resume(case.members, None, [], 0, unread, message)
        elif scheduler.idle and not state.stopping:
            if order.random() < 0.3:
                step = scheduler.step(ev.RunStopping("waiting", None), 0)
            else:
                step = scheduler.receive(answer_to(order.choice(state.open_questions())), 0)
        else:
            call = order.choice([each for each in calls if each.has_slot or state.stopping])
            event = next_event(case, call, state)
            if not isinstance(event, ev.Asking):
                calls.remove(call)
            if not isinstance(event, ev.Asking | ev.CallCut):
                assert call.request.id not in answered, "two calls have one id"
                answered[call.request.id] = state.seq + 1
            step = scheduler.step(event, 0, call.request)
    raise AssertionError("the run does not end")


def next_message(case, state):
    is_due = not state.can_resume and len(state.follow_ups) < case.follow_ups
    return f"follow-up {len(state.follow_ups)}" if is_due else None


def next_event(case, call, state):
    """What a call does depends on the call alone."""
    request = call.request
    if state.stopping:
        return requests.interrupted(request)
    if call.waits:
        call.has_slot = False
        return ev.CallWaiting(tuple(call.waits), False)
    if call.to_ask:
        call.waits = {(question := call.to_ask.pop(0)).id: False}
        return asked(question)
    rng = Random(f"{case.seed} {request.id}")
    # Tries start afresh on resuming, so none runs out.
    retried = request.purpose in (Purpose.REVIEW, Purpose.PLAN) and request.repeat >= 2
    retried |= (
        request.purpose is Purpose.WORK and request.member.id == "lead" and request.attempt > 2
    )
    troubled = rng.random() < case.trouble and not retried
    if request.member.id != ev.ENGINE and rng.random() < case.talking and not call.has_noted:
        call.has_noted = True
        return ev.GuidanceGiven(f"a note of {request.id}")
    return answer(request, state, case, rng, troubled)[0]


def ending(state):
    result = result_of(state)
    tasks = [
        (
            task.id,
            task.status,
            task.assurance,
            sorted(task.blocked_by),
            task.replaced_by,
            [(a.error, a.verdict, a.redo) for a in task.history],
        )
        for task in state.board.tasks.values()
    ]
    said = state.follow_ups, state.answered, sorted(each.text for each in state.guidance)
    return result.stop_reason, result.output, tasks, said


@pytest.mark.parametrize("seed", range(30))
def test_a_run_cut_after_any_event_ends_as_the_uncut_run_and_repeats_no_finished_call(seed):
    case, order = case_of(seed), Random(seed)
    uncut = begin(case)
    events, answered = finish(case, uncut, uncut.start([], 0), order)
    if uncut.state.can_resume:
        return
    stored = [ev.parse_event(event.to_json()) for event in events]

    # The work grows with the square of a run's length, so a long one is cut at a sample of places.
    places = range(1, len(stored))
    for cut in order.sample(places, min(len(places), CUTS)):
        resumed = Scheduler(RunState.fold(stored[:cut]))
        # Whoever sent a message sends it again, not knowing whether it was stored.
        lives = (n for n, each in enumerate(stored[: cut + 1]) if isinstance(each, ev.RunResumed))
        message = getattr(stored[max(lives, default=0) + 1], "message", None)
        step = resumed.resume(case.members, None, [], 0, (), message)
        later, made = finish(case, resumed, step, order)
        assert ending(resumed.state) == ending(uncut.state)
        assert ending(RunState.fold([*stored[:cut], *later])) == ending(uncut.state)
        finished = {call for call, seq in answered.items() if seq <= cut}
        assert not finished & made.keys()
