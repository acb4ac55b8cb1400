"""A simulated run, cut after each of its events in turn, and resumed."""

from random import Random

import pytest
from hypothesis import HealthCheck, given, settings

from teamrunner.core import events as ev
from teamrunner.core.result import result_of
from teamrunner.core.scheduler import Scheduler
from teamrunner.core.stages import Purpose
from teamrunner.core.state import RunState
from tests.core.simulation import MAX_STEPS, answer, begin, cases

pytestmark = pytest.mark.slow


def finish(case, scheduler, step, order):
    """Drive the run to its end. Return its events, and the `seq` of each call's answer."""
    events, in_flight, answered = [], [], {}
    for _ in range(MAX_STEPS):
        events += step[0]
        in_flight += step[1]
        if scheduler.outcome:
            return events + scheduler.end([], 0)[0], answered
        request = in_flight.pop(order.randrange(len(in_flight)))
        assert request.id not in answered, "two calls have one id"
        answered[request.id] = scheduler.state.seq + 1
        # An answer depends on the call alone. Tries start afresh on resuming, so none runs out.
        rng = Random(f"{case.seed} {request.id}")
        retried = request.purpose in (Purpose.REVIEW, Purpose.PLAN) and request.repeat >= 2
        retried |= (
            request.purpose is Purpose.WORK and request.member.id == "lead" and request.attempt > 2
        )
        troubled = rng.random() < case.trouble and not retried
        step = scheduler.step(answer(request, scheduler.state, case, rng, troubled)[0], 0, request)
    raise AssertionError("the run does not end")


def ending(state):
    result = result_of(state)
    tasks = [
        (
            task.id,
            task.status,
            task.replaced_by,
            [(a.error, a.verdict, a.redo) for a in task.history],
        )
        for task in state.board.tasks.values()
    ]
    return result.stop_reason, result.output, tasks


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(cases())
def test_a_run_cut_after_any_event_ends_as_the_uncut_run_and_repeats_no_finished_call(case):
    order = Random(case.seed)
    uncut = begin(case)
    events, answered = finish(case, uncut, uncut.start([], 0), order)
    if uncut.state.can_resume:
        return
    stored = [ev.parse_event(event.to_json()) for event in events]

    for cut in range(1, len(stored)):
        resumed = Scheduler(RunState.fold(stored[:cut]))
        later, made = finish(case, resumed, resumed.resume(case.members, None, [], 0), order)
        assert ending(resumed.state) == ending(uncut.state)
        assert ending(RunState.fold([*stored[:cut], *later])) == ending(uncut.state)
        finished = {call for call, seq in answered.items() if seq <= cut}
        assert not finished & made.keys()
