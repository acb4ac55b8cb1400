"""Drives the scheduler with no I/O, and judges it from outside, by the calls that it starts."""

import json
from collections import Counter
from dataclasses import dataclass
from random import Random

from hypothesis import strategies as st

from teamrunner import TaskStatus, TeamConfig, TeamRole, Usage
from teamrunner.core import events as ev
from teamrunner.core import requests
from teamrunner.core.plans import read_tasks
from teamrunner.core.result import result_of
from teamrunner.core.roster import Copies, MemberInfo, Verification
from teamrunner.core.scheduler import Scheduler
from teamrunner.core.stages import STAGES, Purpose
from teamrunner.core.start import first_plan
from teamrunner.core.state import RunState
from teamrunner.core.tasks import CheckResult, Verdict

MAX_STEPS = 5_000
RULES = requests.ReplyRules(may_run=lambda worker_id, command: True)


@dataclass
class Case:
    config: TeamConfig
    members: tuple
    plan: list
    ready_plan: bool
    trouble: float  # how often a call goes wrong
    meddling: float  # how often something happens from outside
    max_calls: int | None
    seed: int
    verification: Verification


@st.composite
def cases(draw):
    def members(role, least):
        return [
            MemberInfo(
                f"{role}-{n}",
                role,
                draw(st.integers(1, 3)),
                own_workspace=draw(st.booleans()),
                writes=draw(st.sampled_from([True, True, False])),
            )
            for n in range(draw(st.integers(least, 3)))
        ]

    workers, reviewers = members(TeamRole.WORKER, 1), members(TeamRole.REVIEWER, 0)
    seed = draw(st.integers(0, 2**32))
    rng = Random(seed)
    density = draw(st.sampled_from([0, 0.2, 0.7]))
    plan = [
        {
            "id": f"t{n}",
            "description": f"do {n}",
            "depends_on": [f"t{m}" for m in range(n) if rng.random() < density],
            "assignee": rng.choice(workers).id if rng.random() < 0.2 else None,
            "check": "make test" if rng.random() < 0.1 else None,
            "combines": rng.random() < 0.3,
            "changes_tests": rng.random() < 0.2,
        }
        for n in range(draw(st.integers(1, 12)))
    ]
    rng.shuffle(plan)
    config = TeamConfig(
        max_rounds=draw(st.integers(1, 4)),
        max_tasks=16,
        max_replans=draw(st.integers(0, 2)),
        schedule=draw(st.sampled_from(["rounds", "pipelined"])),
        synthesize=draw(st.booleans()),
    )
    return Case(
        config,
        (MemberInfo("lead", TeamRole.LEAD), *workers, *reviewers),
        plan,
        ready_plan=draw(st.booleans()),
        trouble=draw(st.sampled_from([0, 0.1, 0.4, 0.8])),
        meddling=draw(st.sampled_from([0, 0, 0.05])),
        max_calls=draw(st.none() | st.integers(1, 40)) if draw(st.booleans()) else None,
        seed=seed,
        verification=Verification(
            checks=draw(st.sampled_from([(), ("lint",)])),
            final_checks=draw(st.sampled_from([(), ("tests",)])),
            **draw(st.sampled_from([{}, {}, {"branch": "b"}, {"copies": Copies("/app", "key")}])),
            approves_plans=draw(st.sampled_from([False, False, True])),
        ),
    )


def begin(case):
    started = ev.RunStarted("goal", "team", case.config, case.members, (), None, {}, run_id="r")
    started.verification = case.verification
    started.plan = first_plan(started, case.plan if case.ready_plan else None)
    return Scheduler(RunState(started, ()))


def new_plan(state, rng):
    """What a lead might answer about failed tasks or a failed final check."""
    failed = [task.id for task in state.exhausted()]
    wanted = [[id_] for id_ in failed if rng.random() < 0.8 for _ in range(rng.randint(1, 2))]
    return [
        {
            "id": f"new-{len(state.board.tasks) + n}",
            "description": "again",
            "depends_on": [],
            "assignee": None,
            "replaces": replaces,
            "changes_tests": rng.random() < 0.5,
        }
        for n, replaces in enumerate(wanted if failed else [[]] * rng.randint(0, 1))
    ]


