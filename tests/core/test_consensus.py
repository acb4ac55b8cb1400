"""Seeded runs with candidates, through failures, stops and crashes, judged from outside."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from random import Random

import pytest

from teamrunner import TeamRole, Usage
from teamrunner.core import consensus, requests, state
from teamrunner.core import events as ev
from teamrunner.core.result import result_of
from teamrunner.core.roster import Quorum
from teamrunner.core.scheduler import Scheduler
from teamrunner.core.stages import Purpose
from teamrunner.core.state import RunState
from teamrunner.core.tasks import Likeness
from tests.core.evidence import ORDER, check_results
from tests.core.simulation import MAX_STEPS, RULES, begin, case_of, picture

LIKENESSES = {
    "answer": [Likeness("answer", value=value) for value in "aab"],
    "code": [
        Likeness("code", outcomes={"f(1)": value}, tests=6, missed=missed, as_asked=True)
        for value, missed in [("a", 1), ("a", 1), ("b", 0), ("c", 3), ("c", 3)]
    ],
    "prose": [Likeness("prose")] * 3,
}


@dataclass
class Work:
    """One reply of a worker's, and all that has vouched for it."""

    likeness: Likeness
    rivals: list
    redone: bool = False
    compared: bool = False
    passed: set = field(default_factory=set)
    approved: bool = False


