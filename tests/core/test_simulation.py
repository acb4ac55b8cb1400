from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, given, settings

from teamrunner.core import events as ev
from teamrunner.core import requests
from teamrunner.core.queue import Pool
from teamrunner.core.scheduler import Scheduler
from teamrunner.core.stages import Purpose
from teamrunner.core.state import Board, RunState
from tests.core.simulation import Simulation, cases


def simulate(examples, **options):
    endings = set()

    @settings(max_examples=examples, suppress_health_check=list(HealthCheck), **options)
    @given(cases())
    def each(case):
        endings.add(Simulation(case).run().stop_reason)

    each()
    return endings


def test_some_runs_end_and_keep_the_rules():
    assert "done" in simulate(200)


@pytest.mark.slow
def test_every_kind_of_run_ends_and_keeps_the_rules():
    assert simulate(1_000) == {
        "done",
        "max_rounds",
        "error",
        "cancelled",
        "budget",
        "checks_failed",
        "plan_refused",
    }


def ignore_dependencies(monkeypatch):
    adopt = Board.adopt

    def eager(board, tasks):
        adopt(board, tasks)
        for task in board.tasks.values():
            if not task.attempts:
                board.offer(task)

    monkeypatch.setattr(Board, "adopt", eager)


def ignore_max_rounds(monkeypatch):
    workers_for = RunState._workers_for
    monkeypatch.setattr(
        RunState, "_workers_for", lambda state, t: workers_for(state, replace(t, attempts=0))
    )


def hide_results_behind_a_task_that_is_not_done(monkeypatch):
    def parts(board):
        combined = {id_ for t in board.work.values() if t.combines for id_ in t.depends_on}
        return [t for t in board.work.values() if t.status == "done" and t.id not in combined]

    monkeypatch.setattr(Board, "parts", parts)


def let_a_replan_change_tests(monkeypatch):
    monkeypatch.setattr(requests, "hand_down_changes_tests", lambda *_, **__: None)


def ignore_concurrency(monkeypatch):
    take = Pool.take

    def greedy(pool, member_id):
        take(pool, member_id)
        pool._free[member_id] = pool.members[member_id]

    monkeypatch.setattr(Pool, "take", greedy)


def approve_when_review_fails(monkeypatch):
    failed = requests.failed

    def lenient(*args):
        event = failed(*args)
        if isinstance(event, ev.ReviewFailed):
            return ev.TaskApproved("", task_id=event.task_id, member_id=event.member_id)
        return event

    monkeypatch.setattr(requests, "failed", lenient)


def free_the_merge_queue_during_a_redo(monkeypatch):
    def next_in_line(scheduler):
        state = scheduler.state
        if (approved := state.waiting[Purpose.LAND]) and state.merging not in state.calls:
            state.merging = next(iter(approved.tickets))
        start_merging(scheduler)

    start_merging = Scheduler._move_merge_queue
    monkeypatch.setattr(Scheduler, "_move_merge_queue", next_in_line)


def change_state_without_an_event(monkeypatch):
    match = Pool.match

    def marking(pool, queue):
        pool.asked = True
        return match(pool, queue)

    monkeypatch.setattr(Pool, "match", marking)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (ignore_dependencies, "before its dependencies"),
        (ignore_max_rounds, "passes max_rounds"),
        (hide_results_behind_a_task_that_is_not_done, "result is dropped"),
        (let_a_replan_change_tests, "lets the tests be changed"),
        (ignore_concurrency, "concurrency limit"),
        (approve_when_review_fails, "without its approval|before its dependencies"),
        (free_the_merge_queue_during_a_redo, "lands past a redo"),
        (change_state_without_an_event, "another state"),
    ],
)
def test_the_simulation_catches_a_broken_core(monkeypatch, fault, complaint):
    fault(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        simulate(300, phases=[Phase.generate], report_multiple_bugs=False)