def answer(request, state, case, rng, troubled):
    """End the call well or, if `troubled`, in one of the ways that it can go wrong.

    Returns the event, and for the witness what the call itself gave: a reply, or whether it passed.
    """
    match request.purpose:
        case Purpose.CHECK | Purpose.FINAL_CHECKS:
            return requests.checked(
                request, (CheckResult("check", not troubled, "output"),)
            ), not troubled
        case Purpose.LAND if troubled:
            return requests.not_landed(request, "conflict"), False
        case Purpose.LAND:
            return ev.TaskLanded("c", (request.task_id,), task_id=request.task_id), True
        case Purpose.APPROVE:
            verdict = Verdict(rng.random() >= 2 * case.trouble, "feedback")
            return requests.plan_judged(verdict, state), verdict.approved
        case Purpose.REVIEW if troubled and rng.random() < 0.5:
            reply = "REJECTED: no"
        case _ if troubled and rng.random() < 0.5:
            return requests.failed(request, "boom"), None
        case _ if troubled:
            reply = rng.choice([None, " "] if request.purpose is Purpose.WORK else ["{}", "Hm."])
        case Purpose.PLAN:
            reply = json.dumps({"tasks": new_plan(state, rng) if state.planned else case.plan})
        case Purpose.WORK:
            reply = "merged" if request.repeat else f"did {request.task_id}"
        case _:
            reply = "APPROVED"
    return requests.answered(request, reply, state, RULES), reply


class Witness:
    """What each task is waiting for, by the answers given, apart from the scheduler's own books."""

    def __init__(self, case):
        self.case = case
        self.needs, self.assignee, self.stage, self.own_check = {}, {}, {}, set()
        self.attempts = Counter()
        self.redone, self.replaced = set(), set()
        # The task whose redo everything else must wait for.
        self.redoing = None
        self.calls = self.plans = 0
        self.final_passed = False
        self.combining, self.may_change_tests, self.landed = set(), set(), []
        # The lead's tasks, the one that has every result behind it, and its replies of no use.
        self.outputs, self.output, self.unusable = set(), None, Counter()
        self.caller_holds_tests = case.ready_plan and not all(t["changes_tests"] for t in case.plan)

    def at(self, stage):
        return {id_ for id_, its in self.stage.items() if its == stage}

    @property
    def all_done(self):
        return self.at("done") | self.replaced | self.outputs == set(self.needs)

    @property
    def parts(self):
        done = self.at("done") - self.outputs
        combined = {each for id_ in done & self.combining for each in self.needs[id_]}
        return [id_ for id_ in self.needs if id_ in done - combined]

    def learn_output(self, task):
        assert self.all_done, "the output is begun before the work is done"
        assert list(task.depends_on) == self.parts, "the output is not written from every result"
        self.learn([task])
        self.outputs.add(task.id)
        self.output = task.id

    def learn(self, tasks):
        for task in tasks:
            self.output = None
            self.combining |= {task.id} if task.combines else set()
            if task.changes_tests:
                free = self.plans < 2 or not self.caller_holds_tests
                inherited = task.replaces and self.may_change_tests.issuperset(task.replaces)
                assert free or inherited, "a replan lets the tests be changed"
                self.may_change_tests.add(task.id)
            self.needs[task.id], self.assignee[task.id] = set(task.depends_on), task.assignee
            self.stage[task.id], self.final_passed = Purpose.WORK, False
            self.own_check |= {task.id} if task.check else set()
        for old in {old for task in tasks for old in task.replaces}:
            assert self.attempts[old] == self.case.config.max_rounds, "a live task is replaced"
            heirs = {task.id for task in tasks if old in task.replaces}
            assert old not in self.own_check or heirs & self.own_check, "a replan dodges a check"
            self.replaced.add(old)
            for needs in self.needs.values():
                needs |= heirs if old in needs else set()
                needs.discard(old)

    def hear(self, request, reply):
        if request.task is None:
            if request.purpose is Purpose.FINAL_CHECKS:
                self.final_passed = reply and self.all_done
            return
        id_, landing = request.task.id, request.purpose is Purpose.LAND
        if request.purpose is Purpose.WORK and id_ not in self.redone:
            self.attempts[id_] += 1
        answered = isinstance(reply, str) and bool(reply.strip())
        self.unusable[id_] += request.purpose is Purpose.WORK and not answered
        self.landed += [id_] if landing and reply else []
        if landing and not reply and id_ not in self.redone:
            self.redone.add(id_)
            self.stage[id_], self.redoing = Purpose.WORK, id_
            return
        passed = reply in (True, "APPROVED")
        passed |= request.purpose is Purpose.WORK and answered
        if passed:
            stages = self.stages(id_)
            self.stage[id_] = stages[stages.index(request.purpose) + 1]
        elif request.purpose is not Purpose.REVIEW or reply == "REJECTED: no":
            self.stage[id_] = Purpose.WORK
            self.redone.discard(id_)
        if self.redoing == id_ and (self.stage[id_] == "done" or id_ not in self.redone):
            self.redoing = None

    def stages(self, id_):
        verification = self.case.verification
        needed = {
            Purpose.WORK: True,
            Purpose.CHECK: verification.checks or verification.isolated or id_ in self.own_check,
            Purpose.REVIEW: any(member.role is TeamRole.REVIEWER for member in self.case.members),
            Purpose.LAND: verification.isolated,
            "done": True,
        }
        return [stage for stage in needed if needed[stage]]


