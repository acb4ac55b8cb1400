from dataclasses import replace

import pytest

from teamrunner.core import assurance, forecast, requests, scheduler, state
from teamrunner.core import events as ev
from teamrunner.core.queue import Pool
from teamrunner.core.scheduler import Scheduler
from teamrunner.core.stages import Purpose
from teamrunner.core.state import Board, RunState
from tests.core.simulation import Simulation, case_of


def simulate(examples):
    endings = set()
    for seed in range(examples):
        try:
            endings.update(Simulation(case_of(seed)).run())
        except Exception as error:
            error.add_note(f"in Simulation(case_of({seed}))")
            raise
    return endings


def test_some_runs_end_and_keep_the_rules():
    assert "done" in simulate(100)


@pytest.mark.slow
def test_every_kind_of_run_ends_and_keeps_the_rules():
    assert simulate(700) == {
        "done",
        "waiting",
        "max_rounds",
        "error",
        "cancelled",
        "budget",
        "blocked",
        "checks_failed",
        "low_assurance",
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

    def lenient(*args, **options):
        event = failed(*args, **options)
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


def count_a_second_answer(monkeypatch):
    takes = scheduler.takes

    def lax(state, message):
        return getattr(message, "question_id", None) in state.questions or takes(state, message)

    monkeypatch.setattr(scheduler, "takes", lax)


def continue_with_no_free_slot(monkeypatch):
    def at_once(self, question_id):
        if question_id in self._askers and question_id in self.state.answered:
            self._continue(self._askers[question_id], question_id)

    monkeypatch.setattr(Scheduler, "_hand_over", at_once)


def start_again_with_no_answer(monkeypatch):
    monkeypatch.setattr(RunState, "_restarts_for_free", lambda state, call: True)


def leave_waiting_calls_out_of_the_budget(monkeypatch):
    def affords(state, purpose, member):
        pools = {pool: pool.in_flight for pool in state.pools.values()}
        for pool in pools:
            pool.in_flight = pool.busy
        answer = forecast.affords(state, purpose, member)
        for pool, count in pools.items():
            pool.in_flight = count
        return answer

    monkeypatch.setattr(scheduler, "affords", affords)


def keep_a_verdict_that_missed_guidance(monkeypatch):
    monkeypatch.setattr(requests, "with_latest_guidance", lambda verdict, state: verdict)


def show_a_reviewer_every_note(monkeypatch):
    def everything(state, task_id, start=0, end=None):
        return [each for each in state.guidance[start:end] if state._is_for(each.for_task, task_id)]

    monkeypatch.setattr(RunState, "guidance_for", everything)


def keep_quiet_about_late_guidance(monkeypatch):
    monkeypatch.setattr(scheduler, "reached_nobody", lambda guidance: ev.Notice("Hm."))


def forget_answers(monkeypatch):
    monkeypatch.setattr(RunState, "answers_for", lambda state, task_id: [])


def count_a_follow_up_again_after_a_crash(monkeypatch):
    resume = Scheduler.resume

    def forgetful(self, *args):
        if args[-2]:
            self.state.open_follow_up = None
        return resume(self, *args)

    monkeypatch.setattr(Scheduler, "resume", forgetful)


def take_no_task_for_a_follow_up(monkeypatch):
    monkeypatch.setattr(RunState, "has_open_work", True)


def grade_with(monkeypatch, change):
    monkeypatch.setattr(state, "grade_of", lambda *given: assurance.grade_of(*change(*given)))


def trust_any_check_of_the_leads(monkeypatch):
    grade_with(monkeypatch, lambda task, rules: (replace(task, lead_wrote_check=False), rules))


def count_a_check_that_a_deploy_dropped(monkeypatch):
    grade_with(monkeypatch, lambda task, rules: (task, replace(rules, checks=("lint", "new"))))


def count_a_check_that_never_saw_the_work(monkeypatch):
    monkeypatch.setattr(
        state,
        "grade_of",
        lambda t, rules: "checked" if rules.checks else assurance.grade_of(t, rules),
    )


def take_acceptance_for_a_review(monkeypatch):
    def with_a_reviewer(task, rules):
        return replace(task, history=[replace(task.history[-1], reviewer_id="nobody")]), rules

    grade_with(monkeypatch, with_a_reviewer)


def give_a_result_its_best_grade(monkeypatch):
    best = lambda grades: max(grades, key=assurance.GRADES.index, default="unverified")  # noqa: E731
    monkeypatch.setattr(state, "weakest", best)


def ignore_require(monkeypatch):
    monkeypatch.setattr(scheduler, "is_below", lambda grade, required: False)


def try_a_blocked_task_again(monkeypatch):
    monkeypatch.setattr(Board, "block", Board.fail)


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
        (count_a_second_answer, "second answer counts"),
        (continue_with_no_free_slot, "concurrency limit"),
        (start_again_with_no_answer, "starts again with no answer"),
        (leave_waiting_calls_out_of_the_budget, "budget is passed"),
        (keep_a_verdict_that_missed_guidance, "without its approval|before its dependencies"),
        (show_a_reviewer_every_note, "instructs its reviewer"),
        (keep_quiet_about_late_guidance, "silently ignored"),
        (forget_answers, "answer is lost"),
        (count_a_follow_up_again_after_a_crash, "follow-up counts twice"),
        (take_no_task_for_a_follow_up, "nobody acted on the follow-up"),
        (trust_any_check_of_the_leads, "task's false grade"),
        (count_a_check_that_a_deploy_dropped, "task's false grade"),
        (count_a_check_that_never_saw_the_work, "task's false grade"),
        (take_acceptance_for_a_review, "false grade"),
        (give_a_result_its_best_grade, "result's false grade"),
        (ignore_require, "below the required grade"),
        (try_a_blocked_task_again, "blocked task is tried again"),
    ],
)
def test_the_simulation_catches_a_broken_core(monkeypatch, fault, complaint):
    fault(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        simulate(1_000)