class Drawing:
    def __init__(self, seed):
        self.rng = rng = Random(seed)
        case, most = case_of(seed), rng.randint(2, 5)
        self.quorum = Quorum(most, rng.randint(2, most))
        plan = [task | {"check": None} for task in case.plan if task["id"] in ("t0", "t1", "t2")]
        self.case = replace(
            case,
            plan=plan,
            ready_plan=True,
            config=replace(case.config, max_replans=0),
            verification=replace(case.verification, quorum=self.quorum, approves_plans=False),
        )
        self.kinds = defaultdict(lambda: rng.choice(list(LIKENESSES)))
        self.works, self.attempts, self.tested = {}, defaultdict(list), set()
        self.events, self.calls, self.paid = [], [], set()

    def run(self):
        rng, self.scheduler = self.rng, begin(self.case)
        self.take(self.scheduler.start([], 0))
        for _ in range(MAX_STEPS):
            if self.scheduler.outcome:
                self.take(self.scheduler.end([], 0, []))
                result = self.check_the_end()
                if result.stop_reason != "cancelled":
                    return result
                self.resume()
            elif rng.random() < 0.02:
                self.resume()
            elif rng.random() < 0.02 and not self.scheduler.state.stopping:
                self.take(self.scheduler.step(ev.RunStopping("cancelled", None), 0, None))
            elif rng.random() < self.case.talking / 4 and not self.scheduler.state.stopping:
                self.take(self.scheduler.receive(ev.GuidanceGiven("Mind this", None), 0))
            else:
                assert self.calls, "the run is stuck"
                request = self.calls.pop(rng.randrange(len(self.calls)))
                if self.scheduler.state.stopping and rng.random() < 0.7:
                    event = requests.interrupted(request)
                else:
                    self.take(self.scheduler.step(ev.UsageReported(Usage(calls=1)), 0, request))
                    event = self.answer(request, rng.random() < self.case.trouble / 2)
                self.take(self.scheduler.step(event, 0, request))
        raise AssertionError("the run does not end")

    def take(self, step):
        self.events += step[0]
        for request in step[1]:
            assert request.id not in self.paid, "a call is paid for twice"
            assert request.candidate <= self.quorum.candidates, "too many are drawn"
            self.calls.append(request)
            if request.member.id != ev.ENGINE:
                held = sum(each.member.id == request.member.id for each in self.calls)
                assert held <= request.member.concurrency, "a concurrency limit is passed"

    def resume(self):
        self.calls, self.scheduler = [], Scheduler(RunState.fold(self.events))
        self.take(self.scheduler.resume(self.case.members, None, [], 0, [], None, None))

    def answer(self, request, troubled):
        rng, task, reply = self.rng, request.task, "tests"
        if request.purpose in (Purpose.WORK, Purpose.BLIND_TESTS):
            self.paid.add(request.id)
        match request.purpose:
            case Purpose.CHECK | Purpose.FINAL_CHECKS:
                results = check_results(request, self.case.verification, rng, passed=not troubled)
                likeness = task and self.note_check(request, passed=not troubled)
                return requests.checked(request, results, None, likeness)
            case Purpose.LAND if troubled:
                return requests.not_landed(request, "conflict", self.scheduler.state)
            case Purpose.LAND:
                return ev.TaskLanded("c", (), task_id=task.id)
            case _ if troubled and rng.random() < 0.5:
                return requests.failed(request, "boom", blocked=rng.random() < 0.1)
            case Purpose.BLIND_TESTS:
                self.tested.add(request.attempt_id)
            case Purpose.REVIEW:
                self.works[task.result].approved = not troubled
                reply = "REJECTED: no" if troubled else "APPROVED"
            case Purpose.WORK if request.repeat:
                self.works[task.result] = Work(Likeness("void"), [], redone=True)
            case Purpose.WORK:
                reply, rivals = f"this is {request.id}", self.attempts[request.attempt_id]
                likeness = rng.choice([*LIKENESSES[self.kinds[task.id]], Likeness("void")])
                self.works[reply] = Work(likeness, rivals)
                rivals.append(self.works[reply])
        return requests.answered(request, reply, self.scheduler.state, RULES)

    def note_check(self, request, *, passed):
        work = self.works[request.task.result]
        work.passed = set(self.case.verification.checks) if passed else set()
        if not requests.compares(request):
            return None
        if work.likeness.kind == "code" and request.attempt_id not in self.tested:
            work.passed = set()
            if len(request.task.history[-1].blind_tests) < consensus.TEST_TRIES:
                return Likeness("untested", functions=("f(n)",))
            work.likeness = Likeness("prose")
            work.passed = set(self.case.verification.checks) if passed else set()
        work.compared = passed
        return work.likeness

    def grade(self, work):
        mine = work.likeness
        alike = sum(each.compared and each.likeness == mine for each in work.rivals)
        enough = alike >= (self.quorum.size if mine.missed < 3 else self.quorum.candidates)
        if work.passed:
            return "checked"
        if mine.kind in ("answer", "code") and (enough or (mine.tests and not mine.missed)):
            return "agreed"
        assert work.redone or not work.compared or mine.kind == "prose", "done with no quorum"
        return "reviewed" if work.approved else "unverified"

    def check_the_end(self):
        now, case = self.scheduler.state, self.case
        result = result_of(now)
        has_reviewer = any(member.role is TeamRole.REVIEWER for member in case.members)
        for task in now.done_tasks():
            work = self.works[task.result]
            assert task.assurance == self.grade(work), "a false grade"
            assert work.approved == has_reviewer, "done without its approval"
            assert work.passed == set(case.verification.checks), "done without its checks"
        required = ORDER.index(case.config.require or "unverified")
        assert not result.success or ORDER.index(result.assurance) >= required
        folded = RunState.fold(ev.parse_event(event.to_json()) for event in self.events)
        assert picture(folded) == picture(now), "folding the events gives another state"
        return result


def simulate(runs):
    endings = set()
    for seed in range(runs):
        try:
            result = Drawing(seed).run()
        except Exception as error:
            error.add_note(f"in Drawing({seed})")
            raise
        endings |= {result.stop_reason, result.assurance}
    return endings


def test_no_result_gets_a_grade_that_its_evidence_does_not_support():
    assert simulate(250) >= {*ORDER, "done", "max_rounds", "low_assurance", "blocked"}


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (consensus, "_is_doubted", lambda likeness: False),
        (consensus, "_count_alike", lambda likeness, candidates: len(candidates)),
        (
            consensus,
            "_kind",
            lambda each: each.likeness and each.likeness.kind.replace("void", "code"),
        ),
        (state, "grade_of", lambda task, rules: "agreed"),
    ],
)
def test_the_books_catch_a_broken_core(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=r"false grade|no quorum"):
        simulate(250)