class Simulation:
    def __init__(self, case):
        self.case = case
        self.rng = Random(case.seed)
        self.seen = Witness(case)
        self.in_flight = []
        self.events = []
        self.aborted = False

    def run(self):
        self.scheduler = begin(self.case)
        self.state = self.scheduler.state
        self.take(self.scheduler.start(self.room(), 0))
        for _ in range(MAX_STEPS):
            if self.scheduler.outcome:
                self.take(self.scheduler.end([], len(self.events)))
                return self.check_the_end()
            assert self.in_flight, "the run is stuck: nothing is in flight, and it has not ended"
            self.check_nobody_idles()
            self.meddle() if self.rng.random() < self.case.meddling else self.land()
        raise AssertionError("the run does not end")

    def send(self, event, request=None):
        self.take(self.scheduler.step(event, len(self.events), request))

    def take(self, step):
        events, calls = step
        self.events += events
        for event in events:
            if isinstance(event, ev.Planned):
                self.seen.plans += 1
                self.seen.learn(event.tasks)
            elif isinstance(event, ev.TaskPosted) and event.member_id == ev.ENGINE:
                self.seen.learn_output(event.task)
        for request in calls:
            self.check_start(request)
            self.in_flight.append(request)

    def room(self):
        limit = self.case.max_calls
        return [] if limit is None else [ev.BudgetLeft(None, None, limit - self.seen.calls)]

    def meddle(self):
        rules = self.state.plan_rules
        if self.rng.random() < 0.3:
            self.aborted = True
            self.send(ev.RunStopping("cancelled", None))
        elif (
            self.state.planned
            and self.state.proposal is None
            and not self.state.stopping
            and len(rules.posted) < rules.max_tasks
        ):
            needs = [self.rng.choice(sorted(rules.posted.keys() - self.seen.replaced))]
            tasks = read_tasks([{"description": "more", "depends_on": needs}], rules)
            self.seen.learn(tasks)
            self.seen.caller_holds_tests = True
            self.send(ev.TaskPosted(tasks[0], task_id=tasks[0].id))

    def land(self):
        request = self.in_flight.pop(self.rng.randrange(len(self.in_flight)))
        if self.aborted and self.rng.random() < 0.8:
            return self.send(requests.interrupted(request), request)
        if request.member.id != ev.ENGINE:
            self.seen.calls += 1
            self.send(ev.UsageReported(Usage(3, 2, 0, 1, 0.5)), request)
        for remark in self.room():
            self.send(remark)
        event, reply = answer(
            request, self.state, self.case, self.rng, self.rng.random() < self.case.trouble
        )
        self.seen.hear(request, reply)
        return self.send(event, request)

    def check_start(self, request):
        seen, config = self.seen, self.case.config
        assert not self.aborted, "a call starts after the stop"
        if request.member.id != ev.ENGINE:
            paid = [other for other in self.in_flight if other.member.id != ev.ENGINE]
            held = [other for other in paid if other.member is request.member]
            assert len(held) < request.member.concurrency, "a concurrency limit is passed"
            assert seen.calls + len(paid) < (self.case.max_calls or 10**9), "the budget is passed"
        if request.task is None:
            assert not self.in_flight, "the run is steered while tasks are under way"
            if request.purpose is Purpose.FINAL_CHECKS:
                assert seen.all_done
                assert not config.synthesize or seen.output in seen.at("done")
            assert request.purpose is not Purpose.PLAN or seen.plans <= config.max_replans
            return
        id_ = request.task.id
        assert all(other.task is not request.task for other in self.in_flight), (
            "a task is held twice"
        )
        assert request.purpose is seen.stage[id_], (
            "a task goes on without its approval or its checks"
        )
        if request.purpose is Purpose.WORK:
            assert request.attempt == seen.attempts[id_] + (id_ not in seen.redone)
            # The lead's replies that are of no use have three tries of their own.
            apart = seen.unusable[id_] if id_ in seen.outputs else 0
            assert apart < 3, "the lead passes its tries"
            assert request.attempt - apart <= config.max_rounds, "a task passes max_rounds"
            assert id_ not in seen.outputs or id_ == seen.output or request.repeat, "a stale output"
            assert request.member.id in self.able(id_), "a task goes to a worker who cannot write"
            assert seen.needs[id_] <= seen.at("done"), "a task starts before its dependencies"
        elif request.purpose is Purpose.REVIEW and id_ not in seen.redone:
            working = any(other.member.role is TeamRole.WORKER for other in self.in_flight)
            assert config.schedule == "pipelined" or not working, "a review starts during work"
        elif request.purpose is Purpose.LAND:
            assert all(other.purpose is not Purpose.LAND for other in self.in_flight), (
                "two land at once"
            )
            if seen.redoing not in (None, id_):
                stuck = self.state.board.tasks[seen.redoing].error
                assert stuck or (self.case.max_calls and not self.in_flight), (
                    "work lands past a redo"
                )
                seen.redoing = None

    def able(self, id_):
        if assignee := self.seen.assignee[id_]:
            return {assignee}
        workers = [member for member in self.case.members if member.role is TeamRole.WORKER]
        writers = {
            member.id for member in workers if member.writes and self.case.verification.isolated
        }
        return writers or {member.id for member in workers}

    def check_nobody_idles(self):
        """When pipelined, a fresh task that is ready never waits beside a free worker."""
        case, seen = self.case, self.seen
        if case.config.schedule != "pipelined" or case.max_calls or self.aborted:
            return
        if any(request.task is None for request in self.in_flight):
            return
        load = Counter(request.member.id for request in self.in_flight)
        workers = [member for member in case.members if member.role is TeamRole.WORKER]
        free = {member.id for member in workers if load[member.id] < member.concurrency}
        held, done = {request.task.id for request in self.in_flight}, seen.at("done")
        for id_, needs in seen.needs.items():
            if not seen.attempts[id_] and id_ not in held and needs <= done:
                assert not free & self.able(id_), "a ready task waits beside a free worker"

    def check_the_end(self):
        case, seen, result = self.case, self.seen, result_of(self.state)
        assert not self.in_flight, "the run ends with a call in flight"
        lists = (
            result.done_tasks,
            result.rejected_tasks,
            result.unfinished_tasks,
            result.replaced_tasks,
        )
        tasks = [task for each in lists for task in each]
        done = seen.at("done")
        listed = (seen.needs.keys() - seen.outputs) | ({seen.output} - {None} - done)
        assert sorted(task.id for task in tasks) == sorted(listed), "a task is lost"
        assert {t.id for t in result.done_tasks} == done - seen.outputs, "done without its approval"
        shown = [seen.output] if seen.output in done else seen.parts
        assert result.output == "\n\n".join(f"did {id_}" for id_ in shown), "a result is dropped"
        assert (self.state.landed, result.changed_files) == (
            seen.landed,
            sorted(seen.landed),
        )
        assert {t.id for t in result.replaced_tasks} == seen.replaced
        for task in tasks:
            assert task.status is not TaskStatus.IN_PROGRESS
            assert task.attempts == len(task.history) == seen.attempts[task.id]
        assert result.usage.calls == seen.calls
        if result.success:
            assert seen.all_done
            assert seen.output in done or not case.config.synthesize
            assert seen.final_passed or not case.verification.final_checks
        if result.stop_reason == "max_rounds":
            apart = Counter({seen.output: seen.unusable[seen.output]})
            used = {task.attempts - apart[task.id] for task in result.rejected_tasks}
            assert used == {case.config.max_rounds}
            assert not any(seen.needs[t.id] <= seen.at("done") for t in result.unfinished_tasks)
        assert self.aborted or not seen.at(Purpose.LAND), "approved work is left unlanded"
        assert result.stop_reason != "budget" or case.max_calls
        if not (case.trouble or self.aborted or case.max_calls):
            assert result.success, "a run with nothing in its way fails"

        self.check_the_ids()
        assert [event.seq for event in self.events] == list(range(1, len(self.events) + 1))
        folded = RunState.fold(ev.parse_event(event.to_json()) for event in self.events)
        assert picture(folded) == picture(self.state), "folding the events gives another state"
        return result

    def check_the_ids(self):
        attempts = {(t.id, a.id) for t in self.state.board.tasks.values() for a in t.history}
        begun, in_flight = set(), {}
        for event in self.events:
            if type(event) in {stage.begins for stage in STAGES}:
                assert event.call not in begun, "two calls have one id"
                begun.add(event.call)
                in_flight[event.task_id] = event.call, event.attempt_id
            elif event.call:
                assert in_flight[event.task_id] == (event.call, event.attempt_id)
            if isinstance(event, ev.TaskSubmitted | ev.TaskApproved | ev.TaskRejected):
                assert (event.task_id, event.attempt_id) in attempts


def picture(value):
    """Everything that a state holds, less the stale tickets that its queues have yet to shed."""
    if isinstance(value, dict):
        return [(key, picture(item)) for key, item in value.items()]
    if isinstance(value, list):
        return list(map(picture, value))
    if hasattr(value, "__dict__") and type(value).__module__.startswith("teamrunner"):
        hidden = ("_open", "_reserved", "_takers")
        return picture({key: item for key, item in vars(value).items() if key not in hidden})
    return value
